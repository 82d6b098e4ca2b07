"""Plots that check a fit."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from scipy import special

from transmod.core.fit import Fit
from transmod.plots.occupancy import plot_occupancy
from transmod.plots.sequences import plot_sequences
from transmod.plots.style import panels, text, whole_ticks
from transmod.quantities.effects import group_effects
from transmod.support.arrays import Array
from transmod.support.checks import check_choice, check_count

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure


Z_95 = 1.96
_MOST_NAMES = 25
"""More names than this overlap along an axis."""
_N_EXTREMES = 5
"""How many groups are then named at each end."""


def _in_panel_order(fit: Fit, table: pd.DataFrame, response: str | None) -> Array:
    """One response's pseudo-residuals in the panel's order."""
    check_choice("response", response, [None, *table.columns])
    column = table.iloc[:, 0] if response is None else table[response]
    return np.asarray(np.append(column.to_numpy(), np.nan)[fit.problem.panel.source])


def _draw_qq(axes: "Axes", residuals: Array) -> None:
    ordered = np.sort(residuals[np.isfinite(residuals)])
    expected = special.ndtri((np.arange(len(ordered)) + 0.5) / len(ordered))
    # Thinning evenly along the axis keeps every point of the tails.
    shown = np.unique(np.round(expected, 2), return_index=True)[1]
    axes.axline((0, 0), slope=1, color="0.6", lw=1)
    axes.plot(expected[shown], ordered[shown], ".", color="0.15", ms=3)
    axes.set(xlabel="normal quantile", ylabel="pseudo-residual")


def autocorrelations(fit: Fit, residuals: Array, max_lag: int) -> tuple[Array, Array]:
    """The correlation of residuals that are 1, 2, ... steps apart in one group, and how many pairs each
    has."""
    panel, present = fit.problem.panel, np.isfinite(residuals)
    standard = np.where(present, (residuals - residuals[present].mean()) / residuals[present].std(), 0)
    padded, known = np.append(standard, 0), np.append(present, False)
    sums, counts = np.transpose(
        [
            (standard @ padded[rows], np.count_nonzero(present & known[rows]))
            for rows in map(panel.earlier, range(1, check_count("max_lag", max_lag) + 1))
        ]
    )
    return sums[counts > 0] / counts[counts > 0], counts


def _draw_acf(axes: "Axes", fit: Fit, residuals: Array, max_lag: int) -> None:
    correlations, counts = autocorrelations(fit, residuals, max_lag)
    lags, limits = np.flatnonzero(counts) + 1, Z_95 / np.sqrt(counts[counts > 0])
    axes.bar(lags, 2 * limits, 1, -limits, color="0.88")
    axes.vlines(lags, 0, correlations, color="0.15")
    axes.plot(lags, correlations, "o", color="0.15", ms=4)
    axes.axhline(0, color="0.5", lw=0.8)
    axes.use_sticky_edges = False
    axes.set(xlabel="lag within groups", ylabel="autocorrelation")
    whole_ticks(axes)


def plot_qq(fit: Fit, table: pd.DataFrame, response: str | None = None, *, ax: Any = None) -> "Figure":
    """Pseudo-residuals against the quantiles of the standard normal law, which they follow under the
    model."""
    residuals = _in_panel_order(fit, table, response)
    figure, (axes,) = panels(ax)
    _draw_qq(axes, residuals)
    return figure


def plot_acf(
    fit: Fit, table: pd.DataFrame, response: str | None = None, *, max_lag: int = 15, ax: Any = None
) -> "Figure":
    """The autocorrelation of pseudo-residuals within groups, over the 95% range for independent ones."""
    residuals = _in_panel_order(fit, table, response)
    figure, (axes,) = panels(ax)
    _draw_acf(axes, fit, residuals, max_lag)
    return figure


def plot_random_effects(fit: Fit, effect: str | None = None, *, ax: Any = None) -> "Figure":
    """A caterpillar plot: the groups' random effects in order with 95% intervals, in a panel for each
    effect."""
    means, sds = group_effects(fit)
    check_choice("effect", effect, [None, *means.columns])
    names = list(means.columns) if effect is None else [effect]
    figure, axes = panels(ax, len(names), (3.6, 4.2))
    for one, name in zip(axes, names, strict=True):
        ranks = np.unique(np.linspace(0, len(means) - 1, 1_000).round().astype(int))
        order = np.argsort(means[name].to_numpy(), kind="stable")[ranks]
        centre, margin = means[name].to_numpy()[order], Z_95 * sds[name].to_numpy()[order]
        one.hlines(ranks + 1, centre - margin, centre + margin, color="0.7", lw=1)
        one.plot(centre, ranks + 1, ".", color="0.15", ms=5 if len(means) < 100 else 2)
        one.axvline(0, color="0.4", lw=0.8)
        one.set(xlabel=text(name, 36), ylabel=text(means.index.name))
        if len(means) <= _MOST_NAMES:
            one.set_yticks(ranks + 1, [text(label, 40) for label in means.index[order]], fontsize="x-small")
        else:
            one.set_ylabel(f"{text(means.index.name)} (rank)")
            _name_extremes(one, means[name].sort_values(kind="stable"))
    return figure


def _name_extremes(axes: "Axes", ordered: pd.Series) -> None:
    """List the groups at each end, in the order of their points, in the corners that a rising curve leaves
    free."""
    names = [text(label, 20) for label in ordered.index[::-1][np.r_[:_N_EXTREMES, -_N_EXTREMES:0]]]
    style: dict[str, Any] = {"transform": axes.transAxes, "fontsize": "x-small"}
    axes.text(0.03, 0.98, "\n".join(["highest:", *names[:_N_EXTREMES]]), ha="left", va="top", **style)
    axes.text(0.97, 0.02, "\n".join(["lowest:", *names[_N_EXTREMES:]]), ha="right", va="bottom", **style)


def plot_diagnostics(
    fit: Fit,
    table: pd.DataFrame,
    response: str | None,
    plot_agreement: Callable[[str | None, "Axes"], None],
    *,
    ax: Any = None,
) -> "Figure":
    """Four checks: the residuals' QQ plot and autocorrelation, occupancy, and the fit to the data."""
    residuals = _in_panel_order(fit, table, response)
    figure, axes = panels(ax, 4, (5.4, 3.8), columns=2)
    _draw_qq(axes[0], residuals)
    _draw_acf(axes[1], fit, residuals, 15)
    (plot_occupancy if fit.n_groups >= 10 else plot_sequences)(fit, ax=axes[2])
    plot_agreement(response, axes[3])
    axes[2].get_legend().remove()  # type: ignore[union-attr]
    return figure
