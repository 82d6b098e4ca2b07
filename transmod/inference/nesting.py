"""Whether one fit's model lies inside another's, and by how many dimensions that the data can see."""

from dataclasses import dataclass
from functools import singledispatch
from typing import Any

import numpy as np

from transmod.components.predictor_views import View
from transmod.core.fit import Fit
from transmod.core.problem import Problem
from transmod.estimation.anchors import eigen
from transmod.estimation.coordinates import Coordinates
from transmod.estimation.predictors import add_at, gram
from transmod.support.arrays import Array, distinct_rows
from transmod.support.errors import NotNested
from transmod.support.tolerances import COLLINEAR, NEGLIGIBLE

_MOST_ROWS, _THINNED_ROWS = 50_000, 20_000
"""Beyond the first number of distinct rows, about the second is enough to show a rank."""
_SQUARED_ROUNDING = 1e-11
"""The relative error of a cross product of designs."""


@dataclass
class Nesting:
    """How a restricted model sits in a full one."""

    df: int
    """For the coefficients."""
    embedding: Array
    """The full model's ``z`` as a linear function of the restricted model's ``z`` and a final one."""
    directions: Array
    """The full model's directions that change a probability which the restricted fit leaves positive."""
    new_effects: list[str]
    n_covariances: int
    """Further correlations and loadings."""


@singledispatch
def check_same_rows(full: Problem, restricted: Any) -> None:
    """Refuse another model of the same kind whose options make it a likelihood of other data."""


@singledispatch
def check_same_form(full: Problem, restricted: Any) -> None:
    """Raise ``NotNested`` for another model of the same kind whose laws have another form."""


@singledispatch
def first_law_varies(problem: Problem) -> bool:
    """Whether a first law that is taken from the transitions differs by group."""
    return False


def check_comparable(full: Problem, restricted: Problem) -> None:
    """Refuse models that differ in anything but their terms."""
    if type(full) is not type(restricted) or full.response_columns != restricted.response_columns:
        raise ValueError(
            f"The fits are of different outcomes or kinds of model ({full.endog_names!r} and "
            f"{restricted.endog_names!r}), so their likelihoods cannot be compared."
        )
    if {full.states[state] for state in full.space.exact} != {
        restricted.states[state] for state in restricted.space.exact
    }:
        raise ValueError(
            "The fits date different entries, so they are of different data. Give both the same exact=."
        )
    check_same_rows(full, restricted)


def check_same_kind(full: Problem, restricted: Problem) -> None:
    """Refuse models whose laws have different forms."""
    check_comparable(full, restricted)
    check_same_form(full, restricted)
    if full.states != restricted.states or not np.array_equal(
        full.space.permitted, restricted.space.permitted
    ):
        raise NotNested(
            "The fits are not nested: they differ in the order of their states, or in absorbing or forbidden."
        )


def _affine(coordinates: Coordinates, gram: Array) -> Array:
    """Multiply the working coefficients' axis, the last, by the map from ``z`` and a final one."""
    return np.column_stack([coordinates.pull(gram), gram @ coordinates.w(np.zeros(coordinates.size))])


