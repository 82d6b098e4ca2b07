"""The part of the results that says what the chain implies."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from transmod.core.fit import Fit
from transmod.models.arguments import At, Contrast, Seed, Whole, data_or_exog, public
from transmod.quantities.durations import life_expectancy, time_in_state
from transmod.quantities.empirical import observed_occupancy
from transmod.quantities.forecast import forecast
from transmod.quantities.horizon import check_horizon, first_passage_probs, occupancy
from transmod.quantities.long_run import absorption, first_passage, periodic_law, sojourn, stationary
from transmod.quantities.margins import get_margeff
from transmod.quantities.matrices import initial_probs, transition_matrix, transition_probs
from transmod.quantities.predictions import group_loglikes, predict, prediction_table
from transmod.quantities.simulation import simulate
from transmod.quantities.table import Table
from transmod.quantities.uncertainty import Intervals


class Questions:
    """Probabilities, times, predictions and simulated data."""

    _fit: Fit

    @public
    def transition_probs(
        self,
        at: At = None,
        steps: Whole = 1,
        *,
        path: At = None,
        contrast: Contrast = None,
        alpha: float = 0.05,
        method: str = "delta",
        n_sim: int = 1000,
        rng: Seed = None,
    ) -> Table:
        """The probability of each state ``steps`` later, indexed by ``from`` and ``to``.

        In a chain of higher order ``from`` is a tuple of states, oldest first. One step is averaged over
        the fitted rows, and more over the groups' first rows. A row that the data say nothing about is
        NaN, with a warning.

        Returns
        -------
        DataFrame
            The columns ``estimate``, ``se``, ``lower`` and ``upper``, and for a contrast ``pvalue``.

        Examples
        --------
        >>> import transmod as tm
        >>> wheeze = tm.datasets.load_wheeze()
        >>> formula = "wheeze ~ lag(wheeze) + smoke"
        >>> fit = tm.MarkovLogit.from_formula(formula, wheeze, groups="id", time="age").fit()
        >>> fit.transition_probs(at={"smoke": 1})["estimate"].round(2).tolist()
        [0.9, 0.1, 0.49, 0.51]
        """
        return transition_probs(
            self._fit,
            at,
            check_horizon("steps", steps),
            path=path,
            contrast=contrast,
            intervals=Intervals(alpha, method, n_sim, rng),
        )

    @public
    def transition_matrix(
        self, at: At = None, steps: Whole = 1, *, path: At = None, group: Any = None
    ) -> pd.DataFrame:
        """The estimates of ``transition_probs`` as a matrix, with the origin in rows.

        Parameters
        ----------
        group : label, optional
            Gives one subject's own matrix: at its rows' covariates, and averaged over its random effects
            given its data.

        Returns
        -------
        DataFrame
            A row for each origin or history, and a column for each state.
        """
        return transition_matrix(self._fit, at, check_horizon("steps", steps), path=path, group=group)

    @public
    def initial_probs(
        self,
        at: At = None,
        *,
        contrast: Contrast = None,
        alpha: float = 0.05,
        method: str = "delta",
        n_sim: int = 1000,
        rng: Seed = None,
    ) -> Table:
        """The law of the first state, indexed by ``state``.

        Where the fit conditions on first states, these are their observed shares with binomial errors.

        Returns
        -------
        DataFrame
            The columns ``estimate``, ``se``, ``lower`` and ``upper``, and for a contrast ``pvalue``.
        """
        return initial_probs(self._fit, at, contrast=contrast, intervals=Intervals(alpha, method, n_sim, rng))

    @public
    def stationary(
        self,
        at: At = None,
        *,
        contrast: Contrast = None,
        cycle: At = None,
        alpha: float = 0.05,
        method: str = "delta",
        n_sim: int = 1000,
        rng: Seed = None,
    ) -> Table:
        """The long-run share of time in each state, indexed by ``state``.

        Parameters
        ----------
        cycle : mapping or DataFrame, optional
            Covariates that repeat, such as ``{"hour": range(24)}``. The answer is then the periodically
            stationary law, and a row is the law after the move that uses that value. If the values of the
            first covariate are not distinct, the rows are labelled by ``step``.

        Returns
        -------
        DataFrame
            The columns ``estimate``, ``se``, ``lower`` and ``upper``, and for a contrast ``pvalue``.

        Examples
        --------
        >>> import transmod as tm
        >>> wheeze = tm.datasets.load_wheeze()
        >>> formula = "wheeze ~ lag(wheeze) + smoke"
        >>> fit = tm.MarkovLogit.from_formula(formula, wheeze, groups="id", time="age").fit()
        >>> fit.stationary()["estimate"].round(2).tolist()
        [0.86, 0.14]
        """
        intervals = Intervals(alpha, method, n_sim, rng)
        if cycle is not None:
            return periodic_law(self._fit, cycle, at, contrast=contrast, intervals=intervals)
        return stationary(self._fit, at, contrast=contrast, intervals=intervals)

    @public
    def sojourn(
        self,
        at: At = None,
        *,
        contrast: Contrast = None,
        alpha: float = 0.05,
        method: str = "delta",
        n_sim: int = 1000,
        rng: Seed = None,
    ) -> Table:
        """The expected number of steps in one stay, indexed by ``state``. It is infinite in an absorbing
        state.

        Returns
        -------
        DataFrame
            The columns ``estimate``, ``se``, ``lower`` and ``upper``, and for a contrast ``pvalue``.
        """
        return sojourn(self._fit, at, contrast=contrast, intervals=Intervals(alpha, method, n_sim, rng))

    @public
    def first_passage(
        self,
        to: Any,
        at: At = None,
        *,
        contrast: Contrast = None,
        alpha: float = 0.05,
        method: str = "delta",
        n_sim: int = 1000,
        rng: Seed = None,
    ) -> Table:
        """The expected steps until the chain first reaches a state, or any of a list, indexed by the other
        states.

        It is infinite where the chain may never get there. Time and clocks such as age advance.

        Parameters
        ----------
        to : state or list
            The states to reach.

        Returns
        -------
        DataFrame
            The columns ``estimate``, ``se``, ``lower`` and ``upper``, and for a contrast ``pvalue``.
        """
        return first_passage(
            self._fit, to, at, contrast=contrast, intervals=Intervals(alpha, method, n_sim, rng)
        )

    @public
    def absorption(
        self,
        at: At = None,
        *,
        contrast: Contrast = None,
        alpha: float = 0.05,
        method: str = "delta",
        n_sim: int = 1000,
        rng: Seed = None,
    ) -> Table:
        """The probability of ending in each absorbing state, indexed by ``from`` and ``to``. Clocks advance.

        Returns
        -------
        DataFrame
            The columns ``estimate``, ``se``, ``lower`` and ``upper``, and for a contrast ``pvalue``.
        """
        return absorption(self._fit, at, contrast=contrast, intervals=Intervals(alpha, method, n_sim, rng))

    @public
    def occupancy(
        self,
        horizon: Whole,
        start: Any = None,
        at: At = None,
        *,
        path: At = None,
        contrast: Contrast = None,
        alpha: float = 0.05,
        method: str = "delta",
        n_sim: int = 1000,
        rng: Seed = None,
    ) -> Table:
        """The probability of each state at steps 1 to ``horizon`` after the start, indexed by ``step`` and
        ``state``.

        ``start`` is a state, a tuple of states (oldest first) or a law. By default it is the groups' own
        first states, which for a hidden chain is their fitted law. With random effects it also sets
        ``first(y)``, and informs the effects. Time and clocks such as age advance, from their value at the
        first move if ``at`` names one. Other covariates are each group's own, unless ``at`` holds them or
        ``path`` gives them by step.

        Returns
        -------
        DataFrame
            The columns ``estimate``, ``se``, ``lower`` and ``upper``, and for a contrast ``pvalue``.

        Examples
        --------
        >>> import transmod as tm
        >>> wheeze = tm.datasets.load_wheeze()
        >>> formula = "wheeze ~ lag(wheeze) + smoke"
        >>> fit = tm.MarkovLogit.from_formula(formula, wheeze, groups="id", time="age").fit()
        >>> fit.occupancy(2, start=1)["estimate"].round(2).tolist()
        [0.54, 0.46, 0.74, 0.26]
        """
        return occupancy(
            self._fit,
            check_horizon("horizon", horizon),
            start,
            at,
            path=path,
            contrast=contrast,
            intervals=Intervals(alpha, method, n_sim, rng),
        )

    @public
    def time_in_state(
        self,
        horizon: Whole | Sequence[int],
        start: Any = None,
        at: At = None,
        *,
        path: At = None,
        contrast: Contrast = None,
        rewards: Any = None,
        discount: float = 0.0,
        elapsed: bool | Sequence[float] = False,
        alpha: float = 0.05,
        method: str = "delta",
        n_sim: int = 1000,
        rng: Seed = None,
    ) -> Table:
        """The expected number of steps 1 to ``horizon`` spent in each state, which is ``occupancy`` summed.

        Parameters
        ----------
        horizon : int or list of int
            The number of steps. A list adds the index level ``horizon``.
        rewards : mapping or list, optional
            The value of one step in each state, such as a utility or a cost. A mapping gives 0 to the states
            that it leaves out. Each row is then a state's value, and a last row is their ``total``.
        discount : float
            A rate for each step: step k is divided by ``(1 + discount) ** k``.
        elapsed : bool or list of float
            Whether to weight each step by the time since the one before it, as with uneven waves. That is in
            the units of the time column, or for dates in days. A list gives those lengths itself.

        Returns
        -------
        DataFrame
            The columns ``estimate``, ``se``, ``lower`` and ``upper``, and for a contrast ``pvalue``.

        Examples
        --------
        >>> import transmod as tm
        >>> wheeze = tm.datasets.load_wheeze()
        >>> formula = "wheeze ~ lag(wheeze) + smoke"
        >>> fit = tm.MarkovLogit.from_formula(formula, wheeze, groups="id", time="age").fit()
        >>> fit.time_in_state(3, start=0, contrast={"smoke": [0, 1]})["estimate"].round(2).tolist()
        [-0.1, 0.1]
        """
        return time_in_state(
            self._fit,
            horizon,
            start,
            at,
            path=path,
            contrast=contrast,
            rewards=rewards,
            discount=discount,
            elapsed=elapsed,
            intervals=Intervals(alpha, method, n_sim, rng),
        )

    @public
    def life_expectancy(
        self,
        age: float | Sequence[float],
        to_age: float = 110,
        column: str = "age",
        *,
        start: Any = None,
        at: At = None,
        path: At = None,
        contrast: Contrast = None,
        alpha: float = 0.05,
        method: str = "delta",
        n_sim: int = 1000,
        rng: Seed = None,
    ) -> Table:
        """The expected years in each living state, and their ``total``, indexed by ``from`` and ``state``.

        A move counts half a step to each side. Other covariates are as in ``occupancy``.

        Parameters
        ----------
        age : float or list of float
            The exact age at the start. A list adds an index level, which makes a life table.
        to_age : float
            The age at which counting stops.
        column : str
            The current age in the data, which must advance with the steps. The answer is in its units.
        start : state, tuple or law, optional
            By default, each living state in turn. A law, such as the prevalence at that age, gives one
            answer under ``from="start"``, and is taken as known.
        path : mapping, optional
            A covariate's value at each step, or one value that holds it. Holding the calendar year gives a
            period life table.

        Returns
        -------
        DataFrame
            The columns ``estimate``, ``se``, ``lower`` and ``upper``, and for a contrast ``pvalue``.
        """
        return life_expectancy(
            self._fit,
            age,
            to_age,
            column,
            start=start,
            at=at,
            path=path,
            contrast=contrast,
            intervals=Intervals(alpha, method, n_sim, rng),
        )

    @public
    def first_passage_probs(
        self,
        to: Any,
        horizon: Whole,
        start: Any = None,
        at: At = None,
        *,
        path: At = None,
        contrast: Contrast = None,
        alpha: float = 0.05,
        method: str = "delta",
        n_sim: int = 1000,
        rng: Seed = None,
    ) -> Table:
        """The probability of ever having been in a state, by each of the steps 1 to ``horizon``.

        A start in that state counts. The start and the covariates are as in ``occupancy``.

        Parameters
        ----------
        to : state or list
            The states to reach.

        Returns
        -------
        DataFrame
            The columns ``estimate``, ``se``, ``lower`` and ``upper``, and for a contrast ``pvalue``.
        """
        return first_passage_probs(
            self._fit,
            to,
            check_horizon("horizon", horizon),
            start,
            at,
            path=path,
            contrast=contrast,
            intervals=Intervals(alpha, method, n_sim, rng),
        )

    @public
    def observed_occupancy(self, horizon: int | None = None, *, by: str | None = None) -> pd.DataFrame:
        """The share in each state that the data show, by steps since each group's start.

        It allows for dropout. It is the Aalen-Johansen estimate. With missed visits or hidden states it is
        the Kaplan-Meier estimate for the absorbing states, with the survivors shared out as those seen at
        that step. An entry that is not ``exact`` is shared among the steps since the visit before it,
        as by Turnbull. These are the points of ``plot_occupancy``.

        Parameters
        ----------
        horizon : int, optional
            The number of steps. By default the follow-up that a tenth of the groups reach, up to 100.
        by : str, optional
            A column that is constant in each group, such as the arm of a trial. Each level gets its own
            estimate, under an outer index level. Groups with no value are left out.

        Returns
        -------
        DataFrame
            A row for each step from 0, and a column for each state. NaN where nobody was seen.

        References
        ----------
        Aalen, O. O. and Johansen, S. (1978). An empirical transition matrix for non-homogeneous Markov
        chains based on censored observations. Scandinavian Journal of Statistics 5, 141-150.
        """
        return observed_occupancy(self._fit, horizon, by)

    @public
    def get_margeff(
        self,
        at: At | str = None,
        *,
        dummy: bool = False,
        alpha: float = 0.05,
        method: str = "delta",
        n_sim: int = 1000,
        rng: Seed = None,
    ) -> Table:
        """The average effect of each covariate on each transition probability, by ``variable``, ``from`` and
        ``to``.

        It is a derivative for a number, through every term and lag that holds it. For a category, or a
        term that is a step such as ``I(age >= 50)``, it is the change from the first level. With
        ``dummy``, a covariate of zeros and ones counts as a category.

        Parameters
        ----------
        at : mapping or str, optional
            Covariate values, or one of statsmodels' ``"overall"``, ``"mean"``, ``"median"`` and ``"zero"``.
            With those, an observed chain also has the effect at the lags as they were observed, under
            ``from="observed"``, and the effect of the lag itself.
        dummy : bool
            Whether a covariate of zeros and ones counts as a category.

        Returns
        -------
        DataFrame
            The columns ``estimate``, ``se``, ``lower``, ``upper`` and ``pvalue``.
        """
        intervals = Intervals(alpha, "delta" if method == "dydx" else method, n_sim, rng)
        return get_margeff(self._fit, at, dummy=dummy, intervals=intervals)

    @public
    def predict(self, data: Any = None, *, exog: Any = None) -> pd.DataFrame:
        """Predict each row one step ahead, given its subject's past.

        Random effects are integrated out.

        Returns
        -------
        DataFrame
            A column for each observed state, or for each response of a hidden model. The rows are the
            caller's, in their order, and NaN where the history or a covariate is missing.
        """
        return predict(self._fit, data_or_exog(data, exog))

    @property
    def fittedvalues(self) -> pd.DataFrame:
        """``predict()`` on the fitted data."""
        return self.predict()

    @public
    def get_prediction(
        self,
        data: Any = None,
        *,
        exog: Any = None,
        alpha: float = 0.05,
        method: str = "delta",
        n_sim: int = 1000,
        rng: Seed = None,
    ) -> Table:
        """``predict`` with errors and intervals, indexed by the caller's index and then by the column.

        Returns
        -------
        DataFrame
            The columns ``estimate``, ``se``, ``lower`` and ``upper``.
        """
        return prediction_table(self._fit, data_or_exog(data, exog), Intervals(alpha, method, n_sim, rng))

    @public
    def loglikeobs(self, data: Any = None) -> pd.Series:
        """Each group's log-likelihood at the estimates. With new data, that of held-out groups.

        Returns
        -------
        Series
            Indexed by group.
        """
        return group_loglikes(self._fit, data)

    @public
    def loglike(self, data: Any = None) -> float:
        """The log-likelihood of the fitted data, or of new data, at the estimates.

        Returns
        -------
        float
            The sum of ``loglikeobs``.
        """
        return float(self.loglikeobs(data).sum())

    @public
    def forecast(
        self, steps: int, data: Any = None, *, at: At = None, path: At = None, alpha: float = 0.05
    ) -> pd.DataFrame:
        """Each group's next ``steps`` steps, given its data.

        Parameters
        ----------
        data : DataFrame, optional
            Other groups to forecast, or the same groups with more rows. It may also come first.
        at : mapping, optional
            The future value of covariates that change within groups. Time and clocks such as age advance,
            from their value here if it names them.

        Returns
        -------
        DataFrame
            Indexed by group and ``step``, with each state's probability. A hidden model adds each
            response's mean and its prediction interval, as ``x``, ``x.lower`` and ``x.upper``, at the
            estimated parameters. Where a formula lags a response they come from 2,000 seeded simulations of
            each group. A warning says why a group has no forecast.
        """
        if not isinstance(steps, int | np.integer) and isinstance(data, int | np.integer):
            return self.forecast(int(data), steps, at=at, path=path, alpha=alpha)
        return forecast(self._fit, steps, data, at=at, path=path, alpha=alpha)

    @public
    def simulate(self, data: Any = None, *, start: Any = None, rng: Seed = None) -> pd.DataFrame:
        """A copy of the data with outcomes drawn from the model, which fits straight back.

        Parameters
        ----------
        data : DataFrame, optional
            A new design: groups, times and covariates. Every row gets an outcome. By default the fitted
            rows are used, and an outcome that was missing stays missing. A group of frequency weight w
            becomes w groups.
        start : state, tuple or law, optional
            The first states. By default they are drawn from the model. If it conditions on them they are
            kept from the data, or where the data have none drawn from those of the fit.
        rng : int or Generator, optional
            The source of randomness. By default each call differs.

        Returns
        -------
        DataFrame
            An absorbing state is carried forward, and entry to an ``exact`` one at an absent step gets a
            row. A hidden model adds the column ``state``, with an underscore after it if the data have that
            name.
        """
        return simulate(self._fit, data, start=start, rng=rng)
