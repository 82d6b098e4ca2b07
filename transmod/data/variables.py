"""Read the variables of a design from a panel."""

from collections.abc import Container, Hashable, Iterable
from typing import Any

import numpy as np
import pandas as pd

from transmod.data import columns
from transmod.data.columns import Column, take
from transmod.data.design import Design, subset
from transmod.data.factors import Coded, Factor, Scope, Variable
from transmod.data.panel import Panel
from transmod.data.transforms import Memory
from transmod.support.arrays import Array, changes


class PanelValues(dict[Variable, Column]):
    """Each variable at every row of a panel, computed when first asked for."""

    def __init__(self, panel: Panel, scope: Scope, memories: dict[str, list[Memory]] | None = None) -> None:
        super().__init__()
        self.panel = panel
        self.scope = scope
        self.memories = {} if memories is None else memories
        """What the transforms in responses and group means have learned, by their code."""
        self.outcomes: dict[str, Column] = {}
        """The columns that the model explains, as it reads them. Nothing fills them in."""
        self.entry = panel.starts[:-1]
        """The first held-back row of each group, which ``first`` counts from."""
        self.held_back = self.ended = self.future = np.zeros(len(panel), dtype=bool)
        """The rows that group means leave out: history, those after absorption, and those to forecast."""

    def __missing__(self, variable: Variable) -> Column:
        panel = self.panel
        values: Column
        if variable.is_mean:
            values = self._group_mean(variable)
        else:
            values = self.outcomes.get(variable.column)
            values = panel.column(variable.column) if values is None else values
            if variable.kind == "first":
                wanted = panel.position[self.entry] + variable.steps - 1
                rows = np.minimum(np.searchsorted(panel.position, wanted), panel.starts[1:] - 1)
                values = take(values, np.where(panel.position[rows] == wanted, rows, -1)[panel.group])
            elif variable.steps:
                values = take(values, panel.earlier(variable.steps))
        self[variable] = values
        return values

    def enter_at(self, modelled: Array, held_back: int) -> None:
        """Make ``first`` read the steps just before each group's first modelled row, and hold those back."""
        if held_back:
            self.held_back = self.panel.before_first(modelled)
        rows = np.flatnonzero(modelled)
        rows = rows[changes(self.panel.group[rows])]
        earlier = self.panel.earlier(held_back)[rows] if held_back else rows
        self.entry = self.entry.copy()
        self.entry[self.panel.group[rows[earlier >= 0]]] = earlier[earlier >= 0]

    def present(self, variables: Iterable[Variable]) -> Array:
        """Mark the rows in which all of the variables are present."""
        present = np.ones(len(self.panel), dtype=bool)
        for variable in variables:
            present &= ~columns.is_missing(self[variable])
        return present

    def known(self, variables: Iterable[Variable]) -> Array:
        """Mark the rows in which each variable is present, or was recorded as missing.

        A term may fill in such a value, but not a step that nobody saw.
        """
        panel, known = self.panel, np.ones(len(self.panel), dtype=bool)
        for variable in variables:
            seen = ~columns.is_missing(self[variable])
            if variable.kind == "value" and variable.column not in self.outcomes and not seen.all():
                recorded = panel.recorded(variable.column)
                seen |= (
                    np.append(recorded, False)[panel.earlier(variable.steps)] if variable.steps else recorded
                )
            known &= seen
        return known

    def usable(self, design: Design, skip: Container[Variable] = (), strict: bool = False) -> Array:
        """Mark the rows in which every term has a value or, if ``strict``, every column."""
        variables = [item for item in design.variables if item not in skip]
        if strict or all(factor.is_variable for factor in design.factors.values()):
            return self.present(variables)
        given = {item: self[item] for item in variables}
        return np.asarray(self.known(variables) & design.defined(given, len(self.panel), skip))

    def expression(self, code: str) -> tuple[Array, Array | Coded]:
        """The caller's rows at which some code has a value, and those values."""
        factor = Factor(code, self.scope, self.memories.get(code))
        rows = np.flatnonzero(self.known(factor.variables) & (self.panel.source >= 0))
        if not (present := self.present(factor.variables)[rows]).all():
            rows = rows[present | factor.defined(subset(self, rows, factor.variables), len(rows))]
        result = factor.evaluate(subset(self, rows, factor.variables), len(rows))
        if factor.memories:
            self.memories[code] = factor.memories
        return rows, result

    def _group_mean(self, variable: Variable) -> Array:
        rows, result = self.expression(variable.column)
        numbers = (
            columns.as_numbers(variable.column, result.values) if isinstance(result, Coded) else result[0]
        )
        counted = ~self.ended[rows] & ~np.isnan(numbers)
        rows, numbers, n_groups = rows[counted], numbers[counted], len(self.panel.labels)
        # A group with none of the wanted rows falls back on its future ones, and then on its history.
        rank = np.where(self.held_back[rows] & (variable.kind == "mean"), 2, self.future[rows].astype(int))
        group, best = self.panel.group[rows], np.full(n_groups, 2)
        for level in (1, 0):
            best[group[rank == level]] = level
        counted = rank == best[group]
        counts = np.bincount(group[counted], minlength=n_groups)
        means = np.bincount(group[counted], numbers[counted], n_groups) / np.where(counts > 0, counts, np.nan)
        return np.asarray(take(means, self.panel.group))

    def check_text(self, design: Design, is_new: bool) -> None:
        """Refuse text covariates that are mistyped labels, numbers in disguise or marks for missing."""
        for factor in design.factors.values():
            declared = factor.code.startswith("C(")
            for variable in factor.variables:
                if not variable.is_mean and variable.column not in self.outcomes:
                    labels = self._check_text(variable.column, declared)
                    if is_new and factor.takes_labels:
                        remedy = "make the column a Categorical if it is a level"
                        columns.check_no_missing_mark(variable.column, labels, remedy)

    def _check_text(self, name: Hashable, declared: bool) -> list[Any]:
        values = self.panel.column(name)
        stored = columns.read(self.panel.frame, name).dtype
        if not isinstance(values, pd.Categorical) or isinstance(stored, pd.CategoricalDtype):
            return []
        labels = columns.used_levels(values)
        columns.check_spelling(name, labels, "make the column a Categorical if they are distinct")
        if not declared:
            columns.check_not_numbers(name, labels, f"if they are labels, write C({name})")
        return labels
