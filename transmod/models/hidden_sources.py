"""The likelihood of a hidden chain: its emissions, laws and tracks as arrays."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from transmod.arrays import distinct_rows
from transmod.estimation.predictors import Predictors
from transmod.estimation.tracks import Emission, Tracks

if TYPE_CHECKING:
    from transmod.models.hmm import HMMPooled


def _emission(model: "HMMPooled", number: int) -> Emission:
    response, rows = model.responses[number], model.rows
    y, observed, evaluated = rows.y[number], rows.observed[number], rows.evaluated[number]
    if response.family.location:
        y = y - np.reshape(
            [model.centre(name) for name in list(response.designs)[: len(response.codes)]],
            (*y.shape[:-1], 1),
        )
    if not observed.all():
        y = np.where(
            observed,
            y,
            y[..., [np.argmax(observed)]] if observed.any() else 0.5 * (not response.family.discrete),
        )
    predictors = []
    for name in response.designs:
        design = model.bases[name].rows
        if design.shape[1] > 1:
            index = np.zeros(len(evaluated), dtype=int)
            index[evaluated] = model.sample.designs[name].index
            design = design.take(index, axis=1)
        predictors.append(Predictors(design, model.columns[name]))
    return Emission(response.family, y, None if observed.all() else observed, predictors)


def sources(model: "HMMPooled") -> Sequence[Tracks]:
    sample, rows, heads = model.sample, model.rows, model.rows.starts[:-1]
    index = np.zeros(len(rows.rows), dtype=np.int64)
    index[rows.needs_matrix] = sample.designs["transition"].index if rows.needs_matrix.any() else 0
    part = "transition" if model.starts_from_matrix else "initial"
    start = model.first_law(model.bases[part].rows[None], model.columns[part])
    first_index = index[heads] if model.starts_from_matrix else sample.designs["initial"].index
    law = model.law(model.bases["transition"].rows[None], model.columns["transition"])
    if rows.spans is not None and model.order:
        lengths, ranks = np.unique(rows.spans, return_inverse=True)
        examples, combined = distinct_rows([(index, law.n_patterns), (ranks, len(lengths))], len(index))
        law, index = (
            replace(law.take(index[examples], 0 * examples), exponents=rows.spans[examples]),
            combined,
        )
    allowed = (
        None
        if rows.known is None
        else np.ascontiguousarray(np.where(model.space.allowed[rows.known], 0, -np.inf).T)
    )
    if rows.living is not None:
        allowed = np.zeros((model.k_states, len(index))) if allowed is None else allowed
        allowed[np.outer(model.space.is_exact, rows.living)] = -np.inf
    group = sample.units.of_group[sample.panel.group[rows.rows[heads]]]
    emissions = [_emission(model, number) for number in range(len(model.responses))]
    tracks = Tracks(
        model.k_states,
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
        bool(model.layout.random),
    )
    return [tracks.by_unit()]
