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
from collections.abc import Callable, Mapping
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from transmod import families
from transmod.data import columns
from transmod.data.courses import Course
from transmod.data.factors import Scope
from transmod.errors import NoAnswerError
from transmod.estimation.estimate import Estimate
from transmod.inference import quantities, summary
from transmod.inference.tables import Table
from transmod.inference.uncertainty import ALPHA, Intervals
from transmod.models.spec import Spec
from transmod.storage import migrations
from transmod.storage.plain import frame_from, frame_state, from_plain, to_plain

if TYPE_CHECKING:
    from transmod.models.base import PanelModel
    from transmod.models.results import PanelResults

FORMAT = 2
_ESTIMATE = {
    "point": "point",
    "root": "root",
    "flat": "flat",
    "drift": "drift",
    "llf": "llf",
    "converged": "converged",
    "n_unidentified": "n_unidentified",
    "details": "details",
}
_COURSE = {
    "kind": "kind",
    "rate": "rate",
    "by_time": "by_time",
    "resolution": "resolution",
    "is_exact": "is_exact",
    "times": "times",
    "values": "values",
}
"""The attribute behind each key of the file. Only the right-hand sides may change."""


def _written(item: Any, keys: dict[str, str]) -> dict[str, Any]:
    return {key: to_plain(getattr(item, attribute)) for key, attribute in keys.items()}


def _read(state: dict[str, Any], keys: dict[str, str]) -> dict[str, Any]:
    return {attribute: from_plain(state[key]) for key, attribute in keys.items()}


def table_from(state: dict[str, Any]) -> Table:
    return Table(frame_from(state))


def _family_state(family: Any) -> Any:
    if isinstance(family, list | tuple):
        return [_family_state(item) for item in family]
    built_in = isinstance(family, families.Family) and families.BY_NAME.get(family.name) is type(family)
    return {"name": family.name, "options": family.options()} if built_in else family


def _family_from(state: Any) -> Any:
    if isinstance(state, list):
        return [_family_from(item) for item in state]
    return families.BY_NAME[state["name"]](**state["options"]) if isinstance(state, dict) else state


def _keys(item: Any) -> list[Any]:
    """What a caller's object can be searched by."""
    if isinstance(item, Mapping | pd.Series):
        return list(item.keys())
    return (
        np.ravel(list(item)).tolist() if isinstance(item, pd.Index | np.ndarray | list | tuple | set) else []
    )


def _check_no_ids(model: "PanelModel", also: Any) -> None:
    """A lookup that a formula names would keep the ids in a file that is meant to have none."""
    names = {model.options["groups"], model.random_column, also} - {None}
    for design in model.designs.values():
        for factor in design.factors.values():
            if any(item.column in names or item.is_mean for item in factor.variables):
                ids = {
                    label
                    for name in names
                    for label in columns.as_levels(model.panel.column(name)).categories
                }
                for name, item in model.spec.scope.objects.items():
                    if name in factor.code and ids.intersection(map(columns.plain, _keys(item))):
                        raise ValueError(
                            f"The data cannot be removed, since {factor.code} looks ids up in {name}. "
                            "Compute it as a column of the data, and refit."
                        )


def model_state(model: "PanelModel", remove_data: bool = False, also: Any = None) -> dict[str, Any]:
    """Of the data, only the columns that the model reads, and the column ``also``, are kept."""
    scope, keep = model.spec.scope, model.has_data and not remove_data
    if remove_data and model.has_data:
        _check_no_ids(model, also)
    frame, used, courses = model.panel.frame if keep else None, [*model.used_columns, also], model.courses
    objects = {name: item for name, item in scope.objects.items() if not isinstance(item, ModuleType)}
    return {
        "format": FORMAT,
        "model": "HMMPooled" if model.is_hidden else "MarkovLogit",
        "formula": model.formula,
        "options": to_plain({**model.options, "family": _family_state(model.options["family"])}),
        "arrays": model.spec.arrays,
        "columns": [name for name in scope.columns if name in used],
        "text": [name for name in scope.text if name in used],
        "derived": scope.derived,
        "modules": {name: item.__name__ for name, item in scope.objects.items() if name not in objects},
        "objects": to_plain(objects),
        "learned": to_plain({name: item for name, item in model.learned.items() if name != "courses"}),
        "courses": {name: _written(item, _COURSE) for name, item in courses.items()}
        if "courses" in model.learned
        else None,
        "data": None if frame is None else frame_state(frame.loc[:, frame.columns.isin(used)]),
        "only": model.only if keep else None,
    }


def _kept_without_data(results: "PanelResults") -> dict[str, Any]:
    """What summaries and intervals would otherwise compute from the rows."""
    model = results.model
    makers: dict[str, Callable[[], Table]] = {}
    if summary.has_matrix(model):
        makers["transition_probs"] = lambda: quantities.matrix_table(results, None, None, Intervals())
        makers["initial_probs"] = results.initial_probs
    if model.is_hidden:
        makers["emission_params"] = results.emission_params
    tables = {}
    for name, make in makers.items():
        with contextlib.suppress(NoAnswerError):
            tables[name] = frame_state(make())
    boundary = {"points": results.boundary(ALPHA)[0], "critical": results.reference.critical(ALPHA)}
    return {"empty_cells": summary.empty_cells(results), "tables": tables, "boundary": boundary}


def results_state(results: "PanelResults", remove_data: bool = False) -> dict[str, Any]:
    model, record = (
        results.model,
        {**results.record, "settings": {**results.settings, "use_t": results.use_t}},
    )
    state = model_state(model, remove_data, (results.settings["cov_kwds"] or {}).get("groups"))
    if remove_data and model.has_data:
        record |= _kept_without_data(results)
    return {**state, "estimate": _written(results.estimate, _ESTIMATE), "record": record}


def restore(state: dict[str, Any]) -> Any:
    """Rebuild a model or results from a saved state of any format up to the current one."""
    import transmod

    if state["format"] > FORMAT:
        raise ValueError(
            f"This fit was saved in format {state['format']}, by a newer transmod than this one "
            f"({transmod.__version__}, format {FORMAT}). Upgrade transmod to open it."
        )
    if state["format"] == 1:
        state = migrations.from_format_1(state)
    kind, options = getattr(transmod, state["model"]), from_plain(state["options"])
    options = {**kind.defaults, **options, "family": _family_from(options["family"])}
    modules = {name: importlib.import_module(module) for name, module in state["modules"].items()}
    scope = Scope(
        state["columns"], {**modules, **from_plain(state["objects"])}, state["text"], state["derived"]
    )
    learned = from_plain(state["learned"])
    if state["courses"] is not None:
        learned["courses"] = {name: Course(**_read(item, _COURSE)) for name, item in state["courses"].items()}
    data = None if state["data"] is None else frame_from(state["data"])
    model = kind.assemble(
        Spec(state["formula"], options, scope, state["arrays"]), data, learned, only=state["only"]
    )
    if "estimate" not in state:
        return model
    return model.results_class.wrapped(
        model, Estimate(**_read(state["estimate"], _ESTIMATE)), state["record"]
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
