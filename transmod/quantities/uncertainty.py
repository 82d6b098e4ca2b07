"""Errors and intervals for any function of the parameters."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
from scipy import special

from transmod.chain.algebra import LAST_DIGITS
from transmod.chain.summaries import SeveralClasses, UnknownRow
from transmod.core.fit import Fit, Reference
from transmod.data.plain import frame_from
from transmod.estimation.boundary import allowed_fall
from transmod.estimation.estimate import Estimate
from transmod.quantities.profiles import profile_limits
from transmod.quantities.table import Table
from transmod.support.arrays import Array
from transmod.support.checks import check_alpha, check_choice, check_count
from transmod.support.errors import NoAnswerError
from transmod.support.threads import in_threads
from transmod.support.tolerances import ROUNDING

OfParams: TypeAlias = Callable[[Array], Array]
ZERO = 1e-25
"""On the boundary, a probability below this is reported as zero."""
_CELLS_IN_CACHE = 32_768
"""Long answers are worked on in pieces of this many cells, which stay in the processor's cache."""
_LONG_ANSWER = 5_000
"""From this many cells, the evaluations cost more than a digit of the errors is worth."""
_HUNDREDFOLD = np.log(100)
"""A step back from the boundary that is sure to move a probability of zero."""
ALPHA = 0.05
"""The default level, and that of whatever is kept when the data are removed."""
_CENTRAL_STEP, _FORWARD_STEP = 1e-3, 1e-4
"""In standard errors. They leave a relative error of about 1e-6 and 1e-4."""
_STILL_BY_SE, _STILL_BY_VALUE = 1e-2, 1e-4
"""Flat directions are known to about 1e-5, so a determined answer moves this much along them too."""
_UNMOVED = 1e-8
"""Any limit that data could give for a probability is above this."""


@dataclass
class Answer:
    """Some cells as a function of the parameters, each between ``low`` and ``high``."""

    index: pd.Index
    value: Array
    function: OfParams
    """May average over a sample of the rows that ``value`` averages over."""
    low: Array | float = -np.inf
    high: Array | float = np.inf
    se: Array | None = None
    """Given only where a formula is quicker than differences, or the cells are no function of the
    parameters."""
    is_angle: Array | None = None
    size: float | None = None
    """For observed shares, how many they are of."""

    def minus(self, other: "Answer") -> "Answer":
        width, change = self.high - self.low, self.value - other.value
        if self.is_angle is not None:
            change = np.where(self.is_angle, np.angle(np.exp(1j * change)), change)
        return Answer(
            self.index, change, lambda params: self.function(params) - other.function(params), -width, width
        )


@dataclass(frozen=True)
class Intervals:
    """The options of every table of estimates."""

    alpha: float = ALPHA
    method: str = "delta"
    n_sim: int = 1000
    rng: Any = None
    wanted: bool = True
    """False where only the estimates are read."""

    def __post_init__(self) -> None:
        check_choice("method", self.method, ["delta", "simulation"])
        check_count("n_sim", self.n_sim, 2)
        check_alpha(self.alpha)


def _delta_se(function: OfParams, estimate: Estimate, size: int) -> Array:
    """By central differences. Long answers take forward ones, for half the work."""
    variance, step = np.zeros(size), _CENTRAL_STEP if size < _LONG_ANSWER else _FORWARD_STEP
    here = None if size < _LONG_ANSWER else function(estimate.point)
    for column in step * estimate.root.T:
        up = function(estimate.point + column)
        variance += ((up - function(estimate.point - column)) / 2 if here is None else up - here) ** 2
    return np.sqrt(variance) / step


def _wald_limits(answer: Answer, se: Array, critical: float, transform: bool) -> Array:
    """On the logit scale between two bounds, and on the log scale above one."""
    limits = np.empty((2, len(se)))
    columns = np.broadcast_arrays(answer.value, answer.low, answer.high, critical * se)

    def fill(start: int) -> None:
        value, low, high, margin = (column[start : start + _CELLS_IN_CACHE] for column in columns)
        room, share = value - low, (value - low) / (high - low)
        inside = transform & (room > 0) & (room < np.inf) & (value < high)
        found = np.array([value - margin, value + margin])
        if inside.any():
            odds = np.exp(margin / (room * (1 - share)))
            np.copyto(found, low + room / (share + (1 - share) * np.array([odds, 1 / odds])), where=inside)
        limits[:, start : start + _CELLS_IN_CACHE] = np.clip(found, [low, value], [value, high])

    in_threads(fill, range(0, len(se), _CELLS_IN_CACHE))
    return limits


