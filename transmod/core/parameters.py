"""Parameters and hypotheses as callers give them: vectors, names, text and natural values."""

import re
from collections.abc import Mapping, Sequence
from functools import singledispatch
from typing import Any

import numpy as np
import pandas as pd
import patsy

from transmod.core.problem import Problem
from transmod.estimation.effects import LOG_ZERO
from transmod.support.arrays import Array
from transmod.support.checks import nearest

_LAG = re.compile(r"\blag\(\s*((?:[^(),]|\([^()]*\))+?)\s*(?:,\s*(\d+)\s*)?\)")

FINITE_POINT = "finite_point"
"""The key in ``params.attrs`` under which a fit leaves the point behind its infinite coefficients."""

Constraints = tuple[Array, Array]
_ZERO_SD = 1e-30
"""An sd of zero needs a finite logarithm."""


@singledispatch
def natural_start(problem: Problem, given: dict[str, Any], exact: bool) -> Array:
    """Working coefficients from values on the natural scale, with defaults for the rest."""
    raise NotImplementedError


def parameter_name(names: Sequence[str], text: Any) -> Any:
    """Text with each lag spelt as in the names, so that ``lag(y)`` is ``lag(y, 1)``."""
    if not isinstance(text, str) or text in names:
        return text
    return _LAG.sub(lambda match: f"lag({match[1]}, {match[2] or 1})", text)


def linear_hypothesis(names: list[str], given: Any, omitted: Sequence[str] = ()) -> tuple[Array, Array]:
    """``R`` and ``q`` of ``R @ params == q``, from any form that statsmodels takes."""
    if isinstance(given, Mapping):
        given = {parameter_name(names, key): value for key, value in given.items()}
    elif isinstance(given, list):
        given = [parameter_name(names, item) for item in given]
    given = parameter_name(names, given)
    try:
        constraint = patsy.DesignInfo(names).linear_constraint(given)
    except (patsy.PatsyError, ValueError, TypeError) as error:
        origin = getattr(error, "origin", None)
        unknown = next(iter(set(given) - set(names)), "") if isinstance(given, Mapping) else ""
        unknown = origin.code[origin.start :].split("=")[0].strip() if origin else unknown
        lost = [name for name in omitted if name in str(given)]
        hint = f"{lost[-1]} was omitted from the model." if lost else nearest(unknown or given, names)
        raise ValueError(
            f"Cannot read the hypothesis {given!r}: {getattr(error, 'message', error)}. {hint}"
        ) from None
    return constraint.coefs, constraint.constants[:, 0]


def finite_params(problem: Problem, params: Any) -> Array:
    """A checked vector, with infinite entries replaced by finite ones that give the same probabilities."""
    names, point = problem.layout.names, getattr(params, "attrs", {}).get(FINITE_POINT)
    if isinstance(params, pd.Series) and set(params.index) == set(names):
        params = params[names]
    vector = np.asarray(params, dtype=float)
    if vector.shape != (len(names),):
        raise ValueError(
            f"Expected {len(names)} parameters, in the order of model.exog_names, not {vector.shape}."
        )
    if np.isfinite(vector).all():
        return vector
    # Two infinite coefficients can have a finite sum, which only the fit that produced them knows.
    if point is not None and point[0] == fingerprint(vector):
        return np.frombuffer(point[1]).copy()
    equations = [
        name.split(":")[0] if "]:" in name else ""
        for name, x in zip(problem.layout.coefficients, vector, strict=False)
        if not np.isfinite(x)
    ]
    if np.isnan(vector).any() or len(set(equations)) < len(equations):
        raise ValueError(
            "These parameters have NaN, or several infinite values in one equation. Pass a fit's own "
            "params as they are, or use large finite values."
        )
    return np.asarray(np.nan_to_num(vector, posinf=-2 * LOG_ZERO, neginf=2 * LOG_ZERO))


def fingerprint(params: Array) -> bytes:
    return np.where(np.isnan(params), np.nan, params).tobytes()


def read_constraints(problem: Problem, constraints: Any) -> Constraints:
    left, right = linear_hypothesis(problem.layout.names, constraints, problem.learned["omitted"])
    n_fixed = len(problem.layout.coefficients)
    if left[:, n_fixed:].any():
        raise ValueError(
            "Constraints are on coefficients. To remove a random effect, take it out of the formula."
        )
    return left[:, :n_fixed], right


def read_params(problem: Problem, given: Any, exact: bool) -> Array:
    """A full vector, from a vector or from a mapping of natural values and named parameters."""
    layout = problem.layout
    if (
        isinstance(given, pd.Series)
        and given.index.inferred_type == "string"
        and set(given.index) != set(layout.names)
    ):
        given = given.to_dict()
    if not isinstance(given, Mapping):
        return finite_params(problem, given)
    given = {parameter_name(layout.names, name): value for name, value in given.items()}
    natural = {name: value for name, value in given.items() if name not in layout.names and name != "sd"}
    coordinates = problem.coordinates
    params = coordinates.beta(coordinates.z(natural_start(problem, natural, exact)))
    if layout.random:
        scales = problem.integrand(coordinates).scales[: len(layout.random)]
        sds = np.asarray(given.get("sd", 0.7 * scales), dtype=float)
        if sds.ndim > 1 or sds.size not in (1, len(scales)) or not (sds >= 0).all():
            raise ValueError(f"'sd' needs one standard deviation, or one for each of {layout.random}.")
        rest = np.zeros(len(layout.names) - len(params) - len(scales))
        params = np.concatenate([params, np.log(np.maximum(sds * np.ones(len(scales)), _ZERO_SD)), rest])
    elif "sd" in given:
        raise ValueError(
            "'sd' is for random effects, and the model has none. A response's is named like 'x.sd'."
        )
    for name in set(given) & set(layout.names):
        params[layout.names.index(name)] = given[name]
    return finite_params(problem, params)


def not_given(problem: Problem, given: Any) -> list[str]:
    """The parameters that a mapping neither names nor covers by a natural value."""
    if not isinstance(given, Mapping) and not (
        isinstance(given, pd.Series) and given.index.inferred_type == "string"
    ):
        return []
    layout = problem.layout
    keys = {parameter_name(layout.names, key) for key in given.keys()}  # noqa: SIM118
    owners = {name: layout.terms[name][0] for name in layout.coefficients}
    owners |= {f"log_sd[{name}]": "sd" for name in layout.random}
    return [name for name in layout.names if name not in keys and owners.get(name) not in keys]
