"""Plots of a fitted chain's probabilities."""

from collections.abc import Callable
from itertools import cycle, product
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from transmod.arrays import Array
from transmod.checks import check_choice
from transmod.data import columns
from transmod.errors import NoAnswerError
from transmod.inference import scenarios
from transmod.inference.empirical import observed_occupancy, steps_since_start
from transmod.inference.horizon import check_horizon, occupied
from transmod.inference.routes import Route, changing
from transmod.plots.style import colours, panels, state_legend, text, whole_ticks

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

    from transmod.models.results import PanelResults

_STYLES = [
    ("-", "o"),
    ("--", "s"),
    (":", "^"),
    ("-.", "D"),
    ((0, (8, 2)), "v"),
    ((0, (3, 1, 1, 1, 1, 1)), "P"),
]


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


def _is_smooth(model: Any, name: str, seen: Any) -> bool:
    coded = any(code.startswith("C(") and name in code for code in model.designs["transition"].factors)
    return isinstance(seen, np.ndarray) and not coded


def _seen(model: Any, variable: Any) -> Any:
    seen = model.sample.values[variable].take(model.sample.moves)
    return seen[~columns.is_missing(seen)]


def _grid(model: Any, covariate: str | None, values: Any) -> tuple[str, list[Any]]:
    """A covariate and its values, by default the first and its range in the data."""
    variables = {
        item.column: item for item in scenarios.covariates(model, ["transition"]) if item.kind == "value"
    }
    if not variables:
        raise NoAnswerError(
            "The transitions have no covariate to plot against. Use plot_transition_matrix()."
        )
    covariate = next(iter(variables)) if covariate is None else covariate
    check_choice("covariate", covariate, variables)
    if values is None:
        seen = _seen(model, variables[covariate])
        smooth = _is_smooth(model, covariate, seen)
        smooth = smooth and (len(pd.unique(seen[:5000])) > 12 or bool((seen[:5000] % 1).any()))
        values = (
            np.linspace(seen.min(), seen.max(), 25)
            if smooth
            else columns.used_levels(columns.as_levels(seen))
        )
    return covariate, list(values)


def _tables_along(
    table_at: Callable[..., pd.DataFrame], covariate: str, x: list[Any], at: scenarios.At
) -> dict[str, Array]:
    """An (x, cell, column) table for each combination of the values that ``at`` lists, by its label."""
    listed = {key: list(value) for key, value in at.items() if np.ndim(value) and key != covariate}
    settings = [dict(zip(listed, values, strict=True)) for values in product(*listed.values())]
    return {
        ", ".join(f"{key} = {value}" for key, value in setting.items()): (
            table_at({**at, **setting, covariate: x}).to_numpy().reshape(len(x), -1, 4)
        )
        for setting in settings
    }


def _curves(axes: "Axes", x: list[Any], tables: dict[str, Array], name: str) -> None:
    """Lines with bands, or for categories points with bars, from each setting's (x, state, column)
    estimates."""
    numeric = not any(isinstance(value, str | bool) for value in x) and len(x) > 2
    for number, (table, (dashes, marker)) in enumerate(zip(tables.values(), cycle(_STYLES))):
        size = table.shape[1]
        for state, colour in enumerate(colours(size)):
            estimate, _, lower, upper = table[:, state].T
            if not (estimate > 0).any():
                continue
            if numeric:
                axes.plot(x, estimate, color=colour, ls=dashes)
                axes.fill_between(x, lower, upper, color=colour, alpha=0.2 / len(tables), lw=0)
            else:
                places = np.arange(len(x)) + 0.4 * ((state + (number + 0.5) / len(tables)) / size - 0.5)
                axes.vlines(places, lower, upper, color=colour)
                axes.plot(places, estimate, marker, color=colour, ms=4)
    if not numeric:
        axes.set_xticks(range(len(x)), [text(value, 12) for value in x], rotation=90 * (len(x) > 4))
        axes.set_xlim(-0.5, len(x) - 0.5)
    axes.set(xlabel=text(name, 40), ylim=(-0.02, 1.02))


def _settings_legend(axes: "Axes", labels: list[str]) -> None:
    if len(labels) > 1:
        from matplotlib.legend import Legend
        from matplotlib.lines import Line2D

        keys = [
            Line2D([], [], color="0.3", ls=dashes, marker=marker, ms=4)
            for _, (dashes, marker) in zip(labels, cycle(_STYLES))
        ]
        names = [f" {text(label)}" for label in labels]
        axes.add_artist(
            Legend(
                axes,
                keys,
                names,
                loc="lower left",
                bbox_to_anchor=(1.01, 0),
                frameon=False,
                fontsize="small",
                handlelength=3.5,
            )
        ).set_clip_on(False)


