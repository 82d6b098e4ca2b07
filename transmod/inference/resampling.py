"""Replicates with a random stream each, so that the workers never change the numbers; and the bootstrap."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from transmod.components.clusters import Clusters
from transmod.core.fit import Fit, Reference
from transmod.core.fitting import refit
from transmod.core.variants import on_data, reweighted
from transmod.estimation.boundary import allowed_fall
from transmod.quantities.delta import as_function, statistic_of
from transmod.quantities.profiles import parameter_limits, profile_limits
from transmod.quantities.simulation import simulated_frame
from transmod.quantities.table import Table
from transmod.quantities.uncertainty import ALPHA, extremes, widened
from transmod.support.arrays import Array
from transmod.support.checks import check_alpha, check_choice, check_count
from transmod.support.errors import FitError, NoAnswerError, warn
from transmod.support.progress import Progress

Task = Callable[[int, np.random.Generator], Any]


def _run(
    task: Task, numbered: Sequence[tuple[int, np.random.Generator]], tick: Progress | None = None
) -> list[Any]:
    found = []
    for number, rng in numbered:
        try:
            found.append(task(number, rng))
        except (FitError, NoAnswerError):
            found.append(None)
        if tick is not None:
            tick("fits")
    return found


def replicate(
    task: Task, count: int, rng: Any, n_jobs: int | None, progress: bool, title: str = "Replicates"
) -> list[Any]:
    """``task(number, rng)`` for each replicate, or None where it cannot be fitted. The default seed is
    fixed."""
    from joblib import Parallel, delayed, effective_n_jobs
    from joblib.parallel import get_active_backend

    numbered = list(enumerate(np.random.default_rng(0 if rng is None else rng).spawn(count)))
    workers = min(effective_n_jobs(n_jobs), count)
    with Progress(title, progress, count) as tick:
        if workers <= 1:
            return _run(task, numbered, tick)
        # One batch for each worker, so that each receives the data once.
        can_stream = getattr(get_active_backend()[0], "supports_return_generator", False)
        batches = Parallel(n_jobs, batch_size=1, return_as="generator" if can_stream else "list")(
            delayed(_run)(task, numbered[first::workers]) for first in range(workers)
        )
        found: list[Any] = [None] * count
        for first, batch in enumerate(batches):
            found[first::workers] = batch
            for _ in batch:
                tick("fits")
    return found


@dataclass
class Bootstrap:
    """The replicates of a bootstrap.

    Attributes
    ----------
    estimate : Series
        The statistic in the original fit.
    params : DataFrame
        The statistic in each replicate that could be fitted.
    n_failed : int
        The replicates that could not.
    """

    estimate: pd.Series
    params: pd.DataFrame
    n_failed: int
    _reach: Array | None = None
    """How far below and above its estimate an empty cell, which is empty in every replicate, lets it go."""
    _reference: Reference = field(default_factory=Reference)
    _fit_limits: Callable[[float], pd.DataFrame] | None = None
    """The fit's own intervals, for parameters that are infinite in it and so in every replicate."""

    @property
    def bse(self) -> pd.Series:
        """The standard deviation of the replicates. It is infinite if any of them is."""
        infinite = np.isinf(self.params)
        return self.params.mask(infinite).std().mask(infinite.any(), np.inf)

    def conf_int(self, alpha: float = 0.05) -> pd.DataFrame:
        """Percentile intervals, widened for empty cells and for few clusters as the fit's own are.

        Parameters
        ----------
        alpha : float
            One minus the level.

        Returns
        -------
        DataFrame
            The columns ``lower`` and ``upper``.
        """
        check_alpha(alpha)
        lower, upper = (
            self.params.quantile(alpha / 2, interpolation="lower"),
            self.params.quantile(1 - alpha / 2, interpolation="higher"),
        )
        limits, value = np.array([lower, upper]), self.estimate.to_numpy(float)
        critical = self._reference.critical(alpha)
        with np.errstate(invalid="ignore"):
            if self._reference.df is not None:
                stretch = critical / Reference().critical(alpha) * np.sqrt(1 + 1 / self._reference.df)
                limits = np.where(np.isfinite(value), value + (limits - value) * stretch, limits)
            if self._reach is not None:
                limits = widened(
                    value,
                    limits,
                    self._reach * allowed_fall(critical) / allowed_fall(self._reference.critical(ALPHA)),
                )
        if self._fit_limits is not None:
            limits = np.where(np.isinf(value), self._fit_limits(alpha).to_numpy().T, limits)
        return pd.DataFrame({"lower": limits[0], "upper": limits[1]}, self.params.columns)

    def summary_frame(self, alpha: float = 0.05) -> Table:
        """The estimates with their bootstrap errors and intervals.

        Parameters
        ----------
        alpha : float
            One minus the level.

        Returns
        -------
        DataFrame
            The columns ``estimate``, ``se``, ``lower`` and ``upper``.
        """
        return Table({"estimate": self.estimate, "se": self.bse, **self.conf_int(alpha)})

    @property
    def _title(self) -> str:
        return f"Bootstrap of {len(self.params):,} replicates; {self.n_failed:,} more failed"

    def __repr__(self) -> str:
        return f"{self._title}\n{self.summary_frame()}"

    def _repr_html_(self) -> str:
        return f"<p>{self._title}</p>{self.summary_frame().to_html()}"


