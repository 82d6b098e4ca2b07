"""Draw new outcomes from a fitted or fixed model."""

from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from transmod.arrays import ranges
from transmod.checks import check_limit
from transmod.components.sample import Weights
from transmod.data import columns
from transmod.inference import hidden_draws, observed_draws
from transmod.inference.draws import panel_of
from transmod.inference.horizon import read_start

if TYPE_CHECKING:
    from transmod.models.base import PanelModel
    from transmod.models.results import PanelResults


def simulate(
    results: "PanelResults", data: Any = None, *, start: Any = None, rng: Any = None
) -> pd.DataFrame:
    """A copy of the data with outcomes drawn from the model, which fits straight back.

    Parameters
    ----------
    data : DataFrame, optional
        A new design: groups, times and covariates. Every row gets an outcome. By default the fitted rows are
        used, and an outcome that was missing stays missing. A group of frequency weight w becomes w groups.
    start : state, tuple or law, optional
        The first states. By default they are drawn from the model. If it conditions on them they are kept
        from the data, or where the data have none drawn from those of the fit.
    rng : int or Generator, optional
        The source of randomness.

    Returns
    -------
    DataFrame
        An absorbing state is carried forward. A hidden model adds the column ``state``.
    """
    model: Any = results.model
    rng, law = np.random.default_rng(rng), read_start(model, start)
    frame = _one_row_per_subject(model, model.panel.frame if data is None else columns.snapshot(data))
    with np.errstate(all="ignore"):
        draw = (hidden_draws if model.is_hidden else observed_draws).draw_columns
        return frame.assign(**draw(results, frame, law, data is None, rng))


def _one_row_per_subject(model: "PanelModel", frame: pd.DataFrame) -> pd.DataFrame:
    """Repeat each group as often as its frequency weight says, under new ids."""
    name = model.options["freq_weights"]
    if name not in columns.column_names(frame):
        return frame
    panel = panel_of(model, frame)
    rows = np.flatnonzero(~columns.is_missing(panel.column(name)))
    copies = Weights.read(panel, {"freq_weights": name, "sampling_weights": None}, rows, False).frequency
    if (copies % 1).any():
        raise ValueError(
            f"Simulation needs whole numbers in {name!r}, since each stands for that many subjects."
        )
    check_limit("unobserved steps", float(copies @ np.diff(panel.starts)), "Simulate on a smaller design.")
    groups = np.repeat(np.arange(len(copies)), copies.astype(int))
    lengths, serial = np.diff(panel.starts)[groups], ranges(0 * copies.astype(int), copies.astype(int))
    keys = [key for key in frame.index.names if key is not None and key not in frame.columns]
    result = (
        frame.reset_index(keys)
        .iloc[panel.source[ranges(panel.starts[groups], lengths)]]
        .reset_index(drop=True)
    )
    if model.random_column not in (None, panel.groups):
        result[model.random_column] = pd.factorize(result[model.random_column])[0] * int(
            copies.max()
        ) + np.repeat(serial, lengths)
    return result.assign(**{str(panel.groups): np.repeat(np.arange(len(groups)), lengths), name: 1})
