"""Axes, colours and labels that every plot shares."""

import textwrap
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

# Okabe and Ito's palette, whose colours stay distinct under the common kinds of colour blindness.
_PALETTE = ("#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#D55E00", "#F0E442", "#555555")


def panels(
    ax: Any, count: int = 1, size: tuple[float, float] = (6.4, 4.2), columns: int = 3
) -> tuple["Figure", list["Axes"]]:
    """``count`` axes: in a new figure, from the caller's list of them, or in the place of the caller's
    one."""
    try:
        from matplotlib import pyplot
    except ImportError:
        raise ImportError(
            "Plots need matplotlib. Install it, or transmod's extra: pip install 'transmod[plot]'."
        ) from None
    n_rows = -(-count // columns)
    shape = n_rows, -(-count // n_rows)
    if ax is None:
        figure = pyplot.figure(
            figsize=(max(size[0] * shape[1], 6.4), size[1] * shape[0]), layout="constrained"
        )
        return figure, [figure.add_subplot(*shape, number + 1) for number in range(count)]
    given = list(np.ravel(ax))
    if len(given) == 1 < count:
        given[0].set_axis_off()
        cells = given[0].get_subplotspec().subgridspec(*shape)
        given = [given[0].figure.add_subplot(cells[number]) for number in range(count)]
    if len(given) < count:
        raise ValueError(f"This plot has {count} panels, so ax must be one Axes or at least {count}.")
    return given[0].figure.figure, given[:count]


def colours(n_states: int) -> list[Any]:
    """Each state's colour, by its place in ``model.states``."""
    from matplotlib import colormaps

    return list(
        _PALETTE[:n_states]
        if n_states <= len(_PALETTE)
        else colormaps["viridis"](np.linspace(0, 1, n_states))
    )


def text(label: Any, width: int = 24) -> str:
    """A label that stays text: matplotlib would read what is between two dollar signs as mathematics."""
    joined = ", ".join(map(str, label)) if isinstance(label, tuple) else str(label)
    return textwrap.fill(joined, width, max_lines=3, placeholder="...").replace("$", r"\$")


def state_legend(ax: "Axes", states: Sequence[Any], title: str = "state") -> None:
    """Beside the axes, where it hides nothing."""
    from matplotlib.patches import Patch

    ax.legend(
        [Patch(color=colour) for colour in colours(len(states))],
        [
            f" {text(state, 20)}" for state in states
        ],  # The space keeps a leading underscore from hiding a label.
        title=title,
        loc="upper left",
        bbox_to_anchor=(1.01, 1),
        frameon=False,
        fontsize="small",
        ncols=1 + (len(states) - 1) // 14,
    )


def rightmost(axes: Sequence["Axes"]) -> "Axes":
    """The first panel of the last column, beside which a legend covers no other."""
    return max(axes, key=lambda one: round(one.get_position().x1, 3))


def whole_ticks(ax: "Axes") -> None:
    ax.xaxis.get_major_locator().set_params(integer=True)  # type: ignore[call-arg]
