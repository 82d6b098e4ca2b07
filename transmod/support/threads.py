"""Work on blocks side by side, and matrix products that leave the cores to it."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import numpy as np

from transmod.support.arrays import Array

Item = TypeVar("Item")
Result = TypeVar("Result")


def n_threads() -> int:
    """TRANSMOD_NUM_THREADS, else OMP_NUM_THREADS (which joblib sets in its workers), else every core."""
    setting = os.environ.get("TRANSMOD_NUM_THREADS") or os.environ.get("OMP_NUM_THREADS") or ""
    if setting.isdigit():
        return max(int(setting), 1)
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def in_threads(function: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    """Map in order, so that the number of threads never changes a sum."""

    def quietly(item: Item) -> Result:
        with np.errstate(all="ignore"):  # Trial points overflow; callers check their results.
            return function(item)

    workers = min(n_threads(), len(items)) if len(items) > 1 else 1
    if workers == 1:
        return [quietly(item) for item in items]
    # A pool that lives for one call survives a fork, and drops its queue on Ctrl-C.
    with ThreadPoolExecutor(workers) as pool:
        return list(pool.map(quietly, items))


def _batch_length(n_cells: int, n_rows: int) -> int:
    """Rows that make a product so small that BLAS keeps it on the calling thread, or 0 if no batches are
    wanted.

    BLAS threads inside our own ones made fits three times slower, and limiting them would change global
    state.
    """
    length = min(2**18 // max(n_cells, 1), 8_192)
    return length if 64 <= length < n_rows else 0


def _batches(matrix: Array, length: int) -> Array:
    """A (batch, row of the matrix, column) view, without the columns left over."""
    count = matrix.shape[1] // length
    return matrix[:, : count * length].reshape(len(matrix), count, length).swapaxes(0, 1)


def inner(left: Array, right: Array) -> Array:
    """``left @ right.T`` for long rows."""
    if not (length := _batch_length(len(left) * len(right), left.shape[1])):
        return np.asarray(left @ right.T)
    done = left.shape[1] // length * length
    whole = (_batches(left, length) @ _batches(right, length).swapaxes(1, 2)).sum(axis=0)
    return np.asarray(whole + left[:, done:] @ right[:, done:].T)


def combine(weights: Array, rows: Array) -> Array:
    """``weights @ rows`` for long rows. Both may have a leading axis, which in ``rows`` may have length
    one."""
    if (
        not (length := _batch_length(weights.size, rows.shape[-1]))
        or rows.size > rows.shape[-2] * rows.shape[-1]
    ):
        return np.asarray(weights @ rows)
    flat, rows = weights.reshape(-1, weights.shape[-1]), rows.reshape(-1, rows.shape[-1])
    result, done = np.empty((len(flat), rows.shape[1])), rows.shape[1] // length * length
    np.matmul(flat, _batches(rows, length), out=_batches(result, length))
    result[:, done:] = flat @ rows[:, done:]
    return result.reshape(*weights.shape[:-1], rows.shape[1])


def weighted_sum(weights: Array, values: Array) -> Any:
    """``weights @ values``, without BLAS."""
    return np.einsum("g,g...->...", weights, values)
