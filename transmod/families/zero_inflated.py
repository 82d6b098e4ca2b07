"""Families with an extra probability of exactly zero."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy import special

from transmod.families.base import Density, Family
from transmod.families.counts import Poisson
from transmod.families.positive import Gamma
from transmod.support.arrays import Array
from transmod.support.tolerances import POSITIVE

_SHARED_WEIGHT = 1e-6
"""Every state gets up to this weight on the positive values, so that one with only zeros has a start too."""


class ZeroInflated(Family):
    """Zero with probability ``zero_prob``, else a draw from ``base``."""

    base: Family
    mean_range = (0, np.inf)

    def supports(self, y: Array) -> Array:
        return np.asarray((y == 0) | self.base.supports(y))

    def atoms(self, y: Array) -> Array:
        return np.asarray((y == 0) | self.discrete)

    def _for_base(self, y: Array) -> Array:
        """Replace zeros that the base family cannot take."""
        return y if self.discrete else np.where(y == 0, np.max(y) or 1.0, y)

    def density(self, y: Array, eta: Sequence[Array], n_derivatives: int) -> Density:
        inner, zero = self.base.density(self._for_base(y), eta[:-1], n_derivatives), y == 0
        from_base, extra = inner.log + special.log_expit(-eta[-1]), special.log_expit(eta[-1])
        log = np.where(zero, np.logaddexp(from_base, extra) if self.discrete else extra, from_base)
        if n_derivatives == 0:
            return Density(log, [], {})
        share = np.exp(from_base - log) if self.discrete else 1.0 - zero
        prob, last = special.expit(eta[-1]), len(eta) - 1
        slopes = [*(share * slope for slope in inner.slopes), 1 - share - prob]
        curvature = {pair: share * second for pair, second in inner.curvature.items()}
        if n_derivatives == 2:
            curvature[last, last] = prob * (prob - 1)
            if self.discrete:  # A zero may have come from either source.
                gaps = [*inner.slopes, -1.0]
                for b in range(last + 1):
                    for a in range(b + 1):
                        curvature[a, b] = curvature.get((a, b), 0) + share * (1 - share) * gaps[a] * gaps[b]
        return Density(log, slopes, curvature)

    def logpdf(self, y: Array, *params: Any) -> Any:
        return self.density(y, self.linked(params), 0).log

    def cdf(self, y: Array, *params: Any) -> Any:
        return params[-1] * (y >= 0) + (1 - params[-1]) * self.base.cdf(y, *params[:-1])

    def sample(self, rng: np.random.Generator, *params: Any) -> Any:
        return self.base.sample(rng, *params[:-1]) * (rng.random(np.shape(params[-1])) >= params[-1])

    def mean(self, *params: Any) -> Any:
        return (1 - params[-1]) * self.base.mean(*params[:-1])

    def feature(self, y: Array) -> Array:
        return self.base.feature(y if self.discrete else np.maximum(y, self._for_base(y).min()))

    def estimate(self, y: Array, weights: Array) -> Sequence[Any]:
        kept = weights * (y > 0) + _SHARED_WEIGHT * (y > 0).astype(float) / len(y) + POSITIVE
        rest = self.base.estimate(self._for_base(y), kept / kept.sum(axis=1, keepdims=True))
        return *rest, np.clip(weights @ (y == 0) / (1 + self.discrete), 0.005, 0.95)


class ZeroInflatedGamma(ZeroInflated):
    """Zero with probability ``zero_prob``, else gamma with ``mean`` and ``sd``."""

    name = "zero_inflated_gamma"
    base = Gamma()
    parameters = {**base.parameters, "zero_prob": "logit"}
    support = "numbers from 0 up; set codes for missing values to NaN"


class ZeroInflatedPoisson(ZeroInflated):
    """Zero with probability ``zero_prob``, else Poisson with ``mean``."""

    name = "zero_inflated_poisson"
    base = Poisson()
    parameters = {**base.parameters, "zero_prob": "logit"}
    discrete = True
    support = base.support
