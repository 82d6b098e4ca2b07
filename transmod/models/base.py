"""What the two models share: construction, the likelihood's public face, and the steps of a fit."""

import copy
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
import patsy
from statsmodels.base.data import handle_data
from statsmodels.base.model import LikelihoodModel

from transmod.arrays import Array
from transmod.chain.links import Link
from transmod.checks import check_choice, check_limit, check_options
from transmod.data import columns
from transmod.data.design import Design
from transmod.data.factors import Factor, Scope, Values, Variable
from transmod.data.formula import Formula, parse
from transmod.data.panel import Panel
from transmod.estimation.basis import Basis
from transmod.estimation.coordinates import Coordinates
from transmod.estimation.effects import Integrand
from transmod.estimation.estimate import Estimate
from transmod.estimation.laws import Law, Start
from transmod.estimation.likelihood import Evaluation, Likelihood, Source
from transmod.estimation.optimise import Optimum
from transmod.estimation.predictors import Predictors
from transmod.models import fitting, marginal
from transmod.models.layout import Layout, Part
from transmod.models.sample import Sample
from transmod.models.states import StateSpace
from transmod.models.views import View

COMMON_OPTIONS: dict[str, Any] = {
    "groups": None,
    "time": None,
    "step": None,
    "tolerance": None,
    "absorbing": None,
    "forbidden": None,
    "censored": None,
    "freq_weights": None,
    "sampling_weights": None,
    "correlated": None,
    "missing": "drop",
}
COLUMN_OPTIONS = ("groups", "time", "freq_weights", "sampling_weights", "known_states")


@dataclass(frozen=True)
class Spec:
    """A model as the caller described it."""

    formula: str | list[str]
    options: dict[str, Any]
    scope: Scope


