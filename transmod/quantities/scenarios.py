"""The covariate values at which a question is answered, and the average over those left unnamed."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd

from transmod.core.fit import Fit
from transmod.core.problem import Problem
from transmod.data import columns
from transmod.data.clock import parse_times, sort_key
from transmod.data.columns import Column
from transmod.data.derived import no_value_elsewhere
from transmod.data.design import distinct_values
from transmod.data.factors import Variable, derived_columns
from transmod.estimation import quadrature_rules
from transmod.quantities.chains import distinct_names, explained
from transmod.quantities.table import Table
from transmod.quantities.uncertainty import Answer, Intervals, OfParams, tabulate
from transmod.support.arrays import Array
from transmod.support.checks import nearest
from transmod.support.errors import NoAnswerError
from transmod.support.threads import in_threads

At = Mapping[str, Any]
_SAMPLED_ROWS = 200, 1_000
"""The fewest and most rows that errors are averaged over. An error needs only a few digits."""
_CHEAP_WORK, _WORK_IN_CACHE, _MOST_WORK = 20_000, 250_000, 20_000_000
"""Numbers in one evaluation: as cheap as the call itself; as many as stay in the cache; and 160 MB."""


@dataclass
class Population:
    """Weighted rows of covariates."""

    values: dict[Variable, Column]
    weights: Array
    extras: dict[str, Array] = field(default_factory=dict)
    """Other things that differ by row, such as the first history."""

    def __len__(self) -> int:
        return len(self.weights)

    def take(self, rows: Array) -> "Population":
        values = {variable: column.take(rows) for variable, column in self.values.items()}
        return Population(
            values, self.weights[rows], {name: extra[rows] for name, extra in self.extras.items()}
        )

    def merged(self) -> "Population":
        """With equal rows merged, and weights that sum to one."""
        examples, index = distinct_values([*self.values.values(), *self.extras.values()], len(self))
        merged = (
            self if len(examples) == len(self) and np.array_equal(examples, index) else self.take(examples)
        )
        return replace(merged, weights=np.bincount(index, self.weights) / self.weights.sum())

    def sample(self, size: int) -> "Population":
        """A fixed weighted sample."""
        points = (np.arange(size) + np.random.default_rng(0).random(size)) / size
        rows = np.minimum(np.searchsorted(np.cumsum(self.weights), points), len(self) - 1)
        return replace(self.take(rows), weights=np.full(size, 1 / size))


def covariates(problem: Problem, parts: Sequence[str]) -> list[Variable]:
    """The variables of some parts, apart from the history of an observed chain."""
    every = (variable for part in parts for variable in problem.designs[part].variables)
    return [variable for variable in dict.fromkeys(every) if variable not in problem.lags]


def key_for(variable: Variable, given: At) -> str | None:
    """The key that sets a variable: its own label, or for a value or a lag its column's name."""
    label = str(variable)
    keys = [label, label.replace(", 1)", ")"), *([variable.column] if variable.kind == "value" else [])]
    return next((key for key in keys if key in given), None)


def check_keys(problem: Problem, given: At, option: str) -> None:
    variables = covariates(problem, list(problem.designs))
    for key in given:
        for code, entry in problem.spec.scope.derived.items():
            names = derived_columns(code, entry["width"])
            if (
                key in entry["reads"]
                and names[0] not in given
                and any(item.column in names for item in variables)
            ):
                raise no_value_elsewhere(code)
        if key != problem.options["time"] and not any(
            key_for(variable, {key: None}) for variable in variables
        ):
            known = list(
                dict.fromkeys(item.column if item.kind == "value" else str(item) for item in variables)
            )
            hint = nearest(key, known) if known else "It has none."
            raise ValueError(f"{option} names {key!r}, which is not a covariate of the model. {hint}")


def read_setting(at: Any) -> At:
    """One value for each of some covariates."""
    if at is None:
        return {}
    at = at.to_dict() if isinstance(at, pd.Series) else at
    if not isinstance(at, Mapping):
        raise ValueError(f"at must be a mapping such as {{'age': 50}}, not a {type(at).__name__}.")
    return at


