"""The likelihood-ratio test of two nested fits of the same rows, and the law of its statistic."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
from scipy import special, stats

from transmod.arrays import Array, distinct_rows
from transmod.checks import check_choice, check_count, check_options
from transmod.errors import FitError, NoAnswerError
from transmod.estimation.coordinates import Coordinates
from transmod.estimation.optimise import newton
from transmod.estimation.rows import Counts
from transmod.inference.nesting import Nesting, nest
from transmod.inference.resampling import Task, replicate
from transmod.inference.simulation import simulated_frame
from transmod.inference.tables import LRTest
from transmod.inference.wald import Wald, joint_test

if TYPE_CHECKING:
    from transmod.models.results import PanelResults


@dataclass(frozen=True)
class LROptions:
    """The options of every likelihood-ratio test."""

    method: str = "auto"
    n_sim: int = 999
    rng: Any = None
    n_jobs: int | None = None
    progress: bool = True

    @classmethod
    def read(cls, options: Mapping[str, Any]) -> "LROptions":
        check_options(options, vars(cls()))
        found = cls(**options)
        check_choice("method", found.method, ["auto", "asymptotic", "simulated"])
        check_count("n_sim", found.n_sim)
        return found


def refusal(results: "PanelResults") -> str | None:
    """Why a fit's likelihood ratio has no known law, if it has none."""
    if results.cov_type == "cluster" or results.model.options["sampling_weights"] is not None:
        return "An LR test is not valid under cluster errors or sampling weights. Use a Wald test."
    if results.settings["penalty"] is not None:
        return "An LR test needs maximum-likelihood fits, not penalised ones. Refit, or use a Wald test."
    return "An LR test needs fits, not fixed parameters." if results.estimate.details.get("fixed") else None


def embedded_start(full: "PanelResults", restricted: "PanelResults", nesting: Nesting) -> Array:
    """The full model's parameters that reproduce the restricted fit."""
    z = restricted.coordinates.z(restricted.model.working(restricted.estimate.pulled_back))
    start = full.estimate.point.copy()
    spreads = dict(zip(restricted.params.index, restricted.estimate.point, strict=True))
    for number in range(len(full.model.layout.coefficients), len(start)):
        start[number] = spreads.get(full.params.index[number], start[number])
    start[: len(full.model.layout.coefficients)] = full.coordinates.beta(nesting.embedding @ np.append(z, 1))
    return start


def at_least(full: "PanelResults", restricted: "PanelResults", nesting: Nesting) -> "PanelResults":
    """A full fit below the restricted one is at a local maximum, so climb again from the restricted fit."""
    least = restricted.llf - 1e-6 - 0.02 * bool(full.model.layout.random)
    if full.llf >= least:
        return full
    try:
        again = full.refit(full.model, embedded_start(full, restricted, nesting), n_starts=1)
    except FitError:
        again = full
    if again.llf < least - 0.05:
        raise FitError(
            f"The larger fit stays below the smaller, at {max(again.llf, full.llf):.2f} against "
            f"{restricted.llf:.2f}, so it has no proper maximum to test. Raise n_starts, or use fewer terms."
        )
    return again if again.llf > full.llf else full


def wald_between(full: "PanelResults", nesting: Nesting) -> Wald:
    """The Wald test that the full fit's coefficients lie in the restricted model."""
    inside = nesting.directions.T @ nesting.embedding
    axes, lengths, _ = np.linalg.svd(inside[:, :-1])
    outside = (nesting.directions @ axes[:, np.count_nonzero(lengths > 1e-7) :]).T
    coordinates, size = full.coordinates, len(full.model.layout.coefficients)
    to_z = (coordinates.matrix / coordinates.unit[:, None])[coordinates.pivots]
    estimate = full.estimate
    in_z = replace(
        estimate,
        point=coordinates.z(full.model.working(estimate.point)),
        root=to_z @ estimate.root[:size],
        flat=to_z @ estimate.flat[:size],
    )
    return joint_test(full, in_z, outside, outside @ nesting.embedding[:, -1])


