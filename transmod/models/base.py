"""What the two models share: construction, the likelihood's public face, and the steps of a fit."""

import ast
from collections.abc import Hashable, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np
import pandas as pd
import patsy
from statsmodels.base.data import handle_data
from statsmodels.base.model import LikelihoodModel

from transmod import storage
from transmod.arrays import Array
from transmod.checks import check_choice, check_limit, check_options
from transmod.components.layout import Layout, Part
from transmod.components.sample import Sample
from transmod.components.states import StateSpace
from transmod.components.views import View
from transmod.data import columns
from transmod.data.courses import Course, Courses, learn_course
from transmod.data.derived import derive_columns
from transmod.data.design import Design
from transmod.data.factors import Factor, Values, Variable
from transmod.data.formula import Formula, column_name
from transmod.data.panel import Panel
from transmod.data.variables import PanelValues
from transmod.estimation.coordinates import Coordinates
from transmod.estimation.estimate import Estimate
from transmod.estimation.laws import Start
from transmod.estimation.optimise import Optimum
from transmod.inference.null import n_null_params
from transmod.models import copies, fitting, marginal, new_data
from transmod.models.spec import COLUMN_OPTIONS, Spec, select_rows
from transmod.models.unsupported import missing_attribute
from transmod.models.working import WorkingModel

_PANEL_OPTIONS = ("groups", "time", "step", "tolerance")


