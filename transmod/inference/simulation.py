"""Draw new outcomes from a fitted or fixed model."""

from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from transmod.arrays import Array, changes, latest, ranges
from transmod.chain import algebra
from transmod.checks import check_limit
from transmod.components.responses import response_column
from transmod.components.sample import Units, Weights
from transmod.data import columns
from transmod.data.design import subset
from transmod.data.factors import Variable
from transmod.data.panel import Panel
from transmod.data.variables import PanelValues
from transmod.families import Binomial
from transmod.inference import chains, scenarios
from transmod.inference.horizon import read_start
from transmod.threads import in_threads

if TYPE_CHECKING:
    from transmod.models.base import PanelModel
    from transmod.models.hmm import HMMPooled
    from transmod.models.markov_logit import MarkovLogit
    from transmod.models.results import PanelResults


def simulate(
    results: "PanelResults", data: Any = None, *, start: Any = None, rng: Any = None
) -> pd.DataFrame:
    """A copy of the data with outcomes drawn from the model, which fits straight back.

    Parameters
    ----------
    data : DataFrame, optional
        A new design: groups, times and covariates. Every row gets an outcome. By default the fitted rows are
        used, and an outcome that was missing stays missing. A group of frequency weight w becomes w groups.
    start : state, tuple or law, optional
        The first states. By default they are drawn from the model. If it conditions on them they are kept
        from the data, or where the data have none drawn from those of the fit.
    rng : int or Generator, optional
        The source of randomness.

    Returns
    -------
    DataFrame
        An absorbing state is carried forward. A hidden model adds the column ``state``.
    """
    model: Any = results.model
    rng, law = np.random.default_rng(rng), read_start(model, start)
    frame = _one_row_per_subject(model, model.panel.frame if data is None else columns.snapshot(data))
    with np.errstate(all="ignore"):
        draw = _hidden if model.is_hidden else _observed
        return frame.assign(**draw(results, frame, law, data is None, rng))


def _panel_of(model: "PanelModel", frame: pd.DataFrame) -> Panel:
    return model.panel if model.has_data and frame is model.panel.frame else model.read_panel(frame)


def _one_row_per_subject(model: "PanelModel", frame: pd.DataFrame) -> pd.DataFrame:
    """Repeat each group as often as its frequency weight says, under new ids."""
    name = model.options["freq_weights"]
    if name not in columns.column_names(frame):
        return frame
    panel = _panel_of(model, frame)
    rows = np.flatnonzero(~columns.is_missing(panel.column(name)))
    copies = Weights.read(panel, {"freq_weights": name, "sampling_weights": None}, rows, False).frequency
    if (copies % 1).any():
        raise ValueError(
            f"Simulation needs whole numbers in {name!r}, since each stands for that many subjects."
        )
    check_limit("unobserved steps", float(copies @ np.diff(panel.starts)), "Simulate on a smaller design.")
    groups = np.repeat(np.arange(len(copies)), copies.astype(int))
    lengths, serial = np.diff(panel.starts)[groups], ranges(0 * copies.astype(int), copies.astype(int))
    keys = [key for key in frame.index.names if key is not None and key not in frame.columns]
    result = (
        frame.reset_index(keys)
        .iloc[panel.source[ranges(panel.starts[groups], lengths)]]
        .reset_index(drop=True)
    )
    if model.random_column not in (None, panel.groups):
        result[model.random_column] = pd.factorize(result[model.random_column])[0] * int(
            copies.max()
        ) + np.repeat(serial, lengths)
    return result.assign(**{str(panel.groups): np.repeat(np.arange(len(groups)), lengths), name: 1})


def pick(probs: Array, rng: np.random.Generator) -> Array:
    """One draw from each law on the last axis."""
    cumulative = np.cumsum(probs, axis=-1)
    return np.asarray(
        (rng.random((*probs.shape[:-1], 1)) * cumulative[..., -1:] >= cumulative[..., :-1]).sum(axis=-1)
    )


def _draw_effects(model: "PanelModel", n_units: int, rng: np.random.Generator) -> Array | None:
    return rng.standard_normal((1, n_units, len(model.layout.random))) if model.layout.random else None


def _walk(starts: Array, firsts: Array, probs: Array, index: Array, uniforms: Array) -> Array:
    from transmod.chain.recursions import walk

    cumulative, path = np.array(probs, order="C"), np.empty(len(index), dtype=np.int64)
    for move in range(1, cumulative.shape[2]):
        cumulative[..., move] += cumulative[..., move - 1]
    walk(starts, firsts.astype(np.int64), cumulative, index, uniforms, path)
    return path


