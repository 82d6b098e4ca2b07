"""A hidden Markov model over many tracks."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, ClassVar

import numpy as np

from transmod.arrays import Array, changes
from transmod.chain.links import Multinomial
from transmod.checks import check_choice, check_count, check_limit
from transmod.components.layout import Part, prefixed
from transmod.components.responses import Response, as_family, find_categories, response_column
from transmod.components.sample import Sample
from transmod.components.states import StateSpace, as_list
from transmod.components.views import View
from transmod.data.design import Design
from transmod.data.factors import Values, Variable
from transmod.data.formula import Formula, parse, quote
from transmod.data.panel import Panel
from transmod.estimation.estimate import Estimate
from transmod.estimation.laws import FreeStart, Start, StationaryStart
from transmod.estimation.likelihood import Evaluation
from transmod.estimation.tracks import Tracks
from transmod.families import Categorical, Family, MultivariateGaussian
from transmod.models import hidden_fit, hidden_labels, hidden_sources
from transmod.models.base import PanelModel
from transmod.models.hidden_results import HMMPooledResults
from transmod.models.hidden_rows import followed, read_rows
from transmod.models.spec import COMMON_OPTIONS, Spec, frame_from_arrays, initial_formula, right_hand_side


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
    initial : {"estimated", "stationary", "conditional"} or formula
        The law of the first state. ``"conditional"`` estimates it too, and accepts the bias of treating a
        first response that is only a lag as unrelated to the random effects.
    order : {0, 1, 2}
        Of the hidden chain. Order 0 is a mixture, whose first rows have their own law only if ``initial`` is
        a formula. With order 2, a track's second state is drawn as if its first had lasted two steps, unless
        the start is stationary.
    absorbing, forbidden
        States that are never left, and ``(from, to)`` moves of probability zero.
    known_states : str
        A column with the state where it is known, and missing values elsewhere.
    exact : state, list or False
        The absorbing states whose time of entry is known, from ``known_states`` or an emission mask.
    censored : dict
        Labels in ``known_states`` that stand for a set of states.
    restart : bool
        Begin a new track where a transition covariate is unknown. By default that is an error. With a lagged
        response and random effects, also go on after a missing response.
    infer_covariates : bool
        Whether clocks such as age, and covariates that all tracks share, are known at an absent step.
    other_groups : {"all", "earlier"}
        With effects by a column that tracks nest in, which other tracks of its level inform a prediction.
    correlated : bool
        Whether the random effects of different logits correlate. By default they do not.
    freq_weights, sampling_weights : str
        Columns with one weight for each track.
    missing : {"drop", "complete", "raise"}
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
    defaults: ClassVar[dict[str, Any]] = {
        **COMMON_OPTIONS,
        "k_states": 2,
        "family": "gaussian",
        "transition": "~ 1",
        "initial": "estimated",
        "order": 1,
        "known_states": None,
    }

    def __init__(self, endog: Any, exog: Any = None, exog_transition: Any = None, **options: Any) -> None:
        frame, responses, covariates = frame_from_arrays(endog, exog)
        names: list[str] = []
        if exog_transition is not None:
            frame, _, names = frame_from_arrays(frame, exog_transition, stem="z")
            options["transition"] = "~ " + " + ".join(["1", *map(quote, names)])
        right, left = " + ".join(["1", *map(quote, covariates)]), list(map(quote, responses))
        if isinstance(as_family(as_list(options.get("family", "gaussian"))[0]), MultivariateGaussian):
            left = [" + ".join(left)]
        self._from_frame(
            [f"{name} ~ {right}" for name in left],
            frame,
            options,
            {},
            arrays={"endog": responses, "exog": covariates, "exog_transition": names},
        )

    @staticmethod
    def _emissions(spec: Spec) -> list[tuple[Formula, Family]]:
        formulas, families = as_list(spec.formula), as_list(spec.options["family"])
        if not formulas or len(families) not in (1, len(formulas)):
            raise ValueError(
                f"There are {len(formulas)} emission formulas and {len(families)} families. Give one for "
                "each."
            )
        return [
            (parse(text), as_family(families[number % len(families)])) for number, text in enumerate(formulas)
        ]

    @staticmethod
    def _initial(option: Any) -> Formula | None:
        formula = initial_formula(option, ["estimated", "stationary", "conditional"])
        return parse("~ 1") if option == "conditional" else formula

    @classmethod
    def _formulas(cls, spec: Spec) -> list[Formula]:
        emissions = cls._emissions(spec)
        initial = cls._initial(spec.options["initial"])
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
        self.space = StateSpace.build(list(range(size)), max(self.order, 1), options)
        self.link = Multinomial(self.space.permitted.T, None)
        if options["censored"] and options["known_states"] is None:
            raise ValueError("censored names labels of known_states=, so give that column too.")
        if self.order == 0 and self.link.restricted:
            raise ValueError("A mixture (order=0) has no moves, so it takes no absorbing or forbidden.")
        transition = right_hand_side("transition", options["transition"])
        initial = self._initial(options["initial"])
        if not transition.terms or (initial and not initial.terms):
            raise ValueError(
                "The transition and initial formulas each need a term, such as the intercept in '~ 1'."
            )
        self._design("transition", transition)
        self.starts_from_matrix = initial is None or (self.order == 0 and "~" not in options["initial"])
        self.initial = (
            "stationary"
            if self.starts_from_matrix
            else {"conditional": "estimated"}.get(options["initial"], options["initial"])
        )
        if initial and not self.starts_from_matrix:
            self._design("initial", initial)
        else:
            self.space.check_one_equilibrium()
        emissions = self._emissions(self.spec)
        if self.is_new:
            values = self.values_in(self.panel)
            self.learned["categories"] = [find_categories(values, *emission) for emission in emissions]
        depth = max(Design(formula, self.spec.scope).deepest_lag for formula, _ in emissions)
        if self.is_new and any("first(" in str(formula) for formula, _ in emissions):
            self.learned["first_steps"] = depth
        self.responses = [
            Response.declare(
                formula.with_first_steps(self.learned.get("first_steps", 1)),
                family,
                size,
                categories,
                self._design,
            )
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

    def lags_beside_effects(self, response: Response) -> list[Variable]:
        """The response's own lags and first values, if it has both a lag and a random effect."""
        designs, own = response.designs.values(), response.columns(self.spec.scope)
        found = [item for design in designs for item in design.variables if item.column in own]
        lagged = any(item.kind == "value" for item in found)
        return found if lagged and any(design.formula.random for design in designs) else []

    def silent(self, response: Response) -> Array:
        """Mark the absorbing states in which a response is never measured, as in the dead."""
        return np.asarray(
            self.learned.get("silent", {}).get(response.name, np.zeros(self.k_states, dtype=bool))
        )

    def _check_first_states(self) -> None:
        super()._check_first_states()
        for response in self.responses if self.options["initial"] != "conditional" else []:
            if (own := self.lags_beside_effects(response)) and not any(item.kind == "first" for item in own):
                raise ValueError(
                    "With a lag of the response and a random effect, treating the first response as "
                    f"unrelated to the effect biases the lag's coefficient. Add first({own[0].column}) to "
                    "the formula. To accept the bias, give initial='conditional'."
                )

    followed = followed

    def _read(self, panel: Panel) -> Sample:
        sample, self.rows = read_rows(self, panel)
        return sample

    @cached_property
    def moves(self) -> Array:
        """The (history, destination) of each transition equation."""
        space = self.space
        if self.order == 0:
            return np.array([(0, state) for state in range(1, len(space))], dtype=int).reshape(-1, 2)
        origin = space.histories[:, -1]
        free = space.permitted[origin] & (space.possible | (space.histories[:, 0] == origin))[:, None]
        free[np.arange(len(free)), self.references] = False
        return np.argwhere(free)

    @cached_property
    def references(self) -> Array:
        """What each history's log odds are against: staying, or if that is forbidden the first permitted
        state."""
        permitted, origin = self.space.permitted, self.space.histories[:, -1]
        return np.where(permitted[origin, origin], origin, permitted[origin].argmax(axis=1)) * (
            self.order > 0
        )

    @cached_property
    def equations(self) -> Array:
        numbers = np.full((len(self.space.histories), self.k_states), -1)
        numbers[self.moves[:, 0] if self.order else slice(None), self.moves[:, 1]] = np.arange(
            len(self.moves)
        )
        return numbers

    def _parts(self) -> list[Part]:
        names = [
            f"logit[{self.space.history_name(history) if self.order else ''}->{to}]"
            for history, to in self.moves
        ]
        owners = {
            name: f"logit[{history % self.k_states}->{to}]"
            for name, (history, to) in zip(names, self.moves, strict=True)
        }
        # So that test_order's fits are nested.
        tied = self.order == 2 and self.options.get("first_order_effects")

        def label(equation: str, column: str, term: str, is_random: bool) -> str:
            return prefixed(owners[equation] if is_random and tied else equation, column)

        parts = [Part.build("transition", self.designs["transition"], names, label)]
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
    def angles(self) -> list[str]:  # type: ignore[override]
        means = [next(iter(item.designs)) for item in self.responses if item.family.circular]
        return [
            name for name, (part, term) in self.layout.terms.items() if part in means and term == "Intercept"
        ]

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

    def total(self, w: Array, order: int) -> Evaluation:
        return (self.windows.likelihood if self.windows.are_exact(w) else self.likelihood).total(w, order)

    def laws(self) -> Array:
        laws, moves = super().laws(), self.columns["transition"]
        laws[moves] = moves[np.searchsorted(self.moves[:, 0], self.moves[:, 0])]
        for response in self.responses:
            numbers = [self.columns[name] for name in response.designs]
            for own in numbers:
                laws[own] = numbers[0] if isinstance(response.family, Categorical) else own
        return laws

    def first_law(self, design: Array, columns: Array) -> Start:
        size = len(self.space.histories)
        if self.order and self.starts_from_matrix:
            return StationaryStart(size, self.law(design, columns))
        repeated = np.flatnonzero(self.space.histories[:, 0] == self.space.histories[:, -1])
        return FreeStart.against_first(size, repeated, design, columns)

    @cached_property
    def sources(self) -> Sequence[Tracks]:
        return hidden_sources.sources(self)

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
                marks[at] &= ~np.isnan(self.determined(name, rows.matrix).sum(axis=0))[rows.index]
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
            part = "transition" if self.starts_from_matrix else "initial"
            views["initial"] = View.of_first_state(
                self.bases[part].rows,
                self.columns[part],
                index[rows.starts[:-1]] if self.starts_from_matrix else designs[part].index,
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
            for history in np.flatnonzero(self.space.possible).tolist()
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

    natural_start = hidden_fit.natural_start

    maximise = hidden_fit.maximise

    other_starts = hidden_fit.other_starts

    relabelling = hidden_labels.relabelling
