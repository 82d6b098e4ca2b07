"""Which named coefficient multiplies which column, in which equation."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations

import numpy as np

from transmod.chain.algebra import LAST_DIGITS
from transmod.data.design import Design
from transmod.estimation.anchors import Basis, anchor_basis
from transmod.estimation.effects import Covariance
from transmod.estimation.predictors import Predictors, Shift, padded
from transmod.support.arrays import Array
from transmod.support.checks import check_limit
from transmod.support.tolerances import NEGLIGIBLE


def prefixed(equation: str, column: str) -> str:
    return f"{equation}:{column}" if equation else column


@dataclass
class Part:
    """Several equations on one design: the transitions, the first state, or one emission parameter."""

    name: str
    design: Design
    equations: list[str]
    labels: list[list[str | None]]
    """The coefficient or random effect of each (equation, column). Equal labels tie equations together."""
    signs: Array
    """Of each column."""
    loaded: bool = False
    """Whether its random effects are multiples of the other parts' and have no spread of their own."""
    intercepts: Array | None = None
    """A given amount in each equation, where the design is the intercept alone."""

    @classmethod
    def build(
        cls,
        name: str,
        design: Design,
        equations: list[str],
        label: Callable[[str, str, str, bool], str | None] | None = None,
    ) -> "Part":
        """``label(equation, column, term, is_random)`` names a coefficient. By default each has its own."""
        learned = design.learned
        check_limit("parameters", len(equations) * (len(learned["names"]) - 1), "Use fewer terms or states.")
        labels = [
            [
                None
                if section == "offset"
                else prefixed(equation, column)
                if label is None
                else label(equation, column, term, section != "fixed")
                for column, term, section in zip(
                    learned["names"], learned["terms"], learned["sections"], strict=True
                )
            ]
            for equation in equations
        ]
        return cls(name, design, equations, labels, np.ones(len(learned["names"])))

    def labelled(self, section: int | str) -> dict[str, int]:
        """The labels in one section of the design, each with its column."""
        columns = self.design.section(section).tolist()
        return {
            label: column for row in self.labels for column in columns if (label := row[column]) is not None
        }

    def basis(self, matrix: Array, constant: bool = False) -> Basis:
        """With ``constant``, its span holds a column of ones even if the design's does not."""
        names = self.design.names
        firsts, repeats = np.unique([names.index(name) for name in names], return_inverse=True)
        matrix = matrix if len(firsts) == len(names) else matrix[firsts]
        basis = anchor_basis(
            np.vstack([matrix, np.ones(matrix.shape[1])]) if constant and "Intercept" not in names else matrix
        )
        independent = basis.independent[basis.independent < len(firsts)]
        return Basis(basis.rows, basis.anchors[:, repeats], firsts[independent])

    def aliases(self, basis: Basis) -> Array:
        """(alias, column) combinations of fixed columns that are zero in every row."""
        fixed = self.design.section("fixed")
        kept, lost = np.intersect1d(fixed, basis.independent), np.setdiff1d(fixed, basis.independent)
        aliases = np.eye(len(self.signs))[lost]
        if len(lost) and len(kept):
            sizes = np.abs(basis.anchors).max(axis=0)
            weights = np.linalg.lstsq(
                basis.anchors[:, kept] / sizes[kept], basis.anchors[:, lost], rcond=LAST_DIGITS
            )[0].T
            aliases[:, kept] = -np.where(
                np.abs(weights) > NEGLIGIBLE * sizes[lost, None], weights / sizes[kept], 0
            )
        return np.asarray(aliases)