def plot_transition_probs(
    results: "PanelResults",
    covariate: str | None = None,
    values: Any = None,
    at: Any = None,
    *,
    ax: Any = None,
) -> "Figure":
    """``transition_probs`` against a covariate with 95% bands, in a panel for each origin that can be left.

    By default the covariate is the first, and ``values`` span the data. ``at`` sets other covariates, and a
    list in it gives a curve for each value.
    """
    model, space = results.model, results.model.space
    name, x = _grid(model, covariate, values)
    tables = _tables_along(results.transition_probs, name, x, scenarios.read_setting(at))
    histories = np.flatnonzero(space.possible)
    shown = np.flatnonzero(~space.absorbing[space.histories[histories, -1]] | (len(space) == 1))
    if len(shown) > 36:
        raise ValueError(
            f"The chain has {len(shown)} histories, too many for a panel each. Plot rows of "
            "transition_probs()."
        )
    figure, axes = panels(ax, len(shown), (3.6, 3), columns=3 if len(shown) <= 9 else 6)
    for panel, row in zip(axes, shown, strict=True):
        cells = slice(row * len(space), (row + 1) * len(space))
        _curves(panel, x, {label: table[:, cells] for label, table in tables.items()}, name)
        panel.set_title(f"from {text(space.history_label(histories[row]))}", fontsize="medium")
    axes[0].set_ylabel("probability")
    rightmost = max(axes, key=lambda one: round(one.get_position().x1, 3))
    state_legend(rightmost, model.states, "to")
    _settings_legend(rightmost, list(tables))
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
    ``plot_transition_probs``.

    Other covariates that change within groups are held at their means, or categories at their commonest
    level, as the title says.
    """
    model, given = results.model, scenarios.read_setting(at)
    name, x = _grid(model, covariate, values)
    held = {}
    for item in changing(model):
        if scenarios.key_for(item, {**given, name: x}) is None:
            seen = _seen(model, item)
            held[item.column] = (
                seen.mean() if _is_smooth(model, item.column, seen) else pd.Series(seen).mode()[0]
            )
    tables = _tables_along(results.stationary, name, x, {**held, **given})
    figure, (axes,) = panels(ax)
    _curves(axes, x, tables, name)
    axes.set_ylabel("stationary probability")
    if held:
        listed = (
            f"{key} = {value:.4g} (its mean)" if isinstance(value, float) else f"{key} = {value}"
            for key, value in held.items()
        )
        axes.set_title(text(f"Held at {', '.join(listed)}", 70), fontsize="small")
    state_legend(axes, model.states)
    _settings_legend(axes, list(tables))
    return figure


def _follow_up(model: Any) -> int:
    """The steps that a tenth of the groups reach, and for a chain in time that stay within the data's
    times."""
    panel, since = model.sample.panel, steps_since_start(model)
    lengths = since[panel.starts[1:] - 1]
    horizon = np.quantile(lengths[lengths >= 0], 0.9)
    if any(item.column == model.options["time"] for item in changing(model)):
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

    The points allow for dropout. They are Aalen-Johansen estimates. With missed visits or hidden states they
    are Kaplan-Meier estimates for the absorbing states, with the survivors shared out as those seen at that
    step. Where a group has no row, it keeps its last covariates. By default ``horizon`` is the follow-up that
    a tenth of the groups reach, up to 100.
    """
    model = results.model
    horizon = _follow_up(model) if horizon is None else check_horizon("horizon", horizon)
    observed, (figure, (axes,)) = observed_occupancy(results, horizon), panels(ax)
    try:
        table = scenarios.answer_at(
            results,
            lambda _: occupied(results, Route(model, {}, {}, fill_in=True), horizon, None),
            None,
            None,
            {},
        )
        fitted = table.to_numpy().reshape(horizon, len(model.space), -1)
    except NoAnswerError as error:
        fitted = np.full((horizon, len(model.space), 4), np.nan)
        axes.set_title(text(f"No fitted lines. {error}", 80), fontsize="x-small")
    steps = np.arange(horizon + 1)
    for state, colour in enumerate(colours(len(model.space))):
        axes.plot(steps[1:], fitted[:, state, 0], color=colour, marker="_" if horizon == 1 else None, ms=20)
        axes.fill_between(steps[1:], fitted[:, state, 2], fitted[:, state, 3], color=colour, alpha=0.2, lw=0)
        seen = ~np.isnan(observed[:, state])
        axes.plot(steps[seen], observed[seen, state], "o", color=colour, ms=4 if horizon < 40 else 2)
    axes.set(
        xlabel="steps since the start", ylabel="share: observed (points), fitted (lines)", ylim=(0, None)
    )
    whole_ticks(axes)
    state_legend(axes, model.states)
    return figure
