"""Tests that compare fits: of any two, of a sequence, and of each term."""

import warnings
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from transmod.errors import FitError, NoAnswerError
from transmod.inference.common_rows import common_fits
from transmod.inference.likelihood_ratio import LROptions, at_least, lr_test, refusal, wald_between
from transmod.inference.nesting import NotNested, check_same_kind, nest
from transmod.inference.tables import LRTest, Table
from transmod.inference.wald import term_columns

if TYPE_CHECKING:
    from transmod.models.results import PanelResults


def _unwrapped(fit: Any) -> "PanelResults":
    found = getattr(fit, "unwrapped", None)
    if found is None:
        raise ValueError(f"Expected the results of a transmod fit, not a {type(fit).__name__}.")
    return found  # type: ignore[no-any-return]


def compare_lr_test(results: "PanelResults", restricted: Any, **options: Any) -> LRTest:
    """Test this fit against a nested one. If they used different rows, both are refitted on the common ones.

    Parameters
    ----------
    restricted : results
        The smaller fit.
    **options
        ``method`` is ``"auto"``, ``"asymptotic"`` or ``"simulated"``. The default simulates where the
        chi-squared law fails, as in a table with over a fifth of its expected counts below one. ``n_sim``
        (999), ``rng``, ``n_jobs`` and ``progress`` govern the simulation. Variances tested at zero use the
        chi-bar-squared law.

    Returns
    -------
    LRTest
        Unpacks as ``(statistic, pvalue, df)``, and tells its ``method``.
    """
    settings, restricted = LROptions.read(options), _unwrapped(restricted)
    if reason := refusal(results) or refusal(restricted):
        raise NoAnswerError(reason)
    check_same_kind(results.model, restricted.model)
    return lr_test(*common_fits([results, restricted]), settings)  # type: ignore[call-arg]


def sequence_table(
    fits: Sequence["PanelResults"], index: pd.Index, options: LROptions, either_way: bool = False
) -> Table:
    """Each row tests the fit before it against its own."""
    fits, rows = list(fits), []
    for number in range(len(fits)):
        row = dict.fromkeys(["lr", "df", "pvalue", "wald", "wald_pvalue"], np.nan) | {"method": ""}
        for large, small in [(number, number - 1), (number - 1, number)][: (number > 0) * (1 + either_way)]:
            try:
                nesting = nest(fits[large], fits[small])
            except NotNested:
                continue
            row["df"] = nesting.df + nesting.n_covariances + len(nesting.new_effects)
            has_ratio = not refusal(fits[large]) and not refusal(fits[small])
            if has_ratio:
                try:
                    fits[large] = at_least(fits[large], fits[small], nesting)
                    test = lr_test(fits[large], fits[small], options, nesting)
                except FitError as error:
                    warnings.warn(f"Row {index[number]!r} has no test. {error}", stacklevel=3)
                    row["method"] = "failed"
                    break
                row.update(lr=test.statistic, pvalue=test.pvalue, method=test.method)
            # A Wald test cannot use infinite coefficients, and is shown only on the row's degrees of freedom.
            wald = wald_between(fits[large], nesting) if row["df"] == nesting.df else None
            if wald is not None and (wald.df == row["df"] or not has_ratio):
                row.update(wald=wald.chi2, wald_pvalue=wald.pvalue, df=wald.df)
            break
        rows.append(row)
    names = ["nobs", "llf", "k_params", "aic", "bic"]
    return Table(
        [{name: getattr(fit, name) for name in names} | row for fit, row in zip(fits, rows, strict=True)],
        index,
    )


def compare(*results: Any, names: Sequence[str] | None = None, **options: Any) -> Table:
    """Compare a sequence of fits on their common rows, refitting where needed.

    Parameters
    ----------
    *results
        Fits of the same outcome.
    names : list of str, optional
        The label of each row. By default, their positions.
    **options
        As in ``compare_lr_test``.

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
    settings = LROptions.read(options)
    fits = [
        _unwrapped(fit)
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


def lr_test_terms(results: "PanelResults", **options: Any) -> Table:
    """The LR twin of ``wald_test_terms``: each term's coefficients, in all its equations, are set to zero.

    As there, a term inside an interaction is tested at the other factors' reference levels. The options are
    those of ``compare_lr_test``. A row is blank if the model cannot do without the term, as with an ordinal
    model's cuts.
    """
    settings, rows, model = LROptions.read(options), {}, results.model
    if reason := refusal(results):
        raise NoAnswerError(reason)
    size, standing = len(model.layout.coefficients), results.record["constraints"]
    for label, (part, term, numbers) in term_columns(results).items():
        zeros = np.eye(size)[numbers], np.zeros(len(numbers))
        constraints = (
            zeros
            if standing is None
            else (np.vstack([standing[0], zeros[0]]), np.append(standing[1], zeros[1]))
        )
        rows[label] = np.nan, np.nan, np.nan, ""
        # Zero is no hypothesis for a hidden model's intercepts, which are what tells its states apart.
        if term != "Intercept" or not (model.is_hidden or model.options["family"] == "ordinal"):
            try:
                restricted = results.refit(
                    model,
                    results.estimate.pulled_back if model.is_hidden else None,
                    constraints=constraints,
                    aligned=True,
                )
                test = lr_test(results, restricted, settings, terms=[term] * (part == "transition"))
            except FitError:
                rows[label] = np.nan, np.nan, np.nan, "failed"
                continue
            rows[label] = test.statistic, test.pvalue, test.df, test.method
    return Table(
        list(rows.values()), pd.Index(rows, name="term"), ["statistic", "pvalue", "df_constraint", "method"]
    )
