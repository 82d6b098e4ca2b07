"""Starting values and the maximum of an observed chain."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from transmod.arrays import Array
from transmod.checks import check_options
from transmod.components.natural import FLOOR, initial_logits, transition_rows
from transmod.estimation.coordinates import Coordinates
from transmod.estimation.optimise import Optimum, newton
from transmod.estimation.regression import fit_counts, fit_firth, neutral_start
from transmod.models.fitting import Settings

if TYPE_CHECKING:
    from transmod.models.markov_logit import MarkovLogit


def natural_start(model: "MarkovLogit", given: dict[str, Any], exact: bool) -> Array:
    check_options(
        given, ["transition", *(["initial"] if "initial" in model.designs else []), *model.layout.names]
    )
    w = neutral_start(model.counts, model.n_working)
    if "transition" in given:
        w = _matching(model, transition_rows(model.space, given["transition"]), exact)
    if "initial" in given:
        w[model.columns["initial"]] = initial_logits(given["initial"], int(model.space.possible.sum()))[
            :, None
        ]
    return w


def _matching(model: "MarkovLogit", probs: Array, exact: bool) -> Array:
    """The coefficients that come nearest to a (history, destination) matrix."""
    history = np.zeros(len(model.rows.origin), dtype=int)
    history[model.sample.designs["transition"].index] = model.rows.stacked_histories(model.space)
    target = replace(model.counts, counts=probs[history].T)
    # Solving for the predictors keeps tiny probabilities, which a likelihood would hardly notice.
    w = np.zeros(model.n_working)
    eta = model.link.predictors(np.maximum(target.counts, FLOOR if exact else 1e-13), target.origin)
    w[target.predictors.columns] = np.linalg.lstsq(target.predictors.design.T, eta.T, rcond=None)[0].T
    w = model.coordinates.w(model.coordinates.z(w))
    if np.allclose(model.link.probs(target.eta(w), target.origin), target.counts, rtol=1e-8, atol=1e-13):
        return w
    optimum = fit_counts(target, model.coordinates, None, 200)
    w = model.coordinates.w(optimum.point)
    if exact and not np.allclose(model.link.probs(target.eta(w), target.origin), target.counts, atol=1e-6):
        raise ValueError(
            f"The formula {model.formula!r} cannot give that transition matrix. Give coefficients instead."
        )
    return w


def maximise(
    model: "MarkovLogit", coordinates: Coordinates, start: Array | None, settings: Settings
) -> tuple[Optimum, dict[str, Any]]:
    point = None if start is None else coordinates.z(start)
    if settings.penalty is not None:
        if not model.only_counts or "initial" in model.designs:
            raise ValueError(
                "penalty='firth' needs independent rows: use gaps='drop' and initial='conditional'."
            )
        return fit_firth(model.counts, coordinates, settings.maxiter), {}
    if model.only_counts:
        optimum = fit_counts(model.counts, coordinates, point, settings.maxiter)
    else:
        optimum = _maximise_over_gaps(model, coordinates, point, settings)
    if not np.isfinite(optimum.value):
        raise model.impossible(coordinates.w(optimum.point))
    return optimum, {}


def _maximise_over_gaps(
    model: "MarkovLogit", coordinates: Coordinates, point: Array | None, settings: Settings
) -> Optimum:
    """Start from the complete rows. Where those say little the likelihood can have several maxima."""
    objective, counts = coordinates.objective(model.total), model.counts
    if point is not None and settings.n_starts in (None, 1):
        return newton(objective, point, maxiter=settings.maxiter)
    permitted = model.link.permitted[:, counts.origin] * (
        1 + 3 * (np.arange(len(model.space))[:, None] == counts.origin)
    )
    prior = permitted * (0.2 * len(counts.predictors.design) / len(counts.origin))
    first = fit_counts(replace(counts, counts=counts.counts + prior), coordinates, None, 30).point
    rng = np.random.default_rng(0 if settings.rng is None else settings.rng)
    n_starts = settings.n_starts or (8 if len(model.rows.summed) > 2 * len(model.rows.direct) else 1)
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
    return next(optimum for optimum in optima if optimum.value >= best - 1e-6)
