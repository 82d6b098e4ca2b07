"""The variants of a hidden chain that tests compare, and which pairs can be compared."""

import numpy as np

from transmod.components.states import as_list
from transmod.core.variants import respecified
from transmod.data.formula import Formula, parse
from transmod.hidden.by_move import move_formulas
from transmod.hidden.problem import HiddenProblem
from transmod.inference.nesting import check_same_form, check_same_rows, first_law_varies
from transmod.inference.null import intercept_only, without_covariates
from transmod.inference.order import (
    default_periods,
    of_order,
    orders_to_test,
    transition_formula,
    variables_in,
    with_transitions,
)
from transmod.support.errors import NotNested


@check_same_rows.register
def _check_same_rows(full: HiddenProblem, restricted: HiddenProblem) -> None:
    if [item.codes for item in full.responses] != [item.codes for item in restricted.responses]:
        raise ValueError("The fits are of different outcomes, so their likelihoods cannot be compared.")


@check_same_form.register
def _check_same_form(full: HiddenProblem, restricted: HiddenProblem) -> None:
    if full.k_states != restricted.k_states:
        raise NotNested(
            "The fits have different numbers of states, for which the chi-squared law fails. Use "
            "test_states()."
        )
    if not np.array_equal(np.asarray(full.given_first), np.asarray(restricted.given_first)):
        raise NotNested("The fits do not fix the same law of the first state. Give both the same initial=.")
    for one, other in zip(full.responses, restricted.responses, strict=True):
        if type(one.family) is not type(other.family) or one.family.form() != other.family.form():
            raise NotNested(
                f"The fits are not nested: they give {one.name!r} different families, masks or bounds. "
                "Compare their AIC."
            )
    if full.order < restricted.order:
        raise NotNested(
            "The fits are not nested: the restricted one has the higher order. Call this on the larger fit."
        )


@first_law_varies.register
def _first_law_varies(problem: HiddenProblem) -> bool:
    return bool(problem.sample.designs["transition"].matrix.shape[1] > 1)


@orders_to_test.register
def _orders_to_test(problem: HiddenProblem, max_order: int | None) -> range:
    top = min(problem.order + 1, 2) if max_order is None else max_order
    if top > 2:
        raise ValueError("A hidden chain has order 0, 1 or 2, so max_order is at most 2.")
    # A mixture has no moves to forbid or to give terms, and its first state is like any other.
    has_moves = problem.link.restricted or problem.options["by_move"] or problem.given_first is not None
    lowest = 1 if has_moves else 0
    return range(lowest, top + 1)


@of_order.register
def _of_order(problem: HiddenProblem, order: int, depth: int, saturated: bool) -> HiddenProblem:
    design = problem.designs["transition"]
    varies = bool(design.variables or design.formula.random)
    # A mixture that varies by row is nested only if its first rows keep a law of their own.
    own_start = order == 0 and varies and problem.options["initial"] in ("estimated", "conditional")
    initial = "~ 1" if own_start else problem.options["initial"]
    return respecified(problem, order=order, first_order_effects=True, initial=initial)


@transition_formula.register
def _transition_formula(problem: HiddenProblem) -> Formula:
    own = (term for formula in move_formulas(problem.options["by_move"]).values() for term in formula.terms)
    if any(item.column == problem.options["time"] for term in own for item in variables_in(problem, term)):
        raise ValueError("by_move has a term in time. Fit the model without it, and use compare_lr_test().")
    return parse(problem.options["transition"])


@with_transitions.register
def _with_transitions(problem: HiddenProblem, formula: Formula) -> HiddenProblem:
    return respecified(problem, transition=str(formula))


@default_periods.register
def _default_periods(problem: HiddenProblem) -> tuple[int, int]:
    """Fewer than for an observed chain, since a hidden move says less."""
    return 12, 4


@without_covariates.register
def _without_covariates(problem: HiddenProblem) -> HiddenProblem:
    return respecified(
        problem,
        [intercept_only(text) for text in as_list(problem.formula)],
        initial=intercept_only(problem.options["initial"]),
        transition=intercept_only(problem.options["transition"]),
        by_move=None,
        family=[item.family.with_intercepts_only() for item in problem.responses],
    )
