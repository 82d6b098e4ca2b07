"""The part of the results that statsmodels' users know: coefficients, errors and criteria."""

from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from scipy import stats

from transmod.core.fit import Fit
from transmod.inference.likelihood_ratio import refusal
from transmod.inference.null import n_null_params, null_llf
from transmod.models.arguments import Seed, public
from transmod.models.statsmodels_bases import LikelihoodModelResults
from transmod.quantities.effects import group_effects, odds_ratios, random_effects_corr, random_effects_sd
from transmod.quantities.profiles import parameter_limits
from transmod.quantities.table import Table
from transmod.quantities.uncertainty import Intervals
from transmod.support.checks import check_choice


class Estimates(LikelihoodModelResults):
    """The coefficients of a fit, on the link scale."""

    _fit: Fit
    scale = 1.0
    k_constant = 1
    method = "MLE"

    @property
    def params(self) -> pd.Series:
        """On the link scale. An infinite coefficient is ``inf``, and an undetermined one is NaN."""
        return self._fit.params

    @property
    def bse(self) -> pd.Series:
        """Standard errors. NaN for an infinite or undetermined coefficient."""
        return self._fit.bse

    @property
    def tvalues(self) -> pd.Series:
        """Each estimate over its error. NaN for the logarithm of an sd, where it would test 1."""
        return self._fit.tvalues

    @property
    def pvalues(self) -> pd.Series:
        """Two-sided p-values from the normal law, or with ``use_t`` from Student's."""
        return self._fit.pvalues

    @property
    def llf(self) -> float:
        """The log-likelihood, with every constant."""
        return self._fit.llf

    @property
    def aic(self) -> float:
        """Akaike's criterion. NaN with sampling weights."""
        return self._fit.aic

    @property
    def bic(self) -> float:
        """The Bayesian criterion, with ``nobs`` as the sample size. NaN with sampling weights."""
        return self._fit.bic

    @property
    def nobs(self) -> Any:
        """The modelled outcomes, or the rows with an observed response, counting frequency weights."""
        return self._fit.nobs

    @property
    def n_groups(self) -> Any:
        """The groups with a modelled row, counting frequency weights."""
        return self._fit.n_groups

    @property
    def k_params(self) -> Any:
        """The free parameters that the data identify, those on the boundary included."""
        return self._fit.k_params

    @property
    def df_resid(self) -> Any:
        """``nobs`` less ``k_params``."""
        return self._fit.df_resid

    @property
    def df_resid_inference(self) -> Any:
        """The degrees of freedom of t and F laws: with clusters, one less than their number."""
        return self._fit.df_resid_inference

    @property
    def converged(self) -> bool:
        """Whether the fit ended at a stationary point with no upward curvature."""
        return self._fit.converged

    @property
    def cov_type(self) -> Any:
        """``"nonrobust"`` or ``"cluster"``."""
        return self._fit.cov_type

    @property
    def use_t(self) -> bool:
        """Whether tests and intervals use t and F laws, as they do by default under cluster errors."""
        return self._fit.use_t

    @use_t.setter
    def use_t(self, value: bool) -> None:
        self._fit.use_t = value

    @property
    def cov_kwds(self) -> dict[str, Any]:
        """The column of the clusters, if one was given."""
        return dict(self._fit.settings["cov_kwds"] or {})

    @property
    def mle_settings(self) -> dict[str, Any]:
        """The options of the fit."""
        return {"optimizer": "newton", **self._fit.settings}

    @property
    def mle_retvals(self) -> dict[str, Any]:
        """How the search and the integration went."""
        return {"converged": self.converged, **self._fit.estimate.details}

    @property
    def df_model(self) -> int:
        """The parameters that the null model lacks."""
        return max(int(self.k_params) - n_null_params(self._fit.problem), 0)

    @cached_property
    def llnull(self) -> float:
        """The log-likelihood of the same rows, states and random effects with intercepts alone."""
        return null_llf(self._fit)

    @property
    def llr(self) -> float:
        """Twice the gain in log-likelihood over the null model."""
        return 2 * (self.llf - self.llnull)

    @property
    def llr_pvalue(self) -> float:
        """The chi-squared p-value of ``llr``. NaN where an LR test is not valid, as under cluster errors."""
        return np.nan if refusal(self._fit) else float(stats.chi2.sf(self.llr, self.df_model))

    @property
    def prsquared(self) -> float:
        """McFadden's ``1 - llf / llnull``. NaN for continuous responses, where it depends on their units."""
        discrete = all(response.family.discrete for response in self._fit.problem.responses)
        return 1 - self.llf / self.llnull if discrete else np.nan

    @property
    def normalized_cov_params(self) -> pd.DataFrame:
        """The same as ``cov_params()``."""
        return self.cov_params()

    @public
    def info_criteria(self, crit: str, dk_params: int = 0) -> float:
        """An information criterion.

        Parameters
        ----------
        crit : {"aic", "bic"}
            Which one.
        dk_params : int
            How many more parameters to count.

        Returns
        -------
        float
            NaN with sampling weights.
        """
        check_choice("crit", crit.lower(), ["aic", "bic"])
        penalty = 2 if crit.lower() == "aic" else float(np.log(self.nobs))
        return self._fit.criterion(penalty) + penalty * dk_params

    @public
    def conf_int(self, alpha: float = 0.05, cols: Any = None) -> pd.DataFrame:
        """Wald intervals. An infinite coefficient has a profile-likelihood limit on its finite side.

        Parameters
        ----------
        cols : list of int, optional
            The positions of the parameters. By default, all.

        Returns
        -------
        DataFrame
            The lower and upper limits, in columns 0 and 1.
        """
        table = parameter_limits(self._fit, alpha)
        return table if cols is None else table.iloc[list(cols)]

    @public
    def cov_params(self, r_matrix: Any = None, column: Any = None) -> Any:
        """The covariance of the parameters, of some of them, or of combinations of them.

        Parameters
        ----------
        r_matrix : array_like, optional
            Gives the covariance of ``r_matrix @ params``.
        column : list, optional
            The names or positions of some parameters.

        Returns
        -------
        DataFrame or ndarray
            NaN for an infinite or undetermined coefficient.
        """
        if r_matrix is not None:
            left = np.atleast_2d(np.asarray(r_matrix, dtype=float))
            root = np.where(
                self._fit.estimate.estimable(left)[:, None], left @ self._fit.estimate.root, np.nan
            )
            return root @ root.T
        covariance = self._fit.estimate.root @ self._fit.estimate.root.T
        covariance[~self._fit.has_error] = covariance[:, ~self._fit.has_error] = np.nan
        table = pd.DataFrame(covariance, self.params.index, self.params.index)
        if column is None:
            return table
        return (
            table.iloc[column, column] if np.asarray(column).dtype.kind == "i" else table.loc[column, column]
        )

    @public
    def odds_ratios(self, alpha: float = 0.05) -> Table:
        """The exponential of each coefficient of a logit, with its interval and p-value.

        In an ordinal model a ratio above one favours the higher states, and the cuts are left out.

        Returns
        -------
        DataFrame
            The columns ``estimate``, ``se``, ``lower``, ``upper`` and ``pvalue``.
        """
        return odds_ratios(self._fit, alpha)

    @cached_property
    def _group_effects(self) -> tuple[pd.DataFrame, pd.DataFrame]:
        return group_effects(self._fit)

    @property
    def random_effects(self) -> pd.DataFrame:
        """Each group's random effects given its data, with a column for each effect."""
        return self._group_effects[0].copy()

    @property
    def random_effects_se(self) -> pd.DataFrame:
        """The conditional standard deviations of ``random_effects``."""
        return self._group_effects[1].copy()

    @public
    def group_effects(self, data: Any = None) -> tuple[pd.DataFrame, pd.DataFrame]:
        """Each group's random effects given its data, and their conditional standard deviations.

        They are posterior means, or after ``n_quad=1`` modes as in lme4. ``data`` may hold new groups.

        Returns
        -------
        tuple of DataFrame
            The effects and their standard deviations, with a row for each group.
        """
        return group_effects(self._fit, data)

    @public
    def random_effects_sd(
        self, *, alpha: float = 0.05, method: str = "delta", n_sim: int = 1000, rng: Seed = None
    ) -> Table:
        """The standard deviation of each random effect, indexed by the coefficient that varies.

        One that is estimated as zero has no Wald error, and a profile-likelihood upper limit. Test it with
        ``compare_lr_test``.

        Returns
        -------
        DataFrame
            The columns ``estimate``, ``se``, ``lower`` and ``upper``.
        """
        return random_effects_sd(self._fit, Intervals(alpha, method, n_sim, rng))

    @public
    def random_effects_corr(
        self, *, alpha: float = 0.05, method: str = "delta", n_sim: int = 1000, rng: Seed = None
    ) -> Table:
        """The estimated correlations of the random effects, indexed by the two effects.

        Returns
        -------
        DataFrame
            The columns ``estimate``, ``se``, ``lower`` and ``upper``.
        """
        return random_effects_corr(self._fit, Intervals(alpha, method, n_sim, rng))
