"""Tests of a chain's structure: its order, whether it changes with time, and how many states it hides."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from transmod.arrays import Array
from transmod.checks import check_count, check_limit
from transmod.components.clusters import Clusters
from transmod.components.states import as_list
from transmod.data import columns
from transmod.data.clock import sort_key
from transmod.data.factors import Factor, Variable
from transmod.data.formula import Formula, Term, parse, quote
from transmod.errors import FitError
from transmod.inference import hidden
from transmod.inference.common_rows import common_models, with_first_states
from transmod.inference.comparison import sequence_table
from transmod.inference.likelihood_ratio import LROptions, lr_test, refusal, wald_between
from transmod.inference.nesting import nest
from transmod.inference.resampling import replicate
from transmod.inference.simulation import simulated_frame
from transmod.inference.tables import LRTest, Table

if TYPE_CHECKING:
    from transmod.models.results import PanelResults


def _variables(model: Any, term: Term) -> list[Variable]:
    return [variable for code in term for variable in Factor(code, model.spec.scope).variables]


def _filtered(formula: Formula, keep: Callable[[Term], bool]) -> Formula:
    random = [replace(item, terms=tuple(filter(keep, item.terms))) for item in formula.random]
    terms = tuple(filter(keep, formula.terms))
    return replace(formula, terms=terms or ((),), random=tuple(item for item in random if item.terms))


def _with_terms(formula: Formula, terms: list[Term]) -> Formula:
    return replace(
        formula,
        terms=tuple({frozenset(term): term for term in reversed([*formula.terms, *terms])}.values())[::-1],
    )


def _respecified(model: Any, formula: Formula, **options: Any) -> Any:
    if model.is_hidden:
        return model.respecified(transition=str(formula), **options)
    present = {frozenset(term) for term in formula.terms}
    varying = [
        ":".join(term)
        for text in as_list(model.options["nonproportional"])
        for term in parse(text).terms
        if term and frozenset(term) in present
    ]
    return model.respecified(str(formula), nonproportional=varying or None, initial=model.initial, **options)


def _of_order(model: Any, order: int, depth: int, saturated: bool) -> Any:
    if model.is_hidden:
        design = model.designs["transition"]
        varies = bool(design.variables or design.formula.random)
        # A mixture that varies by row is nested only if its first rows keep a law of their own.
        own_start = order == 0 and varies and model.options["initial"] in ("estimated", "conditional")
        return model.respecified(
            order=order, first_order_effects=True, **({"initial": "~ 1"} if own_start else {})
        )

    def deepest(term: Term) -> int:
        return max((item.steps for item in _variables(model, term) if item in model.lags), default=0)

    formula = parse(with_first_states(model, model.formula) if model.layout.random else model.formula)
    formula = _filtered(formula, lambda term: deepest(term) <= order)
    if order == 0:
        formula = _with_terms(replace(formula, terms=((),)), list(formula.terms))
    holders = [term for term in formula.terms if model.order and deepest(term) == model.order]
    for lag in range(model.order + 1, order + 1):
        new = f"lag({quote(model.outcome)}, {lag})"
        margins = (
            [tuple(code for code in term if deepest((code,)) == 0) for term in holders]
            if lag == model.order + 1
            else []
        )
        holders = (
            [
                (*term, new)
                for term in dict.fromkeys(
                    [(), *margins, *holders, *(term[:-1] for term in holders if lag > model.order + 1)]
                )
            ]
            if saturated
            else [(new,)]
        )
        check_limit(
            "parameters", len(model.space) ** lag * saturated, "Lower max_order, or give saturated=False."
        )
        formula = _with_terms(formula, holders)
    return _respecified(
        model, formula, hold_back=depth, gaps=model.gaps, **({"reference": "first"} if order == 0 else {})
    )


def test_order(
    results: "PanelResults", max_order: int | None = None, *, saturated: bool = True, **options: Any
) -> Table:
    """Fit each order from 0 to ``max_order`` on the same rows, and test each against the one before.

    Lower orders drop the terms that hold deeper lags. Higher ones cross each new lag with the terms that hold
    the last, or with ``saturated=False`` add it alone. With random effects, every fit conditions on all the
    held-back outcomes through ``first(y)``. By default ``max_order`` is one above the fit's, and for a hidden
    chain at most 2. The other options are those of ``compare_lr_test``.
    """
    model: Any = results.model
    settings = LROptions.read(options)
    top = check_count(
        "max_order",
        (min(model.order + 1, 2) if model.is_hidden else model.order + 1) if max_order is None else max_order,
    )
    if model.is_hidden and top > 2:
        raise ValueError("A hidden chain has order 0, 1 or 2, so max_order is at most 2.")
    if results.record["constraints"] is not None:
        raise ValueError("Constraints do not carry over to other orders. Test the unconstrained fit.")
    lowest = int(model.is_hidden and model.link.restricted)  # A mixture cannot forbid a move.
    depth = max(top, model.options.get("hold_back") or 0)
    models = common_models(
        [_of_order(model, order, depth, saturated) for order in range(top, lowest - 1, -1)][::-1]
    )
    fits = [results.refit(item, progress=settings.progress) for item in models]
    return sequence_table(fits, pd.RangeIndex(lowest, top + 1, name="order"), settings)


@dataclass
class Periods:
    """A formula function that numbers stretches of time."""

    cuts: Array

    def __call__(self, times: pd.Series) -> Array:
        return np.searchsorted(self.cuts, sort_key(columns.clean(times)), side="left")


def test_homogeneity(results: "PanelResults", periods: int | None = None, **options: Any) -> LRTest:
    """Test whether the transition probabilities change with time.

    The null model is this one without its terms in time. The alternative adds a separate intercept, and
    separate effects of the history, for each time. With ``periods`` it does so for that many stretches with
    equal numbers of moves, which is the default (10, or 4 for a hidden chain) where single times hold too
    few. Under cluster errors the test is Wald's. The other options are those of ``compare_lr_test``.
    """
    model: Any = results.model
    settings = LROptions.read(options)
    if results.record["constraints"] is not None:
        raise ValueError(
            "Constraints do not carry over to a chain that changes with time. Test the unconstrained fit."
        )
    if model.options["time"] is None:
        model = model.with_step_column()
    time, sample = model.options["time"], model.sample
    keys = sort_key(sample.panel.times().take(sample.moves))
    n_times, n_moves = len(np.unique(keys)), sample.weights.frequency[sample.panel.group[sample.moves]].sum()
    if n_times < 2:
        raise ValueError(f"Every move is into the same {time!r}, so there are no times to compare.")
    if periods is None and (n_moves < 5 * n_times or n_times > (12 if model.is_hidden else 100)):
        periods = 4 if model.is_hidden else 10
    factor = f"C({quote(time)})"
    if periods is not None:
        cuts = np.quantile(
            keys, np.arange(1, check_count("periods", periods, 2)) / periods, method="inverted_cdf"
        )
        model, factor = (
            model.with_object("period_of", Periods(np.unique(cuts))),
            f"C(period_of({quote(time)}))",
        )
    formula = parse(model.options["transition"] if model.is_hidden else model.formula)
    null = _filtered(formula, lambda term: all(item.column != time for item in _variables(model, term)))
    history = [
        term for term in null.terms if term and all(item in model.lags for item in _variables(model, term))
    ]
    crossed = [(*term, factor) for term in ([()] if () in null.terms or not history else []) + history]
    keep = {} if model.is_hidden else {"hold_back": model.space.depth, "gaps": model.gaps}
    models = common_models(
        [
            _respecified(model, item, **keep)
            for item in (_with_terms(_with_terms(null, crossed), list(formula.terms)), null)
        ]
    )
    restricted = (
        results
        if null == formula and models[1].only is None and model is results.model
        else results.refit(models[1])
    )
    full = results.refit(models[0], progress=settings.progress)
    if refusal(full) is None:
        return lr_test(full, restricted, settings)
    wald = wald_between(full, nest(full, restricted))
    return LRTest((wald.chi2, wald.pvalue, wald.df), method="Wald", nobs=full.nobs, n_failed=0)


def _states_statistic(
    smaller: "PanelResults", larger: "PanelResults", _: int, rng: np.random.Generator
) -> float:
    data = simulated_frame(smaller, None, None, rng)
    null = smaller.refit(smaller.model.on(data, refit=True), smaller.estimate.pulled_back, n_starts=2)
    return 2 * max(
        larger.refit(larger.model.on(data, refit=True), n_starts=4 * len(larger.model.space), rng=rng).llf
        - null.llf,
        0,
    )


def _folds(results: "PanelResults", n_folds: int, rng: np.random.Generator) -> Array:
    """The (fold, unit) share of each unit that is held out. A unit of weight w is w subjects, who part."""
    sample = results.model.sample
    clusters = Clusters.read(sample, (results.settings["cov_kwds"] or {}).get("groups"))
    sizes = np.maximum(np.rint(clusters.multiplicity), 1).astype(int)
    n_folds = min(n_folds, sizes.sum())
    if sizes.sum() > 10**6:
        counts = rng.multinomial(sizes, np.full(n_folds, 1 / n_folds))
    else:
        counts = np.zeros((len(sizes), n_folds))
        np.add.at(
            counts, (np.repeat(np.arange(len(sizes)), sizes), rng.permutation(sizes.sum()) % n_folds), 1
        )
    shares = np.zeros((n_folds, len(sample.units.labels)))
    shares[:, clusters.used] = (counts / sizes[:, None])[clusters.cluster].T
    return shares


def _held_out(fits: list["PanelResults"], folds: Array, number: int, _: np.random.Generator) -> float:
    fit, held = fits[number // len(folds)], folds[number % len(folds)]
    training = fit.model.reweighted(fit.model.sample.units.frequency * (1 - held))
    try:
        trained = fit.refit(training, fit.estimate.pulled_back, n_starts=1)
    except FitError:  # A state may have rested on the held-out tracks.
        trained = fit.refit(training, warn=False)
    # A move that the training tracks never made must not cost the held-out ones an infinite amount.
    point = trained.estimate.pulled_back - trained.estimate.drift / 2
    return float(fit.model.loglikeobs(point, fit.settings["n_quad"])[held > 0] @ held[held > 0])


def test_states(
    results: "PanelResults",
    max_states: int,
    *,
    n_sim: int = 99,
    n_folds: int = 5,
    rng: Any = None,
    n_jobs: int | None = None,
    progress: bool = True,
) -> Table:
    """Fit 1 to ``max_states`` hidden states and compare them.

    Parameters
    ----------
    max_states : int
        The most states to try. A number that gives no proper maximum has a blank row.
    n_sim : int
        Data sets simulated from each fit for the p-value of one more state. 0 skips the test.
    n_folds : int
        Folds of whole tracks for the cross-validated log-likelihood. It needs at least two tracks.
    rng, n_jobs, progress
        As in ``bootstrap``.

    Returns
    -------
    DataFrame
        Indexed by ``k_states``: ``llf``, ``k_params``, ``aic``, ``bic``, ``icl`` (BIC plus twice the entropy
        of the states), ``cv_llf``, and ``lr`` with its ``pvalue`` and ``n_failed`` replicates.
    """
    model: Any = results.model
    if model.is_labelled or results.record["constraints"] is not None:
        raise ValueError("The options or constraints give the states a meaning, so their number cannot vary.")
    check_count("n_sim", n_sim, 0)
    streams = iter(
        np.random.default_rng(0 if rng is None else rng).spawn(check_count("max_states", max_states) + 2)
    )
    fits = {}
    for size in range(1, max_states + 1):
        candidate = model.respecified(k_states=size)
        try:
            fits[size] = (
                results
                if size == model.k_states
                else results.refit(candidate, n_starts=None, progress=progress)
            )
        except FitError:
            continue
    table = pd.DataFrame(
        {
            name: {size: getattr(fit, name) for size, fit in fits.items()}
            for name in ("nobs", "llf", "k_params", "aic", "bic")
        }
    )
    table["icl"] = table["bic"] + [2 * hidden.entropy(fit.model, fit.estimate.point) for fit in fits.values()]
    check_count("n_folds", n_folds, 2)
    table[["cv_llf", "lr", "pvalue", "n_failed"]] = np.nan
    stream = next(streams)
    if model.sample.units.frequency[model.likelihood.sizes > 0].sum() > 1:
        folds = _folds(results, n_folds, stream)
        scores = replicate(
            partial(_held_out, list(fits.values()), folds), len(fits) * len(folds), 0, n_jobs, progress
        )
        table["cv_llf"] = np.array(scores, dtype=float).reshape(len(fits), -1).sum(axis=1)
    for size in (size for size in fits if size - 1 in fits and not refusal(results)):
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
