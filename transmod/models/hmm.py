"""A hidden Markov model over many tracks."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
from scipy.optimize import linear_sum_assignment

from transmod.arrays import Array, changes, distinct_rows
from transmod.chain.links import Multinomial
from transmod.checks import check_choice, check_count, check_limit, check_options
from transmod.data.factors import Values
from transmod.data.formula import Formula, parse, quote
from transmod.data.panel import Panel
from transmod.data.variables import PanelValues
from transmod.estimation.coordinates import Coordinates
from transmod.estimation.estimate import Estimate
from transmod.estimation.laws import FreeStart, Start, StationaryStart
from transmod.estimation.optimise import Optimum
from transmod.estimation.predictors import Predictors
from transmod.estimation.search import Degenerate, Search
from transmod.estimation.starts import Starts
from transmod.estimation.tracks import Emission, Tracks
from transmod.families import Categorical, Family, MultivariateGaussian
from transmod.families.circular import wrap
from transmod.models.base import (
    COMMON_OPTIONS,
    PanelModel,
    Spec,
    frame_from_arrays,
    initial_formula,
    right_hand_side,
)
from transmod.models.fitting import Settings
from transmod.models.hidden_results import HMMPooledResults
from transmod.models.hidden_rows import read_rows
from transmod.models.layout import Part
from transmod.models.natural import FLOOR, initial_logits, transition_rows
from transmod.models.responses import Response, as_family, find_categories, response_column
from transmod.models.sample import Sample
from transmod.models.states import StateSpace, as_list
from transmod.models.views import View


class HMMPooled(PanelModel):
    """A hidden Markov model whose parameters are pooled over tracks, fully, by covariates or at random.

    Most users call ``from_formula``, with one emission formula or a list of them, and the same options.

    Parameters
    ----------
    endog : array_like
        One column for each response.
    exog : array_like, optional
        Covariates of each response's first parameter. There is always an intercept.
    exog_transition : array_like, optional
        Covariates of the transitions.
    **options
        Those below.

    Other Parameters
    ----------------
    groups, time, step, tolerance
        The track, the time, one step of the chain, and how far a time may be off the grid of steps.
    k_states : int
        The number of states, 2 by default. They count from 0.
    family : str, Family or list
        One for each formula, or one for all. ``"gaussian"`` by default.
    transition : str
        The formula of every move's log odds against staying, such as ``"~ z + (1 | id)"``.
    initial : {"estimated", "stationary"} or formula
        The law of the first state.
    order : {0, 1, 2}
        Of the hidden chain. Order 0 is a mixture. With order 2, a track's second state is drawn as if its
        first had lasted two steps, unless the start is stationary.
    absorbing, forbidden
        States that are never left, and ``(from, to)`` moves of probability zero.
    known_states : str
        A column with the state where it is known, and missing values elsewhere.
    censored : dict
        Labels in ``known_states`` that stand for a set of states.
    restart : bool
        Begin a new track where a transition covariate is unknown. By default that is an error.
    correlated : bool
        Whether the random effects of different logits correlate. By default they do not.
    freq_weights, sampling_weights : str
        Columns with one weight for each track.
    missing : {"drop", "raise"}
        By default a missing response has density one, and the chain moves on.

    Examples
    --------
    >>> import transmod as tm
    >>> tracks = tm.datasets.load_pooling("complete")
    >>> model = tm.HMMPooled.from_formula("x ~ 1", tracks, groups="id", time="t", k_states=2)
    >>> model.fit().emission_params()["estimate"].round().tolist()
    [15.0, 59.0, 10.0, 40.0]
    """

    results_class = HMMPooledResults
    is_hidden = True
    defaults = {
        **COMMON_OPTIONS,
        "k_states": 2,
        "family": "gaussian",
        "transition": "~ 1",
        "initial": "estimated",
        "order": 1,
        "known_states": None,
        "restart": False,
    }

    def __init__(self, endog: Any, exog: Any = None, exog_transition: Any = None, **options: Any) -> None:
        frame, responses, covariates = frame_from_arrays(endog, exog)
        if exog_transition is not None:
            frame, _, names = frame_from_arrays(frame, exog_transition, stem="z")
            options["transition"] = "~ " + " + ".join(["1", *map(quote, names)])
        right, left = " + ".join(["1", *map(quote, covariates)]), list(map(quote, responses))
        if isinstance(as_family(as_list(options.get("family", "gaussian"))[0]), MultivariateGaussian):
            left = [" + ".join(left)]
        self._from_frame([f"{name} ~ {right}" for name in left], frame, options, {})

    @staticmethod
    def _emissions(spec: Spec) -> list[tuple[Formula, Family]]:
        formulas, families = as_list(spec.formula), as_list(spec.options["family"])
        if not formulas or len(families) not in (1, len(formulas)):
            raise ValueError(
                f"There are {len(formulas)} emission formulas and {len(families)} families. Give one for each."
            )
        return [
            (parse(text), as_family(families[number % len(families)])) for number, text in enumerate(formulas)
        ]

    @classmethod
    def _formulas(cls, spec: Spec) -> list[Formula]:
        emissions = cls._emissions(spec)
        initial = initial_formula(spec.options["initial"], ["estimated", "stationary"])
        others = [
            right_hand_side(name, text) for _, family in emissions for name, text in family.formulas.items()
        ]
        transition = right_hand_side("transition", spec.options["transition"])
        return [transition, *([initial] if initial else []), *(formula for formula, _ in emissions), *others]

    def _declare(self) -> None:
        options = self.options
        self.k_states = size = check_count("k_states", options["k_states"])
        check_limit("hidden states", size, "Use fewer.")
        self.order = check_count("order", options["order"], 0)
        check_choice("order", self.order, [0, 1, 2])
        check_choice("restart", options["restart"], [False, True])
        self.space = StateSpace.build(list(range(size)), max(self.order, 1), options)
        self.link = Multinomial(self.space.permitted.T, None)
        if options["censored"] and options["known_states"] is None:
            raise ValueError("censored names labels of known_states=, so give that column too.")
        if self.order == 0 and (self.link.restricted or "~" in options["initial"]):
            raise ValueError(
                "A mixture (order=0) has one law for every row, so it takes no absorbing, forbidden or initial formula."
            )
        transition = right_hand_side("transition", options["transition"])
        initial = initial_formula(options["initial"], ["estimated", "stationary"])
        if not transition.terms or (initial and not initial.terms):
            raise ValueError(
                "The transition and initial formulas each need a term, such as the intercept in '~ 1'."
            )
        self._design("transition", transition)
        self.starts_from_matrix = initial is None or self.order == 0
        self.initial = "stationary" if self.starts_from_matrix else options["initial"]
        if initial and self.order:
            self._design("initial", initial)
        else:
            self.space.check_one_equilibrium()
        emissions = self._emissions(self.spec)
        if self.is_new:
            values = PanelValues(self.panel, self.spec.scope)
            self.learned["categories"] = [find_categories(values, *emission) for emission in emissions]
        self.responses = [
            Response.declare(formula, family, size, categories, self._design)
            for (formula, family), categories in zip(emissions, self.learned["categories"], strict=True)
        ]
        self._check_responses()
        self.held_back = max(
            design.deepest_lag for response in self.responses for design in response.designs.values()
        )
        self.deepest_lag = max(design.deepest_lag for design in self.designs.values())

    def _check_responses(self) -> None:
        names = [name for response in self.responses for name in response.names]
        if len(set(names)) < len(names):
            raise ValueError(f"Each response can have one formula, but they are {names}.")
        for response in self.responses:
            own = response.columns(self.spec.scope)
            for design in (*response.designs.values(), self.designs["transition"]):
                if clash := [item for item in design.variables if item.column in own and item.steps == 0]:
                    raise ValueError(
                        f"The response {clash[0].column!r} cannot predict itself. Use lag({clash[0].column})."
                    )

    def _read(self, panel: Panel) -> Sample:
        sample, self.rows = read_rows(self, panel)
        return sample

    @cached_property
    def _moves(self) -> Array:
        """The (history, destination) of each transition equation."""
        space = self.space
        if self.order == 0:
            return np.array([(0, state) for state in range(1, len(space))], dtype=int).reshape(-1, 2)
        origin = space.histories[:, -1]
        free = space.permitted[origin] & (space.possible | (space.histories[:, 0] == origin))[:, None]
        free[np.arange(len(free)), self._references] = False
        return np.argwhere(free)

    @cached_property
    def _references(self) -> Array:
        """What each history's log odds are against: staying, or if that is forbidden the first permitted state."""
        permitted, origin = self.space.permitted, self.space.histories[:, -1]
        return np.where(permitted[origin, origin], origin, permitted[origin].argmax(axis=1)) * (
            self.order > 0
        )

    @cached_property
    def equations(self) -> Array:
        numbers = np.full((len(self.space.histories), self.k_states), -1)
        numbers[self._moves[:, 0] if self.order else slice(None), self._moves[:, 1]] = np.arange(
            len(self._moves)
        )
        return numbers

    def _parts(self) -> list[Part]:
        names = [
            f"logit[{self.space.history_name(history) if self.order else ''}->{to}]"
            for history, to in self._moves
        ]
        parts = [Part.build("transition", self.designs["transition"], names)]
        if "initial" in self.designs:
            parts.append(
                Part.build(
                    "initial",
                    self.designs["initial"],
                    [f"initial[{state}]" for state in range(1, self.k_states)],
                )
            )
        return [*parts, *(part for response in self.responses for part in response.parts(self.k_states))]

    @cached_property
    def response_columns(self) -> list[str]:
        return list(
            dict.fromkeys(name for response in self.responses for name in response.columns(self.spec.scope))
        )

    @cached_property
    def _standard(self) -> dict[str, tuple[float, float]]:
        """The centre and spread of the response behind each parameter that moves with it."""
        found = {}
        for response, y, observed in zip(self.responses, self.rows.y, self.rows.observed, strict=True):
            for name, column in zip(response.designs, np.atleast_2d(y), strict=False):
                if response.family.location and observed.any():
                    some = column[observed][:: int(observed.sum()) // 20_000 + 1]
                    some = np.append(some[~np.isnan(some)], [0.0] * bool(np.isnan(some).all()))
                    found[name] = float(some.mean()), float(some.std()) or 1.0
        return found

    def centre(self, part: str) -> float:
        return self._standard.get(part, (0.0, 1.0))[0]

    def unit(self, part: str) -> float:
        return self._standard.get(part, (0.0, 1.0))[1]

    def _emission(self, number: int) -> Emission:
        response, rows = self.responses[number], self.rows
        y, observed, evaluated = rows.y[number], rows.observed[number], rows.evaluated[number]
        if response.family.location:
            y = y - np.reshape(
                [self.centre(name) for name in list(response.designs)[: len(response.codes)]],
                (*y.shape[:-1], 1),
            )
        if not observed.all():
            y = np.where(
                observed,
                y,
                y[..., [np.argmax(observed)]] if observed.any() else 0.5 * (not response.family.discrete),
            )
        predictors = []
        for name in response.designs:
            design = self.bases[name].rows
            if design.shape[1] > 1:
                index = np.zeros(len(evaluated), dtype=int)
                index[evaluated] = self.sample.designs[name].index
                design = design.take(index, axis=1)
            predictors.append(Predictors(design, self.columns[name]))
        return Emission(response.family, y, None if observed.all() else observed, predictors)

    def first_law(self, design: Array, columns: Array) -> Start:
        size = len(self.space.histories)
        if self.order and self.starts_from_matrix:
            return StationaryStart(size, self.law(design, columns))
        repeated = np.flatnonzero(self.space.histories[:, 0] == self.space.histories[:, -1])
        return FreeStart.against_first(size, repeated, design, columns)

    @cached_property
    def sources(self) -> Sequence[Tracks]:
        sample, rows, heads = self.sample, self.rows, self.rows.starts[:-1]
        index = np.zeros(len(rows.rows), dtype=np.int64)
        index[rows.needs_matrix] = sample.designs["transition"].index if rows.needs_matrix.any() else 0
        part = "transition" if self.starts_from_matrix else "initial"
        start = self.first_law(self.bases[part].rows[None], self.columns[part])
        first_index = index[heads] if self.starts_from_matrix else sample.designs["initial"].index
        law = self.law(self.bases["transition"].rows[None], self.columns["transition"])
        if rows.spans is not None and self.order:
            lengths, ranks = np.unique(rows.spans, return_inverse=True)
            examples, combined = distinct_rows([(index, law.n_patterns), (ranks, len(lengths))], len(index))
            law, index = (
                replace(law.take(index[examples], 0 * examples), exponents=rows.spans[examples]),
                combined,
            )
        allowed = (
            None
            if rows.known is None
            else np.ascontiguousarray(np.where(self.space.allowed[rows.known], 0, -np.inf).T)
        )
        group = sample.units.of_group[sample.panel.group[rows.rows[heads]]]
        emissions = [self._emission(number) for number in range(len(self.responses))]
        tracks = Tracks(
            self.k_states,
            rows.starts,
            group,
            start,
            first_index,
            None,
            law,
            index,
            emissions,
            allowed,
            rows.rows,
            bool(self.layout.random),
        )
        return [tracks.by_unit()]

    def history_design(self, values: Values, n_rows: int) -> tuple[Array, Array]:
        rows = self.designs["transition"].evaluate(values, n_rows)
        return self.determined("transition", rows.matrix)[None], rows.index

    def averaged_rows(self, over: str) -> Array:
        if over in ("first", "initial"):
            heads = self.rows.rows[self.rows.starts[:-1]]
            return np.asarray(heads if over == "initial" else heads[changes(self.sample.panel.group[heads])])
        return self.sample.moves if over == "moves" else np.flatnonzero(self.sample.usable[over])

    @cached_property
    def evaluable(self) -> list[Array]:
        """For each response, marks the steps at which its designs are known."""
        found = [marks.copy() for marks in self.rows.evaluated]
        for response, marks in zip(self.responses, found, strict=True):
            at = np.flatnonzero(marks)
            for name in response.designs:
                rows = self.sample.designs[name]
                marks[at] &= ~np.isnan(self.determined(name, rows.matrix)).any(axis=0)[rows.index]
        return found

    def outcome_numbers(self) -> list[Array]:
        values = self.sample.values
        return [
            response.numbers(code, response_column(values, code))
            for response in self.responses
            for code in response.codes
        ]

    def views(self, estimate: Estimate | None, like: Any) -> dict[str, View]:
        w = self.working(estimate.point) if estimate is not None and estimate.drift.any() else None
        designs, rows = self.sample.designs, self.rows
        index = np.zeros(len(rows.rows), dtype=int)
        index[rows.needs_matrix] = designs["transition"].index
        law = self.law(self.bases["transition"].rows[None], self.columns["transition"])
        moves = (
            index
            if like.starts_from_matrix and self.starts_from_matrix
            else np.delete(index, rows.starts[:-1])
        )
        views = {
            f"from {history}": View(
                law.predictors.design[0],
                law.predictors.columns[history % len(law.origin)],
                moves,
                self.link,
                np.full(law.n_patterns, history % self.k_states),
                w,
            )
            for history in np.flatnonzero(like.space.possible)
        }
        if "initial" in self.designs or self.order == 0:
            part = "initial" if self.order else "transition"
            views["initial"] = View.of_first_state(
                self.bases[part].rows,
                self.columns[part],
                designs[part].index if self.order else index[rows.starts[:-1]],
                w,
            )
        for name in (name for response in self.responses for name in response.designs):
            views[name] = View(
                self.bases[name].rows, self.columns[name], designs[name].index, unit=self.unit(name)
            )
        return views

    def empty_cells(self, estimate: Estimate) -> list[str]:
        views = self.views(estimate, self)
        names = {
            f"from {history}": self.space.history_name(history)
            for history in np.flatnonzero(self.space.possible)
        } | {"initial": "start"}
        return [
            cell
            for key, name in names.items()
            if key in views
            for cell in views[key].empty_cells([name] * views[key].n_patterns, self.states)
        ]

    def description(self) -> dict[str, str]:
        pairs = zip(as_list(self.formula), self.responses, strict=True)
        others = {
            f"{response.name}.{name}": text
            for response in self.responses
            for name, text in response.family.formulas.items()
        }
        return {
            "Emissions": "; ".join(
                [
                    *(f"{text} ({item.family.name or type(item.family).__name__})" for text, item in pairs),
                    *(f"{name} {text}" for name, text in others.items()),
                ]
            ),
            "Transitions": f"{self.options['transition']}, order {self.order}",
            "States": self.space.description(),
            "First state": self.initial,
        }

    @property
    def is_labelled(self) -> bool:
        """Whether the options give the states a meaning, so that they cannot be exchanged."""
        masked = any(
            isinstance(item.family, Categorical) and not item.family.mask.all() for item in self.responses
        )
        return self.link.restricted or masked or self.options["known_states"] is not None

    def _chain_coefficients(self, w: Array, matrix: Array | None, first: Array | None) -> None:
        """Write a (history or state, destination) matrix and first-state log odds into ``w``."""
        if matrix is not None:
            logs, (history, to) = np.log(np.maximum(matrix, FLOOR)), self._moves.T
            at = history % len(matrix)
            w[self.columns["transition"]] = (logs[at, to] - logs[at, self._references[history]])[:, None]
        if first is not None and "initial" in self.designs:
            w[self.columns["initial"]] = first[:, None]

    def starts(self, coordinates: Coordinates, rng: Any = None) -> Starts:
        rng = np.random.default_rng(0 if rng is None else rng)
        labelled = self.is_labelled or coordinates.constraints is not None
        return Starts(self.likelihood, coordinates, self._chain_coefficients, labelled, self.order == 0, rng)

    def natural_start(self, given: dict[str, Any], exact: bool) -> Array:
        names = [name for response in self.responses for name in response.designs]
        check_options(
            given,
            ["transition", *(["initial"] if "initial" in self.designs else []), *names, *self.layout.names],
        )
        w = (
            np.zeros(self.n_working)
            if set(names) <= set(given)
            else self.coordinates.w(self.starts(self.coordinates).draw(0))
        )
        matrix = np.full((self.k_states,) * 2, 0.1 / self.k_states) + 0.9 * np.eye(self.k_states) * (
            self.order > 0
        )
        if "transition" in given:
            rows = (
                np.tile(given["transition"], (self.k_states, 1))
                if np.ndim(given["transition"]) == 1
                else given["transition"]
            )
            matrix = transition_rows(self.space, rows)
            if self.order == 0 and np.ptp(matrix, axis=0).max() > 1e-9:
                raise ValueError(
                    "A mixture (order=0) needs the same 'transition' probabilities in every row."
                )
        first = (
            initial_logits(given["initial"], self.k_states)
            if "initial" in given
            else np.zeros(self.k_states - 1)
        )
        self._chain_coefficients(w, matrix if exact else np.maximum(matrix, 1e-6), first)
        for response in self.responses:
            if set(response.designs) & set(given):
                current = [
                    w[self.columns[name]].mean(axis=1) + self.centre(name) for name in response.designs
                ]
                for name, eta in zip(response.designs, response.linked(given, current), strict=True):
                    if name in given:
                        w[self.columns[name]] = (eta - self.centre(name))[:, None]
        offsets = self.working_map[2] + self.by_part(self.centre)
        w = w + offsets * self.by_part(lambda part: part in given)
        if exact and not np.allclose(
            self.coordinates.w(self.coordinates.z(w))[self.by_part(lambda part: part in given)],
            w[self.by_part(lambda part: part in given)],
            atol=1e-6,
        ):
            raise ValueError(
                "The model cannot take those values: a shared parameter differs by state, or a formula has no intercept."
            )
        return w

    def maximise(
        self, coordinates: Coordinates, start: Array | None, settings: Settings
    ) -> tuple[Optimum, dict[str, Any]]:
        if settings.penalty is not None:
            raise ValueError("penalty='firth' is for MarkovLogit.")
        for response, y, observed in zip(self.responses, self.rows.y, self.rows.observed, strict=True):
            seen = np.atleast_2d(y)[: len(response.codes), observed]
            if (np.fmax.reduce(seen, axis=1) == np.fmin.reduce(seen, axis=1)).any() and (
                self.k_states > 1 or not response.family.discrete
            ):
                raise ValueError(
                    f"The response {response.name!r} has only one value, so it cannot tell states apart. Leave it out."
                )
        search = Search(self.starts(coordinates, settings.rng), settings.maxiter, settings.tick)
        try:
            optimum = search.run(None if start is None else coordinates.z(start), settings.n_starts)
        except Degenerate as failure:
            if failure.row is None:
                raise self.impossible(
                    coordinates.w(search.starts.draw(0) if start is None else coordinates.z(start))
                ) from None
            where = f", at {self.sample.panel.describe(failure.row)}" if failure.row >= 0 else ""
            raise ValueError(
                f"No start of {search.n_tried} reached a proper maximum with {self.k_states} states: {failure}{where}. Use "
                "fewer states or more starts, share the sd between states, or choose a family that allows for ties "
                "or outliers, such as student_t or a zero-inflated one."
            ) from None
        return optimum, {"n_starts": search.n_tried, "n_reached": search.n_reached}

    def other_starts(self, w: Array) -> list[Array]:
        if (
            not any(
                design.formula.random for response in self.responses for design in response.designs.values()
            )
            or self.k_states == 1
        ):
            return []
        # Without random effects the states may have been spent on the differences between groups.
        loosened = w.copy()
        self._chain_coefficients(loosened, 1 + 3 * np.eye(self.k_states), np.zeros(self.k_states - 1))
        return [loosened, self.coordinates.w(self.starts(self.coordinates).within_groups())]

    def relabelling(self, w: Array, like: Array | None) -> tuple[Array, Array] | None:
        order, offset = np.arange(self.k_states), np.zeros(len(w))
        emissions = self.sources[0].emissions
        if like is not None and not self.is_labelled:
            gaps = [
                (w[item.columns][None] - like[item.columns][:, None]) / self.unit(name)
                for response, emission in zip(self.responses, emissions, strict=True)
                for name, item in zip(response.designs, emission.predictors, strict=True)
            ]
            order = linear_sum_assignment(sum(np.minimum(gap**2, 9).mean(axis=2) for gap in gaps))[1]
        elif not self.is_labelled:
            emission = next((item for item in emissions if not item.family.circular), emissions[0])
            means = emission.family.mean(*emission.family.natural(emission.eta(w, None, order)))
            means = (wrap(means) if emission.family.circular else means).reshape(
                -1, self.k_states, means.shape[-1]
            )[0]
            order = np.argsort(
                means.mean(axis=1)
                if emission.observed is None or means.shape[1] == 1
                else means[:, emission.observed].mean(axis=1),
                kind="stable",
            )
        for emission in emissions:
            if emission.family.circular:
                columns = emission.predictors[0].columns
                angles = w[columns].mean(axis=1, keepdims=True)[order]
                offset[columns] = (
                    2
                    * np.pi
                    * np.rint(
                        (
                            (wrap(angles) if like is None else like[columns].mean(axis=1, keepdims=True))
                            - angles
                        )
                        / (2 * np.pi)
                    )
                )
        if np.array_equal(order, np.arange(self.k_states)) and not offset.any():
            return None
        return self.permutation(order), offset

    def permutation(self, order: Array) -> Array:
        """The linear map of working coefficients under which state ``order[k]`` becomes state ``k``."""
        identity = np.eye(self.n_working + 1)[:, :-1]
        matrix = np.zeros((self.n_working, self.n_working))
        for name, columns in self.columns.items():
            if name == "transition" and self.order:
                old = np.ravel_multi_index(
                    order[self.space.histories[self._moves[:, 0]]].T, (self.k_states,) * self.order
                )
                matrix[columns] = identity[columns[self.equations[old, order[self._moves[:, 1]]]]]
            elif name in ("transition", "initial"):
                logits = identity[np.vstack([np.full(columns.shape[1], -1), columns])[order]]
                matrix[columns] = logits[1:] - logits[0]
            else:
                matrix[columns] = identity[columns[order]]
        return matrix
