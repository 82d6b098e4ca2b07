"""What absorbing states and forbidden moves say of an observed chain's rows, and which data they rule out."""

import numpy as np

from transmod.chain import algebra
from transmod.components.states import StateSpace, allows_any
from transmod.data import columns
from transmod.data.factors import Variable
from transmod.data.panel import Panel
from transmod.data.variables import PanelValues
from transmod.observed.structure import ObservedStructure
from transmod.support.arrays import Array, changes, latest

_LEAST_EXCESS, _Z_OF_EXCESS = 0.03, 4
"""Deaths lack a covariate more often than other rows only if by this share, and by this many errors."""


def is_absorbing(space: StateSpace, codes: Array) -> Array:
    return np.isin(codes, np.flatnonzero(space.absorbing))


def known_to_be_alive(structure: ObservedStructure, panel: Panel, codes: Array, absorbed: Array) -> Array:
    """Mark the steps that ``exact`` keeps out of its states, and refuse entries whose time is in doubt."""
    space, options, living = structure.space, structure.options, np.zeros(len(codes), dtype=bool)
    if not space.absorbing.any():
        return living
    seen = codes >= 0
    inside = ~panel.before_first(seen) & ~absorbed
    if options["exact"] is None and options["gaps"] is None and not structure.every_row:
        may_go_on = allows_any(space.allowed, ~space.absorbing)
        rows = np.flatnonzero(
            seen & ~may_go_on[codes] & ~absorbed & ~changes(panel.group) & np.roll(inside, 1)
        )
        before = codes[rows - 1]
        rows = rows[may_go_on[before] & allows_any(space.allowed[before], space.allowed[codes[rows]])]
        if len(rows):
            raise space.undated_entry(
                int(np.argmax(space.allowed[codes[rows[0]]])), panel.describe(rows[0]), len(rows)
            )
    if not space.exact:
        return living
    could_be_either = allows_any(space.allowed, space.is_exact) & allows_any(space.allowed, ~space.is_exact)
    seen_later = np.roll(panel.up_to_last(seen), -1) & ~np.roll(changes(panel.group), -1)
    living = could_be_either[codes] & seen_later & ~absorbed
    if structure.gaps == "drop" and ((living & inside).any() or (panel.absent_steps() * ~absorbed).any()):
        raise ValueError(
            "exact needs gaps='sum': dropping the missed steps would keep too many of the entries."
        )
    return np.asarray(living)


def after_absorption(space: StateSpace, panel: Panel, codes: Array) -> Array:
    if not space.absorbing.any():
        return np.zeros(len(codes), dtype=bool)
    last = latest(is_absorbing(space, codes))
    return np.asarray(np.append(-1, last[:-1]) >= panel.starts[panel.group])


def check_moves(space: StateSpace, name: str, panel: Panel, codes: Array) -> None:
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
            f"{panel.describe(rows[at + 1])}, which absorbing=, forbidden= or moves= rules out "
            f"({wrong.sum():,} such moves in all). Correct the data, or permit the move."
        )


def check_entries(
    structure: ObservedStructure,
    values: PanelValues,
    covariates: list[Variable],
    present: Array,
    lost: Array,
    codes: Array,
    living: Array,
) -> None:
    """Refuse to drop most deaths because nothing was measured at them, or to drop only the survivors."""
    entries = is_absorbing(structure.space, codes) & ~values.ended & (values.panel.step > 0)
    others = (codes >= 0) & ~entries & ~values.ended & (values.panel.step > 0)
    for variable in covariates if structure.is_new and lost.any() else []:
        missing = columns.is_missing(values[variable])
        if count := int((lost & living & missing & (codes < 0)).sum()):
            raise ValueError(
                f"{variable} is unknown at {count:,} missed steps. Dropping those, while keeping the dated "
                f"entries that follow a visit, would bias the fit. Use lag({variable}), or add rows that "
                "give it there."
            )
        had_it = ~np.roll(missing, 1)
        dropped = had_it & missing & ~present
        count, total = int((entries & dropped).sum()), max(int((entries & had_it).sum()), 1)
        rest, n_rest = int((others & dropped).sum()), max(int((others & had_it).sum()), 1)
        pooled, excess = (count + rest) / (total + n_rest), count / total - rest / n_rest
        is_clear = abs(excess) > max(
            _LEAST_EXCESS, _Z_OF_EXCESS * np.sqrt(pooled * (1 - pooled) * (1 / total + 1 / n_rest))
        )
        if count > total / 2 or (is_clear and structure.options["missing"] != "complete"):
            raise ValueError(
                f"{variable} is missing at {count:,} of the {total:,} entries into an absorbing state that "
                f"have it one row earlier, and in {rest / n_rest:.0%} of the other rows, so dropping those "
                f"rows would bias the fit. Use lag({variable}), or fill it in."
            )
