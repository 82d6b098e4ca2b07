"""Simulated panels and brute-force likelihoods that share no code with the library."""

import itertools

import numpy as np
import pandas as pd
from numpy.testing import assert_allclose
from scipy import special

import transmod as tm

TWO = np.array([[0.85, 0.15], [0.25, 0.75]])
THREE = np.array([[0.7, 0.2, 0.1], [0.25, 0.55, 0.2], [0.15, 0.25, 0.6]])
ILLNESS = np.array([[0.75, 0.2, 0.05], [0.25, 0.6, 0.15], [0, 0, 1]])


def markov(formula, data, **options):
    return tm.MarkovLogit.from_formula(formula, data, **{"groups": "id", "time": "t", **options}, eval_env=1)


def hidden(formula, data, **options):
    return tm.HMMPooled.from_formula(formula, data, **{"groups": "id", "time": "t", **options}, eval_env=1)


def panel(matrix=TWO, n_groups=100, n_steps=8, effect=0.0, sd=0.0, seed=0, first=None):
    """A chain ``y`` whose last state's log odds shift with ``z``, ``drug`` and a group effect, and a signal
    ``x`` of it."""
    rng, size = np.random.default_rng(seed), len(matrix)
    z, drug, u = rng.normal(size=(n_groups, n_steps)), np.arange(n_groups) % 2, sd * rng.normal(size=n_groups)
    y = np.empty((n_groups, n_steps), dtype=int)
    y[:, 0] = rng.choice(size, n_groups, p=first)
    for t in range(1, n_steps):
        odds = matrix[y[:, t - 1]].copy()
        odds[:, -1] *= np.exp(effect * (z[:, t] - drug) + u)
        y[:, t] = (rng.random((n_groups, 1)) * odds.sum(axis=1, keepdims=True) > odds.cumsum(axis=1)).sum(
            axis=1
        )
    return pd.DataFrame(
        {
            "id": np.repeat(np.arange(n_groups), n_steps),
            "t": np.tile(np.arange(n_steps), n_groups),
            "y": y.ravel(),
            "x": rng.normal(4.0 * y, 1 + 0.25 * y).ravel(),
            "z": z.ravel(),
            "drug": np.repeat(drug, n_steps),
        }
    )


def thinned(data, share=0.2, seed=0):
    """Without some of the rows after each group's first."""
    return data[(np.random.default_rng(seed).random(len(data)) > share) | (data["t"] == 0)]


def with_lag(data, column="y", steps=1):
    """With the column ``lag1`` or so, joined on the time."""
    earlier = data[["id", "t", column]].assign(t=data["t"] + steps).rename(columns={column: f"lag{steps}"})
    return data.merge(earlier, on=["id", "t"])


def stationary_law(matrix):
    values, vectors = np.linalg.eig(np.transpose(matrix))
    law = vectors[:, np.argmin(np.abs(values - 1))].real
    return law / law.sum()


def all_paths(first, matrices, densities):
    """Every path of states, and its joint probability with the data. ``matrices[t]`` leads into step t."""
    n_steps, size = densities.shape
    paths = np.array(list(itertools.product(range(size), repeat=n_steps)))
    probs = np.asarray(first)[paths[:, 0]] * densities[np.arange(n_steps), paths].prod(axis=1)
    for t in range(1, n_steps):
        probs = probs * matrices[t][paths[:, t - 1], paths[:, t]]
    return paths, probs


def forward(first, matrix, log_densities):
    """A track's log-likelihood, in logarithms, for (step, ..., state) densities."""
    with np.errstate(divide="ignore"):
        logs, moves = np.log(first) + log_densities[0], np.log(matrix)
    for row in log_densities[1:]:
        logs = special.logsumexp(logs[..., None] + moves, axis=-2) + row
    return special.logsumexp(logs, axis=-1)


def differences(function, point, step=1e-5):
    """Central differences, with the parameter on the last axis."""
    steps = step * np.eye(len(point))
    return np.stack([(function(point + one) - function(point - one)) / (2 * step) for one in steps], axis=-1)


def assert_same_fit(found, expected, tolerance=1e-6):
    assert found.nobs == expected.nobs
    assert_allclose(found.llf, expected.llf, rtol=0, atol=tolerance)
    assert_allclose(found.params, expected.params, atol=100 * tolerance)
    assert_allclose(found.bse, expected.bse, rtol=100 * tolerance)
