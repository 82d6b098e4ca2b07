"""Plots that check a fit."""

from typing import TYPE_CHECKING, Any

import numpy as np
from scipy import special

from transmod.arrays import Array
from transmod.checks import check_choice, check_count
from transmod.plots.chains import plot_occupancy
from transmod.plots.rows import plot_densities, plot_sequences
from transmod.plots.style import colours, panels, state_legend, text, whole_ticks

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

    from transmod.models.results import PanelResults

_Z = 1.96


def _residuals(results: Any, response: str | None) -> Array:
    """One response's pseudo-residuals in the panel's order."""
    table = results.pseudo_residuals()
    check_choice("response", response, [None, *table.columns])
    column = table.iloc[:, 0] if response is None else table[response]
    return np.asarray(np.append(column.to_numpy(), np.nan)[results.model.panel.source])


def _draw_qq(axes: "Axes", residuals: Array) -> None:
    ordered = np.sort(residuals[np.isfinite(residuals)])
    expected = special.ndtri((np.arange(len(ordered)) + 0.5) / len(ordered))
    # Thinning evenly along the axis keeps every point of the tails.
    shown = np.unique(np.round(expected, 2), return_index=True)[1]
    axes.axline((0, 0), slope=1, color="0.6", lw=1)
    axes.plot(expected[shown], ordered[shown], ".", color="0.15", ms=3)
    axes.set(xlabel="normal quantile", ylabel="pseudo-residual")


def autocorrelations(results: "PanelResults", residuals: Array, max_lag: int) -> tuple[Array, Array]:
    """The correlation of residuals that are 1, 2, ... steps apart in one group, and how many pairs each
    has."""
    panel, present = results.model.panel, np.isfinite(residuals)
    standard = np.where(present, (residuals - residuals[present].mean()) / residuals[present].std(), 0)
    padded, known = np.append(standard, 0), np.append(present, False)
    sums, counts = np.transpose(
        [
            (standard @ padded[rows], np.count_nonzero(present & known[rows]))
            for rows in map(panel.earlier, range(1, check_count("max_lag", max_lag) + 1))
        ]
    )
    return sums[counts > 0] / counts[counts > 0], counts


def _draw_acf(axes: "Axes", results: "PanelResults", residuals: Array, max_lag: int) -> None:
    correlations, counts = autocorrelations(results, residuals, max_lag)
    lags, limits = np.flatnonzero(counts) + 1, _Z / np.sqrt(counts[counts > 0])
    axes.bar(lags, 2 * limits, 1, -limits, color="0.88")
    axes.vlines(lags, 0, correlations, color="0.15")
    axes.plot(lags, correlations, "o", color="0.15", ms=4)
    axes.axhline(0, color="0.5", lw=0.8)
    axes.use_sticky_edges = False
    axes.set(xlabel="lag within groups", ylabel="autocorrelation")
    whole_ticks(axes)


def plot_qq(results: "PanelResults", response: str | None = None, *, ax: Any = None) -> "Figure":
    """Pseudo-residuals against the quantiles of the standard normal law, which they follow under the
    model."""
    residuals = _residuals(results, response)
    figure, (axes,) = panels(ax)
    _draw_qq(axes, residuals)
    return figure


def plot_acf(
    results: "PanelResults", response: str | None = None, *, max_lag: int = 15, ax: Any = None
) -> "Figure":
    """The autocorrelation of pseudo-residuals within groups, over the 95% range for independent ones."""
    residuals = _residuals(results, response)
    figure, (axes,) = panels(ax)
    _draw_acf(axes, results, residuals, max_lag)
    return figure


def plot_random_effects(results: "PanelResults", effect: str | None = None, *, ax: Any = None) -> "Figure":
    """A caterpillar plot: the groups' random effects in order with 95% intervals, in a panel for each
    effect."""
    means, sds = results.random_effects, results.random_effects_se
    check_choice("effect", effect, [None, *means.columns])
    names = list(means.columns) if effect is None else [effect]
    figure, axes = panels(ax, len(names), (3.6, 4.2))
    for one, name in zip(axes, names, strict=True):
        ranks = np.unique(np.linspace(0, len(means) - 1, 1_000).round().astype(int))
        order = np.argsort(means[name].to_numpy(), kind="stable")[ranks]
        centre, margin = means[name].to_numpy()[order], _Z * sds[name].to_numpy()[order]
        one.hlines(ranks + 1, centre - margin, centre + margin, color="0.7", lw=1)
        one.plot(centre, ranks + 1, ".", color="0.15", ms=5 if len(means) < 100 else 2)
        one.axvline(0, color="0.4", lw=0.8)
        one.set(xlabel=text(name, 36), ylabel=text(means.index.name) + " (rank)" * (len(means) > 25))
        if len(means) <= 25:
            one.set_yticks(ranks + 1, [text(label, 40) for label in means.index[order]], fontsize="x-small")
    return figure


def _draw_expected(axes: "Axes", results: Any) -> None:
    states, order = results.model.states, results.model.order + 1
    table = results.expected_transitions(order if len(states) ** order <= 256 else 1)
    expected, z = (table[name].to_numpy().reshape(-1, len(states)) for name in ("expected", "z"))
    axes.axhspan(-_Z, _Z, color="0.88")
    for state, colour in enumerate(colours(len(states))):
        axes.plot(np.maximum(expected[:, state], 0.01), z[:, state], "o", color=colour, ms=4)
    axes.set(
        xscale="log", xlabel="expected moves, by a history one step longer", ylabel="standardised excess"
    )
    state_legend(axes, states, "to")


def plot_diagnostics(results: Any, response: str | None = None, *, ax: Any = None) -> "Figure":
    """Four checks: the residuals' QQ plot and autocorrelation, occupancy, and the fit to the data.

    The last is the state densities of a hidden model. For an observed one it is the excess of each move over
    its expected count, by a history one step longer than the model's. Under ten groups have no occupancy to
    speak of, so their sequences are drawn instead.
    """
    residuals = _residuals(results, response)
    figure, axes = panels(ax, 4, (5.4, 3.8), columns=2)
    _draw_qq(axes[0], residuals)
    _draw_acf(axes[1], results, residuals, 15)
    (plot_occupancy if results.n_groups >= 10 else plot_sequences)(results, ax=axes[2])
    if results.model.is_hidden:
        plot_densities(results, response, ax=axes[3])
    else:
        _draw_expected(axes[3], results)
    axes[2].get_legend().remove()  # type: ignore[union-attr]
    return figure
