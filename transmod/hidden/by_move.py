"""Terms that only some moves of a hidden chain have."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from transmod.core.spec import right_hand_side
from transmod.data.formula import Formula


def move_formulas(option: Any) -> dict[tuple[Any, Any], Formula]:
    """The option ``by_move``, parsed."""
    option = {} if option is None else option
    if not isinstance(option, Mapping) or not all(isinstance(key, tuple) and len(key) == 2 for key in option):
        raise ValueError("by_move takes a formula for each of some moves, such as {(0, 1): '~ age'}.")
    formulas = {move: right_hand_side("by_move", text) for move, text in option.items()}
    if any(formula.random or formula.offsets for formula in formulas.values()):
        raise ValueError("by_move takes no random effects or offsets. Put them in transition=.")
    return formulas


def joined(common: Formula, own: Mapping[tuple[Any, Any], Formula]) -> Formula:
    """One formula with the terms of every move, which all equations share a design for."""
    terms = {frozenset(term): term for term in common.terms}
    for formula in own.values():
        for term in filter(None, formula.terms):
            terms.setdefault(frozenset(term), term)
    for move, formula in own.items():
        has = {frozenset(term) for term in (*common.terms, *formula.terms)}
        # patsy codes an interaction by which of its margins are in the formula.
        for margin in (margin for margin in terms.keys() - has if any(margin < term for term in has)):
            raise ValueError(
                f"The move {move!r} has an interaction of {':'.join(terms[margin])}, which only another move "
                "has. Add that term to this move too."
            )
    for margin in terms.keys() - set(map(frozenset, common.terms)):
        if any(margin < frozenset(term) for term in common.terms):
            raise ValueError(
                f"transition= has an interaction of {':'.join(terms[margin])}, so give that term there too, "
                "and not in by_move."
            )
    return replace(common, terms=tuple(terms.values()))
