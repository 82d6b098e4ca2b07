"""The likelihood-ratio test of two nested fits of the same rows, and the law of its statistic."""

from dataclasses import dataclass, replace
from functools import partial, singledispatch
from typing import Any

import numpy as np
from scipy import stats

from transmod.core.fit import Fit
from transmod.core.fitting import refit
from transmod.core.problem import Problem
from transmod.core.variants import on_data
from transmod.inference.nesting import Nesting, nest
from transmod.inference.resampling import Task, replicate
from transmod.inference.tables import LRTest
from transmod.inference.wald import Wald, joint_test
from transmod.quantities.simulation import simulated_frame
from transmod.support.arrays import Array
from transmod.support.checks import check_choice, check_count
from transmod.support.errors import FitError, NoAnswerError
from transmod.support.tolerances import COLLINEAR, INTEGRATION_ERROR, SAME_MAXIMUM

_NO_GAIN = 1e-3
"""A statistic below this means that every tested variance is at zero."""


@dataclass(frozen=True)
class LROptions:
    """The options of every likelihood-ratio test."""

    method: str = "auto"
    n_sim: int = 999
    rng: Any = None
    n_jobs: int | None = None
    progress: bool = True

    def __post_init__(self) -> None:
        check_choice("method", self.method, ["auto", "asymptotic", "simulated"])
        check_count("n_sim", self.n_sim)


@singledispatch
def is_sparse(problem: Problem, full: Fit, restricted: Fit, terms: list[str] | None) -> bool:
    """Whether the data are too thin for the chi-squared law. ``model`` is that of the full fit."""
    return False


@singledispatch
def permuted_statistics(problem: Problem, full: Fit, restricted: Fit, options: LROptions) -> Array | None:
    """Draws of the statistic under the null hypothesis, if they can be had without any refit."""
    return None


@singledispatch
def quick_replicate(problem: Problem, full: Fit, restricted: Fit, nesting: Nesting) -> Task | None:
    """One draw of the statistic, if there is a quicker way than to simulate a panel and read it again."""
    return None


def refusal(fit: Fit) -> str | None:
    """Why a fit's likelihood ratio has no known law, if it has none."""
    if fit.cov_type == "cluster" or fit.problem.options["sampling_weights"] is not None:
        return "An LR test is not valid under cluster errors or sampling weights. Use a Wald test."
    if fit.settings["penalty"] is not None:
        return "An LR test needs maximum-likelihood fits, not penalised ones. Refit, or use a Wald test."
    return "An LR test needs fits, not fixed parameters." if fit.estimate.details.get("fixed") else None


def embedded_start(full: Fit, restricted: Fit, nesting: Nesting) -> Array:
    """The full model's parameters that reproduce the restricted fit."""
    z = restricted.coordinates.z(restricted.problem.working(restricted.estimate.pulled_back))
    start = full.estimate.point.copy()
    spreads = dict(zip(restricted.params.index, restricted.estimate.point, strict=True))
    for number in range(len(full.problem.layout.coefficients), len(start)):
        start[number] = spreads.get(full.params.index[number], start[number])
    start[: len(full.problem.layout.coefficients)] = full.coordinates.beta(
        nesting.embedding @ np.append(z, 1)
    )
    return start


def at_least(full: Fit, restricted: Fit, nesting: Nesting) -> Fit:
    """A full fit below the restricted one is at a local maximum, so climb again from the restricted fit."""
    least = restricted.llf - (INTEGRATION_ERROR if full.problem.layout.random else SAME_MAXIMUM)
    if full.llf >= least:
        return full
    try:
        again = refit(full, full.problem, embedded_start(full, restricted, nesting), n_starts=1)
    except FitError:
        again = full
    if again.llf < least - 0.05:
        raise FitError(
            f"The larger fit stays below the smaller, at {max(again.llf, full.llf):.2f} against "
            f"{restricted.llf:.2f}, so it has no proper maximum to test. Raise n_starts, or use fewer terms."
        )
    return again if again.llf > full.llf else full


