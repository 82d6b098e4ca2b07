"""An observed chain's outcome, order, states and link, and its law at any history."""

from dataclasses import replace
from typing import Any, ClassVar

import numpy as np
import pandas as pd

from transmod.chain.links import LATENT, Cumulative, Multinomial
from transmod.components.states import StateSpace, as_list, find_states
from transmod.core.spec import COMMON_OPTIONS, Spec, initial_formula
from transmod.core.structure import Structure
from transmod.data import columns
from transmod.data.columns import Column
from transmod.data.design import Design
from transmod.data.factors import Values, Variable
from transmod.data.formula import Formula, RandomTerm, column_name, parse
from transmod.data.panel import Panel
from transmod.estimation.laws import FirstLaw, FreeFirstLaw, StationaryFirstLaw
from transmod.support.arrays import Array
from transmod.support.checks import check_choice, check_count, check_limit, nearest


class ObservedStructure(Structure):
    """A regression of each state on earlier states and covariates."""

    name = "MarkovLogit"
    outcome: str
    defaults: ClassVar[dict[str, Any]] = {
        **COMMON_OPTIONS,
        "states": None,
        "family": "multinomial",
        "link": "logit",
        "reference": "first",
        "nonproportional": None,
        "initial": None,
        "hold_back": None,
        "gaps": None,
    }

    @classmethod
    def _formulas(cls, spec: Spec) -> list[Formula]:
        initial = initial_formula(
            spec.options["initial"] or "conditional", ["conditional", "estimated", "stationary"]
        )
        return [parse(spec.formula), *([initial] if initial else [])]  # type: ignore[arg-type]

    def _declare(self) -> None:
        options = self.options
        check_choice("family", options["family"], ["multinomial", "ordinal"])
        check_choice("link", options["link"], LATENT)
        check_choice("reference", options["reference"], ["first", "stay"])
        check_choice("gaps", options["gaps"], [None, "drop", "sum"])
        formula, *initial = self._formulas(self.spec)
        self.outcome = self._outcome_name(formula)
        self.is_ordinal = options["family"] == "ordinal"
        if self.is_ordinal and () not in formula.terms:
            formula = replace(formula, terms=((), *formula.terms))  # The cuts are its intercepts.
        if not formula.terms:
            raise ValueError(f"The formula {self.formula!r} has no terms.")
        self.initial = options["initial"] or "conditional"
        depth = self._read_order(Design(formula, self.spec.scope))
        self._design("transition", formula.with_first_steps(depth))
        if initial:
            if any(term.terms != ((),) for term in initial[0].random) or (
                initial[0].random and not formula.random
            ):
                raise ValueError(
                    "The first state takes the random effects of the transitions. Give it no others."
                )
            self._design(
                "initial",
                replace(
                    initial[0],
                    random=tuple(RandomTerm(((),), term.group, False) for term in formula.random[:1]),
                ),
            )
        if self.is_new:
            self.learned["states"] = self._find_states()
        self.space = StateSpace.build(self.learned["states"], depth, options)
        needs_sums = formula.random or options["censored"] or self.space.absorbing.any()
        self.gaps = options["gaps"] or ("sum" if needs_sums else "drop")
        if not depth:
            self.gaps = "drop"
        if self.initial == "stationary":
            self.space.check_one_equilibrium()
        self._choose_link()

    def _outcome_name(self, formula: Formula) -> str:
        code = formula.outcome or ""
        code = code[2:-1] if code.startswith("C(") else code
        name = column_name(code) if code else None
        if name is None:
            raise ValueError(
                f"The left-hand side of {self.formula!r} must be one column, so that lag() can refer to it. "
                "Compute the state in the data first."
            )
        scope = self.spec.scope
        if (found := scope.find(name)) is None:
            raise ValueError(f"The data have no column {name!r}. {nearest(name, scope.columns)}")
        return found

    def _read_order(self, design: Design) -> int:
        """Set the order, and return how many steps of history each row needs."""
        own = [item for item in design.variables if item.column == self.outcome]
        if any(item.steps == 0 for item in own):
            raise ValueError(
                f"The outcome cannot predict itself. Use lag({self.outcome}) or first({self.outcome})."
            )
        self.lags = [item for item in own if item.kind == "value"]
        self.order = max((item.steps for item in self.lags), default=0)
        options, conditioned = self.options, len(own) > len(self.lags)
        self.ties_first_to_effects = bool(
            self.order and design.formula.random and (conditioned or self.initial != "conditional")
        )
        if self.order and design.formula.random and not conditioned and options["initial"] is None:
            raise ValueError(
                "With a lag of the outcome and a random effect, treating the first state as unrelated to the "
                f"effect biases the lag's coefficient. Add first({self.outcome}) to the formula, or model "
                "the first state with initial='estimated'. To accept the bias, give initial='conditional'."
            )
        if conditioned and self.initial == "stationary":
            raise ValueError(
                f"first({self.outcome}) conditions on the first state, so it cannot be stationary too."
            )
        needs_origin = any(
            options[name] is not None and len(as_list(options[name]))
            for name in ("absorbing", "forbidden", "moves", "censored")
        )
        needs_origin |= options["reference"] == "stay" or self.initial != "conditional" or conditioned
        held = (
            0 if options["hold_back"] is None else check_count("hold_back", options["hold_back"], self.order)
        )
        check_limit("steps of lag", held, "Lower hold_back.")
        return max(self.order, held, int(needs_origin), design.deepest_lag if conditioned else 0)

    def outcome_values(self, panel: Panel) -> Column:
        return panel.observed(self.outcome)

    def _find_states(self) -> list[Any]:
        values = self.outcome_values(self.panel)
        dtype = columns.read(self.panel.frame, self.outcome).dtype
        declared = isinstance(dtype, pd.CategoricalDtype) and (dtype.ordered or not self.is_ordinal)
        states = find_states(
            self.outcome,
            values,
            self.options["states"],
            self.options["censored"] or {},
            self.is_ordinal,
            declared,
        )
        if len(states) < 2 or (
            self.options["states"] is not None and len(pd.unique(values[~columns.is_missing(values)])) < 2
        ):
            raise ValueError(
                f"Column {self.outcome!r} has only one observed state, or none, so there are no moves to "
                "model. Check the outcome and any filter."
            )
        return states

    def _choose_link(self) -> None:
        options, permitted = self.options, self.space.permitted.T
        if options["nonproportional"] and not self.is_ordinal:
            raise ValueError("nonproportional is for family='ordinal'.")
        if not self.is_ordinal and options["link"] == "logit":
            self.link = Multinomial(permitted, options["reference"])
            return
        if options["reference"] == "stay":
            raise ValueError("reference='stay' is for family='multinomial' with link='logit'.")
        if not self.is_ordinal and len(self.space) > 2:
            raise ValueError(
                f"link={options['link']!r} is for binary and ordinal outcomes. Use 'logit' or "
                "family='ordinal'."
            )
        self.link = Cumulative(permitted, options["link"], downward=not self.is_ordinal)

    def _correlated(self) -> bool:
        chosen = self.options["correlated"]
        return bool(self.options["reference"] == "first" if chosen is None else chosen)

    @property
    def response_columns(self) -> list[str]:
        return [self.outcome]

    @property
    def equations(self) -> Array:
        return np.tile(np.arange(self.link.n_predictors), (len(self.space.histories), 1))

    def history_design(self, values: Values, n_rows: int) -> tuple[Array, Array]:
        space, design = self.space, self.designs["transition"]
        examples, index = design.distinct(values, n_rows, skip=self.lags)
        size = len(space.histories)
        check_limit(
            "design cells",
            size * len(examples) * len(design.names),
            "Give at= for the continuous covariates.",
        )
        stacked = history_values(
            self, values, np.tile(examples, size), np.repeat(np.arange(size), len(examples))
        )
        rows = design.evaluate(stacked, size * len(examples), lenient=[self.outcome])
        matrix = (
            self.determined("transition", rows.matrix)
            .take(rows.index, axis=1)
            .reshape(-1, size, len(examples))
            .swapaxes(0, 1)
        )
        matrix[(space.permitted.sum(axis=1) == 1)[space.histories[:, -1]]] = 0
        return matrix, index

    def first_law(self, design: Array, columns: Array) -> FirstLaw:
        size = len(self.space.histories)
        if self.initial == "stationary":
            return StationaryFirstLaw(size, self.transition_law(design, columns))
        return FreeFirstLaw.against_first(size, np.flatnonzero(self.space.possible), design, columns)

    def description(self) -> dict[str, str]:
        family = self.options["family"]
        if not self.is_ordinal and len(self.space) == 2:
            family = "binary"
        against = ", against staying" if self.options["reference"] == "stay" else ""
        return {
            "Formula": str(self.formula),
            "Model": f"Markov chain of order {self.order}, {family} {self.options['link']}{against}",
            "States": self.space.description(),
            "First state": self.initial,
        }

    def term_label(self, part: str, term: str) -> str:
        return term if part == "transition" else super().term_label(part, term)

    @property
    def tests_intercepts(self) -> bool:
        return not self.is_ordinal  # Equal cuts would leave a state out.


def history_values(
    structure: Structure, values: Values, rows: Array, histories: Array, known: int = 0
) -> dict[Variable, Any]:
    """The design's variables at some rows. All but the first ``known`` take the given histories as their
    lags."""
    result = {
        variable: values[variable].take(rows)
        for variable in [
            *structure.designs["transition"].variables,
            *(item for item in values if item.kind == "factor"),
        ]
        if variable not in structure.lags
    }
    for variable in structure.lags:
        codes = structure.space.histories[histories, -variable.steps] if len(histories) else histories
        if known:
            seen = values[variable].codes.take(rows[:known])
            codes = np.concatenate([seen, codes]) if len(histories) else seen
        result[variable] = columns.categorical(codes, structure.space.labels, ordered=True)
    return result
