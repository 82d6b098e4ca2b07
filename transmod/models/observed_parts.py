"""The equations of an observed chain, and which of their coefficients change a probability."""

from dataclasses import replace
from itertools import pairwise
from typing import TYPE_CHECKING

import numpy as np

from transmod.arrays import Array
from transmod.checks import nearest
from transmod.components.layout import Layout, Part, prefixed
from transmod.components.states import as_list
from transmod.data.formula import parse
from transmod.estimation.basis import eigen, independent_columns
from transmod.estimation.predictors import Predictors

if TYPE_CHECKING:
    from transmod.models.markov_logit import MarkovLogit


def parts(model: "MarkovLogit") -> list[Part]:
    labels, design = model.space.labels, model.designs["transition"]
    if model.is_ordinal:
        parts = [_ordinal_part(model)]
    else:
        named = [f"to[{label}]" for label in labels[-model.link.n_predictors :]]
        parts = [Part.build("transition", design, named if len(named) > 1 else [""])]
    if "initial" in model.designs:
        names = [
            f"initial[{model.space.history_name(history)}]"
            for history in np.flatnonzero(model.space.possible)[1:]
        ]
        parts.append(replace(Part.build("initial", model.designs["initial"], names), loaded=True))
    return parts


def _ordinal_part(model: "MarkovLogit") -> Part:
    labels, design = model.space.labels, model.designs["transition"]
    terms = {frozenset(term): ":".join(term) for term in design.formula.terms}
    varying = set()
    for text in as_list(model.options["nonproportional"]):
        for term in filter(None, parse(text).terms):
            if frozenset(term) not in terms:
                raise ValueError(
                    f"nonproportional names {':'.join(term)!r}, which is not a term. "
                    f"{nearest(':'.join(term), terms.values())}"
                )
            varying.add(terms[frozenset(term)])

    def label(cut: str, column: str, term: str, is_random: bool) -> str:
        if term == "Intercept" and not is_random:
            return cut
        return prefixed(cut, column) if term in varying and not is_random else column

    part = Part.build("transition", design, [f"cut[{a}|{b}]" for a, b in pairwise(labels)], label)
    part.signs[1:] = -1
    return part


def information(model: "MarkovLogit") -> Array | None:
    """A matrix whose null space is the working coefficients that change no probability, if there are any."""
    if not model.link.restricted and model.options["reference"] == "first":
        return None
    origin = model.rows.origin
    contrasts = model.link.contrasts(model.link.permitted, np.arange(len(model.space)))
    weights = np.einsum("keo,kfo->efo", contrasts, contrasts)[:, :, origin]
    information = np.diag(model.by_part(lambda part: float(part != "transition")))
    Predictors(model.bases["transition"].rows, model.columns["transition"]).add_curvature(
        weights, information
    )
    return information


def effective(model: "MarkovLogit", names: list[str]) -> list[str]:
    if model.cell_information is None:
        return names
    matrix = Layout(model.parts, names, False).working_map(model.bases)[0]
    sizes, axes = eigen(model.cell_information)
    return [
        names[i]
        for i in independent_columns(axes[:, sizes > 1e-9].T @ matrix, np.linalg.norm(matrix, axis=0))
    ]
