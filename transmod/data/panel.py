"""Rows sorted by group and step, and the lookups that lags need."""

from collections.abc import Hashable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Protocol

import numpy as np
import pandas as pd

from transmod.data import columns
from transmod.data.clock import Clock, count_steps, parse_times, row_clock, sort_key
from transmod.data.columns import Column, take
from transmod.support.arrays import Array, changes, latest, ranges, run_starts
from transmod.support.checks import check_limit
from transmod.support.tolerances import ROUNDING


class Filler(Protocol):
    """Knows what columns do at the steps where nothing was observed."""

    def is_constant(self, name: Hashable) -> bool: ...

    def at(self, panel: "Panel", name: Hashable, values: Column, group: Array, step: Array) -> Column: ...


@dataclass(eq=False)
class Panel:
    """The caller's rows in (group, step) order, and possibly rows for steps that are absent."""

    frame: pd.DataFrame
    groups: Hashable | None
    time: Hashable | None
    labels: pd.Index
    """The name of each group."""
    source: Array
    """Each row's position in ``frame``, or -1 for an absent step."""
    group: Array
    step: Array
    clock: Clock
    blank: Array | None = None
    """Rows with nothing observed. They take the values that ``filler`` knows."""
    filler: Filler | None = None
    _columns: dict[Hashable, Column] = field(default_factory=dict)

    @classmethod
    def from_frame(
        cls,
        frame: pd.DataFrame,
        groups: Hashable | None = None,
        time: Hashable | None = None,
        step: Any = None,
        tolerance: Any = None,
        rule: dict[str, Any] | None = None,
    ) -> "Panel":
        """Sort and count steps. ``rule`` is the clock of an earlier panel, which this one follows."""
        ids = None if groups is None else columns.clean(columns.read(frame, groups))
        times = None if time is None else parse_times(time, columns.clean(columns.read(frame, time)))
        source = _rows_with_keys(frame, {groups: ids, time: times})
        if len(source) < len(frame):
            ids, times = (None if keys is None else take(keys, source) for keys in (ids, times))
        group, labels = _group_codes(groups, ids, len(source))
        if (
            rule is None
            and isinstance(ids, pd.Categorical)
            and columns.read(frame, groups).dtype != "category"
        ):
            columns.check_no_missing_mark(
                groups, labels.tolist(), "make the column a Categorical if it is an id"
            )
        order = _sorting(group, None if times is None else sort_key(times))
        if order is not None:
            source, group = source[order], group[order]
            times = None if times is None else take(times, order)
        starts = run_starts(group)
        by_row = times is None or (isinstance(step, str) and step == "row")
        steps = ranges(np.zeros_like(starts[1:]), np.diff(starts)) if by_row else group
        panel = cls(frame, groups, time, labels, source, group, steps, row_clock(starts, times))
        panel.starts = starts
        if times is None:
            if tolerance is not None or not (step is None or (isinstance(step, str) and step == "row")):
                raise ValueError("step and tolerance need time=, the column that holds each row's time.")
            return panel
        panel._columns[time] = times
        panel._check_unique(sort_key(times))
        if not by_row:
            panel.step, panel.clock = count_steps(time, times, starts, step, tolerance, rule, panel.describe)
            if tolerance is not None or panel.clock.rule["unit"] != "number" or times.dtype.kind == "f":
                panel._check_unique(panel.step)
            if panel.clock.rule.get("phase") is not None:
                panel._columns[time] = panel.clock.times(group, panel.step)
        return panel

    def with_frame(self, frame: pd.DataFrame) -> "Panel":
        """The same rows, of a frame that has further columns."""
        return replace(self, frame=frame, _columns=dict(self._columns))

    def _check_unique(self, keys: Array) -> None:
        repeated = (keys[1:] == keys[:-1]) & (self.group[1:] == self.group[:-1])
        if repeated.any():
            hint = "" if self.groups is not None else " If the data hold several subjects, give groups=."
            raise ValueError(
                f"Duplicate rows for one step: {self.describe(int(np.argmax(repeated)))} occurs more than "
                f"once ({repeated.sum():,} duplicates in all). Drop or merge them, or correct the id.{hint}"
            )

    def __len__(self) -> int:
        return len(self.group)

    @cached_property
    def starts(self) -> Array:
        """The first row of each group, followed by the number of rows."""
        return run_starts(self.group)

    @cached_property
    def position(self) -> Array:
        """An increasing number for each (group, step), which differs by one between successive steps."""
        spans = self.step[self.starts[1:] - 1] + 1
        positions: Array = (np.cumsum(spans) - spans)[self.group] + self.step
        return positions

    @cached_property
    def in_place(self) -> bool:
        return len(self) == len(self.frame) and np.array_equal(self.source, np.arange(len(self)))

    def earlier(self, lag: int) -> Array:
        """The row ``lag`` steps before each row in the same group, or -1."""
        rows = np.arange(-lag, len(self) - lag)
        if (self.step[self.starts[1:] - 1] + 1).sum() > len(self):
            wanted = self.position - lag
            rows = np.maximum(rows, 0) if lag == 1 else np.searchsorted(self.position, wanted)
            rows[self.position[rows] != wanted] = -1
        rows[self.step < lag] = -1
        return rows

    def column(self, name: Hashable) -> Column:
        """A clean column in panel order."""
        if name not in self._columns:
            values = columns.clean(columns.read(self.frame, name))
            values = values if self.in_place else take(values, self.source)
            self._columns[name] = values if self.blank is None else self._filled_in(name, values)
        return self._columns[name]

    def observed(self, name: Hashable) -> Column:
        """A column with nothing filled in, as outcomes need."""
        if self.blank is None:
            return self.column(name)
        return take(columns.clean(columns.read(self.frame, name)), self.source)

    def recorded(self, name: Hashable) -> Array:
        """Mark the rows in which a missing value of a column is the caller's own, and no unseen step."""
        if self.blank is None or (self.filler is not None and self.filler.is_constant(name)):
            return np.ones(len(self), dtype=bool)
        return ~self.blank

    def _filled_in(self, name: Hashable, values: Column) -> Column:
        rows = np.flatnonzero(self.blank & columns.is_missing(values))
        if len(rows) == 0 or self.filler is None:
            return values
        return _with_rows(values, rows, self.filler.at(self, name, values, self.group[rows], self.step[rows]))

    def find(self, group: Array, step: Array) -> Array:
        """The row of each (group, step), or -1."""
        heads, lasts = self.starts[group], self.starts[group + 1] - 1
        wanted = self.position[heads] - self.step[heads] + step
        rows = np.clip(np.searchsorted(self.position, wanted), heads, lasts)
        return np.where(self.position[rows] == wanted, rows, -1)

    def times_at(self, group: Array, step: Array) -> Column:
        """The time of any steps: that of the row if there is one, and missing if the clock cannot tell."""
        if self.time is None:
            return step
        rows = self.find(group, step)
        absent = np.flatnonzero(rows < 0)
        times = self.times().take(np.maximum(rows, 0))
        return (
            _with_rows(times, absent, self.clock.times(group[absent], step[absent])) if len(absent) else times
        )

    def varying(self, values: Column, rows: Array) -> Array:
        """Mark those of some rows that differ from the one before in their group."""
        keys = sort_key(take(values, rows))
        differs = changes(keys)
        if keys.dtype.kind == "f":  # A value such as age - t is constant only up to rounding.
            differs[1:] &= ~(np.abs(np.diff(keys)) < ROUNDING * np.abs(keys[1:]))
        return np.asarray(differs & ~changes(self.group[rows]))

    def by_group(self, name: Hashable, rows: Array, rule: str) -> Column:
        """One value for each group, from a column that ``rule`` says is constant and present in ``rows``."""
        values = self.column(name)
        wrong = columns.is_missing(take(values, rows))
        if wrong.any():
            raise ValueError(
                f"Column {name!r} is missing at {self.describe(rows[np.argmax(wrong)])}: {rule}."
            )
        wrong = self.varying(values, rows)
        if wrong.any():
            where = self.describe(rows[np.argmax(wrong)])
            raise ValueError(f"Column {name!r} varies within a group, at {where}: {rule}.")
        examples = np.full(len(self.labels), -1)
        examples[self.group[rows]] = rows
        return take(values, examples)

    def before_first(self, marks: Array) -> Array:
        """Mark the rows that come before their group's first marked row."""
        return np.asarray(latest(marks) < self.starts[self.group])

    def up_to_last(self, marks: Array) -> Array:
        """Mark the rows at or before their group's last marked row."""
        return np.asarray(latest(marks[::-1])[::-1] >= len(self) - self.starts[self.group + 1])

    def absent_steps(self) -> Array:
        """How many steps are absent just before each row."""
        absent: Array = np.diff(self.step, prepend=-1) - 1
        absent[self.starts[:-1]] = self.step[self.starts[:-1]]
        return absent

    def filled(self, before: Array, blank: Array, filler: Filler) -> "Panel":
        """Add rows for the ``before[i]`` steps that precede row i."""
        counts = before + 1
        if counts.sum() - len(self) > 10**6:
            remedy = f"Check for a stray time at {self.describe(int(np.argmax(before)))}, or split the group."
            check_limit("unobserved steps", counts.sum() - len(self), remedy)
        step = ranges(self.step - before, counts)
        group, given = np.repeat(self.group, counts), step == np.repeat(self.step, counts)
        return replace(
            self,
            source=np.where(given, np.repeat(self.source, counts), -1),
            group=group,
            step=step,
            blank=~given | np.repeat(blank, counts),
            filler=filler,
            _columns={} if self.time is None else {self.time: self.times_at(group, step)},
        )

    def times(self) -> Column:
        """Each row's time, or its step where there is no time column."""
        return self.step if self.time is None else self.column(self.time)

    def describe(self, row: int) -> str:
        """Name a row for an error message."""
        who = (
            "" if self.groups is None else f"{self.groups} {columns.plain(self.labels[self.group[row]])!r}, "
        )
        if self.time is None:
            return f"{who}row {columns.plain(self.frame.index[self.source[row]])!r}"
        return f"{who}{self.time} {columns.plain(self.times()[row])}"

    def to_caller(self, values: Array, rows: Array | None = None) -> Array:
        """Put values for the panel's ``rows`` in the caller's order, with NaN for the other rows."""
        source = self.source if rows is None else self.source[rows]
        if self.in_place and len(source) == len(self):
            return values
        result = np.full((len(self.frame) + 1, *values.shape[1:]), np.nan)
        result[source] = values  # Absent steps land in the spare last row.
        return result[:-1]


