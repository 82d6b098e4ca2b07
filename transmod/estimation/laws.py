"""Tables of transition and first-state probabilities, with the derivatives that the recursions need.

A law's ``add_curvature`` adds the sum of ``count * p'' / p``. The recursions supply the rest of the Hessian.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from transmod.chain import algebra
from transmod.chain.links import Link, Multinomial
from transmod.estimation.predictors import Predictors, Shift, add_at, gram
from transmod.support.arrays import Array
from transmod.support.tolerances import POSITIVE

_LEAST_STATIONARY = 1e-30
"""Stands in for a stationary probability of zero as a divisor. Products of the quotients stay finite."""


class TransitionTable(NamedTuple):
    """A law at some coefficients."""

    probs: Array
    """(move, history, node, pattern)."""
    slopes: Array
    """(move, predictor, history, node, pattern) derivatives of the log probabilities."""
    columns: Array
    """(history, predictor, column)."""
    eta: Array


@dataclass
class TransitionLaw:
    """The law of the next state from every history, at each pattern of covariates."""

    link: Link
    predictors: Predictors
    """With a leading axis of histories, which has length one in a design that they share."""
    origin: Array
    """Which of the link's origins each history is."""
    group: Array
    """Whose random effects each pattern takes."""
    exponents: Array | None = None
    """How many steps each pattern spans, if any spans more than one."""

    @property
    def n_patterns(self) -> int:
        return int(self.predictors.design.shape[-1])

    def take(self, patterns: Array, group: Array) -> "TransitionLaw":
        exponents = None if self.exponents is None else self.exponents[patterns]
        exponents = exponents if exponents is not None and exponents.max() > 1 else None
        return replace(self, predictors=self.predictors.take(patterns), group=group, exponents=exponents)

    def one_step(self, w: Array, shift: Shift | None, n_derivatives: int) -> TransitionTable:
        eta = self.predictors.values(w, shift, self.group).swapaxes(0, 1)
        origin = self.origin[:, None, None]
        if n_derivatives == 0:
            return TransitionTable(
                self.link.probs(eta, origin), np.empty((0,) * 5), self.predictors.columns, eta
            )
        return TransitionTable(*self.link.slopes(eta, origin), self.predictors.columns, eta)

    def table(self, w: Array, shift: Shift | None, n_derivatives: int) -> TransitionTable:
        if self.exponents is None:
            return self.one_step(w, shift, n_derivatives)
        step = self.one_step(w, shift, 1)
        matrix, tangents = matrices(step)
        raised, slopes = algebra.power(matrix, tangents, self._capped(matrix))
        columns = step.columns.reshape(1, -1, step.columns.shape[-1]).repeat(len(self.origin), axis=0)
        slopes = slopes / np.maximum(raised, POSITIVE)
        return TransitionTable(
            raised.transpose(3, 2, 0, 1), slopes.transpose(4, 0, 3, 1, 2), columns, step.eta
        )

    def _capped(self, matrix: Array) -> Array:
        assert self.exponents is not None
        capped: Array = np.minimum(self.exponents, algebra.mixing_time(matrix, self.exponents.max()))
        return capped

    def add_curvature(self, w: Array, table: TransitionTable, counts: Array, hessian: Array) -> None:
        """``counts`` is (move, history, pattern)."""
        if self.exponents is not None:
            weights = (counts / np.maximum(table.probs[:, :, 0], POSITIVE)).T
            table = self.one_step(w, None, 1)
            counts = self._through_power(table, weights, hessian)
        self.add_step_curvature(table, counts, hessian)

    def _through_power(self, step: TransitionTable, weights: Array, hessian: Array) -> Array:
        """Add what products of first derivatives contribute, and return the counts for single steps.

        The gradient of ``sum(weights * P ** n)`` in P is a corner of a block matrix's nth power.
        """
        matrix, tangents = (array[..., 0, :, :, :] for array in matrices(step))
        size = matrix.shape[-1]
        block = np.zeros((1 + len(tangents), len(matrix), 2 * size, 2 * size))
        block[..., :size, :size] = block[..., size:, size:] = np.concatenate(
            [matrix[None], tangents]
        ).swapaxes(-1, -2)
        block[0, :, :size, size:] = weights
        raised, slopes = algebra.power(block[0], block[1:], self._capped(matrix))
        products = np.einsum("amij,bmij->abm", slopes[..., :size, size:], tangents)
        columns = step.columns.ravel()
        design = self.predictors.design[0]
        add_at(hessian, columns, columns, gram(design, products, design))
        return _by_move(raised[:, :size, size:] * matrix, len(step.probs))

    def add_step_curvature(self, table: TransitionTable, counts: Array, hessian: Array) -> None:
        slopes = table.slopes[:, :, :, 0]
        bend = self.link.terms(table.eta[:, :, 0], self.origin[:, None], counts, 2).hessian
        bend += np.einsum("kesm,kfsm->efsm", slopes * counts[:, None], slopes)
        design, columns = self.predictors.design, self.predictors.columns
        for history in range(len(columns)):
            one = Predictors(design[min(history, len(design) - 1)], columns[history])
            one.add_curvature(bend[:, :, history], hessian)


