"""Continuous families on the positive numbers and the unit interval."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy import special

from transmod.families.base import Density, Family, moments
from transmod.families.real import normal_density
from transmod.support.arrays import Array
from transmod.support.tolerances import POSITIVE

_LARGE_SHAPE = 1e4
"""Beyond this shape Stirling's series replaces the gamma functions, whose differences lose their digits."""
_BELOW_ONE = 1 - 1e-16
"""The largest float below one, for draws that would round to the edge of the support."""


class Positive(Family):
    """A family of strictly positive numbers."""

    mean_range = (0, np.inf)
    support = "positive numbers; for data with exact zeros use the family zero_inflated_gamma"

    def supports(self, y: Array) -> Array:
        return y > 0

    def feature(self, y: Array) -> Array:
        return np.asarray(np.log(y))


class Gamma(Positive):
    """Gamma, with ``mean`` and ``sd``."""

    name = "gamma"
    parameters = {"mean": "log", "sd": "log"}

    def density(self, y: Array, eta: Sequence[Array], n_derivatives: int) -> Density:
        shape, ratio = np.exp(2 * (eta[0] - eta[1])), y * np.exp(-eta[0])
        log_y = np.log(y)
        # Written around the mean, so that a large shape does not cancel away the digits.
        deviance = shape * (log_y - eta[0] + 1 - ratio)
        large = shape > _LARGE_SHAPE
        exact = shape * (np.log(shape) - 1) - special.gammaln(shape)
        log = deviance - log_y + np.where(large, np.log(shape / (2 * np.pi)) / 2 - 1 / (12 * shape), exact)
        if n_derivatives == 0:
            return Density(log, [], {})
        exact = shape * (np.log(shape) - special.digamma(shape))
        by_shape, by_mean = deviance + np.where(large, 0.5 + 1 / (12 * shape), exact), shape * (ratio - 1)
        slopes = [by_mean + 2 * by_shape, -2 * by_shape]
        if n_derivatives == 1:
            return Density(log, slopes, {})
        twice = 4 * (
            by_shape + np.where(large, -0.5 - 1 / (6 * shape), shape - shape**2 * special.zeta(2, shape))
        )
        return Density(
            log, slopes, {(0, 0): twice + 3 * by_mean - shape, (0, 1): -twice - 2 * by_mean, (1, 1): twice}
        )

    def logpdf(self, y: Array, mean: Array, sd: Array) -> Any:
        return self.density(y, [np.log(mean), np.log(sd)], 0).log

    def cdf(self, y: Array, mean: Array, sd: Array) -> Any:
        return special.gammainc((mean / sd) ** 2, np.maximum(y, 0) * mean / sd**2)

    def sample(self, rng: np.random.Generator, mean: Array, sd: Array) -> Any:
        return np.maximum(rng.gamma((mean / sd) ** 2, sd**2 / mean), POSITIVE)

    def from_moments(self, mean: Array, sd: Array) -> Sequence[Any]:
        return mean, sd


class Lognormal(Positive):
    """Lognormal, with ``meanlog`` and ``sdlog``."""

    name = "lognormal"
    parameters = {"meanlog": "identity", "sdlog": "log"}

    def density(self, y: Array, eta: Sequence[Array], n_derivatives: int) -> Density:
        log_y = np.log(y)
        found = normal_density(log_y, eta[0], eta[1], n_derivatives)
        return found._replace(log=found.log - log_y)

    def logpdf(self, y: Array, meanlog: Array, sdlog: Array) -> Any:
        return self.density(y, [meanlog, np.log(sdlog)], 0).log

    def cdf(self, y: Array, meanlog: Array, sdlog: Array) -> Any:
        return special.ndtr((np.log(np.maximum(y, POSITIVE)) - meanlog) / sdlog)

    def sample(self, rng: np.random.Generator, meanlog: Array, sdlog: Array) -> Any:
        return rng.lognormal(meanlog, sdlog)

    def mean(self, meanlog: Array, sdlog: Array) -> Any:
        return np.exp(meanlog + sdlog**2 / 2)

    def estimate(self, y: Array, weights: Array) -> Sequence[Any]:
        return moments(np.log(y), weights)


class Weibull(Positive):
    """Weibull, with ``scale`` and ``shape``."""

    name = "weibull"
    parameters = {"scale": "log", "shape": "log"}

    def density(self, y: Array, eta: Sequence[Array], n_derivatives: int) -> Density:
        shape, log_y = np.exp(eta[1]), np.log(y)
        z = shape * (log_y - eta[0])
        hazard = np.exp(np.minimum(z, 200))
        excess = hazard - 1
        curvature = {}
        if n_derivatives == 2:
            mixed = excess + z * hazard
            curvature = {(0, 0): -(shape**2) * hazard, (0, 1): shape * mixed, (1, 1): -z * mixed}
        return Density(
            eta[1] - log_y + z - hazard, [shape * excess, 1 - z * excess] if n_derivatives else [], curvature
        )

    def logpdf(self, y: Array, scale: Array, shape: Array) -> Any:
        return self.density(y, [np.log(scale), np.log(shape)], 0).log

    def cdf(self, y: Array, scale: Array, shape: Array) -> Any:
        return -np.expm1(-((np.maximum(y, 0) / scale) ** shape))

    def sample(self, rng: np.random.Generator, scale: Array, shape: Array) -> Any:
        return scale * rng.weibull(shape)

    def mean(self, scale: Array, shape: Array) -> Any:
        return scale * special.gamma(1 + 1 / shape)

    def estimate(self, y: Array, weights: Array) -> Sequence[Any]:
        mean, sd = moments(np.log(y), weights)
        shape = np.pi / (np.sqrt(6) * sd)
        return np.exp(mean + np.euler_gamma / shape), shape


class Beta(Family):
    """Beta, with ``mean`` and ``precision``, the sum of the two shapes."""

    name = "beta"
    parameters = {"mean": "logit", "precision": "log"}
    mean_range = (0, 1)
    support = "numbers strictly between 0 and 1; rescale percentages, and move exact zeros and ones inside"

    def supports(self, y: Array) -> Array:
        return (y > 0) & (y < 1)

    def logpdf(self, y: Array, mean: Array, precision: Array) -> Any:
        a, b = mean * precision, (1 - mean) * precision
        return (a - 1) * np.log(y) + (b - 1) * np.log1p(-y) - special.betaln(a, b)

    def slopes(self, y: Array, mean: Array, precision: Array) -> Sequence[Any]:
        a, b, both = mean * precision, (1 - mean) * precision, special.digamma(precision)
        by_a, by_b = np.log(y) + (both - special.digamma(a)), np.log1p(-y) + (both - special.digamma(b))
        return a * (1 - mean) * (by_a - by_b), a * by_a + b * by_b

    def cdf(self, y: Array, mean: Array, precision: Array) -> Any:
        return special.betainc(mean * precision, (1 - mean) * precision, np.clip(y, 0, 1))

    def sample(self, rng: np.random.Generator, mean: Array, precision: Array) -> Any:
        return np.clip(rng.beta(mean * precision, (1 - mean) * precision), POSITIVE, _BELOW_ONE)

    def from_moments(self, mean: Array, sd: Array) -> Sequence[Any]:
        return mean, np.maximum(mean * (1 - mean) / sd**2 - 1, 0.2)
