"""The occupancy that the data show, to set beside the fitted one."""

from typing import TYPE_CHECKING, Any

import numpy as np

from transmod.arrays import Array, changes
from transmod.inference import filtering

if TYPE_CHECKING:
    from transmod.models.results import PanelResults


def steps_since_start(model: Any) -> Array:
    """Each panel row's steps after its group's first known history. Negative if it has none, or comes before
    it."""
    panel, firsts = model.sample.panel, model.averaged_rows("first")
    begins = np.full(len(panel.labels), np.iinfo(np.int64).max // 2)
    begins[panel.group[firsts]] = panel.step[firsts]
    return np.asarray(panel.step - begins[panel.group])


def observed_occupancy(results: "PanelResults", horizon: int) -> Array:
    """(step, state) shares from step 0, NaN where nobody was seen."""
    model: Any = results.model
    sample, space, since = model.sample, model.space, steps_since_start(model)
    panel, weights = sample.panel, sample.weights.group[sample.panel.group]
    if sample.weights.row is not None:
        weights = weights * np.maximum.reduceat(sample.weights.row, panel.starts[:-1])[panel.group]
    if model.is_hidden:
        probs = filtering.state_probs(model, results.estimate.point, "smoothed")
        rows = np.flatnonzero((since >= 0) & ~np.isnan(probs[:, 0]))
        return _by_survival(
            panel.group[rows], since[rows], probs[rows], weights[rows], space.absorbing, horizon
        )
    codes = model.rows.codes
    rows = np.flatnonzero((since >= 0) & (codes >= 0) & ~model.rows.absorbed)
    group, since, codes, weights = panel.group[rows], since[rows], codes[rows], weights[rows]
    if codes.max() < len(space) and (np.diff(since)[~changes(group)[1:]] == 1).all():
        return _aalen_johansen(since, codes, weights, len(space), horizon)
    probs = np.eye(len(space) + len(space.censored), len(space))[codes]
    return _by_survival(group, since, probs, weights, space.absorbing, horizon)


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
    group: Array, since: Array, probs: Array, weights: Array, absorbing: Array, horizon: int
) -> Array:
    """Kaplan-Meier for the absorbing states, and the survivors shared out as those who were seen.

    A group is at risk until its last row, whether or not it is seen in between. ``probs`` is zero in a row
    that shows only that the group was still followed.
    """
    size, heads = horizon + 2, changes(group)
    since = np.minimum(since, horizon + 1)
    last = since[np.roll(heads, -1)][np.cumsum(heads) - 1]

    def total(steps: Array, amounts: Array) -> Array:
        return np.array(
            [np.bincount(steps, weights * column, size + 1)[: horizon + 1] for column in amounts.T]
        ).T

    ended = probs * absorbing
    entries = ended - np.roll(ended, 1, axis=0) * ~heads[:, None]
    leaving = entries.sum(axis=1, keepdims=True)
    changes_in_risk = (
        total(0 * since, heads[:, None])
        - total(since + 1, leaving)
        - total(last + 1, heads[:, None] - leaving)
    )
    at_risk = np.cumsum(changes_in_risk, axis=0)
    hazards = total(since, entries) / np.where(at_risk > 1e-9, at_risk, np.inf)
    surviving = np.cumprod(1 - hazards.sum(axis=1))
    absorbed = np.cumsum(hazards * np.append(1, surviving[:-1])[:, None], axis=0)
    seen = total(since, probs * ~absorbing)
    shares = seen / np.where(seen.any(axis=1), seen.sum(axis=1), np.nan)[:, None]
    return np.where(absorbing, np.where(at_risk > 1e-9, absorbed, np.nan), surviving[:, None] * shares)
