"""Where a fitted chain settles, how long it stays, and where it ends."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import pandas as pd

from transmod.chain import summaries
from transmod.core.fit import Fit
from transmod.core.problem import Problem
from transmod.data.factors import Variable
from transmod.quantities import chains, scenarios
from transmod.quantities.chains import crossed, history_index, state_index
from transmod.quantities.horizon import check_horizon, read_targets, until_reached
from transmod.quantities.matrices import known_histories, of_matrix
from transmod.quantities.routes import Route, changing, course_of
from transmod.quantities.scenarios import At, Population, answer_at
from transmod.quantities.table import Table
from transmod.quantities.uncertainty import Answer, Intervals, OfParams
from transmod.support.arrays import Array
from transmod.support.errors import NoAnswerError

_CERTAIN = 1 - 1e-6
"""A state that is reached with less probability than this may never be, so its mean time is infinite."""


def _check_named(problem: Problem, at: At, what: str, variables: list[Variable]) -> None:
    if names := list(dict.fromkeys(item.column for item in variables if scenarios.key_for(item, at) is None)):
        setting = ", ".join(f"{name!r}: value" for name in names)
        raise NoAnswerError(
            f"The chain changes with time, through {', '.join(map(repr, names))}, so it has no {what}. Use "
            f"occupancy(), or name one matrix with at={{{setting}}}. What repeats can go in "
            "stationary(cycle=)."
        )


def _has_clock(problem: Problem, at: At, what: str) -> bool:
    """Clocks can advance for ever. Any other covariate that changes must be held."""
    others = [item for item in changing(problem) if course_of(problem, item).kind != "clock"]
    _check_named(problem, at, what, others)
    return any(
        Route(problem, at, {}).varies(item)
        for item in changing(problem)
        if item not in others and not _is_label(problem, item, at)
    )


def _is_label(problem: Problem, variable: Variable, at: At) -> bool:
    """A clock with an effect for each of its values cannot advance past the data, so ``at`` holds it."""
    design = problem.designs["transition"]
    coded = (design.factors[code] for code in design.learned["levels"])
    return scenarios.key_for(variable, at) is not None and any(
        factor.takes_labels and variable in factor.variables for factor in coded
    )


def _long_run(fit: Fit, at: At, what: str, summary: Callable[[Array], Array]) -> tuple[Array, OfParams]:
    _check_named(fit.problem, at, what, changing(fit.problem))
    return of_matrix(fit, at, "first", summary)


def stationary(fit: Fit, at: Any = None, *, contrast: Any = None, intervals: Intervals) -> Table:
    """The long-run share of time in each state, indexed by ``state``."""
    size = len(fit.problem.space)

    def question(one: At) -> Answer:
        known = known_histories(fit, one)
        found = _long_run(
            fit,
            one,
            "stationary law",
            lambda probs: summaries.by_state(summaries.stationary(probs, known), size),
        )
        return Answer(state_index(fit.problem), *found, 0.0, 1.0)

    return answer_at(fit, question, at, contrast, intervals)


def periodic_law(fit: Fit, cycle: Any, at: Any, *, contrast: Any, intervals: Intervals) -> Table:
    """The law that each place in a repeating cycle of covariates has in the long run."""
    problem, space = fit.problem, fit.problem.space
    cycle = dict(cycle.items()) if isinstance(cycle, pd.DataFrame) else cycle
    shapes = {np.shape(values) for values in cycle.values()} if isinstance(cycle, Mapping) else set()
    if len(shapes) != 1 or len(shape := shapes.pop()) != 1:
        raise ValueError("cycle takes each covariate's values over one period, such as {'hour': range(24)}.")
    period = check_horizon("The length of cycle", shape[0])
    cycle = {key: list(values) for key, values in cycle.items()}
    scenarios.check_keys(problem, cycle, "cycle")
    variables = scenarios.covariates(problem, ["transition"])
    keys = {item: key for item in variables if (key := scenarios.key_for(item, cycle)) is not None}
    name, labels = next(iter(cycle.items()))
    places = (
        pd.Index(labels, name=name)
        if len(set(labels)) == period
        else pd.RangeIndex(1, period + 1, name="step")
    )
    nodes, weights = scenarios.prior_nodes(problem, ["transition"])

    def question(one: At) -> Answer:
        if both := set(one) & set(cycle):
            raise ValueError(f"{both.pop()!r} is set by cycle=, so at and contrast cannot name it.")
        setting = {**one, **{key: values[0] for key, values in cycle.items()}}
        _check_named(problem, setting, "periodic law", changing(problem))
        known = known_histories(fit, setting)

        def prepare(some: Population) -> OfParams:
            values = dict(some.take(np.tile(np.arange(len(some)), period)).values)
            for item, key in keys.items():
                place = (np.arange(period) - (item.steps if key == item.column else 0)) % period
                values[item] = scenarios.as_column(problem, item, cycle[key]).take(
                    np.repeat(place, len(some))
                )
            probs = chains.transitions(problem, values, period * len(some), nodes)

            def of_params(params: Array) -> Array:
                tables = probs(params)
                tables = tables.reshape(len(tables), period, len(some), *tables.shape[2:]).swapaxes(0, 1)
                whole_cycle = np.diag(known.astype(float))
                for table in tables:
                    whole_cycle = summaries.advance(whole_cycle, table)
                laws = [summaries.stationary(whole_cycle, known)[:, :, None]]
                for table in tables:
                    laws.append(summaries.advance(laws[-1], table))
                by_place = summaries.by_state(np.concatenate(laws[1:], axis=2), len(space))
                return by_place.reshape(*by_place.shape[:2], -1)

            return of_params

        rows = scenarios.population(problem, [item for item in variables if item not in keys], one, "first")
        cost = len(space.histories) * (period * len(space) + len(space.histories))
        return Answer(
            crossed(places, state_index(problem)),
            *scenarios.average(fit, rows, weights, prepare, cost),
            0.0,
            1.0,
        )

    return answer_at(fit, question, at, contrast, intervals)


def sojourn(fit: Fit, at: Any = None, *, contrast: Any = None, intervals: Intervals) -> Table:
    """The expected number of steps in one stay, indexed by ``state``."""

    def question(one: At) -> Answer:
        known = known_histories(fit, one)
        found = _long_run(fit, one, "single sojourn time", lambda probs: summaries.sojourn(probs, known))
        return Answer(state_index(fit.problem), *found, 1.0)

    return answer_at(fit, question, at, contrast, intervals)


def first_passage(fit: Fit, to: Any, at: Any = None, *, contrast: Any = None, intervals: Intervals) -> Table:
    """The expected steps until the chain first reaches a state, or any of a list, indexed by the other
    states."""
    problem = fit.problem
    targets = read_targets(problem, to)

    def question(one: At) -> Answer:
        sources = known_histories(fit, one) & ~targets
        if _has_clock(problem, one, "single passage time"):
            value, function = until_reached(fit, one, sources, targets[:, None])
            found: tuple[Array, OfParams] = _mean_steps(value), lambda params: _mean_steps(function(params))
        else:
            found = of_matrix(
                fit, one, "first", lambda probs: summaries.first_passage(probs, sources, targets)
            )
        return Answer(history_index(problem, np.flatnonzero(sources)), *found, 1.0)

    return answer_at(fit, question, at, contrast, intervals)


def _mean_steps(arrivals: Array) -> Array:
    reached, steps = np.split(arrivals, 2)
    return np.where(reached > _CERTAIN, steps / reached, np.inf)


def absorption(fit: Fit, at: Any = None, *, contrast: Any = None, intervals: Intervals) -> Table:
    """The probability of ending in each absorbing state, indexed by ``from`` and ``to``."""
    problem, space = fit.problem, fit.problem.space
    if not space.absorbing.any():
        raise NoAnswerError(
            "The model has no absorbing state. Name those that are never left in absorbing=, or use "
            "stationary()."
        )
    ends = space.histories[:, -1:] == np.flatnonzero(space.absorbing)

    def question(one: At) -> Answer:
        sources = known_histories(fit, one) & ~ends.any(axis=1)
        if _has_clock(problem, one, "single absorption law"):
            (value, function), shares = until_reached(fit, one, sources, ends), slice(-sources.sum())
            found: tuple[Array, OfParams] = value[shares], lambda params: function(params)[shares]
        else:
            found = of_matrix(
                fit,
                one,
                "first",
                lambda probs: summaries.absorption(probs, sources, ends).reshape(*probs.shape[:2], -1),
            )
        return Answer(
            crossed(
                history_index(problem, np.flatnonzero(sources)), state_index(problem, "to", space.absorbing)
            ),
            *found,
            0.0,
            1.0,
        )

    return answer_at(fit, question, at, contrast, intervals)
