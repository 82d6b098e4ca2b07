"""Maximise a likelihood over which random effects are integrated."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from scipy import linalg

from transmod.estimation import quadrature_rules
from transmod.estimation.anchors import eigen
from transmod.estimation.effects import LOG_ZERO, Integrand
from transmod.estimation.estimate import Estimate, describe
from transmod.estimation.modes import prior_guess
from transmod.estimation.optimise import FLAT, Optimum, newton, quasi_newton
from transmod.estimation.quadrature import RUNAWAY, SAFE_FLOOR, SPIKE, Adaptive, Frozen, Marginal
from transmod.support.arrays import Array
from transmod.support.errors import FitError
from transmod.support.threads import inner, weighted_sum

ACCURACY = 0.01
"""The error in the log-likelihood at which refinement stops."""
_SCREENING_ROWS, _SCREENING_GROUPS = 10_000, 40
"""Starts are ranked on at least so many rows and groups."""
_SAME_PEAK, _CONTENDS = 1.0, 15.0
"""Rough climbs that end this close are at one maximum; and one this far below the best may yet overtake
it."""
_LEAST_FLOOR = 1e-8
"""All but no floor on curvature, so that a rule of several nodes follows each peak's own spread."""
_RIDGE = 1e-6
"""Makes the outer products of the scores positive definite."""
_LEAST_POOLED_CURVATURE = 1e-3
"""Keeps the pooled covariance finite where the pooled model is on a boundary."""
_ROUGH_MODES = 3e-2
"""The tolerance for the peaks during a rough climb, in their standard deviations."""
_CLIMBED = 1e-6
"""The decrement at which BFGS ends on one set of rules or peaks."""
_CONFIRMED, _LEAST_CURVATURE = 1e-4, 1e-4
"""The decrement by the real Hessian that confirms a maximum, and the least curvature it divides by."""
_POLISHED, _SETTLED = 1e-7, 1e-4
"""Newton's ``tolerance`` and ``settled`` otherwise. They are loose, as the Hessian comes from differences."""
_NO_NEW_PEAK = 1e-4
"""A search for heavier peaks found none if it changed the log-likelihood by less than this."""
_ALLOWED_LOSS = 1e-3
"""The log-likelihood that rules at a new point may lose, besides the error of integration."""
_NO_SPREAD = 1e-3
"""A small entry of the factor has vanished if its Wald statistic, with the rest held, is below this."""


class Start(NamedTuple):
    """Parameters, and the pooled model's Hessian in ``z`` if it is known."""

    theta: Array
    pooled_hessian: Array
    is_close: bool = False
    """Whether to skip the rough climb."""


class MixedFit(NamedTuple):
    """An estimate in ``theta``, and the rule that it maximises."""

    estimate: Estimate
    marginal: Marginal


def marginal_at(integrand: Integrand, theta: Array, n_quad: int | None) -> Marginal:
    """The rule that ``n_quad`` asks for, ready for use at and near ``theta``."""
    if n_quad is not None:
        return Adaptive(integrand, n_quad, _LEAST_FLOOR if n_quad > 1 else SPIKE)
    frozen = Frozen.at(integrand, theta, prior_guess(integrand))
    frozen.refine(ACCURACY)
    frozen.rungs += 1
    return frozen


def _first_hessian(marginal: Marginal, start: Start) -> Array:
    """Outer products of scores, or with few groups the pooled curvature less what the effects take from
    it."""
    integrand, size = marginal.integrand, marginal.integrand.coordinates.size
    weights = integrand.likelihood.weights
    with np.errstate(all="ignore"):
        scores = np.nan_to_num(marginal.by_group(start.theta, 1)[1])
    scores = scores - weighted_sum(weights, scores) / weights.sum()
    products = inner(scores.T * weights, scores.T)
    if len(weights) > 20 * len(start.theta):
        return np.asarray(-products - _RIDGE * np.eye(len(products)))
    curvatures, axes = eigen(-start.pooled_hessian)
    moved = integrand.directions @ integrand.factor(start.theta)
    moved = (moved / integrand.coordinates.unit[:, None])[integrand.coordinates.pivots]
    covariance = (
        axes / np.maximum(np.abs(curvatures), _LEAST_POOLED_CURVATURE)
    ) @ axes.T + moved @ moved.T / weights.sum()
    spreads = np.diagonal(products)[size:] + 0.5 * weights.mean()
    return -np.asarray(linalg.block_diag(np.linalg.inv(covariance), np.diag(spreads)))


def _confirmed(marginal: Marginal, rough: Optimum, maxiter: int) -> Optimum:
    """Take the real Hessian, and go on by Newton's method if the point is not yet a maximum."""
    if marginal.spread(rough.point) > RUNAWAY:
        return replace(rough, converged=False)
    value, gradient, hessian = marginal(rough.point, 2)
    if not np.isfinite(value + hessian.sum()):
        return replace(rough, converged=False)
    curvatures, axes = eigen(-hessian)
    decrement = (gradient @ axes) ** 2 @ (1 / np.maximum(np.abs(curvatures), _LEAST_CURVATURE))
    receding = (np.abs(gradient @ axes) > 0.1 * np.abs(curvatures)) & (np.abs(curvatures) > FLAT / 100)
    if curvatures.min() > -FLAT and decrement < _CONFIRMED and not receding.any():
        return Optimum(rough.point, value, hessian, True, rough.n_iter)
    polished = newton(marginal, rough.point, maxiter=min(maxiter, 25), tolerance=_POLISHED, settled=_SETTLED)
    return replace(polished, n_iter=polished.n_iter + rough.n_iter)


