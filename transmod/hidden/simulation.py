"""Simulate a hidden chain and its responses."""

import numpy as np
import pandas as pd

from transmod.components.responses import Response, response_column
from transmod.core.mixing import mixing_of
from transmod.core.variants import on_data
from transmod.data import columns
from transmod.data.design import subset
from transmod.data.factors import Values, Variable
from transmod.hidden.problem import HiddenProblem
from transmod.quantities import chains, scenarios
from transmod.quantities.draws import (
    Drawn,
    as_labels,
    dated_entries,
    first_laws,
    output_rows,
    pick,
    walk_tracks,
)
from transmod.quantities.simulation import draw_columns
from transmod.support.arrays import Array, ranges
from transmod.support.errors import NoAnswerError

_EXPLODED = 1e18
"""NumPy cannot draw counts with a mean much beyond this."""


def feedback(problem: HiddenProblem, parts: list[str]) -> list[Variable]:
    """The lags of responses in some parts' formulas."""
    found = [item for item in scenarios.covariates(problem, parts) if item.column in problem.response_columns]
    found = [item for item in found if item.kind != "first" or item.steps > problem.held_back]
    if any(item.kind != "value" for item in found) or (
        found and any(set(r.names) != set(r.columns(problem.spec.scope)) for r in problem.responses)
    ):
        raise ValueError(
            "Simulation feeds back only lag() of a response that is a column. Compute the response in the "
            "data first."
        )
    return found


@draw_columns.register
def _draw_columns(
    fitted: HiddenProblem,
    params: Array,
    frame: pd.DataFrame,
    law: Array | None,
    keep_missing: bool,
    rng: np.random.Generator,
) -> Drawn:
    own = fitted.has_data and frame is fitted.panel.frame
    if own:
        problem = on_data(fitted, None, every_row=True)
    else:
        # Lags of the responses need some value while the tracks are laid out.
        lagged = feedback(fitted, list(fitted.designs))
        blanks = {
            name: response.placeholder() if lagged else np.nan
            for response in fitted.responses
            for name in response.columns(fitted.spec.scope)
            if name not in columns.column_names(frame)
        }
        problem = on_data(fitted, frame.assign(**blanks), every_row=True)
    rows, sample = problem.rows, problem.sample
    nodes = mixing_of(problem).draw_prior(len(sample.units.labels), rng)
    unit = sample.units.of_group[sample.panel.group[rows.rows]]
    firsts = pick(
        first_laws(
            problem, params, sample.values, rows.rows[rows.starts[:-1]], law, nodes, unit[rows.starts[:-1]]
        ),
        rng,
    )
    states, drawn = run_forward(problem, params, rows.rows, rows.starts, firsts, nodes, unit, rng, rows.spans)
    result, panel = {}, sample.panel
    path = np.full(len(panel), -1)
    path[rows.rows] = states
    entries = dated_entries(panel, path, problem.space.exact)
    shown = output_rows(panel, entries)
    for response, values in zip(problem.responses, drawn, strict=True):
        # An entry shows in a response only through a mask.
        reveals = entries[rows.rows] & (response.categories is not None) & (rows.known is None)
        for name, code, column in zip(response.names, response.codes, values, strict=True):
            numbers = response.numbers(code, response_column(sample.values, code)).copy()
            unseen = np.isnan(numbers[rows.rows]) & (keep_missing | (panel.source[rows.rows] < 0))
            if rows.known is not None:  # A response is missing for the simulated dead, not for the real ones.
                silent = problem.silent(response)
                unseen = (unseen & ~np.isin(rows.known, np.flatnonzero(silent))) | silent[states]
            numbers[rows.rows] = np.where(unseen & ~reveals, np.nan, column)
            numbers = np.append(numbers, np.nan)[shown]
            whole = response.family.discrete and not np.isnan(numbers).any()
            result[name] = response.labelled(numbers.astype(np.int64) if whole else numbers)
    if rows.known is not None:
        revealed = np.full(len(panel) + 1, -1)
        revealed[rows.rows] = np.where(entries[rows.rows], states, _revealed(problem, states, rows.known))
        result[problem.options["known_states"]] = as_labels(
            [*problem.states, *problem.space.censored], revealed[shown], None
        )
    name = columns.unused_name("state", [*columns.column_names(frame), *result])
    return Drawn(panel, shown, {**result, name: as_labels(problem.states, np.append(path, -1)[shown], None)})


