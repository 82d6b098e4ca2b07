"""The emission parameters on their natural scale."""

from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from transmod.components.responses import Response
from transmod.core.fit import Fit
from transmod.families.circular import wrap
from transmod.hidden.problem import HiddenProblem, hidden_problem
from transmod.quantities import scenarios
from transmod.quantities.chains import crossed
from transmod.quantities.effects import NaturalTable, natural_tables
from transmod.quantities.scenarios import At, Population, answer_at
from transmod.quantities.table import Table
from transmod.quantities.uncertainty import Answer, Intervals, OfParams, kept_table
from transmod.support.arrays import Array

_RANGES = {
    "identity": (-np.inf, np.inf),
    "log": (0, np.inf),
    "softplus": (0, np.inf),
    "logit": (0, 1),
    "atanh": (-1, 1),
}


def natural_parameters(
    fit: Fit, response: Response, values: Any, n_rows: int, nodes: Array | None
) -> OfParams:
    """A response's (parameter, state, node, row) natural parameters at given covariates."""
    problem = fit.problem
    rows = {name: design.evaluate(values, n_rows) for name, design in response.designs.items()}
    matrices = {name: problem.determined(name, found.matrix)[:, found.index] for name, found in rows.items()}
    group = np.zeros(n_rows, dtype=int)

    def of_params(params: Array) -> Array:
        eta = [problem.layout.eta(name, matrix, params, nodes, group) for name, matrix in matrices.items()]
        return np.array(np.broadcast_arrays(*response.family.natural(eta)))

    return of_params


def _reported(response: Response) -> dict[str, str]:
    """The rows of a response in the table, each with the link that gives its range."""
    links = dict(zip(response.designs, response.family.parameters.values(), strict=True))
    return links | dict.fromkeys(response.derived_probs, "logit")


def emission_params(fit: Fit, at: Any = None, *, contrast: Any = None, intervals: Intervals) -> Table:
    """Each emission parameter on its natural scale, indexed by ``parameter`` (such as ``"x.mean"``) and
    ``state``."""
    problem = hidden_problem(fit)
    links = [link for response in problem.responses for link in _reported(response).values()]
    low, high = np.repeat(
        np.array([_RANGES[link] for link in links], dtype=float), problem.k_states, axis=0
    ).T
    if (
        at is None
        and contrast is None
        and (kept := kept_table(fit, "emission_params", intervals, low, high)) is not None
    ):
        return kept

    def of_response(response: Response, one: At) -> tuple[Array, OfParams]:
        names = list(response.designs)
        rows = scenarios.population(problem, scenarios.covariates(problem, names), one, response.name)
        nodes, weights = scenarios.prior_nodes(problem, names)

        def prepare(some: Population) -> OfParams:
            natural = natural_parameters(fit, response, some.values, len(some), nodes)

            def of_params(params: Array) -> Array:
                found = natural(params)
                if response.derived_probs:
                    found = np.concatenate([found, response.family.category_probs(*found)])
                return np.moveaxis(found.reshape(-1, *found.shape[2:]), 0, -1)

            return of_params

        value, function = scenarios.average(
            fit, rows, weights, prepare, len(_reported(response)) * problem.k_states
        )
        # A replicate's angles stay beside those of the fit that it repeats, even across pi.
        if response.family.circular and not fit.record.get("aligned"):
            value[: problem.k_states] = wrap(value[: problem.k_states])
        return value, function

    def question(one: At) -> Answer:
        values, functions = zip(*(of_response(response, one) for response in problem.responses), strict=True)
        names = pd.Index(
            [name for response in problem.responses for name in _reported(response)], name="parameter"
        )
        is_angle = [
            response.family.circular and number == 0
            for response in problem.responses
            for number in range(len(_reported(response)))
        ]
        return Answer(
            crossed(names, pd.Index(problem.states, name="state")),
            np.concatenate(values),
            lambda params: np.concatenate([function(params) for function in functions]),
            low,
            high,
            is_angle=np.repeat(is_angle, problem.k_states),
        )

    return answer_at(fit, question, at, contrast, intervals)


@natural_tables.register
def _natural_tables(problem: HiddenProblem) -> dict[str, NaturalTable]:
    return {
        "emission_params": NaturalTable(
            "Emission parameters", partial(emission_params, at=None, contrast=None)
        )
    }
