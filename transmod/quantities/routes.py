"""The covariates at each step after the groups' first rows, by the rule of ``transmod.data.courses``."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from transmod.core.problem import Problem
from transmod.data import columns
from transmod.data.clock import as_numbers, parse_times
from transmod.data.columns import Column
from transmod.data.courses import Course
from transmod.data.factors import Variable
from transmod.quantities import scenarios
from transmod.quantities.scenarios import At, Population, key_for
from transmod.support.arrays import Array
from transmod.support.errors import NoAnswerError


def course_of(problem: Problem, variable: Variable) -> Course:
    """Time is a clock, and a lagged response is each group's own."""
    if variable.kind != "value":
        return Course("constant")
    if variable.column == problem.options["time"]:
        return Course("clock", 1.0, by_time=True)
    return problem.courses.get(variable.column, Course("own"))


def changing(problem: Problem) -> list[Variable]:
    """The covariates of the transitions that are not constant in each group."""
    return [
        item
        for item in scenarios.covariates(problem, ["transition"])
        if course_of(problem, item).kind != "constant"
    ]


@dataclass
class Route:
    """Step 0 is a group's first row, and step 1 its first move."""

    problem: Problem
    at: At
    path: At
    fill_in: bool = False
    """For diagnostics: a group keeps its nearest value where it has no row."""

    def varies(self, variable: Variable) -> bool:
        kind = course_of(self.problem, variable).kind
        if key_for(variable, self.path) is not None:
            return True
        return kind == "clock" or (kind != "constant" and key_for(variable, self.at) is None)

    def population(self, variables: list[Variable], first_step: int, extras: list[str]) -> Population:
        """The groups, merged where their covariates will agree at every step from ``first_step`` on."""
        starting, needs = [], set()
        for variable in variables:
            course, routed = course_of(self.problem, variable), key_for(variable, self.path)
            if routed is not None and first_step > (variable.steps if routed == variable.column else 0):
                continue
            named = key_for(variable, self.at) is not None
            if (course.by_time or (course.kind == "shared" and not named)) and self.time not in self.at:
                needs.add("time")
            if named or variable.column == self.time or course.kind == "shared":
                continue
            if course.kind == "own" or not course.is_exact:
                needs.add("row" if course.kind == "clock" else "modelled row")
            else:
                starting.append(variable._replace(steps=0) if variable.kind == "value" else variable)
        pointer = next(([name] for name in ("modelled row", "row", "time") if name in needs), [])
        if pointer and not self.problem.has_data:
            unnamed = [str(item) for item in variables if key_for(item, {**self.at, **self.path}) is None]
            raise scenarios.removed(f"at= for {', '.join(unnamed or [str(self.time)])}")
        return scenarios.population(
            self.problem, list(dict.fromkeys(starting)), {}, "first", [*extras, *pointer]
        )

    @property
    def time(self) -> str | None:
        return self.problem.options["time"]  # type: ignore[no-any-return]

    def values(self, variables: list[Variable], rows: Population, steps: range) -> dict[Variable, Column]:
        """Each variable at every (step, row)."""
        which, step = np.tile(np.arange(len(rows)), len(steps)), np.repeat(np.array(steps), len(rows))
        return {variable: self._routed(variable, rows, which, step) for variable in variables}

    def spans(self, rows: Population, n_steps: int) -> Array:
        """The (step, row) time that each move takes: in the units of the time column, or for dates in
        days."""
        variable = Variable(str(self.time))
        times = self.values([variable], rows, range(n_steps + 1))[variable]
        if isinstance(times.dtype, pd.PeriodDtype):
            times = times.to_timestamp()
        if times.dtype.kind not in "iufmM":
            raise ValueError(f"Column {self.time!r} holds labels, so give elapsed= the length of each step.")
        unit = pd.Timedelta(days=1).value if times.dtype.kind in "mM" else 1
        return np.diff(as_numbers(times).reshape(n_steps + 1, len(rows)), axis=0) / unit

    def _routed(self, variable: Variable, rows: Population, which: Array, step: Array) -> Column:
        key = key_for(variable, self.path)
        if key is None:
            return self._unrouted(variable, rows, which, step)
        route = scenarios.as_column(self.problem, variable, list(self.path[key]))
        place = step - 1 - (variable.steps if key == variable.column else 0)
        early = np.flatnonzero(place < 0)
        if len(early):
            place[early] = len(route) + np.arange(len(early))
            route = columns.concatenate(route, self._unrouted(variable, rows, which[early], step[early]))
        return route.take(place)

    def _unrouted(self, variable: Variable, rows: Population, which: Array, step: Array) -> Column:
        problem, course, key = self.problem, course_of(self.problem, variable), key_for(variable, self.at)
        if variable.kind == "value" and variable.column == self.time and key in (None, self.time):
            return self._times(rows, which, step - variable.steps)
        if key is not None:
            given = scenarios.constant(problem, variable, self.at[key], len(step))
            if course.kind != "clock":
                return given
            start = columns.as_numbers(variable.column, given)
            return start + course.advance(self._elapsed(course, rows, which, 1, step))
        if variable.kind != "value":
            return rows.values[variable].take(which)
        step, now = step - variable.steps, variable._replace(steps=0)
        if course.kind == "constant":
            return rows.values[now].take(which)
        if course.kind == "clock" and course.is_exact:
            return course.on_scale(
                rows.values[now].take(which) + course.rate * self._elapsed(course, rows, which, 0, step)
            )
        if course.kind == "shared":
            return self._shared(variable, course, as_numbers(self._times(rows, which, step)))
        return self._own(variable, course, rows.extras["row"][which], step)

    def _elapsed(self, course: Course, rows: Population, which: Array, since: int, step: Array) -> Array:
        if not course.by_time:
            return step - since
        origin = self._times(rows, which, np.full(len(step), since))
        return np.asarray(as_numbers(self._times(rows, which, step)) - as_numbers(origin))

    def _times(self, rows: Population, which: Array, step: Array) -> Column:
        """A time in ``at`` is that of the first move."""
        problem, name, rule = self.problem, self.time, self.problem.learned["clock"]
        if name is not None and name in self.at:
            given = scenarios.constant(problem, Variable(name), self.at[name], 1)
            if rule["unit"] == "number":
                return parse_times(name, columns.as_numbers(name, given) + (step - 1) * rule["size"])
            matches = np.flatnonzero(as_numbers(problem.sample.panel.times()) == as_numbers(given)[0])
            if len(matches) == 0:
                raise NoAnswerError(
                    f"To advance from {name}={self.at[name]!r}, that time must occur in the data."
                )
            origins, step = np.full(len(which), matches[0]), step - 1
        else:
            origins = rows.extras["row"][which]
        panel = problem.sample.panel
        times = panel.times_at(panel.group[origins], panel.step[origins] + step)
        if columns.is_missing(times).any():
            raise NoAnswerError(
                f"The horizon runs past the last known {name!r}. Shorten it, or give the covariates in path=."
            )
        return times

    def _shared(self, variable: Variable, course: Course, times: Array) -> Column:
        assert course.times is not None
        if self.fill_in:
            times = course.times[np.maximum(np.searchsorted(course.times, times, side="right") - 1, 0)]
        like = scenarios.as_column(self.problem, variable, list(course.values[:1]))
        found = course.shared_at(like, times)
        if columns.is_missing(found).any():
            raise NoAnswerError(
                f"{variable.column!r} changes with time, and the data do not have it at every time in the "
                f"horizon. Shorten that, hold it with at={{{variable.column!r}: value}}, or give it by step "
                "in path=."
            )
        return found

    def _own(self, variable: Variable, course: Course, origins: Array, step: Array) -> Column:
        problem, name = self.problem, variable.column
        panel, values = problem.sample.panel, problem.sample.values[variable._replace(steps=0)]
        if name in problem.response_columns and not self.fill_in:
            raise NoAnswerError(
                f"The transitions depend on the response {name!r}, which the states drive in turn. Use "
                f"simulate() or forecast(), hold it with at={{{name!r}: value}}, or give it by step in "
                "path=."
            )
        group, step = panel.group[origins], panel.step[origins] + step
        if self.fill_in and course.kind == "own":
            present = np.flatnonzero(~columns.is_missing(values))
            first, last = np.searchsorted(present, [panel.starts[group], panel.starts[group + 1]])
            before = np.searchsorted(
                panel.position[present], panel.position[origins] - panel.step[origins] + step, side="right"
            )
            return values.take(present[np.clip(before - 1, first, last - 1).clip(0, len(present) - 1)])
        rows = panel.find(group, step)
        found = columns.take(values, rows)
        if course.kind == "clock":
            found = columns.coalesce(found, course.infer(panel, values, group, step))
        unknown = columns.is_missing(found)
        if not any(
            factor.is_variable and variable in factor.variables
            for factor in problem.designs["transition"].factors.values()
        ):
            unknown &= ~np.append(panel.recorded(name), False)[
                rows
            ]  # Its term may have a value all the same.
        if unknown.any():
            raise NoAnswerError(
                f"{name!r} changes within groups, and is unknown at a step that this needs for "
                f"{len(np.unique(group[unknown])):,} groups, such as the one from "
                f"{panel.describe(origins[np.argmax(unknown)])}. Hold it with at={{{name!r}: value}}, give "
                "it by step in path=, or shorten the horizon."
            )
        return found
