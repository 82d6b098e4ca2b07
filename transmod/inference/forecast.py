"""The steps after each group's last row."""

from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from transmod.arrays import Array
from transmod.data import columns
from transmod.data.panel import Panel
from transmod.estimation import posterior
from transmod.estimation.tracks import Emission
from transmod.families import Binomial, Categorical
from transmod.inference import chains, draws, filtering, hidden, hidden_draws, observed, scenarios
from transmod.inference.filtering import Pass
from transmod.inference.horizon import check_horizon
from transmod.inference.uncertainty import check_alpha

if TYPE_CHECKING:
    from transmod.models.base import PanelModel
    from transmod.models.hmm import HMMPooled
    from transmod.models.results import PanelResults


def forecast(
    results: "PanelResults",
    steps: int,
    data: Any = None,
    *,
    at: Any = None,
    path: Any = None,
    alpha: float = 0.05,
) -> pd.DataFrame:
    """Each group's next ``steps`` steps, given its data.

    Parameters
    ----------
    steps : int
        How far ahead.
    data : DataFrame, optional
        Other groups to forecast, or the same groups with more rows. It may also come first.
    at, path : mapping, optional
        Future values of the covariates that change within groups: one for all steps, or one for each. Time
        advances, and covariates that are constant in each group stay so.
    alpha : float
        The level of the responses' intervals.

    Returns
    -------
    DataFrame
        Indexed by group and ``step``, with each state's probability. A hidden model adds each response's mean
        and its prediction interval, as ``x``, ``x.lower`` and ``x.upper``, at the estimated parameters. Where
        a formula lags a response they come from 2,000 seeded simulations of each group.
    """
    if not isinstance(steps, int | np.integer) and isinstance(data, int | np.integer):
        steps, data = data, steps
    check_horizon("steps", steps)
    check_alpha(alpha)
    fitted, point = results.model, results.estimate.point
    past = fitted.panel if data is None else fitted.read_panel(columns.snapshot(data))
    given = {
        **{key: [value] * steps for key, value in dict(at or {}).items()},
        **({} if path is None else dict(path.items())),
    }
    frame = _extended(fitted, past, steps, given)
    changes: dict[str, Any] = {} if fitted.is_hidden else {"gaps": "sum"}
    model: Any = fitted.on(frame, every_row=True, **changes)
    panel = model.sample.panel
    rows = np.flatnonzero(panel.source >= len(past.frame))
    labels = past.labels, pd.RangeIndex(1, steps + 1, name="step")
    with np.errstate(all="ignore"):
        if not model.is_hidden:
            return pd.DataFrame(observed.predicted(model, point)[rows], chains.crossed(*labels), model.states)
        by_simulation = hidden_draws.feedback(model, list(model.designs))
        table = (_simulated if by_simulation else _exact)(model, point, rows, steps, alpha)
    return pd.DataFrame(table, chains.crossed(*labels))


def _extended(model: "PanelModel", past: Panel, steps: int, given: dict[str, Any]) -> pd.DataFrame:
    """The columns that the model reads, with rows for the future after the caller's."""
    trials = [
        item.family.trials
        for item in getattr(model, "responses", [])
        if isinstance(item.family, Binomial) and isinstance(item.family.trials, str)
    ]
    scenarios.check_keys(model, {key: None for key in given if key not in trials}, "at or path")
    group = np.repeat(np.arange(len(past.labels)), steps)
    last, ahead = past.starts[1:][group] - 1, np.tile(np.arange(steps), len(past.labels))
    read = {
        *trials,
        *(
            item.column
            for item in scenarios.covariates(model, list(model.designs))
            if item.kind == "value" and item.steps < steps
        ),
    }
    result = {}
    for name in (name for name in model.used_columns if name in columns.column_names(past.frame)):
        values = past.column(name)
        future = columns.take(values, np.full(len(group), -1))
        if name in given:
            if np.shape(given[name]) != (steps,):
                raise ValueError(f"path must give {name!r} one value for each of the {steps} steps.")
            future = columns.clean(list(given[name])).take(ahead)
        elif name == past.time:
            future = past.clock.times(group, past.step[last] + 1 + ahead)
            if columns.is_missing(future).any():
                raise ValueError(f"The times after the last {name!r} are unknown. Give them in path=.")
        elif name in model.response_columns:
            if model.is_hidden and any(item.column == name for item in model.designs["transition"].variables):
                future = values.take(last)  # Only so that the tracks can be laid out. Simulation replaces it.
        elif (
            name != model.options.get("known_states") and (examples := past.constant_rows(values)) is not None
        ):
            future = columns.take(values, examples[group])
        elif name in read:
            raise ValueError(
                f"{name!r} changes within groups, so its future is unknown. Give it in at= or path=."
            )
        column = columns.concatenate(values, future)
        places = np.full(len(past.frame), -1)
        places[past.source] = np.arange(len(past))
        result[name] = columns.take(column, np.append(places, len(past) + np.arange(len(group))))
    return pd.DataFrame(result, pd.RangeIndex(len(past.frame) + len(group)))


