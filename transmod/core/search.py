"""Find the maximum, with or without random effects. Each kind of model registers its own steps."""

from collections.abc import Callable
from dataclasses import replace
from functools import singledispatch
from itertools import cycle
from typing import Any

import numpy as np

from transmod.core.problem import Problem
from transmod.core.settings import Settings
from transmod.estimation.coordinates import Coordinates
from transmod.estimation.effects import Integrand
from transmod.estimation.estimate import Estimate, describe
from transmod.estimation.mixed import Start, fit_mixed, marginal_at, most_promising, public_estimate
from transmod.estimation.optimise import Optimum
from transmod.support.arrays import Array
from transmod.support.errors import FitError
from transmod.support.tolerances import INTEGRATION_ERROR

Fitted = tuple[Estimate, Callable[[], Array], Callable[[Estimate], Estimate]]
"""An estimate in the optimiser's coordinates, its scores by unit, and the way to the users' parameters."""
_FLAT = 1e-4
"""A logit with less curvature than this has run off to the boundary."""
_FARTHEST = 20
"""A logit from which an ascent can still feel its way back."""
_NO_SPREAD = 1e-3
"""A starting sd below this, in standard units, counts as zero."""


@singledispatch
def maximise(
    problem: Problem, coordinates: Coordinates, start: Array | None, settings: Settings
) -> tuple[Optimum, dict[str, Any]]:
    """Fit without the random effects."""
    raise NotImplementedError


@singledispatch
def other_starts(problem: Problem, w: Array, settings: Settings) -> list[Array]:
    """Where else to start with random effects, beside the fit without them."""
    return []


@singledispatch
def relabelling(problem: Problem, w: Array, like: Array | None) -> tuple[Array, Array] | None:
    """The matrix and offset that put working coefficients in their canonical form, if they are not in it."""
    return None


@singledispatch
def check_same_states(problem: Problem, reference: Array, w: Array) -> None:
    """Refuse working coefficients whose states are not those of ``reference``."""


def search(problem: Problem, coordinates: Coordinates, start: Array | None, settings: Settings) -> Fitted:
    climb = _fit_random if problem.layout.random else _fit_fixed
    return climb(problem, coordinates, start, settings)


def _relabelling(
    problem: Problem, coordinates: Coordinates, point: Array, start: Array | None, settings: Settings
) -> tuple[Array, Array] | None:
    like = problem.working(start) if settings.aligned and start is not None else None
    return relabelling(problem, coordinates.w(point), like) if coordinates.constraints is None else None


def _pooled(
    problem: Problem, coordinates: Coordinates, start: Array | None, settings: Settings
) -> tuple[Optimum, dict[str, Any]]:
    optimum, details = maximise(
        problem, coordinates, None if start is None else problem.working(start), settings
    )
    change = _relabelling(problem, coordinates, optimum.point, start, settings)
    if change is not None:
        point = coordinates.z(change[0] @ coordinates.w(optimum.point) + change[1])
        moves = np.array(
            [
                coordinates.z(change[0] @ (coordinates.w(axis) - coordinates.w(np.zeros_like(axis))))
                for axis in np.eye(len(point))
            ]
        )
        back = np.linalg.inv(moves)
        optimum = replace(optimum, point=point, hessian=back @ optimum.hessian @ back.T)
    return optimum, details


def _fit_fixed(problem: Problem, coordinates: Coordinates, start: Array | None, settings: Settings) -> Fitted:
    optimum, details = _pooled(problem, coordinates, start, settings)
    estimate = describe(coordinates.objective(problem.total), optimum, coordinates)
    estimate.details.update(details)
    return (
        estimate,
        lambda: coordinates.pull(problem.likelihood.by_group(coordinates.w(estimate.point))[1][0]),
        lambda found: found.mapped(coordinates.beta(found.point), coordinates.jacobian),
    )


