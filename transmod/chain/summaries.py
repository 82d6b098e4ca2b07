"""Long-run quantities of (..., history, next state) probabilities. An unknown row is NaN."""

from typing import Any

import numpy as np

from transmod.chain.algebra import LAST_DIGITS, fundamental, reachable, square
from transmod.support.arrays import Array

_DISCOUNT = 1e-9
"""Visits are discounted by this much a step, so that they are finite and nearly in their long-run ratios."""
_INSIDE_START = 1e-9
"""The weight of a start within a stay, against one on entry. It matters only where there is no entry."""


class UnknownRow(Exception):
    """The answer depends on the moves from a history that was never an origin."""

    def __init__(self, marks: Array) -> None:
        super().__init__()
        self.history = int(np.argmax(marks.reshape(-1, marks.shape[-1]).any(axis=0)))


class SeveralClasses(Exception):
    """The chain has more than one stationary law. The two histories never lead to each other."""

    def __init__(self, first: int, second: int) -> None:
        super().__init__()
        self.histories = first, second


def advance(laws: Array, probs: Array) -> Array:
    """One step on from (..., start, history) laws."""
    unknown = np.isnan(probs[..., 0])
    if unknown.any():
        needed = unknown & (laws > 0).any(axis=-2)
        if needed.any():
            raise UnknownRow(needed)
        probs = np.nan_to_num(probs)
    n_histories, n_states = probs.shape[-2:]
    if n_histories == n_states:
        return np.asarray(laws @ probs)
    flows = laws[..., None] * probs[..., None, :, :]
    return np.asarray(flows.reshape(*flows.shape[:-2], n_states, n_histories).sum(axis=-2))


def by_state(laws: Array, n_states: int) -> Array:
    """From laws of histories to laws of their latest state."""
    if laws.shape[-1] == n_states:
        return laws
    return np.asarray(laws.reshape(*laws.shape[:-1], -1, n_states).sum(axis=-2))


def _structure(probs: Array, sources: Array, stops: Array | None = None) -> tuple[Array, Array]:
    """The square matrix with no moves out of ``stops``, and what leads where, once ``sources`` prove
    answerable."""
    matrix = square(probs if stops is None else np.where(stops[:, None], 0, probs))
    unknown = np.isnan(matrix).any(axis=-1)
    matrix = np.nan_to_num(matrix)
    reach = reachable(matrix > 0)
    needed: Any = unknown & reach[..., sources, :].any(axis=-2)
    if needed.any():
        raise UnknownRow(needed)
    return matrix, reach


def _solve(matrix: Array, among: Array, right: Array) -> Array:
    """``inv(I - matrix) @ right`` on the marked histories, with zeros for the others."""
    # The diagonal is the sum of the ways out, which stays accurate where one minus the entry would not.
    moves = matrix * (1 - np.eye(matrix.shape[-1]))
    system = np.where(among, moves.sum(axis=-1) * (1 + LAST_DIGITS), 1)[..., None] * np.eye(
        matrix.shape[-1]
    ) - moves * (among[..., None] & among[..., None, :])
    return np.asarray(np.linalg.solve(system, right * among[..., None]))


def stationary(probs: Array, sources: Array) -> Array:
    """The stationary law of the histories that ``sources`` lead to."""
    matrix, reach = _structure(probs, sources)
    recurrent: Any = (reach <= reach.swapaxes(-1, -2)).all(axis=-1) & reach[..., sources, :].any(axis=-2)
    apart = recurrent[..., None] & recurrent[..., None, :] & ~reach
    if apart.any():
        raise SeveralClasses(*np.argwhere(apart)[0, -2:])
    matrix = np.where(
        recurrent[..., None], matrix, (recurrent / recurrent.sum(axis=-1, keepdims=True))[..., None, :]
    )
    law = np.maximum(fundamental(matrix).sum(axis=-2), 0) * recurrent
    return np.asarray(law / law.sum(axis=-1, keepdims=True))


def sojourn(probs: Array, sources: Array) -> Array:
    """The expected length of a stay in each state. For longer histories, the long-run mix of ways in decides
    it."""
    n_histories, n_states = probs.shape[-2:]
    matrix, _ = _structure(probs, sources)
    leaving = np.nan_to_num(probs * (np.arange(n_histories)[:, None] % n_states != np.arange(n_states))).sum(
        axis=-1
    )
    if n_histories == n_states:
        return np.asarray(1 / leaving)
    entries = sources & (np.arange(n_histories) // n_states % n_states != np.arange(n_histories) % n_states)
    start = np.broadcast_to((entries + _INSIDE_START * sources)[:, None], (*matrix.shape[:-1], 1))
    visits = np.linalg.solve(np.eye(n_histories) - (1 - _DISCOUNT) * matrix.swapaxes(-1, -2), start)[..., 0]
    return np.asarray(by_state(visits, n_states) / by_state(visits * leaving, n_states))


def first_passage(probs: Array, sources: Array, targets: Array) -> Array:
    """The expected steps from each source to a target, infinite if it may never get there."""
    matrix, reach = _structure(probs, sources, targets)
    hopeless: Any = ~reach[..., targets].any(axis=-1)
    certain = ~(reach & hopeless[..., None, :]).any(axis=-1) & ~targets
    steps = _solve(matrix, certain, np.ones((*matrix.shape[:-1], 1)))[..., 0]
    return np.where(certain, steps, np.inf)[..., sources]


def absorption(probs: Array, sources: Array, ends: Array) -> Array:
    """The (source, end) probabilities of ending in each of some sets of histories, given as (history, end)
    marks."""
    ended = np.asarray(ends.any(axis=1))
    matrix, reach = _structure(probs, sources, ended)
    transient = reach[..., ended].any(axis=-1) & ~ended
    return _solve(matrix, transient, matrix @ ends)[..., sources, :]
