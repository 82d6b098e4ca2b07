"""The equations of an observed chain, and the names of their coefficients."""

from dataclasses import replace
from itertools import pairwise

import numpy as np

from transmod.components.layout import Part, prefixed
from transmod.components.states import as_list
from transmod.data.formula import parse
from transmod.observed.structure import ObservedStructure
from transmod.support.checks import nearest


def observed_parts(structure: ObservedStructure) -> list[Part]:
    labels, design = structure.space.labels, structure.designs["transition"]
    if structure.is_ordinal:
        parts = [_ordinal_part(structure)]
    else:
        named = [f"to[{label}]" for label in labels[-structure.link.n_predictors :]]
        parts = [Part.build("transition", design, named if len(named) > 1 else [""])]
    if "initial" in structure.designs:
        names = [
            f"initial[{structure.space.history_name(history)}]"
            for history in np.flatnonzero(structure.space.possible)[1:]
        ]
        parts.append(replace(Part.build("initial", structure.designs["initial"], names), loaded=True))
    return parts


def _ordinal_part(structure: ObservedStructure) -> Part:
    labels, design = structure.space.labels, structure.designs["transition"]
    terms = {frozenset(term): ":".join(term) for term in design.formula.terms}
    varying = set()
    for text in as_list(structure.options["nonproportional"]):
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
