"""Families on the whole real line."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy import special

from transmod.families.base import LOG_ROOT_2PI, Density, Family, log_rising, log_rising_slope
from transmod.support.arrays import Array


def normal_density(y: Array, mean: Array, log_sd: Array, n_derivatives: int) -> Density:
    """In few passes over the rows, since most models spend their time here."""
    precision = np.exp(-2 * log_sd)
    residual = y - mean
    if n_derivatives == 0 and residual.shape == np.broadcast_shapes(residual.shape, precision.shape):
        residual *= residual
        residual *= -0.5 * precision
        residual -= log_sd + LOG_ROOT_2PI
        return Density(residual, [], {})
    pull = residual * precision
    square = pull * residual
    log = square * -0.5
    log -= log_sd + LOG_ROOT_2PI
    curvature = {(0, 0): -precision, (0, 1): -2 * pull, (1, 1): -2 * square} if n_derivatives == 2 else {}
    return Density(log, [pull, square - 1] if n_derivatives else [], curvature)


class Gaussian(Family):
    """Normal, with ``mean`` and ``sd``."""

    name = "gaussian"
    parameters = {"mean": "identity", "sd": "log"}
    location = True

    def density(self, y: Array, eta: Sequence[Array], n_derivatives: int) -> Density:
        return normal_density(y, eta[0], eta[1], n_derivatives)

    def logpdf(self, y: Array, mean: Array, sd: Array) -> Any:
        return normal_density(y, mean, np.log(sd), 0).log

    def cdf(self, y: Array, mean: Array, sd: Array) -> Any:
        return special.ndtr((y - mean) / sd)

    def sample(self, rng: np.random.Generator, mean: Array, sd: Array) -> Any:
        return rng.normal(mean, sd)

    def from_moments(self, mean: Array, sd: Array) -> Sequence[Any]:
        return mean, sd


class StudentT(Family):
    """Student's t, with centre ``mean``, ``scale`` and ``df``."""

    name = "student_t"
    parameters = {"mean": "identity", "scale": "log", "df": "log"}
    location = True

    def logpdf(self, y: Array, mean: Array, scale: Array, df: Array) -> Any:
        constant = log_rising(df / 2, 0.5) - LOG_ROOT_2PI - np.log(scale)
        return constant - (df + 1) / 2 * np.log1p(((y - mean) / scale) ** 2 / df)

    def slopes(self, y: Array, mean: Array, scale: Array, df: Array) -> Sequence[Any]:
        z = (y - mean) / scale
        pull = (df + 1) * z / (df + z * z)
        tails = log_rising_slope(df / 2, 0.5) + (pull * z - df * np.log1p(z * z / df)) / 2
        return pull / scale, pull * z - 1, tails

    def curvature(self, y: Array, mean: Array, scale: Array, df: Array) -> dict[tuple[int, int], Any]:
        z = (y - mean) / scale
        square = z * z
        inverse = 1 / (df + square)
        weight, by_df = (df + 1) * inverse * inverse, df * inverse * inverse * (square - 1) * z
        constant = (log_rising_slope(df / 2 * 1.0001, 0.5) - log_rising_slope(df / 2 / 1.0001, 0.5)) / np.log(
            1.0001
        )
        return {
            (0, 0): weight * (square - df) / scale**2,
            (0, 1): -2 * df * weight * z / scale,
            (1, 1): -2 * df * weight * square,
            (0, 2): by_df / scale,
            (1, 2): by_df * z,
            (2, 2): (constant + by_df * z + df * (square * inverse - np.log1p(square / df))) / 2,
        }

    def cdf(self, y: Array, mean: Array, scale: Array, df: Array) -> Any:
        return special.stdtr(df, (y - mean) / scale)

    def sample(self, rng: np.random.Generator, mean: Array, scale: Array, df: Array) -> Any:
        return mean + scale * rng.standard_t(df)

    def from_moments(self, mean: Array, sd: Array) -> Sequence[Any]:
        return mean, 0.8 * sd, np.full_like(mean, 6.0)
