"""The results of ``MarkovLogit``."""

from typing import Any

import pandas as pd

from transmod.models.arguments import Seed, public
from transmod.models.results import PanelResults
from transmod.observed.plots import plot_excess
from transmod.observed.residuals import (
    expected_transitions,
    pred_table,
    prevalence,
    pseudo_residuals,
    residuals,
)
from transmod.support.arrays import Array


class MarkovLogitResults(PanelResults):
    """A fitted ``MarkovLogit``. See ``PanelResults`` for what it shares with the hidden model."""

    @public
    def transition_counts(self, order: int | None = None, by_time: bool = False) -> pd.DataFrame:
        """Count the observed transitions.

        Parameters
        ----------
        order : int, optional
            The length of the history, oldest state first. By default the model's order, and at least 1.
        by_time : bool
            Add an outer index level for the time that each move leads into.

        Returns
        -------
        DataFrame
            With the origin in rows.
        """
        return self.model.transition_counts(order, by_time)

    @public
    def residuals(self, data: Any = None, kind: str = "pearson") -> pd.Series | pd.DataFrame:
        """``"pearson"``, ``"response"`` or ``"deviance"`` residuals of the one-step predictions, in the
        caller's rows.

        With more than two states, the first two have a column for each. Deviance residuals carry the sign
        of the observed state's distance from the expected one, if the states are two or ordered.

        Parameters
        ----------
        kind : {"pearson", "response", "deviance"}
            Which residuals.

        Returns
        -------
        Series or DataFrame
            In the caller's rows.
        """
        return residuals(self._fit, data, kind)

    @property
    def resid_pearson(self) -> pd.Series | pd.DataFrame:
        """Pearson residuals. See ``residuals``."""
        return self.residuals(kind="pearson")

    @property
    def resid_deviance(self) -> pd.Series:
        """Deviance residuals. See ``residuals``."""
        return self.residuals(kind="deviance")

    resid_dev = resid_deviance

    @property
    def resid_response(self) -> pd.Series | pd.DataFrame:
        """The outcome less its probability. See ``residuals``."""
        return self.residuals(kind="response")

    @public
    def pseudo_residuals(self, data: Any = None, *, rng: Seed = None) -> pd.DataFrame:
        """Randomised quantile residuals of the one-step predictions, which are standard normal under the
        model.

        Returns
        -------
        DataFrame
            One column, in the caller's rows.
        """
        return pseudo_residuals(self._fit, data, rng=rng)

    @public
    def pred_table(self, threshold: float = 0.5) -> Array:
        """Counts of each observed state (rows) by the predicted one (columns).

        Parameters
        ----------
        threshold : float
            Of two states, the second is predicted where its probability is over this. Of more, the
            likeliest is.

        Returns
        -------
        ndarray
            States by states.
        """
        return pred_table(self._fit, threshold)

    @public
    def expected_transitions(self, order: int = 1) -> pd.DataFrame:
        """Observed and expected counts of each move, with their standardised difference ``z``.

        An ``order`` above the model's shows where a longer history matters. Weights count, and a step that
        is known only to be in a set of states is shared among them.

        Parameters
        ----------
        order : int
            The length of the history that moves are counted by.

        Returns
        -------
        DataFrame
            The columns ``observed``, ``expected`` and ``z``.
        """
        return expected_transitions(self._fit, order)

    @public
    def prevalence(self) -> pd.DataFrame:
        """Observed and expected counts in each state at each time, among the subjects still followed.

        The expected counts add up the one-step predictions. Rows are counted as in
        ``expected_transitions``.

        Returns
        -------
        DataFrame
            The columns ``observed``, ``expected`` and ``z``.
        """
        return prevalence(self._fit)

    def _plot_agreement(self, response: str | None, ax: Any) -> None:
        plot_excess(self._fit, ax=ax)
