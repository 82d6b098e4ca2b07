"""Put hidden states in their canonical order, and angles in their range."""

import numpy as np
from scipy.optimize import linear_sum_assignment

from transmod.core.search import relabelling
from transmod.families.circular import wrap
from transmod.hidden.problem import HiddenProblem
from transmod.support.arrays import Array


def _sort_keys(problem: HiddenProblem, w: Array) -> Array:
    """Each state's value of ``sort_by``, or else its mean of the first non-circular response."""
    emissions, states = problem.sources[0].emissions, np.arange(problem.k_states)
    for response, emission in zip(problem.responses, emissions, strict=True):
        if problem.sort_by in response.designs:
            natural = emission.family.natural(emission.eta(w, None, states))
            by_row = dict(zip(response.designs, natural, strict=True))[problem.sort_by]
            return np.asarray(by_row.reshape(len(states), -1).mean(axis=1))
    emission = next((item for item in emissions if not item.family.circular), emissions[0])
    means = emission.family.mean(*emission.family.natural(emission.eta(w, None, states)))
    means = (wrap(means) if emission.family.circular else means).reshape(-1, len(states), means.shape[-1])[0]
    if emission.observed is not None and means.shape[1] > 1:
        means = means[:, emission.observed]
    return np.asarray(means.mean(axis=1))


def _sorted(problem: HiddenProblem, w: Array) -> Array:
    """The order that puts the lowest states first, as far as the options allow."""
    keys = _sort_keys(problem, w)
    if not problem.has_meaning:
        return np.argsort(keys, kind="stable")
    return np.asarray(min(problem.symmetries, key=lambda order: keys[order].tolist()))


def _nearest(problem: HiddenProblem, w: Array, like: Array) -> Array:
    """The order in which the emissions are most like those of another fit."""
    gaps = [
        (w[item.columns][None] - like[item.columns][:, None]) / problem.unit(name)
        for response, emission in zip(problem.responses, problem.sources[0].emissions, strict=True)
        for name, item in zip(response.designs, emission.predictors, strict=True)
    ]
    costs = np.sum([np.minimum(gap**2, 9).mean(axis=2) for gap in gaps], axis=0)
    if not problem.has_meaning:
        return np.asarray(linear_sum_assignment(costs)[1])
    orders = problem.symmetries
    return np.asarray(orders[costs[np.arange(problem.k_states), orders].sum(axis=1).argmin()])


@relabelling.register
def _relabelling(problem: HiddenProblem, w: Array, like: Array | None) -> tuple[Array, Array] | None:
    order, offset = np.arange(problem.k_states), np.zeros(len(w))
    emissions = problem.sources[0].emissions
    if problem.can_be_sorted and not problem.options["by_move"]:
        order = _sorted(problem, w) if like is None else _nearest(problem, w, like)
    for emission in emissions:
        if emission.family.circular:
            columns = emission.predictors[0].columns
            angles = w[columns].mean(axis=1, keepdims=True)[order]
            offset[columns] = (
                2
                * np.pi
                * np.rint(
                    ((wrap(angles) if like is None else like[columns].mean(axis=1, keepdims=True)) - angles)
                    / (2 * np.pi)
                )
            )
    if np.array_equal(order, np.arange(problem.k_states)) and not offset.any():
        return None
    return permutation(problem, order), offset


def permutation(problem: HiddenProblem, order: Array) -> Array:
    """The linear map of working coefficients under which state ``order[k]`` becomes state ``k``."""
    identity = np.eye(problem.n_working + 1)[:, :-1]
    matrix = np.zeros((problem.n_working, problem.n_working))
    for name, columns in problem.columns.items():
        if columns.size == 0:
            continue
        if name == "transition" and problem.order:
            old = np.ravel_multi_index(
                order[problem.space.histories[problem.moves[:, 0]]].T, (problem.k_states,) * problem.order
            )
            matrix[columns] = identity[columns[problem.equations[old, order[problem.moves[:, 1]]]]]
        elif name in ("transition", "initial"):
            logits = identity[np.vstack([np.full(columns.shape[1], -1), columns])[order]]
            matrix[columns] = logits[1:] - logits[0]
        else:
            matrix[columns] = identity[columns[order]]
    return matrix
