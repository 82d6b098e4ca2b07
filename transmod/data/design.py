"""A formula's design matrix, which once learned can be evaluated at any rows."""

import zlib
from collections.abc import Container
from dataclasses import dataclass, field
from math import prod
from typing import Any

import numpy as np
import pandas as pd
import patsy

from transmod.data import columns
from transmod.data.factors import Coded, Factor, Scope, Values, Variable
from transmod.data.formula import Formula, Term
from transmod.support.arrays import Array, distinct_rows
from transmod.support.checks import check_limit
from transmod.support.errors import NoAnswerError
from transmod.support.threads import in_threads

_GLANCED_ROWS = 1_000
"""At most so many rows, evenly spread, are read to guess whether a column is binary."""


@dataclass
class Rows:
    """Design rows, stored once for each distinct pattern."""

    matrix: Array
    """(columns, patterns). A pattern that the design knows nothing about is NaN."""
    index: Array
    """Each row's pattern."""
    categories: dict[str, Array] = field(default_factory=dict)
    """The code at each pattern of every factor that is categorical or has two values."""


class Design:
    """The columns of a formula: fixed terms, then random terms, then offsets.

    patsy decides the coding and the names. They are kept as plain data in ``learned``, from which the
    matrix is built, because patsy's own objects cannot be saved and are slow on long columns.
    """

    def __init__(self, formula: Formula, scope: Scope, learned: dict[str, Any] | None = None) -> None:
        self.formula = formula
        self.learned: dict[str, Any] = learned or {}
        memories = self.learned.get("transforms", {})
        self.factors = {code: Factor(code, scope, memories.get(code)) for code in formula.factors}
        self.variables = list(
            dict.fromkeys(item for factor in self.factors.values() for item in factor.variables)
        )

    @property
    def names(self) -> list[str]:
        """The name of every column."""
        return list(self.learned["names"])

    def section(self, section: int | str) -> Array:
        """The columns of ``"fixed"``, of ``"offset"``, or of a random term by its number."""
        return np.array([i for i, item in enumerate(self.learned["sections"]) if item == section], dtype=int)

    @property
    def deepest_lag(self) -> int:
        return max((item.steps for item in self.variables if item.kind == "value"), default=0)

    def at(self, values: Values, rows: Array, lenient: Container[str] = ()) -> Rows:
        """The design at some complete rows."""
        return self.evaluate(subset(values, rows, self.variables), len(rows), lenient=lenient)

    def defined(self, values: Values, n_rows: int, skip: Container[Variable] = ()) -> Array:
        """Mark the rows in which no factor is missing, whatever the variables ``skip`` turn out to be."""
        defined = np.ones(n_rows, dtype=bool)
        for factor in self.factors.values():
            others = [item for item in factor.variables if item not in skip]
            if len(others) == len(factor.variables):
                defined &= factor.defined(values, n_rows)
            else:
                for item in others:
                    defined &= ~columns.is_missing(values[item])
        return defined

    def distinct(self, values: Values, n_rows: int, skip: Container[Variable] = ()) -> tuple[Array, Array]:
        """A row for each combination of the variables, and each row's combination."""
        return distinct_values([values[item] for item in self.variables if item not in skip], n_rows)

    def evaluate(
        self, values: Values, n_rows: int, *, lenient: Container[str] = (), split: Array | None = None
    ) -> Rows:
        """The design at complete rows. The first call learns levels and transforms from them.

        An unseen level is an error, unless it comes from one of the columns ``lenient``; its pattern is
        then NaN. Rows that differ in the codes ``split`` never share a pattern.
        """
        if n_rows == 0 and self.learned:
            return Rows(np.zeros((len(self.names), 1)), np.zeros(0, dtype=int))
        found = {code: factor.evaluate(values, n_rows) for code, factor in self.factors.items()}
        if not self.learned:
            self._learn(found, values, n_rows)
        for code, checksum in self.learned["whole_column"].items():
            if n_rows != self.learned["n_rows"] or checksum not in (None, self._checksum(code, values)):
                raise NoAnswerError(
                    f"{code} depends on its whole column, so it cannot be evaluated at other rows. Use "
                    "center() or standardize(), or compute it in the data before fitting."
                )
        coded = {code: self._checked(code, result, values, lenient) for code, result in found.items()}
        examples, index = _patterns([*coded.values(), *([] if split is None else [split])], n_rows)
        if examples is not None:
            coded = {code: result[..., examples] for code, result in coded.items()}
        matrix = self._build(coded, n_rows if examples is None else len(examples))
        categories = {
            code: result.astype(np.int16) if result.ndim == 1 else result[0] != result[0, 0]
            for code, result in coded.items()
            if result.ndim == 1 or (len(result) == 1 and _is_binary(result[0]))
        }
        return Rows(matrix, index, categories)

    def _checked(self, code: str, result: Array | Coded, values: Values, lenient: Container[str]) -> Array:
        """Finite numbers, or positions in the learned levels."""
        levels = self.learned["levels"].get(code)
        variables = self.factors[code].variables
        if levels is None:
            numbers = columns.as_numbers(code, result.values)[None] if isinstance(result, Coded) else result
            if not np.isfinite(numbers).all():
                row = np.argmin(np.isfinite(numbers).all(axis=0))
                where = ", ".join(f"{item} is {values[item][row]}" for item in variables)
                raise NoAnswerError(
                    f"{code} is infinite or undefined where {where}. Correct those values or set them to NaN."
                )
            return numbers
        labels = result.values if isinstance(result, Coded) else columns.as_levels(result[0])
        codes = columns.recode(labels, levels)
        if codes.min(initial=0) < 0 and not any(item.column in lenient for item in variables):
            raise NoAnswerError(
                f"{code} has the level {labels[np.argmin(codes)]!r}, which the fit has not seen. Its levels "
                f"are {levels[:12]}. Use one of those, or refit with rows that have the new level."
            )
        return codes

    def _learn(self, found: dict[str, Array | Coded], values: Values, n_rows: int) -> None:
        examples: dict[str, Any] = {}
        levels, contrasts = {}, {}
        for code, result in found.items():
            if isinstance(result, Coded):
                used = columns.used_levels(result.values)
                levels[code] = used if result.levels is None else [x for x in result.levels if x in used]
                contrasts[code] = result.contrast
                reference = getattr(result.contrast, "reference", getattr(result.contrast, "omit", None))
                if reference in self.factors[code].levels_in_data and reference not in used:
                    raise ValueError(
                        f"No row that the fit uses has the reference level of {code}. Its levels there are "
                        f"{used[:12]}. Choose one of those."
                    )
            else:
                examples[code] = np.zeros((1, len(result)))
        widths = {code: len(levels.get(code, result)) for code, result in found.items()}
        for term in self.formula.terms:
            remedy = (
                f"The term {':'.join(term)} has that many columns; is one of its factors an id or a number?"
            )
            check_limit("parameters", prod(max(widths[code] - 1, 1) for code in term), remedy)
        for code, labels in levels.items():
            examples[code] = patsy.builtins.C(labels[:1], contrasts[code], levels=labels)
        learned: dict[str, Any] = {"levels": levels, "names": [], "terms": [], "sections": [], "blocks": []}
        sections: list[tuple[int | str, tuple[Term, ...]]] = [("fixed", self.formula.terms)]
        sections += [(number, random.terms) for number, random in enumerate(self.formula.random)]
        sections += [("offset", tuple((code,) for code in self.formula.offsets))]
        for section, terms in sections:
            for name, label, block in _coding(terms, examples):
                learned["blocks"].append(block)
                learned["names"] += name
                learned["terms"] += [label] * len(name)
                learned["sections"] += [section] * len(name)
        learned["transforms"] = {code: factor.memories for code, factor in self.factors.items()}
        # Most such factors have become columns of the data. Those of the outcome or of a transform cannot.
        learned["whole_column"] = {
            code: self._checksum(code, values)
            for code, factor in self.factors.items()
            if factor.reads_other_rows(values, found[code])
        }
        self.learned = {**learned, "n_rows": n_rows}

    def _checksum(self, code: str, values: Values) -> int:
        """Tells a factor's inputs from others of the same length."""
        inputs = [pd.Series(values[item]).astype(str) for item in self.factors[code].variables]
        return zlib.crc32("\0".join(pd.concat(inputs)).encode())

    def _build(self, coded: dict[str, Array], n_patterns: int) -> Array:
        n_columns = len(self.learned["names"])
        check_limit(
            "design cells", n_columns * n_patterns, "Use fewer terms, or round continuous covariates."
        )
        matrix = np.empty((n_columns, n_patterns))
        spans = [slice(start, start + 32_768) for start in range(0, n_patterns, 32_768)]
        in_threads(
            lambda span: self._fill(
                matrix[:, span], {code: values[..., span] for code, values in coded.items()}
            ),
            spans,
        )
        return matrix

    def _fill(self, matrix: Array, coded: dict[str, Array]) -> None:
        filled = 0
        for block in self.learned["blocks"]:
            product = np.ones((1, 1))
            for code, contrast in block:
                factor = (
                    coded[code] if contrast is None else contrast.T.take(coded[code], axis=1, mode="clip")
                )
                # patsy's order: the leftmost factor changes fastest.
                product = (factor[:, None] * product).reshape(len(factor) * len(product), matrix.shape[1])
            matrix[filled : filled + len(product)] = product
            filled += len(product)
        for code in self.learned["levels"]:
            if coded[code].min(initial=0) < 0:
                matrix[:, coded[code] < 0] = np.nan