class PanelModel(LikelihoodModel):  # type: ignore[misc]
    """The base of ``MarkovLogit`` and ``HMMPooled``.

    A model is its ``spec``, what it has ``learned`` from the first data it saw (states, levels, knots, which
    coefficients exist), and optionally a ``sample``. New data and saved fits reuse the first two.
    """

    defaults: ClassVar[dict[str, Any]]
    results_class: ClassVar[Any]
    space: StateSpace
    link: Link
    order: int
    initial: str
    is_hidden: ClassVar[bool]
    lags: Sequence[Variable] = ()
    """The variables that are the chain's own history."""

    @classmethod
    def from_formula(
        cls, formula: str | Sequence[str], data: Any, *, eval_env: int = 0, **options: Any
    ) -> Self:
        """Build a model from a formula and data with one row for each subject and time.

        Parameters
        ----------
        formula : str or list of str
            A patsy formula, which may also hold ``lag``, ``lags``, ``first``, ``group_mean``, ``offset`` and
            ``(1 | id)``. A formula is Python code and is run, so take it only from a source that you trust.
        data : DataFrame
            Or a polars frame, an Arrow table or a mapping of columns. The model keeps its own copy.
        eval_env : int
            How many frames above the caller to look for the functions that the formula names.
        **options
            The options of the class.
        """
        model = cls.__new__(cls)
        namespace = patsy.EvalEnvironment.capture(eval_env + 1).namespace
        model._from_frame(formula, columns.snapshot(data), options, namespace)
        return model

    def _from_frame(self, formula: Any, frame: pd.DataFrame, options: dict[str, Any], namespace: Any) -> None:
        check_options(options, self.defaults)
        options = {**self.defaults, **options}
        for name in COLUMN_OPTIONS:
            if not isinstance(options.get(name), Hashable) or isinstance(options.get(name), tuple):
                options[name] = attach(frame, name, options[name])
        scope = Scope([name for name in columns.column_names(frame) if isinstance(name, str)])
        spec = Spec(
            formula if isinstance(formula, str) else copy.copy(formula), copy.deepcopy(options), scope
        )
        scope.capture(self._formulas(spec), namespace)
        for name, value in list(scope.objects.items()):
            # A vector from outside the data must be sorted with its rows.
            if isinstance(value, pd.Series | np.ndarray) and value.shape == (len(frame),):
                scope.columns.append(attach(frame, name, scope.objects.pop(name)))
            elif isinstance(value, pd.DataFrame):
                raise ValueError(
                    f"The formula names the frame {name!r}. Refer to the data's columns by their names alone."
                )
        self._initialise(spec, frame, {})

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
    ) -> None:
        self.spec, self.options, self.formula = spec, spec.options, spec.formula
        self.is_new = not learned
        self.learned = learned or {"designs": {}}
        self.only, self.every_row = only, every_row
        """The rows that a comparison keeps; and whether rows without an outcome are wanted, for prediction."""
        self.lenient = spec.scope.columns if lenient else []
        self.designs: dict[str, Design] = {}
        self.finite_points: dict[bytes, Array] = {}
        check_choice("missing", self.options["missing"], ["drop", "raise"])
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
        keys = (self.options[name] for name in ("groups", "time", "step", "tolerance"))
        return Panel.from_frame(frame, *keys, rule=self.learned.get("clock"))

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

    def _read(self, panel: Panel) -> Sample:
        raise NotImplementedError

    def _parts(self) -> list[Part]:
        raise NotImplementedError

    @property
    def sources(self) -> Sequence[Source]:
        raise NotImplementedError

    @property
    def equations(self) -> Array:
        """Which of the transition part's equations each (history, predictor) is, or -1."""
        raise NotImplementedError

    def history_design(self, values: Values, n_rows: int) -> tuple[Array, Array]:
        """The (history or 1, column, pattern) transition design, NaN where unknown, and each row's pattern."""
        raise NotImplementedError

    def first_law(self, design: Array, columns: Array) -> Start:
        """The law of the first history, on a (history or 1, column, pattern) design of the part that gives it."""
        raise NotImplementedError

    def averaged_rows(self, over: str) -> Array:
        """The panel rows of the ``"moves"``, each group's ``"first"`` known history, its ``"initial"`` law or a response."""
        raise NotImplementedError

    def first_histories(self, rows: Array) -> Array:
        """The observed histories that end at some rows."""
        raise NotImplementedError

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

    def other_starts(self, w: Array) -> list[Array]:
        """Where else to start with random effects, beside the fit without them."""
        return []

    def relabelling(self, w: Array, like: Array | None) -> tuple[Array, Array] | None:
        """The matrix and offset that put working coefficients in their canonical form, if they are not in it."""
        return None

    # Copies.

    def respecified(
        self, formula: Any = None, only: Mapping[str, Array] | None = None, **options: Any
    ) -> Self:
        """Another model of the same data."""
        spec = replace(self.spec, formula=formula or self.formula, options={**self.options, **options})
        return self.assemble(spec, self.panel, {}, only=only or self.only)

    def on(self, data: Any, every_row: bool = False, refit: bool = False, **options: Any) -> Self:
        """The same model, with everything that it has learned, on other data or (None) on its own.

        With ``refit`` the data are a simulated copy of its own, so the same rows are kept.
        """
        if data is None:
            return self._every_row_twin if every_row else self
        frame = columns.snapshot(data)
        for name in self.response_columns:
            if name not in columns.column_names(frame):
                frame[name] = np.nan
        absent = {
            name: None
            for name in COLUMN_OPTIONS[2:]
            if self.options.get(name) not in columns.column_names(frame)
        }
        spec = replace(self.spec, options={**self.options, **absent, "missing": "drop", **options})
        same_rows = refit and len(frame) == len(self.panel.frame)
        return self.assemble(
            spec, frame, self.learned, every_row=every_row, only=self.only if same_rows else None
        )

    @classmethod
    def restored(
        cls,
        formula: Any,
        options: dict[str, Any],
        scope: Scope,
        data: Any,
        learned: dict[str, Any],
        only: Any,
    ) -> Self:
        return cls.assemble(Spec(formula, {**cls.defaults, **options}, scope), data, learned, only=only)

    def reweighted(self, frequency: Array) -> Self:
        """The same rows, with each unit counted a given number of times."""
        twin, sample = copy.copy(self.sample), self.sample
        ratio = frequency / np.where(sample.units.frequency > 0, sample.units.frequency, 1)
        by_group = ratio[sample.units.of_group]
        twin.units = replace(sample.units, frequency=frequency, weights=sample.units.weights * ratio)
        twin.weights = replace(
            sample.weights,
            frequency=sample.weights.frequency * by_group,
            group=sample.weights.group * by_group,
        )
        model = type(self).__new__(type(self))
        stale = ("likelihood", "counts", "_tracks", "_every_row_twin")
        vars(model).update(
            {name: value for name, value in vars(self).items() if name not in stale},
            _sample=twin,
            finite_points={},
        )
        return model

    def with_object(self, name: str, value: Any) -> Self:
        """The same model, with one more name that formulas may use."""
        scope = replace(self.spec.scope, objects={**self.spec.scope.objects, name: value})
        return self.assemble(replace(self.spec, scope=scope), self.panel, self.learned, only=self.only)

    def with_step_column(self) -> Self:
        """The same model, with the rows' order within groups as its time."""
        frame = self.panel.frame.copy()
        name = attach(frame, "step", self.panel.to_caller(self.panel.step))
        scope = replace(self.spec.scope, columns=[*self.spec.scope.columns, name])
        return self.assemble(
            Spec(self.formula, {**self.options, "time": name, "step": 1}, scope), frame, {}, only=self.only
        )

    @cached_property
    def _every_row_twin(self) -> Self:
        return self.assemble(self.spec, self.panel, self.learned, every_row=True, lenient=True)

    def __reduce__(self) -> Any:
        from transmod import storage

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
            inside = (
                Factor(variable.column, self.spec.scope).variables if variable.kind == "mean" else [variable]
            )
            names += [item.column for item in inside]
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
                f"Random effects are by one column, not by {names}. Crossed and multilevel effects are not supported."
            )
        return names[0] if names else None

    # The likelihood in working coefficients.

    def centre(self, part: str) -> float:
        """What has been subtracted from a part's predictors, to keep their precision."""
        return 0.0

    def unit(self, part: str) -> float:
        """A moderate change in a part's predictors."""
        return 1.0

    @cached_property
    def bases(self) -> dict[str, Basis]:
        matrices = {part.name: self.sample.designs[part.name].matrix for part in self.parts}
        if not self.is_new:
            matrices = {name: np.nan_to_num(matrix) for name, matrix in matrices.items()}
        return {
            part.name: part.basis(matrices[part.name], self.centre(part.name) != 0) for part in self.parts
        }

    @cached_property
    def columns(self) -> dict[str, Array]:
        """For each part, the numbers of its (equation, coordinate) working coefficients."""
        numbers, filled = {}, 0
        for part in self.parts:
            shape = len(part.equations), len(self.bases[part.name].rows)
            numbers[part.name] = filled + np.arange(shape[0] * shape[1]).reshape(shape)
            filled += numbers[part.name].size
        return numbers

    @property
    def n_working(self) -> int:
        return sum(numbers.size for numbers in self.columns.values())

    def by_part(self, value: Any) -> Array:
        """``value(part)`` for each working coefficient."""
        return np.concatenate([np.full(numbers.size, value(name)) for name, numbers in self.columns.items()])

    @cached_property
    def working_map(self) -> tuple[Array, Array, Array]:
        matrix, directions, offset = self.layout.working_map(self.bases)
        return matrix, directions, offset - self.by_part(self.centre)

    def working(self, params: Array) -> Array:
        matrix, _, offset = self.working_map
        return np.asarray(matrix @ params[: matrix.shape[1]] + offset)

    @property
    def relevant(self) -> Array:
        return np.ones(self.n_working, dtype=bool)

    def constrained(self, constraints: tuple[Array, Array] | None) -> Coordinates:
        matrix, _, offset = self.working_map
        return Coordinates(matrix, offset, self.by_part(self.unit), self.relevant, constraints)

    @cached_property
    def coordinates(self) -> Coordinates:
        return self.constrained(None)

    @cached_property
    def likelihood(self) -> Likelihood:
        return Likelihood(self.sources, self.sample.units.weights)

    def total(self, w: Array, order: int) -> Evaluation:
        return self.likelihood.total(w, order)

    def integrand(self, coordinates: Coordinates) -> Integrand:
        directions, scales = self.working_map[1], []
        for moved in (directions / self.by_part(self.unit)[:, None]).T:
            scales.append(1 / np.sqrt(np.mean(moved[moved != 0] ** 2)) if moved.any() else 1.0)
        on_emission = self.by_part(lambda part: part not in ("transition", "initial"))
        multimodal = directions[on_emission, : len(self.layout.random)].any(axis=0)
        return Integrand(
            self.likelihood, coordinates, directions, self.layout.covariance, np.array(scales), multimodal
        )

    def integrand_at(self, params: Array) -> tuple[Integrand, Array]:
        """An integrand whose ``z`` is the working coefficients themselves, which suits any data, and its ``theta``."""
        size = self.n_working
        integrand = self.integrand(
            Coordinates(np.eye(size), np.zeros(size), np.ones(size), np.ones(size, dtype=bool))
        )
        factor = self.layout.covariance.factor(params[len(self.layout.coefficients) :])
        return integrand, integrand.theta(self.working(params), factor)

    def determined(self, part: str, matrix: Array) -> Array:
        """A (column, row) design with NaN in the rows that depend on an omitted, aliased coefficient."""
        aliases = self.learned["aliases"][part]
        outside = (np.abs(aliases @ matrix) > 1e-7 * (np.abs(aliases) @ np.abs(matrix))).any(axis=0)
        return np.where(outside, np.nan, matrix) if outside.any() else matrix

    def impossible(self, w: Array) -> ValueError:
        """The error for a likelihood of zero, naming a group that has it."""
        values = self.likelihood.by_group(w, order=0)[0][0]
        labels = self.sample.units.labels
        return ValueError(
            f"The data of {labels.name} {columns.plain(labels[np.argmin(np.nan_to_num(values, nan=-np.inf))])!r} have "
            "probability zero. Check them against absorbing, forbidden, censored, known_states and any emission "
            "mask, and check start_params."
        )

    def law(self, design: Array, columns: Array, group: Array | None = None) -> Law:
        """The transition law on a (history or 1, column, pattern) design, for (equation, column) numbers."""
        numbers = np.vstack([columns, np.full(columns.shape[1], -1)])[self.equations]
        origin = np.arange(len(numbers)) % self.link.permitted.shape[1]
        group = np.zeros(design.shape[-1], dtype=int) if group is None else group
        return Law(self.link, Predictors(design, numbers), origin, group)

    # statsmodels' interface.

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

    def predict(self, params: Any, data: Any = None) -> pd.DataFrame:
        """One-step predictions at given parameters. See the results' ``predict``."""
        return self.fix(params).predict(data)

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
            A vector like ``params``, or any of ``"transition"`` (a matrix), ``"initial"`` (a law), ``"x.mean"``
            (a value for each state) and ``"sd"`` (of the random effects) on the natural scale. Keys may also be
            names of parameters.
        cov_type : {"nonrobust", "cluster"}, optional
            By default the observed information, or cluster errors if there are sampling weights.
        cov_kwds : dict, optional
            ``{"groups": column}`` names a coarser cluster than the model's groups.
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

        Returns
        -------
        MarkovLogitResults or HMMPooledResults
        """
        settings = fitting.Settings.read(
            cov_type=cov_type, cov_kwds=cov_kwds, n_starts=n_starts, n_quad=n_quad, rng=rng, **options
        )
        return fitting.fit(self, start_params, settings, None)

    def fit_constrained(self, constraints: Any, start_params: Any = None, **options: Any) -> Any:
        """Maximise the likelihood under linear constraints on the coefficients. States are not relabelled.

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

        ``params`` is a vector or a mapping, like ``start_params`` in ``fit``.
        """
        return fitting.fix(self, params, n_quad)


def attach(frame: pd.DataFrame, name: str, values: Any) -> str:
    """Add a vector that was given apart from the data, and return its column's name."""
    if np.ndim(values) != 1 or len(values) != len(frame):
        raise ValueError(
            f"{name} must be one column's name, or a vector with a value for each of the {len(frame):,} rows."
        )
    if isinstance(values, pd.Series) and not values.index.equals(frame.index):
        raise ValueError(f"The index of {name} differs from that of the other data. Align them first.")
    own = getattr(values, "name", None)
    if name in COLUMN_OPTIONS and isinstance(own, str):
        if own in frame.columns and frame[own].equals(values):
            return own
        name = own
    while name in frame.columns:
        name += "_"
    frame[name] = copy.copy(values.array if isinstance(values, pd.Series) else values)
    return name


