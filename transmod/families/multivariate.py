"""Several responses that are jointly normal."""

import copy
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
from scipy import special

from transmod.arrays import Array
from transmod.families.base import LOG_ROOT_2PI, Density, Family, moments


class MultivariateGaussian(Family):
    """Jointly normal columns, written ``"a + b ~ 1"``, each with a ``mean`` and ``sd``, and ``corr[a,b]``.

    The emission formula drives every mean. Options address ``sd`` and ``corr`` as wholes. A row with some
    columns missing contributes the density of the others. On the link scale the correlations are the
    Fisher transforms of partial correlations, each given the earlier columns, so any values are valid.
    """

    name = "multivariate_gaussian"
    location = True
    size = 0

    def bind(self, labels: list[Any], n_states: int) -> Self:
        bound = copy.copy(self)
        bound.size = len(labels)
        bound.parameters = {
            **{f"{label}.mean": "identity" for label in labels},
            **{f"{label}.sd": "log" for label in labels},
            **{f"corr[{labels[a]},{labels[b]}]": "atanh" for b, a in bound._pairs},
        }
        bound._check_formulas()
        return bound

    @property
    def _pairs(self) -> list[tuple[int, int]]:
        return [(b, a) for a in range(self.size) for b in range(a + 1, self.size)]

    @property
    def driven(self) -> list[str]:
        return list(self.parameters)[: self.size]

    def kind(self, parameter: str) -> str:
        return {"identity": "mean", "log": "sd", "atanh": "corr"}[self.parameters[parameter]]

    def label(self, response: str, parameter: str) -> str:
        return parameter

    def _from_partials(self, eta: Sequence[Array]) -> Array:
        """The (..., column, column) correlation matrix."""
        root = np.zeros((*np.broadcast_shapes(*map(np.shape, eta)), self.size, self.size))
        root[..., range(self.size), range(self.size)] = 1
        for (b, a), value in zip(self._pairs, eta, strict=True):
            root[..., b, a] = root[..., b, b] * np.tanh(np.clip(value, -12, 12))
            root[..., b, b] /= np.cosh(np.clip(value, -12, 12))
        return np.asarray(root @ root.swapaxes(-1, -2))

    def _matrix(self, correlations: Sequence[Any]) -> Array:
        matrix = np.ones((*np.broadcast_shapes(*map(np.shape, correlations)), self.size, self.size))
        for (b, a), value in zip(self._pairs, correlations, strict=True):
            matrix[..., a, b] = matrix[..., b, a] = value
        return matrix

    def natural(self, eta: Sequence[Array]) -> list[Array]:
        size = self.size
        matrix = self._from_partials(eta[2 * size :])
        return [*eta[:size], *map(np.exp, eta[size : 2 * size]), *(matrix[..., b, a] for b, a in self._pairs)]

    def linked(self, params: Sequence[Any]) -> list[Array]:
        size = self.size
        try:
            root = np.linalg.cholesky(self._matrix(params[2 * size :]))
        except np.linalg.LinAlgError:
            raise ValueError("The correlations do not form a positive definite matrix.") from None
        partials = [root[..., b, a] / np.linalg.norm(root[..., b, a:], axis=-1) for b, a in self._pairs]
        return [*params[:size], *map(np.log, params[size : 2 * size]), *map(np.arctanh, partials)]

    def _first_order(self, y: Array, eta: Sequence[Array], order: int) -> Density:
        size, present = self.size, ~np.isnan(y)
        each = range(size)
        matrix = self._from_partials(eta[2 * size :])
        z = [np.where(present[a], (y[a] - eta[a]) * np.exp(-eta[size + a]), 0.0) for a in each]
        index: Any
        # A missing column is made independent of the rest, with a residual of zero.
        patterns, index = (
            (present[:, :1], 0) if present.all() else np.unique(present, axis=1, return_inverse=True)
        )
        if matrix.ndim > 2 and matrix.shape[-3] > 1:
            patterns, index = present, slice(None)
        seen = np.where(patterns.T[:, :, None] & patterns.T[:, None], matrix, np.eye(size))
        inverse, logdet = np.linalg.inv(seen + 1e-14 * np.eye(size)), np.linalg.slogdet(seen)[1]
        index = index if isinstance(index, slice) else np.ravel(index)
        precision = np.moveaxis(inverse, (-2, -1), (0, 1))[..., index]
        pulls = [sum(precision[a, b] * z[b] for b in each) for a in each]
        log = -logdet[..., index] / 2 - sum(
            pulls[a] * z[a] / 2 + present[a] * (eta[size + a] + LOG_ROOT_2PI) for a in each
        )
        if order == 0:
            return Density(log, [], {})
        slopes = [pulls[a] * np.exp(-eta[size + a]) for a in each] + [
            pulls[a] * z[a] - present[a] for a in each
        ]
        by_entry = {(b, a): pulls[a] * pulls[b] - precision[b, a] for b, a in self._pairs}
        for moved in range(len(by_entry)):
            up, down = (
                self._from_partials([x + step * (k == moved) for k, x in enumerate(eta[2 * size :])])
                for step in (1e-4, -1e-4)
            )
            slopes.append(sum(slope * ((up - down)[..., b, a] / 2e-4) for (b, a), slope in by_entry.items()))
        return Density(log, slopes, {})

    def density(self, y: Array, eta: Sequence[Array], order: int) -> Density:
        found = self._first_order(y, eta, order)
        for b in range(len(eta) if order == 2 else 0):
            step = 1e-4 * (np.exp(eta[self.size + b]) if b < self.size else 1)
            up, down = (
                self._first_order(y, [*eta[:b], eta[b] + by, *eta[b + 1 :]], 1) for by in (step, -step)
            )
            found.curvature.update(
                {(a, b): (up.slopes[a] - down.slopes[a]) / (2 * step) for a in range(b + 1)}
            )
        return found

    def logpdf(self, y: Array, *params: Any) -> Any:
        return self._first_order(y, self.linked(params), 0).log

    def cdf(self, y: Array, *params: Any) -> Any:
        """The marginal cdf of each column."""
        size = self.size
        return np.stack([special.ndtr((y[a] - params[a]) / params[size + a]) for a in range(size)])

    def sample(self, rng: np.random.Generator, *params: Any) -> Any:
        size = self.size
        noise = rng.standard_normal((*np.shape(params[0]), size, 1))
        z = (np.linalg.cholesky(self._matrix(params[2 * size :])) @ noise)[..., 0]
        return np.stack([params[a] + params[size + a] * z[..., a] for a in range(size)])

    def mean(self, *params: Any) -> Any:
        return np.stack(np.broadcast_arrays(*params[: self.size]))

    def feature(self, y: Array) -> Array:
        return np.where(np.isnan(y), np.nanmean(y, axis=1, keepdims=True), y)

    def estimate(self, y: Array, weights: Array) -> Sequence[Any]:
        y = self.feature(y)
        means, sds = zip(*(moments(column, weights) for column in y), strict=True)
        z = [(column - mean[:, None]) / sd[:, None] for column, mean, sd in zip(y, means, sds, strict=True)]
        return *means, *sds, *(0.9 * (weights * z[a] * z[b]).sum(axis=1) for b, a in self._pairs)
