"""The plot that only an observed chain has."""

from typing import TYPE_CHECKING

import numpy as np

from transmod.core.fit import Fit
from transmod.observed.residuals import expected_transitions
from transmod.plots.diagnostics import Z_95
from transmod.plots.style import colours, state_legend

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def plot_excess(fit: Fit, *, ax: "Axes") -> None:
    """Each move's excess over its expected count, by a history one step longer than the model's."""
    states, order = fit.problem.states, fit.problem.order + 1
    table = expected_transitions(fit, order if len(states) ** order <= 256 else 1)
    expected, z = (table[name].to_numpy().reshape(-1, len(states)) for name in ("expected", "z"))
    ax.axhspan(-Z_95, Z_95, color="0.88")
    for state, colour in enumerate(colours(len(states))):
        ax.plot(np.maximum(expected[:, state], 0.01), z[:, state], "o", color=colour, ms=4)
    ax.set(xscale="log", xlabel="expected moves, by a history one step longer", ylabel="standardised excess")
    state_legend(ax, states, "to")
