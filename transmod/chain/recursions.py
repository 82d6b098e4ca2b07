"""The sequential recursions, compiled by Numba. Nothing here knows of families or formulas.

The chain moves between histories: history ``i`` and move ``j`` lead to ``(i * n_moves + j) % n_histories``,
and history ``s`` emits as state ``s % n_states``. Arrays have an axis of nodes, the values of the random
effects at which to evaluate, which has length one where they make no difference.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar, cast

import numba
import numpy as np

from transmod.chain.algebra import LOWEST_LOG
from transmod.support.arrays import Array

Function = TypeVar("Function", bound=Callable[..., Any])
_RESCALE_BELOW = 1e-40
"""The forward probabilities are rescaled only once their sum is this small, which saves most logarithms."""
_NEAR_UNDERFLOW = 1e-200
"""A forward probability this small may soon be lost to underflow, so its track is run again in logarithms."""
_LEAST_DIVISOR = 1e-305
"""Added to a sum that may be zero. It is nearly the smallest number whose reciprocal is finite."""


def compiled(function: Function, inline: str = "never") -> Function:
    """Compile on first use, and keep the machine code on disk if any cache folder is writable."""
    options = {"nogil": True, "error_model": "numpy", "fastmath": {"contract"}, "inline": inline}
    try:
        return cast(Function, numba.njit(cache=True, **options)(function))
    except RuntimeError:
        return cast(Function, numba.njit(**options)(function))


def inlined(function: Function) -> Function:
    """Compile into each caller, so that a call for each short track costs nothing."""
    return compiled(function, "always")


class Chain(NamedTuple):
    """The inputs of the forward pass."""

    size: tuple[int, ...]
    """As long as the number of states for a small first-order chain, else of length one. A tuple's length
    is known when compiling, which lets the loops over states unroll."""
    starts: Array
    first: Array
    """(history, node, pattern) law at a track's first row."""
    first_index: Array
    first_mask: Array
    """(track, history), or with one row for all: the histories that the data allow there."""
    moves: Array
    """(move, history, node, pattern) probabilities."""
    pattern: Array
    """The pattern of the move into each row."""
    density: Array
    """(state, node, row), scaled so that each row's largest is one."""
    log_density: Array
    sparse: bool
    """Whether some move is so unlikely that a history lost to underflow might matter later."""


class Slopes(NamedTuple):
    """Derivatives of the logarithms of a ``Chain``, each with its coefficient's number (-1 for none)."""

    first: Array
    """(history, column, node, pattern)."""
    first_columns: Array
    moves: Array
    """(move, predictor, history, node, pattern)."""
    design: Array
    """(history or 1, column, pattern): the derivatives of the predictors."""
    move_columns: Array
    """(history, predictor, column)."""
    density: Array
    """(column, state, node, row)."""
    density_columns: Array


class Sums(NamedTuple):
    """The outputs of ``differentiate``."""

    value: Array
    """(node, group)."""
    gradient: Array
    """(node, group, coefficient)."""
    cross: Array
    """With its transpose, the part of the Hessian that involves no second derivative."""
    first_counts: Array
    move_counts: Array
    posterior: Array


@inlined
def _sizes(chain: Chain) -> tuple[int, int, int]:
    if len(chain.size) > 1:
        return len(chain.size), len(chain.size), len(chain.size)
    return chain.moves.shape[1], chain.moves.shape[0], chain.density.shape[0]


@inlined
def _workspace(chain: Chain) -> tuple[Array, Array, Array]:
    n_histories, n_moves, _ = _sizes(chain)
    longest = 1
    for track in range(len(chain.starts) - 1):
        longest = max(longest, chain.starts[track + 1] - chain.starts[track])
    return np.empty((longest, n_histories, n_moves)), np.empty((longest, n_histories)), np.empty(n_histories)


@inlined
def _first(chain: Chain, track: int, node: int, history: int) -> Any:
    law = chain.first[history, min(node, chain.first.shape[1] - 1), chain.first_index[track]]
    return law * chain.first_mask[min(track, len(chain.first_mask) - 1), history]


