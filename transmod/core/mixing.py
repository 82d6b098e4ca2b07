"""How the groups differ from each other: not at all, or by Gaussian random effects."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from transmod.core.problem import Problem
from transmod.estimation import posterior
from transmod.estimation.boundary import profile_points
from transmod.estimation.coordinates import Coordinates
from transmod.estimation.likelihood import Evaluation
from transmod.estimation.mixed import marginal_at
from transmod.estimation.predictors import Shift
from transmod.support.arrays import Array

_SPREAD_STEP = 1e-6
"""For differences in the spreads' parameters, whose map to the Cholesky factor is smooth and cheap."""
_SCORE_STEP = 1e-3
"""For differences of an integrated score, in standard units. It is well above the integration's noise."""
_VANISHED = 1e-5
"""A random effect's sd below this, in standard units, is at zero."""


class Profile(NamedTuple):
    """A fit on the boundary, in the optimiser's coordinates."""

    params: Array
    coordinates: Coordinates
    point: Array
    drift: Array
    infinite: Array
    """The direction in which each infinite parameter comes back."""
    critical: float


def mixing_of(problem: Problem) -> "Mixing":
    return GaussianEffects(problem) if problem.layout.random else Mixing(problem)


@dataclass(frozen=True)
class Mixing:
    """All groups share their coefficients. ``params`` are the parameters that users see."""

    problem: Problem

    def by_unit(self, params: Array, n_quad: int | None) -> tuple[Array, Array]:
        """Each unit's log-likelihood and score, without the unit's weight."""
        values, scores = self.problem.likelihood.by_group(self.problem.working(params))
        return values[0], scores[0] @ self.problem.working_map[0]

    def weighted_by_unit(self, params: Array, n_quad: int | None) -> tuple[Array, Array]:
        values, scores = self.by_unit(params, n_quad)
        weights = self.problem.sample.units.weights * self.problem.sample.weights.scale
        return values * weights, scores * weights[:, None]

    def total(self, params: Array, n_derivatives: int, n_quad: int | None) -> Evaluation:
        problem = self.problem
        matrix, scale = problem.working_map[0], problem.sample.weights.scale
        value, gradient, hessian = problem.total(problem.working(params), n_derivatives)
        if n_derivatives == 2:
            hessian = scale * matrix.T @ hessian @ matrix
        return Evaluation(scale * value, scale * gradient @ matrix, hessian)

    def profile_limits(self, profile: Profile, n_quad: int | None) -> Array:
        """The (point, parameter) values at which a fit on the boundary meets its profile-likelihood
        limits."""
        params, coordinates, point, drift, infinite, critical = profile
        objective, none = coordinates.objective(self.problem.total), np.zeros(len(point), dtype=bool)
        found = profile_points(objective, coordinates, point, drift, infinite, none, critical)
        return np.asarray(params + (found - point) @ coordinates.jacobian.T)

    def covering_nodes(self, params: Array, sequential: bool) -> list[tuple[Array, Array, Array]] | None:
        """Batches of (units, nodes, log weights) that cover each unit's effects, given all or part of its
        data."""
        return None

    def nodes_of_unit(self, params: Array, unit: int) -> tuple[Array, Array] | None:
        """Weighted nodes for one unit's effects given its data, if it has both."""
        return None

    def likeliest_shift(self, params: Array) -> Shift | None:
        """What each unit's likeliest effects add to the working coefficients."""
        return None

    def drawn_shifts(self, params: Array, n_draws: int, rng: np.random.Generator) -> list[tuple[Any, Any]]:
        """Blocks of tracks, each with shifts that are drawn given its data."""
        return [(block, None) for _, block in self.problem.likelihood.blocks]

    def draw_prior(self, n_units: int, rng: np.random.Generator) -> Array | None:
        """(1, unit, dimension) effects of new units."""
        return None

    def posterior_sampler(self, params: Array) -> Callable[[Array, np.random.Generator], Array | None]:
        """A function that draws (1, unit, dimension) effects of the given units, given their data."""
        return lambda units, rng: None


