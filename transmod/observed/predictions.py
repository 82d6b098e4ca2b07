"""One-step predictions of an observed chain."""

from dataclasses import replace

import numpy as np
import pandas as pd

from transmod.estimation.estimate import Estimate
from transmod.observed.problem import ObservedProblem
from transmod.quantities import filtering
from transmod.quantities.empirical import likeliest_states, shown_states
from transmod.quantities.predictions import bounded_predictions, predicted, predicted_columns
from transmod.quantities.uncertainty import ZERO, Answer
from transmod.support.arrays import Array
from transmod.support.threads import combine, in_threads
from transmod.support.tolerances import OUT_OF_ORDER

_SLOPES_IN_CACHE, _FEWEST_PATTERNS = 200_000, 1_024
"""A chunk of patterns stays in the cache, unless that would make it too short to repay NumPy's overhead."""


@predicted.register
def _predicted(problem: ObservedProblem, params: Array, nodes: filtering.Nodes = None) -> Array:
    """Each panel row's law given its subject's past, for a model built with ``every_row``."""
    design, rows = problem.sample.designs["transition"], problem.rows
    matrix = problem.determined("transition", design.matrix)
    if problem.is_plain:
        probs = np.full((len(rows.codes), len(problem.space)), np.nan)
        eta = problem.layout.eta("transition", matrix, params, None, rows.origin)[:, 0]
        probs[rows.direct] = problem.link.probs(eta, rows.origin).T[design.index]
    else:
        probs = filtering.state_probs(problem, params, "predicted", nodes)
        unknown = np.isnan(matrix.sum(axis=0))[design.index[: rows.feasible.sum()]]
        probs[rows.summed[np.nonzero(rows.feasible)[0][unknown]]] = np.nan
    if problem.is_ordinal:  # Nonproportional thresholds may have crossed.
        probs[np.flatnonzero(probs < OUT_OF_ORDER) // probs.shape[1]] = np.nan
    probs[probs < ZERO] = 0
    ended = np.flatnonzero(rows.absorbed)
    if len(ended):
        last = np.maximum.accumulate(np.where(~rows.absorbed, np.arange(len(probs)), 0))
        probs[ended] = np.eye(len(problem.space))[rows.codes[last[ended]]]
    return probs


@predicted_columns.register
def _predicted_columns(problem: ObservedProblem) -> pd.Index:
    return pd.Index(problem.states, name="state")


@bounded_predictions.register
def _bounded_predictions(problem: ObservedProblem, estimate: Estimate, answer: Answer) -> Answer:
    se = None
    if problem.is_plain and estimate.root.size:
        by_row = problem.sample.panel.to_caller(_predicted_se(problem, estimate.point, estimate.root))
        se = np.where(np.isnan(answer.value), np.nan, by_row.ravel()[: len(answer.value)])
    return replace(answer, low=0.0, high=1.0, se=se)


@shown_states.register
def _shown_states(problem: ObservedProblem, params: Array) -> Array:
    space, rows = problem.space, problem.rows
    by_label = np.vstack([np.eye(len(space) + len(space.censored), len(space)), np.full(len(space), np.nan)])
    return np.asarray(by_label[np.where(rows.absorbed, -1, rows.codes)])


@likeliest_states.register
def _likeliest_states(problem: ObservedProblem, params: Array) -> Array:
    return np.where(problem.rows.codes < len(problem.space), problem.rows.codes, -1)


def _predicted_se(problem: ObservedProblem, params: Array, root: Array) -> Array:
    """The delta-method errors of ``predicted`` in closed form, for independent rows."""
    design, layout = problem.sample.designs["transition"], problem.layout
    base = layout.on_design("transition", np.zeros_like(params), None)[0]
    slopes = np.array([layout.on_design("transition", column, None)[0] - base for column in root.T])
    slopes = slopes.reshape(-1, problem.link.n_predictors, len(design.matrix)).transpose(1, 0, 2)

    def of_chunk(chunk: Array) -> Array:
        matrix, origin = design.matrix[:, chunk], problem.rows.origin[chunk]
        probs, by_eta = problem.link.slopes(
            layout.eta("transition", matrix, params, None, origin)[:, 0], origin
        )
        moved = combine(slopes, matrix)
        covariance = np.einsum("erm,frm->efm", moved, moved)
        return np.asarray(
            probs * np.sqrt(np.maximum(np.einsum("kem,efm,kfm->km", by_eta, covariance, by_eta), 0))
        )

    n_patterns = design.matrix.shape[1]
    se = np.zeros((len(problem.rows.codes), len(problem.space)))
    chunks = np.array_split(
        np.arange(n_patterns),
        n_patterns // max(_SLOPES_IN_CACHE // (slopes.shape[0] * slopes.shape[1]), _FEWEST_PATTERNS) + 1,
    )
    se[problem.rows.direct] = np.concatenate(in_threads(of_chunk, chunks), axis=1).T[design.index]
    return se
