"""Find the peak of every group's integrand at once, by Newton's method.

Curvature comes from differences of the exact gradient, a thousandth of a standard deviation either side of
the centre. The same nodes give the third derivatives that the gradient of a Laplace approximation needs.
"""

from dataclasses import dataclass, fields

import numpy as np

from transmod.estimation.effects import Integrand
from transmod.support.arrays import Array
from transmod.support.tolerances import NEGLIGIBLE

_STEP = 1e-3
"""For differences of the gradient, in standard deviations of the peak."""
_FARTHEST = 40.0
"""No peak is sought more standard deviations than this from another."""
EXACT_PEAK, ROUGH_PEAK = 1e-4, 1e-2
"""Tolerances in standard deviations: where the value depends on the peak, and where it only places a rule."""
_WORTH_SPLITTING = 60_000
"""Once settled groups cost so many rows times nodes in each step, the others go on without them."""


@dataclass
class Modes:
    """One peak for each group. Groups are on the first axis of every array."""

    centre: Array
    root: Array
    """``root @ root.T`` is the inverse of the curvature, once that is raised to the floor."""
    curvatures: Array
    """The eigenvalues of minus the Hessian, before the floor. The prior alone gives ones."""
    value: Array
    slopes: Array
    """In ``theta`` and then in ``e``."""
    bends: Array
    """The sum of the second derivatives of ``slopes`` along the columns of ``root``."""
    drift: Array
    """(dimension, theta): how the centre moves with the parameters."""
    settled: Array

    def take(self, groups: Array) -> "Modes":
        return Modes(*(getattr(self, item.name)[groups] for item in fields(self)))

    def put(self, groups: Array, other: "Modes") -> None:
        for item in fields(self):
            getattr(self, item.name)[groups] = getattr(other, item.name)

    def log_mass(self, floor: float) -> Array:
        """The Laplace approximation of each peak's integral."""
        return np.asarray(self.value - 0.5 * np.log(np.maximum(np.abs(self.curvatures), floor)).sum(axis=-1))


def stencil(
    integrand: Integrand, theta: Array, centre: Array, axes: Array
) -> tuple[Array, Array, Array, Array]:
    """The value and slopes at the centre, and the slopes' (group, axis, slope) first and second
    derivatives."""
    steps = _STEP * axes.transpose(2, 0, 1)
    values, slopes = integrand(theta, np.concatenate([centre[None], centre + steps, centre - steps]))
    slopes = (
        np.nan_to_num(slopes, copy=False, posinf=0, neginf=0) if not np.isfinite(slopes.sum()) else slopes
    )
    up, down = slopes[1 : 1 + len(steps)], slopes[1 + len(steps) :]
    first, second = (up - down) / (2 * _STEP), (up + down - 2 * slopes[0]) / _STEP**2
    return values[0], slopes[0], first.swapaxes(0, 1), second.swapaxes(0, 1)


def _product(left: Array, right: Array) -> Array:
    """Batched matrix product. Elementwise is far quicker in the usual case of one dimension."""
    return np.asarray(left * right if left.shape[-1] == 1 else left @ right)


def find_modes(
    integrand: Integrand,
    theta: Array,
    centre: Array,
    root: Array,
    floor: float,
    tolerance: float = EXACT_PEAK,
    maxiter: int = 40,
) -> Modes:
    """Climb from ``centre``. ``root`` has orthogonal columns, and guesses the spread.

    It ends when each step is below ``tolerance`` standard deviations and the guess has nearly stopped
    changing.
    """
    n_theta, n_groups = len(theta), len(centre)
    best, step = np.full(n_groups, -np.inf), np.zeros_like(centre)
    for iteration in range(maxiter):
        value, slopes, first, second = stencil(integrand, theta, centre, root)
        inverse = root / (root**2).sum(axis=1, keepdims=True)
        mixed = _product(inverse, first)
        hessian = -(mixed[..., n_theta:] + mixed[..., n_theta:].swapaxes(1, 2)) / 2
        curvatures, axes = (
            (hessian[:, 0], np.ones_like(hessian)) if root.shape[1] == 1 else np.linalg.eigh(hessian)
        )
        new_root = axes / np.sqrt(np.maximum(np.abs(curvatures), floor))[:, None]
        pull = (new_root * slopes[:, n_theta:, None]).sum(axis=1)
        turn = _product(new_root.swapaxes(1, 2), inverse)
        mismatch = np.abs(_product(turn, turn.swapaxes(1, 2)) - np.eye(root.shape[1])).max(axis=(1, 2))
        worse = value < best - NEGLIGIBLE
        settled = (np.abs(pull).max(axis=1) < tolerance) & (mismatch < 10 * tolerance) & ~worse
        newton = (new_root * pull[:, None]).sum(axis=2)
        newton /= np.maximum(np.abs(newton).max(axis=1, keepdims=True) / 1.5, 1)
        # A group that overshot goes halfway back.
        step = np.where(worse[:, None], step / 2, newton)
        new_centre = np.where(worse[:, None], centre - step, centre + step)
        new_root = np.where(worse[:, None, None], root, new_root)
        best = np.where(worse, best, value)
        active = np.flatnonzero(~settled)
        idle_work = (integrand.likelihood.sizes[settled].sum() if len(active) else 0) * (
            1 + 2 * root.shape[1]
        )
        split = len(active) < n_groups / 3 and idle_work > _WORTH_SPLITTING
        if len(active) == 0 or split or iteration == maxiter - 1:
            break
        centre, root = new_centre, new_root
    drift = _product(new_root, _product(new_root.swapaxes(1, 2), mixed[..., :n_theta]))
    modes = Modes(
        centre.copy(), new_root, curvatures.copy(), value, slopes, second.sum(axis=1), drift, settled
    )
    if split and iteration < maxiter - 1:
        rest = (new_centre[active], new_root[active], floor, tolerance, maxiter - iteration - 1)
        modes.put(active, find_modes(integrand.take(active), theta, *rest))
    return modes


