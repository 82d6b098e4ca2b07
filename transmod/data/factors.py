"""Evaluate one factor of a formula from the panel variables that it reads."""

import ast
import builtins
import copy
import unicodedata
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import pandas as pd
import patsy.builtins

from transmod.data import columns
from transmod.data.columns import Column
from transmod.data.formula import Formula, column_name, steps_argument
from transmod.data.transforms import Memory, with_memory
from transmod.support.arrays import Array
from transmod.support.checks import nearest
from transmod.support.tolerances import NEGLIGIBLE, ROUNDING


class FactorError(ValueError):
    """A factor's code fails on some values, or does not give one result for each row."""


class Variable(NamedTuple):
    """One input of a design. Setting these evaluates the design at any history and time."""

    column: str
    """A column's name; for a group mean, the code that is averaged."""
    kind: str = "value"
    """``"value"``, ``"first"``, ``"mean"`` or, with the held-back rows, ``"mean of all"``. Or ``"factor"``,
    which stands for a whole factor and is named by its code."""
    steps: int = 0
    """The lag of a value, or which held-back step ``first`` reads."""

    def __str__(self) -> str:
        if self.kind == "value":
            return f"lag({self.column}, {self.steps})" if self.steps else self.column
        return f"{'group_mean' if self.is_mean else self.kind}({self.column})"

    @property
    def is_mean(self) -> bool:
        return self.kind in ("mean", "mean of all")


Values: TypeAlias = Mapping[Variable, Column]


class Coded(NamedTuple):
    """What ``C(...)`` returns."""

    values: pd.Categorical
    contrast: Any = None
    levels: list[Any] | None = None


def _as_coded(data: Any, contrast: Any = None, levels: Iterable[Any] | None = None) -> Coded:
    values = data.values if isinstance(data, Coded) else columns.as_levels(columns.clean(data))
    return Coded(values, contrast, None if levels is None else [columns.plain(level) for level in levels])


_FUNCTIONS = {
    **{name: getattr(patsy.builtins, name) for name in patsy.builtins.__all__},
    "C": _as_coded,
    "offset": lambda values: values,
}


@dataclass
class Scope:
    """What the names in a model's formulas mean."""

    columns: list[str]
    objects: dict[str, Any] = field(default_factory=dict)
    """The caller's functions and constants that the formulas use."""
    text: list[str] = field(default_factory=list)
    """The columns of labels that were no Categorical, and so are none in a formula's code."""
    derived: dict[str, dict[str, Any]] = field(default_factory=dict)
    """The code that has become columns of the data, with the columns that it ``reads`` and its ``width``."""
    time: Any = None
    """The column that ``after`` reads."""

    def capture(self, formulas: Iterable[Formula], namespace: Mapping[str, Any]) -> None:
        """Keep just the objects that the formulas name."""
        for formula in formulas:
            for code in [*formula.factors, *filter(None, [formula.outcome])]:
                tree = ast.parse(code, mode="eval")
                called = {id(node.func) for node in ast.walk(tree) if isinstance(node, ast.Call)}
                for node in ast.walk(tree):
                    if not isinstance(node, ast.Name) or node.id in ("C", "Q", "lag", "first", "group_mean"):
                        continue
                    if node.id in namespace and (id(node) in called or self.find(node.id) is None):
                        found = namespace[node.id]
                        if found is _FUNCTIONS.get(node.id):
                            continue
                        if id(node) not in called or (callable(found) and node.id not in ("I", "offset")):
                            is_mutable = isinstance(found, dict | list | set | np.ndarray | pd.Series)
                            self.objects[node.id] = copy.deepcopy(found) if is_mutable else found

    def learner(self, function: str) -> Callable[..., Any] | None:
        """The named function in the form that takes a memory, if it learns from the data."""
        return with_memory(self.objects.get(function, _FUNCTIONS.get(function)))

    def find(self, name: str) -> str | None:
        """The column that a name refers to. Python normalises the accents in identifiers."""
        if name in self.columns:
            return name
        return next((item for item in self.columns if unicodedata.normalize("NFKC", item) == name), None)


def derived_columns(code: str, width: int) -> list[str]:
    return [code] if width == 1 else [f"{code}[{number}]" for number in range(width)]