def _exact(model: "HMMPooled", params: Array, rows: Array, steps: int, alpha: float) -> dict[Any, Array]:
    table: dict[Any, Array] = dict(enumerate(filtering.state_probs(model, params, "predicted")[rows].T))
    means, wanted = (
        iter(hidden.predicted(model, params)[rows].T),
        np.zeros(len(model.sample.panel), dtype=bool),
    )
    wanted[rows] = True
    for number, response in enumerate(model.responses):

        def limits(found: Pass, number: int = number) -> Array:
            keep = np.flatnonzero(wanted[found.tracks.rows])
            result = np.full((len(found.tracks.rows), 2 * len(model.responses[number].codes)), np.nan)
            emission, family = found.tracks.emissions[number], model.responses[number].family
            natural = [
                x[..., keep] if x.shape[-1] > 1 else x
                for x in family.natural(emission.eta(found.w, found.shift, found.tracks.row_group))
            ]
            trials = (
                model.responses[number].trials(model.sample.values)[found.tracks.rows[keep]]
                if isinstance(family, Binomial)
                else None
            )
            result[keep] = np.concatenate(
                [
                    _quantile(emission, natural, found.joint[..., keep], trials, level)
                    for level in (alpha / 2, 1 - alpha / 2)
                ]
            ).T
            return result

        bounds = (
            None
            if isinstance(response.family, Categorical)
            else filtering.by_row(model, params, "predicted", limits)[rows].T.reshape(2, -1, len(rows))
        )
        for column, name in enumerate(hidden.prediction_columns(response)):
            table[name] = next(means)
            if bounds is not None:
                lower, upper = bounds[:, column] + hidden.centres(model, response)[column] + 0 * table[name]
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
    edge = np.pi if family.circular else 1e100
    low, high = np.full(shape, -np.arcsinh(edge * 1e30)), np.full(shape, np.arcsinh(edge * 1e30))
    for _ in range(48):
        middle = (low + high) / 2
        y = np.sinh(middle) / 1e30
        y = np.vstack([y, trials]) if trials is not None else y[0] if len(y) == 1 else y
        below = (joint * family.cdf(y, *natural)).sum(axis=(-3, -2)) < level
        low, high = np.where(below, middle, low), np.where(below, high, middle)
    found = np.sinh(high) / 1e30
    return np.rint(found) if family.discrete else np.where(np.abs(found) < 1e-35, 0, found)


def _simulated(model: "HMMPooled", params: Array, rows: Array, steps: int, alpha: float) -> dict[Any, Array]:
    rng, n_draws, sample = np.random.default_rng(0), 2_000, model.sample
    by_group = rows.reshape(-1, steps)
    laws = filtering.by_row(model, params, "predicted", lambda found: found.histories)[by_group[:, 0]]
    if model.layout.random:
        centre, covariance = posterior.mean_and_spread(*model.integrand_at(params))
    pieces = []
    for groups in np.array_split(
        np.arange(len(by_group)), min(len(rows) * n_draws // 500_000 + 1, len(by_group))
    ):
        copies, nodes = np.repeat(groups, n_draws), None
        if model.layout.random:
            units = sample.units.of_group[copies]
            nodes = (
                centre[units]
                + np.einsum(
                    "gde,ge->gd",
                    np.linalg.cholesky(covariance[units]),
                    rng.standard_normal(centre[units].shape),
                )
            )[None]
        starts, unit = np.arange(len(copies) + 1) * steps, np.repeat(np.arange(len(copies)), steps)
        states, drawn = hidden_draws.run_forward(
            model,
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

        piece: dict[Any, Array] = {state: by_draw(states == state).mean(axis=0) for state in model.states}
        for response, table in zip(model.responses, drawn, strict=True):
            for column, name in enumerate(hidden.prediction_columns(response)):
                if isinstance(response.family, Categorical):
                    piece[name] = by_draw(table[0] == column).mean(axis=0)
                    continue
                values = by_draw(table[column])
                piece[name] = (
                    np.angle(np.exp(1j * values).mean(axis=0))
                    if response.family.circular
                    else values.mean(axis=0)
                )
                piece[f"{name}.lower"], piece[f"{name}.upper"] = np.quantile(
                    values, [alpha / 2, 1 - alpha / 2], axis=0, method="inverted_cdf"
                )
        pieces.append(piece)
    return {name: np.concatenate([piece[name] for piece in pieces]) for name in pieces[0]}
