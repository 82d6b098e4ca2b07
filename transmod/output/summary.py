"""What a summary says."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from transmod.core.fit import Fit
from transmod.data.clock import describe_step
from transmod.output.report import Section, Summary, Summary2
from transmod.quantities.effects import natural_tables, random_effects_corr, random_effects_sd
from transmod.quantities.matrices import as_matrix, matrix_table, unknown_rows
from transmod.quantities.profiles import parameter_limits
from transmod.quantities.uncertainty import Intervals
from transmod.support.checks import check_alpha
from transmod.support.errors import NoAnswerError


def _number(value: float, decimals: int = 4) -> str:
    if value == 0 or not np.isfinite(value):
        return f"{value:.0f}".replace("-0", "0")
    return f"{value:.{decimals}f}" if 10.0 ** (1 - decimals) <= abs(value) < 1e7 else f"{value:.3e}"


def _section(title: str, table: pd.DataFrame, corner: str, float_format: str | None) -> Section:
    rows = [[corner, *map(str, table.columns)]]
    for label, values in zip(table.index, table.to_numpy(), strict=True):
        cells = [
            f"{value:.3f}" if name in ("z", "P>|z|", "t", "P>|t|") else _number(value)
            for name, value in zip(table.columns, values, strict=True)
        ]
        cells = cells if float_format is None else [float_format % value for value in values]
        rows.append([", ".join(map(str, label)) if isinstance(label, tuple) else str(label), *cells])
    return Section(title, rows)


def _facts(fit: Fit) -> list[list[str]]:
    problem, record, details = fit.problem, fit.record, fit.estimate.details
    facts = dict(problem.description())
    facts["Groups"] = f"{fit.n_groups:,}" + (
        f" ({problem.options['groups']})" if problem.options["groups"] else ""
    )
    if problem.options["time"] is not None:
        inferred = ", inferred" if problem.options["step"] is None else ""
        facts["Step"] = f"{describe_step(problem.learned['clock'])} ({problem.options['time']}{inferred})"
    if moving := [
        f"{name}: {course.describe()}"
        for name, course in problem.courses.items()
        if course.kind != "constant"
    ]:
        facts["Over time"] = _listed(moving, 6)
    facts["No. Observations"] = f"{fit.nobs:,}"
    unused = sum(record["unused"].values())
    reasons = ", ".join(f"{count:,} {reason}" for reason, count in record["unused"].items())
    facts["Unused rows"] = f"{unused:,} of {record['n_rows']:,}" + (f": {reasons}" if unused else "")
    for option in ("freq_weights", "sampling_weights"):
        if problem.options[option] is not None:
            facts["Frequency weights" if option == "freq_weights" else "Sampling weights"] = str(
                problem.options[option]
            )
    weighted = problem.options["sampling_weights"] is not None
    facts["Pseudo-log-likelihood" if weighted else "Log-Likelihood"] = (
        f"{fit.llf:.3f} ({fit.k_params} parameters)"
    )
    if not weighted:
        facts["AIC, BIC"] = f"{fit.aic:.2f}, {fit.bic:.2f}"
    if "integration" in details:
        error = (
            f", estimated error {details['integration_error']:.1g}" if "integration_error" in details else ""
        )
        facts["Integration"] = details["integration"] + error
    if details.get("fixed"):
        facts["Estimation"] = "none: the parameters were fixed"
    else:
        cluster = (
            (fit.settings["cov_kwds"] or {}).get("groups")
            or problem.random_column
            or problem.options["groups"]
        )
        facts["Covariance Type"] = fit.cov_type + (f" ({cluster})" if fit.cov_type == "cluster" else "")
        if record["n_clusters"] is not None:
            facts["Covariance Type"] += f", {record['n_clusters']:,} clusters"
        reached = (
            f"; {details['n_reached']} of {details['n_starts']} starts reached the maximum"
            if "n_starts" in details
            else ""
        )
        reached += f", {details['n_collapsed']} collapsed" if details.get("n_collapsed") else ""
        facts["Converged"] = f"{fit.converged}{reached}"
    return [[f"{name}:", value] for name, value in facts.items()]


def _listed(names: list[str], most: int = 30) -> str:
    return "; ".join(names[:most]) + (f"; and {len(names) - most:,} more" if len(names) > most else "")


def empty_cells(fit: Fit) -> list[str]:
    """The permitted moves whose fitted probability is zero, for all covariate values or for some."""
    if not fit.problem.has_data:
        return list(fit.record["empty_cells"])
    if not fit.estimate.drift.any():
        return []
    with np.errstate(all="ignore"):
        return fit.problem.empty_cells(fit.estimate)


def _notes(fit: Fit) -> list[str]:
    params, notes = fit.params, list(fit.record["notes"])
    notes += [fit.estimate.details["note"]] if "note" in fit.estimate.details else []
    if cells := empty_cells(fit):
        notes.append(f"Empty cells, with probability 0: {_listed(cells)}.")
    if infinite := list(params.index[np.isinf(params)]):
        notes.append(
            f"On the boundary, so infinite and with no error: {_listed(infinite)}. Intervals reach to their "
            "profile-likelihood limits."
        )
    if undetermined := list(params.index[params.isna()]):
        notes.append(f"Not determined by the data: {_listed(undetermined)}.")
    if omitted := fit.problem.learned["omitted"]:
        notes.append(f"Omitted, as aliased or affecting no permitted move: {_listed(omitted)}.")
    if fit.record["constraints"] is not None:
        notes.append(f"Fitted under {len(fit.record['constraints'][1])} linear constraints.")
    if fit.settings["penalty"]:
        notes.append("Firth's penalised estimates. The log-likelihood is without the penalty.")
    if not fit.converged:
        notes.append("The fit did not converge, so these estimates and errors are not to be trusted.")
    return notes


def _tables(
    fit: Fit, alpha: float, xname: Sequence[str] | None
) -> tuple[list[tuple[str, pd.DataFrame]], list[str]]:
    problem, layout = fit.problem, fit.problem.layout
    limits = parameter_limits(fit, alpha).set_axis([f"[{alpha / 2:g}", f"{1 - alpha / 2:g}]"], axis=1)
    ratio = "t" if fit.use_t else "z"
    table = pd.DataFrame(
        {
            "coef": fit.params,
            "std err": fit.bse,
            ratio: fit.tvalues,
            f"P>|{ratio}|": fit.pvalues,
            **limits,
        }
    )
    part = pd.Series({name: owner for name, (owner, _) in layout.terms.items()}, dtype=object).reindex(
        table.index
    )
    titles = {"transition": "Transitions", "initial": "First state"}
    kinds = part.map(
        lambda name: (
            "Random effects (link scale)" if pd.isna(name) else titles.get(name, "Emissions (link scale)")
        )
    )
    if xname is not None:
        if len(xname) != len(table):
            raise ValueError(f"xname needs a name for each of the {len(table)} parameters.")
        table = table.set_axis(list(xname))
    tables, notes = [(str(title), rows) for title, rows in table.groupby(kinds.to_numpy(), sort=False)], []
    if problem.has_small_matrix:
        averaged = (
            len(problem.designs["transition"].variables) > len(problem.lags)
            or problem.designs["transition"].formula.random
        )
        try:
            probs = matrix_table(fit, None, None, Intervals(wanted=False))
        except NoAnswerError as error:
            notes.append(f"No transition matrix is shown. {error}")
        else:
            title = f"Transition matrix (origin in rows{', averaged over the sample' if averaged else ''})"
            tables.append((title, as_matrix(problem, probs)))
            notes += unknown_rows(problem, probs)
    for title, make in natural_tables(problem).values():
        try:
            own = make(fit, intervals=Intervals(alpha))
        except NoAnswerError as error:
            notes.append(f"No {title.lower()} are shown. {error}")
        else:
            tables.append((title, own.set_axis([f"{name}[{state}]" for name, state in own.index])))
    if layout.random:
        tables.append(
            (
                f"Standard deviations of the random effects, by {problem.random_column}",
                random_effects_sd(fit, Intervals(alpha)),
            )
        )
        if len(layout.covariance.pairs[0]):
            tables.append(("Correlations of the random effects", random_effects_corr(fit, Intervals(alpha))))
    return tables, notes


def _contents(
    fit: Fit,
    alpha: float,
    title: str | None,
    yname: str | None,
    xname: Sequence[str] | None,
    float_format: str | None = None,
) -> tuple[list[Section], list[str], list[pd.DataFrame]]:
    check_alpha(alpha)
    facts, (tables, notes) = _facts(fit), _tables(fit, alpha, xname)
    if yname is not None:
        facts.insert(0, ["Dep. Variable:", str(yname)])
    sections = [Section(title or f"{fit.problem.name} Results", facts, facts=True)]
    sections += [
        _section(name, table, "from \\ to" if name.startswith("Transition matrix") else "", float_format)
        for name, table in tables
    ]
    return sections, _notes(fit) + notes, [pd.DataFrame(facts), *(table for _, table in tables)]


def summary(
    fit: Fit,
    alpha: float = 0.05,
    title: str | None = None,
    *,
    yname: str | None = None,
    xname: Sequence[str] | None = None,
) -> Summary:
    """What was fitted and to which rows, the coefficients by equation, and the estimates on their natural
    scale."""
    return Summary(*_contents(fit, alpha, title, yname, xname)[:2])


def summary2(
    fit: Fit,
    alpha: float = 0.05,
    title: str | None = None,
    *,
    yname: str | None = None,
    xname: Sequence[str] | None = None,
    float_format: str | None = None,
) -> Summary2:
    """The same as ``summary``, with its ``tables`` as DataFrames."""
    sections, notes, tables = _contents(fit, alpha, title, yname, xname, float_format)
    report = Summary2(sections, notes)
    report.tables = list(tables)
    return report
