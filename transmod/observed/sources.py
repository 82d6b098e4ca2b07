"""The likelihood of an observed chain: independent rows, and tracks over what was not seen."""

import numpy as np

from transmod.core.problem import Problem
from transmod.estimation.laws import FirstLaw, StationaryFirstLaw, TransitionLaw
from transmod.estimation.predictors import Predictors
from transmod.estimation.rows import Transitions
from transmod.estimation.tracks import Tracks
from transmod.observed.rows import ObservedRows
from transmod.support.arrays import Array, distinct_rows
from transmod.support.checks import check_limit


def direct_source(problem: Problem, rows: ObservedRows) -> Transitions:
    sample, direct = problem.sample, rows.direct
    index, group = sample.designs["transition"].index[: len(direct)], sample.panel.group[direct]
    if sample.units.labels is not sample.panel.labels:
        group = sample.units.of_group[group]
        order = np.argsort(group, kind="stable")
        direct, index, group = direct[order], index[order], group[order]
    weights = None if sample.weights.row is None else sample.weights.row[direct]
    predictors = Predictors(problem.bases["transition"].rows, problem.columns["transition"])
    outcome = rows.codes.astype(np.int8)[direct]
    return Transitions(problem.link, predictors, rows.origin, index, outcome, weights, group, direct)


def _law_of_rows(problem: Problem, patterns: Array) -> tuple[TransitionLaw, Array]:
    """A law from (row, history) patterns of the design, -1 where none is needed, and each row's place in
    it."""
    basis = problem.bases["transition"].rows
    examples, index = distinct_rows(
        [(column + 1, basis.shape[1] + 1) for column in patterns.T], len(patterns)
    )
    patterns = patterns[examples].T if len(patterns) else np.full((patterns.shape[1], 1), -1)
    check_limit(
        "design cells",
        patterns.size * max(len(basis), len(problem.space) ** 2),
        "Use gaps='drop' or a lower order.",
    )
    return problem.transition_law(
        (basis[:, patterns] * (patterns >= 0)).swapaxes(0, 1), problem.columns["transition"]
    ), index


def track_sources(problem: Problem, rows: ObservedRows) -> list[Tracks]:
    """Tracks that begin at a known history, and tracks that begin with a group's modelled first states."""
    sample, space = problem.sample, problem.space
    if len(rows.summed) + len(rows.first_rows) == 0:
        return []
    size, stacked = len(space.histories), sample.designs["transition"].index[len(rows.direct) :]
    patterns = np.full((len(rows.summed), size), -1)
    patterns[np.nonzero(rows.feasible)] = stacked[: rows.feasible.sum()]
    law, index = _law_of_rows(problem, patterns)
    panel = sample.panel

    def tracks(heads: Array, members: Array, start: FirstLaw, first_index: Array, mask: Array) -> Tracks:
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
            bool(problem.layout.random),
        )
        return whole.by_unit()

    begins = rows.opens | (panel.step[rows.summed] == space.depth)
    after_known = rows.opens[begins][np.cumsum(begins) - 1]
    sources = []
    if rows.opens.any():
        heads = rows.summed[rows.opens]
        mask = np.arange(size) == rows.history(space, heads)[:, None]
        sources.append(tracks(heads, np.flatnonzero(after_known), FirstLaw(size), np.zeros_like(heads), mask))
    if len(rows.first_rows):
        start, first_index = _first_law(problem, rows, stacked[rows.feasible.sum() :])
        sources.append(
            tracks(rows.first_rows, np.flatnonzero(~after_known), start, first_index, rows.first_mask)
        )
    return sources


def _first_law(problem: Problem, rows: ObservedRows, stacked: Array) -> tuple[FirstLaw, Array]:
    size = len(problem.space.histories)
    if problem.initial == "stationary":
        patterns = np.full((len(rows.first_rows), size), -1)
        patterns[:, rows.equilibrium] = stacked.reshape(len(patterns), -1)
        law, index = _law_of_rows(problem, patterns)
        return StationaryFirstLaw(size, law), index
    start = problem.first_law(problem.bases["initial"].rows[None], problem.columns["initial"])
    return start, problem.sample.designs["initial"].index
