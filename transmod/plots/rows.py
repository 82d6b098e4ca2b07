"""Plots of the data, coloured by state."""

from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from transmod.arrays import Array
from transmod.checks import check_choice
from transmod.components.responses import Response, response_column
from transmod.components.states import as_list
from transmod.data.design import subset
from transmod.families import Binomial
from transmod.families.circular import wrap
from transmod.inference import effects, filtering, scenarios
from transmod.plots.style import colours, panels, state_legend, text, whole_ticks

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from transmod.models.hidden_results import HMMPooledResults
    from transmod.models.results import PanelResults

_PIXELS = 2_000


def _states(results: Any) -> Array:
    """Each panel row's observed or decoded state, or -1."""
    model = results.model
    if model.is_hidden:
        return np.asarray(
            np.append(results.decode().to_numpy(int, na_value=-1), -1)[model.sample.panel.source]
        )
    return np.where(model.rows.codes < len(model.space), model.rows.codes, -1)


def plot_sequences(results: "PanelResults", *, sort: bool = True, ax: Any = None) -> "Figure":
    """A sequence index plot: a line of observed or decoded states for each group, sorted by its first states.

    Of more than 2,000 groups or steps, an evenly spaced 2,000 are drawn.
    """
    sample, size = results.model.sample, len(results.model.space)
    panel, states = sample.panel, _states(results)
    figure, (axes,) = panels(ax)
    n_steps, cumulative = int(panel.step.max()) + 1, np.cumsum(sample.weights.frequency)
    n_lines = int(np.clip(round(cumulative[-1]), 1, _PIXELS))
    groups = np.searchsorted(cumulative, (np.arange(n_lines) + 0.5) * cumulative[-1] / n_lines)
    steps = np.linspace(0, n_steps - 1, min(n_steps, _PIXELS)).round().astype(np.int64)
    wanted = (panel.position - panel.step)[panel.starts[groups], None] + steps
    rows = np.minimum(np.searchsorted(panel.position, wanted), panel.starts[groups + 1, None] - 1)
    table = np.where(panel.position[rows] == wanted, states[rows], -1)
    table = table[np.lexsort((table[:, :50] % (size + 1)).T[::-1])] if sort else table
    from matplotlib.colors import to_rgba_array

    image = to_rgba_array([*colours(size), "white"])[table]
    axes.imshow(
        image, aspect="auto", interpolation="nearest", extent=(-0.5, n_steps - 0.5, cumulative[-1], 0)
    )
    axes.set(
        xlabel="steps since the first row", ylabel=f"groups ({text(panel.groups)})" if panel.groups else ""
    )
    axes.locator_params(integer=True)
    state_legend(axes, results.model.states)
    return figure


def _response(model: Any, name: str | None) -> tuple[Response, int, Array]:
    """A response, which of its columns is meant, and that column at every panel row."""
    known = {
        own: (response, number) for response in model.responses for number, own in enumerate(response.names)
    }
    name = next(iter(known)) if name is None else name
    check_choice("response", name, known)
    response, number = known[name]
    code = response.codes[number]
    return response, number, response.numbers(code, response_column(model.sample.values, code))


