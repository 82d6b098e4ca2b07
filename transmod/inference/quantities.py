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
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from transmod.arrays import Array
from transmod.chain import summaries
from transmod.data.factors import Variable
from transmod.errors import NoAnswerError
from transmod.estimation import posterior
from transmod.inference import chains, scenarios
from transmod.inference.chains import crossed, history_index, state_index
from transmod.inference.horizon import check_horizon, over_steps, read_path, until_reached
from transmod.inference.routes import Route, changing, course_of
from transmod.inference.scenarios import At, Population, answer_at
from transmod.inference.tables import Table
from transmod.inference.uncertainty import Answer, Intervals, OfParams

if TYPE_CHECKING:
    from transmod.models.base import PanelModel
    from transmod.models.results import PanelResults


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
    return Answer(crossed(history_index(model, listed), state_index(model, "to")), value, function, 0.0, 1.0)


def unknown_rows(model: "PanelModel", table: Table) -> list[str]:
    """Why a row of one-step probabilities is NaN, if one is."""
    shape = -1, model.space.possible.sum(), len(model.space)
    unknown = np.isnan(table["estimate"].to_numpy()).reshape(shape).all(axis=2).any(axis=0)
    return [
        chains.unknown_row_message(model, history)
        for history in np.flatnonzero(model.space.possible)[unknown][:1]
    ]


