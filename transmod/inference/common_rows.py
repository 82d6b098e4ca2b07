"""Put several fits on the rows that all of them can use."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from transmod.arrays import Array
from transmod.data.formula import parse, quote
from transmod.inference.nesting import check_comparable

if TYPE_CHECKING:
    from transmod.models.base import PanelModel
    from transmod.models.results import PanelResults


def _matching(model: "PanelModel", other: "PanelModel") -> Array:
    """For each of a model's panel rows, the other's row of the same group and time, or -1."""
    ours, theirs = model.sample.panel, other.sample.panel
    if ours.clock.rule.get("size") != theirs.clock.rule.get("size") or (ours.groups is None) != (
        theirs.groups is None
    ):
        raise ValueError("The fits are of different data: their groups or their steps differ.")
    same = (
        ours.labels.equals(theirs.labels)
        and np.array_equal(ours.position, theirs.position)
        and np.array_equal(ours.group, theirs.group)
    )
    if same and np.array_equal(ours.clock.origins, theirs.clock.origins):
        return np.arange(len(ours))
    by_time = ours.clock.rule["unit"] == "row" and ours.time is not None
    keys = [
        pd.MultiIndex.from_arrays(
            [panel.labels[panel.group], panel.times() if by_time or panel.time is not None else panel.step]
        )
        for panel in (ours, theirs)
    ]
    return np.asarray(keys[1].get_indexer(keys[0]))


def _check_same_data(model: "PanelModel", other: "PanelModel", matches: Array) -> None:
    rows = np.flatnonzero(matches >= 0)
    if not (model.sample.modelled[rows] & other.sample.modelled[matches[rows]]).any():
        raise ValueError("The fits are of different data: they have no modelled row in common.")
    for ours, theirs in zip(model.outcome_numbers(), other.outcome_numbers(), strict=True):
        differ = np.abs(ours[rows] - theirs[matches[rows]]) > 1e-6 * np.abs(ours[rows])
        if differ.any():
            raise ValueError(
                "The fits are of different data: their outcomes differ at "
                f"{model.sample.panel.describe(rows[np.argmax(differ)])}."
            )
    groups = model.sample.panel.group[rows], other.sample.panel.group[matches[rows]]
    both = model.sample.modelled[rows] & other.sample.modelled[matches[rows]]
    weights = [
        item.sample.weights.group[group][both] * item.sample.weights.scale
        for item, group in zip((model, other), groups, strict=True)
    ]
    if (
        model.sample.weights.row is None
        and other.sample.weights.row is None
        and not np.allclose(weights[0], weights[1])
    ):
        raise ValueError("The fits are of different data: their weights differ.")


def with_first_states(model: Any, formula: str) -> str:
    """With random effects a fit must condition on every held-back outcome, or a deeper lag would stand in for
    it."""
    parsed, term = parse(formula), (f"first({quote(model.outcome)})",)
    conditioned = any(
        item.kind == "first" and item.column == model.outcome
        for item in model.designs["transition"].variables
    )
    return (
        formula
        if conditioned or model.initial != "conditional"
        else str(replace(parsed, terms=(*parsed.terms, term)))
    )


def _same_history(models: list[Any]) -> list[Any]:
    """Give observed chains one depth of history and one way with gaps."""
    if models[0].is_hidden:
        return models
    depth = max(model.space.depth for model in models)
    gaps = "sum" if any(model.rows.has_gaps for model in models) else "drop"
    adjust = any(model.layout.random for model in models) and len({model.space.depth for model in models}) > 1
    adjust &= max(model.order for model in models) > 1 or any("first(" in model.formula for model in models)
    return [
        model
        if model.space.depth == depth
        and not adjust
        and (
            model.gaps == gaps
            or (
                np.array_equal(model.sample.modelled, models[0].sample.modelled)
                and gaps == "drop"
                and all(item.sample.panel is item.panel for item in models)
            )
        )
        else model.respecified(
            with_first_states(model, model.formula) if adjust else None, hold_back=depth, gaps=gaps
        )
        for model in models
    ]


def common_models(models: Sequence["PanelModel"]) -> list["PanelModel"]:
    """The models themselves if they already use the same rows."""
    for other in models[1:]:
        check_comparable(models[0], other)
        _check_same_data(models[0], other, _matching(models[0], other))
    found: list[Any] = _same_history(list(models))
    for _ in range(10):  # Dropping a step can end a stretch that one fit summed over, so repeat until stable.
        narrowed = [_narrowed(model, found) for model in found]
        if all(new is old for new, old in zip(narrowed, found, strict=True)):
            return found
        found = narrowed
    raise ValueError("The fits cannot be put on the same rows. Drop the incomplete rows from the data first.")


def _narrowed(model: "PanelModel", models: Sequence["PanelModel"]) -> "PanelModel":
    usable = {name: marks.copy() for name, marks in model.sample.usable.items()}
    for other in (other for other in models if other is not model):
        matches = _matching(model, other)
        for name in usable:
            usable[name] &= np.append(other.sample.usable[name], False)[matches]
    if all(np.array_equal(usable[name], marks) for name, marks in model.sample.usable.items()):
        return model
    restart = {"restart": True} if model.is_hidden else {}
    return model.respecified(
        only={name: model.sample.panel.position[marks] for name, marks in usable.items()}, **restart
    )


def common_fits(fits: Sequence["PanelResults"]) -> list["PanelResults"]:
    """Refit those whose rows change."""
    models = common_models([fit.model for fit in fits])
    return [fit if model is fit.model else fit.refit(model) for fit, model in zip(fits, models, strict=True)]
