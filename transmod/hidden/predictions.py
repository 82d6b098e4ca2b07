"""One-step predictions and residuals of a hidden chain's responses."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from transmod.components.responses import Response
from transmod.core.fit import Fit
from transmod.core.variants import on_data
from transmod.estimation.estimate import Estimate
from transmod.estimation.tracks import Emission
from transmod.families.circular import wrap
from transmod.hidden.problem import HiddenProblem, hidden_problem
from transmod.quantities import filtering
from transmod.quantities.filtering import Pass
from transmod.quantities.predictions import bounded_predictions, normal_scores, predicted, predicted_columns
from transmod.quantities.uncertainty import Answer
from transmod.support.arrays import Array


def prediction_columns(response: Response) -> list[str]:
    """One column for a response's mean, or one for each of its categories."""
    if response.family.nominal:
        return list(response.designs)
    return response.derived_probs or response.names


def _natural(found: Pass, emission: Emission) -> list[Array]:
    return emission.family.natural(emission.eta(found.w, found.shift, found.tracks.row_group))


def showing(problem: HiddenProblem, response: Response, found: Pass) -> Array:
    """The (state, node, row) probabilities given that the response exists. NaN if it cannot."""
    silent = problem.silent(response)
    if not silent.any():
        return found.joint
    joint = found.joint * ~silent[:, None, None]
    return np.asarray(joint / joint.sum(axis=(0, 1)))


def _mixed(joint: Array, values: Array) -> Array:
    """Average (..., state, node, row) values, giving (..., row)."""
    return np.asarray((joint * values).sum(axis=(-3, -2)))


def centres(problem: HiddenProblem, response: Response) -> Array:
    return np.array([problem.centre(name) for name in response.located])


def _blank_unknown(problem: HiddenProblem, values: Array, marks: list[Array], widths: list[int]) -> Array:
    """NaN for each response's columns outside its marked steps."""
    known = np.zeros(values.shape, dtype=bool)
    known[problem.rows.rows] = np.repeat(np.transpose(marks), widths, axis=1)
    return np.where(known, values, np.nan)


@predicted_columns.register
def _predicted_columns(problem: HiddenProblem) -> pd.Index:
    return pd.Index(
        [name for item in problem.responses for name in prediction_columns(item)], name="response"
    )


@bounded_predictions.register
def _bounded_predictions(problem: HiddenProblem, estimate: Estimate, answer: Answer) -> Answer:
    ranges = [item.family.mean_range for item in problem.responses for _ in prediction_columns(item)]
    low, high = np.tile(np.array(ranges, dtype=float).T, len(answer.value) // len(ranges))
    return replace(answer, low=low, high=high)


@predicted.register
def _predicted(problem: HiddenProblem, params: Array, nodes: filtering.Nodes = None) -> Array:
    """Each panel row's expected responses given its track's past, for a model built with ``every_row``."""

    def means(found: Pass) -> Array:
        columns = []
        for response, emission in zip(problem.responses, found.tracks.emissions, strict=True):
            family, natural, joint = (
                emission.family,
                _natural(found, emission),
                showing(problem, response, found),
            )
            if family.predicts_categories:
                columns.append(_mixed(joint, np.array(family.category_probs(*natural))))
            elif family.circular:
                columns.append(wrap(np.angle(_mixed(joint, family.resultant(*natural))))[None])
            elif family.trials is not None:
                columns.append(
                    _mixed(joint, natural[0])[None]
                    * response.trials(problem.sample.values)[found.tracks.rows]
                )
            else:
                columns.append(
                    np.atleast_2d(_mixed(joint, family.mean(*natural))) + centres(problem, response)[:, None]
                )
        return np.concatenate(columns).T

    widths = [len(prediction_columns(response)) for response in problem.responses]
    return _blank_unknown(
        problem, filtering.by_row(problem, params, "predicted", means, nodes), problem.evaluable, widths
    )


@filtering.with_other_groups
def pseudo_residuals(fit: Fit, data: Any = None, *, rng: Any = None) -> pd.DataFrame:
    """Normal quantiles of each response's one-step-ahead cdf, which are independent and standard normal under
    the model."""
    problem = on_data(hidden_problem(fit), data)

    def sides(found: Pass) -> Array:
        lower, upper = [], []
        for response, emission in zip(problem.responses, found.tracks.emissions, strict=True):
            joint, natural = showing(problem, response, found), _natural(found, emission)
            upper.append(np.atleast_2d(_mixed(joint, emission.family.cdf(emission.y, *natural))))
            lower.append(
                np.atleast_2d(_mixed(joint, emission.family.cdf_below(emission.y, *natural)))
                if emission.family.atoms(emission.y).any()
                else upper[-1]
            )
        return np.concatenate([*lower, *upper]).T

    lower, upper = np.hsplit(filtering.by_row(problem, fit.estimate.point, "predicted", sides), 2)
    scores = normal_scores(lower, upper, np.random.default_rng(0 if rng is None else rng))
    scores = _blank_unknown(
        problem, scores, problem.rows.observed, [len(response.codes) for response in problem.responses]
    )
    panel = problem.sample.panel
    return pd.DataFrame(
        panel.to_caller(scores),
        panel.frame.index,
        [name for response in problem.responses for name in response.names],
    )
