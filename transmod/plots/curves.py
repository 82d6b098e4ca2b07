"""Plots of a fitted chain's probabilities against a covariate."""

from collections.abc import Callable
from functools import partial
from itertools import cycle, product
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from transmod.core.fit import Fit
from transmod.core.problem import Problem
from transmod.data import columns
from transmod.plots.style import colours, panels, rightmost, state_legend, text
from transmod.quantities import scenarios
from transmod.quantities.long_run import periodic_law, stationary
from transmod.quantities.matrices import transition_probs
from transmod.quantities.routes import changing
from transmod.quantities.uncertainty import Intervals
from transmod.support.arrays import Array
from transmod.support.checks import check_choice
from transmod.support.errors import NoAnswerError

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure


_STYLES = [
    ("-", "o"),
    ("--", "s"),
    (":", "^"),
    ("-.", "D"),
    ((0, (8, 2)), "v"),
    ((0, (3, 1, 1, 1, 1, 1)), "P"),
]


def _is_smooth(problem: Problem, name: str, seen: Any) -> bool:
    coded = any(code.startswith("C(") and name in code for code in problem.designs["transition"].factors)
    return isinstance(seen, np.ndarray) and not coded


def _seen(problem: Problem, variable: Any) -> Any:
    seen = problem.sample.values[variable].take(problem.sample.moves)
    return seen[~columns.is_missing(seen)]


def _grid(problem: Problem, covariate: str | None, values: Any) -> tuple[str, list[Any]]:
    """A covariate and its values, by default the first and its range in the data."""
    variables = {
        item.column: item for item in scenarios.covariates(problem, ["transition"]) if item.kind == "value"
    }
    if not variables:
        raise NoAnswerError(
            "The transitions have no covariate to plot against. Use plot_transition_matrix()."
        )
    covariate = next(iter(variables)) if covariate is None else covariate
    check_choice("covariate", covariate, variables)
    if values is None:
        seen = _seen(problem, variables[covariate])
        smooth = _is_smooth(problem, covariate, seen)
        smooth = smooth and (len(pd.unique(seen[:5000])) > 12 or bool((seen[:5000] % 1).any()))
        values = (
            np.linspace(seen.min(), seen.max(), 25)
            if smooth
            else columns.used_levels(columns.as_levels(seen))
        )
    return covariate, list(values)


def _each_setting(at: scenarios.At) -> dict[str, scenarios.At]:
    """Each combination of the values that ``at`` lists, by its label."""
    listed = {key: list(value) for key, value in at.items() if np.ndim(value)}
    settings = [dict(zip(listed, values, strict=True)) for values in product(*listed.values())]
    return {", ".join(f"{key} = {value}" for key, value in one.items()): {**at, **one} for one in settings}


def _tables_along(
    table_at: Callable[..., pd.DataFrame], covariate: str, x: list[Any], at: scenarios.At
) -> dict[str, Array]:
    """An (x, cell, column) table for each setting, by its label."""
    others = {key: value for key, value in at.items() if key != covariate}
    return {
        label: table_at({**setting, covariate: x}).to_numpy().reshape(len(x), -1, 4)
        for label, setting in _each_setting(others).items()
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
    fit: Fit,
    covariate: str | None = None,
    values: Any = None,
    at: Any = None,
    *,
    ax: Any = None,
) -> "Figure":
    """``transition_probs`` against a covariate with 95% bands, in a panel for each origin that can be
    left."""
    problem, space = fit.problem, fit.problem.space
    name, x = _grid(problem, covariate, values)
    tables = _tables_along(
        partial(transition_probs, fit, intervals=Intervals()), name, x, scenarios.read_setting(at)
    )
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
    state_legend(rightmost(axes), problem.states, "to")
    _settings_legend(rightmost(axes), list(tables))
    return figure


def plot_stationary(
    fit: Fit,
    covariate: str | None = None,
    values: Any = None,
    at: Any = None,
    *,
    ax: Any = None,
) -> "Figure":
    """``stationary`` against a covariate with 95% bands."""
    problem, given = fit.problem, scenarios.read_setting(at)
    name, x = _grid(problem, covariate, values)
    held = {}
    for item in changing(problem):
        if scenarios.key_for(item, {**given, name: x}) is None:
            seen = _seen(problem, item)
            held[item.column] = (
                seen.mean() if _is_smooth(problem, item.column, seen) else pd.Series(seen).mode()[0]
            )
    tables = _tables_along(partial(stationary, fit, intervals=Intervals()), name, x, {**held, **given})
    figure, (axes,) = panels(ax)
    _curves(axes, x, tables, name)
    axes.set_ylabel("stationary probability")
    if held:
        listed = (
            f"{key} = {value:.4g} (its mean)" if isinstance(value, float) else f"{key} = {value}"
            for key, value in held.items()
        )
        axes.set_title(text(f"Held at {', '.join(listed)}", 70), fontsize="small")
    state_legend(axes, problem.states)
    _settings_legend(axes, list(tables))
    return figure


def plot_cycle(fit: Fit, cycle: Any, at: Any, *, ax: Any = None) -> "Figure":
    """The periodically stationary law with 95% bands."""
    problem, tables = fit.problem, {}
    for label, setting in _each_setting(scenarios.read_setting(at)).items():
        table = periodic_law(fit, cycle, setting, contrast=None, intervals=Intervals())
        tables[label] = table.to_numpy().reshape(-1, len(problem.space), 4)
    places = table.index.get_level_values(0)[:: len(problem.space)]
    figure, (axes,) = panels(ax)
    _curves(axes, list(places), tables, str(places.name))
    axes.set_ylabel("periodically stationary probability")
    state_legend(axes, problem.states)
    _settings_legend(axes, list(tables))
    return figure