@inlined
def _forward(chain: Chain, track: int, node: int, back: Array, laws: Array, ahead: Array) -> float:
    """A track's log-likelihood. Fills ``laws[t]``, proportional to the filtered law, and ``back[t, i, j]``,
    the probability that the history was ``i`` given the data so far and the history that ``j`` led to."""
    n_histories, n_moves, n_states = _sizes(chain)
    moves, density, log_density, index = chain.moves, chain.density, chain.log_density, chain.pattern
    at_moves, at_density = min(node, moves.shape[2] - 1), min(node, density.shape[1] - 1)
    begin, end = chain.starts[track], chain.starts[track + 1]
    value, total, lost = 0.0, 1.0, False
    for s in range(n_histories):
        ahead[s] = _first(chain, track, node, s)
    for t in range(end - begin):
        row = begin + t
        if t > 0:
            pattern = index[row]
            for s in range(n_histories):
                ahead[s] = 0.0
            for i in range(n_histories):
                for j in range(n_moves):
                    back[t, i, j] = laws[t - 1, i] * moves[j, i, at_moves, pattern]
                    ahead[_next(i, j, n_histories, n_moves)] += back[t, i, j]
        total = 0.0
        for s in range(n_histories):
            laws[t, s] = ahead[s] * density[s % n_states, at_density, row]
            total += laws[t, s]
            if chain.sparse and laws[t, s] < _NEAR_UNDERFLOW and ahead[s] > 0:
                lost = lost or log_density[s % n_states, at_density, row] > -np.inf
        if t > 0:
            for s in range(n_histories):
                ahead[s] = 1.0 / (ahead[s] + _LEAST_DIVISOR)
            for i in range(n_histories):
                for j in range(n_moves):
                    back[t, i, j] *= ahead[_next(i, j, n_histories, n_moves)]
        if total < _RESCALE_BELOW:
            lost = lost or total < _NEAR_UNDERFLOW
            value += np.log(total)
            for s in range(n_histories):
                laws[t, s] /= total
            total = 1.0
    if lost:
        return _forward_in_logs(chain, track, node, back, laws, ahead)
    return float(value + np.log(total))


@inlined
def _next(i: int, j: int, n_histories: int, n_moves: int) -> int:
    return j if n_histories == n_moves else (i * n_moves + j) % n_histories


@compiled
def _forward_in_logs(chain: Chain, track: int, node: int, back: Array, laws: Array, ahead: Array) -> float:
    """``_forward`` for the rare track in which underflow could change the answer."""
    n_histories, n_moves, n_states = _sizes(chain)
    at_moves, at_density = min(node, chain.moves.shape[2] - 1), min(node, chain.density.shape[1] - 1)
    begin, end = chain.starts[track], chain.starts[track + 1]
    logs, value = np.empty(n_histories), 0.0
    for s in range(n_histories):
        ahead[s] = np.log(_first(chain, track, node, s))
    for t in range(end - begin):
        if t > 0:
            for s in range(n_histories):
                ahead[s] = -np.inf
            for i in range(n_histories):
                for j in range(n_moves):
                    s = _next(i, j, n_histories, n_moves)
                    back[t, i, j] = logs[i] + np.log(chain.moves[j, i, at_moves, chain.pattern[begin + t]])
                    ahead[s] = np.logaddexp(ahead[s], back[t, i, j])
            for i in range(n_histories):
                for j in range(n_moves):
                    back[t, i, j] = np.exp(
                        back[t, i, j] - max(ahead[_next(i, j, n_histories, n_moves)], LOWEST_LOG)
                    )
        total = -np.inf
        for s in range(n_histories):
            logs[s] = ahead[s] + chain.log_density[s % n_states, at_density, begin + t]
            total = np.logaddexp(total, logs[s])
        value += total
        for s in range(n_histories):
            logs[s] -= max(total, LOWEST_LOG)
            laws[t, s] = np.exp(logs[s])
    return value


@inlined
def _normalise(laws: Array, t: int) -> None:
    total = _LEAST_DIVISOR
    for s in range(laws.shape[1]):
        total += laws[t, s]
    for s in range(laws.shape[1]):
        laws[t, s] /= total


@inlined
def _smooth(chain: Chain, length: int, back: Array, laws: Array) -> None:
    """Turn the filtered laws into those given the whole track."""
    n_histories, n_moves, _ = _sizes(chain)
    _normalise(laws, length - 1)
    for t in range(length - 1, 0, -1):
        for i in range(n_histories):
            total = 0.0
            for j in range(n_moves):
                total += back[t, i, j] * laws[t, _next(i, j, n_histories, n_moves)]
            laws[t - 1, i] = total


