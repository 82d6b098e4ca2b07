"""The states of a chain, the moves between them, and their histories."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from transmod.chain import algebra
from transmod.data import columns
from transmod.data.columns import Column, plain
from transmod.data.panel import Panel
from transmod.support.arrays import Array
from transmod.support.checks import check_limit, nearest


def as_list(value: Any) -> list[Any]:
    """An option that may be given as nothing, one item or several."""
    if value is None:
        return []
    return [value] if isinstance(value, str) or not isinstance(value, Iterable) else list(value)


def allows_any(allowed: Array, states: Array) -> Array:
    """Mark the rows of a (row, state) mask that allow any of the marked states."""
    return np.asarray((allowed & states).any(axis=1))


def find_states(
    name: Hashable, column: Column, given: Any, censored: Iterable[Any], ordered: bool, declared: bool
) -> list[Any]:
    """An observed chain's states: those given, else the ones that occur, in the Categorical's order or
    sorted."""
    if given is not None:
        states = [plain(state) for state in as_list(given)]
        if len(set(states)) < len(states) or len(set(map(str, states))) < len(states):
            raise ValueError(f"states must all differ, but are {states}.")
        check_limit("states", len(states), "Merge some of them.")
        return states
    if isinstance(column, np.ndarray):
        found = columns.factorize(column)[1]
        if np.isinf(found).any():
            raise ValueError(f"Column {name!r} has an infinite value. Correct it or set it to NaN.")
        if len(found) > 12 and (found % 1 != 0).any():
            raise ValueError(
                f"The outcome {name!r} looks continuous: it has {len(found):,} values, such as "
                f"{found[np.argmax(found % 1 != 0)]:g}. Cut it into states with pd.cut, or use HMMPooled."
            )
        remedy = f"Column {name!r} has that many values; is it an id or a measurement?"
        check_limit("states", len(found), remedy)
        states = [plain(state) for state in found]
    else:
        states = columns.used_levels(columns.as_levels(column))
    states = [state for state in states if state not in set(censored)]
    check_limit("states", len(states), f"Column {name!r} has that many values; is it an id or a measurement?")
    columns.check_spelling(name, states, "list both in states=")
    text = [state for state in states if isinstance(state, str)]
    if text and not declared:
        if any(columns.is_missing_mark(state) for state in text) or len(text) > 12:
            columns.check_not_numbers(name, states, "if they are all states, list them in states=")
        columns.check_no_missing_mark(
            name, states, "if it is a state, list them all in states= or use a Categorical"
        )
        if ordered and len(states) > 2:
            raise ValueError(
                f"The ordinal outcome {name!r} has labels with no stated order, such as {text[0]!r}. List "
                "them from lowest to highest in states=, or make the column an ordered Categorical."
            )
    return states


@dataclass
class StateSpace:
    """Labelled states, and histories of ``depth`` of them."""

    labels: list[Any]
    depth: int
    permitted: Array
    """(from, to)."""
    censored: dict[Any, Array]
    """The states that each censoring label stands for."""
    exact: list[int] = field(default_factory=list)
    """The absorbing states whose time of entry is known."""

    @classmethod
    def build(cls, labels: list[Any], depth: int, options: Mapping[str, Any]) -> "StateSpace":
        space = cls(labels, depth, np.ones((len(labels),) * 2, dtype=bool), {})
        if options["moves"] is not None:
            if as_list(options["forbidden"]):
                raise ValueError("Give moves or forbidden, not both.")
            space.permitted = space._marked("moves", options["moves"]) | np.eye(len(labels), dtype=bool)
            for state in as_list(options["absorbing"]):
                if space.permitted[space.code(state, "absorbing")].sum() > 1:
                    raise ValueError(f"absorbing names {state!r}, but moves has a way out of it.")
        space.permitted &= ~space._marked("forbidden", options["forbidden"])
        for state in as_list(options["absorbing"]):
            code = space.code(state, "absorbing")
            space.permitted[code] &= np.arange(len(labels)) == code
        if not space.permitted.any(axis=1).all():
            raise ValueError(
                f"Every move from {labels[np.argmin(space.permitted.any(axis=1))]!r} is forbidden."
            )
        if not isinstance(options["censored"] or {}, Mapping):
            raise ValueError("censored takes a mapping from a label to states, such as {'alive': [1, 2]}.")
        for label, states in (options["censored"] or {}).items():
            if label in labels or not as_list(states):
                raise ValueError(
                    f"The censoring label {label!r} must not be a state, and must stand for some."
                )
            codes = [space.code(state, "censored") for state in as_list(states)]
            space.censored[plain(label)] = np.isin(np.arange(len(labels)), codes)
        space.exact = space._read_exact(options["exact"])
        return space

    def _marked(self, option: str, given: Any) -> Array:
        """(from, to) marks for one pair of states, or a list of pairs."""
        if isinstance(given, Mapping):
            raise ValueError(f"{option} takes a list of (from, to) pairs, not a mapping.")
        moves, marks = as_list(given), np.zeros((len(self), len(self)), dtype=bool)
        if len(moves) == 2 and all(isinstance(move, Hashable) and move in self.labels for move in moves):
            moves = [moves]
        for move in moves:
            if isinstance(move, str) or not isinstance(move, Sequence | np.ndarray) or len(move) != 2:
                raise ValueError(f"{option} takes (from, to) pairs, not {move!r}.")
            marks[self.code(move[0], option), self.code(move[1], option)] = True
        return marks

    def _read_exact(self, given: Any) -> list[int]:
        if given is None or given is False:
            return []
        if given is True:
            given = [self.labels[state] for state in np.flatnonzero(self.absorbing)] or [True]
        codes = [self.code(state, "exact") for state in as_list(given)]
        if not self.absorbing[codes].all():
            raise ValueError(f"exact={given!r} names a state that is not absorbing. Add it to absorbing=.")
        return codes

    def undated_entry(self, state: int, where: str, count: int) -> ValueError:
        """The error for entries into an absorbing state that may be dated, or may be older than their row."""
        label = self.labels[state]
        return ValueError(
            f"{count:,} groups enter the absorbing state {label!r} right after a missed step, such as "
            f"{where}. If that row has the true time of entry, as with dated deaths, give exact={label!r}. "
            "If it is only the visit at which the entry was noticed, give exact=False."
        )

    def __len__(self) -> int:
        return len(self.labels)

    def code(self, state: Any, option: str) -> int:
        if not isinstance(state, Hashable) or plain(state) not in self.labels:
            raise ValueError(f"{option} names {state!r}, which is not a state. {nearest(state, self.labels)}")
        return self.labels.index(plain(state))

    def codes(self, name: Hashable, column: Column, panel: Panel) -> Array:
        """Each row's state, then its censoring label counting on from the states, or -1 if it is missing."""
        known = [*self.labels, *self.censored]
        if isinstance(column, pd.Categorical):  # A censoring label makes text of a column of numbers.
            texts = {
                str(label): label for label in known if not isinstance(label, str) and str(label) not in known
            }
            found = columns.recode(column, [*known, *texts])
            codes = np.array([*range(len(known)), *(known.index(label) for label in texts.values()), -2, -1])[
                found
            ]
        else:
            codes = columns.recode(column, known)
        if codes.min() < -1:
            row = int(np.argmin(codes))
            raise ValueError(
                f"Column {name!r} has {plain(column[row])!r} at {panel.describe(row)}, which is not among "
                f"the states {self.labels}. Correct it, set it to NaN, or name it in states= or censored=."
            )
        return codes

    @cached_property
    def allowed(self) -> Array:
        """(code, state): the states that each code allows. The last row, for -1, allows them all."""
        return np.vstack(
            [np.eye(len(self), dtype=bool), *self.censored.values(), np.ones(len(self), dtype=bool)]
        )

    @cached_property
    def absorbing(self) -> Array:
        return np.asarray(self.permitted.diagonal() & (self.permitted.sum(axis=1) == 1))

    @cached_property
    def is_exact(self) -> Array:
        return np.isin(np.arange(len(self)), self.exact)

    @cached_property
    def histories(self) -> Array:
        """(history, step) states, oldest first. A chain without memory has histories of one state."""
        remedy = f"{len(self)} states and {self.depth} steps of history give that many. Use a lower order."
        check_limit("histories", len(self) ** max(self.depth, 1), remedy)
        return algebra.history_states(len(self), max(self.depth, 1))

    @cached_property
    def possible(self) -> Array:
        """Mark the histories that hold no forbidden move."""
        return np.asarray(self.permitted[self.histories[:, :-1], self.histories[:, 1:]].all(axis=1))

    def history_name(self, history: int) -> str:
        return ",".join(str(self.labels[state]) for state in self.histories[history])

    def history_label(self, history: int) -> Any:
        """A state, or for a longer history a tuple of them."""
        states = tuple(self.labels[state] for state in self.histories[history])
        return states if len(states) > 1 else states[0]

    def description(self) -> str:
        listed = ", ".join(
            f"{label} (absorbing)" if ends else str(label)
            for label, ends in zip(self.labels, self.absorbing & (len(self) > 1), strict=True)
        )
        barred = [
            f"{self.labels[a]} -> {self.labels[b]}"
            for a, b in np.argwhere(~self.permitted & ~self.absorbing[:, None])
        ]
        return listed + (f"; forbidden: {', '.join(barred)}" if barred else "")

    def check_one_equilibrium(self) -> None:
        classes = algebra.closed_classes(self.permitted)
        if len(classes) > 1:
            named = " and ".join(str([self.labels[state] for state in members]) for members in classes[:2])
            raise ValueError(
                f"The chain has no single stationary law, since it never leaves {named}. Use "
                "initial='estimated'."
            )

    def check_no_transient_state(self) -> None:
        (kept,) = algebra.closed_classes(self.permitted)
        if len(kept) < len(self):
            raise ValueError(
                f"In the long run the chain is only in {[self.labels[state] for state in kept]}, so its "
                "first state cannot be stationary. Use initial='estimated'."
            )
