"""From the positions of a track to its step lengths and turning angles."""

from typing import Any

import numpy as np
import pandas as pd

from transmod.data import columns
from transmod.data.panel import Panel
from transmod.support.arrays import Array

_NEW_COLUMNS = ("step", "angle")


def steps_and_angles(
    data: Any,
    x: str,
    y: str,
    groups: str | None = None,
    time: str | None = None,
    *,
    step: Any = None,
    tolerance: Any = None,
) -> pd.DataFrame:
    """Add the step lengths and turning angles of tracks in the plane.

    Parameters
    ----------
    data : DataFrame
        One row per fix, in any order. It must have no column named ``step`` or ``angle``.
    x, y : str
        The columns of planar coordinates, in one unit. Project longitude and latitude first.
    groups : str, optional
        The column that names the track. By default all rows are one.
    time : str, optional
        The column of times: numbers, dates, periods or durations. By default, the order of the rows.
    step : number, str or offset, optional
        The time between fixes, or ``"wave"`` or ``"row"``, as in the models. By default it is inferred.
    tolerance : number, str or Timedelta, optional
        How far a time may be off the grid of steps.

    Returns
    -------
    DataFrame
        A pandas copy of the data, with the same rows and index. ``step`` is the distance to the next fix.
        ``angle`` is the turn into that step from the one before, in radians in (-pi, pi], anticlockwise
        positive. Each is missing if a fix that it needs is absent or lacks a coordinate, and the angle also
        if either of its steps has length zero.

    Examples
    --------
    >>> import pandas as pd, transmod as tm
    >>> fixes = pd.DataFrame({"east": [0, 3, 3, 3], "north": [0, 0, 4, 6]})
    >>> tm.steps_and_angles(fixes, "east", "north").round(2)
       east  north  step  angle
    0     0      0   3.0    NaN
    1     3      0   4.0   1.57
    2     3      4   2.0   0.00
    3     3      6   NaN    NaN
    """
    frame = columns.snapshot(data)
    for name in _NEW_COLUMNS:
        if name in columns.column_names(frame):
            raise ValueError(
                f"The data already have a column {name!r}, which steps_and_angles would overwrite. Rename or "
                "drop it."
            )
    panel = Panel.from_frame(frame, groups, time, step, tolerance)
    places = positions(panel, x, y)
    leaving = _shifted(places, next_rows(panel)) - places
    arriving = _shifted(leaving, panel.earlier(1))
    return frame.assign(
        step=panel.to_caller(np.abs(leaving)), angle=panel.to_caller(_turns(arriving, leaving))
    )


def positions(panel: Panel, x: str, y: str) -> Array:
    """Each panel row's position as the complex number x + iy, which is NaN if it lacks either."""
    return np.asarray(_coordinate(panel, x) + 1j * _coordinate(panel, y))


def next_rows(panel: Panel) -> Array:
    """The row one step after each row in the same group, or -1."""
    return panel.find(panel.group, panel.step + 1)


def _coordinate(panel: Panel, name: str) -> Array:
    values = columns.as_numbers(name, panel.observed(name))
    if np.isinf(values).any():
        where = panel.describe(int(np.argmax(np.isinf(values))))
        raise ValueError(f"Column {name!r} is infinite at {where}. Correct it, or set it to NaN.")
    return values


def _shifted(values: Array, rows: Array) -> Array:
    """The values at some rows, and NaN for the row -1."""
    return np.asarray(np.append(values, np.nan)[rows])


def _turns(arriving: Array, leaving: Array) -> Array:
    angles = np.angle(leaving * arriving.conj())
    angles[angles == -np.pi] = np.pi  # A reversal comes out as either, by the sign of a zero.
    angles[(arriving == 0) | (leaving == 0)] = np.nan  # Standing still has no heading.
    return np.asarray(angles)
