"""Map times to whole steps of the chain, and steps back to times."""

import re
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
from pandas.tseries.frequencies import to_offset

from transmod.arrays import Array
from transmod.checks import check_limit, nearest
from transmod.data.columns import Column, clean, take, used_levels

_DAY = 86_400 * 10**9
_ISO_DATE = re.compile(r"\s*\d{4}(-\d\d|[-/]\d\d[-/]\d\d([T ].*)?)\s*")
_MONTHS = {
    pd.offsets.MonthBegin: 1,
    pd.offsets.MonthEnd: 1,
    pd.offsets.QuarterBegin: 3,
    pd.offsets.QuarterEnd: 3,
    pd.offsets.YearBegin: 12,
    pd.offsets.YearEnd: 12,
}


@dataclass
class Ruler:
    """Times as numbers in one unit, with the way back."""

    unit: str
    ticks: Array
    times: Callable[[Array], Column]
    size: Any = None
    """The length of a step in this unit, if the caller gave one."""


@dataclass
class Clock:
    """The time of any step of any group."""

    ruler: Ruler
    origins: Array
    rule: dict[str, Any]
    """Plain data from which new rows get the same steps."""

    def times(self, group: Array, step: Array) -> Column:
        return self.ruler.times(self.origins[group] + step * self.rule["size"])


def parse_times(name: Hashable, column: Column) -> Column:
    """Read text as numbers or ISO dates, and refuse labels that have no clear order."""
    if isinstance(column, np.ndarray):
        if np.isinf(column).any():
            raise ValueError(f"Column {name!r} has an infinite time. Correct or drop that row.")
        return _rounded(column)
    if not isinstance(column, pd.Categorical):
        return column
    labels = pd.Series(used_levels(column), dtype=object)
    text = any(isinstance(label, str | pd.Interval) for label in labels)
    if text and column.ordered:
        return column
    if not text:
        values = clean(labels.infer_objects())
    elif all(_ISO_DATE.fullmatch(str(label)) for label in labels):
        text_times = labels.astype(str).str.strip()
        wall = text_times.str.replace(r"(?<=:\d\d)[+-].*", "", regex=True)
        values = pd.to_datetime(wall, format="ISO8601", errors="coerce", utc=True).dt.tz_localize(None).array
        # Visits at one time of day are whole days apart, even across a clock change.
        if not wall.equals(text_times) and len(pd.unique(values.time)) > 1:
            values = pd.to_datetime(text_times, format="ISO8601", errors="coerce", utc=True).array
    else:
        values = pd.to_numeric(labels, errors="coerce").to_numpy()
    if pd.isna(values).any() or isinstance(values, pd.Categorical):
        raise ValueError(
            f"Column {name!r} has time labels with no clear order, such as "
            f"{labels[np.argmax(pd.isna(values))]!r}. Convert them to numbers, to dates with "
            "pd.to_datetime(..., format=...), or to an ordered Categorical."
        )
    return parse_times(name, take(values, column.remove_unused_categories().codes.astype(np.intp)))


def _rounded(times: Array) -> Array:
    """Make 0.1 + 0.2 the same time as 0.3."""
    if times.dtype.kind != "f":
        return times
    largest = np.nanmax(np.abs(times), initial=1e-300)
    return times if largest > 1e12 else np.round(times, min(12 - int(np.log10(largest)), 300))


def sort_key(times: Column) -> Array:
    """Numbers in the order of the times."""
    if isinstance(times, pd.Categorical):
        return np.asarray(times.codes, dtype=np.int64)
    return times if isinstance(times, np.ndarray) else np.asarray(pd.Index(times).asi8)


def count_steps(
    name: Hashable,
    times: Column,
    starts: Array,
    step: Any,
    tolerance: Any,
    rule: dict[str, Any] | None,
    describe: Callable[[int], str],
) -> tuple[Array, Clock]:
    """Each row's step within its group, for times that are sorted within groups."""
    rule = rule or {}
    ruler = _ruler(name, times, step, rule)
    lengths = np.diff(starts)
    origins = ruler.ticks[starts[:-1]]
    size = ruler.size or rule.get("size")
    if tolerance is not None and ruler.size is None:
        raise ValueError("tolerance needs step=, the spacing of the grid that times are snapped to.")
    size = size or _infer_size(name, ruler, starts)
    slack = _slack(ruler, size, tolerance)
    if tolerance is not None:
        origins = origins + _phase(ruler.ticks - np.repeat(origins, lengths), starts, size)
    elapsed = ruler.ticks - np.repeat(origins, lengths)
    longest = int(np.argmax(elapsed))
    if elapsed[longest] > 1e6 * size:
        remedy = f"Check {describe(longest)} for a stray time, or choose a longer step=."
        check_limit("steps in a group", elapsed[longest] / size, remedy)
    steps = elapsed
    if size != 1 or elapsed.dtype.kind == "f":
        steps = np.rint(elapsed / size).astype(np.int64)
        off = np.abs(elapsed - steps * size) > slack
        if off.any():
            raise ValueError(
                f"Column {name!r} is off the grid of steps at {describe(int(np.argmax(off)))}. Correct or "
                'drop that row, give a wider tolerance= to snap it, or use step="wave" or "row".'
            )
    waves = {"waves": np.unique(sort_key(times)).tolist()} if ruler.unit == "wave" else {}
    return steps, Clock(ruler, origins, {"unit": ruler.unit, "size": np.asarray(size).item(), **waves})


