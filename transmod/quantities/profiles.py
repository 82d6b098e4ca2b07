"""The points at which a fit on the boundary meets its profile-likelihood limits."""

import numpy as np
import pandas as pd

from transmod.core.fit import Fit
from transmod.core.mixing import Profile, mixing_of
from transmod.estimation.boundary import allowed_fall
from transmod.support.arrays import Array
from transmod.support.checks import check_alpha


def profile_limits(fit: Fit, alpha: float) -> tuple[Array, float]:
    """The parameters at the profile-likelihood limits, and by how much to stretch the changes there."""
    critical, estimate = fit.reference.critical(alpha), fit.estimate
    if not estimate.drift.any():
        return np.zeros((0, len(estimate.point))), 1.0
    if not fit.problem.has_data:
        # A file of format 1 has no limits, so its empty cells could be anything.
        kept = fit.record.get(
            "boundary", {"points": [estimate.point - 5 * estimate.drift], "critical": critical}
        )
        return np.asarray(kept["points"]), allowed_fall(critical) / allowed_fall(kept["critical"])
    if critical not in fit.boundaries:
        fit.boundaries[critical] = _boundary_points(fit, critical)
    return fit.boundaries[critical], 1.0


def _boundary_points(fit: Fit, critical: float) -> Array:
    problem, estimate, coordinates = fit.problem, fit.estimate, fit.coordinates
    point = coordinates.z(problem.working(estimate.point))
    drift = point - coordinates.z(problem.working(estimate.point - estimate.drift))
    shown = estimate.shown[: len(coordinates.jacobian)]
    infinite = (-np.sign(shown)[:, None] * coordinates.jacobian)[np.isinf(shown)]
    profile = Profile(estimate.point, coordinates, point, drift, infinite, critical)
    with np.errstate(all="ignore"):
        return mixing_of(problem).profile_limits(profile, fit.settings["n_quad"])


def open_limits(fit: Fit, alpha: float) -> Array:
    """For each infinite parameter, the limit on its finite side."""
    estimate, (points, stretch) = fit.estimate, profile_limits(fit, alpha)
    side = -np.sign(estimate.drift)
    reached = (points * side).max(axis=0, initial=-np.inf) + np.log(stretch)
    came_back = reached > estimate.point * side + np.abs(estimate.drift)
    return np.where(came_back, reached * side, np.nan)


def parameter_limits(fit: Fit, alpha: float) -> pd.DataFrame:
    """Wald intervals, with the lower and upper limits in columns 0 and 1.

    An infinite coefficient has a profile-likelihood limit on its finite side.
    """
    check_alpha(alpha)
    params, margin = fit.params.to_numpy(), fit.reference.critical(alpha) * fit.bse.to_numpy()
    lower, upper = params - margin, params + margin
    if np.isinf(params).any():
        limit = open_limits(fit, alpha)
        lower = np.select([params == -np.inf, params == np.inf], [params, limit], lower)
        upper = np.select([params == np.inf, params == -np.inf], [params, limit], upper)
    return pd.DataFrame({0: lower, 1: upper}, fit.params.index)