def as_column(problem: Problem, variable: Variable, values: list[Any]) -> Column:
    """The caller's values as a clean column."""
    column = columns.clean(values)
    if variable.column == problem.outcome:
        codes = np.array([problem.space.code(value, str(variable)) for value in values])
        return columns.categorical(codes, problem.space.labels, True)
    if (levels := problem.learned["ordered"].get(variable.column)) and all(item in levels for item in column):
        return columns.categorical(columns.recode(column, levels), levels, ordered=True)
    return parse_times(variable.column, column) if variable.column == problem.options["time"] else column


def constant(problem: Problem, variable: Variable, value: Any, n_rows: int) -> Column:
    """One value in every row."""
    if np.ndim(value) or pd.isna(value):
        raise ValueError(f"{variable} must be set to one value, not {value!r}.")
    return as_column(problem, variable, [value]).take(np.zeros(n_rows, dtype=int))


def removed(needed: str) -> NoAnswerError:
    return NoAnswerError(
        f"The data were removed from this fit, so there are no rows to average over. Give {needed}."
    )


def population(
    problem: Problem, variables: list[Variable], at: At, over: str, extras: Sequence[str] = ()
) -> Population:
    """Rows with ``at`` applied: the fitted ``"moves"``, the groups' ``"first"`` rows, or those of a part.

    ``extras`` may ask for the ``"history"`` that ends at each row or the ``"origin"`` of its move, and for a
    pointer to the panel: the ``"row"``, that of a ``"modelled row"``'s group only, or one with the same
    ``"time"``.
    """
    free = [variable for variable in variables if key_for(variable, at) is None]
    found = Population({}, np.ones(1))
    if free or extras:
        if not problem.has_data:
            raise removed(f"at= for {', '.join(map(str, free))}" if free else "start=")
        found = _fitted_rows(problem, free, over, extras).merged()
    for variable in variables:
        if (key := key_for(variable, at)) is not None:
            found.values[variable] = constant(problem, variable, at[key], len(found))
    return found


def _fitted_rows(problem: Problem, variables: list[Variable], over: str, extras: Sequence[str]) -> Population:
    sample, panel = problem.sample, problem.sample.panel
    rows = problem.averaged_rows("direct" if "origin" in extras else over)
    values = {variable: sample.values[variable].take(rows) for variable in variables}
    if over == "moves" and sample.weights.row is not None:
        weights = sample.weights.group[panel.group[rows]] * sample.weights.row[rows]
    else:
        weights = sample.weights.of_whole_groups(panel)[panel.group[rows]]
    complete = weights > 0
    if over == "first" and (variables or "modelled row" in extras):
        # A term can have a value without its columns, and then the group has modelled moves.
        is_modelled = (
            np.bincount(panel.group[sample.moves], minlength=len(panel.labels))[panel.group[rows]] > 0
        )
        for variable in variables:
            if variable.kind == "value" and columns.is_missing(values[variable]).any():
                whole, course = sample.values[variable._replace(steps=0)], problem.courses[variable.column]
                inferred = course.infer(panel, whole, panel.group[rows], panel.step[rows] - variable.steps)
                values[variable] = columns.coalesce(values[variable], inferred)
            complete &= is_modelled | ~columns.is_missing(values[variable])
        complete &= is_modelled | ("modelled row" not in extras)
    if not complete.any():
        raise NoAnswerError(
            f"No row to average over has {', '.join(map(str, variables))}. Give values in at=."
        )
    found = Population(values, weights)
    for name in extras:
        if name in ("history", "origin"):
            found.extras["history"] = problem.first_histories(rows - (name == "origin"))
        else:
            found.extras["row"] = _clock_rows(problem, rows) if name == "time" else rows
    return found if complete.all() else found.take(np.flatnonzero(complete))


def _clock_rows(problem: Problem, rows: Array) -> Array:
    """For each row, one row that has the same times after it."""
    panel = problem.sample.panel
    if panel.clock.rule["unit"] == "row":
        return rows
    _, examples, index = np.unique(sort_key(panel.times().take(rows)), return_index=True, return_inverse=True)
    return np.asarray(rows[examples][index])


def prior_nodes(problem: Problem, parts: Sequence[str]) -> tuple[Array | None, Array]:
    """(node, 1, dimension) values of the random effects that reach some parts, and their weights."""
    layout = problem.layout
    names = {
        label
        for part in parts
        for number in range(len(problem.designs[part].formula.random))
        for label in layout.parts[part].labelled(number)
    }
    if not names:
        return None, np.ones(1)
    dimensions = np.flatnonzero(
        layout.covariance.free[[name in names for name in layout.effects]].any(axis=0)
    )
    rule = quadrature_rules.general(len(dimensions))
    nodes = np.zeros((len(rule.nodes), 1, len(layout.random)))
    nodes[:, 0, dimensions] = rule.nodes
    return nodes, np.exp(rule.log_weights)


