"""The share in each state over time: fitted, and where it is comparable observed."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from transmod.core.fit import Fit
from transmod.core.problem import Problem
from transmod.plots.style import colours, panels, rightmost, state_legend, text, whole_ticks
from transmod.quantities import scenarios
from transmod.quantities.empirical import follow_up, observed_shares, strata
from transmod.quantities.horizon import check_horizon, occupied, read_path, read_start
from transmod.quantities.routes import Route
from transmod.quantities.uncertainty import Intervals
from transmod.support.arrays import Array
from transmod.support.errors import NoAnswerError

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_MOST_PANELS = 36
_CROWDED_STEPS = 40
"""From so many steps on, points of the usual size would touch."""


@dataclass
class _Shares:
    """What one panel shows."""

    title: str
    fitted: Array
    """(step from 1, state, column), with the columns estimate, se, lower and upper."""
    observed: Array | None = None
    """(step from 0, state)."""
    remark: str = ""


def plot_occupancy(
    fit: Fit,
    horizon: int | None = None,
    start: Any = None,
    at: Any = None,
    *,
    path: Any = None,
    by: str | None = None,
    stacked: bool = False,
    ax: Any = None,
) -> "Figure":
    """The fitted ``occupancy``, in a panel for each level of ``by`` and each scenario of ``at``."""
    problem = fit.problem
    n_steps = _horizon(problem, horizon, path)
    named = [key for given in (at, path) if hasattr(given, "keys") for key in given.keys()]  # noqa: SIM118
    if by in named:
        raise ValueError(f"by={by!r} keeps each group's own value, so at and path cannot also set it.")
    levels: Mapping[str, Array | None] = {"": None}
    if by is not None:
        levels = {f"{by} = {level}": members for level, members in strata(problem, by).items()}
    _check_panels(len(levels))
    shown: list[_Shares] = []
    for title, members in levels.items():
        if start is None and at is None and path is None:
            shown.append(_as_observed(fit, title, members, n_steps))
        else:
            shown += _as_supposed(fit, title, members, n_steps, start, at, path)
    _check_panels(len(shown))
    # A time that the caller sets is no longer that of the data.
    times = None if problem.options["time"] in named else _common_times(problem, n_steps)
    figure, axes = panels(ax, len(shown)) if len(shown) == 1 else panels(ax, len(shown), (4, 3.6))
    for one, shares in zip(axes, shown, strict=True):
        _draw(one, shares, np.arange(n_steps + 1) if times is None else times, stacked)
        one.set_xlabel("steps since the start" if times is None else text(problem.options["time"], 40))
    top = 1 if stacked else max(one.get_ylim()[1] for one in axes)
    for one in axes:
        one.set_ylim(0, top)
    fitted = "areas" if stacked else "lines"
    is_compared = shown[0].observed is not None
    axes[0].set_ylabel(f"share: observed (points), fitted ({fitted})" if is_compared else "fitted share")
    state_legend(rightmost(axes), problem.states)
    return figure


def _check_panels(count: int) -> None:
    if count > _MOST_PANELS:
        raise ValueError(
            f"by and at ask for {count:,} panels, and a figure holds {_MOST_PANELS}. Give fewer."
        )


def _horizon(problem: Problem, horizon: int | None, path: Any) -> int:
    """By default the length of the path, or else the usual follow-up."""
    if horizon is None and hasattr(path, "items"):
        horizon = next((int(np.size(values)) for _, values in path.items()), None)
    return follow_up(problem) if horizon is None else check_horizon("horizon", horizon)


def _among(problem: Problem, members: Array | None) -> Problem:
    """The problem with no weight on the other groups, so that a route averages over the members alone."""
    if members is None:
        return problem
    weights = replace(problem.sample.weights, group=problem.sample.weights.group * members)
    return problem.with_weights(replace(problem.sample, weights=weights), problem.panel, problem.spec)


def _as_observed(fit: Fit, title: str, members: Array | None, n_steps: int) -> _Shares:
    """The groups as they were. The points are worth drawing even where the model has no answer."""
    route, shape = Route(_among(fit.problem, members), {}, {}, fill_in=True), (n_steps, -1, 4)
    observed = observed_shares(fit, n_steps, members)
    try:
        table = scenarios.answer_at(
            fit, lambda _: occupied(fit, route, n_steps, None), None, None, Intervals()
        )
    except NoAnswerError as error:
        unknown = np.full((n_steps, len(fit.problem.space), 4), np.nan)
        return _Shares(title, unknown, observed, f"No fitted lines. {error}")
    return _Shares(title, table.to_numpy().reshape(shape), observed)


def _as_supposed(
    fit: Fit, title: str, members: Array | None, n_steps: int, start: Any, at: Any, path: Any
) -> list[_Shares]:
    """Each scenario of ``at``. Nobody was observed under these settings, so there are no points."""
    problem = _among(fit.problem, members)
    law, path = read_start(problem, start), read_path(problem, path, n_steps)
    table = scenarios.answer_at(
        fit, lambda one: occupied(fit, Route(problem, one, path), n_steps, law), at, None, Intervals()
    )
    blocks = table.to_numpy().reshape(-1, n_steps, len(problem.space), 4)
    names = table.index.names[:-2]  # The last two levels are the step and the state.
    found = []
    for key, block in zip(table.index[:: n_steps * len(problem.space)], blocks, strict=True):
        settings = [f"{name} = {value}" for name, value in zip(names, key[:-2], strict=True)]
        found.append(_Shares(", ".join(filter(None, [title, *settings])), block))
    return found


def _common_times(problem: Problem, n_steps: int) -> Array | None:
    """The time of each step from 0, if it is the same for all groups and can be put on an axis."""
    if not problem.has_data or problem.sample.panel.clock.rule["unit"] == "row":
        return None
    panel, firsts = problem.sample.panel, problem.averaged_rows("first")
    if len(pd.unique(panel.clock.times(panel.group[firsts], panel.step[firsts]))) > 1:
        return None
    steps = panel.step[firsts[0]] + np.arange(n_steps + 1)
    times = pd.Index(panel.clock.times(np.full(len(steps), panel.group[firsts[0]]), steps))
    times = times.to_timestamp() if isinstance(times, pd.PeriodIndex) else times
    times = times.tz_localize(None) if isinstance(times, pd.DatetimeIndex) else times  # The wall clock.
    return times.to_numpy() if times.dtype.kind in "iufM" and not times.hasnans else None


def _draw(axes: "Axes", shares: _Shares, x: Array, stacked: bool) -> None:
    (_draw_stack if stacked else _draw_lines)(axes, shares, x)
    if shares.remark:
        axes.set_title(text(f"{shares.title} {shares.remark}".strip(), 70), fontsize="x-small")
    elif shares.title:
        axes.set_title(text(shares.title, 40), fontsize="medium")
    if x.dtype.kind == "M":
        from matplotlib.dates import ConciseDateFormatter

        dates = ConciseDateFormatter(axes.xaxis.get_major_locator())  # type: ignore[no-untyped-call]
        axes.xaxis.set_major_formatter(dates)
    elif (x % 1 == 0).all():
        whole_ticks(axes)


def _draw_lines(axes: "Axes", shares: _Shares, x: Array) -> None:
    for state, colour in enumerate(colours(shares.fitted.shape[1])):
        estimate, _, lower, upper = shares.fitted[:, state].T
        axes.plot(x[1:], estimate, color=colour, marker="_" if len(estimate) == 1 else None, ms=20)
        axes.fill_between(x[1:], lower, upper, color=colour, alpha=0.2, lw=0)
        if shares.observed is not None:
            _draw_points(axes, x, shares.observed[:, state], colour, colour)


def _draw_stack(axes: "Axes", shares: _Shares, x: Array) -> None:
    """The points are cumulative too, so that each belongs on the upper edge of its state's area."""
    estimates = shares.fitted[..., 0]
    palette, tops = colours(estimates.shape[1]), estimates.cumsum(axis=1)
    for top, share, colour in zip(tops.T, estimates.T, palette, strict=True):
        if len(top) == 1:  # An area over one step has no width.
            axes.vlines(x[1:], top - share, top, color=colour, lw=20)
        else:
            axes.fill_between(x[1:], top - share, top, color=colour, alpha=0.8, lw=0)
    if shares.observed is not None:
        for top, colour in zip(shares.observed.cumsum(axis=1).T[:-1], palette[:-1], strict=True):
            _draw_points(axes, x, top, colour, "black")


def _draw_points(axes: "Axes", x: Array, shares: Array, colour: Any, edge: Any) -> None:
    seen = ~np.isnan(shares)
    axes.plot(x[seen], shares[seen], "o", color=colour, mec=edge, ms=4 if len(x) <= _CROWDED_STEPS else 2)
