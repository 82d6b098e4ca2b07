"""Where a fitted chain is over the next steps. ``transmod.inference.quantities`` describes the shared
arguments."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from transmod.arrays import Array
from transmod.chain import summaries
from transmod.checks import check_count, check_limit
from transmod.inference import chains, scenarios
from transmod.inference.chains import crossed, state_index
from transmod.inference.scenarios import At, Population, answer_at
from transmod.inference.tables import Table
from transmod.inference.uncertainty import Answer, OfParams

if TYPE_CHECKING:
    from transmod.models.base import PanelModel
    from transmod.models.results import PanelResults


def over_steps(
    results: "PanelResults",
    at: At,
    path: Any,
    horizon: int,
    start: Array | None,
    summary: Callable[[list[Array]], Array],
) -> tuple[Array, OfParams]:
    """Average a function of the (node, row, start, state) laws at each step. ``start`` is (start, history)
    laws."""
    model, space = results.model, results.model.space
    path = _read_path(model, path, horizon)
    modelled = start is None and model.is_hidden
    parts = ["transition", *(["initial"] if modelled and "initial" in model.designs else [])]
    variables = scenarios.covariates(model, parts)
    clocked = [
        item
        for item in scenarios.timed(model, scenarios.covariates(model, ["transition"]))
        if scenarios.key_for(item, path) is None
    ]
    extras = ["history"] * (start is None and not modelled) + ["clock"] * bool(
        clocked and clocked[0].column not in at
    )
    # A path's first value stands in for the start only where nothing else reads it.
    begun = {
        key: next(iter(route))
        for key, route in path.items()
        if not modelled and not any(item.column == key and item.steps for item in variables)
    }
    rows = scenarios.population(model, variables, {**begun, **at}, "first", extras)
    nodes, weights = scenarios.prior_nodes(model, parts)
    n_tables = horizon if path or clocked else 1

    def prepare(some: Population) -> OfParams:
        values = scenarios.by_step(model, some, at, path, horizon) if path or clocked else some.values
        probs = chains.transitions(model, values, n_tables * len(some), nodes)
        firsts = chains.first_histories(model, some.values, len(some), nodes) if modelled else None

        def of_params(params: Array) -> Array:
            tables = probs(params)
            tables = np.ascontiguousarray(
                tables.reshape(len(tables), n_tables, len(some), *tables.shape[2:]).swapaxes(0, 1)
            )
            if firsts is not None:
                law = firsts(params)[:, :, None]
            else:
                law = (
                    start
                    if start is not None
                    else (some.extras["history"][:, None, None] == np.arange(len(space.histories))).astype(
                        float
                    )
                )
            laws = []
            for step in range(horizon):
                law = summaries.advance(law, tables[min(step, n_tables - 1)])
                laws.append(law)
            return summary(laws)

        return of_params

    return scenarios.average(
        results, rows, weights, prepare, len(space.histories) * (len(space) * n_tables + horizon)
    )


def check_horizon(option: str, steps: Any) -> int:
    check_limit(
        "steps of horizon", check_count(option, steps), "For the long run, use stationary() or absorption()."
    )
    return int(steps)


def _read_path(model: "PanelModel", path: Any, horizon: int) -> At:
    path = {} if path is None else dict(path.items()) if isinstance(path, Mapping | pd.DataFrame) else None
    if path is None or any(
        np.shape(route) != (horizon,) or pd.isna(np.asarray(route)).any() for route in path.values()
    ):
        raise ValueError(f"path must give each of its covariates one value for each of the {horizon} steps.")
    scenarios.check_keys(model, path, "path")
    return dict(path)


def read_start(model: "PanelModel", start: Any) -> Array | None:
    """A (1, history) law, from a state, a history, or a law of either."""
    space = model.space
    if start is None:
        return None
    start = start.to_dict() if isinstance(start, pd.Series) else start
    is_history = isinstance(start, tuple) or (
        isinstance(start, list)
        and len(start) == space.depth > 1
        and all(item in space.labels and not isinstance(item, float) for item in start)
    )
    if is_history and len(start) == max(space.depth, 1):
        start = {tuple(start): 1.0}
    elif not isinstance(start, Mapping) and not np.ndim(start):
        start = {start: 1.0}
    elif not isinstance(start, Mapping):
        by_history = len(start) == len(space.histories)
        labels = (
            [space.history_label(history) for history in range(len(space.histories))]
            if by_history
            else space.labels
        )
        if len(start) != len(labels) or any(isinstance(item, str) for item in start):
            raise ValueError(
                f"start must be a state, a tuple of {max(space.depth, 1)} states, or a law of the "
                f"{len(space)} states."
            )
        start = dict(zip(labels, start, strict=True))
    law = np.zeros(len(space.histories))
    for key, share in start.items():
        states = (
            key
            if isinstance(key, tuple) and len(key) == space.histories.shape[1]
            else (key,) * space.histories.shape[1]
        )
        law[(space.histories == [space.code(state, "start") for state in states]).all(axis=1)] += share
    if law.min() < 0 or abs(law.sum() - 1) > 0.011 or law[~space.possible].any():
        raise ValueError(
            "start must be a law: not negative, summing to one, and with no forbidden move in a history."
        )
    return np.asarray(law[None] / law.sum())


def occupancy(
    results: "PanelResults",
    horizon: int,
    start: Any = None,
    at: Any = None,
    *,
    path: Any = None,
    contrast: Any = None,
    **options: Any,
) -> Table:
    """The probability of each state at steps 1 to ``horizon`` after the start, indexed by ``step`` and
    ``state``.

    ``start`` is a state, a tuple of states (oldest first) or a law. By default it is the groups' own first
    states, which for a hidden chain is their fitted law. Terms in time advance, from the time of the first
    move if ``at`` names one. ``path`` gives other covariates by step.
    """
    model, law = results.model, read_start(results.model, start)
    index = crossed(pd.RangeIndex(1, check_horizon("horizon", horizon) + 1, name="step"), state_index(model))

    def summary(laws: list[Array]) -> Array:
        return summaries.by_state(np.concatenate(laws, axis=2), len(model.space)).reshape(
            *laws[0].shape[:2], -1
        )

    return answer_at(
        results,
        lambda one: Answer(index, *over_steps(results, one, path, horizon, law, summary), 0.0, 1.0),
        at,
        contrast,
        options,
    )


def time_in_state(
    results: "PanelResults",
    horizon: int,
    start: Any = None,
    at: Any = None,
    *,
    path: Any = None,
    contrast: Any = None,
    **options: Any,
) -> Table:
    """The expected number of steps 1 to ``horizon`` spent in each state: ``occupancy`` summed over the
    steps."""
    model, law = results.model, read_start(results.model, start)
    check_horizon("horizon", horizon)

    def summary(laws: list[Array]) -> Array:
        return summaries.by_state(sum(laws[1:], laws[0])[:, :, 0], len(model.space))

    return answer_at(
        results,
        lambda one: Answer(
            state_index(model), *over_steps(results, one, path, horizon, law, summary), 0.0, float(horizon)
        ),
        at,
        contrast,
        options,
    )
