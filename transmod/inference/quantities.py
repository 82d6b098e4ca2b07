"""What a fitted chain implies: where it goes, how long it stays, and where it ends.

Every function here is a method of the results. They share these arguments:

``at``
    Covariate values, as a mapping or as a frame of scenarios. Answers are averaged over the others.
``contrast``
    Such as ``{"drug": [0, 1]}``: the second setting's answer minus the first's, with a p-value.
``alpha``, ``method``, ``n_sim``, ``rng``
    The level, and ``"delta"`` or ``"simulation"`` with its number of draws and its seed.
"""

import warnings
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from transmod.arrays import Array
from transmod.chain import summaries
from transmod.checks import check_count, check_limit
from transmod.inference import chains, scenarios
from transmod.inference.chains import crossed, explained, history_index
from transmod.inference.scenarios import At, Population, answer_at
from transmod.inference.tables import Table
from transmod.inference.uncertainty import Answer, OfParams

if TYPE_CHECKING:
    from transmod.models.base import PanelModel
    from transmod.models.results import PanelResults


def _states(model: "PanelModel", name: str = "state", which: Any = slice(None)) -> pd.Index:
    return pd.Index(model.space.labels, name=name, tupleize_cols=False)[which]


def _of_matrix(
    results: "PanelResults", at: At, over: str, summary: Callable[[Array], Array]
) -> tuple[Array, OfParams]:
    """Average a function of each row's (history, next state) matrix."""
    model = results.model
    rows = scenarios.population(model, scenarios.covariates(model, ["transition"]), at, over)
    nodes, weights = scenarios.prior_nodes(model, ["transition"])

    def prepare(some: Population) -> OfParams:
        probs = chains.transitions(model, some.values, len(some), nodes)
        return lambda params: summary(probs(params))

    return scenarios.average(
        results, rows, weights, prepare, model.space.histories.shape[0] * len(model.space)
    )


def one_step(results: "PanelResults", at: At) -> Answer:
    model = results.model
    listed = np.flatnonzero(model.space.possible)
    value, function = _of_matrix(
        results, at, "moves", lambda probs: probs[:, :, listed].reshape(*probs.shape[:2], -1)
    )
    return Answer(crossed(history_index(model, listed), _states(model, "to")), value, function, 0.0, 1.0)


def _warn_of_unknown_rows(model: "PanelModel", estimates: Array) -> None:
    unknown = (
        np.isnan(estimates).reshape(-1, model.space.possible.sum(), len(model.space)).all(axis=2).any(axis=0)
    )
    if unknown.any():
        warnings.warn(
            chains.unknown_row_message(model, np.flatnonzero(model.space.possible)[np.argmax(unknown)]),
            stacklevel=3,
        )


def _over_steps(
    results: "PanelResults",
    at: At,
    path: Any,
    horizon: int,
    start: Array | None,
    summary: Callable[[list[Array]], Array],
) -> tuple[Array, OfParams]:
    """Average a function of the (node, row, start, state) laws at each step. ``start`` is (start, history) laws."""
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

    with explained(model):
        return scenarios.average(
            results, rows, weights, prepare, len(space.histories) * (len(space) * n_tables + horizon)
        )


def _read_path(model: "PanelModel", path: Any, horizon: int) -> At:
    check_limit("steps of horizon", horizon, "For the long run, use stationary() or absorption().")
    path = {} if path is None else dict(path.items()) if isinstance(path, Mapping | pd.DataFrame) else None
    if path is None or any(
        np.shape(route) != (horizon,) or pd.isna(np.asarray(route)).any() for route in path.values()
    ):
        raise ValueError(f"path must give each of its covariates one value for each of the {horizon} steps.")
    scenarios.check_keys(model, path, "path")
    return path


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
                f"start must be a state, a tuple of {max(space.depth, 1)} states, or a law of the {len(space)} states."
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


def _known_histories(results: "PanelResults", at: At) -> Array:
    """Where questions start from: every state, or of longer histories the ones that the fit knows about."""
    model = results.model
    if model.space.depth <= 1 or model.is_hidden:
        return model.space.possible
    rows = scenarios.population(model, scenarios.covariates(model, ["transition"]), at, "first")
    design = model.history_design(rows.sample(1).values, 1)[0]
    return np.asarray(model.space.possible & ~np.isnan(design).any(axis=(1, 2)))


