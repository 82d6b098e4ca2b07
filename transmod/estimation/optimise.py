"""Safeguarded Newton and quasi-Newton ascent, in coordinates where a unit step is a moderate one."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TypeAlias

import numpy as np

from transmod.estimation.anchors import eigen
from transmod.estimation.likelihood import Evaluation
from transmod.support.arrays import Array

Objective: TypeAlias = Callable[[Array, int], Evaluation]
"""Takes a point and how many derivatives are wanted: 0, 1 or 2."""

FLAT = 1e-5
"""Less curvature than this, a standard error of 300 logits, is none."""
CONVERGED = 1e-10
"""The Newton decrement, which is twice the gain still expected, at which a full ascent ends."""
_SETTLED = 1e-7
"""A direction in which Newton's method would move less than this does not count towards the decrement."""
_BFGS_CONVERGED = 1e-8
"""The same as ``CONVERGED`` for an ascent on gradients alone."""
_RELATIVE_NOISE, _ABSOLUTE_NOISE = 1e-14, 1e-13
"""The rounding error allowed for in a log-likelihood, or in the eigenvalues of its Hessian."""
_LEAST_CURVATURE = 1e-10
"""Less than this is not trusted, either as a sign of a saddle or as the divisor of a BFGS step."""
_LEAST_FIRST_CURVATURE = 1e-8
"""Makes the metric that BFGS starts from positive definite."""
_NEAR_SADDLE = 1e-3
"""Below this decrement the slope gives no push, so a direction that curves upward gets a full step."""
_ARMIJO = 1e-4
"""A step must gain this share of what its slope promises."""
_NEAR_TOP = 1e-4
"""Below this decrement a step may fall short of that by rounding error."""
_STALLED = 1e-7
"""Below this decrement a step that gains only rounding error, or a short one that fails, ends the ascent."""
_SHORT_STEP, _SHORTEST_STEP = 1e-3, 1e-9
"""The trust radius at which an ascent gives up if it has stalled, and at which any does."""
_STATIONARY = 1e-6
"""An ascent that gives up below this decrement has still converged, unless it is at a saddle."""
_SAMPLE_FLAT = 1e-2
"""A sample with less curvature than this, a standard error of 10 logits, does not bound a direction."""


@dataclass
class Optimum:
    """Where an ascent ended."""

    point: Array
    value: float
    hessian: Array
    converged: bool
    n_iter: int
    step: Array | float = 0.0
    """What BFGS would have tried next."""


def _is_finite(found: Evaluation) -> bool:
    return bool(np.isfinite(found.value + found.gradient.sum() + found.hessian.sum()))


def _noise(value: float) -> float:
    return _RELATIVE_NOISE * abs(value) + _ABSOLUTE_NOISE


def newton(
    objective: Objective,
    point: Array,
    *,
    maxiter: int = 200,
    tolerance: float = CONVERGED,
    settled: float = _SETTLED,
    abandon: Callable[[Array, float, float], bool] | None = None,
) -> Optimum:
    """Climb with the exact Hessian, whose eigenvalues count by their size so that every step goes uphill.

    The ascent has converged where no direction curves upward, and the Newton decrement is below ``tolerance``
    in the directions that would move by ``settled``. ``abandon(point, value, decrement)`` may stop it.
    """
    here = objective(point, 2)
    if not _is_finite(here):
        return Optimum(point, -np.inf, here.hessian, False, 0)
    radius, boost = 2.0, 1.0
    for iteration in range(maxiter + 1):
        curvatures, axes = eigen(-here.hessian)
        slopes = here.gradient @ axes
        floor = _noise(np.abs(curvatures).max(initial=1.0))
        moves = slopes / np.maximum(np.abs(curvatures), floor)
        decrement = float(slopes @ np.clip(moves, -5, 5))
        upward = curvatures < -max(100 * floor, _LEAST_CURVATURE)
        if (
            not upward.any()
            and slopes @ np.where(np.abs(moves) < settled, 0, np.clip(moves, -5, 5)) < tolerance
        ):
            last = np.where(np.abs(moves) < 0.1, moves, 0.0)
            return Optimum(point + axes @ last, here.value + slopes @ last / 2, here.hessian, True, iteration)
        if iteration == maxiter or (abandon is not None and abandon(point, here.value, decrement)):
            break
        if decrement < _NEAR_SADDLE:
            moves = np.where(upward, np.copysign(np.maximum(np.abs(moves), 1), slopes), moves)
        while True:
            # Towards infinity Newton gains one unit a step, so lengthen those steps while that works.
            step = np.clip(np.where(np.abs(moves) > 0.5, boost * moves, moves), -radius, radius)
            trial = objective(point + axes @ step, 2)
            gain, longest = trial.value - here.value, np.abs(step).max()
            least_gain = _ARMIJO * (slopes @ step) - _noise(here.value) * (decrement < _NEAR_TOP)
            if _is_finite(trial) and gain > least_gain:
                break
            radius, boost = radius if boost > 1 else longest / 3, 1.0
            if radius < _SHORTEST_STEP or (decrement < _STALLED and radius < _SHORT_STEP):
                stationary = (
                    decrement < max(_STATIONARY, 100 * _noise(here.value)) and curvatures.min() > -FLAT
                )
                return Optimum(point, here.value, here.hessian, bool(stationary), iteration)
        if gain < _noise(here.value) and decrement < _STALLED and curvatures.min() > -FLAT:
            return Optimum(point + axes @ step, trial.value, trial.hessian, True, iteration + 1)
        expected = slopes @ step - np.abs(curvatures) @ np.minimum(step**2, moves**2) / 2
        boost = (
            min(2 * boost, 4) if decrement < 1 and gain > (0.55 if boost == 1 else 0.1) * decrement else 1.0
        )
        radius = max(radius, 2 * longest) if gain > 0.5 * expected or boost > 1 else max(longest, radius / 2)
        point, here = point + axes @ step, trial
    return Optimum(point, here.value, here.hessian, False, iteration)