def _fit_random(
    problem: Problem, coordinates: Coordinates, start: Array | None, settings: Settings
) -> Fitted:
    if settings.penalty is not None:
        raise ValueError("penalty='firth' is for models without random effects.")
    if np.count_nonzero(problem.likelihood.sizes) < 2:
        raise FitError(f"Random effects need at least two values of {problem.random_column!r}. Remove them.")
    integrand, layout = problem.integrand(coordinates), problem.layout
    pooled, details = _pooled(problem, coordinates, start, replace(settings, reference=None))
    identity = np.eye(*layout.covariance.free.shape) * integrand.scales[:, None]
    # The random effects may bring a probability back from the boundary.
    is_logit = problem.by_part(lambda part: part in ("transition", "initial"))[coordinates.pivots]
    inside = np.where(
        is_logit & (np.abs(np.diagonal(pooled.hessian)) < _FLAT),
        np.clip(pooled.point, -_FARTHEST, _FARTHEST),
        pooled.point,
    )
    points, factor = [inside], 0.7 * identity
    if start is not None:
        factor = layout.covariance.factor(start[len(layout.coefficients) :])
        # At zero spread the gradient vanishes by symmetry, so that would never move.
        factor += 0.05 * identity * (np.abs(factor) < _NO_SPREAD * integrand.scales[:, None])
        own = coordinates.z(problem.working(start))
        own = np.where(is_logit, np.clip(own, -_FARTHEST, _FARTHEST), own)
        if integrand.multimodal.any() or settings.reference is not None:
            points = [own] if settings.n_starts == 1 or settings.reference is not None else [own, inside]
    starts = [Start(integrand.theta(point, factor), pooled.hessian) for point in points]
    others = (
        []
        if settings.n_starts == 1 or settings.reference is not None
        else other_starts(problem, coordinates.w(inside), settings)
    )
    if others:
        # A wide spread lets each group pick a state as its level, so narrower ones are tried too.
        starts += [
            Start(integrand.theta(coordinates.z(w), share * identity), pooled.hessian)
            for w, share in zip(others, cycle([0.3, 0.45, 0.2]))
        ]
        starts, details = most_promising(integrand, starts, int(start is not None), settings.tick)
    found = fit_mixed(integrand, starts, settings.n_quad, settings.maxiter, settings.tick)
    if start is not None and settings.maxiter:
        # The rough first stage can lead away from a good start. The fit must not end below it.
        close = Start(integrand.theta(own, factor), pooled.hessian, is_close=True)
        if (
            found.estimate.llf
            < marginal_at(integrand, close.theta, settings.n_quad)(close.theta, 0).value - INTEGRATION_ERROR
        ):
            found = fit_mixed(integrand, [close], settings.n_quad, settings.maxiter, settings.tick)
    if settings.reference is not None:
        check_same_states(
            problem, settings.reference, coordinates.w(found.estimate.point[: coordinates.size])
        )
    size = coordinates.size
    change = _relabelling(problem, coordinates, found.estimate.point[:size], start, settings)
    if change is not None:
        starts = [Start(_relabelled(integrand, found.estimate.point, *change), pooled.hessian)]
        found = fit_mixed(integrand, starts, settings.n_quad, settings.maxiter, settings.tick)
    if not found.estimate.converged and not found.estimate.llf > pooled.value - 1 and settings.maxiter > 25:
        raise FitError(
            "The fit with random effects reached no proper maximum. They may decide a state or a response "
            "outright. Use fewer of them."
        )
    found.estimate.details.update(details)
    return (
        found.estimate,
        lambda: found.marginal.by_group(found.estimate.point, 1)[1],
        lambda estimate: public_estimate(integrand, estimate),
    )


def _relabelled(integrand: Integrand, theta: Array, matrix: Array, offset: Array) -> Array:
    coordinates, directions = integrand.coordinates, integrand.directions
    moved = np.linalg.lstsq(directions, matrix @ directions @ integrand.factor(theta), rcond=None)[0]
    factor = np.linalg.cholesky(moved @ moved.T + np.diag((0.02 * integrand.scales) ** 2))
    return integrand.theta(coordinates.z(matrix @ coordinates.w(theta[: coordinates.size]) + offset), factor)
