"""The law of each row's state given some of the data, with the random effects integrated out."""

from collections.abc import Callable
from functools import wraps
from typing import Any, NamedTuple, TypeVar, cast

import numpy as np

from transmod.chain.summaries import by_state
from transmod.core.fit import Fit
from transmod.core.mixing import mixing_of
from transmod.core.new_data import read_frame, with_fitted_groups
from transmod.core.problem import Problem
from transmod.data.clock import sort_key
from transmod.estimation import posterior
from transmod.estimation.predictors import Shift
from transmod.estimation.quadrature_rules import log_sum
from transmod.estimation.tracks import Tracks
from transmod.support.arrays import Array, changes, latest, run_starts
from transmod.support.threads import in_threads

Method = TypeVar("Method", bound=Callable[..., Any])
Nodes = list[tuple[Array, Array, Array]] | None
"""Batches from ``posterior.covering_nodes``, or None to have them placed."""
_IMPOSSIBLE = -1e4
"""A log-probability that counts as that of zero, yet can be added to a running sum and taken out again."""


class Pass(NamedTuple):
    """Some tracks, and the joint law of the random effects' node and the state at each of their rows."""

    tracks: Tracks
    w: Array
    shift: Shift | None
    laws: Array
    """(node, row, history), each node's times its probability."""

    @property
    def joint(self) -> Array:
        """(state, node, row)."""
        return np.moveaxis(by_state(self.laws, self.tracks.n_states), 2, 0)

    @property
    def histories(self) -> Array:
        """(row, history)."""
        return np.asarray(self.laws.sum(axis=0))


def fixed_nodes(problem: Problem, params: Array) -> Nodes:
    """Nodes for predictions at and near some parameters. Holding them fixed keeps differences smooth."""
    return mixing_of(problem).covering_nodes(params, sequential=True)


def by_row(
    problem: Problem, params: Array, kind: str, summary: Callable[[Pass], Array], nodes: Nodes = None
) -> Array:
    """Collect a (row, column) summary of every pass in the panel's order, with NaN for the rows outside."""
    w = problem.working(params)

    def plain(tracks: Tracks) -> list[tuple[Array, Array]]:
        laws, evidence = tracks.laws(tracks.prepare(w, None, 0), kind, 1)
        if not np.isfinite(evidence).all():
            raise problem.impossible(w)
        return [(tracks.rows, summary(Pass(tracks, w, None, laws)))]

    def mixed(batch: tuple[Array, Array, Array]) -> list[tuple[Array, Array]]:
        groups, effects, log_weights = batch
        shift = integrand.shift(theta, effects)
        sources = [
            tracks
            for source in problem.sources
            if isinstance(source, Tracks) and (tracks := source.take(groups))
        ]
        joints = _joint_laws(problem, sources, w, shift, log_weights, kind) if sources else []
        return [
            (tracks.rows, summary(Pass(tracks, w, shift, joint)))
            for tracks, joint in zip(sources, joints, strict=True)
        ]

    batches = nodes or mixing_of(problem).covering_nodes(params, sequential=kind != "smoothed")
    if batches is None:
        found = in_threads(plain, problem.tracks_to_filter(w))
    else:
        integrand, theta = problem.integrand_at(params)
        found = in_threads(mixed, batches)
    pieces = [piece for batch in found for piece in batch]
    result = np.full(
        (len(problem.sample.panel) + 1, pieces[0][1].shape[1] if pieces else len(problem.space)), np.nan
    )
    for rows, values in pieces:
        inside = np.flatnonzero(rows >= 0)
        first, count = inside[0] if len(inside) else 0, len(inside)
        if count and np.array_equal(rows[first : first + count], np.arange(rows[first], rows[first] + count)):
            result[rows[first] : rows[first] + count] = values[first : first + count]
        else:
            result[rows] = values  # A row number of -1 lands in the spare last row.
    return result[:-1]


def _joint_laws(
    problem: Problem, sources: list[Tracks], w: Array, shift: Shift, log_prior: Array, kind: str
) -> list[Array]:
    n_nodes, laws, steps = len(log_prior), [], []
    for tracks in sources:
        at = tracks.prepare(w, shift, 0)
        found, evidence = tracks.laws(at, kind, n_nodes)
        laws.append(found)
        if kind == "smoothed":
            step = np.zeros((n_nodes, len(tracks.index)))
            step[:, tracks.starts[:-1]] = evidence
        else:
            ahead = by_state(
                found if kind == "predicted" else tracks.laws(at, "predicted", n_nodes)[0], tracks.n_states
            )
            step = log_sum(np.log(np.moveaxis(ahead, 2, 0)) + at.chain.log_density) + at.scale
        steps.append(
            np.clip(
                np.nan_to_num(step, nan=_IMPOSSIBLE, neginf=_IMPOSSIBLE) - np.nanmax(step, axis=0),
                _IMPOSSIBLE,
                0,
            )
        )
    rows, step = np.concatenate([tracks.rows for tracks in sources]), np.concatenate(steps, axis=1)
    unit = np.concatenate([tracks.row_group for tracks in sources])
    panel = problem.sample.panel
    if (
        problem.options["other_groups"] == "earlier"
    ):  # Tracks follow each other in the order of their first times.
        begins = sort_key(panel.times().take(panel.starts[panel.group[rows]]))
        order, series = np.lexsort((rows, begins, rows >= 0, unit)), unit
    else:
        order, series = np.lexsort((rows, unit)), np.where(rows >= 0, panel.group[rows], -1 - unit)
    step, unit = step[:, order], unit[order]
    running = np.cumsum(step, axis=1)
    firsts, lasts = latest(changes(unit)), _last_of_run(unit)
    evidence = running[:, lasts] - (running - step)[:, firsts]
    if kind != "smoothed":  # Take out what is still to come in the row's own series.
        evidence -= running[:, _last_of_run(series[order])] - running + (step if kind == "predicted" else 0)
    weights = np.empty_like(step)
    weights[:, order] = posterior.shares(log_prior[:, unit] + evidence)
    parts = np.split(weights, np.cumsum([len(tracks.index) for tracks in sources])[:-1], axis=1)
    return [np.nan_to_num(law * part[..., None]) for law, part in zip(laws, parts, strict=True)]


def _last_of_run(codes: Array) -> Array:
    starts = run_starts(codes)
    return np.repeat(starts[1:] - 1, np.diff(starts))


def with_other_groups(method: Method) -> Method:
    """Let a method by row of new data also see the fitted groups that share their random effects."""

    @wraps(method)
    def borrowing(fit: Fit, data: Any = None, *args: Any, **options: Any) -> Any:
        problem = fit.problem
        if data is None or problem.random_column in (None, problem.options["groups"]):
            return method(fit, data, *args, **options)
        frame = read_frame(problem, data)
        found = method(fit, with_fitted_groups(problem, frame), *args, **options)
        return found.iloc[: len(frame)].set_axis(frame.index)

    return cast(Method, borrowing)


def state_probs(problem: Problem, params: Array, kind: str, nodes: Nodes = None) -> Array:
    """(panel row, state) probabilities."""
    return by_row(
        problem,
        params,
        kind,
        lambda found: by_state(found.laws[0] if found.shift is None else found.histories, len(problem.space)),
        nodes,
    )