def prior_guess(integrand: Integrand) -> tuple[Array, Array]:
    """The centre and root of the prior, for every group."""
    size = integrand.covariance.n_dimensions
    return np.zeros((integrand.n_groups, size)), np.tile(np.eye(size), (integrand.n_groups, 1, 1))


def _swapped_modes(
    integrand: Integrand, theta: Array, found: list[Modes], dimension: int, floor: float
) -> list[Modes]:
    """Peaks far out in the prior's tail, at which other states explain the rows of the best peak so far."""
    swaps, each = integrand.swaps(theta, dimension), np.arange(integrand.n_groups)
    best = np.argmax([modes.value for modes in found], axis=0)
    centre = np.array([modes.centre for modes in found])[best, each]
    candidates = centre + swaps[np.abs(swaps) < _FARTHEST, None, None] * np.eye(centre.shape[1])[dimension]
    if len(candidates) == 0:
        return []
    values = integrand(theta, candidates, 0)[0]
    # Nearer ones have been tried, and the prior alone rules out the farthest.
    values[np.abs(candidates[..., dimension]) < 3] = -np.inf
    ranks = np.argsort(-values, axis=0)[:2]
    return [
        find_modes(integrand, theta, candidates[rank, each], found[0].root, floor, ROUGH_PEAK, maxiter=15)
        for rank in ranks
        if np.isfinite(values[rank, each]).any()
    ]


def all_modes(integrand: Integrand, theta: Array, known: Modes, floor: float) -> tuple[list[Modes], Array]:
    """Every group's peaks, heaviest first, and how many of them matter. The rest of the list is padding."""
    found = [known]
    for dimension in np.flatnonzero(integrand.multimodal).tolist():
        for offset in (-3.0, -2.0, -1.0, 0.0, 1.0, 2.0, 3.0):
            centre = known.centre.copy()
            centre[:, dimension] = offset
            found.append(find_modes(integrand, theta, centre, known.root, floor, ROUGH_PEAK, maxiter=15))
        found += _swapped_modes(integrand, theta, found, dimension, floor)
    if len(found) == 1:
        return found, np.ones(integrand.n_groups, dtype=int)
    stacked = Modes(
        *(np.concatenate([getattr(modes, item.name) for modes in found]) for item in fields(known))
    )
    is_peak = stacked.settled & (stacked.curvatures.min(axis=1) > 0)
    is_peak[: integrand.n_groups] = True
    masses = np.where(is_peak, stacked.log_mass(floor), -np.inf).reshape(len(found), -1)
    centres = stacked.centre.reshape(len(found), integrand.n_groups, -1)
    negligible, each = masses.max(axis=0) - 14, np.arange(integrand.n_groups)
    peaks: list[Modes] = []
    counts = np.zeros(integrand.n_groups, dtype=int)
    while not peaks or (masses > negligible).any():
        counts += masses.max(axis=0) > negligible
        peak = stacked.take(masses.argmax(axis=0) * integrand.n_groups + each)
        distances = np.einsum(
            "kgd,gde->kge", centres - peak.centre, peak.root / (peak.root**2).sum(axis=1)[:, None]
        )
        masses[np.linalg.norm(distances, axis=2) < 1] = -np.inf
        peaks.append(peak)
    return peaks, np.maximum(counts, 1)
