"""Nodes and weights for integrals against bell-shaped functions."""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from scipy import special, stats

from transmod.chain.algebra import LOWEST_LOG
from transmod.support.arrays import Array
from transmod.support.checks import check_limit
from transmod.support.tolerances import POSITIVE

# Fewer nodes would often do for the value, but not for its second derivatives, which give the errors.
_GAUSS_HERMITE_LADDERS = {
    1: (8, 12, 18, 27, 40, 60, 90, 135, 200),
    2: (5, 7, 10, 14, 20, 28, 40, 56),
    3: (5, 6, 8, 11, 15, 20, 27),
    4: (4, 5, 7, 9, 12),
}
_SOBOL_LADDER = (256, 1_024, 4_096, 16_384, 65_536)


class Rule(NamedTuple):
    """``sum(exp(log_weights) * g(nodes))`` is the mean of ``g`` under the standard normal law."""

    nodes: Array
    log_weights: Array


def log_sum(values: Array) -> Array:
    """``log(sum(exp(values)))`` over the first axis, at a tenth of the overhead of SciPy's."""
    top = np.maximum(values.max(axis=0), LOWEST_LOG)
    return np.asarray(top + np.log(np.maximum(np.exp(values - top).sum(axis=0), POSITIVE)))


@lru_cache(maxsize=64)
def gauss_hermite(n_nodes: int, n_dimensions: int) -> Rule:
    """The product rule with ``n_nodes`` in each dimension."""
    check_limit(
        "quadrature nodes", max(n_nodes**n_dimensions, n_nodes * 1000), "Lower n_quad, or leave it out."
    )
    nodes, weights = special.roots_hermitenorm(n_nodes)
    grid = np.indices((n_nodes,) * n_dimensions).reshape(n_dimensions, -1).T
    return Rule(nodes[grid], np.log(weights / weights.sum())[grid].sum(axis=1))


@lru_cache(maxsize=16)
def sobol(n_nodes: int, n_dimensions: int) -> Rule:
    """Fixed antithetic points from Student's t, whose tails keep the weights of a skewed integrand
    bounded."""
    half = stats.t.ppf(stats.qmc.Sobol(n_dimensions, seed=n_nodes).random(n_nodes // 2) + 2.0**-31, 12)
    nodes = np.concatenate([half, -half])
    log_weights = (stats.norm.logpdf(nodes) - stats.t.logpdf(nodes, 12)).sum(axis=1)
    log_weights -= log_sum(log_weights)
    # Matching the second moments makes the curvature of a normal integrand exact.
    spread = np.linalg.cholesky((nodes.T * np.exp(log_weights)) @ nodes)
    return Rule(np.linalg.solve(spread, nodes.T).T, log_weights)


def lattice(spacing: float, radius: float, n_dimensions: int) -> Rule:
    """The trapezoidal rule on a ball."""
    reach = int(radius / spacing)
    nodes = spacing * (np.indices((2 * reach + 1,) * n_dimensions).reshape(n_dimensions, -1).T - reach)
    nodes = nodes[np.linalg.norm(nodes, axis=1) <= radius]
    log_weights = -0.5 * (nodes**2).sum(axis=1)
    return Rule(nodes, log_weights - log_sum(log_weights))


def uses_sobol(n_dimensions: int) -> bool:
    return n_dimensions not in _GAUSS_HERMITE_LADDERS


def ladder(n_dimensions: int) -> tuple[int, ...]:
    """The sizes of ever finer rules: nodes per dimension, or Sobol points in all."""
    return _GAUSS_HERMITE_LADDERS.get(n_dimensions, _SOBOL_LADDER)


def sized(size: int, n_dimensions: int) -> Rule:
    """The rule for one size of the ``ladder``."""
    return sobol(size, n_dimensions) if uses_sobol(n_dimensions) else gauss_hermite(size, n_dimensions)


def general(n_dimensions: int, depth: float = 25) -> Rule:
    """One rule that is fine enough for averages of probabilities, without the nodes whose log weight is over
    ``depth`` below the largest."""
    if n_dimensions == 0:
        return Rule(np.zeros((1, 0)), np.zeros(1))
    nodes, log_weights = sized({1: 41, 2: 15, 3: 8, 4: 6}.get(n_dimensions, 1_024), n_dimensions)
    kept = log_weights > log_weights.max() - depth
    return Rule(nodes[kept], log_weights[kept] - log_sum(log_weights[kept]))


def around(rule: Rule, peaks: Sequence[tuple[Array, Array, Array | float]]) -> tuple[Array, Array]:
    """(node, group, dimension) nodes and their log weights, for integrals of ``exp(f) / (2 pi)^(d/2)``.

    Each of the (centre, root, log mass) peaks gets a copy of the rule, and the share of the integrand that
    its normal density has of their mixture.
    """
    nodes = np.concatenate([centre + np.tensordot(rule.nodes, root, (1, 2)) for centre, root, _ in peaks])
    log_dets = [np.linalg.slogdet(root)[1] for _, root, _ in peaks]
    if len(peaks) == 1:
        return nodes, (rule.log_weights + 0.5 * (rule.nodes**2).sum(axis=1))[:, None] + log_dets[0]
    densities = [
        mass
        - log_det
        - 0.5 * (np.einsum("gde,qge->qgd", np.linalg.inv(root), nodes - centre) ** 2).sum(axis=2)
        for (centre, root, mass), log_det in zip(peaks, log_dets, strict=True)
    ]
    own = np.concatenate(
        [rule.log_weights[:, None] + mass + np.zeros_like(log_dets[0]) for _, _, mass in peaks]
    )
    return nodes, own - log_sum(np.array(densities))