class _Tail:
    """The few least values that each cell has had, so that draws need not be stored."""

    def __init__(self, size: int, depth: int) -> None:
        self.least, self.edge = np.full((size, depth), np.inf), np.full(size, np.inf)

    def add(self, values: Array) -> None:
        for start in range(0, len(values), _CELLS_IN_CACHE):
            span = slice(start, start + _CELLS_IN_CACHE)
            cells = start + np.flatnonzero(values[span] < self.edge[span])
            kept = self.least[cells]
            slots = kept.argmax(axis=1)
            self.least[cells, slots] = kept[np.arange(len(cells)), slots] = values[cells]
            self.edge[cells] = kept.max(axis=1)


def _simulated(fit: Fit, answer: Answer, intervals: Intervals) -> tuple[Array, Array]:
    """The errors and the limits, from draws of the parameters."""
    estimate, n_sim, size = fit.estimate, intervals.n_sim, len(answer.value)
    rng = np.random.default_rng(0 if intervals.rng is None else intervals.rng)
    here = answer.function(estimate.point)
    origin = np.nan_to_num(here, posinf=0, neginf=0)
    share = intervals.alpha / 2
    low, high = (
        _Tail(size, int(np.ceil(share * n_sim))),
        _Tail(size, n_sim + 1 - int(np.ceil((1 - share) * n_sim))),
    )
    total, squares = np.zeros((2, size))
    for normal in rng.standard_normal((n_sim, estimate.root.shape[1])):
        change = answer.function(estimate.point + estimate.root @ normal) - origin
        total, squares = total + change, squares + change**2
        low.add(change)
        high.add(-change)
    se = np.sqrt(np.maximum(squares - total**2 / n_sim, 0) / (n_sim - 1))
    critical = fit.reference.critical(intervals.alpha)
    if answer.se is not None and not se.any():
        return answer.se, _wald_limits(answer, answer.se, critical, True)
    changes = np.array([low.edge, -high.edge]) * (critical / Reference().critical(intervals.alpha))
    limits = np.where(np.isfinite(here), answer.value, 0) + changes
    return se, np.where(np.isnan(here), np.nan, np.clip(limits, answer.low, answer.high))


def extremes(function: OfParams, here: Array, points: Iterable[Array]) -> Array:
    """Each cell's least and greatest value, here and at some points."""
    found = np.array([here, here])
    for point in points:
        with suppress(NoAnswerError, UnknownRow, SeveralClasses):
            there = function(point)
            found = np.array([np.fmin(found[0], there), np.fmax(found[1], there)])
    return found


def widened(value: Array, limits: Array, reach: Array) -> Array:
    """Add, in squares, how far below and above its value the boundary lets each cell go."""
    wider = value + np.hypot(limits - value, reach) * np.array([[-1], [1]])
    return np.where(reach > 0, wider, limits)


def _reach(fit: Fit, function: OfParams, here: Array, alpha: float) -> tuple[Array, Array]:
    points, stretch = profile_limits(fit, alpha)
    ends = extremes(function, here, points)
    return np.where(ends == here, 0, np.abs(ends - here)) * stretch, ends


def _pvalue(reference: Reference, value: Array, se: Array, reach: Array) -> Array:
    """The level at which the interval of a difference just touches zero. ``reach`` is towards zero."""
    pvalue = reference.pvalue(value / np.where(se > ROUNDING, se, np.nan))
    cells = np.flatnonzero(reach > ROUNDING)
    if len(cells):
        per_fall = reach[cells] / allowed_fall(reference.critical(ALPHA))
        low, high = np.zeros(len(cells)), np.full(len(cells), 40.0)
        for _ in range(50):
            critical = (low + high) / 2
            fall = -np.log(2) - special.log_ndtr(-critical)
            short = np.hypot(critical * se[cells], per_fall * fall) < np.abs(value[cells])
            low, high = np.where(short, critical, low), np.where(short, high, critical)
        pvalue[cells] = np.where(np.isfinite(value[cells] + se[cells]), reference.pvalue(low), np.nan)
    return np.asarray(pvalue)


