"""Several responses that are jointly Student's t."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy import special

from transmod.families.base import Density, log_rising, log_rising_slope
from transmod.families.multivariate import MultivariateGaussian
from transmod.support.arrays import Array

_STARTING_DF, _STARTING_SCALE = 6.0, 0.8
"""Moderately heavy tails, and about the ratio of the scale to the standard deviation that goes with them."""
_LOG_DF_LIMIT = 200.0
"""Keeps the square of ``df`` finite. The family is normal to every digit long before."""
_STEP = 1e-4
"""In ``log(df)``, for the curvature of the normalising constant, whose trigamma form cancels at large df."""


class MultivariateT(MultivariateGaussian):
    """Jointly t columns, written ``"a + b ~ 1"``, each with a ``mean`` and ``scale``, and ``corr[a,b]`` and
    one ``df``.

    The scales and correlations form the shape matrix, which is the covariance times ``(df - 2) / df``. As in
    ``StudentT``, ``mean`` is the centre, which is an expected value only if ``df > 1``. Missing columns and
    the links of the correlations are as in ``MultivariateGaussian``.

    Parameters
    ----------
    shared : list of str
        As for ``Family``. It addresses ``scale`` and ``corr`` as wholes.
    **formulas : str
        A formula for ``scale``, ``corr`` or ``df``.
    """

    name = "multivariate_t"
    _spread = "scale"
    _last_parameters = {"df": "log"}

    def kind(self, parameter: str) -> str:
        return parameter if parameter == "df" else super().kind(parameter)

    def label(self, response: str, parameter: str) -> str:
        return f"{response}.df" if parameter == "df" else parameter

    def natural(self, eta: Sequence[Array]) -> list[Array]:
        return [*super().natural(eta[:-1]), _df(eta[-1])]

    def linked(self, params: Sequence[Any]) -> list[Array]:
        return [*super().linked(params[:-1]), np.log(params[-1])]

    def density(self, y: Array, eta: Sequence[Array], n_derivatives: int) -> Density:
        """The normal log density is its peak less half the squared Mahalanobis distance. The t has the same
        peak and another function of that distance, so its derivatives follow by the chain rule."""
        size, last, df, missing = self.size, len(eta) - 1, _df(eta[-1]), np.isnan(y)
        # Without missing columns, one row stands for all.
        centre = np.where(missing, np.nan, 0.0) if missing.any() else np.zeros((size, 1))
        n_seen = (~np.isnan(centre)).sum(axis=0)
        normal = super().density(y, eta[:-1], n_derivatives)
        peak = super().density(centre, [*np.zeros(size), *eta[size:-1]], n_derivatives)
        square = np.maximum(2 * (peak.log - normal.log), 0)
        log_kernel = np.log1p(square / df)
        log = peak.log + log_rising(df / 2, n_seen / 2) - (df + n_seen) / 2 * log_kernel
        if n_derivatives == 0:
            return Density(log, [], {})
        weight = (df + n_seen) / (df + square)
        pulls = [whole - top for whole, top in zip(normal.slopes, peak.slopes, strict=True)]
        slopes = [top + weight * pull for top, pull in zip(peak.slopes, pulls, strict=True)]
        slopes.append(log_rising_slope(df / 2, n_seen / 2) + (weight * square - df * log_kernel) / 2)
        if n_derivatives == 1:
            return Density(log, slopes, {})
        second, by_distance = {}, 2 * weight / (df + square)
        for (a, b), whole in normal.curvature.items():
            top = peak.curvature[a, b] if a >= size else 0.0  # The height of the peak is free of the means.
            second[a, b] = top + weight * (whole - top) + by_distance * pulls[a] * pulls[b]
        by_df = df * (square - n_seen) / (df + square) ** 2
        second |= {(a, last): by_df * pull for a, pull in enumerate(pulls)}
        up, down = (log_rising_slope(df / 2 * np.exp(step), n_seen / 2) for step in (_STEP, -_STEP))
        second[last, last] = (up - down) / (2 * _STEP) + (
            by_df * square + df * (square / (df + square) - log_kernel)
        ) / 2
        return Density(log, slopes, second)

    def cdf(self, y: Array, *params: Any) -> Any:
        """The marginal cdf of each column."""
        size = self.size
        return np.stack(
            [special.stdtr(params[-1], (y[a] - params[a]) / params[size + a]) for a in range(size)]
        )

    def sample(self, rng: np.random.Generator, *params: Any) -> Any:
        # One divisor for all the columns of a row, so that their outliers come together.
        size, df = self.size, params[-1]
        divisor = np.sqrt(rng.chisquare(df) / df)
        scales = [scale / divisor for scale in params[size : 2 * size]]
        return super().sample(rng, *params[:size], *scales, *params[2 * size : -1])

    def estimate(self, y: Array, weights: Array) -> Sequence[Any]:
        size, normal = self.size, super().estimate(y, weights)
        scales = [_STARTING_SCALE * sd for sd in normal[size : 2 * size]]
        return *normal[:size], *scales, *normal[2 * size :], np.full(len(weights), _STARTING_DF)


def _df(log_df: Array) -> Array:
    return np.asarray(np.exp(np.clip(log_df, -_LOG_DF_LIMIT, _LOG_DF_LIMIT)))
