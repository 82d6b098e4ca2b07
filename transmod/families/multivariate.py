"""Several responses that are jointly normal."""

import copy
from collections.abc import Sequence
from functools import reduce
from typing import Any, Self

import numpy as np
from scipy import special

from transmod.families.base import LOG_ROOT_2PI, Density, Family
from transmod.support.arrays import Array
from transmod.support.tolerances import POSITIVE

_STEEPEST = 16.0
"""The largest partial correlation on the link scale, which leaves a column a ten-millionth of its spread."""
_SHRINKAGE = 1e-4, 0.5
"""The least and most weight of the pooled covariance in a state's start."""
_MOST_CORRELATED = 1 - 1e-13
"""Keeps a starting correlation matrix positive definite through rounding."""


class MultivariateGaussian(Family):
    """Jointly normal columns, written ``"a + b ~ 1"``, each with a ``mean`` and ``sd``, and ``corr[a,b]``.

    The emission formula drives every mean. Options address ``sd`` and ``corr`` as wholes. A row with some
    columns missing contributes the density of the others. On the link scale the correlations are the
    Fisher transforms of partial correlations, each given the earlier columns, so any values are valid.
    """

    name = "multivariate_gaussian"
    multivariate = True
    takes_partial_rows = True
    location = True
    size = 0
    _spread = "sd"
    _last_parameters: dict[str, str] = {}
    """A subclass may rename the spread, and add parameters after the correlations."""

    def bind(self, labels: list[Any], n_states: int) -> Self:
        bound = copy.copy(self)
        bound.size = len(labels)
        bound.parameters = {
            **{f"{label}.mean": "identity" for label in labels},
            **{f"{label}.{self._spread}": "log" for label in labels},
            **{f"corr[{labels[a]},{labels[b]}]": "atanh" for b, a in bound._pairs},
            **self._last_parameters,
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
        return {"identity": "mean", "log": self._spread, "atanh": "corr"}[self.parameters[parameter]]

    def label(self, response: str, parameter: str) -> str:
        return parameter

    def _from_partials(self, eta: Sequence[Array]) -> Array:
        """The (..., column, column) correlation matrix."""
        root = self._root([*np.zeros(self.size), *eta], 0)[0]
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

    def _root(
        self, eta: Sequence[Array], n_derivatives: int
    ) -> tuple[Array, list[Array], dict[tuple[int, int], Array]]:
        """The (..., column, column) Cholesky factor of the covariance, from the log sds and partial
        correlations.

        Each of those moves one row of it, so its first and second derivatives are given as that row.
        """
        size, shape = self.size, np.broadcast_shapes(*map(np.shape, eta))
        # An entry is a product with one factor for each parameter of its row: (value, slope, curvature).
        factors = [np.broadcast_to(np.exp(x)[..., None], (3, *shape, size)) for x in eta[:size]]
        for (_, a), value in zip(self._pairs, eta[size:], strict=True):
            value = np.broadcast_to(np.clip(value, -_STEEPEST, _STEEPEST), shape)
            tanh, sech, factor = np.tanh(value), 1 / np.cosh(value), np.zeros((3, *shape, size))
            factor[0, ..., :a] = 1
            factor[..., a] = tanh, sech**2, -2 * tanh * sech**2
            factor[..., a + 1 :] = np.array([sech, -sech * tanh, sech * (tanh**2 - sech**2)])[..., None]
            factors.append(factor)
        rows = self._rows

        def row(number: int, *moved: int) -> Array:
            own = (factors[p][moved.count(p)] for p in range(len(factors)) if rows[p] == number)
            return np.asarray(reduce(np.multiply, own) * (np.arange(size) <= number))

        each = range(len(factors))
        return (
            np.stack([row(number) for number in range(size)], axis=-2),
            [row(rows[p], p) for p in each] if n_derivatives else [],
            {(p, q): row(rows[p], p, q) for q in each for p in range(q + 1) if rows[p] == rows[q]}
            if n_derivatives == 2
            else {},
        )

    @property
    def _rows(self) -> list[int]:
        return [*range(self.size), *(b for b, _ in self._pairs)]

    def density(self, y: Array, eta: Sequence[Array], n_derivatives: int) -> Density:
        """Everything is whitened first, so that nearly collinear columns lose no precision."""
        size, present = self.size, ~np.isnan(y)
        root, slopes, bends = self._root([np.atleast_1d(x) for x in eta[size:]], n_derivatives)
        index: Any = slice(None)
        patterns = present[:, :1] if present.all() else present
        if root.shape[-3] == 1 and not present.all():
            patterns, index = np.unique(present, axis=1, return_inverse=True)
            index = np.ravel(index)
        # A missing column is made independent of the rest, with a residual of zero.
        seen = patterns.T[:, :, None]
        root = root * seen
        stand_ins = np.broadcast_to(np.eye(size) * ~seen, root.shape)
        lower = np.asarray(
            np.linalg.qr(np.concatenate([root, stand_ins], axis=-1).swapaxes(-1, -2), mode="r")
        ).swapaxes(-1, -2)
        diagonal = np.abs(np.diagonal(lower, axis1=-2, axis2=-1))
        is_proper = (np.isfinite(diagonal) & (diagonal > np.sqrt(POSITIVE))).all(axis=-1)
        whitener = np.linalg.inv(np.where(is_proper[..., None, None], lower, np.eye(size))) * seen.swapaxes(
            1, 2
        )

        def by_row(matrices: Array) -> Array:
            """From (..., pattern, a, b) to (a, b, ..., row)."""
            return np.moveaxis(matrices, (-2, -1), (0, 1))[..., index]

        def times(matrices: Array, vectors: Sequence[Array]) -> list[Any]:
            return [
                sum(entry * vector for entry, vector in zip(row, vectors, strict=True))
                for row in by_row(matrices)
            ]

        white = times(whitener, [np.where(present[a], y[a] - eta[a], 0.0) for a in range(size)])
        constant = (
            np.where(is_proper, np.log(diagonal).sum(axis=-1), np.nan) + patterns.sum(axis=0) * LOG_ROOT_2PI
        )
        log = -sum(x * x for x in white) / 2 - constant[..., index]
        if n_derivatives == 0:
            return Density(log, [], {})
        # Parameter p changes the covariance by outer(e, v) and its transpose, where e picks a row. Whitened,
        # e is a column of the whitener and v is one of ``pushed``.
        rows, turned = self._rows, whitener @ root
        pushed = np.stack([(turned @ slope[..., None])[..., 0] for slope in slopes], axis=-1)
        pulls, pushes = times(whitener.swapaxes(-1, -2), white), times(pushed.swapaxes(-1, -2), white)
        mixed = by_row(whitener.swapaxes(-1, -2) @ pushed)
        first = [*pulls, *(pulls[a] * pushes[p] - mixed[a, p] for p, a in enumerate(rows))]
        if n_derivatives == 1:
            return Density(log, first, {})
        precision, overlap = (by_row(matrix.swapaxes(-1, -2) @ matrix) for matrix in (whitener, pushed))
        second = {(a, b): -precision[a, b] for b in range(size) for a in range(b + 1)}
        for q, b in enumerate(rows):
            second |= {
                (a, size + q): -precision[a, b] * pushes[q] - mixed[a, q] * pulls[b] for a in range(size)
            }
            for p, a in enumerate(rows[: q + 1]):
                unexplained = (slopes[p] * slopes[q]).sum(axis=-1) - overlap[p, q]
                bend = (
                    unexplained * (pulls[a] * pulls[b] - precision[a, b])
                    + mixed[a, q] * mixed[b, p]
                    - precision[a, b] * pushes[p] * pushes[q]
                    - mixed[a, q] * pushes[p] * pulls[b]
                    - mixed[b, p] * pushes[q] * pulls[a]
                )
                if a == b:
                    twice = turned @ bends[p, q][..., None]
                    bend = (
                        bend
                        + pulls[a] * times(twice.swapaxes(-1, -2), white)[0]
                        - by_row(whitener.swapaxes(-1, -2) @ twice)[a, 0]
                    )
                second[size + p, size + q] = bend
        return Density(log, first, second)

    def logpdf(self, y: Array, *params: Any) -> Any:
        return self.density(y, self.linked(params), 0).log

    def cdf(self, y: Array, *params: Any) -> Any:
        """The marginal cdf of each column."""
        size = self.size
        return np.stack([special.ndtr((y[a] - params[a]) / params[size + a]) for a in range(size)])

    def sample(self, rng: np.random.Generator, *params: Any) -> Any:
        size = self.size
        noise = rng.standard_normal((*np.shape(params[0]), size, 1))
        z = (np.linalg.cholesky(self._matrix(params[2 * size :])) @ noise)[..., 0]
        return np.stack([params[a] + params[size + a] * z[..., a] for a in range(size)])

    def estimate(self, y: Array, weights: Array) -> Sequence[Any]:
        y = self.feature(y)
        means = weights @ y.T
        residuals = y - means[..., None]
        own = np.einsum("kai,kbi,ki->kab", residuals, residuals, weights)
        # Shrinking towards all rows keeps each matrix positive definite, and keeps any near collinearity.
        share = np.clip((weights**2).sum(axis=1), *_SHRINKAGE)[:, None, None]
        covariance = (1 - share) * own + share * np.cov(y)
        sds = np.sqrt(np.diagonal(covariance, axis1=1, axis2=2))
        return (
            *means.T,
            *sds.T,
            *(_MOST_CORRELATED * covariance[:, a, b] / (sds[:, a] * sds[:, b]) for b, a in self._pairs),
        )
