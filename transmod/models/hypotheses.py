"""The part of the results that tests hypotheses, and the comparison of several fits."""

from collections.abc import Sequence
from typing import Any

import pandas as pd

from transmod.core.fit import Fit
from transmod.inference.common_rows import common_fits
from transmod.inference.comparison import compare_lr_test, lr_test_terms, sequence_table
from transmod.inference.likelihood_ratio import LROptions
from transmod.inference.order import test_homogeneity, test_order
from transmod.inference.tables import LRTest
from transmod.inference.wald import t_test, t_test_pairwise, wald_test, wald_test_terms
from transmod.models.arguments import Seed, public
from transmod.quantities.table import Table


class Hypotheses:
    """Wald and likelihood-ratio tests."""

    _fit: Fit

    @public
    def t_test(self, r_matrix: Any, use_t: bool | None = None) -> Any:
        """Test linear hypotheses one at a time, such as ``"smoke = 0, age = 2 * dose"``.

        A finite combination of infinite coefficients is tested as usual, and one that the data do not
        determine has a NaN error.

        Returns
        -------
        ContrastResults
            statsmodels' object, with ``pvalue`` and ``summary()``.
        """
        return t_test(self._fit, r_matrix, use_t)

    @public
    def wald_test(self, r_matrix: Any, use_f: bool | None = None, scalar: bool = True) -> Any:
        """Test linear hypotheses jointly, under the fit's ``cov_type``.

        Under cluster errors the default is the adjusted F test. A hypothesis about an infinite
        coefficient, or with as many restrictions as clusters, gives NaN.

        Parameters
        ----------
        use_f : bool, optional
            Whether to use the F law. By default, as ``use_t`` says.
        scalar : bool
            False gives the statistic as a 1 by 1 array.

        Returns
        -------
        ContrastResults
            statsmodels' object, with ``pvalue`` and ``summary()``.
        """
        return wald_test(self._fit, r_matrix, use_f, scalar)

    @public
    def f_test(self, r_matrix: Any) -> Any:
        """``wald_test`` with an F statistic.

        Returns
        -------
        ContrastResults
            statsmodels' object, with ``pvalue`` and ``summary()``.
        """
        return wald_test(self._fit, r_matrix, use_f=True)

    @public
    def wald_test_terms(
        self,
        skip_single: bool = False,
        extra_constraints: Sequence[tuple[str, Any]] | None = None,
        combine_terms: Sequence[str] | None = None,
        scalar: bool = True,
    ) -> Table:
        """A Wald test of each term of each formula, over all of the term's equations.

        Infinite coefficients are left out of a test, and ``df_constraint`` counts the rest.

        Parameters
        ----------
        skip_single : bool
            Whether to leave out terms with one coefficient.
        extra_constraints : list of tuple, optional
            More tests, as (name, hypothesis) pairs.
        combine_terms : list of str, optional
            Adds a test of all the terms that hold each text.
        scalar : bool
            The cells of the table are scalars either way.

        Returns
        -------
        DataFrame
            A row for each term. It also answers to statsmodels' ``.table`` and ``.summary_frame()``.
        """
        return wald_test_terms(self._fit, skip_single, extra_constraints, combine_terms)

    @public
    def t_test_pairwise(
        self,
        term_name: str,
        method: str | Sequence[str] = "hs",
        alpha: float = 0.05,
        factor_labels: Sequence[str] | None = None,
    ) -> Any:
        """Compare each pair of a categorical term's levels, in each equation, with adjusted p-values.

        Parameters
        ----------
        term_name : str
            A categorical main effect.
        method : str or list of str
            Those of statsmodels' ``multipletests``.
        factor_labels : list of str, optional
            A name for each level.

        Returns
        -------
        MultiCompResult
            statsmodels' object, with the table in ``result_frame``.
        """
        return t_test_pairwise(self._fit, term_name, method, alpha, factor_labels)

    @public
    def compare_lr_test(
        self,
        restricted: "Hypotheses",
        *,
        method: str = "auto",
        n_sim: int = 999,
        rng: Seed = None,
        n_jobs: int | None = None,
        progress: bool = True,
    ) -> LRTest:
        """Test this fit against a nested one. If they used different rows, both are refitted on the common
        ones.

        Parameters
        ----------
        restricted : results
            The smaller fit.
        method : {"auto", "asymptotic", "simulated"}
            The default simulates where the chi-squared law fails, as in a table with over a fifth of its
            expected counts below one. Variances tested at zero use the chi-bar-squared law.
        n_sim : int
            The data sets behind a simulated p-value.

        Returns
        -------
        LRTest
            Unpacks as ``(statistic, pvalue, df)``, and tells its ``method``.

        References
        ----------
        Self, S. G. and Liang, K.-Y. (1987). Asymptotic properties of maximum likelihood estimators and
        likelihood ratio tests under nonstandard conditions. Journal of the American Statistical Association
        82, 605-610.
        """
        return compare_lr_test(
            self._fit, _fit_of(restricted), LROptions(method, n_sim, rng, n_jobs, progress)
        )

    @public
    def lr_test_terms(
        self,
        *,
        method: str = "auto",
        n_sim: int = 999,
        rng: Seed = None,
        n_jobs: int | None = None,
        progress: bool = True,
    ) -> Table:
        """The LR twin of ``wald_test_terms``: each term's coefficients, in all its equations, are set to
        zero.

        As there, a term inside an interaction is tested at the other factors' reference levels. A row is
        blank if the model cannot do without the term, as with an ordinal model's cuts.

        Parameters
        ----------
        method : {"auto", "asymptotic", "simulated"}
            As in ``compare_lr_test``.
        n_sim : int
            The data sets behind a simulated p-value.

        Returns
        -------
        DataFrame
            A row for each term, with ``statistic``, ``pvalue``, ``df_constraint`` and ``method``.
        """
        return lr_test_terms(self._fit, LROptions(method, n_sim, rng, n_jobs, progress))

    @public
    def test_order(
        self,
        max_order: int | None = None,
        *,
        saturated: bool = True,
        method: str = "auto",
        n_sim: int = 999,
        rng: Seed = None,
        n_jobs: int | None = None,
        progress: bool = True,
    ) -> Table:
        """Fit each order from 0 to ``max_order`` on the same rows, and test each against the one before.

        Lower orders drop the terms that hold deeper lags. With random effects, every fit conditions on all
        the held-back outcomes through ``first(y)``.

        Parameters
        ----------
        max_order : int, optional
            By default one above the fit's, and for a hidden chain at most 2.
        saturated : bool
            Whether each new lag is crossed with the terms that hold the last, or added alone.
        method : {"auto", "asymptotic", "simulated"}
            As in ``compare_lr_test``.
        n_sim : int
            The data sets behind a simulated p-value.

        Returns
        -------
        DataFrame
            A row for each order, with the columns of ``transmod.compare``.

        References
        ----------
        Anderson, T. W. and Goodman, L. A. (1957). Statistical inference about Markov chains. Annals of
        Mathematical Statistics 28, 89-110.

        Examples
        --------
        >>> import transmod as tm
        >>> wheeze = tm.datasets.load_wheeze()
        >>> formula = "wheeze ~ lag(wheeze) + smoke"
        >>> fit = tm.MarkovLogit.from_formula(formula, wheeze, groups="id", time="age").fit()
        >>> fit.test_order(2)["df"].tolist()
        [nan, 1.0, 2.0]
        """
        return test_order(
            self._fit,
            max_order,
            saturated=saturated,
            settings=LROptions(method, n_sim, rng, n_jobs, progress),
        )

    @public
    def test_homogeneity(
        self,
        periods: int | None = None,
        *,
        method: str = "auto",
        n_sim: int = 999,
        rng: Seed = None,
        n_jobs: int | None = None,
        progress: bool = True,
    ) -> LRTest:
        """Test whether the transition probabilities change with time.

        The null model is this one without its terms in time. The alternative adds a separate intercept,
        and separate effects of the history, for each time. Under cluster errors the test is Wald's.

        Parameters
        ----------
        periods : int, optional
            Compare that many stretches of time with equal numbers of moves. That is the default (10, or 4
            for a hidden chain) where single times hold too few.
        method : {"auto", "asymptotic", "simulated"}
            As in ``compare_lr_test``.
        n_sim : int
            The data sets behind a simulated p-value.

        Returns
        -------
        LRTest
            Unpacks as ``(statistic, pvalue, df)``, and tells its ``method``.

        References
        ----------
        Anderson, T. W. and Goodman, L. A. (1957). Statistical inference about Markov chains. Annals of
        Mathematical Statistics 28, 89-110.
        """
        return test_homogeneity(self._fit, periods, LROptions(method, n_sim, rng, n_jobs, progress))


