"""Draw new outcomes from a fitted or fixed model."""

from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from transmod.arrays import ranges
from transmod.checks import check_limit
from transmod.components.sample import Weights
from transmod.data import columns
from transmod.data.factors import derived_columns
from transmod.inference import hidden_draws, observed_draws
from transmod.inference.draws import Drawn, panel_of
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
        An absorbing state is carried forward, and entry to an ``exact`` one at an absent step gets a row. A
        hidden model adds the column ``state``, with an underscore after it if the data have that name.
    """
    derived = results.model.spec.scope.derived.items()
    ours = [name for code, entry in derived for name in derived_columns(code, entry["width"])]
    return simulated_frame(results, data, start, rng).drop(columns=ours)


def simulated_frame(
    results: "PanelResults", data: Any, start: Any, rng: Any, like: "PanelModel | None" = None
) -> pd.DataFrame:
    """With the columns that the formulas derived, as a refit needs, and those that the model ``like``
    reads."""
    model: Any = results.model
    rng, law = np.random.default_rng(rng), read_start(model, start)
    frame = model.panel.frame if data is None else model.read_frame(data)
    if like is not None and (
        extra := [name for name in like.used_columns if name not in columns.column_names(frame)]
    ):
        theirs = like.panel.frame[extra]
        frame = (
            frame.assign(**{str(name): theirs[name].array for name in extra})
            if len(frame) == len(theirs)
            else frame.join(theirs)
        )
    frame = _one_row_per_subject(model, frame)
    with np.errstate(all="ignore"):
        drawn = (hidden_draws if model.is_hidden else observed_draws).draw_columns(
            results, frame, law, data is None, rng
        )
    if len(drawn.rows) > len(frame):
        return _with_entries(frame, drawn)
    return frame.assign(**drawn.columns)


def _with_entries(frame: pd.DataFrame, drawn: Drawn) -> pd.DataFrame:
    """Add the rows of entries at absent steps, with whatever is known there, and sort all by group and
    time."""
    keys = [key for key in frame.index.names if key is not None and key not in frame.columns]
    flat = frame.reset_index(keys)
    result = {}
    for name, values in flat.items():
        if name not in drawn.columns:
            known = drawn.panel.column(name)
            column = pd.Series(columns.take(known, drawn.rows))
            is_text = isinstance(known, pd.Categorical) and not isinstance(values.dtype, pd.CategoricalDtype)
            result[name] = column.astype(object) if is_text else column
    whole = pd.DataFrame(result).assign(**drawn.columns)
    whole = whole[list(dict.fromkeys([*flat.columns, *drawn.columns]))].iloc[
        np.argsort(drawn.rows, kind="stable")
    ]
    return whole.set_index(keys) if keys else whole.reset_index(drop=True)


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
