"""A hidden chain on data: its tracks, and the windows that long ones are cut into."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, ClassVar

import numpy as np

from transmod.components.predictor_views import View
from transmod.components.responses import response_column
from transmod.components.sample import Sample
from transmod.core.fit import Fit
from transmod.core.problem import Problem
from transmod.data.panel import Panel
from transmod.estimation.estimate import Estimate
from transmod.estimation.likelihood import Evaluation
from transmod.estimation.tracks import Tracks
from transmod.estimation.windows import Windows
from transmod.hidden.rows import read_rows
from transmod.hidden.sources import hidden_tracks
from transmod.hidden.structure import HiddenStructure
from transmod.support.arrays import Array, changes

_ROWS_FOR_A_SCALE = 20_000
"""A response's centre and spread need only be roughly right."""


class HiddenProblem(HiddenStructure, Problem):
    states_can_swap = True
    starts_from_fitted_law = True
    narrowing_options: ClassVar[dict[str, Any]] = {"restart": True}
    weighted_caches = (*Problem.weighted_caches, "windows")

    def _read(self, panel: Panel) -> Sample:
        sample, self.rows = read_rows(self, panel)
        return sample

    def _choose_coefficients(self) -> None:
        super()._choose_coefficients()
        # The moves share one design, so a term of one move could be dropped for being aliased with another's.
        part, own = self.parts[0], self._terms_by_move()
        for name, column in part.labelled("fixed").items():
            if name in self.learned["omitted"] and part.design.learned["terms"][column] in own:
                raise ValueError(
                    f"{name} is a linear function of other terms in transition= and by_move. Where moves "
                    "have the same covariate, spell it in the same way."
                )

    @cached_property
    def sources(self) -> Sequence[Tracks]:
        return [hidden_tracks(self, self.rows, [self.silent(item) for item in self.responses])]

    @cached_property
    def windows(self) -> Windows:
        return Windows(self.sources[0], self.likelihood.weights)

    def tracks_to_filter(self, w: Array) -> Sequence[Tracks]:
        return self.windows.padded if self.windows.are_exact(w) else super().tracks_to_filter(w)

    def total(self, w: Array, n_derivatives: int) -> Evaluation:
        return (self.windows.likelihood if self.windows.are_exact(w) else self.likelihood).total(
            w, n_derivatives
        )

    @cached_property
    def angles(self) -> list[str]:
        means = [next(iter(item.designs)) for item in self.responses if item.family.circular]
        return [
            name for name, (part, term) in self.layout.terms.items() if part in means and term == "Intercept"
        ]

    @cached_property
    def _standard(self) -> dict[str, tuple[float, float]]:
        """The centre and spread of the response behind each parameter that moves with it."""
        found = {}
        for response, y, observed in zip(self.responses, self.rows.y, self.rows.observed, strict=True):
            for name, column in zip(response.located, np.atleast_2d(y), strict=False):
                if response.family.location and observed.any():
                    some = column[observed][:: int(observed.sum()) // _ROWS_FOR_A_SCALE + 1]
                    some = np.zeros(1) if np.isnan(some).all() else some[~np.isnan(some)]
                    found[name] = float(some.mean()), float(some.std()) or 1.0
        return found

    def centre(self, part: str) -> float:
        return self._standard.get(part, (0.0, 1.0))[0]

    def unit(self, part: str) -> float:
        return self._standard.get(part, (0.0, 1.0))[1]

    def softmax_numbers(self) -> Array:
        laws, moves = super().softmax_numbers(), self.columns["transition"]
        laws[moves] = moves[np.searchsorted(self.moves[:, 0], self.moves[:, 0])]
        for response in self.responses:
            numbers = [self.columns[name] for name in response.designs]
            for own in numbers:
                laws[own] = numbers[0] if response.family.nominal else own
        return laws

    def averaged_rows(self, over: str) -> Array:
        if over in ("first", "initial"):
            heads = self.rows.rows[self.rows.starts[:-1]]
            return np.asarray(heads if over == "initial" else heads[changes(self.sample.panel.group[heads])])
        return self.sample.moves if over == "moves" else np.flatnonzero(self.sample.usable[over])

    @cached_property
    def evaluable(self) -> list[Array]:
        """For each response, marks the steps at which its designs are known."""
        found = [marks.copy() for marks in self.rows.evaluated]
        for response, marks in zip(self.responses, found, strict=True):
            at = np.flatnonzero(marks)
            for name in response.designs:
                rows = self.sample.designs[name]
                marks[at] &= ~np.isnan(self.determined(name, rows.matrix).sum(axis=0))[rows.index]
        return found

    def outcome_numbers(self) -> list[Array]:
        values = self.sample.values
        return [
            response.numbers(code, response_column(values, code))
            for response in self.responses
            for code in response.codes
        ]

    def views(self, estimate: Estimate | None, like: Any) -> dict[str, View]:
        w = self.working(estimate.point) if estimate is not None and estimate.drift.any() else None
        designs, rows = self.sample.designs, self.rows
        index = np.zeros(len(rows.rows), dtype=int)
        index[rows.needs_matrix] = designs["transition"].index
        law = self.transition_law(self.bases["transition"].rows[None], self.columns["transition"])
        moves = (
            index
            if like.starts_from_matrix and self.starts_from_matrix
            else np.delete(index, rows.starts[:-1])
        )
        views = {
            f"from {history}": View(
                law.predictors.design[0],
                law.predictors.columns[history % len(law.origin)],
                moves,
                self.link,
                np.full(law.n_patterns, history % self.k_states),
                w,
            )
            for history in np.flatnonzero(like.space.possible)
        }
        if self.given_first is None and ("initial" in self.designs or self.order == 0):
            part = "transition" if self.starts_from_matrix else "initial"
            views["initial"] = View.of_first_state(
                self.bases[part].rows,
                self.columns[part],
                index[rows.starts[:-1]] if self.starts_from_matrix else designs[part].index,
                w,
            )
        for name in (name for response in self.responses for name in response.designs):
            views[name] = View(
                self.bases[name].rows, self.columns[name], designs[name].index, unit=self.unit(name)
            )
        return views

    def empty_cells(self, estimate: Estimate) -> list[str]:
        views = self.views(estimate, self)
        names = {
            f"from {history}": self.space.history_name(history)
            for history in np.flatnonzero(self.space.possible).tolist()
        } | {"initial": "start"}
        return [
            cell
            for key, name in names.items()
            if key in views
            for cell in views[key].empty_cells([name] * views[key].n_patterns, self.states)
        ]


def hidden_problem(fit: Fit) -> HiddenProblem:
    """The problem of a fit that is known to be of a hidden chain."""
    assert isinstance(fit.problem, HiddenProblem)
    return fit.problem