def _slack(ruler: Ruler, size: Any, tolerance: Any) -> float:
    if tolerance is None:
        return 1e-3 * float(size) if ruler.ticks.dtype.kind == "f" or isinstance(size, float) else 0.0
    timed = ruler.unit in ("wall", "elapsed")
    if timed == isinstance(tolerance, Real) or ruler.unit not in ("wall", "elapsed", "number"):
        raise ValueError("tolerance must be a number for numeric times, or a duration such as '5min'.")
    slack = float(pd.Timedelta(tolerance).value if timed else tolerance)
    if not 0 <= slack < size / 2:
        raise ValueError(f"tolerance must be under half a step, not {tolerance!r}.")
    return slack * (1 + 1e-9)


def _phase(elapsed: Array, starts: Array, size: Any) -> Array:
    """Centre each group's grid among its jittered times, since its first time is jittered too."""
    offsets = elapsed - np.rint(elapsed / size) * size
    middle = (np.minimum.reduceat(offsets, starts[:-1]) + np.maximum.reduceat(offsets, starts[:-1])) / 2
    return np.asarray(middle, dtype=np.int64 if size > 1e6 and elapsed.dtype.kind == "i" else float)


def _infer_size(name: Hashable, ruler: Ruler, starts: Array) -> Any:
    longest = np.argmax(np.diff(starts))
    if starts[longest + 1] - starts[longest] == 1:
        return 1
    gaps = np.diff(ruler.ticks)
    gaps[starts[1:-1] - 1] = gaps[starts[longest]]
    if gaps.min() == gaps.max():
        return gaps[0]
    gaps = np.delete(gaps, starts[1:-1] - 1)
    seen = np.sort(pd.unique(gaps))
    if gaps.dtype.kind == "f":
        # Averaging over the shortest gaps undoes the rounding of times such as 2001 + 1 / 12.
        shortest = gaps[gaps < 1.002 * seen[0]].mean()
        ratios = (seen / shortest)[:, None] * np.arange(1, 13)
        whole = (np.abs(ratios - np.rint(ratios)) < 2e-3).all(axis=0)
        size = shortest / (np.argmax(whole) + 1) if whole.any() else np.nan
    else:
        size = np.gcd.reduce(seen)
    if np.mean(np.abs(gaps - size) <= 2e-3 * size) >= 0.9:
        return size
    occupied = np.floor((pd.unique(ruler.ticks) - ruler.ticks.min()) / size + 0.01)
    if len(np.unique(occupied)) == occupied.max() + 1:
        return size
    timed = ruler.unit in ("wall", "elapsed")
    shown = ", ".join(
        str(pd.Timedelta(gap)).removeprefix("0 days ") if timed else f"{gap:g}" for gap in seen[:8]
    )
    raise ValueError(
        f"The step of column {name!r} is ambiguous: times within groups differ by {shown}"
        f"{', ...' if len(seen) > 8 else ''}{' months' if ruler.unit == 'month' else ''}. Give step= a "
        "number or pandas offset (longer differences are then missed visits; tolerance= snaps jitter), "
        '"wave" (the next time that occurs anywhere in the data) or "row" (the group\'s next row).'
    )


def _ruler(name: Hashable, times: Column, step: Any, rule: dict[str, Any]) -> Ruler:
    if isinstance(step, str) and step == "wave":
        keys = sort_key(times)
        waves = np.union1d(keys, np.array(rule.get("waves", []), dtype=keys.dtype))
        ticks = np.searchsorted(waves, keys)
        examples = np.full(len(waves) + 1, -1)
        examples[ticks] = np.arange(len(ticks))
        return Ruler("wave", ticks, lambda at: take(times, examples[np.minimum(at, len(waves))]), 1)
    if isinstance(times, np.ndarray | pd.Categorical) or isinstance(times.dtype, pd.PeriodDtype):
        return _counting_ruler(name, times, step)
    index = pd.Index(times).as_unit("ns")
    offset = None if step is None else _as_offset(name, step)
    if isinstance(index, pd.TimedeltaIndex):
        size = None if offset is None else offset.nanos
        return Ruler("elapsed", index.asi8, lambda at: pd.to_timedelta(at, unit="ns").array, size)
    return _date_ruler(name, index, offset, rule.get("unit"))


