"""What a model keeps of its data: which rows it uses, whose they are, and how much they weigh."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from transmod.data import columns
from transmod.data.design import Rows
from transmod.data.panel import Panel
from transmod.data.variables import PanelValues
from transmod.support.arrays import Array


@dataclass
class Weights:
    """Frequency weights times sampling weights, the latter divided by ``scale`` to have mean one."""

    frequency: Array
    """Of each group."""
    group: Array
    row: Array | None
    scale: float

    @classmethod
    def read(cls, panel: Panel, options: Mapping[str, Any], rows: Array, by_row: bool) -> "Weights":
        """``rows`` are those that need a weight. With ``by_row``, sampling weights may vary within groups."""
        frequency = np.ones(len(panel.labels))
        if options["freq_weights"] is not None:
            frequency = _group_weights(
                panel, options["freq_weights"], rows, "a frequency weight is for a whole group"
            )
        name = options["sampling_weights"]
        if name is None:
            return cls(frequency, frequency, None, 1.0)
        if by_row:
            weights = np.zeros(len(panel))
            weights[rows] = _checked(panel, name, rows)
        else:
            weights = _group_weights(
                panel, name, rows, "this model needs one sampling weight for each whole group"
            )
        scale = float(weights.sum() / max(np.count_nonzero(weights), 1)) or 1.0
        if by_row:
            return cls(frequency, frequency, weights / scale, scale)
        return cls(frequency, frequency * weights / scale, None, scale)

    def of_whole_groups(self, panel: Panel) -> Array:
        """One weight for each group. Of sampling weights that vary by row, it takes the largest."""
        if self.row is None:
            return self.group
        return np.asarray(self.group * np.maximum.reduceat(self.row, panel.starts[:-1]))

    def positive(self, group: Array) -> Array:
        """Mark the rows that count."""
        positive = np.ones(len(group), dtype=bool) if self.group.all() else self.group[group] > 0
        return positive if self.row is None else positive & (self.row > 0)


def _checked(panel: Panel, name: Hashable, rows: Array) -> Array:
    weights = columns.as_numbers(name, panel.column(name).take(rows))
    wrong = ~(np.isfinite(weights) & (weights >= 0))
    if wrong.any():
        at = int(np.argmax(wrong))
        kind = "negative" if weights[at] < 0 else "infinite"
        if np.isnan(weights[at]):
            kind = "missing"
        raise ValueError(
            f"Column {name!r} has a {kind} weight, {weights[at]:g}, at {panel.describe(rows[at])}. Weights "
            "must be finite and not negative: correct it, or drop the group."
        )
    return weights


def _group_weights(panel: Panel, name: Hashable, rows: Array, rule: str) -> Array:
    _checked(panel, name, rows)
    return np.nan_to_num(columns.as_numbers(name, panel.by_group(name, rows, rule)))


@dataclass
class Units:
    """The independent units: groups, or the subjects that they nest in if random effects are by subject."""

    labels: pd.Index
    of_group: Array
    frequency: Array
    weights: Array

    @classmethod
    def read(cls, panel: Panel, column: Hashable | None, weights: Weights, rows: Array) -> "Units":
        if column is None or column == panel.groups:
            return cls(panel.labels, np.arange(len(panel.labels)), weights.frequency, weights.group)
        codes, labels = nesting(
            panel, column, rows, "random effects need whole groups to nest in it, not to cross it"
        )
        frequency, combined = np.zeros((2, len(labels)))
        inside = codes >= 0
        frequency[codes[inside]], combined[codes[inside]] = weights.frequency[inside], weights.group[inside]
        if (combined[codes[inside]] != weights.group[inside]).any():
            raise ValueError(
                f"Weights vary within {column!r}. With random effects by it, give each one weight."
            )
        return cls(labels, np.maximum(codes, 0), frequency, combined)


def nesting(panel: Panel, column: Hashable, rows: Array, rule: str) -> tuple[Array, pd.Index]:
    """For each group, the code of the coarser one that it belongs to, and their labels."""
    coarse = columns.as_levels(panel.by_group(column, rows, rule)).remove_unused_categories()
    columns.check_spelling(column, coarse.categories, "give each a distinct id", fold_case=False)
    return coarse.codes.astype(int), pd.Index(coarse.categories.tolist(), name=column, tupleize_cols=False)


@dataclass
class Sample:
    """The data as one model reads them."""

    values: PanelValues
    weights: Weights
    units: Units
    modelled: Array
    """Marks the panel rows whose outcome is in the likelihood."""
    moves: Array
    """The panel rows that a modelled move leads into."""
    designs: dict[str, Rows]
    usable: dict[str, Array]
    """The marks that two fits must agree on to be compared."""
    unused: dict[str, int]
    notes: list[str] = field(default_factory=list)

    @property
    def panel(self) -> Panel:
        return self.values.panel

    def facts(self) -> dict[str, Any]:
        """The counts that a summary reports."""
        rows = np.bincount(self.panel.group[self.modelled], minlength=len(self.panel.labels))
        nobs, n_groups = (rows * self.weights.frequency).sum(), self.weights.frequency[rows > 0].sum()
        return {
            "nobs": columns.plain(nobs),
            "n_groups": columns.plain(n_groups),
            "n_rows": len(self.panel.frame),
            "unused": self.unused,
            "notes": self.notes,
        }
