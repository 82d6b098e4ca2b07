"""Transitions whose history and destination are both observed. They are independent, so NumPy suffices."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import sparse

from transmod.chain.links import Link
from transmod.estimation.likelihood import BLOCK_ROWS, Evaluation, add_up, block_rows
from transmod.estimation.predictors import Predictors, Shift
from transmod.support.arrays import Array, ranges, run_starts
from transmod.support.threads import in_threads, inner

_FIRST_PATTERNS = 2_000
"""So many patterns are read to guess whether each origin has columns of its own."""


@dataclass
class Counts:
    """Counts of destinations at each pattern of history and covariates."""

    link: Link
    predictors: Predictors
    origin: Array
    counts: Array
    """(destination, pattern)."""

    def take(self, patterns: Array | slice) -> "Counts":
        """Select patterns, and leave out the columns that are zero in all of them."""

        def pick(array: Array) -> Array:
            return array[..., patterns] if isinstance(patterns, slice) else array.take(patterns, axis=-1)

        design, columns = pick(self.predictors.design), self.predictors.columns
        used = design.any(axis=1)
        predictors = Predictors(design, columns) if used.all() else Predictors(design[used], columns[:, used])
        return Counts(self.link, predictors, pick(self.origin), pick(self.counts))

    @cached_property
    def _blocks(self) -> list["Counts"]:
        """Where each origin has columns of its own, blocks of one origin skip the others' columns."""
        design, size = self.predictors.design, len(self.origin)
        some = (
            np.flatnonzero(self.origin[:_FIRST_PATTERNS] == self.origin[0])
            if size > BLOCK_ROWS
            else slice(None)
        )
        apart = size > BLOCK_ROWS and design[:, some].any(axis=1).mean() < 0.4
        length = block_rows(size) * (len(self.link.permitted) if apart else 1)

        def split(start: int) -> list["Counts"]:
            if not apart:
                return [self.take(slice(start, start + length))]
            origins = self.origin[start : start + length]
            return [
                self.take(start + np.flatnonzero(origins == origin))
                for origin in np.flatnonzero(np.bincount(origins))
            ]

        return [block for blocks in in_threads(split, range(0, size, length)) for block in blocks]

    def total(self, w: Array, n_derivatives: int) -> Evaluation:
        return add_up(in_threads(lambda block: block.evaluate(w, n_derivatives), self._blocks))

    def eta(self, w: Array) -> Array:
        return self.predictors.values(w, None, self.origin)[:, 0]

    def evaluate(self, w: Array, n_derivatives: int) -> Evaluation:
        terms = self.link.terms(self.eta(w), self.origin, self.counts, n_derivatives)
        gradient, hessian = (
            np.zeros(len(w) + 1),
            np.zeros((len(w) + 1,) * 2 if n_derivatives == 2 else (1, 1)),
        )
        if n_derivatives >= 1:
            gradient[self.predictors.columns] = inner(terms.gradient, self.predictors.design)
        if n_derivatives == 2:
            self.predictors.add_curvature(terms.hessian, hessian)
        return Evaluation(terms.value.sum(), gradient, hessian)


@dataclass
class Transitions:
    """One row for each transition, in order of group."""

    link: Link
    predictors: Predictors
    origin: Array
    """Of each pattern."""
    index: Array
    """Each row's pattern."""
    outcome: Array
    weights: Array | None
    group: Array
    rows: Array
    """Each row's place in the panel."""

    def collapsed(self, group_weights: Array) -> Counts:
        """Add up the rows that share a pattern."""
        weights = self.weights
        if (group_weights != 1).any():
            weights = group_weights[self.group] * (1.0 if weights is None else weights)
        shape = len(self.link.permitted), len(self.origin)
        counts, cells = np.zeros(shape), self.outcome.astype(np.intp) * shape[1] + self.index
        np.add.at(counts.reshape(-1), cells, 1.0 if weights is None else weights)
        return Counts(self.link, self.predictors, self.origin, counts)

    def sizes(self, n_groups: int) -> Array:
        return np.bincount(self.group, minlength=n_groups)

    def take(self, groups: Array) -> "Transitions | None":
        begin = np.searchsorted(self.group, groups)
        lengths = np.searchsorted(self.group, groups, side="right") - begin
        rows = ranges(begin, lengths)
        if len(rows) == 0:
            return None
        patterns = self.index[rows]
        return Transitions(
            self.link,
            Predictors(self.predictors.design.take(patterns, axis=1), self.predictors.columns),
            self.origin[patterns],
            np.arange(len(rows)),
            self.outcome[rows],
            None if self.weights is None else self.weights[rows],
            np.repeat(np.arange(len(groups)), lengths),
            self.rows[rows],
        )

    def total(self, w: Array, weights: Array, n_derivatives: int) -> Evaluation:
        return self.collapsed(weights).evaluate(w, n_derivatives)

    @cached_property
    def _layout(self) -> tuple[Array, Array, sparse.csr_array]:
        """The counts, each group's first row, and the design as a (column and group, row) matrix."""
        starts, design = run_starts(self.group), self.predictors.design
        ends = starts[1:] + design.shape[1] * np.arange(len(design))[:, None]
        entries = design.ravel(), np.tile(np.arange(design.shape[1]), len(design)), np.append(0, ends)
        return self.collapsed(np.ones(1)).counts[:, None], starts[:-1], sparse.csr_array(entries)

    def by_group(
        self, w: Array, shift: Shift | None, n_groups: int, n_derivatives: int
    ) -> tuple[Array, Array]:
        """For a block from ``take``, in which each row is its own pattern."""
        counts, starts, by_column = self._layout
        eta = self.predictors.values(w, shift, self.group)
        terms, present = self.link.terms(eta, self.origin[None], counts, n_derivatives), self.group[starts]
        values = np.zeros((len(terms.value), n_groups))
        values[:, present] = np.add.reduceat(terms.value, starts, axis=1)
        gradients = np.zeros((len(w) + 1, n_groups, len(values)))
        if n_derivatives:
            for numbers, slopes in zip(self.predictors.columns, terms.gradient, strict=True):
                sums = (by_column @ slopes.T).reshape(len(numbers), len(starts), -1)
                gradients[numbers[:, None], present] = sums
        return values, gradients.T
