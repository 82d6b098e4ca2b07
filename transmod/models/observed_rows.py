"""Decide what each row of an observed chain contributes to the likelihood."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from transmod.arrays import Array, changes, latest
from transmod.chain import algebra
from transmod.checks import check_limit
from transmod.components.sample import Sample, Units, Weights, check_complete, count_unused, restrict
from transmod.components.states import StateSpace
from transmod.data import columns
from transmod.data.design import Rows
from transmod.data.factors import Values, Variable
from transmod.data.panel import Panel
from transmod.data.variables import PanelValues

if TYPE_CHECKING:
    from transmod.models.markov_logit import MarkovLogit


@dataclass
class ObservedRows:
    """The rows of a ``MarkovLogit`` by their role. The transition design is stacked in this order."""

    codes: Array
    """Each panel row's state, censoring label or -1."""
    absorbed: Array
    """Marks the rows after an absorbing state."""
    direct: Array
    """The rows whose history and outcome are both known."""
    summed: Array
    """The rows that the recursion runs over."""
    feasible: Array
    """(summed row, history): the histories that the data allow before it and that have somewhere to go."""
    opens: Array
    """Marks the summed rows whose history is known, so that they begin a track."""
    first_rows: Array
    """The first row of each group whose first states are modelled."""
    first_mask: Array
    equilibrium: Array
    """The histories at which each of those rows is evaluated for a stationary start."""
    origin: Array = field(init=False)
    """Of each pattern of the design."""

    def stacked_histories(self, space: StateSpace) -> Array:
        """The history at each row of the stacked design."""
        return np.concatenate(
            [
                self.history(space, self.direct),
                np.nonzero(self.feasible)[1],
                np.tile(self.equilibrium, len(self.first_rows)),
            ]
        )

    def history(self, space: StateSpace, rows: Array) -> Array:
        """The known history before each of some panel rows."""
        return sum(
            (self.codes[rows - lag] * len(space) ** (lag - 1) for lag in range(1, space.depth + 1)), 0 * rows
        )


def history_values(
    model: "MarkovLogit", values: Values, rows: Array, histories: Array, known: int = 0
) -> dict[Variable, Any]:
    """The design's variables at some rows. All but the first ``known`` take the given histories as their
    lags."""
    result = {
        variable: values[variable].take(rows)
        for variable in model.designs["transition"].variables
        if variable not in model.lags
    }
    for variable in model.lags:
        codes = model.space.histories[histories, -variable.steps] if len(histories) else histories
        if known:
            seen = values[variable].codes.take(rows[:known])
            codes = np.concatenate([seen, codes]) if len(histories) else seen
        result[variable] = columns.categorical(codes, model.space.labels, ordered=True)
    return result


