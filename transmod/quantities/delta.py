"""Errors and intervals for any function of a fit."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from transmod.core.fit import Fit
from transmod.quantities.table import Table
from transmod.quantities.uncertainty import Answer, Intervals, OfParams, tabulate
from transmod.support.arrays import Array


def statistic_of(fit: Fit, statistic: Callable[[Fit], Any] | None) -> pd.Series:
    """A caller's statistic as labelled numbers. By default, the parameters."""
    found = fit.params if statistic is None else statistic(fit)
    if isinstance(found, pd.DataFrame):
        found = found["estimate"] if "estimate" in found else found.stack(future_stack=True)
    elif isinstance(found, Mapping):
        found = pd.Series(found)
    elif not isinstance(found, pd.Series):
        found = pd.Series(np.ravel(found))
    if found.dtype.kind not in "biuf":
        raise ValueError(
            "statistic must return a number, a vector or mapping of numbers, or a table of estimates. It "
            f"returned {found.iloc[0] if len(found) else found!r:.80}."
        )
    return found


def as_function(fit: Fit, statistic: Callable[[Fit], Any]) -> OfParams:
    """The statistic at other parameters. Those fits count as fixed, so it spends no time on their errors."""
    details = {**fit.estimate.details, "fixed": True}
    # Tables that were kept without the data would not move, and angles must not jump by a turn.
    record = {**fit.record, "tables": {}, "aligned": True}

    def of_params(params: Array) -> Array:
        none = fit.estimate.flat[:, :0]
        estimate = replace(
            fit.estimate, point=params, root=none, flat=none, drift=np.zeros_like(params), details=details
        )
        return np.asarray(statistic_of(Fit(fit.problem, estimate, record), statistic), dtype=float)

    return of_params


def delta(fit: Fit, statistic: Callable[[Fit], Any], log: bool, intervals: Intervals) -> Table:
    found = statistic_of(fit, statistic)
    value = found.to_numpy(float)
    if log and (value < 0).any():
        raise ValueError(
            f"log=True is for a statistic that is never negative, but this one is {np.nanmin(value):.4g}."
        )
    answer = Answer(found.index, value, as_function(fit, statistic), 0.0 if log else -np.inf)

    def table(intervals: Intervals) -> Table:
        with np.errstate(all="ignore"):
            return tabulate(fit, answer, intervals)

    return Table.at_any_level(table, intervals)
