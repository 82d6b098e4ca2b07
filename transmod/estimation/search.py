"""Find the highest proper maximum of a hidden chain's likelihood."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property

import numpy as np
from scipy.optimize import linear_sum_assignment

from transmod.estimation.laws import FreeFirstLaw
from transmod.estimation.likelihood import Evaluation
from transmod.estimation.optimise import CONVERGED, Objective, Optimum, newton, refine_large
from transmod.estimation.starts import LEAST_SHARE, Starts
from transmod.estimation.windows import Windows
from transmod.support.arrays import Array

_SAME = 0.01
"""Log-likelihoods this close belong to one maximum."""
_COSTLY = 2e6
"""The work of one Hessian, in ``_pass_cost``'s units, from which starts are screened by EM steps."""
_BUDGET = 1e10
"""Work, in ``_pass_cost``'s units, after which a maximum that has been found twice will do: some seconds."""
_SCREENED = 1e-4
"""The decrement at which a start's climb ends if the best will be polished afterwards."""
_LEAST_EM_GAIN = 1e-3
"""EM steps along a ridge go on while they gain this much log-likelihood."""
_LONG_TRACK = 1_000
"""With a mean of so many rows a track, the first law is fitted apart, to the tracks' first rows."""
_FIRST_LAW_CONVERGED = 1e-11
"""The decrement at which that fit ends, a tenth of that of the full ascent."""
_SETTLED = 2e-3
"""How near the optimum of large data their last Hessian is taken, which bounds its relative error."""


class Degenerate(Exception):
    """No start gave a proper maximum. ``row`` is where a state collapsed, -1 if one emptied, and None if the
    likelihood was zero."""

    def __init__(self, reason: str, row: int | None) -> None:
        super().__init__(reason)
        self.row = row


class Swapped(Degenerate):
    """The maximum gives the states other meanings than they must have."""


def same_states(reference: Array, shares: Array) -> bool:
    """Whether no relabelling would make two fits' (state, row) probabilities overlap more."""
    overlap = reference @ shares.T
    return bool(np.trace(overlap) >= 0.999 * overlap[linear_sum_assignment(overlap, maximize=True)].sum())


