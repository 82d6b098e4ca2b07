"""Starting values and the search for a hidden model's maximum."""

from functools import partial
from typing import Any

import numpy as np

from transmod.components.given_probabilities import FLOOR, initial_logits, transition_rows
from transmod.core.fitting import symmetric_variant
from transmod.core.parameters import natural_start
from transmod.core.search import check_same_states, maximise, other_starts
from transmod.core.settings import Settings
from transmod.core.variants import respecified
from transmod.estimation.anchors import independent_columns
from transmod.estimation.coordinates import Coordinates
from transmod.estimation.optimise import Optimum
from transmod.estimation.search import Degenerate, Search, Swapped, same_states
from transmod.estimation.starts import Starts
from transmod.hidden.problem import HiddenProblem
from transmod.support.arrays import Array
from transmod.support.checks import check_options
from transmod.support.errors import FitError
from transmod.support.tolerances import COLLINEAR, NEGLIGIBLE, REPRODUCED

SWAPPED = (
    "Under these constraints, or by_move, the hidden states change places. Their names mean the sorted "
    "states of the unconstrained fit, so check which state each constraint should name."
)
_LEAST_START = 1e-6
"""What a given probability of zero starts from, so that it can still move."""


def _estimates_first_law(problem: HiddenProblem) -> bool:
    return "initial" in problem.designs and problem.given_first is None


def _chain_coefficients(problem: HiddenProblem, w: Array, matrix: Array | None, first: Array | None) -> None:
    """Write a (history or state, destination) matrix and first-state log odds into ``w``."""
    if matrix is not None:
        logs, (history, to) = np.log(np.maximum(matrix, FLOOR)), problem.moves.T
        at = history % len(matrix)
        w[problem.columns["transition"]] = (logs[at, to] - logs[at, problem.references[history]])[:, None]
    if first is not None and _estimates_first_law(problem):
        w[problem.columns["initial"]] = first[:, None]


def starts(problem: HiddenProblem, coordinates: Coordinates, rng: Any = None) -> Starts:
    rng = np.random.default_rng(0 if rng is None else rng)
    labelled = problem.is_labelled or coordinates.constraints is not None
    return Starts(
        problem.likelihood,
        coordinates,
        partial(_chain_coefficients, problem),
        labelled,
        problem.order == 0,
        rng,
    )


@natural_start.register
def _natural_start(problem: HiddenProblem, given: dict[str, Any], exact: bool) -> Array:
    names = [name for response in problem.responses for name in response.designs]
    check_options(
        given,
        [
            "transition",
            *(["initial"] if _estimates_first_law(problem) else []),
            *names,
            *problem.layout.names,
        ],
    )
    w = (
        np.zeros(problem.n_working)
        if set(names) <= set(given)
        else problem.coordinates.w(starts(problem, problem.coordinates).draw(0))
    )
    matrix = np.full((problem.k_states,) * 2, 0.1 / problem.k_states)
    if problem.order:
        matrix += 0.9 * np.eye(problem.k_states)
    if "transition" in given:
        rows = (
            np.tile(given["transition"], (problem.k_states, 1))
            if np.ndim(given["transition"]) == 1
            else given["transition"]
        )
        matrix = transition_rows(problem.space, rows)
        if problem.order == 0 and np.ptp(matrix, axis=0).max() > NEGLIGIBLE:
            raise ValueError("A mixture (order=0) needs the same 'transition' probabilities in every row.")
    first = (
        initial_logits(given["initial"], problem.k_states)
        if "initial" in given
        else np.zeros(problem.k_states - 1)
    )
    _chain_coefficients(problem, w, matrix if exact else np.maximum(matrix, _LEAST_START), first)
    for response in problem.responses:
        if set(response.designs) & set(given):
            current = [
                w[problem.columns[name]].mean(axis=1) + problem.centre(name) for name in response.designs
            ]
            for name, eta in zip(response.designs, response.linked(given, current), strict=True):
                if name in given:
                    w[problem.columns[name]] = (eta - problem.centre(name))[:, None]
    offsets = problem.working_map[2] + problem.by_part(problem.centre)
    w = w + offsets * problem.by_part(
        lambda part: part in given and problem.layout.parts[part].intercepts is None
    )
    if exact and not np.allclose(
        problem.coordinates.w(problem.coordinates.z(w))[problem.by_part(lambda part: part in given)],
        w[problem.by_part(lambda part: part in given)],
        atol=REPRODUCED,
    ):
        raise ValueError(
            "The model cannot take those values: a shared parameter differs by state, or a formula has no "
            "intercept."
        )
    return np.asarray(w)


