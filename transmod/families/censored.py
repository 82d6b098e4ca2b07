"""A normal response that is recorded only between a floor and a ceiling."""

from collections.abc import Sequence
from numbers import Real
from typing import Any

import numpy as np
from scipy import special

from transmod.families.base import LOG_ROOT_2PI, Density, Family
from transmod.families.real import normal_density
from transmod.support.arrays import Array


class CensoredGaussian(Family):
    """A latent normal with ``mean`` and ``sd``, recorded as the bound wherever it passes one (a tobit).

    A value at a bound contributes the probability of the tail beyond it. The parameters are those of the
    latent normal, whereas predictions, forecasts and simulations are of the recorded value.

    Parameters
    ----------
    lower, upper : float, optional
        The floor and the ceiling. At least one is needed. Only a value exactly equal to one is censored.
    shared : list of str
        As for ``Family``.
    """

    name = "censored_gaussian"
    parameters = {"mean": "identity", "sd": "log"}

    def __init__(self, lower: float | None = None, upper: float | None = None, **options: Any) -> None:
        super().__init__(**options)
        for name, bound in (("lower", lower), ("upper", upper)):
            if not isinstance(bound, Real | None):
                raise ValueError(f"{name} takes one number, not {bound!r}.")
        self.lower = -np.inf if lower is None else float(lower)
        self.upper = np.inf if upper is None else float(upper)
        if not self.lower < self.upper:
            raise ValueError(f"lower must be below upper, but they are {lower} and {upper}.")
        if np.isinf(self.lower) and np.isinf(self.upper):
            raise ValueError(
                "censored_gaussian needs a bound, as in family=tm.families.CensoredGaussian(lower=0, "
                "upper=100). Without one, use gaussian."
            )
        self.mean_range = (self.lower, self.upper)
        self.support = (
            f"values from {self.lower} to {self.upper}; set a censored value to its bound, or correct "
            "lower= and upper="
        )

    def options(self) -> dict[str, Any]:
        bounds = {"lower": self.lower, "upper": self.upper}
        return {**{name: x for name, x in bounds.items() if np.isfinite(x)}, **super().options()}

    def supports(self, y: Array) -> Array:
        return (y >= self.lower) & (y <= self.upper)

    def atoms(self, y: Array) -> Array:
        return np.asarray((y == self.lower) | (y == self.upper))

    def density(self, y: Array, eta: Sequence[Array], n_derivatives: int) -> Density:
        inside, censored = normal_density(y, eta[0], eta[1], n_derivatives), self.atoms(y)
        # Either tail is ndtr(z), once the sign is turned at the ceiling.
        per_unit = np.where(y == self.upper, -1, 1) * np.exp(-eta[1])
        z = (y - eta[0]) * per_unit
        log = np.where(censored, special.log_ndtr(z), inside.log)
        if n_derivatives == 0:
            return Density(log, [], {})
        # The inverse Mills ratio, in a form that is not 0 / 0 far out in the tail.
        mills = np.sqrt(2 / np.pi) / special.erfcx(-z / np.sqrt(2))
        mills_slope = -mills * (z + mills)
        first = -mills * per_unit, -mills * z
        second = {
            (0, 0): mills_slope * per_unit**2,
            (0, 1): (mills_slope * z + mills) * per_unit,
            (1, 1): (mills_slope * z + mills) * z,
        }
        return Density(
            log,
            [np.where(censored, tail, slope) for tail, slope in zip(first, inside.slopes, strict=True)],
            {pair: np.where(censored, second[pair], bend) for pair, bend in inside.curvature.items()},
        )

    def logpdf(self, y: Array, mean: Array, sd: Array) -> Any:
        return self.density(y, [mean, np.log(sd)], 0).log

    def cdf(self, y: Array, mean: Array, sd: Array) -> Any:
        return np.where(y >= self.upper, 1.0, special.ndtr((y - mean) / sd) * (y >= self.lower))

    def cdf_below(self, y: Array, mean: Array, sd: Array) -> Any:
        return np.where(y > self.upper, 1.0, special.ndtr((y - mean) / sd) * (y > self.lower))

    def sample(self, rng: np.random.Generator, mean: Array, sd: Array) -> Any:
        return np.clip(rng.normal(mean, sd), self.lower, self.upper)

    def mean(self, mean: Array, sd: Array) -> Any:
        """The expected recorded value: the floor adds the shortfall, and the ceiling takes the excess."""
        shortfall = sd * _positive_part((self.lower - mean) / sd) if np.isfinite(self.lower) else 0.0
        excess = sd * _positive_part((mean - self.upper) / sd) if np.isfinite(self.upper) else 0.0
        return np.clip(mean + shortfall - excess, self.lower, self.upper)  # Rounding can pass a bound.

    def from_moments(self, mean: Array, sd: Array) -> Sequence[Any]:
        return mean, sd


def _positive_part(z: Array) -> Array:
    """The expected value of ``max(X, 0)``, for a normal ``X`` with mean ``z`` and unit variance."""
    return np.asarray(z * special.ndtr(z) + np.exp(-z * z / 2 - LOG_ROOT_2PI))