def _with_rows(values: Column, rows: Array, new: Column) -> Column:
    """A copy of a column with new values in some rows."""
    places = np.arange(len(values))
    places[rows] = len(values) + np.arange(len(rows))
    return columns.concatenate(values, new).take(places)


def _rows_with_keys(frame: pd.DataFrame, keys: dict[Hashable | None, Column | None]) -> Array:
    """Skip wholly empty rows, and refuse other rows that lack a group or a time."""
    keep = np.ones(len(frame), dtype=bool)
    for name, values in keys.items():
        lacking = np.flatnonzero(values is not None and columns.is_missing(values))
        if len(lacking):
            others = frame.iloc[lacking].drop(columns=[key for key in keys if key in frame.columns])
            has_data = np.zeros(len(lacking), dtype=bool)
            for _, other in others.items():
                has_data |= ~columns.is_missing(columns.clean(other))
            if has_data.any():
                raise ValueError(
                    f"Column {name!r} is missing in {has_data.sum():,} rows that hold data, such as row "
                    f"{columns.plain(others.index[np.argmax(has_data)])!r}. Fill it in, or drop those rows."
                )
            keep[lacking] = False
    if not keep.any():
        raise ValueError("The data have no rows. Check any filter that was applied to them.")
    return np.arange(len(keep)) if keep.all() else np.flatnonzero(keep)


