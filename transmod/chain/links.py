"""From linear predictors to the law of the next state.

Predictors and states are on the leading axes, and any number of axes of rows follow. ``origin`` is each
row's previous state, and broadcasts against those axes.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy import special

from transmod.chain.algebra import LAST_DIGITS, LOWEST_LOG
from transmod.support.arrays import Array
from transmod.support.tolerances import POSITIVE


class Terms(NamedTuple):
    """A log-likelihood for each row, and as many derivatives in the predictors as were asked for."""

    value: Array
    gradient: Array
    hessian: Array


_UNUSED = np.empty(0)


class Link(ABC):
    """``permitted`` is (destinations, origins)."""

    n_predictors: int

    def __init__(self, permitted: Array) -> None:
        self.permitted = permitted
        self.restricted = not permitted.all()

    @abstractmethod
    def probs(self, eta: Array, origin: Array) -> Array:
        """The probability of each destination."""

    @abstractmethod
    def slopes(self, eta: Array, origin: Array) -> tuple[Array, Array]:
        """The probabilities, and the (destination, predictor) derivatives of their logarithms."""

    @abstractmethod
    def terms(self, eta: Array, origin: Array, counts: Array, n_derivatives: int) -> Terms:
        """The log-likelihood of counts of destinations."""

    @abstractmethod
    def predictors(self, probs: Array, origin: Array) -> Array:
        """The predictors that give these positive probabilities."""

    def neutral(self) -> Array:
        """Predictors under which every destination is about equally likely."""
        n_states = len(self.permitted)
        return self.predictors(np.full((n_states, 1), 1 / n_states), np.zeros(1, dtype=int))[:, 0]

    def contrasts(self, cells: Array, origin: Array) -> Array:
        """(destination, predictor, row) derivatives of the log odds among the marked cells.

        Their cross products have the rank of the model on those cells.
        """
        eta = np.broadcast_to(self.neutral()[:, None], (self.n_predictors, cells.shape[1]))
        slopes = self.slopes(eta, origin)[1] * cells[:, None]
        centred: Array = (slopes - slopes.sum(axis=0) / np.maximum(cells.sum(axis=0), 1)) * cells[:, None]
        return centred


class Multinomial(Link):
    """Softmax. The log odds are against the ``"first"`` state, against the origin (``"stay"``), or
    against whichever predictor the caller holds at zero (``None``)."""

    def __init__(self, permitted: Array, reference: str | None) -> None:
        super().__init__(permitted)
        self.skipped = int(reference == "first")
        self.n_predictors = len(permitted) - self.skipped
        self._moves = 1.0 - np.eye(*permitted.shape) if reference == "stay" else None
        self._barred = np.where(permitted, 0.0, -np.inf)

    def _logits(self, eta: Array, origin: Array) -> Array:
        """Shifted so that the largest is zero."""
        logits = np.zeros((len(self.permitted), *eta.shape[1:]))
        logits[self.skipped :] = eta if self._moves is None else eta * self._moves[:, origin]
        if self.restricted:
            logits += self._barred[:, origin]
        logits -= logits.max(axis=0)
        return logits

    def probs(self, eta: Array, origin: Array) -> Array:
        probs: Array = np.exp(self._logits(eta, origin))
        probs /= probs.sum(axis=0)
        return probs

    def slopes(self, eta: Array, origin: Array) -> tuple[Array, Array]:
        probs = self.probs(eta, origin)
        identity = np.eye(len(probs))[:, self.skipped :]
        slopes = identity.reshape(identity.shape + (1,) * (eta.ndim - 1)) - probs[self.skipped :]
        return probs, slopes if self._moves is None else slopes * self._moves[:, origin]

    def terms(self, eta: Array, origin: Array, counts: Array, n_derivatives: int) -> Terms:
        if len(self.permitted) == 2 and self.skipped and not self.restricted:
            return _binary_terms(eta, counts, n_derivatives)
        logits = self._logits(eta, origin)
        odds = np.exp(logits)
        norm, total = odds.sum(axis=0), counts.sum(axis=0)
        if self.restricted:
            np.maximum(logits, LOWEST_LOG, out=logits)
        value = np.einsum("k...,k...->...", counts, logits) - total * np.log(norm)
        if n_derivatives == 0:
            return Terms(value, _UNUSED, _UNUSED)
        probs = odds[self.skipped :]
        probs /= norm
        gradient = counts[self.skipped :] - total * probs
        if self._moves is not None:
            gradient *= self._moves[:, origin]
            probs *= self._moves[:, origin]
        if n_derivatives == 1:
            return Terms(value, gradient, _UNUSED)
        expected = total * probs
        hessian = expected[:, None] * probs
        for predictor in range(len(probs)):
            hessian[predictor, predictor] -= expected[predictor]
        return Terms(value, gradient, hessian)

    def predictors(self, probs: Array, origin: Array) -> Array:
        logs = np.log(probs)
        base = logs[0] if self._moves is None else np.take_along_axis(logs, origin[None], axis=0)
        eta: Array = (logs - base)[self.skipped :]
        return eta


def _binary_terms(eta: Array, counts: Array, n_derivatives: int) -> Terms:
    """The commonest case, with half the passes over the rows."""
    total, odds = counts[0] + counts[1], np.exp(-np.abs(eta))
    # What the counts would add to the gradient if the likelier state were certain.
    norm, surprise = odds + 1, counts[1] - total * ~np.signbit(eta)
    value = surprise[0] * eta[0] - total * np.log(norm[0])
    if n_derivatives == 0:
        return Terms(value, _UNUSED, _UNUSED)
    expected = total * odds / norm
    gradient = surprise + np.copysign(expected, eta)
    return Terms(value, gradient, (expected / -norm)[None] if n_derivatives == 2 else _UNUSED)


class Latent(NamedTuple):
    """A latent variable's law: ``tails`` gives the lower tail, the upper tail and the density."""

    tails: Callable[[Array], tuple[Array, Array, Array]]
    log_slope: Callable[[Array], Array]
    quantile: Callable[[Array], Array]


