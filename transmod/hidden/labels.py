"""Put hidden states in their canonical order, and angles in their range."""

import numpy as np
from scipy.optimize import linear_sum_assignment

from transmod.core.search import relabelling
from transmod.families.circular import wrap
from transmod.hidden.problem import HiddenProblem
from transmod.support.arrays import Array


@relabelling.register
def _relabelling(problem: HiddenProblem, w: Array, like: Array | None) -> tuple[Array, Array] | None:
    order, offset = np.arange(problem.k_states), np.zeros(len(w))
    emissions = problem.sources[0].emissions
    if like is not None and not problem.is_labelled:
        gaps = [
            (w[item.columns][None] - like[item.columns][:, None]) / problem.unit(name)
            for response, emission in zip(problem.responses, emissions, strict=True)
            for name, item in zip(response.designs, emission.predictors, strict=True)
        ]
        order = linear_sum_assignment(sum(np.minimum(gap**2, 9).mean(axis=2) for gap in gaps))[1]
    elif not problem.is_labelled and problem.sort_by is not None:
        number, response = next(
            pair for pair in enumerate(problem.responses) if problem.sort_by in pair[1].designs
        )
        values = emissions[number].family.natural(emissions[number].eta(w, None, order))
        by_row = values[list(response.designs).index(problem.sort_by)]
        order = np.argsort(by_row.reshape(problem.k_states, -1).mean(axis=1), kind="stable")
    elif not problem.is_labelled:
        emission = next((item for item in emissions if not item.family.circular), emissions[0])
        means = emission.family.mean(*emission.family.natural(emission.eta(w, None, order)))
        means = (wrap(means) if emission.family.circular else means).reshape(
            -1, problem.k_states, means.shape[-1]
        )[0]
        order = np.argsort(
            means.mean(axis=1)
            if emission.observed is None or means.shape[1] == 1
            else means[:, emission.observed].mean(axis=1),
            kind="stable",
        )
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