class PanelModel(WorkingModel, LikelihoodModel):  # type: ignore[misc]
    """The base of ``MarkovLogit`` and ``HMMPooled``.

    A model is its ``spec``, what it has ``learned`` from the first data it saw (states, levels, knots, which
    coefficients exist), and optionally a ``sample``. New data and saved fits reuse the first two.
    """

    defaults: ClassVar[dict[str, Any]]
    results_class: ClassVar[Any]
    space: StateSpace
    order: int
    initial: str
    is_hidden: ClassVar[bool]
    lags: Sequence[Variable] = ()
    """The variables that are the chain's own history."""
    angles: Sequence[str] = ()
    """The parameters that mean the same after a full turn."""

    @classmethod
    def from_formula(
        cls, formula: str | Sequence[str], data: Any, subset: Any = None, *, eval_env: int = 0, **options: Any
    ) -> Self:
        """Build a model from a formula and data with one row for each subject and time.

        Parameters
        ----------
        formula : str or list of str
            A patsy formula, which may also hold ``lag``, ``lags``, ``first``, ``group_mean``, ``offset`` and
            ``(1 | id)``. A formula is Python code and is run, so take it only from a source that you trust.
        data : DataFrame
            Or a polars frame, an Arrow table or a mapping of columns. The model keeps its own copy.
        subset : array_like, optional
            The rows to keep, as booleans or as labels of the index.
        eval_env : int
            How many frames above the caller to look for the functions that the formula names.
        **options
            The options of the class.
        """
        model = cls.__new__(cls)
        namespace = patsy.EvalEnvironment.capture(eval_env + 1).namespace
        model._from_frame(formula, columns.snapshot(data), options, namespace, subset)
        return model

    def _from_frame(
        self,
        formula: Any,
        frame: pd.DataFrame,
        options: dict[str, Any],
        namespace: Any,
        subset: Any = None,
        arrays: dict[str, list[str]] | None = None,
    ) -> None:
        check_options(options, self.defaults)
        spec = Spec.read(formula, frame, {**self.defaults, **options}, arrays or {})
        formulas = self._formulas(spec)
        spec.capture(formulas, frame, namespace)
        keys = {name: spec.options[name] for name in _PANEL_OPTIONS}
        panel = Panel.from_frame(frame if subset is None else select_rows(frame, subset), **keys)
        left_sides = [ast.parse(item.outcome, mode="eval") for item in formulas if item.outcome]
        named = {
            column_name(node) for tree in left_sides for node in ast.walk(tree) if isinstance(node, ast.expr)
        }
        derive_columns(formulas, panel, spec.scope, [name for name in spec.scope.columns if name in named])
        self._initialise(spec, panel, {})
        self._check_first_states()

    @classmethod
    def assemble(
        cls, spec: Spec, data: pd.DataFrame | Panel | None, learned: dict[str, Any], **view: Any
    ) -> Self:
        """Build a model from its pieces."""
        model = cls.__new__(cls)
        model._initialise(spec, data, learned, **view)
        return model

    def _initialise(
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
        self.only, self.every_row = only, every_row
        """The rows that a comparison keeps; and whether rows without an outcome are wanted, for
        prediction."""
        self.lenient = spec.scope.columns if lenient else []
        self.designs: dict[str, Design] = {}
        self.n_past = n_past
        """In a forecast, how many of the frame's rows are not the future."""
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
        with np.errstate(all="ignore"):
            self._sample = None if data is None else self._read(data)
            self.parts = self._parts()
            if self.is_new:
                self.learned["designs"] = {name: design.learned for name, design in self.designs.items()}
                found = {
                    item.column: self.sample.values[item] for item in self.variables if item.kind == "value"
                }
                self.learned["ordered"] = {
                    name: list(x.categories) for name, x in found.items() if getattr(x, "ordered", False)
                }
                self._choose_coefficients()
        self.layout = Layout(self.parts, self.learned["coefficients"], self._correlated())
        self.k_constant = 1

    def read_panel(self, frame: pd.DataFrame) -> Panel:
        keys = {name: self.options[name] for name in _PANEL_OPTIONS}
        return Panel.from_frame(frame, **keys, rule=self.learned.get("clock"))

    def values_in(self, panel: Panel) -> PanelValues:
        """The variables in some rows, with the centres and knots that were learned from the first data."""
        values = PanelValues(panel, self.spec.scope, self.learned["expressions"])
        if self.n_past is not None:
            values.future = panel.source >= self.n_past
        return values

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

    def _design(self, name: str, formula: Formula) -> Design:
        self.designs[name] = Design(formula, self.spec.scope, self.learned["designs"].get(name))
        return self.designs[name]

    def _choose_coefficients(self) -> None:
        """Leave out the coefficients that are aliased with earlier ones or that reach no permitted move."""
        every = self._ordered_coefficients()
        check_limit("parameters", len(every), "Use fewer terms, a lower order or fewer states.")
        spanning = {
            label
            for part in self.parts
            for label, column in part.labelled("fixed").items()
            if column in self.bases[part.name].independent
        }
        self.learned["aliases"] = {part.name: part.aliases(self.bases[part.name]) for part in self.parts}
        kept = self.learned["coefficients"] = self._effective([name for name in every if name in spanning])
        self.learned["omitted"] = sorted(set(every) - set(kept), key=every.index)

    def _ordered_coefficients(self) -> list[str]:
        return list(dict.fromkeys(label for part in self.parts for label in part.labelled("fixed")))

    def _effective(self, names: list[str]) -> list[str]:
        return names

    def _correlated(self) -> bool:
        return bool(self.options["correlated"])

    # Each model fills these in.

    @classmethod
    def _formulas(cls, spec: Spec) -> list[Formula]:
        raise NotImplementedError

    def _declare(self) -> None:
        """Check the options, and set the designs, the state space and the link."""
        raise NotImplementedError

    def _check_first_states(self) -> None:
        """Refuse a treatment of the first states that the caller cannot have meant."""
        if self.options["initial"] == "stationary" and self.order:
            self.space.check_no_transient_state()

    def _read(self, panel: Panel) -> Sample:
        raise NotImplementedError

    def followed(self, panel: Panel) -> Array:
        """Mark the rows with an outcome, up to any absorbing state."""
        raise NotImplementedError

    def _parts(self) -> list[Part]:
        raise NotImplementedError

    def history_design(self, values: Values, n_rows: int) -> tuple[Array, Array]:
        """The (history or 1, column, pattern) transition design, NaN where unknown, and each row's
        pattern."""
        raise NotImplementedError

    def first_law(self, design: Array, columns: Array) -> Start:
        """The law of the first history, on a (history or 1, column, pattern) design of the part that gives
        it."""
        raise NotImplementedError

    def averaged_rows(self, over: str) -> Array:
        """The panel rows of the ``"moves"``, each group's ``"first"`` known history, its ``"initial"`` law or
        a response."""
        raise NotImplementedError

    def first_histories(self, rows: Array) -> Array:
        """The observed histories that end at some rows."""
        raise NotImplementedError

    def may_be_unseen(self, history: int) -> bool:
        """Whether a history may be one that the data never leave from."""
        return False

    def outcome_numbers(self) -> list[Array]:
        """Each outcome or response at every panel row, as numbers that do not depend on the options."""
        raise NotImplementedError

    def views(self, estimate: Estimate | None, like: Any) -> dict[str, View]:
        """The predictors, laid out as those of the larger model ``like`` are."""
        raise NotImplementedError

    def empty_cells(self, estimate: Estimate) -> list[str]:
        """Name the permitted moves to which a fit gives probability zero."""
        raise NotImplementedError

    def description(self) -> dict[str, str]:
        """The lines of a summary that say what was fitted."""
        raise NotImplementedError

    def natural_start(self, given: dict[str, Any], exact: bool) -> Array:
        """Working coefficients from values on the natural scale, with defaults for the rest."""
        raise NotImplementedError

    def maximise(
        self, coordinates: Coordinates, start: Array | None, settings: "fitting.Settings"
    ) -> tuple[Optimum, dict[str, Any]]:
        """Fit without the random effects."""
        raise NotImplementedError

    def other_starts(self, w: Array, settings: "fitting.Settings") -> list[Array]:
        """Where else to start with random effects, beside the fit without them."""
        return []

    def relabelling(self, w: Array, like: Array | None) -> tuple[Array, Array] | None:
        """The matrix and offset that put working coefficients in their canonical form, if they are not in
        it."""
        return None

    # Copies.

    read_frame = new_data.read_frame
    with_fitted_groups = new_data.with_fitted_groups
    check_responses = new_data.check_responses
    respecified = copies.respecified
    on = copies.on
    reweighted = copies.reweighted
    with_object = copies.with_object
    with_column = copies.with_column
    with_step_column = copies.with_step_column

    @cached_property
    def every_row_twin(self) -> Self:
        return self.assemble(
            self.spec, self.panel, self.learned, every_row=True, lenient=True, n_past=self.n_past
        )

    def __reduce__(self) -> Any:
        return storage.restore, (storage.model_state(self),)

    # The data.

    @property
    def has_data(self) -> bool:
        return self._sample is not None

    @property
    def sample(self) -> Sample:
        if self._sample is None:
            raise ValueError(
                "This needs the data, which were removed from the fit. Pass new data or at=, or refit."
            )
        return self._sample

    @property
    def panel(self) -> Panel:
        """The caller's rows alone."""
        return self.sample.panel if self._panel is None else self._panel

    @property
    def response_columns(self) -> list[str]:
        raise NotImplementedError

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
        for response in getattr(self, "responses", []):
            names += [*response.codes, getattr(response.family, "trials", None)]
        return [name for name in dict.fromkeys(names) if name is not None]

    @property
    def states(self) -> list[Any]:
        """The labels of the states, in order."""
        return list(self.space.labels)

    @property
    def endog_names(self) -> str:
        """The outcome, or the responses."""
        return ", ".join(self.response_columns)

    @property
    def exog_names(self) -> list[str]:
        """The names of the parameters."""
        return list(self.layout.names)

    @property
    def endog(self) -> Array:
        """The outcome, or the responses, in the modelled rows."""
        rows = self.sample.panel.source[self.sample.modelled]
        found = np.column_stack(
            [columns.read(self.panel.frame, name).to_numpy()[rows] for name in self.response_columns]
        )
        return found[:, 0] if found.shape[1] == 1 else found

    @property
    def exog(self) -> Array:
        """The design of the transitions."""
        rows = self.sample.designs["transition"]
        return np.asarray(rows.matrix[self.designs["transition"].section("fixed")].T[rows.index])

    @cached_property
    def data(self) -> Any:
        """statsmodels' record of names."""
        record = handle_data(pd.Series([0.0], name=self.endog_names), None, missing="none", hasconst=False)
        record.xnames = record.param_names = self.exog_names
        return record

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

    # statsmodels' interface.

    k_extra = 0

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any:
            raise missing_attribute(self, name)

    @property
    def df_model(self) -> int:
        """The parameters other than the intercepts and the random effects' spreads."""
        return len(self.layout.names) - n_null_params(self)

    @property
    def df_resid(self) -> float:
        """The observations less the parameters."""
        return float(self.sample.facts()["nobs"] - len(self.layout.names))

    def loglike(self, params: Any, n_quad: int | None = None) -> float:
        """The log-likelihood, with every constant. ``n_quad`` is as in ``fit``."""
        return marginal.total(self, params, 0, n_quad).value

    def score(self, params: Any, n_quad: int | None = None) -> Array:
        """The gradient of the log-likelihood."""
        return marginal.total(self, params, 1, n_quad).gradient

    def hessian(self, params: Any, n_quad: int | None = None) -> Array:
        """The second derivatives of the log-likelihood."""
        return marginal.total(self, params, 2, n_quad).hessian

    def information(self, params: Any) -> Array:
        """The observed information, which is minus the Hessian."""
        return -self.hessian(params)

    def loglikeobs(self, params: Any, n_quad: int | None = None) -> Array:
        """Each group's weighted log-likelihood, in the order of the sorted group labels."""
        return marginal.weighted_by_group(self, params, n_quad)[0]

    def score_obs(self, params: Any, n_quad: int | None = None) -> Array:
        """Each group's weighted score, in the order of the sorted group labels."""
        return marginal.weighted_by_group(self, params, n_quad)[1]

    def predict(self, params: Any, data: Any = None, *, exog: Any = None) -> pd.DataFrame:
        """One-step predictions at given parameters. See the results' ``predict``."""
        return self.fix(params).predict(data, exog=exog)

    def fit(
        self,
        start_params: Any = None,
        *,
        cov_type: str | None = None,
        cov_kwds: Mapping[str, Any] | None = None,
        n_starts: int | None = None,
        n_quad: int | None = None,
        rng: Any = None,
        **options: Any,
    ) -> Any:
        """Maximise the likelihood.

        Parameters
        ----------
        start_params : array_like or mapping, optional
            A vector like ``params``, or any of ``"transition"`` (a matrix), ``"initial"`` (a law),
            ``"x.mean"`` (a value for each state) and ``"sd"`` (of the random effects) on the natural scale.
            Keys may also be names of parameters.
        cov_type : {"nonrobust", "cluster"}, optional
            By default the observed information, or cluster errors if there are sampling weights.
        cov_kwds : dict, optional
            ``{"groups": column}`` names a coarser cluster than the model's groups, or gives it for each row.
        n_starts : int, optional
            How many starting points to try. By default, as many as the problem turns out to need.
        n_quad : int, optional
            By default random effects are integrated to about 0.01 in the log-likelihood. 1 is the Laplace
            approximation, and a larger number is adaptive Gauss-Hermite nodes in each dimension.
        rng : int or Generator, optional
            Seeds the starting points. The default is a fixed seed.
        **options
            ``penalty="firth"`` gives a ``MarkovLogit`` finite estimates under separation. ``maxiter`` (200)
            limits each ascent. ``progress=False``, or ``disp=False``, turns the progress bar off.
            ``use_t`` chooses t and F laws, which are the default under cluster errors. ``method`` can only
            be ``"newton"``.

        Returns
        -------
        MarkovLogitResults or HMMPooledResults
        """
        settings = fitting.Settings.read(
            cov_type=cov_type, cov_kwds=cov_kwds, n_starts=n_starts, n_quad=n_quad, rng=rng, **options
        )
        return fitting.fit(self, start_params, settings, None)

    def fit_constrained(self, constraints: Any, start_params: Any = None, **options: Any) -> Any:
        """Maximise the likelihood under linear constraints on the coefficients.

        Hidden states are those of the unconstrained fit, and cannot change places to make a constraint cheap.

        Parameters
        ----------
        constraints : str, mapping or tuple
            Such as ``"smoke = 0, age = 2 * dose"``, ``{"smoke": 0}`` or ``(R, q)`` for ``R @ params == q``.
        start_params, **options
            As in ``fit``.
        """
        return fitting.fit(
            self, start_params, fitting.Settings.read(**options), fitting.read_constraints(self, constraints)
        )

    def fix(self, params: Any, n_quad: int | None = None) -> Any:
        """Results at given parameters, with nothing estimated and so no errors.

        ``params`` is a vector or a mapping, like ``start_params`` in ``fit``. A warning names the parameters
        that a mapping leaves out.
        """
        return fitting.fix(self, params, n_quad)
