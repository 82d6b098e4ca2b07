"""The covariance of the random effects, and each group's integrand.

The effects are ``factor @ e`` for standard normal ``e``. The factor's entries are unconstrained, so a
standard deviation of zero is an ordinary interior point.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from transmod.chain.algebra import LAST_DIGITS
from transmod.estimation.anchors import upper_factor
from transmod.estimation.coordinates import Coordinates
from transmod.estimation.likelihood import Likelihood
from transmod.estimation.predictors import Shift
from transmod.support.arrays import Array
from transmod.support.threads import combine

LOG_ZERO = -60.0
"""Stands for the logarithm of a standard deviation of zero."""
_RELATIVE_STEP = 1e-5
"""For central differences in an entry of the factor: about the cube root of the precision."""
_SIZE_AT_ZERO = 1e-3
"""The size that the step is relative to where the entry is zero."""


@dataclass
class Covariance:
    """Which entries of the (effect, dimension) factor are free.

    The first rows are lower triangular. Any others are loadings: effects with no randomness of their own.
    Users see log standard deviations, then Fisher-transformed correlations, then the loadings.
    """

    free: Array

    @property
    def n_dimensions(self) -> int:
        return int(self.free.shape[1])

    @cached_property
    def pairs(self) -> tuple[Array, Array]:
        later, earlier = np.nonzero(np.tril(self.free[: self.n_dimensions], -1))
        return earlier, later

    def factor(self, params: Array) -> Array:
        size, n_pairs = self.n_dimensions, len(self.pairs[0])
        factor = np.zeros(self.free.shape)
        factor[:size] = np.eye(size)
        if n_pairs:
            correlation = np.eye(size)
            correlation[self.pairs] = correlation[self.pairs[::-1]] = np.tanh(params[size : size + n_pairs])
            # Unlike Cholesky, this allows a correlation of one.
            values, vectors = np.linalg.eigh(correlation)
            upper = upper_factor((vectors * np.sqrt(np.maximum(values, 0))).T)
            factor[:size] = upper.T * np.where(np.diagonal(upper) < 0, -1, 1)
        factor[:size] *= np.exp(params[:size, None])
        factor[size:][self.free[size:]] = params[size + n_pairs :]
        return factor

    def params(self, factor: Array) -> Array:
        size = self.n_dimensions
        sds = np.linalg.norm(factor[:size], axis=1)
        rows = factor[:size] / np.where(sds > 0, sds, 1)[:, None]
        correlations = np.clip((rows @ rows.T)[self.pairs], -1 + LAST_DIGITS, 1 - LAST_DIGITS)
        loadings = (factor * np.where(np.diagonal(factor) < 0, -1, 1))[size:][self.free[size:]]
        return np.concatenate([np.log(np.maximum(sds, np.exp(LOG_ZERO))), np.arctanh(correlations), loadings])


@dataclass
class Integrand:
    """Each group's log-likelihood plus the log density of ``e``, less that density's constant.

    Its parameters ``theta`` are ``z`` and then the factor's free entries, in units of ``scales``.
    """

    likelihood: Likelihood
    coordinates: Coordinates
    directions: Array
    """(w, effect): how each effect moves the working coefficients."""
    covariance: Covariance
    scales: Array
    """A moderate size for each effect."""
    multimodal: Array
    """The dimensions that move an emission, so that each state may give the integrand a mode."""
    emissions: list[Array]
    """The (state, coordinate) working coefficients of each emission parameter."""

    @property
    def n_groups(self) -> int:
        return self.likelihood.n_groups

    def take(self, groups: Array) -> "Integrand":
        whole = len(groups) == self.n_groups and np.array_equal(groups, np.arange(self.n_groups))
        return self if whole else replace(self, likelihood=self.likelihood.take(groups))

    def factor(self, theta: Array) -> Array:
        factor = np.zeros(self.covariance.free.shape)
        factor[self.covariance.free] = theta[self.coordinates.size :]
        return factor * self.scales[:, None]

    def theta(self, z: Array, factor: Array) -> Array:
        return np.concatenate([z, (factor / self.scales[:, None])[self.covariance.free]])

    def params(self, theta: Array) -> Array:
        beta = self.coordinates.beta(theta[: self.coordinates.size])
        return np.concatenate([beta, self.covariance.params(self.factor(theta))])

    def jacobian(self, theta: Array) -> Array:
        """The derivative of ``params``."""
        fixed = self.coordinates.jacobian
        jacobian = np.zeros((len(fixed) + len(theta) - fixed.shape[1], len(theta)))
        jacobian[: len(fixed), : fixed.shape[1]] = fixed
        for entry in range(fixed.shape[1], len(theta)):
            step = np.eye(len(theta))[entry] * _RELATIVE_STEP * (abs(theta[entry]) or _SIZE_AT_ZERO)
            up, down = (self.covariance.params(self.factor(theta + sign * step)) for sign in (1, -1))
            jacobian[len(fixed) :, entry] = (up - down) / (2 * step[entry])
        return jacobian

    def swaps(self, theta: Array, dimension: int) -> Array:
        """The changes in one dimension of ``e`` that put one state's emission where another's was."""
        w = self.coordinates.w(theta[: self.coordinates.size])
        moved, found = self.directions @ self.factor(theta)[:, dimension], [np.zeros(0)]
        for columns in self.emissions:
            loading = moved[columns[-1]]
            if loading @ loading > 0:
                levels = w[columns] @ loading / (loading @ loading)
                found.append((levels[:, None] - levels)[~np.eye(len(levels), dtype=bool)])
        return np.concatenate(found)

    def shift(self, theta: Array, nodes: Array) -> Shift:
        """For (node, group, dimension) values of ``e``."""
        return Shift(self.directions @ self.factor(theta), np.ascontiguousarray(nodes.transpose(2, 0, 1)))

    def __call__(self, theta: Array, nodes: Array, n_derivatives: int = 1) -> tuple[Array, Array]:
        """(node, group) values, and derivatives in ``theta`` and then in ``e`` on a last axis."""
        shift = self.shift(theta, nodes)
        values, by_w = self.likelihood.by_group(
            self.coordinates.w(theta[: self.coordinates.size]), shift, n_derivatives
        )
        values -= 0.5 * (shift.effects**2).sum(axis=0)
        failed = ~np.isfinite(values)
        values[failed] = -np.inf
        if n_derivatives == 0:
            return values, by_w
        effects, dimensions = np.nonzero(self.covariance.free)
        by_w[failed] = 0
        with np.errstate(all="ignore"):
            chain_rule = np.hstack(
                [self._pull, (self.directions * self.scales)[:, effects], shift.directions]
            )
            slopes = combine(chain_rule.T, by_w.reshape(-1, by_w.shape[-1]).T).T.reshape(*values.shape, -1)
            slopes[..., self.coordinates.size : len(theta)] *= nodes[..., dimensions]
            slopes[..., len(theta) :] -= nodes
        return values, slopes

    @cached_property
    def _pull(self) -> Array:
        return self.coordinates.pull(np.eye(len(self.directions)))