class _Rewriter(ast.NodeTransformer):
    """Replace columns by arguments. A lag of an expression is that expression of the lags."""

    def __init__(self, scope: Scope) -> None:
        self.scope = scope
        self.variables: list[Variable] = []
        self.transforms: list[Callable[..., Any]] = []
        self.context = Variable("")
        self.local_names: set[str] = set()

    def argument(self, variable: Variable) -> ast.Name:
        if variable not in self.variables:
            self.variables.append(variable)
        return ast.Name(f"_variable{self.variables.index(variable)}", ast.Load())

    def visit(self, node: ast.AST) -> Any:
        code = ast.unparse(node) if self.scope.derived and isinstance(node, ast.expr) else None
        if code not in self.scope.derived:
            return super().visit(node)
        names = derived_columns(code, self.scope.derived[code]["width"])
        found: list[ast.expr] = [self.argument(self.context._replace(column=name)) for name in names]
        return found[0] if len(found) == 1 else ast.Call(ast.Name("_side_by_side", ast.Load()), found, [])

    def visit_Name(self, node: ast.Name) -> ast.expr:
        if node.id in self.local_names:
            return node
        name = self.scope.find(node.id)
        if name is not None:
            return self.argument(self.context._replace(column=name))
        if (
            node.id in self.scope.objects
            or node.id in _FUNCTIONS
            or node.id in ("int", "float", "str", "bool")
        ):
            return node
        raise ValueError(f"The data have no column {node.id!r}. {nearest(node.id, self.scope.columns)}")

    def visit_Call(self, node: ast.Call) -> ast.expr:
        function = node.func.id if isinstance(node.func, ast.Name) else None
        if function == "Q":
            name = column_name(node)
            if name not in self.scope.columns:
                raise ValueError(f"The data have no column {name!r}. {nearest(name, self.scope.columns)}")
            return self.argument(self.context._replace(column=name))
        if function == "group_mean":
            options = [ast.unparse(keyword) for keyword in node.keywords]
            if len(node.args) != 1 or options not in ([], ["all_rows=False"], ["all_rows=True"]):
                raise ValueError(
                    f"Write group_mean(x) or group_mean(x, all_rows=True), not {ast.unparse(node)}."
                )
            kind = "mean of all" if options == ["all_rows=True"] else "mean"
            return self.argument(Variable(ast.unparse(node.args[0]), kind))
        if function == "after" and function not in self.scope.objects:
            if self.scope.time is None or len(node.args) != 1 or node.keywords:
                raise ValueError("after(c) takes one time, and needs the model's time=.")
            time = self.argument(self.context._replace(column=self.scope.time))
            return ast.BinOp(
                ast.Constant(1.0), ast.Mult(), ast.Compare(time, [ast.GtE()], [self.visit(node.args[0])])
            )
        if function in ("lag", "first"):
            outer, steps = self.context, steps_argument(node)
            if outer.kind == "first":
                raise ValueError(f"first(...) cannot hold {ast.unparse(node)}. Use first(v, k) for step k.")
            self.context = (
                Variable("", "first", steps)
                if function == "first"
                else Variable("", steps=outer.steps + steps)
            )
            inner: ast.expr = self.visit(node.args[0])
            self.context = outer
            return inner
        node.args = [self.visit(argument) for argument in node.args]
        node.keywords = [self.visit(keyword) for keyword in node.keywords]
        if function is None:
            node.func = self.visit(node.func)
            return node
        known = {**vars(builtins), **_FUNCTIONS, **self.scope.objects}
        if function not in known:
            choices = [*_FUNCTIONS, "lag", "lags", "first", "group_mean", "after"]
            raise ValueError(f"Unknown function {function!r} in the formula. {nearest(function, choices)}")
        if learner := self.scope.learner(function):
            node.func = ast.Name(f"_transform{len(self.transforms)}", ast.Load())
            self.transforms.append(learner)
        return node


