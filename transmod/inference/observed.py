"""Predictions and residuals of an observed chain."""

from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from scipy import special

from transmod.arrays import Array
from transmod.data import columns
from transmod.inference import filtering
from transmod.inference.chains import crossed
from transmod.inference.uncertainty import ZERO
from transmod.threads import combine, in_threads

if TYPE_CHECKING:
    from transmod.models.markov_logit import MarkovLogit
    from transmod.models.markov_results import MarkovLogitResults


def predicted(model: "MarkovLogit", params: Array, nodes: filtering.Nodes = None) -> Array:
    """Each panel row's law given its subject's past, for a model built with ``every_row``."""
    design, rows = model.sample.designs["transition"], model.rows
    matrix = model.determined("transition", design.matrix)
    if model.is_plain:
        probs = np.full((len(rows.codes), len(model.space)), np.nan)
        eta = model.layout.eta("transition", matrix, params, None, rows.origin)[:, 0]
        probs[rows.direct] = model.link.probs(eta, rows.origin).T[design.index]
    else:
        probs = filtering.state_probs(model, params, "predicted", nodes)
        unknown = np.isnan(matrix.sum(axis=0))[design.index[: rows.feasible.sum()]]
        probs[rows.summed[np.nonzero(rows.feasible)[0][unknown]]] = np.nan
    if model.is_ordinal:  # Nonproportional thresholds may have crossed.
        probs[np.flatnonzero(probs < -1e-7) // probs.shape[1]] = np.nan
    probs[probs < ZERO] = 0
    ended = np.flatnonzero(rows.absorbed)
    if len(ended):
        last = np.maximum.accumulate(np.where(~rows.absorbed, np.arange(len(probs)), 0))
        probs[ended] = np.eye(len(model.space))[rows.codes[last[ended]]]
    return probs


def predicted_se(model: "MarkovLogit", params: Array, root: Array) -> Array:
    """The delta-method errors of ``predicted`` in closed form, for independent rows."""
    design, layout = model.sample.designs["transition"], model.layout
    base = layout.on_design("transition", 0 * params, None)[0]
    slopes = np.array([layout.on_design("transition", column, None)[0] - base for column in root.T])
    slopes = slopes.reshape(-1, model.link.n_predictors, len(design.matrix)).transpose(1, 0, 2)

    def of_chunk(chunk: Array) -> Array:
        matrix, origin = design.matrix[:, chunk], model.rows.origin[chunk]
        probs, by_eta = model.link.slopes(
            layout.eta("transition", matrix, params, None, origin)[:, 0], origin
        )
        moved = combine(slopes, matrix)
        covariance = np.einsum("erm,frm->efm", moved, moved)
        return np.asarray(
            probs * np.sqrt(np.maximum(np.einsum("kem,efm,kfm->km", by_eta, covariance, by_eta), 0))
        )

    n_patterns = design.matrix.shape[1]
    se = np.zeros((len(model.rows.codes), len(model.space)))
    chunks = np.array_split(
        np.arange(n_patterns), n_patterns // max(200_000 // (slopes.shape[0] * slopes.shape[1]), 1_024) + 1
    )
    se[model.rows.direct] = np.concatenate(in_threads(of_chunk, chunks), axis=1).T[design.index]
    return se


def _observed_rows(results: "MarkovLogitResults", data: Any) -> tuple["MarkovLogit", Array, Array, Array]:
    """The rows that have both a known state and a prediction, with those states and predictions."""
    model = results.model.on(data, every_row=True)
    with np.errstate(all="ignore"):
        probs, codes = predicted(model, results.estimate.point), model.rows.codes
    rows = np.flatnonzero(
        (codes >= 0) & (codes < len(model.space)) & ~model.rows.absorbed & ~np.isnan(probs[:, 0])
    )
    return model, rows, codes[rows], probs[rows]


@filtering.with_other_groups
def residuals(
    results: "MarkovLogitResults", data: Any = None, kind: str = "pearson"
) -> pd.Series | pd.DataFrame:
    """``"pearson"``, ``"response"`` or ``"deviance"`` residuals of the one-step predictions, in the caller's
    rows.

    With more than two states, the first two have a column for each. Deviance residuals carry the sign of
    the observed state's distance from the expected one, if the states are two or ordered.
    """
    model, rows, codes, probs = _observed_rows(results, data)
    panel, size = model.sample.panel, len(model.space)
    with np.errstate(all="ignore"):
        if kind in ("pearson", "response"):
            gaps = np.eye(size)[codes] - probs
            values = panel.to_caller(
                np.where(gaps == 0, 0, gaps / (np.sqrt(probs * (1 - probs)) if kind == "pearson" else 1)),
                rows,
            )
            if size > 2:
                return pd.DataFrame(values, panel.frame.index, pd.Index(model.states, name="state"))
            return pd.Series(values[:, 1], panel.frame.index, name=model.outcome)
        if kind != "deviance":
            raise ValueError(
                f"kind must be 'pearson', 'response' or 'deviance', not {kind!r}. See also "
                "pseudo_residuals()."
            )
        sign = np.where(codes < probs @ np.arange(size), -1, 1) if size == 2 or model.is_ordinal else 1
        values = sign * np.sqrt(-2 * np.log(np.minimum(probs[np.arange(len(rows)), codes], 1)))
    return pd.Series(panel.to_caller(values, rows), panel.frame.index, name=model.outcome)


def pred_table(results: "MarkovLogitResults", threshold: float = 0.5) -> Array:
    """Counts of each observed state (rows) by the predicted one (columns).

    Of two states the second is predicted where its probability is over ``threshold``, and of more the
    likeliest.
    """
    model, rows, codes, probs = _observed_rows(results, None)
    size = len(model.space)
    if size > 2 and threshold != 0.5:
        raise ValueError("threshold is for two states. Of more, the likeliest is predicted.")
    guesses = probs.argmax(axis=1) if size > 2 else probs[:, 1] > threshold
    weights = model.sample.weights.frequency[model.sample.panel.group[rows]]
    return np.bincount(codes * size + guesses, weights, size**2).reshape(size, size)


def normal_scores(lower: Array, upper: Array, rng: np.random.Generator) -> Array:
    """Normal quantiles of a uniform draw between the cdf's two sides."""
    return np.asarray(
        special.ndtri(np.clip(lower + rng.random(lower.shape) * (upper - lower), 1e-300, 1 - 1e-16))
    )


@filtering.with_other_groups
def pseudo_residuals(results: "MarkovLogitResults", data: Any = None, *, rng: Any = None) -> pd.DataFrame:
    """Randomised quantile residuals of the one-step predictions, which are standard normal under the
    model."""
    model, rows, codes, probs = _observed_rows(results, data)
    each, panel = np.arange(len(rows)), model.sample.panel
    upper = np.cumsum(probs, axis=1)[each, codes]
    scores = normal_scores(
        upper - probs[each, codes], upper, np.random.default_rng(0 if rng is None else rng)
    )
    return pd.DataFrame({model.outcome: panel.to_caller(scores, rows)}, panel.frame.index)


def _counted_rows(results: "MarkovLogitResults") -> tuple["MarkovLogit", Array, Array, Array]:
    """The rows that say something of their state, with the (row, state) shares that they show and
    predictions.

    Counting the deaths at a missed step without those who survived it would show an excess. So a row that
    allows several states is shared among them as the model expects.
    """
    model = results.model.on(None, every_row=True)
    with np.errstate(all="ignore"):
        probs, rows = predicted(model, results.estimate.point), model.rows
        allowed = model.space.allowed[rows.codes]
        allowed[np.outer(rows.living, model.space.is_exact)] = False
        shares = np.where(allowed.sum(axis=1, keepdims=True) > 1, probs * allowed, allowed)
        shares /= shares.sum(axis=1, keepdims=True)
    kept = np.flatnonzero(
        ((rows.codes >= 0) | rows.living) & ~rows.absorbed & ~np.isnan(probs + shares).any(axis=1)
    )
    return model, kept, shares[kept], probs[kept]


def _against_expected(
    model: "MarkovLogit", rows: Array, cells: Array, index: pd.MultiIndex, shares: Array, probs: Array
) -> pd.DataFrame:
    given, group = model.sample.weights, model.sample.panel.group[rows]
    weights = given.group[group] * given.scale * (1 if given.row is None else given.row[rows])
    squares = weights**2 / np.maximum(given.frequency[group], 1e-300)
    # A row that is shared out varies less, by the variance that is left within it.
    spread = squares[:, None] * (probs * (1 - probs) - shares * (1 - shares))
    observed, expected, variance = (
        np.column_stack(
            [np.bincount(cells, column, len(index) // probs.shape[1]) for column in table.T]
        ).ravel()
        for table in (weights[:, None] * shares, weights[:, None] * probs, spread)
    )
    z = (observed - expected) / np.sqrt(np.where(variance > 1e-12, variance, np.nan))
    return pd.DataFrame({"observed": observed, "expected": expected, "z": z}, index)


def expected_transitions(results: "MarkovLogitResults", order: int = 1) -> pd.DataFrame:
    """Observed and expected counts of each move, with their standardised difference ``z``.

    An ``order`` above the model's shows where a longer history matters. Weights count, and a step that is
    known only to be in a set of states is shared among them.
    """
    model, rows, shares, probs = _counted_rows(results)
    space, panel = type(model.space)(model.states, order, model.space.permitted, {}), model.sample.panel
    earlier = np.array(
        [columns.take(model.rows.codes, panel.earlier(lag))[rows] for lag in range(order, 0, -1)]
    )
    known = ((earlier >= 0) & (earlier < len(space))).all(axis=0)
    found, cells = np.unique(
        np.ravel_multi_index(earlier[:, known].astype(int), (len(space),) * order), return_inverse=True
    )
    labels = pd.Index([space.history_label(history) for history in found], name="from", tupleize_cols=False)
    index = crossed(labels, pd.Index(model.states, name="to"))
    return _against_expected(model, rows[known], cells, index, shares[known], probs[known])


def prevalence(results: "MarkovLogitResults") -> pd.DataFrame:
    """Observed and expected counts in each state at each time, among the subjects still followed.

    The expected counts add up the one-step predictions. Rows are counted as in ``expected_transitions``.
    """
    model, rows, shares, probs = _counted_rows(results)
    panel = model.sample.panel
    times = columns.as_levels(panel.times().take(rows)).remove_unused_categories()
    index = crossed(
        pd.Index(times.categories.tolist(), name=panel.time or "step"), pd.Index(model.states, name="state")
    )
    return _against_expected(model, rows, times.codes.astype(int), index, shares, probs)
