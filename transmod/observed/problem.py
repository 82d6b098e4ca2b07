"""An observed chain on data: counts where the history is known, and tracks where it is not."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, ClassVar

import numpy as np

from transmod.components.layout import Layout, Part
from transmod.components.predictor_views import View
from transmod.components.sample import Sample
from transmod.core.fit import Fit
from transmod.core.problem import Problem
from transmod.data.factors import Variable
from transmod.data.panel import Panel
from transmod.estimation.anchors import eigen, independent_columns
from transmod.estimation.estimate import Estimate
from transmod.estimation.likelihood import Evaluation, Likelihood, Source
from transmod.estimation.predictors import Predictors
from transmod.estimation.rows import Counts, Transitions
from transmod.observed.equations import observed_parts
from transmod.observed.rows import followed_rows, read_rows
from transmod.observed.sources import direct_source, track_sources
from transmod.observed.structure import ObservedStructure
from transmod.support.arrays import Array, changes
from transmod.support.errors import NoAnswerError
from transmod.support.tolerances import NEGLIGIBLE


class ObservedProblem(ObservedStructure, Problem):
    forecast_options: ClassVar[dict[str, Any]] = {"gaps": "sum"}
    weighted_caches = (*Problem.weighted_caches, "counts", "_tracks")

    def followed(self, panel: Panel) -> Array:
        return followed_rows(self, panel)

    def _parts(self) -> list[Part]:
        return observed_parts(self)

    def _read(self, panel: Panel) -> Sample:
        sample, self.rows = read_rows(self, panel)
        return sample

    @property
    def is_plain(self) -> bool:
        """Whether the rows are independent, so that no recursion is needed."""
        return self.rows.are_independent

    def _ordered_coefficients(self) -> list[str]:
        names = super()._ordered_coefficients()
        if self.is_ordinal:
            place = self.parts[0].labelled("fixed")
            names.sort(key=lambda name: place.get(name, len(names)))
        return names

    @cached_property
    def cell_information(self) -> Array | None:
        """A matrix whose null space is the working coefficients that change no probability, if there are
        any."""
        if not self.link.restricted and self.options["reference"] == "first":
            return None
        origin = self.rows.origin
        contrasts = self.link.contrasts(self.link.permitted, np.arange(len(self.space)))
        weights = np.einsum("keo,kfo->efo", contrasts, contrasts)[:, :, origin]
        information = np.diag(self.by_part(lambda part: float(part != "transition")))
        Predictors(self.bases["transition"].rows, self.columns["transition"]).add_curvature(
            weights, information
        )
        return information

    def _effective(self, names: list[str]) -> list[str]:
        if self.cell_information is None:
            return names
        matrix = Layout(self.parts, names, False).working_map(self.bases)[0]
        sizes, axes = eigen(self.cell_information)
        return [
            names[i]
            for i in independent_columns(
                axes[:, sizes > NEGLIGIBLE].T @ matrix, np.linalg.norm(matrix, axis=0)
            )
        ]

    @property
    def relevant(self) -> Array:
        return (
            super().relevant
            if self.cell_information is None
            else np.diagonal(self.cell_information) > NEGLIGIBLE
        )

    @cached_property
    def direct(self) -> Transitions:
        return direct_source(self, self.rows)

    @cached_property
    def sources(self) -> Sequence[Source]:
        if (
            not self.is_new
            and not self.every_row
            and np.isnan(self.sample.designs["transition"].matrix).any()
        ):
            raise NoAnswerError(
                "These data have a history that the fit never saw as an origin, so their likelihood is "
                "unknown. If its state is never left, refit with absorbing=."
            )
        return [self.direct, *track_sources(self, self.rows)]

    @cached_property
    def counts(self) -> Counts:
        return self.direct.collapsed(self.sample.units.weights)

    @property
    def only_counts(self) -> bool:
        return len(self.sources) == 1

    @cached_property
    def _tracks(self) -> Likelihood:
        return Likelihood(self.sources[1:], self.likelihood.weights)

    def total(self, w: Array, n_derivatives: int) -> Evaluation:
        if self.only_counts:
            return self.counts.total(w, n_derivatives)
        direct, summed = self.counts.total(w, n_derivatives), self._tracks.total(w, n_derivatives)
        return Evaluation(
            direct.value + summed.value, direct.gradient + summed.gradient, direct.hessian + summed.hessian
        )

    def averaged_rows(self, over: str) -> Array:
        if over == "direct":
            return self.rows.direct
        if over != "first":
            return self.sample.moves if over == "moves" else self.rows.first_rows
        lags = (Variable(self.outcome, steps=lag) for lag in range(max(self.space.depth, 1)))
        rows = np.flatnonzero(self.sample.values.present(lags))
        return np.asarray(rows[changes(self.sample.panel.group[rows])])

    def first_histories(self, rows: Array) -> Array:
        return self.rows.history(self.space, rows + 1) if self.space.depth else self.rows.codes[rows]

    def may_be_unseen(self, history: int) -> bool:
        return not self.has_data or history not in self.rows.history(self.space, self.rows.direct)

    def outcome_numbers(self) -> list[Array]:
        ranks = np.argsort(np.argsort([str(label) for label in [*self.states, *self.space.censored]]))
        return [np.append(ranks, np.nan)[self.rows.codes]]

    def views(self, estimate: Estimate | None, like: Any) -> dict[str, View]:
        w = self.working(estimate.point) if estimate is not None and estimate.drift.any() else None
        index = self.sample.designs["transition"].index[: len(self.rows.direct) + self.rows.feasible.sum()]
        views = {
            "transition": View(
                self.bases["transition"].rows,
                self.columns["transition"],
                index,
                self.link,
                self.rows.origin,
                w,
            )
        }
        if "initial" in self.designs:
            views["initial"] = View.of_first_state(
                self.bases["initial"].rows, self.columns["initial"], self.sample.designs["initial"].index, w
            )
        return views

    def empty_cells(self, estimate: Estimate) -> list[str]:
        view, names = self.views(estimate, self)["transition"], np.zeros(len(self.rows.origin), dtype=int)
        if not self.has_small_matrix:
            return view.empty_cells([str(self.states[origin]) for origin in self.rows.origin], self.states)
        names[self.sample.designs["transition"].index] = self.rows.stacked_histories(self.space)
        return view.empty_cells(
            np.array(
                [
                    self.space.history_name(history) if self.space.depth else "any"
                    for history in range(len(self.space.histories))
                ]
            )[names],
            self.states,
        )


def observed_problem(fit: Fit) -> ObservedProblem:
    """The problem of a fit that is known to be of an observed chain."""
    assert isinstance(fit.problem, ObservedProblem)
    return fit.problem
