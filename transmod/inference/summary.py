"""What a summary says."""

import warnings
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from transmod.checks import LIMITS
from transmod.report import Section, Summary, Summary2

if TYPE_CHECKING:
    from transmod.models.results import PanelResults

_MOST_HISTORIES = 64


def _number(value: float, decimals: int = 4) -> str:
    if value == 0 or not np.isfinite(value):
        return f"{value:.0f}".replace("-0", "0")
    return f"{value:.{decimals}f}" if 10.0 ** (1 - decimals) <= abs(value) < 1e7 else f"{value:.3e}"


def _section(title: str, table: pd.DataFrame, corner: str = "") -> Section:
    rows = [[corner, *map(str, table.columns)]]
    for label, values in zip(table.index, table.to_numpy(), strict=True):
        cells = [
            f"{value:.3f}" if name in ("z", "P>|z|") else _number(value)
            for name, value in zip(table.columns, values, strict=True)
        ]
        rows.append([", ".join(map(str, label)) if isinstance(label, tuple) else str(label), *cells])
    return Section(title, rows)


def _facts(results: "PanelResults") -> list[list[str]]:
    model, record, details = results.model, results.record, results.estimate.details
    facts = dict(model.description())
    facts["Groups"] = f"{results.n_groups:,}" + (
        f" ({model.options['groups']})" if model.options["groups"] else ""
    )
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
        reached = (
            f"; {details['n_reached']} of {details['n_starts']} starts reached the maximum"
            if "n_starts" in details
            else ""
        )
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
    if cells := empty_cells(results):
        notes.append(f"Empty cells, with probability 0: {_listed(cells)}.")
    if infinite := list(params.index[np.isinf(params)]):
        notes.append(
            f"On the boundary, so infinite and with no error: {_listed(infinite)}. The other errors hold "
            "them fixed."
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


def _tables(results: "PanelResults", alpha: float) -> tuple[list[tuple[str, pd.DataFrame]], list[str]]:
    model, layout = results.model, results.model.layout
    limits = results.conf_int(alpha).set_axis([f"[{alpha / 2:g}", f"{1 - alpha / 2:g}]"], axis=1)
    table = pd.DataFrame(
        {
            "coef": results.params,
            "std err": results.bse,
            "z": results.tvalues,
            "P>|z|": results.pvalues,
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
    tables, notes = [(str(title), rows) for title, rows in table.groupby(kinds, sort=False)], []
    if has_matrix(model):
        averaged = (
            len(model.designs["transition"].variables) > len(model.lags)
            or model.designs["transition"].formula.random
        )
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            try:
                tables.append(
                    (
                        "Transition matrix (origin in "
                        f"rows{', averaged over the sample' if averaged else ''})",
                        results.transition_matrix(),
                    )
                )
            except ValueError as error:
                notes.append(f"No transition matrix is shown. {error}")
        notes += [str(warning.message) for warning in caught]
    options = {} if alpha == 0.05 or not model.has_data else {"alpha": alpha}
    if model.is_hidden:
        emissions = results.emission_params(**options)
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
    results: "PanelResults", alpha: float, title: str | None
) -> tuple[list[Section], list[str], list[pd.DataFrame]]:
    facts, (tables, notes) = _facts(results), _tables(results, alpha)
    sections = [Section(title or f"{type(results.model).__name__} Results", facts, facts=True)]
    sections += [
        _section(name, table, "from \\ to" if name.startswith("Transition matrix") else "")
        for name, table in tables
    ]
    return sections, _notes(results) + notes, [pd.DataFrame(facts), *(table for _, table in tables)]


def summary(results: "PanelResults", alpha: float = 0.05, title: str | None = None) -> Summary:
    """What was fitted and to which rows, the coefficients by equation, and the estimates on their natural
    scale.

    It prints as text, and has ``as_html``, ``as_latex`` and ``as_csv``.
    """
    return Summary(*_contents(results, alpha, title)[:2])


def summary2(results: "PanelResults", alpha: float = 0.05, title: str | None = None) -> Summary2:
    """The same as ``summary``, with its ``tables`` as DataFrames."""
    sections, notes, tables = _contents(results, alpha, title)
    report = Summary2(sections, notes)
    report.tables = list(tables)
    return report
