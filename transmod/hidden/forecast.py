"""Forecasts of a hidden chain's responses, with their prediction intervals."""

from typing import Any

import numpy as np
import pandas as pd

from transmod.core.mixing import mixing_of
from transmod.estimation.tracks import Emission
from transmod.hidden.predictions import centres, prediction_columns, showing
from transmod.hidden.problem import HiddenProblem
from transmod.hidden.simulation import feedback, run_forward
from transmod.quantities import draws, filtering
from transmod.quantities.filtering import Pass
from transmod.quantities.forecast import forecast_table
from transmod.quantities.predictions import predicted
from transmod.support.arrays import Array

_N_DRAWS = 2_000
"""Simulated futures of each group, where a response feeds back. That puts 50 beyond each 95% limit."""
_WIDEST, _FINENESS = 1e100, 1e30
"""Quantiles are sought up to the first, on a scale that is logarithmic down to one over the second."""
_AT_ZERO = 1e-35
"""A bisection that ends nearer to zero than this has found the mass at zero."""
_STEPS_AT_ONCE = 500_000
"""Groups are simulated in batches of this many steps, to bound the memory."""


@forecast_table.register
def _forecast_table(
    problem: HiddenProblem, params: Array, rows: Array, steps: int, alpha: float
) -> pd.DataFrame:
    if feedback(problem, list(problem.designs)):
        return pd.DataFrame(_simulated(problem, params, rows, steps, alpha))
    return pd.DataFrame(_exact(problem, params, rows, steps, alpha))


def _exact(problem: HiddenProblem, params: Array, rows: Array, steps: int, alpha: float) -> dict[Any, Array]:
    table: dict[Any, Array] = dict(
        zip(problem.states, filtering.state_probs(problem, params, "predicted")[rows].T, strict=True)
    )
    means, wanted = (
        iter(predicted(problem, params)[rows].T),
        np.zeros(len(problem.sample.panel), dtype=bool),
    )
    wanted[rows] = True
    for number, response in enumerate(problem.responses):

        def limits(found: Pass, number: int = number) -> Array:
            keep = np.flatnonzero(wanted[found.tracks.rows])
            result = np.full((len(found.tracks.rows), 2 * len(problem.responses[number].codes)), np.nan)
            emission, family = found.tracks.emissions[number], problem.responses[number].family
            natural = [
                x[..., keep] if x.shape[-1] > 1 else x
                for x in family.natural(emission.eta(found.w, found.shift, found.tracks.row_group))
            ]
            trials = (
                problem.responses[number].trials(problem.sample.values)[found.tracks.rows[keep]]
                if family.trials is not None
                else None
            )
            result[keep] = np.concatenate(
                [
                    _quantile(
                        emission,
                        natural,
                        showing(problem, problem.responses[number], found)[..., keep],
                        trials,
                        level,
                    )
                    for level in (alpha / 2, 1 - alpha / 2)
                ]
            ).T
            return result

        bounds = (
            None
            if response.family.predicts_categories
            else filtering.by_row(problem, params, "predicted", limits)[rows].T.reshape(2, -1, len(rows))
        )
        for column, name in enumerate(prediction_columns(response)):
            table[name] = next(means)
            if bounds is not None:
                lower, upper = np.where(
                    np.isnan(table[name]), np.nan, bounds[:, column] + centres(problem, response)[column]
                )
                table[f"{name}.lower"], table[f"{name}.upper"] = lower, upper
    return table


def _quantile(
    emission: Emission, natural: list[Array], joint: Array, trials: Array | None, level: float
) -> Array:
    """Bisect each row's mixture cdf, on a scale that covers any magnitude in few steps."""
    family, shape = (
        emission.family,
        (1 if trials is not None else len(np.atleast_2d(emission.y)), joint.shape[-1]),
    )
    edge = np.pi if family.circular else _WIDEST
    low, high = np.full(shape, -np.arcsinh(edge * _FINENESS)), np.full(shape, np.arcsinh(edge * _FINENESS))
    for _ in range(48):
        middle = (low + high) / 2
        y = np.sinh(middle) / _FINENESS
        if trials is not None:
            y = np.vstack([y, trials])
        elif len(y) == 1:
            y = y[0]
        below = (joint * family.cdf(y, *natural)).sum(axis=(-3, -2)) < level
        low, high = np.where(below, middle, low), np.where(below, high, middle)
    found = np.sinh(high) / _FINENESS
    if family.discrete:
        return np.asarray(np.rint(found))
    # A limit that stopped just past the mass at a floor or a ceiling would leave that mass out, or be
    # impossible.
    for bound in family.mean_range:
        found = np.where((np.sinh(low) / _FINENESS <= bound) & (bound <= found), bound, found)
    return np.where(np.abs(found) < _AT_ZERO, 0, found)


def _simulated(
    problem: HiddenProblem, params: Array, rows: Array, steps: int, alpha: float
) -> dict[Any, Array]:
    rng, n_draws, sample = np.random.default_rng(0), _N_DRAWS, problem.sample
    by_group = rows.reshape(-1, steps)
    laws = filtering.by_row(problem, params, "predicted", lambda found: found.histories)[by_group[:, 0]]
    draw_effects = mixing_of(problem).posterior_sampler(params)
    pieces = []
    for groups in np.array_split(
        np.arange(len(by_group)), min(len(rows) * n_draws // _STEPS_AT_ONCE + 1, len(by_group))
    ):
        copies = np.repeat(groups, n_draws)
        nodes = draw_effects(sample.units.of_group[copies], rng)
        starts, unit = np.arange(len(copies) + 1) * steps, np.repeat(np.arange(len(copies)), steps)
        states, drawn = run_forward(
            problem,
            params,
            by_group[copies].ravel(),
            starts,
            draws.pick(laws[copies], rng),
            nodes,
            unit,
            rng,
        )

        def by_draw(values: Array) -> Array:
            return values.reshape(-1, n_draws, steps).swapaxes(0, 1).reshape(n_draws, -1)

        piece: dict[Any, Array] = {
            state: by_draw(states == code).mean(axis=0) for code, state in enumerate(problem.states)
        }
        for response, table in zip(problem.responses, drawn, strict=True):
            shows = by_draw(~problem.silent(response)[states])
            for column, name in enumerate(prediction_columns(response)):
                if response.family.predicts_categories:
                    piece[name] = (by_draw(table[0] == column) * shows).sum(axis=0) / shows.sum(axis=0)
                    continue
                values = by_draw(table[column])
                mean = (np.exp(1j * values) if response.family.circular else values).sum(
                    axis=0, where=shows
                ) / shows.sum(axis=0)
                piece[name] = np.angle(mean) if response.family.circular else mean
                ordered = np.sort(np.where(shows, values, np.nan), axis=0)
                ranks = np.ceil(np.outer([alpha / 2, 1 - alpha / 2], shows.sum(axis=0))).astype(int) - 1
                piece[f"{name}.lower"], piece[f"{name}.upper"] = np.take_along_axis(ordered, ranks, axis=0)
        pieces.append(piece)
    return {name: np.concatenate([piece[name] for piece in pieces]) for name in pieces[0]}
