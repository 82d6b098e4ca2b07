"""Families of counts and successes."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy import special

from transmod.families.base import Family, log_rising, log_rising_slope
from transmod.support.arrays import Array
from transmod.support.tolerances import NEGLIGIBLE

_FAR_TAIL = 1e-6
"""A probability below this has lost six of its digits if it was found by subtraction from one."""


class Count(Family):
    """A family of the whole numbers from zero."""

    discrete = True
    mean_range = (0, np.inf)
    support = "whole numbers from 0; for a rate, model the count and add offset(np.log(exposure))"

    def supports(self, y: Array) -> Array:
        return np.asarray((y >= 0) & (y % 1 == 0))

    def feature(self, y: Array) -> Array:
        return np.asarray(np.sqrt(y))


class Poisson(Count):
    """Poisson, with ``mean``."""

    name = "poisson"
    parameters = {"mean": "log"}

    def logpdf(self, y: Array, mean: Array) -> Any:
        return y * np.log(mean) - mean - special.gammaln(y + 1)

    def slopes(self, y: Array, mean: Array) -> Sequence[Any]:
        return (y - mean,)

    def curvature(self, y: Array, mean: Array) -> dict[tuple[int, int], Any]:
        return {(0, 0): -mean}

    def cdf(self, y: Array, mean: Array) -> Any:
        return np.where(y < 0, 0.0, special.pdtr(np.floor(np.maximum(y, 0)), mean))

    def sample(self, rng: np.random.Generator, mean: Array) -> Any:
        return rng.poisson(mean)

    def from_moments(self, mean: Array, sd: Array) -> Sequence[Any]:
        return (np.maximum(mean, 0.02),)


class NegativeBinomial(Count):
    """Negative binomial, with ``mean`` and ``size``. The variance is ``mean + mean**2 / size``."""

    name = "negative_binomial"
    parameters = {"mean": "log", "size": "log"}

    def logpdf(self, y: Array, mean: Array, size: Array) -> Any:
        poisson = y * np.log(mean) - special.gammaln(y + 1)
        return poisson + _by_count(log_rising, size, y) - (size + y) * np.log1p(mean / size)

    def slopes(self, y: Array, mean: Array, size: Array) -> Sequence[Any]:
        share = mean / (size + mean)
        by_size = _by_count(log_rising_slope, size, y) - size * np.log1p(mean / size) + (size + y) * share
        return (y - mean) * (size / (size + mean)), by_size

    def cdf(self, y: Array, mean: Array, size: Array) -> Any:
        arguments = np.floor(np.maximum(y, 0)) + 1, size, mean / (size + mean)
        below = np.asarray(1 - special.betainc(*arguments))
        # The complement keeps the digits of a far tail, but is many times slower.
        tail = below < _FAR_TAIL
        below[tail] = special.betaincc(*(np.broadcast_to(item, below.shape)[tail] for item in arguments))
        return np.where(y < 0, 0.0, below)

    def sample(self, rng: np.random.Generator, mean: Array, size: Array) -> Any:
        return rng.poisson(rng.gamma(size, mean / size))

    def from_moments(self, mean: Array, sd: Array) -> Sequence[Any]:
        mean = np.maximum(mean, 0.02)
        return mean, mean**2 / np.maximum(sd**2 - mean, mean**2 / 20)


def _by_count(function: Any, size: Array, y: Array) -> Any:
    """Call a costly ``function(size, y)`` once for each small count, where ``size`` is the same in all
    rows."""
    if np.shape(size)[-1:] == (1,) and np.ndim(y) == 1 and y.max() < len(y):
        return function(size, np.arange(y.max() + 1)).take(y.astype(int), axis=-1)
    return function(size, y)


class Bernoulli(Family):
    """Zero or one, with ``mean`` the probability of one. Of two labels, the second counts as one."""

    name = "bernoulli"
    binary = True
    parameters = {"mean": "logit"}
    discrete = True
    mean_range = (0, 1)
    support = "0 and 1, or two labels; for more values use the family categorical or binomial"

    def supports(self, y: Array) -> Array:
        return np.asarray((y == 0) | (y == 1))

    def logpdf(self, y: Array, mean: Array) -> Any:
        return np.where(y == 1, np.log(mean), np.log1p(-mean))

    def slopes(self, y: Array, mean: Array) -> Sequence[Any]:
        return (y - mean,)

    def curvature(self, y: Array, mean: Array) -> dict[tuple[int, int], Any]:
        return {(0, 0): mean * (mean - 1)}

    def cdf(self, y: Array, mean: Array) -> Any:
        return np.where(y < 0, 0.0, np.where(y < 1, 1 - mean, 1.0))

    def sample(self, rng: np.random.Generator, mean: Array) -> Any:
        return rng.binomial(1, mean)

    def from_moments(self, mean: Array, sd: Array) -> Sequence[Any]:
        return (np.clip(mean, 0.03, 0.97),)


class Binomial(Family):
    """Successes, with ``mean`` the probability in one trial.

    Parameters
    ----------
    trials : str or int
        The column that holds the number of trials, or that number.
    shared : list of str
        As for ``Family``.
    """

    name = "binomial"
    parameters = {"mean": "logit"}
    discrete = True
    mean_range = (0, np.inf)
    support = "whole numbers from 0 to the number of trials; for a proportion, multiply it by the trials"

    def __init__(self, trials: str | int = "trials", **options: Any) -> None:
        super().__init__(**options)
        self.trials = trials

    def options(self) -> dict[str, Any]:
        return {"trials": self.trials, **super().options()}

    # The methods take y as two rows: the successes and the trials.

    def supports(self, y: Array) -> Array:
        return np.asarray((y[0] >= 0) & (y[0] <= y[1]) & (y % 1 == 0).all(axis=0))

    def logpdf(self, y: Array, mean: Array) -> Any:
        wins, losses = y[0], y[1] - y[0]
        ways = special.gammaln(y[1] + 1) - special.gammaln(wins + 1) - special.gammaln(losses + 1)
        return ways + wins * np.log(mean) + losses * np.log1p(-mean)

    def slopes(self, y: Array, mean: Array) -> Sequence[Any]:
        return (y[0] - y[1] * mean,)

    def curvature(self, y: Array, mean: Array) -> dict[tuple[int, int], Any]:
        return {(0, 0): y[1] * (mean * (mean - 1))}

    def cdf(self, y: Array, mean: Array) -> Any:
        below = special.bdtr(np.floor(np.clip(y[0], 0, y[1])), y[1].astype(int), mean)
        return np.where(y[0] < 0, 0.0, below)

    def sample(self, rng: np.random.Generator, mean: Array, trials: Array) -> Any:
        return rng.binomial(trials.astype(int), mean)

    def feature(self, y: Array) -> Array:
        return np.asarray((y[0] + 0.5) / (y[1] + 1))

    def estimate(self, y: Array, weights: Array) -> Sequence[Any]:
        return (np.clip(weights @ y[0] / np.maximum(weights @ y[1], NEGLIGIBLE), 0.002, 0.998),)
