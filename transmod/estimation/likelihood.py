"""A log-likelihood as a sum over blocks of whole groups, which threads evaluate side by side."""

from collections.abc import Sequence
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple, Protocol

import numpy as np

from transmod.estimation.predictors import Shift
from transmod.support.arrays import Array
from transmod.support.threads import in_threads

BLOCK_ROWS = 16_384
"""Few enough to stay in cache, and enough that NumPy's overhead, which holds the GIL, is small."""


def block_rows(n_rows: int) -> int:
    """Large data can keep threads busy with longer blocks, which wait less for the GIL."""
    return BLOCK_ROWS * (2 if n_rows > 24 * BLOCK_ROWS else 1)


class Evaluation(NamedTuple):
    """A value with its derivatives. Those beyond the ``n_derivatives`` asked for mean nothing."""

    value: float
    gradient: Array
    hessian: Array


class Divisible(Protocol):
    """Some of the data's contributions, with the rows of each group together."""

    def sizes(self, n_groups: int) -> Array:
        """The rows of each group."""

    def take(self, groups: Array) -> "Source | None":
        """The contributions of these groups, which may repeat, renumbered from 0. None if there are none."""


class Source(Divisible, Protocol):
    """Contributions that can be evaluated."""

    def total(self, w: Array, weights: Array, n_derivatives: int) -> Evaluation:
        """The sum over weighted groups. Derivatives have a spare last coefficient, for column number -1."""

    def by_group(
        self, w: Array, shift: Shift | None, n_groups: int, n_derivatives: int
    ) -> tuple[Array, Array]:
        """The (node, group) log-likelihoods and (node, group, coefficient) gradients."""


def add_up(parts: Sequence[Evaluation]) -> Evaluation:
    """Sum the totals of sources, and drop their spare coefficient."""
    value, gradient, hessian = parts[0]
    for part in parts[1:]:
        value, gradient, hessian = value + part.value, gradient + part.gradient, hessian + part.hessian
    return Evaluation(float(value), gradient[:-1], hessian[:-1, :-1])


class Likelihood:
    """The log-likelihood of working coefficients ``w``, given the random effects."""

    def __init__(self, sources: Sequence[Divisible], weights: Array) -> None:
        self.sources = sources
        self.weights = weights
        self.n_groups = len(weights)

    @cached_property
    def sizes(self) -> Array:
        return sum(
            (source.sizes(self.n_groups) for source in self.sources), np.zeros(self.n_groups, dtype=int)
        )

    @cached_property
    def blocks(self) -> list[tuple[slice, Source]]:
        ends = np.cumsum(self.sizes)
        n_blocks = (
            1 if ends[-1] < 1.5 * BLOCK_ROWS else 2 * int(np.ceil(ends[-1] / (2 * block_rows(ends[-1]))))
        )
        cuts = np.unique([0, *np.searchsorted(ends, ends[-1] * np.arange(1, n_blocks) / n_blocks), len(ends)])
        spans = [(slice(a, b), source) for a, b in pairwise(cuts) for source in self.sources]
        taken = in_threads(lambda item: item[1].take(np.arange(item[0].start, item[0].stop)), spans)
        return [(span, block) for (span, _), block in zip(spans, taken, strict=True) if block is not None]

    def take(self, groups: Array) -> "Likelihood":
        taken = [source.take(groups) for source in self.sources]
        return Likelihood([source for source in taken if source is not None], self.weights[groups])

    def total(self, w: Array, n_derivatives: int) -> Evaluation:
        return add_up(
            in_threads(lambda item: item[1].total(w, self.weights[item[0]], n_derivatives), self.blocks)
        )

    def by_group(self, w: Array, shift: Shift | None = None, n_derivatives: int = 1) -> tuple[Array, Array]:
        """Unweighted (node, group) log-likelihoods and (node, group, coefficient) gradients."""
        n_nodes = 1 if shift is None else shift.effects.shape[1]
        jobs, longest = [], 6 * block_rows(int(self.sizes.sum()))
        for span, block in self.blocks:
            n_batches = int(-(-n_nodes * self.sizes[span].sum() // longest))
            n_batches = min(n_batches + (n_batches > 1) * (n_batches % 2), n_nodes)
            cuts = [n_nodes * batch // n_batches for batch in range(n_batches + 1)]
            jobs += [(slice(a, b), span, block) for a, b in pairwise(cuts)]

        def evaluate(job: tuple[slice, slice, Source]) -> tuple[Array, Array]:
            nodes, span, block = job
            part = None if shift is None else Shift(shift.directions, shift.effects[:, nodes, span])
            return block.by_group(w, part, span.stop - span.start, n_derivatives)

        values = np.zeros((n_nodes, self.n_groups))
        gradients = np.zeros((n_nodes, self.n_groups, len(w) if n_derivatives else 0))
        for (nodes, span, _), (value, gradient) in zip(jobs, in_threads(evaluate, jobs), strict=True):
            values[nodes, span] += value
            if n_derivatives:
                gradients[nodes, span] += gradient[..., :-1]
        return values, gradients
