"""What a covariate does between and after the rows.

This one rule serves summed gaps, absent steps, simulation, forecasts and every answer over several steps.
"""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import pandas as pd

from transmod.data import columns
from transmod.data.clock import as_numbers, rounded, sort_key
from transmod.data.columns import Column, take
from transmod.data.panel import Panel
from transmod.support.arrays import Array, changes, run_starts
from transmod.support.tolerances import POSITIVE

_MOST_GROUPS = 0.95
"""The share of groups that must keep time. Ages in real files have a few slips, or are capped."""
_MANY_VALUES = 10
_JITTER = 0.75
"""Visits come early or late, so a clock may wander over this share of its advance in one step."""
_EXACT_CLOCK = 1e-7
"""A covariate that strays from a straight line by less than this share of its size keeps time exactly."""


@dataclass(frozen=True)
class Course:
    """One of: ``"constant"`` in each group; a ``"clock"``, which is the group's constant plus a common
    multiple of time; ``"shared"`` by all groups at each time; or each group's ``"own"``."""

    kind: Literal["constant", "clock", "shared", "own"]
    rate: float = 0.0
    """A clock's advance in one step or, with ``by_time``, in one unit of time."""
    by_time: bool = False
    resolution: float = 0.0
    """What a clock that does not keep exact time is rounded to, such as whole years."""
    is_exact: bool = True
    times: Array | None = None
    values: Any = None
    """A shared covariate at each of the ``times``."""

    def describe(self) -> str:
        if self.kind == "clock":
            return "a clock in time" if self.by_time else f"a clock, {self.rate:+.4g} a step"
        return {"constant": "constant", "shared": "the same for all groups", "own": "each group's own"}[
            self.kind
        ]

    def advance(self, elapsed: Array) -> Array:
        """How far a clock moves in some steps or units of time."""
        return self.on_scale(self.rate * elapsed)

    def on_scale(self, values: Array) -> Array:
        return rounded(np.rint(values / self.resolution) * self.resolution if self.resolution else values)

    def ruler(self, panel: Panel, group: Array, step: Array) -> Array:
        """What a clock is a multiple of."""
        return as_numbers(panel.times_at(group, step)) if self.by_time else step.astype(float)

    def shared_at(self, like: Column, times: Array) -> Column:
        """A shared covariate at some times, missing at those that the fit did not see."""
        assert self.times is not None
        place = _place(self.times, times)
        both = columns.concatenate(like[:0], columns.clean(self.values))
        return take(both, place)

    def infer(self, panel: Panel, values: Column, group: Array, step: Array) -> Column:
        """A column at any steps of a panel's groups, from its values in other rows. Missing if unknown."""
        rows = np.flatnonzero(~columns.is_missing(values))
        if self.kind == "constant":
            return take(values, _constant_rows(panel, values, rows)[group])
        if self.kind == "clock" and isinstance(values, np.ndarray):
            offsets = values[rows] - self.rate * self.ruler(panel, panel.group[rows], panel.step[rows])
            if self.is_exact:  # A last row may have the exact age at death, so the first sets the clock.
                firsts = changes(panel.group[rows])
                rows, offsets = rows[firsts], offsets[firsts]
            counts = np.bincount(panel.group[rows], minlength=len(panel.labels))
            means = np.bincount(panel.group[rows], offsets, len(counts)) / np.where(counts, counts, np.nan)
            return self.on_scale(means[group] + self.rate * self.ruler(panel, group, step))
        if self.kind == "shared":
            wanted = as_numbers(panel.times_at(group, step))
            # New data may reach times that the fit did not see.
            times, examples = np.unique(as_numbers(panel.times().take(rows)), return_index=True)
            here = take(values, take_rows(rows[examples], _place(times, wanted)))
            return columns.coalesce(here, self.shared_at(values, wanted))
        return take(values, np.full(len(group), -1))


def take_rows(rows: Array, places: Array) -> Array:
    """``rows[places]``, where -1 stays -1."""
    return np.asarray(np.append(rows, -1)[places])


def _place(times: Array, wanted: Array) -> Array:
    place = np.searchsorted(times, wanted)
    return np.where(np.append(times, np.nan)[place] == wanted, place, -1)


def _constant_rows(panel: Panel, values: Column, rows: Array) -> Array:
    """A row that holds each group's value, or -1 if the group has none or several."""
    examples = np.full(len(panel.labels), -1)
    examples[panel.group[rows]] = rows
    examples[panel.group[rows[panel.varying(values, rows)]]] = -1
    return examples


def learn_course(panel: Panel, name: Hashable, followed: Array) -> Course:
    """From the marked rows, which leave out padding and what follows a death."""
    values = panel.column(name)
    rows = np.flatnonzero(followed & ~columns.is_missing(values))
    if not panel.varying(values, rows).any():
        return Course("constant")
    clock = _as_clock(panel, values[rows].astype(float), rows) if isinstance(values, np.ndarray) else None
    if clock is not None and clock.is_exact:
        return clock
    return _as_shared(panel, values, rows) or clock or Course("own")


