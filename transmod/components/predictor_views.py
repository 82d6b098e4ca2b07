"""A model's predictors, laid out so that those of two models can be compared row by row."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from transmod.chain.links import Link, Multinomial
from transmod.estimation.predictors import Predictors
from transmod.support.arrays import Array

_ZERO = 1e-25


@dataclass
class View:
    """One set of predictors. Without a link, each predictor is a cell of its own."""

    design: Array
    """(coordinate, pattern)."""
    columns: Array
    index: Array
    """The pattern of each row, in an order that models of the same rows share."""
    link: Link | None = None
    origin: Array | None = None
    """Of each pattern."""
    w: Array | None = None
    """The fitted working coefficients, if they are on the boundary."""
    unit: float = 1.0

    @classmethod
    def of_first_state(cls, design: Array, columns: Array, index: Array, w: Array | None) -> "View":
        link = Multinomial(np.ones((len(columns) + 1, 1), dtype=bool), "first")
        return cls(design, columns, index, link, np.zeros(design.shape[1], dtype=int), w)

    def empty_cells(self, origins: Any, states: list[Any]) -> list[str]:
        """Name the permitted moves of probability zero, from the name of each pattern's origin."""
        patterns, origins = np.arange(self.n_patterns), np.asarray(origins)
        permitted, positive = self.cells(patterns), self.cells(patterns, positive=True)
        assert permitted is not None
        assert positive is not None
        destinations, empty = np.nonzero(permitted & ~positive)
        return [
            f"{origin} -> "
            f"{states[to]}{' at some covariate values' * bool(positive[to, origins == origin].any())}"
            for origin, to in sorted(set(zip(origins[empty], destinations, strict=True)))
        ]

    @property
    def n_patterns(self) -> int:
        return int(self.design.shape[1])

    def probs(self, w: Array, patterns: Array) -> Array:
        assert self.link is not None
        assert self.origin is not None
        eta = Predictors(self.design[:, patterns], self.columns).values(w, None, patterns)[:, 0]
        return self.link.probs(eta, self.origin[patterns])

    def cells(self, patterns: Array, positive: bool = False) -> Array | None:
        """Mark the (destination, pattern) cells that are permitted, or that the fit gives positive
        probability."""
        if self.link is None or self.origin is None:
            return None
        if positive and self.w is not None:
            return self.probs(self.w, patterns) > _ZERO
        return self.link.permitted[:, self.origin[patterns]]

    def contrasts(self, cells: Array | None, patterns: Array) -> Array:
        if self.link is None or self.origin is None:
            return np.broadcast_to(
                np.eye(len(self.columns))[..., None], (len(self.columns),) * 2 + (len(patterns),)
            )
        return self.link.contrasts(
            self.link.permitted[:, self.origin[patterns]] if cells is None else cells, self.origin[patterns]
        )