def _known_histories(results: "PanelResults", at: At) -> Array:
    """Where questions start from: every state, or of longer histories the ones that the fit knows about."""
    model = results.model
    if model.space.depth <= 1 or model.is_hidden:
        return model.space.possible
    rows = scenarios.population(model, scenarios.covariates(model, ["transition"]), at, "moves")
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

    In a chain of higher order ``from`` is a tuple of states, oldest first. One step is averaged over the
    fitted rows, and more over the groups' first rows. A row that the data say nothing about is NaN, with a
    warning.
    """
    return _transition_table(results, at, steps, path, contrast, Intervals.read(options))


def _transition_table(
    results: "PanelResults", at: Any, steps: int, path: Any, contrast: Any, intervals: Intervals
) -> Table:
    if check_horizon("steps", steps) > 1 or path is not None:
        path = read_path(results.model, path, steps)
        return answer_at(
            results, lambda one: _several_steps(results, one, path, steps), at, contrast, intervals
        )
    table = matrix_table(results, at, contrast, intervals)
    for message in unknown_rows(results.model, table):
        warnings.warn(message, stacklevel=3)
    return table


def matrix_table(results: "PanelResults", at: Any, contrast: Any, intervals: Intervals) -> Table:
    """``transition_probs`` for one step, without its warning."""
    if at is None and contrast is None and (kept := results.kept("transition_probs", intervals)) is not None:
        return kept
    return answer_at(results, lambda one: one_step(results, one), at, contrast, intervals)


def _several_steps(results: "PanelResults", at: At, path: At, steps: int) -> Answer:
    model = results.model
    known = _known_histories(results, {**{key: next(iter(route)) for key, route in path.items()}, **at})
    value, function = over_steps(
        results,
        Route(model, at, path),
        steps,
        np.eye(len(known))[known],
        lambda laws: summaries.by_state(laws[-1], len(model.space)).reshape(*laws[-1].shape[:2], -1),
    )
    return Answer(
        crossed(history_index(model, np.flatnonzero(known)), state_index(model, "to")),
        value,
        function,
        0.0,
        1.0,
    )


def transition_matrix(
    results: "PanelResults", at: Any = None, steps: int = 1, *, path: Any = None, group: Any = None
) -> pd.DataFrame:
    """The estimates of ``transition_probs`` as a matrix, with the origin in rows.

    ``group`` gives one subject's own matrix: at its rows' covariates, and averaged over its random effects
    given its data.
    """
    model = results.model
    if group is not None:
        if steps != 1 or path is not None:
            raise ValueError("group= gives the matrix of one step.")
        return _own_matrix(results, group, at or {})
    return as_matrix(model, _transition_table(results, at, steps, path, None, Intervals(wanted=False)))


def as_matrix(model: "PanelModel", table: Table) -> pd.DataFrame:
    estimates = table["estimate"]
    size = len(model.space)
    return pd.DataFrame(
        estimates.to_numpy().reshape(-1, size),
        estimates.index[::size].droplevel(-1),
        state_index(model, "to"),
    )


def initial_probs(results: "PanelResults", at: Any = None, *, contrast: Any = None, **options: Any) -> Table:
    """The law of the first state, indexed by ``state``.

    Where the fit conditions on first states, these are their observed shares with binomial errors.
    """
    model, space = results.model, results.model.space
    intervals = Intervals.read(options)
    if at is None and contrast is None and (kept := results.kept("initial_probs", intervals)) is not None:
        return kept
    first_state = np.eye(len(space))[space.histories[:, -1 if model.is_hidden else 0]]

    def question(one: At) -> Answer:
        if model.initial == "conditional":
            if one:
                raise ValueError(
                    "The fit conditions on the first states. To relate them to covariates, give initial= a "
                    "formula."
                )
            rows = scenarios.population(model, [], {}, "first", ["history"])
            shares = rows.weights @ first_state[rows.extras["history"]]
            groups = model.sample.panel.group[model.averaged_rows("first")]
            weights, counts = model.sample.weights.group[groups], model.sample.weights.frequency[groups]
            size = weights.sum() ** 2 / (weights**2 / np.maximum(counts, 1e-300)).sum()
            return Answer(
                state_index(model),
                shares,
                lambda _: shares,
                0.0,
                1.0,
                np.sqrt(shares * (1 - shares) / size),
                size=size,
            )
        part = "initial" if "initial" in model.designs else "transition"
        rows = scenarios.population(model, scenarios.covariates(model, [part]), one, "initial")
        nodes, weights = scenarios.prior_nodes(model, [part])

        def prepare(some: Population) -> OfParams:
            laws = chains.first_histories(model, some.values, len(some), nodes)
            return lambda params: laws(params) @ first_state

        return Answer(
            state_index(model),
            *scenarios.average(results, rows, weights, prepare, len(first_state) ** 2),
            0.0,
            1.0,
        )

    return answer_at(results, question, at, contrast, intervals)


def _check_named(model: "PanelModel", at: At, what: str, variables: list[Variable]) -> None:
    if names := list(dict.fromkeys(item.column for item in variables if scenarios.key_for(item, at) is None)):
        setting = ", ".join(f"{name!r}: value" for name in names)
        raise NoAnswerError(
            f"The chain changes with time, through {', '.join(map(repr, names))}, so it has no {what}. Use "
            f"occupancy(), or name one matrix with at={{{setting}}}."
        )


def _has_clock(model: "PanelModel", at: At, what: str) -> bool:
    """Clocks can advance for ever. Any other covariate that changes must be held."""
    others = [item for item in changing(model) if course_of(model, item).kind != "clock"]
    _check_named(model, at, what, others)
    return any(
        Route(model, at, {}).varies(item)
        for item in changing(model)
        if item not in others and not _is_label(model, item, at)
    )


def _is_label(model: "PanelModel", variable: Variable, at: At) -> bool:
    """A clock with an effect for each of its values cannot advance past the data, so ``at`` holds it."""
    design = model.designs["transition"]
    coded = (design.factors[code] for code in design.learned["levels"])
    return scenarios.key_for(variable, at) is not None and any(
        factor.takes_labels and variable in factor.variables for factor in coded
    )


def _long_run(
    results: "PanelResults", at: At, what: str, summary: Callable[[Array], Array]
) -> tuple[Array, OfParams]:
    _check_named(results.model, at, what, changing(results.model))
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
        return Answer(state_index(results.model), *found, 0.0, 1.0)

    return answer_at(results, question, at, contrast, options)


def sojourn(results: "PanelResults", at: Any = None, *, contrast: Any = None, **options: Any) -> Table:
    """The expected number of steps in one stay, indexed by ``state``. It is infinite in an absorbing
    state."""

    def question(one: At) -> Answer:
        known = _known_histories(results, one)
        found = _long_run(results, one, "single sojourn time", lambda probs: summaries.sojourn(probs, known))
        return Answer(state_index(results.model), *found, 1.0)

    return answer_at(results, question, at, contrast, options)


def first_passage(
    results: "PanelResults", to: Any, at: Any = None, *, contrast: Any = None, **options: Any
) -> Table:
    """The expected steps until the chain first reaches a state, or any of a list, indexed by the other
    states.

    It is infinite where the chain may never get there. Time and clocks such as age advance.
    """
    model, space = results.model, results.model.space
    targets = np.isin(
        space.histories[:, -1],
        [space.code(state, "to") for state in (to if isinstance(to, list | set) else [to])],
    )

    def question(one: At) -> Answer:
        sources = _known_histories(results, one) & ~targets
        if _has_clock(model, one, "single passage time"):
            value, function = until_reached(results, one, sources, targets[:, None])
            found: tuple[Array, OfParams] = _mean_steps(value), lambda params: _mean_steps(function(params))
        else:
            found = _of_matrix(
                results, one, "first", lambda probs: summaries.first_passage(probs, sources, targets)
            )
        return Answer(history_index(model, np.flatnonzero(sources)), *found, 1.0)

    return answer_at(results, question, at, contrast, options)


def _mean_steps(arrivals: Array) -> Array:
    reached, steps = np.split(arrivals, 2)
    return np.where(reached > 1 - 1e-6, steps / reached, np.inf)


def absorption(results: "PanelResults", at: Any = None, *, contrast: Any = None, **options: Any) -> Table:
    """The probability of ending in each absorbing state, indexed by ``from`` and ``to``. Clocks advance."""
    model, space = results.model, results.model.space
    if not space.absorbing.any():
        raise NoAnswerError(
            "The model has no absorbing state. Name those that are never left in absorbing=, or use "
            "stationary()."
        )
    ends = space.histories[:, -1:] == np.flatnonzero(space.absorbing)

    def question(one: At) -> Answer:
        sources = _known_histories(results, one) & ~ends.any(axis=1)
        if _has_clock(model, one, "single absorption law"):
            (value, function), shares = until_reached(results, one, sources, ends), slice(-sources.sum())
            found: tuple[Array, OfParams] = value[shares], lambda params: function(params)[shares]
        else:
            found = _of_matrix(
                results,
                one,
                "first",
                lambda probs: summaries.absorption(probs, sources, ends).reshape(*probs.shape[:2], -1),
            )
        return Answer(
            crossed(history_index(model, np.flatnonzero(sources)), state_index(model, "to", space.absorbing)),
            *found,
            0.0,
            1.0,
        )

    return answer_at(results, question, at, contrast, options)


def _own_matrix(results: "PanelResults", group: Any, at: At) -> pd.DataFrame:
    model, sample, point = results.model, results.model.sample, results.estimate.point
    scenarios.check_keys(model, at, "at")
    labels = sample.units.labels
    if group not in labels:
        raise ValueError(f"There is no {labels.name} {group!r} in the data.")
    unit, nodes, weights = labels.get_loc(group), None, np.ones(1)
    rows = sample.moves[sample.units.of_group[sample.panel.group[sample.moves]] == unit]
    variables = scenarios.covariates(model, ["transition"])
    if len(rows) == 0 and not all(scenarios.key_for(item, at) for item in variables):
        raise ValueError(
            f"{labels.name} {group!r} has no modelled move to take covariates from. Give them in at=."
        )
    n_rows = max(len(rows), 1) if variables else 1
    values = {
        item: sample.values[item].take(rows)
        if (key := scenarios.key_for(item, at)) is None
        else scenarios.constant(model, item, at[key], n_rows)
        for item in variables
    }
    with np.errstate(all="ignore"):
        if model.layout.random:
            integrand, theta = model.integrand_at(point)
            if integrand.likelihood.sizes[unit]:
                ((_, nodes, weights),) = posterior.weighted_nodes(integrand.take(np.array([unit])), theta)
            else:
                nodes, weights = scenarios.prior_nodes(model, ["transition"])
        probs = chains.transitions(model, values, n_rows, nodes)(point).mean(axis=1)
    listed = np.flatnonzero(model.space.possible)
    return pd.DataFrame(
        (probs * weights.reshape(-1, 1, 1)).sum(axis=0)[listed],
        history_index(model, listed),
        pd.Index(model.states, name="to"),
    )
