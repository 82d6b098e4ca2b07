"""Wald tests that allow for infinite and undetermined coefficients, and for few clusters."""

from collections.abc import Sequence
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import linalg, stats
from statsmodels.stats.contrast import ContrastResults, MultiCompResult
from statsmodels.stats.multitest import multipletests

from transmod.core.fit import Fit
from transmod.core.parameters import linear_hypothesis, parameter_name
from transmod.estimation.estimate import Estimate
from transmod.quantities.table import Table
from transmod.support.arrays import Array
from transmod.support.checks import nearest
from transmod.support.errors import warn
from transmod.support.tolerances import ROUNDING

_FLAT_ERROR = 1e-5
"""How well the flat directions of a fit are known."""


def _hypothesis(fit: Fit, given: Any) -> tuple[Array, Array]:
    """A hypothesis about mean directions is taken at the nearest of its equivalent angles."""
    problem = fit.problem
    left, right = linear_hypothesis(problem.layout.names, given, problem.learned["omitted"])
    is_angle = np.isin(problem.layout.names, problem.angles)
    of_angles = ~left[:, ~is_angle].any(axis=1) & (left % 1 == 0).all(axis=1)
    turns = np.rint((left @ fit.estimate.point - right) / (2 * np.pi))
    return left, right + 2 * np.pi * turns * of_angles


class Wald(NamedTuple):
    """A joint test."""

    chi2: float
    df: int
    f: float
    df_denom: float
    pvalue: float


def joint_test(
    fit: Fit,
    estimate: Estimate,
    left: Array,
    right: Array | float = 0.0,
    use_f: bool | None = None,
) -> Wald:
    """On the part of the hypothesis that the data determine. ``estimate`` may be in other coordinates."""
    distance, spread = left @ estimate.point - right, left @ estimate.root
    leak = left @ estimate.flat * ~estimate.estimable(left)[:, None]
    sizes = np.linalg.norm(np.hstack([spread, leak]), axis=1)
    sizes[sizes == 0] = 1
    distance, spread, rows = distance / sizes, spread / sizes[:, None], left / sizes[:, None]
    if leak.any():
        determined = linalg.null_space((leak / sizes[:, None]).T, rcond=_FLAT_ERROR).T
        distance, spread, rows = determined @ distance, determined @ spread, determined @ rows
    chi2, df, n_clusters = np.nan, 0, fit.record["n_clusters"]
    if spread.size:
        axes, lengths, _ = np.linalg.svd(spread, full_matrices=False)
        kept = lengths > (_FLAT_ERROR / 10 if leak.any() else 10 * ROUNDING)
        df = int(kept.sum())
        chi2 = float((((distance @ axes)[kept] / lengths[kept]) ** 2).sum()) if df else np.nan
    if (
        n_clusters is not None
        and df >= n_clusters - 1
        and (wanted := np.linalg.matrix_rank(rows)) >= n_clusters
    ):
        warn(
            f"{wanted} restrictions cannot be tested together with only {n_clusters} clusters, so the test "
            "is NaN."
        )
        return Wald(np.nan, int(wanted), np.nan, np.nan, np.nan)
    f, df_denom = chi2 / max(df, 1), fit.df_resid_inference
    if n_clusters is not None:  # The adjusted Wald F, which is Hotelling's.
        f, df_denom = f * (df_denom - df + 1) / df_denom, df_denom - df + 1
    by_f = fit.use_t if use_f is None else use_f
    pvalue = stats.f.sf(f, max(df, 1), df_denom) if by_f else stats.chi2.sf(chi2, max(df, 1))
    return Wald(chi2, df, f, df_denom, float(pvalue))


def t_test(fit: Fit, r_matrix: Any, use_t: bool | None = None) -> Any:
    """Test linear hypotheses one at a time, such as ``"smoke = 0, age = 2 * dose"``."""
    (left, right), estimate = _hypothesis(fit, r_matrix), fit.estimate
    estimable, heading = estimate.estimable(left), left @ estimate.drift
    infinite = np.where(
        np.abs(heading) > 10 * _FLAT_ERROR * (np.abs(left) @ np.abs(estimate.drift)),
        np.copysign(np.inf, heading),
        np.nan,
    )
    effect = np.where(estimable, left @ estimate.point, infinite)
    sd = np.linalg.norm(left @ estimate.root, axis=1)
    sd = np.where(estimable & (sd > 0), sd, np.nan)
    statistic, df = (effect - right) / sd, fit.df_resid_inference
    if fit.use_t if use_t is None else use_t:
        return ContrastResults(effect=effect, t=statistic, sd=sd, df_denom=df)
    return ContrastResults(effect=effect, statistic=statistic, sd=sd, df_denom=df, distribution="norm")


