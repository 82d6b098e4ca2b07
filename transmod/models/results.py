"""The results that both models share. Most methods live with their subject in ``transmod.inference``."""

from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
import pandas as pd
from scipy import stats
from statsmodels.base.model import LikelihoodModelResults, LikelihoodResultsWrapper

from transmod import storage
from transmod.arrays import Array
from transmod.checks import check_choice, check_unused
from transmod.errors import NoAnswerError
from transmod.estimation.boundary import allowed_fall
from transmod.estimation.coordinates import Coordinates
from transmod.estimation.estimate import Estimate
from transmod.inference import (
    comparison,
    effects,
    filtering,
    forecast,
    horizon,
    margins,
    null,
    profiles,
    quantities,
    resampling,
    simulation,
    structure,
    summary,
    wald,
)
from transmod.inference.chains import crossed
from transmod.inference.likelihood_ratio import refusal
from transmod.inference.tables import Table
from transmod.inference.uncertainty import (
    Answer,
    Intervals,
    Reference,
    at_level,
    check_alpha,
    tabulate,
)
from transmod.models import fitting
from transmod.models.marginal import FINITE_POINT, fingerprint
from transmod.models.unsupported import missing_attribute
from transmod.plots import chains as chain_plots
from transmod.plots import diagnostics
from transmod.plots import rows as row_plots

if TYPE_CHECKING:
    from transmod.models.base import PanelModel


def _data_or_exog(data: Any, exog: Any) -> Any:
    if data is not None and exog is not None:
        raise ValueError("exog is another name for data. Give one of them.")
    return exog if data is None else data


def _without_defaults(options: dict[str, Any]) -> dict[str, Any]:
    """Leave out statsmodels' options of prediction where they ask for what is done anyway."""
    defaults = {"transform": True, "which": "mean", "average": False}
    return {name: value for name, value in options.items() if name not in defaults or value != defaults[name]}


class PanelResultsWrapper(LikelihoodResultsWrapper):  # type: ignore[misc]
    """statsmodels' wrapper. The results label their own output, so it only passes calls through."""

    _wrap_attrs: ClassVar[dict[str, Any]] = {}
    _wrap_methods: ClassVar[dict[str, Any]] = {}

    # The base class has its own versions of these, which would bypass the results'.
    cov_params = property(lambda self: self.unwrapped.cov_params)
    conf_int = property(lambda self: self.unwrapped.conf_int)
    save = property(lambda self: self.unwrapped.save)
    load = staticmethod(storage.load)
    use_t = property(
        lambda self: self.unwrapped.use_t, lambda self, value: setattr(self.unwrapped, "use_t", value)
    )

    def __reduce__(self) -> Any:
        return storage.restore, (storage.results_state(self.unwrapped),)

    def __repr__(self) -> str:
        return repr(self.unwrapped)


