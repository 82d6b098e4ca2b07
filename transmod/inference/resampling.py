"""Replicates with a random stream each, so that the workers never change the numbers; and the bootstrap."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from transmod.checks import check_choice, check_count
from transmod.inference.tables import Table
from transmod.inference.uncertainty import check_alpha
from transmod.progress import Progress

if TYPE_CHECKING:
    from transmod.models.results import PanelResults

Task = Callable[[int, np.random.Generator], Any]


def _run(
    task: Task, numbered: Sequence[tuple[int, np.random.Generator]], tick: Callable[[], object] = lambda: None
) -> list[Any]:
    found = []
    for number, rng in numbered:
        try:
            found.append(task(number, rng))
        except (ValueError, np.linalg.LinAlgError):
            found.append(None)
        tick()
    return found


def replicate(
    task: Task, count: int, rng: Any, n_jobs: int | None, progress: bool, title: str = "Replicates"
) -> list[Any]:
    """``task(number, rng)`` for each replicate, or None where it cannot be fitted. The default seed is
    fixed."""
    from joblib import Parallel, delayed, effective_n_jobs

    numbered = list(enumerate(np.random.default_rng(0 if rng is None else rng).spawn(count)))
    workers = min(effective_n_jobs(n_jobs), count)
    with Progress(title, progress, count) as tick:
        if workers <= 1:
            return _run(task, numbered, tick)
        # One batch for each worker, so that each receives the data once.
        batches = Parallel(n_jobs, batch_size=1, return_as="generator")(
            delayed(_run)(task, numbered[first::workers]) for first in range(workers)
        )
        found: list[Any] = [None] * count
        for first, batch in enumerate(batches):
            found[first::workers] = batch
            for _ in batch:
                tick()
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

    @property
    def bse(self) -> pd.Series:
        """The standard deviation of the replicates. It is infinite if any of them is."""
        infinite = np.isinf(self.params)
        return self.params.mask(infinite).std().mask(infinite.any(), np.inf)

    def conf_int(self, alpha: float = 0.05) -> pd.DataFrame:
        """Percentile intervals."""
        check_alpha(alpha)
        lower, upper = (
            self.params.quantile(alpha / 2, interpolation="lower"),
            self.params.quantile(1 - alpha / 2, interpolation="higher"),
        )
        return pd.DataFrame({"lower": lower, "upper": upper})

    def summary_frame(self, alpha: float = 0.05) -> Table:
        """The estimates with their bootstrap errors and intervals."""
        return Table({"estimate": self.estimate, "se": self.bse, **self.conf_int(alpha)})

    @property
    def _title(self) -> str:
        return f"Bootstrap of {len(self.params):,} replicates; {self.n_failed:,} more failed"

    def __repr__(self) -> str:
        return f"{self._title}\n{self.summary_frame()}"

    def _repr_html_(self) -> str:
        return f"<p>{self._title}</p>{self.summary_frame().to_html()}"


def _statistic(results: Any, statistic: Callable[[Any], Any] | None) -> pd.Series:
    found = results.params if statistic is None else statistic(results)
    if isinstance(found, pd.DataFrame):
        return found["estimate"] if "estimate" in found else found.stack(future_stack=True)
    return found if isinstance(found, pd.Series) else pd.Series(np.ravel(found))


def _bootstrap_replicate(
    results: "PanelResults", method: str, statistic: Any, _: int, rng: np.random.Generator
) -> Any:
    model = results.model
    if method == "parametric":
        model = model.on(results.simulate(rng=rng), refit=True)
    else:
        frequency = model.sample.units.frequency * (model.likelihood.sizes > 0)
        model = model.reweighted(rng.multinomial(round(frequency.sum()), frequency / frequency.sum()))
    refit = results.refit(model, results.estimate.point, n_starts=1, aligned=True)
    return _statistic(refit, statistic).to_numpy() if refit.converged else None


def bootstrap(
    results: "PanelResults",
    n_boot: int = 200,
    *,
    method: str = "groups",
    statistic: Callable[[Any], Any] | None = None,
    rng: Any = None,
    n_jobs: int | None = None,
    progress: bool = True,
) -> Bootstrap:
    """Refit the model to resampled or simulated data. Hidden states keep the labels that they have here.

    Parameters
    ----------
    n_boot : int
        The number of replicates.
    method : {"groups", "parametric"}
        Resample whole groups, or simulate from the fit.
    statistic : callable, optional
        Takes a fit and returns numbers or a table of estimates. By default, the parameters.
    rng : int or Generator, optional
        Each replicate gets its own stream from it. The default is a fixed seed.
    n_jobs : int, optional
        The number of joblib workers, which does not change the result.
    progress : bool
        Whether to show a progress bar after two seconds.
    """
    check_choice("method", method, ["groups", "parametric"])
    if method == "groups" and results.model.sample.units.frequency.sum() < 2:
        raise ValueError("There is only one group to resample. Use method='parametric'.")
    original = _statistic(results, statistic)
    task = partial(_bootstrap_replicate, results, method, statistic)
    found = [
        row
        for row in replicate(task, check_count("n_boot", n_boot), rng, n_jobs, progress)
        if row is not None
    ]
    if len(found) < 0.9 * n_boot:
        warnings.warn(
            f"{n_boot - len(found)} of {n_boot} replicates could not be fitted, which may bias the rest.",
            stacklevel=2,
        )
    return Bootstrap(original, pd.DataFrame(found, columns=original.index, dtype=float), n_boot - len(found))