def _grams(
    full: Problem, restricted: Problem, pairs: list[tuple[View, View | None]], positive: bool
) -> tuple[Array, Array, Array]:
    """Cross products of the two models' designs on the cells, in their working coefficients."""
    sizes = full.n_working + 1, restricted.n_working + 1
    own, cross, other = np.zeros((sizes[0],) * 2), np.zeros(sizes), np.zeros((sizes[1],) * 2)
    for view, smaller in pairs:
        if smaller is None:
            left = view.contrasts(None, np.arange(view.n_patterns)) / view.unit
            add_at(
                own,
                view.columns.ravel(),
                view.columns.ravel(),
                gram(view.design, np.einsum("kem,kfm->efm", left, left)),
            )
            continue
        examples, _ = distinct_rows(
            [(view.index, view.n_patterns), (smaller.index, smaller.n_patterns)], len(view.index)
        )
        if len(examples) > _MOST_ROWS:
            # Generic rows show the rank, once the anchors, which span the design, are among them.
            anchored = [
                (np.abs(item.design) == 1).any(axis=0)[item.index[examples]] for item in (view, smaller)
            ]
            firsts = [
                np.unique(item.index[examples][marks], return_index=True)[1]
                for item, marks in zip((view, smaller), anchored, strict=True)
            ]
            keep = np.arange(len(examples)) % (len(examples) // _THINNED_ROWS | 1) == 0
            for marks, first in zip(anchored, firsts, strict=True):
                keep[np.flatnonzero(marks)[first]] = True
            examples = examples[keep]
        patterns, theirs = view.index[examples], smaller.index[examples]
        cells = smaller.cells(theirs, positive)
        left, right = (
            view.contrasts(cells, patterns) / view.unit,
            smaller.contrasts(cells, theirs) / view.unit,
        )
        designs = view.design[:, patterns], smaller.design[:, theirs]
        columns = view.columns.ravel(), smaller.columns.ravel()
        add_at(own, columns[0], columns[0], gram(designs[0], np.einsum("kem,kfm->efm", left, left)))
        add_at(cross, *columns, gram(designs[0], np.einsum("kem,kfm->efm", left, right), designs[1]))
        add_at(other, columns[1], columns[1], gram(designs[1], np.einsum("kem,kfm->efm", right, right)))
    return own[:-1, :-1], cross[:-1, :-1], other[:-1, :-1]


def _range(matrix: Array) -> tuple[Array, Array]:
    sizes, axes = eigen(matrix)
    kept = sizes > _SQUARED_ROUNDING * sizes.max(initial=0) + NEGLIGIBLE
    return sizes[kept], axes[:, kept]


def nest(full: Fit, restricted: Fit) -> Nesting:
    """For fits of the same rows. Raises ``NotNested`` unless the restricted model is a case of the full
    one."""
    large, small = full.problem, restricted.problem
    check_same_kind(large, small)
    views, theirs = large.views(None, large), small.views(restricted.estimate, large)
    if ("initial" in theirs and "initial" not in views and "initial" in small.designs) or (
        "initial" in views and "initial" not in theirs and first_law_varies(small)
    ):
        raise NotNested("The fits are not nested: one's law of the first state is not a case of the other's.")
    pairs = [(view, theirs.get(name)) for name, view in views.items()]
    own, cross, other = _grams(large, small, pairs, positive=False)
    outer, inner = full.coordinates, restricted.coordinates
    # Regress the restricted model's predictors on the full model's. Nothing is left if it is nested.
    gram = outer.pull(outer.pull(own).T)
    moved = _affine(inner, cross)
    norms = _affine(inner, _affine(inner, other).T)
    first = outer.w(np.zeros(outer.size)) + large.by_part(large.centre)
    second = inner.w(np.zeros(inner.size)) + small.by_part(small.centre)
    products = outer.pull(np.column_stack([moved[:, :-1], cross @ second - own @ first]).T).T
    sizes, axes = _range(gram)
    embedding = axes / sizes @ (axes.T @ products)
    left_over = np.diagonal(norms)[:-1] - (products * embedding).sum(axis=0)[:-1]
    total = second @ other @ second - 2 * first @ cross @ second + first @ own @ first
    unmatched = total - products[:, -1] @ embedding[:, -1] > COLLINEAR + _SQUARED_ROUNDING * (
        second @ other @ second + first @ own @ first
    )
    if (left_over > COLLINEAR * (1 + np.diagonal(norms)[:-1])).any() or unmatched:
        raise NotNested(
            "The fits are not nested: the restricted one has terms or values that the other cannot "
            "reproduce, or they are of different data. Call this on the larger fit, or compare their AIC "
            "with tm.compare."
        )
    if restricted.estimate.drift.any():
        own, _, other = _grams(large, small, pairs, positive=True)
        sizes, axes = _range(outer.pull(outer.pull(own).T))
    df = len(sizes) - len(_range(inner.pull(inner.pull(other).T))[0])
    return Nesting(df, embedding, axes, *_new_spreads(large, small))


def _new_spreads(full: Problem, restricted: Problem) -> tuple[list[str], int]:
    ours, theirs = (
        problem.layout.names[len(problem.layout.coefficients) :] for problem in (full, restricted)
    )
    if theirs and (not set(theirs) <= set(ours) or full.random_column != restricted.random_column):
        raise NotNested(
            "The fits are not nested: the restricted one has random effects that the other lacks."
        )
    effects = [name for name in full.layout.random if name not in restricted.layout.random]
    return effects, len(ours) - len(theirs) - len(effects)
