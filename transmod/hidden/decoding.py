"""A hidden chain's states given the data: their probabilities, the likeliest path, and draws."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from transmod.chain import algebra
from transmod.core.fit import Fit
from transmod.core.mixing import mixing_of
from transmod.core.variants import on_data
from transmod.estimation.tracks import KINDS
from transmod.hidden.problem import HiddenProblem, hidden_problem
from transmod.quantities import filtering
from transmod.quantities.empirical import likeliest_states, shown_states
from transmod.support.arrays import Array
from transmod.support.checks import check_choice, check_count
from transmod.support.threads import in_threads
from transmod.support.tolerances import POSITIVE


def _with_padding(problem: HiddenProblem) -> HiddenProblem:
    return problem.every_row_twin if problem.rows.is_padded else problem


@filtering.with_other_groups
def state_probs(fit: Fit, data: Any = None, kind: str = "smoothed") -> pd.DataFrame:
    """Each row's state probabilities, given the whole track (``"smoothed"``), the track up to and including
    the row (``"filtered"``), or the track before it (``"predicted"``)."""
    check_choice("kind", kind, KINDS)
    problem = _with_padding(on_data(hidden_problem(fit), data))
    probs, panel = filtering.state_probs(problem, fit.estimate.point, kind), problem.sample.panel
    return pd.DataFrame(
        panel.to_caller(probs), panel.frame.index, pd.Index(problem.states, name="state"), copy=False
    )


def _as_states(problem: HiddenProblem, pieces: list[tuple[Array, Array]]) -> Array:
    """(caller's row, column) states from (panel rows, histories) pieces, with -1 for the rows outside."""
    panel = problem.sample.panel
    if (
        len(pieces) == 1
        and panel.in_place
        and len(pieces[0][0]) == len(panel)
        and problem.order < 2
        and not problem.layout.random
    ):
        return pieces[0][1]
    states = np.full((len(panel.frame) + 1, pieces[0][1].shape[1]), -1)
    for rows, histories in pieces:
        states[panel.source[rows]] = histories % problem.k_states if problem.order > 1 else histories
    return states[:-1]


def _labelled(problem: HiddenProblem, states: Array) -> Any:
    """Named states as a Categorical, and numbered ones as integers. A row without a state is missing."""
    if problem.options["states"] is not None:
        return pd.Categorical.from_codes(states, problem.states)
    return pd.arrays.IntegerArray(states, states < 0) if states.min() < 0 else states


@filtering.with_other_groups
def decode(fit: Fit, data: Any = None) -> pd.Series:
    """The likeliest sequence of states (Viterbi), in the caller's rows, at each subject's likeliest random
    effects."""
    problem = on_data(hidden_problem(fit), data)
    return pd.Series(
        _labelled(problem, _decoded(problem, fit.estimate.point)),
        problem.sample.panel.frame.index,
        name="state",
    )


def _decoded(problem: HiddenProblem, point: Array) -> Array:
    states = _best_path(problem, point)
    if (
        problem.rows.is_padded
    ):  # Rows without data must not pull on the others, so they only carry the path on.
        states = _best_path(problem.every_row_twin, point, np.append(states, -1)[problem.sample.panel.source])
    return states


def _best_path(problem: HiddenProblem, point: Array, settled: Array | None = None) -> Array:
    """States in the caller's rows. ``settled`` gives those of some panel rows, and is -1 in the others."""
    from transmod.chain.recursions import viterbi

    w, shift = problem.working(point), mixing_of(problem).likeliest_shift(point)

    def best_path(block: tuple[slice, Any]) -> tuple[Array, Array]:
        span, tracks = block
        if settled is not None:
            barred = np.where(problem.space.allowed[settled[tracks.rows]], 0, -np.inf).T
            tracks = replace(tracks, allowed=barred if tracks.allowed is None else barred + tracks.allowed)
        own = None if shift is None else shift._replace(effects=shift.effects[..., span])
        chain, law = tracks.prepare(w, own, 0, in_logs=True).chain, tracks.law
        log_moves = np.ascontiguousarray(np.log(chain.moves[:, :, 0].T))
        if law.exponents is not None:  # Across a long gap the best path is not the sum over paths.
            steps = algebra.square(law.one_step(w, own, 0).probs[:, :, 0].T)
            for pattern in np.flatnonzero(law.exponents > 1):
                log_moves[pattern] = algebra.best_path_power(steps[pattern], int(law.exponents[pattern]))
        path = np.empty(len(tracks.index), dtype=np.int64)
        if not viterbi(chain, log_moves, path):
            raise problem.impossible(w)
        return tracks.rows, path[:, None]

    return _as_states(problem, in_threads(best_path, problem.likelihood.blocks))[:, 0]


@filtering.with_other_groups
def sample_states(fit: Fit, data: Any = None, *, n_draws: int = 1, rng: Any = None) -> pd.DataFrame:
    """Whole sequences of states drawn from their law given the data, with a column for each draw."""
    from transmod.chain.recursions import sample_paths

    problem, point, rng = (
        _with_padding(on_data(hidden_problem(fit), data)),
        fit.estimate.point,
        np.random.default_rng(rng),
    )
    w, pieces = problem.working(point), []
    with np.errstate(all="ignore"):
        batches = mixing_of(problem).drawn_shifts(point, check_count("n_draws", n_draws), rng)
        for tracks, shift in (batch for batch in batches if batch[0] is not None):
            paths = np.empty((n_draws, len(tracks.index)), dtype=np.int64)
            sample_paths(tracks.prepare(w, shift, 0).chain, rng.random(paths.shape), paths)
            pieces.append((tracks.rows, paths.T))
    states = _as_states(problem, pieces)
    table = pd.DataFrame({draw: _labelled(problem, column) for draw, column in enumerate(states.T)})
    return table.set_axis(problem.sample.panel.frame.index).rename_axis(columns="draw")


def entropy(problem: HiddenProblem, params: Array) -> float:
    """The sum over rows of the entropy of the smoothed state probabilities."""
    probs, sample = (
        filtering.state_probs(problem, params, "smoothed")[problem.sample.modelled],
        problem.sample,
    )
    by_row = -(probs * np.log(np.maximum(probs, POSITIVE))).sum(axis=1)
    return float(by_row @ sample.weights.frequency[sample.panel.group[sample.modelled]])


@shown_states.register
def _shown_states(problem: HiddenProblem, params: Array) -> Array:
    return filtering.state_probs(problem, params, "smoothed")


@likeliest_states.register
def _likeliest_states(problem: HiddenProblem, params: Array) -> Array:
    return np.asarray(np.append(_decoded(problem, params), -1)[problem.sample.panel.source])
