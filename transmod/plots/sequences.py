"""The sequences of states, as an image."""

from typing import TYPE_CHECKING, Any

import numpy as np

from transmod.core.fit import Fit
from transmod.plots.style import colours, panels, state_legend, text
from transmod.quantities.empirical import likeliest_states

if TYPE_CHECKING:
    from matplotlib.figure import Figure


PIXELS = 2_000
"""More lines or steps than this cannot be told apart in a figure."""


def plot_sequences(fit: Fit, *, sort: bool = True, ax: Any = None) -> "Figure":
    """A sequence index plot: a line of observed or decoded states for each group, sorted by its first
    states."""
    sample, size = fit.problem.sample, len(fit.problem.space)
    panel, states = sample.panel, likeliest_states(fit.problem, fit.estimate.point)
    figure, (axes,) = panels(ax)
    n_steps, cumulative = int(panel.step.max()) + 1, np.cumsum(sample.weights.frequency)
    n_lines = int(np.clip(round(cumulative[-1]), 1, PIXELS))
    groups = np.searchsorted(cumulative, (np.arange(n_lines) + 0.5) * cumulative[-1] / n_lines)
    steps = np.linspace(0, n_steps - 1, min(n_steps, PIXELS)).round().astype(np.int64)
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
    state_legend(axes, fit.problem.states)
    return figure
