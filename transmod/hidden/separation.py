"""Covariates that decide a hidden move outright, which a converged fit can hide."""

import numpy as np

from transmod.core.fitting import separation_note
from transmod.estimation.estimate import FAR, Estimate
from transmod.hidden.problem import HiddenProblem

_STEEP = 10.0
"""This many logits for one standard deviation of a covariate is a step."""


def _step_functions(problem: HiddenProblem, estimate: Estimate) -> list[str]:
    """The transitions' slopes that are too steep for the data to bound, on moves that do occur."""
    part, matrix = problem.layout.parts["transition"], problem.sample.designs["transition"].matrix
    found = []
    for name, column in part.labelled("fixed").items():
        if name in problem.layout.terms and matrix.shape[1] > len(matrix):
            number = problem.layout.names.index(name)
            slope, spread = abs(estimate.point[number]), matrix[column].std()
            unbounded = estimate.flat[number].any() or slope < 2 * np.linalg.norm(estimate.root[number])
            if slope * spread > _STEEP and unbounded and len(np.unique(matrix[column])) > 2:
                equation = next(row for row, labels in enumerate(part.labels) if name in labels)
                eta = problem.layout.eta("transition", matrix, estimate.point, None, np.zeros(1, dtype=int))[
                    equation
                ]
                if eta.min() < -FAR and eta.max() > -FAR / 2:
                    found.append(name)
    return found


@separation_note.register
def _separation_note(problem: HiddenProblem, estimate: Estimate) -> str | None:
    if not (names := _step_functions(problem, estimate)):
        return None
    return (
        f"{', '.join(names)} separates the hidden moves, so their probability is a step function of it "
        "and its errors mean nothing. The states can absorb such a step by chance: drop the term, or "
        "use fewer states."
    )
