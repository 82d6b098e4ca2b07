"""The steps that every kind of model takes from a panel to a sample."""

from collections.abc import Container, Iterable, Mapping

import numpy as np

from transmod.components.sample import Sample, Units, Weights
from transmod.core.structure import Structure
from transmod.data import columns
from transmod.data.columns import Column
from transmod.data.design import Design, Rows
from transmod.data.factors import Variable
from transmod.data.panel import Panel
from transmod.support.arrays import Array, changes
from transmod.support.errors import warn


class SampleBuilder:
    """Reads the variables and the weights, and accounts for every row.

    A kind of model decides only what role each row has, and calls ``weigh`` and then ``finish``.
    """

    def __init__(self, structure: Structure, panel: Panel, outcomes: dict[str, Column]) -> None:
        """``outcomes`` are the columns that the model explains and that its formulas may lag."""
        self.structure, self.panel = structure, panel
        self.values = structure.values_in(panel)
        self.values.outcomes = outcomes
        self.notes: list[str] = []
        for design in structure.designs.values():
            self.values.check_text(design, structure.is_new)

    def check_complete(self, names: list[str], rows: Array) -> None:
        """Under ``missing="raise"``, refuse a missing value in the marked rows of some columns."""
        if self.structure.options["missing"] != "raise":
            return
        for name in names:
            lacking = rows & (self.panel.source >= 0) & columns.is_missing(self.panel.observed(name))
            if lacking.any():
                raise ValueError(
                    f"Column {name!r} is missing in {lacking.sum():,} rows, such as "
                    f"{self.panel.describe(int(np.argmax(lacking)))}. Fill them in, or use missing='drop'."
                )

    def usable(self, design: Design, skip: Container[Variable] = ()) -> Array:
        """Mark the rows in which a design has a value, apart from the variables to skip."""
        return self.values.usable(design, skip, strict=self.structure.options["missing"] == "complete")

    def compared(self, role: str) -> Array:
        """Mark the rows that a comparison with other fits keeps in some role."""
        only = self.structure.only
        if only is None or role not in only:
            return np.ones(len(self.panel), dtype=bool)
        return np.isin(self.panel.position, only[role])

    def weigh(self, needed: Array, by_row: bool) -> Array:
        """Read the weights of the marked rows, and mark the rows whose weight is not zero."""
        options = self.structure.options
        is_weighted = options["freq_weights"] is not None or options["sampling_weights"] is not None
        rows = np.flatnonzero(needed) if is_weighted else np.zeros(0, dtype=int)
        self.weights = Weights.read(self.panel, options, rows, by_row)
        return self.weights.positive(self.panel.group)

    def note_filled_terms(self, design: Design, variables: Iterable[Variable], used: Array) -> None:
        """A comparison such as ``x > 0`` is False where ``x`` is missing, which should not go unnoticed."""
        if all(factor.is_variable for factor in design.factors.values()):
            return
        for variable in variables:
            if count := np.count_nonzero(used & columns.is_missing(self.values[variable])):
                note = (
                    f"{variable} is missing in {count:,} used rows, where its term has a value all the same."
                )
                if note not in self.notes:
                    self.notes.append(note)
                return

    def warn_of_cut_rows(self, cut: Array, kept: Array) -> None:
        if self.structure.is_new and self.structure.only is None and cut.sum() > kept.sum():
            warn(
                f"{cut.sum():,} rows follow a gap that cannot be summed over, and only {kept.sum():,} are "
                "used: with random effects, starting again there would bias the lags. Fill in what is "
                "missing at those steps. In long series the bias is small, and restart=True keeps the rows."
            )

    def finish(
        self,
        modelled: Array,
        moves: Array,
        designs: dict[str, Rows],
        roles: dict[str, Array],
        reasons: Mapping[str, Array],
        need_unit: Array,
    ) -> Sample:
        """``reasons`` mark why rows may be unused, and ``need_unit`` those that must name their unit."""
        column = self.structure.random_column
        units = Units.read(self.panel, column, self.weights, np.flatnonzero(need_unit) if column else moves)
        unused = self._count_unused(modelled, reasons)
        return Sample(self.values, self.weights, units, modelled, moves, designs, roles, unused, self.notes)

    def _count_unused(self, used: Array, reasons: Mapping[str, Array]) -> dict[str, int]:
        """The caller's unused rows, each under the first reason that applies."""
        given = self.panel.source >= 0
        counts, left = {"empty": len(self.panel.frame) - int(given.sum())}, np.flatnonzero(given & ~used)
        for reason, marks in reasons.items():
            applies = marks[left]
            counts[reason], left = int(applies.sum()), left[~applies]
        counts["other"] = len(left)
        return {reason: count for reason, count in counts.items() if count}


def after_first_run(panel: Panel, running: Array, informative: Array) -> tuple[Array, Array]:
    """Mark the running rows that come before, and after, the group's first unbroken run with any data."""
    run = np.cumsum(running & (changes(panel.group) | ~np.roll(running, 1)))
    rows = np.flatnonzero(running & informative)
    rows = rows[changes(panel.group[rows])]
    first = np.full(len(panel.labels), -1)
    first[panel.group[rows]] = run[rows]
    own = first[panel.group]
    return running & (run < own), running & (run > own) & (own >= 0)