def lr_test(
    full: "PanelResults",
    restricted: "PanelResults",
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
        and (n_variances > 1 or len(full.model.layout.effects) > len(full.model.layout.random))
    )
    irregular |= restricted.estimate.n_unidentified > 0
    details = {"nobs": full.nobs, "n_failed": 0}
    if df and (
        options.method == "simulated"
        or (options.method == "auto" and (irregular or _is_sparse(full, restricted, terms)))
    ):
        draws = _simulated(full, restricted, nesting, options)
        pvalue = float(1 + np.count_nonzero(draws >= statistic - 1e-6)) / (1 + len(draws))
        return LRTest(
            (statistic, pvalue, df), method="simulated", **{**details, "n_failed": options.n_sim - len(draws)}
        )
    freed = np.arange(n_variances + 1)
    dfs = df - n_variances + freed
    tails = np.where(
        dfs > 0, stats.chi2.sf(statistic, np.maximum(dfs, 1)), float(statistic < 1e-3 or df == 0)
    )
    pvalue = float(stats.binom.pmf(freed, n_variances, 0.5) @ tails)
    return LRTest(
        (statistic, pvalue, df), method="chi-bar-squared" if n_variances else "asymptotic", **details
    )


def _is_sparse(full: "PanelResults", restricted: "PanelResults", terms: list[str] | None) -> bool:
    """Whether over a fifth of the expected counts are below one, or their mean is below five, in the table of
    the tested terms' categories."""
    model: Any = full.model
    if model.is_hidden:
        return False
    design, rows = model.designs["transition"], model.sample.designs["transition"]
    known = {frozenset(term) for term in restricted.model.designs["transition"].formula.terms}
    tested = [
        term
        for term in design.formula.terms
        if (frozenset(term) not in known if terms is None else ":".join(term) in terms)
    ]
    view = restricted.model.views(restricted.estimate, model)["transition"]
    direct = len(model.rows.direct)
    if direct == 0:
        return False
    patterns, theirs = rows.index[:direct], view.index[:direct]
    weights = model.sample.weights.frequency[model.sample.panel.group[model.rows.direct]]
    examples, joint = distinct_rows([(patterns, rows.matrix.shape[1]), (theirs, view.n_patterns)], direct)
    expected = view.probs(
        restricted.model.working(restricted.estimate.point), theirs[examples]
    ) * np.bincount(joint, weights)
    for term in tested or design.formula.terms:
        coded = [(np.zeros(len(examples), dtype=int), 1)]
        for factor in (rows.categories[code] for code in term if code in rows.categories):
            levels, codes = np.unique(factor[patterns[examples]], return_inverse=True)
            coded.append((codes, len(levels)))
        cell = distinct_rows(coded, len(examples))[1]
        table = np.array([np.bincount(cell, column) for column in expected])
        table = table[:, (table > 1e-9).sum(axis=0) > 1]
        cells = table[table > 1e-9]
        if len(cells) and (np.mean(cells < 1) > 0.2 or cells.mean() < 5):
            return True
    return False


def _simulated(
    full: "PanelResults", restricted: "PanelResults", nesting: Nesting, options: LROptions
) -> Array:
    """The statistic in data drawn under the restricted fit."""
    large: Any = full.model
    small: Any = restricted.model
    task: Task
    if large.is_hidden or not large.is_plain or (large.counts.counts % 1).any():
        task = partial(_refitted_statistic, full, restricted)
    else:
        ours, theirs = large.sample.designs["transition"].index, small.sample.designs["transition"].index
        laws, strata = _own_laws(full), _own_laws(restricted)
        if laws is not None and strata is not None and large.counts.counts.sum() < 1e9:
            stratum = np.zeros(laws.max() + 1, dtype=int)
            stratum[laws[ours]] = strata[theirs]
            return _permuted(
                np.array([np.bincount(laws, row) for row in large.counts.counts]), stratum, options
            )
        examples, joint = distinct_rows(
            [(ours, len(large.rows.origin)), (theirs, len(small.rows.origin))], len(ours)
        )
        totals = np.bincount(
            joint, large.sample.weights.frequency[large.sample.panel.group[large.rows.direct]]
        ).astype(int)
        w = small.working(restricted.estimate.point)
        probs = np.maximum(small.link.probs(small.counts.eta(w), small.counts.origin)[:, theirs[examples]], 0)
        start = restricted.coordinates.z(small.working(restricted.estimate.pulled_back))
        task = partial(
            _redrawn_statistic,
            totals,
            (probs / probs.sum(axis=0)).T,
            start,
            nesting.embedding,
            (small.counts, restricted.coordinates, theirs[examples]),
            (large.counts, full.coordinates, ours[examples]),
        )
    title = "Simulating the p-value (see method=, n_sim= and n_jobs=)"
    found = replicate(task, options.n_sim, options.rng, options.n_jobs, options.progress, title)
    draws = [draw for draw in found if draw is not None]
    if len(draws) < options.n_sim / 2:
        raise FitError(
            "Most simulated data sets could not be fitted. Use method='asymptotic', or a simpler model."
        )
    return np.array(draws)


