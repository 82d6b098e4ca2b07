"""The marginal effects of the covariates on each move."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from transmod.core.fit import Fit
from transmod.data import columns
from transmod.data.columns import Column
from transmod.data.factors import Coded, Factor, Values, Variable
from transmod.quantities import chains, scenarios
from transmod.quantities.chains import crossed, history_index, state_index
from transmod.quantities.scenarios import At, Population
from transmod.quantities.table import Table
from transmod.quantities.uncertainty import Answer, Intervals, OfParams, tabulate
from transmod.support.arrays import Array
from transmod.support.checks import check_choice
from transmod.support.errors import NoAnswerError

_TYPICAL: dict[str, Callable[[Array], Any]] = {
    "mean": np.mean,
    "median": np.median,
    "zero": lambda values: 0.0,
}
_MOST_LEVELS = 30
"""A term that is a staircase with more steps than this is not reported step by step."""
_JUMP = 50.0
"""A difference on one side that is this many times that on the other has met a jump."""
_STEP = 1e-4
"""For central differences, in the covariate's standard deviations."""
_ROWS_TO_PROBE = 20_000
"""Enough to tell whether a term is flat between jumps."""
_LEAST_JUMP = 1e-2
"""A smooth term does not change by this much over one step."""


def get_margeff(
    fit: Fit,
    at: Any = None,
    *,
    dummy: bool = False,
    intervals: Intervals,
) -> Table:
    """The average effect of each covariate on each transition probability, by ``variable``, ``from`` and
    ``to``."""
    margins = _Margins.read(fit, at)
    with np.errstate(all="ignore"):
        answers = dict(margins.answers(dummy))
    if not answers:
        raise NoAnswerError(
            "The transitions have no covariate. For the effect of the previous state, see transition_probs()."
        )

    def table(intervals: Intervals) -> Table:
        with np.errstate(all="ignore"):
            tables = {
                label: tabulate(fit, answer, intervals, tested=True) for label, answer in answers.items()
            }
        return Table(pd.concat(tables, names=["variable"]))

    return Table.at_any_level(table, intervals)