def _bootstrap_replicate(
    fit: Fit, clusters: Clusters | None, statistic: Any, _: int, rng: np.random.Generator
) -> Any:
    problem = fit.problem
    if clusters is None:
        problem = on_data(problem, simulated_frame(fit, None, None, rng), is_replicate=True)
    else:
        problem = reweighted(problem, clusters.resampled(problem.sample.units.frequency, rng))
    again = refit(fit, problem, fit.estimate.point, n_starts=1, aligned=True)
    return statistic_of(again, statistic).to_numpy() if again.converged else None


def bootstrap(
    fit: Fit,
    n_boot: int = 200,
    *,
    method: str = "groups",
    statistic: Callable[[Any], Any] | None = None,
    rng: Any = None,
    n_jobs: int | None = None,
    progress: bool = True,
) -> Bootstrap:
    """Refit the model to resampled or simulated data."""
    check_choice("method", method, ["groups", "parametric"])
    if method == "groups" and fit.problem.sample.units.frequency.sum() < 2:
        raise ValueError("There is only one group to resample. Use method='parametric'.")
    original = statistic_of(fit, statistic)
    sample, cluster = fit.problem.sample, (fit.settings["cov_kwds"] or {}).get("groups")
    if method == "parametric" and cluster not in (None, sample.units.labels.name):
        raise ValueError(f"The model cannot simulate the dependence within {cluster!r}. Use method='groups'.")
    clusters = Clusters.read(sample, cluster) if method == "groups" else None
    task = partial(_bootstrap_replicate, fit, clusters, statistic)
    found = [
        row
        for row in replicate(task, check_count("n_boot", n_boot), rng, n_jobs, progress)
        if row is not None
    ]
    if len(found) < 0.9 * n_boot:
        warn(f"{n_boot - len(found)} of {n_boot} replicates could not be fitted, which may bias the rest.")
    replicates = pd.DataFrame(found, columns=original.index, dtype=float)
    limits = partial(parameter_limits, fit) if statistic is None and np.isinf(original).any() else None
    reference = fit.reference if fit.record["n_clusters"] and clusters else Reference()
    return Bootstrap(
        original, replicates, n_boot - len(found), _boundary_reach(fit, statistic), reference, limits
    )


def _boundary_reach(fit: Fit, statistic: Any) -> Array | None:
    if statistic is None or not fit.estimate.drift[: len(fit.problem.layout.coefficients)].any():
        return None

    at = as_function(fit, statistic)
    here = at(fit.estimate.point)
    with np.errstate(invalid="ignore"):
        return np.where(
            np.isfinite(here), np.abs(extremes(at, here, profile_limits(fit, ALPHA)[0]) - here), 0
        )
