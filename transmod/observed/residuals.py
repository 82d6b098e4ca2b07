"""What an observed chain's data show, beside what it predicts."""

from typing import Any

import numpy as np
import pandas as pd

from transmod.core.fit import Fit
from transmod.core.variants import on_data
from transmod.data import columns
from transmod.observed.problem import ObservedProblem, observed_problem
from transmod.quantities import filtering
from transmod.quantities.chains import crossed
from transmod.quantities.predictions import normal_scores, predicted
from transmod.support.arrays import Array
from transmod.support.tolerances import POSITIVE, ROUNDING


def _observed_rows(fit: Fit, data: Any) -> tuple[ObservedProblem, Array, Array, Array]:
    """The rows that have both a known state and a prediction, with those states and predictions."""
    problem = on_data(observed_problem(fit), data, every_row=True)
    with np.errstate(all="ignore"):
        probs, codes = predicted(problem, fit.estimate.point), problem.rows.codes
    rows = np.flatnonzero(
        (codes >= 0) & (codes < len(problem.space)) & ~problem.rows.absorbed & ~np.isnan(probs[:, 0])
    )
    return problem, rows, codes[rows], probs[rows]


@filtering.with_other_groups
def residuals(fit: Fit, data: Any = None, kind: str = "pearson") -> pd.Series | pd.DataFrame:
    """``"pearson"``, ``"response"`` or ``"deviance"`` residuals of the one-step predictions, in the caller's
    rows."""
    problem, rows, codes, probs = _observed_rows(fit, data)
    panel, size = problem.sample.panel, len(problem.space)
    with np.errstate(all="ignore"):
        if kind in ("pearson", "response"):
            gaps = np.eye(size)[codes] - probs
            values = panel.to_caller(
                np.where(gaps == 0, 0, gaps / (np.sqrt(probs * (1 - probs)) if kind == "pearson" else 1)),
                rows,
            )
            if size > 2:
                return pd.DataFrame(values, panel.frame.index, pd.Index(problem.states, name="state"))
            return pd.Series(values[:, 1], panel.frame.index, name=problem.outcome)
        if kind != "deviance":
            raise ValueError(
                f"kind must be 'pearson', 'response' or 'deviance', not {kind!r}. See also "
                "pseudo_residuals()."
            )
        sign = np.where(codes < probs @ np.arange(size), -1, 1) if size == 2 or problem.is_ordinal else 1
        values = sign * np.sqrt(-2 * np.log(np.minimum(probs[np.arange(len(rows)), codes], 1)))
    return pd.Series(panel.to_caller(values, rows), panel.frame.index, name=problem.outcome)


def pred_table(fit: Fit, threshold: float = 0.5) -> Array:
    """Counts of each observed state (rows) by the predicted one (columns)."""
    problem, rows, codes, probs = _observed_rows(fit, None)
    size = len(problem.space)
    if size > 2 and threshold != 0.5:
        raise ValueError("threshold is for two states. Of more, the likeliest is predicted.")
    guesses = probs.argmax(axis=1) if size > 2 else probs[:, 1] > threshold
    weights = problem.sample.weights.frequency[problem.sample.panel.group[rows]]
    return np.bincount(codes * size + guesses, weights, size**2).reshape(size, size)


@filtering.with_other_groups
def pseudo_residuals(fit: Fit, data: Any = None, *, rng: Any = None) -> pd.DataFrame:
    """Randomised quantile residuals of the one-step predictions, which are standard normal under the
    model."""
    problem, rows, codes, probs = _observed_rows(fit, data)
    each, panel = np.arange(len(rows)), problem.sample.panel
    upper = np.cumsum(probs, axis=1)[each, codes]
    scores = normal_scores(
        upper - probs[each, codes], upper, np.random.default_rng(0 if rng is None else rng)
    )
    return pd.DataFrame({problem.outcome: panel.to_caller(scores, rows)}, panel.frame.index)


def _counted_rows(fit: Fit) -> tuple[ObservedProblem, Array, Array, Array]:
    """The rows that say something of their state, with the (row, state) shares that they show and
    predictions.

    Counting the deaths at a missed step without those who survived it would show an excess. So a row that
    allows several states is shared among them as the model expects.
    """
    problem = on_data(observed_problem(fit), None, every_row=True)
    with np.errstate(all="ignore"):
        probs, rows = predicted(problem, fit.estimate.point), problem.rows
        allowed = problem.space.allowed[rows.codes]
        allowed[np.outer(rows.living, problem.space.is_exact)] = False
        shares = np.where(allowed.sum(axis=1, keepdims=True) > 1, probs * allowed, allowed)
        shares /= shares.sum(axis=1, keepdims=True)
    kept = np.flatnonzero(
        ((rows.codes >= 0) | rows.living) & ~rows.absorbed & ~np.isnan(probs + shares).any(axis=1)
    )
    return problem, kept, shares[kept], probs[kept]


def _against_expected(
    problem: ObservedProblem, rows: Array, cells: Array, index: pd.MultiIndex, shares: Array, probs: Array
) -> pd.DataFrame:
    given, group = problem.sample.weights, problem.sample.panel.group[rows]
    weights = given.group[group] * given.scale * (1 if given.row is None else given.row[rows])
    squares = weights**2 / np.maximum(given.frequency[group], POSITIVE)
    # A row that is shared out varies less, by the variance that is left within it.
    spread = squares[:, None] * (probs * (1 - probs) - shares * (1 - shares))
    observed, expected, variance = (
        np.column_stack(
            [np.bincount(cells, column, len(index) // probs.shape[1]) for column in table.T]
        ).ravel()
        for table in (weights[:, None] * shares, weights[:, None] * probs, spread)
    )
    z = (observed - expected) / np.sqrt(np.where(variance > ROUNDING, variance, np.nan))
    return pd.DataFrame({"observed": observed, "expected": expected, "z": z}, index)


def expected_transitions(fit: Fit, order: int = 1) -> pd.DataFrame:
    """Observed and expected counts of each move, with their standardised difference ``z``."""
    problem, rows, shares, probs = _counted_rows(fit)
    space, panel = (
        type(problem.space)(problem.states, order, problem.space.permitted, {}),
        problem.sample.panel,
    )
    earlier = np.array(
        [columns.take(problem.rows.codes, panel.earlier(lag))[rows] for lag in range(order, 0, -1)]
    )
    known = ((earlier >= 0) & (earlier < len(space))).all(axis=0)
    found, cells = np.unique(
        np.ravel_multi_index(earlier[:, known].astype(int), (len(space),) * order), return_inverse=True
    )
    labels = pd.Index([space.history_label(history) for history in found], name="from", tupleize_cols=False)
    index = crossed(labels, pd.Index(problem.states, name="to"))
    return _against_expected(problem, rows[known], cells, index, shares[known], probs[known])


def prevalence(fit: Fit) -> pd.DataFrame:
    """Observed and expected counts in each state at each time, among the subjects still followed."""
    problem, rows, shares, probs = _counted_rows(fit)
    panel = problem.sample.panel
    times = columns.as_levels(panel.times().take(rows)).remove_unused_categories()
    index = crossed(
        pd.Index(times.categories.tolist(), name=panel.time or "step"), pd.Index(problem.states, name="state")
    )
    return _against_expected(problem, rows, times.codes.astype(int), index, shares, probs)