def _as_clock(panel: Panel, x: Array, rows: Array) -> Course | None:
    group, step = panel.group[rows], panel.step[rows]
    moves = np.diff(x)[~changes(group)[1:]]
    rising, falling = np.count_nonzero(moves > 0), np.count_nonzero(moves < 0)
    if min(rising, falling) > (1 - _MOST_GROUPS) * len(moves) or not np.isfinite(x).all():
        return None
    if np.isin(x, (x.min(), x.max())).all():  # A switch, such as a treatment that starts.
        return None
    rulers = {False: step.astype(float)}
    if panel.time is not None and not isinstance(panel.times(), pd.Categorical):
        rulers[True] = as_numbers(panel.times().take(rows))
    fits = [_fit_clock(x, ruler, group, step, by_time) for by_time, ruler in rulers.items()]
    # Steps are preferred, since their future is always known.
    error, clock = min(fits, key=lambda fit: fit[0] * (2 if fit[1].by_time else 1))
    return clock if np.isfinite(error) else None


def _fit_clock(x: Array, ruler: Array, group: Array, step: Array, by_time: bool) -> tuple[float, Course]:
    """The clock, and how far most groups stray from it: zero if they do not, and infinite if too far."""
    starts = run_starts(group)
    heads, lengths = starts[:-1], np.diff(starts)
    lasts, n_values = starts[1:] - 1, len(pd.unique(x))
    is_capped = x[lasts] == x.max()
    several, within = lengths > 1, ~changes(group)[1:]
    x, ruler = x - np.repeat(x[heads], lengths), ruler - np.repeat(ruler[heads], lengths)

    def wander(rate: float, share: float = _MOST_GROUPS) -> float:
        residuals = x - rate * ruler
        ranges = np.maximum.reduceat(residuals, heads) - np.minimum.reduceat(residuals, heads)
        return float(np.quantile(ranges[several], share, method="higher"))

    def stalls(rate: float, resolution: float) -> bool:
        """Time stops for nobody below a cap, but an exposure does."""
        behind = x[lasts] / rate < 0.5 * ruler[lasts] - resolution / abs(rate)
        return bool(np.mean(behind & ~is_capped) > 0.005 + 1 / len(heads))

    typical = float(np.median(np.diff(x)[within] / np.diff(ruler)[within]))
    if typical and wander(typical) < _EXACT_CLOCK * np.abs(x).max():
        return np.inf if stalls(typical, 0) else 0.0, Course("clock", float(f"{typical:.12g}"), by_time)
    centred = ruler - np.repeat(np.add.reduceat(ruler, heads) / lengths, lengths)
    rate = float((centred * x).sum() / (centred**2).sum())
    resolution = next((unit for unit in (1, 0.1, 0.01) if np.allclose(x, np.rint(x / unit) * unit)), 0.0)
    if resolution == 1 and rate > 0 and not by_time:  # Birthdays come once in a whole number of steps.
        whole = round(rate) if rate > 0.75 else 1 / round(1 / rate)
        rate = whole if abs(whole / rate - 1) < 0.04 else rate
    one_step = abs(rate) * np.median(np.diff(ruler)[within] / np.diff(step)[within])
    ticks = abs(rate) * np.median(ruler[lasts][several]) / (resolution or POSITIVE)
    slack = _JITTER * one_step + resolution
    # A rare count never strays far either. But it has few values, and in some groups ticks twice too soon.
    is_clear = ticks > 1.9 or (ticks > 0.2 and n_values >= _MANY_VALUES and wander(rate, 0.995) <= slack)
    keeps_time = is_clear and wander(rate) <= slack and not stalls(rate, resolution)
    clock = Course("clock", float(rate), by_time, float(resolution), is_exact=False)
    return wander(rate) if keeps_time else np.inf, clock


def _as_shared(panel: Panel, values: Column, rows: Array) -> Course | None:
    codes, times = pd.factorize(as_numbers(panel.times().take(rows)), sort=True)
    examples = np.zeros(len(times), dtype=int)
    examples[codes] = rows
    keys = sort_key(values)
    # Where groups seldom meet at one time, their agreement is no evidence.
    if len(times) > 0.75 * len(rows) or (keys[rows] != keys[examples[codes]]).any():
        return None
    table = values.take(examples)
    return Course("shared", times=times, values=table if isinstance(table, np.ndarray) else table.tolist())


@dataclass(frozen=True)
class Courses:
    """Fills in the steps at which nothing was observed. A column without a course, such as a weight, is
    filled in if it is constant in every group."""

    known: Mapping[Any, Course]

    def is_constant(self, name: Hashable) -> bool:
        return name in self.known and self.known[name].kind == "constant"

    def at(self, panel: Panel, name: Hashable, values: Column, group: Array, step: Array) -> Column:
        course = self.known.get(name)
        if course is None:
            varies = panel.varying(values, np.flatnonzero(~columns.is_missing(values))).any()
            course = Course("own" if varies else "constant")
        return course.infer(panel, values, group, step)
