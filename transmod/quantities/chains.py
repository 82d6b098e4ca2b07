"""A fitted chain's probabilities at given covariates, as functions of the parameters."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import pandas as pd

from transmod.chain.summaries import SeveralClasses, UnknownRow
from transmod.core.problem import Problem
from transmod.data.columns import unused_name
from transmod.data.factors import Values
from transmod.quantities.uncertainty import ZERO, OfParams
from transmod.support.arrays import Array
from transmod.support.errors import NoAnswerError
from transmod.support.tolerances import OUT_OF_ORDER


def grid(problem: Problem, part: str) -> Array:
    """The numbers of a part's flat (equation, column) coefficients."""
    shape = len(problem.layout.parts[part].equations), len(problem.designs[part].names)
    return np.arange(shape[0] * shape[1]).reshape(shape)


def transitions(
    problem: Problem, values: Values, n_rows: int, nodes: Array | None, group: Array | None = None
) -> OfParams:
    """The (node, row, history, next state) probabilities, NaN from a history that the fit knows nothing
    about.

    ``group`` says which of the (node, group, dimension) values each row takes.
    """
    design, index = problem.history_design(values, n_rows)
    if group is not None and nodes is not None:
        design, index = design[..., index], np.arange(n_rows)
    return on_design(problem, design, index, nodes, group)


def on_design(
    problem: Problem, design: Array, index: Array, nodes: Array | None, group: Array | None = None
) -> OfParams:
    """``transitions`` for a (history or 1, column, pattern) design and each row's pattern."""
    law = problem.transition_law(design, grid(problem, "transition"), group if nodes is not None else None)
    in_order = len(index) == design.shape[-1] and np.array_equal(index, np.arange(len(index)))

    def of_params(params: Array) -> Array:
        probs = law.one_step(*problem.layout.on_design("transition", params, nodes), 0).probs
        if np.nanmin(probs, initial=0) < OUT_OF_ORDER:
            raise NoAnswerError(
                "At these covariates the nonproportional terms put the thresholds out of order, so there is "
                "no law. Stay within the range of the data."
            )
        probs[probs < ZERO] = 0
        return (probs if in_order else probs[..., index]).transpose(2, 3, 1, 0)

    return of_params


def first_histories(
    problem: Problem, values: Values, n_rows: int, nodes: Array | None, group: Array | None = None
) -> OfParams:
    """The (node, row, history) law at a track's first row."""
    part = problem.first_part
    if part == "initial":
        rows = problem.designs[part].evaluate(values, n_rows)
        design, index = problem.determined(part, rows.matrix)[None], rows.index
    else:
        design, index = problem.history_design(values, n_rows)
        design = np.nan_to_num(design) if len(design) > 1 else design
    start = problem.first_law(design, grid(problem, part)).take(
        index, np.zeros(n_rows, dtype=int) if group is None else group
    )
    return lambda params: start.first(*problem.layout.on_design(part, params, nodes), 0).probs.transpose(
        1, 2, 0
    )


def history_index(problem: Problem, histories: Array, name: str = "from") -> pd.Index:
    """States, or for a chain of higher order tuples of them, oldest first."""
    return pd.Index(
        [problem.space.history_label(history) for history in histories], name=name, tupleize_cols=False
    )


def crossed(*levels: pd.Index) -> pd.MultiIndex:
    """The product of indexes, with labels kept as they are."""
    places = np.indices([len(level) for level in levels]).reshape(len(levels), -1)
    labels: list[pd.Index] = []
    codes = []
    for level, at in zip(levels, places, strict=True):
        nested = isinstance(level, pd.MultiIndex)
        labels += level.levels if nested else [level]
        codes += [own[at] for own in level.codes] if nested else [at]
    return pd.MultiIndex(
        labels, codes, names=distinct_names([level.name for level in labels]), verify_integrity=False
    )


def distinct_names(names: list[Any]) -> list[Any]:
    """Our index levels come after the caller's, so they are the ones to yield. None may be a column's."""
    found: list[Any] = []
    for name in names:
        found.append(
            unused_name(name, [*found, "estimate", "se", "lower", "upper", "pvalue"])
            if isinstance(name, str)
            else name
        )
    return found


def unknown_row_message(problem: Problem, history: int) -> str:
    label = problem.space.history_label(history)
    state = label[-1] if problem.space.depth > 1 else label
    if not problem.may_be_unseen(history):
        return (
            f"The data do not determine the moves from {label!r} at these covariates. Use fewer terms or "
            "states, or stay within the combinations of covariates that occur."
        )
    return (
        f"The moves from {label!r} are unknown, since it is never an origin in the data at these covariates. "
        f"If it is never left, refit with absorbing=[{state!r}]. Otherwise use fewer interactions with the "
        "lags."
    )


@contextmanager
def explained(problem: Problem) -> Iterator[None]:
    """Put labels on the errors of the chain algebra."""
    try:
        yield
    except UnknownRow as error:
        raise NoAnswerError(unknown_row_message(problem, error.history)) from None
    except SeveralClasses as error:
        first, second = (problem.space.history_label(history) for history in error.histories)
        raise NoAnswerError(
            f"The chain has no single stationary law: {first!r} and {second!r} are absorbing, or in separate "
            "closed classes, so the long run depends on the start. Use absorption() or occupancy()."
        ) from None


def state_index(problem: Problem, name: str = "state", which: Array | slice = slice(None)) -> pd.Index:
    return pd.Index(problem.space.labels, name=name, tupleize_cols=False)[which]
