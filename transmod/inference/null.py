"""The model without covariates and lags, which statsmodels' ``llnull`` and its kin refer to."""

from dataclasses import replace
from functools import singledispatch
from typing import Any

from transmod.core.fit import Fit
from transmod.core.fitting import fit_problem
from transmod.core.problem import Problem
from transmod.core.settings import Settings
from transmod.core.variants import narrowed
from transmod.data.formula import Formula, parse


def n_null_params(problem: Problem) -> int:
    """Its intercepts, and the spreads of the random effects, which it keeps."""
    layout, kept = problem.layout, set(problem.layout.coefficients)
    count = len(layout.names) - len(layout.coefficients)
    for part in layout.parts.values():
        intercepts = [name for name, owner in layout.terms.items() if owner == (part.name, "Intercept")]
        has_intercept = () in part.design.formula.terms
        count += (
            len(intercepts) if has_intercept else sum(bool(kept.intersection(row)) for row in part.labels)
        )
    return count


def intercept_only(text: Any) -> Any:
    if not isinstance(text, str) or "~" not in text:
        return text
    formula: Formula = parse(text)
    return str(replace(formula, terms=((),)))


@singledispatch
def without_covariates(problem: Problem) -> Problem:
    """The model with intercepts alone, and the same states, permitted moves, offsets and random effects."""
    raise NotImplementedError


def null_llf(fit: Fit) -> float:
    """On the rows of the fit."""
    sample = fit.problem.sample
    null = narrowed(without_covariates(fit.problem), sample.usable, sample.panel)
    settings = Settings(cov_type="nonrobust", n_quad=fit.settings["n_quad"], progress=False)
    return fit_problem(null, None, settings, None).llf