def frame_from_arrays(endog: Any, exog: Any, stem: str = "x") -> tuple[pd.DataFrame, list[str], list[str]]:
    """One frame, with the names of its responses and of its covariates. The intercept stands for a constant."""
    frame = pd.DataFrame(endog).copy()
    named = all(isinstance(name, str) for name in frame.columns)
    frame.columns = (
        frame.columns
        if named
        else ["y"]
        if frame.shape[1] == 1
        else [f"y{i + 1}" for i in range(frame.shape[1])]
    )
    responses, covariates = list(frame.columns), []
    table = pd.DataFrame(exog)
    if (
        isinstance(exog, pd.Series | pd.DataFrame)
        and not isinstance(endog, pd.Series | pd.DataFrame)
        and len(exog) == len(frame)
    ):
        frame.index = exog.index
    for name, values in table.items():
        if not (values == 1).all():
            given = values if isinstance(exog, pd.Series | pd.DataFrame) else values.to_numpy()
            covariates.append(
                attach(frame, name if isinstance(name, str) else f"{stem}{len(covariates) + 1}", given)
            )
    return frame, responses, covariates


def initial_formula(initial: Any, choices: Sequence[str]) -> Formula | None:
    """The formula of the first state's multinomial logit, if it has one."""
    if isinstance(initial, str) and "~" in initial:
        return right_hand_side("initial", initial)
    check_choice("initial", initial, choices)
    return parse("~ 1") if initial == "estimated" else None


def right_hand_side(option: str, text: str) -> Formula:
    formula = parse(text)
    if formula.outcome is not None:
        raise ValueError(f"The formula for {option} has no left-hand side. Write it as '~ x', not {text!r}.")
    return formula
