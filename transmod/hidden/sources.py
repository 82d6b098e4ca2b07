"""The likelihood of a hidden chain: its emissions, laws and tracks as arrays."""

from dataclasses import replace

import numpy as np

from transmod.core.problem import Problem
from transmod.estimation.predictors import Predictors
from transmod.estimation.tracks import Emission, Tracks
from transmod.hidden.rows import HiddenRows
from transmod.support.arrays import Array, distinct_rows


def _emission(problem: Problem, rows: HiddenRows, number: int) -> Emission:
    response = problem.responses[number]
    y, observed, evaluated = rows.y[number], rows.observed[number], rows.evaluated[number]
    if response.family.location:
        y = y - np.reshape(
            [problem.centre(name) for name in response.located],
            (*y.shape[:-1], 1),
        )
    if not observed.all():
        harmless = 0.0 if response.family.discrete else 0.5
        y = np.where(
            observed,
            y,
            y[..., [np.argmax(observed)]] if observed.any() else harmless,
        )
    predictors = []
    for name in response.designs:
        design = problem.bases[name].rows
        if design.shape[1] > 1:
            index = np.zeros(len(evaluated), dtype=int)
            index[evaluated] = problem.sample.designs[name].index
            design = design.take(index, axis=1)
        predictors.append(Predictors(design, problem.columns[name]))
    return Emission(response.family, y, None if observed.all() else observed, predictors)


def hidden_tracks(problem: Problem, rows: HiddenRows, silent: list[Array]) -> Tracks:
    """``silent`` marks, for each response, the states in which it is never measured."""
    sample, heads = problem.sample, rows.starts[:-1]
    index = np.zeros(len(rows.rows), dtype=np.int64)
    index[rows.needs_matrix] = sample.designs["transition"].index if rows.needs_matrix.any() else 0
    part = problem.first_part
    start = problem.first_law(problem.bases[part].rows[None], problem.columns[part])
    first_index = index[heads] if part == "transition" else sample.designs["initial"].index
    law = problem.transition_law(problem.bases["transition"].rows[None], problem.columns["transition"])
    if rows.spans is not None and problem.order:
        lengths, ranks = np.unique(rows.spans, return_inverse=True)
        examples, combined = distinct_rows([(index, law.n_patterns), (ranks, len(lengths))], len(index))
        law, index = (
            replace(law.take(index[examples], np.zeros_like(examples)), exponents=rows.spans[examples]),
            combined,
        )
    allowed = (
        None
        if rows.known is None
        else np.ascontiguousarray(np.where(problem.space.allowed[rows.known], 0, -np.inf).T)
    )
    # Whoever is known to be alive, or has a response that the dead never have, is in no such state.
    for states, steps in [(problem.space.is_exact, rows.living), *zip(silent, rows.observed, strict=True)]:
        if steps is not None and states.any():
            allowed = np.zeros((len(problem.space), len(index))) if allowed is None else allowed
            allowed[np.outer(states, steps)] = -np.inf
    group = sample.units.of_group[sample.panel.group[rows.rows[heads]]]
    emissions = [_emission(problem, rows, number) for number in range(len(problem.responses))]
    tracks = Tracks(
        len(problem.space),
        rows.starts,
        group,
        start,
        first_index,
        None,
        law,
        index,
        emissions,
        allowed,
        rows.rows,
        bool(problem.layout.random),
    )
    return tracks.by_unit()
