"""Draw new outcomes from a fitted or fixed model."""

from functools import singledispatch
from typing import Any

import numpy as np
import pandas as pd

from transmod.components.sample import Weights
from transmod.core.fit import Fit
from transmod.core.new_data import read_frame
from transmod.core.problem import Problem
from transmod.data import columns
from transmod.data.factors import derived_columns
from transmod.quantities.draws import Drawn, panel_of
from transmod.quantities.horizon import read_start
from transmod.support.arrays import Array, ranges
from transmod.support.checks import check_limit


@singledispatch
def draw_columns(
    problem: Problem,
    params: Array,
    frame: pd.DataFrame,
    law: Array | None,
    keep_missing: bool,
    rng: np.random.Generator,
) -> Drawn:
    """New outcomes for the rows of a frame. ``law`` is that of the first histories, if the caller gave
    one."""
    raise NotImplementedError


def simulate(fit: Fit, data: Any = None, *, start: Any = None, rng: Any = None) -> pd.DataFrame:
    """A copy of the data with outcomes drawn from the model, which fits straight back."""
    derived = fit.problem.spec.scope.derived.items()
    ours = [name for code, entry in derived for name in derived_columns(code, entry["width"])]
    return simulated_frame(fit, data, start, rng).drop(columns=ours)


def simulated_frame(fit: Fit, data: Any, start: Any, rng: Any, like: Problem | None = None) -> pd.DataFrame:
    """With the columns that the formulas derived, as a refit needs, and those that the model ``like``
    reads."""
    problem = fit.problem
    rng, law = np.random.default_rng(rng), read_start(problem, start)
    frame = problem.panel.frame if data is None else read_frame(problem, data)
    if like is not None and (
        extra := [name for name in like.used_columns if name not in columns.column_names(frame)]
    ):
        theirs = like.panel.frame[extra]
        frame = (
            frame.assign(**{str(name): theirs[name].array for name in extra})
            if len(frame) == len(theirs)
            else frame.join(theirs)
        )
    frame = _one_row_per_subject(problem, frame)
    with np.errstate(all="ignore"):
        drawn = draw_columns(problem, fit.estimate.point, frame, law, data is None, rng)
    if len(drawn.rows) > len(frame):
        return _with_entries(frame, drawn)
    return frame.assign(**drawn.columns)


def _with_entries(frame: pd.DataFrame, drawn: Drawn) -> pd.DataFrame:
    """Add the rows of entries at absent steps, with whatever is known there, and sort all by group and
    time."""
    keys = [key for key in frame.index.names if key is not None and key not in frame.columns]
    flat = frame.reset_index(keys)
    result = {}
    for name, values in flat.items():
        if name not in drawn.columns:
            known = drawn.panel.column(name)
            column = pd.Series(columns.take(known, drawn.rows))
            is_text = isinstance(known, pd.Categorical) and not isinstance(values.dtype, pd.CategoricalDtype)
            result[name] = column.astype(object) if is_text else column
    whole = pd.DataFrame(result).assign(**drawn.columns)
    whole = whole[list(dict.fromkeys([*flat.columns, *drawn.columns]))].iloc[
        np.argsort(drawn.rows, kind="stable")
    ]
    return whole.set_index(keys) if keys else whole.reset_index(drop=True)


def _one_row_per_subject(problem: Problem, frame: pd.DataFrame) -> pd.DataFrame:
    """Repeat each group as often as its frequency weight says, under new ids."""
    name = problem.options["freq_weights"]
    if name not in columns.column_names(frame):
        return frame
    panel = panel_of(problem, frame)
    rows = np.flatnonzero(~columns.is_missing(panel.column(name)))
    copies = Weights.read(panel, {"freq_weights": name, "sampling_weights": None}, rows, False).frequency
    if (copies % 1).any():
        raise ValueError(
            f"Simulation needs whole numbers in {name!r}, since each stands for that many subjects."
        )
    check_limit("unobserved steps", float(copies @ np.diff(panel.starts)), "Simulate on a smaller design.")
    groups = np.repeat(np.arange(len(copies)), copies.astype(int))
    lengths, serial = (
        np.diff(panel.starts)[groups],
        ranges(np.zeros(len(copies), dtype=int), copies.astype(int)),
    )
    keys = [key for key in frame.index.names if key is not None and key not in frame.columns]
    result = (
        frame.reset_index(keys)
        .iloc[panel.source[ranges(panel.starts[groups], lengths)]]
        .reset_index(drop=True)
    )
    if problem.random_column not in (None, panel.groups):
        result[problem.random_column] = pd.factorize(result[problem.random_column])[0] * int(
            copies.max()
        ) + np.repeat(serial, lengths)
    return result.assign(**{str(panel.groups): np.repeat(np.arange(len(groups)), lengths), name: 1})
