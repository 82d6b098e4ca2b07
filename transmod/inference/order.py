"""Tests of a chain's structure: its order, and whether it changes with time."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import singledispatch

import numpy as np
import pandas as pd

from transmod.core.fit import Fit
from transmod.core.fitting import refit
from transmod.core.problem import Problem
from transmod.core.variants import with_object, with_step_column
from transmod.data import columns
from transmod.data.clock import sort_key
from transmod.data.factors import Factor, Variable
from transmod.data.formula import Formula, Term, quote
from transmod.inference.common_rows import common_models
from transmod.inference.comparison import sequence_table
from transmod.inference.likelihood_ratio import LROptions, lr_test, refusal, wald_between
from transmod.inference.nesting import nest
from transmod.inference.tables import LRTest
from transmod.quantities.table import Table
from transmod.support.arrays import Array
from transmod.support.checks import check_count

_MOVES_PER_TIME = 5
"""With fewer moves than this at each time, on average, single times are too thin to compare."""


def variables_in(problem: Problem, term: Term) -> list[Variable]:
    return [variable for code in term for variable in Factor(code, problem.spec.scope).variables]


def filtered(formula: Formula, keep: Callable[[Term], bool]) -> Formula:
    random = [replace(item, terms=tuple(filter(keep, item.terms))) for item in formula.random]
    terms = tuple(filter(keep, formula.terms))
    return replace(formula, terms=terms or ((),), random=tuple(item for item in random if item.terms))


def with_terms(formula: Formula, terms: list[Term]) -> Formula:
    return replace(
        formula,
        terms=tuple({frozenset(term): term for term in reversed([*formula.terms, *terms])}.values())[::-1],
    )


@singledispatch
def orders_to_test(problem: Problem, max_order: int | None) -> range:
    """The orders that a test goes through."""
    return range((problem.order + 1 if max_order is None else max_order) + 1)


@singledispatch
def of_order(problem: Problem, order: int, depth: int, saturated: bool) -> Problem:
    """The model at another order, holding back ``depth`` steps if its history is in the data."""
    raise NotImplementedError


@singledispatch
def transition_formula(problem: Problem) -> Formula:
    """The formula of the transitions, as the caller wrote it."""
    raise NotImplementedError


@singledispatch
def with_transitions(problem: Problem, formula: Formula) -> Problem:
    """The model with another formula for its transitions, on the same rows."""
    raise NotImplementedError


@singledispatch
def default_periods(problem: Problem) -> tuple[int, int]:
    """The most times that are each given their own matrix, and the number of periods used beyond that."""
    return 100, 10


def test_order(fit: Fit, max_order: int | None = None, *, saturated: bool, settings: LROptions) -> Table:
    """Fit each order from 0 to ``max_order`` on the same rows, and test each against the one before."""
    problem = fit.problem
    orders = orders_to_test(problem, None if max_order is None else check_count("max_order", max_order))
    if fit.record["constraints"] is not None:
        raise ValueError("Constraints do not carry over to other orders. Test the unconstrained fit.")
    depth = max(orders[-1], problem.options.get("hold_back") or 0)
    # From the top, so that a model past a limit is refused before any other is built.
    problems = common_models([of_order(problem, order, depth, saturated) for order in reversed(orders)][::-1])
    fits = [refit(fit, item, progress=settings.progress) for item in problems]
    return sequence_table(fits, pd.RangeIndex(orders.start, orders.stop, name="order"), settings)


@dataclass
class Periods:
    """A formula function that numbers stretches of time."""

    cuts: Array

    def __call__(self, times: pd.Series) -> Array:
        return np.searchsorted(self.cuts, sort_key(columns.clean(times)), side="left")


def test_homogeneity(fit: Fit, periods: int | None, settings: LROptions) -> LRTest:
    """Test whether the transition probabilities change with time."""
    problem = fit.problem
    if fit.record["constraints"] is not None:
        raise ValueError(
            "Constraints do not carry over to a chain that changes with time. Test the unconstrained fit."
        )
    if problem.options["time"] is None:
        problem = with_step_column(problem)
    time, sample = problem.options["time"], problem.sample
    keys = sort_key(sample.panel.times().take(sample.moves))
    n_times, n_moves = len(np.unique(keys)), sample.weights.frequency[sample.panel.group[sample.moves]].sum()
    if n_times < 2:
        raise ValueError(f"Every move is into the same {time!r}, so there are no times to compare.")
    most_times, n_periods = default_periods(problem)
    if periods is None and (n_moves < _MOVES_PER_TIME * n_times or n_times > most_times):
        periods = n_periods
    factor = f"C({quote(time)})"
    if periods is not None:
        cuts = np.quantile(
            keys, np.arange(1, check_count("periods", periods, 2)) / periods, method="inverted_cdf"
        )
        problem, factor = (
            with_object(problem, "period_of", Periods(np.unique(cuts))),
            f"C(period_of({quote(time)}))",
        )
    formula = transition_formula(problem)
    null = filtered(formula, lambda term: all(item.column != time for item in variables_in(problem, term)))
    history = [
        term
        for term in null.terms
        if term and all(item in problem.lags for item in variables_in(problem, term))
    ]
    crossed = [(*term, factor) for term in ([()] if () in null.terms or not history else []) + history]
    problems = common_models(
        [
            with_transitions(problem, item)
            for item in (with_terms(with_terms(null, crossed), list(formula.terms)), null)
        ]
    )
    restricted = (
        fit
        if null == formula and problems[1].only is None and problem is fit.problem
        else refit(fit, problems[1])
    )
    full = refit(fit, problems[0], progress=settings.progress)
    if refusal(full) is None:
        return lr_test(full, restricted, settings)
    wald = wald_between(full, nest(full, restricted))
    return LRTest((wald.chi2, wald.pvalue, wald.df), method="Wald", nobs=full.nobs, n_failed=0)
