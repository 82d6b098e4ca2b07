"""How far the data let an estimate come back from the boundary.

The delta method says nothing there. So for each way back, such as giving an empty cell a probability, this
finds the point at which the profile log-likelihood has fallen by a given amount. Any answer can then be
evaluated at those points.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
from scipy import sparse, special
from scipy.sparse import csgraph

from transmod.estimation.anchors import eigen, invert, pivot_rows
from transmod.estimation.coordinates import Coordinates
from transmod.estimation.estimate import FAR, log_odds_against_likeliest
from transmod.estimation.optimise import FLAT, Objective
from transmod.support.arrays import Array
from transmod.support.tolerances import NEGLIGIBLE

_DEPTH = 20.0
"""Searches start at these log odds against an empty cell: no loss of likelihood, but a slope to follow."""
_LONGEST = 60.0
"""A search that has gone this far has made the empty cell certain."""
_MOST_PROFILES = 200
"""With more ways back than this the model is all but saturated, so the other coefficients are only held."""
_WIDEST = 15.0
"""The largest standard deviation of a random effect that is tried, in moderate units."""
_PROFILE_GAIN = 1e-4
"""A climb to the profile ends when its next step promises less log-likelihood than this."""
_REACHED = 1e-4
"""A search ends when it has the fall to this relative error, or the distance to this absolute one."""
_MANY_COEFFICIENTS, _ROUGH = 15, 2e-2
"""With more coefficients than the first, climbs are long, so the second replaces both tolerances above."""
_UNMOVED = 1e-6
"""A direction along which a coefficient has less slope than this does not bring it back."""
_STRAY_ENTRY = 1e-4
"""In a flat direction that moves its own coordinate by one, smaller entries are errors of the Hessian."""
_CUT_GAP = 1e-3
"""Cuts that start at one depth are spread by up to this, since equal ones would cross by rounding."""


def allowed_fall(critical: float) -> float:
    """The fall in log-likelihood that ends an empty cell's interval, for a two-sided critical value.

    The likelihood ratio is then the very probability that the cell is empty, so the cut is at alpha itself:
    the rule of three. The chi-squared cut of 1.92 would miss the truth up to 15% of the time.
    """
    return float(-np.log(2) - special.log_ndtr(-critical))


@dataclass
class _Profile:
    """The log-likelihood, maximised over the directions that the data bound."""

    objective: Objective
    top: float
    regular: Array
    """Those directions, each one standard error long."""
    gain: float = _PROFILE_GAIN
    reached: float = _REACHED

    def climb(self, point: Array) -> tuple[Array, float, Array]:
        """The best point in those directions, its fall below the top, and its gradient."""
        here, length = self.objective(point, 1), 1.0
        for _ in range(30):
            slopes = here.gradient @ self.regular
            if not np.isfinite(here.value) or not length * slopes @ slopes > 2 * self.gain:
                break
            moved = point + self.regular @ (length * slopes)
            trial = self.objective(moved, 1)
            if trial.value > here.value:
                point, here, length = moved, trial, min(2 * length, 1.0)
            else:
                length /= 4
        return point, self.top - here.value, here.gradient

    def reach(self, start: Array, direction: Array, fall: float, distance: float, longest: float) -> Array:
        """Go along a direction until the profile has fallen so far, by Newton's method on the fall's
        logarithm."""
        near, far, inside = 0.0, np.inf, start
        for _ in range(40):
            point, fallen, gradient = self.climb(inside + (distance - near) * direction)
            if abs(fallen / fall - 1) < self.reached:
                return point
            if fallen < fall:
                near, inside = distance, point
            else:
                far = distance
            if near >= longest or far - near < self.reached:
                break
            slope = -gradient @ direction
            distance += (
                np.log(fall / fallen) * fallen / slope if fallen > NEGLIGIBLE and slope > 0 else np.inf
            )
            if not near < distance < min(far, 2 * near + 20):
                distance = (near + far) / 2 if far < np.inf else 1.5 * near + 1
            distance = min(distance, longest)
        return inside


def profile_points(
    objective: Objective,
    coordinates: Coordinates,
    point: Array,
    drift: Array,
    infinite: Array,
    vanished: Array,
    critical: float,
) -> Array:
    """(point, coordinate). Each row of ``infinite`` is the gradient of an infinite coefficient, towards its
    finite side. ``vanished`` marks the standard deviations of random effects that are zero."""
    value, _, hessian = objective(point, 2)
    curvatures, axes = eigen(-hessian[np.ix_(~vanished, ~vanished)])
    directions = np.zeros((len(point), len(curvatures)))
    directions[~vanished] = axes
    is_flat = curvatures < FLAT
    profile = _Profile(objective, value, directions[:, ~is_flat] / np.sqrt(curvatures[~is_flat]))
    is_large = len(point) > _MANY_COEFFICIENTS and not vanished.any()
    if is_large:
        profile = replace(profile, gain=_ROUGH, reached=_ROUGH)
    searches = list(_searches(profile, coordinates, point, drift, directions[:, is_flat]))
    fall, held = allowed_fall(critical), _Profile(objective, value, profile.regular[:, :0])
    # In a saturated law a cell reaches its limit with the other odds held. Otherwise they must follow.
    found = [held.reach(start, direction, fall, *span) for start, direction, *span in searches]
    if 0 < len(searches) <= _MOST_PROFILES:
        ends = np.array(found)
        for end, (start, direction, first, longest) in zip(ends, searches, strict=True):
            if is_large:  # The profile reaches a little further than the held odds do.
                first = max((end - start) @ direction / (direction @ direction), first)
            found.append(profile.reach(start, direction, fall, first, longest))
        for slopes in infinite[: 0 if is_large else _MOST_PROFILES]:
            start, direction, *span = searches[np.argmax(ends @ slopes)]
            if slopes @ direction > _UNMOVED:
                # The others may move only in ways that keep this coefficient.
                regular = profile.regular - np.outer(direction, slopes @ profile.regular) / (
                    slopes @ direction
                )
                found.append(_Profile(objective, value, regular).reach(start, direction, fall, *span))
    found += [
        profile.reach(point, np.eye(len(point))[entry], critical**2 / 2, 0.3, _WIDEST)
        for entry in np.flatnonzero(vanished)
    ]
    return np.reshape(found, (len(found), len(point)))


def _searches(
    profile: _Profile, coordinates: Coordinates, point: Array, drift: Array, flat: Array
) -> Iterator[tuple[Array, Array, float, float]]:
    """The start, direction, first distance and longest distance of each search."""
    if not flat.size or not drift.any():
        return
    pivots = pivot_rows(flat)
    basis = flat @ invert(flat[pivots])
    basis[np.abs(basis) < _STRAY_ENTRY] = 0
    moves, gaps, sides = _ways_back(coordinates, point, pivots, basis)
    level = profile.objective(point + gaps @ moves, 2)
    if len(moves) == 0 or not level.value > profile.top - 1:
        # A covariate separates the outcomes, so the ways back are a gentler slope and another threshold.
        length = float(np.abs(drift).max())
        for direction in (-drift / length, *basis.T, *-basis.T):
            yield point - 4 * drift, direction, length / 2, 2 * length
        return
    # Cells of one move at different covariates share rows, and cuts cannot cross, so such cells also come
    # back together.
    curvature = np.abs(sparse.csr_array(moves) @ (sparse.csr_array(moves) @ level.hessian).T)
    sizes = np.sqrt(np.diagonal(curvature))
    n_blocks, block = csgraph.connected_components(
        sparse.csr_array((curvature > 0.01 * np.outer(sizes, sizes)) | (sides[:, None] == sides))
    )
    for members in (np.flatnonzero(block == number) for number in range(n_blocks)):
        start = point + gaps[members] @ moves[members]
        together = [moves[members].sum(axis=0)] if len(members) > 1 else []
        for direction in [*together, *moves[members]]:
            yield start, direction, _DEPTH / 2, _LONGEST


def _ways_back(
    coordinates: Coordinates, point: Array, pivots: Array, basis: Array
) -> tuple[Array, Array, Array]:
    """Flat directions that each raise one empty cell, how far each is from ``_DEPTH``, and a number that the
    cuts on one side of one law share."""
    rivals, found = coordinates.rivals, []
    own, reference = log_odds_against_likeliest(coordinates.log_odds(point), rivals)
    plain_own, plain_reference = log_odds_against_likeliest(point, rivals)
    low, high = coordinates.from_log_odds(np.array([-_DEPTH, _DEPTH]))
    columns = np.flatnonzero(pivots < len(rivals))
    for column in columns[own[pivots[columns]] < -FAR]:
        found.append((basis[:, column], low - plain_own[pivots[column]], pivots[column], 1))
    columns = columns[reference[pivots[columns]] < -FAR]
    for law in np.unique(rivals[pivots[columns]]):
        members = columns[rivals[pivots[columns]] == law]
        found.append(
            (
                -basis[:, members].sum(axis=1),
                -high - plain_reference[pivots[members[0]]],
                pivots[members[0]],
                -1,
            )
        )
    moves = np.reshape([item[0] for item in found], (len(found), len(point)))
    gaps = np.array([item[1] for item in found], dtype=float)
    at = np.array([item[2] for item in found], dtype=int)
    signs = np.array([item[3] for item in found], dtype=int)
    if coordinates.latent is None or coordinates.softmax_numbers is None:
        return moves, gaps, np.arange(len(found))
    in_order = _CUT_GAP * signs * at / len(point)
    return moves, gaps + in_order, signs * (1 + coordinates.softmax_numbers[coordinates.pivots[at]])
