"""Evaluate one factor of a formula from the panel variables that it reads."""

import ast
import builtins
import unicodedata
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import pandas as pd
import patsy.builtins

from transmod.arrays import Array
from transmod.checks import nearest
from transmod.data import columns
from transmod.data.columns import Column
from transmod.data.formula import Formula, column_name, steps_argument


class Variable(NamedTuple):
    """One input of a design. Setting these evaluates the design at any history and time."""

    column: str
    """A column's name; for a group mean, the code that is averaged."""
    kind: str = "value"
    """``"value"``, ``"first"`` or ``"mean"``."""
    steps: int = 0
    """The lag of a value, or which held-back step ``first`` reads."""

    def __str__(self) -> str:
        if self.kind == "value":
            return f"lag({self.column}, {self.steps})" if self.steps else self.column
        return f"{'first' if self.kind == 'first' else 'group_mean'}({self.column})"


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
                        if id(node) not in called or (callable(found) and node.id not in ("I", "offset")):
                            self.objects[node.id] = found

    def find(self, name: str) -> str | None:
        """The column that a name refers to. Python normalises the accents in identifiers."""
        if name in self.columns:
            return name
        return next((item for item in self.columns if unicodedata.normalize("NFKC", item) == name), None)


class _Rewriter(ast.NodeTransformer):
    """Replace columns by arguments. A lag of an expression is that expression of the lags."""

    def __init__(self, scope: Scope) -> None:
        self.scope = scope
        self.variables: list[Variable] = []
        self.transforms: list[Callable[[], Any]] = []
        self.context = Variable("")
        self.local_names: set[str] = set()

    def argument(self, variable: Variable) -> ast.Name:
        if variable not in self.variables:
            self.variables.append(variable)
        return ast.Name(f"_variable{self.variables.index(variable)}", ast.Load())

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
        if function == "group_mean" and len(node.args) == 1:
            return self.argument(Variable(ast.unparse(node.args[0]), "mean"))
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
            choices = [*_FUNCTIONS, "lag", "lags", "first", "group_mean"]
            raise ValueError(f"Unknown function {function!r} in the formula. {nearest(function, choices)}")
        if hasattr(known[function], "__patsy_stateful_transform__"):
            node.func = ast.Name(f"_transform{len(self.transforms)}", ast.Load())
            self.transforms.append(known[function].__patsy_stateful_transform__)
        return node


class _Transform:
    """A patsy stateful transform, such as ``center`` or ``bs``, that learns from its first call."""

    def __init__(self, make: Callable[[], Any]) -> None:
        self.transform = make()
        self.learned = False

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not self.learned:
            self.transform.memorize_chunk(*args, **kwargs)
            self.transform.memorize_finish()
            self.learned = True
        return self.transform.transform(*args, **kwargs)


class Factor:
    """A piece of Python code in a formula."""

    def __init__(self, code: str, scope: Scope) -> None:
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
        self._transforms = [_Transform(make) for make in rewriter.transforms]
        self._compiled = None if self.is_variable else compile(tree, "<formula>", "eval")
        self._objects = scope.objects

    @property
    def state(self) -> list[dict[str, Any]]:
        """What the factor's transforms have learned."""
        return [dict(vars(item.transform)) for item in self._transforms]

    @state.setter
    def state(self, learned: list[dict[str, Any]]) -> None:
        for item, attributes in zip(self._transforms, learned, strict=True):
            vars(item.transform).update(attributes)
            item.learned = True

    def evaluate(self, values: Values, n_rows: int) -> Array | Coded:
        """Numbers with one row per column, or categories, from variables that have no missing values."""
        if self._compiled is None:
            return self._classify(values[self.variables[0]], n_rows)
        namespace = {**_FUNCTIONS, **self._objects}
        namespace.update({f"_transform{i}": item for i, item in enumerate(self._transforms)})
        namespace.update({f"_variable{i}": _as_series(values[item]) for i, item in enumerate(self.variables)})
        try:
            with np.errstate(all="ignore"):
                result = eval(self._compiled, namespace)
        except Exception as error:
            text = [item for item in self.variables if isinstance(values[item], pd.Categorical)]
            hint = f" {text[0]} holds categories or text; .astype(float) makes numbers of it." if text else ""
            raise ValueError(f"Cannot evaluate {self.code}: {error}.{hint}") from None
        if not isinstance(result, Coded) and np.ndim(result) == 1:
            result = columns.clean(result)
        return self._classify(result, n_rows)

    def _classify(self, result: Any, n_rows: int) -> Array | Coded:
        if isinstance(result, pd.Categorical):
            result = Coded(result)
        if isinstance(result, pd.api.extensions.ExtensionArray):
            raise ValueError(
                f"{self.code} holds dates or durations. Use C({self.code}) for one effect per value, or make "
                "a numeric column such as days since the start."
            )
        shape = result.values.shape if isinstance(result, Coded) else np.shape(result)
        if not self.variables or shape[:1] != (n_rows,) or len(shape) > 2:
            raise ValueError(f"{self.code} must give one value per row, from columns of the data.")
        return result if isinstance(result, Coded) else np.asarray(result, dtype=float).reshape(n_rows, -1).T


def _as_series(column: Column) -> pd.Series:
    if isinstance(column, pd.Categorical) and column.categories.inferred_type == "boolean":
        column = np.asarray(column, dtype=bool)
    return pd.Series(column, copy=True)
