"""Errors and intervals for any function of the parameters."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
import pandas as pd
from scipy import special

from transmod.arrays import Array
from transmod.checks import check_choice, check_count, check_options
from transmod.estimation.estimate import Estimate
from transmod.inference.tables import Table
from transmod.threads import in_threads

if TYPE_CHECKING:
    from transmod.models.results import PanelResults

OfParams: TypeAlias = Callable[[Array], Array]
ZERO = 1e-25
"""On the boundary, a probability below this is reported as zero."""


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

    def minus(self, other: "Answer") -> "Answer":
        width = self.high - self.low
        return Answer(
            self.index,
            self.value - other.value,
            lambda params: self.function(params) - other.function(params),
            -width,
            width,
        )


@dataclass(frozen=True)
class Intervals:
    """The options of every table of estimates."""

    alpha: float = 0.05
    method: str = "delta"
    n_sim: int = 1000
    rng: Any = None

    @classmethod
    def read(cls, options: Mapping[str, Any]) -> "Intervals":
        check_options(options, ["alpha", "method", "n_sim", "rng", "at", "contrast"])
        found = cls(**options)
        check_choice("method", found.method, ["delta", "simulation"])
        check_count("n_sim", found.n_sim, 2)
        check_alpha(found.alpha)
        return found


def check_alpha(alpha: float) -> None:
    if not 0 < alpha < 1:
        raise ValueError(f"alpha must be between 0 and 1, such as 0.05 for a 95% interval, not {alpha!r}.")


def _delta_se(function: OfParams, estimate: Estimate, size: int) -> Array:
    """By central differences. Long answers take forward ones, for half the work."""
    variance, step = np.zeros(size), 1e-3 if size < 5_000 else 1e-4
    here = None if size < 5_000 else function(estimate.point)
    for column in step * estimate.root.T:
        up = function(estimate.point + column)
        variance += ((up - function(estimate.point - column)) / 2 if here is None else up - here) ** 2
    return np.sqrt(variance) / step


def _wald_limits(answer: Answer, se: Array, z: float, transform: bool) -> tuple[Array, Array]:
    """On the logit scale between two bounds, and on the log scale above one."""
    limits = np.empty((2, len(se)))
    columns = np.broadcast_arrays(answer.value, answer.low, answer.high, z * se)

    def fill(start: int) -> None:
        value, low, high, margin = (column[start : start + 32_768] for column in columns)
        room, share = value - low, (value - low) / (high - low)
        inside = transform & (room > 0) & (room < np.inf) & (value < high)
        found = np.array([value - margin, value + margin])
        if inside.any():
            odds = np.exp(margin / (room * (1 - share)))
            np.copyto(found, low + room / (share + (1 - share) * np.array([odds, 1 / odds])), where=inside)
        limits[:, start : start + 32_768] = np.clip(found, [low, value], [value, high])

    in_threads(fill, range(0, len(se), 32_768))
    return limits[0], limits[1]


def tabulate(results: "PanelResults", answer: Answer, intervals: Intervals, tested: bool = False) -> Table:
    """The columns estimate, se, lower and upper, and for a difference also pvalue."""
    estimate, function = results.estimate, answer.function
    answer = replace(answer, value=np.clip(answer.value, answer.low, answer.high))
    value, z = answer.value, -special.ndtri(intervals.alpha / 2)
    if estimate.details.get("fixed"):
        se, lower, upper = np.full((3, len(value)), np.nan)
    elif intervals.method == "simulation":
        rng = np.random.default_rng(0 if intervals.rng is None else intervals.rng)
        points = (
            estimate.point + rng.standard_normal((intervals.n_sim, estimate.root.shape[1])) @ estimate.root.T
        )
        draws = np.array([function(point) for point in points]) + np.nan_to_num(
            value - function(estimate.point), posinf=0, neginf=0
        )
        se = draws.std(axis=0, ddof=1) if answer.se is None or draws.std(axis=0).any() else answer.se
        lower, upper = np.clip(
            np.quantile(draws, [intervals.alpha / 2, 1 - intervals.alpha / 2], axis=0, method="inverted_cdf"),
            answer.low,
            answer.high,
        )
    else:
        se = _delta_se(function, estimate, len(value)) if answer.se is None else answer.se
        lower, upper = _wald_limits(answer, se, z, not tested)
    if estimate.flat.size:
        here = function(estimate.point)
        moved = function(estimate.point + estimate.flat @ np.cos(np.arange(estimate.flat.shape[1])))
        # The flat directions are known to about 1e-5, so a determined answer moves a little too.
        undetermined = (
            np.abs(moved - here) > np.maximum(1e-2 * np.nan_to_num(se), 1e-4 * np.abs(here)) + 1e-12
        )
        value = np.where(undetermined & estimate.converged, np.nan, value)
        se, lower, upper = (np.where(undetermined, np.nan, column) for column in (se, lower, upper))
        # As an estimate nears its bound, the error goes to zero but the interval grows to the whole range.
        at_bound = (np.abs(value - answer.low) < ZERO) | (np.abs(answer.high - value) < 1e-15)
        boundary = at_bound & ~tested & (function(estimate.point - 4.6 * estimate.drift) != here)
        value, se = np.where(boundary & (np.abs(value) < ZERO), 0, value), np.where(boundary, 0, se)
        lower, upper = np.where(boundary, answer.low, lower), np.where(boundary, answer.high, upper)
    table = {"estimate": value, "se": se, "lower": lower, "upper": upper}
    if tested:
        table["pvalue"] = 2 * special.ndtr(-np.abs(value) / np.where(se > 1e-12, se, np.nan))
    return Table(table, answer.index, copy=False)
