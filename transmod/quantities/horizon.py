"""Where a fitted chain is over the next steps."""

from collections.abc import Callable, Container, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from transmod.chain import summaries
from transmod.core.fit import Fit
from transmod.core.problem import Problem
from transmod.data import columns
from transmod.data.factors import Variable
from transmod.quantities import chains, scenarios
from transmod.quantities.chains import crossed, state_index
from transmod.quantities.routes import Route
from transmod.quantities.scenarios import At, Population, answer_at
from transmod.quantities.table import Table
from transmod.quantities.uncertainty import Answer, Intervals, OfParams
from transmod.support.arrays import Array
from transmod.support.checks import LIMITS, check_count, check_limit
from transmod.support.errors import NoAnswerError
from transmod.support.tolerances import NEGLIGIBLE, POSITIVE


def over_steps(
    fit: Fit,
    route: Route,
    horizon: int,
    start: Array | None,
    summary: Callable[[list[Array]], Array],
    *,
    is_first: bool = False,
    stops: Array | None = None,
    by_elapsed: bool = False,
) -> tuple[Array, OfParams]:
    """Average a function of the (node, row, start, history) laws at each step.

    ``start`` is (start, history) laws, by default the groups' own. If it ``is_first`` it is the groups' first
    state, which tells of their random effects. Whatever reaches the histories ``stops`` goes no further.
    With ``by_elapsed`` each law is multiplied by the time that its step spans.
    """
    problem, space = fit.problem, fit.problem.space
    first_part = problem.first_part
    is_drawn = start is None and problem.starts_from_fitted_law
    has_effects = problem.initial != "conditional" and bool(problem.designs[first_part].formula.random)
    informs = is_first and has_effects and not is_drawn
    of_moves = scenarios.covariates(problem, ["transition"])
    of_start = scenarios.covariates(problem, [first_part]) if is_drawn or informs else []
    from_history = [
        item
        for item in of_moves
        if is_first
        and problem.lags
        and item[:2] == (problem.endog_names, "first")
        and not scenarios.key_for(item, route.at)
    ]
    of_moves = [item for item in of_moves if item not in from_history]
    of_time = [Variable(problem.options["time"])] if by_elapsed else []
    extras = ["history"] if start is None and not is_drawn else []
    rows = route.population([*of_moves, *of_start, *of_time], 0 if of_start or of_time else 1, extras)
    if start is not None and (from_history or informs):
        rows = _with_each_start(rows, start[0])
    nodes, weights = scenarios.prior_nodes(
        problem, ["transition", *([first_part] if is_drawn or informs else [])]
    )
    n_tables = horizon if any(map(route.varies, of_moves)) else 1

    def prepare(some: Population) -> OfParams:
        values = route.values(of_moves, some, range(1, n_tables + 1))
        for item in from_history:
            states = space.histories[np.tile(some.extras["history"], n_tables), item.steps - 1]
            values[item] = columns.categorical(states, space.labels, ordered=True)
        probs = chains.transitions(problem, values, n_tables * len(some), nodes)
        if is_drawn or informs:
            firsts = chains.first_histories(problem, route.values(of_start, some, range(1)), len(some), nodes)
        law = (
            np.eye(len(space.histories))[some.extras["history"], None] if "history" in some.extras else start
        )

        spans = route.spans(some, horizon) if by_elapsed else None

        def of_params(params: Array) -> Array:
            tables = probs(params)
            tables = np.ascontiguousarray(
                tables.reshape(len(tables), n_tables, len(some), *tables.shape[2:]).swapaxes(0, 1)
            )
            if stops is not None:
                tables[..., stops, :] = 0
            laws: list[Any] = [firsts(params)[:, :, None] if is_drawn else law]
            if informs:
                evidence = firsts(params)[:, :, None] + POSITIVE
                laws[0] = laws[0] * evidence / np.tensordot(weights, evidence, 1)
            for step in range(horizon):
                laws.append(summaries.advance(laws[-1], tables[min(step, n_tables - 1)]))
            if spans is None:
                return summary(laws[1:])
            return summary(
                [at_step * span[:, None, None] for at_step, span in zip(laws[1:], spans, strict=True)]
            )

        return of_params

    return scenarios.average(
        fit, rows, weights, prepare, len(space.histories) * (len(space) * n_tables + horizon)
    )


def _with_each_start(rows: Population, law: Array) -> Population:
    histories = np.flatnonzero(law)
    copies = rows.take(np.tile(np.arange(len(rows)), len(histories)))
    history = np.repeat(histories, len(rows))
    return replace(
        copies, weights=copies.weights * law[history], extras={**copies.extras, "history": history}
    )


def until_reached(fit: Fit, at: At, sources: Array, ends: Array) -> tuple[Array, OfParams]:
    """For a chain with a clock, the (source, end) probabilities of first reaching each set of histories,
    given as (history, end) marks, followed by each source's steps times the probability of arriving at that
    step."""
    route, starts, stops = (
        Route(fit.problem, at, {}),
        np.eye(len(sources))[sources],
        np.asarray(ends.any(axis=1)),
    )

    def arrivals(laws: list[Array]) -> Array:
        by_step = np.array(laws) @ ends
        timed = np.tensordot(np.arange(1, len(laws) + 1), by_step.sum(axis=-1), 1)
        return np.concatenate([by_step.sum(axis=0).reshape(*timed.shape[:2], -1), timed], axis=-1)

    horizon, before, n_shares = 64, None, len(starts) * ends.shape[1]
    while horizon <= LIMITS["steps of horizon"]:
        value, function = over_steps(fit, route, horizon, starts, arrivals, stops=stops)
        reached = value[:n_shares].reshape(len(starts), -1).sum(axis=1)
        if (reached > 1 - NEGLIGIBLE).all() or (
            before is not None and (reached - before <= NEGLIGIBLE * before).all()
        ):
            return value, function
        horizon, before = 2 * horizon, reached
    raise NoAnswerError(
        f"As its clocks advance, the chain is still arriving after {horizon // 2:,} steps. Use occupancy() "
        "or time_in_state() over a horizon."
    )


