"""A Markov chain of observed states, fitted as a regression on its own past."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd

from transmod.arrays import Array, changes
from transmod.chain.links import LATENT, Cumulative, Multinomial
from transmod.checks import check_choice, check_count, check_limit, nearest
from transmod.components.sample import Sample
from transmod.components.states import StateSpace, as_list, find_states
from transmod.components.views import View
from transmod.data import columns
from transmod.data.columns import Column
from transmod.data.design import Design
from transmod.data.factors import Values, Variable
from transmod.data.formula import Formula, RandomTerm, column_name, parse, quote
from transmod.data.panel import Panel
from transmod.errors import NoAnswerError
from transmod.estimation.estimate import Estimate
from transmod.estimation.laws import FreeStart, Start, StationaryStart
from transmod.estimation.likelihood import Evaluation, Source
from transmod.estimation.rows import Counts, Transitions
from transmod.inference.summary import has_matrix
from transmod.models import counts as count_tables
from transmod.models import observed_fit, observed_parts
from transmod.models.base import PanelModel
from transmod.models.markov_results import MarkovLogitResults
from transmod.models.observed_rows import followed, history_values, read_rows
from transmod.models.observed_sources import direct_source, track_sources
from transmod.models.spec import COMMON_OPTIONS, Spec, frame_from_arrays, initial_formula


class MarkovLogit(PanelModel):
    """A Markov chain of any order, as a regression of each state on earlier states and covariates.

    Most users call ``from_formula``, which takes the same options.

    Parameters
    ----------
    endog : array_like
        The state in each row.
    exog : array_like, optional
        Covariates. The model is ``endog ~ lags(endog, order) + exog``, with an intercept.
    order : int
        The order of the chain. With a formula it is the deepest lag of the outcome.
    **options
        Those below.

    Other Parameters
    ----------------
    groups, time, step, tolerance
        The subject, the time, one step of the chain, and how far a time may be off the grid of steps.
    states : list
        The states in order. By default the Categorical's order, else sorted.
    family : {"multinomial", "ordinal"}
        Multinomial covers binary. Ordinal is ``link(P(Y <= k)) = cut - x'beta``.
    link : {"logit", "probit", "cloglog"}
        The last two are for binary and ordinal outcomes.
    reference : {"first", "stay"}
        What a multinomial's log odds are against.
    nonproportional : str or list of str
        Ordinal terms whose effect differs by threshold.
    absorbing, forbidden
        States that are never left, and ``(from, to)`` moves of probability zero.
    exact : state, list or False
        The absorbing states whose time of entry is known, as with dated deaths. It must be given if somebody
        enters one right after a missed step.
    censored : dict
        Labels that stand for a set of states, such as ``{"alive": ["well", "ill"]}``.
    initial : {"conditional", "estimated", "stationary"} or formula
        How the first states enter the likelihood. By default they are conditioned on.
    gaps : {"drop", "sum"}
        Drop rows with an incomplete history, or sum over the unseen states. The default is ``"sum"`` with
        an absorbing state, random effects or ``censored``, else ``"drop"``.
    infer_covariates : bool
        Whether clocks such as age, and covariates that all groups share, are known at a missed step.
    restart : bool
        With random effects, go on after a gap that cannot be summed over, which biases the lags.
    other_groups : {"all", "earlier"}
        With effects by a column that groups nest in, which other groups of its level inform a prediction.
    hold_back : int
        Steps of history that a row needs, if more than the order.
    correlated : bool
        Whether the random effects of different logits correlate. By default only with ``reference="first"``.
    freq_weights, sampling_weights : str
        Columns of weights.
    missing : {"drop", "complete", "raise"}
        Drop a row if a term is missing, or if any column that a term reads is. The summary counts them.

    Examples
    --------
    >>> import transmod as tm
    >>> wheeze = tm.datasets.load_wheeze()
    >>> model = tm.MarkovLogit.from_formula("wheeze ~ lag(wheeze)", wheeze, groups="id", time="age")
    >>> model.fit().transition_matrix().round(3)  # doctest: +NORMALIZE_WHITESPACE
    to        0      1
    from
    0     0.913  0.087
    1     0.536  0.464
    """

    results_class = MarkovLogitResults
    is_hidden = False
    defaults: ClassVar[dict[str, Any]] = {
        **COMMON_OPTIONS,
        "states": None,
        "family": "multinomial",
        "link": "logit",
        "reference": "first",
        "nonproportional": None,
        "initial": None,
        "hold_back": None,
        "gaps": None,
    }

    def __init__(self, endog: Any, exog: Any = None, order: int = 1, **options: Any) -> None:
        frame, responses, covariates = frame_from_arrays(endog, exog)
        if len(responses) != 1:
            raise ValueError("endog must be one column of states.")
        outcome = quote(responses[0])
        history = f"lags({outcome}, {order})" if check_count("order", order, 0) else "1"
        self._from_frame(
            f"{outcome} ~ {' + '.join([history, *map(quote, covariates)])}",
            frame,
            options,
            {},
            arrays={"endog": responses, "exog": covariates},
        )

    @classmethod
    def from_counts(cls, table: Any, formula: str | None = None, **options: Any) -> Self:
        """Build a model from a published table of transitions.

        Parameters
        ----------
        table : DataFrame or array_like
            Counts with the origin in rows and the destination in columns, as ``transition_counts`` gives
            them. An index of several levels is a history, oldest first.
        formula : str, optional
            In terms of ``state``. By default, one law for each history.
        **options
            The options of the class, apart from those that describe a panel.
        """
        frame, states, depth = count_tables.to_panel(table)
        options = {"states": states, "hold_back": depth, **options}
        formula = formula or f"state ~ lags(state, {depth})"
        return cls.from_formula(
            formula, frame, groups="cell", time="step", freq_weights="count", eval_env=1, **options
        )

    def transition_counts(self, order: int | None = None, by_time: bool = False) -> pd.DataFrame:
        """Count the observed transitions, with the origin in rows.

        Parameters
        ----------
        order : int, optional
            The length of the history, oldest state first. By default the model's order, and at least 1.
        by_time : bool
            Add an outer index level for the time that each move leads into.
        """
        return count_tables.transition_counts(
            self, max(self.order, 1) if order is None else check_count("order", order), by_time
        )

    @classmethod
    def _formulas(cls, spec: Spec) -> list[Formula]:
        initial = initial_formula(
            spec.options["initial"] or "conditional", ["conditional", "estimated", "stationary"]
        )
        return [parse(spec.formula), *([initial] if initial else [])]  # type: ignore[arg-type]

    def _declare(self) -> None:
        options = self.options
        check_choice("family", options["family"], ["multinomial", "ordinal"])
        check_choice("link", options["link"], LATENT)
        check_choice("reference", options["reference"], ["first", "stay"])
        check_choice("gaps", options["gaps"], [None, "drop", "sum"])
        formula, *initial = self._formulas(self.spec)
        self.outcome = self._outcome_name(formula)
        self.is_ordinal = options["family"] == "ordinal"
        if self.is_ordinal and () not in formula.terms:
            formula = replace(formula, terms=((), *formula.terms))  # The cuts are its intercepts.
        if not formula.terms:
            raise ValueError(f"The formula {self.formula!r} has no terms.")
        self.initial = options["initial"] or "conditional"
        depth = self._read_order(Design(formula, self.spec.scope))
        self._design("transition", formula.with_first_steps(depth))
        if initial:
            if any(term.terms != ((),) for term in initial[0].random) or (
                initial[0].random and not formula.random
            ):
                raise ValueError(
                    "The first state takes the random effects of the transitions. Give it no others."
                )
            self._design(
                "initial",
                replace(
                    initial[0],
                    random=tuple(RandomTerm(((),), term.group, False) for term in formula.random[:1]),
                ),
            )
        if self.is_new:
            self.learned["states"] = self._find_states()
        self.space = StateSpace.build(self.learned["states"], depth, options)
        needs_sums = formula.random or options["censored"] or self.space.absorbing.any()
        self.gaps = (options["gaps"] or ("sum" if needs_sums else "drop")) if depth else "drop"
        if self.initial == "stationary":
            self.space.check_one_equilibrium()
        self._choose_link()

    def _outcome_name(self, formula: Formula) -> str:
        code = formula.outcome or ""
        name = column_name(code[2:-1] if code.startswith("C(") else code) if code else None
        if name is None:
            raise ValueError(
                f"The left-hand side of {self.formula!r} must be one column, so that lag() can refer to it. "
                "Compute the state in the data first."
            )
        scope = self.spec.scope
        if (found := scope.find(name)) is None:
            raise ValueError(f"The data have no column {name!r}. {nearest(name, scope.columns)}")
        return found

    def _read_order(self, design: Design) -> int:
        """Set the order, and return how many steps of history each row needs."""
        own = [item for item in design.variables if item.column == self.outcome]
        if any(item.steps == 0 for item in own):
            raise ValueError(
                f"The outcome cannot predict itself. Use lag({self.outcome}) or first({self.outcome})."
            )
        self.lags = [item for item in own if item.kind == "value"]
        self.order = max((item.steps for item in self.lags), default=0)
        options, conditioned = self.options, len(own) > len(self.lags)
        self.ties_first_to_effects = bool(
            self.order and design.formula.random and (conditioned or self.initial != "conditional")
        )
        if self.order and design.formula.random and not conditioned and options["initial"] is None:
            raise ValueError(
                "With a lag of the outcome and a random effect, treating the first state as unrelated to the "
                f"effect biases the lag's coefficient. Add first({self.outcome}) to the formula, or model "
                "the first state with initial='estimated'. To accept the bias, give initial='conditional'."
            )
        if conditioned and self.initial == "stationary":
            raise ValueError(
                f"first({self.outcome}) conditions on the first state, so it cannot be stationary too."
            )
        needs_origin = any(
            options[name] is not None and len(as_list(options[name]))
            for name in ("absorbing", "forbidden", "censored")
        )
        needs_origin |= options["reference"] == "stay" or self.initial != "conditional" or conditioned
        held = (
            0 if options["hold_back"] is None else check_count("hold_back", options["hold_back"], self.order)
        )
        check_limit("steps of lag", held, "Lower hold_back.")
        return max(self.order, held, int(needs_origin), design.deepest_lag * conditioned)

    def outcome_values(self, panel: Panel) -> Column:
        return panel.observed(self.outcome)

    def _find_states(self) -> list[Any]:
        values = self.outcome_values(self.panel)
        dtype = columns.read(self.panel.frame, self.outcome).dtype
        declared = isinstance(dtype, pd.CategoricalDtype) and (dtype.ordered or not self.is_ordinal)
        states = find_states(
            self.outcome,
            values,
            self.options["states"],
            self.options["censored"] or {},
            self.is_ordinal,
            declared,
        )
        if len(states) < 2 or (
            self.options["states"] is not None and len(pd.unique(values[~columns.is_missing(values)])) < 2
        ):
            raise ValueError(
                f"Column {self.outcome!r} has only one observed state, or none, so there are no moves to "
                "model. Check the outcome and any filter."
            )
        return states

    def _choose_link(self) -> None:
        options, permitted = self.options, self.space.permitted.T
        if options["nonproportional"] and not self.is_ordinal:
            raise ValueError("nonproportional is for family='ordinal'.")
        if not self.is_ordinal and options["link"] == "logit":
            self.link = Multinomial(permitted, options["reference"])
            return
        if options["reference"] == "stay":
            raise ValueError("reference='stay' is for family='multinomial' with link='logit'.")
        if not self.is_ordinal and len(self.space) > 2:
            raise ValueError(
                f"link={options['link']!r} is for binary and ordinal outcomes. Use 'logit' or "
                "family='ordinal'."
            )
        self.link = Cumulative(permitted, options["link"], downward=not self.is_ordinal)

    def _read(self, panel: Panel) -> Sample:
        sample, self.rows = read_rows(self, panel)
        return sample

    @property
    def is_plain(self) -> bool:
        """Whether the rows are independent, so that no recursion is needed."""
        return self.rows.are_independent

    followed = followed

    _parts = observed_parts.parts

    def _ordered_coefficients(self) -> list[str]:
        names = super()._ordered_coefficients()
        if self.is_ordinal:
            place = self.parts[0].labelled("fixed")
            names.sort(key=lambda name: place.get(name, len(names)))
        return names

    def _correlated(self) -> bool:
        chosen = self.options["correlated"]
        return bool(self.options["reference"] == "first" if chosen is None else chosen)

    @cached_property
    def cell_information(self) -> Array | None:
        return observed_parts.information(self)

    _effective = observed_parts.effective

    @property
    def relevant(self) -> Array:
        return (
            super().relevant if self.cell_information is None else np.diagonal(self.cell_information) > 1e-9
        )

    @property
    def response_columns(self) -> list[str]:
        return [self.outcome]

    @property
    def equations(self) -> Array:
        return np.tile(np.arange(self.link.n_predictors), (len(self.space.histories), 1))

    @cached_property
    def direct(self) -> Transitions:
        return direct_source(self)

    @cached_property
    def sources(self) -> Sequence[Source]:
        if (
            not self.is_new
            and not self.every_row
            and np.isnan(self.sample.designs["transition"].matrix).any()
        ):
            raise NoAnswerError(
                "These data have a history that the fit never saw as an origin, so their likelihood is "
                "unknown. If its state is never left, refit with absorbing=."
            )
        return [self.direct, *track_sources(self)]

    @cached_property
    def counts(self) -> Counts:
        return self.direct.collapsed(self.sample.units.weights)

    @property
    def only_counts(self) -> bool:
        return len(self.sources) == 1

    @cached_property
    def _tracks(self) -> Any:
        return type(self.likelihood)(self.sources[1:], self.likelihood.weights)

    def total(self, w: Array, order: int) -> Evaluation:
        if self.only_counts:
            return self.counts.total(w, order)
        return Evaluation(
            *(a + b for a, b in zip(self.counts.total(w, order), self._tracks.total(w, order), strict=True))
        )

    def history_design(self, values: Values, n_rows: int) -> tuple[Array, Array]:
        space, design = self.space, self.designs["transition"]
        examples, index = design.distinct(values, n_rows, skip=self.lags)
        size = len(space.histories)
        check_limit(
            "design cells",
            size * len(examples) * len(design.names),
            "Give at= for the continuous covariates.",
        )
        stacked = history_values(
            self, values, np.tile(examples, size), np.repeat(np.arange(size), len(examples))
        )
        rows = design.evaluate(stacked, size * len(examples), lenient=[self.outcome])
        matrix = (
            self.determined("transition", rows.matrix)
            .take(rows.index, axis=1)
            .reshape(-1, size, len(examples))
            .swapaxes(0, 1)
        )
        matrix[(space.permitted.sum(axis=1) == 1)[space.histories[:, -1]]] = 0
        return matrix, index

    def first_law(self, design: Array, columns: Array) -> Start:
        size = len(self.space.histories)
        if self.initial == "stationary":
            return StationaryStart(size, self.law(design, columns))
        return FreeStart.against_first(size, np.flatnonzero(self.space.possible), design, columns)

    def averaged_rows(self, over: str) -> Array:
        if over == "direct":
            return self.rows.direct
        if over != "first":
            return self.sample.moves if over == "moves" else self.rows.first_rows
        lags = (Variable(self.outcome, steps=lag) for lag in range(max(self.space.depth, 1)))
        rows = np.flatnonzero(self.sample.values.present(lags))
        return np.asarray(rows[changes(self.sample.panel.group[rows])])

    def first_histories(self, rows: Array) -> Array:
        return self.rows.history(self.space, rows + 1) if self.space.depth else self.rows.codes[rows]

    def may_be_unseen(self, history: int) -> bool:
        return not self.has_data or history not in self.rows.history(self.space, self.rows.direct)

    def outcome_numbers(self) -> list[Array]:
        ranks = np.argsort(np.argsort([str(label) for label in [*self.states, *self.space.censored]]))
        return [np.append(ranks, np.nan)[self.rows.codes]]

    def views(self, estimate: Estimate | None, like: Any) -> dict[str, View]:
        w = self.working(estimate.point) if estimate is not None and estimate.drift.any() else None
        index = self.sample.designs["transition"].index[: len(self.rows.direct) + self.rows.feasible.sum()]
        views = {
            "transition": View(
                self.bases["transition"].rows,
                self.columns["transition"],
                index,
                self.link,
                self.rows.origin,
                w,
            )
        }
        if "initial" in self.designs:
            views["initial"] = View.of_first_state(
                self.bases["initial"].rows, self.columns["initial"], self.sample.designs["initial"].index, w
            )
        return views

    def empty_cells(self, estimate: Estimate) -> list[str]:
        view, names = self.views(estimate, self)["transition"], np.zeros(len(self.rows.origin), dtype=int)
        if not has_matrix(self):
            return view.empty_cells([str(self.states[origin]) for origin in self.rows.origin], self.states)
        names[self.sample.designs["transition"].index] = self.rows.stacked_histories(self.space)
        return view.empty_cells(
            np.array(
                [
                    self.space.history_name(history) if self.space.depth else "any"
                    for history in range(len(self.space.histories))
                ]
            )[names],
            self.states,
        )

    def description(self) -> dict[str, str]:
        family = "ordinal" if self.is_ordinal else "binary" if len(self.space) == 2 else "multinomial"
        against = ", against staying" * (self.options["reference"] == "stay")
        return {
            "Formula": str(self.formula),
            "Model": f"Markov chain of order {self.order}, {family} {self.options['link']}{against}",
            "States": self.space.description(),
            "First state": self.initial,
        }

    natural_start = observed_fit.natural_start

    maximise = observed_fit.maximise