@inlined
def _score(
    chain: Chain, slopes: Slopes, track: int, node: int, back: Array, laws: Array, counts: Array, score: Array
) -> None:
    """Add a track's score, which is the expected score of its hidden path."""
    n_histories, n_moves, n_states = _sizes(chain)
    begin, end = chain.starts[track], chain.starts[track + 1]
    at_moves, at_first = min(node, slopes.moves.shape[3] - 1), min(node, slopes.first.shape[2] - 1)
    at_density, index, density = min(node, slopes.density.shape[2] - 1), chain.pattern, slopes.density
    for s in range(n_histories):
        for c in range(len(slopes.first_columns)):
            score[slopes.first_columns[c]] += (
                laws[0, s] * slopes.first[s, c, at_first, chain.first_index[track]]
            )
        for c in range(density.shape[0]):
            total = 0.0
            for t in range(end - begin):
                total += laws[t, s] * density[c, s % n_states, at_density, begin + t]
            score[slopes.density_columns[c, s % n_states]] += total
    for t in range(1, end - begin):
        for i in range(n_histories):
            for j in range(n_moves):
                counts[i, j] += back[t, i, j] * laws[t, _next(i, j, n_histories, n_moves)]
        pattern = index[begin + t]
        if begin + t + 1 < end and index[begin + t + 1] == pattern:
            continue
        for i in range(n_histories):
            at_design = min(i, slopes.design.shape[0] - 1)
            for e in range(slopes.moves.shape[1]):
                if slopes.move_columns[i, e, 0] >= 0:
                    total = 0.0
                    for j in range(n_moves):
                        total += counts[i, j] * slopes.moves[j, e, i, at_moves, pattern]
                    for c in range(slopes.design.shape[1]):
                        score[slopes.move_columns[i, e, c]] += total * slopes.design[at_design, c, pattern]
            for j in range(n_moves):
                counts[i, j] = 0.0


@inlined
def _curve(
    chain: Chain, slopes: Slopes, track: int, weight: float, back: Array, laws: Array, past: Array, sums: Sums
) -> None:
    """Add the products of scores at different steps, for Louis' identity, and the expected counts.

    ``past[now, s]`` is the expected score of the path so far, given the data so far and history ``s``.
    """
    n_histories, n_moves, n_states = _sizes(chain)
    begin, end = chain.starts[track], chain.starts[track + 1]
    width, cross, design, columns = past.shape[2], sums.cross, slopes.design, slopes.move_columns
    for s in range(n_histories):
        sums.first_counts[s, chain.first_index[track]] += weight * laws[0, s]
        for p in range(width):
            past[0, s, p] = 0.0
        for c in range(len(slopes.first_columns)):
            past[0, s, slopes.first_columns[c]] += slopes.first[s, c, 0, chain.first_index[track]]
    for t in range(end - begin):
        row, now, before = begin + t, t & 1, (t + 1) & 1
        if t > 0:
            pattern = chain.pattern[row]
            for s in range(n_histories):
                for p in range(width):
                    past[now, s, p] = 0.0
            for i in range(n_histories):
                for j in range(n_moves):
                    s, share = _next(i, j, n_histories, n_moves), back[t, i, j]
                    sums.move_counts[j, i, pattern] += weight * share * laws[t, s]
                    for p in range(width):
                        past[now, s, p] += share * past[before, i, p]
                at_design = min(i, design.shape[0] - 1)
                for e in range(columns.shape[1]):
                    if columns[i, e, 0] < 0:
                        continue
                    for c in range(design.shape[1]):
                        x, column, total = design[at_design, c, pattern], columns[i, e, c], 0.0
                        if x == 0.0:
                            continue
                        for j in range(n_moves):
                            s = _next(i, j, n_histories, n_moves)
                            step = back[t, i, j] * slopes.moves[j, e, i, 0, pattern] * x
                            past[now, s, column] += step
                            total += weight * step * laws[t, s]
                        for p in range(width):
                            cross[column, p] += total * past[before, i, p]
        for s in range(n_histories):
            state, mass = s % n_states, weight * laws[t, s]
            sums.posterior[state, row] += mass
            for c in range(slopes.density.shape[0]):
                slope, column = slopes.density[c, state, 0, row], slopes.density_columns[c, state]
                total = mass * slope
                for p in range(width):
                    cross[column, p] += total * past[now, s, p]
                cross[column, column] += 0.5 * total * slope
                past[now, s, column] += slope


@compiled
def differentiate(
    chain: Chain, slopes: Slopes, group: Array, weights: Array, n_derivatives: int, sums: Sums
) -> None:
    """Add each track's weighted log-likelihood, and its derivatives up to ``n_derivatives``, to its
    group's."""
    n_histories, n_moves, _ = _sizes(chain)
    back, laws, ahead = _workspace(chain)
    n_nodes, _, width = sums.gradient.shape
    counts, score = np.zeros((n_histories, n_moves)), np.zeros(width)
    past = np.zeros((2, n_histories, sums.cross.shape[1]))
    for track in range(len(group)):
        weight = weights[track]
        for node in range(n_nodes):
            sums.value[node, group[track]] += weight * _forward(chain, track, node, back, laws, ahead)
            if n_derivatives == 0:
                continue
            _smooth(chain, chain.starts[track + 1] - chain.starts[track], back, laws)
            _score(chain, slopes, track, node, back, laws, counts, score)
            if n_derivatives == 2:
                _curve(chain, slopes, track, weight, back, laws, past, sums)
                for p in range(width):
                    for q in range(width):
                        sums.cross[p, q] -= 0.5 * weight * score[p] * score[q]
            for p in range(width):
                sums.gradient[node, group[track], p] += weight * score[p]
                score[p] = 0.0


