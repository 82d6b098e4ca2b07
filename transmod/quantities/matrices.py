"""A fitted chain's transition matrix, and the law of its first state."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd

from transmod.chain import summaries
from transmod.core.fit import Fit
from transmod.core.mixing import mixing_of
from transmod.core.problem import Problem
from transmod.quantities import chains, scenarios
from transmod.quantities.chains import crossed, history_index, state_index
from transmod.quantities.horizon import over_steps, read_path
from transmod.quantities.routes import Route
from transmod.quantities.scenarios import At, Population, answer_at
from transmod.quantities.table import Table
from transmod.quantities.uncertainty import Answer, Intervals, OfParams, kept_table
from transmod.support.arrays import Array
from transmod.support.errors import warn
from transmod.support.tolerances import POSITIVE


def of_matrix(fit: Fit, at: At, over: str, summary: Callable[[Array], Array]) -> tuple[Array, OfParams]:
    """Average a function of each row's (history, next state) matrix."""
    problem = fit.problem
    rows = scenarios.population(problem, scenarios.covariates(problem, ["transition"]), at, over)
    nodes, weights = scenarios.prior_nodes(problem, ["transition"])

    def prepare(some: Population) -> OfParams:
        probs = chains.transitions(problem, some.values, len(some), nodes)
        return lambda params: summary(probs(params))

    return scenarios.average(
        fit, rows, weights, prepare, problem.space.histories.shape[0] * len(problem.space)
    )


def one_step(fit: Fit, at: At) -> Answer:
    problem = fit.problem
    listed = np.flatnonzero(problem.space.possible)
    value, function = of_matrix(
        fit, at, "moves", lambda probs: probs[:, :, listed].reshape(*probs.shape[:2], -1)
    )
    return Answer(
        crossed(history_index(problem, listed), state_index(problem, "to")), value, function, 0.0, 1.0
    )


def unknown_rows(problem: Problem, table: Table) -> list[str]:
    """Why a row of one-step probabilities is NaN, if one is."""
    shape = -1, problem.space.possible.sum(), len(problem.space)
    unknown = np.isnan(table["estimate"].to_numpy()).reshape(shape).all(axis=2).any(axis=0)
    return [
        chains.unknown_row_message(problem, history)
        for history in np.flatnonzero(problem.space.possible)[unknown][:1]
    ]


def known_histories(fit: Fit, at: At) -> Array:
    """Where questions start from: every state, or of longer histories the ones that the fit knows about."""
    problem = fit.problem
    if problem.space.depth <= 1 or not problem.lags:
        return problem.space.possible
    rows = scenarios.population(problem, scenarios.covariates(problem, ["transition"]), at, "moves")
    design = problem.history_design(rows.sample(1).values, 1)[0]
    return np.asarray(problem.space.possible & ~np.isnan(design).any(axis=(1, 2)))


def transition_probs(
    fit: Fit,
    at: Any = None,
    steps: int = 1,
    *,
    path: Any = None,
    contrast: Any = None,
    intervals: Intervals,
) -> Table:
    """The probability of each state ``steps`` later, indexed by ``from`` and ``to``."""
    return _transition_table(fit, at, steps, path, contrast, intervals)


def _transition_table(fit: Fit, at: Any, steps: int, path: Any, contrast: Any, intervals: Intervals) -> Table:
    if steps > 1 or path is not None:
        path = read_path(fit.problem, path, steps)
        return answer_at(fit, lambda one: _several_steps(fit, one, path, steps), at, contrast, intervals)
    table = matrix_table(fit, at, contrast, intervals)
    for message in unknown_rows(fit.problem, table):
        warn(message)
    return table


def matrix_table(fit: Fit, at: Any, contrast: Any, intervals: Intervals) -> Table:
    """``transition_probs`` for one step, without its warning."""
    if (
        at is None
        and contrast is None
        and (kept := kept_table(fit, "transition_probs", intervals)) is not None
    ):
        return kept
    return answer_at(fit, lambda one: one_step(fit, one), at, contrast, intervals)


def _several_steps(fit: Fit, at: At, path: At, steps: int) -> Answer:
    problem = fit.problem
    known = known_histories(fit, {**{key: next(iter(route)) for key, route in path.items()}, **at})
    value, function = over_steps(
        fit,
        Route(problem, at, path),
        steps,
        np.eye(len(known))[known],
        lambda laws: summaries.by_state(laws[-1], len(problem.space)).reshape(*laws[-1].shape[:2], -1),
    )
    return Answer(
        crossed(history_index(problem, np.flatnonzero(known)), state_index(problem, "to")),
        value,
        function,
        0.0,
        1.0,
    )


