"""Time spent in each state: over a horizon, with rewards, and over a life."""

from collections.abc import Mapping
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from transmod.chain import summaries
from transmod.core.fit import Fit
from transmod.core.problem import Problem
from transmod.data import columns
from transmod.data.clock import as_numbers
from transmod.data.courses import Course, learn_course
from transmod.data.factors import Variable
from transmod.quantities import scenarios
from transmod.quantities.chains import crossed, history_index, state_index
from transmod.quantities.horizon import check_horizon, over_steps, read_path, read_start
from transmod.quantities.matrices import known_histories
from transmod.quantities.routes import Route
from transmod.quantities.scenarios import At, answer_at
from transmod.quantities.table import Table
from transmod.quantities.uncertainty import Answer, Intervals, OfParams
from transmod.support.arrays import Array, changes
from transmod.support.errors import NoAnswerError
from transmod.support.tolerances import NEGLIGIBLE

_UNEVEN = 0.15
"""Steps that differ from their mean length by more than this share are not one unit. Months pass."""
_STANDS_FOR_AGE = 0.8
"""Covariates that explain this share of the age's variance are a recoding of it, or the age at entry."""


def _weighted_time(
    fit: Fit, route: Route, weights: Array, law: Array | None, by_elapsed: bool = False
) -> tuple[Array, OfParams]:
    """(answer, state) sums of the occupancy at each step, under (answer, step) weights."""

    def summary(laws: list[Array]) -> Array:
        totals = [
            sum(weight * at_step for weight, at_step in zip(row, laws, strict=True) if weight)
            for row in weights
        ]
        by_state = [
            summaries.by_state(np.broadcast_to(total, laws[0].shape)[:, :, 0], len(fit.problem.space))
            for total in totals
        ]
        return np.concatenate(by_state, axis=-1)

    return over_steps(fit, route, weights.shape[1], law, summary, is_first=True, by_elapsed=by_elapsed)


def _read_rewards(problem: Problem, rewards: Any) -> Array:
    space = problem.space
    rewards = rewards.to_dict() if isinstance(rewards, pd.Series) else rewards
    if isinstance(rewards, Mapping):
        by_code = {space.code(state, "rewards"): value for state, value in rewards.items()}
        rewards = [by_code.get(code, 0) for code in range(len(space))]
    values = np.asarray(rewards)
    if values.shape != (len(space),) or values.dtype.kind not in "biuf" or not np.isfinite(values).all():
        raise ValueError(
            f"rewards takes a number for each of the states {space.labels}, or a mapping to some."
        )
    return values.astype(float)


def _step_weights(n_steps: int, discount: Any, elapsed: Any) -> Array:
    if not isinstance(discount, Real) or not 0 <= float(discount) < 1:
        raise ValueError(f"discount is a rate for each step, such as 0.03 for 3%, not {discount!r}.")
    weights = (1 + float(discount)) ** -np.arange(1.0, n_steps + 1)
    if isinstance(elapsed, bool | np.bool_):
        return weights
    lengths = np.asarray(elapsed)
    if lengths.shape != (n_steps,) or lengths.dtype.kind not in "iuf" or not (lengths >= 0).all():
        raise ValueError(f"elapsed must be True, False, or the length of each of the {n_steps} steps.")
    return np.asarray(weights * lengths)


def _with_total(problem: Problem, states: Array | slice = slice(None)) -> pd.Index:
    labels = list(state_index(problem, which=states))
    return pd.Index([*labels, columns.unused_name("total", problem.states)], name="state", dtype=object)


def _mapped(found: tuple[Array, OfParams], matrix: Array) -> tuple[Array, OfParams]:
    """Multiply each answer's states by a (state, cell) matrix."""
    value, function = found

    def by_cell(values: Array) -> Array:
        return np.ravel(values.reshape(-1, len(matrix)) @ matrix)

    return by_cell(value), lambda params: by_cell(function(params))


