"""Put hidden states in their canonical order, and angles in their range."""

from typing import TYPE_CHECKING

import numpy as np
from scipy.optimize import linear_sum_assignment

from transmod.arrays import Array
from transmod.families.circular import wrap

if TYPE_CHECKING:
    from transmod.models.hmm import HMMPooled


def relabelling(model: "HMMPooled", w: Array, like: Array | None) -> tuple[Array, Array] | None:
    order, offset = np.arange(model.k_states), np.zeros(len(w))
    emissions = model.sources[0].emissions
    if like is not None and not model.is_labelled:
        gaps = [
            (w[item.columns][None] - like[item.columns][:, None]) / model.unit(name)
            for response, emission in zip(model.responses, emissions, strict=True)
            for name, item in zip(response.designs, emission.predictors, strict=True)
        ]
        order = linear_sum_assignment(sum(np.minimum(gap**2, 9).mean(axis=2) for gap in gaps))[1]
    elif not model.is_labelled:
        emission = next((item for item in emissions if not item.family.circular), emissions[0])
        means = emission.family.mean(*emission.family.natural(emission.eta(w, None, order)))
        means = (wrap(means) if emission.family.circular else means).reshape(
            -1, model.k_states, means.shape[-1]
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
    if np.array_equal(order, np.arange(model.k_states)) and not offset.any():
        return None
    return permutation(model, order), offset


def permutation(model: "HMMPooled", order: Array) -> Array:
    """The linear map of working coefficients under which state ``order[k]`` becomes state ``k``."""
    identity = np.eye(model.n_working + 1)[:, :-1]
    matrix = np.zeros((model.n_working, model.n_working))
    for name, columns in model.columns.items():
        if name == "transition" and model.order:
            old = np.ravel_multi_index(
                order[model.space.histories[model.moves[:, 0]]].T, (model.k_states,) * model.order
            )
            matrix[columns] = identity[columns[model.equations[old, order[model.moves[:, 1]]]]]
        elif name in ("transition", "initial"):
            logits = identity[np.vstack([np.full(columns.shape[1], -1), columns])[order]]
            matrix[columns] = logits[1:] - logits[0]
        else:
            matrix[columns] = identity[columns[order]]
    return matrix
