"""Variants of a model: another formula, other data, or other weights. Each is a method of the models."""

import copy
from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
import pandas as pd

from transmod.arrays import Array
from transmod.data import columns
from transmod.models import new_data
from transmod.models.spec import COLUMN_OPTIONS, attach

if TYPE_CHECKING:
    from transmod.models.base import PanelModel

Model = TypeVar("Model", bound="PanelModel")


def respecified(
    model: Model, formula: Any = None, only: Mapping[str, Array] | None = None, **options: Any
) -> Model:
    """Another model of the same data."""
    spec = replace(model.spec, formula=formula or model.formula, options={**model.options, **options})
    return model.assemble(spec, model.panel, {}, only=only or model.only)


def on(
    model: Model,
    data: Any,
    every_row: bool = False,
    refit: bool = False,
    n_past: int | None = None,
    **options: Any,
) -> Model:
    """The same model, with everything that it has learned, on other data or (None) on its own.

    With ``refit`` the data are a simulated copy of its own, so the same rows are kept.
    """
    if data is None:
        return model.every_row_twin if every_row else model
    frame = new_data.read_frame(model, data)
    if every_row and not model.space.depth:  # Predictions without a history need no outcome.
        frame = frame.assign(**{name: np.nan for name in model.response_columns if name not in frame})
    new_data.check_responses(model, frame)
    changes: dict[str, Any] = {
        name: None
        for name in COLUMN_OPTIONS[2:]
        if model.options.get(name) not in columns.column_names(frame)
    }
    if model.options["missing"] == "raise":
        changes["missing"] = "drop"
    if refit and model.options["exact"] is None:
        changes["exact"] = False
    spec = replace(model.spec, options={**model.options, **changes, **options})
    same_rows = refit and (model.sample.weights.frequency == 1).all()
    learned = {**model.learned, "courses": model.courses} if model.has_data else dict(model.learned)
    return model.assemble(
        spec, frame, learned, every_row=every_row, only=model.only if same_rows else None, n_past=n_past
    )


def reweighted(model: Model, frequency: Array) -> Model:
    """The same rows, with each unit counted a given number of times."""
    twin, sample = copy.copy(model.sample), model.sample
    ratio = frequency / np.where(sample.units.frequency > 0, sample.units.frequency, 1)
    by_group = ratio[sample.units.of_group]
    twin.units = replace(sample.units, frequency=frequency, weights=sample.units.weights * ratio)
    twin.weights = replace(
        sample.weights,
        frequency=sample.weights.frequency * by_group,
        group=sample.weights.group * by_group,
    )
    # The counts are also a column, so that any model derived from this one has them.
    frame, panel = model.panel.frame.copy(deep=False), model.panel
    name = attach(frame, "resampled", panel.to_caller(twin.weights.frequency[panel.group]))
    spec = replace(model.spec, options={**model.options, "freq_weights": name})
    other: Model = object.__new__(type(model))
    stale = ("likelihood", "windows", "counts", "_tracks", "every_row_twin")
    other.__dict__.update(
        {name: value for name, value in vars(model).items() if name not in stale},
        _sample=twin,
        _panel=panel.with_frame(frame),
        spec=spec,
        options=spec.options,
    )
    return other


def with_column(model: Model, name: str, values: Any) -> tuple[Model, str]:
    """The same model with one more column in its data, and that column's name."""
    frame = model.panel.frame.copy(deep=False)
    if isinstance(values, pd.Series) and values.index.is_unique and frame.index.isin(values.index).all():
        values = values.loc[frame.index]
    name = attach(frame, name, values)
    return model.assemble(model.spec, model.panel.with_frame(frame), model.learned, only=model.only), name


def with_object(model: Model, name: str, value: Any) -> Model:
    """The same model, with one more name that formulas may use."""
    scope = replace(model.spec.scope, objects={**model.spec.scope.objects, name: value})
    return model.assemble(replace(model.spec, scope=scope), model.panel, model.learned, only=model.only)


def with_step_column(model: Model) -> Model:
    """The same model, with the rows' order within groups as its time."""
    frame = model.panel.frame.copy()
    name = attach(frame, "step", model.panel.to_caller(model.panel.step))
    scope = replace(model.spec.scope, columns=[*model.spec.scope.columns, name])
    spec = replace(model.spec, options={**model.options, "time": name, "step": 1}, scope=scope)
    return model.assemble(spec, frame, {}, only=model.only)
