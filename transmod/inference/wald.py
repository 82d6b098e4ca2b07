"""Wald tests that allow for infinite and undetermined coefficients."""

import warnings
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import patsy
from scipy import linalg, stats
from statsmodels.stats.contrast import ContrastResults

from transmod.arrays import Array
from transmod.checks import nearest
from transmod.estimation.estimate import Estimate
from transmod.inference.tables import Table

if TYPE_CHECKING:
    from transmod.models.results import PanelResults


def linear_hypothesis(names: list[str], given: Any, omitted: Sequence[str] = ()) -> tuple[Array, Array]:
    """``R`` and ``q`` of ``R @ params == q``, from any form that statsmodels takes."""
    try:
        constraint = patsy.DesignInfo(names).linear_constraint(given)
    except (patsy.PatsyError, ValueError, TypeError) as error:
        origin = getattr(error, "origin", None)
        unknown = next(iter(set(given) - set(names)), "") if isinstance(given, Mapping) else ""
        unknown = origin.code[origin.start :].split("=")[0].strip() if origin else unknown
        lost = [name for name in omitted if name in str(given)]
        hint = f"{lost[-1]} was omitted from the model." if lost else nearest(unknown or given, names)
        raise ValueError(
            f"Cannot read the hypothesis {given!r}: {getattr(error, 'message', error)}. {hint}"
        ) from None
    return constraint.coefs, constraint.constants[:, 0]


def wald_statistic(estimate: Estimate, left: Array, right: Array | float = 0.0) -> tuple[float, int]:
    """The statistic and its degrees of freedom, on the part of the hypothesis that the data determine."""
    distance, spread = left @ estimate.point - right, left @ estimate.root
    leak = left @ estimate.flat * ~estimate.estimable(left)[:, None]
    sizes = np.linalg.norm(np.hstack([spread, leak]), axis=1)
    sizes[sizes == 0] = 1
    distance, spread = distance / sizes, spread / sizes[:, None]
    if leak.any():
        determined = linalg.null_space((leak / sizes[:, None]).T, rcond=1e-5).T
        distance, spread = determined @ distance, determined @ spread
    if spread.size == 0:
        return np.nan, 0
    axes, lengths, _ = np.linalg.svd(spread, full_matrices=False)
    kept = lengths > (1e-6 if leak.any() else 1e-11)
    statistic = float((((distance @ axes)[kept] / lengths[kept]) ** 2).sum())
    return statistic if kept.any() else np.nan, int(kept.sum())


def t_test(results: "PanelResults", r_matrix: Any, use_t: bool | None = None) -> Any:
    """Test linear hypotheses one at a time, such as ``"smoke = 0, age = 2 * dose"``.

    Returns statsmodels' ``ContrastResults``. A finite combination of infinite coefficients is tested as
    usual, and one that the data do not determine has a NaN error.
    """
    left, right = linear_hypothesis(results.model.layout.names, r_matrix, results.model.learned["omitted"])
    estimate = results.estimate
    estimable, heading = estimate.estimable(left), left @ estimate.drift
    infinite = np.where(
        np.abs(heading) > 1e-4 * (np.abs(left) @ np.abs(estimate.drift)), np.copysign(np.inf, heading), np.nan
    )
    effect = np.where(estimable, left @ estimate.point, infinite)
    sd = np.linalg.norm(left @ estimate.root, axis=1)
    sd = np.where(estimable & (sd > 0), sd, np.nan)
    statistic = (effect - right) / sd
    if use_t:
        return ContrastResults(effect=effect, t=statistic, sd=sd, df_denom=results.df_resid)
    return ContrastResults(
        effect=effect, statistic=statistic, sd=sd, df_denom=results.df_resid, distribution="norm"
    )


def wald_test(results: "PanelResults", r_matrix: Any, use_f: bool | None = None, scalar: bool = True) -> Any:
    """Test linear hypotheses jointly, under the fit's ``cov_type``.

    Returns statsmodels' ``ContrastResults``. A hypothesis about an infinite coefficient gives NaN.
    """
    left, right = linear_hypothesis(results.model.layout.names, r_matrix, results.model.learned["omitted"])
    statistic, df = wald_statistic(results.estimate, left, right)
    if not results.estimate.estimable(left).all():
        warnings.warn(
            "The hypothesis involves an infinite or undetermined coefficient. Use an LR test.", stacklevel=2
        )
        statistic, df = np.nan, len(left)
    value = np.float64(statistic) if scalar else np.array([[statistic]])
    if use_f:
        return ContrastResults(F=value / max(df, 1), df_denom=results.df_resid, df_num=df)
    return ContrastResults(chi2=value, df_denom=df, statistic=value, distribution="chi2", dist_args=(df,))


def f_test(results: "PanelResults", r_matrix: Any) -> Any:
    """``wald_test`` with an F statistic."""
    return wald_test(results, r_matrix, use_f=True)


def term_columns(results: "PanelResults") -> dict[str, tuple[str, str, list[int]]]:
    """For each term's row label: its part, the term itself, and its coefficients in every equation."""
    layout = results.model.layout
    found: dict[str, tuple[str, str, list[int]]] = {}
    for number, name in enumerate(layout.coefficients):
        part, term = layout.terms[name]
        label = term if part == "transition" and not results.model.is_hidden else f"{part}:{term}"
        found.setdefault(label, (part, term, []))[2].append(number)
    return found


def wald_test_terms(results: "PanelResults", skip_single: bool = False, scalar: bool = True) -> Table:
    """A Wald test of each term of each formula, over all of the term's equations.

    Infinite coefficients are left out of a test, and ``df_constraint`` counts the rest. ``skip_single``
    leaves out terms with one coefficient. The table also answers to statsmodels' ``.table`` and
    ``.summary_frame()``.
    """
    rows = {}
    for label, (_, _, numbers) in term_columns(results).items():
        if len(numbers) > 1 or not skip_single:
            left = np.zeros((len(numbers), len(results.params)))
            left[range(len(numbers)), numbers] = 1
            statistic, df = wald_statistic(results.estimate, left)
            rows[label] = statistic, stats.chi2.sf(statistic, max(df, 1)), df
    return Table(list(rows.values()), pd.Index(rows, name="term"), ["statistic", "pvalue", "df_constraint"])