def transition_probs(
    results: "PanelResults",
    at: Any = None,
    steps: int = 1,
    *,
    path: Any = None,
    contrast: Any = None,
    **options: Any,
) -> Table:
    """The probability of each state ``steps`` later, indexed by ``from`` and ``to``.

    In a chain of higher order ``from`` is a tuple of states, oldest first. One step is averaged over the fitted
    rows, and more over the groups' first rows. A row that the data say nothing about is NaN, with a warning.
    """
    if check_count("steps", steps) == 1 and path is None:
        if (
            at is None
            and contrast is None
            and not options
            and (kept := results.kept("transition_probs")) is not None
        ):
            return kept
        table = answer_at(results, lambda one: one_step(results, one), at, contrast, options)
        _warn_of_unknown_rows(results.model, table["estimate"].to_numpy())
        return table
    return answer_at(results, lambda one: _several_steps(results, one, path, steps), at, contrast, options)


def _several_steps(results: "PanelResults", at: At, path: Any, steps: int) -> Answer:
    model, known = results.model, _known_histories(results, at)
    value, function = _over_steps(
        results,
        at,
        path,
        steps,
        np.eye(len(known))[known],
        lambda laws: summaries.by_state(laws[-1], len(model.space)).reshape(*laws[-1].shape[:2], -1),
    )
    return Answer(
        crossed(history_index(model, np.flatnonzero(known)), _states(model, "to")), value, function, 0.0, 1.0
    )


def transition_matrix(
    results: "PanelResults", at: Any = None, steps: int = 1, *, path: Any = None, group: Any = None
) -> pd.DataFrame:
    """The estimates of ``transition_probs`` as a matrix, with the origin in rows.

    ``group`` gives one subject's own matrix: at its rows' covariates, and averaged over its random effects given
    its data.
    """
    model = results.model
    if group is not None:
        if steps != 1 or path is not None:
            raise ValueError("group= gives the matrix of one step.")
        return results.own_matrix(group, at or {})
    if (
        (at is None or (isinstance(at, Mapping) and not any(map(np.ndim, at.values()))))
        and steps == 1
        and path is None
        and model.has_data
        and not results.estimate.flat.size
    ):
        scenarios.check_keys(model, at or {}, "at")
        with np.errstate(all="ignore"):  # Without errors this is far quicker.
            answer = one_step(results, at or {})
        _warn_of_unknown_rows(model, answer.value)
        estimates = pd.Series(answer.value, answer.index)
    else:
        estimates = transition_probs(results, at, steps, path=path)["estimate"]
    size = len(model.space)
    return pd.DataFrame(
        estimates.to_numpy().reshape(-1, size), estimates.index[::size].droplevel(-1), _states(model, "to")
    )


def initial_probs(results: "PanelResults", at: Any = None, *, contrast: Any = None, **options: Any) -> Table:
    """The law of the first state, indexed by ``state``.

    Where the fit conditions on first states, these are their observed shares with binomial errors.
    """
    model, space = results.model, results.model.space
    if (
        at is None
        and contrast is None
        and not options
        and (kept := results.kept("initial_probs")) is not None
    ):
        return kept
    first_state = np.eye(len(space))[space.histories[:, -1 if model.is_hidden else 0]]

    def question(one: At) -> Answer:
        if model.initial == "conditional":
            if one:
                raise ValueError(
                    "The fit conditions on the first states. To relate them to covariates, give initial= a formula."
                )
            rows = scenarios.population(model, [], {}, "first", ["history"])
            shares = rows.weights @ first_state[rows.extras["history"]]
            groups = model.sample.panel.group[model.averaged_rows("first")]
            weights, counts = model.sample.weights.group[groups], model.sample.weights.frequency[groups]
            size = weights.sum() ** 2 / (weights**2 / np.maximum(counts, 1e-300)).sum()
            return Answer(
                _states(model), shares, lambda _: shares, 0.0, 1.0, np.sqrt(shares * (1 - shares) / size)
            )
        part = "initial" if "initial" in model.designs else "transition"
        rows = scenarios.population(model, scenarios.covariates(model, [part]), one, "initial")
        nodes, weights = scenarios.prior_nodes(model, [part])

        def prepare(some: Population) -> OfParams:
            laws = chains.first_histories(model, some.values, len(some), nodes)
            return lambda params: laws(params) @ first_state

        return Answer(
            _states(model),
            *scenarios.average(results, rows, weights, prepare, len(first_state) ** 2),
            0.0,
            1.0,
        )

    return answer_at(results, question, at, contrast, options)