def quasi_newton(
    objective: Objective,
    point: Array,
    hessian: Array,
    *,
    maxiter: int = 200,
    tolerance: float = _BFGS_CONVERGED,
) -> Optimum:
    """Climb on gradients alone by BFGS, from an approximate Hessian, and return the updated one."""
    here = objective(point, 1)
    if not _is_finite(here):
        return Optimum(point, -np.inf, hessian, False, 0)
    curvatures, axes = eigen(-hessian)
    metric = (axes * np.maximum(np.abs(curvatures), _LEAST_FIRST_CURVATURE)) @ axes.T
    radius = 1.0
    for iteration in range(maxiter):
        curvatures, axes = eigen(metric)
        slopes = here.gradient @ axes
        moves = slopes / np.maximum(curvatures, _LEAST_CURVATURE)
        if slopes @ np.clip(moves, -5, 5) < tolerance:
            return Optimum(point, here.value, -metric, True, iteration, axes @ np.clip(moves, -0.1, 0.1))
        step = axes @ np.clip(moves, -radius, radius)
        for attempt in range(12):
            trial = objective(point + step, 1)
            rise = here.gradient @ step
            if _is_finite(trial) and trial.value - here.value > _ARMIJO * rise - _noise(here.value):
                radius = max(radius, 2 * np.abs(step).max()) if attempt == 0 else max(np.abs(step).max(), 0.1)
                break
            shortfall = here.value + rise - trial.value
            step = step * (np.clip(rise / (2 * shortfall), 0.1, 0.5) if 0 < shortfall < np.inf else 0.25)
        else:
            return Optimum(point, here.value, -metric, False, iteration)
        change, pushed = here.gradient - trial.gradient, metric @ step
        assumed, seen = step @ pushed, step @ change
        if seen < 0.2 * assumed:  # Powell's damping keeps the metric positive definite.
            share = 0.8 * assumed / (assumed - seen)
            change = share * change + (1 - share) * pushed
        metric = metric + np.outer(change, change) / (step @ change) - np.outer(pushed, pushed) / assumed
        point, here = point + step, trial
    return Optimum(point, here.value, -metric, False, maxiter)


def refine_large(
    objective: Objective,
    rough: Optimum,
    ratio: float,
    maxiter: int,
    settled: float,
    adjust: Callable[[Array], Array] = np.asarray,
) -> Optimum:
    """Go on from the optimum of a sample to that of ``ratio`` times the data, with few of its costly
    Hessians.

    The Hessian is taken within ``settled`` of the optimum, which bounds its relative error. ``adjust``
    cheaply sets the coordinates that the sample misjudges.
    """
    curvatures, axes = eigen(-rough.hessian)
    # What the sample left on the boundary, the whole data may not.
    flat = axes[:, curvatures < _SAMPLE_FLAT]
    point = rough.point - flat @ (flat.T @ (rough.point - np.clip(rough.point, -10, 10)))
    metric = (axes * np.maximum(curvatures, _SAMPLE_FLAT)) @ axes.T * ratio
    near = quasi_newton(objective, adjust(point), -metric, maxiter=min(maxiter, 12), tolerance=1.0)
    optimum = newton(objective, adjust(near.point + near.step), maxiter=maxiter, settled=settled)
    return replace(optimum, n_iter=optimum.n_iter + near.n_iter + rough.n_iter)
