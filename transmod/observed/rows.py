"""Decide what each row of an observed chain contributes to the likelihood."""

from dataclasses import dataclass, field

import numpy as np

from transmod.components.sample import Sample
from transmod.components.states import StateSpace
from transmod.core.sample_builder import SampleBuilder, after_first_run
from transmod.data import columns
from transmod.data.clock import describe_step
from transmod.data.design import Rows
from transmod.data.factors import Variable
from transmod.data.panel import Panel
from transmod.data.variables import PanelValues
from transmod.observed.absorption import (
    after_absorption,
    check_entries,
    check_moves,
    is_absorbing,
    known_to_be_alive,
)
from transmod.observed.structure import ObservedStructure, history_values
from transmod.support.arrays import Array, changes, latest
from transmod.support.checks import check_limit


@dataclass
class ObservedRows:
    """The rows of an observed chain by their role. The transition design is stacked in this order."""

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
    living: Array
    """Marks the unseen or censored steps that are known not to be in an ``exact`` state."""
    has_gaps: bool
    """Whether ``gaps="sum"`` makes any difference."""
    are_independent: bool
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
            (self.codes[rows - lag] * len(space) ** (lag - 1) for lag in range(1, space.depth + 1)),
            np.zeros_like(rows),
        )


def followed_rows(structure: ObservedStructure, panel: Panel) -> Array:
    codes = structure.space.codes(structure.outcome, structure.outcome_values(panel), panel)
    return np.asarray(
        (codes >= 0)
        & ~after_absorption(structure.space, panel, codes)
        & ~is_absorbing(structure.space, codes)
    )


def read_rows(structure: ObservedStructure, panel: Panel) -> tuple[Sample, ObservedRows]:
    space, design, name, options = (
        structure.space,
        structure.designs["transition"],
        structure.outcome,
        structure.options,
    )
    panel, codes, absorbed = _read_states(structure, panel)
    known, sums = (codes >= 0) & (codes < len(space)), structure.gaps == "sum"
    builder = SampleBuilder(
        structure, panel, {name: columns.categorical(np.where(known, codes, -1), space.labels, ordered=True)}
    )
    values = builder.values
    values.ended = absorbed
    # These depend on where each group's modelled rows begin, so they are read once that is known.
    of_entry = [item for item in design.variables if item.kind != "value"]
    covariates = [item for item in design.variables if item not in structure.lags and item.kind == "value"]
    builder.check_complete([name, *(item.column for item in covariates)], ~absorbed)
    complete = values.present(Variable(name, steps=lag) for lag in range(1, space.depth + 1))
    present = builder.usable(design, [*structure.lags, *of_entry])
    compared, informative = builder.compared("moves"), (codes >= 0) & ~absorbed
    living = known_to_be_alive(structure, panel, codes, absorbed)
    if space.absorbing.any() and not structure.every_row:
        check_entries(structure, values, covariates, present, complete & ~absorbed & ~present, codes, living)

    has_gaps = sums and bool(
        (~known & ~absorbed).any()
        and (~known & ~absorbed & (structure.every_row | panel.up_to_last(codes >= 0))).any()
    )
    independent = not has_gaps and structure.initial == "conditional" and not design.formula.random
    by_row = independent or (
        structure.every_row and structure.initial == "conditional" and not design.formula.random
    )
    positive = (
        builder.weigh(informative & present & complete if by_row else informative, by_row)
        | structure.every_row
    )
    usable = present & compared & positive & ~absorbed & (panel.step >= space.depth)
    modelled_start = np.zeros(len(panel), dtype=bool)
    if structure.initial != "conditional":
        values.held_back = panel.step < space.depth
    first_rows, first_mask = _first_states(structure, builder, codes, living, positive)
    if len(first_rows):
        modelled_start = (panel.step == space.depth) & np.isin(panel.group, panel.group[first_rows])
    if sums:
        alive = usable & (latest(usable & (complete | modelled_start)) > latest(~usable))
    else:
        alive = usable & complete
    cut = np.zeros(len(panel), dtype=bool)
    must_cut = sums and structure.ties_first_to_effects and not (options["restart"] or structure.every_row)
    if of_entry or must_cut:
        idle, later = after_first_run(panel, alive, informative | living)
        entered = alive & (known | sums) if options["restart"] else alive & ~idle
        if must_cut and structure.initial != "conditional":
            cut = alive & (latest(~alive | changes(panel.group)) >= latest(modelled_start))
        elif must_cut:
            cut = later
        alive &= ~cut
        values.enter_at(entered, space.depth)
        if of_entry:
            present &= builder.usable(design, structure.lags)
            alive &= present

    by_recursion = structure.every_row and not independent
    is_direct = alive & complete & (known | structure.every_row) & (not by_recursion)
    direct = np.flatnonzero(is_direct)
    summed = np.flatnonzero(alive & ~is_direct) if sums or by_recursion else direct[:0]
    if not structure.every_row:
        summed = _until_last_seen(
            summed, complete[summed] | (panel.step[summed] == space.depth), (codes >= 0) | living
        )
    modelled = is_direct & known
    modelled[summed] = codes[summed] >= 0
    if structure.is_new and not modelled.any():
        raise ValueError(
            f"There is no usable transition: no row has {name!r}, its {space.depth} previous values and "
            f"every covariate. Check that groups={panel.groups!r} and time={panel.time!r} are right, and the "
            "step."
        )
    if structure.is_new and structure.only is None:
        _check_inferred_step(structure, modelled, absorbed)
    builder.warn_of_cut_rows(cut & informative, modelled)
    moves = np.flatnonzero(modelled) if len(summed) else direct
    if len(first_rows):
        modelled |= informative & (panel.step < space.depth) & np.isin(panel.group, panel.group[first_rows])

    feasible, stationary = _feasible(structure, values, codes, summed), structure.initial == "stationary"
    equilibrium = (
        np.flatnonzero(space.possible & ~space.absorbing[space.histories[:, -1]]) if stationary else codes[:0]
    )
    rows = ObservedRows(
        codes,
        absorbed,
        direct,
        summed,
        feasible,
        complete[summed],
        first_rows,
        first_mask,
        equilibrium,
        living,
        has_gaps or bool(cut.any()),
        independent,
    )
    designs = {"transition": _stacked_design(structure, values, rows)}
    if "initial" in structure.designs:
        designs["initial"] = structure.designs["initial"].at(values, first_rows, structure.lenient)
    reasons = {
        "after an absorbing state": absorbed,
        "missing outcome": codes < 0,
        "held back as history": panel.step < space.depth,
        "after a gap that cannot be summed over": cut,
        "incomplete history": ~complete & (usable | (structure.gaps == "drop")),
        "missing covariate": ~present,
        "zero weight": ~positive,
        "not in the compared fit": ~compared,
    }
    comparable = {
        "moves": alive & (known if structure.gaps == "drop" else panel.up_to_last(codes >= 0)),
        "first": np.zeros(len(panel), dtype=bool),
    }
    comparable["first"][first_rows] = True
    if has_gaps:
        builder.notes += _notes(
            values, covariates, codes, summed, ~(alive | cut | absorbed) & compared & positive
        )
    builder.note_filled_terms(design, covariates, is_direct)
    need_unit = informative | (panel.source >= 0) if structure.every_row else informative
    return builder.finish(modelled, moves, designs, comparable, reasons, need_unit), rows


