"""Put several fits on the rows that all of them can use."""

from collections.abc import Sequence
from functools import singledispatch
from typing import Any

import numpy as np
import pandas as pd

from transmod.core.fit import Fit
from transmod.core.fitting import refit
from transmod.core.problem import Problem
from transmod.core.variants import narrowed
from transmod.inference.nesting import check_comparable
from transmod.support.arrays import Array

_MOST_ROUNDS = 10
"""Two or three rounds of narrowing settle any ordinary panel."""
_SINGLE_PRECISION = 1e-6
"""Outcomes are the same if one fit had them as 32-bit numbers."""


def _matching(problem: Problem, other: Problem) -> Array:
    """For each of a model's panel rows, the other's row of the same group and time, or -1."""
    ours, theirs = problem.sample.panel, other.sample.panel
    if ours.clock.rule.get("size") != theirs.clock.rule.get("size") or (ours.groups is None) != (
        theirs.groups is None
    ):
        raise ValueError("The fits are of different data: their groups or their steps differ.")
    same = (
        ours.labels.equals(theirs.labels)
        and np.array_equal(ours.position, theirs.position)
        and np.array_equal(ours.group, theirs.group)
    )
    if same and np.array_equal(ours.clock.origins, theirs.clock.origins):
        return np.arange(len(ours))
    by_time = ours.clock.rule["unit"] == "row" and ours.time is not None
    keys = [
        pd.MultiIndex.from_arrays(
            [panel.labels[panel.group], panel.times() if by_time or panel.time is not None else panel.step]
        )
        for panel in (ours, theirs)
    ]
    return np.asarray(keys[1].get_indexer(keys[0]))


def _check_same_data(problem: Problem, other: Problem, matches: Array) -> None:
    rows = np.flatnonzero(matches >= 0)
    if not (problem.sample.modelled[rows] & other.sample.modelled[matches[rows]]).any():
        raise ValueError("The fits are of different data: they have no modelled row in common.")
    for ours, theirs in zip(problem.outcome_numbers(), other.outcome_numbers(), strict=True):
        differ = np.abs(ours[rows] - theirs[matches[rows]]) > _SINGLE_PRECISION * np.abs(ours[rows])
        if differ.any():
            raise ValueError(
                "The fits are of different data: their outcomes differ at "
                f"{problem.sample.panel.describe(rows[np.argmax(differ)])}."
            )
    groups = problem.sample.panel.group[rows], other.sample.panel.group[matches[rows]]
    both = problem.sample.modelled[rows] & other.sample.modelled[matches[rows]]
    weights = [
        item.sample.weights.group[group][both] * item.sample.weights.scale
        for item, group in zip((problem, other), groups, strict=True)
    ]
    if (
        problem.sample.weights.row is None
        and other.sample.weights.row is None
        and not np.allclose(weights[0], weights[1])
    ):
        raise ValueError("The fits are of different data: their weights differ.")


@singledispatch
def on_same_history(first: Problem, problems: list[Any]) -> list[Any]:
    """Variants of models of one kind that need the same history before a row."""
    return problems


def common_models(problems: Sequence[Problem]) -> list[Problem]:
    """The models themselves if they already use the same rows."""
    for other in problems[1:]:
        check_comparable(problems[0], other)
        _check_same_data(problems[0], other, _matching(problems[0], other))
    found: list[Any] = on_same_history(problems[0], list(problems))
    for _ in range(
        _MOST_ROUNDS
    ):  # Dropping a step can end a stretch that one fit summed over, so repeat until stable.
        fewer = [_narrowed(problem, found) for problem in found]
        if all(new is old for new, old in zip(fewer, found, strict=True)):
            return found
        found = fewer
    raise ValueError("The fits cannot be put on the same rows. Drop the incomplete rows from the data first.")


def _narrowed(problem: Problem, problems: Sequence[Problem]) -> Problem:
    usable = {name: marks.copy() for name, marks in problem.sample.usable.items()}
    for other in (other for other in problems if other is not problem):
        matches = _matching(problem, other)
        for name in usable:
            usable[name] &= np.append(other.sample.usable[name], False)[matches]
    if all(np.array_equal(usable[name], marks) for name, marks in problem.sample.usable.items()):
        return problem
    return narrowed(problem, usable, problem.sample.panel)


def common_fits(fits: Sequence[Fit]) -> list[Fit]:
    """Refit those whose rows change."""
    problems = common_models([fit.problem for fit in fits])
    return [
        fit if problem is fit.problem else refit(fit, problem)
        for fit, problem in zip(fits, problems, strict=True)
    ]
