"""Draw a chain's first histories and its path, for any kind of model."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from transmod.chain import algebra
from transmod.core.problem import Problem
from transmod.data import columns
from transmod.data.design import subset
from transmod.data.factors import Values
from transmod.data.panel import Panel
from transmod.data.variables import PanelValues
from transmod.quantities import chains, scenarios
from transmod.support.arrays import Array, changes
from transmod.support.errors import NoAnswerError
from transmod.support.threads import in_threads

_PROBABILITIES_AT_ONCE = 400_000
"""A block of tracks with this many transition probabilities stays in the processor's cache."""


def panel_of(problem: Problem, frame: pd.DataFrame) -> Panel:
    return problem.panel if problem.has_data and frame is problem.panel.frame else problem.read_panel(frame)


def pick(probs: Array, rng: np.random.Generator) -> Array:
    """One draw from each law on the last axis."""
    cumulative = np.cumsum(probs, axis=-1)
    return np.asarray(
        (rng.random((*probs.shape[:-1], 1)) * cumulative[..., -1:] >= cumulative[..., :-1]).sum(axis=-1)
    )


def walk_tracks(
    problem: Problem,
    params: Array,
    values: Values,
    rows: Array,
    starts: Array,
    firsts: Array,
    nodes: Array | None,
    unit: Array,
    uniforms: Array,
    spans: Array | None = None,
) -> Array:
    """Draw the history at each step of some tracks, whose first steps have the histories ``firsts``.

    A step takes its covariates from one of the ``rows`` of ``values``, and the effects of its ``unit`` among
    the ``nodes``. ``spans`` says how many moves lead into it, if ever more than one.
    """
    from transmod.chain.recursions import walk

    design, variables = problem.designs["transition"], scenarios.covariates(problem, ["transition"])
    histories = np.repeat(firsts.astype(np.int64), np.diff(starts))

    def walk_block(tracks: Array) -> None:
        edges = starts[tracks[0] : tracks[-1] + 2]
        steps, edges = slice(edges[0], edges[-1]), edges - edges[0]
        later = np.delete(np.arange(edges[-1]), edges[:-1])
        if len(later) == 0:
            return
        known, examples = subset(values, rows[steps][later], variables), np.arange(len(later))
        pattern = np.zeros(edges[-1], dtype=np.int64)
        if nodes is None and spans is None:
            examples, pattern[later] = design.distinct(known, len(later), skip=problem.lags)
        else:
            pattern[later] = examples
        at = subset(known, examples, variables), len(examples), nodes, unit[steps][later[examples]]
        probs = chains.transitions(problem, *at)(params)[0]
        if spans is not None and problem.order:
            probs, lengths = algebra.square(probs).copy(), spans[steps][later]
            no_slopes = np.zeros((0, 1, *probs.shape[1:]))
            probs[lengths > 1] = algebra.power(probs[lengths > 1], no_slopes, lengths[lengths > 1])[0]
        cumulative, path = np.array(probs, order="C"), histories[steps]
        for move in range(1, cumulative.shape[2]):  # Quicker than cumsum along so short an axis.
            cumulative[..., move] += cumulative[..., move - 1]
        walk(edges, path[edges[:-1]], cumulative, pattern, uniforms[steps], path)
        if path.min() < 0:
            raise NoAnswerError(chains.unknown_row_message(problem, path[np.argmin(path) - 1]))

    block = max(_PROBABILITIES_AT_ONCE // (len(problem.space.histories) * len(problem.space)), 1)
    if len(firsts):
        in_threads(
            walk_block, np.split(np.arange(len(firsts)), np.flatnonzero(np.diff(starts[:-1] // block)) + 1)
        )
    return histories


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
