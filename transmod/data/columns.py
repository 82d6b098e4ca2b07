"""Turn whatever the caller stored into a few plain kinds of column.

A clean column is a float or integer array, a Categorical, or a pandas array of times.
"""

import re
import unicodedata
from collections.abc import Hashable, Iterable, Mapping
from typing import Any, TypeAlias

import numpy as np
import pandas as pd

from transmod.support.arrays import Array
from transmod.support.checks import nearest

Column: TypeAlias = Any

_NUMBER = re.compile(r"\s*[-+\u2212<>$\u20ac\u00a3]*\s*[.,]?\d[\d.,'\s]*([eE][-+]?\d+)?\s*[%\u20ac]?\s*")
_INVISIBLE = re.compile("[\\0\u00ad\u200b-\u200f\u2060\ufeff]")
_MISSING_MARKS = {"n/a", "na", "n.a.", "nan", "null", "#n/a", ".", "-", "--", "?", "missing", "<na>"}
_NUMERIC_OBJECTS = {"integer", "floating", "mixed-integer-float", "decimal", "empty"}
_LONG_COLUMN = 10_000
"""Only a column with more rows than this is checked for a way round the hash table."""
_FIRST_ROWS = 1_000
"""So many rows often hold every category, which saves reading the rest."""


def snapshot(data: Any) -> pd.DataFrame:
    """A private copy of the data, so that later edits by the caller cannot reach a fit."""
    if isinstance(data, pd.DataFrame):
        return data.copy()
    if hasattr(data, "to_pandas"):
        return data.to_pandas().copy()
    if isinstance(data, Mapping) or getattr(getattr(data, "dtype", None), "names", None):
        return pd.DataFrame(data, copy=True)
    raise ValueError(f"data must be a DataFrame, not {type(data).__name__}. Read files with pandas first.")


def unused_name(name: str, taken: Iterable[Hashable]) -> str:
    """A name for an output of ours, with underscores added until it is none of the caller's."""
    taken = set(taken)
    while name in taken:
        name += "_"
    return name


def column_names(frame: pd.DataFrame) -> list[Hashable]:
    """Columns, then named index levels."""
    return [*frame.columns, *(name for name in frame.index.names if name is not None)]


def read(frame: pd.DataFrame, name: Hashable) -> pd.Series:
    """A column or an index level, as stored."""
    if not isinstance(name, Hashable):
        raise ValueError(f"Expected the name of a column, not a {type(name).__name__}.")
    if name in frame.columns:
        found = frame[name]
        if found.ndim > 1:
            raise ValueError(f"The data have several columns named {name!r}. Rename or drop the extra ones.")
        return found
    if name in frame.index.names:
        return pd.Series(frame.index.get_level_values(name), name=name)
    raise ValueError(f"The data have no column {name!r}. {nearest(name, column_names(frame))}")


def clean(values: Any) -> Column:
    """Reduce any dtype to a clean column. Blank text is missing."""
    series = values if isinstance(values, pd.Series) else pd.Series(values)
    dtype = series.dtype
    if isinstance(dtype, pd.CategoricalDtype):
        return _labelled(series.array.codes, dtype.categories, dtype.ordered)
    if isinstance(dtype, np.dtype) and dtype.kind in "iuf":
        whole = dtype if dtype == "uint64" else np.int64
        return series.to_numpy(dtype=float if dtype.kind == "f" else whole)
    if dtype.kind == "f":
        return series.to_numpy(float, na_value=np.nan)
    if dtype.kind in "iu":
        numbers = series.to_numpy(
            np.uint64 if dtype.kind == "u" and dtype.itemsize == 8 else np.int64, na_value=0
        )
        return take(numbers, np.where(series.isna(), -1, np.arange(len(series))))
    if dtype.kind in "mM" or isinstance(dtype, pd.PeriodDtype):
        if not isinstance(dtype, pd.ArrowDtype):
            return series.array
        return (pd.DatetimeIndex if dtype.kind == "M" else pd.TimedeltaIndex)(
            series.astype(object).where(series.notna(), None)
        ).array
    try:
        codes, found = pd.factorize(series)
    except (TypeError, NotImplementedError):
        raise ValueError(
            f"Column {series.name!r} holds lists or arrays. Give each of their elements a column of its own."
        ) from None
    levels = pd.Index(np.asarray(found, dtype=object), dtype=object, tupleize_cols=False)
    kind = pd.api.types.infer_dtype(levels)
    if kind in _NUMERIC_OBJECTS:
        return take(np.asarray(pd.to_numeric(levels)), codes)
    if kind in ("date", "datetime"):
        aware = getattr(levels[0], "tzinfo", None) is not None
        return take(pd.to_datetime(levels, utc=aware).array, codes)
    order = (levels if kind in ("string", "boolean", "period", "interval") else levels.map(str)).argsort()
    return _labelled(np.append(np.argsort(order), -1)[codes], levels[order], ordered=False)


