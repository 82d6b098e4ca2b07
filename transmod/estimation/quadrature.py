"""The marginal log-likelihood and its gradient, by a rule of given size or by one refined group by group."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from scipy import stats

from transmod.estimation import quadrature_rules
from transmod.estimation.effects import Integrand
from transmod.estimation.likelihood import Evaluation
from transmod.estimation.modes import (
    EXACT_PEAK,
    ROUGH_PEAK,
    Modes,
    all_modes,
    find_modes,
    prior_guess,
    stencil,
)
from transmod.support.arrays import Array
from transmod.support.threads import weighted_sum

SPIKE = 0.05
"""Where a peak's curvature falls below this share of the prior's, its Laplace approximation is spurious."""
SAFE_FLOOR = 0.5
"""Rules are spread as if no peak were flatter than this."""
RUNAWAY = 20.0
"""An effect of this many logits makes the integrand a step, and is on its way to infinity."""
_BUCKET_NODES = 500_000
"""Bounds the nodes of the groups that are evaluated together, and so the memory used."""
_HESSIAN_STEP = 1e-4
"""For forward differences of the gradient, in moderate units."""
_PEAK_BY_STEP, _FINEST_PEAK = 1e-3, 1e-7
"""After a small change in the parameters, peaks are found to this share of it, plus the second number."""
_ROUGH_FROM = 1e-3
"""A tolerance for the peaks as loose as this is meant for a rough climb, and is never tightened."""


class Marginal:
    """Something that gives each group's marginal log-likelihood and score."""

    integrand: Integrand

    def by_group(self, theta: Array, n_derivatives: int) -> tuple[Array, Array]:
        raise NotImplementedError

    def spread(self, theta: Array) -> float:
        """The largest entry of the effects' factor, in moderate units."""
        return float(np.abs(theta[self.integrand.coordinates.size :]).max())

    def __call__(self, theta: Array, n_derivatives: int) -> Evaluation:
        weights = self.integrand.likelihood.weights
        if self.spread(theta) > 1.25 * RUNAWAY:
            return Evaluation(-np.inf, np.zeros_like(theta), np.zeros((len(theta),) * 2))
        with np.errstate(all="ignore"):
            values, scores = self.by_group(theta, min(n_derivatives, 1))
            gradient = weighted_sum(weights, scores)
            hessian = self.hessian(theta, gradient) if n_derivatives == 2 else np.zeros((0, 0))
            return Evaluation(float(weighted_sum(weights, values)), gradient, hessian)

    def hessian(self, theta: Array, gradient: Array) -> Array:
        """Forward differences of the exact gradient."""
        steps = _HESSIAN_STEP * np.eye(len(theta))
        rows = np.array([self(theta + step, 1).gradient - gradient for step in steps]) / _HESSIAN_STEP
        return np.asarray((rows + rows.T) / 2)


