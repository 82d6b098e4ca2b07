"""From one row per subject to one row per visit."""

import re
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import pandas as pd

from transmod.data import columns
from transmod.support.checks import nearest


def wide_to_long(
    data: Any,
    stubnames: str | Sequence[str] | Mapping[str, Sequence[Hashable]],
    groups: str | None = None,
    time: str = "time",
    times: Sequence[Any] | None = None,
) -> pd.DataFrame:
    """Reshape data with one row per subject to one row per subject and time.

    Parameters
    ----------
    data : DataFrame
        One row per subject.
    stubnames : str, list of str or dict
        The stem of each repeated measure: ``"y"`` gathers ``y1``, ``y_2`` and ``y.3``, and reads the
        time from the number. Or a mapping from each new column to its source columns in time order.
    groups : str, optional
        The column that names the subject. By default a column ``id`` numbers the rows.
    time : str
        The name of the new time column.
    times : list, optional
        With a mapping, the time of each source column. By default 1, 2, 3 and so on.

    Returns
    -------
    DataFrame
        Sorted by subject and time. Other columns are repeated, and missed visits stay as missing values.

    Examples
    --------
    >>> import pandas as pd, transmod as tm
    >>> wide = pd.DataFrame({"id": [1, 2], "y1": [0, 1], "y2": [1, 1]})
    >>> tm.wide_to_long(wide, "y", groups="id")
       id  time  y
    0   1     1  0
    1   1     2  1
    2   2     1  1
    3   2     2  1
    """
    frame = columns.snapshot(data)
    if groups is None and "id" not in frame.columns:
        frame.insert(0, "id", range(len(frame)))
    groups = groups or "id"
    ids = columns.read(frame, groups)
    if ids.duplicated().any():
        example = columns.plain(ids[ids.duplicated()].iloc[0])
        raise ValueError(f"Column {groups!r} repeats {example!r}. Wide data have one row per subject.")
    frame = frame.reset_index(drop=True).assign(**{groups: ids.array})
    if isinstance(stubnames, Mapping):
        sources = {stub: _listed(frame, stub, names, times) for stub, names in stubnames.items()}
    else:
        sources = {
            stub: _numbered(frame, stub)
            for stub in ([stubnames] if isinstance(stubnames, str) else stubnames)
        }
    fixed = frame.drop(columns=[name for found in sources.values() for name in found.values()])
    for name in (time, *sources):
        if name in fixed.columns:
            raise ValueError(f"The data already have a column {name!r}. Rename it first.")
    visits = {
        stub: pd.concat({at: frame[name] for at, name in found.items()}) for stub, found in sources.items()
    }
    long = pd.concat(visits, axis=1).rename_axis([time, None]).reset_index(time).join(fixed)
    order = [groups, time, *sources, *fixed.columns.drop(groups)]
    return long[order].sort_values([groups, time], ignore_index=True)


def _listed(
    frame: pd.DataFrame, stub: str, names: Sequence[Hashable], times: Sequence[Any] | None
) -> dict[Any, Hashable]:
    times = range(1, len(names) + 1) if times is None else times
    if len(set(times)) != len(names):
        raise ValueError(f"{stub!r} has {len(names)} columns, so it needs that many distinct times.")
    return {at: columns.read(frame, name).name for at, name in zip(times, names, strict=True)}


def _numbered(frame: pd.DataFrame, stub: str) -> dict[Any, Hashable]:
    found: dict[Any, Hashable] = {}
    for name in frame.columns:
        if match := re.fullmatch(re.escape(stub) + r"[_. ]?(\d+(\.\d+)?)", str(name)):
            other = found.setdefault(columns.plain(float(match[1])), name)
            if other != name:
                raise ValueError(f"Columns {other!r} and {name!r} name the same time. Rename one of them.")
    if not found:
        raise ValueError(f"No column is named {stub!r} followed by a number. {nearest(stub, frame.columns)}")
    return found
