"""The variants of an observed chain that tests compare, and which pairs can be compared."""

from dataclasses import replace
from typing import Any

import numpy as np

from transmod.components.states import as_list
from transmod.core.variants import respecified
from transmod.data.formula import Formula, Term, parse, quote
from transmod.inference.common_rows import on_same_history
from transmod.inference.nesting import check_same_form, check_same_rows
from transmod.inference.null import intercept_only, without_covariates
from transmod.inference.order import (
    filtered,
    of_order,
    transition_formula,
    variables_in,
    with_terms,
    with_transitions,
)
from transmod.observed.problem import ObservedProblem
from transmod.support.checks import check_limit
from transmod.support.errors import NotNested


@check_same_rows.register
def _check_same_rows(full: ObservedProblem, restricted: ObservedProblem) -> None:
    if set(full.states) != set(restricted.states):
        raise ValueError(
            f"The fits are of different data: their states are {full.states} and {restricted.states}."
        )
    if (
        full.gaps != restricted.gaps
        and not (full.layout.random and not restricted.layout.random)
        and (len(full.rows.summed) or len(restricted.rows.summed))
    ):
        raise ValueError(
            "One fit sums over gaps and the other drops them, so they are of different data. Give both the "
            "same gaps=."
        )
    if (full.initial == "conditional") != (restricted.initial == "conditional"):
        raise ValueError(
            "Only one of the fits models the first states, so they are of different data. Give both the "
            "same initial=."
        )


@check_same_form.register
def _check_same_form(full: ObservedProblem, restricted: ObservedProblem) -> None:
    differ_in_family = full.is_ordinal != restricted.is_ordinal and len(full.space) > 2
    if full.options["link"] != restricted.options["link"] or differ_in_family:
        raise NotNested("The fits are not nested: they have different families or links. Compare their AIC.")


def with_first_states(problem: ObservedProblem, formula: str) -> str:
    """With random effects a fit must condition on every held-back outcome, or a deeper lag would stand in for
    it."""
    parsed, term = parse(formula), (f"first({quote(problem.outcome)})",)
    conditioned = any(
        item.kind == "first" and item.column == problem.outcome
        for item in problem.designs["transition"].variables
    )
    return (
        formula
        if conditioned or problem.initial != "conditional"
        else str(replace(parsed, terms=(*parsed.terms, term)))
    )


@on_same_history.register
def _on_same_history(first: ObservedProblem, problems: list[Any]) -> list[Any]:
    """Give observed chains one depth of history and one way with gaps."""
    depth = max(problem.space.depth for problem in problems)
    gaps = "sum" if any(problem.rows.has_gaps for problem in problems) else "drop"
    adjust = (
        any(problem.layout.random for problem in problems)
        and len({problem.space.depth for problem in problems}) > 1
    )
    adjust &= max(problem.order for problem in problems) > 1 or any(
        "first(" in problem.formula for problem in problems
    )
    return [
        problem
        if problem.space.depth == depth
        and not adjust
        and (
            problem.gaps == gaps
            or (
                np.array_equal(problem.sample.modelled, first.sample.modelled)
                and gaps == "drop"
                and all(item.sample.panel is item.panel for item in problems)
            )
        )
        else respecified(
            problem,
            with_first_states(problem, problem.formula) if adjust else None,
            hold_back=depth,
            gaps=gaps,
        )
        for problem in problems
    ]


def _with_formula(problem: ObservedProblem, formula: Formula, **options: Any) -> ObservedProblem:
    present = {frozenset(term) for term in formula.terms}
    varying = [
        ":".join(term)
        for text in as_list(problem.options["nonproportional"])
        for term in parse(text).terms
        if term and frozenset(term) in present
    ]
    return respecified(
        problem, str(formula), nonproportional=varying or None, initial=problem.initial, **options
    )


@transition_formula.register
def _transition_formula(problem: ObservedProblem) -> Formula:
    return parse(str(problem.formula))


@with_transitions.register
def _with_transitions(problem: ObservedProblem, formula: Formula) -> ObservedProblem:
    return _with_formula(problem, formula, hold_back=problem.space.depth, gaps=problem.gaps)


@of_order.register
def _of_order(problem: ObservedProblem, order: int, depth: int, saturated: bool) -> ObservedProblem:
    def deepest(term: Term) -> int:
        return max((item.steps for item in variables_in(problem, term) if item in problem.lags), default=0)

    text = str(problem.formula)
    formula = parse(with_first_states(problem, text) if problem.layout.random else text)
    formula = filtered(formula, lambda term: deepest(term) <= order)
    if order == 0:
        formula = with_terms(replace(formula, terms=((),)), list(formula.terms))
    holders = [term for term in formula.terms if problem.order and deepest(term) == problem.order]
    for lag in range(problem.order + 1, order + 1):
        new = f"lag({quote(problem.outcome)}, {lag})"
        margins = (
            [tuple(code for code in term if deepest((code,)) == 0) for term in holders]
            if lag == problem.order + 1
            else []
        )
        holders = (
            [
                (*term, new)
                for term in dict.fromkeys(
                    [(), *margins, *holders, *(term[:-1] for term in holders if lag > problem.order + 1)]
                )
            ]
            if saturated
            else [(new,)]
        )
        check_limit(
            "parameters", len(problem.space) ** lag * saturated, "Lower max_order, or give saturated=False."
        )
        formula = with_terms(formula, holders)
    return _with_formula(
        problem, formula, hold_back=depth, gaps=problem.gaps, **({"reference": "first"} if order == 0 else {})
    )


@without_covariates.register
def _without_covariates(problem: ObservedProblem) -> ObservedProblem:
    return respecified(
        problem,
        intercept_only(problem.formula),
        initial=intercept_only(problem.options["initial"]),
        hold_back=problem.space.depth,
        gaps=problem.gaps,
        nonproportional=None,
    )