def tabulate(fit: Fit, answer: Answer, intervals: Intervals, tested: bool = False) -> Table:
    """The columns estimate, se, lower and upper, and for a difference also pvalue."""
    estimate, function = fit.estimate, answer.function
    answer = replace(answer, value=np.clip(answer.value, answer.low, answer.high))
    value, reach = answer.value, np.zeros((2, len(answer.value)))
    if estimate.details.get("fixed") or not (intervals.wanted or estimate.flat.size):
        se, limits = np.full(len(value), np.nan), np.full((2, len(value)), np.nan)
    elif intervals.method == "simulation":
        se, limits = _simulated(fit, answer, intervals)
    else:
        se = _delta_se(function, estimate, len(value)) if answer.se is None else answer.se
        limits = _wald_limits(answer, se, fit.reference.critical(intervals.alpha), not tested)
    if answer.size is not None and not estimate.details.get("fixed"):
        unseen = -np.expm1(-allowed_fall(fit.reference.critical(intervals.alpha)) / answer.size)
        limits = np.array(
            [np.where(value == 1, 1 - unseen, limits[0]), np.where(value == 0, unseen, limits[1])]
        )
    elif estimate.flat.size:
        here = function(estimate.point)
        moved = function(estimate.point + estimate.flat @ np.cos(np.arange(estimate.flat.shape[1])))
        undetermined = (
            np.abs(moved - here)
            > np.maximum(_STILL_BY_SE * np.nan_to_num(se), _STILL_BY_VALUE * np.abs(here)) + ROUNDING
        )
        at_bound = (np.abs(value - answer.low) < ZERO) | (np.abs(answer.high - value) < LAST_DIGITS)
        on_boundary = at_bound & (function(estimate.point - _HUNDREDFOLD * estimate.drift) != here)
        value, se = np.where(on_boundary & (np.abs(value) < ZERO), 0, value), np.where(on_boundary, 0, se)
        if intervals.wanted and estimate.drift.any():
            reach, ends = _reach(fit, function, here, intervals.alpha)
            limits = np.where(
                np.isinf(here), ends, widened(value, np.where(on_boundary, value, limits), reach)
            )
            # A cell that no way back has moved could be anything, for all that is known.
            unbounded = on_boundary & (reach.max(axis=0) < _UNMOVED)
            bounds = np.array(np.broadcast_arrays(answer.low, answer.high, value)[:2])
            limits = np.where(unbounded, bounds, np.clip(limits, *bounds))
            if tested and intervals.alpha != ALPHA:
                reach = _reach(fit, function, here, ALPHA)[0]
        value = np.where(undetermined & estimate.converged, np.nan, value)
        se, limits = (
            np.where(undetermined, np.nan, se),
            np.where(undetermined | np.isnan(value), np.nan, limits),
        )
    columns = {"estimate": value, "se": se, "lower": limits[0], "upper": limits[1]}
    if tested:
        columns["pvalue"] = _pvalue(fit.reference, value, se, np.where(value > 0, reach[0], reach[1]))
    return Table(columns, answer.index, copy=False)


def at_level(table: Table, reference: Reference, alpha: float, low: Any, high: Any) -> Table:
    """A table that was kept without its data, at another level."""
    if alpha == ALPHA:
        return Table(table.copy())
    value, se = table["estimate"].to_numpy(), table["se"].to_numpy()
    answer = Answer(table.index, value, lambda _: value, low, high)
    before, after = reference.critical(ALPHA), reference.critical(alpha)
    with np.errstate(all="ignore"):
        kept, plain = (
            table[["lower", "upper"]].to_numpy().T - value,
            _wald_limits(answer, se, before, True) - value,
        )
        reach = np.sqrt(np.maximum(kept**2 - plain**2, 0)) * allowed_fall(after) / allowed_fall(before)
        limits = np.clip(widened(value, _wald_limits(answer, se, after, True), reach), low, high)
    return Table(table.assign(lower=limits[0], upper=limits[1]))


def kept_table(fit: Fit, name: str, intervals: Intervals, low: Any = 0.0, high: Any = 1.0) -> Table | None:
    """A table, of cells between two bounds, that was computed before the data were removed."""
    if fit.problem.has_data or name not in fit.record["tables"] or intervals.method != "delta":
        return None
    table = Table(frame_from(fit.record["tables"][name]))
    return Table.at_any_level(lambda one: at_level(table, fit.reference, one.alpha, low, high), intervals)