class Search:
    """Screens starts on a sample until the best has been found several times, then polishes on all the
    data."""

    def __init__(
        self,
        starts: Starts,
        windows: Windows,
        maxiter: int,
        tick: Callable[[str], object],
        reference: Array | None = None,
    ) -> None:
        """``reference`` is the working coefficients of a fit whose states every maximum must keep."""
        self.starts, self.maxiter, self.tick = starts, maxiter, tick
        self.coordinates, self._windows = starts.coordinates, windows
        self.found: list[Optimum] = []
        self.n_tried = self.n_reached = self.n_collapsed = 0
        self._shares = None if reference is None else starts.tracks.occupancy(reference)
        self.failure = Degenerate("the data are impossible", None)
        self._work, self._screened = 0.0, -np.inf

    @cached_property
    def _pass_cost(self) -> float:
        """Roughly the multiplications in one pass over the sample, for each coefficient of a Hessian."""
        tracks = self.starts.tracks
        return float(len(tracks.index) * len(tracks.law.origin) * tracks.n_states)

    @cached_property
    def _ceilings(self) -> list[float]:
        """For each response, a log density that only a spread far below the data's resolution can reach."""
        ceilings = []
        for emission in self.starts.tracks.emissions:
            rows = np.atleast_2d(emission.y)[:, ~emission.family.atoms(emission.y)]
            gaps = [np.diff(np.unique(row[~np.isnan(row)])) for row in rows]
            ceilings.append(sum(2 - np.log(gap.min()) if len(gap) else np.inf for gap in gaps))
        return ceilings

    def _peaks(self, point: Array) -> list[tuple[Array, float]]:
        """For each continuous response, its (state, row) log densities and their ceiling."""
        w, tracks = self.coordinates.w(point), self.starts.tracks
        peaks = []
        for emission, ceiling in zip(tracks.emissions, self._ceilings, strict=True):
            if np.isfinite(ceiling):
                counted = ~emission.family.atoms(emission.y) & (
                    True if emission.observed is None else emission.observed
                )
                peaks.append(
                    (
                        np.where(counted, emission.density(w, None, tracks.group, 0).log[:, 0], -np.inf),
                        ceiling,
                    )
                )
        return peaks

    def _flaw(self, point: Array, finished: bool) -> Degenerate | None:
        tracks, peaks = self.starts.tracks, self._peaks(point)
        for logs, ceiling in peaks:
            if logs.max() > ceiling:
                return Degenerate(
                    "a state's spread collapsed onto tied or outlying values",
                    int(tracks.rows[logs.max(axis=0).argmax()]),
                )
        if not finished or tracks.n_states == 1:
            return None
        shares = tracks.occupancy(self.coordinates.w(point))
        if self._shares is not None and not same_states(self._shares * self.starts.row_weights, shares):
            return Swapped("the states changed places", -1)
        sizes = shares @ (self.starts.row_weights / min(self.starts.row_weights.mean(), 1))
        if sizes.min() < 0.2 and self.starts.sample is self.starts.likelihood:
            return Degenerate("a state was left empty", -1)
        # Rows that happen to lie close together make a sharp peak that says nothing.
        few = sizes < min(30, sizes.sum() / (4 * len(sizes)))
        for state in np.flatnonzero(few).tolist():
            for logs, _ in peaks:
                narrow = logs[state].max() > logs[~few].max() + 1.5
                if narrow and (sizes[state] < 8 or not self._earns_its_place(point, state, sizes.sum())):
                    row = int(tracks.rows[logs[state].argmax()])
                    return Degenerate("a state narrowed onto a few close values", row)
        return None

    def _earns_its_place(self, point: Array, state: int, n_rows: float) -> bool:
        """Whether a state adds more likelihood than BIC charges for its share of the parameters."""
        starts = self.starts
        value = starts.sample.total(self.coordinates.w(point), 0).value
        gain = value - starts.improved(starts.without(point, state), 15)[1]
        return bool(gain > len(point) / starts.tracks.n_states * np.log(n_rows) / 2)

    def _climb(self, point: Array, tolerance: float) -> Optimum:
        best = self.found[0].value if self.found else -np.inf
        steps = 0

        def abandon(at: Array, value: float, decrement: float) -> bool:
            nonlocal steps
            steps += 1
            self._work += self._pass_cost * (self.coordinates.size + 10)
            hopeless = decrement < 0.01 and value < best - (
                1 if self.starts.sample is self.starts.likelihood else 21
            )
            return hopeless or (steps % 8 == 0 and self._flaw(at, finished=False) is not None)

        objective = self.coordinates.objective(self.starts.sample.total)
        return newton(objective, point, maxiter=self.maxiter, tolerance=tolerance, abandon=abandon)

    def _screen(self, point: Array) -> Array | None:
        """Where Hessians are costly, take EM steps first, and drop a start that stays far behind the best."""
        if self._pass_cost * self.coordinates.size < _COSTLY:
            # Newton's steps crawl along the narrow ridge of strongly correlated columns, which EM follows.
            joint = any(item.family.location and item.y.ndim > 1 for item in self.starts.tracks.emissions)
            return self.starts.improved(point, 100, _LEAST_EM_GAIN)[0] if joint else point
        point, value, gain = self.starts.improved(point, 15)
        self._screened = max(self._screened, value)
        self._work += 15 * 10 * self._pass_cost
        return point if value + 10 * gain > self._screened - 20 or not self.found else None

    def _try(self, point: Array | None, tolerance: float) -> None:
        self.n_tried += 1
        if point is None:
            self.tick("starts")
            return
        optimum = self._climb(point, tolerance)
        self.tick("starts")
        if not np.isfinite(optimum.value):
            return
        contends = not self.found or optimum.value > self.found[0].value + _SAME
        contends |= self._shares is not None  # The swapped twin of the best can be just as high.
        flaw = self._flaw(optimum.point, finished=contends and self.maxiter > 0)
        if flaw is None:
            self.found = sorted([*self.found, optimum], key=lambda item: -item.value)
            self.n_reached = int(sum(item.value > self.found[0].value - _SAME for item in self.found))
        else:
            self.failure = flaw
            self.n_collapsed += not isinstance(flaw, Swapped)

    @cached_property
    def _well_separated(self) -> bool:
        """Overlapping states can have a higher maximum that few starts reach."""
        shares = self.starts.tracks.occupancy(self.coordinates.w(self.found[0].point))
        return bool(shares.max(axis=0).mean() > 0.9)

    def _enough(self, since_best: int) -> bool:
        size = self.starts.tracks.n_states
        if size == 1:
            return bool(self.found) or self.n_tried >= 5
        if self.found and self._work > _BUDGET * (1 if self.n_reached >= 2 else 4):
            return True
        if self.n_tried < 4 * size - 2:
            return False
        if self.n_reached == self.n_tried and self._well_separated:
            return True
        patience = 8 * size * (size - 1) if self.n_reached < 0.5 * self.n_tried else 6 * size
        patience = patience if not self.found or self._well_separated else max(patience, 30)
        return (
            (since_best >= min(patience, 120) and self.n_reached >= 2)
            or since_best >= min(2 * patience, 150)
            or self.n_tried >= 400
        )

    def run(self, given: Array | None, n_starts: int | None) -> Optimum:
        whole = self.starts.sample is self.starts.likelihood
        tolerance = CONVERGED if n_starts == 1 and whole else _SCREENED
        since_best, number = 0, 0
        while not (self._enough(since_best) if n_starts is None else self.n_tried >= n_starts):
            best = self.found[0].value if self.found else -np.inf
            if given is not None and self.n_tried == 0:
                self._try(given, tolerance)
            elif self._shares is not None and self.n_tried == 1:
                self._try(self.starts.from_shares(self._shares + LEAST_SHARE, 0), tolerance)
            elif self.found and self.n_tried >= 4 and self.n_tried % 2 and self.starts.tracks.n_states > 1:
                self._try(self._screen(self.starts.near(self.found[0].point)), tolerance)
            else:
                self._try(self._screen(self.starts.draw(number)), tolerance)
                number += 1
            since_best = 0 if self.found and self.found[0].value > best + _SAME else since_best + 1
        if not self.found:
            raise self.failure
        return self.found[0] if tolerance == CONVERGED else self._polish()

    def _polish(self) -> Optimum:
        """The best of the sample's leading maxima on all the data."""
        starts = self.starts
        objective = self.coordinates.objective(starts.likelihood.total)
        leaders = [
            item
            for item, before in zip(self.found, [np.inf, *(item.value for item in self.found)], strict=False)
            if item.value < before - _SAME
        ]
        polished: list[Optimum] = []
        for rough in leaders:
            if polished and (
                starts.sample is starts.likelihood
                or len(polished) == 3
                or rough.value < leaders[0].value - 10
            ):
                break
            if starts.sample is starts.likelihood:
                optimum = newton(objective, rough.point, maxiter=self.maxiter)
                optimum = replace(optimum, n_iter=optimum.n_iter + rough.n_iter)
            else:
                optimum = self._on_all_data(rough, objective)
            self.tick("starts")
            flaw = self._flaw(
                optimum.point,
                finished=starts.sample is starts.likelihood and optimum.value > rough.value + _SAME,
            )
            if flaw is None and np.isfinite(optimum.value):
                polished.append(optimum)
            self.failure = flaw or self.failure
        if not polished:
            raise self.failure
        return max(polished, key=lambda item: item.value)

    def _with_first_law(self, point: Array) -> Array:
        """Fit the first state's law to the tracks' first rows. In the sample, every window posed as a first
        row."""
        start, whole = self.starts.whole.start, self.starts.whole
        if (
            not isinstance(start, FreeFirstLaw)
            or whole.starts[-1] < _LONG_TRACK * len(whole.group)
            or self.starts.memoryless
        ):
            return point
        free = np.isin(self.coordinates.pivots, start.law.predictors.columns)
        on_heads = self.coordinates.objective(self._windows.heads.total)

        def placed(values: Array) -> Array:
            result = point.copy()
            result[free] = values
            return result

        def objective(values: Array, n_derivatives: int) -> Evaluation:
            value, gradient, hessian = on_heads(placed(values), 2)
            return Evaluation(value, gradient[free], hessian[np.ix_(free, free)])

        return placed(newton(objective, point[free], tolerance=_FIRST_LAW_CONVERGED).point)

    def _on_all_data(self, rough: Optimum, objective: Objective) -> Optimum:
        likelihood, w = self.starts.likelihood, self.coordinates.w
        ratio = (likelihood.sizes * likelihood.weights).sum() / self.starts.row_weights.sum()
        if not self._windows.are_exact(w(rough.point)):
            return refine_large(objective, rough, ratio, self.maxiter, _SETTLED, self._with_first_law)
        windowed = self.coordinates.objective(self._windows.likelihood.total)
        optimum = refine_large(windowed, rough, ratio, self.maxiter, _SETTLED, self._with_first_law)
        return (
            optimum
            if self._windows.are_exact(w(optimum.point))
            else newton(objective, optimum.point, maxiter=self.maxiter)
        )
