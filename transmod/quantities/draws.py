"""The random draws that simulating any model needs."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from transmod.core.problem import Problem
from transmod.data import columns
from transmod.data.design import subset
from transmod.data.panel import Panel
from transmod.data.variables import PanelValues
from transmod.quantities import chains, scenarios
from transmod.support.arrays import Array, changes


def panel_of(problem: Problem, frame: pd.DataFrame) -> Panel:
    return problem.panel if problem.has_data and frame is problem.panel.frame else problem.read_panel(frame)


def pick(probs: Array, rng: np.random.Generator) -> Array:
    """One draw from each law on the last axis."""
    cumulative = np.cumsum(probs, axis=-1)
    return np.asarray(
        (rng.random((*probs.shape[:-1], 1)) * cumulative[..., -1:] >= cumulative[..., :-1]).sum(axis=-1)
    )


def walk_chain(starts: Array, firsts: Array, probs: Array, index: Array, uniforms: Array) -> Array:
    from transmod.chain.recursions import walk

    cumulative, path = np.array(probs, order="C"), np.empty(len(index), dtype=np.int64)
    for move in range(1, cumulative.shape[2]):
        cumulative[..., move] += cumulative[..., move - 1]
    walk(starts, firsts.astype(np.int64), cumulative, index, uniforms, path)
    return path


def first_laws(
    problem: Problem,
    params: Array,
    values: PanelValues,
    rows: Array,
    law: Array | None,
    nodes: Array | None,
    units: Array,
) -> Array:
    if law is None and problem.initial != "conditional":
        variables = scenarios.covariates(problem, [problem.first_part])
        if not values.usable(problem.designs[problem.first_part], problem.lags)[rows].all():
            raise ValueError(
                f"The first state needs {', '.join(map(str, variables))} at each group's first row."
            )
        return np.asarray(
            chains.first_histories(problem, subset(values, rows, variables), len(rows), nodes, units)(params)[
                0
            ]
        )
    if law is None:
        fitted = scenarios.population(problem, [], {}, "first", ["history"])
        law = np.bincount(fitted.extras["history"], fitted.weights, len(problem.space.histories))
    return np.broadcast_to(law, (len(rows), len(problem.space.histories)))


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
