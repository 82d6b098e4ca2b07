"""Turn other data into a frame that a fitted model can read."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from transmod.core.structure import Structure
from transmod.data import columns
from transmod.data.derived import carry_over
from transmod.support.checks import check_options, nearest
from transmod.support.errors import warn


def read_frame(structure: Structure, data: Any) -> pd.DataFrame:
    """A private copy, with the columns that the formulas derived from the fitted data."""
    arrays = structure.spec.arrays
    is_named = isinstance(data, Mapping) and "endog" not in data
    is_named |= any(isinstance(name, str) for name in getattr(data, "columns", []))
    is_named |= hasattr(data, "schema") or bool(getattr(getattr(data, "dtype", None), "names", None))
    frame = _from_arrays(structure, data) if arrays and not is_named else columns.snapshot(data)
    carry_over(structure.spec.scope, structure.panel.frame if structure.has_data else None, frame)
    return frame


def _from_arrays(structure: Structure, data: Any) -> pd.DataFrame:
    """From ``endog``, a tuple of the constructor's arrays, or a mapping of them with ``groups`` and
    ``time``."""
    roles, keys = structure.spec.arrays, {name: structure.options[name] for name in ("groups", "time")}
    given = (
        dict(data)
        if isinstance(data, Mapping)
        else dict(zip(roles, data if isinstance(data, tuple) else [data], strict=False))
    )
    check_options(given, [*roles, *keys])
    frame = pd.DataFrame(index=pd.DataFrame(given["endog"]).index)
    for role, names in roles.items():
        table = pd.DataFrame(given.get(role))
        if role != "endog" and table.shape[1] > len(names):
            table = table.loc[:, (table != 1).any()]
        if table.shape[1] != len(names) or (names and len(table) != len(frame)):
            raise ValueError(
                f"The model was built from arrays, and needs {role} with {len(names)} columns and a row for "
                f"each observation. Pass a mapping with {', '.join(role for role in roles if roles[role])}, "
                "and groups and time if there are any."
            )
        if any(isinstance(name, str) for name in table.columns) and set(table.columns) & set(names):
            if set(table.columns) != set(names):
                raise ValueError(f"{role} has the columns {list(table.columns)}, where the fit had {names}.")
            table = table[names]
        is_labelled = all(isinstance(given.get(key), pd.Series | pd.DataFrame) for key in (role, "endog"))
        if is_labelled and not table.index.equals(frame.index):
            raise ValueError(f"The index of {role} differs from that of endog. Align them first.")
        for name, (_, values) in zip(names, table.items(), strict=True):
            frame[name] = values.array
    fitted = structure.panel.frame if structure.has_data else None
    lacking = {option: name for option, name in keys.items() if name is not None and option not in given}
    if lacking and fitted is not None and len(fitted) == len(frame):
        if not all(frame[name].set_axis(fitted.index).equals(fitted[name]) for name in frame):
            raise ValueError(
                f"These arrays are as long as the fitted ones, so it is unclear whether they have the same "
                f"{' and '.join(lacking)}. Pass a mapping such as {{'endog': y, 'groups': ids}}."
            )
        given |= {option: fitted[name].array for option, name in lacking.items()}
    elif "time" in lacking:
        raise ValueError("The model has times, so pass a mapping such as {'endog': y, 'time': times}.")
    for option, name in keys.items():
        if name is not None:
            frame[name] = pd.Series(given[option]).array if option in given else 0
        elif option in given:
            raise ValueError(f"The model was built without {option}, so new data cannot have it.")
    return frame


def check_responses(structure: Structure, frame: pd.DataFrame) -> None:
    names = columns.column_names(frame)
    for name in structure.response_columns:
        if name not in names:
            raise ValueError(
                f"The data have no column {name!r}, which the model explains. {nearest(name, names)} If it "
                "is not known, add it as NaN."
            )


def with_fitted_groups(structure: Structure, frame: pd.DataFrame) -> pd.DataFrame:
    """Where effects are by a column that groups nest in, append the other fitted groups of its levels."""
    level, groups = structure.random_column, structure.options["groups"]
    if level in (None, groups) or groups is None or structure.options["other_groups"] != "all":
        return frame
    if not structure.has_data:
        warn(f"The data were removed from this fit, so only the new rows inform the effects of {level!r}.")
        return frame
    fitted = structure.panel.frame

    def among_new(name: Any) -> Any:
        new = columns.as_levels(columns.clean(columns.read(frame, name))).categories
        return columns.recode(columns.clean(columns.read(fitted, name)), new) >= 0

    rows = np.flatnonzero(among_new(level) & ~among_new(groups))
    rows = rows[np.isin(rows, structure.panel.source)]
    if len(rows) == 0:
        return frame
    shared = set(columns.column_names(frame)) & set(columns.column_names(fitted))
    weights = {structure.options["freq_weights"], structure.options["sampling_weights"]}
    return pd.DataFrame(
        {
            name: columns.concatenate(
                columns.clean(columns.read(frame, name)), columns.clean(columns.read(fitted, name)).take(rows)
            )
            for name in structure.used_columns
            if name in shared - weights
        }
    )
