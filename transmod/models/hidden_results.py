"""The results of ``HMMPooled``."""

from typing import TYPE_CHECKING, Any

import pandas as pd

from transmod.hidden.decoding import decode, sample_states, state_probs
from transmod.hidden.densities import state_densities
from transmod.hidden.emissions import emission_params
from transmod.hidden.plots import plot_decoded, plot_densities, plot_profiles, plot_track
from transmod.hidden.predictions import pseudo_residuals
from transmod.hidden.state_count import test_states
from transmod.models.arguments import At, Contrast, Seed, public
from transmod.models.results import PanelResults
from transmod.quantities.table import Table
from transmod.quantities.uncertainty import Intervals

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class HMMPooledResults(PanelResults):
    """A fitted ``HMMPooled``. See ``PanelResults`` for what it shares with the observed model."""

    @public
    def emission_params(
        self,
        at: At = None,
        *,
        contrast: Contrast = None,
        alpha: float = 0.05,
        method: str = "delta",
        n_sim: int = 1000,
        rng: Seed = None,
    ) -> Table:
        """Each emission parameter on its natural scale, indexed by ``parameter`` (such as ``"x.mean"``) and
        ``state``.

        Returns
        -------
        DataFrame
            The columns ``estimate``, ``se``, ``lower`` and ``upper``, and for a contrast ``pvalue``.
        """
        return emission_params(
            self._fit, at, contrast=contrast, intervals=Intervals(alpha, method, n_sim, rng)
        )

    @public
    def decode(self, data: Any = None) -> pd.Series:
        """The likeliest sequence of states (Viterbi), in the caller's rows, at each subject's likeliest
        random effects.

        A row that an emission formula's lags hold back has no state.

        Returns
        -------
        Series
            The state of each row.

        References
        ----------
        Zucchini, W., MacDonald, I. L. and Langrock, R. (2016). Hidden Markov Models for Time Series, 2nd
        edition. CRC Press.

        Examples
        --------
        >>> import transmod as tm
        >>> tracks = tm.datasets.load_pooling("complete")
        >>> fit = tm.HMMPooled.from_formula("x ~ 1", tracks, groups="id", time="t").fit()
        >>> fit.decode().head(8).tolist()
        [0, 0, 0, 0, 0, 0, 0, 0]
        """
        return decode(self._fit, data)

    @public
    def state_probs(self, data: Any = None, kind: str = "smoothed") -> pd.DataFrame:
        """Each row's state probabilities, given some of its track.

        Parameters
        ----------
        kind : {"smoothed", "filtered", "predicted"}
            Given the whole track, the track up to and including the row, or the track before it. It may
            also come first.

        Returns
        -------
        DataFrame
            A column for each state, in the caller's rows.
        """
        if isinstance(data, str):
            return self.state_probs(kind=data)
        return state_probs(self._fit, data, kind)

    @public
    def sample_states(self, data: Any = None, *, n_draws: int = 1, rng: Seed = None) -> pd.DataFrame:
        """Whole sequences of states drawn from their law given the data.

        Parameters
        ----------
        n_draws : int
            How many. It may also come first.
        rng : int or Generator, optional
            The source of randomness. By default each call differs.

        Returns
        -------
        DataFrame
            A column for each draw, in the caller's rows.
        """
        if isinstance(data, int):
            return self.sample_states(n_draws=data, rng=rng)
        return sample_states(self._fit, data, n_draws=n_draws, rng=rng)

    @public
    def pseudo_residuals(self, data: Any = None, *, rng: Seed = None) -> pd.DataFrame:
        """Normal quantiles of each response's one-step-ahead cdf, which are independent and standard normal
        under the model. They restart in each track, and are randomised where the response is discrete or
        an inflated zero.

        Returns
        -------
        DataFrame
            A column for each response, in the caller's rows.
        """
        return pseudo_residuals(self._fit, data, rng=rng)

    @public
    def state_densities(self, response: str | None = None) -> pd.DataFrame:
        """Each state's share of a response's density, which are the curves of ``plot_densities``.

        A state's density is averaged over the covariates of its rows and over the random effects, and
        multiplied by its share of the rows. So the columns add up to the response's fitted density.

        A row is the mean density in a narrow bin around its value. For counts that span over 60 values, a
        bin holds several. The mass of a continuous family at exactly zero is left out.

        Returns
        -------
        DataFrame
            A column for each state, indexed by the response's values over the range of the data.
        """
        return state_densities(self._fit, response)

    @public
    def test_states(
        self,
        max_states: int,
        *,
        n_sim: int = 99,
        n_folds: int = 5,
        rng: Seed = None,
        n_jobs: int | None = None,
        progress: bool = True,
    ) -> Table:
        """Fit 1 to ``max_states`` hidden states and compare them.

        Parameters
        ----------
        max_states : int
            The most states to try. A number that gives no proper maximum has a blank row.
        n_sim : int
            Data sets simulated from each fit for the p-value of one more state. 0 skips the test.
        n_folds : int
            Folds of whole tracks for the cross-validated log-likelihood. It needs at least two tracks.

        Returns
        -------
        DataFrame
            Indexed by ``k_states``: ``llf``, ``k_params``, ``aic``, ``bic``, ``icl`` (BIC plus twice the
            entropy of the states), ``cv_llf``, and ``lr`` with its ``pvalue`` and ``n_failed`` replicates.

        References
        ----------
        McLachlan, G. J. (1987). On bootstrapping the likelihood ratio test statistic for the number of
        components in a normal mixture. Applied Statistics 36, 318-324.
        """
        return test_states(
            self._fit, max_states, n_sim=n_sim, n_folds=n_folds, rng=rng, n_jobs=n_jobs, progress=progress
        )

    @public
    def plot_decoded(
        self,
        groups: Any = None,
        response: str | None = None,
        *,
        x: str | None = None,
        y: str | None = None,
        ax: Any = None,
    ) -> "Figure":
        """A response over time, or a track on a map, coloured by the decoded state, in a panel for each of
        some groups.

        Parameters
        ----------
        groups : label or list, optional
            Which groups. By default the first four, or with one ``ax`` the first.
        x : str, optional
            With ``y``, the columns of the fitted data that hold planar coordinates. They give a map with
            equal aspect, on which a segment has the state of the row that starts it. No segment crosses a
            missed step or a missing coordinate. A saved fit keeps only the columns that the model reads.
        y : str, optional
            The map's vertical coordinate.

        Returns
        -------
        Figure
            The matplotlib figure that was drawn in.
        """
        if x is None and y is None:
            return plot_decoded(self._fit, groups, response, ax=ax)
        if x is None or y is None or response is not None:
            raise ValueError("A map needs both x= and y=, and takes no response=.")
        return plot_track(self._fit, groups, x, y, ax=ax)

    @public
    def plot_densities(self, response: str | None = None, *, ax: Any = None) -> "Figure":
        """A response's histogram, with each state's fitted share of the density and, dashed, their sum.

        Returns
        -------
        Figure
            The matplotlib figure that was drawn in.
        """
        return plot_densities(self._fit, response, ax=ax)

    @public
    def plot_profiles(self, at: At = None, *, ax: Any = None) -> "Figure":
        """Each response's expected value by state with 95% intervals, in a panel for each response.

        A categorical response shows the probability of each category, a binomial one the expected
        proportion, and an angle its mean direction as in ``emission_params``. The mean of a zero-inflated
        response includes its zeros.

        Parameters
        ----------
        at : mapping, optional
            One value for each of some covariates. Every state is averaged over the same rows for the others,
            and over the random effects.

        Returns
        -------
        Figure
            The matplotlib figure that was drawn in.
        """
        return plot_profiles(self._fit, at, ax=ax)

    def _plot_agreement(self, response: str | None, ax: Any) -> None:
        plot_densities(self._fit, response, ax=ax)
