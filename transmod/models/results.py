"""The results that both models share. Most methods live with their subject in ``transmod.inference``."""

from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
import pandas as pd
from scipy import special
from statsmodels.base.model import LikelihoodModelResults, LikelihoodResultsWrapper

from transmod import storage
from transmod.arrays import Array
from transmod.estimation.coordinates import Coordinates
from transmod.estimation.estimate import Estimate
from transmod.inference import (
    comparison,
    effects,
    filtering,
    forecast,
    horizon,
    quantities,
    resampling,
    simulation,
    structure,
    summary,
    wald,
)
from transmod.inference.chains import crossed
from transmod.inference.tables import Table
from transmod.inference.uncertainty import Answer, Intervals, check_alpha, tabulate
from transmod.models import fitting
from transmod.plots import chains as chain_plots
from transmod.plots import diagnostics
from transmod.plots import rows as row_plots

if TYPE_CHECKING:
    from transmod.models.base import PanelModel


class PanelResultsWrapper(LikelihoodResultsWrapper):  # type: ignore[misc]
    """statsmodels' wrapper. The results label their own output, so it only passes calls through."""

    _wrap_attrs: ClassVar[dict[str, Any]] = {}
    _wrap_methods: ClassVar[dict[str, Any]] = {}

    # The base class has its own versions of these, which would bypass the results'.
    cov_params = property(lambda self: self.unwrapped.cov_params)
    conf_int = property(lambda self: self.unwrapped.conf_int)
    save = property(lambda self: self.unwrapped.save)
    load = staticmethod(storage.load)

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
    """

    use_t = False
    scale = 1.0

    def __init__(self, model: "PanelModel", estimate: Estimate, record: dict[str, Any]) -> None:
        self.model, self.estimate = model, estimate
        self.record = record if "nobs" in record else {**record, **model.sample.facts()}
        self.params = pd.Series(estimate.shown, model.layout.names)
        self.nobs, self.n_groups = self.record["nobs"], self.record["n_groups"]
        self.k_params, self.cov_type, self.settings = (
            record["k_params"],
            record["cov_type"],
            record["settings"],
        )
        self.converged = bool(estimate.converged)
        self.df_model, self.df_resid = self.k_params, self.nobs - self.k_params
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
        """Each estimate over its error."""
        return self.params / self.bse.where(self.bse > 0)

    @cached_property
    def pvalues(self) -> pd.Series:
        """Two-sided p-values from the normal law."""
        return 2 * special.ndtr(-self.tvalues.abs())

    def conf_int(self, alpha: float = 0.05) -> pd.DataFrame:
        """Wald intervals, with the lower and upper limits in columns 0 and 1."""
        check_alpha(alpha)
        margin = -special.ndtri(alpha / 2) * self.bse
        return pd.DataFrame({0: self.params - margin, 1: self.params + margin})

    def cov_params(self, r_matrix: Any = None, column: Any = None) -> Any:
        """The covariance of the parameters, of some of them, or of ``r_matrix @ params``."""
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

    def predict(self, data: Any = None) -> pd.DataFrame:
        """Predict each row one step ahead, given its subject's past and with the random effects integrated
        out.

        There is a column for each observed state, or for each response of a hidden model. The rows are the
        caller's, in their order, and NaN where the history or a covariate is missing.
        """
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

    def get_prediction(self, data: Any = None, **options: Any) -> Table:
        """``predict`` with errors and intervals, indexed by the caller's index and then by the column."""
        model, function, labels = self._predictor(data)
        panel, point = model.sample.panel, self.estimate.point
        rows = panel.frame.index
        rows = rows if isinstance(rows, pd.MultiIndex) else pd.MultiIndex.from_arrays([rows])
        with np.errstate(all="ignore"):
            nodes = filtering.fixed_nodes(model, point)

            def of_params(params: Array) -> Array:
                return np.ravel(panel.to_caller(function(model, params, nodes)))

            answer = Answer(crossed(rows, labels), of_params(point), of_params)
            return tabulate(self, self._prediction_answer(model, answer), Intervals.read(options))

    def loglikeobs(self, data: Any = None) -> pd.Series:
        """Each group's log-likelihood at the estimates. With new data, that of held-out groups."""
        model = self.model.on(data)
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

    def kept(self, name: str) -> Table | None:
        """A table that was computed before the data were removed."""
        return (
            None
            if self.model.has_data or name not in self.record["tables"]
            else storage.table_from(self.record["tables"][name])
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
    get_margeff = effects.get_margeff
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
