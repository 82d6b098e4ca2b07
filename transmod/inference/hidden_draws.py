"""Simulate a hidden chain and its responses."""

from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from transmod.arrays import Array, ranges
from transmod.chain import algebra
from transmod.components.responses import Response, response_column
from transmod.data import columns
from transmod.data.design import subset
from transmod.data.factors import Values, Variable
from transmod.errors import NoAnswerError
from transmod.families import Binomial
from transmod.inference import chains, scenarios
from transmod.inference.draws import (
    Drawn,
    as_labels,
    dated_entries,
    draw_effects,
    first_laws,
    output_rows,
    pick,
    walk_chain,
)

if TYPE_CHECKING:
    from transmod.models.hmm import HMMPooled
    from transmod.models.results import PanelResults


def feedback(model: "HMMPooled", parts: list[str]) -> list[Variable]:
    """The lags of responses in some parts' formulas."""
    found = [item for item in scenarios.covariates(model, parts) if item.column in model.response_columns]
    found = [item for item in found if item.kind != "first" or item.steps > model.held_back]
    if any(item.kind != "value" for item in found) or (
        found and any(set(r.names) != set(r.columns(model.spec.scope)) for r in model.responses)
    ):
        raise ValueError(
            "Simulation feeds back only lag() of a response that is a column. Compute the response in the "
            "data first."
        )
    return found


def draw_columns(
    results: "PanelResults",
    frame: pd.DataFrame,
    law: Array | None,
    keep_missing: bool,
    rng: np.random.Generator,
) -> Drawn:
    fitted: HMMPooled = results.model
    point = results.estimate.point
    own = fitted.has_data and frame is fitted.panel.frame
    if own:
        model = fitted.on(None, every_row=True)
    else:
        # Lags of the responses need some value while the tracks are laid out.
        lagged = feedback(fitted, list(fitted.designs))
        blanks = {
            name: response.placeholder() if lagged else np.nan
            for response in fitted.responses
            for name in response.columns(fitted.spec.scope)
            if name not in columns.column_names(frame)
        }
        model = fitted.on(frame.assign(**blanks), every_row=True)
    rows, sample = model.rows, model.sample
    nodes = draw_effects(model, len(sample.units.labels), rng)
    unit = sample.units.of_group[sample.panel.group[rows.rows]]
    firsts = pick(
        first_laws(results, sample.values, rows.rows[rows.starts[:-1]], law, nodes, unit[rows.starts[:-1]]),
        rng,
    )
    states, drawn = run_forward(model, point, rows.rows, rows.starts, firsts, nodes, unit, rng, rows.spans)
    result, panel = {}, sample.panel
    path = np.full(len(panel), -1)
    path[rows.rows] = states
    entries = dated_entries(panel, path, model.space.exact)
    shown = output_rows(panel, entries)
    for response, values in zip(model.responses, drawn, strict=True):
        # An entry shows in a response only through a mask.
        reveals = entries[rows.rows] & (response.categories is not None) & (rows.known is None)
        for name, code, column in zip(response.names, response.codes, values, strict=True):
            numbers = response.numbers(code, response_column(sample.values, code)).copy()
            unseen = np.isnan(numbers[rows.rows]) & (keep_missing | (panel.source[rows.rows] < 0))
            if rows.known is not None:  # A response is missing for the simulated dead, not for the real ones.
                silent = model.silent(response)
                unseen = (unseen & ~np.isin(rows.known, np.flatnonzero(silent))) | silent[states]
            numbers[rows.rows] = np.where(unseen & ~reveals, np.nan, column)
            numbers = np.append(numbers, np.nan)[shown]
            whole = response.family.discrete and not np.isnan(numbers).any()
            result[name] = response.labelled(numbers.astype(np.int64) if whole else numbers)
    if rows.known is not None:
        revealed = np.full(len(panel) + 1, -1)
        revealed[rows.rows] = np.where(entries[rows.rows], states, _revealed(model, states, rows.known))
        result[model.options["known_states"]] = as_labels(
            [*model.states, *model.space.censored], revealed[shown], None
        )
    name = columns.unused_name("state", [*columns.column_names(frame), *result])
    return Drawn(panel, shown, {**result, name: as_labels(model.states, np.append(path, -1)[shown], None)})


def _revealed(model: "HMMPooled", states: Array, known: Array) -> Array:
    """Known states for simulated rows: in the same rows, or always for absorbing states if only those were
    known."""
    seen = np.unique(known[(known >= 0) & (known < model.k_states)])
    if len(seen) and model.space.absorbing[seen].all():
        # Where the real subject had died, a living one takes the widest label that the data use for its
        # state.
        labels = np.unique(known[known >= model.k_states])
        sizes = model.space.allowed[labels] * model.space.allowed[labels].sum(axis=1, keepdims=True)
        instead = np.append(-1, labels)[np.vstack([np.zeros(model.k_states), sizes]).argmax(axis=0)]
        return np.where(
            np.isin(states, seen),
            states,
            np.where(model.space.allowed[known, states], known, instead[states]),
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
            no_slopes = np.zeros((0, 1, *probs.shape[1:]))
            probs[long] = algebra.power(probs[long], no_slopes, spans[later][long])[0]
        histories = walk_chain(starts, firsts, probs, pattern, rng.random(len(rows)))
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
            trials = [response.trials(values)[rows[at]]] if isinstance(response.family, Binomial) else []
            ready = np.ones(len(at), dtype=bool)
            for column in trials:
                ready &= ~columns.is_missing(column)
            for design in response.designs.values():
                ready &= design.defined(known, len(at))
            if ready.any():
                chosen = at[ready]
                natural = _parameters(
                    model,
                    response,
                    params,
                    known,
                    np.flatnonzero(ready),
                    histories[chosen] % size,
                    nodes,
                    unit[chosen],
                )
                if lagged and not np.abs(natural[0]).max() < 1e18:
                    raise NoAnswerError(
                        f"Simulated {response.name!r} explodes as its lags feed back. For counts, try "
                        "lag(np.log1p(x)) in the formula."
                    )
                table[:, chosen] = response.family.sample(rng, *natural, *(x[ready] for x in trials))
    return histories % size, drawn


def _parameters(
    model: "HMMPooled",
    response: Response,
    params: Array,
    values: Values,
    rows: Array,
    states: Array,
    nodes: Array | None,
    unit: Array,
) -> list[Array]:
    """A response's natural parameters at some rows of ``values``, each in its own state."""
    eta = []
    for name, design in response.designs.items():
        found = design.at(values, rows, model.lenient)
        by_row = nodes is not None and bool(design.formula.random)
        matrix = found.matrix[:, found.index] if by_row else found.matrix
        by_state = model.layout.eta(name, matrix, params, nodes, unit)[:, 0]
        eta.append(by_state if by_row or by_state.shape[1] == 1 else by_state[:, found.index])
    return [x[states, np.arange(len(rows)) if x.shape[1] > 1 else 0] for x in response.family.natural(eta)]
