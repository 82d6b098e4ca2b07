"""Stretches of a chain whose states are hidden, censored or missed. These need the compiled recursions."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from transmod.chain.algebra import LOWEST_LOG
from transmod.estimation.laws import First, FirstLaw, TransitionLaw, TransitionTable
from transmod.estimation.likelihood import Evaluation
from transmod.estimation.predictors import Predictors, Shift, gram
from transmod.families.base import Density, Family
from transmod.support.arrays import Array, changes, distinct, ranges

if TYPE_CHECKING:
    from transmod.chain.recursions import Chain, Sums


KINDS = ("filtered", "smoothed", "predicted")
_ALL_BUT_IMPOSSIBLE = 1e-60
"""With a move rarer than this, underflow in one history could matter, so the recursions watch each."""


@dataclass
class Emission:
    """One response at every row. Rows where it is not observed hold a harmless stand-in."""

    family: Family
    y: Array
    observed: Array | None
    predictors: list[Predictors]
    """For each parameter, a predictor for each state."""

    def take(self, rows: Array | slice) -> "Emission":
        observed = None if self.observed is None else self.observed[rows]
        observed = None if observed is None or observed.all() else observed
        return Emission(
            self.family, self.y[..., rows], observed, [item.take(rows) for item in self.predictors]
        )

    def eta(self, w: Array, shift: Shift | None, group: Array) -> list[Array]:
        return [item.values(w, shift, group) for item in self.predictors]

    def density(self, w: Array, shift: Shift | None, group: Array, n_derivatives: int) -> Density:
        found = self.family.density(self.y, self.eta(w, shift, group), n_derivatives)
        if self.observed is None:
            return found
        slopes = [np.where(self.observed, slope, 0.0) for slope in found.slopes]
        return Density(np.where(self.observed, found.log, 0.0), slopes, found.curvature)

    def add_curvature(self, found: Density, posterior: Array, hessian: Array) -> None:
        weights = posterior if self.observed is None else posterior * self.observed
        for (a, b), second in found.curvature.items():
            left, right = self.predictors[a], self.predictors[b]
            weighted = weights * second[:, 0]
            if left.design.size == 1 == right.design.size:
                blocks = weighted.sum(axis=1)[:, None, None] * left.design * right.design
            else:
                shape = (len(weights), len(left.design), len(right.design))
                blocks = gram(left.design, weighted[:, None], right.design).reshape(shape)
            hessian[left.columns[:, :, None], right.columns[:, None]] += blocks
            if a != b:
                hessian[right.columns[:, None], left.columns[:, :, None]] += blocks


class Prepared(NamedTuple):
    """The recursions' inputs at some coefficients, and what they were made from."""

    chain: "Chain"
    scale: Array
    """(node, row) logarithm of what each row's densities were divided by."""
    table: TransitionTable
    first: First
    densities: list[Density]


