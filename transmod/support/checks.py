"""Size limits, and the refusals that every layer shares."""

from collections.abc import Iterable
from difflib import get_close_matches
from numbers import Integral, Real
from typing import Any

LIMITS = {
    "states": 100,
    "hidden states": 30,
    "lags in lags()": 8,
    "steps of lag": 1_000,
    "histories": 1_024,
    "parameters": 5_000,
    "design cells": 500_000_000,
    "steps in a group": 10_000_000_000,
    "unobserved steps": 20_000_000,
    "random effects": 30,
    "quadrature nodes": 200_000,
    "steps of horizon": 100_000,
}


def check_limit(what: str, size: float, remedy: str) -> None:
    """Refuse a job that is past one of the ``LIMITS``."""
    if size > LIMITS[what]:
        shown = f"{int(size):,}" if size < 1e18 else "over 1e18"
        raise ValueError(f"Too many {what}: {shown}, where the limit is {LIMITS[what]:,}. {remedy}")


def nearest(name: object, known: Iterable[object]) -> str:
    """A sentence that suggests the closest known name, or lists the first few."""
    names = {str(item).strip().casefold(): item for item in known}
    close = get_close_matches(str(name).strip().casefold(), names, n=1)
    if close:
        return f"Did you mean {names[close[0]]!r}?"
    listed = ", ".join(repr(item) for item in list(names.values())[:12])
    return f"Choose from {listed}{', ...' if len(names) > 12 else ''}."


def check_choice(option: str, value: Any, choices: Iterable[Any]) -> None:
    """Refuse a value that is not among an option's choices."""
    choices = list(choices)
    if not any(type(value) is type(choice) and value == choice for choice in choices):
        raise ValueError(f"{option} cannot be {value!r}. {nearest(value, choices)}")


def check_options(given: Iterable[str], known: Iterable[str]) -> None:
    """Refuse a misspelt option."""
    known = list(known)
    for name in given:
        if name not in known:
            raise ValueError(f"Unknown option {name!r}. {nearest(name, known)}")


def check_count(option: str, value: Any, minimum: int = 1) -> int:
    """Return an option that must be a whole number."""
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < minimum:
        raise ValueError(f"{option} must be a whole number of at least {minimum}, not {value!r}.")
    return int(value)


def check_alpha(alpha: Any) -> None:
    if not isinstance(alpha, Real):
        raise ValueError(f"alpha must be a number, not {alpha!r}. Give the other arguments by name.")
    if not 0 < float(alpha) < 1:
        raise ValueError(f"alpha must be between 0 and 1, such as 0.05 for a 95% interval, not {alpha!r}.")
