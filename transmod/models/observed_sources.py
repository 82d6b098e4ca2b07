"""The likelihood of an observed chain: independent rows, and tracks over what was not seen."""

from typing import TYPE_CHECKING

import numpy as np

from transmod.arrays import Array, distinct_rows
from transmod.checks import check_limit
from transmod.estimation.laws import Law, Start, StationaryStart
from transmod.estimation.predictors import Predictors
from transmod.estimation.rows import Transitions
from transmod.estimation.tracks import Tracks

if TYPE_CHECKING:
    from transmod.models.markov_logit import MarkovLogit


def direct_source(model: "MarkovLogit") -> Transitions:
    sample, rows = model.sample, model.rows.direct
    index, group = sample.designs["transition"].index[: len(rows)], sample.panel.group[rows]
    if sample.units.labels is not sample.panel.labels:
        group = sample.units.of_group[group]
        order = np.argsort(group, kind="stable")
        rows, index, group = rows[order], index[order], group[order]
    weights = None if sample.weights.row is None else sample.weights.row[rows]
    predictors = Predictors(model.bases["transition"].rows, model.columns["transition"])
    outcome = model.rows.codes.astype(np.int8)[rows]
    return Transitions(model.link, predictors, model.rows.origin, index, outcome, weights, group, rows)


def _law_of_rows(model: "MarkovLogit", patterns: Array) -> tuple[Law, Array]:
    """A law from (row, history) patterns of the design, -1 where none is needed, and each row's place in
    it."""
    basis = model.bases["transition"].rows
    examples, index = distinct_rows(
        [(column + 1, basis.shape[1] + 1) for column in patterns.T], len(patterns)
    )
    patterns = patterns[examples].T if len(patterns) else np.full((patterns.shape[1], 1), -1)
    check_limit(
        "design cells",
        patterns.size * max(len(basis), len(model.space) ** 2),
        "Use gaps='drop' or a lower order.",
    )
    return model.law(
        (basis[:, patterns] * (patterns >= 0)).swapaxes(0, 1), model.columns["transition"]
    ), index


def track_sources(model: "MarkovLogit") -> list[Tracks]:
    """Tracks that begin at a known history, and tracks that begin with a group's modelled first states."""
    sample, space, rows = model.sample, model.space, model.rows
    if len(rows.summed) + len(rows.first_rows) == 0:
        return []
    size, stacked = len(space.histories), sample.designs["transition"].index[len(rows.direct) :]
    patterns = np.full((len(rows.summed), size), -1)
    patterns[np.nonzero(rows.feasible)] = stacked[: rows.feasible.sum()]
    law, index = _law_of_rows(model, patterns)
    panel = sample.panel

    def tracks(heads: Array, members: Array, start: Start, first_index: Array, mask: Array) -> Tracks:
        """Each track has a row for its first history, then the summed rows from its head to the next head."""
        track = np.searchsorted(heads, rows.summed[members], side="right") - 1
        starts = np.append(0, np.cumsum(np.bincount(track, minlength=len(heads)) + 1))
        moved = np.ones(starts[-1], dtype=bool)
        moved[starts[:-1]] = False
        places, patterns, allowed = (
            np.full(len(moved), -1),
            np.zeros(len(moved), dtype=int),
            np.zeros((len(space), len(moved))),
        )
        places[moved], patterns[moved] = rows.summed[members], index[members]
        allowed[:, moved] = np.where(space.allowed[rows.codes[places[moved]]], 0, -np.inf).T
        allowed[np.outer(space.is_exact, moved & rows.living[places])] = -np.inf
        group = sample.units.of_group[panel.group[heads]]
        whole = Tracks(
            len(space),
            starts,
            group,
            start,
            first_index,
            mask.astype(float),
            law,
            patterns,
            [],
            allowed,
            places,
            bool(model.layout.random),
        )
        return whole.by_unit()

    begins = rows.opens | (panel.step[rows.summed] == space.depth)
    after_known = rows.opens[begins][np.cumsum(begins) - 1]
    sources = []
    if rows.opens.any():
        heads = rows.summed[rows.opens]
        mask = np.arange(size) == rows.history(space, heads)[:, None]
        sources.append(tracks(heads, np.flatnonzero(after_known), Start(size), 0 * heads, mask))
    if len(rows.first_rows):
        start, first_index = _start(model, stacked[rows.feasible.sum() :])
        sources.append(
            tracks(rows.first_rows, np.flatnonzero(~after_known), start, first_index, rows.first_mask)
        )
    return sources


def _start(model: "MarkovLogit", stacked: Array) -> tuple[Start, Array]:
    space, rows = model.space, model.rows
    size = len(space.histories)
    if model.initial == "stationary":
        patterns = np.full((len(rows.first_rows), size), -1)
        patterns[:, rows.equilibrium] = stacked.reshape(len(patterns), -1)
        law, index = _law_of_rows(model, patterns)
        return StationaryStart(size, law), index
    start = model.first_law(model.bases["initial"].rows[None], model.columns["initial"])
    return start, model.sample.designs["initial"].index