def _coding(terms: tuple[Term, ...], examples: dict[str, Any]) -> list[tuple[list[str], str, list[Any]]]:
    """patsy's column names, term and (factor, contrast matrix) pairs for each block of columns."""
    if terms in ((), ((),)):
        return [(["Intercept"], "Intercept", [])] * len(terms)
    termlist = [patsy.Term([patsy.LookupFactor(code) for code in term]) for term in terms]
    try:
        (info,) = patsy.design_matrix_builders(
            [termlist], lambda: iter([examples]), patsy.EvalEnvironment([])
        )
    except (patsy.PatsyError, IndexError, TypeError, ValueError) as error:
        raise ValueError(f"Cannot code the factors {list(examples)}: {error}") from None
    names = iter(info.column_names)
    return [
        (
            [next(names) for _ in range(part.num_columns)],
            term.name(),
            [
                (item.name(), getattr(part.contrast_matrices.get(item), "matrix", None))
                for item in part.factors
            ],
        )
        for term, parts in info.term_codings.items()
        for part in parts
    ]


def _is_binary(numbers: Array) -> bool:
    return len(np.unique(numbers[:: len(numbers) // _GLANCED_ROWS + 1 | 1])) <= 2


def _patterns(factors: list[Array], n_rows: int) -> tuple[Array | None, Array]:
    """A row of each distinct pattern and each row's pattern; no rows if few patterns would repeat."""
    numbers = [row for factor in factors if factor.ndim == 2 for row in factor]
    if any(len(pd.unique(row[:2000])) > 0.6 * 2000 for row in numbers):
        return None, np.arange(n_rows)
    coded = [
        (factor, int(factor.max(initial=0)) + 1)
        if factor.min(initial=0) >= 0
        else (factor + 2, int(factor.max()) + 3)
        for factor in factors
        if factor.ndim == 1
    ]
    for row in numbers:
        codes, found = columns.factorize(row)
        coded.append((codes, len(found)) if codes.min(initial=0) >= 0 else (codes + 1, len(found) + 1))
    return distinct_rows(coded, n_rows)


def distinct_values(found: list[Any], n_rows: int) -> tuple[Array, Array]:
    """A row for each combination of some clean columns, and each row's combination."""
    examples, index = _patterns(
        [x[None] if isinstance(x, np.ndarray) else columns.as_levels(x).codes.astype(int) for x in found],
        n_rows,
    )
    return index if examples is None else examples, index


def subset(values: Values, rows: Array, variables: list[Variable]) -> dict[Variable, Any]:
    """Some of the variables at some of the rows."""
    return {variable: values[variable].take(rows) for variable in variables}
