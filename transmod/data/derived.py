"""Parts of a formula that read other rows, such as ``x > x.median()``.

Each is computed once, from the whole column in the caller's order as patsy would, and becomes a column of the
data. It has no value at any other row.
"""

import ast
from collections.abc import Container, Iterable, Iterator
from contextlib import suppress

import numpy as np
import pandas as pd

from transmod.data import columns
from transmod.data.factors import Coded, Factor, FactorError, Scope, derived_columns
from transmod.data.formula import Formula, column_name
from transmod.data.panel import Panel
from transmod.data.variables import PanelValues
from transmod.support.errors import NoAnswerError

_SUMMARIES = (
    "mean",
    "median",
    "mode",
    "std",
    "var",
    "min",
    "max",
    "sum",
    "quantile",
    "percentile",
    "groupby",
    "ffill",
    "bfill",
    "interpolate",
)
_WRAPPERS = ("C", "I", "offset", "lag", "first", "group_mean")


def derive_columns(formulas: Iterable[Formula], panel: Panel, scope: Scope, outcomes: Container[str]) -> None:
    """Add them to the panel's frame and to the scope."""
    values = PanelValues(panel, scope)
    for code in dict.fromkeys(code for formula in formulas for code in formula.factors):
        for piece in _plain_pieces(ast.parse(code, mode="eval").body, scope, outcomes):
            with suppress(FactorError):  # The design reports it, with the whole factor.
                _derive(ast.unparse(piece), values)


def _plain_pieces(node: ast.expr, scope: Scope, outcomes: Container[str]) -> Iterator[ast.expr]:
    """The largest expressions that depend on the data alone: no outcome, and nothing that learns."""

    def called(item: ast.AST) -> str:
        return item.func.id if isinstance(item, ast.Call) and isinstance(item.func, ast.Name) else ""

    def is_special(item: ast.AST) -> bool:
        if isinstance(item, ast.expr) and column_name(item) in outcomes:
            return True
        return called(item) in ("C", "first", "group_mean") or scope.learner(called(item)) is not None

    if column_name(node) is not None or isinstance(node, ast.Constant):
        return
    children: Iterable[ast.AST]
    if isinstance(node, ast.Call) and (called(node) in _WRAPPERS or is_special(node)):
        children = node.args if called(node) == "te" else node.args[:1]
    elif any(map(is_special, ast.walk(node))):
        children = ast.iter_child_nodes(node)
    else:
        yield node
        return
    for child in children:
        if isinstance(child, ast.expr):
            yield from _plain_pieces(child, scope, outcomes)


def _summarises(code: str, columns: Container[str]) -> bool:
    """Whether it calls a known summary, which may matter in new data even if it changes nothing in these."""
    return any(
        isinstance(node, ast.Call)
        and getattr(node.func, "attr", "").removeprefix("nan") in _SUMMARIES
        and not any(keyword.arg == "axis" for keyword in node.keywords)
        and any(isinstance(item, ast.Name) and item.id in columns for item in ast.walk(node))
        for node in ast.walk(ast.parse(code, mode="eval"))
    )


def _derive(code: str, values: PanelValues) -> None:
    panel, scope = values.panel, values.scope
    factor = Factor(code, scope)
    if not factor.variables or factor.is_variable:
        return
    rows = np.flatnonzero(values.known(factor.variables))
    rows = rows if panel.in_place else rows[np.argsort(panel.source[rows])]
    try:
        given = {item: values[item].take(rows) for item in factor.variables}
        result = factor.evaluate(given, len(rows), broadcast=True)
    except FactorError:  # Some functions refuse missing values.
        rows = rows[values.present(factor.variables)[rows]]
        given = {item: values[item].take(rows) for item in factor.variables}
        result = factor.evaluate(given, len(rows), broadcast=True)
    if not _summarises(code, scope.columns) and not factor.reads_other_rows(given, result):
        return
    places = np.full(len(panel.frame), -1)
    places[panel.source[rows]] = np.arange(len(rows))
    found = [result.values] if isinstance(result, Coded) else list(result)
    scope.derived[code] = {"reads": [item.column for item in factor.variables], "width": len(found)}
    for name, column in zip(derived_columns(code, len(found)), found, strict=True):
        panel.frame[name] = columns.take(column, places)
        scope.columns.append(name)


def no_value_elsewhere(code: str) -> NoAnswerError:
    return NoAnswerError(
        f"{code} depends on its whole column, so it cannot be evaluated at other rows. Use center() or "
        "standardize(), or compute it in the data before fitting."
    )


def carry_over(scope: Scope, fitted: pd.DataFrame | None, frame: pd.DataFrame) -> None:
    """Give the derived columns to other data, which must be rows of the fitted data."""
    for code, entry in scope.derived.items():
        names = derived_columns(code, entry["width"])
        if names[0] in frame.columns:
            continue
        if fitted is None or not (fitted.index.is_unique or fitted.index.equals(frame.index)):
            raise no_value_elsewhere(code)
        rows = fitted.index.get_indexer(frame.index) if fitted.index.is_unique else np.arange(len(frame))
        for name in entry["reads"]:
            ours, theirs = (columns.read(table, name).reset_index(drop=True) for table in (fitted, frame))
            if rows.min() < 0 or not ours.iloc[rows].reset_index(drop=True).equals(theirs):
                raise no_value_elsewhere(code)
        for name in names:
            frame[name] = fitted[name].array.take(rows)
