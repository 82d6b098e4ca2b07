"""The steps after each group's last row."""

import warnings
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from transmod.arrays import Array
from transmod.data import columns
from transmod.data.columns import Column
from transmod.data.courses import Courses
from transmod.data.factors import Variable
from transmod.data.panel import Panel
from transmod.errors import NoAnswerError
from transmod.estimation import posterior
from transmod.estimation.tracks import Emission
from transmod.families import Binomial, Categorical
from transmod.inference import chains, draws, filtering, hidden, hidden_draws, observed, scenarios
from transmod.inference.filtering import Pass
from transmod.inference.horizon import check_horizon, read_path
from transmod.inference.routes import course_of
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
        and clocks such as age advance, from their value in ``at`` if it names them.
    alpha : float
        The level of the responses' intervals.

    Returns
    -------
    DataFrame
        Indexed by group and ``step``, with each state's probability. A hidden model adds each response's mean
        and its prediction interval, as ``x``, ``x.lower`` and ``x.upper``, at the estimated parameters. Where
        a formula lags a response they come from 2,000 seeded simulations of each group. A warning says why a
        group has no forecast.
    """
    if not isinstance(steps, int | np.integer) and isinstance(data, int | np.integer):
        steps, data = data, steps
    check_horizon("steps", steps)
    check_alpha(alpha)
    fitted, point = results.model, results.estimate.point
    past = fitted.panel if data is None else fitted.read_panel(fitted.read_frame(data))
    fitted.check_responses(past.frame)
    frame = _extended(fitted, past, steps, scenarios.read_setting(at), path)
    changes: dict[str, Any] = {} if fitted.is_hidden else {"gaps": "sum"}
    whole = frame if data is None else fitted.with_fitted_groups(frame)
    model: Any = fitted.on(whole, every_row=True, n_past=len(past.frame), **changes)
    source = model.sample.panel.source
    rows = np.flatnonzero((source >= len(past.frame)) & (source < len(frame)))
    rows = rows[np.argsort(source[rows])]
    with np.errstate(all="ignore"):
        if model.is_hidden:
            by_simulation = hidden_draws.feedback(model, list(model.designs))
            table = pd.DataFrame((_simulated if by_simulation else _exact)(model, point, rows, steps, alpha))
        else:
            table = pd.DataFrame(observed.predicted(model, point)[rows], columns=model.states)
    _explain_unknown(model, rows[_is_unknown(model, table)])
    step = pd.RangeIndex(1, steps + 1, name=columns.unused_name("step", table.columns))
    return table.set_axis(chains.crossed(past.labels, step))


def _is_unknown(model: Any, table: pd.DataFrame) -> Any:
    """Mark the rows that have a NaN, other than those of the absorbed, who may have no response."""
    ended = table.iloc[:, : len(model.states)].to_numpy() @ model.space.absorbing > 1 - 1e-9
    return table.isna().any(axis=1) & ~ended


def _explain_unknown(model: "PanelModel", rows: Array) -> None:
    if len(rows) == 0:
        return
    panel, values = model.sample.panel, model.sample.values
    row, group = rows[0], panel.group[rows[0]]
    seen = np.flatnonzero(model.followed(panel)[panel.starts[group] : row])
    since = np.arange(panel.starts[group] + (seen[-1] + 1 if len(seen) else 0), row + 1)
    lacking = [
        str(item)
        for item in scenarios.covariates(model, list(model.designs))
        if columns.is_missing(values[item])[since].any()
    ]
    reason = "its last states are not all known, or the fit knows nothing of the moves from them"
    if lacking and len(seen):
        reason = f"{', '.join(lacking)} is unknown at a step after its last observation"
    warnings.warn(
        f"{len(np.unique(panel.group[rows])):,} groups have no forecast, such as {panel.describe(row)}: "
        f"{reason}.",
        stacklevel=3,
    )


def _extended(model: "PanelModel", past: Panel, steps: int, at: scenarios.At, path: Any) -> pd.DataFrame:
    """The columns that the model reads, with rows for the future after the caller's."""
    trials = [
        item.family.trials
        for item in getattr(model, "responses", [])
        if isinstance(item.family, Binomial) and isinstance(item.family.trials, str)
    ]
    scenarios.check_keys(model, {key: None for key in at if key not in trials}, "at")
    path = read_path(model, path, steps, trials)
    names = [name for name in model.used_columns if name in columns.column_names(past.frame)]
    if unusable := [key for key in [*at, *path] if key not in names or key in model.response_columns]:
        raise ValueError(
            f"A forecast takes future values of covariates by their columns, which {unusable[0]!r} is not."
        )
    group = np.repeat(np.arange(len(past.labels)), steps)
    last, ahead = past.starts[1:][group] - 1, np.tile(np.arange(steps), len(past.labels))
    step, courses = past.step[last] + 1 + ahead, Courses(model.courses)
    # The least lag at which each column is read.
    lags = dict.fromkeys(trials, 0)
    for item in scenarios.covariates(model, list(model.designs)):
        if item.kind == "value":
            lags[item.column] = min(item.steps, lags.get(item.column, item.steps))

    def future(name: Any, values: Column) -> Column:
        course = course_of(model, Variable(name))
        if name in path:
            return scenarios.as_column(model, Variable(name), list(path[name])).take(ahead)
        if name == past.time:
            times = past.clock.times(group, step)
            if columns.is_missing(times).any() or name in at:
                raise NoAnswerError(
                    f"The times after the last {name!r} are not known from at= or the step. Give them in "
                    "path=."
                )
            return times
        if name in at:
            given = scenarios.constant(model, Variable(name), at[name], len(group))
            if course.kind != "clock":
                return given
            elapsed = course.ruler(past, group, step) - course.ruler(past, group, step - ahead)
            return columns.as_numbers(name, given) + course.advance(elapsed)
        if name in model.response_columns or name == model.options.get("known_states"):
            # Only so that the tracks can be laid out. Simulation replaces it.
            fed_back = model.is_hidden and any(
                item.column == name for item in model.designs["transition"].variables
            )
            return columns.take(values, last if fed_back else np.full(len(group), -1))
        found = courses.at(past, name, values, group, step)
        unknown = columns.is_missing(found) & (ahead < steps - lags.get(name, steps))
        if unknown.any() and course.kind in ("shared", "own"):
            raise NoAnswerError(
                f"{name!r} changes over time, so its future is unknown. Give it in at= or path=."
            )
        return found

    places = np.full(len(past.frame), -1)
    places[past.source] = np.arange(len(past))
    places = np.append(places, len(past) + np.arange(len(group)))
    result = {
        name: columns.take(columns.concatenate(past.column(name), future(name, past.column(name))), places)
        for name in names
    }
    return pd.DataFrame(result, pd.RangeIndex(len(places)))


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
                    _quantile(
                        emission,
                        natural,
                        hidden.showing(model, model.responses[number], found)[..., keep],
                        trials,
                        level,
                    )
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
            shows = by_draw(~model.silent(response)[states])
            for column, name in enumerate(hidden.prediction_columns(response)):
                if isinstance(response.family, Categorical):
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
