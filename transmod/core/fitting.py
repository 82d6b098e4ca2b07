"""From a model and options to results."""

from collections.abc import Hashable
from dataclasses import replace
from functools import singledispatch
from typing import Any

import numpy as np
from statsmodels.tools.sm_exceptions import ConvergenceWarning, PerfectSeparationWarning

from transmod.components.clusters import Clusters
from transmod.core.fit import Fit
from transmod.core.mixing import mixing_of
from transmod.core.parameters import Constraints, not_given, read_params
from transmod.core.problem import Problem
from transmod.core.search import search
from transmod.core.settings import Settings
from transmod.core.variants import with_column
from transmod.data import columns
from transmod.estimation import quadrature_rules
from transmod.estimation.estimate import Estimate
from transmod.support.arrays import Array
from transmod.support.errors import FitError, warn
from transmod.support.progress import Progress


@singledispatch
def separation_note(problem: Problem, estimate: Estimate) -> str | None:
    """Why a fit that has converged still has errors that mean nothing, if it does."""
    return None


@singledispatch
def symmetric_variant(problem: Problem) -> Problem | None:
    """The model without the terms that alone tell its states apart, if there are such.

    Its sorted states are the ones that those terms name. Otherwise the terms would go to whichever suit them.
    """
    return None


def fix_problem(problem: Problem, given: Any, n_quad: int | None) -> Fit:
    with np.errstate(all="ignore"):
        point = read_params(problem, given, exact=True)
        nothing = np.zeros((len(point), 0))
        estimate = Estimate(
            point,
            nothing,
            nothing,
            np.zeros_like(point),
            mixing_of(problem).total(point, 0, n_quad).value,
            True,
            0,
            {"fixed": True, "n_quad": n_quad},
        )
    if guessed := not_given(problem, given):
        values = ", ".join(f"{name} = {point[problem.layout.names.index(name)]:.4g}" for name in guessed[:30])
        estimate.details["note"] = f"fix was not given {len(guessed)} parameters, and has used {values}."
        warn(estimate.details["note"])
    return Fit(
        problem,
        estimate,
        {
            "n_clusters": None,
            "settings": Settings(n_quad=n_quad).repeatable(),
            "constraints": None,
            "cov_type": "none",
            "k_params": len(point),
        },
    )


def fit_problem(problem: Problem, given: Any, settings: Settings, constraints: Constraints | None) -> Fit:
    """``constraints`` are on the coefficients."""
    weighted = problem.options["sampling_weights"] is not None
    cov_type = settings.cov_type or ("cluster" if weighted or settings.cov_kwds else "nonrobust")
    if settings.n_quad is not None and problem.layout.random:
        # Refuse too many nodes before any work.
        quadrature_rules.gauss_hermite(settings.n_quad, len(problem.layout.random))
    cluster = (settings.cov_kwds or {}).get("groups")
    if not isinstance(cluster, Hashable) or isinstance(cluster, tuple):
        problem, cluster = with_column(problem, "cluster", cluster)
        settings = replace(settings, cov_kwds={"groups": cluster})
    clusters = Clusters.read(problem.sample, cluster) if cov_type == "cluster" else None
    with np.errstate(all="ignore"), Progress("Fitting", settings.progress) as tick:
        settings = replace(settings, tick=tick)
        coordinates = problem.coordinates if constraints is None else problem.constrained(constraints)
        start = None if given is None else read_params(problem, given, exact=False)
        if constraints is not None and problem.states_can_swap and len(problem.space) > 1:
            start, settings = _with_reference(problem, start, settings)
        elif (symmetric := symmetric_variant(problem)) is not None:
            named = (
                start if settings.aligned and start is not None else _start_from(symmetric, problem, settings)
            )
            settings = replace(settings, reference=problem.working(named))
            start = named if start is None else start
        estimate, scores, publish = search(problem, coordinates, start, settings)
        scale = problem.sample.weights.scale
        if clusters is None:
            estimate = replace(estimate, root=estimate.root / np.sqrt(scale))
        else:
            estimate = estimate.clustered(clusters.add_up(scores()), clusters.multiplicity)
        k_params = len(estimate.point) - estimate.n_unidentified
        estimate = publish(replace(estimate, llf=estimate.llf * scale))
    if not estimate.converged and settings.warn:
        message = "The fit did not converge. Raise maxiter, give other start_params, or simplify the model."
        if estimate.details.get("runaway"):
            message = (
                "The fit did not converge: a random effect or its loading grows without bound, as when it "
                "decides a state outright. Remove that effect, or condition on first(y) instead of "
                "modelling the first state."
            )
        warn(message, ConvergenceWarning)
    if note := separation_note(problem, estimate):
        estimate.details["note"] = note
        if settings.warn:
            warn(note, PerfectSeparationWarning)
    record = {
        "settings": settings.repeatable(),
        "constraints": constraints,
        "cov_type": cov_type,
        "k_params": k_params,
        "aligned": settings.aligned,
        "n_clusters": None if clusters is None else columns.plain(clusters.multiplicity.sum()),
    }
    return Fit(problem, estimate, record)


def _start_from(smaller: Problem, problem: Problem, settings: Settings) -> Array:
    """The parameters of a fit of the smaller model, with zero for those that it lacks."""
    found = fit_problem(smaller, None, replace(settings, warn=False, progress=False, aligned=False), None)
    by_name = dict(zip(smaller.layout.names, found.estimate.pulled_back, strict=True))
    return np.array([by_name.get(name, 0.0) for name in problem.layout.names])


def _with_reference(
    problem: Problem, start: Array | None, settings: Settings
) -> tuple[Array | None, Settings]:
    """Constraints name the states of the unconstrained fit, so start there and keep those states."""
    if not settings.aligned or start is None:
        try:
            free = fit_problem(problem, start, replace(settings, warn=False, progress=False), None)
        except FitError:  # Only the constraints give this model a maximum, so they define its states.
            return start, settings
        start = free.estimate.pulled_back
    return start, replace(settings, reference=problem.working(start))


def refit(
    fit: Fit,
    problem: Problem,
    start: Array | None = None,
    constraints: Any = None,
    aligned: bool = False,
    **settings: Any,
) -> Fit:
    """Fit another model in the way that this one was fitted."""
    constraints = fit.record["constraints"] if constraints is None else constraints
    if constraints is not None and problem.layout.coefficients != fit.problem.layout.coefficients:
        raise ValueError(
            "On the common rows a constrained fit would have other coefficients. Fit both on those rows "
            "first."
        )
    options = replace(
        Settings(**fit.settings),
        **{"progress": False, "warn": start is None, "aligned": aligned, **settings},
    )
    return fit_problem(problem, start, options, constraints)
