"""Predictions of each row, one step ahead."""

from functools import singledispatch
from typing import Any

import numpy as np
import pandas as pd
from scipy import special

from transmod.core.fit import Fit
from transmod.core.mixing import mixing_of
from transmod.core.new_data import read_frame, with_fitted_groups
from transmod.core.problem import Problem
from transmod.core.variants import on_data
from transmod.estimation.estimate import Estimate
from transmod.quantities import filtering
from transmod.quantities.chains import crossed
from transmod.quantities.table import Table
from transmod.quantities.uncertainty import Answer, Intervals, tabulate
from transmod.support.arrays import Array
from transmod.support.errors import NoAnswerError
from transmod.support.tolerances import POSITIVE


@singledispatch
def predicted(problem: Problem, params: Array, nodes: filtering.Nodes = None) -> Array:
    """(panel row, column) predictions given each subject's past, for a model built with ``every_row``."""
    raise NotImplementedError


@singledispatch
def predicted_columns(problem: Problem) -> pd.Index:
    """The labels of the columns of ``predicted``."""
    raise NotImplementedError


@singledispatch
def bounded_predictions(problem: Problem, estimate: Estimate, answer: Answer) -> Answer:
    """The answer with the range of its cells, and with their errors where those have a closed form."""
    raise NotImplementedError


@filtering.with_other_groups
def predict(fit: Fit, data: Any = None) -> pd.DataFrame:
    problem = on_data(fit.problem, data, every_row=True)
    with np.errstate(all="ignore"):
        values = predicted(problem, fit.estimate.point)
    panel = problem.sample.panel
    return pd.DataFrame(panel.to_caller(values), panel.frame.index, predicted_columns(problem))


def prediction_table(fit: Fit, data: Any, intervals: Intervals) -> Table:
    frame = None if data is None else read_frame(fit.problem, data)
    whole = None if frame is None else with_fitted_groups(fit.problem, frame)
    problem = on_data(fit.problem, whole, every_row=True)
    panel, point = problem.sample.panel, fit.estimate.point
    rows = (panel.frame if frame is None else frame).index
    rows = rows if isinstance(rows, pd.MultiIndex) else pd.MultiIndex.from_arrays([rows])

    def of_params(params: Array) -> Array:
        return np.ravel(panel.to_caller(predicted(problem, params, nodes))[: len(rows)])

    def table(intervals: Intervals) -> Table:
        with np.errstate(all="ignore"):
            return tabulate(fit, answer, intervals)

    with np.errstate(all="ignore"):
        nodes = filtering.fixed_nodes(problem, point)
        answer = Answer(crossed(rows, predicted_columns(problem)), of_params(point), of_params)
        answer = bounded_predictions(problem, fit.estimate, answer)
    return Table.at_any_level(table, intervals)


def group_loglikes(fit: Fit, data: Any) -> pd.Series:
    problem = on_data(fit.problem, data)
    if not problem.sample.modelled.any():
        reasons = ", ".join(f"{count:,} {reason}" for reason, count in problem.sample.unused.items())
        raise NoAnswerError(f"The data have no row that the model can score: {reasons}.")
    values = mixing_of(problem).weighted_by_unit(fit.estimate.point, fit.settings["n_quad"])[0]
    return pd.Series(values, problem.sample.units.labels, name="llf")


def normal_scores(lower: Array, upper: Array, rng: np.random.Generator) -> Array:
    """Normal quantiles of a uniform draw between the cdf's two sides."""
    return np.asarray(
        special.ndtri(
            np.clip(lower + rng.random(lower.shape) * (upper - lower), POSITIVE, np.nextafter(1, 0))
        )
    )
