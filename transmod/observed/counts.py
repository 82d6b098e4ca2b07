"""Tables of transition counts, to and from an observed chain."""

from typing import Any

import numpy as np
import pandas as pd

from transmod.data import columns
from transmod.data.factors import Variable
from transmod.observed.problem import ObservedProblem
from transmod.support.checks import check_limit


def transition_counts(problem: ObservedProblem, order: int, by_time: bool) -> pd.DataFrame:
    sample, space = problem.sample, problem.space
    check_limit("histories", len(space) ** order, "Use a lower order.")
    codes = [sample.values[Variable(problem.outcome, steps=lag)].codes for lag in range(order, -1, -1)]
    rows = np.flatnonzero((np.min(codes, axis=0) >= 0) & ~problem.rows.absorbed)
    codes = [column[rows] for column in codes]
    levels, names = (
        [space.labels] * order,
        ["from"] if order == 1 else [f"lag {lag}" for lag in range(order, 0, -1)],
    )
    if by_time:
        times = columns.as_levels(sample.panel.times().take(rows)).remove_unused_categories()
        codes, levels, names = (
            [times.codes, *codes],
            [times.categories.tolist(), *levels],
            [str(sample.panel.time or "step"), *names],
        )
    shape = [*map(len, levels), len(space)]
    check_limit("design cells", np.prod(shape, dtype=float), "Use a lower order, or leave by_time out.")
    weights = sample.weights.frequency[sample.panel.group[rows]]
    counts = np.bincount(np.ravel_multi_index(codes, shape), weights, np.prod(shape)).reshape(-1, len(space))
    index = (
        pd.MultiIndex.from_product(levels, names=names)
        if len(levels) > 1
        else pd.Index(levels[0], name=names[0])
    )
    return pd.DataFrame(
        counts if (counts % 1).any() else counts.astype(int), index, pd.Index(space.labels, name="to")
    )


def to_panel(table: Any) -> tuple[pd.DataFrame, list[Any], int]:
    """One short weighted sequence for each cell, with the states and the length of the history."""
    table = pd.DataFrame(table)
    histories = [key if isinstance(table.index, pd.MultiIndex) else (key,) for key in table.index]
    # A table from a text file has numbers down its side and text across its top.
    spelling = {str(columns.plain(state)): columns.plain(state) for history in histories for state in history}
    states = [spelling.get(str(columns.plain(label)), columns.plain(label)) for label in table.columns]
    if margins := [label for label in states if str(label).strip().casefold() in ("all", "total", "sum")]:
        raise ValueError(f"The table has a margin, {margins[0]!r}. Drop its totals first.")
    if unknown := [state for state in spelling.values() if state not in states]:
        raise ValueError(
            f"The table's index has {unknown[0]!r}, which is not among its columns {states}. Put the origin, "
            "and nothing else, in the index."
        )
    counts = np.column_stack(
        [columns.as_numbers(name, columns.clean(values)) for name, values in table.items()]
    )
    if not (np.isfinite(counts) & (counts >= 0)).all():
        raise ValueError("Counts must be finite and not negative. Write 0 in an empty cell.")
    if (counts % 1).any() and np.isclose(
        counts.sum(axis=1), np.where(counts.any(axis=1), 1, 0), atol=0.02
    ).all():
        raise ValueError("The table's rows sum to one. from_counts needs counts, not proportions.")
    records = [
        (cell, step, columns.plain(state), counts[row, column])
        for cell, (row, column) in enumerate(zip(*np.nonzero(counts), strict=True))
        for step, state in enumerate([*histories[row], states[column]])
    ]
    return pd.DataFrame(records, columns=["cell", "step", "state", "count"]), states, table.index.nlevels
