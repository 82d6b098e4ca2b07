"""Lay a panel out as the tracks of a hidden chain."""

from dataclasses import dataclass

import numpy as np

from transmod.components.sample import Sample
from transmod.components.states import allows_any
from transmod.core.sample_builder import SampleBuilder, after_first_run
from transmod.data import columns
from transmod.data.design import Design, Rows
from transmod.data.panel import Panel
from transmod.data.variables import PanelValues
from transmod.hidden.structure import HiddenStructure
from transmod.support.arrays import Array, changes, latest

_ROWS_FOR_A_GAP = 8
"""A longer gap is crossed by a power of the matrix, which by then is cheaper than a row for each step."""


@dataclass
class HiddenRows:
    """The steps of the chain. Arrays are by step, unless they say otherwise."""

    rows: Array
    """Each step's row in the panel."""
    starts: Array
    spans: Array | None
    """How many moves lead into each step, if ever more than one."""
    needs_matrix: Array
    """Marks the steps at which the transition design is evaluated."""
    y: list[Array]
    observed: list[Array]
    evaluated: list[Array]
    """For each response, marks the steps at which its designs are evaluated."""
    known: Array | None
    """The code of the known state, or -1."""
    living: Array | None
    """Marks the steps that are known not to be in an ``exact`` state."""
    is_padded: bool
    """Whether rows without data, after a track's end, have been left out."""


def _with_absent_steps(structure: HiddenStructure, panel: Panel) -> tuple[Panel, Array | None]:
    """Add rows for absent steps. Unless the matrix changes with time, a few rows stand for a gap of any
    length."""
    absent, blank = panel.absent_steps(), ~structure.followed(panel)
    if not absent.any() and not blank.any():
        return panel, None
    filler = structure.filler
    moving = [
        panel.time,
        *(name for name, course in filler.known.items() if course.kind in ("clock", "shared")),
    ]
    timed = any(
        item.column in moving and item.kind == "value" for item in structure.designs["transition"].variables
    )
    rows = (
        absent
        if timed or structure.space.exact
        else np.minimum(absent, _ROWS_FOR_A_GAP + structure.deepest_lag)
    )
    filled = panel.filled(rows, blank, filler)
    spans = filled.absent_steps() + 1
    return filled, spans if spans.max() > 1 else None


