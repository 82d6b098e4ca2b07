"""The points at which a fit on the boundary meets its profile-likelihood limits."""

from typing import TYPE_CHECKING

import numpy as np

from transmod.arrays import Array
from transmod.estimation.boundary import profile_points
from transmod.estimation.mixed import marginal_at

if TYPE_CHECKING:
    from transmod.models.results import PanelResults


def boundary_points(results: "PanelResults", critical: float) -> Array:
    """(point, parameter)."""
    model, estimate, coordinates = results.model, results.estimate, results.coordinates
    point = coordinates.z(model.working(estimate.point))
    drift = point - coordinates.z(model.working(estimate.point - estimate.drift))
    shown = estimate.shown[: len(coordinates.jacobian)]
    infinite = (-np.sign(shown)[:, None] * coordinates.jacobian)[np.isinf(shown)]
    with np.errstate(all="ignore"):
        if not model.layout.random:
            objective, none = coordinates.objective(model.total), np.zeros(len(point), dtype=bool)
            found = profile_points(objective, coordinates, point, drift, infinite, none, critical)
            return np.asarray(estimate.point + (found - point) @ coordinates.jacobian.T)
        integrand = model.integrand(coordinates)
        theta = integrand.theta(
            point, integrand.covariance.factor(estimate.point[len(model.layout.coefficients) :])
        )
        effect, dimension = np.nonzero(integrand.covariance.free)
        vanished = np.append(
            np.zeros(len(point), dtype=bool), (effect == dimension) & (np.abs(theta[len(point) :]) < 1e-5)
        )
        marginal = marginal_at(integrand, theta, results.settings["n_quad"])
        found = profile_points(
            marginal,
            coordinates,
            theta,
            np.pad(drift, (0, len(effect))),
            np.pad(infinite, ((0, 0), (0, len(effect)))),
            vanished,
            critical,
        )
        return np.reshape([integrand.params(item) for item in found], (len(found), len(estimate.point)))


def open_limits(results: "PanelResults", alpha: float) -> Array:
    """For each infinite parameter, the limit on its finite side."""
    estimate, (points, stretch) = results.estimate, results.boundary(alpha)
    side = -np.sign(estimate.drift)
    reached = (points * side).max(axis=0, initial=-np.inf) + np.log(stretch)
    came_back = reached > estimate.point * side + np.abs(estimate.drift)
    return np.where(came_back, reached * side, np.nan)
