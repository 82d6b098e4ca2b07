"""A response with unordered categories, some of which a state may never show."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np
from scipy import special

from transmod.families.base import Density, Family
from transmod.support.arrays import Array
from transmod.support.checks import check_limit
from transmod.support.tolerances import POSITIVE


class Categorical(Family):
    """Categories, with ``prob[c]`` for each. The emission formula drives the log odds of each category
    against the first that the state allows.

    Parameters
    ----------
    allowed : array_like or dict, optional
        States by categories: 0 where the state never shows the category, as in a misclassification model.
        Or the categories that each state can show, such as ``{"well": ["well", "mild"], ...}``.
    shared : list of str
        As for ``Family``.
    """

    name = "categorical"
    discrete = True
    nominal = True
    mean_range = (0, 1)
    by_name: dict[Any, Any] | None = None

    def __init__(self, allowed: Any = None, **options: Any) -> None:
        super().__init__(**options)
        self.by_name = dict(allowed) if isinstance(allowed, Mapping) else None
        self.allowed = (
            None if allowed is None or self.by_name is not None else np.asarray(allowed, dtype=bool)
        )
        self.mask = np.ones((1, 1), dtype=bool)
        """(category, state), once bound to data."""

    def options(self) -> dict[str, Any]:
        allowed = self.by_name if self.allowed is None else self.allowed.astype(int).tolist()
        return super().options() if allowed is None else {"allowed": allowed, **super().options()}

    def with_states(self, states: list[Any]) -> Self:
        if self.by_name is None:
            return self
        if set(self.by_name) != set(states):
            raise ValueError(
                f"allowed must name each of the states {states}, not {list(self.by_name)}. Give a state that "
                "is never measured a category of its own, such as 'dead'."
            )
        ordered = copy.copy(self)
        ordered.by_name = {state: self.by_name[state] for state in states}
        return ordered

    def _allowed(self, labels: list[Any], n_states: int) -> Array:
        if self.by_name is None:
            return np.ones((n_states, len(labels)), dtype=bool) if self.allowed is None else self.allowed
        shown = [
            list(item) if isinstance(item, list | tuple | set) else [item] for item in self.by_name.values()
        ]
        if unknown := [label for item in shown for label in item if label not in labels]:
            raise ValueError(f"allowed names {unknown[0]!r}, which is not among the categories {labels}.")
        return np.array([[label in item for label in labels] for item in shown])

    def bind(self, labels: list[Any], n_states: int) -> Self:
        check_limit("states", len(labels), "The response has that many categories; is it continuous?")
        allowed = self._allowed(labels, n_states)
        if allowed.shape != (n_states, len(labels)) or not (allowed.any(0).all() and allowed.any(1).all()):
            raise ValueError(
                f"allowed must have a row for each of the {n_states} states and a column for each of the "
                f"categories {labels}, with a 1 in every row and column."
            )
        bound = copy.copy(self)
        bound.parameters, bound.mask = {f"prob[{label}]": "logit" for label in labels}, allowed.T
        bound._check_formulas()
        return bound

    def possible_states(self, y: Array, n_states: int) -> Array:
        return np.asarray(self.mask[y.astype(int)])

    @property
    def names_states(self) -> bool:
        return not self.mask.all()

    @property
    def driven(self) -> list[str]:
        return list(self.parameters)

    def kind(self, parameter: str) -> str:
        return "prob"

    def free(self, parameter: str, n_states: int) -> Array:
        category = list(self.parameters).index(parameter)
        return np.asarray(self.mask[category] & (self.mask.argmax(axis=0) != category))

    def _log_probs(self, eta: Sequence[Array]) -> Array:
        """The predictors have states on their first axis."""
        logits = np.stack(np.broadcast_arrays(*eta))
        mask = self.mask.reshape(self.mask.shape + (1,) * (logits.ndim - 2))
        return np.asarray(special.log_softmax(np.where(mask, logits, -np.inf), axis=0))

    def natural(self, eta: Sequence[Array]) -> list[Array]:
        return list(np.exp(self._log_probs(eta)))

    def linked(self, params: Sequence[Any]) -> list[Array]:
        logs = np.log(np.maximum(np.array(params, dtype=float), POSITIVE))
        if (np.array(params) * ~self.mask).any():
            raise ValueError("A category has a positive probability in a state that allowed= rules out.")
        return list((logs - logs[self.mask.argmax(axis=0), np.arange(logs.shape[1])]) * self.mask)

    def density(self, y: Array, eta: Sequence[Array], n_derivatives: int) -> Density:
        logs, codes = self._log_probs(eta), y.astype(int)
        log, probs, each = _pick(logs, codes), np.exp(logs), range(len(logs))
        slopes = [(codes == c) - probs[c] for c in each] if n_derivatives else []
        pairs = [(a, b) for b in each for a in range(1, b + 1)] if n_derivatives == 2 else []
        return Density(log, slopes, {(a, b): probs[a] * (probs[b] - (a == b)) for a, b in pairs})

    def logpdf(self, y: Array, *probs: Any) -> Any:
        return np.log(_pick(np.stack(probs), y.astype(int)))

    def cdf(self, y: Array, *probs: Any) -> Any:
        return sum(prob * (y >= code) for code, prob in enumerate(probs))

    def sample(self, rng: np.random.Generator, *probs: Any) -> Any:
        cumulative = np.cumsum(probs, axis=0)
        return (rng.random(np.shape(probs[0])) >= cumulative[:-1] / cumulative[-1]).sum(axis=0)

    def mean(self, *probs: Any) -> Any:
        return sum(code * prob for code, prob in enumerate(probs))

    def estimate(self, y: Array, weights: Array) -> Sequence[Any]:
        shares = np.array([weights @ (y == code) + 0.05 / len(self.mask) for code in range(len(self.mask))])
        return list(shares * self.mask / (shares * self.mask).sum(axis=0))


def _pick(table: Array, codes: Array) -> Array:
    """Each row's entry of a (category, ..., row or 1) table."""
    rows = np.arange(len(codes)) if table.shape[-1] > 1 else 0
    return np.ascontiguousarray(np.moveaxis(table, 0, -2)[..., codes, rows])
