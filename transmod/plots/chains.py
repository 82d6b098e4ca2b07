"""Plots of a fitted chain's probabilities."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from transmod.arrays import Array
from transmod.checks import check_choice
from transmod.data import columns
from transmod.inference import filtering, scenarios
from transmod.plots.style import colours, panels, state_legend, text, whole_ticks

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

    from transmod.models.results import PanelResults


def plot_transition_matrix(results: "PanelResults", at: Any = None, *, ax: Any = None) -> "Figure":
    """A heat map of ``transition_matrix(at)``. Forbidden moves and unknown rows are blank."""
    matrix, space = results.transition_matrix(at), results.model.space
    n_rows, size = matrix.shape
    figure, (axes,) = panels(ax, size=(min(3.4 + 0.6 * size, 14), min(2.6 + 0.42 * n_rows, 16)))
    permitted = space.permitted[space.histories[space.possible, -1]]
    values = np.where(np.tile(permitted, (n_rows // len(permitted), 1)), matrix.to_numpy(), np.nan)
    image = axes.imshow(values, cmap="Blues", vmin=0, vmax=1, aspect="auto", interpolation="nearest")
    for row, column in np.argwhere(~np.isnan(values)) if n_rows <= 32 and size <= 16 else []:
        value = values[row, column]
        axes.text(
            column,
            row,
            f"{value:.2f}",
            ha="center",
            va="center",
            color="white" if value > 0.6 else "black",
            fontsize="small",
        )
    names = [text(state) for state in matrix.columns]
    slanted: dict[str, Any] = {"rotation": 45, "ha": "right", "rotation_mode": "anchor"}
    axes.set_xticks(range(size), names, fontsize="small", **(slanted if max(map(len, names)) > 7 else {}))
    shown = range(0, n_rows, n_rows // 40 + 1)
    axes.set_yticks(shown, [text(matrix.index[row], 32) for row in shown], fontsize="small")
    axes.set(xlabel="to", ylabel="from")
    figure.colorbar(image, ax=axes, label="probability")
    return figure


def plot_diagram(
    results: "PanelResults", at: Any = None, *, threshold: float = 0.01, ax: Any = None
) -> "Figure":
    """The states on a circle, with an arrow for each move whose probability is at least ``threshold``.

    Each circle holds the probability of staying. For a chain of higher order, the arrows are the moves from a
    state that has lasted the whole history.
    """
    space = results.model.space
    size, histories = len(space), space.histories[space.possible]
    settled = (histories == histories[:, -1:]).all(axis=1)
    matrix = np.full((size, size), np.nan)
    matrix[histories[settled, -1]] = results.transition_matrix(at).to_numpy()[: len(settled)][settled]
    figure, (axes,) = panels(
        ax, size=(7, 2.4) if size <= 2 else (min(5.5 + 0.45 * size, 14), min(3.2 + 0.45 * size, 12))
    )
    places = np.exp(1j * (np.pi - 2 * np.pi * np.arange(size) / size))
    radius, palette = min(0.2, 1.2 / size), colours(size)
    from matplotlib.patches import Circle

    for state, place in enumerate(places):
        axes.add_patch(
            Circle(
                (place.real, place.imag), radius, facecolor="white", edgecolor=palette[state], lw=4, zorder=3
            )
        )
        if not np.isnan(matrix[state, state]):
            axes.text(
                place.real,
                place.imag,
                f"{matrix[state, state]:.2f}",
                ha="center",
                va="center",
                fontsize="small",
                zorder=4,
            )
        outside = place * (1 + 1.3 * radius)
        side = "center" if abs(place.real) < 0.2 else "left" if place.real > 0 else "right"
        level = "center" if abs(place.imag) < 0.2 else "bottom" if place.imag > 0 else "top"
        axes.text(outside.real, outside.imag, text(space.labels[state], 18), ha=side, va=level)
    moves = np.argwhere((np.nan_to_num(matrix) >= max(threshold, 1e-12)) & ~np.eye(size, dtype=bool))
    taken: list[complex] = []
    for origin, to in moves[np.argsort(-matrix[tuple(moves.T)])]:
        _arrow(axes, places[origin], places[to], radius, matrix[origin, to], palette[origin], taken)
    height = 0.5 if size <= 2 else 1.55
    axes.set(xlim=(-2.1, 2.1), ylim=(-height, height), aspect="equal")
    axes.set_axis_off()
    return figure


def _arrow(
    axes: "Axes", origin: complex, to: complex, radius: float, prob: float, colour: Any, taken: list[complex]
) -> None:
    """Keep to the right of the line between the states, and put the number where it is furthest from the
    others."""
    heading = (to - origin) / abs(to - origin)
    tail, head = origin + radius * heading * (1.1 - 0.35j), to - radius * heading * (1.1 + 0.35j)
    style = {"arrowstyle": "-|>", "color": colour, "lw": 0.7 + 4 * prob, "shrinkA": 0, "shrinkB": 0}
    axes.annotate("", (head.real, head.imag), (tail.real, tail.imag), arrowprops=style)
    spots = tail + (head - tail) * np.array([0.35, 0.25, 0.5, 0.15, 0.65, 0.42, 0.75, 0.08])
    gaps = spots[:, None] - np.array(taken)
    room = np.maximum(np.abs(gaps.real) / 0.2, np.abs(gaps.imag) / 0.1).min(axis=1, initial=1.0)
    if room.max() > 0.8:
        taken.append(spot := spots[np.argmax(room)])
        box = {"facecolor": "white", "edgecolor": colour, "boxstyle": "round,pad=0.12", "lw": 0.6}
        axes.text(
            spot.real,
            spot.imag,
            f"{prob:.2f}",
            ha="center",
            va="center",
            fontsize="x-small",
            bbox=box,
            zorder=5,
        )


def _along(
    results: "PanelResults",
    table_at: Callable[..., pd.DataFrame],
    covariate: str | None,
    values: Any,
    at: Any,
) -> tuple[str, Any, pd.DataFrame]:
    """A covariate, a grid of its values, and a table at each of them."""
    model = results.model
    variables = {
        item.column: item for item in scenarios.covariates(model, ["transition"]) if item.kind == "value"
    }
    if not variables:
        raise ValueError("The transitions have no covariate to plot against. Use plot_transition_matrix().")
    covariate = next(iter(variables)) if covariate is None else covariate
    check_choice("covariate", covariate, variables)
    if values is None:
        seen = model.sample.values[variables[covariate]].take(model.sample.moves)
        seen = seen[~columns.is_missing(seen)]
        coded = any(
            code.startswith("C(") and covariate in code for code in model.designs["transition"].factors
        )
        smooth = isinstance(seen, np.ndarray) and not coded
        smooth = smooth and (len(pd.unique(seen[:5000])) > 12 or bool((seen[:5000] % 1).any()))
        values = (
            np.linspace(seen.min(), seen.max(), 25)
            if smooth
            else columns.used_levels(columns.as_levels(seen))
        )
    return covariate, list(values), table_at({**(at or {}), covariate: list(values)})


def _curves(axes: "Axes", x: list[Any], table: Array, name: str) -> None:
    """Lines with bands, or for categories points with bars, from (x, state, column) estimates."""
    numeric, size = not any(isinstance(value, str | bool) for value in x) and len(x) > 2, table.shape[1]
    for state, colour in enumerate(colours(size)):
        estimate, _, lower, upper = table[:, state, :4].T
        if not (estimate > 0).any():
            continue
        if numeric:
            axes.plot(x, estimate, color=colour)
            axes.fill_between(x, lower, upper, color=colour, alpha=0.2, lw=0)
        else:
            places = np.arange(len(x)) + 0.4 * ((state + 0.5) / size - 0.5)
            axes.vlines(places, lower, upper, color=colour)
            axes.plot(places, estimate, "o", color=colour, ms=4)
    if not numeric:
        axes.set_xticks(range(len(x)), [text(value, 12) for value in x], rotation=90 * (len(x) > 4))
        axes.set_xlim(-0.5, len(x) - 0.5)
    axes.set(xlabel=text(name, 40), ylim=(-0.02, 1.02))


def plot_transition_probs(
    results: "PanelResults",
    covariate: str | None = None,
    values: Any = None,
    at: Any = None,
    *,
    ax: Any = None,
) -> "Figure":
    """``transition_probs`` against a covariate with 95% bands, in a panel for each origin that can be left.

    By default the covariate is the first, and ``values`` span the data. ``at`` sets other covariates.
    """
    model, space = results.model, results.model.space
    name, x, table = _along(results, results.transition_probs, covariate, values, at)
    histories = np.flatnonzero(space.possible)
    cube = table.to_numpy().reshape(len(x), len(histories), len(space), -1)
    shown = np.flatnonzero(~space.absorbing[space.histories[histories, -1]] | (len(space) == 1))
    if len(shown) > 36:
        raise ValueError(
            f"The chain has {len(shown)} histories, too many for a panel each. Plot rows of "
            "transition_probs()."
        )
    figure, axes = panels(ax, len(shown), (3.6, 3), columns=3 if len(shown) <= 9 else 6)
    for panel, row in zip(axes, shown, strict=True):
        _curves(panel, x, cube[:, row], name)
        panel.set_title(f"from {text(space.history_label(histories[row]))}", fontsize="medium")
    axes[0].set_ylabel("probability")
    state_legend(max(axes, key=lambda one: round(one.get_position().x1, 3)), model.states, "to")
    return figure


def plot_stationary(
    results: "PanelResults",
    covariate: str | None = None,
    values: Any = None,
    at: Any = None,
    *,
    ax: Any = None,
) -> "Figure":
    """``stationary`` against a covariate with 95% bands. The arguments are those of
    ``plot_transition_probs``."""
    name, x, table = _along(results, results.stationary, covariate, values, at)
    figure, (axes,) = panels(ax)
    _curves(axes, x, table.to_numpy().reshape(len(x), len(results.model.space), -1), name)
    axes.set_ylabel("stationary probability")
    state_legend(axes, results.model.states)
    return figure


def _steps_since_start(model: Any) -> Array:
    """Each panel row's steps after its group's first known history. Negative if it has none, or comes before
    it."""
    panel, firsts = model.sample.panel, model.averaged_rows("first")
    begins = np.full(len(panel.labels), np.iinfo(np.int64).max // 2)
    begins[panel.group[firsts]] = panel.step[firsts]
    return np.asarray(panel.step - begins[panel.group])


def observed_occupancy(results: "PanelResults", horizon: int) -> Array:
    """(step, state) shares from step 0: Aalen-Johansen estimates, or for hidden states mean smoothed
    probabilities."""
    model: Any = results.model
    panel, size, since = model.sample.panel, len(model.space), _steps_since_start(model)
    weights = model.sample.weights.group[panel.group] * ((since >= 0) & (since <= horizon))
    since = since.clip(0, horizon)
    if model.is_hidden:
        probs = np.nan_to_num(filtering.state_probs(model, results.estimate.point, "smoothed"))
        sums = np.column_stack([np.bincount(since, weights * column, horizon + 1) for column in probs.T])
        return np.asarray(sums / np.where(sums.any(axis=1), sums.sum(axis=1), np.nan)[:, None])
    codes, before = np.where(model.rows.codes < size, model.rows.codes, -1), panel.earlier(1)
    rows = np.flatnonzero((codes >= 0) & (before >= 0) & (codes[before] >= 0))
    counts = np.zeros((horizon + 1, size, size))
    np.add.at(counts, (since[rows], codes[before[rows]], codes[rows]), weights[rows])
    counts += np.eye(size) * ~counts.any(axis=2, keepdims=True)  # With nobody at risk, nobody moves.
    firsts = model.averaged_rows("first")
    laws = [np.bincount(codes[firsts], weights[firsts], size) / weights[firsts].sum()]
    for table in counts[1:]:
        laws.append(laws[-1] @ (table / table.sum(axis=1, keepdims=True)))
    return np.array(laws)


def _follow_up(model: Any) -> int:
    """The steps that a tenth of the groups reach, and for a chain in time that stay within the data's
    times."""
    panel, since = model.sample.panel, _steps_since_start(model)
    lengths = since[panel.starts[1:] - 1]
    horizon = np.quantile(lengths[lengths >= 0], 0.9)
    if scenarios.timed(model, scenarios.covariates(model, ["transition"])):
        places = panel.clock.origins[panel.group] / panel.clock.rule["size"] + panel.step
        in_rows = panel.clock.rule["unit"] == "row"
        horizon = min(
            horizon,
            lengths[lengths >= 0].min() if in_rows else round(places.max() - places[since == 0].max()),
        )
    return int(np.clip(horizon, 1, 100))


def plot_occupancy(results: "PanelResults", horizon: int | None = None, *, ax: Any = None) -> "Figure":
    """The fitted ``occupancy`` with 95% bands, and as points what was observed, by steps since each group's
    start.

    The points are Aalen-Johansen estimates, which allow for dropout, or for hidden states the mean smoothed
    probabilities. By default ``horizon`` is the follow-up that a tenth of the groups reach, up to 100.
    """
    model = results.model
    horizon = _follow_up(model) if horizon is None else horizon
    fitted, observed = (
        results.occupancy(horizon).to_numpy().reshape(horizon, len(model.space), -1),
        observed_occupancy(results, horizon),
    )
    figure, (axes,) = panels(ax)
    steps = np.arange(horizon + 1)
    for state, colour in enumerate(colours(len(model.space))):
        axes.plot(steps[1:], fitted[:, state, 0], color=colour, marker="_" if horizon == 1 else None, ms=20)
        axes.fill_between(steps[1:], fitted[:, state, 2], fitted[:, state, 3], color=colour, alpha=0.2, lw=0)
        axes.plot(steps, observed[:, state], "o", color=colour, ms=4 if horizon < 40 else 2)
    axes.set(
        xlabel="steps since the start", ylabel="share: observed (points), fitted (lines)", ylim=(0, None)
    )
    whole_ticks(axes)
    state_legend(axes, model.states)
    return figure
