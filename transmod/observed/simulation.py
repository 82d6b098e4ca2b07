"""Simulate an observed chain."""

import numpy as np
import pandas as pd

from transmod.components.sample import Units, Weights
from transmod.core.mixing import mixing_of
from transmod.data import columns
from transmod.data.panel import Panel
from transmod.observed.problem import ObservedProblem
from transmod.quantities.draws import (
    Drawn,
    as_labels,
    dated_entries,
    first_laws,
    output_rows,
    panel_of,
    pick,
    walk_tracks,
)
from transmod.quantities.simulation import draw_columns
from transmod.support.arrays import Array, changes, latest


@draw_columns.register
def _draw_columns(
    problem: ObservedProblem,
    params: Array,
    frame: pd.DataFrame,
    law: Array | None,
    keep_missing: bool,
    rng: np.random.Generator,
) -> Drawn:
    space, name, depth = problem.space, problem.outcome, problem.space.depth
    panel = panel_of(problem, frame)
    has_outcome = name in columns.column_names(frame)
    given = space.codes(name, panel.column(name), panel) if has_outcome else np.full(len(panel), -1)
    if (absent := panel.absent_steps()).any() or (keep_missing and given.min() < 0):
        panel = panel.filled(absent, (given < 0) & keep_missing, problem.filler)
        given = np.append(given, -1)[np.where(panel.source >= 0, np.cumsum(panel.source >= 0) - 1, -1)]
    everyone = np.ones(len(panel.labels))
    units = Units.read(
        panel,
        problem.random_column,
        Weights(everyone, everyone, None, 1.0),
        np.flatnonzero(panel.source >= 0),
    )
    nodes = mixing_of(problem).draw_prior(len(units.labels), rng)
    values = problem.values_in(panel)

    heads, firsts = _beginnings(problem, panel, given, law is None and problem.initial == "conditional")
    if depth and (lacking := np.flatnonzero(firsts < 0)).size:
        firsts[lacking] = pick(
            first_laws(problem, params, values, heads[lacking], law, nodes, units.of_group[lacking]), rng
        )
    codes = np.full(len(panel), -1)
    for step in range(depth):
        inside = heads + step < panel.starts[1:]
        codes[heads[inside] + step] = space.histories[firsts[inside], step]
    values.outcomes[name], values.entry = columns.categorical(codes, space.labels, ordered=True), heads
    values.held_back = np.arange(len(panel)) < (heads + depth)[panel.group]

    moving, source = _moves(panel, heads + depth, values.usable(problem.designs["transition"], problem.lags))
    moved = np.flatnonzero(moving)
    opens = np.flatnonzero(changes(panel.group[moved]))
    # A track has one more step than it has moves, for its first history.
    steps = np.insert(moved, opens, moved[opens])
    starts = np.append(opens + np.arange(len(opens)), len(steps))
    firsts, unit = np.maximum(firsts[panel.group[moved[opens]]], 0), units.of_group[panel.group[steps]]
    path = walk_tracks(
        problem, params, values, source[steps], starts, firsts, nodes, unit, rng.random(len(panel))[steps]
    )
    codes = codes.copy()
    codes[moved] = np.delete(path, starts[:-1]) % len(space)
    entries = dated_entries(panel, codes, space.exact)
    if keep_missing:
        hidden = (given >= len(space)) & space.allowed[given, codes] | (given < 0)
        codes = np.where(hidden & ~entries, given, codes)
    rows, dtype = output_rows(panel, entries), columns.read(frame, name).dtype if has_outcome else None
    return Drawn(
        panel, rows, {name: as_labels([*space.labels, *space.censored], np.append(codes, -1)[rows], dtype)}
    )


def _beginnings(
    problem: ObservedProblem, panel: Panel, given: Array, keep_first: bool
) -> tuple[Array, Array]:
    """Each group's first known history and its row, if those are kept. Otherwise its first row and -1."""
    space, depth = problem.space, problem.space.depth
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
