"""The covariate values at which a question is answered, and the average over those left unnamed."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from transmod.arrays import Array
from transmod.checks import nearest
from transmod.data import columns
from transmod.data.clock import parse_times, sort_key
from transmod.data.columns import Column
from transmod.data.design import distinct_values
from transmod.data.factors import Variable
from transmod.estimation import rules
from transmod.inference.chains import explained
from transmod.inference.tables import Table
from transmod.inference.uncertainty import Answer, Intervals, OfParams, tabulate
from transmod.threads import in_threads

if TYPE_CHECKING:
    from transmod.models.base import PanelModel
    from transmod.models.results import PanelResults

At = Mapping[str, Any]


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


def covariates(model: "PanelModel", parts: Sequence[str]) -> list[Variable]:
    """The variables of some parts, apart from the history of an observed chain."""
    every = (variable for part in parts for variable in model.designs[part].variables)
    return [variable for variable in dict.fromkeys(every) if variable not in model.lags]


def key_for(variable: Variable, given: At) -> str | None:
    """The key that sets a variable: its own label, or for a value or a lag its column's name."""
    label = str(variable)
    keys = [label, label.replace(", 1)", ")"), *([variable.column] if variable.kind == "value" else [])]
    return next((key for key in keys if key in given), None)


def check_keys(model: "PanelModel", given: At, option: str) -> None:
    variables = covariates(model, list(model.designs))
    for key in given:
        if key != model.options["time"] and not any(key_for(variable, {key: None}) for variable in variables):
            known = list(
                dict.fromkeys(item.column if item.kind == "value" else str(item) for item in variables)
            )
            hint = nearest(key, known) if known else "It has none."
            raise ValueError(f"{option} names {key!r}, which is not a covariate of the model. {hint}")


def constant(model: "PanelModel", variable: Variable, value: Any, n_rows: int) -> Column:
    """One value as a clean column."""
    if np.ndim(value) or pd.isna(value):
        raise ValueError(f"{variable} must be set to one value, not {value!r}.")
    column = columns.clean([value])
    if variable.column == getattr(model, "outcome", None):
        column = columns.categorical(
            np.array([model.space.code(value, str(variable))]), model.space.labels, True
        )
    elif (levels := model.learned["ordered"].get(variable.column)) and column[0] in levels:
        column = columns.categorical(columns.recode(column, levels), levels, ordered=True)
    elif variable.column == model.options["time"]:
        column = parse_times(variable.column, column)
    return column.take(np.zeros(n_rows, dtype=int))


def population(
    model: "PanelModel", variables: list[Variable], at: At, over: str, extras: Sequence[str] = ()
) -> Population:
    """Rows with ``at`` applied: the fitted ``"moves"``, the groups' ``"first"`` rows, or those of a part."""
    free = [variable for variable in variables if key_for(variable, at) is None]
    found = Population({}, np.ones(1))
    if free or extras:
        if not model.has_data:
            needed = f"at= for {', '.join(map(str, free))}" if free else "start="
            raise ValueError(
                f"The data were removed from this fit, so there are no rows to average over. Give {needed}."
            )
        found = _fitted_rows(model, free, over, extras).merged()
    for variable in variables:
        if (key := key_for(variable, at)) is not None:
            found.values[variable] = constant(model, variable, at[key], len(found))
    return found


def _fitted_rows(
    model: "PanelModel", variables: list[Variable], over: str, extras: Sequence[str]
) -> Population:
    sample, panel = model.sample, model.sample.panel
    rows = model.averaged_rows(over)
    moves = sample.moves if len(sample.moves) else rows
    values = {}
    for variable in variables:
        if over == "first" and variable.kind == "value":
            # Held fixed, a lag equals the value. Where that is missing, the first move's will do.
            now, own = sample.values[variable._replace(steps=0)], sample.values[variable]
            following = moves[np.minimum(np.searchsorted(moves, rows), len(moves) - 1)]
            lacking = columns.is_missing(now.take(rows))
            values[variable] = now.take(rows)
            if lacking.any():
                values[variable][lacking] = columns.take(
                    own, np.where(panel.group[following] == panel.group[rows], following, -1)[lacking]
                )
        else:
            values[variable] = sample.values[variable].take(rows)
    weights = sample.weights.group[panel.group[rows]]
    if sample.weights.row is not None:
        by_row = sample.weights.row
        weights = weights * (
            by_row[rows]
            if over == "moves"
            else np.maximum.reduceat(by_row, panel.starts[:-1])[panel.group[rows]]
        )
    available = {"history": lambda: model.first_histories(rows), "clock": lambda: _clock_rows(model, rows)}
    found = Population(values, weights, {name: available[name]() for name in extras})
    complete = np.logical_and.reduce(
        [weights > 0, *(~columns.is_missing(column) for column in values.values())]
    )
    if not complete.any():
        raise ValueError(f"No row to average over has {', '.join(map(str, variables))}. Give values in at=.")
    return found if complete.all() else found.take(np.flatnonzero(complete))


def _clock_rows(model: "PanelModel", rows: Array) -> Array:
    """For each row, one row that has the same times after it."""
    panel = model.sample.panel
    if panel.clock.rule["unit"] == "row":
        return rows
    _, examples, index = np.unique(sort_key(panel.times().take(rows)), return_index=True, return_inverse=True)
    return np.asarray(rows[examples][index])


def timed(model: "PanelModel", variables: list[Variable]) -> list[Variable]:
    return [item for item in variables if item.column == model.options["time"] and item.kind == "value"]


