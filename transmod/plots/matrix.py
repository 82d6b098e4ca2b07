"""Plots of one transition matrix."""

from typing import TYPE_CHECKING, Any

import numpy as np

from transmod.core.fit import Fit
from transmod.plots.style import colours, panels, text
from transmod.quantities.matrices import transition_matrix

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_LEAST_MOVE = 1e-12
"""A smaller probability is a zero but for rounding, so its move is neither drawn nor counted as hidden."""


def plot_transition_matrix(fit: Fit, at: Any = None, *, ax: Any = None) -> "Figure":
    """A heat map of ``transition_matrix(at)``."""
    matrix, space = transition_matrix(fit, at), fit.problem.space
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


def plot_diagram(fit: Fit, at: Any = None, *, threshold: float = 0.01, ax: Any = None) -> "Figure":
    """The states on a circle, with an arrow for each move whose probability is at least ``threshold``."""
    space = fit.problem.space
    size, histories = len(space), space.histories[space.possible]
    settled = (histories == histories[:, -1:]).all(axis=1)
    matrix = np.full((size, size), np.nan)
    matrix[histories[settled, -1]] = transition_matrix(fit, at).to_numpy()[: len(settled)][settled]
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
        side = _alignment(place.real, "left", "right")
        level = _alignment(place.imag, "bottom", "top")
        axes.text(outside.real, outside.imag, text(space.labels[state], 18), ha=side, va=level)
    possible = (np.nan_to_num(matrix) >= _LEAST_MOVE) & ~np.eye(size, dtype=bool)
    moves = np.argwhere(possible & (matrix >= threshold))
    _note_hidden(axes, int(possible.sum()) - len(moves), threshold)
    taken: list[complex] = []
    for origin, to in moves[np.argsort(-matrix[tuple(moves.T)])]:
        _arrow(axes, places[origin], places[to], radius, matrix[origin, to], palette[origin], taken)
    height = 0.5 if size <= 2 else 1.55
    axes.set(xlim=(-2.1, 2.1), ylim=(-height, height), aspect="equal")
    axes.set_axis_off()
    return figure


def _note_hidden(axes: "Axes", count: int, threshold: float) -> None:
    """Without this note, a missing arrow would read as a move that cannot happen."""
    if count:
        note = f"Not drawn: {count} {'move' if count == 1 else 'moves'} with probability under {threshold:g}"
        axes.text(
            0.5, 0, note, transform=axes.transAxes, ha="center", va="top", fontsize="small", color="0.3"
        )


def _alignment(coordinate: float, if_positive: str, if_negative: str) -> str:
    """How a label at some place on the unit circle is aligned to stay outside it."""
    if abs(coordinate) < 0.2:
        return "center"
    return if_positive if coordinate > 0 else if_negative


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