def _rough_climb(integrand: Integrand, start: Start, maxiter: int) -> tuple[Optimum, Frozen]:
    """Near a maximum by the Laplace approximation, with rules placed there."""
    laplace = Adaptive(integrand, 1, SAFE_FLOOR, tolerance=_ROUGH_MODES)
    optimum = quasi_newton(
        laplace, start.theta, _first_hessian(laplace, start), maxiter=min(maxiter, 25), tolerance=0.3
    )
    modes = laplace.modes(optimum.point)
    return optimum, Frozen.at(integrand, optimum.point, (modes.centre, modes.root))


def most_promising(
    integrand: Integrand, starts: Sequence[Start], n_kept: int, tick: Callable[[str], object]
) -> tuple[list[Start], dict[str, int]]:
    """Rank the starts by a rough climb with the random effects, on a sample of large data.

    Returns the first ``n_kept`` as they are and the ends of the best climbs, and how many reached the best.
    """
    sizes = integrand.likelihood.sizes
    stride = max(min(int(sizes.sum() // _SCREENING_ROWS), len(sizes) // _SCREENING_GROUPS), 1)
    sample, ends = integrand.take(np.arange(0, len(sizes), stride)), []
    for start in starts:
        here, value = start._replace(pooled_hessian=start.pooled_hessian / stride), -np.inf
        for _ in range(4):  # Each round may move some groups to another peak.
            optimum, frozen = _rough_climb(sample, here, 25)
            before, value, here = value, frozen(optimum.point, 0).value, here._replace(theta=optimum.point)
            if not value > before + _SAME_PEAK or (frozen.n_peaks == 1).all():
                break
        ends.append((np.nan_to_num(value, nan=-np.inf), start._replace(theta=here.theta)))
        tick("starts")
    ends.sort(key=lambda end: -end[0])
    leaders = [ends[0]]
    for end in ends[1:]:
        if leaders[0][0] - _CONTENDS < end[0] < leaders[-1][0] - _SAME_PEAK:
            leaders.append(end)
    reached = sum(int(value > ends[0][0] - _SAME_PEAK) for value, _ in ends)
    return [*starts[:n_kept], *(start for _, start in leaders[:3])], {
        "n_starts": len(starts),
        "n_reached": reached,
    }


def _fit_adaptive(
    integrand: Integrand, starts: Sequence[Start], n_quad: int, maxiter: int
) -> tuple[Optimum, Marginal]:
    found: list[tuple[Optimum, Marginal]] = []
    size = integrand.coordinates.size
    # A smaller spread keeps the peaks curved, so it is the way round a spike.
    retries = [
        start._replace(theta=np.append(start.theta[:size], start.theta[size:] * by))
        for by in (0.3, 2, 0.05)
        for start in starts[:1]
    ]
    for number, start in enumerate([*starts, *retries]):
        if number >= len(starts) and found:
            break
        marginal = Adaptive(integrand, n_quad, _LEAST_FLOOR if n_quad > 1 else SPIKE)
        rough = Optimum(start.theta, -np.inf, _first_hessian(marginal, start), False, 0)
        for _ in range(5):
            rough = quasi_newton(
                marginal, rough.point, rough.hessian, maxiter=min(maxiter, 80), tolerance=_CLIMBED
            )
            marginal.search(rough.point, marginal.modes(rough.point))
            if (
                not integrand.multimodal.any()
                or abs(marginal(rough.point, 1).value - rough.value) < _NO_NEW_PEAK
            ):
                break
        if rough.converged or n_quad > 1 or rough.n_iter == maxiter:
            optimum = _confirmed(marginal, rough, maxiter) if rough.n_iter < maxiter else rough
            if optimum.converged or n_quad > 1 or rough.n_iter == maxiter:
                found.append((optimum, marginal))
    if not found:
        raise FitError(
            "The Laplace approximation has no proper maximum here: it rises to a spike where one group's "
            "integrand turns flat. Leave n_quad out, to integrate accurately."
        )
    return max(found, key=lambda item: item[0].value)


def _fit_accurate(
    integrand: Integrand, starts: Sequence[Start], maxiter: int, tick: Callable[[str], object]
) -> tuple[Optimum, Frozen]:
    # Sobol points need to be far finer for the value than for the place of the maximum.
    tolerance = ACCURACY * (20 if quadrature_rules.uses_sobol(integrand.covariance.n_dimensions) else 1)
    weights = integrand.likelihood.weights
    candidates = []
    for start in starts:
        optimum, frozen = _rough_climb(integrand, start, 0 if start.is_close else maxiter)
        values, error = frozen.refine(tolerance)
        n_iter = optimum.n_iter
        for _ in range(min(maxiter, 30)):
            tick("rounds of integration")
            before = weights @ values
            optimum = quasi_newton(
                frozen, frozen.origin, optimum.hessian, maxiter=min(maxiter, 30), tolerance=_CLIMBED
            )
            n_iter += optimum.n_iter
            step = optimum.point - frozen.origin
            if optimum.converged and -step @ optimum.hessian @ step < 0.25 and np.abs(step).max() < 0.25:
                break
            if frozen.spread(frozen.origin) > RUNAWAY < frozen.spread(optimum.point):
                optimum = replace(optimum, point=frozen.origin, value=float(before))
                break
            moved = _moved(frozen, optimum.point, before - 2 * error - _ALLOWED_LOSS, tolerance)
            if moved is None:
                break
            frozen, values, error = moved
        candidates.append((replace(optimum, n_iter=n_iter), frozen))
    optimum, frozen = max(candidates, key=lambda item: item[0].value)
    return _confirmed(frozen, optimum, maxiter) if optimum.n_iter < maxiter else optimum, frozen


def _moved(
    frozen: Frozen, target: Array, least: float, tolerance: float
) -> tuple[Frozen, Array, float] | None:
    """New rules at the target, or nearer if the old ones had promised a gain there that is not real."""
    integrand = frozen.integrand
    for share in (1.0, 0.4, 0.1):
        theta = frozen.origin + share * (target - frozen.origin)
        moved = Frozen.at(integrand, theta, frozen.guess(theta))
        moved.rungs = np.maximum(frozen.rungs - 1, 0)
        values, error = moved.refine(tolerance)
        if integrand.likelihood.weights @ values > least:
            return moved, values, error
    return None


def fit_mixed(
    integrand: Integrand,
    starts: Sequence[Start],
    n_quad: int | None,
    maxiter: int,
    tick: Callable[[str], object],
) -> MixedFit:
    """The best maximum from these starts, with standard deviations that have vanished set to zero."""
    details: dict[str, Any]
    marginal: Marginal
    if n_quad is None:
        optimum, marginal = _fit_accurate(integrand, starts, maxiter, tick)
        final = marginal.slid(optimum.point)
        # The value reported is one rung finer than the one whose error is measured: for Sobol, 4 times the
        # points.
        gain = 2 if quadrature_rules.uses_sobol(integrand.covariance.n_dimensions) else 1
        values, error = final.refine(gain * ACCURACY)
        llf, optimum.converged = float(integrand.likelihood.weights @ values), optimum.converged and error < 1
        details = {"integration": final.description(), "integration_error": error / gain}
    else:
        optimum, marginal = _fit_adaptive(integrand, starts, n_quad, maxiter)
        llf = optimum.value
        method = (
            f"adaptive Gauss-Hermite, {n_quad} nodes a dimension" if n_quad > 1 else "Laplace approximation"
        )
        details = {"integration": method}
    details["runaway"] = marginal.spread(optimum.point) > RUNAWAY
    theta, size = optimum.point, integrand.coordinates.size
    vanished = (np.abs(theta) < 0.05) & (theta**2 * np.abs(np.diagonal(optimum.hessian)) < _NO_SPREAD)
    effect, dimension = np.nonzero(integrand.covariance.free)
    # A correlation near zero is no boundary, unless its effect has vanished altogether.
    alive = np.bincount(effect, ~vanished[size:]) > 0
    vanished[:size] = False
    vanished[size:] &= (effect == dimension) | (~alive[effect] & (effect < integrand.covariance.n_dimensions))
    optimum = replace(optimum, point=np.where(vanished, 0, theta))
    estimate = describe(marginal, optimum, integrand.coordinates, vanished)
    return MixedFit(
        replace(estimate, llf=llf, details={**estimate.details, **details, "n_quad": n_quad}), marginal
    )


def public_estimate(integrand: Integrand, estimate: Estimate) -> Estimate:
    """From ``theta`` to the parameters that users see, where zero spread is minus infinity."""
    mapped = estimate.mapped(integrand.params(estimate.point), integrand.jacobian(estimate.point))
    covariance, first = integrand.covariance, len(integrand.coordinates.jacobian)
    log_sds = mapped.point[first : first + covariance.n_dimensions]
    correlations = first + len(log_sds) + np.arange(len(covariance.pairs[0]))
    zero = log_sds < LOG_ZERO + 1
    perfect = correlations[np.abs(mapped.point[correlations]) > 12]
    undefined = correlations[zero[covariance.pairs[0]] | zero[covariance.pairs[1]]]
    edges = np.concatenate([first + np.flatnonzero(zero), perfect, undefined])
    mapped.root[edges], mapped.flat[edges] = 0, 0
    mapped.drift[first + np.flatnonzero(zero)], mapped.drift[perfect] = -1, mapped.point[perfect]
    return replace(mapped, flat=np.hstack([mapped.flat, np.eye(len(mapped.point))[:, edges]]))
