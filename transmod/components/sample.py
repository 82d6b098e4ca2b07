"""What a model keeps of its data: which rows it uses, whose they are, and how much they weigh."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from transmod.data import columns
from transmod.data.design import Rows
from transmod.data.factors import Variable
from transmod.data.panel import Panel
from transmod.data.variables import PanelValues
from transmod.support.arrays import Array, changes
from transmod.support.errors import warn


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

    def positive(self, group: Array) -> Array:
        """Mark the rows that count."""
        positive = np.ones(len(group), dtype=bool) if self.group.all() else self.group[group] > 0
        return positive if self.row is None else positive & (self.row > 0)


def _checked(panel: Panel, name: Hashable, rows: Array) -> Array:
    weights = columns.as_numbers(name, panel.column(name).take(rows))
    wrong = ~(np.isfinite(weights) & (weights >= 0))
    if wrong.any():
        at = int(np.argmax(wrong))
        kind = "missing" if np.isnan(weights[at]) else "negative" if weights[at] < 0 else "infinite"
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


def count_unused(panel: Panel, used: Array, reasons: Mapping[str, Array]) -> dict[str, int]:
    """The caller's unused rows, each under the first reason that applies."""
    given = panel.source >= 0
    counts, left = {"empty": len(panel.frame) - int(given.sum())}, np.flatnonzero(given & ~used)
    for reason, marks in reasons.items():
        applies = marks[left]
        counts[reason], left = int(applies.sum()), left[~applies]
    counts["other"] = len(left)
    return {reason: count for reason, count in counts.items() if count}


def restrict(panel: Panel, only: Mapping[str, Array] | None, name: str) -> Array:
    """Mark the rows that a comparison keeps, from their positions."""
    if only is None or name not in only:
        return np.ones(len(panel), dtype=bool)
    return np.isin(panel.position, only[name])


def filled_terms_note(values: PanelValues, variables: list[Variable], used: Array) -> list[str]:
    """A comparison such as ``x > 0`` is False where ``x`` is missing, which should not go unnoticed."""
    for variable in variables:
        if count := np.count_nonzero(used & columns.is_missing(values[variable])):
            return [f"{variable} is missing in {count:,} used rows, where its term has a value all the same."]
    return []


def after_first_run(panel: Panel, running: Array, informative: Array) -> tuple[Array, Array]:
    """Mark the running rows that come before, and after, the group's first unbroken run with any data."""
    run = np.cumsum(running & (changes(panel.group) | ~np.roll(running, 1)))
    rows = np.flatnonzero(running & informative)
    rows = rows[changes(panel.group[rows])]
    first = np.full(len(panel.labels), -1)
    first[panel.group[rows]] = run[rows]
    own = first[panel.group]
    return running & (run < own), running & (run > own) & (own >= 0)


def warn_of_cut_rows(cut: Array, kept: Array) -> None:
    if cut.sum() > kept.sum():
        warn(
            f"{cut.sum():,} rows follow a gap that cannot be summed over, and only {kept.sum():,} are used: "
            "with random effects, starting again there would bias the lags. Fill in what is missing at "
            "those steps. In long series the bias is small, and restart=True keeps the rows."
        )


def check_complete(panel: Panel, names: list[str], rows: Array) -> None:
    """For ``missing="raise"``."""
    for name in names:
        lacking = rows & (panel.source >= 0) & columns.is_missing(panel.observed(name))
        if lacking.any():
            raise ValueError(
                f"Column {name!r} is missing in {lacking.sum():,} rows, such as "
                f"{panel.describe(int(np.argmax(lacking)))}. Fill them in, or use missing='drop'."
            )
