"""Values and frames as plain data: dicts, lists, tuples, scalars and NumPy arrays.

pandas' own pickles do not open across its versions, so each of its objects is written as a tagged dict.
"""

from collections.abc import Callable
from datetime import tzinfo
from typing import Any

import numpy as np
import pandas as pd

from transmod.data import columns

_TAG = "transmod"


def _zone(zone: tzinfo | None) -> str | None:
    """A time zone by its name, or a fixed one by its offset."""
    if zone is None:
        return None
    if name := getattr(zone, "key", None) or getattr(zone, "zone", None):
        return str(name)
    if zone.utcoffset(None) is None:
        return "dateutil/" + str(zone).split("zoneinfo/")[-1].strip("')")
    return str(pd.Timestamp(0, tz=zone).isoformat()[-6:])


def _column_state(values: Any) -> dict[str, Any]:
    column = columns.clean(values)
    if isinstance(column, pd.Categorical):
        return {
            "codes": np.array(column.codes),
            "levels": to_plain(column.categories.tolist()),
            "ordered": bool(column.ordered),
            "declared": isinstance(values.dtype, pd.CategoricalDtype),
        }
    if isinstance(column, np.ndarray):
        return {"numbers": np.array(column)}
    index = pd.Index(column)
    if isinstance(index, pd.PeriodIndex):
        return {"ordinals": index.asi8.copy(), "freq": index.freqstr}
    zone = getattr(index, "tz", None)
    return {"times": (index.tz_convert(None) if zone else index).to_numpy(), "zone": _zone(zone)}


def _column_from(state: dict[str, Any]) -> Any:
    if "codes" in state:
        column = columns.categorical(state["codes"], from_plain(state["levels"]), state["ordered"])
        if state["declared"]:
            return column
        is_whole = (state["codes"] >= 0).all() and column.categories.inferred_type == "boolean"
        return np.asarray(column, dtype=bool if is_whole else object)
    if "ordinals" in state:
        return pd.PeriodIndex.from_ordinals(state["ordinals"], freq=state["freq"]).array
    if "times" in state:
        index = pd.Index(state["times"])
        return (index.tz_localize("UTC").tz_convert(state["zone"]) if state["zone"] else index).array
    return state["numbers"]


def frame_state(frame: pd.DataFrame) -> dict[str, Any]:
    levels = [
        (name, _column_state(frame.index.get_level_values(level)))
        for level, name in enumerate(frame.index.names)
    ]
    return {"index": levels, "columns": [(name, _column_state(values)) for name, values in frame.items()]}


def frame_from(state: dict[str, Any]) -> pd.DataFrame:
    levels = [pd.Index(_column_from(level), name=name, tupleize_cols=False) for name, level in state["index"]]
    frame = pd.DataFrame(
        {name: _column_from(column) for name, column in state["columns"]}, pd.RangeIndex(len(levels[0]))
    )
    return frame.set_axis(levels[0] if len(levels) == 1 else pd.MultiIndex.from_arrays(levels))


def _timestamp(time: Any, zone: str | None) -> pd.Timestamp:
    return pd.Timestamp(time) if zone is None else pd.Timestamp(time, tz="UTC").tz_convert(zone)


def _offset_state(offset: Any) -> list[Any]:
    options = {name: value for name, value in offset.kwds.items() if name != "calendar"}
    if offset.normalize:
        options["normalize"] = True
    return [type(offset).__name__, offset.n, options]


_WRITERS: list[tuple[Any, str, Callable[[Any], list[Any]]]] = [
    (pd.Timestamp, "timestamp", lambda x: [x.to_datetime64(), _zone(x.tz)]),
    (pd.Timedelta, "duration", lambda x: [x.to_timedelta64()]),
    (pd.Period, "period", lambda x: [x.ordinal, x.freqstr]),
    (pd.Interval, "interval", lambda x: [x.left, x.right, x.closed]),
    (pd.offsets.BaseOffset, "offset", _offset_state),
    (pd.CategoricalDtype, "categories", lambda x: [x.categories, x.ordered]),
    (pd.Series, "series", lambda x: [frame_state(x.to_frame(0)), x.name]),
    (pd.Index, "index", lambda x: [x.tolist()]),
    (pd.api.extensions.ExtensionArray, "list", lambda x: [list(x)]),
    ((type(pd.NA), type(pd.NaT)), "missing", lambda x: []),
]
_READERS: dict[str, Callable[..., Any]] = {
    "timestamp": _timestamp,
    "duration": pd.Timedelta,
    "period": lambda ordinal, freq: pd.Period(ordinal=ordinal, freq=freq),
    "interval": pd.Interval,
    "offset": lambda kind, n, options: getattr(pd.offsets, kind)(n, **options),
    "categories": pd.CategoricalDtype,
    "index": pd.Index,
    "series": lambda frame, name: frame_from(frame)[0].rename(name),
    "list": list,
    "dict": dict,
    "array": lambda items: np.array(items, dtype=object),
    "missing": lambda: None,
}


def to_plain(value: Any) -> Any:
    """Only the caller's own functions and classes are left as they are."""
    if type(value) in (str, int, float, bool, type(None)):
        return value
    if type(value) is dict:
        if all(type(key) in (str, int) for key in value) and _TAG not in value:
            return {key: to_plain(item) for key, item in value.items()}
        return {_TAG: "dict", "of": [to_plain(list(value.items()))]}
    if type(value) in (list, tuple):
        return type(value)(map(to_plain, value))
    if isinstance(value, np.ndarray) and value.dtype == object:
        return {_TAG: "array", "of": [to_plain(value.tolist())]}
    for kind, tag, write in _WRITERS:
        if isinstance(value, kind):
            return {_TAG: tag, "of": to_plain(write(value))}
    return value


def from_plain(value: Any) -> Any:
    if type(value) is dict:
        if _TAG in value:
            return _READERS[value[_TAG]](*from_plain(value["of"]))
        return {key: from_plain(item) for key, item in value.items()}
    return type(value)(map(from_plain, value)) if type(value) in (list, tuple) else value
