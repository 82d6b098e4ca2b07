"""Plots that only a hidden chain has."""

from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from transmod.components.states import as_list
from transmod.core.fit import Fit
from transmod.data.columns import column_names
from transmod.data.movement import next_rows, positions
from transmod.data.panel import Panel
from transmod.hidden.densities import find_response, histogram, state_densities
from transmod.plots.sequences import PIXELS
from transmod.plots.style import colours, panels, rightmost, state_legend, text, whole_ticks
from transmod.quantities.empirical import likeliest_states
from transmod.support.arrays import Array
from transmod.support.checks import nearest

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_DEFAULT_GROUPS = 4
_NO_STATE = "0.75"
"""The grey of what has no decoded state."""


def _wanted_groups(panel: Panel, groups: Any, ax: Any) -> list[Any]:
    n_panels = _DEFAULT_GROUPS if ax is None else np.size(ax)
    wanted = list(panel.labels[:n_panels]) if groups is None else as_list(groups)
    if unknown := [group for group in wanted if group not in panel.labels]:
        raise ValueError(f"There is no {panel.labels.name} {unknown[0]!r} in the data.")
    return wanted


def _rows_of(panel: Panel, group: Any) -> Array:
    return np.arange(*panel.starts[panel.labels.get_loc(group) + np.arange(2)])


def plot_decoded(fit: Fit, groups: Any = None, response: str | None = None, *, ax: Any = None) -> "Figure":
    """A response over time, coloured by the decoded state, in a panel for each of some groups."""
    panel = fit.problem.sample.panel
    wanted = _wanted_groups(panel, groups, ax)
    (found, number, y), states = (
        find_response(fit.problem, response),
        likeliest_states(fit.problem, fit.estimate.point),
    )
    figure, axes = panels(ax, len(wanted), (8, 1.9 if len(wanted) > 1 else 3.4), columns=1)
    times = pd.Index(panel.times())
    plottable = times.dtype.kind in "iufM"
    for one, group in zip(axes, wanted, strict=True):
        rows = _rows_of(panel, group)
        rows = rows[:: len(rows) // (10 * PIXELS) + 1]
        x = times[rows] if plottable else panel.step[rows]
        one.plot(x, y[rows], color="0.75", lw=0.6)
        for state, colour in enumerate(colours(len(fit.problem.space))):
            one.plot(
                x[states[rows] == state],
                y[rows][states[rows] == state],
                "o",
                color=colour,
                ms=3.5 if len(rows) < 500 else 1.5,
            )
        one.set_ylabel(text(found.names[number], 16))
        if found.categories:
            one.set_yticks(range(len(found.categories)), [text(label, 16) for label in found.categories])
        if panel.groups is not None:
            one.set_title(text(f"{panel.groups} {group}", 80), loc="left", fontsize="small")
    axes[-1].set_xlabel(text(panel.time if plottable and panel.time else "step"))
    state_legend(axes[0], fit.problem.states)
    return figure


def plot_track(fit: Fit, groups: Any, x: str, y: str, *, ax: Any = None) -> "Figure":
    """A map of each of some groups, with each segment coloured by the state of the row that starts it."""
    panel = fit.problem.sample.panel
    for name in (x, y):
        if name not in column_names(panel.frame):
            raise ValueError(
                f"The fitted data have no column {name!r}. {nearest(name, column_names(panel.frame))} A "
                "saved fit keeps only the columns that the model reads, so draw the map before saving, or "
                "fit again."
            )
    wanted, places, following = _wanted_groups(panel, groups, ax), positions(panel, x, y), next_rows(panel)
    states = likeliest_states(fit.problem, fit.estimate.point)
    figure, axes = panels(ax, len(wanted), (4.4, 4), columns=2)
    palette = [*colours(len(fit.problem.space)), _NO_STATE]
    for one, group in zip(axes, wanted, strict=True):
        rows = _rows_of(panel, group)
        rows = rows[~np.isnan(places[rows])]
        # The dots show the fixes that a gap leaves without a segment.
        one.plot(places[rows].real, places[rows].imag, ".", color=_NO_STATE, ms=2, zorder=1)
        rows = rows[np.isin(following[rows], rows)]
        _segments(one, places[rows], places[following[rows]], [palette[state] for state in states[rows]])
        one.set(xlabel=text(x, 40), ylabel=text(y, 40))
        one.set_aspect("equal", adjustable="datalim")
        if panel.groups is not None:
            one.set_title(text(f"{panel.groups} {group}", 40), loc="left", fontsize="small")
    state_legend(rightmost(axes), fit.problem.states)
    return figure


def _segments(axes: "Axes", tails: Array, heads: Array, palette: list[Any]) -> None:
    from matplotlib.collections import LineCollection

    ends = np.column_stack([tails, heads])
    axes.add_collection(LineCollection(list(np.dstack([ends.real, ends.imag])), colors=palette, lw=1.3))


def plot_densities(fit: Fit, response: str | None = None, *, ax: Any = None) -> "Figure":
    """A response's histogram, with each state's fitted share of the density and, dashed, their sum."""
    found, number, _ = find_response(fit.problem, response)
    (heights, edges), table = histogram(fit.problem, response), state_densities(fit, response)
    figure, (axes,) = panels(ax)
    axes.stairs(heights, edges, fill=True, color="0.85")
    middles = np.arange(len(table)) if found.categories else table.index
    densities, marker = table.to_numpy().T, "." if found.family.discrete else None
    for density, colour in zip(densities, colours(len(densities)), strict=True):
        axes.plot(middles, density, color=colour, marker=marker)
    axes.plot(middles, densities.sum(axis=0), "k--", lw=1)
    axes.set(xlabel=text(found.names[number], 40), ylabel="density", ylim=(0, 1.35 * heights.max()))
    if found.categories:
        axes.set_xticks(range(len(found.categories)), [text(label, 12) for label in found.categories])
    elif found.family.discrete:
        whole_ticks(axes)
    state_legend(axes, fit.problem.states)
    return figure
