"""Simulate an observed chain."""

from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from transmod.arrays import Array, changes, latest
from transmod.components.sample import Units, Weights
from transmod.data import columns
from transmod.data.design import subset
from transmod.data.panel import Panel
from transmod.errors import NoAnswerError
from transmod.inference import chains, scenarios
from transmod.inference.draws import (
    Drawn,
    as_labels,
    dated_entries,
    draw_effects,
    first_laws,
    output_rows,
    panel_of,
    pick,
    walk_chain,
)
from transmod.threads import in_threads

if TYPE_CHECKING:
    from transmod.models.markov_logit import MarkovLogit
    from transmod.models.results import PanelResults


def draw_columns(
    results: "PanelResults",
    frame: pd.DataFrame,
    law: Array | None,
    keep_missing: bool,
    rng: np.random.Generator,
) -> Drawn:
    model: MarkovLogit = results.model
    space, point, name, depth = model.space, results.estimate.point, model.outcome, model.space.depth
    panel = panel_of(model, frame)
    has_outcome = name in columns.column_names(frame)
    given = space.codes(name, panel.column(name), panel) if has_outcome else np.full(len(panel), -1)
    if (absent := panel.absent_steps()).any() or (keep_missing and given.min() < 0):
        panel = panel.filled(absent, (given < 0) & keep_missing, model.filler)
        given = np.append(given, -1)[np.where(panel.source >= 0, np.cumsum(panel.source >= 0) - 1, -1)]
    n_groups, everyone = len(panel.labels), np.ones(len(panel.labels))
    units = Units.read(
        panel, model.random_column, Weights(everyone, everyone, None, 1.0), np.flatnonzero(panel.source >= 0)
    )
    nodes = draw_effects(model, len(units.labels), rng)
    values = model.values_in(panel)

    heads, firsts = _beginnings(model, panel, given, law is None and model.initial == "conditional")
    if depth and (lacking := np.flatnonzero(firsts < 0)).size:
        firsts[lacking] = pick(
            first_laws(results, values, heads[lacking], law, nodes, units.of_group[lacking]), rng
        )
    codes = np.full(len(panel), -1)
    for step in range(depth):
        inside = heads + step < panel.starts[1:]
        codes[heads[inside] + step] = space.histories[firsts[inside], step]
    values.outcomes[name], values.entry = columns.categorical(codes, space.labels, ordered=True), heads
    values.held_back = np.arange(len(panel)) < (heads + depth)[panel.group]

    variables = scenarios.covariates(model, ["transition"])
    moving, source = _moves(panel, heads + depth, values.usable(model.designs["transition"], model.lags))
    uniforms = rng.random(len(panel))

    def walk_groups(groups: Array) -> None:
        rows = panel.starts[groups[0]] + np.flatnonzero(
            moving[panel.starts[groups[0]] : panel.starts[groups[-1] + 1]]
        )
        if len(rows) == 0:
            return
        probs = chains.transitions(
            model,
            subset(values, source[rows], variables),
            len(rows),
            nodes,
            units.of_group[panel.group[rows]],
        )(point)[0]
        opens = np.flatnonzero(changes(panel.group[rows]))
        index = np.insert(np.arange(len(rows)), opens, 0)
        starts = np.append(opens + np.arange(len(opens)), len(index))
        path = walk_chain(
            starts, np.maximum(firsts[panel.group[rows[opens]]], 0), probs, index, uniforms[rows][index]
        )
        if path.min() < 0:
            raise NoAnswerError(chains.unknown_row_message(model, path[np.argmin(path) - 1]))
        codes[rows] = np.delete(path, starts[:-1]) % len(space)

    size = max(400_000 // (len(space.histories) * len(space)), 1)
    codes = codes.copy()
    in_threads(
        walk_groups, np.split(np.arange(n_groups), np.flatnonzero(np.diff(panel.starts[:-1] // size)) + 1)
    )
    entries = dated_entries(panel, codes, space.exact)
    if keep_missing:
        hidden = (given >= len(space)) & space.allowed[given, codes] | (given < 0)
        codes = np.where(hidden & ~entries, given, codes)
    rows, dtype = output_rows(panel, entries), columns.read(frame, name).dtype if has_outcome else None
    return Drawn(
        panel, rows, {name: as_labels([*space.labels, *space.censored], np.append(codes, -1)[rows], dtype)}
    )


def _beginnings(model: "MarkovLogit", panel: Panel, given: Array, keep_first: bool) -> tuple[Array, Array]:
    """Each group's first known history and its row, if those are kept. Otherwise its first row and -1."""
    space, depth = model.space, model.space.depth
    heads, firsts = panel.starts[:-1].copy(), np.full(len(panel.labels), -1)
    if depth and keep_first:
        known = (given >= 0) & (given < len(space))
        run = np.arange(len(panel)) - np.maximum(latest(~known), panel.starts[panel.group] - 1)
        ends = np.flatnonzero(run >= depth)
        ends = ends[changes(panel.group[ends])]
        heads[panel.group[ends]] = ends - depth + 1
        firsts[panel.group[ends]] = sum(given[ends - lag] * len(space) ** lag for lag in range(depth))
    return heads, firsts


def _moves(panel: Panel, first_moves: Array, present: Array) -> tuple[Array, Array]:
    """Mark the rows that a move leads into, and find the row whose covariates each takes.

    A step whose covariates are unknown is left out of any refit, so a neighbour's will do.
    """
    moving = np.arange(len(panel)) >= first_moves[panel.group]
    present = present & moving
    source = latest(present)
    if not present[moving].all():
        following = len(panel) - 1 - latest(present[::-1])[::-1]
        source = np.where(source >= panel.starts[panel.group], source, following)
        moving &= source < panel.starts[panel.group + 1]
    return moving, source
