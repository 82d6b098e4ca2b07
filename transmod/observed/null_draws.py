"""When the chi-squared law fails for an observed chain's LR test, and quick draws of the statistic."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from scipy import special, stats

from transmod.core.fit import Fit
from transmod.estimation.coordinates import Coordinates
from transmod.estimation.optimise import newton
from transmod.estimation.rows import Counts
from transmod.inference.likelihood_ratio import LROptions, is_sparse, permuted_statistics, quick_replicate
from transmod.inference.nesting import Nesting
from transmod.inference.resampling import Task
from transmod.observed.problem import ObservedProblem, observed_problem
from transmod.support.arrays import Array, distinct_rows
from transmod.support.tolerances import NEGLIGIBLE

_MOST_PERMUTED = 1e9
"""Beyond this many counts, log-factorials are too coarse to draw tables by."""
_CELLS_AT_ONCE = 1_000_000
"""Random tables are drawn in batches of this many cells, to bound the memory."""
Side = tuple[Counts, Coordinates, Array]
_ROUGH = 1e-4
"""A simulated statistic is only counted as above or below the real one, so its ascents can stop early."""


@is_sparse.register
def _is_sparse(problem: ObservedProblem, full: Fit, restricted: Fit, terms: list[str] | None) -> bool:
    """Whether over a fifth of the expected counts are below one, or their mean is below five, in the table of
    the tested terms' categories."""
    design, rows = problem.designs["transition"], problem.sample.designs["transition"]
    known = {frozenset(term) for term in restricted.problem.designs["transition"].formula.terms}
    tested = [
        term
        for term in design.formula.terms
        if (frozenset(term) not in known if terms is None else ":".join(term) in terms)
    ]
    view = restricted.problem.views(restricted.estimate, problem)["transition"]
    direct = len(problem.rows.direct)
    if direct == 0:
        return False
    patterns, theirs = rows.index[:direct], view.index[:direct]
    weights = problem.sample.weights.frequency[problem.sample.panel.group[problem.rows.direct]]
    examples, joint = distinct_rows([(patterns, rows.matrix.shape[1]), (theirs, view.n_patterns)], direct)
    expected = view.probs(
        restricted.problem.working(restricted.estimate.point), theirs[examples]
    ) * np.bincount(joint, weights)
    for term in tested or design.formula.terms:
        coded = [(np.zeros(len(examples), dtype=int), 1)]
        for factor in (rows.categories[code] for code in term if code in rows.categories):
            levels, codes = np.unique(factor[patterns[examples]], return_inverse=True)
            coded.append((codes, len(levels)))
        cell = distinct_rows(coded, len(examples))[1]
        table = np.array([np.bincount(cell, column) for column in expected])
        table = table[:, (table > NEGLIGIBLE).sum(axis=0) > 1]
        cells = table[table > NEGLIGIBLE]
        if len(cells) and (np.mean(cells < 1) > 0.2 or cells.mean() < 5):
            return True
    return False


def _is_table_of_counts(problem: ObservedProblem) -> bool:
    return problem.is_plain and not (problem.counts.counts % 1).any()


@permuted_statistics.register
def _permuted_statistics(
    large: ObservedProblem, full: Fit, restricted: Fit, options: LROptions
) -> Array | None:
    if not _is_table_of_counts(large) or large.counts.counts.sum() >= _MOST_PERMUTED:
        return None
    laws, strata = _own_laws(full), _own_laws(restricted)
    if laws is None or strata is None:
        return None
    ours, theirs = (
        large.sample.designs["transition"].index,
        restricted.problem.sample.designs["transition"].index,
    )
    stratum = np.zeros(laws.max() + 1, dtype=int)
    stratum[laws[ours]] = strata[theirs]
    return _permuted(np.array([np.bincount(laws, row) for row in large.counts.counts]), stratum, options)


@quick_replicate.register
def _quick_replicate(large: ObservedProblem, full: Fit, restricted: Fit, nesting: Nesting) -> Task | None:
    if not _is_table_of_counts(large):
        return None
    small = observed_problem(restricted)
    ours, theirs = large.sample.designs["transition"].index, small.sample.designs["transition"].index
    examples, joint = distinct_rows(
        [(ours, len(large.rows.origin)), (theirs, len(small.rows.origin))], len(ours)
    )
    totals = np.bincount(
        joint, large.sample.weights.frequency[large.sample.panel.group[large.rows.direct]]
    ).astype(int)
    w = small.working(restricted.estimate.point)
    probs = np.maximum(small.link.probs(small.counts.eta(w), small.counts.origin)[:, theirs[examples]], 0)
    start = restricted.coordinates.z(small.working(restricted.estimate.pulled_back))
    return partial(
        _redrawn_statistic,
        totals,
        (probs / probs.sum(axis=0)).T,
        start,
        nesting.embedding,
        (small.counts, restricted.coordinates, theirs[examples]),
        (large.counts, full.coordinates, ours[examples]),
    )


def _own_laws(fit: Any) -> Array | None:
    """Which law each pattern has, if the model is saturated: every distinct row of its design has a free
    one."""
    counts = fit.problem.counts
    design, permitted = counts.predictors.design, counts.link.permitted[:, counts.origin]
    if np.count_nonzero(np.abs(design) > NEGLIGIBLE) > design.shape[1]:
        return None
    laws = np.abs(design).argmax(axis=0)
    cells = np.zeros((len(permitted), len(design)), dtype=bool)
    cells[:, laws] = permitted
    free = np.array_equal(cells[:, laws], permitted) and fit.k_params == (cells.sum(axis=0) - 1).sum()
    return laws if free and (fit.problem.order or fit.problem.options["reference"] == "first") else None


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
            tables = stats.random_table(rows, columns, seed=rng)
            n_batches = -(-options.n_sim * len(rows) * len(columns) // _CELLS_AT_ONCE)
            for batch in np.array_split(statistics, min(n_batches, options.n_sim)):
                drawn = tables.rvs(len(batch), method="patefield")
                batch += 2 * special.xlogy(drawn, drawn).sum(axis=(1, 2))
            statistics -= 2 * fixed
    return statistics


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
                coordinates.objective(replace(counts, counts=table).total),
                start,
                maxiter=60,
                tolerance=_ROUGH,
            )
        values.append(optimum.value)
        start = embedding @ np.append(optimum.point, 1) if len(values) == 1 else start
    return 2 * (values[1] - values[0]) if np.isfinite(values).all() else None
