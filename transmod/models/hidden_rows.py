"""Lay a panel out as the tracks of a hidden chain."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from transmod.arrays import Array, changes, latest
from transmod.components.responses import response_column
from transmod.components.sample import Sample, Units, Weights, check_complete, count_unused, restrict
from transmod.data import columns
from transmod.data.design import Design, Rows
from transmod.data.panel import Panel
from transmod.data.variables import PanelValues

if TYPE_CHECKING:
    from transmod.models.hmm import HMMPooled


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


def _with_absent_steps(model: "HMMPooled", panel: Panel) -> tuple[Panel, Array | None]:
    """Add rows for absent steps. Unless the matrix changes with time, a few rows stand for a gap of any
    length."""
    absent, design = panel.absent_steps(), model.designs["transition"]
    values = PanelValues(panel, model.spec.scope)
    blank = np.ones(len(panel), dtype=bool)
    for code in (code for response in model.responses for code in response.codes):
        blank &= columns.is_missing(response_column(values, code))
    if not absent.any() and not blank.any():
        return panel, None
    timed = any(item.column == panel.time and item.kind == "value" for item in design.variables)
    rows = absent if timed else np.minimum(absent, 8 + model.deepest_lag)
    filled = panel.filled(rows, blank)
    spans = filled.absent_steps() + 1
    return filled, spans if spans.max() > 1 else None


def read_rows(model: "HMMPooled", panel: Panel) -> tuple[Sample, HiddenRows]:
    panel, spans = _with_absent_steps(model, panel)
    values, given = PanelValues(panel, model.spec.scope), panel.source >= 0
    for design in model.designs.values():
        values.check_text(design)
    if model.options["missing"] == "raise":
        names = [
            item.column
            for design in model.designs.values()
            for item in design.variables
            if item.kind != "mean"
        ]
        check_complete(panel, [*model.response_columns, *names], given)
    responses = [response.read(values, given) for response in model.responses]
    has_response = np.logical_or.reduce([present for _, present in responses])
    informative = np.flatnonzero(has_response)
    weights = Weights.read(panel, model.options, informative, by_row=False)
    positive = weights.positive(panel.group) | (not model.is_new)
    in_time = panel.step >= model.held_back
    compared = restrict(panel, model.only, "steps")
    rows, opens, movable = _steps(model, values, in_time & positive & compared)
    needs_matrix = movable[rows] if opens.all() else ~opens | model.starts_from_matrix
    designs = {"transition": _transition_design(model, values, rows[needs_matrix], bool((~opens).any()))}
    if "initial" in model.designs:
        designs["initial"] = _initial_design(model.designs["initial"], values, rows[opens])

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
        _known(model, panel, rows),
    )
    whole = slice(None) if len(rows) == len(panel) else rows
    modelled, notes = np.zeros(len(panel), dtype=bool), []
    for response, (y, present) in zip(model.responses, responses, strict=True):
        complete = inside & values.present(
            item for design in response.designs.values() for item in design.variables
        )
        usable[response.name] = observed = present & complete & restrict(panel, model.only, response.name)
        if model.is_new and not observed.any():
            raise ValueError(
                f"No row has both the response {response.name!r} and its covariates. Check them for missing "
                "values."
            )
        evaluated = complete if model.every_row else observed
        for name, design in response.designs.items():
            designs[name] = design.at(values, np.flatnonzero(evaluated), model.lenient)
        hidden.y.append(y[..., whole])
        hidden.observed.append(observed[whole])
        hidden.evaluated.append(evaluated[whole])
        modelled |= observed
        if len(responses) > 1 and (left_out := np.count_nonzero(given & inside & ~observed)):
            notes.append(f"{response.name} or its covariates are missing in {left_out:,} rows.")
    if n_restarts := len(hidden.starts) - 1 - np.count_nonzero(changes(panel.group[rows])):
        notes.append(f"{n_restarts:,} tracks begin afresh where a transition covariate is unknown.")
    if n_absent := int(np.sum(~given[rows] if hidden.spans is None else hidden.spans * ~given[rows])):
        notes.append(f"The chain runs on through {n_absent:,} absent steps.")
    reasons = {
        "missing response": ~has_response,
        "held back as history": ~in_time,
        "zero weight": ~positive,
        "not in the compared fit": ~compared,
        "missing covariate": given,
    }
    units = Units.read(
        panel, model.random_column, weights, informative if model.is_new else np.flatnonzero(given)
    )
    moves = rows[needs_matrix if opens.all() else ~opens]
    return Sample(
        values,
        weights,
        units,
        modelled,
        moves,
        designs,
        usable,
        count_unused(panel, modelled, reasons),
        notes,
    ), hidden


def _steps(model: "HMMPooled", values: PanelValues, inside: Array) -> tuple[Array, Array, Array]:
    """The panel rows that are steps, which of them begin a track, and where the matrix is known."""
    panel, design = values.panel, model.designs["transition"]
    movable = values.present(design.variables) & restrict(panel, model.only, "moves")
    opens = inside & (changes(panel.group) | ~np.append(False, inside[:-1]))
    unknown = inside & ~movable & (~opens | model.starts_from_matrix)
    if unknown.any():
        if not model.options["restart"]:
            row = int(np.argmax(unknown))
            lacking = next(item for item in design.variables if columns.is_missing(values[item])[row])
            first = " A first row needs it too, unless initial='estimated'." * bool(opens[row])
            raise ValueError(
                f"The transition covariate {lacking} is unknown in {unknown.sum():,} rows or absent steps, "
                f"such as {panel.describe(row)}. Fill it in, use a covariate that is constant in the track "
                f"or a function of time, or give restart=True to begin a new track there.{first}"
            )
        # A new track begins at a row of the data, and at one with a matrix if its first law needs that.
        broken, can_begin = unknown | opens, (panel.source >= 0) & (movable | (not model.starts_from_matrix))
        inside = inside & (latest(can_begin) >= latest(broken))
        opens = inside & (broken | ~np.append(False, inside[:-1]))
    rows = np.flatnonzero(inside)
    if len(rows) == 0:
        raise ValueError(
            "No row is left to model, once lags, weights and unknown covariates are allowed for."
        )
    return rows, opens[rows], movable


def _transition_design(model: "HMMPooled", values: PanelValues, rows: Array, any_move: bool) -> Rows:
    design = model.designs["transition"]
    if model.is_new and not any_move and (len(rows) == 0 or (model.order > 0 and len(model.space) > 1)):
        raise ValueError(
            "There is no usable transition: every track has one row. Check that "
            f"groups={values.panel.groups!r} is right, or fit a mixture with order=0."
        )
    return design.at(values, rows)


def _initial_design(design: Design, values: PanelValues, rows: Array) -> Rows:
    for variable in design.variables:
        lacking = columns.is_missing(values[variable])[rows]
        if lacking.any():
            raise ValueError(
                f"{variable} is needed for the first state, but is missing at the start of {lacking.sum():,} "
                f"tracks, such as {values.panel.describe(rows[np.argmax(lacking)])}. Fill it in, or drop "
                "those tracks."
            )
    return design.at(values, rows)


def _known(model: "HMMPooled", panel: Panel, rows: Array) -> Array | None:
    name = model.options["known_states"]
    return None if name is None else model.space.codes(name, panel.observed(name), panel)[rows]
