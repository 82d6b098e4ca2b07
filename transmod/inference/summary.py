"""What a summary says."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from transmod.checks import LIMITS
from transmod.data.clock import describe_step
from transmod.errors import NoAnswerError
from transmod.inference import quantities
from transmod.inference.uncertainty import Intervals, check_alpha
from transmod.report import Section, Summary, Summary2

if TYPE_CHECKING:
    from transmod.models.results import PanelResults

_MOST_HISTORIES = 64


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


def _facts(results: "PanelResults") -> list[list[str]]:
    model, record, details = results.model, results.record, results.estimate.details
    facts = dict(model.description())
    facts["Groups"] = f"{results.n_groups:,}" + (
        f" ({model.options['groups']})" if model.options["groups"] else ""
    )
    if model.options["time"] is not None:
        inferred = ", inferred" if model.options["step"] is None else ""
        facts["Step"] = f"{describe_step(model.learned['clock'])} ({model.options['time']}{inferred})"
    if moving := [
        f"{name}: {course.describe()}" for name, course in model.courses.items() if course.kind != "constant"
    ]:
        facts["Over time"] = _listed(moving, 6)
    facts["No. Observations"] = f"{results.nobs:,}"
    unused = sum(record["unused"].values())
    reasons = ", ".join(f"{count:,} {reason}" for reason, count in record["unused"].items())
    facts["Unused rows"] = f"{unused:,} of {record['n_rows']:,}" + (f": {reasons}" if unused else "")
    for option in ("freq_weights", "sampling_weights"):
        if model.options[option] is not None:
            facts["Frequency weights" if option == "freq_weights" else "Sampling weights"] = str(
                model.options[option]
            )
    weighted = model.options["sampling_weights"] is not None
    facts["Pseudo-log-likelihood" if weighted else "Log-Likelihood"] = (
        f"{results.llf:.3f} ({results.k_params} parameters)"
    )
    if not weighted:
        facts["AIC, BIC"] = f"{results.aic:.2f}, {results.bic:.2f}"
    if "integration" in details:
        error = (
            f", estimated error {details['integration_error']:.1g}" if "integration_error" in details else ""
        )
        facts["Integration"] = details["integration"] + error
    if details.get("fixed"):
        facts["Estimation"] = "none: the parameters were fixed"
    else:
        cluster = (
            (results.settings["cov_kwds"] or {}).get("groups")
            or model.random_column
            or model.options["groups"]
        )
        facts["Covariance Type"] = results.cov_type + (
            f" ({cluster})" if results.cov_type == "cluster" else ""
        )
        if record["n_clusters"] is not None:
            facts["Covariance Type"] += f", {record['n_clusters']:,} clusters"
        reached = (
            f"; {details['n_reached']} of {details['n_starts']} starts reached the maximum"
            if "n_starts" in details
            else ""
        )
        reached += f", {details['n_collapsed']} collapsed" if details.get("n_collapsed") else ""
        facts["Converged"] = f"{results.converged}{reached}"
    return [[f"{name}:", value] for name, value in facts.items()]


def _listed(names: list[str], most: int = 30) -> str:
    return "; ".join(names[:most]) + (f"; and {len(names) - most:,} more" if len(names) > most else "")


def empty_cells(results: "PanelResults") -> list[str]:
    """The permitted moves whose fitted probability is zero, for all covariate values or for some."""
    if not results.model.has_data:
        return list(results.record["empty_cells"])
    if not results.estimate.drift.any():
        return []
    with np.errstate(all="ignore"):
        return results.model.empty_cells(results.estimate)


def _notes(results: "PanelResults") -> list[str]:
    params, notes = results.params, list(results.record["notes"])
    notes += [results.estimate.details["note"]] if "note" in results.estimate.details else []
    if cells := empty_cells(results):
        notes.append(f"Empty cells, with probability 0: {_listed(cells)}.")
    if infinite := list(params.index[np.isinf(params)]):
        notes.append(
            f"On the boundary, so infinite and with no error: {_listed(infinite)}. Intervals reach to their "
            "profile-likelihood limits."
        )
    if undetermined := list(params.index[params.isna()]):
        notes.append(f"Not determined by the data: {_listed(undetermined)}.")
    if omitted := results.model.learned["omitted"]:
        notes.append(f"Omitted, as aliased or affecting no permitted move: {_listed(omitted)}.")
    if results.record["constraints"] is not None:
        notes.append(f"Fitted under {len(results.record['constraints'][1])} linear constraints.")
    if results.settings["penalty"]:
        notes.append("Firth's penalised estimates. The log-likelihood is without the penalty.")
    if not results.converged:
        notes.append("The fit did not converge, so these estimates and errors are not to be trusted.")
    return notes


def has_matrix(model: Any) -> bool:
    """Whether the transition matrix is small enough to print."""
    return bool(
        len(model.space) ** model.space.depth <= min(_MOST_HISTORIES, LIMITS["histories"])
        or model.space.depth <= 1
    )


def _tables(
    results: "PanelResults", alpha: float, xname: Sequence[str] | None
) -> tuple[list[tuple[str, pd.DataFrame]], list[str]]:
    model, layout = results.model, results.model.layout
    limits = results.conf_int(alpha).set_axis([f"[{alpha / 2:g}", f"{1 - alpha / 2:g}]"], axis=1)
    ratio = "t" if results.use_t else "z"
    table = pd.DataFrame(
        {
            "coef": results.params,
            "std err": results.bse,
            ratio: results.tvalues,
            f"P>|{ratio}|": results.pvalues,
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
    if has_matrix(model):
        averaged = (
            len(model.designs["transition"].variables) > len(model.lags)
            or model.designs["transition"].formula.random
        )
        try:
            probs = quantities.matrix_table(results, None, None, Intervals(wanted=False))
        except NoAnswerError as error:
            notes.append(f"No transition matrix is shown. {error}")
        else:
            title = f"Transition matrix (origin in rows{', averaged over the sample' if averaged else ''})"
            tables.append((title, quantities.as_matrix(model, probs)))
            notes += quantities.unknown_rows(model, probs)
    if model.is_hidden:
        try:
            emissions = results.emission_params(alpha=alpha)
        except NoAnswerError as error:
            notes.append(f"No emission parameters are shown. {error}")
        else:
            tables.append(
                (
                    "Emission parameters",
                    emissions.set_axis([f"{name}[{state}]" for name, state in emissions.index]),
                )
            )
    if layout.random:
        tables.append(
            (
                f"Standard deviations of the random effects, by {model.random_column}",
                results.random_effects_sd(alpha=alpha),
            )
        )
        if len(layout.covariance.pairs[0]):
            tables.append(("Correlations of the random effects", results.random_effects_corr(alpha=alpha)))
    return tables, notes


def _contents(
    results: "PanelResults",
    alpha: float,
    title: str | None,
    yname: str | None,
    xname: Sequence[str] | None,
    float_format: str | None = None,
) -> tuple[list[Section], list[str], list[pd.DataFrame]]:
    check_alpha(alpha)
    facts, (tables, notes) = _facts(results), _tables(results, alpha, xname)
    if yname is not None:
        facts.insert(0, ["Dep. Variable:", str(yname)])
    sections = [Section(title or f"{type(results.model).__name__} Results", facts, facts=True)]
    sections += [
        _section(name, table, "from \\ to" if name.startswith("Transition matrix") else "", float_format)
        for name, table in tables
    ]
    return sections, _notes(results) + notes, [pd.DataFrame(facts), *(table for _, table in tables)]


def summary(
    results: "PanelResults",
    alpha: float = 0.05,
    title: str | None = None,
    *,
    yname: str | None = None,
    xname: Sequence[str] | None = None,
) -> Summary:
    """What was fitted and to which rows, the coefficients by equation, and the estimates on their natural
    scale.

    It prints as text, and has ``as_html``, ``as_latex`` and ``as_csv``. ``yname`` names the outcome, and
    ``xname`` the parameters.
    """
    return Summary(*_contents(results, alpha, title, yname, xname)[:2])


def summary2(
    results: "PanelResults",
    alpha: float = 0.05,
    title: str | None = None,
    *,
    yname: str | None = None,
    xname: Sequence[str] | None = None,
    float_format: str | None = None,
) -> Summary2:
    """The same as ``summary``, with its ``tables`` as DataFrames. ``float_format`` is such as ``"%.2f"``."""
    sections, notes, tables = _contents(results, alpha, title, yname, xname, float_format)
    report = Summary2(sections, notes)
    report.tables = list(tables)
    return report
