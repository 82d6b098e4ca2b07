"""One response of a hidden model: its column, its family, and a design for each parameter."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from transmod import families
from transmod.components.layout import Part, prefixed
from transmod.components.states import find_states
from transmod.data import columns
from transmod.data.columns import Column
from transmod.data.design import Design
from transmod.data.factors import Coded, Factor, Scope
from transmod.data.formula import Formula, column_name, parse
from transmod.data.variables import PanelValues
from transmod.families import Family
from transmod.families.base import CERTAIN_LOGIT
from transmod.support.arrays import Array
from transmod.support.checks import nearest


def as_family(given: Any) -> Family:
    """A family from its name, its class or itself."""
    if isinstance(given, str):
        if given not in families.BY_NAME:
            raise ValueError(f"There is no family {given!r}. {nearest(given, families.BY_NAME)}")
        given = families.BY_NAME[given]
    given = given() if isinstance(given, type) else given
    if not isinstance(given, Family):
        raise ValueError(f"family takes a name or an object from tm.families, not {given!r}.")
    return given


def outcome_codes(formula: Formula, family: Family) -> list[str]:
    """The code of each column on the left-hand side."""
    if formula.outcome is None:
        raise ValueError(f"The emission formula {str(formula)!r} needs a response, as in 'x ~ 1'.")
    codes = [term[0] for term in parse(formula.outcome).terms if term]
    if (len(codes) > 1) != family.multivariate:
        raise ValueError(
            "Several responses take a list of formulas, or one formula 'a + b ~ 1' with a family such as "
            f"multivariate_gaussian, which needs at least two. Found {formula.outcome!r} with {family!r}."
        )
    return codes


@dataclass
class Response:
    """``categories`` are the labels behind a response's codes, if it has labels."""

    name: str
    codes: list[str]
    family: Family
    categories: list[Any] | None
    designs: dict[str, Design]
    """By the parameter's label, such as ``"x.mean"``."""

    @classmethod
    def declare(
        cls,
        formula: Formula,
        family: Family,
        states: list[Any],
        categories: list[Any] | None,
        design: Callable[[str, Formula], Design],
    ) -> "Response":
        codes = outcome_codes(formula, family)
        names = [column_name(code) or code for code in codes]
        family = family.with_states(states).bind(categories or names, len(states))
        if family.multivariate and len(family.driven) != len(names):
            raise ValueError(
                f"{type(family).__name__}.driven must name one parameter for each of the columns {names}, "
                f"not {list(family.driven)}."
            )
        designs = {}
        for parameter in family.parameters:
            text = family.formulas.get(parameter, family.formulas.get(family.kind(parameter), "~ 1"))
            label = family.label("_".join(names), parameter)
            own = formula if parameter in family.driven else parse(text)
            if not own.terms:
                raise ValueError(f"The formula for {label} has no terms.")
            if parameter in family.fixed and (own.terms != ((),) or own.random or own.offsets):
                raise ValueError(f"{label} is fixed, so its formula can have no terms but the intercept.")
            designs[label] = design(label, own)
        return cls(", ".join(names), codes, family, categories, designs)

    @property
    def names(self) -> list[str]:
        return [column_name(code) or code for code in self.codes]

    @property
    def located(self) -> list[str]:
        """For each column, the label of the parameter that moves with it."""
        labels = dict(zip(self.family.parameters, self.designs, strict=True))
        return [labels[name] for name in self.family.driven[: len(self.codes)]]

    @property
    def derived_probs(self) -> list[str]:
        """The labels of the categories' probabilities, where those are not the parameters themselves."""
        categories = self.categories if self.family.ordered else None
        return [self.family.label(self.name, f"prob[{label}]") for label in categories or []]

    def columns(self, scope: Scope) -> list[str]:
        return [item.column for code in self.codes for item in Factor(code, scope).variables]

    def parts(self, states: list[Any]) -> list[Part]:
        family, unmatched = self.family, set(self.family.shared)
        parts = []
        for parameter, (name, design) in zip(family.parameters, self.designs.items(), strict=True):
            equations = [f"{name}[{state}]" for state in states]
            fixed = family.fixed_on_link_scale(parameter, len(states))
            free = dict(zip(equations, family.free(parameter, len(states)) & np.isnan(fixed), strict=True))
            ties: dict[str, str] = {}
            for entry in family.shared:
                owner, _, term = entry.partition(":")
                if owner not in (parameter, family.kind(parameter)):
                    term = entry if parameter in family.driven else "-"
                wanted = (
                    {frozenset(item) for item in parse(f"0 + {term}").terms}
                    if term not in ("", "-", "Intercept") and _parses(term)
                    else set()
                )
                for item in design.formula.terms:
                    if term == "" or frozenset(item) in wanted or (term == "Intercept" and not item):
                        ties[":".join(item) or "Intercept"] = entry
            unmatched -= set(ties.values())

            def label(
                equation: str,
                column: str,
                term: str,
                is_random: bool,
                name: str = name,
                ties: Any = ties,
                free: Any = free,
            ) -> str | None:
                is_common = family.random == "shared" if is_random else term in ties
                return prefixed(name if is_common else equation, column) if free[equation] else None

            part = Part.build(name, design, equations, label)
            parts.append(
                replace(part, intercepts=np.nan_to_num(fixed)) if parameter in family.fixed else part
            )
        if unmatched:
            choices = [
                *family.parameters,
                *(term for design in self.designs.values() for term in design.learned["terms"]),
            ]
            raise ValueError(
                f"shared names {min(unmatched)!r}, which is no parameter or term of {self.name!r}. "
                f"{nearest(min(unmatched), choices)}"
            )
        return parts

    def read(self, values: PanelValues, rows: Array) -> tuple[Array, Array]:
        """The response as numbers, and where among the marked rows it is present."""
        numbers = [self.numbers(code, response_column(values, code)) for code in self.codes]
        found = np.array(numbers) if len(numbers) > 1 else numbers[0][None]
        present = rows & ~np.isnan(found).all(axis=0)
        if not self.family.takes_partial_rows and (partial := present & np.isnan(found).any(axis=0)).any():
            raise ValueError(
                f"Only some of {self.name} are missing in {partial.sum():,} rows, such as "
                f"{values.panel.describe(int(np.argmax(partial)))}. Set the others to NaN there, or give "
                f"{type(self.family).__name__} a logpdf that allows for NaN and takes_partial_rows = True."
            )
        if self.family.trials is not None:
            found = np.vstack([found, self.trials(values)])
            present &= ~np.isnan(found[1])
        y = found[0] if len(found) == 1 else found
        at = np.flatnonzero(present) if not present.all() else slice(None)
        wrong = np.isinf(found[:, at]).any(axis=0) | ~self.family.supports(y[..., at])
        if wrong.any():
            row = np.flatnonzero(present)[np.argmax(wrong)]
            note, remedy = "", self.family.support
            if np.isinf(found[:, row]).any():
                note, remedy = " (infinite)", "finite numbers; set it to NaN if it is missing"
            raise ValueError(
                f"{self.name!r} is {' of '.join(f'{x:g}' for x in found[:, row])} at "
                f"{values.panel.describe(row)}{note}, one of "
                f"{wrong.sum():,} values outside the support. The family "
                f"{self.family.name or type(self.family).__name__} takes {remedy}."
            )
        return y, present

    def trials(self, values: PanelValues) -> Array:
        trials = self.family.trials
        if isinstance(trials, str):
            return columns.as_numbers(trials, values.panel.column(trials))
        return np.full(len(values.panel), trials, dtype=float)

    def numbers(self, code: str, column: Column) -> Array:
        if self.categories is None:
            return columns.as_numbers(code, column)
        codes = columns.recode(column, self.categories)
        if codes.min() < -1:
            raise ValueError(
                f"{code} has the category {columns.plain(column[np.argmin(codes)])!r}, which the fit has not "
                f"seen. Its categories are {self.categories}."
            )
        return np.where(codes < 0, np.nan, codes)

    def linked(self, given: Mapping[str, Any], current: list[Array]) -> list[Array]:
        """Each parameter by state on the link scale, from the natural values given and the current others."""
        natural = self.family.natural(current)
        for number, name in enumerate(self.designs):
            if name in given:
                if np.shape(given[name]) not in ((), (1,), current[0].shape):
                    raise ValueError(
                        f"{name!r} needs one value, or one for each of the {len(current[0])} states."
                    )
                natural[number] = np.broadcast_to(np.asarray(given[name], dtype=float), current[0].shape)
        linked = self.family.linked(natural)
        for name, link, eta in zip(self.designs, self.family.parameters.values(), linked, strict=True):
            if np.isnan(eta).any() or (link != "logit" and np.isinf(eta).any()):
                raise ValueError(f"{name!r} cannot be {given.get(name)!r}, which is outside its range.")
        return [np.nan_to_num(eta, posinf=CERTAIN_LOGIT, neginf=-CERTAIN_LOGIT) for eta in linked]

    def placeholder(self) -> Any:
        """Some value that the family can produce."""
        if self.categories:
            return self.categories[0]
        return 0 if self.family.discrete else float(np.clip(0.5, *self.family.mean_range))

    def labelled(self, numbers: Array) -> Any:
        """Simulated values as the caller's labels."""
        if self.categories is None:
            return numbers
        codes = np.nan_to_num(numbers, nan=-1).astype(int)
        if self.family.ordered and not _sorted_numbers(self.categories):  # Else the order would be lost.
            return columns.categorical(codes, self.categories, ordered=True)
        return columns.take(pd.Index(self.categories).array, codes)


