"""What a model is: its states, its designs, and its laws at any covariates."""

import ast
from abc import ABC, abstractmethod
from collections.abc import Hashable, Mapping, Sequence
from functools import cached_property
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd

from transmod.chain.links import Link
from transmod.components.layout import Part
from transmod.components.responses import Response
from transmod.components.states import StateSpace
from transmod.core.spec import COLUMN_OPTIONS, Spec, select_rows
from transmod.data.courses import Course, Courses, learn_course
from transmod.data.derived import derive_columns
from transmod.data.design import Design
from transmod.data.factors import Factor, Values, Variable
from transmod.data.formula import Formula, column_name
from transmod.data.panel import Panel
from transmod.data.variables import PanelValues
from transmod.estimation.laws import FirstLaw, TransitionLaw
from transmod.estimation.predictors import Predictors
from transmod.support.arrays import Array
from transmod.support.checks import check_choice, check_options
from transmod.support.tolerances import COLLINEAR

_PANEL_OPTIONS = ("groups", "time", "step", "tolerance")
_MOST_PRINTED_HISTORIES = 64
REMOVED = "This needs the data, which were removed from the fit. Pass new data or at=, or refit."


class Structure(ABC):
    """A model's ``spec``, and what it has ``learned`` from the first data that it saw.

    That is its states, levels and knots, and which coefficients exist. New data and saved fits reuse both.
    """

    name: ClassVar[str]
    """The public class, which is also the name in saved files."""
    defaults: ClassVar[dict[str, Any]]
    space: StateSpace
    link: Link
    order: int
    initial: str
    outcome: str | None = None
    """The column that holds the chain's own state, if there is one."""
    lags: Sequence[Variable] = ()
    """The variables that are the chain's own history."""
    responses: Sequence[Response] = ()
    """What the states emit."""

    def __init__(
        self,
        spec: Spec,
        data: pd.DataFrame | Panel | None,
        learned: dict[str, Any],
        only: Mapping[str, Array] | None = None,
        every_row: bool = False,
        lenient: bool = False,
        n_past: int | None = None,
    ) -> None:
        self.spec, self.options, self.formula = spec, spec.options, spec.formula
        self.is_new = not learned
        self.learned = learned or {"designs": {}, "expressions": {}}
        self.only = only
        """The rows that a comparison keeps."""
        self.every_row = every_row
        """Whether rows without an outcome are wanted, for prediction."""
        self.lenient = spec.scope.columns if lenient else []
        """The columns in which a level that the fit never saw gives NaN, and no error."""
        self.n_past = n_past
        """In a forecast, how many of the frame's rows are not the future."""
        self.designs: dict[str, Design] = {}
        check_choice("missing", self.options["missing"], ["drop", "complete", "raise"])
        check_choice("other_groups", self.options["other_groups"], ["all", "earlier"])
        for name in ("restart", "infer_covariates"):
            check_choice(name, self.options[name], [False, True])
        check_choice("correlated", self.options["correlated"], [None, True, False])
        if isinstance(data, pd.DataFrame):
            data = self.read_panel(data)
        if data is not None:
            self.learned.setdefault("clock", data.clock.rule)
        self._panel = data
        self._declare()

    @classmethod
    def from_frame(
        cls,
        formula: Any,
        frame: pd.DataFrame,
        options: dict[str, Any],
        namespace: Any,
        subset: Any = None,
        arrays: dict[str, list[str]] | None = None,
    ) -> Self:
        """Learn a model from its first data."""
        check_options(options, cls.defaults)
        spec = Spec.read(formula, frame, {**cls.defaults, **options}, arrays or {})
        formulas = cls._formulas(spec)
        spec.capture(formulas, frame, namespace)
        keys = {name: spec.options[name] for name in _PANEL_OPTIONS}
        panel = Panel.from_frame(frame if subset is None else select_rows(frame, subset), **keys)
        left_sides = [ast.parse(item.outcome, mode="eval") for item in formulas if item.outcome]
        named = {
            column_name(node) for tree in left_sides for node in ast.walk(tree) if isinstance(node, ast.expr)
        }
        derive_columns(formulas, panel, spec.scope, [name for name in spec.scope.columns if name in named])
        structure = cls(spec, panel, {})
        structure._check_first_states()
        return structure

    # Each kind of model fills these in.

    @classmethod
    @abstractmethod
    def _formulas(cls, spec: Spec) -> list[Formula]:
        """Every formula of the model."""

    @abstractmethod
    def _declare(self) -> None:
        """Check the options, and set the designs, the state space and the link."""

    @abstractmethod
    def history_design(self, values: Values, n_rows: int) -> tuple[Array, Array]:
        """The (history or 1, column, pattern) transition design, NaN where unknown, and each row's
        pattern."""

    @abstractmethod
    def first_law(self, design: Array, columns: Array) -> FirstLaw:
        """The law of the first history, on a (history or 1, column, pattern) design of the part that gives
        it."""

    @abstractmethod
    def _parts(self) -> list[Part]:
        """The equations of each design, with the names of their coefficients."""

    @property
    @abstractmethod
    def equations(self) -> Array:
        """Which of the transition part's equations each (history, predictor) is, or -1."""

    @property
    @abstractmethod
    def response_columns(self) -> list[str]:
        """The columns that the model explains."""

    @abstractmethod
    def description(self) -> dict[str, str]:
        """The lines of a summary that say what was fitted."""

    @abstractmethod
    def followed(self, panel: Panel) -> Array:
        """Mark the rows with an outcome, up to any absorbing state."""

    # It may replace these.

    def _check_first_states(self) -> None:
        """Refuse a treatment of the first states that the caller cannot have meant."""
        if self.options["initial"] == "stationary" and self.order:
            self.space.check_no_transient_state()

    def _correlated(self) -> bool:
        return bool(self.options["correlated"])

    def term_label(self, part: str, term: str) -> str:
        """The term's row in a table of tests."""
        return f"{part}:{term}"

    @property
    def tests_intercepts(self) -> bool:
        """Whether intercepts of zero are a hypothesis that the model can be fitted under."""
        return True

    # The rest is shared.

    @property
    def has_data(self) -> bool:
        return self._panel is not None

    @property
    def panel(self) -> Panel:
        """The caller's rows alone."""
        if self._panel is None:
            raise ValueError(REMOVED)
        return self._panel

    @property
    def first_part(self) -> str:
        """The part whose coefficients give the law of the first state."""
        return "initial" if "initial" in self.designs else "transition"

    @property
    def has_small_matrix(self) -> bool:
        """Whether the transition matrix is small enough to print."""
        return self.space.depth <= 1 or len(self.space) ** self.space.depth <= _MOST_PRINTED_HISTORIES

    def read_panel(self, frame: pd.DataFrame) -> Panel:
        keys = {name: self.options[name] for name in _PANEL_OPTIONS}
        return Panel.from_frame(frame, **keys, rule=self.learned.get("clock"))

    def values_in(self, panel: Panel) -> PanelValues:
        """The variables in some rows, with the centres and knots that were learned from the first data."""
        values = PanelValues(panel, self.spec.scope, self.learned["expressions"])
        if self.n_past is not None:
            values.future = panel.source >= self.n_past
        return values

    def _design(self, name: str, formula: Formula) -> Design:
        self.designs[name] = Design(formula, self.spec.scope, self.learned["designs"].get(name))
        return self.designs[name]

    @property
    def variables(self) -> list[Variable]:
        return list(dict.fromkeys(item for design in self.designs.values() for item in design.variables))

    @property
    def used_columns(self) -> list[Hashable]:
        """Every column that the model reads."""
        names = [
            *(self.options.get(name) for name in COLUMN_OPTIONS),
            self.random_column,
            *self.response_columns,
        ]
        for variable in self.variables:
            inside = Factor(variable.column, self.spec.scope).variables if variable.is_mean else [variable]
            names += [item.column for item in inside]
        names += [name for entry in self.spec.scope.derived.values() for name in entry["reads"]]
        for response in self.responses:
            names += [*response.codes, response.family.trials]
        return [name for name in dict.fromkeys(names) if name is not None]

    @property
    def states(self) -> list[Any]:
        """The labels of the states, in order."""
        return list(self.space.labels)

    @property
    def endog_names(self) -> str:
        """The outcome, or the responses."""
        return ", ".join(self.response_columns)

    @cached_property
    def random_column(self) -> str | None:
        """The column that random effects are by."""
        names = sorted({term.group for design in self.designs.values() for term in design.formula.random})
        if len(names) > 1:
            raise ValueError(
                f"Random effects are by one column, not by {names}. Crossed and multilevel effects are not "
                "supported."
            )
        return names[0] if names else None

    def determined(self, part: str, matrix: Array) -> Array:
        """A (column, row) design with NaN in the rows that depend on an omitted, aliased coefficient."""
        aliases = self.learned["aliases"][part]
        outside = (np.abs(aliases @ matrix) > COLLINEAR * (np.abs(aliases) @ np.abs(matrix))).any(axis=0)
        return np.where(outside, np.nan, matrix) if outside.any() else matrix

    def transition_law(self, design: Array, columns: Array, group: Array | None = None) -> TransitionLaw:
        """The transition law on a (history or 1, column, pattern) design, for (equation, column) numbers."""
        numbers = np.vstack([columns, np.full(columns.shape[1], -1)])[self.equations]
        origin = np.arange(len(numbers)) % self.link.permitted.shape[1]
        group = np.zeros(design.shape[-1], dtype=int) if group is None else group
        return TransitionLaw(self.link, Predictors(design, numbers), origin, group)

    @property
    def courses(self) -> dict[str, Course]:
        """What each covariate does over time. It is learned from the fitted data when first needed."""
        if "courses" not in self.learned and self._panel is not None:
            outcomes, followed = [*self.response_columns, self.options["time"]], self.followed(self._panel)
            self.learned["courses"] = {
                name: learn_course(self._panel, name, followed)
                for name in dict.fromkeys(item.column for item in self.variables if item.kind == "value")
                if name not in outcomes
            }
        return dict(self.learned.get("courses", {}))

    @property
    def filler(self) -> Courses:
        """What is known of the covariates at a missed step."""
        return Courses(self.courses if self.options["infer_covariates"] else {})