def _own_laws(fit: Any) -> Array | None:
    """Which law each pattern has, if the model is saturated: every distinct row of its design has a free
    one."""
    counts = fit.model.counts
    design, permitted = counts.predictors.design, counts.link.permitted[:, counts.origin]
    if np.count_nonzero(np.abs(design) > 1e-9) > design.shape[1]:
        return None
    laws = np.abs(design).argmax(axis=0)
    cells = np.zeros((len(permitted), len(design)), dtype=bool)
    cells[:, laws] = permitted
    free = np.array_equal(cells[:, laws], permitted) and fit.k_params == (cells.sum(axis=0) - 1).sum()
    return laws if free and (fit.model.order or fit.model.options["reference"] == "first") else None


def _permuted(counts: Array, stratum: Array, options: LROptions) -> Array:
    """Deal each stratum's destinations out afresh among its patterns. It needs no refit, and no fitted
    law."""
    rng, statistics = (
        np.random.default_rng(0 if options.rng is None else options.rng),
        np.zeros(options.n_sim),
    )
    for members in np.split(np.argsort(stratum, kind="stable"), np.cumsum(np.bincount(stratum))[:-1]):
        table = counts[:, members].astype(np.int64)
        rows, columns = (margin[margin > 0] for margin in (table.sum(axis=1), table.sum(axis=0)))
        if len(rows) > 1 and len(columns) > 1:
            fixed = (
                special.xlogy(rows, rows).sum()
                + special.xlogy(columns, columns).sum()
                - special.xlogy(rows.sum(), rows.sum())
            )
            left, remaining = np.tile(rows, (options.n_sim, 1)), rows.sum()
            for size in columns:
                wanted, pool = np.full(options.n_sim, size), np.full(options.n_sim, remaining)
                for row in range(len(rows)):
                    pool = pool - left[:, row]
                    drawn = rng.hypergeometric(left[:, row], pool, wanted)
                    statistics += 2 * special.xlogy(drawn, drawn)
                    left[:, row] -= drawn
                    wanted = wanted - drawn
                remaining -= size
            statistics -= 2 * fixed
    return statistics


Side = tuple[Counts, Coordinates, Array]


def _redrawn_statistic(
    totals: Array,
    probs: Array,
    start: Array,
    embedding: Array,
    small: Side,
    large: Side,
    _: int,
    rng: np.random.Generator,
) -> float | None:
    """Draw new destinations for the same histories and covariates, and refit both models to the counts."""
    drawn, values = rng.multinomial(totals, probs).T, []
    for counts, coordinates, patterns in (small, large):
        table = np.array([np.bincount(patterns, row, len(counts.origin)) for row in drawn])
        with np.errstate(all="ignore"):
            optimum = newton(
                coordinates.objective(replace(counts, counts=table).total), start, maxiter=60, tolerance=1e-4
            )
        values.append(optimum.value)
        start = embedding @ np.append(optimum.point, 1) if len(values) == 1 else start
    return 2 * (values[1] - values[0]) if np.isfinite(values).all() else None


def _refitted_statistic(
    full: "PanelResults", restricted: "PanelResults", _: int, rng: np.random.Generator
) -> float:
    data = simulated_frame(restricted, None, None, rng, like=full.model)
    small = restricted.refit(
        restricted.model.on(data, refit=True),
        restricted.estimate.pulled_back,
        n_starts=1,
    )
    large = full.refit(full.model.on(data, refit=True), full.estimate.pulled_back, n_starts=1)
    return (
        2 * (at_least(large, small, nest(large, small)).llf - small.llf)
        if large.llf < small.llf
        else 2 * (large.llf - small.llf)
    )
