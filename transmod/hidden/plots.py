"""Plots that only a hidden chain has."""

from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from transmod.components.states import as_list
from transmod.core.fit import Fit
from transmod.hidden.densities import find_response, histogram, state_densities
from transmod.plots.sequences import PIXELS
from transmod.plots.style import colours, panels, state_legend, text, whole_ticks
from transmod.quantities.empirical import likeliest_states

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def plot_decoded(fit: Fit, groups: Any = None, response: str | None = None, *, ax: Any = None) -> "Figure":
    """A response over time, coloured by the decoded state, in a panel for each of some groups."""
    panel = fit.problem.sample.panel
    n_panels = 4 if ax is None else np.size(ax)
    wanted = list(panel.labels[:n_panels]) if groups is None else as_list(groups)
    if unknown := [group for group in wanted if group not in panel.labels]:
        raise ValueError(f"There is no {panel.labels.name} {unknown[0]!r} in the data.")
    (found, number, y), states = (
        find_response(fit.problem, response),
        likeliest_states(fit.problem, fit.estimate.point),
    )
    figure, axes = panels(ax, len(wanted), (8, 1.9 if len(wanted) > 1 else 3.4), columns=1)
    times = pd.Index(panel.times())
    plottable = times.dtype.kind in "iufM"
    for one, group in zip(axes, wanted, strict=True):
        rows = np.arange(*panel.starts[panel.labels.get_loc(group) + np.arange(2)])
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
