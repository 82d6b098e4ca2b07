"""Map times to whole steps of the chain, and steps back to times."""

import re
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from datetime import timedelta
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
from pandas.tseries.frequencies import to_offset

from transmod.data.columns import Column, clean, take, used_levels
from transmod.support.arrays import Array
from transmod.support.checks import check_limit, nearest
from transmod.support.tolerances import NEGLIGIBLE, POSITIVE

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
_DURATIONS = {"weeks", "days", "hours", "minutes", "seconds", "milliseconds", "microseconds", "nanoseconds"}
_ROLLOVERS = {10: [2, 4], 100: [12, 28, 29, 30, 31, 52, 53], 1_000: [365, 366]}
"""The last half, quarter, month, week or day that a code of so many digits has before it starts again."""
_CODED_DATES = {
    10: np.arange(1, 5),
    100: np.arange(1, 54),
    10_000: (100 * np.arange(1, 13)[:, None] + np.arange(1, 32)).ravel(),
}
"""What may follow the year: a quarter, a month or week, or a month and day."""
_LEAST_CODED = 1_000
"""Times with fewer than four digits are taken for counts of steps, and never for coded dates."""
_DIGITS = 12
"""Times are rounded this many digits after the leading one of the largest. Whole units are never rounded."""
_MANY_STEPS = 1e6
"""Only a group that spans more steps than this is checked against the limit on their number."""
_OFF_GRID = 1e-3
"""The share of a step by which a rounded time may miss the grid. A gap may miss by twice that."""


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
        return rounded(column)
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


def rounded(times: Array) -> Array:
    """Make 0.1 + 0.2 the same time as 0.3."""
    if times.dtype.kind != "f":
        return times
    largest = np.fmax.reduce(np.abs(times), initial=POSITIVE)
    return times if largest > 10**_DIGITS else np.round(times, min(_DIGITS - int(np.log10(largest)), 300))


def sort_key(times: Column) -> Array:
    """Numbers in the order of the times."""
    if isinstance(times, pd.Categorical):
        return np.asarray(times.codes, dtype=np.int64)
    return times if isinstance(times, np.ndarray) else np.asarray(pd.Index(times).asi8)


def as_numbers(times: Column) -> Array:
    """Times as floats that do not depend on how they are stored, with NaN for the missing."""
    if times.dtype.kind in "mM":
        times = times.as_unit("ns")
    return np.asarray(np.where(pd.isna(times), np.nan, sort_key(times).astype(float)))


def describe_step(rule: dict[str, Any]) -> str:
    """One step of the chain in words."""
    unit, size = rule["unit"], rule["size"]
    if unit in ("wall", "elapsed"):
        return _duration(size)
    if unit == "calendar":
        return str(rule.get("offset", "one offset"))
    return (
        f"{size:g}" if unit == "number" else f"{size:g} {unit}{'s' if size != 1 else ''}".replace("ys", "ies")
    )


def _duration(nanoseconds: float) -> str:
    return (
        str(pd.Timedelta(nanoseconds))
        .removeprefix("0 days ")
        .removesuffix(" 00:00:00")
        .replace("1 days", "1 day", int(nanoseconds < 2 * _DAY))
    )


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
    is_new, rule = rule is None, rule or {}
    ruler = _ruler(name, times, step, rule)
    form = ruler.unit if ruler.unit != "period" else times.freqstr
    if ruler.unit != rule.get("unit", ruler.unit) or form != rule.get("freq", form):
        raise ValueError(
            f"Column {name!r} holds another kind of time than in the fit, which has a step of "
            f"{describe_step(rule)}. Convert it."
        )
    if tolerance is not None and ruler.unit == "month":
        ruler, tolerance = _fractional_months(pd.DatetimeIndex(times), ruler.size), _in_months(tolerance)
    if is_new and ruler.unit == "number":
        _check_not_coded_dates(name, ruler)
    if tolerance is not None and ruler.size is None:
        raise ValueError("tolerance needs step=, the spacing of the grid that times are snapped to.")
    size = ruler.size or rule.get("size") or _infer_size(name, ruler, starts)
    if is_new and step is None:
        _check_no_calendar_holes(name, ruler, size)
    slack, lengths = _slack(ruler, size, tolerance), np.diff(starts)
    origins, learned = ruler.ticks[starts[:-1]], {"unit": ruler.unit, "size": np.asarray(size).item()}
    if tolerance is not None:
        origins, phase = _snapped_origins(ruler.ticks, starts, size, slack, rule.get("phase"))
        learned["phase"] = phase if is_new else rule.get("phase")
    elapsed = ruler.ticks - np.repeat(origins, lengths)
    longest = int(np.argmax(elapsed))
    if elapsed[longest] > _MANY_STEPS * size:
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
    if ruler.unit == "period":
        learned["freq"] = form
    if ruler.unit == "wave":
        learned["waves"] = np.unique(sort_key(times)).tolist()
    if ruler.unit == "calendar":
        learned["offset"] = _as_offset(name, step).freqstr
    return steps, Clock(ruler, origins, learned)