@dataclass
class Tracks:
    """Consecutive steps, cut into tracks that are independent given their group's random effects."""

    n_states: int
    starts: Array
    group: Array
    """Of each track, in order."""
    start: FirstLaw
    first_index: Array
    first_mask: Array | None
    law: TransitionLaw
    index: Array
    emissions: list[Emission]
    allowed: Array | None
    """(state, row): 0 where the data allow the state, else minus infinity."""
    rows: Array
    """Each row's place in the panel."""
    mixed: bool
    """Whether there are random effects, so that groups cannot share a pattern."""

    def sizes(self, n_groups: int) -> Array:
        return np.bincount(self.group, np.diff(self.starts), n_groups).astype(int)

    @property
    def row_group(self) -> Array:
        return np.repeat(self.group, np.diff(self.starts)) if self.mixed else self.group[:1]

    def take(self, groups: Array) -> "Tracks | None":
        begin = np.searchsorted(self.group, groups)
        counts = np.searchsorted(self.group, groups, side="right") - begin
        tracks = ranges(begin, counts)
        if len(tracks) == 0:
            return None
        group = np.repeat(np.arange(len(groups)), counts)
        return self.pieces(tracks, self.starts[tracks], self.starts[tracks + 1] - self.starts[tracks], group)

    def by_unit(self) -> "Tracks":
        """With the tracks in order of group, as everything else assumes."""
        if (self.group[1:] >= self.group[:-1]).all():
            return self
        order = np.argsort(self.group, kind="stable")
        return self.pieces(order, self.starts[order], np.diff(self.starts)[order], self.group[order])

    def pieces(self, tracks: Array, begin: Array, lengths: Array, group: Array) -> "Tracks":
        """New tracks from stretches of old ones, each with the first-state law of the track it is from."""
        joined = np.array_equal(begin[1:], (begin + lengths)[:-1])
        rows = slice(begin[0], begin[-1] + lengths[-1]) if joined else ranges(begin, lengths)
        starts = np.append(0, np.cumsum(lengths))
        index = self.index[rows].copy()
        # No move enters a first row, so it may as well share its neighbour's pattern.
        index[starts[:-1]] = index[np.minimum(starts[:-1] + 1, starts[1:] - 1)]
        patterns, owners, index = self._patterns(index, np.repeat(group, lengths))
        first_patterns, first_owners, first_index = self._patterns(self.first_index[tracks], group)
        return replace(
            self,
            starts=starts,
            group=group,
            start=self.start.take(first_patterns, first_owners),
            first_index=first_index if type(self.start) is not FirstLaw else np.zeros_like(first_index),
            first_mask=None if self.first_mask is None else self.first_mask[tracks],
            law=self.law.take(patterns, owners),
            index=index,
            emissions=[emission.take(rows) for emission in self.emissions],
            allowed=None if self.allowed is None else self.allowed[:, rows],
            rows=self.rows[rows],
        )

    def _patterns(self, index: Array, group: Array) -> tuple[Array, Array, Array]:
        """The patterns in use, their groups, and each row's place among them."""
        low, n_patterns = index.min(), int(np.ptp(index)) + 1
        keys = index - low + (group * n_patterns if self.mixed else 0)
        new = changes(keys)
        examples, ranks = distinct(keys[new], int(keys.max()) + 1)
        owners = group[new][examples] if self.mixed else np.broadcast_to(0, len(examples))
        return index[new][examples], owners, ranks[np.cumsum(new) - 1]

    def prepare(self, w: Array, shift: Shift | None, n_derivatives: int, in_logs: bool = False) -> Prepared:
        """``in_logs`` skips the densities themselves, which Viterbi does not need."""
        from transmod.chain.recursions import Chain  # Numba loads only when a model needs it.

        table, first = self.law.table(w, shift, n_derivatives), self.start.first(w, shift, n_derivatives)
        group = self.row_group
        densities = [emission.density(w, shift, group, n_derivatives) for emission in self.emissions]
        logs = [found.log for found in densities] + ([] if self.allowed is None else [self.allowed[:, None]])
        log_density = sum(logs[1:], logs[0])
        scale = np.zeros((1, 1)) if in_logs else np.maximum(log_density.max(axis=0), LOWEST_LOG)
        log_density = _dense(log_density if in_logs else log_density - scale)
        n_moves, n_histories = table.probs.shape[:2]
        chain = Chain(
            (0,) * (self.n_states if n_moves == n_histories == self.n_states <= 4 else 1),
            self.starts,
            _dense(first.probs),
            self.first_index,
            np.ones((1, n_histories)) if self.first_mask is None else self.first_mask,
            _dense(table.probs),
            self.index,
            log_density if in_logs else np.exp(log_density),
            log_density,
            bool(n_histories > n_moves or table.probs.min() < _ALL_BUT_IMPOSSIBLE),
        )
        return Prepared(chain, scale, table, first, densities)

    def _run(
        self, at: Prepared, width: int, shape: tuple[int, int], weights: Array, n_derivatives: int
    ) -> "Sums":
        from transmod.chain.recursions import Slopes, Sums, differentiate

        chain, n_rows = at.chain, len(self.index)
        pairs = [
            pair
            for emission, found in zip(self.emissions, at.densities, strict=True)
            for pair in zip(emission.predictors, found.slopes, strict=False)
        ]
        columns = [item.columns.T for item, _ in pairs] or [np.empty((0, self.n_states), dtype=np.int64)]
        scores = np.empty((sum(map(len, columns)), *chain.density.shape))
        filled = 0
        for item, slope in pairs:
            np.multiply(item.design[:, None, None], slope, out=scores[filled : filled + len(item.design)])
            filled += len(item.design)
        slopes = Slopes(
            _dense(at.first.slopes),
            _dense(at.first.columns % width),
            _dense(at.table.slopes),
            _dense(self.law.predictors.design),
            _dense(at.table.columns),
            scores,
            _dense(np.concatenate(columns) % width),
        )
        full = int(n_derivatives == 2)
        sums = Sums(
            np.zeros(shape),
            np.zeros((*shape, width)),
            np.zeros((width * full, -(-width // 4) * 4)),
            np.zeros((chain.first.shape[0], chain.first.shape[2] * full)),
            np.zeros((*chain.moves.shape[:2], chain.moves.shape[3] * full)),
            np.zeros((self.n_states, n_rows * full)),
        )
        differentiate(
            chain,
            slopes,
            self.group if shape[1] > 1 else np.zeros_like(self.group),
            weights,
            n_derivatives,
            sums,
        )
        return sums

    def total(self, w: Array, weights: Array, n_derivatives: int) -> Evaluation:
        at, weights, width = self.prepare(w, None, n_derivatives), weights[self.group], len(w) + 1
        sums = self._run(at, width, (1, 1), weights, n_derivatives)
        value = self._value(at, sums, weights)
        if n_derivatives < 2:
            return Evaluation(value, sums.gradient[0, 0], np.zeros((1, 1)))
        hessian = sums.cross[:, :width] + sums.cross[:, :width].T
        self.law.add_curvature(w, at.table, sums.move_counts, hessian)
        self.start.add_curvature(at.first, sums.first_counts, hessian)
        for emission, found in zip(self.emissions, at.densities, strict=True):
            emission.add_curvature(found, sums.posterior, hessian)
        return Evaluation(value, sums.gradient[0, 0], hessian)

    def laws(self, at: Prepared, kind: str, n_nodes: int) -> tuple[Array, Array]:
        """(node, row, history) laws of one of the ``KINDS``, and each (node, track) log-likelihood."""
        from transmod.chain.recursions import state_laws

        laws = np.empty((n_nodes, len(self.index), at.chain.moves.shape[1]))
        evidence = np.empty((n_nodes, len(self.group)))
        state_laws(at.chain, KINDS.index(kind), laws, evidence)
        return laws, evidence + np.add.reduceat(at.scale, self.starts[:-1], axis=1)

    def expected(self, w: Array, weights: Array) -> tuple[float, Array, Array]:
        """The log-likelihood, the weighted (state, row) probabilities given the data, and the (history, move)
        counts.

        They come from the kernel that fitting has compiled anyway, run with no coefficients.
        """
        at = self.prepare(w, None, 0)
        none = np.zeros((len(at.table.columns), 0, 1), dtype=np.int64)
        table = at.table._replace(slopes=np.empty((0,) * 5), columns=none)
        at = at._replace(table=table, first=at.first._replace(columns=none.ravel()))
        sums = self._run(at, 1, (1, 1), weights, 2)
        return self._value(at, sums, weights), sums.posterior, sums.move_counts.sum(axis=2).T

    def _value(self, at: Prepared, sums: "Sums", weights: Array) -> float:
        return float(sums.value[0, 0] + (weights * np.add.reduceat(at.scale[0], self.starts[:-1])).sum())

    def occupancy(self, w: Array) -> Array:
        """The (state, row) probabilities given the data."""
        return self.expected(w, np.ones(len(self.group)))[1]

    def by_group(
        self, w: Array, shift: Shift | None, n_groups: int, n_derivatives: int
    ) -> tuple[Array, Array]:
        at = self.prepare(w, shift, n_derivatives)
        n_nodes = 1 if shift is None else shift.effects.shape[1]
        sums = self._run(at, len(w) + 1, (n_nodes, n_groups), np.ones(len(self.group)), n_derivatives)
        new = changes(self.group)
        sums.value[:, self.group[new]] += np.add.reduceat(at.scale, self.starts[:-1][new], axis=1)
        return sums.value, sums.gradient


def _dense(array: Array) -> Array:
    """One memory layout for every argument, so that each kernel is compiled once."""
    return np.ascontiguousarray(array)
