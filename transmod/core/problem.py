"""A structure on data: its sample, and its likelihood in the working coefficients."""

from abc import abstractmethod
from collections.abc import Sequence
from functools import cached_property
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd

from transmod.components.layout import Layout
from transmod.components.predictor_views import View
from transmod.components.sample import Sample
from transmod.core.spec import Spec
from transmod.core.structure import REMOVED, Structure
from transmod.data import columns
from transmod.data.panel import Panel
from transmod.estimation.anchors import Basis
from transmod.estimation.coordinates import Coordinates
from transmod.estimation.effects import Integrand
from transmod.estimation.estimate import Estimate
from transmod.estimation.likelihood import Evaluation, Likelihood, Source
from transmod.estimation.tracks import Tracks
from transmod.support.arrays import Array
from transmod.support.checks import check_limit
from transmod.support.errors import FitError


class Problem(Structure):
    """The one place where a model's objective is built. It does not change once it is made."""

    states_can_swap: ClassVar[bool] = False
    """Whether the likelihood has a maximum for each order of the states, so that a refit must be guided."""
    starts_from_fitted_law: ClassVar[bool] = False
    """Whether questions start from the fitted law of the first state, for want of observed first states."""
    forecast_options: ClassVar[dict[str, Any]] = {}
    """The options under which the rows of the future are read."""
    narrowing_options: ClassVar[dict[str, Any]] = {}
    """The options under which any rows can be left out, as a comparison may need."""
    weighted_caches: ClassVar[tuple[str, ...]] = ("likelihood", "every_row_twin")
    """The cached properties that depend on the groups' weights."""

    def __init__(
        self, spec: Spec, data: pd.DataFrame | Panel | None, learned: dict[str, Any], **reading: Any
    ) -> None:
        super().__init__(spec, data, learned, **reading)
        with np.errstate(all="ignore"):
            self._sample = self._read(self.panel) if self.has_data else None
            self.parts = self._parts()
            if self.is_new:
                self._learn_designs()
                self._choose_coefficients()
        self.layout = Layout(self.parts, self.learned["coefficients"], self._correlated())

    def _learn_designs(self) -> None:
        self.learned["designs"] = {name: design.learned for name, design in self.designs.items()}
        found = {item.column: self.sample.values[item] for item in self.variables if item.kind == "value"}
        self.learned["ordered"] = {
            name: list(x.categories) for name, x in found.items() if getattr(x, "ordered", False)
        }

    def _choose_coefficients(self) -> None:
        """Leave out the coefficients that are aliased with earlier ones or that reach no permitted move."""
        every = self._ordered_coefficients()
        check_limit("parameters", len(every), "Use fewer terms, a lower order or fewer states.")
        spanning = {
            label
            for part in self.parts
            for label, column in part.labelled("fixed").items()
            if column in self.bases[part.name].independent
        }
        self.learned["aliases"] = {part.name: part.aliases(self.bases[part.name]) for part in self.parts}
        kept = self.learned["coefficients"] = self._effective([name for name in every if name in spanning])
        self.learned["omitted"] = sorted(set(every) - set(kept), key=every.index)

    # Each kind of model fills these in.

    @abstractmethod
    def _read(self, panel: Panel) -> Sample:
        """Decide which rows count, and evaluate the designs on them."""

    @property
    @abstractmethod
    def sources(self) -> Sequence[Source]:
        """The independent pieces of the likelihood."""

    @abstractmethod
    def averaged_rows(self, over: str) -> Array:
        """The panel rows of the ``"moves"``, each group's ``"first"`` known history, its ``"initial"`` law or
        a response."""

    @abstractmethod
    def outcome_numbers(self) -> list[Array]:
        """Each outcome or response at every panel row, as numbers that do not depend on the options."""

    @abstractmethod
    def views(self, estimate: Estimate | None, like: Any) -> dict[str, View]:
        """The predictors, laid out as those of the larger model ``like`` are."""

    @abstractmethod
    def empty_cells(self, estimate: Estimate) -> list[str]:
        """Name the permitted moves to which a fit gives probability zero."""

    # It may replace these.

    def _ordered_coefficients(self) -> list[str]:
        return list(dict.fromkeys(label for part in self.parts for label in part.labelled("fixed")))

    def _effective(self, names: list[str]) -> list[str]:
        return names

    def first_histories(self, rows: Array) -> Array:
        """The observed histories that end at some rows."""
        raise NotImplementedError

    def may_be_unseen(self, history: int) -> bool:
        """Whether a history may be one that the data never leave from."""
        return False

    def centre(self, part: str) -> float:
        """What has been subtracted from a part's predictors, to keep their precision."""
        return 0.0

    def unit(self, part: str) -> float:
        """A moderate change in a part's predictors."""
        return 1.0

    @property
    def relevant(self) -> Array:
        return np.ones(self.n_working, dtype=bool)

    def softmax_numbers(self) -> Array:
        """A number that the working coefficients of one softmax share."""
        return np.concatenate(
            [np.broadcast_to(numbers[:1], numbers.shape).ravel() for numbers in self.columns.values()]
        )

    def total(self, w: Array, n_derivatives: int) -> Evaluation:
        return self.likelihood.total(w, n_derivatives)

    @property
    def angles(self) -> list[str]:
        """The parameters that mean the same after a full turn."""
        return []

    def tracks_to_filter(self, w: Array) -> Sequence[Tracks]:
        """The tracks whose laws by row need a recursion, in blocks that threads can share."""
        return [block for _, block in self.likelihood.blocks if isinstance(block, Tracks)]

    # The rest is shared.

    @property
    def sample(self) -> Sample:
        if self._sample is None:
            raise ValueError(REMOVED)
        return self._sample

    @cached_property
    def every_row_twin(self) -> Self:
        return type(self)(
            self.spec, self.panel, self.learned, every_row=True, lenient=True, n_past=self.n_past
        )

    def with_weights(self, sample: Sample, panel: Panel, spec: Spec) -> Self:
        """The same rows and designs, which are costly to read again, under other weights."""
        other = object.__new__(type(self))
        vars(other).update(
            {name: item for name, item in vars(self).items() if name not in self.weighted_caches}
        )
        other._sample, other._panel, other.spec, other.options = sample, panel, spec, spec.options
        return other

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

    def constrained(self, constraints: tuple[Array, Array] | None) -> Coordinates:
        matrix, _, offset = self.working_map
        return Coordinates(
            matrix,
            offset,
            self.by_part(self.unit),
            self.relevant,
            constraints,
            self.softmax_numbers(),
            getattr(self.link, "latent", None),
        )

    @cached_property
    def coordinates(self) -> Coordinates:
        return self.constrained(None)

    @cached_property
    def likelihood(self) -> Likelihood:
        return Likelihood(self.sources, self.sample.units.weights)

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

    def impossible(self, w: Array) -> FitError:
        """The error for a likelihood of zero, naming a group that has it."""
        values = self.likelihood.by_group(w, n_derivatives=0)[0][0]
        labels = self.sample.units.labels
        return FitError(
            f"The data of {labels.name} "
            f"{columns.plain(labels[np.argmin(np.nan_to_num(values, nan=-np.inf))])!r} have probability "
            "zero. Check them against absorbing, forbidden, censored, known_states and any emission mask, "
            "and check start_params."
        )