def read_rows(structure: HiddenStructure, panel: Panel) -> tuple[Sample, HiddenRows]:
    panel, spans = _with_absent_steps(structure, panel)
    lagged = [item for item in structure.variables if item.column in structure.response_columns]
    builder = SampleBuilder(structure, panel, {item.column: panel.observed(item.column) for item in lagged})
    values, given, notes = builder.values, panel.source >= 0, builder.notes
    names = [item.column for item in structure.variables if not item.is_mean]
    builder.check_complete([*structure.response_columns, *names], given)
    responses = [response.read(values, given) for response in structure.responses]
    has_response = np.logical_or.reduce([present for _, present in responses])
    positive = builder.weigh(has_response, by_row=False) | (not structure.is_new)
    in_time = panel.step >= structure.held_back
    compared = builder.compared("steps")
    if any(item.kind != "value" for item in structure.variables):
        with_history = values.present(item for item in lagged if item.kind == "value")
        values.enter_at(in_time & with_history & (has_response | ~has_response.any()), structure.held_back)
        values.held_back = values.held_back | ~compared
    name = structure.options["known_states"]
    known = None if name is None else structure.space.codes(name, panel.observed(name), panel)
    has_data = has_response if known is None else has_response | (known >= 0)
    rows, opens, movable, is_padded = _steps(structure, builder, in_time & positive & compared, has_data)
    living = _living(structure, panel, has_data, known, responses)
    needs_matrix = movable[rows] if opens.all() else ~opens | structure.starts_from_matrix
    designs = {"transition": _transition_design(structure, values, rows[needs_matrix], bool((~opens).any()))}
    if "initial" in structure.designs:
        designs["initial"] = _initial_design(structure.designs["initial"], values, rows[opens])

    inside = np.zeros(len(panel), dtype=bool)
    inside[rows] = True
    usable = {"steps": inside, "moves": movable}
    hidden = HiddenRows(
        rows,
        np.append(np.flatnonzero(opens), len(rows)),
        None if spans is None else np.where(opens, 1, spans[rows]),
        needs_matrix,
        [],
        [],
        [],
        None if known is None else known[rows],
        None if living is None else living[rows],
        is_padded,
    )
    whole = slice(None) if len(rows) == len(panel) else rows
    modelled, cut = np.zeros((2, len(panel)), dtype=bool)
    of_moves = structure.designs["transition"]
    builder.note_filled_terms(of_moves, of_moves.variables, inside & movable & (panel.step > 0))
    for response, (y, present) in zip(structure.responses, responses, strict=True):
        complete = np.logical_and.reduce([inside, *map(builder.usable, response.designs.values())])
        observed = present & complete & builder.compared(response.name)
        conditioned = any(item.kind == "first" for item in structure.lags_beside_effects(response))
        if conditioned and not (structure.options["restart"] or structure.every_row):
            later = after_first_run(panel, observed, observed)[1]
            observed, cut = observed & ~later, cut | later
        usable[response.name] = observed
        if structure.is_new and known is not None:
            shown, seen = (
                np.isin(np.arange(len(structure.space)), known[marks]) for marks in (present, given)
            )
            structure.learned.setdefault("silent", {})[response.name] = (
                structure.space.absorbing & seen & ~shown
            )
        if structure.held_back and (
            count := np.count_nonzero(present & inside & ~complete & ~values.panel.before_first(observed))
        ):
            notes.append(
                f"{response.name} is not modelled in {count:,} rows that lack a lag, so they say nothing of "
                "the state."
            )
        for design in response.designs.values():
            builder.note_filled_terms(design, design.variables, observed)
        if structure.is_new and not observed.any():
            raise ValueError(
                f"No row has both the response {response.name!r} and its covariates. Check them for missing "
                "values."
            )
        evaluated = complete if structure.every_row else observed
        for name, design in response.designs.items():
            designs[name] = design.at(values, np.flatnonzero(evaluated), structure.lenient)
        hidden.y.append(y[..., whole])
        hidden.observed.append(observed[whole])
        hidden.evaluated.append(evaluated[whole])
        modelled |= observed
        if len(responses) > 1 and (left_out := np.count_nonzero(given & inside & ~observed)):
            notes.append(f"{response.name} or its covariates are missing in {left_out:,} rows.")
    builder.warn_of_cut_rows(cut, modelled)
    if n_restarts := len(hidden.starts) - 1 - np.count_nonzero(changes(panel.group[rows])):
        notes.append(f"{n_restarts:,} tracks begin afresh where a transition covariate is unknown.")
    if n_absent := int(np.sum(~given[rows] if hidden.spans is None else hidden.spans * ~given[rows])):
        notes.append(f"The chain runs on through {n_absent:,} absent steps.")
    reasons = {
        "missing response": ~has_response,
        "held back as history": ~in_time,
        "zero weight": ~positive,
        "not in the compared fit": ~compared,
        "after a gap that cannot be summed over": cut,
        "missing covariate": given,
    }
    moves, need_unit = (
        rows[needs_matrix if opens.all() else ~opens],
        has_response if structure.is_new else given,
    )
    return builder.finish(modelled, moves, designs, usable, reasons, need_unit), hidden


def _without_padding(
    structure: HiddenStructure, values: PanelValues, inside: Array, movable: Array, has_data: Array
) -> Array:
    """Leave out the rows after a track's last data, and those before its first if the chain cannot run there.

    Predictions keep the rows after it, as far as the chain can run.
    """
    panel = values.panel
    if has_data.all() or not has_data.any():
        return inside
    early, late = panel.before_first(has_data), ~panel.up_to_last(has_data)
    if not structure.options["restart"]:
        heads = changes(panel.group)
        stuck = ~movable & np.where(heads, early & structure.starts_from_matrix, np.roll(early, 1))
        if "initial" in structure.designs:
            stuck |= heads & early & ~values.usable(structure.designs["initial"])
        inside = inside & ~(early & np.isin(panel.group, panel.group[stuck]))
    if not structure.every_row:
        return np.asarray(inside & ~late)
    design, rows = structure.designs["transition"], np.flatnonzero(late & movable)
    stuck = late & ~movable & ~changes(panel.group)
    found = design.at(values, rows, structure.spec.scope.columns)
    stuck[rows] = np.isnan(found.matrix.sum(axis=0))[found.index]  # A level that the fit never saw.
    return np.asarray(inside & panel.before_first(stuck))