def _group_codes(name: Hashable | None, ids: Column | None, n_rows: int) -> tuple[Array, pd.Index]:
    if ids is None:
        return np.zeros(n_rows, dtype=np.int64), pd.Index([0], name="group")
    if isinstance(ids, np.ndarray) and (ids[1:] >= ids[:-1]).all():
        starts = run_starts(ids)
        codes, labels = np.repeat(np.arange(len(starts) - 1), np.diff(starts)), ids[starts[:-1]]
    else:
        codes, labels = pd.factorize(ids, sort=True)
    if isinstance(labels, pd.Categorical):
        labels = labels.tolist()
        columns.check_spelling(name, labels, "give each group a distinct id", fold_case=False)
    elif labels.dtype.kind == "f" and (np.abs(labels) >= 2**53).any():
        raise ValueError(
            f"Column {name!r} holds ids as floats, such as {np.abs(labels).max():.0f}, which are too large "
            "to stay distinct. Read it as text or as dtype='Int64'."
        )
    elif labels.dtype.kind == "f" and (labels % 1 == 0).all():
        labels = labels.astype(np.int64)
    return codes.astype(np.int64, copy=False), pd.Index(labels, name=name, tupleize_cols=False)


def _sorting(group: Array, keys: Array | None) -> Array | None:
    """The order by group and time, or None if the rows already have it."""
    same = group[1:] == group[:-1]
    if (group[1:] >= group[:-1]).all() and (keys is None or not (same & (keys[1:] < keys[:-1])).any()):
        return None
    if keys is None:
        return np.argsort(group, kind="stable")
    ranks, found = pd.factorize(keys, sort=True)
    return np.argsort(group * len(found) + ranks)