def _labelled(codes: Array, levels: pd.Index, ordered: bool) -> pd.Categorical:
    labels = [plain(level) for level in levels.tolist()]
    blank = [label for label in labels if isinstance(label, str) and not label.strip()]
    result = categorical(codes, labels, ordered)
    return result.remove_categories(blank) if blank else result


def categorical(codes: Array, levels: Iterable[Any], ordered: bool = False) -> pd.Categorical:
    """A Categorical that keeps its labels exactly as given."""
    index = pd.Index(list(levels), dtype=object, tupleize_cols=False)
    return pd.Categorical.from_codes(codes, dtype=pd.CategoricalDtype(index, ordered), validate=False)


def plain(label: Any) -> Any:
    """A label as a Python scalar, with whole floats as integers."""
    if isinstance(label, np.generic):
        label = label.item()
    return int(label) if isinstance(label, float) and label.is_integer() else label


def factorize(column: Column) -> tuple[Array, Any]:
    """Codes and sorted values. States and indicators are small whole numbers, which need no hash table."""
    if (
        isinstance(column, np.ndarray)
        and len(column) > _LONG_COLUMN
        and (column[:100] % 1 == 0).all()
        and column.min() == 0
        and column.max() < 64
    ):
        codes = column.astype(np.int8)
        if (codes == column).all() and all((codes == value).any() for value in range(1, codes.max())):
            return codes, np.arange(codes.max() + 1, dtype=column.dtype)
    codes, values = pd.factorize(column, sort=True)
    return codes, values


def as_levels(column: Column) -> pd.Categorical:
    """Any clean column as a Categorical."""
    if isinstance(column, pd.Categorical):
        return column
    codes, levels = factorize(column)
    return categorical(codes, map(plain, levels.tolist()))


def used_levels(column: pd.Categorical) -> list[Any]:
    """The categories that occur, in their order."""
    for codes in (column.codes[:_FIRST_ROWS], column.codes):
        counts = np.bincount(codes.astype(np.intp) + 1, minlength=len(column.categories) + 1)
        if counts[1:].all():
            break
    levels: list[Any] = column.categories[counts[1:] > 0].tolist()
    return levels


def recode(column: Column, levels: Iterable[Any]) -> Array:
    """Positions in ``levels``: -1 where the column is missing, -2 where it holds something else."""
    found = as_levels(column)
    positions = {level: position for position, level in enumerate(levels)}
    table = np.array([*(positions.get(label, -2) for label in found.categories), -1])
    unchanged = np.array_equal(table[:-1], np.arange(len(table) - 1))
    codes: Array = found.codes.astype(np.intp) if unchanged else table.take(found.codes)
    return codes


def take(column: Column, rows: Array | slice) -> Column:
    """Select rows, with -1 for a missing value."""
    if isinstance(rows, slice):
        return column[rows]
    if not isinstance(column, np.ndarray):
        return column.take(rows, allow_fill=True)
    if len(rows) == 0 or rows.min() >= 0:
        return column.take(rows)
    if column.dtype.kind in "iu" and len(column) and max(column.max(), -int(column.min())) > 2**53:
        return as_levels(column).take(rows, allow_fill=True)  # As floats, such ids would merge.
    return pd.api.extensions.take(column, rows, allow_fill=True)


