"""Starting values and the maximum of an observed chain."""

from dataclasses import replace
from typing import Any

import numpy as np

from transmod.components.given_probabilities import FLOOR, initial_logits, transition_rows
from transmod.core.parameters import natural_start
from transmod.core.search import maximise
from transmod.core.settings import Settings
from transmod.estimation.coordinates import Coordinates
from transmod.estimation.optimise import Optimum, newton
from transmod.estimation.regression import fit_counts, fit_firth, neutral_start
from transmod.observed.problem import ObservedProblem
from transmod.support.arrays import Array
from transmod.support.checks import check_options
from transmod.support.tolerances import NEGLIGIBLE, REPRODUCED, SAME_MAXIMUM

_LEAST_PROBABILITY = 1e-13
"""What a given probability of zero starts from, so that it can still move."""


@natural_start.register
def _natural_start(problem: ObservedProblem, given: dict[str, Any], exact: bool) -> Array:
    check_options(
        given, ["transition", *(["initial"] if "initial" in problem.designs else []), *problem.layout.names]
    )
    w = neutral_start(problem.counts, problem.n_working)
    if "transition" in given:
        w = _matching(problem, transition_rows(problem.space, given["transition"]), exact)
    if "initial" in given:
        w[problem.columns["initial"]] = initial_logits(given["initial"], int(problem.space.possible.sum()))[
            :, None
        ]
    return w


def _matching(problem: ObservedProblem, probs: Array, exact: bool) -> Array:
    """The coefficients that come nearest to a (history, destination) matrix."""
    history = np.zeros(len(problem.rows.origin), dtype=int)
    history[problem.sample.designs["transition"].index] = problem.rows.stacked_histories(problem.space)
    target = replace(problem.counts, counts=probs[history].T)
    # Solving for the predictors keeps tiny probabilities, which a likelihood would hardly notice.
    w = np.zeros(problem.n_working)
    eta = problem.link.predictors(
        np.maximum(target.counts, FLOOR if exact else _LEAST_PROBABILITY), target.origin
    )
    w[target.predictors.columns] = np.linalg.lstsq(target.predictors.design.T, eta.T, rcond=None)[0].T
    w = problem.coordinates.w(problem.coordinates.z(w))
    if np.allclose(
        problem.link.probs(target.eta(w), target.origin),
        target.counts,
        rtol=10 * NEGLIGIBLE,
        atol=_LEAST_PROBABILITY,
    ):
        return w
    optimum = fit_counts(target, problem.coordinates, None, 200)
    w = problem.coordinates.w(optimum.point)
    if exact and not np.allclose(
        problem.link.probs(target.eta(w), target.origin), target.counts, atol=REPRODUCED
    ):
        raise ValueError(
            f"The formula {problem.formula!r} cannot give that transition matrix. Give coefficients instead."
        )
    return w


@maximise.register
def _maximise(
    problem: ObservedProblem, coordinates: Coordinates, start: Array | None, settings: Settings
) -> tuple[Optimum, dict[str, Any]]:
    point = None if start is None else coordinates.z(start)
    if settings.penalty is not None:
        if not problem.only_counts or "initial" in problem.designs:
            raise ValueError(
                "penalty='firth' needs independent rows: use gaps='drop' and initial='conditional'."
            )
        return fit_firth(problem.counts, coordinates, settings.maxiter), {}
    if problem.only_counts:
        optimum = fit_counts(problem.counts, coordinates, point, settings.maxiter)
    else:
        optimum = _maximise_over_gaps(problem, coordinates, point, settings)
    if not np.isfinite(optimum.value):
        raise problem.impossible(coordinates.w(optimum.point))
    return optimum, {}


def _maximise_over_gaps(
    problem: ObservedProblem, coordinates: Coordinates, point: Array | None, settings: Settings
) -> Optimum:
    """Start from the complete rows. Where those say little the likelihood can have several maxima."""
    objective, counts = coordinates.objective(problem.total), problem.counts
    if point is not None and settings.n_starts in (None, 1):
        return newton(objective, point, maxiter=settings.maxiter)
    permitted = problem.link.permitted[:, counts.origin] * (
        1 + 3 * (np.arange(len(problem.space))[:, None] == counts.origin)
    )
    prior = permitted * (0.2 * len(counts.predictors.design) / len(counts.origin))
    first = fit_counts(replace(counts, counts=counts.counts + prior), coordinates, None, 30).point
    rng = np.random.default_rng(0 if settings.rng is None else settings.rng)
    n_starts = settings.n_starts or (8 if len(problem.rows.summed) > 2 * len(problem.rows.direct) else 1)
    points = [
        first if point is None else point,
        *(first + rng.normal(size=len(first)) for _ in range(n_starts - 1)),
    ]
    optima = [
        newton(
            objective, point, maxiter=settings.maxiter, abandon=lambda *_: bool(settings.tick("iterations"))
        )
        for point in points
    ]
    best = max(optimum.value for optimum in optima)
    return next(optimum for optimum in optima if optimum.value >= best - SAME_MAXIMUM)