class Adaptive(Marginal):
    """Gauss-Hermite nodes that follow each group's peak. One node is the Laplace approximation.

    The gradient is exact: it includes how the peak's place and curvature move with the parameters.
    """

    def __init__(
        self, integrand: Integrand, n_nodes: int, floor: float, tolerance: float = EXACT_PEAK
    ) -> None:
        self.integrand, self.floor, self.tolerance = integrand, floor, tolerance
        self.rule = quadrature_rules.gauss_hermite(n_nodes, integrand.covariance.n_dimensions)
        self._best: tuple[Array, Modes, float] | None = None

    def modes(self, theta: Array) -> Modes:
        """Start from where the best point so far predicts the peaks to be."""
        if self._best is None:
            return self.search(
                theta,
                find_modes(self.integrand, theta, *prior_guess(self.integrand), self.floor, self.tolerance),
            )
        previous, modes, _ = self._best
        if np.array_equal(previous, theta):
            return modes
        moved = np.clip(modes.drift @ (theta - previous), -1, 1)
        # Differences of the gradient see even a slight error in the root.
        tolerance = min(self.tolerance, _PEAK_BY_STEP * np.abs(theta - previous).max() + _FINEST_PEAK)
        return find_modes(
            self.integrand,
            theta,
            modes.centre + moved,
            modes.root,
            self.floor,
            tolerance if self.tolerance < _ROUGH_FROM else self.tolerance,
        )

    def search(self, theta: Array, modes: Modes) -> Modes:
        """Move to each group's heaviest peak."""
        if self.integrand.multimodal.any():
            top = all_modes(self.integrand, theta, modes, self.floor)[0][0]
            modes = find_modes(self.integrand, theta, top.centre, top.root, self.floor, self.tolerance)
        self._best = theta, modes, -np.inf
        return modes

    def by_group(self, theta: Array, n_derivatives: int) -> tuple[Array, Array]:
        modes, n_theta = self.modes(theta), len(theta)
        if len(self.rule.nodes) == 1:
            values, slopes = modes.log_mass(self.floor), modes.slopes + modes.bends / 2
            # What the last Newton step, which was not taken, would have added.
            rest = np.einsum("gde,gd->ge", modes.root, modes.slopes[:, n_theta:])
            values = values + (
                rest
                * np.einsum("gde,gd->ge", modes.root, slopes[:, n_theta:] - modes.slopes[:, n_theta:] / 2)
            ).sum(axis=1)
        else:
            values, slopes = self._quadrature(theta, modes)
        if self.floor <= SPIKE:
            values = np.where(modes.curvatures.min(axis=1) > SPIKE, values, -np.inf)
        total = float(weighted_sum(self.integrand.likelihood.weights, values))
        if self._best is None or total > self._best[2]:
            self._best = theta, modes, total
        return values, _along_drift(slopes, modes.drift)

    def _quadrature(self, theta: Array, modes: Modes) -> tuple[Array, Array]:
        root = np.linalg.cholesky(modes.root @ modes.root.swapaxes(1, 2))
        nodes, log_weights = quadrature_rules.around(self.rule, [(modes.centre, root, 0.0)])
        values, slopes = self.integrand(theta, nodes)
        values, shares = _normalised(values + log_weights)
        # The derivative in the root, which vanishes for a perfect rule, as weights on third derivatives.
        pulls = np.einsum("gde,qgd->qge", root, slopes[..., len(theta) :])
        error = np.tril(np.eye(root.shape[1]) + np.einsum("qg,qgd,qe->gde", shares, pulls, self.rule.nodes))
        sizes, axes = np.linalg.eigh((error + np.tril(error, -1).swapaxes(1, 2)) / 2)
        second = stencil(self.integrand, theta, modes.centre, root @ axes)[3]
        return values, np.einsum("qg,qgp->gp", shares, slopes) + np.einsum("gd,gdp->gp", sizes, second)


def _normalised(log_terms: Array) -> tuple[Array, Array]:
    totals = quadrature_rules.log_sum(log_terms)
    return totals, np.exp(log_terms - totals)


def _along_drift(slopes: Array, drift: Array) -> Array:
    """The total derivative in theta, when the nodes move with it."""
    n_theta = drift.shape[2]
    return np.asarray(slopes[:, :n_theta] + np.einsum("gd,gdp->gp", slopes[:, n_theta:], drift))


class _Bucket(NamedTuple):
    groups: Array
    integrand: Integrand
    nodes: Array
    log_weights: Array


