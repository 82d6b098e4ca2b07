"""The random draws that simulating either model needs."""

from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pandas as pd

from transmod.arrays import Array, changes
from transmod.data import columns
from transmod.data.design import subset
from transmod.data.panel import Panel
from transmod.data.variables import PanelValues
from transmod.inference import chains, scenarios

if TYPE_CHECKING:
    from transmod.models.base import PanelModel
    from transmod.models.results import PanelResults


def panel_of(model: "PanelModel", frame: pd.DataFrame) -> Panel:
    return model.panel if model.has_data and frame is model.panel.frame else model.read_panel(frame)


def pick(probs: Array, rng: np.random.Generator) -> Array:
    """One draw from each law on the last axis."""
    cumulative = np.cumsum(probs, axis=-1)
    return np.asarray(
        (rng.random((*probs.shape[:-1], 1)) * cumulative[..., -1:] >= cumulative[..., :-1]).sum(axis=-1)
    )


def draw_effects(model: "PanelModel", n_units: int, rng: np.random.Generator) -> Array | None:
    return rng.standard_normal((1, n_units, len(model.layout.random))) if model.layout.random else None


def walk_chain(starts: Array, firsts: Array, probs: Array, index: Array, uniforms: Array) -> Array:
    from transmod.chain.recursions import walk

    cumulative, path = np.array(probs, order="C"), np.empty(len(index), dtype=np.int64)
    for move in range(1, cumulative.shape[2]):
        cumulative[..., move] += cumulative[..., move - 1]
    walk(starts, firsts.astype(np.int64), cumulative, index, uniforms, path)
    return path


def first_laws(
    results: "PanelResults",
    values: PanelValues,
    rows: Array,
    law: Array | None,
    nodes: Array | None,
    units: Array,
) -> Array:
    model = results.model
    if law is None and model.initial != "conditional":
        variables = scenarios.covariates(model, ["initial" if "initial" in model.designs else "transition"])
        if not values.usable(
            model.designs["initial" if "initial" in model.designs else "transition"], model.lags
        )[rows].all():
            raise ValueError(
                f"The first state needs {', '.join(map(str, variables))} at each group's first row."
            )
        return np.asarray(
            chains.first_histories(model, subset(values, rows, variables), len(rows), nodes, units)(
                results.estimate.point
            )[0]
        )
    if law is None:
        fitted = scenarios.population(model, [], {}, "first", ["history"])
        law = np.bincount(fitted.extras["history"], fitted.weights, len(model.space.histories))
    return np.broadcast_to(law, (len(rows), len(model.space.histories)))


def as_labels(labels: list[Any], codes: Array, dtype: Any) -> Any:
    """Codes as a column like the caller's."""
    if isinstance(dtype, pd.CategoricalDtype):
        return pd.Categorical.from_codes(codes, labels, ordered=dtype.ordered)
    index = pd.Index(labels)
    return columns.take(index.to_numpy() if isinstance(index.dtype, np.dtype) else index.array, codes)


def dated_entries(panel: Panel, states: Array, exact: list[int]) -> Array:
    """Mark each group's first step in an ``exact`` state, which is on record even if no visit was due."""
    inside = np.isin(states, exact)
    return np.asarray(inside & (changes(panel.group) | ~np.roll(inside, 1)))


def output_rows(panel: Panel, entries: Array) -> Array:
    """The panel row of each of the caller's rows, or -1, and then those of the entries at absent steps."""
    rows = np.full(len(panel.frame) + 1, -1)
    rows[panel.source] = np.arange(len(panel))
    return np.append(rows[:-1], np.flatnonzero(entries & (panel.source < 0)))


class Drawn(NamedTuple):
    """Simulated columns, at the ``output_rows`` of a panel."""

    panel: Panel
    rows: Array
    columns: dict[str, Any]