class GaussianEffects(Mixing):
    """Some coefficients differ between units by correlated normal effects, which are integrated out."""

    def by_unit(self, params: Array, n_quad: int | None) -> tuple[Array, Array]:
        problem = self.problem
        matrix = problem.working_map[0]
        integrand, theta = problem.integrand_at(params)
        with np.errstate(all="ignore"):
            values, scores = marginal_at(integrand, theta, n_quad).by_group(theta, 1)
        factor, spreads = problem.layout.covariance.factor, params[matrix.shape[1] :]
        slopes = [
            integrand.theta(theta[:0], factor(spreads + step) - factor(spreads - step)) / (2 * _SPREAD_STEP)
            for step in _SPREAD_STEP * np.eye(len(spreads))
        ]
        of_coefficients, of_factor = scores[:, : len(matrix)], scores[:, len(matrix) :]
        return values, np.hstack([of_coefficients @ matrix, of_factor @ np.transpose(slopes)])

    def total(self, params: Array, n_derivatives: int, n_quad: int | None) -> Evaluation:
        problem = self.problem
        values, scores = self.weighted_by_unit(params, n_quad)
        hessian = np.zeros((len(params), len(params)))
        if n_derivatives == 2:
            sizes = np.abs(problem.working_map[0] / problem.by_part(problem.unit)[:, None]).max(axis=0)
            sizes = np.append(sizes, np.ones(len(params) - len(sizes)))
            for number, step in enumerate(np.diag(_SCORE_STEP / sizes)):
                up = self.weighted_by_unit(params + step, n_quad)[1].sum(axis=0)
                down = self.weighted_by_unit(params - step, n_quad)[1].sum(axis=0)
                hessian[number] = (up - down) / (2 * step[number])
        return Evaluation(float(values.sum()), scores.sum(axis=0), (hessian + hessian.T) / 2)

    def profile_limits(self, profile: Profile, n_quad: int | None) -> Array:
        params, coordinates, point, drift, infinite, critical = profile
        integrand = self.problem.integrand(coordinates)
        theta = integrand.theta(
            point, integrand.covariance.factor(params[len(self.problem.layout.coefficients) :])
        )
        effect, dimension = np.nonzero(integrand.covariance.free)
        at_zero = (effect == dimension) & (np.abs(theta[len(point) :]) < _VANISHED)
        found = profile_points(
            marginal_at(integrand, theta, n_quad),
            coordinates,
            theta,
            np.pad(drift, (0, len(effect))),
            np.pad(infinite, ((0, 0), (0, len(effect)))),
            np.pad(at_zero, (len(point), 0)),
            critical,
        )
        return np.reshape([integrand.params(item) for item in found], (len(found), len(params)))

    def covering_nodes(self, params: Array, sequential: bool) -> list[tuple[Array, Array, Array]] | None:
        with np.errstate(all="ignore"):
            return list(posterior.covering_nodes(*self.problem.integrand_at(params), sequential=sequential))

    def nodes_of_unit(self, params: Array, unit: int) -> tuple[Array, Array] | None:
        integrand, theta = self.problem.integrand_at(params)
        if not integrand.likelihood.sizes[unit]:
            return None
        ((_, nodes, weights),) = posterior.weighted_nodes(integrand.take(np.array([unit])), theta)
        return nodes, weights

    def likeliest_shift(self, params: Array) -> Shift | None:
        integrand, theta = self.problem.integrand_at(params)
        with np.errstate(all="ignore"):
            return integrand.shift(theta, posterior.peak_and_spread(integrand, theta)[0][None])

    def drawn_shifts(self, params: Array, n_draws: int, rng: np.random.Generator) -> list[tuple[Any, Any]]:
        integrand, theta = self.problem.integrand_at(params)
        (source,) = self.problem.sources
        return [
            (source.take(units), integrand.shift(theta, posterior.draw(nodes, weights, n_draws, rng)))
            for units, nodes, weights in posterior.weighted_nodes(integrand, theta)
        ]

    def draw_prior(self, n_units: int, rng: np.random.Generator) -> Array | None:
        return rng.standard_normal((1, n_units, len(self.problem.layout.random)))

    def posterior_sampler(self, params: Array) -> Callable[[Array, np.random.Generator], Array | None]:
        centre, covariance = posterior.mean_and_spread(*self.problem.integrand_at(params))

        def draw(units: Array, rng: np.random.Generator) -> Array:
            normal = rng.standard_normal(centre[units].shape)
            return np.asarray(
                centre[units] + np.einsum("gde,ge->gd", np.linalg.cholesky(covariance[units]), normal)
            )[None]

        return draw
