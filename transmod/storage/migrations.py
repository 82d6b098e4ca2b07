"""Bring a saved state up from each earlier format."""

import ast
from typing import Any

import numpy as np


def from_format_1(state: dict[str, Any]) -> dict[str, Any]:
    """The fit keeps its estimates and predictions, so the defaults of its time are spelt out as options."""
    options, learned = dict(state["options"]), dict(state["learned"])
    formulas = [state["formula"], options.get("transition"), options.get("initial"), options["family"]]
    formula, transition, initial, family = _with_all_rows(formulas)
    options |= {"family": family, "initial": initial, "exact": False}
    options |= {"infer_covariates": False, "other_groups": "earlier"}
    if options["missing"] == "drop":
        options["missing"] = "complete"
    if state["model"] == "MarkovLogit":
        has_effects = any(
            isinstance(section, int) for section in learned["designs"]["transition"]["sections"]
        )
        options |= {
            "gaps": options["gaps"] or ("sum" if has_effects or options["censored"] else "drop"),
            "restart": True,
        }
    else:
        options["transition"] = transition
    learned["designs"] = {name: _design(design) for name, design in learned["designs"].items()}
    # Transforms inside a group mean or a response were not kept. They learn again, from the same data.
    learned["expressions"] = {}
    state = {**state, "format": 2, "formula": formula, "options": options, "learned": learned}
    state |= {"courses": None, "arrays": {}, "text": [], "derived": {}}
    if "record" in state:
        settings = {**state["record"]["settings"], "use_t": False}
        state["record"] = {**state["record"], "settings": settings, "n_clusters": None}
    return state


def _with_all_rows(value: Any) -> Any:
    """Write each ``group_mean(x)`` in some formulas as ``group_mean(x, all_rows=True)``."""
    if isinstance(value, dict):
        return {key: _with_all_rows(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(map(_with_all_rows, value))
    if not isinstance(value, str):
        return value
    before, call, rest = value.partition("group_mean(")
    if not call:
        return value
    for end in (place for place, sign in enumerate(rest) if sign == ")"):
        try:
            ast.parse(f"({rest[:end]})", mode="eval")
        except SyntaxError:
            continue
        return f"{before}{call}{rest[:end]}, all_rows=True){_with_all_rows(rest[end + 1 :])}"
    return value


def _design(learned: dict[str, Any]) -> dict[str, Any]:
    """The factors follow their formula. The coefficients keep their names."""
    return {
        **learned,
        "levels": {_with_all_rows(code): levels for code, levels in learned["levels"].items()},
        "blocks": [[(_with_all_rows(code), coding) for code, coding in block] for block in learned["blocks"]],
        "terms": _with_all_rows(learned["terms"]),
        "transforms": {
            _with_all_rows(code): list(map(_memory, found)) for code, found in learned["transforms"].items()
        },
        "whole_column": dict.fromkeys(_with_all_rows(learned["whole_column"])),
    }


def _memory(attributes: dict[str, Any]) -> dict[str, Any]:
    """From the attributes of patsy's transforms."""
    if "_sum" in attributes:
        return {"mean": _as_floats(attributes["_sum"] / attributes["_count"])}
    if "current_M2" in attributes:
        count = attributes["current_n"]
        return {
            "mean": _as_floats(attributes["current_mean"]),
            "variance": _as_floats(attributes["current_M2"] / count),
            "count": count,
        }
    if "_all_knots" in attributes:
        knots, repeats = attributes["_all_knots"], attributes.get("_degree", 0) + 1
        return {
            "knots": knots[repeats:-repeats],
            "lower": knots[0],
            "upper": knots[-1],
            "constraints": attributes.get("_constraints"),
        }
    return (
        {"constraints": attributes["_constraints"]}
        if set(attributes) == {"_constraints"}
        else {"attributes": attributes}
    )


def _as_floats(values: Any) -> Any:
    return np.squeeze(np.asarray(values, dtype=float))[()]