def check_horizon(option: str, steps: Any) -> int:
    check_limit(
        "steps of horizon", check_count(option, steps), "For the long run, use stationary() or absorption()."
    )
    return int(steps)


def read_path(problem: Problem, path: Any, horizon: int, also: Container[str] = ()) -> At:
    if path is None:
        return {}
    path = dict(path.items()) if isinstance(path, pd.DataFrame) else path
    if not isinstance(path, Mapping) or any(
        np.shape(route) != (horizon,) or pd.isna(np.asarray(route)).any() for route in path.values()
    ):
        raise ValueError(f"path must give each of its covariates one value for each of the {horizon} steps.")
    scenarios.check_keys(problem, {key: None for key in path if key not in also}, "path")
    return dict(path)


def read_targets(problem: Problem, to: Any) -> Array:
    """Mark the histories that end in a state, or in any of a list."""
    states = to if isinstance(to, list | set) else [to]
    if not states:
        raise ValueError("to must name at least one state.")
    return np.isin(problem.space.histories[:, -1], [problem.space.code(state, "to") for state in states])


def read_start(problem: Problem, start: Any) -> Array | None:
    """A (1, history) law, from a state, a history, or a law of either."""
    space = problem.space
    if start is None:
        return None
    start = start.to_dict() if isinstance(start, pd.Series) else start
    is_history = isinstance(start, tuple) or (
        isinstance(start, list)
        and len(start) == space.depth > 1
        and all(item in space.labels and not isinstance(item, float) for item in start)
    )
    if is_history and len(start) == max(space.depth, 1):
        start = {tuple(start): 1.0}
    elif not isinstance(start, Mapping) and not np.ndim(start):
        start = {start: 1.0}
    elif not isinstance(start, Mapping):
        by_history = len(start) == len(space.histories)
        labels = (
            [space.history_label(history) for history in range(len(space.histories))]
            if by_history
            else space.labels
        )
        if len(start) != len(labels) or any(isinstance(item, str) for item in start):
            raise ValueError(
                f"start must be a state, a tuple of {max(space.depth, 1)} states, or a law of the "
                f"{len(space)} states."
            )
        start = dict(zip(labels, start, strict=True))
    law = np.zeros(len(space.histories))
    for key, share in start.items():
        states = (
            key
            if isinstance(key, tuple) and len(key) == space.histories.shape[1]
            else (key,) * space.histories.shape[1]
        )
        law[(space.histories == [space.code(state, "start") for state in states]).all(axis=1)] += share
    if law.min() < 0 or abs(law.sum() - 1) > 0.011 or law[~space.possible].any():
        raise ValueError(
            "start must be a law: not negative, summing to one, and with no forbidden move in a history."
        )
    return np.asarray(law[None] / law.sum())


def occupancy(
    fit: Fit,
    horizon: int,
    start: Any = None,
    at: Any = None,
    *,
    path: Any = None,
    contrast: Any = None,
    intervals: Intervals,
) -> Table:
    """The probability of each state at steps 1 to ``horizon`` after the start, indexed by ``step`` and
    ``state``."""
    law, path = (
        read_start(fit.problem, start),
        read_path(fit.problem, path, horizon),
    )
    return answer_at(
        fit,
        lambda one: occupied(fit, Route(fit.problem, one, path), horizon, law),
        at,
        contrast,
        intervals,
    )


def occupied(fit: Fit, route: Route, horizon: int, law: Array | None) -> Answer:
    problem = fit.problem
    index = crossed(pd.RangeIndex(1, horizon + 1, name="step"), state_index(problem))

    def summary(laws: list[Array]) -> Array:
        return summaries.by_state(np.concatenate(laws, axis=2), len(problem.space)).reshape(
            *laws[0].shape[:2], -1
        )

    return Answer(index, *over_steps(fit, route, horizon, law, summary, is_first=True), 0.0, 1.0)


def first_passage_probs(
    fit: Fit, to: Any, horizon: int, start: Any, at: Any, *, path: Any, contrast: Any, intervals: Intervals
) -> Table:
    """The probability of having been in some states by each step."""
    problem, law, targets = fit.problem, read_start(fit.problem, start), read_targets(fit.problem, to)
    path = read_path(problem, path, horizon)

    def summary(laws: list[Array]) -> Array:
        # Whatever begins in a target is stopped there, so it is what the first step lacks.
        already = 1 - laws[0].sum(axis=-1) if law is None else law[0, targets].sum()
        return np.asarray(already + np.cumsum(np.concatenate(laws, axis=2) @ targets, axis=-1))

    def question(one: At) -> Answer:
        found = over_steps(
            fit, Route(problem, one, path), horizon, law, summary, is_first=True, stops=targets
        )
        return Answer(pd.RangeIndex(1, horizon + 1, name="step"), *found, 0.0, 1.0)

    return answer_at(fit, question, at, contrast, intervals)
