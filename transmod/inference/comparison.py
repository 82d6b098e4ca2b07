"""Tests that compare fits: of any two, of a sequence, and of each term."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from transmod.core.fit import Fit
from transmod.core.fitting import refit
from transmod.inference.common_rows import common_fits
from transmod.inference.likelihood_ratio import LROptions, at_least, lr_test, refusal, wald_between
from transmod.inference.nesting import check_same_kind, nest
from transmod.inference.tables import LRTest
from transmod.inference.wald import term_columns
from transmod.quantities.table import Table
from transmod.support.errors import FitError, NoAnswerError, NotNested, warn


def compare_lr_test(fit: Fit, restricted: Fit, settings: LROptions) -> LRTest:
    """Test this fit against a nested one."""
    if reason := refusal(fit) or refusal(restricted):
        raise NoAnswerError(reason)
    check_same_kind(fit.problem, restricted.problem)
    full, restricted = common_fits([fit, restricted])
    return lr_test(full, restricted, settings)


def sequence_table(
    fits: Sequence[Fit], index: pd.Index, options: LROptions, either_way: bool = False
) -> Table:
    """Each row tests the fit before it against its own."""
    fits, rows = list(fits), []
    for number in range(len(fits)):
        row = dict.fromkeys(["lr", "df", "pvalue", "wald", "wald_pvalue"], np.nan) | {"method": ""}
        pairs = [(number, number - 1)] if number else []
        if number and either_way:
            pairs.append((number - 1, number))
        for large, small in pairs:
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
                    warn(f"Row {index[number]!r} has no test. {error}")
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


def lr_test_terms(fit: Fit, settings: LROptions) -> Table:
    """The LR twin of ``wald_test_terms``: each term's coefficients, in all its equations, are set to zero."""
    rows, problem = {}, fit.problem
    if reason := refusal(fit):
        raise NoAnswerError(reason)
    size, standing = len(problem.layout.coefficients), fit.record["constraints"]
    for label, (part, term, numbers) in term_columns(fit).items():
        zeros = np.eye(size)[numbers], np.zeros(len(numbers))
        constraints = (
            zeros
            if standing is None
            else (np.vstack([standing[0], zeros[0]]), np.append(standing[1], zeros[1]))
        )
        rows[label] = np.nan, np.nan, np.nan, ""
        if term != "Intercept" or problem.tests_intercepts:
            try:
                restricted = refit(
                    fit,
                    problem,
                    fit.estimate.pulled_back if problem.states_can_swap else None,
                    constraints=constraints,
                    aligned=True,
                )
                test = lr_test(fit, restricted, settings, terms=[term] if part == "transition" else [])
            except FitError:
                rows[label] = np.nan, np.nan, np.nan, "failed"
                continue
            rows[label] = test.statistic, test.pvalue, test.df, test.method
    return Table(
        list(rows.values()), pd.Index(rows, name="term"), ["statistic", "pvalue", "df_constraint", "method"]
    )
