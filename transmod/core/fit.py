"""A problem with an estimate, which is all that questions, tests and plots depend on."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from scipy import special

from transmod.core.parameters import FINITE_POINT, fingerprint
from transmod.core.problem import Problem
from transmod.estimation.coordinates import Coordinates
from transmod.estimation.estimate import Estimate
from transmod.support.arrays import Array


@dataclass(frozen=True)
class Reference:
    """The law of an estimate over its error: Student's t, or with ``df`` None the normal."""

    df: float | None = None

    def critical(self, alpha: float) -> float:
        return float(-(special.ndtri(alpha / 2) if self.df is None else special.stdtrit(self.df, alpha / 2)))

    def pvalue(self, ratio: Any) -> Any:
        return 2 * (
            special.ndtr(-np.abs(ratio)) if self.df is None else special.stdtr(self.df, -np.abs(ratio))
        )


class Fit:
    """``record`` holds how the fit was made, and what it must still know once its data are removed."""

    def __init__(self, problem: Problem, estimate: Estimate, record: dict[str, Any]) -> None:
        self.problem, self.estimate = problem, estimate
        self.record = record if "nobs" in record else {**record, **problem.sample.facts()}
        self.params = pd.Series(estimate.shown, problem.layout.names)
        if estimate.flat.size:
            self.params.attrs[FINITE_POINT] = fingerprint(estimate.shown), estimate.point.tobytes()
        self.llf, self.converged = float(estimate.llf), bool(estimate.converged)
        self.nobs, self.n_groups = self.record["nobs"], self.record["n_groups"]
        self.k_params, self.cov_type = record["k_params"], record["cov_type"]
        self.settings: dict[str, Any] = record["settings"]
        self.df_resid, n_clusters = self.nobs - self.k_params, record["n_clusters"]
        self.df_resid_inference = self.df_resid if n_clusters is None else n_clusters - 1
        self.use_t: bool = (
            n_clusters is not None if self.settings["use_t"] is None else self.settings["use_t"]
        )
        self.boundaries: dict[float, Array] = {}
        """The profile-likelihood limits that have been found so far, by critical value."""

    def criterion(self, penalty: float) -> float:
        """An information criterion. A pseudo-likelihood has none."""
        if self.problem.options["sampling_weights"] is not None:
            return np.nan
        return float(penalty * self.k_params - 2 * self.llf)

    @property
    def aic(self) -> float:
        """Akaike's criterion. NaN with sampling weights."""
        return self.criterion(2)

    @property
    def bic(self) -> float:
        """The Bayesian criterion, with ``nobs`` as the sample size. NaN with sampling weights."""
        return self.criterion(np.log(self.nobs))

    @property
    def reference(self) -> Reference:
        return Reference(self.df_resid_inference if self.use_t else None)

    @cached_property
    def coordinates(self) -> Coordinates:
        constraints = self.record["constraints"]
        return self.problem.coordinates if constraints is None else self.problem.constrained(constraints)

    @cached_property
    def has_error(self) -> Array:
        return np.asarray(~self.estimate.flat.any(axis=1) & (not self.estimate.details.get("fixed")))

    @cached_property
    def bse(self) -> pd.Series:
        """Standard errors. NaN for an infinite or undetermined coefficient."""
        return pd.Series(
            np.where(self.has_error, np.linalg.norm(self.estimate.root, axis=1), np.nan), self.params.index
        )

    @cached_property
    def tvalues(self) -> pd.Series:
        """Each estimate over its error. NaN for the logarithm of a standard deviation, where it would test
        1."""
        layout = self.problem.layout
        is_spread = self.params.index.isin([f"log_sd[{name}]" for name in layout.random])
        return self.params / self.bse.where((self.bse > 0) & ~is_spread)

    @property
    def pvalues(self) -> pd.Series:
        """Two-sided p-values from the normal law, or with ``use_t`` from Student's."""
        return self.reference.pvalue(self.tvalues)