def _logistic(x: Array) -> tuple[Array, Array, Array]:
    odds = np.exp(np.minimum(x, 700))
    upper = 1 / (1 + odds)
    lower = odds * upper
    return lower, upper, lower * upper


def _normal(x: Array) -> tuple[Array, Array, Array]:
    return special.ndtr(x), special.ndtr(-x), np.exp(-0.5 * x * x) / np.sqrt(2 * np.pi)


def _gumbel(x: Array) -> tuple[Array, Array, Array]:
    rate = np.exp(np.minimum(x, 100))
    upper = np.exp(-rate)
    return -np.expm1(-rate), upper, rate * upper


LATENT = {
    "logit": Latent(_logistic, lambda x: -np.tanh(x / 2), special.logit),
    "probit": Latent(_normal, np.negative, special.ndtri),
    "cloglog": Latent(_gumbel, lambda x: -np.expm1(np.minimum(x, 100)), lambda p: np.log(-np.log1p(-p))),
}


class Cumulative(Link):
    """``P(Y <= k) = F(eta[k])``, renormalised over the permitted states.

    With ``downward`` the states count from the top, so that a binary model is for its second state.
    Predictors out of order give negative probabilities, and a log-likelihood of minus infinity.
    """

    def __init__(self, permitted: Array, latent: str, downward: bool = False) -> None:
        super().__init__(permitted)
        self.n_predictors = len(permitted) - 1
        self.latent = LATENT[latent]
        self._order = slice(None, None, -1 if downward else 1)

    def _cells(self, eta: Array, origin: Array) -> tuple[Array, Array, Array | None]:
        """Masses in latent order before renormalising, densities at the cuts, and the permitted cells."""
        lower, upper, density = self.latent.tails(eta)
        cells = np.empty((len(eta) + 1, *eta.shape[1:]))
        cells[0], cells[-1] = lower[0], upper[-1]
        # Subtract the small tails, which keeps the precision.
        cells[1:-1] = np.where(eta[:-1] > 0, upper[:-1] - upper[1:], lower[1:] - lower[:-1])
        if not self.restricted:
            return cells, density, None
        mask = self.permitted[self._order][:, origin].astype(float)
        return np.where(np.abs(cells) < POSITIVE, POSITIVE, cells) * mask, density, mask

    def probs(self, eta: Array, origin: Array) -> Array:
        cells, _, mask = self._cells(eta, origin)
        probs: Array = cells if mask is None else cells / cells.sum(axis=0)
        return probs[self._order]

    def slopes(self, eta: Array, origin: Array) -> tuple[Array, Array]:
        cells, density, mask = self._cells(eta, origin)
        inverse = (1.0 if mask is None else mask) / np.maximum(cells, POSITIVE)
        slopes = np.zeros((len(cells), *eta.shape))
        for cut in range(len(eta)):
            slopes[cut, cut] = density[cut] * inverse[cut]
            slopes[cut + 1, cut] = -density[cut] * inverse[cut + 1]
        if mask is not None:
            norm = cells.sum(axis=0)
            cells, slopes = cells / norm, slopes - density * (mask[:-1] - mask[1:]) / norm
        return cells[self._order], slopes[self._order]

    def terms(self, eta: Array, origin: Array, counts: Array, n_derivatives: int) -> Terms:
        cells, density, mask = self._cells(eta, origin)
        counts, safe = counts[self._order], np.maximum(cells, POSITIVE)
        value = np.einsum("k...,k...->...", counts, np.log(safe))
        if cells.min() < 0:
            value = np.where(cells.min(axis=0) < 0, -np.inf, value)
        if mask is not None:
            norm, total = np.maximum(cells.sum(axis=0), POSITIVE), counts.sum(axis=0)
            value -= total * np.log(norm)
        if n_derivatives == 0:
            return Terms(value, _UNUSED, _UNUSED)
        below, above = density / safe[:-1], density / safe[1:]
        from_below, from_above = counts[:-1] * below, counts[1:] * above
        gradient = from_below - from_above
        if mask is not None:
            lost = density * (mask[:-1] - mask[1:]) / norm
            gradient -= total * lost
        if n_derivatives == 1:
            return Terms(value, gradient, _UNUSED)
        hessian = np.zeros((len(eta), *eta.shape)) if mask is None else total * lost[:, None] * lost
        diagonal = gradient * self.latent.log_slope(eta) - from_below * below - from_above * above
        for cut in range(len(eta)):
            hessian[cut, cut] += diagonal[cut]
            if cut:
                beside = from_above[cut - 1] * below[cut]
                hessian[cut, cut - 1] += beside
                hessian[cut - 1, cut] += beside
        return Terms(value, gradient, hessian)

    def predictors(self, probs: Array, origin: Array) -> Array:
        return self.latent.quantile(
            np.clip(np.cumsum(probs[self._order], axis=0)[:-1], POSITIVE, 1 - LAST_DIGITS)
        )