def wald_between(full: Fit, nesting: Nesting) -> Wald:
    """The Wald test that the full fit's coefficients lie in the restricted model."""
    inside = nesting.directions.T @ nesting.embedding
    axes, lengths, _ = np.linalg.svd(inside[:, :-1])
    outside = (nesting.directions @ axes[:, np.count_nonzero(lengths > COLLINEAR) :]).T
    coordinates, size = full.coordinates, len(full.problem.layout.coefficients)
    to_z = (coordinates.matrix / coordinates.unit[:, None])[coordinates.pivots]
    estimate = full.estimate
    in_z = replace(
        estimate,
        point=coordinates.z(full.problem.working(estimate.point)),
        root=to_z @ estimate.root[:size],
        flat=to_z @ estimate.flat[:size],
    )
    return joint_test(full, in_z, outside, outside @ nesting.embedding[:, -1])


def lr_test(
    full: Fit,
    restricted: Fit,
    options: LROptions,
    nesting: Nesting | None = None,
    terms: list[str] | None = None,
) -> LRTest:
    """``terms`` are those of the full transition formula that are tested, by default the ones that it
    adds."""
    if reason := refusal(full) or refusal(restricted):
        raise NoAnswerError(reason)
    nesting = nesting or nest(full, restricted)
    full = at_least(full, restricted, nesting)
    statistic = max(2 * (full.llf - restricted.llf), 0.0)
    n_variances = len(nesting.new_effects)
    df = nesting.df + nesting.n_covariances + n_variances
    # No mixture of chi-squared laws fits several correlated new effects, or loadings on a vanished one.
    irregular = (
        n_variances > 0
        and nesting.n_covariances > 0
        and (n_variances > 1 or len(full.problem.layout.effects) > len(full.problem.layout.random))
    )
    irregular |= restricted.estimate.n_unidentified > 0
    details = {"nobs": full.nobs, "n_failed": 0}
    if df and (
        options.method == "simulated"
        or (options.method == "auto" and (irregular or is_sparse(full.problem, full, restricted, terms)))
    ):
        draws = _simulated(full, restricted, nesting, options)
        pvalue = float(1 + np.count_nonzero(draws >= statistic - SAME_MAXIMUM)) / (1 + len(draws))
        return LRTest(
            (statistic, pvalue, df), method="simulated", **{**details, "n_failed": options.n_sim - len(draws)}
        )
    freed = np.arange(n_variances + 1)
    dfs = df - n_variances + freed
    tails = np.where(
        dfs > 0, stats.chi2.sf(statistic, np.maximum(dfs, 1)), float(statistic < _NO_GAIN or df == 0)
    )
    pvalue = float(stats.binom.pmf(freed, n_variances, 0.5) @ tails)
    return LRTest(
        (statistic, pvalue, df), method="chi-bar-squared" if n_variances else "asymptotic", **details
    )


def _simulated(full: Fit, restricted: Fit, nesting: Nesting, options: LROptions) -> Array:
    """The statistic in data drawn under the restricted fit."""
    if (permuted := permuted_statistics(full.problem, full, restricted, options)) is not None:
        return permuted
    task = quick_replicate(full.problem, full, restricted, nesting) or partial(
        _refitted_statistic, full, restricted
    )
    title = "Simulating the p-value (see method=, n_sim= and n_jobs=)"
    found = replicate(task, options.n_sim, options.rng, options.n_jobs, options.progress, title)
    draws = [draw for draw in found if draw is not None]
    if len(draws) < options.n_sim / 2:
        raise FitError(
            "Most simulated data sets could not be fitted. Use method='asymptotic', or a simpler model."
        )
    return np.array(draws)


def _refitted_statistic(full: Fit, restricted: Fit, _: int, rng: np.random.Generator) -> float:
    data = simulated_frame(restricted, None, None, rng, like=full.problem)
    small = refit(
        restricted,
        on_data(restricted.problem, data, is_replicate=True),
        restricted.estimate.pulled_back,
        n_starts=1,
    )
    large = refit(full, on_data(full.problem, data, is_replicate=True), full.estimate.pulled_back, n_starts=1)
    return (
        2 * (at_least(large, small, nest(large, small)).llf - small.llf)
        if large.llf < small.llf
        else 2 * (large.llf - small.llf)
    )
