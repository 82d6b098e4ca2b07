"""The occupancy that the data show, to set beside the fitted one."""

from functools import singledispatch
from typing import Any

import numpy as np
import pandas as pd

from transmod.components.sample import nesting
from transmod.components.states import StateSpace
from transmod.core.fit import Fit
from transmod.core.problem import Problem
from transmod.data.columns import column_names, is_missing
from transmod.quantities.chains import crossed, state_index
from transmod.quantities.horizon import check_horizon
from transmod.quantities.routes import changing
from transmod.support.arrays import Array, changes
from transmod.support.checks import check_limit, nearest
from transmod.support.tolerances import NEGLIGIBLE, ROUNDING

_MOST_ROUNDS = 500
"""Turnbull's iteration takes longer only along steps that nobody's rows tell apart."""


def steps_since_start(problem: Problem) -> Array:
    """Each panel row's steps after its group's first known history. Negative if it has none, or comes before
    it."""
    panel, firsts = problem.sample.panel, problem.averaged_rows("first")
    begins = np.full(len(panel.labels), np.iinfo(np.int64).max // 2)
    begins[panel.group[firsts]] = panel.step[firsts]
    return np.asarray(panel.step - begins[panel.group])


@singledispatch
def shown_states(problem: Problem, params: Array) -> Array:
    """The (panel row, state) shares that the data show.

    They are NaN where a row shows nothing, and zero where it shows only that the group was still followed.
    """
    raise NotImplementedError


@singledispatch
def likeliest_states(problem: Problem, params: Array) -> Array:
    """Each panel row's observed or decoded state, or -1."""
    raise NotImplementedError


def follow_up(problem: Problem) -> int:
    """The steps that a tenth of the groups reach, and for a chain in time that stay within the data's
    times."""
    panel, since = problem.sample.panel, steps_since_start(problem)
    lengths = since[panel.starts[1:] - 1]
    horizon = np.quantile(lengths[lengths >= 0], 0.9)
    if any(item.column == problem.options["time"] for item in changing(problem)):
        places = panel.clock.origins[panel.group] / panel.clock.rule["size"] + panel.step
        in_rows = panel.clock.rule["unit"] == "row"
        horizon = min(
            horizon,
            lengths[lengths >= 0].min() if in_rows else round(places.max() - places[since == 0].max()),
        )
    return int(np.clip(horizon, 1, 100))


def strata(problem: Problem, by: str) -> dict[Any, Array]:
    """For each level of a column that is constant in each group, marks for its groups.

    A group with no value is in no level, and a level needs a group that has a start and a weight.
    """
    panel = problem.sample.panel
    if by not in column_names(panel.frame):
        raise ValueError(
            f"The fitted data have no column {by!r}. {nearest(by, column_names(panel.frame))} A saved fit "
            "keeps only the columns that the model reads."
        )
    present = np.flatnonzero(~is_missing(panel.observed(by)))
    codes, labels = nesting(panel, by, present, "by= needs one value for each whole group")
    starting = panel.group[problem.averaged_rows("first")]
    used = np.unique(
        codes[starting[problem.sample.weights.of_whole_groups(problem.sample.panel)[starting] > 0]]
    )
    if used.max(initial=-1) < 0:
        raise ValueError(f"Column {by!r} is missing for every group that the model uses.")
    return {labels[code]: codes == code for code in used[used >= 0]}


def observed_occupancy(fit: Fit, horizon: int | None, by: str | None = None) -> pd.DataFrame:
    """A table of ``observed_shares``, with ``by`` under an outer index level."""
    problem = fit.problem
    horizon = follow_up(problem) if horizon is None else check_horizon("horizon", horizon)
    steps = pd.RangeIndex(horizon + 1, name="step")
    if by is None:
        return pd.DataFrame(observed_shares(fit, horizon), steps, state_index(problem))
    levels = strata(problem, by)
    shares = np.vstack([observed_shares(fit, horizon, members) for members in levels.values()])
    index = crossed(pd.Index(list(levels), name=by, tupleize_cols=False), steps)
    return pd.DataFrame(shares, index, state_index(problem))


def observed_shares(fit: Fit, horizon: int, members: Array | None = None) -> Array:
    """(step, state) shares from step 0 among all groups or the marked ones, NaN where nobody was seen."""
    problem = fit.problem
    panel, space, since = problem.sample.panel, problem.space, steps_since_start(problem)
    weights, probs = (
        problem.sample.weights.of_whole_groups(problem.sample.panel)[panel.group],
        shown_states(problem, fit.estimate.point),
    )
    counted = (since >= 0) & ~np.isnan(probs[:, 0])
    rows = np.flatnonzero(counted if members is None else counted & members[panel.group])
    group, since, probs, weights = panel.group[rows], since[rows], probs[rows], weights[rows]
    is_known, is_unbroken = (probs == 1).any(axis=1).all(), (np.diff(since)[~changes(group)[1:]] == 1).all()
    if is_known and is_unbroken:
        return _aalen_johansen(since, probs.argmax(axis=1), weights, len(space), horizon)
    return _by_survival(group, since, probs, weights, space, horizon)


def _aalen_johansen(since: Array, codes: Array, weights: Array, size: int, horizon: int) -> Array:
    """For groups that are seen at every step until they drop out."""
    moves = np.flatnonzero((since > 0) & (since <= horizon))
    counts = np.zeros((horizon + 1, size, size))
    np.add.at(counts, (since[moves], codes[moves - 1], codes[moves]), weights[moves])
    followed = np.append(True, counts[1:].any(axis=(1, 2)))
    counts += np.eye(size) * ~counts.any(axis=2, keepdims=True)  # With nobody at risk, nobody moves.
    laws = [np.bincount(codes[since == 0], weights[since == 0], size) / weights[since == 0].sum()]
    for table in counts[1:]:
        laws.append(laws[-1] @ (table / table.sum(axis=1, keepdims=True)))
    return np.where(followed[:, None], laws, np.nan)


def _by_survival(
    group: Array, since: Array, probs: Array, weights: Array, space: StateSpace, horizon: int
) -> Array:
    """Kaplan-Meier for the absorbing states, and the survivors shared out as those who were seen.

    A group is at risk until its last row, whether or not it is seen in between. ``probs`` is zero in a row
    that shows only that the group was still followed. An entry that is not dated may be at any step since
    the row before it, so Turnbull's iteration shares it among those.
    """
    heads, ended = changes(group), probs * space.absorbing
    entries = ended - np.roll(ended, 1, axis=0) * ~heads[:, None]
    after = np.roll(since, 1) + 1
    undated = entries * ~space.is_exact * (~heads & (after < since))[:, None]
    vague = np.flatnonzero((undated > 0).any(axis=1))
    check_limit("steps of horizon", since[vague].max(initial=0), "Give exact= if the entries are dated.")
    size = max(horizon, since[vague].max(initial=0)) + 1

    def total(steps: Array, amounts: Array, rows: Array | slice = slice(None)) -> Array:
        steps = np.minimum(steps, size)
        return np.transpose(
            [np.bincount(steps, weights[rows] * column, size + 1)[:size] for column in amounts.T]
        )

    last = since[np.roll(heads, -1)][np.cumsum(heads) - 1]
    dropping_out = total(last + 1, heads[:, None] - entries.sum(axis=1, keepdims=True))
    followed, dated = weights[heads].sum() - np.cumsum(dropping_out), total(since, entries - undated)
    incidence = np.full(dated.shape, 1 / dated.size)
    for _ in range(_MOST_ROUNDS):
        by_then = np.cumsum(incidence, axis=0)
        odds = undated[vague] / np.maximum(by_then[since[vague]] - by_then[after[vague] - 1], ROUNDING)
        covering = np.cumsum(total(after[vague], odds, vague) - total(since[vague] + 1, odds, vague), axis=0)
        counts = dated + incidence * covering
        at_risk = followed - np.cumsum(counts.sum(axis=1)) + counts.sum(axis=1)
        hazards = counts / np.where(at_risk > NEGLIGIBLE, at_risk, np.inf)[:, None]
        surviving = np.cumprod(1 - hazards.sum(axis=1))
        before, incidence = incidence, hazards * np.append(1, surviving[:-1])[:, None]
        if np.abs(incidence - before).max() < NEGLIGIBLE:
            break
    absorbed = np.where(at_risk[:, None] > NEGLIGIBLE, np.cumsum(incidence, axis=0), np.nan)
    seen = total(since, probs * ~space.absorbing)
    shares = seen / np.where(seen.any(axis=1), seen.sum(axis=1), np.nan)[:, None]
    return np.where(space.absorbing, absorbed, surviving[:, None] * shares)[: horizon + 1]
