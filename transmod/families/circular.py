"""Families of angles, in radians."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy import special, stats

from transmod.families.base import Density, Family
from transmod.support.arrays import Array

_ROUNDED_ANGLE = 1e-3
"""How far a full turn may exceed 2 pi for having been written with few digits."""
_LEAST_RHO = 1e-6
"""Keeps the scale of the Cauchy draws finite. At this concentration they are all but uniform once wrapped."""


def wrap(angle: Array) -> Array:
    """Into (-pi, pi]."""
    return np.asarray(np.pi - (np.pi - angle) % (2 * np.pi))


class Circular(Family):
    """A family of angles whose first parameter is the mean direction."""

    circular = True
    support = "angles in radians, from -2 pi to 2 pi; convert degrees with np.radians"

    def supports(self, y: Array) -> Array:
        return np.asarray(np.abs(y) <= 2 * np.pi + _ROUNDED_ANGLE)

    def feature(self, y: Array) -> Array:
        return np.stack([np.cos(y), np.sin(y)])

    def estimate(self, y: Array, weights: Array) -> Sequence[Any]:
        resultant = weights @ np.exp(1j * y)
        return np.angle(resultant), self.concentration(np.clip(np.abs(resultant), 0.05, 0.999))

    def concentration(self, length: Array) -> Any:
        """The second parameter, from the mean resultant length."""
        return length

    def turned(self, angle: Array, concentration: Array) -> Any:
        """The integral of the density with mean zero, from zero to an angle in (-pi, pi]."""
        raise NotImplementedError

    def cdf(self, y: Array, mean: Array, concentration: Array) -> Any:
        def unrolled(angle: Array) -> Any:
            return self.turned(wrap(angle), concentration) + np.rint((angle - wrap(angle)) / (2 * np.pi))

        return np.clip(unrolled(wrap(y) - mean) - unrolled(-np.pi - mean), 0, 1)


def _turn(y: Array, mean: Array) -> tuple[Array, Array]:
    """The cosine and sine of ``y - mean``, with one costly call for each row and not for each state."""
    cos_y, sin_y, cos_mean, sin_mean = np.cos(y), np.sin(y), np.cos(mean), np.sin(mean)
    return cos_y * cos_mean + sin_y * sin_mean, sin_y * cos_mean - cos_y * sin_mean


class VonMises(Circular):
    """Von Mises, with ``mean`` and concentration ``kappa``."""

    name = "von_mises"
    parameters = {"mean": "identity", "kappa": "log"}

    def density(self, y: Array, eta: Sequence[Array], n_derivatives: int) -> Density:
        kappa, (cos, sin) = np.exp(eta[1]), _turn(y, eta[0])
        log = kappa * (cos - 1) - np.log(2 * np.pi * special.i0e(kappa))
        if n_derivatives == 0:
            return Density(log, [], {})
        length, pull = special.i1e(kappa) / special.i0e(kappa), kappa * sin
        curvature = {(0, 0): -kappa * cos, (0, 1): pull, (1, 1): kappa * cos - kappa**2 * (1 - length**2)}
        return Density(log, [pull, kappa * (cos - length)], curvature if n_derivatives == 2 else {})

    def logpdf(self, y: Array, mean: Array, kappa: Array) -> Any:
        return self.density(y, [mean, np.log(kappa)], 0).log

    def turned(self, angle: Array, concentration: Array) -> Any:
        return stats.vonmises.cdf(angle, concentration) - 0.5

    def sample(self, rng: np.random.Generator, mean: Array, kappa: Array) -> Any:
        return wrap(rng.vonmises(mean, kappa))

    def resultant(self, mean: Array, kappa: Array) -> Any:
        return special.i1e(kappa) / special.i0e(kappa) * np.exp(1j * mean)

    def concentration(self, length: Array) -> Any:
        return length * (2 - length**2) / (1 - length**2)


class WrappedCauchy(Circular):
    """Wrapped Cauchy, with ``mean`` and concentration ``rho`` between 0 and 1."""

    name = "wrapped_cauchy"
    parameters = {"mean": "identity", "rho": "logit"}

    def density(self, y: Array, eta: Sequence[Array], n_derivatives: int) -> Density:
        rho, rest, (cos, sin) = special.expit(eta[1]), special.expit(-eta[1]), _turn(y, eta[0])
        spread = rest**2 + 2 * rho * (1 - cos)
        log = np.log(rest * (1 + rho) / (2 * np.pi)) - np.log(spread)
        if n_derivatives == 0:
            return Density(log, [], {})
        rate, own = rho * rest, 2 * rho**2 / (1 + rho)
        pull, push = 2 * rho * sin / spread, 2 * rate * (cos - rho) / spread
        curvature = {}
        if n_derivatives == 2:
            curvature = {
                (0, 0): pull**2 - 2 * rho * cos / spread,
                (0, 1): pull * (rest + push),
                (1, 1): push * (push + rest - rho)
                - 2 * rate**2 / spread
                - own * rest * (2 + rho) / (1 + rho),
            }
        return Density(log, [pull, push - own], curvature)

    def logpdf(self, y: Array, mean: Array, rho: Array) -> Any:
        return self.density(y, [mean, special.logit(rho)], 0).log

    def turned(self, angle: Array, concentration: Array) -> Any:
        return np.arctan((1 + concentration) / (1 - concentration) * np.tan(angle / 2)) / np.pi

    def resultant(self, mean: Array, rho: Array) -> Any:
        return rho * np.exp(1j * mean)

    def sample(self, rng: np.random.Generator, mean: Array, rho: Array) -> Any:
        return wrap(mean - np.log(np.maximum(rho, _LEAST_RHO)) * rng.standard_cauchy(np.shape(mean)))
