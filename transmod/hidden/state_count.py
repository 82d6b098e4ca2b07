"""How many states a chain hides: information criteria, cross-validation and a simulated test."""

from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from transmod.components.clusters import Clusters
from transmod.core.fit import Fit
from transmod.core.fitting import refit
from transmod.core.mixing import mixing_of
from transmod.core.variants import on_data, respecified, reweighted
from transmod.hidden.decoding import entropy
from transmod.hidden.problem import hidden_problem
from transmod.inference.likelihood_ratio import refusal
from transmod.inference.resampling import replicate
from transmod.quantities.simulation import simulated_frame
from transmod.quantities.table import Table
from transmod.support.arrays import Array
from transmod.support.checks import check_count
from transmod.support.errors import FitError

_MOST_DEALT = 1_000_000
"""Up to this many subjects are dealt out one by one. Beyond it, random folds are even enough."""


def _states_statistic(smaller: Fit, larger: Fit, _: int, rng: np.random.Generator) -> float:
    data = simulated_frame(smaller, None, None, rng)
    null = refit(
        smaller, on_data(smaller.problem, data, is_replicate=True), smaller.estimate.pulled_back, n_starts=2
    )
    return 2 * max(
        refit(
            larger,
            on_data(larger.problem, data, is_replicate=True),
            n_starts=4 * len(larger.problem.space),
            rng=rng,
        ).llf
        - null.llf,
        0,
    )


def _folds(fit: Fit, n_folds: int, rng: np.random.Generator) -> Array:
    """The (fold, unit) share of each unit that is held out. A unit of weight w is w subjects, who part."""
    sample = fit.problem.sample
    clusters = Clusters.read(sample, (fit.settings["cov_kwds"] or {}).get("groups"))
    sizes = np.maximum(np.rint(clusters.multiplicity), 1).astype(int)
    n_folds = min(n_folds, sizes.sum())
    if sizes.sum() > _MOST_DEALT:
        counts = rng.multinomial(sizes, np.full(n_folds, 1 / n_folds))
    else:
        counts = np.zeros((len(sizes), n_folds))
        np.add.at(
            counts, (np.repeat(np.arange(len(sizes)), sizes), rng.permutation(sizes.sum()) % n_folds), 1
        )
    shares = np.zeros((n_folds, len(sample.units.labels)))
    shares[:, clusters.used] = (counts / sizes[:, None])[clusters.cluster].T
    return shares


def _held_out(fits: list[Fit], folds: Array, number: int, _: np.random.Generator) -> float:
    fit, held = fits[number // len(folds)], folds[number % len(folds)]
    training = reweighted(fit.problem, fit.problem.sample.units.frequency * (1 - held))
    try:
        trained = refit(fit, training, fit.estimate.pulled_back, n_starts=1)
    except FitError:  # A state may have rested on the held-out tracks.
        trained = refit(fit, training, warn=False)
    # A move that the training tracks never made must not cost the held-out ones an infinite amount.
    point = trained.estimate.pulled_back - trained.estimate.drift / 2
    return float(
        mixing_of(fit.problem).weighted_by_unit(point, fit.settings["n_quad"])[0][held > 0] @ held[held > 0]
    )


def test_states(
    fit: Fit,
    max_states: int,
    *,
    n_sim: int = 99,
    n_folds: int = 5,
    rng: Any = None,
    n_jobs: int | None = None,
    progress: bool = True,
) -> Table:
    """Fit 1 to ``max_states`` hidden states and compare them."""
    problem = hidden_problem(fit)
    if problem.is_labelled or fit.record["constraints"] is not None:
        raise ValueError("The options or constraints give the states a meaning, so their number cannot vary.")
    check_count("n_sim", n_sim, 0)
    streams = iter(
        np.random.default_rng(0 if rng is None else rng).spawn(check_count("max_states", max_states) + 2)
    )
    fits = {}
    for size in range(1, max_states + 1):
        candidate = respecified(problem, k_states=size, states=None)
        try:
            fits[size] = (
                fit if size == problem.k_states else refit(fit, candidate, n_starts=None, progress=progress)
            )
        except FitError:
            continue
    table = pd.DataFrame(
        {
            name: {size: getattr(fit, name) for size, fit in fits.items()}
            for name in ("nobs", "llf", "k_params", "aic", "bic")
        }
    )
    table["icl"] = table["bic"] + [
        2 * entropy(hidden_problem(fit), fit.estimate.point) for fit in fits.values()
    ]
    check_count("n_folds", n_folds, 2)
    table[["cv_llf", "lr", "pvalue", "n_failed"]] = np.nan
    stream = next(streams)
    if problem.sample.units.frequency[problem.likelihood.sizes > 0].sum() > 1:
        folds = _folds(fit, n_folds, stream)
        scores = replicate(
            partial(_held_out, list(fits.values()), folds), len(fits) * len(folds), 0, n_jobs, progress
        )
        table["cv_llf"] = np.array(scores, dtype=float).reshape(len(fits), -1).sum(axis=1)
    for size in (size for size in fits if size - 1 in fits and not refusal(fit)):
        table.loc[size, "lr"] = statistic = max(2 * (fits[size].llf - fits[size - 1].llf), 0)
        if n_sim:
            draws = np.array(
                replicate(
                    partial(_states_statistic, fits[size - 1], fits[size]),
                    n_sim,
                    next(streams),
                    n_jobs,
                    progress,
                ),
                dtype=float,
            )
            table.loc[size, ["pvalue", "n_failed"]] = (
                (1 + np.sum(draws >= statistic)) / (1 + np.sum(draws >= 0)),
                np.isnan(draws).sum(),
            )
    return Table(table.reindex(pd.RangeIndex(1, max_states + 1, name="k_states")))