def _slack(ruler: Ruler, size: Any, tolerance: Any) -> float:
    if tolerance is None:
        return _OFF_GRID * float(size) if ruler.ticks.dtype.kind == "f" or isinstance(size, float) else 0.0
    timed = ruler.unit in ("wall", "elapsed")
    if timed == _is_number(tolerance) or ruler.unit not in ("wall", "elapsed", "number", "month"):
        raise ValueError(
            "tolerance is a number for numeric times, or a duration such as '5min' for dates or durations "
            "with a step of months or of a fixed length."
        )
    slack = float(pd.Timedelta(tolerance).value if timed else tolerance)
    if not 0 <= slack < size / 2:
        raise ValueError(f"tolerance must be under half a step, not {tolerance!r}.")
    return slack * (1 + NEGLIGIBLE)


def _is_number(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(
        value, np.timedelta64
    )  # NumPy's durations are integers.


def _snapped_origins(ticks: Array, starts: Array, size: Any, slack: float, phase: Any) -> tuple[Array, Any]:
    """Each group's first point on its grid, and where the grid of all groups lies within a step.

    A group that fits the common grid takes it, so that equal times are equal across groups.
    """
    heads, lengths = starts[:-1], np.diff(starts)

    def off_grid(points: Array, origin: Any) -> Any:
        remainder = (points - origin) % size
        return np.where(remainder > size / 2, remainder - size, remainder)

    if phase is None:
        turn = np.angle(np.exp(2j * np.pi * (ticks % size / size)).mean()) / (2 * np.pi)
        guess = ticks[np.argmin(np.abs(off_grid(ticks % size, turn * size)))] % size
        offsets = off_grid(ticks, guess)
        middle = np.quantile(offsets, 0.5, method="lower")
        phase = guess + middle
        if np.mean(offsets == middle) <= 0.5:  # No time is the usual one, so take the roundest that fits.
            units = (
                [size, 3_600 * 10**9, 60 * 10**9, 10**9] if size >= 10**9 else [size, size / 10, size / 100]
            )
            rounder = [type(unit)(round(phase / unit)) * unit for unit in units]
            phase = next((x for x in rounder if np.abs(off_grid(ticks, x)).max() <= slack), phase)
    fits = np.maximum.reduceat(np.abs(off_grid(ticks, phase)), heads) <= slack
    offsets = off_grid(ticks, np.repeat(ticks[heads], lengths))
    low, high = np.minimum.reduceat(offsets, heads), np.maximum.reduceat(offsets, heads)
    own = (low + high) // 2 if size >= 10**9 else (low + high) / 2
    return ticks[heads] + np.where(fits, -off_grid(ticks[heads], phase), own), np.asarray(phase).item()


def _in_months(tolerance: Any) -> float:
    if _is_number(tolerance):
        raise ValueError("tolerance for dates must be a duration such as '5D'.")
    return (
        float(pd.Timedelta(tolerance).value / _DAY + 1) / 28
    )  # The same day is another share of each month.


def _fractional_months(index: pd.DatetimeIndex, size: int) -> Ruler:
    """Months with their fractions, on which jittered dates can be snapped."""
    wall = index.tz_localize(None)
    ticks = np.asarray(wall.year * 12 + wall.month - 1 + (wall.day - 1) / wall.days_in_month)

    def times(at: Array) -> Column:
        whole = np.floor(at + 1 / 62)
        first = pd.DatetimeIndex((whole.astype(np.int64) - 1970 * 12).astype("datetime64[M]")).as_unit("ns")
        days = np.minimum(np.rint((at - whole) * 30.5), first.days_in_month - 1)
        return (
            (first + pd.to_timedelta(days, unit="D")).tz_localize(index.tz, nonexistent="shift_forward").array
        )

    return Ruler("month", ticks, times, size)


def _check_no_calendar_holes(name: Hashable, ruler: Ruler, size: Any) -> None:
    """Refuse an inferred step under which everybody misses what a calendar skips: weekends, or months 13 to
    99."""
    if ruler.unit not in ("wall", "number") or (ruler.unit == "wall" and size != _DAY):
        return
    seen = np.sort(pd.unique(ruler.ticks))
    seen = seen // _DAY if ruler.unit == "wall" else np.rint(seen / size)
    holes = np.flatnonzero(np.diff(seen) > 1)
    if ruler.unit == "wall":
        if len(holes) and np.is_busday(seen.astype("datetime64[D]")).all() and len(seen) > 5:
            raise ValueError(
                f'Column {name!r} has no weekends. Give step="B" if Monday follows Friday, or else step="D".'
            )
        return
    for scale, ends in _ROLLOVERS.items():
        parts = seen % scale
        if (
            seen[0] >= _LEAST_CODED
            and parts.max() <= max(ends)
            and (np.isin(parts[holes], ends) & (parts[holes + 1] == 1)).any()
        ):
            raise ValueError(
                f"The times in column {name!r} look like dates written as numbers, since nobody has those "
                "that a calendar skips. Convert them with pd.to_datetime(..., format=...), give "
                f'step="wave", or if the steps really were missed give step={size:g}.'
            )


def _check_not_coded_dates(name: Hashable, ruler: Ruler) -> None:
    """Refuse times such as 202401, 20240131 or 20241, in which a new year is a leap of many steps."""
    first, last = ruler.ticks.min(), ruler.ticks.max()
    for scale, parts in _CODED_DATES.items():
        if 1900 * scale <= first and last < 2100 * scale:
            seen = pd.unique(ruler.ticks)
            rolls_over = first // min(scale, 100) != last // min(scale, 100)
            if np.isin(seen % scale, parts).all() and (rolls_over or (ruler.size is None and scale > 10)):
                raise ValueError(
                    f"The times in column {name!r}, such as {last:.0f}, look like dates written as numbers, "
                    "whose differences are no durations. Convert them with pd.to_datetime(..., format=...), "
                    'or give step="wave" if every time occurs in the data.'
                )


def _infer_size(name: Hashable, ruler: Ruler, starts: Array) -> Any:
    """The commonest difference within groups, if all others are its multiples."""
    gaps = np.delete(np.diff(ruler.ticks), starts[1:-1] - 1)
    if len(gaps) == 0 or gaps.min() == gaps.max():
        return gaps[0] if len(gaps) else 1
    counts = pd.Series(gaps).value_counts().sort_index()
    seen = counts.index.to_numpy()
    if gaps.dtype.kind == "f":  # Times such as 2001 + 1 / 12 have been rounded.
        kind = np.cumsum(np.append(0, seen[1:] > (1 + 2 * _OFF_GRID) * seen[:-1]))
        usual = kind == np.argmax(np.bincount(kind, counts))
        size = np.average(seen[usual], weights=counts[usual])
        misses = np.abs(seen / size - np.maximum(np.rint(seen / size), 1))
        whole = misses < 2 * _OFF_GRID * np.maximum(seen / size, 1)
    else:
        size = seen[np.argmax(counts)]
        whole = seen % size == 0
    if whole.all():
        return size
    shown = _duration if ruler.unit in ("wall", "elapsed") else "{:g}".format
    raise ValueError(
        f"The step of column {name!r} is ambiguous: times within groups differ by "
        f"{', '.join(map(shown, seen[:8]))}{', ...' if len(seen) > 8 else ''}"
        f"{' months' if ruler.unit == 'month' else ''}, most often by {shown(size)}. Give step= a number or "
        'pandas offset such as "7D", "MS" or "YS" (longer differences are then missed visits; '
        'tolerance= snaps jitter), "wave" (the next time that occurs anywhere in the data) or "row" '
        "(the group's next row)."
    )


def _ruler(name: Hashable, times: Column, step: Any, rule: dict[str, Any]) -> Ruler:
    if isinstance(step, str) and step == "wave":
        keys = sort_key(times)
        waves = np.union1d(keys, np.array(rule.get("waves", []), dtype=keys.dtype))
        ticks = np.searchsorted(waves, keys)
        examples = np.full(len(waves) + 1, -1)
        examples[ticks] = np.arange(len(ticks))
        return Ruler("wave", ticks, lambda at: take(times, examples[np.clip(at, -1, len(waves))]), 1)
    if isinstance(times, np.ndarray | pd.Categorical) or isinstance(times.dtype, pd.PeriodDtype):
        return _counting_ruler(name, times, step)
    index = pd.Index(times).as_unit("ns")
    offset = None if step is None else _as_offset(name, step)
    if isinstance(index, pd.TimedeltaIndex):
        if offset is not None and _fixed_length(offset) is None:
            raise ValueError(f"step for the durations in {name!r} must have a fixed length, unlike {step!r}.")
        size = None if offset is None else _fixed_length(offset)
        return Ruler("elapsed", index.asi8, lambda at: pd.to_timedelta(at, unit="ns").array, size)
    return _date_ruler(name, index, offset, rule.get("unit"))


def _counting_ruler(name: Hashable, times: Column, step: Any) -> Ruler:
    periods = isinstance(times.dtype, pd.PeriodDtype)
    if periods and step is not None and not _is_number(step):
        first, offset = times[0], _as_offset(name, step)
        months = _months(offset)
        later = first.start_time + (pd.DateOffset(months=months) if months else offset)
        if isinstance(offset, pd.offsets.Week):
            later = first.start_time + pd.Timedelta(weeks=offset.n)
        if pd.Period(later, first.freq).start_time != later:
            raise ValueError(f"step={step!r} is no whole number of the periods in column {name!r}.")
        step = pd.Period(later, first.freq).ordinal - first.ordinal
    if step is not None and not (_is_number(step) and 0 < float(step) < np.inf):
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
            return pd.Categorical.from_codes(np.where((at >= 0) & (at < n_levels), at, -1), dtype=times.dtype)

        return Ruler("category", ticks, labels, step)
    return Ruler("number", ticks.astype(np.int64) if ticks.dtype.kind == "u" else ticks, rounded, step)


def _as_offset(name: Hashable, step: Any) -> Any:
    if isinstance(step, np.timedelta64):
        months = {"M": 1, "Y": 12}.get(np.datetime_data(step.dtype)[0])
        step = pd.DateOffset(months=months * int(step.astype(int))) if months else pd.Timedelta(step)
    if isinstance(step, timedelta) and step % timedelta(days=1) == timedelta(0):
        step = pd.offsets.Day(step.days)
    if isinstance(step, str) and (code := re.fullmatch(r"(\d*)([MQY])", step)):
        step = f"{code[1]}{code[2]}E"  # Periods spell these without the E.
    try:
        offset = to_offset(step)
    except (ValueError, TypeError):
        offset = None
    if offset is None or offset.n <= 0:
        raise ValueError(
            f'step for the dates in {name!r} must be a pandas offset such as "7D", "MS" or "2h", or '
            f'"wave" or "row", not {step!r}.'
        )
    return offset


def _months(offset: Any) -> int:
    """The length of an offset that is whole months, else 0."""
    if type(offset) is pd.DateOffset and offset.kwds and set(offset.kwds) <= {"months", "years"}:
        return int(offset.n * (offset.kwds.get("months", 0) + 12 * offset.kwds.get("years", 0)))
    return int(offset.n * _MONTHS.get(type(offset), 0))


def _fixed_length(offset: Any) -> int | None:
    """An offset in nanoseconds, if it always has one length on the wall clock."""
    if isinstance(offset, pd.offsets.Week):
        return int(offset.n * 7 * _DAY)
    if type(offset) is pd.DateOffset and set(offset.kwds) <= _DURATIONS:
        return int(offset.n * pd.Timedelta(**(offset.kwds or {"days": 1})).value)
    return int(offset.nanos) if isinstance(offset, pd.offsets.Tick | pd.offsets.Day) else None


def _date_ruler(name: Hashable, index: pd.DatetimeIndex, offset: Any, unit: str | None) -> Ruler:
    """Count in calendar months, on the wall clock (so a 23-hour day is a day), or in elapsed time."""
    wall = index.tz_localize(None)
    size = None
    if offset is None and unit is None:
        daily = np.ptp(wall.asi8 % _DAY) == 0
        monthly = daily and (wall.day.nunique() == 1 or wall.is_month_end.all())
        unit = "wall" if daily else "elapsed"
        if monthly:
            unit = "month"
        if unit == "elapsed" and np.gcd.reduce(wall.asi8 - wall.asi8[0]) > np.gcd.reduce(
            index.asi8 - index.asi8[0]
        ):
            unit = "wall"
    elif offset is not None and _months(offset):
        unit, size = "month", _months(offset)
    elif offset is not None and (size := _fixed_length(offset)):
        in_days = isinstance(offset, pd.offsets.Week | pd.offsets.Day) or (
            type(offset) is pd.DateOffset and {"weeks", "days"} & set(offset.kwds or ["days"])
        )
        unit = unit or ("wall" if in_days else "elapsed")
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
        raise ValueError(
            f"Column {name!r} has the time {index[np.argmin(ticks)]}, which is not on {offset}. Such a step "
            "takes no tolerance, so round the times first."
        )

    def times(at: Array) -> Column:
        dates = pd.date_range(index.min(), periods=at.max(initial=0) + 1, freq=offset).array
        return take(dates, np.maximum(at, -1))

    return Ruler("calendar", ticks, times, 1)


def row_clock(starts: Array, times: Column | None) -> Clock:
    """For steps that count a group's rows. Past its last row a group's time is unknown."""
    lengths, rule, stride = np.diff(starts), {"unit": "row", "size": 1}, 2**32
    if times is None:
        return Clock(Ruler("row", starts[:0], lambda at: at), np.zeros_like(lengths), rule)

    def labels(at: Array) -> Column:
        group, step = np.divmod(at, stride)
        return take(times, np.where(step < lengths[group], starts[group] + step, -1))

    return Clock(Ruler("row", starts[:0], labels), np.arange(len(lengths)) * stride, rule)