class Layout:
    """The parameter vector: coefficients, then the covariance of the random effects."""

    def __init__(self, parts: Sequence[Part], coefficients: list[str], correlated: bool) -> None:
        self.parts = {part.name: part for part in parts}
        self.coefficients = coefficients
        self._correlated = correlated
        self._blocks: dict[str, tuple[str, int, str, bool]] = {}
        loaded: list[str] = []
        for part in parts:
            for number, term in enumerate(part.design.formula.random):
                for label, column in part.labelled(number).items():
                    if label in self._blocks:
                        raise ValueError(f"The random effect {label!r} is given twice. Keep one of them.")
                    if part.loaded:
                        loaded.append(label)
                    else:
                        equation = label.removesuffix(part.design.names[column])
                        self._blocks[label] = part.name, number, equation, term.independent
        self.random = list(self._blocks)
        """The random effects that have a spread of their own."""
        self.effects = [*self.random, *loaded]
        check_limit(
            "random effects", len(self.random), "Give fewer terms a random effect, or forbid rare moves."
        )

    @cached_property
    def covariance(self) -> Covariance:
        size = len(self.random)
        free = np.ones((len(self.effects), size), dtype=bool)
        free[:size] = np.eye(size)
        for (a, first), (b, second) in combinations(enumerate(self._blocks.values()), 2):
            same_column = self.random[a].removeprefix(first[2]) == self.random[b].removeprefix(second[2])
            if first[:2] == second[:2]:
                free[b, a] = (self._correlated or first[2] == second[2]) and (same_column or not first[3])
        return Covariance(free)

    @cached_property
    def names(self) -> list[str]:
        if not self.random:
            return self.coefficients
        random, pairs = self.random, zip(*self.covariance.pairs, strict=True)
        return [
            *self.coefficients,
            *(f"log_sd[{name}]" for name in random),
            *(f"atanh_corr[{random[a]},{random[b]}]" for a, b in pairs),
            *(
                f"{name.removesuffix('Intercept')}loading[{on}]"
                for name in self.effects[len(random) :]
                for on in random
            ),
        ]

    @cached_property
    def terms(self) -> dict[str, tuple[str, str]]:
        """The part and the term of each coefficient."""
        kept = set(self.coefficients)
        return {
            label: (part.name, part.design.learned["terms"][column])
            for part in self.parts.values()
            for label, column in part.labelled("fixed").items()
            if label in kept
        }

    @cached_property
    def _numbers(self) -> dict[str, Array]:
        """For each part, the (equation, column) places in ``[coefficients, effects, 1, 0]``."""
        fixed = {name: number for number, name in enumerate(self.coefficients)}
        random = {name: len(fixed) + number for number, name in enumerate(self.effects)}
        one = len(fixed) + len(random)
        return {
            name: np.array(
                [
                    [
                        one
                        if section == "offset"
                        else (fixed if section == "fixed" else random).get(label or "", -1)
                        for label, section in zip(row, part.design.learned["sections"], strict=True)
                    ]
                    for row in part.labels
                ],
                dtype=int,
            ).reshape(len(part.labels), len(part.signs))
            for name, part in self.parts.items()
        }

    def working_map(self, bases: dict[str, Basis]) -> tuple[Array, Array, Array]:
        """The derivatives of the working coefficients in the coefficients and in the effects, and their
        offset."""
        n_fixed, n_effects = len(self.coefficients), len(self.effects)
        sizes = [len(part.equations) * len(bases[name].rows) for name, part in self.parts.items()]
        result, filled = np.zeros((n_fixed + n_effects + 2, sum(sizes))), 0
        for name, part in self.parts.items():
            anchors = (bases[name].anchors * part.signs).T
            for equation, numbers in enumerate(self._numbers[name]):
                block = result[:, filled : filled + anchors.shape[1]]
                np.add.at(block, numbers, anchors)
                if part.intercepts is not None:
                    block[-2] += part.intercepts[equation] * anchors[0]
                filled += anchors.shape[1]
        return result[:n_fixed].T, result[n_fixed:-2].T, result[-2]

    def on_design(self, part: str, params: Array, nodes: Array | None) -> tuple[Array, Shift | None]:
        """A part's flat (equation, column) coefficients, and the shift for (node, group, dimension)
        values."""
        n_fixed, numbers = len(self.coefficients), self._numbers[part]
        signs = self.parts[part].signs
        vector = np.concatenate([params[:n_fixed], np.zeros(len(self.effects)), [1, 0]])
        coefficients = (vector[numbers] * signs).ravel()
        if (intercepts := self.parts[part].intercepts) is not None:
            coefficients += intercepts
        if nodes is None or not self.parts[part].design.formula.random:
            return coefficients, None
        factor = self.covariance.factor(params[n_fixed:])
        loadings = padded(padded(np.vstack([np.zeros((n_fixed, factor.shape[1])), factor])))[numbers]
        return coefficients, Shift(
            (loadings * signs[:, None]).reshape(-1, factor.shape[1]), nodes.transpose(2, 0, 1)
        )

    def eta(self, part: str, matrix: Array, params: Array, nodes: Array | None, group: Array) -> Array:
        """A part's (equation, node, row) predictors on a (column, row) design."""
        columns = np.arange(self._numbers[part].size).reshape(self._numbers[part].shape)
        return Predictors(matrix, columns).values(*self.on_design(part, params, nodes), group)
