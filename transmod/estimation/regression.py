"""Maximise the likelihood of counts of transitions."""

from dataclasses import replace

import numpy as np

from transmod.chain.links import Cumulative
from transmod.estimation.coordinates import Coordinates
from transmod.estimation.likelihood import Evaluation
from transmod.estimation.optimise import Optimum, newton, quasi_newton, refine_large
from transmod.estimation.rows import Counts
from transmod.support.arrays import Array

_SAMPLE = 30_000
"""Data with several times this many patterns are first fitted on about so many."""
_SAMPLE_CONVERGED = 1e-2
"""The decrement at which the ascent on that sample ends. It only gives a start."""
_SETTLED = 3e-4
"""How near the optimum of large data their last Hessian is taken, which bounds its relative error."""
_EMPTY_COUNT = 1e-13
"""Added to every cell, so that an empty one starts at finite log odds, of about -30."""
_SAME_PREDICTOR = 1e-6
"""The model can take the closed form if it gives back each predictor to within this."""
_SHARE_OF_PADDING = 1e-2
"""With a vanishing count added to each cell, the decrement must fall to this share of that count."""
_FIRTH_STEP = 1e-5
"""For central differences of the information in a predictor: about the cube root of the precision."""
_FIRTH_SOUGHT, _FIRTH_CONVERGED = 1e-13, 1e-8
"""The decrement that BFGS aims for by its own metric, and the one to be met by the likelihood's Hessian."""


def neutral_start(counts: Counts, size: int) -> Array:
    """Working coefficients that give every pattern the overall shares of the destinations."""
    w, link = np.zeros(size), counts.link
    shares = counts.counts.sum(axis=1, keepdims=True) + 0.5
    ordinal = isinstance(link, Cumulative)
    eta = (
        link.predictors(shares / shares.sum(), np.zeros(1, dtype=int)) if ordinal else link.neutral()[:, None]
    )
    w[counts.predictors.columns] = eta
    return w


def _start(counts: Counts, coordinates: Coordinates) -> Array:
    """The closed form of a saturated design, where the model can take it."""
    design, w = counts.predictors.design, neutral_start(counts, len(coordinates.unit))
    start = coordinates.z(w)
    if len(design) == design.shape[1]:
        cells = counts.counts + _EMPTY_COUNT
        w[counts.predictors.columns] = counts.link.predictors(cells / cells.sum(axis=0), counts.origin)
        exact = coordinates.z(w)
        if np.allclose(
            coordinates.w(exact)[coordinates.relevant], w[coordinates.relevant], atol=_SAME_PREDICTOR
        ):
            return exact
    return start


def fit_counts(counts: Counts, coordinates: Coordinates, start: Array | None, maxiter: int) -> Optimum:
    """``start`` is in the optimiser's coordinates."""
    objective, n_patterns = coordinates.objective(counts.total), len(counts.origin)
    if start is None and n_patterns > 4 * _SAMPLE:
        sample = counts.take(np.arange(0, n_patterns, n_patterns // _SAMPLE | 1))
        rough = newton(
            coordinates.objective(sample.total),
            _start(sample, coordinates),
            maxiter=12,
            tolerance=_SAMPLE_CONVERGED,
        )
        ratio = counts.counts.sum() / sample.counts.sum()
        optimum = refine_large(objective, rough, ratio, maxiter, _SETTLED)
        if optimum.converged:
            return optimum
    start = _start(counts, coordinates) if start is None else start
    ordinal = isinstance(counts.link, Cumulative) and counts.link.n_predictors > 1
    optimum = newton(objective, start, maxiter=min(maxiter, 60) if ordinal else maxiter)
    if ordinal and not optimum.converged and maxiter > 60:
        # Two cuts meet where a middle state never occurs. A vanishing count in each cell keeps them in order.
        permitted, point = (
            counts.link.permitted[:, counts.origin],
            coordinates.z(neutral_start(counts, len(coordinates.unit))),
        )
        for extra in 10.0 ** -np.arange(1, 9) / np.sqrt(n_patterns):
            padded = replace(counts, counts=counts.counts + extra * permitted)
            optimum = newton(
                coordinates.objective(padded.total),
                point,
                maxiter=maxiter,
                tolerance=_SHARE_OF_PADDING * extra,
                settled=0,
            )
            point = optimum.point
        optimum = replace(optimum, value=objective(point, 0).value)
    return optimum


def fit_firth(counts: Counts, coordinates: Coordinates, maxiter: int) -> Optimum:
    """Maximise the likelihood times Jeffreys' prior (Firth 1993). The value returned is without the prior."""
    link, predictors, totals = counts.link, counts.predictors, counts.counts.sum(axis=0)
    spread = coordinates.pull(np.eye(len(coordinates.unit)))
    objective = coordinates.objective(counts.total)

    def information(eta: Array) -> Array:
        probs, slopes = link.slopes(eta, counts.origin)
        return np.asarray(np.einsum("kem,kfm->efm", slopes * (totals * probs)[:, None], slopes))

    def penalised(z: Array, n_derivatives: int) -> Evaluation:
        value, gradient, hessian = objective(z, 2)
        eta, matrix = counts.eta(coordinates.w(z)), np.zeros((len(spread),) * 2)
        predictors.add_curvature(information(eta), matrix)
        matrix = spread.T @ matrix @ spread
        sign, log_det = np.linalg.slogdet(matrix)
        if sign <= 0 or not np.isfinite(log_det):
            return Evaluation(-np.inf, gradient, hessian)
        covariance = (spread @ np.linalg.solve(matrix, spread.T)).reshape(predictors.columns.shape * 2)
        leverage = np.array(
            [np.einsum("afm,am->fm", block @ predictors.design, predictors.design) for block in covariance]
        )
        steps = _FIRTH_STEP * np.eye(len(eta))[:, :, None]
        slopes = np.array(
            [
                ((information(eta + step) - information(eta - step)) * leverage).sum(axis=(0, 1))
                for step in steps
            ]
        )
        return Evaluation(
            value + log_det / 2,
            gradient + coordinates.pull((slopes / (4 * _FIRTH_STEP) @ predictors.design.T).ravel()),
            hessian,
        )

    start = newton(
        coordinates.objective(
            replace(
                counts,
                counts=counts.counts
                + 0.5 * len(predictors.design) / len(totals) * link.permitted[:, counts.origin],
            ).total
        ),
        coordinates.z(neutral_start(counts, len(spread))),
    )
    optimum = quasi_newton(penalised, start.point, start.hessian, maxiter=maxiter, tolerance=_FIRTH_SOUGHT)
    value, _, hessian = objective(optimum.point, 2)
    pull = penalised(optimum.point, 1).gradient
    return Optimum(
        optimum.point,
        value,
        hessian,
        bool(-pull @ np.linalg.solve(hessian, pull) < _FIRTH_CONVERGED),
        optimum.n_iter,
    )