def _observed(
    results: "PanelResults",
    frame: pd.DataFrame,
    law: Array | None,
    keep_missing: bool,
    rng: np.random.Generator,
) -> dict[str, Any]:
    model: MarkovLogit = results.model
    space, point, name, depth = model.space, results.estimate.point, model.outcome, model.space.depth
    panel = _panel_of(model, frame)
    has_outcome = name in columns.column_names(frame)
    given = space.codes(name, panel.column(name), panel) if has_outcome else np.full(len(panel), -1)
    if (absent := panel.absent_steps()).any() or (keep_missing and given.min() < 0):
        panel = panel.filled(absent, (given < 0) & keep_missing)
        given = np.append(given, -1)[np.where(panel.source >= 0, np.cumsum(panel.source >= 0) - 1, -1)]
    n_groups, everyone = len(panel.labels), np.ones(len(panel.labels))
    units = Units.read(
        panel, model.random_column, Weights(everyone, everyone, None, 1.0), np.flatnonzero(panel.source >= 0)
    )
    nodes = _draw_effects(model, len(units.labels), rng)
    values = PanelValues(panel, model.spec.scope)

    # Each group begins at its first known history, or else at its first row.
    known = (given >= 0) & (given < len(space))
    run = np.arange(len(panel)) - np.maximum(latest(~known), panel.starts[panel.group] - 1)
    ends = (
        np.flatnonzero(run >= max(depth, 1))
        if law is None and model.initial == "conditional"
        else panel.starts[:0]
    )
    ends = ends[changes(panel.group[ends])]
    heads, firsts = panel.starts[:-1].copy(), np.full(n_groups, -1)
    if depth:
        heads[panel.group[ends]] = ends - depth + 1
        firsts[panel.group[ends]] = sum(given[ends - lag] * len(space) ** lag for lag in range(depth))
    if depth and (lacking := np.flatnonzero(firsts < 0)).size:
        firsts[lacking] = pick(
            _first_laws(results, values, heads[lacking], law, nodes, units.of_group[lacking]), rng
        )
    codes = np.full(len(panel), -1)
    for step in range(depth):
        inside = heads + step < panel.starts[1:]
        codes[heads[inside] + step] = space.histories[firsts[inside], step]
    values.outcomes[name], values.entry = columns.categorical(codes, space.labels, ordered=True), heads

    # A step whose covariates are unknown is left out of any refit, so a neighbour's may carry the chain over
    # it.
    variables = scenarios.covariates(model, ["transition"])
    moving = np.arange(len(panel)) >= (heads + depth)[panel.group]
    present = values.present(variables) & moving
    source = latest(present)
    if not present[moving].all():
        following = len(panel) - 1 - latest(present[::-1])[::-1]
        source = np.where(source >= panel.starts[panel.group], source, following)
        moving &= source < panel.starts[panel.group + 1]
    uniforms = rng.random(len(panel))

    def walk_groups(groups: Array) -> None:
        rows = panel.starts[groups[0]] + np.flatnonzero(
            moving[panel.starts[groups[0]] : panel.starts[groups[-1] + 1]]
        )
        if len(rows) == 0:
            return
        probs = chains.transitions(
            model,
            subset(values, source[rows], variables),
            len(rows),
            nodes,
            units.of_group[panel.group[rows]],
        )(point)[0]
        opens = np.flatnonzero(changes(panel.group[rows]))
        index = np.insert(np.arange(len(rows)), opens, 0)
        starts = np.append(opens + np.arange(len(opens)), len(index))
        path = _walk(
            starts, np.maximum(firsts[panel.group[rows[opens]]], 0), probs, index, uniforms[rows][index]
        )
        if path.min() < 0:
            raise ValueError(chains.unknown_row_message(model, path[np.argmin(path) - 1]))
        codes[rows] = np.delete(path, starts[:-1]) % len(space)

    size = max(400_000 // (len(space.histories) * len(space)), 1)
    codes = codes.copy()
    in_threads(
        walk_groups, np.split(np.arange(n_groups), np.flatnonzero(np.diff(panel.starts[:-1] // size)) + 1)
    )
    if keep_missing:
        codes = np.where((given >= len(space)) & space.allowed[given, codes] | (given < 0), given, codes)
    return {
        name: _as_labels(
            [*space.labels, *space.censored],
            panel,
            codes,
            columns.read(frame, name).dtype if has_outcome else None,
        )
    }


def _first_laws(
    results: "PanelResults",
    values: PanelValues,
    rows: Array,
    law: Array | None,
    nodes: Array | None,
    units: Array,
) -> Array:
    model = results.model
    if law is None and model.initial != "conditional":
        variables = scenarios.covariates(model, ["initial" if "initial" in model.designs else "transition"])
        if not values.present(variables)[rows].all():
            raise ValueError(
                f"The first state needs {', '.join(map(str, variables))} at each group's first row."
            )
        return np.asarray(
            chains.first_histories(model, subset(values, rows, variables), len(rows), nodes, units)(
                results.estimate.point
            )[0]
        )
    if law is None:
        fitted = scenarios.population(model, [], {}, "first", ["history"])
        law = np.bincount(fitted.extras["history"], fitted.weights, len(model.space.histories))
    return np.broadcast_to(law, (len(rows), len(model.space.histories)))


def _as_labels(labels: list[Any], panel: Panel, codes: Array, dtype: Any) -> Any:
    """Codes at panel rows as a column of the caller's frame."""
    ordered = np.full(len(panel.frame) + 1, -1)
    ordered[panel.source] = codes
    if isinstance(dtype, pd.CategoricalDtype):
        return pd.Categorical.from_codes(ordered[:-1], labels, ordered=dtype.ordered)
    index = pd.Index(labels)
    return columns.take(index.to_numpy() if isinstance(index.dtype, np.dtype) else index.array, ordered[:-1])


def feedback(model: "HMMPooled", parts: list[str]) -> list[Variable]:
    """The lags of responses in some parts' formulas."""
    found = [item for item in scenarios.covariates(model, parts) if item.column in model.response_columns]
    if any(item.kind != "value" for item in found) or (
        found and any(set(r.names) != set(r.columns(model.spec.scope)) for r in model.responses)
    ):
        raise ValueError(
            "Simulation feeds back only lag() of a response that is a column. Compute the response in the "
            "data first."
        )
    return found


def _hidden(
    results: "PanelResults",
    frame: pd.DataFrame,
    law: Array | None,
    keep_missing: bool,
    rng: np.random.Generator,
) -> dict[str, Any]:
    fitted: HMMPooled = results.model
    point = results.estimate.point
    own = fitted.has_data and frame is fitted.panel.frame
    if own:
        model = fitted.on(None, every_row=True)
    else:
        # Lags of the responses need some value while the tracks are laid out.
        blanks = {
            name: response.placeholder()
            for response in fitted.responses
            for name in response.names
            if name not in frame and feedback(fitted, list(fitted.designs))
        }
        model = fitted.on(frame.assign(**blanks), every_row=True)
    rows, sample = model.rows, model.sample
    nodes = _draw_effects(model, len(sample.units.labels), rng)
    unit = sample.units.of_group[sample.panel.group[rows.rows]]
    firsts = pick(
        _first_laws(results, sample.values, rows.rows[rows.starts[:-1]], law, nodes, unit[rows.starts[:-1]]),
        rng,
    )
    states, drawn = run_forward(model, point, rows.rows, rows.starts, firsts, nodes, unit, rng, rows.spans)
    result, panel = {}, sample.panel
    for response, values in zip(model.responses, drawn, strict=True):
        for name, code, column in zip(response.names, response.codes, values, strict=True):
            numbers = response.numbers(code, response_column(sample.values, code)).copy()
            numbers[rows.rows] = np.where(np.isnan(numbers[rows.rows]) & keep_missing, np.nan, column)
            numbers = panel.to_caller(numbers)
            whole = response.family.discrete and not np.isnan(numbers).any()
            result[name] = response.labelled(numbers.astype(np.int64) if whole else numbers)
    path = np.full(len(panel), -1)
    path[rows.rows] = states
    if rows.known is not None:
        revealed = np.full(len(panel), -1)
        revealed[rows.rows] = _revealed(model, states, rows.known)
        result[model.options["known_states"]] = _as_labels(
            [*model.states, *model.space.censored], panel, revealed, None
        )
    name = "state"
    while name in {item.column for design in model.designs.values() for item in design.variables} | {
        *result,
        *model.response_columns,
        *filter(lambda value: isinstance(value, str), model.options.values()),
    }:
        name += "_"
    return {**result, name: _as_labels(model.states, panel, path, None)}


def _revealed(model: "HMMPooled", states: Array, known: Array) -> Array:
    """Known states for simulated rows: in the same rows, or always for absorbing states if only those were
    known."""
    seen = np.unique(known[(known >= 0) & (known < model.k_states)])
    if len(seen) and model.space.absorbing[seen].all():
        return np.where(
            np.isin(states, seen), states, np.where(model.space.allowed[known, states], known, -1)
        )
    return np.where(model.space.allowed[known, states], known, states)


def run_forward(
    model: "HMMPooled",
    params: Array,
    rows: Array,
    starts: Array,
    firsts: Array,
    nodes: Array | None,
    unit: Array,
    rng: np.random.Generator,
    spans: Array | None = None,
) -> tuple[Array, list[Array]]:
    """States and each response's (column, row) values along tracks of panel rows, from their first histories.

    All rows are drawn at once unless a formula lags a response, and then step by step.
    """
    values, size = model.sample.values, model.k_states
    lagged, moves = feedback(model, list(model.designs)), scenarios.covariates(model, ["transition"])
    place = ranges(0 * starts[1:], np.diff(starts))
    local = subset(values, rows, scenarios.covariates(model, list(model.designs)))
    drawn = [
        np.array([response.numbers(code, response_column(values, code))[rows] for code in response.codes])
        for response in model.responses
    ]
    histories = np.repeat(firsts, np.diff(starts))

    def next_laws(at: Array, known: dict[Variable, Any]) -> Array:
        return np.asarray(chains.transitions(model, known, len(at), nodes, unit[at])(params)[0])

    stepwise = bool(feedback(model, ["transition"]))
    if not stepwise and (later := np.flatnonzero(place > 0)).size:
        examples, index = (
            model.designs["transition"].distinct(subset(local, later, moves), len(later))
            if nodes is None and spans is None
            else (np.arange(len(later)),) * 2
        )
        probs, pattern = (
            next_laws(later[examples], subset(local, later[examples], moves)),
            np.zeros(len(rows), dtype=np.int64),
        )
        pattern[later] = index
        if spans is not None and model.order:
            probs = algebra.square(probs).copy()
            long = spans[later] > 1
            probs[long] = algebra.power(probs[long], np.zeros((0, 1, *probs.shape[1:])), spans[later][long])[
                0
            ]
        histories = _walk(starts, firsts, probs, pattern, rng.random(len(rows)))
    order = np.argsort(place, kind="stable") if lagged else np.arange(len(rows))
    for at in np.split(order, np.flatnonzero(np.diff(place[order])) + 1) if lagged else [order]:
        known = subset(local, at, list(local)) if lagged else local
        for response, table in zip(model.responses, drawn, strict=True):
            for variable in (
                item for item in lagged if item.column in response.names and place[at[0]] >= item.steps
            ):
                known[variable] = columns.clean(
                    response.labelled(table[response.names.index(variable.column), at - variable.steps])
                )
        if stepwise and place[at[0]]:
            state = pick(next_laws(at, known)[np.arange(len(at)), histories[at - 1]], rng)
            histories[at] = (histories[at - 1] * size + state) % len(model.space.histories)
        for response, table in zip(model.responses, drawn, strict=True):
            needed = scenarios.covariates(model, list(response.designs))
            trials = [response.trials(values)[rows[at]]] if isinstance(response.family, Binomial) else []
            ready = np.flatnonzero(
                np.logical_and.reduce(
                    [
                        np.ones(len(at), dtype=bool),
                        *(~columns.is_missing(x) for x in [*trials, *(known[item] for item in needed)]),
                    ]
                )
            )
            if len(ready):
                eta, states = [], histories[at[ready]] % size
                for name, design in response.designs.items():
                    found = design.at(known, ready, model.lenient)
                    by_row = nodes is not None and bool(design.formula.random)
                    values_by_state = model.layout.eta(
                        name,
                        found.matrix[:, found.index] if by_row else found.matrix,
                        params,
                        nodes,
                        unit[at[ready]],
                    )[:, 0]
                    eta.append(
                        values_by_state
                        if by_row or values_by_state.shape[1] == 1
                        else values_by_state[:, found.index]
                    )
                natural = [
                    x[states, np.arange(len(ready)) if x.shape[1] > 1 else 0]
                    for x in response.family.natural(eta)
                ]
                if lagged and not np.abs(natural[0]).max() < 1e18:
                    raise ValueError(
                        f"Simulated {response.name!r} explodes as its lags feed back. For counts, try "
                        "lag(np.log1p(x)) in the formula."
                    )
                table[:, at[ready]] = response.family.sample(rng, *natural, *(x[ready] for x in trials))
    return histories % size, drawn