def concatenate(first: Column, second: Column) -> Column:
    """Two clean columns end to end."""
    if isinstance(first, pd.Categorical):
        if first.dtype == getattr(second, "dtype", None) and first.categories.equals(second.categories):
            return pd.Categorical.from_codes(np.concatenate([first.codes, second.codes]), dtype=first.dtype)
        labels = list(dict.fromkeys([*first.categories, *used_levels(as_levels(second))]))
        return categorical(np.concatenate([first.codes, recode(second, labels)]), labels, first.ordered)
    if len(first) == 0:
        return second
    if isinstance(first, np.ndarray) and isinstance(second, np.ndarray) and first.dtype == second.dtype:
        return np.concatenate([first, second])
    return clean(pd.concat([pd.Series(first), pd.Series(second)]))


def coalesce(first: Column, second: Column) -> Column:
    """The first column, with the second's values where it has none."""
    lacking = is_missing(first)
    return (
        concatenate(first, second).take(np.arange(len(first)) + len(first) * lacking)
        if lacking.any()
        else first
    )


def is_missing(column: Column) -> Array:
    """Mark missing values."""
    return np.asarray(pd.isna(column))


def check_spelling(name: Hashable, labels: Iterable[Any], remedy: str, *, fold_case: bool = True) -> None:
    """Refuse labels that are probably one label typed in two ways."""
    seen: dict[str, Any] = {}
    for label in labels:
        text = _INVISIBLE.sub("", unicodedata.normalize("NFKC", str(label)))
        key = " ".join(re.sub(r"(?<=\w)\.\s*$", "", text).split())
        other = seen.setdefault(key.casefold() if fold_case else key, label)
        if other is not label:
            raise ValueError(
                f"Column {name!r} has the labels {other!r} and {label!r}, which differ only in case, "
                "spaces, type or the way they are typed. Make them the same (for example with .str.strip() "
                f"or .str.normalize('NFKC')), or {remedy}."
            )


def is_missing_mark(label: Any) -> bool:
    """Whether text is one of the usual ways to type a missing value."""
    return str(label).strip().casefold() in _MISSING_MARKS or label == "NaT"


def check_no_missing_mark(name: Hashable, labels: list[Any], remedy: str) -> None:
    """Refuse a label that probably stands for a missing value. Beside "+", a "-" is a result."""
    for label in labels:
        if isinstance(label, str) and is_missing_mark(label) and not (label == "-" and "+" in labels):
            raise ValueError(
                f"Column {name!r} has the label {label!r}, which usually marks a missing value. Set it to "
                f"NaN, as read_csv does with na_values=, or {remedy}."
            )


def _least_like_a_number(labels: list[Any]) -> Any:
    return next((label for label in labels if not re.fullmatch(r"-?[0-9.]+", str(label))), labels[0])


def check_not_numbers(name: Hashable, labels: list[Any], remedy: str) -> None:
    """Refuse text that is really a column of numbers."""
    numbers = [label for label in labels if _NUMBER.fullmatch(str(label))]
    others = [label for label in labels if not _NUMBER.fullmatch(str(label))]
    if numbers and (all(map(is_missing_mark, others)) or len(numbers) > max(10, len(others))):
        example = _least_like_a_number(others or numbers)
        raise ValueError(
            f"Column {name!r} holds numbers as text, such as {example!r}. Convert it with pd.to_numeric, "
            f"or read it with the decimal= and na_values= that it needs; {remedy}."
        )


def as_numbers(name: Hashable, column: Column) -> Array:
    """A column that must be numeric, as floats."""
    if isinstance(column, pd.Categorical):
        text = [label for label in used_levels(column) if not isinstance(label, int | float)]
        if text:
            example = _least_like_a_number(text)
            raise ValueError(
                f"Column {name!r} must hold numbers, but has text such as {example!r}. Convert it with "
                "pd.to_numeric, or read it with the decimal= and na_values= that it needs."
            )
        values = [label if isinstance(label, int | float) else np.nan for label in column.categories]
        numbers: Array = np.array([*values, np.nan], dtype=float)[column.codes]
        return numbers
    if not isinstance(column, np.ndarray):
        raise ValueError(f"Column {name!r} must hold numbers, not {column.dtype}. Convert it first.")
    return np.asarray(column, dtype=float)
