"""A model or a fit as plain data, and back."""

import contextlib
import importlib
from collections.abc import Callable, Mapping
from functools import partial
from types import ModuleType
from typing import Any

import numpy as np
import pandas as pd

from transmod import families
from transmod.core.fit import Fit
from transmod.core.problem import Problem
from transmod.core.spec import Spec
from transmod.data import columns
from transmod.data.courses import Course
from transmod.data.factors import Scope
from transmod.data.plain import frame_from, frame_state, from_plain, to_plain
from transmod.estimation.estimate import Estimate
from transmod.output.summary import empty_cells
from transmod.quantities.effects import natural_tables
from transmod.quantities.matrices import initial_probs, matrix_table
from transmod.quantities.profiles import profile_limits
from transmod.quantities.table import Table
from transmod.quantities.uncertainty import ALPHA, Intervals
from transmod.storage import migrations
from transmod.support.errors import NoAnswerError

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


def _check_no_ids(problem: Problem, also: Any) -> None:
    """A lookup that a formula names would keep the ids in a file that is meant to have none."""
    names = {problem.options["groups"], problem.random_column, also} - {None}
    for design in problem.designs.values():
        for factor in design.factors.values():
            if any(item.column in names or item.is_mean for item in factor.variables):
                ids = {
                    label
                    for name in names
                    for label in columns.as_levels(problem.panel.column(name)).categories
                }
                for name, item in problem.spec.scope.objects.items():
                    if name in factor.code and ids.intersection(map(columns.plain, _keys(item))):
                        raise ValueError(
                            f"The data cannot be removed, since {factor.code} looks ids up in {name}. "
                            "Compute it as a column of the data, and refit."
                        )


def problem_state(problem: Problem, remove_data: bool = False, also: Any = None) -> dict[str, Any]:
    """Of the data, only the columns that the model reads, and the column ``also``, are kept."""
    scope, keep = problem.spec.scope, problem.has_data and not remove_data
    if remove_data and problem.has_data:
        _check_no_ids(problem, also)
    frame, used, courses = (
        problem.panel.frame if keep else None,
        [*problem.used_columns, also],
        problem.courses,
    )
    objects = {name: item for name, item in scope.objects.items() if not isinstance(item, ModuleType)}
    return {
        "format": FORMAT,
        "model": problem.name,
        "formula": problem.formula,
        "options": to_plain({**problem.options, "family": _family_state(problem.options["family"])}),
        "arrays": problem.spec.arrays,
        "columns": [name for name in scope.columns if name in used],
        "text": [name for name in scope.text if name in used],
        "derived": scope.derived,
        "modules": {name: item.__name__ for name, item in scope.objects.items() if name not in objects},
        "objects": to_plain(objects),
        "learned": to_plain({name: item for name, item in problem.learned.items() if name != "courses"}),
        "courses": {name: _written(item, _COURSE) for name, item in courses.items()}
        if "courses" in problem.learned
        else None,
        "data": None if frame is None else frame_state(frame.loc[:, frame.columns.isin(used)]),
        "only": problem.only if keep else None,
    }


def _kept_without_data(fit: Fit) -> dict[str, Any]:
    """What summaries and intervals would otherwise compute from the rows."""
    problem = fit.problem
    makers: dict[str, Callable[[], Table]] = {}
    if problem.has_small_matrix:
        makers["transition_probs"] = lambda: matrix_table(fit, None, None, Intervals())
        makers["initial_probs"] = lambda: initial_probs(fit, intervals=Intervals())
    for name, table in natural_tables(problem).items():
        makers[name] = partial(table.make, fit, intervals=Intervals())
    tables = {}
    for name, make in makers.items():
        with contextlib.suppress(NoAnswerError):
            tables[name] = frame_state(make())
    boundary = {"points": profile_limits(fit, ALPHA)[0], "critical": fit.reference.critical(ALPHA)}
    return {"empty_cells": empty_cells(fit), "tables": tables, "boundary": boundary}


def fit_state(fit: Fit, remove_data: bool = False) -> dict[str, Any]:
    problem, record = (
        fit.problem,
        {**fit.record, "settings": {**fit.settings, "use_t": fit.use_t}},
    )
    state = problem_state(problem, remove_data, (fit.settings["cov_kwds"] or {}).get("groups"))
    if remove_data and problem.has_data:
        record |= _kept_without_data(fit)
    return {**state, "estimate": _written(fit.estimate, _ESTIMATE), "record": record}


def rebuild(kind: type[Problem], state: dict[str, Any]) -> Problem | Fit:
    """Rebuild a problem or a fit from a saved state of any format up to the current one."""
    if state["format"] == 1:
        state = migrations.from_format_1(state)
    options = from_plain(state["options"])
    options = {**kind.defaults, **options, "family": _family_from(options["family"])}
    modules = {name: importlib.import_module(module) for name, module in state["modules"].items()}
    scope = Scope(
        state["columns"],
        {**modules, **from_plain(state["objects"])},
        state["text"],
        state["derived"],
        options["time"],
    )
    learned = from_plain(state["learned"])
    if state["courses"] is not None:
        learned["courses"] = {name: Course(**_read(item, _COURSE)) for name, item in state["courses"].items()}
    data = None if state["data"] is None else frame_from(state["data"])
    problem = kind(Spec(state["formula"], options, scope, state["arrays"]), data, learned, only=state["only"])
    if "estimate" not in state:
        return problem
    return Fit(problem, Estimate(**_read(state["estimate"], _ESTIMATE)), state["record"])
