"""Each group's random effects given its data, as weighted nodes."""

from collections.abc import Iterator

import numpy as np

from transmod.estimation import quadrature_rules
from transmod.estimation.effects import Integrand
from transmod.estimation.modes import prior_guess
from transmod.estimation.quadrature import SAFE_FLOOR, SPIKE, Adaptive, Frozen
from transmod.support.arrays import Array

_NO_MASS = -1e3
"""A log mass this far below the others underflows to zero, which silences the peaks that are only padding."""
_BATCH_SIZE = 400_000
"""The rows times nodes in one batch of groups, which bounds the memory used."""


def peak_and_spread(integrand: Integrand, theta: Array) -> tuple[Array, Array]:
    """The mode of ``e``, and the covariance that the curvature there implies."""
    modes = Adaptive(integrand, 1, SPIKE).modes(theta)
    return modes.centre, modes.root @ modes.root.swapaxes(1, 2)


def covering_nodes(
    integrand: Integrand, theta: Array, sequential: bool
) -> Iterator[tuple[Array, Array, Array]]:
    """Batches of groups with their (node, group, dimension) nodes and log weights under the prior.

    They suit the posterior given all of a group's data and, if ``sequential``, given any first part of it.
    """
    frozen = Frozen.at(integrand, theta, prior_guess(integrand))
    # A skewed posterior needs the far nodes, unless the prior's own are there too.
    rule = quadrature_rules.general(integrand.covariance.n_dimensions, depth=15 if sequential else np.inf)
    top = frozen.peaks[0]
    masses = np.array([peak.log_mass(SAFE_FLOOR) for peak in frozen.peaks])
    masses[np.arange(len(masses))[:, None] >= frozen.n_peaks] = _NO_MASS + masses[0].min()
    peaks = [
        (peak.centre, peak.root, mass) for peak, mass in zip(frozen.peaks, masses - masses[0], strict=True)
    ]
    if sequential:
        variances, prior = (top.root**2).sum(axis=1), (*prior_guess(integrand), np.zeros_like(masses[0]))
        # Even spacing suits every posterior on the way, unless the last is so narrow that it costs more.
        spacing = min(1.2 * np.sqrt(variances.min()), 2 / max(frozen.spread(theta), 3.3))
        farthest = max(
            np.abs(peak.centre[number < frozen.n_peaks]).max() for number, peak in enumerate(frozen.peaks)
        )
        radius, size = max(5.0, farthest + 2.5), top.centre.shape[1]
        if size <= 2 and (2 * radius / spacing) ** size < 6 * len(rule.nodes):
            rule, peaks = quadrature_rules.lattice(spacing, radius, size), [prior]
        else:
            peaks += [prior, (top.centre, top.root * (variances**-0.25)[:, None], np.zeros_like(masses[0]))]
    work = np.cumsum(integrand.likelihood.sizes + 1) * len(rule.nodes) * len(peaks) // _BATCH_SIZE
    for groups in np.split(np.arange(integrand.n_groups), np.flatnonzero(np.diff(work)) + 1):
        nodes, log_weights = quadrature_rules.around(
            rule, [(c[groups], root[groups], mass[groups]) for c, root, mass in peaks]
        )
        yield groups, nodes, log_weights - 0.5 * (nodes**2).sum(axis=2)


def shares(log_weights: Array) -> Array:
    """Weights that sum to one over the first axis."""
    return np.asarray(np.exp(log_weights - quadrature_rules.log_sum(log_weights)))


def weighted_nodes(integrand: Integrand, theta: Array) -> Iterator[tuple[Array, Array, Array]]:
    """Batches of groups with their nodes and those nodes' (node, group) probabilities given all the data."""
    for groups, nodes, log_weights in covering_nodes(integrand, theta, sequential=False):
        yield (
            groups,
            nodes,
            shares(integrand.take(groups)(theta, nodes, 0)[0] + log_weights + 0.5 * (nodes**2).sum(axis=2)),
        )


def draw(nodes: Array, weights: Array, n_draws: int, rng: np.random.Generator) -> Array:
    """(draw, group, dimension) nodes, picked by their probabilities."""
    each = np.arange(weights.shape[1])
    picked = np.searchsorted(
        (np.cumsum(weights, axis=0) + each).T.ravel(), rng.random((n_draws, len(each))) + each
    )
    return np.asarray(nodes[np.clip(picked - each * len(nodes), 0, len(nodes) - 1), each])


def mean_and_spread(integrand: Integrand, theta: Array) -> tuple[Array, Array]:
    """The posterior mean and covariance of ``e``."""
    mean, covariance = prior_guess(integrand)
    for groups, nodes, weights in weighted_nodes(integrand, theta):
        mean[groups] = np.einsum("qg,qgd->gd", weights, nodes)
        covariance[groups] = np.einsum("qg,qgd,qge->gde", weights, nodes - mean[groups], nodes - mean[groups])
    return mean, covariance