def by_step(model: "PanelModel", rows: Population, at: At, path: At, horizon: int) -> dict[Variable, Column]:
    """The (step, row) values over a horizon, with time advancing and ``path`` followed."""
    which, step = np.tile(np.arange(len(rows)), horizon), np.repeat(np.arange(horizon), len(rows))
    values = {variable: column.take(which) for variable, column in rows.values.items()}
    for variable in rows.values:
        key = key_for(variable, path)
        if key is not None:
            lag = variable.steps if key == variable.column else 0
            route = columns.clean(list(path[key]))
            both = columns.concatenate(rows.values[variable], route)
            values[variable] = both.take(np.where(step >= lag, len(rows) + step - lag, which))
        elif variable in timed(model, [variable]):
            values[variable] = _advanced(model, variable, rows, at, which, step - variable.steps)
    return values


def _advanced(
    model: "PanelModel", variable: Variable, rows: Population, at: At, which: Array, step: Array
) -> Column:
    """The time of the move ``step`` after the first. A time in ``at`` is that of the first move."""
    rule, name = model.learned["clock"], variable.column
    if name in at and rule["unit"] == "number":
        return parse_times(name, float(at[name]) + step * rule["size"])
    panel = model.sample.panel
    if name in at:
        matches = np.flatnonzero(
            sort_key(panel.times()) == sort_key(constant(model, variable, at[name], 1))[0]
        )
        if len(matches) == 0:
            raise ValueError(f"To advance from {name}={at[name]!r}, that time must occur in the data.")
        origins = np.full(len(which), matches[0])
    else:
        origins, step = rows.extras["clock"][which], step + 1
    times = panel.clock.times(panel.group[origins], panel.step[origins] + step)
    if columns.is_missing(times).any():
        raise ValueError(
            f"The horizon runs past the last known {name!r}. Shorten it, or give the times in path=."
        )
    return times


def prior_nodes(model: "PanelModel", parts: Sequence[str]) -> tuple[Array | None, Array]:
    """(node, 1, dimension) values of the random effects that reach some parts, and their weights."""
    layout = model.layout
    names = {
        label
        for part in parts
        for number in range(len(model.designs[part].formula.random))
        for label in layout.parts[part].labelled(number)
    }
    if not names:
        return None, np.ones(1)
    dimensions = np.flatnonzero(
        layout.covariance.free[[name in names for name in layout.effects]].any(axis=0)
    )
    rule = rules.general(len(dimensions))
    nodes = np.zeros((len(rule.nodes), 1, len(layout.random)))
    nodes[:, 0, dimensions] = rule.nodes
    return nodes, np.exp(rule.log_weights)


def average(
    results: "PanelResults",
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

    point, work = results.estimate.point, cost * len(node_weights)
    size = int(np.clip(20_000 // work, 200, 1_000))
    if len(rows) <= 1.5 * size:
        function = averaged(rows)
        return function(point), function
    chunks = np.array_split(np.arange(len(rows)), min(-(-len(rows) * work // 250_000), len(rows)))
    value = sum(in_threads(lambda chunk: averaged(rows.take(chunk))(point), chunks))
    return np.asarray(value), averaged(rows.sample(size))


def answer_at(
    results: "PanelResults",
    question: Callable[[At], Answer],
    at: Any,
    contrast: At | None,
    options: Mapping[str, Any],
) -> Table:
    """One table, or a table for each scenario of ``at`` under an outer index level."""
    intervals, model = Intervals.read(options), results.model

    def table(one: At) -> Table:
        check_keys(model, one, "at")
        if contrast is None:
            return tabulate(results, question(one), intervals)
        before, after = (question({**one, **setting}) for setting in _contrasted(model, contrast))
        return tabulate(results, after.minus(before), intervals, tested=True)

    with np.errstate(all="ignore"), explained(model):
        if not isinstance(at, pd.DataFrame):
            at = {} if at is None else at.to_dict() if isinstance(at, pd.Series) else at
            if not isinstance(at, Mapping):
                raise ValueError(f"at must be a mapping such as {{'age': 50}} or a DataFrame, not {at!r}.")
            varying = {key: list(value) for key, value in at.items() if np.ndim(value)}
            if not varying:
                return table(at)
            grid = pd.MultiIndex.from_product(list(varying.values()), names=list(varying))
            at = grid.to_frame().assign(**{key: value for key, value in at.items() if key not in varying})
        used = {key for variable in covariates(model, list(model.designs)) if (key := key_for(variable, at))}
        settings = at.drop(columns=[key for key in at if key in model.spec.scope.columns and key not in used])
        tables = [table({key: settings[key].iloc[row] for key in settings}) for row in range(len(at))]
    names = [name or "scenario" for name in at.index.names]
    keys = list(at.index) if at.index.nlevels > 1 else list(at.index.get_level_values(0))
    return Table(pd.concat(tables, keys=keys, names=names))


def _contrasted(model: "PanelModel", contrast: At) -> list[At]:
    if (
        not isinstance(contrast, Mapping)
        or not contrast
        or any(np.shape(pair) != (2,) for pair in contrast.values())
    ):
        raise ValueError(
            "contrast takes two values of a covariate, such as {'drug': [0, 1]}: the second minus the first."
        )
    check_keys(model, contrast, "contrast")
    return [{key: list(pair)[side] for key, pair in contrast.items()} for side in (0, 1)]