def _check_not_collinear(names: list[str], seen: Array) -> None:
    complete = seen[:, ~np.isnan(seen).any(axis=0)]
    if len(names) > 1 and complete.shape[1] > len(names):
        independent = independent_columns(
            (complete - complete.mean(axis=1, keepdims=True)).T, tolerance=COLLINEAR
        )
        if lost := [name for number, name in enumerate(names) if number not in independent]:
            raise FitError(
                f"The response {lost[0]!r} is a linear function of the others, so they have no joint "
                "density. Leave it out."
            )


@maximise.register
def _maximise(
    problem: HiddenProblem, coordinates: Coordinates, start: Array | None, settings: Settings
) -> tuple[Optimum, dict[str, Any]]:
    if settings.penalty is not None:
        raise ValueError("penalty='firth' is for MarkovLogit.")
    for response, y, observed in zip(problem.responses, problem.rows.y, problem.rows.observed, strict=True):
        seen = np.atleast_2d(y)[: len(response.codes), observed]
        if (np.fmax.reduce(seen, axis=1) == np.fmin.reduce(seen, axis=1)).any() and (
            problem.k_states > 1 or not response.family.discrete
        ):
            raise FitError(
                f"The response {response.name!r} has only one value, so it cannot tell states apart. Leave "
                "it out."
            )
        _check_not_collinear(response.names, seen)
    search = Search(
        starts(problem, coordinates, settings.rng),
        problem.windows,
        settings.maxiter,
        settings.tick,
        settings.reference,
    )
    try:
        optimum = search.run(None if start is None else coordinates.z(start), settings.n_starts)
    except Swapped:
        raise FitError(SWAPPED) from None
    except Degenerate as failure:
        if failure.row is None:
            raise problem.impossible(
                coordinates.w(search.starts.draw(0) if start is None else coordinates.z(start))
            ) from None
        where = f", at {problem.sample.panel.describe(failure.row)}" if failure.row >= 0 else ""
        raise FitError(
            f"No start of {search.n_tried} reached a proper maximum with {problem.k_states} states: "
            f"{failure}{where}. Use fewer states or more starts, share the sd between states, or choose a "
            "family that allows for ties or outliers, such as student_t or a zero-inflated one."
        ) from None
    return optimum, {
        "n_starts": search.n_tried,
        "n_reached": search.n_reached,
        "n_collapsed": search.n_collapsed,
    }


@other_starts.register
def _other_starts(problem: HiddenProblem, w: Array, settings: Settings) -> list[Array]:
    if (
        not any(
            design.formula.random for response in problem.responses for design in response.designs.values()
        )
        or problem.k_states == 1
    ):
        return []
    # Without random effects the states may have been spent on the differences between groups.
    loosened = w.copy()
    _chain_coefficients(problem, loosened, 1 + 3 * np.eye(problem.k_states), np.zeros(problem.k_states - 1))
    drawn, count = (
        starts(problem, problem.coordinates, settings.rng),
        settings.n_starts or 4 * problem.k_states - 2,
    )
    return [
        *(problem.coordinates.w(drawn.within_groups(number)) for number in range(max(count - 2, 1))),
        loosened,
    ][: count - 1]


@check_same_states.register
def _check_same_states(problem: HiddenProblem, reference: Array, w: Array) -> None:
    (tracks,) = problem.sources
    if not same_states(tracks.occupancy(reference), tracks.occupancy(w)):
        raise FitError(SWAPPED)


@symmetric_variant.register
def _symmetric_variant(problem: HiddenProblem) -> HiddenProblem | None:
    return (
        respecified(problem, by_move=None) if problem.options["by_move"] and problem.can_be_sorted else None
    )
