"""A model as the caller described it: formulas, options, and data given as arrays."""

import copy
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from transmod.data import columns
from transmod.data.factors import Scope
from transmod.data.formula import Formula, parse
from transmod.support.checks import check_choice

COMMON_OPTIONS: dict[str, Any] = {
    "groups": None,
    "time": None,
    "step": None,
    "tolerance": None,
    "absorbing": None,
    "exact": None,
    "forbidden": None,
    "moves": None,
    "censored": None,
    "freq_weights": None,
    "sampling_weights": None,
    "correlated": None,
    "missing": "drop",
    "restart": False,
    "infer_covariates": True,
    "other_groups": "all",
}
COLUMN_OPTIONS = ("groups", "time", "freq_weights", "sampling_weights", "known_states")


@dataclass(frozen=True)
class Spec:
    """A model as the caller described it."""

    formula: str | list[str]
    options: dict[str, Any]
    scope: Scope
    arrays: dict[str, list[str]] = field(default_factory=dict)
    """For a model built from arrays, the columns that each of them became."""

    @classmethod
    def read(
        cls, formula: Any, frame: pd.DataFrame, options: dict[str, Any], arrays: dict[str, list[str]]
    ) -> "Spec":
        """Options that are vectors become columns of ``frame``."""
        options = {name: list(item) if isinstance(item, Iterator) else item for name, item in options.items()}
        for name in COLUMN_OPTIONS:
            if not isinstance(options.get(name), Hashable) or isinstance(options.get(name), tuple):
                options[name] = attach(frame, name, options[name])
        scope = Scope(
            [name for name in columns.column_names(frame) if isinstance(name, str)], time=options["time"]
        )
        return cls(copy.copy(formula), copy.deepcopy(options), scope, arrays)

    def capture(self, formulas: list[Formula], frame: pd.DataFrame, namespace: Any) -> None:
        """Keep the caller's objects that the formulas name."""
        scope = self.scope
        scope.capture(formulas, namespace)
        for name, value in list(scope.objects.items()):
            # A vector from outside the data must be sorted with its rows.
            if isinstance(value, pd.Series | np.ndarray) and value.shape == (len(frame),):
                scope.columns.append(attach(frame, name, scope.objects.pop(name)))
            elif isinstance(value, pd.DataFrame):
                raise ValueError(
                    f"The formula names the frame {name!r}. Refer to the data's columns by their names alone."
                )
        scope.text = [
            name
            for name, dtype in frame.dtypes.items()
            if isinstance(name, str) and dtype.kind in "OU" and not isinstance(dtype, pd.CategoricalDtype)
        ]


def select_rows(frame: pd.DataFrame, subset: Any) -> pd.DataFrame:
    """statsmodels' ``subset``: booleans, or labels of the index."""
    try:
        return frame.loc[subset].copy()
    except (KeyError, IndexError, TypeError, pd.errors.IndexingError) as error:
        raise ValueError(f"subset must be a boolean for each row, or labels of the index: {error}") from None


def attach(frame: pd.DataFrame, name: str, values: Any) -> str:
    """Add a vector that was given apart from the data, and return its column's name."""
    if np.ndim(values) != 1 or len(values) != len(frame):
        raise ValueError(
            f"{name} must be one column's name, or a vector with a value for each of the {len(frame):,} rows."
        )
    if isinstance(values, pd.Series) and not values.index.equals(frame.index):
        raise ValueError(f"The index of {name} differs from that of the other data. Align them first.")
    own = getattr(values, "name", None)
    if name in COLUMN_OPTIONS and isinstance(own, str):
        if own in frame.columns and frame[own].equals(values):
            return own
        name = own
    name = columns.unused_name(name, frame.columns)
    frame[name] = copy.copy(values.array if isinstance(values, pd.Series) else values)
    return name


def frame_from_arrays(endog: Any, exog: Any, stem: str = "x") -> tuple[pd.DataFrame, list[str], list[str]]:
    """One frame, with the names of its responses and of its covariates. The intercept stands for a
    constant."""
    frame = pd.DataFrame(endog).copy()
    if not all(isinstance(name, str) for name in frame.columns):
        frame.columns = ["y"] if frame.shape[1] == 1 else [f"y{i + 1}" for i in range(frame.shape[1])]
    responses = list(frame.columns)
    covariates: list[str] = []
    table = pd.DataFrame(exog)
    if (
        isinstance(exog, pd.Series | pd.DataFrame)
        and not isinstance(endog, pd.Series | pd.DataFrame)
        and len(exog) == len(frame)
    ):
        frame.index = exog.index
    for name, values in table.items():
        if not (values == 1).all():
            given = values if isinstance(exog, pd.Series | pd.DataFrame) else values.to_numpy()
            covariates.append(
                attach(frame, name if isinstance(name, str) else f"{stem}{len(covariates) + 1}", given)
            )
    return frame, responses, covariates


def initial_formula(initial: Any, choices: Sequence[str]) -> Formula | None:
    """The formula of the first state's multinomial logit, if it has one."""
    if isinstance(initial, str) and "~" in initial:
        return right_hand_side("initial", initial)
    check_choice("initial", initial, choices)
    return parse("~ 1") if initial == "estimated" else None


def right_hand_side(option: str, text: str) -> Formula:
    formula = parse(text)
    if formula.outcome is not None:
        raise ValueError(f"The formula for {option} has no left-hand side. Write it as '~ x', not {text!r}.")
    return formula