class PanelResults(LikelihoodModelResults):  # type: ignore[misc]
    """A fitted or fixed model.

    Attributes
    ----------
    params : Series
        On the link scale. An infinite coefficient is ``inf``, and one that the data do not determine is NaN.
    llf : float
        The log-likelihood, with every constant.
    nobs : int
        The modelled outcomes, or the rows with an observed response, counting frequency weights.
    k_params : int
        The free parameters that the data identify, those on the boundary included.
    converged : bool
        Whether the fit ended at a stationary point with no upward curvature.
    cov_type : str
        ``"nonrobust"`` or ``"cluster"``.
    use_t : bool
        Whether tests and intervals use t and F laws, as they do by default under cluster errors.
    df_model : int
        ``k_params`` less the intercepts and the random effects' spreads.
    """

    scale = 1.0
    k_constant = 1
    method = "MLE"

    def __init__(self, model: "PanelModel", estimate: Estimate, record: dict[str, Any]) -> None:
        self.model, self.estimate = model, estimate
        self.record = record if "nobs" in record else {**record, **model.sample.facts()}
        self.params = pd.Series(estimate.shown, model.layout.names)
        if estimate.flat.size:
            self.params.attrs[FINITE_POINT] = fingerprint(estimate.shown), estimate.point.tobytes()
        self.nobs, self.n_groups = self.record["nobs"], self.record["n_groups"]
        self.k_params, self.cov_type, self.settings = (
            record["k_params"],
            record["cov_type"],
            record["settings"],
        )
        self.converged = bool(estimate.converged)
        self.df_resid, n_clusters = self.nobs - self.k_params, record["n_clusters"]
        self.df_resid_inference = self.df_resid if n_clusters is None else n_clusters - 1
        self.use_t = n_clusters is not None if self.settings["use_t"] is None else self.settings["use_t"]
        self.cov_kwds, self.mle_settings = (
            dict(self.settings["cov_kwds"] or {}),
            {"optimizer": "newton", **self.settings},
        )
        self._boundaries: dict[float, Array] = {}
        self.mle_retvals = {"converged": self.converged, **estimate.details}

    @classmethod
    def wrapped(cls, model: "PanelModel", estimate: Estimate, record: dict[str, Any]) -> PanelResultsWrapper:
        """New results, in statsmodels' wrapper."""
        return PanelResultsWrapper(cls(model, estimate, record))

    @property
    def unwrapped(self) -> "PanelResults":
        return self

    def __reduce__(self) -> Any:
        return storage.restore, (storage.results_state(self),)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} of {self.model.formula!r}: llf {self.llf:.3f}; see .summary()>"

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any:
            raise missing_attribute(self, name)

    def initialize(self, *args: Any, **kwargs: Any) -> None:
        """Not supported: results cannot be given other parameters. Use ``model.fix``."""
        raise ValueError("transmod's results cannot be given other parameters. Use model.fix(params).")

    @property
    def llf(self) -> float:
        """The log-likelihood, with every constant."""
        return float(self.estimate.llf)

    def _criterion(self, penalty: float) -> float:
        return (
            np.nan
            if self.model.options["sampling_weights"] is not None
            else penalty * self.k_params - 2 * self.llf
        )

    @property
    def aic(self) -> float:
        """Akaike's criterion. NaN with sampling weights."""
        return self._criterion(2)

    @property
    def bic(self) -> float:
        """The Bayesian criterion, with ``nobs`` as the sample size. NaN with sampling weights."""
        return self._criterion(np.log(self.nobs))

    def info_criteria(self, crit: str, dk_params: int = 0) -> float:
        """``"aic"`` or ``"bic"``, with ``dk_params`` more parameters counted."""
        check_choice("crit", crit.lower(), ["aic", "bic"])
        penalty = 2 if crit.lower() == "aic" else float(np.log(self.nobs))
        return self._criterion(penalty) + penalty * dk_params

    @property
    def df_model(self) -> int:
        """The parameters that the null model lacks."""
        return max(int(self.k_params) - null.n_null_params(self.model), 0)

    @cached_property
    def llnull(self) -> float:
        """The log-likelihood of the same rows, states and random effects with intercepts alone."""
        return null.null_llf(self)

    @property
    def llr(self) -> float:
        """Twice the gain in log-likelihood over the null model."""
        return 2 * (self.llf - self.llnull)

    @property
    def llr_pvalue(self) -> float:
        """The chi-squared p-value of ``llr``. NaN where an LR test is not valid, as under cluster errors."""
        return np.nan if refusal(self) else float(stats.chi2.sf(self.llr, self.df_model))

    @property
    def prsquared(self) -> float:
        """McFadden's ``1 - llf / llnull``. NaN for continuous responses, where it depends on their units."""
        discrete = all(response.family.discrete for response in getattr(self.model, "responses", []))
        return 1 - self.llf / self.llnull if discrete else np.nan

    @property
    def reference(self) -> Reference:
        return Reference(self.df_resid_inference if self.use_t else None)

    def boundary(self, alpha: float) -> tuple[Array, float]:
        """The parameters at the profile-likelihood limits, and by how much to stretch the changes there."""
        critical, estimate = self.reference.critical(alpha), self.estimate
        if not estimate.drift.any():
            return np.zeros((0, len(estimate.point))), 1.0
        if not self.model.has_data:
            # A file of format 1 has no limits, so its empty cells could be anything.
            kept = self.record.get(
                "boundary", {"points": [estimate.point - 5 * estimate.drift], "critical": critical}
            )
            return np.asarray(kept["points"]), allowed_fall(critical) / allowed_fall(kept["critical"])
        if critical not in self._boundaries:
            self._boundaries[critical] = profiles.boundary_points(self, critical)
        return self._boundaries[critical], 1.0

    @cached_property
    def _has_error(self) -> Array:
        return np.asarray(~self.estimate.flat.any(axis=1) & (not self.estimate.details.get("fixed")))

    @cached_property
    def bse(self) -> pd.Series:
        """Standard errors. NaN for an infinite or undetermined coefficient."""
        return pd.Series(
            np.where(self._has_error, np.linalg.norm(self.estimate.root, axis=1), np.nan), self.params.index
        )

    @cached_property
    def tvalues(self) -> pd.Series:
        """Each estimate over its error. NaN for the logarithm of a standard deviation, where it would test
        1."""
        layout = self.model.layout
        is_spread = self.params.index.isin([f"log_sd[{name}]" for name in layout.random])
        return self.params / self.bse.where((self.bse > 0) & ~is_spread)

    @property
    def pvalues(self) -> pd.Series:
        """Two-sided p-values from the normal law, or with ``use_t`` from Student's."""
        return self.reference.pvalue(self.tvalues)

    def conf_int(self, alpha: float = 0.05, cols: Any = None) -> pd.DataFrame:
        """Wald intervals, with the lower and upper limits in columns 0 and 1, for all parameters or some.

        An infinite coefficient has a profile-likelihood limit on its finite side.
        """
        check_alpha(alpha)
        params, margin = self.params.to_numpy(), self.reference.critical(alpha) * self.bse.to_numpy()
        lower, upper = params - margin, params + margin
        if np.isinf(params).any():
            limit = profiles.open_limits(self, alpha)
            lower = np.select([params == -np.inf, params == np.inf], [params, limit], lower)
            upper = np.select([params == np.inf, params == -np.inf], [params, limit], upper)
        table = pd.DataFrame({0: lower, 1: upper}, self.params.index)
        return table if cols is None else table.iloc[list(cols)]

    def cov_params(self, r_matrix: Any = None, column: Any = None, **unused: Any) -> Any:
        """The covariance of the parameters, of some of them, or of ``r_matrix @ params``."""
        check_unused("cov_params", unused)
        if r_matrix is not None:
            left = np.atleast_2d(np.asarray(r_matrix, dtype=float))
            root = np.where(self.estimate.estimable(left)[:, None], left @ self.estimate.root, np.nan)
            return root @ root.T
        covariance = self.estimate.root @ self.estimate.root.T
        covariance[~self._has_error] = covariance[:, ~self._has_error] = np.nan
        table = pd.DataFrame(covariance, self.params.index, self.params.index)
        if column is None:
            return table
        return (
            table.iloc[column, column] if np.asarray(column).dtype.kind == "i" else table.loc[column, column]
        )

    @property
    def normalized_cov_params(self) -> pd.DataFrame:
        """The same as ``cov_params()``."""
        return self.cov_params()

    @cached_property
    def coordinates(self) -> Coordinates:
        constraints = self.record["constraints"]
        return self.model.coordinates if constraints is None else self.model.constrained(constraints)

    def refit(
        self,
        model: "PanelModel",
        start: Array | None = None,
        constraints: Any = None,
        aligned: bool = False,
        **settings: Any,
    ) -> "PanelResults":
        """Fit another model in the way that this one was fitted."""
        constraints = self.record["constraints"] if constraints is None else constraints
        if constraints is not None and model.layout.coefficients != self.model.layout.coefficients:
            raise ValueError(
                "On the common rows a constrained fit would have other coefficients. Fit both on those rows "
                "first."
            )
        options = replace(
            fitting.Settings(**self.settings),
            **{"progress": False, "warn": start is None, "aligned": aligned, **settings},
        )
        return fitting.fit(model, start, options, constraints).unwrapped  # type: ignore[no-any-return]

    def _predictor(self, data: Any) -> tuple[Any, Any, pd.Index]:
        """The model on the data, its (panel row, column) predictions as a function of it and parameters, and
        the columns."""
        raise NotImplementedError

    def predict(self, data: Any = None, *, exog: Any = None, **options: Any) -> pd.DataFrame:
        """Predict each row one step ahead, given its subject's past and with the random effects integrated
        out.

        There is a column for each observed state, or for each response of a hidden model. The rows are the
        caller's, in their order, and NaN where the history or a covariate is missing. ``exog`` is
        statsmodels' name for ``data``.
        """
        check_unused("predict", _without_defaults(options))
        return self._predict(_data_or_exog(data, exog))

    @filtering.with_other_groups
    def _predict(self, data: Any = None) -> pd.DataFrame:
        model, function, labels = self._predictor(data)
        with np.errstate(all="ignore"):
            values = function(model, self.estimate.point)
        return pd.DataFrame(model.sample.panel.to_caller(values), model.sample.panel.frame.index, labels)

    @property
    def fittedvalues(self) -> pd.DataFrame:
        """``predict()`` on the fitted data."""
        return self.predict()

    def _prediction_answer(self, model: Any, answer: Answer) -> Answer:
        return answer

    def get_prediction(self, data: Any = None, *, exog: Any = None, **options: Any) -> Table:
        """``predict`` with errors and intervals, indexed by the caller's index and then by the column."""
        data, intervals = _data_or_exog(data, exog), Intervals.read(_without_defaults(options))
        frame = None if data is None else self.model.read_frame(data)
        model, function, labels = self._predictor(
            None if frame is None else self.model.with_fitted_groups(frame)
        )
        panel, point = model.sample.panel, self.estimate.point
        rows = (panel.frame if frame is None else frame).index
        rows = rows if isinstance(rows, pd.MultiIndex) else pd.MultiIndex.from_arrays([rows])

        def of_params(params: Array) -> Array:
            return np.ravel(panel.to_caller(function(model, params, nodes))[: len(rows)])

        def table(intervals: Intervals) -> Table:
            with np.errstate(all="ignore"):
                return tabulate(self, answer, intervals)

        with np.errstate(all="ignore"):
            nodes = filtering.fixed_nodes(model, point)
            answer = self._prediction_answer(
                model, Answer(crossed(rows, labels), of_params(point), of_params)
            )
        return Table.at_any_level(table, intervals)

    def loglikeobs(self, data: Any = None) -> pd.Series:
        """Each group's log-likelihood at the estimates. With new data, that of held-out groups."""
        model = self.model.on(data)
        if not model.sample.modelled.any():
            reasons = ", ".join(f"{count:,} {reason}" for reason, count in model.sample.unused.items())
            raise NoAnswerError(f"The data have no row that the model can score: {reasons}.")
        return pd.Series(
            model.loglikeobs(self.estimate.point, self.settings["n_quad"]),
            model.sample.units.labels,
            name="llf",
        )

    def loglike(self, data: Any = None) -> float:
        """The log-likelihood of the fitted data, or of new data, at the estimates."""
        return float(self.loglikeobs(data).sum())

    @cached_property
    def _group_effects(self) -> tuple[pd.DataFrame, pd.DataFrame]:
        return effects.group_effects(self)

    @property
    def random_effects(self) -> pd.DataFrame:
        """Each group's random effects given its data, with a column for each effect."""
        return self._group_effects[0].copy()

    @property
    def random_effects_se(self) -> pd.DataFrame:
        """The conditional standard deviations of ``random_effects``."""
        return self._group_effects[1].copy()

    def kept(self, name: str, intervals: Intervals, low: Any = 0.0, high: Any = 1.0) -> Table | None:
        """A table, of cells between two bounds, that was computed before the data were removed."""
        if self.model.has_data or name not in self.record["tables"] or intervals.method != "delta":
            return None
        table = storage.table_from(self.record["tables"][name])
        return Table.at_any_level(
            lambda one: at_level(table, self.reference, one.alpha, low, high), intervals
        )

    def remove_data(self) -> None:
        """Forget every row and subject id. Summaries, Wald tests and predictions for new data still work."""
        if self.model.has_data:
            bare = storage.restore(storage.results_state(self, remove_data=True)).unwrapped
            self.__dict__ = vars(bare)

    save = storage.save
    load = staticmethod(storage.load)
    summary, summary2 = summary.summary, summary.summary2

    t_test = wald.t_test
    t_test_pairwise = wald.t_test_pairwise
    wald_test = wald.wald_test
    f_test = wald.f_test
    wald_test_terms = wald.wald_test_terms
    compare_lr_test = comparison.compare_lr_test
    lr_test_terms = comparison.lr_test_terms
    test_order = structure.test_order
    test_homogeneity = structure.test_homogeneity
    bootstrap = resampling.bootstrap

    transition_probs = quantities.transition_probs
    transition_matrix = quantities.transition_matrix
    initial_probs = quantities.initial_probs
    stationary = quantities.stationary
    sojourn = quantities.sojourn
    occupancy = horizon.occupancy
    time_in_state = horizon.time_in_state
    first_passage = quantities.first_passage
    absorption = quantities.absorption
    get_margeff = margins.get_margeff
    odds_ratios = effects.odds_ratios
    random_effects_sd = effects.random_effects_sd
    random_effects_corr = effects.random_effects_corr
    group_effects = effects.group_effects
    simulate = simulation.simulate
    forecast = forecast.forecast

    plot_diagram = chain_plots.plot_diagram
    plot_transition_matrix = chain_plots.plot_transition_matrix
    plot_transition_probs = chain_plots.plot_transition_probs
    plot_stationary = chain_plots.plot_stationary
    plot_occupancy = chain_plots.plot_occupancy
    plot_sequences = row_plots.plot_sequences
    plot_qq = diagnostics.plot_qq
    plot_acf = diagnostics.plot_acf
    plot_random_effects = diagnostics.plot_random_effects
    plot_diagnostics = diagnostics.plot_diagnostics
