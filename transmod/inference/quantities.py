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
from transmod.estimation import posterior
from transmod.inference import chains, scenarios
from transmod.inference.chains import crossed, history_index, state_index
from transmod.inference.horizon import check_horizon, over_steps
from transmod.inference.scenarios import At, Population, answer_at
from transmod.inference.tables import Table
from transmod.inference.uncertainty import Answer, OfParams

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


def _warn_of_unknown_rows(model: "PanelModel", estimates: Array) -> None:
    unknown = (
        np.isnan(estimates).reshape(-1, model.space.possible.sum(), len(model.space)).all(axis=2).any(axis=0)
    )
    if unknown.any():
        warnings.warn(
            chains.unknown_row_message(model, np.flatnonzero(model.space.possible)[np.argmax(unknown)]),
            stacklevel=3,
        )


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

    In a chain of higher order ``from`` is a tuple of states, oldest first. One step is averaged over the
    fitted rows, and more over the groups' first rows. A row that the data say nothing about is NaN, with a
    warning.
    """
    if check_horizon("steps", steps) == 1 and path is None:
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
    value, function = over_steps(
        results,
        at,
        path,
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
        estimates.to_numpy().reshape(-1, size),
        estimates.index[::size].droplevel(-1),
        state_index(model, "to"),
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
                    "The fit conditions on the first states. To relate them to covariates, give initial= a "
                    "formula."
                )
            rows = scenarios.population(model, [], {}, "first", ["history"])
            shares = rows.weights @ first_state[rows.extras["history"]]
            groups = model.sample.panel.group[model.averaged_rows("first")]
            weights, counts = model.sample.weights.group[groups], model.sample.weights.frequency[groups]
            size = weights.sum() ** 2 / (weights**2 / np.maximum(counts, 1e-300)).sum()
            return Answer(
                state_index(model), shares, lambda _: shares, 0.0, 1.0, np.sqrt(shares * (1 - shares) / size)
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

    return answer_at(results, question, at, contrast, options)


def _long_run(
    results: "PanelResults", at: At, what: str, summary: Callable[[Array], Array]
) -> tuple[Array, OfParams]:
    model = results.model
    for variable in scenarios.timed(model, scenarios.covariates(model, ["transition"])):
        if variable.column not in at:
            raise ValueError(
                f"The chain changes with time, through {variable.column!r}, so it has no {what}. Use "
                f"occupancy(), or freeze the matrix with at={{{variable.column!r}: value}}."
            )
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
            "The model has no absorbing state. Name those that are never left in absorbing=, or use "
            "stationary()."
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
