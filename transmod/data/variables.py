"""Read the variables of a design from a panel."""

from collections.abc import Hashable, Iterable

import numpy as np
import pandas as pd

from transmod.arrays import Array, changes
from transmod.data import columns
from transmod.data.columns import Column, take
from transmod.data.design import Design, subset
from transmod.data.factors import Coded, Factor, Scope, Variable
from transmod.data.panel import Panel


class PanelValues(dict[Variable, Column]):
    """Each variable at every row of a panel, computed when first asked for."""

    def __init__(self, panel: Panel, scope: Scope, outcomes: dict[str, Column] | None = None) -> None:
        super().__init__()
        self.panel = panel
        self.scope = scope
        self.outcomes = outcomes or {}
        """Columns as the model reads them, in place of the panel's."""
        self.entry = panel.starts[:-1]
        """The first held-back row of each group, which ``first`` counts from."""
        self.counted: Array | None = None
        """The rows that group means are taken over, if not all."""

    def __missing__(self, variable: Variable) -> Column:
        panel = self.panel
        values: Column
        if variable.kind == "mean":
            values = self._group_mean(variable.column)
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
        """Make ``first`` read the steps just before each group's first modelled row."""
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

    def expression(self, code: str) -> tuple[Array, Array | Coded]:
        """The rows at which some code can be evaluated, and its values there."""
        factor = Factor(code, self.scope)
        rows = np.flatnonzero(self.present(factor.variables) & (self.panel.source >= 0))
        return rows, factor.evaluate(subset(self, rows, factor.variables), len(rows))

    def _group_mean(self, code: str) -> Array:
        rows, result = self.expression(code)
        numbers = columns.as_numbers(code, result.values) if isinstance(result, Coded) else result[0]
        counted = np.ones(len(rows), dtype=bool) if self.counted is None else self.counted[rows]
        group, n_groups = self.panel.group[rows[counted]], len(self.panel.labels)
        counts = np.bincount(group, minlength=n_groups)
        means: Array = np.bincount(group, numbers[counted], n_groups) / np.where(counts > 0, counts, np.nan)
        return np.asarray(take(means, self.panel.group))

    def check_text(self, design: Design) -> None:
        """Refuse text covariates that are mistyped labels, or numbers in disguise."""
        for factor in design.factors.values():
            for variable in factor.variables:
                if variable.kind != "mean" and variable.column not in self.outcomes:
                    self._check_text(variable.column, declared=factor.code.startswith("C("))

    def _check_text(self, name: Hashable, declared: bool) -> None:
        values = self.panel.column(name)
        stored = columns.read(self.panel.frame, name).dtype
        if isinstance(values, pd.Categorical) and not isinstance(stored, pd.CategoricalDtype):
            labels = columns.used_levels(values)
            columns.check_spelling(name, labels, "make the column a Categorical if they are distinct")
            if not declared:
                columns.check_not_numbers(name, labels, f"if they are labels, write C({name})")