@dataclass
class Frozen(Marginal):
    """Rules placed at ``origin``, each on its rung of the ladder. They only slide as the parameters
    change."""

    integrand: Integrand
    origin: Array
    peaks: list[Modes]
    n_peaks: Array
    rungs: Array
    turns: Array | None = None
    """A rotation of each group's Sobol points, which makes the groups' errors independent."""

    def __post_init__(self) -> None:
        self._buckets: list[_Bucket] | None = None

    @classmethod
    def at(cls, integrand: Integrand, theta: Array, guess: tuple[Array, Array]) -> "Frozen":
        """Find the peaks, and put every group on the lowest rung."""
        modes = find_modes(integrand, theta, *guess, SAFE_FLOOR, ROUGH_PEAK)
        peaks, counts = all_modes(integrand, theta, modes, SAFE_FLOOR)
        frozen = cls(integrand, theta, peaks, counts, np.zeros(integrand.n_groups, dtype=int))
        if quadrature_rules.uses_sobol(integrand.covariance.n_dimensions):
            frozen._match_moments()
        return frozen

    def _match_moments(self) -> None:
        """Move single peaks to the posterior mean and spread, which suit few points better."""
        peak, size = self.peaks[0], self.integrand.covariance.n_dimensions
        for groups, integrand, nodes, log_weights in self._make_buckets(
            np.flatnonzero(self.n_peaks == 1), self.rungs + 1
        ):
            shares = _normalised(integrand(self.origin, nodes, 0)[0] + log_weights)[1]
            peak.centre[groups] = np.einsum("qg,qgd->gd", shares, nodes)
            spread = np.einsum("qg,qgd,qge->gde", shares, *[nodes - peak.centre[groups]] * 2)
            laplace = peak.root[groups] @ peak.root[groups].swapaxes(1, 2)
            sizes, axes = np.linalg.eigh(0.9 * spread + 0.1 * laplace)
            peak.root[groups] = axes * np.sqrt(sizes)[:, None]
        self.turns = stats.ortho_group.rvs(
            size, self.integrand.n_groups + 1, random_state=np.random.default_rng(0)
        )

    def _make_buckets(self, groups: Array, rungs: Array) -> list[_Bucket]:
        size = self.integrand.covariance.n_dimensions
        kinds, buckets = rungs[groups] * 100 + self.n_peaks[groups], []
        turns = self.turns
        for kind in np.unique(kinds):
            members, rule = (
                groups[kinds == kind],
                quadrature_rules.sized(quadrature_rules.ladder(size)[kind // 100], size),
            )
            n_parts = -(-len(members) * len(rule.nodes) * (kind % 100) // _BUCKET_NODES)
            for part in np.array_split(members, min(n_parts, len(members))):
                peaks = [
                    (
                        peak.centre[part],
                        peak.root[part] if turns is None else peak.root[part] @ turns[part],
                        peak.log_mass(SAFE_FLOOR)[part],
                    )
                    for peak in self.peaks[: kind % 100]
                ]
                buckets.append(
                    _Bucket(part, self.integrand.take(part), *quadrature_rules.around(rule, peaks))
                )
        return buckets

    def _values(self, groups: Array, rungs: Array) -> Array:
        values = np.zeros(self.integrand.n_groups)
        for part, integrand, nodes, log_weights in self._make_buckets(groups, rungs):
            values[part] = quadrature_rules.log_sum(integrand(self.origin, nodes, 0)[0] + log_weights)
        return values[groups]

    def refine(self, tolerance: float) -> tuple[Array, float]:
        """Raise the worst groups until one more rung for all would change the total by less than
        ``tolerance``.

        Returns each group's value on that next rung, and the change.
        """
        size, weights = self.integrand.covariance.n_dimensions, self.integrand.likelihood.weights
        weights = weights / min(weights.mean(), 1)
        power = 2 if quadrature_rules.uses_sobol(size) else 1  # Independent errors add in squares.
        everyone, top = np.arange(self.integrand.n_groups), len(quadrature_rules.ladder(size)) - 2
        coarse, fine = self._values(everyone, self.rungs), self._values(everyone, self.rungs + 1)
        self._buckets = None
        while True:
            errors = (weights * np.abs(fine - coarse)) ** power
            open_ = np.flatnonzero(self.rungs < top)
            if errors.sum() < tolerance**power or errors[open_].sum() < tolerance**power / 2:
                return fine, float(errors.sum() ** (1 / power))
            open_ = open_[np.argsort(errors[open_])]
            raised = np.sort(open_[np.cumsum(errors[open_]) > tolerance**power / 4])
            self.rungs[raised] += 1
            coarse[raised], fine[raised] = fine[raised], self._values(raised, self.rungs + 1)

    def by_group(self, theta: Array, n_derivatives: int) -> tuple[Array, Array]:
        if self._buckets is None:
            self._buckets = self._make_buckets(np.arange(self.integrand.n_groups), self.rungs)
        drift = self.peaks[0].drift
        moved = drift @ (theta - self.origin)
        values, slopes = np.zeros(len(drift)), np.zeros((len(drift), len(theta) + drift.shape[1]))
        for groups, integrand, nodes, log_weights in self._buckets:
            at_nodes, node_slopes = integrand(theta, nodes + moved[groups], n_derivatives)
            values[groups], shares = _normalised(at_nodes + log_weights)
            if n_derivatives:
                node_slopes[shares == 0] = 0
                slopes[groups] = np.einsum("qg,qgp->gp", shares, node_slopes)
        return values, _along_drift(slopes, drift)

    def guess(self, theta: Array) -> tuple[Array, Array]:
        """Where to look for the peaks at other parameters."""
        peak = self.peaks[0]
        return peak.centre + np.clip(peak.drift @ (theta - self.origin), -1, 1), peak.root

    def slid(self, theta: Array) -> "Frozen":
        """The same rules with their origin at ``theta``."""
        moved = self.peaks[0].drift @ (theta - self.origin)
        peaks = [replace(peak, centre=peak.centre + moved) for peak in self.peaks]
        return replace(self, origin=theta, peaks=peaks, rungs=self.rungs.copy())

    def description(self) -> str:
        size = self.integrand.covariance.n_dimensions
        low, high = (quadrature_rules.ladder(size)[rung + 1] for rung in (self.rungs.min(), self.rungs.max()))
        amount = f"{low:,}" if low == high else f"{low:,} to {high:,}"
        if quadrature_rules.uses_sobol(size):
            return f"quasi-Monte Carlo importance sampling, {amount} points a group"
        return f"adaptive Gauss-Hermite, {amount} nodes a dimension"