def _steps(
    structure: HiddenStructure, builder: SampleBuilder, wanted: Array, has_data: Array
) -> tuple[Array, Array, Array, bool]:
    """The panel rows that are steps, which of them begin a track, where the matrix is known, and whether
    there was padding."""
    panel, values, design = builder.panel, builder.values, structure.designs["transition"]
    movable = builder.usable(design) & builder.compared("moves")
    inside = _without_padding(structure, values, wanted, movable, has_data)
    is_padded = bool((wanted & ~inside).any())
    opens = inside & (changes(panel.group) | ~np.append(False, inside[:-1]))
    unknown = inside & ~movable & (~opens | structure.starts_from_matrix)
    if unknown.any():
        if not structure.options["restart"]:
            row = int(np.argmax(unknown))
            lacking = next(
                (item for item in design.variables if columns.is_missing(values[item])[row]), design.formula
            )
            first = " A first row needs it too, unless initial='estimated'." if opens[row] else ""
            raise ValueError(
                f"The transition covariate {lacking} is unknown in {unknown.sum():,} rows or absent steps, "
                f"such as {panel.describe(row)}. Fill it in, use a covariate that is constant in the track, "
                f"a clock or the same for all tracks, or give restart=True to begin a new track there.{first}"
            )
        # A new track begins at a row of the data, and at one with a matrix if its first law needs that.
        broken, can_begin = (
            unknown | opens,
            (panel.source >= 0) & (movable | (not structure.starts_from_matrix)),
        )
        inside = inside & (latest(can_begin) >= latest(broken))
        opens = inside & (broken | ~np.append(False, inside[:-1]))
    rows = np.flatnonzero(inside)
    if len(rows) == 0:
        raise ValueError(
            "No row is left to model, once lags, weights and unknown covariates are allowed for."
        )
    return rows, opens[rows], movable, is_padded


def _transition_design(structure: HiddenStructure, values: PanelValues, rows: Array, any_move: bool) -> Rows:
    design = structure.designs["transition"]
    if (
        structure.is_new
        and not any_move
        and (len(rows) == 0 or (structure.order > 0 and len(structure.space) > 1))
    ):
        raise ValueError(
            "There is no usable transition: every track has one row. Check that "
            f"groups={values.panel.groups!r} is right, or fit a mixture with order=0."
        )
    return design.at(values, rows)


def _initial_design(design: Design, values: PanelValues, rows: Array) -> Rows:
    unusable = ~values.usable(design)[rows]
    for variable in design.variables:
        lacking = unusable & columns.is_missing(values[variable])[rows]
        if lacking.any():
            raise ValueError(
                f"{variable} is needed for the first state, but is missing at the start of {lacking.sum():,} "
                f"tracks, such as {values.panel.describe(rows[np.argmax(lacking)])}. Fill it in, or drop "
                "those tracks."
            )
    return design.at(values, rows)


def _living(
    structure: HiddenStructure,
    panel: Panel,
    has_data: Array,
    known: Array | None,
    responses: list[tuple[Array, Array]],
) -> Array | None:
    """Mark the steps that ``exact`` keeps out of its states, and refuse entries whose time is in doubt."""
    space = structure.space
    if not space.absorbing.any() or len(space) == 1 or not has_data.any():
        return None
    allowed = np.ones((len(panel), len(space)), dtype=bool) if known is None else space.allowed[known]
    for response, (y, present) in zip(structure.responses, responses, strict=True):
        if response.family.names_states:
            allowed[present] &= response.family.possible_states(y[..., present], len(space))
    ended = ~allows_any(allowed, ~space.absorbing)
    if structure.options["exact"] is None and not structure.every_row:
        entries = ended & np.roll(panel.before_first(ended) & ~has_data & ~panel.before_first(has_data), 1)
        if len(rows := np.flatnonzero(entries & ~changes(panel.group))):
            raise space.undated_entry(int(np.argmax(allowed[rows[0]])), panel.describe(rows[0]), len(rows))
    if not space.exact:
        return None
    entered = ~allows_any(allowed, ~space.is_exact)
    if structure.is_new and not entered.any():
        raise ValueError("exact needs rows that show the entry, through known_states= or an emission mask.")
    return np.asarray(panel.before_first(entered) & panel.up_to_last(has_data))
