"""Linear predictors, and the chain rule back from them to their coefficients."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from transmod.support.arrays import Array
from transmod.support.threads import combine, inner


class Shift(NamedTuple):
    """Random effects: at node q, group g has the coefficients ``w + directions @ effects[:, q, g]``."""

    directions: Array
    effects: Array


def padded(values: Array) -> Array:
    """Append a zero, which the column number -1 then selects."""
    return np.concatenate([values, np.zeros((1, *values.shape[1:]))])


@dataclass
class Predictors:
    """Several predictors on one design. Both arrays may have a further leading axis, of histories."""

    design: Array
    """(column, row)."""
    columns: Array
    """(predictor, column): the number of each coefficient, or -1 for a predictor held at zero."""

    def take(self, rows: Array | slice) -> "Predictors":
        """Select rows. A design of one row stands for all rows."""
        if self.design.shape[-1] == 1 and not (isinstance(rows, np.ndarray) and self.design.ndim == 3):
            return self
        return replace(self, design=np.ascontiguousarray(self.design[..., rows]))

    def values(self, w: Array, shift: Shift | None, group: Array) -> Array:
        """(predictor, node, row), with one node if the shift does not reach these coefficients."""
        eta: Array = combine(padded(w)[self.columns], self.design)[..., None, :]
        if shift is not None:
            loadings = padded(shift.directions)[self.columns]
            for effect in np.flatnonzero(loadings.any(axis=tuple(range(loadings.ndim - 1)))):
                weights = combine(loadings[..., effect], self.design)[..., None, :]
                eta = eta + weights * shift.effects[effect].take(group, axis=1)
        return eta

    def add_curvature(self, weights: Array, hessian: Array) -> None:
        """Add the Hessian of a sum whose rows have the (predictor, predictor, row) Hessians ``weights``."""
        add_at(hessian, self.columns.ravel(), self.columns.ravel(), gram(self.design, weights))


def add_at(matrix: Array, rows: Array, columns: Array, block: Array) -> None:
    """``matrix[rows, columns] += block``, for numbers that may repeat."""
    np.add.at(
        matrix.reshape(-1),
        (rows[:, None] % len(matrix) * matrix.shape[1] + columns % matrix.shape[1]).ravel(),
        block.ravel(),
    )


def gram(design: Array, weights: Array, other: Array | None = None) -> Array:
    """The sum over rows of ``kron(weights[..., row], outer(design[:, row], other[:, row]))``.

    Without ``other`` it is ``design`` again, and the weights must be symmetric.
    """
    right = design if other is None else other
    (n_left, n_right, _), width, depth = weights.shape, len(design), len(right)
    if design.shape[1] == 1 == right.shape[1]:
        weights = weights.sum(axis=2, keepdims=True)
    n_rows = weights.shape[2]
    right = np.broadcast_to(right, (depth, n_rows))  # A design of one row stands for all rows.
    if width * depth <= 9:
        products = (design[:, None] * right).reshape(width * depth, -1)
        blocks = inner(weights.reshape(n_left * n_right, n_rows), products)
        result: Array = blocks.reshape(n_left, n_right, width, depth).swapaxes(1, 2)
        return result.reshape(n_left * width, n_right * depth)
    result = np.zeros((n_left, width, n_right, depth))
    for e, f in zip(*np.nonzero(weights.any(axis=2)), strict=True):
        if other is None and f < e:
            result[e, :, f] = result[f, :, e]
        else:
            result[e, :, f] = inner(design * weights[e, f], right)
    return result.reshape(n_left * width, n_right * depth)