def matrices(table: TransitionTable) -> tuple[Array, Array]:
    """(node, pattern, from, to) matrices, and their derivatives in each (history, predictor)."""
    n_moves, n_predictors, n_histories, *batch = table.slopes.shape
    tangents = np.zeros((n_histories, n_predictors, *batch, n_histories, n_moves))
    each = np.arange(n_histories)
    tangents[each, :, :, :, each] = (table.slopes * table.probs[:, None]).transpose(2, 1, 3, 4, 0)
    matrix = algebra.square(table.probs.transpose(2, 3, 1, 0))
    return matrix, algebra.square(tangents.reshape(-1, *batch, n_histories, n_moves))


def _by_move(square: Array, n_moves: int) -> Array:
    """From (pattern, from, to) to (move, history, pattern)."""
    size = square.shape[-1]
    picked: Array = square[:, np.arange(size)[:, None], algebra.successors(size, n_moves)].T
    return picked


class First(NamedTuple):
    """The law of the history at a track's first row."""

    probs: Array
    """(history, node, pattern)."""
    slopes: Array
    """(history, column, node, pattern) derivatives of the log probabilities."""
    columns: Array
    table: TransitionTable | None = None
    inverse: Array | None = None


@dataclass
class FirstLaw:
    """The first history is given by the data, so it adds nothing to the likelihood."""

    n_histories: int

    def take(self, patterns: Array, group: Array) -> "FirstLaw":
        return self

    def first(self, w: Array, shift: Shift | None, n_derivatives: int) -> First:
        size = self.n_histories
        return First(np.ones((size, 1, 1)), np.empty((size, 0, 1, 1)), np.empty(0, dtype=np.int64))

    def add_curvature(self, first: First, counts: Array, hessian: Array) -> None:
        """``counts`` is (history, pattern)."""


@dataclass
class FixedFirstLaw(FirstLaw):
    """The same given probabilities for every track."""

    probs: Array
    n_patterns: int = 1

    def take(self, patterns: Array, group: Array) -> FirstLaw:
        return replace(self, n_patterns=len(patterns))

    def first(self, w: Array, shift: Shift | None, n_derivatives: int) -> First:
        probs = np.repeat(self.probs[:, None, None], self.n_patterns, axis=2)
        return First(probs, np.empty((self.n_histories, 0, 1, self.n_patterns)), np.empty(0, dtype=np.int64))


