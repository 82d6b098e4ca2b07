"""Formula functions that learn from the fitted rows: centres, scales and the knots of splines.

patsy keeps what it learns in private attributes. Here it is plain data under keys of our own, from which
patsy's public functions compute each basis.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import patsy

from transmod.support.arrays import Array

Memory = dict[str, Any]
"""What one call in a formula has learned. It is empty until the first evaluation."""
_END_STEP = 1e-7
"""The share of a spline's range over which its slope at an end is taken, to continue it as a line."""


def _center(memory: Memory, x: Any) -> Any:
    if not memory:
        memory["mean"] = np.mean(np.asarray(x, dtype=float), axis=0)
    return x - memory["mean"]


def _standardize(memory: Memory, x: Any, center: bool = True, rescale: bool = True, ddof: int = 0) -> Any:
    if not memory:
        numbers = np.asarray(x, dtype=float)
        memory.update(mean=numbers.mean(axis=0), variance=numbers.var(axis=0), count=len(numbers))
    sd = np.sqrt(memory["variance"] * memory["count"] / (memory["count"] - ddof))
    return (x - (memory["mean"] if center else 0)) / (sd if rescale else 1)


def _ends(x: Array, lower: float | None, upper: float | None) -> Memory:
    return {"lower": x.min() if lower is None else lower, "upper": x.max() if upper is None else upper}


def _even_quantiles(x: Array, count: int) -> Array:
    return np.asarray(np.quantile(x, np.linspace(0, 1, max(count, 0) + 2)[1:-1]))


def _b_spline(
    memory: Memory,
    x: Any,
    df: int | None = None,
    knots: Any = None,
    degree: int = 3,
    include_intercept: bool = False,
    lower_bound: float | None = None,
    upper_bound: float | None = None,
) -> Array:
    """patsy's ``bs``, continued linearly outside its knots."""
    x = np.ravel(np.asarray(x, dtype=float))
    if not memory:
        if knots is None and df is not None:
            knots = _even_quantiles(x, df - degree - include_intercept)
        memory.update(_ends(x, lower_bound, upper_bound), knots=knots if knots is None else np.array(knots))
    lower, upper = memory["lower"], memory["upper"]

    def basis(at: Array) -> Array:
        return np.asarray(patsy.bs(at, df, memory["knots"], degree, include_intercept, lower, upper))

    inside = np.clip(x, lower, upper)
    result, inward = basis(inside), _END_STEP * (upper - lower)
    for end, step in ((lower, inward), (upper, -inward)):
        outside = (inside == end) & (x != end)
        if outside.any():
            at_end, nearby = basis(np.array([end, end + step]))
            result[outside] += np.outer(x[outside] - end, (nearby - at_end) / step)
    return result


def _cubic_spline(
    spline: Callable[..., Any],
    memory: Memory,
    x: Any,
    df: int | None = None,
    knots: Any = None,
    lower_bound: float | None = None,
    upper_bound: float | None = None,
    constraints: Any = None,
) -> Array:
    """patsy's ``cr``, which is linear outside its knots, or ``cc``, which repeats."""
    x = np.ravel(np.asarray(x, dtype=float))
    if not memory:
        ends = _ends(x, lower_bound, upper_bound)
        if knots is None and df is not None:
            n_constraints = 0 if constraints is None else len(np.atleast_2d(constraints))
            distinct = np.unique(x[(ends["lower"] <= x) & (x <= ends["upper"])])
            knots = _even_quantiles(distinct, df - 2 + n_constraints + (spline is patsy.cc))
        if isinstance(constraints, str) and constraints == "center":
            constraints = spline(x, None, knots, ends["lower"], ends["upper"]).mean(axis=0)
        memory.update(ends, knots=knots if knots is None else np.array(knots), constraints=constraints)
    return np.asarray(spline(x, df, memory["knots"], memory["lower"], memory["upper"], memory["constraints"]))


def _tensor_product(memory: Memory, *bases: Any, constraints: Any = None) -> Array:
    if not memory:
        centred = isinstance(constraints, str) and constraints == "center"
        memory["constraints"] = patsy.te(*bases).mean(axis=0) if centred else constraints
    return np.asarray(patsy.te(*bases, constraints=memory["constraints"]))


def _callers_own(make: Callable[[], Any], memory: Memory, *args: Any, **kwargs: Any) -> Any:
    """A transform that the caller made with ``patsy.stateful_transform``."""
    transform = make()
    if not memory:
        transform.memorize_chunk(*args, **kwargs)
        transform.memorize_finish()
        memory["attributes"] = dict(vars(transform))
    vars(transform).update(memory["attributes"])
    return transform.transform(*args, **kwargs)


_BUILT_IN: list[tuple[Any, Callable[..., Any]]] = [
    (patsy.center, _center),
    (patsy.standardize, _standardize),
    (patsy.bs, _b_spline),
    (patsy.cr, partial(_cubic_spline, patsy.cr)),
    (patsy.cc, partial(_cubic_spline, patsy.cc)),
    (patsy.te, _tensor_product),
]


def with_memory(function: Any) -> Callable[..., Any] | None:
    """A formula function as one that takes its ``Memory`` first, or None if it learns nothing."""
    for theirs, ours in _BUILT_IN:
        if function is theirs:
            return ours
    make = getattr(function, "__patsy_stateful_transform__", None)
    return None if make is None else partial(_callers_own, make)
