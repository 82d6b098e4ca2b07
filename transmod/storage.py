"""Saved fits.

A pickle of a model or of results is one call, ``transmod.storage.restore(state)``, where the state is made of
dicts, lists, scalars and NumPy arrays. That name and the keys of each format never change. Only the caller's
own functions, families and labels are pickled as objects.
"""

import contextlib
import importlib
import os
import pickle
import shutil
import tempfile
import warnings
from dataclasses import fields
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from transmod import families
from transmod.data import columns
from transmod.data.factors import Scope
from transmod.estimation.estimate import Estimate
from transmod.inference import summary
from transmod.inference.tables import Table

if TYPE_CHECKING:
    from transmod.models.base import PanelModel
    from transmod.models.results import PanelResults

FORMAT = 1


def _column_state(values: Any) -> dict[str, Any]:
    column = columns.clean(values)
    if isinstance(column, pd.Categorical):
        declared = isinstance(values.dtype, pd.CategoricalDtype)
        return {
            "codes": np.array(column.codes),
            "levels": column.categories.tolist(),
            "ordered": column.ordered,
            "declared": declared,
        }
    if isinstance(column, np.ndarray):
        return {"numbers": np.array(column)}
    index = pd.Index(column)
    if isinstance(index, pd.PeriodIndex):
        return {"ordinals": index.asi8.copy(), "freq": index.freqstr}
    zone = getattr(index, "tz", None)
    return {
        "times": (index.tz_convert(None) if zone else index).to_numpy(),
        "zone": getattr(zone, "key", None) or getattr(zone, "zone", zone),
    }


def _column_from(state: dict[str, Any]) -> Any:
    if "codes" in state:
        column = columns.categorical(state["codes"], state["levels"], state["ordered"])
        return (
            column
            if state["declared"]
            else columns.take(pd.Index(state["levels"]).to_numpy(), state["codes"].astype(int))
        )
    if "ordinals" in state:
        return pd.PeriodIndex.from_ordinals(state["ordinals"], freq=state["freq"]).array
    if "times" in state:
        index = pd.Index(state["times"])
        return (index.tz_localize("UTC").tz_convert(state["zone"]) if state["zone"] else index).array
    return state["numbers"]


def _frame_state(frame: pd.DataFrame) -> dict[str, Any]:
    levels = [
        (name, _column_state(frame.index.get_level_values(level)))
        for level, name in enumerate(frame.index.names)
    ]
    return {"index": levels, "columns": [(name, _column_state(values)) for name, values in frame.items()]}


def _frame_from(state: dict[str, Any]) -> pd.DataFrame:
    levels = [pd.Index(_column_from(level), name=name, tupleize_cols=False) for name, level in state["index"]]
    frame = pd.DataFrame(
        {name: _column_from(column) for name, column in state["columns"]}, pd.RangeIndex(len(levels[0]))
    )
    return frame.set_axis(levels[0] if len(levels) == 1 else pd.MultiIndex.from_arrays(levels))


def table_from(state: dict[str, Any]) -> Table:
    return Table(_frame_from(state))


def _family_state(family: Any) -> Any:
    if isinstance(family, list | tuple):
        return [_family_state(item) for item in family]
    built_in = isinstance(family, families.Family) and families.BY_NAME.get(family.name) is type(family)
    return {"name": family.name, "options": family.options()} if built_in else family


def _family_from(state: Any) -> Any:
    if isinstance(state, list):
        return [_family_from(item) for item in state]
    return families.BY_NAME[state["name"]](**state["options"]) if isinstance(state, dict) else state


def model_state(model: "PanelModel", remove_data: bool = False, also: Any = None) -> dict[str, Any]:
    """Of the data, only the columns that the model reads, and the column ``also``, are kept."""
    scope, keep = model.spec.scope, model.has_data and not remove_data
    frame = model.panel.frame if keep else None
    used = [*model.used_columns, also]
    return {
        "format": FORMAT,
        "model": "HMMPooled" if model.is_hidden else "MarkovLogit",
        "formula": model.formula,
        "options": {**model.options, "family": _family_state(model.options["family"])},
        "columns": [name for name in scope.columns if name in used],
        "modules": {
            name: item.__name__ for name, item in scope.objects.items() if isinstance(item, ModuleType)
        },
        "objects": {name: item for name, item in scope.objects.items() if not isinstance(item, ModuleType)},
        "learned": model.learned,
        "data": None if frame is None else _frame_state(frame.loc[:, frame.columns.isin(used)]),
        "only": model.only if keep else None,
    }


def results_state(results: "PanelResults", remove_data: bool = False) -> dict[str, Any]:
    model, record = results.model, dict(results.record)
    if remove_data and model.has_data:
        record["empty_cells"], record["tables"] = summary.empty_cells(results), {}
        for name in ["transition_probs", "initial_probs"] * summary.has_matrix(model) + [
            "emission_params"
        ] * model.is_hidden:
            with warnings.catch_warnings(action="ignore"), contextlib.suppress(ValueError):
                record["tables"][name] = _frame_state(getattr(results, name)())
    estimate = {item.name: getattr(results.estimate, item.name) for item in fields(Estimate)}
    cluster = (results.settings["cov_kwds"] or {}).get("groups")
    return {**model_state(model, remove_data, cluster), "estimate": estimate, "record": record}


def restore(state: dict[str, Any]) -> Any:
    """Rebuild a model or results from a saved state of any format up to the current one."""
    import transmod

    if state["format"] > FORMAT:
        raise ValueError(
            f"This fit was saved in format {state['format']}, by a newer transmod than this one "
            f"({transmod.__version__}, format {FORMAT}). Upgrade transmod to open it."
        )
    modules = {name: importlib.import_module(module) for name, module in state["modules"].items()}
    options = {**state["options"], "family": _family_from(state["options"]["family"])}
    data = None if state["data"] is None else _frame_from(state["data"])
    model = getattr(transmod, state["model"]).restored(
        state["formula"],
        options,
        Scope(state["columns"], {**modules, **state["objects"]}),
        data,
        state["learned"],
        state["only"],
    )
    return (
        model.results_class.wrapped(model, Estimate(**state["estimate"]), state["record"])
        if "estimate" in state
        else model
    )


class _Call:
    """Pickles as ``restore(state)``."""

    def __init__(self, state: dict[str, Any]) -> None:
        self.state = state

    def __reduce__(self) -> Any:
        return restore, (self.state,)


def save(results: "PanelResults", fname: Any, remove_data: bool = False) -> None:
    """Save the fit to a path or an open binary file. An existing file is replaced only once the new one is
    whole.

    With ``remove_data`` the file holds no row and no subject id, unless a formula names ids as levels. The
    fit in memory keeps its data either way.
    """
    try:
        content = pickle.dumps(_Call(results_state(results, remove_data)), protocol=4)
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise ValueError(
            f"The fit cannot be saved: {error}. Define the formula's functions and families at the top of a "
            "module."
        ) from None
    if hasattr(fname, "write"):
        fname.write(content)
        return
    path = Path(fname).resolve()
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        draft = Path(folder) / path.name
        with draft.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        if path.exists():
            shutil.copymode(path, draft)
        draft.replace(path)


def load(fname: Any) -> Any:
    """Open a saved fit, from a path or an open binary file.

    The file is a pickle, and loading a pickle can run any code. Open only files from a source that you trust.
    """
    try:
        return pickle.loads(fname.read() if hasattr(fname, "read") else Path(fname).read_bytes())
    except (pickle.UnpicklingError, EOFError) as error:
        raise ValueError(f"{fname} is not a whole saved fit: {error}.") from None
