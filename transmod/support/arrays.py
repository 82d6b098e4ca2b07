"""The array type, and operations on runs of sorted codes."""

from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]


def changes(codes: Array) -> Array:
    """Mark the first element of each run of equal codes."""
    marks = np.ones(len(codes), dtype=bool)
    marks[1:] = codes[1:] != codes[:-1]
    return marks


def run_starts(codes: Array) -> Array:
    """Where each run of equal codes begins, followed by the length."""
    return np.append(np.flatnonzero(changes(codes)), len(codes))


def ranges(starts: Array, lengths: Array) -> Array:
    """Concatenate ``arange(start, start + length)`` over the pairs."""
    ends = np.cumsum(lengths)
    positions: Array = np.repeat(starts - (ends - lengths), lengths) + np.arange(lengths.sum())
    return positions


def latest(marks: Array) -> Array:
    """The position of the last mark at or before each element, or -1."""
    positions: Array = np.maximum.accumulate(np.where(marks, np.arange(len(marks)), -1))
    return positions


def distinct(codes: Array, size: int) -> tuple[Array, Array]:
    """One position of each distinct code below ``size``, in code order, and each element's rank."""
    if size > 4 * len(codes) + 1024:
        _, examples, ranks = np.unique(codes, return_index=True, return_inverse=True)
        return examples, ranks
    examples = np.full(size, -1)
    examples[codes] = np.arange(len(codes))
    present = examples >= 0
    return examples[present], codes if present.all() else (np.cumsum(present) - 1)[codes]


def distinct_rows(columns: list[tuple[Array, int]], n_rows: int) -> tuple[Array, Array]:
    """``distinct`` for the combinations of several (codes, size) columns."""
    combined, size = np.zeros(n_rows, dtype=np.int64), 1
    for codes, n_codes in columns:
        if size * n_codes > 2**62:
            examples, combined = distinct(combined, size)
            size = len(examples)
        combined *= n_codes
        combined += codes
        size *= n_codes
    return distinct(combined, size)