def plot_decoded(
    results: "HMMPooledResults", groups: Any = None, response: str | None = None, *, ax: Any = None
) -> "Figure":
    """A response over time, coloured by the decoded state, in a panel for each of some groups.

    By default the groups are the first four, or with one ``ax`` the first, and the response is the first.
    """
    panel = results.model.sample.panel
    wanted = list(panel.labels[: 4 if ax is None else np.size(ax)]) if groups is None else as_list(groups)
    if unknown := [group for group in wanted if group not in panel.labels]:
        raise ValueError(f"There is no {panel.labels.name} {unknown[0]!r} in the data.")
    (found, number, y), states = _response(results.model, response), _states(results)
    figure, axes = panels(ax, len(wanted), (8, 1.9 if len(wanted) > 1 else 3.4), columns=1)
    times = pd.Index(panel.times())
    plottable = times.dtype.kind in "iufM"
    for one, group in zip(axes, wanted, strict=True):
        rows = np.arange(*panel.starts[panel.labels.get_loc(group) + np.arange(2)])
        rows = rows[:: len(rows) // (10 * _PIXELS) + 1]
        x = times[rows] if plottable else panel.step[rows]
        one.plot(x, y[rows], color="0.75", lw=0.6)
        for state, colour in enumerate(colours(results.model.k_states)):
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
    state_legend(axes[0], results.model.states)
    return figure


def _edges(response: Response, y: Array) -> Array:
    """The histogram's bins, which leave out the farthest outliers and a continuous family's exact zeros."""
    if response.family.circular:
        return np.linspace(-np.pi + 1e-9, np.pi, 31)
    low, high = np.quantile(y, [0.001, 0.999])
    if response.family.discrete:
        width = (y.max() if response.categories else high - low) // 60 + 1
        return np.arange(y.min() - 0.5, (y.max() if response.categories else high) + width, width)
    return np.linspace(low + 1e-12 * (high - low), high, int(np.clip(np.sqrt(len(y)), 10, 50)) + 1)


def state_densities(results: "HMMPooledResults", response: Response, number: int, edges: Array) -> Array:
    """Each state's share of the density between successive edges, averaged over its rows' covariates."""
    model, family, names = results.model, response.family, list(response.designs)
    sample, rows = model.sample, np.flatnonzero(model.sample.usable[response.name])
    shares = (
        filtering.state_probs(model, results.estimate.point, "smoothed")[rows].T
        * sample.weights.group[sample.panel.group[rows]]
    )
    totals, variables = shares.sum(axis=1) / shares.sum(), scenarios.covariates(model, names)
    nodes, weights = scenarios.prior_nodes(model, names)
    n_rows = max(400 // len(weights), 20) if variables or isinstance(family, Binomial) else 1
    picked = np.random.default_rng(0).permutation(len(rows))[:n_rows]
    rows, shares = rows[picked], shares[:, picked] + 1e-12
    natural = effects.natural_parameters(
        results, response, subset(sample.values, rows, variables), len(rows), nodes
    )(results.estimate.point)
    y: Any = edges if len(response.codes) == 1 else [edges] * len(response.codes)
    if isinstance(family, Binomial):
        y = np.array(np.broadcast_arrays(edges, response.trials(sample.values)[rows, None]))
    below = family.cdf(y, *natural[..., None])
    below = below[number] if len(response.codes) > 1 else below
    below = np.broadcast_to(below, (len(totals), len(weights), len(rows), len(edges)))
    masses = np.einsum("kqme,q,km->ke", np.diff(below), weights, shares / shares.sum(axis=1, keepdims=True))
    return np.asarray(totals[:, None] * masses / np.diff(edges))


def plot_densities(results: "HMMPooledResults", response: str | None = None, *, ax: Any = None) -> "Figure":
    """A response's histogram, with each state's fitted share of the density and, dashed, their sum."""
    sample = results.model.sample
    found, number, y = _response(results.model, response)
    rows = np.flatnonzero(sample.usable[found.name] & ~np.isnan(y))
    y, weights = (
        wrap(y[rows]) if found.family.circular else y[rows],
        sample.weights.group[sample.panel.group[rows]],
    )
    figure, (axes,) = panels(ax)
    edges = _edges(found, y)
    heights = np.histogram(y, edges, weights=weights)[0] / weights.sum() / np.diff(edges)
    axes.stairs(heights, edges, fill=True, color="0.85")
    fine = edges if found.family.discrete else np.linspace(edges[0], edges[-1], 151)
    with np.errstate(all="ignore"):
        densities = state_densities(results, found, number, fine)
    middles, marker = (fine[1:] + fine[:-1]) / 2, "." if found.family.discrete else None
    for density, colour in zip(densities, colours(len(densities)), strict=True):
        axes.plot(middles, density, color=colour, marker=marker)
    axes.plot(middles, densities.sum(axis=0), "k--", lw=1)
    axes.set(xlabel=text(found.names[number], 40), ylabel="density", ylim=(0, 1.35 * heights.max()))
    if found.categories:
        axes.set_xticks(range(len(found.categories)), [text(label, 12) for label in found.categories])
    elif found.family.discrete:
        whole_ticks(axes)
    state_legend(axes, results.model.states)
    return figure
