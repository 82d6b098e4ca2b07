"""A response with ordered categories, such as a Likert item."""

import copy
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
from scipy import special

from transmod.families.base import Density, Family
from transmod.support.arrays import Array

_STARTING_SHARE = 0.05
"""Spread over the categories in a state's start, so that its cuts are finite and distinct."""


class Ordinal(Family):
    """Ordered categories with cumulative logits, ``logit P(Y <= k) = cut[k] - location``.

    The emission formula drives ``location``, so its terms act proportionally on all the cumulative odds. Its
    intercept takes the place of the middle cut, which is zero: of ``K`` categories, ``location`` is the log
    odds of being above the lowest ``K // 2``. Each inner category ``c`` has a positive ``gap[c]`` between the
    cuts on its two sides, so the cuts are always in order. ``emission_params`` adds each ``prob[c]``.

    A gap is ``log(1 + exp(eta))`` of its predictor. In a state that never shows the lower categories, the
    location and a gap grow without bound together. This link makes that ridge straight, so that the fit
    reaches the boundary, where a log link would bend it.

    The categories are those that occur, in the order of an ordered Categorical or as sorted numbers.

    Parameters
    ----------
    shared : list of str
        As for ``Family``. With ``"gap"``, the states differ only in ``location``.
    **formulas : str
        As for ``Family``. With ``gap="~ age"``, the odds are no longer proportional in age.
    """

    name = "ordinal"
    discrete = True
    ordered = True
    mean_range = (0, 1)

    def bind(self, labels: list[Any], n_states: int) -> Self:
        bound = copy.copy(self)
        bound.parameters = {"location": "identity", **{f"gap[{label}]": "softplus" for label in labels[1:-1]}}
        bound._check_formulas()
        return bound

    def kind(self, parameter: str) -> str:
        return parameter.partition("[")[0]

    @property
    def _n_categories(self) -> int:
        return len(self.parameters) + 1

    @property
    def _middle(self) -> int:
        """The cut that is zero. The middle one is the likeliest to be finite in every state."""
        return self._n_categories // 2 - 1

    @property
    def _signs(self) -> Array:
        """(cut, gap): each cut is the sum of the gaps between it and the middle one, negative below it."""
        is_above = np.tri(self._n_categories - 1, self._n_categories - 2, -1)
        return np.asarray(is_above - is_above[self._middle])

    def _logits(self, location: Array, *gaps: Array) -> list[Array]:
        """The cumulative logit at each cut."""
        return [
            sum(sign * gap for sign, gap in zip(row, gaps, strict=True)) - location for row in self._signs
        ]

    def _interval(self, codes: Array, location: Array, *gaps: Array) -> tuple[Array, Array, Array]:
        """The logits below and above each row's category and the gap between them, infinite at the ends."""
        logits = self._logits(location, *gaps)
        is_code = [codes == code for code in range(self._n_categories)]
        return (
            np.select(is_code, [-np.inf, *logits]),
            np.select(is_code, [*logits, np.inf]),
            np.select(is_code, [np.inf, *gaps, np.inf]),
        )

    def density(self, y: Array, eta: Sequence[Array], n_derivatives: int) -> Density:
        location, *gaps = self._inside(eta)
        codes = y.astype(int)
        below, above, width = self._interval(codes, location, *gaps)
        log = _log_between(below, above, width)
        if n_derivatives == 0:
            return Density(log, [], {})
        rates = [-np.expm1(-gap) for gap in gaps]  # Each gap's slope in its predictor.
        # The log probability has a term in each of below, above and width. First, how parameters move them.
        signs = np.pad(self._signs, ((1, 1), (0, 0)))
        moves_below = [-1.0, *(signs[codes, j] * rate for j, rate in enumerate(rates))]
        moves_above = [-1.0, *(signs[codes + 1, j] * rate for j, rate in enumerate(rates))]
        lower_tail, upper_tail = special.expit(below), special.expit(-above)
        slopes = [
            upper_tail * up - lower_tail * down for down, up in zip(moves_below, moves_above, strict=True)
        ]
        # The slope of the width's term, for the rows of each inner category.
        own = {c: (codes == c) * np.exp(-gap) for c, gap in enumerate(gaps, start=1)}
        curvature = {}
        if n_derivatives == 2:
            bend_below, bend_above = lower_tail * (lower_tail - 1), upper_tail * (upper_tail - 1)
            curvature = {
                (a, b): bend_below * moves_below[a] * moves_below[b]
                + bend_above * moves_above[a] * moves_above[b]
                for b in range(len(eta))
                for a in range(b + 1)
            }
            for c, rate in enumerate(rates, start=1):  # A gap's second derivative is rate * (1 - rate).
                curvature[c, c] = curvature[c, c] + slopes[c] * (1 - rate) - own[c] * rate
        return Density(log, [slope + own.get(c, 0.0) for c, slope in enumerate(slopes)], curvature)

    def logpdf(self, y: Array, *params: Any) -> Any:
        return _log_between(*self._interval(y.astype(int), *params))

    def category_probs(self, *params: Any) -> list[Array]:
        return [np.exp(self.logpdf(np.array(code), *params)) for code in range(self._n_categories)]

    def cdf(self, y: Array, *params: Any) -> Any:
        return sum(prob * (y >= code) for code, prob in enumerate(self.category_probs(*params)))

    def sample(self, rng: np.random.Generator, *params: Any) -> Any:
        noise = rng.logistic(size=np.shape(params[0]))
        return sum(noise > logit for logit in self._logits(*params))

    def mean(self, *params: Any) -> Any:
        """The expected rank, counting from zero, by which the states are sorted."""
        return sum(special.expit(-logit) for logit in self._logits(*params))

    def estimate(self, y: Array, weights: Array) -> Sequence[Any]:
        size = self._n_categories
        shares = np.array([weights @ (y == code) + _STARTING_SHARE / size for code in range(size)])
        cuts = special.logit(shares.cumsum(axis=0)[:-1] / shares.sum(axis=0))
        return -cuts[self._middle], *np.diff(cuts, axis=0)


def _log_between(below: Array, above: Array, width: Array) -> Array:
    """``log(expit(above) - expit(below))``, written as a product so that no digits cancel in the tails."""
    return np.asarray(special.log_expit(above) + special.log_expit(-below) + np.log(-np.expm1(-width)))