@dataclass
class _Margins:
    """Transition probabilities, averaged over the fitted moves or taken at their average design."""

    fit: Fit
    at: At
    as_observed: bool
    typical: str | None
    """Which typical value the design takes, if the rows are not averaged over."""

    @property
    def is_pooled(self) -> bool:
        return self.typical is not None

    def pool(self, design: Array, share: Array) -> Array:
        """One typical row of a design that has its rows on the last axis."""
        if self.typical == "mean":
            return np.asarray(design @ share)
        if self.typical == "zero":
            return np.where(np.ptp(design, axis=-1) > 0, 0, design[..., 0])
        order = np.argsort(design, axis=-1)
        middle = np.argmax(np.cumsum(share[order], axis=-1) >= 0.5, axis=-1)[..., None]
        return np.take_along_axis(design, np.take_along_axis(order, middle, axis=-1), axis=-1)[..., 0]

    @classmethod
    def read(cls, fit: Fit, at: Any) -> "_Margins":
        problem = fit.problem
        if not isinstance(at, str):
            given = scenarios.read_setting(at)
            scenarios.check_keys(problem, given, "at")
            return cls(fit, given, as_observed=False, typical=None)
        check_choice("at", at, ["overall", *_TYPICAL])
        margins = cls(fit, {}, as_observed=bool(problem.lags), typical=None if at == "overall" else at)
        if margins.is_pooled:
            counts = problem.sample.weights.frequency[problem.sample.panel.group[problem.sample.moves]]
            for item in scenarios.covariates(problem, ["transition"]):
                values = problem.sample.values[item].take(problem.sample.moves)
                if not margins.is_category(item):
                    seen = ~np.isnan(values)
                    typical = (
                        np.average(values[seen], weights=counts[seen])
                        if at == "mean"
                        else _TYPICAL[at](np.repeat(values[seen], np.ceil(counts[seen]).astype(int)))
                    )
                    margins.at = {**margins.at, str(item): typical}
        return margins

    def seen(self, variable: Variable) -> Column:
        sample = self.fit.problem.sample
        values = sample.values[variable].take(sample.moves)
        return values[~columns.is_missing(values)]

    def factors(self, name: str) -> list[Factor]:
        every = self.fit.problem.designs["transition"].factors.values()
        return [factor for factor in every if any(item[:2] == (name, "value") for item in factor.variables)]

    def is_category(self, variable: Variable) -> bool:
        levels = self.fit.problem.designs["transition"].learned["levels"]
        coded = any(factor.takes_labels and factor.code in levels for factor in self.factors(variable.column))
        return (coded and variable.kind == "value") or not isinstance(self.seen(variable), np.ndarray)

    def is_unbounded(self, name: str) -> bool:
        """Whether a covariate has an infinite coefficient, and so no slope."""
        params, codes = self.fit.params, {factor.code for factor in self.factors(name)}
        terms = self.fit.problem.layout.terms
        return any(
            codes & set(terms[label][1].split(":"))
            for label in params.index[np.isinf(params)]
            if label in terms
        )

    def answers(self, dummy: bool) -> Iterator[tuple[str, Answer]]:
        problem = self.fit.problem
        if self.as_observed:
            yield from self._of_the_lags()
        variables = scenarios.covariates(problem, ["transition"])
        for name, variable in {item.column: item for item in variables if item.kind == "value"}.items():
            scenarios.check_keys(problem, {name: None}, "get_margeff")
            seen, own = self.seen(variable), [item for item in variables if item[:2] == (name, "value")]
            if self.is_category(variable) or (
                (dummy or self.is_unbounded(name)) and np.isin(seen, (0, 1)).all()
            ):
                yield from self._changes(name, own, columns.used_levels(columns.as_levels(seen)))
                continue
            step, smooth = _STEP * (seen.std() or 1), False
            for factor in self.factors(name):
                if (levels := self._stair_levels(factor, own, step)) is None:
                    smooth = True
                else:
                    yield from self._changes(factor.code, [Variable(factor.code, "factor")], levels)
            if smooth:
                yield name, self._slope(own, step)

    def _stair_levels(self, factor: Factor, own: list[Variable], step: float) -> list[Any] | None:
        """A factor's values, if it is flat between jumps."""
        problem = self.fit.problem
        if factor.is_variable:
            return None
        rows = problem.sample.moves[problem.sample.values.present(factor.variables)[problem.sample.moves]]
        rows = rows[:: len(rows) // _ROWS_TO_PROBE + 1]
        values = {item: problem.sample.values[item].take(rows) for item in factor.variables}
        here = factor.evaluate(values, len(rows))
        if isinstance(here, Coded):
            levels = list(problem.designs["transition"].learned["levels"][factor.code])
        else:
            up, down = (factor.evaluate(_shifted(values, own, by), len(rows)) for by in (step, -step))
            if np.any((up != here) & (down != here)):
                return None
            levels = [columns.plain(level) for level in np.unique(here)]
        if len(levels) > _MOST_LEVELS or any(item in problem.lags for item in factor.variables):
            raise NoAnswerError(
                f"{factor.code} moves in jumps, so it has no derivative. Use transition_probs(contrast=)."
            )
        return levels

    def _changes(
        self, name: str, variables: list[Variable], levels: list[Any]
    ) -> Iterator[tuple[str, Answer]]:
        def at_level(level: Any) -> Answer:
            def prepare(some: Population) -> OfParams:
                given = {
                    item: scenarios.constant(self.fit.problem, item, level, len(some)) for item in variables
                }
                return self._probs({**some.values, **given}, some)

            return replace(self._averaged(prepare), low=0.0, high=1.0)

        base = at_level(levels[0])
        for level in levels[1:]:
            yield f"{name}[{level}]", at_level(level).minus(base)

    def _of_the_lags(self) -> Iterator[tuple[str, Answer]]:
        problem = self.fit.problem
        size, probs = len(problem.space), self._averaged(lambda some: self._probs(some.values, some))
        index = crossed(pd.Index(["observed"], name="from"), state_index(problem, "to"))

        def from_history(number: int) -> Answer:
            cells = slice(number * size, (number + 1) * size)
            return Answer(index, probs.value[cells], lambda params: probs.function(params)[cells], 0.0, 1.0)

        label = (
            f"lag({problem.endog_names}, 1)"
            if problem.space.depth == 1
            else f"lags({problem.endog_names}, {problem.space.depth})"
        )
        for number, history in list(enumerate(np.flatnonzero(problem.space.possible).tolist()))[1:]:
            yield (
                f"{label}[{problem.space.history_name(history)}]",
                from_history(number).minus(from_history(0)),
            )

    def _slope(self, own: list[Variable], step: float) -> Answer:
        ends = {item: (self.seen(item).min(), self.seen(item).max()) for item in own}
        may_jump = not all(factor.is_variable for factor in self.factors(own[0].column))

        def prepare(some: Population) -> OfParams:
            # Logarithms may end at the range of the data, and steps are reported apart, so stay clear of
            # both.
            lowest = np.logical_or.reduce([some.values[item] - step < ends[item][0] for item in own])
            highest = (
                np.logical_or.reduce([some.values[item] + step > ends[item][1] for item in own]) & ~lowest
            )
            down, up = np.where(lowest, 0, -step), np.where(highest, 0, step)
            if may_jump:
                below, here, above = (
                    self._design(_shifted(some.values, own, by), len(some)) for by in (down, 0, up)
                )
                left, right = (np.nan_to_num(np.abs(side - here)).max(axis=(0, 1)) for side in (below, above))
                down = np.where((left > _JUMP * right) & ~highest & (left > _LEAST_JUMP), 0, down)
                up = np.where((right > _JUMP * left) & ~lowest & (right > _LEAST_JUMP), 0, up)
            # Half the width on each side of a row that can go only one way would halve its slope.
            down, up = np.where(up == 0, 2 * down, down), np.where(down == 0, 2 * up, up)
            before, after = (self._probs(_shifted(some.values, own, by), some) for by in (down, up))
            return lambda params: (after(params) - before(params)) / (2 * step)

        return self._averaged(prepare)

    def _design(self, values: Values, n_rows: int) -> Array:
        design, index = self.fit.problem.history_design(values, n_rows)
        return np.asarray(design[..., index])

    def _probs(self, values: Values, rows: Population) -> OfParams:
        """(node, row, cell) probabilities from each history, and then from the observed one."""
        problem = self.fit.problem
        nodes, listed = (
            scenarios.prior_nodes(problem, ["transition"])[0],
            np.flatnonzero(problem.space.possible),
        )
        observed = rows.extras["history"] if self.as_observed else np.zeros(len(rows), dtype=int)
        if self.is_pooled:
            design, share = self._design(values, len(rows)), rows.weights / rows.weights.sum()
            by_history = chains.on_design(
                problem, self.pool(design, share)[..., None], np.zeros(1, dtype=int), nodes
            )
            typical = self.pool(
                design[np.minimum(observed, len(design) - 1), :, np.arange(len(rows))].T, share
            )
            pooled = chains.on_design(problem, typical[None, :, None], np.zeros(1, dtype=int), nodes)
        else:
            by_history = chains.transitions(problem, values, len(rows), nodes)

        def of_params(params: Array) -> Array:
            probs = by_history(params)
            found = [probs[:, :, listed].reshape(*probs.shape[:2], -1)]
            if self.as_observed and not self.is_pooled:
                found.append(probs[:, np.arange(len(rows)), observed])
            elif self.as_observed and not problem.link.restricted and problem.options["reference"] == "first":
                found.append(pooled(params)[:, :, 0])
            elif self.as_observed:  # The law has another form in each origin, so there is no average design.
                found.append((share @ probs[:, 0, observed])[:, None])
            return np.concatenate(found, axis=-1)

        return of_params

    def _averaged(self, prepare: Any) -> Answer:
        problem = self.fit.problem
        variables, extras = (
            scenarios.covariates(problem, ["transition"]),
            ["origin"] if self.as_observed else [],
        )
        rows = scenarios.population(problem, variables, self.at, "moves", extras)
        origins = history_index(problem, np.flatnonzero(problem.space.possible))
        if self.as_observed:
            origins = pd.Index([*origins, "observed"], name="from", dtype=object, tupleize_cols=False)
        index, weights = (
            crossed(origins, state_index(problem, "to")),
            scenarios.prior_nodes(problem, ["transition"])[1],
        )
        if not self.is_pooled:
            return Answer(index, *scenarios.average(self.fit, rows, weights, prepare, 2 * len(index)))
        function = prepare(rows)
        return Answer(
            index,
            weights @ function(self.fit.estimate.point)[:, 0],
            lambda params: weights @ function(params)[:, 0],
        )


def _shifted(values: Values, variables: list[Variable], by: Any) -> dict[Variable, Column]:
    return {item: column + by if item in variables else column for item, column in values.items()}
