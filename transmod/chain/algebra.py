"""Linear algebra of transition matrices, on any number of leading axes.

A chain of order r is a first-order chain on histories. A history is a number whose r digits in base
``n_states`` are the states, oldest first.
"""

import numpy as np

from transmod.support.arrays import Array

LAST_DIGITS = 1e-15
"""A few units in the last place of a number of order one: about the least change that survives rounding."""
LOWEST_LOG = -1e300
"""Stands in for the logarithm of zero where subtracting it, or multiplying it by zero, would give NaN."""


def history_states(n_states: int, depth: int) -> Array:
    """The (history, step) states, oldest first."""
    return np.indices((n_states,) * depth).reshape(depth, n_states**depth).T


def successors(n_histories: int, n_states: int) -> Array:
    """The history that follows each (history, next state)."""
    return np.arange(n_histories * n_states).reshape(n_histories, n_states) % n_histories


def square(probs: Array) -> Array:
    """From (history, next state) to (history, next history) in the last two axes."""
    n_histories, n_states = probs.shape[-2:]
    if n_histories == n_states:
        return probs
    matrix = np.zeros((*probs.shape[:-1], n_histories))
    matrix[..., np.arange(n_histories)[:, None], successors(n_histories, n_states)] = probs
    return matrix


def fundamental(matrix: Array) -> Array:
    """``inv(I - P + 1 1')``. Its column sums are the stationary law, and it gives that law's derivatives."""
    # The nudge keeps a chain that has become reducible by underflow from raising an error.
    inverse: Array = np.linalg.inv((1 + LAST_DIGITS) * np.eye(matrix.shape[-1]) - matrix + 1)
    return inverse


def reachable(possible: Array) -> Array:
    """Whether each state can lead to each other, in any number of steps including none."""
    shape, size = possible.shape, possible.shape[-1]
    flat = possible.reshape(-1, size, size)
    reach = (flat[:1] if (flat == flat[0]).all() else flat) | np.eye(size, dtype=bool)
    for _ in range(size.bit_length()):
        reach = reach.astype(np.float32) @ reach.astype(np.float32) > 0
    return np.broadcast_to(reach, flat.shape).reshape(shape)


def closed_classes(possible: Array) -> list[Array]:
    """The sets of states that, once entered, are never left."""
    reach = reachable(possible)
    recurrent = (reach <= reach.T).all(axis=1)
    return [np.flatnonzero(members) for members in np.unique(reach[recurrent], axis=0)[::-1]]


def power(matrix: Array, tangents: Array, exponents: Array) -> tuple[Array, Array]:
    """``matrix[m] ** exponents[m]`` by squaring, and its derivatives along the first axis of ``tangents``."""
    result, slopes = matrix, tangents
    remaining = exponents[:, None, None] - 1
    while remaining.any():
        odd = remaining % 2 == 1
        slopes = np.where(odd, slopes @ matrix + result @ tangents, slopes)
        result = np.where(odd, result @ matrix, result)
        matrix, tangents = matrix @ matrix, tangents @ matrix + matrix @ tangents
        remaining = remaining // 2
    return result, slopes


def mixing_time(matrix: Array, limit: int) -> int:
    """A power, up to ``limit``, past which no matrix changes. Higher ones would only add rounding error."""
    exponent = 1
    raised = matrix
    while exponent < limit and np.abs(raised @ matrix - raised).max() > LAST_DIGITS:
        raised, exponent = raised @ raised, 2 * exponent
        raised /= raised.sum(axis=-1, keepdims=True)
    return 2 * exponent


def best_path_power(matrix: Array, exponent: int) -> Array:
    """The log probability of the likeliest path of ``exponent`` steps between each pair of states."""

    def product(left: Array, right: Array) -> Array:
        best: Array = (left[:, :, None] + right).max(axis=1)
        return best

    logs = result = np.log(matrix)
    for bit in reversed(bin(exponent - 1)[2:]):
        result = product(result, logs) if bit == "1" else result
        logs = product(logs, logs)
    return result
