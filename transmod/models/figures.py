"""The part of the results that draws."""

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, Any

import pandas as pd

from transmod.core.fit import Fit
from transmod.models.arguments import At, Seed, public
from transmod.plots.curves import plot_cycle, plot_stationary, plot_transition_probs
from transmod.plots.diagnostics import plot_acf, plot_diagnostics, plot_qq, plot_random_effects
from transmod.plots.matrix import plot_diagram, plot_transition_matrix
from transmod.plots.occupancy import plot_occupancy
from transmod.plots.sequences import plot_sequences

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class Figures(ABC):
    """Plots of the chain, of the data, and of how well they agree."""

    _fit: Fit

    @abstractmethod
    def pseudo_residuals(self, data: Any = None, *, rng: Seed = None) -> pd.DataFrame:
        """Residuals that are standard normal under the model."""

    @abstractmethod
    def _plot_agreement(self, response: str | None, ax: Any) -> None:
        """The last panel of ``plot_diagnostics``."""

    @public
    def plot_transition_matrix(self, at: At = None, *, ax: Any = None) -> "Figure":
        """A heat map of ``transition_matrix(at)``. Forbidden moves and unknown rows are blank.

        Returns
        -------
        Figure
            The matplotlib figure that was drawn in.
        """
        return plot_transition_matrix(self._fit, at, ax=ax)

    @public
    def plot_diagram(self, at: At = None, *, threshold: float = 0.01, ax: Any = None) -> "Figure":
        """The states on a circle, with an arrow for each move whose probability is at least ``threshold``.

        Each circle holds the probability of staying. For a chain of higher order, the arrows are the moves
        from a state that has lasted the whole history.

        Parameters
        ----------
        threshold : float
            The least probability that gets an arrow. A note in the figure counts the moves that it hides.

        Returns
        -------
        Figure
            The matplotlib figure that was drawn in.
        """
        return plot_diagram(self._fit, at, threshold=threshold, ax=ax)

    @public
    def plot_transition_probs(
        self, covariate: str | None = None, values: Any = None, at: At = None, *, ax: Any = None
    ) -> "Figure":
        """``transition_probs`` against a covariate with 95% bands, in a panel for each origin that can be
        left.

        Parameters
        ----------
        at : mapping, optional
            The values of other covariates. A list gives a curve for each of its values.

        Returns
        -------
        Figure
            The matplotlib figure that was drawn in.
        """
        return plot_transition_probs(self._fit, covariate, values, at, ax=ax)

    @public
    def plot_stationary(
        self,
        covariate: str | None = None,
        values: Any = None,
        at: At = None,
        *,
        cycle: At = None,
        ax: Any = None,
    ) -> "Figure":
        """``stationary`` against a covariate with 95% bands.

        Other covariates that change within groups are held at their means, or categories at their
        commonest level, as the title says.

        Parameters
        ----------
        at : mapping, optional
            The values of other covariates. A list gives a curve for each of its values.
        cycle : mapping, optional
            As in ``stationary``. The periodic law is then drawn over the cycle, in place of a covariate.

        Returns
        -------
        Figure
            The matplotlib figure that was drawn in.
        """
        if cycle is not None:
            if covariate is not None or values is not None:
                raise ValueError("Give cycle, or a covariate and its values, not both.")
            return plot_cycle(self._fit, cycle, at, ax=ax)
        return plot_stationary(self._fit, covariate, values, at, ax=ax)

    @public
    def plot_occupancy(
        self,
        horizon: int | None = None,
        start: Any = None,
        at: At = None,
        *,
        path: At = None,
        by: str | None = None,
        stacked: bool = False,
        ax: Any = None,
    ) -> "Figure":
        """The fitted ``occupancy`` with 95% bands, and ``observed_occupancy`` as points.

        Where a group has no row, it keeps its last covariates. With ``start``, ``at`` or ``path`` the lines
        are exactly those of ``occupancy``, and there are no points, since the data show another population.
        The axis shows time if all groups start at the same number, date or period. Otherwise, and
        where a step is a row, it shows steps.

        Parameters
        ----------
        horizon : int, optional
            The number of steps. By default the length of ``path``, or else the follow-up that a tenth of
            the groups reach, up to 100.
        at : mapping or DataFrame, optional
            Covariate values, as in ``occupancy``. Each scenario gets a panel.
        by : str, optional
            A column that is constant in each group, such as the arm of a trial. Each level gets a panel,
            whose lines and points come from its own groups. Groups with no value are left out.
        stacked : bool
            Whether to stack the shares as areas, without bands. The points are then cumulative too.

        Returns
        -------
        Figure
            The matplotlib figure that was drawn in.
        """
        return plot_occupancy(self._fit, horizon, start, at, path=path, by=by, stacked=stacked, ax=ax)

    @public
    def plot_sequences(self, *, sort: bool = True, ax: Any = None) -> "Figure":
        """A sequence index plot: a line of observed or decoded states for each group, sorted by its first
        states.

        Of more than 2,000 groups or steps, an evenly spaced 2,000 are drawn.

        Parameters
        ----------
        sort : bool
            False keeps the groups in the order of their labels.

        Returns
        -------
        Figure
            The matplotlib figure that was drawn in.
        """
        return plot_sequences(self._fit, sort=sort, ax=ax)

    @public
    def plot_qq(self, response: str | None = None, *, ax: Any = None) -> "Figure":
        """Pseudo-residuals against the quantiles of the standard normal law, which they follow under the
        model.

        Returns
        -------
        Figure
            The matplotlib figure that was drawn in.
        """
        return plot_qq(self._fit, self.pseudo_residuals(), response, ax=ax)

    @public
    def plot_acf(self, response: str | None = None, *, max_lag: int = 15, ax: Any = None) -> "Figure":
        """The autocorrelation of pseudo-residuals within groups, over the 95% range for independent ones.

        Parameters
        ----------
        max_lag : int
            The longest lag, in steps.

        Returns
        -------
        Figure
            The matplotlib figure that was drawn in.
        """
        return plot_acf(self._fit, self.pseudo_residuals(), response, max_lag=max_lag, ax=ax)

    @public
    def plot_random_effects(self, effect: str | None = None, *, ax: Any = None) -> "Figure":
        """A caterpillar plot: the groups' random effects in order with 95% intervals, in a panel for each
        effect.

        Up to 25 groups are named along the axis. Of more, the five highest and the five lowest are listed,
        each list from the top down.

        Parameters
        ----------
        effect : str, optional
            One column of ``random_effects``. By default, all.

        Returns
        -------
        Figure
            The matplotlib figure that was drawn in.
        """
        return plot_random_effects(self._fit, effect, ax=ax)

    @public
    def plot_diagnostics(self, response: str | None = None, *, ax: Any = None) -> "Figure":
        """Four checks: the residuals' QQ plot and autocorrelation, occupancy, and the fit to the data.

        The last is the state densities of a hidden model. For an observed one it is the excess of each
        move over its expected count, by a history one step longer than the model's. Under ten groups have
        no occupancy to speak of, so their sequences are drawn instead.

        Returns
        -------
        Figure
            The matplotlib figure that was drawn in.
        """
        return plot_diagnostics(self._fit, self.pseudo_residuals(), response, self._plot_agreement, ax=ax)