def time_in_state(
    fit: Fit,
    horizon: Any,
    start: Any,
    at: Any,
    *,
    path: Any,
    contrast: Any,
    rewards: Any,
    discount: Any,
    elapsed: Any,
    intervals: Intervals,
) -> Table:
    """Occupancy summed over the steps, up to each horizon."""
    problem, law = fit.problem, read_start(fit.problem, start)
    horizons = [check_horizon("horizon", item) for item in (horizon if np.ndim(horizon) else [horizon])]
    if not horizons or len(set(horizons)) < len(horizons):
        raise ValueError("horizon must be a number of steps, or a list of different ones.")
    n_steps, size = max(horizons), len(problem.space)
    path, by_elapsed = read_path(problem, path, n_steps), not np.ndim(elapsed) and bool(elapsed)
    weights = _step_weights(n_steps, discount, elapsed) * (np.arange(n_steps) < np.array(horizons)[:, None])
    is_even = problem.learned["clock"]["unit"] == "number"
    if by_elapsed and (problem.options["time"] is None or (problem.options["time"] in path and not is_even)):
        raise ValueError(
            "elapsed=True needs the model's time=, and that no path replaces it. Give elapsed= the length of "
            "each step instead."
        )
    if by_elapsed and is_even:
        weights, by_elapsed = weights * problem.learned["clock"]["size"], False
    cells, index = np.eye(size), state_index(problem)
    if rewards is not None:
        values = _read_rewards(problem, rewards)
        cells, index = np.column_stack([np.diag(values), values]), _with_total(problem)
    if np.ndim(horizon):
        index = crossed(pd.Index(horizons, name="horizon"), index)
    # A cell is least, or greatest, if the whole time is spent in one state.
    lowest, highest = cells.min(axis=0), cells.max(axis=0)
    if size == 1:
        lowest, highest = np.minimum(lowest, 0), np.maximum(highest, 0)
    low, high = np.outer(weights.sum(axis=1), lowest).ravel(), np.outer(weights.sum(axis=1), highest).ravel()
    if by_elapsed:  # The whole time differs by group.
        low, high = np.where(low < 0, -np.inf, 0), np.full(len(high), np.inf)

    def question(one: At) -> Answer:
        found = _weighted_time(fit, Route(problem, one, path), weights, law, by_elapsed)
        return Answer(index, *_mapped(found, cells), low, high)

    return answer_at(fit, question, at, contrast, intervals)


def _age_course(problem: Problem, column: str) -> Course:
    if column == problem.options["time"]:
        return Course("clock", 1.0, by_time=True)
    if column in problem.courses:
        return problem.courses[column]
    if not problem.has_data or column not in columns.column_names(problem.panel.frame):
        raise ValueError(
            f"The fit has no column {column!r}. Name the one that holds the age in column=. A saved fit "
            "keeps only the columns that its formulas read."
        )
    return learn_course(problem.panel, column, problem.followed(problem.panel))


def _age_per_step(problem: Problem, column: str, course: Course) -> float:
    rule = problem.learned["clock"]
    if course.kind != "clock" or course.rate <= 0:
        raise NoAnswerError(
            f"{column!r} does not advance with the steps, so it is not the current age. If it is the age at "
            "entry, add the time since then to it, and refit."
        )
    if not course.by_time:
        return course.rate
    if rule["unit"] == "number":
        return float(course.rate * rule["size"])
    panel = problem.panel
    if column == panel.time and panel.times().dtype.kind not in "iuf":
        raise ValueError(f"Column {column!r} holds dates or durations. Name an age in numbers in column=.")
    within = ~changes(panel.group)[1:]
    lengths = course.rate * np.diff(as_numbers(panel.times()))[within] / np.diff(panel.step)[within]
    if np.abs(lengths / lengths.mean() - 1).max() > _UNEVEN:
        raise NoAnswerError(
            f"A step spans from {lengths.min():.3g} to {lengths.max():.3g} of {column!r}, so a life is no "
            "number of steps. Refit with one step=, or use time_in_state(elapsed=True)."
        )
    return float(lengths.mean())


def _trapezoid(span: float, length: float) -> tuple[float, Array]:
    """The weights of the start and of each later step, in an integral whose last step may be a part one."""
    n_steps = check_horizon("to_age", max(int(np.ceil(span / length - NEGLIGIBLE)), 1))
    shares = np.minimum(span / length - np.arange(n_steps), 1)
    to_end = length * shares**2 / 2
    to_beginning = length * shares - to_end
    return float(to_beginning[0]), to_end + np.append(to_beginning[1:], 0)