@dataclass
class FreeFirstLaw(FirstLaw):
    """A multinomial logit. ``histories`` is the history that each of its categories stands for."""

    law: TransitionLaw
    histories: Array

    @classmethod
    def against_first(
        cls, n_histories: int, histories: Array, design: Array, columns: Array
    ) -> "FreeFirstLaw":
        """From a (1, column, pattern) design, with coefficients for every category but the first."""
        link = Multinomial(np.ones((len(histories), 1), dtype=bool), None)
        numbers = np.vstack([np.full(design.shape[1], -1), columns])[None]
        zeros = np.zeros(design.shape[-1], dtype=int)
        return cls(n_histories, TransitionLaw(link, Predictors(design, numbers), zeros[:1], zeros), histories)

    def take(self, patterns: Array, group: Array) -> FirstLaw:
        return replace(self, law=self.law.take(patterns, group))

    def first(self, w: Array, shift: Shift | None, n_derivatives: int) -> First:
        table = self.law.one_step(w, shift, 1)
        batch = table.probs.shape[2:]
        probs = np.zeros((self.n_histories, *batch))
        probs[self.histories] = table.probs[:, 0]
        slopes = np.zeros((self.n_histories, table.columns.size, *batch))
        expanded = table.slopes * self.law.predictors.design[0][:, None]
        slopes[self.histories] = expanded.reshape(len(self.histories), -1, *batch)
        return First(probs, slopes, table.columns.ravel(), table)

    def add_curvature(self, first: First, counts: Array, hessian: Array) -> None:
        assert first.table is not None
        self.law.add_step_curvature(first.table, counts[self.histories][:, None], hessian)


@dataclass
class StationaryFirstLaw(FirstLaw):
    """The equilibrium of the matrix at the first row."""

    law: TransitionLaw

    def take(self, patterns: Array, group: Array) -> FirstLaw:
        return replace(self, law=self.law.take(patterns, group))

    @cached_property
    def _free(self) -> tuple[Array, Array, Array]:
        """The history and predictor of each logit that has coefficients, and its design."""
        history, predictor = np.nonzero(self.law.predictors.columns[:, :, 0] >= 0)
        design = self.law.predictors.design
        return history, predictor, design[np.minimum(history, len(design) - 1)]

    def _pushes(self, table: TransitionTable, probs: Array) -> tuple[Array, Array]:
        """For each free logit, the derivative of its row's flow (logit, move, ...), and where the moves
        lead."""
        history, predictor, _ = self._free
        flows = table.slopes[:, predictor, history] * (table.probs[:, history] * probs[history])
        return flows.swapaxes(0, 1), algebra.successors(self.n_histories, len(table.probs))[history]

    def first(self, w: Array, shift: Shift | None, n_derivatives: int) -> First:
        table = self.law.one_step(w, shift, n_derivatives)
        inverse = algebra.fundamental(algebra.square(table.probs.transpose(2, 3, 1, 0)))
        inverse = np.ascontiguousarray(inverse.transpose(2, 3, 0, 1))
        probs = np.maximum(inverse.sum(axis=0), 0)
        probs /= probs.sum(axis=0)
        if n_derivatives == 0:
            return First(probs, np.empty((0,) * 4), np.empty(0, dtype=np.int64))
        history, predictor, design = self._free
        flows, targets = self._pushes(table, probs)
        slopes = (
            np.einsum("ljqm,ljsqm->slqm", flows, inverse[targets])
            / np.maximum(probs, _LEAST_STATIONARY)[:, None]
        )
        slopes = (slopes[:, :, None] * design[:, :, None]).reshape(len(probs), -1, *probs.shape[1:])
        return First(probs, slopes, table.columns[history, predictor].ravel(), table, inverse)

    def add_curvature(self, first: First, counts: Array, hessian: Array) -> None:
        assert first.table is not None
        assert first.inverse is not None
        table, probs = first.table, first.probs[:, 0]
        history, _, design = self._free
        worth = np.einsum("ijm,jm->im", first.inverse[:, :, 0], counts / np.maximum(probs, _LEAST_STATIONARY))
        leads_to = algebra.successors(self.n_histories, len(table.probs))
        self.law.add_step_curvature(table, table.probs[:, :, 0] * probs * worth[leads_to.T], hessian)
        flows, targets = self._pushes(table, first.probs)
        gains = (flows[:, :, 0] * worth[targets]).sum(axis=1)[:, None] * design
        half = np.einsum("lam,lcm->lca", first.slopes[history, :, 0], gains).reshape(
            (len(first.columns),) * 2
        )
        add_at(hessian, first.columns, first.columns, half + half.T)
