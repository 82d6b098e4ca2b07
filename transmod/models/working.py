"""A model's likelihood in the working coefficients of ``transmod.estimation``."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from transmod.arrays import Array
from transmod.chain.links import Link
from transmod.components.layout import Layout, Part
from transmod.components.sample import Sample
from transmod.data import columns
from transmod.errors import FitError
from transmod.estimation.basis import Basis
from transmod.estimation.coordinates import Coordinates
from transmod.estimation.effects import Integrand
from transmod.estimation.laws import Law
from transmod.estimation.likelihood import Evaluation, Likelihood, Source
from transmod.estimation.predictors import Predictors
from transmod.estimation.tracks import Tracks
from transmod.estimation.windows import Windows


class WorkingModel:
    """The half of ``PanelModel`` that turns its parts and its sample into arrays."""

    parts: list[Part]
    layout: Layout
    link: Link
    learned: dict[str, Any]
    is_new: bool

    @property
    def sample(self) -> Sample:
        raise NotImplementedError

    @property
    def sources(self) -> Sequence[Source]:
        raise NotImplementedError

    @property
    def equations(self) -> Array:
        """Which of the transition part's equations each (history, predictor) is, or -1."""
        raise NotImplementedError

    def centre(self, part: str) -> float:
        """What has been subtracted from a part's predictors, to keep their precision."""
        return 0.0

    def unit(self, part: str) -> float:
        """A moderate change in a part's predictors."""
        return 1.0

    @cached_property
    def bases(self) -> dict[str, Basis]:
        matrices = {part.name: self.sample.designs[part.name].matrix for part in self.parts}
        if not self.is_new:
            matrices = {name: np.nan_to_num(matrix) for name, matrix in matrices.items()}
        return {
            part.name: part.basis(matrices[part.name], self.centre(part.name) != 0) for part in self.parts
        }

    @cached_property
    def columns(self) -> dict[str, Array]:
        """For each part, the numbers of its (equation, coordinate) working coefficients."""
        numbers, filled = {}, 0
        for part in self.parts:
            shape = len(part.equations), len(self.bases[part.name].rows)
            numbers[part.name] = filled + np.arange(shape[0] * shape[1]).reshape(shape)
            filled += numbers[part.name].size
        return numbers

    @property
    def n_working(self) -> int:
        return sum(numbers.size for numbers in self.columns.values())

    def by_part(self, value: Any) -> Array:
        """``value(part)`` for each working coefficient."""
        return np.concatenate([np.full(numbers.size, value(name)) for name, numbers in self.columns.items()])

    @cached_property
    def working_map(self) -> tuple[Array, Array, Array]:
        matrix, directions, offset = self.layout.working_map(self.bases)
        return matrix, directions, offset - self.by_part(self.centre)

    def working(self, params: Array) -> Array:
        matrix, _, offset = self.working_map
        return np.asarray(matrix @ params[: matrix.shape[1]] + offset)

    @property
    def relevant(self) -> Array:
        return np.ones(self.n_working, dtype=bool)

    def laws(self) -> Array:
        """A number that the working coefficients of one softmax share."""
        return np.concatenate(
            [np.broadcast_to(numbers[:1], numbers.shape).ravel() for numbers in self.columns.values()]
        )

    def constrained(self, constraints: tuple[Array, Array] | None) -> Coordinates:
        matrix, _, offset = self.working_map
        return Coordinates(
            matrix,
            offset,
            self.by_part(self.unit),
            self.relevant,
            constraints,
            self.laws(),
            getattr(self.link, "latent", None),
        )

    @cached_property
    def coordinates(self) -> Coordinates:
        return self.constrained(None)

    @cached_property
    def likelihood(self) -> Likelihood:
        return Likelihood(self.sources, self.sample.units.weights)

    @cached_property
    def windows(self) -> Windows:
        """For a hidden chain."""
        (source,) = self.sources
        assert isinstance(source, Tracks)
        return Windows(source, self.likelihood.weights)

    def total(self, w: Array, order: int) -> Evaluation:
        return self.likelihood.total(w, order)

    def integrand(self, coordinates: Coordinates) -> Integrand:
        directions, scales = self.working_map[1], []
        for moved in (directions / self.by_part(self.unit)[:, None]).T:
            scales.append(1 / np.sqrt(np.mean(moved[moved != 0] ** 2)) if moved.any() else 1.0)
        on_emission = self.by_part(lambda part: part not in ("transition", "initial"))
        multimodal = np.asarray(directions[on_emission, : len(self.layout.random)].any(axis=0))
        levels = [numbers for part, numbers in self.columns.items() if part not in ("transition", "initial")]
        return Integrand(
            self.likelihood,
            coordinates,
            directions,
            self.layout.covariance,
            np.array(scales),
            multimodal,
            levels,
        )

    def integrand_at(self, params: Array) -> tuple[Integrand, Array]:
        """An integrand whose ``z`` is the working coefficients themselves, which suits any data, and its
        ``theta``."""
        size = self.n_working
        integrand = self.integrand(
            Coordinates(np.eye(size), np.zeros(size), np.ones(size), np.ones(size, dtype=bool))
        )
        factor = self.layout.covariance.factor(params[len(self.layout.coefficients) :])
        return integrand, integrand.theta(self.working(params), factor)

    def determined(self, part: str, matrix: Array) -> Array:
        """A (column, row) design with NaN in the rows that depend on an omitted, aliased coefficient."""
        aliases = self.learned["aliases"][part]
        outside = (np.abs(aliases @ matrix) > 1e-7 * (np.abs(aliases) @ np.abs(matrix))).any(axis=0)
        return np.where(outside, np.nan, matrix) if outside.any() else matrix

    def impossible(self, w: Array) -> FitError:
        """The error for a likelihood of zero, naming a group that has it."""
        values = self.likelihood.by_group(w, order=0)[0][0]
        labels = self.sample.units.labels
        return FitError(
            f"The data of {labels.name} "
            f"{columns.plain(labels[np.argmin(np.nan_to_num(values, nan=-np.inf))])!r} have probability "
            "zero. Check them against absorbing, forbidden, censored, known_states and any emission mask, "
            "and check start_params."
        )

    def law(self, design: Array, columns: Array, group: Array | None = None) -> Law:
        """The transition law on a (history or 1, column, pattern) design, for (equation, column) numbers."""
        numbers = np.vstack([columns, np.full(columns.shape[1], -1)])[self.equations]
        origin = np.arange(len(numbers)) % self.link.permitted.shape[1]
        group = np.zeros(design.shape[-1], dtype=int) if group is None else group
        return Law(self.link, Predictors(design, numbers), origin, group)
