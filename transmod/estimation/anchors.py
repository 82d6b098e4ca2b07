"""Well-scaled coordinates for a design, whatever the units and offsets of its columns.

The coordinates are the values of the linear predictor at a few *anchor* rows that partial pivoting picks.
So a unit step has the same meaning in every problem, a saturated design becomes the identity, and an empty
cell sends one coordinate to infinity and leaves the others alone.
"""

from dataclasses import dataclass

import numpy as np
from scipy import linalg, sparse
from scipy.sparse import csgraph

from transmod.chain.algebra import LAST_DIGITS
from transmod.support.arrays import Array
from transmod.support.threads import combine, in_threads
from transmod.support.tolerances import NEGLIGIBLE

_DEPENDENT = 1e-11
"""A column adds nothing if earlier ones leave less than this share of its norm."""
_SAMPLE_SIZE = 8_000
"""Anchors are sought in a sample of so many entries, then of so many rows, and only then in all the rows."""


@dataclass
class Basis:
    """``design == anchors.T @ rows``, so that ``design.T @ beta == rows.T @ (anchors @ beta)``."""

    rows: Array
    """(coordinate, row)."""
    anchors: Array
    """(coordinate, column): the design at the anchor rows."""
    independent: Array
    """The columns that are not combinations of earlier ones."""


def upper_factor(matrix: Array) -> Array:
    """R of the QR decomposition."""
    return np.asarray(np.linalg.qr(matrix, mode="r"))


def independent_columns(matrix: Array, norms: Array | None = None, tolerance: float = _DEPENDENT) -> Array:
    """The columns that add to the span of those before them, relative to ``norms``."""
    norms = np.linalg.norm(matrix, axis=0) if norms is None else norms
    if matrix.shape[0] >= matrix.shape[1]:
        matrix = upper_factor(matrix)
        if (np.abs(np.diagonal(matrix)) > tolerance * norms).all():
            return np.arange(matrix.shape[1])
    found = np.zeros((min(matrix.shape), len(matrix)))
    kept: list[int] = []
    for number, column in enumerate(np.ascontiguousarray(matrix.T)):
        span = found[: len(kept)]
        for _ in range(2):  # Gram-Schmidt is accurate only when repeated.
            column = column - (span @ column) @ span
        length = np.linalg.norm(column)
        if length > tolerance * norms[number] and len(kept) < len(found):
            found[len(kept)] = column / length
            kept.append(number)
    return np.array(kept, dtype=int)


def pivot_rows(matrix: Array) -> Array:
    """The rows that LU pivots on, for a tall matrix with independent columns."""
    order = linalg.lu(matrix, p_indices=True, check_finite=False)[0]
    return np.sort(np.flatnonzero(order < matrix.shape[1]))


def anchor_basis(design: Array) -> Basis:
    """The basis of a (column, row) design."""
    n_columns, n_rows = design.shape
    if n_rows == 1 or not (design[:, 0].any() or design.any()):
        return Basis(np.ones((1, n_rows)), design[:, :1].T.copy(), np.flatnonzero(design[:, 0])[:1])
    # A sample that already has full rank will do. The first is too small to wake BLAS's threads, which would
    # spin.
    sizes = [
        size
        for size in (_SAMPLE_SIZE // n_columns, _SAMPLE_SIZE)
        if 10 * n_columns < size and n_rows > max(2 * size, _SAMPLE_SIZE)
    ]
    for size in [*sizes, n_rows]:
        sample = design[:, :: -(-n_rows // size) | 1]
        independent = independent_columns(sample.T)
        if len(independent) == n_columns:
            break
    if len(independent) == n_rows:
        return Basis(np.eye(n_rows), design.T.copy(), independent)
    anchors = sample[:, pivot_rows(sample[independent].T)].T
    return Basis(
        coordinates(
            anchors[:, independent], design if len(independent) == n_columns else design[independent]
        ),
        anchors,
        independent,
    )


def coordinates(anchors: Array, design: Array) -> Array:
    """Each row of a (column, row) design as a combination of the square matrix's rows."""
    inverse = invert(anchors).T
    rows = np.empty(design.shape)
    noise = min(LAST_DIGITS * np.max(np.abs(inverse) @ np.abs(anchors).max(axis=0)), NEGLIGIBLE)
    length = max(2**17 // len(design), 1_024)

    def fill(start: int) -> None:
        part = combine(inverse, design[:, start : start + length])
        # Exact zeros let later work skip whole blocks.
        np.multiply(part, np.abs(part) > noise, out=rows[:, start : start + length])

    in_threads(fill, range(0, design.shape[1], length))
    return rows


def blocks(matrix: Array) -> list[Array]:
    """The index sets of a large square matrix's diagonal blocks, stacked by size."""
    if len(matrix) < 150:
        return [np.arange(len(matrix))[None]]
    _, labels = csgraph.connected_components(sparse.csr_array(matrix != 0), directed=False)
    order, sizes = np.argsort(labels, kind="stable"), np.bincount(labels)
    return [order[sizes[labels[order]] == size].reshape(-1, size) for size in np.unique(sizes)]


def invert(matrix: Array) -> Array:
    """The inverse, block by block."""
    inverse = np.zeros_like(matrix)
    for members in blocks(matrix):
        cells = members[:, :, None], members[:, None]
        inverse[cells] = np.linalg.inv(matrix[cells])
    return inverse


def eigen(matrix: Array) -> tuple[Array, Array]:
    """A symmetric matrix's eigenvalues, in no order, and eigenvectors, block by block."""
    if 25 < len(matrix) < 90:  # At these sizes only NumPy's driver wakes BLAS's threads, which then spin.
        values, vectors = linalg.eigh(matrix, driver="ev", check_finite=False)
        return values, vectors
    if len(matrix) < 150:
        return np.linalg.eigh(matrix)
    values, vectors = np.zeros(len(matrix)), np.zeros_like(matrix)
    for members in blocks(matrix):
        cells = members[:, :, None], members[:, None]
        values[members], vectors[cells] = np.linalg.eigh(matrix[cells])
    return values, vectors
