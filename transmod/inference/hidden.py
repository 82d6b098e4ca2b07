"""Decoding, predictions and residuals of a hidden chain."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from transmod.arrays import Array
from transmod.chain import algebra
from transmod.checks import check_choice, check_count
from transmod.estimation import posterior
from transmod.estimation.tracks import KINDS, Emission
from transmod.families import Binomial, Categorical
from transmod.families.circular import wrap
from transmod.inference import filtering
from transmod.inference.filtering import Pass
from transmod.inference.observed import normal_scores
from transmod.threads import in_threads

if TYPE_CHECKING:
    from transmod.components.responses import Response
    from transmod.models.hidden_results import HMMPooledResults
    from transmod.models.hmm import HMMPooled


def _with_padding(model: "HMMPooled") -> "HMMPooled":
    return model.every_row_twin if model.rows.is_padded else model


@filtering.with_other_groups
def state_probs(results: "HMMPooledResults", data: Any = None, kind: str = "smoothed") -> pd.DataFrame:
    """Each row's state probabilities, given the whole track (``"smoothed"``), the track up to and including
    the row (``"filtered"``), or the track before it (``"predicted"``)."""
    if isinstance(data, str):
        data, kind = None, data
    check_choice("kind", kind, KINDS)
    model = _with_padding(results.model.on(data))
    probs, panel = filtering.state_probs(model, results.estimate.point, kind), model.sample.panel
    return pd.DataFrame(
        panel.to_caller(probs), panel.frame.index, pd.Index(model.states, name="state"), copy=False
    )


def _as_states(model: "HMMPooled", pieces: list[tuple[Array, Array]]) -> Array:
    """(caller's row, column) states from (panel rows, histories) pieces, with -1 for the rows outside."""
    panel = model.sample.panel
    if (
        len(pieces) == 1
        and panel.in_place
        and len(pieces[0][0]) == len(panel)
        and model.order < 2
        and not model.layout.random
    ):
        return pieces[0][1]
    states = np.full((len(panel.frame) + 1, pieces[0][1].shape[1]), -1)
    for rows, histories in pieces:
        states[panel.source[rows]] = histories % model.k_states if model.order > 1 else histories
    return states[:-1]


def _nullable(states: Array) -> Any:
    return pd.arrays.IntegerArray(states, states < 0) if states.min() < 0 else states


@filtering.with_other_groups
def decode(results: "HMMPooledResults", data: Any = None) -> pd.Series:
    """The likeliest sequence of states (Viterbi), in the caller's rows, at each subject's likeliest random
    effects.

    A row that an emission formula's lags hold back has no state.
    """
    model, point = results.model.on(data), results.estimate.point
    states = _best_path(model, point)
    if model.rows.is_padded:  # Rows without data must not pull on the others, so they only carry the path on.
        states = _best_path(model.every_row_twin, point, np.append(states, -1)[model.sample.panel.source])
    return pd.Series(_nullable(states), model.sample.panel.frame.index, name="state")


def _best_path(model: "HMMPooled", point: Array, settled: Array | None = None) -> Array:
    """States in the caller's rows. ``settled`` gives those of some panel rows, and is -1 in the others."""
    from transmod.chain.recursions import viterbi

    w, shift = model.working(point), None
    if model.layout.random:
        integrand, theta = model.integrand_at(point)
        with np.errstate(all="ignore"):
            shift = integrand.shift(theta, posterior.peak_and_spread(integrand, theta)[0][None])

    def best_path(block: tuple[slice, Any]) -> tuple[Array, Array]:
        span, tracks = block
        if settled is not None:
            barred = np.where(model.space.allowed[settled[tracks.rows]], 0, -np.inf).T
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
            raise model.impossible(w)
        return tracks.rows, path[:, None]

    return _as_states(model, in_threads(best_path, model.likelihood.blocks))[:, 0]


@filtering.with_other_groups
def sample_states(
    results: "HMMPooledResults", data: Any = None, *, n_draws: int = 1, rng: Any = None
) -> pd.DataFrame:
    """Whole sequences of states drawn from their law given the data, with a column for each draw."""
    from transmod.chain.recursions import sample_paths

    if isinstance(data, int):
        data, n_draws = None, data
    model, point, rng = (
        _with_padding(results.model.on(data)),
        results.estimate.point,
        np.random.default_rng(rng),
    )
    w, pieces = model.working(point), []
    batches: list[tuple[Any, Any]] = [(block, None) for _, block in model.likelihood.blocks]
    with np.errstate(all="ignore"):
        if model.layout.random:
            integrand, theta = model.integrand_at(point)
            batches = [
                (
                    model.sources[0].take(groups),
                    integrand.shift(theta, posterior.draw(nodes, weights, n_draws, rng)),
                )
                for groups, nodes, weights in posterior.weighted_nodes(integrand, theta)
            ]
        for tracks, shift in (batch for batch in batches if batch[0] is not None):
            paths = np.empty((check_count("n_draws", n_draws), len(tracks.index)), dtype=np.int64)
            sample_paths(tracks.prepare(w, shift, 0).chain, rng.random(paths.shape), paths)
            pieces.append((tracks.rows, paths.T))
    states = _as_states(model, pieces)
    table = pd.DataFrame(states, model.sample.panel.frame.index).rename_axis(columns="draw")
    return table if states.min() >= 0 else table.astype("Int64").mask(states < 0)


def prediction_columns(response: "Response") -> list[str]:
    """One column for a response's mean, or one for each of its categories."""
    return list(response.designs) if isinstance(response.family, Categorical) else response.names


def _natural(found: Pass, emission: Emission) -> list[Array]:
    return emission.family.natural(emission.eta(found.w, found.shift, found.tracks.row_group))


def showing(model: "HMMPooled", response: "Response", found: Pass) -> Array:
    """The (state, node, row) probabilities given that the response exists. NaN if it cannot."""
    silent = model.silent(response)
    if not silent.any():
        return found.joint
    joint = found.joint * ~silent[:, None, None]
    return np.asarray(joint / joint.sum(axis=(0, 1)))


def _mixed(joint: Array, values: Array) -> Array:
    """Average (..., state, node, row) values, giving (..., row)."""
    return np.asarray((joint * values).sum(axis=(-3, -2)))


def centres(model: "HMMPooled", response: "Response") -> Array:
    return np.array([model.centre(name) for name in list(response.designs)[: len(response.codes)]])


def _blank_unknown(model: "HMMPooled", values: Array, marks: list[Array], widths: list[int]) -> Array:
    """NaN for each response's columns outside its marked steps."""
    known = np.zeros(values.shape, dtype=bool)
    known[model.rows.rows] = np.repeat(np.transpose(marks), widths, axis=1)
    return np.where(known, values, np.nan)


def predicted(model: "HMMPooled", params: Array, nodes: filtering.Nodes = None) -> Array:
    """Each panel row's expected responses given its track's past, for a model built with ``every_row``."""

    def means(found: Pass) -> Array:
        columns = []
        for response, emission in zip(model.responses, found.tracks.emissions, strict=True):
            family, natural, joint = (
                emission.family,
                _natural(found, emission),
                showing(model, response, found),
            )
            if isinstance(family, Categorical):
                columns.append(_mixed(joint, np.array(natural)))
            elif family.circular:
                columns.append(wrap(np.angle(_mixed(joint, family.resultant(*natural))))[None])
            elif isinstance(family, Binomial):
                columns.append(
                    _mixed(joint, natural[0])[None] * response.trials(model.sample.values)[found.tracks.rows]
                )
            else:
                columns.append(
                    np.atleast_2d(_mixed(joint, family.mean(*natural))) + centres(model, response)[:, None]
                )
        return np.concatenate(columns).T

    widths = [len(prediction_columns(response)) for response in model.responses]
    return _blank_unknown(
        model, filtering.by_row(model, params, "predicted", means, nodes), model.evaluable, widths
    )


@filtering.with_other_groups
def pseudo_residuals(results: "HMMPooledResults", data: Any = None, *, rng: Any = None) -> pd.DataFrame:
    """Normal quantiles of each response's one-step-ahead cdf, which are independent and standard normal under
    the model. They restart in each track, and are randomised where the response is discrete or an inflated
    zero."""
    model = results.model.on(data)

    def sides(found: Pass) -> Array:
        lower, upper = [], []
        for response, emission in zip(model.responses, found.tracks.emissions, strict=True):
            joint, natural = showing(model, response, found), _natural(found, emission)
            upper.append(np.atleast_2d(_mixed(joint, emission.family.cdf(emission.y, *natural))))
            atoms, below = emission.family.atoms(emission.y), emission.y.copy()
            np.atleast_2d(below)[0] -= 0.5 * atoms
            lower.append(
                np.atleast_2d(_mixed(joint, emission.family.cdf(below, *natural)))
                if atoms.any()
                else upper[-1]
            )
        return np.concatenate([*lower, *upper]).T

    lower, upper = np.hsplit(filtering.by_row(model, results.estimate.point, "predicted", sides), 2)
    scores = normal_scores(lower, upper, np.random.default_rng(0 if rng is None else rng))
    scores = _blank_unknown(
        model, scores, model.rows.observed, [len(response.codes) for response in model.responses]
    )
    panel = model.sample.panel
    return pd.DataFrame(
        panel.to_caller(scores),
        panel.frame.index,
        [name for response in model.responses for name in response.names],
    )


def entropy(model: "HMMPooled", params: Array) -> float:
    """The sum over rows of the entropy of the smoothed state probabilities."""
    probs, sample = filtering.state_probs(model, params, "smoothed")[model.sample.modelled], model.sample
    by_row = -(probs * np.log(np.maximum(probs, 1e-300))).sum(axis=1)
    return float(by_row @ sample.weights.frequency[sample.panel.group[sample.modelled]])
