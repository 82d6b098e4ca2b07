"""Starting values and the search for a hidden model's maximum."""

from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from transmod.arrays import Array
from transmod.checks import check_options
from transmod.components.natural import FLOOR, initial_logits, transition_rows
from transmod.errors import FitError
from transmod.estimation.basis import independent_columns
from transmod.estimation.coordinates import Coordinates
from transmod.estimation.optimise import Optimum
from transmod.estimation.search import Degenerate, Search, Swapped
from transmod.estimation.starts import Starts
from transmod.models.fitting import SWAPPED, Settings

if TYPE_CHECKING:
    from transmod.models.hmm import HMMPooled


def _chain_coefficients(model: "HMMPooled", w: Array, matrix: Array | None, first: Array | None) -> None:
    """Write a (history or state, destination) matrix and first-state log odds into ``w``."""
    if matrix is not None:
        logs, (history, to) = np.log(np.maximum(matrix, FLOOR)), model.moves.T
        at = history % len(matrix)
        w[model.columns["transition"]] = (logs[at, to] - logs[at, model.references[history]])[:, None]
    if first is not None and "initial" in model.designs:
        w[model.columns["initial"]] = first[:, None]


def starts(model: "HMMPooled", coordinates: Coordinates, rng: Any = None) -> Starts:
    rng = np.random.default_rng(0 if rng is None else rng)
    labelled = model.is_labelled or coordinates.constraints is not None
    return Starts(
        model.likelihood, coordinates, partial(_chain_coefficients, model), labelled, model.order == 0, rng
    )


def natural_start(model: "HMMPooled", given: dict[str, Any], exact: bool) -> Array:
    names = [name for response in model.responses for name in response.designs]
    check_options(
        given,
        ["transition", *(["initial"] if "initial" in model.designs else []), *names, *model.layout.names],
    )
    w = (
        np.zeros(model.n_working)
        if set(names) <= set(given)
        else model.coordinates.w(starts(model, model.coordinates).draw(0))
    )
    matrix = np.full((model.k_states,) * 2, 0.1 / model.k_states) + 0.9 * np.eye(model.k_states) * (
        model.order > 0
    )
    if "transition" in given:
        rows = (
            np.tile(given["transition"], (model.k_states, 1))
            if np.ndim(given["transition"]) == 1
            else given["transition"]
        )
        matrix = transition_rows(model.space, rows)
        if model.order == 0 and np.ptp(matrix, axis=0).max() > 1e-9:
            raise ValueError("A mixture (order=0) needs the same 'transition' probabilities in every row.")
    first = (
        initial_logits(given["initial"], model.k_states)
        if "initial" in given
        else np.zeros(model.k_states - 1)
    )
    _chain_coefficients(model, w, matrix if exact else np.maximum(matrix, 1e-6), first)
    for response in model.responses:
        if set(response.designs) & set(given):
            current = [w[model.columns[name]].mean(axis=1) + model.centre(name) for name in response.designs]
            for name, eta in zip(response.designs, response.linked(given, current), strict=True):
                if name in given:
                    w[model.columns[name]] = (eta - model.centre(name))[:, None]
    offsets = model.working_map[2] + model.by_part(model.centre)
    w = w + offsets * model.by_part(lambda part: part in given)
    if exact and not np.allclose(
        model.coordinates.w(model.coordinates.z(w))[model.by_part(lambda part: part in given)],
        w[model.by_part(lambda part: part in given)],
        atol=1e-6,
    ):
        raise ValueError(
            "The model cannot take those values: a shared parameter differs by state, or a formula has no "
            "intercept."
        )
    return np.asarray(w)


def _check_not_collinear(names: list[str], seen: Array) -> None:
    complete = seen[:, ~np.isnan(seen).any(axis=0)]
    if len(names) > 1 and complete.shape[1] > len(names):
        independent = independent_columns((complete - complete.mean(axis=1, keepdims=True)).T, tolerance=1e-7)
        if lost := [name for number, name in enumerate(names) if number not in independent]:
            raise FitError(
                f"The response {lost[0]!r} is a linear function of the others, so they have no joint "
                "density. Leave it out."
            )


def maximise(
    model: "HMMPooled", coordinates: Coordinates, start: Array | None, settings: Settings
) -> tuple[Optimum, dict[str, Any]]:
    if settings.penalty is not None:
        raise ValueError("penalty='firth' is for MarkovLogit.")
    for response, y, observed in zip(model.responses, model.rows.y, model.rows.observed, strict=True):
        seen = np.atleast_2d(y)[: len(response.codes), observed]
        if (np.fmax.reduce(seen, axis=1) == np.fmin.reduce(seen, axis=1)).any() and (
            model.k_states > 1 or not response.family.discrete
        ):
            raise FitError(
                f"The response {response.name!r} has only one value, so it cannot tell states apart. Leave "
                "it out."
            )
        _check_not_collinear(response.names, seen)
    search = Search(
        starts(model, coordinates, settings.rng),
        model.windows,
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
            raise model.impossible(
                coordinates.w(search.starts.draw(0) if start is None else coordinates.z(start))
            ) from None
        where = f", at {model.sample.panel.describe(failure.row)}" if failure.row >= 0 else ""
        raise FitError(
            f"No start of {search.n_tried} reached a proper maximum with {model.k_states} states: "
            f"{failure}{where}. Use fewer states or more starts, share the sd between states, or choose a "
            "family that allows for ties or outliers, such as student_t or a zero-inflated one."
        ) from None
    return optimum, {
        "n_starts": search.n_tried,
        "n_reached": search.n_reached,
        "n_collapsed": search.n_collapsed,
    }


def other_starts(model: "HMMPooled", w: Array, settings: Settings) -> list[Array]:
    if (
        not any(design.formula.random for response in model.responses for design in response.designs.values())
        or model.k_states == 1
    ):
        return []
    # Without random effects the states may have been spent on the differences between groups.
    loosened = w.copy()
    _chain_coefficients(model, loosened, 1 + 3 * np.eye(model.k_states), np.zeros(model.k_states - 1))
    drawn, count = starts(model, model.coordinates, settings.rng), settings.n_starts or 4 * model.k_states - 2
    return [
        *(model.coordinates.w(drawn.within_groups(number)) for number in range(max(count - 2, 1))),
        loosened,
    ][: count - 1]
