"""Variants of a model: another formula, other data, or other weights."""

import copy
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np
import pandas as pd

from transmod.core.new_data import check_responses, read_frame
from transmod.core.problem import Problem
from transmod.core.spec import COLUMN_OPTIONS, attach
from transmod.data import columns
from transmod.data.panel import Panel
from transmod.support.arrays import Array

SomeProblem = TypeVar("SomeProblem", bound=Problem)


def respecified(
    problem: SomeProblem, formula: Any = None, only: Mapping[str, Array] | None = None, **options: Any
) -> SomeProblem:
    """Another model of the same data."""
    spec = replace(problem.spec, formula=formula or problem.formula, options={**problem.options, **options})
    return type(problem)(spec, problem.panel, {}, only=only or problem.only)


def narrowed(problem: SomeProblem, usable: Mapping[str, Array], panel: Panel) -> SomeProblem:
    """The same model, on the rows of ``panel`` that are marked for each part."""
    only = {name: panel.position[marks] for name, marks in usable.items()}
    return respecified(problem, only=only, **problem.narrowing_options)


def on_data(
    problem: SomeProblem,
    data: Any,
    every_row: bool = False,
    is_replicate: bool = False,
    n_past: int | None = None,
    **options: Any,
) -> SomeProblem:
    """The same model, with everything that it has learned, on other data or (None) on its own.

    With ``is_replicate`` the data are a simulated copy of its own, so the same rows are kept.
    """
    if data is None:
        return problem.every_row_twin if every_row else problem
    frame = read_frame(problem, data)
    if every_row and not problem.space.depth:  # Predictions without a history need no outcome.
        frame = frame.assign(**{name: np.nan for name in problem.response_columns if name not in frame})
    check_responses(problem, frame)
    changes: dict[str, Any] = {
        name: None
        for name in COLUMN_OPTIONS[2:]
        if problem.options.get(name) not in columns.column_names(frame)
    }
    if problem.options["missing"] == "raise":
        changes["missing"] = "drop"
    if is_replicate and problem.options["exact"] is None:
        changes["exact"] = False
    spec = replace(problem.spec, options={**problem.options, **changes, **options})
    same_rows = is_replicate and (problem.sample.weights.frequency == 1).all()
    learned = {**problem.learned, "courses": problem.courses} if problem.has_data else dict(problem.learned)
    return type(problem)(
        spec, frame, learned, every_row=every_row, only=problem.only if same_rows else None, n_past=n_past
    )


def reweighted(problem: SomeProblem, frequency: Array) -> SomeProblem:
    """The same rows, with each unit counted a given number of times."""
    twin, sample = copy.copy(problem.sample), problem.sample
    ratio = frequency / np.where(sample.units.frequency > 0, sample.units.frequency, 1)
    by_group = ratio[sample.units.of_group]
    twin.units = replace(sample.units, frequency=frequency, weights=sample.units.weights * ratio)
    twin.weights = replace(
        sample.weights,
        frequency=sample.weights.frequency * by_group,
        group=sample.weights.group * by_group,
    )
    # The counts are also a column, so that any model derived from this one has them.
    frame, panel = problem.panel.frame.copy(deep=False), problem.panel
    name = attach(frame, "resampled", panel.to_caller(twin.weights.frequency[panel.group]))
    spec = replace(problem.spec, options={**problem.options, "freq_weights": name})
    return problem.with_weights(twin, panel.with_frame(frame), spec)


def with_column(problem: SomeProblem, name: str, values: Any) -> tuple[SomeProblem, str]:
    """The same model with one more column in its data, and that column's name."""
    frame = problem.panel.frame.copy(deep=False)
    if isinstance(values, pd.Series) and values.index.is_unique and frame.index.isin(values.index).all():
        values = values.loc[frame.index]
    name = attach(frame, name, values)
    return type(problem)(
        problem.spec, problem.panel.with_frame(frame), problem.learned, only=problem.only
    ), name


def with_object(problem: SomeProblem, name: str, value: Any) -> SomeProblem:
    """The same model, with one more name that formulas may use."""
    scope = replace(problem.spec.scope, objects={**problem.spec.scope.objects, name: value})
    return type(problem)(
        replace(problem.spec, scope=scope), problem.panel, problem.learned, only=problem.only
    )


def with_step_column(problem: SomeProblem) -> SomeProblem:
    """The same model, with the rows' order within groups as its time."""
    frame = problem.panel.frame.copy()
    name = attach(frame, "step", problem.panel.to_caller(problem.panel.step))
    scope = replace(problem.spec.scope, columns=[*problem.spec.scope.columns, name])
    spec = replace(problem.spec, options={**problem.options, "time": name, "step": 1}, scope=scope)
    return type(problem)(spec, frame, {}, only=problem.only)