def _long_run(
    results: "PanelResults", at: At, what: str, summary: Callable[[Array], Array]
) -> tuple[Array, OfParams]:
    model = results.model
    for variable in scenarios.timed(model, scenarios.covariates(model, ["transition"])):
        if variable.column not in at:
            raise ValueError(
                f"The chain changes with time, through {variable.column!r}, so it has no {what}. Use occupancy(), or "
                f"freeze the matrix with at={{{variable.column!r}: value}}."
            )
    with explained(model):
        return _of_matrix(results, at, "first", summary)


def stationary(results: "PanelResults", at: Any = None, *, contrast: Any = None, **options: Any) -> Table:
    """The long-run share of time in each state, indexed by ``state``."""
    size = len(results.model.space)

    def question(one: At) -> Answer:
        known = _known_histories(results, one)
        found = _long_run(
            results,
            one,
            "stationary law",
            lambda probs: summaries.by_state(summaries.stationary(probs, known), size),
        )
        return Answer(_states(results.model), *found, 0.0, 1.0)

    return answer_at(results, question, at, contrast, options)


def sojourn(results: "PanelResults", at: Any = None, *, contrast: Any = None, **options: Any) -> Table:
    """The expected number of steps in one stay, indexed by ``state``. It is infinite in an absorbing state."""

    def question(one: At) -> Answer:
        known = _known_histories(results, one)
        found = _long_run(results, one, "single sojourn time", lambda probs: summaries.sojourn(probs, known))
        return Answer(_states(results.model), *found, 1.0)

    return answer_at(results, question, at, contrast, options)


def first_passage(
    results: "PanelResults", to: Any, at: Any = None, *, contrast: Any = None, **options: Any
) -> Table:
    """The expected steps until the chain first reaches a state, or any of a list, indexed by the other states.

    It is infinite where the chain may never get there.
    """
    model, space = results.model, results.model.space
    targets = np.isin(
        space.histories[:, -1],
        [space.code(state, "to") for state in (to if isinstance(to, list | set) else [to])],
    )

    def question(one: At) -> Answer:
        sources = _known_histories(results, one) & ~targets
        found = _long_run(
            results,
            one,
            "single passage time",
            lambda probs: summaries.first_passage(probs, sources, targets),
        )
        return Answer(history_index(model, np.flatnonzero(sources)), *found, 1.0)

    return answer_at(results, question, at, contrast, options)


def absorption(results: "PanelResults", at: Any = None, *, contrast: Any = None, **options: Any) -> Table:
    """The probability of ending in each absorbing state, indexed by ``from`` and ``to``."""
    model, space = results.model, results.model.space
    if not space.absorbing.any():
        raise ValueError(
            "The model has no absorbing state. Name those that are never left in absorbing=, or use stationary()."
        )
    ends = space.histories[:, -1:] == np.flatnonzero(space.absorbing)

    def question(one: At) -> Answer:
        sources = _known_histories(results, one) & ~ends.any(axis=1)
        found = _long_run(
            results,
            one,
            "single absorption law",
            lambda probs: summaries.absorption(probs, sources, ends).reshape(*probs.shape[:2], -1),
        )
        return Answer(
            crossed(history_index(model, np.flatnonzero(sources)), _states(model, "to", space.absorbing)),
            *found,
            0.0,
            1.0,
        )

    return answer_at(results, question, at, contrast, options)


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
    """The probability of each state at steps 1 to ``horizon`` after the start, indexed by ``step`` and ``state``.

    ``start`` is a state, a tuple of states (oldest first) or a law. By default it is the groups' own first states,
    which for a hidden chain is their fitted law. Terms in time advance, from the time of the first move if ``at``
    names one. ``path`` gives other covariates by step.
    """
    model, law = results.model, read_start(results.model, start)
    index = crossed(pd.RangeIndex(1, check_count("horizon", horizon) + 1, name="step"), _states(model))

    def summary(laws: list[Array]) -> Array:
        return summaries.by_state(np.concatenate(laws, axis=2), len(model.space)).reshape(
            *laws[0].shape[:2], -1
        )

    return answer_at(
        results,
        lambda one: Answer(index, *_over_steps(results, one, path, horizon, law, summary), 0.0, 1.0),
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
    """The expected number of steps 1 to ``horizon`` spent in each state: ``occupancy`` summed over the steps."""
    model, law = results.model, read_start(results.model, start)
    check_count("horizon", horizon)

    def summary(laws: list[Array]) -> Array:
        return summaries.by_state(sum(laws[1:], laws[0])[:, :, 0], len(model.space))

    return answer_at(
        results,
        lambda one: Answer(
            _states(model), *_over_steps(results, one, path, horizon, law, summary), 0.0, float(horizon)
        ),
        at,
        contrast,
        options,
    )