def average(
    fit: Fit,
    rows: Population,
    node_weights: Array,
    prepare: Callable[[Population], OfParams],
    cost: int,
) -> tuple[Array, OfParams]:
    """The average of (node, row, cell) answers at the estimate, and a function for its errors.

    ``cost`` is roughly the numbers that one row needs. The function averages over a sample of many rows,
    since it is called twice for each parameter.
    """

    def averaged(some: Population) -> OfParams:
        function, weights = prepare(some), np.outer(node_weights, some.weights).ravel()

        def of_params(params: Array) -> Array:
            answers = function(params)
            shape = len(node_weights), len(some), answers.shape[-1]
            return np.asarray(weights @ np.broadcast_to(answers, shape).reshape(len(weights), -1))

        return of_params

    point, work = fit.estimate.point, cost * len(node_weights)
    size = int(np.clip(_CHEAP_WORK // work, *_SAMPLED_ROWS))
    size = min(size, max(_MOST_WORK // work, 10))
    if len(rows) <= 1.5 * size:
        function = averaged(rows)
        return function(point), function
    chunks = np.array_split(np.arange(len(rows)), min(-(-len(rows) * work // _WORK_IN_CACHE), len(rows)))
    value = sum(in_threads(lambda chunk: averaged(rows.take(chunk))(point), chunks))
    return np.asarray(value), averaged(rows.sample(size))


def answer_at(
    fit: Fit,
    question: Callable[[At], Answer],
    at: Any,
    contrast: At | None,
    intervals: Intervals,
) -> Table:
    """One table, or a table for each scenario of ``at`` under an outer index level."""
    problem = fit.problem
    settings, labels = _settings(problem, at)

    def answer(one: At) -> Answer:
        check_keys(problem, one, "at")
        if contrast is None:
            return question(one)
        before, after = (question({**one, **setting}) for setting in _contrasted(problem, contrast))
        return after.minus(before)

    def table(intervals: Intervals) -> Table:
        with np.errstate(all="ignore"), explained(problem):
            tables = [tabulate(fit, answer(one), intervals, tested=contrast is not None) for one in settings]
        if labels is None:
            return tables[0]
        keys = list(labels) if labels.nlevels > 1 else list(labels.get_level_values(0))
        names = distinct_names([*(name or "scenario" for name in labels.names), *tables[0].index.names])
        return Table(pd.concat(tables, keys=keys).rename_axis(names))

    return Table.at_any_level(table, intervals)


def _settings(problem: Problem, at: Any) -> tuple[list[At], pd.Index | None]:
    """The scenarios of ``at``, and their labels if it has several."""
    if isinstance(at, pd.DataFrame):
        # Rows of the data may serve as scenarios, with columns that the model does not read.
        used = {key_for(variable, at) for variable in covariates(problem, list(problem.designs))}
        used |= {name for entry in problem.spec.scope.derived.values() for name in entry["reads"]}
        frame = at.drop(columns=[key for key in at if key in problem.spec.scope.columns and key not in used])
    else:
        at = read_setting(at)
        varying = {key: list(value) for key, value in at.items() if np.ndim(value)}
        if not varying:
            return [at], None
        grid = pd.MultiIndex.from_product(list(varying.values()), names=list(varying))
        frame = grid.to_frame().assign(**{key: value for key, value in at.items() if key not in varying})
    if len(frame) == 0:
        raise ValueError("at holds no scenario.")
    return [{key: frame[key].iloc[row] for key in frame} for row in range(len(frame))], frame.index


def _contrasted(problem: Problem, contrast: At) -> list[At]:
    if (
        not isinstance(contrast, Mapping)
        or not contrast
        or any(np.shape(pair) != (2,) for pair in contrast.values())
    ):
        raise ValueError(
            "contrast takes two values of a covariate, such as {'drug': [0, 1]}: the second minus the first."
        )
    check_keys(problem, contrast, "contrast")
    return [{key: list(pair)[side] for key, pair in contrast.items()} for side in (0, 1)]