def transition_matrix(
    fit: Fit, at: Any = None, steps: int = 1, *, path: Any = None, group: Any = None
) -> pd.DataFrame:
    """The estimates of ``transition_probs`` as a matrix, with the origin in rows."""
    problem = fit.problem
    if group is not None:
        if steps != 1 or path is not None:
            raise ValueError("group= gives the matrix of one step.")
        return _own_matrix(fit, group, at or {})
    return as_matrix(problem, _transition_table(fit, at, steps, path, None, Intervals(wanted=False)))


def as_matrix(problem: Problem, table: Table) -> pd.DataFrame:
    estimates = table["estimate"]
    size = len(problem.space)
    return pd.DataFrame(
        estimates.to_numpy().reshape(-1, size),
        estimates.index[::size].droplevel(-1),
        state_index(problem, "to"),
    )


def initial_probs(fit: Fit, at: Any = None, *, contrast: Any = None, intervals: Intervals) -> Table:
    """The law of the first state, indexed by ``state``."""
    problem, space = fit.problem, fit.problem.space
    if at is None and contrast is None and (kept := kept_table(fit, "initial_probs", intervals)) is not None:
        return kept
    first_state = np.eye(len(space))[space.histories[:, 0]]

    def question(one: At) -> Answer:
        if problem.initial == "conditional":
            if one:
                raise ValueError(
                    "The fit conditions on the first states. To relate them to covariates, give initial= a "
                    "formula."
                )
            rows = scenarios.population(problem, [], {}, "first", ["history"])
            shares = rows.weights @ first_state[rows.extras["history"]]
            groups = problem.sample.panel.group[problem.averaged_rows("first")]
            weights, counts = problem.sample.weights.group[groups], problem.sample.weights.frequency[groups]
            size = weights.sum() ** 2 / (weights**2 / np.maximum(counts, POSITIVE)).sum()
            return Answer(
                state_index(problem),
                shares,
                lambda _: shares,
                0.0,
                1.0,
                np.sqrt(shares * (1 - shares) / size),
                size=size,
            )
        part = problem.first_part
        rows = scenarios.population(problem, scenarios.covariates(problem, [part]), one, "initial")
        nodes, weights = scenarios.prior_nodes(problem, [part])

        def prepare(some: Population) -> OfParams:
            laws = chains.first_histories(problem, some.values, len(some), nodes)
            return lambda params: laws(params) @ first_state

        return Answer(
            state_index(problem),
            *scenarios.average(fit, rows, weights, prepare, len(first_state) ** 2),
            0.0,
            1.0,
        )

    return answer_at(fit, question, at, contrast, intervals)


def _own_matrix(fit: Fit, group: Any, at: At) -> pd.DataFrame:
    problem, sample, point = fit.problem, fit.problem.sample, fit.estimate.point
    scenarios.check_keys(problem, at, "at")
    labels = sample.units.labels
    if group not in labels:
        raise ValueError(f"There is no {labels.name} {group!r} in the data.")
    unit = labels.get_loc(group)
    rows = sample.moves[sample.units.of_group[sample.panel.group[sample.moves]] == unit]
    variables = scenarios.covariates(problem, ["transition"])
    if len(rows) == 0 and not all(scenarios.key_for(item, at) for item in variables):
        raise ValueError(
            f"{labels.name} {group!r} has no modelled move to take covariates from. Give them in at=."
        )
    n_rows = max(len(rows), 1) if variables else 1
    values = {
        item: sample.values[item].take(rows)
        if (key := scenarios.key_for(item, at)) is None
        else scenarios.constant(problem, item, at[key], n_rows)
        for item in variables
    }
    with np.errstate(all="ignore"):
        nodes, weights = mixing_of(problem).nodes_of_unit(point, unit) or scenarios.prior_nodes(
            problem, ["transition"]
        )
        probs = chains.transitions(problem, values, n_rows, nodes)(point).mean(axis=1)
    listed = np.flatnonzero(problem.space.possible)
    return pd.DataFrame(
        (probs * weights.reshape(-1, 1, 1)).sum(axis=0)[listed],
        history_index(problem, listed),
        pd.Index(problem.states, name="to"),
    )
