"""Tables of odds ratios, of the random effects, and of parameters on their natural scale."""

from collections.abc import Callable
from functools import singledispatch
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from transmod.core.fit import Fit
from transmod.core.new_data import read_frame, with_fitted_groups
from transmod.core.problem import Problem
from transmod.core.variants import on_data
from transmod.estimation import posterior
from transmod.quantities.profiles import parameter_limits
from transmod.quantities.table import Table
from transmod.quantities.uncertainty import Answer, Intervals, tabulate
from transmod.support.errors import NoAnswerError


class NaturalTable(NamedTuple):
    """Parameters by name and state, which summaries show and which outlive the data."""

    title: str
    make: Callable[..., Table]
    """Takes the fit and ``intervals=``."""


@singledispatch
def natural_tables(problem: Problem) -> dict[str, NaturalTable]:
    """The tables that only this kind of model has."""
    return {}


def odds_ratios(fit: Fit, alpha: float = 0.05) -> Table:
    """The exponential of each coefficient of a logit, with its interval and p-value."""
    problem = fit.problem
    if problem.options.get("link", "logit") != "logit":
        raise NoAnswerError(
            f"The coefficients of link={problem.options['link']!r} are no log odds. Use get_margeff()."
        )
    ordinal = problem.options["family"] == "ordinal"
    names = [
        name
        for name, (part, term) in problem.layout.terms.items()
        if part in ("transition", "initial") and not (ordinal and (part, term) == ("transition", "Intercept"))
    ]
    names.sort(key=problem.layout.names.index)
    with np.errstate(all="ignore"):
        ratios, limits = np.exp(fit.params[names]), np.exp(parameter_limits(fit, alpha).loc[names])
    return Table(
        {
            "estimate": ratios,
            "se": ratios * fit.bse[names],
            "lower": limits[0],
            "upper": limits[1],
            "pvalue": fit.pvalues[names],
        }
    )


def _spreads(fit: Fit) -> slice:
    layout = fit.problem.layout
    if not layout.random:
        raise NoAnswerError("The model has no random effects. Add a term such as (1 | id) to a formula.")
    return slice(len(layout.coefficients), len(layout.coefficients) + len(layout.random))


def random_effects_sd(fit: Fit, intervals: Intervals) -> Table:
    """The standard deviation of each random effect, indexed by the coefficient that varies."""
    place, index = _spreads(fit), pd.Index(fit.problem.layout.random, name="effect")
    sds = np.exp(fit.params.to_numpy()[place])
    with np.errstate(all="ignore"):
        table = tabulate(fit, Answer(index, sds, lambda params: np.exp(params[place]), 0.0), intervals)
    table.loc[sds == 0, "se"] = np.nan
    return table


def random_effects_corr(fit: Fit, intervals: Intervals) -> Table:
    """The estimated correlations of the random effects, indexed by the two effects."""
    layout, start = fit.problem.layout, _spreads(fit).stop
    pairs = layout.covariance.pairs
    place = slice(start, start + len(pairs[0]))
    index = pd.MultiIndex.from_arrays(
        [np.array(layout.random)[side] for side in pairs], names=["effect", "with"]
    )
    with np.errstate(all="ignore"):
        answer = Answer(
            index, np.tanh(fit.params.to_numpy()[place]), lambda params: np.tanh(params[place]), -1.0, 1.0
        )
        return tabulate(fit, answer, intervals)


def group_effects(fit: Fit, data: Any = None) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Each group's random effects given its data, and their conditional standard deviations."""
    place, problem, point = _spreads(fit), fit.problem, fit.estimate.point
    problem = (
        problem if data is None else on_data(problem, with_fitted_groups(problem, read_frame(problem, data)))
    )
    factor = problem.layout.covariance.factor(point[place.start :])[: len(problem.layout.random)]
    locate = posterior.peak_and_spread if fit.estimate.details["n_quad"] == 1 else posterior.mean_and_spread
    with np.errstate(all="ignore"):
        centre, covariance = locate(*problem.integrand_at(point))
    sds = np.sqrt(np.einsum("ad,gde,ae->ga", factor, covariance, factor))
    labels = problem.sample.units.labels, pd.Index(problem.layout.random, name="effect")
    return pd.DataFrame(centre @ factor.T, *labels), pd.DataFrame(sds, *labels)
