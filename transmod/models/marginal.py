"""The log-likelihood as a function of the parameters that users see, with any random effects integrated
out."""

from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from transmod.arrays import Array
from transmod.estimation.effects import LOG_ZERO
from transmod.estimation.likelihood import Evaluation
from transmod.estimation.mixed import marginal_at

if TYPE_CHECKING:
    from transmod.models.base import PanelModel

FINITE_POINT = "finite_point"
"""The key in ``params.attrs`` under which a fit leaves the point behind its infinite coefficients."""


def finite_params(model: "PanelModel", params: Any) -> Array:
    """A checked vector, with infinite entries replaced by finite ones that give the same probabilities."""
    names, point = model.layout.names, getattr(params, "attrs", {}).get(FINITE_POINT)
    if isinstance(params, pd.Series) and set(params.index) == set(names):
        params = params[names]
    vector = np.asarray(params, dtype=float)
    if vector.shape != (len(names),):
        raise ValueError(
            f"Expected {len(names)} parameters, in the order of model.exog_names, not {vector.shape}."
        )
    if np.isfinite(vector).all():
        return vector
    # Two infinite coefficients can have a finite sum, which only the fit that produced them knows.
    if point is not None and point[0] == fingerprint(vector):
        return np.frombuffer(point[1]).copy()
    equations = [
        name.split(":")[0] if "]:" in name else ""
        for name, x in zip(model.layout.coefficients, vector, strict=False)
        if not np.isfinite(x)
    ]
    if np.isnan(vector).any() or len(set(equations)) < len(equations):
        raise ValueError(
            "These parameters have NaN, or several infinite values in one equation. Pass a fit's own "
            "params as they are, or use large finite values."
        )
    return np.asarray(np.nan_to_num(vector, posinf=-2 * LOG_ZERO, neginf=2 * LOG_ZERO))


def fingerprint(params: Array) -> bytes:
    return np.where(np.isnan(params), np.nan, params).tobytes()


def by_group(model: "PanelModel", params: Array, n_quad: int | None) -> tuple[Array, Array]:
    """Each unit's log-likelihood and score, without the unit's weight."""
    matrix = model.working_map[0]
    if not model.layout.random:
        values, scores = model.likelihood.by_group(model.working(params))
        return values[0], scores[0] @ matrix
    integrand, theta = model.integrand_at(params)
    with np.errstate(all="ignore"):
        values, scores = marginal_at(integrand, theta, n_quad).by_group(theta, 1)
    covariance, spreads = model.layout.covariance, params[matrix.shape[1] :]
    steps = 1e-6 * np.eye(len(spreads))
    slopes = [
        integrand.theta(theta[:0], covariance.factor(spreads + step) - covariance.factor(spreads - step))
        / 2e-6
        for step in steps
    ]
    return values, np.hstack(
        [scores[:, : len(matrix)] @ matrix, scores[:, len(matrix) :] @ np.transpose(slopes)]
    )


def weighted_by_group(model: "PanelModel", params: Any, n_quad: int | None) -> tuple[Array, Array]:
    values, scores = by_group(model, finite_params(model, params), n_quad)
    weights = model.sample.units.weights * model.sample.weights.scale
    return values * weights, scores * weights[:, None]


def total(model: "PanelModel", params: Any, order: int, n_quad: int | None) -> Evaluation:
    params = finite_params(model, params)
    if not model.layout.random:
        matrix, scale = model.working_map[0], model.sample.weights.scale
        value, gradient, hessian = model.total(model.working(params), order)
        return Evaluation(
            scale * value,
            scale * gradient @ matrix,
            scale * matrix.T @ hessian @ matrix if order == 2 else hessian,
        )
    values, scores = weighted_by_group(model, params, n_quad)
    hessian = np.zeros((len(params),) * 2)
    if order == 2:
        sizes = np.abs(model.working_map[0] / model.by_part(model.unit)[:, None]).max(axis=0)
        for number, step in enumerate(np.diag(1e-3 / np.append(sizes, np.ones(len(params) - len(sizes))))):
            up, down = (
                weighted_by_group(model, params + sign * step, n_quad)[1].sum(axis=0) for sign in (1, -1)
            )
            hessian[number] = (up - down) / (2 * step[number])
    return Evaluation(float(values.sum()), scores.sum(axis=0), (hessian + hessian.T) / 2)