def wald_test(fit: Fit, r_matrix: Any, use_f: bool | None = None, scalar: bool = True) -> Any:
    """Test linear hypotheses jointly, under the fit's ``cov_type``."""
    left, right = _hypothesis(fit, r_matrix)
    test = joint_test(fit, fit.estimate, left, right)
    if not fit.estimate.estimable(left).all():
        warn("The hypothesis involves an infinite or undetermined coefficient. Use an LR test.")
        test = test._replace(chi2=np.nan, f=np.nan, df=len(left))
    chi2, f = (np.float64(x) if scalar else np.array([[x]]) for x in (test.chi2, test.f))
    if fit.use_t if use_f is None else use_f:
        return ContrastResults(F=f, df_denom=test.df_denom, df_num=test.df)
    return ContrastResults(
        chi2=chi2, df_denom=test.df, statistic=chi2, distribution="chi2", dist_args=(test.df,)
    )


def term_columns(fit: Fit) -> dict[str, tuple[str, str, list[int]]]:
    """For each term's row label: its part, the term itself, and its coefficients in every equation."""
    layout = fit.problem.layout
    found: dict[str, tuple[str, str, list[int]]] = {}
    for number, name in enumerate(layout.coefficients):
        part, term = layout.terms[name]
        label = fit.problem.term_label(part, term)
        found.setdefault(label, (part, term, []))[2].append(number)
    return found


def wald_test_terms(
    fit: Fit,
    skip_single: bool = False,
    extra_constraints: Sequence[tuple[str, Any]] | None = None,
    combine_terms: Sequence[str] | None = None,
) -> Table:
    """A Wald test of each term of each formula, over all of the term's equations."""
    terms, identity = (
        {label: found[2] for label, found in term_columns(fit).items()},
        np.eye(len(fit.params)),
    )
    hypotheses: list[tuple[str, Array, Any]] = [
        (label, identity[numbers], 0.0)
        for label, numbers in terms.items()
        if len(numbers) > 1 or not skip_single
    ]
    for text in combine_terms or []:
        numbers = [n for label, own in terms.items() if parameter_name([], text) in label for n in own]
        if not numbers:
            raise ValueError(f"combine_terms names {text!r}, which is in no term. {nearest(text, terms)}")
        hypotheses.append((text, identity[numbers], 0.0))
    hypotheses += [(label, *_hypothesis(fit, given)) for label, given in extra_constraints or []]
    tests = [joint_test(fit, fit.estimate, left, right) for _, left, right in hypotheses]
    table = {
        "statistic": [test.f if fit.use_t else test.chi2 for test in tests],
        "pvalue": [test.pvalue for test in tests],
        "df_constraint": [test.df for test in tests],
    }
    if fit.use_t:
        table["df_denom"] = [test.df_denom for test in tests]
    return Table(table, pd.Index([label for label, _, _ in hypotheses], name="term"))


def t_test_pairwise(
    fit: Fit,
    term_name: str,
    method: str | Sequence[str] = "hs",
    alpha: float = 0.05,
    factor_labels: Sequence[str] | None = None,
) -> Any:
    """Compare each pair of a categorical term's levels, in each equation, with adjusted p-values."""
    terms, layout = term_columns(fit), fit.problem.layout
    term_name, contrasts = parameter_name(list(terms), term_name), {}
    for part, term, _ in (found for label, found in terms.items() if term_name in (label, found[1])):
        learned = layout.parts[part].design.learned
        if term not in learned["levels"]:
            raise ValueError(f"t_test_pairwise needs a categorical main effect, which {term!r} is not.")
        coding = next(block[0][1] for block in learned["blocks"] if [code for code, _ in block] == [term])
        levels = learned["levels"][term] if factor_labels is None else factor_labels
        if len(levels) != len(coding):
            raise ValueError(f"factor_labels needs a label for each of the {len(coding)} levels of {term}.")
        columns = [i for i in layout.parts[part].design.section("fixed") if learned["terms"][i] == term]
        for labels in layout.parts[part].labels:
            names = [labels[column] for column in columns]
            if all(name in layout.names for name in names):
                prefix = str(names[0]).removesuffix(learned["names"][columns[0]])
                by_level = coding @ np.array([np.equal(layout.names, name) for name in names], dtype=float)
                for a, b in combinations(range(len(levels)), 2):
                    contrasts[f"{prefix}{levels[b]}-{levels[a]}"] = by_level[b] - by_level[a]
    if not contrasts:
        raise ValueError(
            f"No equation has all the levels of a term {term_name!r}. {nearest(term_name, terms)}"
        )
    matrix = np.array(list(contrasts.values()))
    frame = t_test(fit, matrix).summary_frame(xname=list(contrasts), alpha=alpha)
    pvalues = frame.iloc[:, 3].dropna()
    for name in [method] if isinstance(method, str) else method:
        rejected, adjusted = multipletests(pvalues, alpha, name)[:2]
        frame[f"pvalue-{name}"] = pd.Series(adjusted, pvalues.index)
        frame[f"reject-{name}"] = frame.index.isin(pvalues.index[rejected])
    return MultiCompResult(
        result_frame=frame,
        contrasts=matrix,
        term=term_name,
        contrast_labels=list(contrasts),
        term_encoding_matrix=coding,
    )
