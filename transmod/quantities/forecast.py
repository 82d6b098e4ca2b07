"""The steps after each group's last row."""

from functools import singledispatch
from typing import Any

import numpy as np
import pandas as pd

from transmod.core.fit import Fit
from transmod.core.new_data import check_responses, read_frame, with_fitted_groups
from transmod.core.problem import Problem
from transmod.core.variants import on_data
from transmod.data import columns
from transmod.data.columns import Column
from transmod.data.courses import Courses
from transmod.data.factors import Variable
from transmod.data.panel import Panel
from transmod.quantities import chains, scenarios
from transmod.quantities.horizon import check_horizon, read_path
from transmod.quantities.predictions import predicted
from transmod.quantities.routes import course_of
from transmod.support.arrays import Array
from transmod.support.checks import check_alpha
from transmod.support.errors import NoAnswerError, warn
from transmod.support.tolerances import NEGLIGIBLE


@singledispatch
def forecast_table(problem: Problem, params: Array, rows: Array, steps: int, alpha: float) -> pd.DataFrame:
    """The states' probabilities, and then any other columns, at the panel rows that are the future."""
    return pd.DataFrame(predicted(problem, params)[rows], columns=problem.states)


def forecast(
    fit: Fit,
    steps: int,
    data: Any = None,
    *,
    at: Any = None,
    path: Any = None,
    alpha: float = 0.05,
) -> pd.DataFrame:
    """Each group's next ``steps`` steps, given its data."""
    check_horizon("steps", steps)
    check_alpha(alpha)
    fitted, point = fit.problem, fit.estimate.point
    past = fitted.panel if data is None else fitted.read_panel(read_frame(fitted, data))
    check_responses(fitted, past.frame)
    frame = _extended(fitted, past, steps, scenarios.read_setting(at), path)
    whole = frame if data is None else with_fitted_groups(fitted, frame)
    problem = on_data(fitted, whole, every_row=True, n_past=len(past.frame), **fitted.forecast_options)
    source = problem.sample.panel.source
    rows = np.flatnonzero((source >= len(past.frame)) & (source < len(frame)))
    rows = rows[np.argsort(source[rows])]
    with np.errstate(all="ignore"):
        table = forecast_table(problem, point, rows, steps, alpha)
    _explain_unknown(problem, rows[_is_unknown(problem, table)])
    step = pd.RangeIndex(1, steps + 1, name=columns.unused_name("step", table.columns))
    return table.set_axis(chains.crossed(past.labels, step))


def _is_unknown(problem: Problem, table: pd.DataFrame) -> Any:
    """Mark the rows that have a NaN, other than those of the absorbed, who may have no response."""
    ended = table.iloc[:, : len(problem.states)].to_numpy() @ problem.space.absorbing > 1 - NEGLIGIBLE
    return table.isna().any(axis=1) & ~ended


def _explain_unknown(problem: Problem, rows: Array) -> None:
    if len(rows) == 0:
        return
    panel, values = problem.sample.panel, problem.sample.values
    row, group = rows[0], panel.group[rows[0]]
    seen = np.flatnonzero(problem.followed(panel)[panel.starts[group] : row])
    since = np.arange(panel.starts[group] + (seen[-1] + 1 if len(seen) else 0), row + 1)
    lacking = [
        str(item)
        for item in scenarios.covariates(problem, list(problem.designs))
        if columns.is_missing(values[item])[since].any()
    ]
    reason = "its last states are not all known, or the fit knows nothing of the moves from them"
    if lacking and len(seen):
        reason = f"{', '.join(lacking)} is unknown at a step after its last observation"
    warn(
        f"{len(np.unique(panel.group[rows])):,} groups have no forecast, such as {panel.describe(row)}: "
        f"{reason}."
    )


def _extended(problem: Problem, past: Panel, steps: int, at: scenarios.At, path: Any) -> pd.DataFrame:
    """The columns that the model reads, with rows for the future after the caller's."""
    trials = [item.family.trials for item in problem.responses if isinstance(item.family.trials, str)]
    scenarios.check_keys(problem, {key: None for key in at if key not in trials}, "at")
    path = read_path(problem, path, steps, trials)
    names = [name for name in problem.used_columns if name in columns.column_names(past.frame)]
    if unusable := [key for key in [*at, *path] if key not in names or key in problem.response_columns]:
        raise ValueError(
            f"A forecast takes future values of covariates by their columns, which {unusable[0]!r} is not."
        )
    group = np.repeat(np.arange(len(past.labels)), steps)
    last, ahead = past.starts[1:][group] - 1, np.tile(np.arange(steps), len(past.labels))
    step, courses = past.step[last] + 1 + ahead, Courses(problem.courses)
    # The least lag at which each column is read.
    lags = dict.fromkeys(trials, 0)
    for item in scenarios.covariates(problem, list(problem.designs)):
        if item.kind == "value":
            lags[item.column] = min(item.steps, lags.get(item.column, item.steps))

    def future(name: Any, values: Column) -> Column:
        course = course_of(problem, Variable(name))
        if name in path:
            return scenarios.as_column(problem, Variable(name), list(path[name])).take(ahead)
        if name == past.time:
            times = past.clock.times(group, step)
            if columns.is_missing(times).any() or name in at:
                raise NoAnswerError(
                    f"The times after the last {name!r} are not known from at= or the step. Give them in "
                    "path=."
                )
            return times
        if name in at:
            given = scenarios.constant(problem, Variable(name), at[name], len(group))
            if course.kind != "clock":
                return given
            elapsed = course.ruler(past, group, step) - course.ruler(past, group, step - ahead)
            return columns.as_numbers(name, given) + course.advance(elapsed)
        if name in problem.response_columns or name == problem.options.get("known_states"):
            # Only so that the tracks can be laid out. Simulation replaces it.
            moving = scenarios.covariates(problem, ["transition"])
            fed_back = any(item.column == name and item.kind == "value" for item in moving)
            return columns.take(values, last if fed_back else np.full(len(group), -1))
        found = courses.at(past, name, values, group, step)
        unknown = columns.is_missing(found) & (ahead < steps - lags.get(name, steps))
        if unknown.any() and course.kind in ("shared", "own"):
            raise NoAnswerError(
                f"{name!r} changes over time, so its future is unknown. Give it in at= or path=."
            )
        return found

    places = np.full(len(past.frame), -1)
    places[past.source] = np.arange(len(past))
    places = np.append(places, len(past) + np.arange(len(group)))
    result = {
        name: columns.take(columns.concatenate(past.column(name), future(name, past.column(name))), places)
        for name in names
    }
    return pd.DataFrame(result, pd.RangeIndex(len(places)))