def _read_states(structure: ObservedStructure, panel: Panel) -> tuple[Panel, Array, Array]:
    """The panel with a row for each step that is summed over, its codes, and the rows after absorption."""
    space, name = structure.space, structure.outcome
    codes = space.codes(name, structure.outcome_values(panel), panel)
    check_moves(space, name, panel, codes)
    absorbed = after_absorption(space, panel, codes)
    absent, blank = np.zeros(len(panel), dtype=int), np.zeros(len(panel), dtype=bool)
    if structure.gaps == "sum":
        absent, blank = panel.absent_steps() * ~absorbed, codes < 0
    if (
        space.absorbing.any()
        and structure.options["infer_covariates"]
        and structure.options["missing"] != "raise"
    ):
        # Nothing is measured at a death, but its sex and age are known.
        entries = np.flatnonzero(is_absorbing(space, codes) & ~absorbed)
        for item in (item for item in structure.variables if item.kind == "value" and item.steps == 0):
            blank[entries] |= columns.is_missing(panel.column(item.column).take(entries))
    if absent.any() or blank.any():
        panel, given = panel.filled(absent, blank, structure.filler), codes
        codes = np.full(len(panel), -1)
        codes[panel.source >= 0] = given
        absorbed = after_absorption(space, panel, codes)
    return panel, codes, absorbed


def _until_last_seen(summed: Array, opens: Array, seen: Array) -> Array:
    """Nothing is learned from the steps after a track's last observation."""
    track = np.cumsum(opens)
    next_seen = np.minimum.accumulate(np.where(seen[summed], track, len(track) + 1)[::-1])[::-1]
    return np.asarray(summed[next_seen == track])


