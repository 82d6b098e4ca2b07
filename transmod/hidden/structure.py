"""A hidden chain's states, responses and moves, and its laws at any covariates."""

from collections.abc import Mapping
from functools import cached_property
from itertools import permutations
from typing import Any, ClassVar

import numpy as np

from transmod.chain.links import Multinomial
from transmod.components.given_probabilities import probabilities
from transmod.components.layout import Part, prefixed
from transmod.components.responses import Response, as_family, find_categories, response_column
from transmod.components.states import StateSpace, as_list
from transmod.core.spec import COMMON_OPTIONS, Spec, initial_formula, right_hand_side
from transmod.core.structure import Structure
from transmod.data import columns
from transmod.data.design import Design
from transmod.data.factors import Values, Variable
from transmod.data.formula import Formula, parse
from transmod.data.panel import Panel
from transmod.estimation.laws import FirstLaw, FixedFirstLaw, FreeFirstLaw, StationaryFirstLaw
from transmod.families.base import Family
from transmod.hidden.by_move import joined, move_formulas
from transmod.support.arrays import Array
from transmod.support.checks import check_choice, check_count, check_limit

_MOST_PERMUTED = 8
"""Up to this many states every order is tried, and beyond it only the reversal."""


class HiddenStructure(Structure):
    """A chain whose states are seen only through the responses that they emit."""

    name = "HMMPooled"
    defaults: ClassVar[dict[str, Any]] = {
        **COMMON_OPTIONS,
        "k_states": 2,
        "states": None,
        "family": "gaussian",
        "transition": "~ 1",
        "by_move": None,
        "initial": "estimated",
        "order": 1,
        "known_states": None,
        "sort_by": None,
    }

    @staticmethod
    def _emissions(spec: Spec) -> list[tuple[Formula, Family]]:
        formulas, families = as_list(spec.formula), as_list(spec.options["family"])
        if not formulas or len(families) not in (1, len(formulas)):
            raise ValueError(
                f"There are {len(formulas)} emission formulas and {len(families)} families. Give one for "
                "each."
            )
        return [
            (parse(text), as_family(families[number % len(families)])) for number, text in enumerate(formulas)
        ]

    @staticmethod
    def _initial(option: Any) -> Formula | None:
        if isinstance(option, Mapping):  # A design with no equation on it.
            return parse("~ 1")
        formula = initial_formula(option, ["estimated", "stationary", "conditional"])
        return parse("~ 1") if option == "conditional" else formula

    @classmethod
    def _formulas(cls, spec: Spec) -> list[Formula]:
        emissions = cls._emissions(spec)
        initial = cls._initial(spec.options["initial"])
        others = [
            right_hand_side(name, text) for _, family in emissions for name, text in family.formulas.items()
        ]
        transition = right_hand_side("transition", spec.options["transition"])
        others += move_formulas(spec.options["by_move"]).values()
        return [transition, *([initial] if initial else []), *(formula for formula, _ in emissions), *others]

    def _declare(self) -> None:
        options = self.options
        labels = self._labels()
        self.k_states = len(labels)
        self.order = check_count("order", options["order"], 0)
        check_choice("order", self.order, [0, 1, 2])
        self.space = StateSpace.build(labels, max(self.order, 1), options)
        self.link = Multinomial(self.space.permitted.T, None)
        if options["censored"] and options["known_states"] is None:
            raise ValueError("censored names labels of known_states=, so give that column too.")
        if self.order == 0 and self.link.restricted:
            raise ValueError("A mixture (order=0) has no moves, so it takes no absorbing or forbidden.")
        transition = right_hand_side("transition", options["transition"])
        initial = self._initial(options["initial"])
        if not transition.terms or (initial and not initial.terms):
            raise ValueError(
                "The transition and initial formulas each need a term, such as the intercept in '~ 1'."
            )
        if self.order == 0 and (options["by_move"] or isinstance(options["initial"], Mapping)):
            raise ValueError("A mixture (order=0) has no moves, so it takes no by_move or fixed initial law.")
        self._design("transition", joined(transition, move_formulas(options["by_move"])))
        self.given_first = self._read_first_law()
        self.starts_from_matrix = initial is None or (self.order == 0 and "~" not in options["initial"])
        if self.starts_from_matrix:
            self.initial = "stationary"
        elif self.given_first is not None:
            self.initial = "fixed"
        else:
            self.initial = "estimated" if options["initial"] == "conditional" else options["initial"]
        if initial and not self.starts_from_matrix:
            self._design("initial", initial)
        else:
            self.space.check_one_equilibrium()
        emissions = self._emissions(self.spec)
        if self.is_new:
            values = self.values_in(self.panel)
            self.learned["categories"] = [find_categories(values, *emission) for emission in emissions]
        depth = max(Design(formula, self.spec.scope).deepest_lag for formula, _ in emissions)
        if self.is_new and any("first(" in str(formula) for formula, _ in emissions):
            self.learned["first_steps"] = depth
        self.responses = [
            Response.declare(
                formula.with_first_steps(self.learned.get("first_steps", 1)),
                family,
                labels,
                categories,
                self._design,
            )
            for (formula, family), categories in zip(emissions, self.learned["categories"], strict=True)
        ]
        self._check_responses()
        self.sort_by = self._read_sort_by()
        self.held_back = max(
            design.deepest_lag for response in self.responses for design in response.designs.values()
        )
        self.deepest_lag = max(design.deepest_lag for design in self.designs.values())

    def _labels(self) -> list[Any]:
        size, names = check_count("k_states", self.options["k_states"]), self.options["states"]
        check_limit("hidden states", size if names is None else len(as_list(names)), "Use fewer.")
        if names is None:
            return list(range(size))
        labels = [columns.plain(name) for name in as_list(names)]
        if isinstance(names, str | set) or not labels or len(set(map(str, labels))) < len(labels):
            raise ValueError(f"states takes a list of distinct names, not {names!r}.")
        if size not in (len(labels), self.defaults["k_states"]):
            raise ValueError(f"states has {len(labels)} names, but k_states is {size}. Leave k_states out.")
        return labels

    def _read_first_law(self) -> Array | None:
        """Each state's probability at the start of a track, if the caller has fixed it."""
        if not isinstance(given := self.options["initial"], Mapping):
            return None
        by_code = {self.space.code(state, "initial"): share for state, share in given.items()}
        shares = [by_code.get(code, 0) for code in range(self.k_states)]
        if not np.isclose(sum(shares), 1, atol=0.011):
            raise ValueError(f"The probabilities in initial must sum to one, but they are {dict(given)}.")
        return probabilities("initial", shares, [(self.k_states,)])

    def _check_responses(self) -> None:
        names = [name for response in self.responses for name in response.names]
        if taken := set(names) & set(self.states):
            raise ValueError(f"{taken.pop()!r} names both a state and a response. Rename the state.")
        if len(set(names)) < len(names):
            raise ValueError(f"Each response can have one formula, but they are {names}.")
        for response in self.responses:
            own = response.columns(self.spec.scope)
            for design in (*response.designs.values(), self.designs["transition"]):
                if clash := [item for item in design.variables if item.column in own and item.steps == 0]:
                    raise ValueError(
                        f"The response {clash[0].column!r} cannot predict itself. Use lag({clash[0].column})."
                    )

    def _read_sort_by(self) -> str | None:
        """The parameter that orders the states, or None for the mean of the first non-circular response."""
        varying = [
            label
            for response in self.responses
            for name, label in zip(response.family.parameters, response.designs, strict=True)
            if name not in response.family.fixed
            and not {name, response.family.kind(name)} & set(response.family.shared)
        ]
        if (chosen := self.options["sort_by"]) is not None:
            if not self.can_be_sorted:
                raise ValueError(
                    "Other options give the states a meaning, so they cannot be sorted. Drop sort_by."
                )
            check_choice("sort_by", chosen, varying)
            return str(chosen)
        first = next((item for item in self.responses if not item.family.circular), self.responses[0])
        has_equal_means = first.family.fixed and first.located[0] not in varying
        return varying[0] if has_equal_means and varying else None

    def lags_beside_effects(self, response: Response) -> list[Variable]:
        """The response's own lags and first values, if it has both a lag and a random effect."""
        designs, own = response.designs.values(), response.columns(self.spec.scope)
        found = [item for design in designs for item in design.variables if item.column in own]
        lagged = any(item.kind == "value" for item in found)
        return found if lagged and any(design.formula.random for design in designs) else []

    def silent(self, response: Response) -> Array:
        """Mark the absorbing states in which a response is never measured, as in the dead."""
        return np.asarray(
            self.learned.get("silent", {}).get(response.name, np.zeros(self.k_states, dtype=bool))
        )

    def _check_first_states(self) -> None:
        super()._check_first_states()
        for response in self.responses if self.options["initial"] != "conditional" else []:
            if (own := self.lags_beside_effects(response)) and not any(item.kind == "first" for item in own):
                raise ValueError(
                    "With a lag of the response and a random effect, treating the first response as "
                    f"unrelated to the effect biases the lag's coefficient. Add first({own[0].column}) to "
                    "the formula. To accept the bias, give initial='conditional'."
                )

    @cached_property
    def moves(self) -> Array:
        """The (history, destination) of each transition equation."""
        space = self.space
        if self.order == 0:
            return np.array([(0, state) for state in range(1, len(space))], dtype=int).reshape(-1, 2)
        origin = space.histories[:, -1]
        free = space.permitted[origin] & (space.possible | (space.histories[:, 0] == origin))[:, None]
        free[np.arange(len(free)), self.references] = False
        return np.argwhere(free)

    @cached_property
    def references(self) -> Array:
        """What each history's log odds are against: staying, or if that is forbidden the first permitted
        state."""
        permitted, origin = self.space.permitted, self.space.histories[:, -1]
        if self.order == 0:
            return np.zeros_like(origin)
        return np.where(permitted[origin, origin], origin, permitted[origin].argmax(axis=1))

    @cached_property
    def equations(self) -> Array:
        numbers = np.full((len(self.space.histories), self.k_states), -1)
        numbers[self.moves[:, 0] if self.order else slice(None), self.moves[:, 1]] = np.arange(
            len(self.moves)
        )
        return numbers

    def _parts(self) -> list[Part]:
        space, labels = self.space, self.states
        moves = {
            f"logit[{space.history_name(history) if self.order else ''}->{labels[to]}]": (
                history % self.k_states,
                to,
            )
            for history, to in self.moves
        }
        has_term = self._terms_by_move()
        # So that test_order's fits are nested.
        tied = self.order == 2 and self.options.get("first_order_effects")

        def label(equation: str, column: str, term: str, is_random: bool) -> str | None:
            origin, to = moves[equation]
            if not is_random and term in has_term and (origin, to) not in has_term[term]:
                return None
            return prefixed(
                f"logit[{labels[origin]}->{labels[to]}]" if is_random and tied else equation, column
            )

        parts = [Part.build("transition", self.designs["transition"], list(moves), label)]
        if "initial" in self.designs:
            free = [f"initial[{state}]" for state in labels[1:]] if self.given_first is None else []
            parts.append(Part.build("initial", self.designs["initial"], free))
        return [*parts, *(part for response in self.responses for part in response.parts(labels))]

    def _terms_by_move(self) -> dict[str, set[tuple[int, int]]]:
        """For each term that is not common to all moves, the (from, to) codes of those that have it."""
        common = set(map(frozenset, parse(self.options["transition"]).terms))
        spelling = {frozenset(term): ":".join(term) for term in self.designs["transition"].formula.terms}
        with_logit = {(history % self.k_states, to) for history, to in self.moves}
        found: dict[str, set[tuple[int, int]]] = {}
        for (origin, to), formula in move_formulas(self.options["by_move"]).items():
            move = self.space.code(origin, "by_move"), self.space.code(to, "by_move")
            if move not in with_logit:
                raise ValueError(
                    f"by_move names {(origin, to)!r}, which has no logit of its own: it is forbidden, or is "
                    "what the other moves from that state are compared with."
                )
            for term in set(map(frozenset, filter(None, formula.terms))) - common:
                found.setdefault(spelling[term], set()).add(move)
        return found

    @cached_property
    def response_columns(self) -> list[str]:
        return list(
            dict.fromkeys(name for response in self.responses for name in response.columns(self.spec.scope))
        )

    def first_law(self, design: Array, columns: Array) -> FirstLaw:
        size = len(self.space.histories)
        if self.order and self.starts_from_matrix:
            return StationaryFirstLaw(size, self.transition_law(design, columns))
        repeated = np.flatnonzero(self.space.histories[:, 0] == self.space.histories[:, -1])
        if self.given_first is not None:
            return FixedFirstLaw(size, np.bincount(repeated, self.given_first, size))
        return FreeFirstLaw.against_first(size, repeated, design, columns)

    def history_design(self, values: Values, n_rows: int) -> tuple[Array, Array]:
        rows = self.designs["transition"].evaluate(values, n_rows)
        return self.determined("transition", rows.matrix)[None], rows.index

    def description(self) -> dict[str, str]:
        pairs = zip(as_list(self.formula), self.responses, strict=True)
        others = {
            f"{response.name}.{name}": text
            for response in self.responses
            for name, text in response.family.formulas.items()
        }
        own = [f"{a} -> {b} also {text}" for (a, b), text in (self.options["by_move"] or {}).items()]
        return {
            "Emissions": "; ".join(
                [
                    *(f"{text} ({item.family.name or type(item.family).__name__})" for text, item in pairs),
                    *(f"{name} {text}" for name, text in others.items()),
                ]
            ),
            "Transitions": "; ".join([f"{self.options['transition']}, order {self.order}", *own]),
            "States": self.space.description(),
            "First state": self.initial if self.given_first is None else f"fixed, {self.options['initial']}",
        }

    @property
    def is_labelled(self) -> bool:
        """Whether the options give the states a meaning, so that they cannot be exchanged."""
        return self.has_meaning or bool(self.options["by_move"])

    @property
    def has_meaning(self) -> bool:
        """The same, apart from ``by_move``, which names states without saying what they are."""
        return self.link.restricted or self._is_shown or self.given_first is not None

    @property
    def _is_shown(self) -> bool:
        """Whether the data can show which state is which."""
        masked = any(item.family.names_states for item in self.responses)
        return masked or self.options["known_states"] is not None

    @cached_property
    def symmetries(self) -> Array:
        """The (symmetry, state) orders of the states that keep the permitted moves and the first law.

        A ladder of states, for one, is the same upside down.
        """
        permitted, identity = self.space.permitted, np.arange(self.k_states)
        if self._is_shown or not permitted.diagonal().all():
            return identity[None]
        few = self.k_states <= _MOST_PERMUTED
        orders = np.array(list(permutations(identity)) if few else [identity, identity[::-1]])
        kept = (permitted[orders[:, :, None], orders[:, None]] == permitted).all(axis=(1, 2))
        if self.given_first is not None:
            kept &= (self.given_first[orders] == self.given_first).all(axis=1)
        return np.asarray(orders[kept])

    @property
    def can_be_sorted(self) -> bool:
        """Whether, ``by_move`` apart, the options leave some choice of which state is which."""
        return not self.has_meaning or len(self.symmetries) > 1

    def followed(self, panel: Panel) -> Array:
        values, seen = self.values_in(panel), np.zeros(len(panel), dtype=bool)
        for code in (code for response in self.responses for code in response.codes):
            seen |= ~columns.is_missing(response_column(values, code))
        return seen

    @property
    def tests_intercepts(self) -> bool:
        return False  # They are what tells the states apart.