@compiled
def state_laws(chain: Chain, kind: int, result: Array, evidence: Array) -> None:
    """Fill the (node, row, history) filtered (0), smoothed (1) or predicted (2) laws, and each track's
    evidence."""
    n_histories, n_moves, _ = _sizes(chain)
    back, laws, ahead = _workspace(chain)
    for track in range(len(chain.starts) - 1):
        begin, length = chain.starts[track], chain.starts[track + 1] - chain.starts[track]
        for node in range(len(result)):
            evidence[node, track] = _forward(chain, track, node, back, laws, ahead)
            if kind == 1:
                _smooth(chain, length, back, laws)
            for t in range(length):
                if kind != 1:
                    _normalise(laws, t)
                for s in range(n_histories):
                    result[node, begin + t, s] = laws[t, s] if kind != 2 else 0.0
            if kind == 2:
                at_moves = min(node, chain.moves.shape[2] - 1)
                for s in range(n_histories):
                    result[node, begin, s] = _first(chain, track, node, s)
                for row in range(begin + 1, begin + length):
                    for i in range(n_histories):
                        for j in range(n_moves):
                            flow = laws[row - begin - 1, i] * chain.moves[j, i, at_moves, chain.pattern[row]]
                            result[node, row, _next(i, j, n_histories, n_moves)] += flow


@compiled
def sample_paths(chain: Chain, uniforms: Array, paths: Array) -> None:
    """Fill (draw, row) histories from their law given the data. Draw ``d`` uses node ``d``."""
    n_histories, n_moves, _ = _sizes(chain)
    back, laws, ahead = _workspace(chain)
    varies = chain.moves.shape[2] > 1 or chain.density.shape[1] > 1 or chain.first.shape[1] > 1
    for track in range(len(chain.starts) - 1):
        begin, length = chain.starts[track], chain.starts[track + 1] - chain.starts[track]
        for draw in range(len(paths)):
            if draw == 0 or varies:
                _forward(chain, track, draw, back, laws, ahead)
                _normalise(laws, length - 1)
            later = 0
            for t in range(length - 1, -1, -1):
                left, chosen, j = uniforms[draw, begin + t], 0, later % n_moves
                for i in range(n_histories):
                    if t == length - 1:
                        mass = laws[t, i]
                    else:
                        mass = back[t + 1, i, j] if _next(i, j, n_histories, n_moves) == later else 0.0
                    if mass > 0 and left >= 0:
                        chosen, left = i, left - mass
                paths[draw, begin + t] = later = chosen


@compiled
def viterbi(chain: Chain, log_moves: Array, path: Array) -> bool:
    """Fill the likeliest histories, from (pattern, history, move) log probabilities. False if there are
    none."""
    n_histories, n_moves, n_states = _sizes(chain)
    best, ahead = np.empty(n_histories), np.empty(n_histories)
    came_from = np.zeros((len(path), n_histories), dtype=np.int16)
    for track in range(len(chain.starts) - 1):
        begin, end = chain.starts[track], chain.starts[track + 1]
        for s in range(n_histories):
            ahead[s] = np.log(_first(chain, track, 0, s))
        for row in range(begin, end):
            if row > begin:
                for s in range(n_histories):
                    top, origin = -np.inf, 0
                    for i in range(s // n_moves, n_histories, n_histories // n_moves):
                        candidate = best[i] + log_moves[chain.pattern[row], i, s % n_moves]
                        origin = i if candidate > top else origin
                        top = max(candidate, top)
                    ahead[s], came_from[row, s] = top, origin
            for s in range(n_histories):
                best[s] = ahead[s] + chain.log_density[s % n_states, 0, row]
        history = 0
        for s in range(n_histories):
            history = s if best[s] > best[history] else history
        if not best[history] > -np.inf:
            return False
        for row in range(end - 1, begin - 1, -1):
            path[row] = history
            history = came_from[row, history]
    return True


@compiled
def walk(starts: Array, firsts: Array, cumulative: Array, index: Array, uniforms: Array, path: Array) -> None:
    """Simulate histories from each track's first, by (pattern, history, move) cumulative probabilities.

    A history whose probabilities are NaN ends its track, whose remaining rows become -1.
    """
    _, n_histories, n_moves = cumulative.shape
    for track in range(len(firsts)):
        history = path[starts[track]] = firsts[track]
        for row in range(starts[track] + 1, starts[track + 1]):
            if history < 0 or np.isnan(cumulative[index[row], history, 0]):
                history = -1
            else:
                move = 0
                for j in range(n_moves - 1):
                    move += uniforms[row] >= cumulative[index[row], history, j]
                history = _next(history, move, n_histories, n_moves)
            path[row] = history