def _notes(
    values: PanelValues, covariates: list[Variable], codes: Array, summed: Array, lost: Array
) -> list[str]:
    notes, seen = [], codes >= 0
    if unseen := np.count_nonzero(~seen[summed]):
        notes.append(f"The likelihood sums over {unseen:,} unobserved steps.")
    in_gap = ~seen & ~values.panel.before_first(seen) & values.panel.up_to_last(seen)
    unknown = [
        str(item)
        for item in covariates
        if (columns.is_missing(values[item]) & (in_gap | np.roll(in_gap, 1))).any()
    ]
    if unknown and (count := np.count_nonzero(seen & lost & np.roll(in_gap, 1))):
        notes.append(
            f"At {count:,} gaps a covariate is unknown ({', '.join(unknown)}), so they are not summed over."
        )
    return notes


def _first_states(
    structure: ObservedStructure, builder: SampleBuilder, codes: Array, living: Array, positive: Array
) -> tuple[Array, Array]:
    """The first row of each group whose start is modelled, and the histories that its data allow."""
    panel, space = builder.panel, structure.space
    if structure.initial == "conditional":
        return codes[:0], np.zeros((0, 0), dtype=bool)
    early = np.flatnonzero(panel.step < space.depth)
    seen = np.full((len(panel.labels), space.depth), -1)
    seen[panel.group[early], panel.step[early]] = codes[early]
    mask = space.allowed[seen[:, None], space.histories].all(axis=2) & space.possible
    for row in early[living[early]] if space.exact else []:
        mask[panel.group[row]] &= ~np.isin(space.histories[:, panel.step[row]], space.exact)
    rows = panel.starts[:-1]
    design = structure.designs.get("initial", structure.designs["transition"])
    needed = [
        item for item in design.variables if item not in structure.lags or "initial" in structure.designs
    ]
    lacking = [item for item in needed if item.steps and item.kind == "value"]
    if lacking:
        raise ValueError(
            f"The first state's law needs {lacking[0]} at each group's first row, where it is unknown. Use "
            "initial='estimated' or a formula without lags."
        )
    informed = (
        np.bincount(panel.group, codes >= 0) > 0 if structure.gaps == "sum" else (seen >= 0).any(axis=1)
    )
    present = builder.usable(design, [item for item in design.variables if item not in needed])
    keep = (informed | structure.every_row) & (present & positive & builder.compared("first"))[rows]
    if structure.is_new and not keep.any():
        raise ValueError(
            f"No group's first row has {structure.outcome!r} and the covariates of its law. Use "
            "initial='conditional'."
        )
    return rows[keep], mask[keep]


def _feasible(structure: ObservedStructure, values: PanelValues, codes: Array, summed: Array) -> Array:
    if len(summed) == 0:
        return np.zeros((0, 0), dtype=bool)
    space = structure.space
    check_limit("design cells", 20 * len(summed) * len(space.histories), "Use gaps='drop' or a lower order.")
    feasible = np.tile(space.possible & ~space.absorbing[space.histories[:, -1]], (len(summed), 1))
    for lag in range(1, space.depth + 1):
        feasible &= space.allowed[codes[summed - lag]][:, space.histories[:, -lag]]
    return feasible


def _stacked_design(structure: ObservedStructure, values: PanelValues, rows: ObservedRows) -> Rows:
    """Evaluate the design at every (row, history) that the likelihood needs, and note each pattern's
    origin."""
    which, histories = np.nonzero(rows.feasible)
    at = np.concatenate([rows.direct, rows.summed[which], np.repeat(rows.first_rows, len(rows.equilibrium))])
    histories = np.concatenate([histories, np.tile(rows.equilibrium, len(rows.first_rows))])
    origin = (
        np.roll(rows.codes.astype(np.int8), 1).take(rows.direct)
        if structure.space.depth
        else np.zeros(len(rows.direct), dtype=int)
    )
    origin = np.concatenate([origin, (histories % len(structure.space)).astype(np.int8)])
    stacked = history_values(structure, values, at, histories, len(rows.direct))
    design = structure.designs["transition"].evaluate(
        stacked, len(at), lenient=[*structure.lenient, structure.outcome], split=origin
    )
    rows.origin = np.zeros(design.matrix.shape[1], dtype=int)
    rows.origin[design.index] = origin
    return design


def _check_inferred_step(structure: ObservedStructure, modelled: Array, absorbed: Array) -> None:
    """Refuse to lose most moves to a step that the caller never chose."""
    panel = structure.panel
    if structure.options["step"] is not None or not structure.space.depth or panel.step.max() < 2:
        return
    n_moves = np.count_nonzero(panel.step > 0) - np.count_nonzero(absorbed)
    n_across = np.count_nonzero(panel.absent_steps())
    if n_across > n_moves / 2 > modelled.sum():
        raise ValueError(
            f"With the inferred step of {describe_step(panel.clock.rule)}, {n_across:,} of the {n_moves:,} "
            "moves span a missed step and would be lost. Give step= if that is right, with gaps='sum' to "
            "use them. "
            'Otherwise give a longer step with tolerance=, or step="wave" or "row".'
        )