def _sorted_numbers(labels: list[Any]) -> bool:
    return all(isinstance(label, int | float) for label in labels) and labels == sorted(labels)


def _parses(term: str) -> bool:
    try:
        parse(f"0 + {term}")
    except ValueError:
        return False
    return True


def response_column(values: PanelValues, code: str) -> Column:
    """A left-hand side at every row of the panel."""
    # Simulation stores a computed response under its code.
    name = code if code in values.panel.frame.columns else column_name(code)
    if name is not None:
        return values.panel.observed(values.scope.find(name) or name)
    rows, result = values.expression(code)
    places = np.full(len(values.panel), -1)
    places[rows] = np.arange(len(rows))
    return columns.take(result.values if isinstance(result, Coded) else result[0], places)


def _ordered_categories(code: str, column: Column) -> list[Any]:
    """The categories that occur, from lowest to highest. Cuts around any other are not identified."""
    labels = find_states(code, column, None, (), ordered=False, declared=True)
    if not (isinstance(column, pd.Categorical) and column.ordered):
        if text := [label for label in labels if isinstance(label, str)]:
            raise ValueError(
                f"The ordinal response {code!r} has labels with no stated order, such as {text[0]!r}. Make "
                "the column pd.Categorical(..., categories=[lowest, ..., highest], ordered=True)."
            )
        labels = sorted(labels)
    if len(labels) < 2:
        raise ValueError(f"The ordinal response {code!r} needs two categories or more, but has {labels}.")
    return labels


def find_categories(values: PanelValues, formula: Formula, family: Family) -> list[Any] | None:
    """The labels of a categorical response, or the two labels of a Bernoulli one."""
    if not (family.predicts_categories or family.binary):
        return None
    code = outcome_codes(formula, family)[0]
    column = response_column(values, code)
    if family.ordered:
        return _ordered_categories(code, column)
    if family.binary and not isinstance(column, pd.Categorical):
        return None
    labels = find_states(code, column, None, (), ordered=False, declared=False)
    if family.binary:
        if set(labels) <= {0, 1}:
            return [False, True] if isinstance(labels[0], bool) else [0, 1]
        if len(labels) != 2:
            raise ValueError(
                f"{code} has the labels {labels[:8]}. The family bernoulli takes {family.support}."
            )
    return labels
