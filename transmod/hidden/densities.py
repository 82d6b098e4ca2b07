"""Each hidden state's share of a response's density."""

from typing import Any

import numpy as np
import pandas as pd

from transmod.components.responses import Response, response_column
from transmod.core.fit import Fit
from transmod.core.problem import Problem
from transmod.data.design import subset
from transmod.families.circular import wrap
from transmod.hidden.emissions import natural_parameters
from transmod.quantities import filtering, scenarios
from transmod.quantities.chains import state_index
from transmod.support.arrays import Array
from transmod.support.checks import check_choice
from transmod.support.tolerances import NEGLIGIBLE, ROUNDING

_N_POINTS = 150
"""Enough for a continuous density to look smooth."""


def find_response(problem: Problem, name: str | None) -> tuple[Response, int, Array]:
    """A response, which of its columns is meant, and that column at every panel row."""
    known = {
        own: (response, number) for response in problem.responses for number, own in enumerate(response.names)
    }
    name = next(iter(known)) if name is None else name
    check_choice("response", name, known)
    response, number = known[name]
    code = response.codes[number]
    return response, number, response.numbers(code, response_column(problem.sample.values, code))


def _edges(response: Response, y: Array) -> Array:
    """The histogram's bins, which leave out the farthest outliers and a continuous family's exact zeros."""
    if response.family.circular:
        return np.linspace(-np.pi + NEGLIGIBLE, np.pi, 31)
    low, high = np.quantile(y, [0.001, 0.999])
    if response.family.discrete:
        width = (y.max() if response.categories else high - low) // 60 + 1
        return np.arange(y.min() - 0.5, (y.max() if response.categories else high) + width, width)
    return np.linspace(low + ROUNDING * (high - low), high, int(np.clip(np.sqrt(len(y)), 10, 50)) + 1)


def _shares_of_density(fit: Fit, response: Response, number: int, edges: Array) -> Array:
    """Each state's share of the density between successive edges, averaged over its rows' covariates."""
    problem, family, names = fit.problem, response.family, list(response.designs)
    sample, rows = problem.sample, np.flatnonzero(problem.sample.usable[response.name])
    shares = (
        filtering.state_probs(problem, fit.estimate.point, "smoothed")[rows].T
        * sample.weights.group[sample.panel.group[rows]]
    )
    totals, variables = shares.sum(axis=1) / shares.sum(), scenarios.covariates(problem, names)
    nodes, weights = scenarios.prior_nodes(problem, names)
    n_rows = max(400 // len(weights), 20) if variables or family.trials is not None else 1
    picked = np.random.default_rng(0).permutation(len(rows))[:n_rows]
    rows, shares = rows[picked], shares[:, picked] + ROUNDING
    natural = natural_parameters(fit, response, subset(sample.values, rows, variables), len(rows), nodes)(
        fit.estimate.point
    )
    y: Any = edges if len(response.codes) == 1 else [edges] * len(response.codes)
    if family.trials is not None:
        y = np.array(np.broadcast_arrays(edges, response.trials(sample.values)[rows, None]))
    below = family.cdf(y, *natural[..., None])
    below = below[number] if len(response.codes) > 1 else below
    below = np.broadcast_to(below, (len(totals), len(weights), len(rows), len(edges)))
    masses = np.einsum("kqme,q,km->ke", np.diff(below), weights, shares / shares.sum(axis=1, keepdims=True))
    return np.asarray(totals[:, None] * masses / np.diff(edges))


_N_POINTS = 150
"""Enough for a continuous density to look smooth."""


def histogram(problem: Problem, response: str | None) -> tuple[Array, Array]:
    """The heights and the edges of a response's weighted histogram."""
    sample, (found, _, y) = problem.sample, find_response(problem, response)
    rows = np.flatnonzero(sample.usable[found.name] & ~np.isnan(y))
    y = wrap(y[rows]) if found.family.circular else y[rows]
    weights, edges = sample.weights.group[sample.panel.group[rows]], _edges(found, y)
    return np.histogram(y, edges, weights=weights)[0] / weights.sum() / np.diff(edges), edges


def state_densities(fit: Fit, response: str | None) -> pd.DataFrame:
    found, number, _ = find_response(fit.problem, response)
    edges = histogram(fit.problem, response)[1]
    if not found.family.discrete:
        edges = np.linspace(edges[0], edges[-1], _N_POINTS + 1)
    with np.errstate(all="ignore"):
        densities = _shares_of_density(fit, found, number, edges)
    values = found.categories or (edges[1:] + edges[:-1]) / 2
    return pd.DataFrame(densities.T, pd.Index(values, name=found.names[number]), state_index(fit.problem))
