"""Read probabilities that the caller gives as starting or fixed values."""

from typing import Any

import numpy as np
import pandas as pd

from transmod.components.states import StateSpace
from transmod.support.arrays import Array

FLOOR = 1e-40
"""Stands for a probability of zero, so that its logit is finite."""


def probabilities(name: str, given: Any, shapes: list[tuple[int, ...]]) -> Array:
    """Laws on the last axis, in one of some shapes. Rounded ones are made to sum to one."""
    try:
        probs = np.array(given, dtype=float)
    except (TypeError, ValueError):
        probs = np.zeros(0)
    if (
        probs.shape not in shapes
        or not (probs >= 0).all()
        or not np.allclose(probs.sum(axis=-1), 1, atol=0.011)
    ):
        raise ValueError(f"{name} needs probabilities of shape {shapes[0]}, with each row summing to one.")
    return np.asarray(probs / probs.sum(axis=-1, keepdims=True))


def transition_rows(space: StateSpace, given: Any) -> Array:
    """A (history, destination) matrix, from one with a row for each state or for each history."""
    size, n_histories = len(space), len(space.histories)
    if isinstance(given, pd.DataFrame) and set(given.columns) == set(space.labels):
        given = given.loc[
            space.labels if set(given.index) == set(space.labels) else slice(None), space.labels
        ]
    probs = probabilities("'transition'", given, [(size, size), (n_histories, size)])
    probs = probs[np.arange(n_histories) % len(probs)]
    if (probs[~space.permitted[space.histories[:, -1]]] > 0).any():
        raise ValueError(
            "'transition' gives a positive probability to a move that absorbing= or forbidden= rules out."
        )
    return probs


def initial_logits(given: Any, size: int) -> Array:
    """The log odds of each category but the first."""
    logs = np.log(np.maximum(probabilities("'initial'", given, [(size,)]), FLOOR))
    return np.asarray(logs[1:] - logs[0])