def _revealed(problem: HiddenProblem, states: Array, known: Array) -> Array:
    """Known states for simulated rows: in the same rows, or always for absorbing states if only those were
    known."""
    seen = np.unique(known[(known >= 0) & (known < problem.k_states)])
    if len(seen) and problem.space.absorbing[seen].all():
        # Where the real subject had died, a living one takes the widest label that the data use for its
        # state.
        labels = np.unique(known[known >= problem.k_states])
        sizes = problem.space.allowed[labels] * problem.space.allowed[labels].sum(axis=1, keepdims=True)
        instead = np.append(-1, labels)[np.vstack([np.zeros(problem.k_states), sizes]).argmax(axis=0)]
        return np.where(
            np.isin(states, seen),
            states,
            np.where(problem.space.allowed[known, states], known, instead[states]),
        )
    return np.where(problem.space.allowed[known, states], known, states)


def run_forward(
    problem: HiddenProblem,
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
    values, size = problem.sample.values, problem.k_states
    lagged = feedback(problem, list(problem.designs))
    place = ranges(np.zeros_like(starts[1:]), np.diff(starts))
    local = subset(values, rows, scenarios.covariates(problem, list(problem.designs)))
    drawn = [
        np.array([response.numbers(code, response_column(values, code))[rows] for code in response.codes])
        for response in problem.responses
    ]
    histories = np.repeat(firsts, np.diff(starts))

    stepwise = bool(feedback(problem, ["transition"]))
    if not stepwise and place.any():
        histories = walk_tracks(
            problem, params, values, rows, starts, firsts, nodes, unit, rng.random(len(rows)), spans
        )
    order = np.argsort(place, kind="stable") if lagged else np.arange(len(rows))
    for at in np.split(order, np.flatnonzero(np.diff(place[order])) + 1) if lagged else [order]:
        known = subset(local, at, list(local)) if lagged else local
        for response, table in zip(problem.responses, drawn, strict=True):
            for variable in (
                item for item in lagged if item.column in response.names and place[at[0]] >= item.steps
            ):
                known[variable] = columns.clean(
                    response.labelled(table[response.names.index(variable.column), at - variable.steps])
                )
        if stepwise and place[at[0]]:
            probs = chains.transitions(problem, known, len(at), nodes, unit[at])(params)[0]
            state = pick(probs[np.arange(len(at)), histories[at - 1]], rng)
            histories[at] = (histories[at - 1] * size + state) % len(problem.space.histories)
        for response, table in zip(problem.responses, drawn, strict=True):
            trials = [response.trials(values)[rows[at]]] if response.family.trials is not None else []
            ready = np.ones(len(at), dtype=bool)
            for column in trials:
                ready &= ~columns.is_missing(column)
            for design in response.designs.values():
                ready &= design.defined(known, len(at))
            if ready.any():
                chosen = at[ready]
                natural = _parameters(
                    problem,
                    response,
                    params,
                    known,
                    np.flatnonzero(ready),
                    histories[chosen] % size,
                    nodes,
                    unit[chosen],
                )
                if lagged and not np.abs(natural[0]).max() < _EXPLODED:
                    raise NoAnswerError(
                        f"Simulated {response.name!r} explodes as its lags feed back. For counts, try "
                        "lag(np.log1p(x)) in the formula."
                    )
                table[:, chosen] = response.family.sample(rng, *natural, *(x[ready] for x in trials))
    return histories % size, drawn


def _parameters(
    problem: HiddenProblem,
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
        found = design.at(values, rows, problem.lenient)
        by_row = nodes is not None and bool(design.formula.random)
        matrix = found.matrix[:, found.index] if by_row else found.matrix
        by_state = problem.layout.eta(name, matrix, params, nodes, unit)[:, 0]
        eta.append(by_state if by_row or by_state.shape[1] == 1 else by_state[:, found.index])
    return [x[states, np.arange(len(rows)) if x.shape[1] > 1 else 0] for x in response.family.natural(eta)]
