"""The results that all models share, and their summaries, resampling and saving."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar, Self

from transmod import storage
from transmod.core.fit import Fit
from transmod.inference.resampling import Bootstrap, bootstrap
from transmod.models.arguments import Seed, public
from transmod.models.estimates import Estimates
from transmod.models.figures import Figures
from transmod.models.hypotheses import Hypotheses
from transmod.models.questions import Questions
from transmod.models.statsmodels_bases import LikelihoodResultsWrapper
from transmod.models.unsupported import missing_attribute
from transmod.output.report import Summary, Summary2
from transmod.output.summary import summary, summary2
from transmod.quantities.delta import delta
from transmod.quantities.table import Table
from transmod.quantities.uncertainty import Intervals
from transmod.storage.state import fit_state


class PanelResultsWrapper(LikelihoodResultsWrapper):
    """statsmodels' wrapper. The results label their own output, so it only passes calls through."""

    _wrap_attrs: ClassVar[dict[str, Any]] = {}
    _wrap_methods: ClassVar[dict[str, Any]] = {}
    _itself: "PanelResults"

    # The base class has its own versions of these, which would bypass the results'.
    cov_params = property(lambda self: self._itself.cov_params)
    conf_int = property(lambda self: self._itself.conf_int)
    save = property(lambda self: self._itself.save)
    load = staticmethod(storage.load)
    use_t = property(
        lambda self: self._itself.use_t, lambda self, value: setattr(self._itself, "use_t", value)
    )

    def __reduce__(self) -> Any:
        return self._itself.__reduce__()

    def __repr__(self) -> str:
        return repr(self._itself)


def _of_public_results(statistic: Callable[[Any], Any], model_class: Any, fit: Fit) -> Any:
    return statistic(model_class._published(fit))


class PanelResults(Questions, Hypotheses, Figures, Estimates):
    """A fitted or fixed model.

    Attributes
    ----------
    model : MarkovLogit or HMMPooled
        The model that was fitted.
    """

    def __init__(self, model: Any, fit: Fit) -> None:
        self.model, self._fit = model, fit

    @property
    def _itself(self) -> Self:
        """How the wrapper reaches the results."""
        return self

    def __reduce__(self) -> Any:
        return storage.restore, (fit_state(self._fit),)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} of {self.model.formula!r}: llf {self.llf:.3f}; see .summary()>"

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any:
            raise missing_attribute(self, name)

    def initialize(self, model: Any = None, params: Any = None) -> None:
        """Not supported: results cannot be given other parameters. Use ``model.fix``.

        Parameters
        ----------
        model : model
            Refused.
        params : array_like
            Refused.
        """
        raise ValueError("transmod's results cannot be given other parameters. Use model.fix(params).")

    @public
    def summary(
        self,
        alpha: float = 0.05,
        title: str | None = None,
        *,
        yname: str | None = None,
        xname: Sequence[str] | None = None,
    ) -> Summary:
        """What was fitted and to which rows, the coefficients, and the estimates on their natural scale.

        Returns
        -------
        Summary
            It prints as text, and has ``as_html``, ``as_latex`` and ``as_csv``.
        """
        return summary(self._fit, alpha, title, yname=yname, xname=xname)

    @public
    def summary2(
        self,
        alpha: float = 0.05,
        title: str | None = None,
        *,
        yname: str | None = None,
        xname: Sequence[str] | None = None,
        float_format: str | None = None,
    ) -> Summary2:
        """The same as ``summary``, with its ``tables`` as DataFrames.

        Parameters
        ----------
        float_format : str, optional
            Such as ``"%.2f"``.

        Returns
        -------
        Summary
            It prints as text, and has ``as_html`` and ``as_latex``.
        """
        return summary2(self._fit, alpha, title, yname=yname, xname=xname, float_format=float_format)

    @public
    def delta(
        self,
        statistic: Callable[[Any], Any],
        *,
        log: bool = False,
        alpha: float = 0.05,
        method: str = "delta",
        n_sim: int = 1000,
        rng: Seed = None,
    ) -> Table:
        """Delta-method errors and intervals for any smooth function of the fit.

        Only the parameters vary. What the statistic reads from the data, such as observed shares or the
        covariates that answers average over, is taken as known; ``bootstrap`` varies that too.

        Parameters
        ----------
        statistic : callable
            Takes results and returns a number, a vector or mapping of numbers, or a table of estimates.
        log : bool
            Whether to build the intervals on the log scale, which suits a ratio.

        Returns
        -------
        DataFrame
            The columns ``estimate``, ``se``, ``lower`` and ``upper``. A number gives one row.

        Examples
        --------
        >>> import transmod as tm
        >>> fit = tm.MarkovLogit.from_counts([[80, 20], [40, 60]]).fit()
        >>> def risk_ratio(results):
        ...     matrix = results.transition_matrix()
        ...     return matrix.loc[1, 1] / matrix.loc[0, 1]
        >>> fit.delta(risk_ratio, log=True).round(2).iloc[0].tolist()
        [3.0, 0.65, 1.96, 4.58]
        """
        of_fit = partial(_of_public_results, statistic, type(self.model))
        return delta(self._fit, of_fit, log, Intervals(alpha, method, n_sim, rng))

    @public
    def bootstrap(
        self,
        n_boot: int = 200,
        *,
        method: str = "groups",
        statistic: Callable[[Any], Any] | None = None,
        rng: Seed = None,
        n_jobs: int | None = None,
        progress: bool = True,
    ) -> Bootstrap:
        """Refit the model to resampled or simulated data. Hidden states keep the labels that they have here.

        Parameters
        ----------
        n_boot : int
            The number of replicates.
        method : {"groups", "parametric"}
            Resample whole groups, or the clusters of the fit's errors if those are coarser. Or simulate
            from the fit.
        statistic : callable, optional
            Takes results and returns numbers or a table of estimates. By default, the parameters.

        Returns
        -------
        Bootstrap
            The replicates, with ``bse``, ``conf_int`` and ``summary_frame``.
        """
        of_fit = None if statistic is None else partial(_of_public_results, statistic, type(self.model))
        return bootstrap(
            self._fit, n_boot, method=method, statistic=of_fit, rng=rng, n_jobs=n_jobs, progress=progress
        )

    @public
    def save(self, fname: Any, remove_data: bool = False) -> None:
        """Save the fit to a path or an open binary file. An existing file is replaced only once the new one
        is whole.

        Parameters
        ----------
        fname : path or file
            Where to write.
        remove_data : bool
            Whether the file holds no row and no subject id, unless a formula names ids as levels. The fit
            in memory keeps its data either way.
        """
        storage.save(self._fit, fname, remove_data)

    load = staticmethod(storage.load)

    def remove_data(self) -> None:
        """Forget every row and subject id. Summaries, Wald tests and predictions for new data still work."""
        if self._fit.problem.has_data:
            self.__dict__ = vars(storage.restore(fit_state(self._fit, remove_data=True))._itself)