def read_rows(model: "MarkovLogit", panel: Panel) -> tuple[Sample, ObservedRows]:
    space, design, name = model.space, model.designs["transition"], model.outcome
    panel, codes, absorbed = _read_states(model, panel)
    known = (codes >= 0) & (codes < len(space))
    values = PanelValues(
        panel, model.spec.scope, {name: columns.categorical(np.where(known, codes, -1), space.labels, True)}
    )
    values.counted = ~absorbed
    for item in model.designs.values():
        values.check_text(item)
    covariates = [item for item in design.variables if item not in model.lags and item.kind != "first"]
    if model.options["missing"] == "raise":
        check_complete(
            panel, [name, *(item.column for item in covariates if item.kind == "value")], ~absorbed
        )
    complete = values.present(Variable(name, steps=lag) for lag in range(1, space.depth + 1))
    present, compared = values.present(covariates), restrict(panel, model.only, "moves")
    if space.absorbing.any():
        _check_entries(model, values, covariates, np.flatnonzero(complete & known & ~absorbed), codes)

    weighted = model.options["freq_weights"] is not None or model.options["sampling_weights"] is not None
    informative = (codes >= 0) & ~absorbed
    need_weights = informative & (present & complete if model.is_plain else True)
    weights = Weights.read(
        panel, model.options, np.flatnonzero(need_weights) if weighted else codes[:0], model.is_plain
    )
    positive = weights.positive(panel.group) | model.every_row
    usable = present & compared & positive & ~absorbed & (panel.step >= space.depth)
    first_rows, first_mask = _first_states(model, values, codes, positive)
    begins = complete
    if len(first_rows) and model.gaps == "sum":
        begins = complete | ((panel.step == space.depth) & np.isin(panel.group, panel.group[first_rows]))
    alive = usable & (latest(usable & begins) > latest(~usable)) if model.gaps == "sum" else usable & complete
    if firsts := [item for item in design.variables if item.kind == "first"]:
        values.enter_at(alive & (known | (model.gaps == "sum")), space.depth)
        present &= values.present(firsts)
        alive &= present

    by_recursion = model.every_row and not model.is_plain
    is_direct = alive & complete & (known | model.every_row) & (not by_recursion)
    direct = np.flatnonzero(is_direct)
    summed = np.flatnonzero(alive & ~is_direct) if model.gaps == "sum" or by_recursion else direct[:0]
    if not model.every_row:
        summed = _until_last_seen(summed, complete[summed] | (panel.step[summed] == space.depth), codes)
    modelled = is_direct & known
    modelled[summed] = codes[summed] >= 0
    if model.is_new and not modelled.any():
        raise ValueError(
            f"There is no usable transition: no row has {name!r}, its {space.depth} previous values and "
            f"every covariate. Check that groups={panel.groups!r} and time={panel.time!r} are right, and the "
            "step."
        )
    moves = np.flatnonzero(modelled) if len(summed) else direct
    if len(first_rows):
        modelled |= informative & (panel.step < space.depth) & np.isin(panel.group, panel.group[first_rows])

    feasible, stationary = _feasible(model, values, codes, summed), model.initial == "stationary"
    equilibrium = (
        np.flatnonzero(space.possible & ~space.absorbing[space.histories[:, -1]]) if stationary else codes[:0]
    )
    rows = ObservedRows(
        codes, absorbed, direct, summed, feasible, complete[summed], first_rows, first_mask, equilibrium
    )
    designs = {"transition": _stacked_design(model, values, rows)}
    if "initial" in model.designs:
        designs["initial"] = model.designs["initial"].at(values, first_rows, model.lenient)
    reasons = {
        "after an absorbing state": absorbed,
        "missing outcome": codes < 0,
        "held back as history": panel.step < space.depth,
        "incomplete history": ~complete & (usable | (model.gaps == "drop")),
        "missing covariate": ~present,
        "zero weight": ~positive,
        "not in the compared fit": ~compared,
    }
    in_units = (
        np.flatnonzero(informative | model.every_row & (panel.source >= 0)) if model.random_column else direct
    )
    units = Units.read(panel, model.random_column, weights, in_units)
    comparable = {
        "moves": alive & (known if model.gaps == "drop" else _seen_later(panel, codes)),
        "first": np.zeros(len(panel), dtype=bool),
    }
    comparable["first"][first_rows] = True
    unused = count_unused(panel, modelled, reasons)
    sample = Sample(values, weights, units, modelled, moves, designs, comparable, unused)
    if model.gaps == "sum":
        sample.notes += _notes(panel, codes, summed, alive, present | absorbed)
    return sample, rows


def _read_states(model: "MarkovLogit", panel: Panel) -> tuple[Panel, Array, Array]:
    """The panel with a row for each step that is summed over, its codes, and the rows after absorption."""
    space, name = model.space, model.outcome
    codes = space.codes(name, model.outcome_values(panel), panel)
    _check_moves(space, name, panel, codes)
    absorbed = _absorbed(space, panel, codes)
    if model.gaps == "sum" and ((absent := panel.absent_steps() * ~absorbed).any() or codes.min() < 0):
        panel, given = panel.filled(absent, codes < 0), codes
        codes = np.full(len(panel), -1)
        codes[panel.source >= 0] = given
        absorbed = _absorbed(space, panel, codes)
    return panel, codes, absorbed


def _until_last_seen(summed: Array, opens: Array, codes: Array) -> Array:
    """Nothing is learned from the steps after a track's last observation."""
    track = np.cumsum(opens)
    next_seen = np.minimum.accumulate(np.where(codes[summed] >= 0, track, len(track) + 1)[::-1])[::-1]
    return np.asarray(summed[next_seen == track])


def _seen_later(panel: Panel, codes: Array) -> Array:
    """Mark the rows at or before their group's last observation."""
    return np.asarray(latest((codes >= 0)[::-1])[::-1] >= len(codes) - panel.starts[panel.group + 1])


def _notes(panel: Panel, codes: Array, summed: Array, alive: Array, present: Array) -> list[str]:
    unseen = np.count_nonzero(codes[summed] < 0)
    resumed = alive[1:] & ~alive[:-1] & (latest(alive)[:-1] >= panel.starts[panel.group[1:]])
    notes = [f"The likelihood sums over {unseen:,} unobserved steps."] * bool(unseen)
    if resumed.any() and not present.all():
        notes.append(
            f"At {resumed.sum():,} gaps a covariate is unknown, so the fit conditions on the next observed "
            "states."
        )
    return notes


def _absorbed(space: StateSpace, panel: Panel, codes: Array) -> Array:
    if not space.absorbing.any():
        return np.zeros(len(codes), dtype=bool)
    last = latest(np.isin(codes, np.flatnonzero(space.absorbing)))
    return np.asarray(np.append(-1, last[:-1]) >= panel.starts[panel.group])


