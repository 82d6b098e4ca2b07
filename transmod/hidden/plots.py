"""Plots that only a hidden chain has."""

from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from transmod.components.responses import Response
from transmod.components.states import as_list
from transmod.core.fit import Fit
from transmod.data.columns import column_names
from transmod.data.movement import next_rows, positions
from transmod.data.panel import Panel
from transmod.hidden.densities import find_response, histogram, state_densities
from transmod.hidden.emissions import emission_params, natural_parameters
from transmod.plots.sequences import PIXELS
from transmod.plots.style import colours, panels, rightmost, state_legend, text, whole_ticks
from transmod.quantities import scenarios
from transmod.quantities.empirical import likeliest_states
from transmod.quantities.uncertainty import Answer, Intervals, OfParams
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


def plot_profiles(fit: Fit, at: Any = None, *, ax: Any = None) -> "Figure":
    """What each state expects of each response with 95% intervals, in a panel for each response."""
    if any(np.ndim(value) for value in scenarios.read_setting(at).values()):
        raise ValueError("plot_profiles takes one value for each covariate in at. Draw a figure for each.")
    profiles = [item for response in fit.problem.responses for item in _profiles(fit, response, at)]
    figure, axes = panels(ax, len(profiles), (3.2, 3), columns=4)
    for one, (response, name, table) in zip(axes, profiles, strict=True):
        _draw_profile(
            one, table, response.categories if response.family.nominal else None, fit.problem.states
        )
        one.set_title(text(name, 30), fontsize="medium")
        one.set_ylabel(_profile_label(response))
        if _range(response) == (0, 1):
            one.set_ylim(-0.02, 1.02)
    state_legend(rightmost(axes), fit.problem.states)
    return figure


def _profiles(fit: Fit, response: Response, at: Any) -> list[tuple[Response, str, Array]]:
    """For each column of a response, its name and a (category or 1, state, column) table of estimates."""
    if response.family.circular:
        table = emission_params(fit, at, intervals=Intervals()).loc[response.located[0]]
    else:
        table = scenarios.answer_at(fit, partial(_expected, fit, response), at, None, Intervals())
    blocks = table.to_numpy().reshape(len(response.names), -1, len(fit.problem.space), 4)
    return [(response, name, block) for name, block in zip(response.names, blocks, strict=True)]


def _expected(fit: Fit, response: Response, at: scenarios.At) -> Answer:
    """The mean or the category probabilities in each state, averaged over the rows and the random effects.

    The mean is found row by row, since that of a zero-inflated response is a product of two parameters.
    """
    problem, family, parts = fit.problem, response.family, list(response.designs)
    rows = scenarios.population(problem, scenarios.covariates(problem, parts), at, response.name)
    nodes, weights = scenarios.prior_nodes(problem, parts)

    def prepare(some: scenarios.Population) -> OfParams:
        natural = natural_parameters(fit, response, some.values, len(some), nodes)

        def of_params(params: Array) -> Array:
            found = natural(params) if family.nominal else np.asarray(family.mean(*natural(params)))
            return np.moveaxis(found.reshape(-1, *found.shape[-2:]), 0, -1)

        return of_params

    value, function = scenarios.average(fit, rows, weights, prepare, len(parts) * len(problem.space))
    return Answer(pd.RangeIndex(len(value)), value, function, *_range(response))


def _range(response: Response) -> tuple[float, float]:
    """The mean of a count of successes is that of one trial."""
    return (0, 1) if response.family.trials is not None else response.family.mean_range


def _profile_label(response: Response) -> str:
    family = response.family
    if family.nominal:
        return "probability"
    if family.binary:
        return text(f"probability of {response.categories[1] if response.categories else 1}", 30)
    if family.trials is not None:
        return "expected proportion"
    return "mean direction" if family.circular else "expected value"


def _draw_profile(axes: "Axes", table: Array, categories: list[Any] | None, states: Sequence[Any]) -> None:
    """The states side by side: within each category, or else along the whole axis."""
    size = len(states)
    for state, colour in enumerate(colours(size)):
        estimate, _, lower, upper = table[:, state].T
        places = [state] if categories is None else np.arange(len(table)) + 0.6 * ((state + 0.5) / size - 0.5)
        axes.vlines(places, lower, upper, color=colour)
        axes.plot(places, estimate, "o", color=colour, ms=5)
    labels = states if categories is None else categories
    axes.set_xticks(
        range(len(labels)), [text(label, 12) for label in labels], rotation=90 * (len(labels) > 6)
    )
    axes.set(xlim=(-0.5, len(labels) - 0.5), xlabel="state" if categories is None else "category")
