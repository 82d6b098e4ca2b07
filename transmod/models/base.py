"""What all public models share: statsmodels' interface to a problem."""

from collections.abc import Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar, Generic, Self, TypeVar, cast

import numpy as np
import pandas as pd
import patsy
from statsmodels.base.data import handle_data

from transmod import storage
from transmod.core.fit import Fit
from transmod.core.fitting import fit_problem, fix_problem
from transmod.core.mixing import mixing_of
from transmod.core.parameters import finite_params, read_constraints
from transmod.core.problem import Problem
from transmod.core.settings import Settings
from transmod.data import columns
from transmod.inference.null import n_null_params
from transmod.models.arguments import Seed, public
from transmod.models.results import PanelResults, PanelResultsWrapper
from transmod.models.statsmodels_bases import LikelihoodModel
from transmod.models.unsupported import missing_attribute
from transmod.storage.state import problem_state
from transmod.support.arrays import Array

Results = TypeVar("Results", bound=PanelResults)


def _check_method(method: str) -> None:
    if method != "newton":
        raise ValueError("method can only be 'newton': the fit has exact Hessians, and picks its own starts.")


class PanelModel(LikelihoodModel, Generic[Results]):
    """The base of ``MarkovLogit`` and ``HMMPooled``."""

    _kind: ClassVar[type[Problem]]
    _results_class: ClassVar[type[PanelResults]]
    _problem: Problem
    k_constant = 1
    k_extra = 0

    @classmethod
    def _published(cls, item: Problem | Fit) -> Any:
        """The model around a problem, or the results around a fit."""
        model = cls.__new__(cls)
        model._problem = item.problem if isinstance(item, Fit) else item
        return model._results(item) if isinstance(item, Fit) else model

    @classmethod
    def _options(cls, arguments: Mapping[str, Any]) -> dict[str, Any]:
        """The options of the class among a constructor's arguments."""
        return {name: arguments[name] for name in cls._kind.defaults if name in arguments}

    @classmethod
    def _from_formula(cls, arguments: Mapping[str, Any]) -> Self:
        depth = arguments["eval_env"]
        # Between here and the caller are the public method and its check of the arguments.
        namespace = patsy.EvalEnvironment.capture(depth, reference=3).namespace
        frame, options = columns.snapshot(arguments["data"]), cls._options(arguments)
        problem = cls._kind.from_frame(
            arguments["formula"], frame, options, namespace, arguments.get("subset")
        )
        return cast(Self, cls._published(problem))

    def _results(self, fit: Fit) -> Results:
        # Clusters that are given as values become a column of a copy of the model.
        model = self if fit.problem is self._problem else self._published(fit.problem)
        return cast(Results, PanelResultsWrapper(self._results_class(model, fit)))

    def __reduce__(self) -> Any:
        return storage.restore, (problem_state(self._problem),)

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any:
            raise missing_attribute(self, name)

    @property
    def formula(self) -> str | list[str]:
        """The formula, or one for each response."""
        return self._problem.formula

    @property
    def options(self) -> dict[str, Any]:
        """The options that the model was built with."""
        return dict(self._problem.options)

    @property
    def order(self) -> int:
        """The order of the chain."""
        return self._problem.order

    @property
    def states(self) -> list[Any]:
        """The labels of the states, in order."""
        return self._problem.states

    @property
    def endog_names(self) -> str:
        """The outcome, or the responses."""
        return self._problem.endog_names

    @property
    def exog_names(self) -> list[str]:
        """The names of the parameters."""
        return list(self._problem.layout.names)

    @property
    def endog(self) -> Array:
        """The outcome, or the responses, in the modelled rows."""
        rows = self._problem.sample.panel.source[self._problem.sample.modelled]
        found = np.column_stack(
            [
                columns.read(self._problem.panel.frame, name).to_numpy()[rows]
                for name in self._problem.response_columns
            ]
        )
        return found[:, 0] if found.shape[1] == 1 else found

    @property
    def exog(self) -> Array:
        """The design of the transitions."""
        rows = self._problem.sample.designs["transition"]
        return np.asarray(rows.matrix[self._problem.designs["transition"].section("fixed")].T[rows.index])

    @cached_property
    def data(self) -> Any:
        """statsmodels' record of names."""
        record = handle_data(pd.Series([0.0], name=self.endog_names), None, missing="none", hasconst=False)
        record.xnames = record.param_names = self.exog_names
        return record

    @property
    def df_model(self) -> int:
        """The parameters other than the intercepts and the random effects' spreads."""
        return len(self._problem.layout.names) - n_null_params(self._problem)

    @property
    def df_resid(self) -> float:
        """The observations less the parameters."""
        return float(self._problem.sample.facts()["nobs"] - len(self._problem.layout.names))

    @public
    def initialize(self) -> None:
        """Do nothing. statsmodels calls this after a change to a model, and these never change."""

    @public
    def loglike(self, params: Any, n_quad: int | None = None) -> float:
        """The log-likelihood, with every constant.

        Returns
        -------
        float
            Its value.
        """
        return mixing_of(self._problem).total(finite_params(self._problem, params), 0, n_quad).value

    @public
    def score(self, params: Any, n_quad: int | None = None) -> Array:
        """The gradient of the log-likelihood.

        Returns
        -------
        ndarray
            An element for each parameter.
        """
        return mixing_of(self._problem).total(finite_params(self._problem, params), 1, n_quad).gradient

    @public
    def hessian(self, params: Any, n_quad: int | None = None) -> Array:
        """The second derivatives of the log-likelihood.

        Returns
        -------
        ndarray
            A row and a column for each parameter.
        """
        return mixing_of(self._problem).total(finite_params(self._problem, params), 2, n_quad).hessian

    @public
    def information(self, params: Any) -> Array:
        """The observed information.

        Returns
        -------
        ndarray
            Minus the Hessian.
        """
        return -self.hessian(params)

    @public
    def loglikeobs(self, params: Any, n_quad: int | None = None) -> Array:
        """Each group's weighted log-likelihood.

        Returns
        -------
        ndarray
            In the order of the sorted group labels.
        """
        return mixing_of(self._problem).weighted_by_unit(finite_params(self._problem, params), n_quad)[0]

    @public
    def score_obs(self, params: Any, n_quad: int | None = None) -> Array:
        """Each group's weighted score.

        Returns
        -------
        ndarray
            A row for each group, in the order of the sorted group labels.
        """
        return mixing_of(self._problem).weighted_by_unit(finite_params(self._problem, params), n_quad)[1]

    @public
    def predict(self, params: Any, data: Any = None, *, exog: Any = None) -> pd.DataFrame:
        """One-step predictions at given parameters.

        Returns
        -------
        DataFrame
            As from the results' ``predict``.
        """
        return self.fix(params).predict(data, exog=exog)

    @public
    def fit(
        self,
        start_params: Any = None,
        *,
        cov_type: str | None = None,
        cov_kwds: Mapping[str, Any] | None = None,
        n_starts: int | None = None,
        n_quad: int | None = None,
        rng: Seed = None,
        penalty: str | None = None,
        use_t: bool | None = None,
        maxiter: int | None = 200,
        progress: bool = True,
        disp: bool | int = True,
        method: str = "newton",
    ) -> Results:
        """Maximise the likelihood.

        Parameters
        ----------
        method : {"newton"}
            The only one: the fit has exact Hessians, and picks its own starts.

        Returns
        -------
        MarkovLogitResults or HMMPooledResults
            The fit.

        Examples
        --------
        >>> import transmod as tm
        >>> wheeze = tm.datasets.load_wheeze()
        >>> formula = "wheeze ~ lag(wheeze) + smoke"
        >>> fit = tm.MarkovLogit.from_formula(formula, wheeze, groups="id", time="age").fit()
        >>> fit.params.round(2).tolist()
        [-2.46, 2.2, 0.29]
        """
        _check_method(method)
        settings = Settings(
            cov_type,
            cov_kwds,
            n_starts,
            n_quad,
            rng,
            penalty,
            use_t,
            Settings.maxiter if maxiter is None else maxiter,
            bool(progress and disp),
        )
        return self._results(fit_problem(self._problem, start_params, settings, None))

    @public
    def fit_constrained(
        self,
        constraints: Any,
        start_params: Any = None,
        *,
        cov_type: str | None = None,
        cov_kwds: Mapping[str, Any] | None = None,
        n_starts: int | None = None,
        n_quad: int | None = None,
        rng: Seed = None,
        penalty: str | None = None,
        use_t: bool | None = None,
        maxiter: int | None = 200,
        progress: bool = True,
        disp: bool | int = True,
        method: str = "newton",
    ) -> Results:
        """Maximise the likelihood under linear constraints on the coefficients.

        Hidden states are those of the unconstrained fit, and cannot change places to make a constraint
        cheap.

        Parameters
        ----------
        constraints : str, mapping or tuple
            Such as ``"smoke = 0, age = 2 * dose"``, ``{"smoke": 0}`` or ``(R, q)`` for ``R @ params == q``.
        method : {"newton"}
            The only one: the fit has exact Hessians, and picks its own starts.

        Returns
        -------
        MarkovLogitResults or HMMPooledResults
            The fit.
        """
        _check_method(method)
        settings = Settings(
            cov_type,
            cov_kwds,
            n_starts,
            n_quad,
            rng,
            penalty,
            use_t,
            Settings.maxiter if maxiter is None else maxiter,
            bool(progress and disp),
        )
        return self._results(
            fit_problem(self._problem, start_params, settings, read_constraints(self._problem, constraints))
        )

    @public
    def fix(self, params: Any, n_quad: int | None = None) -> Results:
        """Results at given parameters, with nothing estimated.

        Parameters
        ----------
        params : array_like or mapping
            Like ``start_params`` in ``fit``. A warning names the parameters that a mapping leaves out.

        Returns
        -------
        MarkovLogitResults or HMMPooledResults
            Results without errors.
        """
        return self._results(fix_problem(self._problem, params, n_quad))
