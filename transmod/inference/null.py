"""The model without covariates and lags, which statsmodels' ``llnull`` and its kin refer to."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any

from transmod.components.states import as_list
from transmod.data.formula import Formula, parse

if TYPE_CHECKING:
    from transmod.models.base import PanelModel
    from transmod.models.results import PanelResults


def n_null_params(model: "PanelModel") -> int:
    """Its intercepts, and the spreads of the random effects, which it keeps."""
    layout, kept = model.layout, set(model.layout.coefficients)
    count = len(layout.names) - len(layout.coefficients)
    for part in layout.parts.values():
        intercepts = [name for name, owner in layout.terms.items() if owner == (part.name, "Intercept")]
        has_intercept = () in part.design.formula.terms
        count += (
            len(intercepts) if has_intercept else sum(bool(kept.intersection(row)) for row in part.labels)
        )
    return count


def _intercept_only(text: Any) -> Any:
    if not isinstance(text, str) or "~" not in text:
        return text
    formula: Formula = parse(text)
    return str(replace(formula, terms=((),)))


def null_llf(results: "PanelResults") -> float:
    """On the same rows, with the same states, permitted moves, offsets and random effects."""
    model: Any = results.model
    options = {"initial": _intercept_only(model.options["initial"])}
    if model.is_hidden:
        families = [item.family.with_intercepts_only() for item in model.responses]
        formula: Any = list(map(_intercept_only, as_list(model.formula)))
        options |= {"transition": _intercept_only(model.options["transition"]), "family": families}
    else:
        formula = _intercept_only(model.formula)
        options |= {"hold_back": model.space.depth, "gaps": model.gaps, "nonproportional": None}
    null = model.respecified(formula, **options)
    usable = {name: model.sample.panel.position[marks] for name, marks in model.sample.usable.items()}
    null = null.respecified(only=usable, **({"restart": True} if model.is_hidden else {}))
    return float(null.fit(n_quad=results.settings["n_quad"], cov_type="nonrobust", progress=False).llf)
