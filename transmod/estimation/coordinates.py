"""The three ways that coefficients are written.

``beta`` is what users see. ``w`` is each predictor at its anchor rows, which is what a likelihood takes.
``z`` is the free ones of those, in standard units, which is what the optimiser moves.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import linalg, special

from transmod.chain.links import Latent
from transmod.estimation.anchors import coordinates, independent_columns, invert, pivot_rows
from transmod.estimation.likelihood import Evaluation
from transmod.estimation.optimise import Objective
from transmod.support.arrays import Array
from transmod.support.errors import FitError
from transmod.support.tolerances import POSITIVE


@dataclass
class Coordinates:
    """``w = matrix @ beta + offset``, subject to ``constraints[0] @ beta == constraints[1]``."""

    matrix: Array
    offset: Array
    unit: Array
    """A moderate change in each ``w``."""
    relevant: Array
    """The ``w`` that the likelihood depends on."""
    constraints: tuple[Array, Array] | None = None
    softmax_numbers: Array | None = None
    """Equal for the ``w`` that are log odds within one law."""
    latent: Latent | None = None
    """The law on whose scale the transitions' ``w`` are, if they are not log odds."""

    def __post_init__(self) -> None:
        free, offset = self.matrix / self.unit[:, None], self.offset / self.unit
        if self.constraints is not None:
            self._span, self._particular = _solutions(*self.constraints)
            free, offset = free @ self._span, offset + free @ self._particular
        self.size = free.shape[1]
        self.pivots = np.flatnonzero(self.relevant)
        if len(self.pivots) < self.size:
            raise FitError("These data do not determine every coefficient: a level or a history is absent.")
        if len(self.pivots) > self.size:
            self.pivots = self.pivots[pivot_rows(free[self.pivots])] if self.size else self.pivots[:0]
        self._square, self._origin = free[self.pivots], offset[self.pivots]
        self.spread: Array | None = None
        """The derivative of ``w / unit`` in ``z``, unless it is the identity."""
        if self.size < len(free):
            self.spread = coordinates(self._square, free.T).T if self.size else free
            self.spread[self.pivots] = np.eye(self.size)
            self._shift = offset - self.spread @ self._origin

    @cached_property
    def jacobian(self) -> Array:
        """The derivative of ``beta`` in ``z``."""
        inverse = invert(self._square)
        return inverse if self.constraints is None else self._span @ inverse

    @property
    def rivals(self) -> Array:
        """``softmax_numbers`` for each ``z``. Cuts on a latent scale are no odds against each other."""
        if self.softmax_numbers is None or self.latent is not None:
            return self.pivots
        return np.asarray(self.softmax_numbers[self.pivots])

    def log_odds(self, z: Array) -> Array:
        """On this scale, one threshold tells whether any link is near its boundary."""
        if self.latent is None:
            return z
        lower, upper, _ = self.latent.tails(z)
        return np.asarray(np.log(np.maximum(lower, POSITIVE)) - np.log(np.maximum(upper, POSITIVE)))

    def from_log_odds(self, log_odds: Array) -> Array:
        return log_odds if self.latent is None else self.latent.quantile(special.expit(log_odds))

    def beta(self, z: Array) -> Array:
        beta: Array = self.jacobian @ (z - self._origin)
        return beta if self.constraints is None else beta + self._particular

    def w(self, z: Array) -> Array:
        w: Array = self.unit * (z if self.spread is None else self.spread @ z + self._shift)
        return w

    def z(self, w: Array) -> Array:
        z: Array = (w / self.unit)[self.pivots]
        return z

    def pull(self, gradient: Array) -> Array:
        """From derivatives in ``w``, on the last axis, to derivatives in ``z``."""
        scaled: Array = gradient * self.unit
        return scaled if self.spread is None else scaled @ self.spread

    def objective(self, of_w: Objective) -> Objective:
        def of_z(z: Array, n_derivatives: int) -> Evaluation:
            value, gradient, hessian = of_w(self.w(z), n_derivatives)
            with np.errstate(all="ignore"):
                return Evaluation(
                    value,
                    self.pull(gradient),
                    self.pull(self.pull(hessian).T) if n_derivatives == 2 else hessian,
                )

        return of_z


def _solutions(left: Array, right: Array) -> tuple[Array, Array]:
    """``span, particular`` such that the solutions are ``span @ anything + particular``."""
    rows = independent_columns(left.T)
    if len(independent_columns(np.column_stack([left, right]).T)) > len(rows):
        raise FitError("The constraints contradict each other.")
    left, right = left[rows], right[rows]
    bound = pivot_rows(left.T)
    free = np.setdiff1d(np.arange(left.shape[1]), bound)
    span, particular = np.eye(left.shape[1])[:, free], np.zeros(left.shape[1])
    span[bound] = -linalg.solve(left[:, bound], left[:, free])
    particular[bound] = linalg.solve(left[:, bound], right)
    return span, particular
