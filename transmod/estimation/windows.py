"""Long tracks cut into overlapping windows, which fit in the cache and which threads can share.

A chain forgets. If the law at the end of a stretch is the same from every history at its start, then nothing
passes through that stretch, and a window that begins with it needs no earlier row. That is checked, not
assumed.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from transmod.estimation.laws import FirstLaw
from transmod.estimation.likelihood import BLOCK_ROWS, Likelihood
from transmod.estimation.tracks import Tracks
from transmod.support.arrays import Array, ranges
from transmod.support.tolerances import ROUNDING

OVERLAP = 160
"""The rows that a window shares with the one before, within which the chain must forget its start."""


@dataclass
class Stretches:
    """Stretches of tracks as groups of their own, which are copied only as a block takes them."""

    whole: Tracks
    track: Array
    begin: Array
    lengths: Array

    def sizes(self, n_groups: int) -> Array:
        return self.lengths

    def take(self, groups: Array) -> Tracks:
        return self.whole.pieces(
            self.track[groups], self.begin[groups], self.lengths[groups], np.arange(len(groups))
        )


@dataclass
class Windows:
    """``weights`` are the groups'."""

    whole: Tracks
    weights: Array

    def __post_init__(self) -> None:
        starts, lengths = self.whole.starts, np.diff(self.whole.starts)
        counts = np.maximum(lengths // BLOCK_ROWS, 1)
        self.track, place = np.repeat(np.arange(len(counts)), counts), ranges(np.zeros_like(counts), counts)
        self.begin = starts[self.track] + place * lengths[self.track] // counts[self.track]
        self.end = np.append(self.begin[1:], starts[-1])
        self.follows = place > 0

    def _in_blocks(
        self, windows: Array, begin: Array, lengths: Array, signs: Array | float = 1.0
    ) -> Likelihood:
        weights = signs * self.weights[self.whole.group[self.track[windows]]]
        return Likelihood([Stretches(self.whole, self.track[windows], begin, lengths)], weights)

    @cached_property
    def likelihood(self) -> Likelihood:
        """Each window's likelihood given the overlap before it: that of both, less that of the overlap."""
        later, begin = np.flatnonzero(self.follows), self.begin - OVERLAP * self.follows
        return self._in_blocks(
            np.append(np.arange(len(begin)), later),
            np.append(begin, begin[later]),
            np.append(self.end - begin, np.full(len(later), OVERLAP)),
            np.repeat([1.0, -1.0], [len(begin), len(later)]),
        )

    @cached_property
    def heads(self) -> Likelihood:
        """The first rows of each track, which say nearly all that the data can about the first state."""
        first = np.flatnonzero(~self.follows)
        return self._in_blocks(first, self.begin[first], np.minimum((self.end - self.begin)[first], OVERLAP))

    @cached_property
    def padded(self) -> list[Tracks]:
        """Blocks of windows with an overlap on each side, whose rows are numbered -1."""
        before, after = OVERLAP * self.follows, OVERLAP * np.roll(self.follows, -1)
        cut = self._in_blocks(
            np.arange(len(before)), self.begin - before, self.end + after - self.begin + before
        )
        blocks = []
        for span, block in cut.blocks:
            assert isinstance(block, Tracks)
            rows = block.rows.copy()
            rows[ranges(block.starts[:-1], before[span])] = rows[
                ranges(block.starts[1:] - after[span], after[span])
            ] = -1
            blocks.append(replace(block, rows=rows))
        return blocks

    @cached_property
    def _seams(self) -> Tracks:
        """The overlaps on both sides of each cut, from every history."""
        size, later = len(self.whole.law.origin), np.flatnonzero(self.follows)
        begin = np.repeat(self.begin[later, None] - [OVERLAP, 0], size)
        seams = self.whole.pieces(
            np.repeat(self.track[later], 2 * size), begin, np.full(len(begin), OVERLAP), np.arange(len(begin))
        )
        mask = np.tile(np.eye(size), (2 * len(later), 1))
        return replace(
            seams, start=FirstLaw(size), first_index=np.zeros_like(seams.first_index), first_mask=mask
        )

    def are_exact(self, w: Array) -> bool:
        """Whether there is a cut, and the chain forgets across every one, to rounding error."""
        size = len(self.whole.law.origin)
        if not self.follows.any() or size > 16:
            return False
        with np.errstate(all="ignore"):
            laws = self._seams.laws(self._seams.prepare(w, None, 0), "filtered", 1)[0]
        ends = laws[0, OVERLAP - 1 :: OVERLAP].reshape(-1, size, size)
        return bool(np.allclose(ends, ends[:, :1], rtol=ROUNDING, atol=0) and (ends.sum(axis=2) > 0.5).all())