def _fit_of(results: Any) -> Fit:
    fit = getattr(results, "_fit", None)
    if not isinstance(fit, Fit):
        raise ValueError(f"Expected the results of a transmod fit, not a {type(results).__name__}.")
    return fit


@public
def compare(
    *results: Any,
    names: Sequence[str] | None = None,
    method: str = "auto",
    n_sim: int = 999,
    rng: Seed = None,
    n_jobs: int | None = None,
    progress: bool = True,
) -> Table:
    """Compare a sequence of fits on their common rows, refitting where needed.

    Parameters
    ----------
    *results : results
        Fits of the same outcome.
    names : list of str, optional
        The label of each row. By default, their positions.
    method : {"auto", "asymptotic", "simulated"}
        As in ``compare_lr_test``.
    n_sim : int
        The data sets behind a simulated p-value.

    Returns
    -------
    DataFrame
        ``nobs``, ``llf``, ``k_params``, ``aic`` and ``bic``, and the LR and Wald tests of each fit against
        the one before it. They are blank where the two are not nested, and the LR test also under cluster
        errors.

    Examples
    --------
    >>> import transmod as tm
    >>> wheeze = tm.datasets.load_wheeze()
    >>> formulas = ["wheeze ~ lag(wheeze)", "wheeze ~ lags(wheeze, 2)"]
    >>> fits = [tm.MarkovLogit.from_formula(f, wheeze, groups="id", time="age").fit() for f in formulas]
    >>> print(tm.compare(*fits).loc[1, "lr"].round(2))
    24.16
    """
    settings = LROptions(method, n_sim, rng, n_jobs, progress)
    fits = [
        _fit_of(fit)
        for fit in (results[0] if len(results) == 1 and isinstance(results[0], list | tuple) else results)
    ]
    if not fits or (names is not None and len(names) != len(fits)):
        raise ValueError("compare needs some fits, and if names are given then one for each.")
    return sequence_table(
        common_fits(fits),
        pd.Index(range(len(fits)) if names is None else names, name="model"),
        settings,
        either_way=True,
    )