class Factor:
    """A piece of Python code in a formula."""

    def __init__(self, code: str, scope: Scope, memories: list[Memory] | None = None) -> None:
        tree = ast.parse(code, mode="eval")
        rewriter = _Rewriter(scope)
        rewriter.local_names = {
            node.arg if isinstance(node, ast.arg) else node.id
            for node in ast.walk(tree)
            if isinstance(node, ast.arg) or (isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store))
        }
        tree = ast.fix_missing_locations(rewriter.visit(tree))
        self.code = code
        self.variables = rewriter.variables
        self.is_variable = isinstance(tree.body, ast.Name) and bool(self.variables)
        self._transforms = rewriter.transforms
        self.memories = memories or [{} for _ in self._transforms]
        """What each of the factor's transforms has learned."""
        self.levels_in_data: list[Any] = []
        """A categorical factor's levels in every row, used or not, once ``defined`` has looked."""
        self._compiled = None if self.is_variable else compile(tree, "<formula>", "eval")
        self._objects = scope.objects
        # C() would only turn text back into categories.
        only_coded = code.startswith("C(") and isinstance(getattr(tree.body, "args", [None])[0], ast.Name)
        self._text = [] if only_coded else scope.text
        self.takes_labels = self.is_variable or only_coded
        """Whether a column's labels become the factor's levels as they are."""

    def evaluate(self, values: Values, n_rows: int, broadcast: bool = False) -> Array | Coded:
        """Numbers with one row per column, or categories. With ``broadcast`` one number serves every row."""
        if (given := values.get(Variable(self.code, "factor"))) is not None:
            return self._classify(given, n_rows)
        learners = [
            partial(function, memory)
            for function, memory in zip(self._transforms, self.memories, strict=True)
        ]
        result = self._run(values, learners)
        return self._classify(
            np.full(n_rows, result) if broadcast and np.isscalar(result) else result, n_rows
        )

    def _run(self, values: Values, transforms: list[Any]) -> Any:
        if self._compiled is None:
            return values[self.variables[0]]
        namespace = {**_FUNCTIONS, **self._objects, "_side_by_side": lambda *parts: np.column_stack(parts)}
        namespace.update({f"_transform{i}": item for i, item in enumerate(transforms)})
        for number, item in enumerate(self.variables):
            namespace[f"_variable{number}"] = _as_series(values[item], item.column in self._text)
        try:
            with np.errstate(all="ignore"):
                result = eval(self._compiled, namespace)
                return (
                    columns.clean(result)
                    if not isinstance(result, Coded) and np.ndim(result) == 1
                    else result
                )
        except Exception as error:
            text = [item for item in self.variables if isinstance(values[item], pd.Categorical)]
            hint = f" {text[0]} holds categories or text; .astype(float) makes numbers of it." if text else ""
            raise FactorError(f"Cannot evaluate {self.code}: {error}.{hint}") from None

    def _classify(self, result: Any, n_rows: int) -> Array | Coded:
        if isinstance(result, pd.Categorical):
            result = Coded(result)
        if isinstance(result, pd.api.extensions.ExtensionArray):
            raise FactorError(
                f"{self.code} holds dates or durations. Use C({self.code}) for one effect per value, or make "
                "a numeric column such as days since the start."
            )
        shape = result.values.shape if isinstance(result, Coded) else np.shape(result)
        if not self.variables or shape[:1] != (n_rows,) or len(shape) > 2:
            raise FactorError(f"{self.code} must give one value per row, from columns of the data.")
        if isinstance(result, Coded):
            return result
        return np.asarray(result, dtype=float).reshape(n_rows, shape[1] if len(shape) > 1 else 1).T

    def defined(self, values: Values, n_rows: int) -> Array:
        """Mark the rows in which the factor is not missing, as patsy would find. Its columns may be."""
        present = np.ones(n_rows, dtype=bool)
        for item in self.variables:
            present &= ~columns.is_missing(values[item])
        # A transform is missing where its arguments are, and must not learn from these rows.
        stand_ins = [lambda first, *_, **__: first] * len(self._transforms)
        if not self.is_variable:
            with suppress(FactorError):
                result = self._classify(self._run(values, stand_ins), n_rows)
                if isinstance(result, Coded):
                    self.levels_in_data = columns.used_levels(result.values)
                    return ~columns.is_missing(result.values)
                defined = ~np.isnan(result).any(axis=0)
                return np.asarray(defined & present if self.code.startswith("te(") else defined)
        return present

    def reads_other_rows(self, values: Values, result: Array | Coded) -> bool:
        """Whether the factor, like ``x - x.mean()``, would change if other rows were left out.

        The rows that could show it are tried alone, and an even spread of rows is tried in reverse.
        """
        if self.is_variable:
            return False
        outputs = [result.values] if isinstance(result, Coded) else [result[0], result[-1]]
        n_rows = len(outputs[0])
        telling = {
            row for column in [*outputs, *map(values.get, self.variables)] for row in _extremes(column)
        }
        spread = np.arange(n_rows)[:: -(n_rows // 97 + 2)]
        for rows in [spread, *(np.array([row]) for row in sorted(telling))]:
            try:
                again = self.evaluate({item: values[item].take(rows) for item in self.variables}, len(rows))
            except FactorError:
                return True
            if isinstance(result, Coded) or isinstance(again, Coded):
                if _labels(again, np.arange(len(rows))) != _labels(result, rows):
                    return True
            elif len(again) != len(result) or not np.allclose(
                again,
                result[:, rows],
                rtol=NEGLIGIBLE,
                atol=ROUNDING * np.abs(np.nan_to_num(again)).max(),
                equal_nan=True,
            ):
                return True
        return False


def _extremes(column: Column) -> list[int]:
    """The rows of the least and the greatest value, and the last with a missing one."""
    lacking = columns.is_missing(column)
    rows = np.flatnonzero(~lacking)
    found = np.flatnonzero(lacking)[-1:].tolist()
    if len(rows):
        keys = np.asarray(getattr(column, "codes", column))[rows]
        found += [int(rows[keys.argmin()]), int(rows[keys.argmax()])]
    return list(found)


def _labels(result: Array | Coded, rows: Array) -> list[Any]:
    column = result.values if isinstance(result, Coded) else result[0]
    return [None if pd.isna(label) else label for label in column.take(rows).tolist()]


def _as_series(column: Column, is_text: bool) -> pd.Series:
    if isinstance(column, pd.Categorical):
        if column.categories.inferred_type == "boolean":
            column = np.asarray(column, dtype=object if column.isna().any() else bool)
        elif is_text:
            column = np.asarray(column, dtype=object)
    return pd.Series(column, copy=True)