def _check_moves(space: StateSpace, name: str, panel: Panel, codes: Array) -> None:
    """Refuse successive observations that no permitted path joins."""
    if space.permitted.all():
        return
    rows = np.flatnonzero(codes >= 0)
    allowed = space.allowed.astype(float)
    joined = [
        (allowed @ moves @ allowed.T) > 0 for moves in (space.permitted, algebra.reachable(space.permitted))
    ]
    pairs = codes[rows[:-1]], codes[rows[1:]]
    wrong = (
        ~np.where(np.diff(panel.step[rows]) == 1, joined[0][pairs], joined[1][pairs])
        & ~changes(panel.group[rows])[1:]
    )
    if wrong.any():
        at, labels = int(np.argmax(wrong)), [*space.labels, *space.censored]
        raise ValueError(
            f"{name!r} moves from {labels[pairs[0][at]]!r} to {labels[pairs[1][at]]!r} at "
            f"{panel.describe(rows[at + 1])}, which absorbing= or forbidden= rules out ({wrong.sum():,} such "
            "moves in all). Correct the data, or permit the move."
        )


def _check_entries(
    model: "MarkovLogit", values: PanelValues, covariates: list[Variable], rows: Array, codes: Array
) -> None:
    """Refuse to drop most deaths because nothing was measured at them."""
    entries = rows[model.space.absorbing[codes[rows]]]
    for variable in covariates if len(entries) and model.is_new else []:
        missing = columns.is_missing(values[variable])
        lost = np.count_nonzero(missing[entries] & ~missing[entries - 1])
        if lost > len(entries) / 2:
            raise ValueError(
                f"{variable} is missing at {lost:,} of the {len(entries):,} entries into an absorbing state, "
                "but present one row earlier, so dropping those rows would bias the fit. Use "
                f"lag({variable})."
            )


def _first_states(
    model: "MarkovLogit", values: PanelValues, codes: Array, positive: Array
) -> tuple[Array, Array]:
    """The first row of each group whose start is modelled, and the histories that its data allow."""
    panel, space = values.panel, model.space
    if model.initial == "conditional":
        return codes[:0], np.zeros((0, 0), dtype=bool)
    early = np.flatnonzero(panel.step < space.depth)
    seen = np.full((len(panel.labels), space.depth), -1)
    seen[panel.group[early], panel.step[early]] = codes[early]
    mask = space.allowed[seen[:, None], space.histories].all(axis=2) & space.possible
    rows = panel.starts[:-1]
    design = model.designs.get("initial", model.designs["transition"])
    needed = [item for item in design.variables if item not in model.lags or "initial" in model.designs]
    lacking = [item for item in needed if item.steps and item.kind == "value"]
    if lacking:
        raise ValueError(
            f"The first state's law needs {lacking[0]} at each group's first row, where it is unknown. Use "
            "initial='estimated' or a formula without lags."
        )
    informed = np.bincount(panel.group, codes >= 0) > 0 if model.gaps == "sum" else (seen >= 0).any(axis=1)
    keep = (informed | model.every_row) & (
        values.present(needed) & positive & restrict(panel, model.only, "first")
    )[rows]
    if model.is_new and not keep.any():
        raise ValueError(
            f"No group's first row has {model.outcome!r} and the covariates of its law. Use "
            "initial='conditional'."
        )
    return rows[keep], mask[keep]


def _feasible(model: "MarkovLogit", values: PanelValues, codes: Array, summed: Array) -> Array:
    if len(summed) == 0:
        return np.zeros((0, 0), dtype=bool)
    space = model.space
    check_limit("design cells", 20 * len(summed) * len(space.histories), "Use gaps='drop' or a lower order.")
    feasible = np.tile(space.possible & ~space.absorbing[space.histories[:, -1]], (len(summed), 1))
    for lag in range(1, space.depth + 1):
        feasible &= space.allowed[codes[summed - lag]][:, space.histories[:, -lag]]
    return feasible


def _stacked_design(model: "MarkovLogit", values: PanelValues, rows: ObservedRows) -> Rows:
    """Evaluate the design at every (row, history) that the likelihood needs, and note each pattern's
    origin."""
    which, histories = np.nonzero(rows.feasible)
    at = np.concatenate([rows.direct, rows.summed[which], np.repeat(rows.first_rows, len(rows.equilibrium))])
    histories = np.concatenate([histories, np.tile(rows.equilibrium, len(rows.first_rows))])
    origin = (
        np.roll(rows.codes.astype(np.int8), 1).take(rows.direct)
        if model.space.depth
        else np.zeros(len(rows.direct), dtype=int)
    )
    origin = np.concatenate([origin, (histories % len(model.space)).astype(np.int8)])
    stacked = history_values(model, values, at, histories, len(rows.direct))
    design = model.designs["transition"].evaluate(
        stacked, len(at), lenient=[*model.lenient, model.outcome], split=origin
    )
    rows.origin = np.zeros(design.matrix.shape[1], dtype=int)
    rows.origin[design.index] = origin
    return design