def _check_only_age(problem: Problem, column: str, given: At) -> None:
    """Refuse other covariates that stand for the age, since they would keep the values that the data have."""
    others = [
        item
        for item in scenarios.covariates(problem, ["transition"])
        if item.column not in (column, *problem.response_columns) and scenarios.key_for(item, given) is None
    ]
    if not problem.has_data:  # Then there is nothing to average over, which is refused in any case.
        return
    values, rows = problem.sample.values, problem.sample.moves
    numeric = [item for item in others if isinstance(values[item], np.ndarray)]
    table = np.column_stack([values[item][rows] for item in (Variable(column), *numeric)]).astype(float)
    table = table[~np.isnan(table).any(axis=1)]
    table -= table.mean(axis=0)
    slopes = np.linalg.lstsq(table[:, 1:], table[:, 0], rcond=None)[0]
    if numeric and (table[:, 1:] @ slopes).var() > _STANDS_FOR_AGE * table[:, 0].var():
        name = numeric[np.argmax(np.abs(slopes) * table[:, 1:].std(axis=0))].column
        raise NoAnswerError(
            f"{name!r} all but determines {column!r}, yet would not move to the age that is asked for. Write "
            f"the formula in {column!r} itself, as in I({column} - 70), or set {name!r} in at=."
        )


def _ageing(problem: Problem, at: At, path: At, column: str, course: Course, ages: Array) -> Route:
    """The route of somebody who has the given ages at steps 0, 1, ..., with their lags before those."""
    every = scenarios.covariates(problem, list(problem.designs))
    variables = [item for item in every if item[:2] == (column, "value")]
    if column in {**at, **path} or any(scenarios.key_for(item, {**at, **path}) for item in variables):
        raise ValueError(f"{column!r} is set by age=, so at, path and contrast cannot name it.")
    n_steps, design = len(ages) - 1, problem.designs["transition"]
    held = {key: values if np.ndim(values) else [values] * n_steps for key, values in path.items()}
    as_labels = [
        design.factors[code] for code in design.learned["levels"] if design.factors[code].takes_labels
    ]
    own = {}
    for item in variables:
        values = ages[1:] - item.steps * (ages[1] - ages[0])
        if course.resolution and not course.is_exact:  # Age last birthday is half a year short on average.
            whole = np.floor(values / course.resolution + NEGLIGIBLE) * course.resolution
            is_label = any(item in factor.variables for factor in as_labels)
            values = whole if is_label else values - course.resolution / 2
        own[str(item)] = values
    first = {key: values[0] for key, values in own.items()}
    if column == problem.options["time"] and problem.learned["clock"]["unit"] == "number":
        first[column] = ages[1]
    return Route(problem, {**at, **first}, {**read_path(problem, held, n_steps), **own})


def life_expectancy(
    fit: Fit,
    age: Any,
    to_age: float,
    column: str,
    *,
    start: Any,
    at: Any,
    path: Any,
    contrast: Any,
    intervals: Intervals,
) -> Table:
    """The expected time in each living state between two ages."""
    problem, space = fit.problem, fit.problem.space
    living, ages = ~space.absorbing, np.atleast_1d(age)
    if living.all() or not living.any():
        raise NoAnswerError("A life needs an end. Refit with absorbing=, or use time_in_state().")
    if ages.ndim > 1 or ages.size == 0 or ages.dtype.kind not in "iuf" or not (ages < to_age).all():
        raise ValueError(f"age must be a number below to_age={to_age!r}, or a list of them, not {age!r}.")
    if not np.isfinite(to_age):
        raise ValueError("to_age must be finite. Give an age that nobody reaches.")
    course, path = _age_course(problem, column), {} if path is None else dict(path.items())
    length, given = _age_per_step(problem, column, course), read_start(problem, start)
    cells = np.column_stack([np.eye(len(space))[:, living], living])

    def from_law(one: At, first_age: float, law: Array) -> tuple[Array, OfParams]:
        of_start, weights = _trapezoid(to_age - first_age, length)
        route = _ageing(problem, one, path, column, course, first_age + length * np.arange(len(weights) + 1))
        value, function = _weighted_time(fit, route, weights[None], law)
        opening = of_start * summaries.by_state(law[0], len(space))
        return _mapped((opening + value, lambda params: opening + function(params)), cells)

    def question(one: At) -> Answer:
        _check_only_age(problem, column, {**one, **path})
        if given is None:
            histories = np.flatnonzero(known_histories(fit, one) & living[space.histories[:, -1]])
            laws, origins = np.eye(len(space.histories))[histories], history_index(problem, histories)
        else:
            laws, origins = given, pd.Index(["start"], name="from")
        values, functions = zip(
            *(from_law(one, float(first), law[None]) for first in ages for law in laws), strict=True
        )
        levels = [pd.Index(ages, name=column)] if np.ndim(age) else []
        return Answer(
            crossed(*levels, origins, _with_total(problem, living)),
            np.concatenate(values),
            lambda params: np.concatenate([function(params) for function in functions]),
            0.0,
            np.repeat(to_age - ages.astype(float), len(laws) * cells.shape[1]),
        )

    return answer_at(fit, question, at, contrast, intervals)