def _counting_ruler(name: Hashable, times: Column, step: Any) -> Ruler:
    periods = isinstance(times.dtype, pd.PeriodDtype)
    if periods and step is not None and not isinstance(step, Real):
        first = times[0]
        later = first.start_time + _as_offset(name, step)
        step = max(pd.Period(later, first.freq).ordinal - first.ordinal, 1)
    if step is not None and not (isinstance(step, Real) and 0 < float(step) < np.inf):
        hint = nearest(step, ["wave", "row"]) if isinstance(step, str) else ""
        raise ValueError(f'step for column {name!r} must be a positive number, "wave" or "row". {hint}')
    ticks = sort_key(times)
    if periods:
        return Ruler(
            "period", ticks, lambda at: pd.PeriodIndex.from_ordinals(at, freq=times.freq).array, step
        )
    if isinstance(times, pd.Categorical):
        n_levels = len(times.categories)

        def labels(at: Array) -> Column:
            return pd.Categorical.from_codes(np.where(at < n_levels, at, -1), dtype=times.dtype)

        return Ruler("category", ticks, labels, step)
    return Ruler("number", ticks.astype(np.int64) if ticks.dtype.kind == "u" else ticks, _rounded, step)


def _as_offset(name: Hashable, step: Any) -> Any:
    try:
        offset = to_offset(step)
    except (ValueError, TypeError):
        offset = None
    if offset is None or offset.n <= 0:
        raise ValueError(
            f'step for the dates in {name!r} must be a pandas offset such as "7D", "MS" or "2h", or '
            f'"wave" or "row", not {step!r}.'
        )
    if type(offset) is pd.DateOffset and not {"months", "years"} & set(offset.kwds):
        return to_offset(pd.Timedelta(**offset.kwds) * offset.n)
    return offset


def _date_ruler(name: Hashable, index: pd.DatetimeIndex, offset: Any, unit: str | None) -> Ruler:
    """Count in calendar months, on the wall clock (so a 23-hour day is a day), or in elapsed time."""
    wall = index.tz_localize(None)
    size = None
    if offset is None and unit is None:
        daily = np.ptp(wall.asi8 % _DAY) == 0
        monthly = daily and (wall.day.nunique() == 1 or wall.is_month_end.all())
        unit = "month" if monthly else "wall" if daily else "elapsed"
        if unit == "elapsed" and np.gcd.reduce(wall.asi8 - wall.asi8[0]) > np.gcd.reduce(
            index.asi8 - index.asi8[0]
        ):
            unit = "wall"
    elif type(offset) in _MONTHS:
        unit, size = "month", offset.n * _MONTHS[type(offset)]
    elif type(offset) is pd.DateOffset:
        unit, size = "month", offset.n * (offset.kwds.get("months", 0) + 12 * offset.kwds.get("years", 0))
    elif isinstance(offset, pd.offsets.Week | pd.offsets.Day):
        unit, size = "wall", offset.n * _DAY * (7 if isinstance(offset, pd.offsets.Week) else 1)
    elif isinstance(offset, pd.offsets.Tick):
        unit, size = "elapsed", offset.nanos
    elif offset is not None:
        return _calendar_ruler(name, index, offset)

    def zoned(naive: pd.DatetimeIndex) -> Column:
        return naive.tz_localize(
            index.tz, ambiguous=np.ones(len(naive), bool), nonexistent="shift_forward"
        ).array

    def months(at: Array) -> Column:
        first = pd.DatetimeIndex((at - 1970 * 12).astype("datetime64[M]")).as_unit("ns")
        day = np.minimum(31 if wall.is_month_end.all() else wall[0].day, first.days_in_month)
        return zoned(first + pd.to_timedelta(day - 1, unit="D") + (wall[0] - wall[0].normalize()))

    if unit == "month":
        return Ruler(unit, np.asarray(wall.year * 12 + wall.month - 1, dtype=np.int64), months, size)
    if unit == "wall":
        return Ruler(unit, wall.asi8, lambda at: zoned(pd.to_datetime(at, unit="ns")), size)
    return Ruler(
        "elapsed",
        index.asi8,
        lambda at: pd.to_datetime(at, unit="ns", utc=True).tz_convert(index.tz).array,
        size,
    )


def _calendar_ruler(name: Hashable, index: pd.DatetimeIndex, offset: Any) -> Ruler:
    """Steps of uneven length, such as business days."""
    ticks = pd.date_range(index.min(), index.max(), freq=offset).as_unit("ns").get_indexer(index)
    if ticks.min() < 0:
        raise ValueError(f"Column {name!r} has the time {index[np.argmin(ticks)]}, which is not on {offset}.")

    def times(at: Array) -> Column:
        return pd.date_range(index.min(), periods=at.max(initial=0) + 1, freq=offset)[at].array

    return Ruler("calendar", ticks, times, 1)


def row_clock(starts: Array, times: Column | None) -> Clock:
    """For steps that count a group's rows. Past its last row a group's time is unknown."""
    lengths, rule, stride = np.diff(starts), {"unit": "row", "size": 1}, 2**32
    if times is None:
        return Clock(Ruler("row", starts[:0], lambda at: at), 0 * lengths, rule)

    def labels(at: Array) -> Column:
        group, step = np.divmod(at, stride)
        return take(times, np.where(step < lengths[group], starts[group] + step, -1))

    return Clock(Ruler("row", starts[:0], labels), np.arange(len(lengths)) * stride, rule)
