"""Estimates and their covariance, where some directions may be infinite or not identified."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from transmod.estimation.anchors import eigen, upper_factor
from transmod.estimation.coordinates import Coordinates
from transmod.estimation.optimise import FLAT, Objective, Optimum
from transmod.support.arrays import Array

_PUSH = 4.0
"""How many times its heading an estimate on the boundary is moved on towards infinity."""
_EMPTY = 30.0
"""About the log odds at which an ascent leaves an empty cell."""
FAR = 8.0
"""A logit beyond this, in a direction without curvature, is on its way to infinity."""
_FLAT_THRESHOLDS = (FLAT, 1e-8, 1e-11)
"""Ever stricter bounds on flat curvature, tried until the likelihood holds up along a heading."""
_STRAY_FLAT, _STRAY_HEADING = 1e-5, 1e-6
"""Entries of a flat direction, and of a heading, below these shares of their scale count as zero."""
_CANCELLED = 1e-4
"""A contrast is estimable if its terms along each flat direction cancel to this share of their size."""
_MOVES = 1e-3
"""Flat directions of unit length move a coordinate, or a combination of them, if by more than this."""
_NO_LOSS, _RELATIVE_NO_LOSS = 1e-7, 1e-13
"""The log-likelihood that a push towards infinity may lose, and a further share of it for rounding."""


@dataclass
class Estimate:
    """A point with its uncertainty, as plain arrays."""

    point: Array
    """Finite, and so far along any infinite direction that the probabilities there round to zero."""
    root: Array
    """The covariance is ``root @ root.T``."""
    flat: Array
    """Columns along which the likelihood does not change."""
    drift: Array
    """The direction in which the estimate goes to infinity, or zeros."""
    llf: float
    converged: bool
    n_unidentified: int = 0
    """How many flat directions are ridges, as opposed to boundaries."""
    details: dict[str, Any] = field(default_factory=dict)

    def mapped(self, point: Array, jacobian: Array) -> "Estimate":
        """The same estimate in other coordinates."""
        sizes = np.abs(jacobian).max(axis=1, initial=0)[:, None]
        flat, drift = jacobian @ self.flat, jacobian @ self.drift
        flat[np.abs(flat) < _STRAY_FLAT * sizes] = 0
        drift[~flat.any(axis=1) | (np.abs(drift) < 0.1 * sizes[:, 0])] = 0
        return replace(self, point=point, root=jacobian @ self.root, flat=flat, drift=drift)

    @property
    def shown(self) -> Array:
        """The point, with infinite coordinates as such and undetermined ones as NaN."""
        undetermined = np.where(self.flat.any(axis=1) & self.converged, np.nan, self.point)
        return np.where(self.drift != 0, np.copysign(np.inf, self.drift), undetermined)

    @property
    def pulled_back(self) -> Array:
        """The point before it was pushed towards infinity, from which another fit can start."""
        return self.point - _PUSH * self.drift

    def estimable(self, contrasts: Array) -> Array:
        """Mark the rows that the flat directions leave unchanged."""
        leak, size = np.abs(contrasts @ self.flat), np.abs(contrasts) @ np.abs(self.flat)
        return np.asarray((leak <= _CANCELLED * size.max(axis=1, initial=0)[:, None]).all(axis=1))

    def clustered(self, scores: Array, multiplicity: Array) -> "Estimate":
        """With the sandwich covariance, from each cluster's score and how many clusters it stands for."""
        n_clusters = multiplicity.sum()
        whitened = scores @ self.root * np.sqrt(multiplicity * n_clusters / (n_clusters - 1))[:, None]
        return replace(self, root=self.root @ upper_factor(whitened).T)


def log_odds_against_likeliest(point: Array, rivals: Array) -> tuple[Array, Array]:
    """For each coordinate, its category's log odds and its law's reference category's."""
    tops = np.zeros(rivals.max(initial=-1) + 1)
    np.maximum.at(tops, rivals, point[: len(rivals)])
    return point[: len(rivals)] - tops[rivals], -tops[rivals]


def _even_heading(point: Array, rivals: Array, movable: Array) -> Array:
    own, reference = log_odds_against_likeliest(point, rivals)
    heading = np.zeros(len(point))
    heading[: len(rivals)] = _EMPTY * ((reference < -FAR).astype(float) - (own < -FAR))
    return np.asarray(heading * movable)


def describe(
    objective: Objective, optimum: Optimum, coordinates: Coordinates, held: Array | None = None
) -> Estimate:
    """Sort an optimum's directions into curved, infinite and unidentified ones.

    ``held`` marks coordinates to treat as known.
    """
    point, size = optimum.point, len(optimum.point)
    free = np.ones(size, dtype=bool) if held is None else ~held
    curvatures, axes = eigen(-optimum.hessian[np.ix_(free, free)])
    if held is not None:
        axes = np.eye(size)[:, free] @ axes
    rivals, drift, value = coordinates.rivals, np.zeros(size), optimum.value
    log_odds = np.append(coordinates.log_odds(point[: len(rivals)]), point[len(rivals) :])
    far = np.abs(log_odds) > FAR
    # An outlying covariate also makes a direction look flat. Going further along it tells the two apart.
    for threshold in _FLAT_THRESHOLDS:
        is_flat = curvatures < threshold
        flat = axes[:, is_flat]
        heading = flat @ (flat.T @ (point * far))
        if np.abs(heading).max(initial=0) < FAR / 4:
            break
        heading[np.abs(heading) < _STRAY_HEADING * np.abs(heading).max()] = 0
        # Moving all empty cells alike leaves their slopes and odds, which the data do not determine, finite.
        even = _even_heading(log_odds, rivals, np.abs(flat).max(axis=1) > _MOVES)
        is_even = even.any() and np.abs(flat @ (flat.T @ even) - even).max() < 0.01 * FAR
        for tried in [even, heading] if is_even else [heading]:
            further = objective(point + _PUSH * tried, 0).value
            if further > value - _NO_LOSS - _RELATIVE_NO_LOSS * abs(value):
                point, drift, value = point + _PUSH * tried, tried, further
                break
        if drift.any():
            break
    # The odds between two empty cells are flat too, but belong to the boundary.
    far[: len(rivals)] = np.isin(rivals, rivals[far[: len(rivals)]])
    n_boundaries = int(np.linalg.matrix_rank(flat[far], tol=_MOVES)) if far.any() and flat.size else 0
    root = axes[:, ~is_flat] / np.sqrt(curvatures[~is_flat])
    details = {"iterations": optimum.n_iter}
    n_ridges = flat.shape[1] - n_boundaries if optimum.converged else 0
    return Estimate(point, root, flat, drift, value, optimum.converged, n_ridges, details)
