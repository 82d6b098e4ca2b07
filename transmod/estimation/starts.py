"""Starting values for a hidden chain, from many ways of dividing the rows among the states."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import ndimage
from scipy.cluster.vq import vq

from transmod.estimation.coordinates import Coordinates
from transmod.estimation.likelihood import Evaluation, Likelihood
from transmod.estimation.optimise import newton
from transmod.estimation.tracks import Tracks
from transmod.support.arrays import Array
from transmod.support.threads import inner
from transmod.support.tolerances import POSITIVE

SAMPLE_ROWS = 12_000
"""Starts for large data are tried on about so many rows, or more if the model has many coefficients."""
_WINDOW = 250
"""The most rows that the sample takes from a track in one piece."""
LEAST_SHARE = 1e-6
"""Every state gets this share of every row in a start made from a fit, so that none begins empty."""
_LEAST_EM_SHARE = 1e-12
"""The same within EM steps, which it should not hold back."""
_ALLOWED_SHARE = 1e-3
"""Added before states are ruled out, so that a row whose own state is ruled out goes to the allowed ones."""
_LEAST_TOTAL = 1e-9
"""Added to shares and counts of moves that are about to be divided by their sum, which may be zero."""
_TIE_BREAK = 1e-3
"""The noise, in standard deviations, that lets a quantile split rows with equal responses."""


@dataclass
class Starts:
    """Draws points in the optimiser's coordinates."""

    likelihood: Likelihood
    coordinates: Coordinates
    write_chain: Callable[[Array, Array, Array], None]
    """Writes a transition matrix and first-state log odds into working coefficients."""
    labelled: bool
    """Whether it matters which state gets which rows."""
    memoryless: bool
    rng: np.random.Generator

    @property
    def whole(self) -> Tracks:
        (source,) = self.likelihood.sources
        assert isinstance(source, Tracks)
        return source

    @cached_property
    def sample(self) -> Likelihood:
        """The data, or if they are large a spread of their tracks, with long ones cut into windows."""
        whole = self.whole
        wanted = max(SAMPLE_ROWS, 250 * min(self.coordinates.size, 400))
        if whole.starts[-1] <= 2.5 * wanted:
            return self.likelihood
        lengths = np.diff(whole.starts)
        counts = -(-lengths // _WINDOW)
        n_picked = int(wanted * counts.sum() / lengths.sum())
        picked = np.sort(np.random.default_rng(0).choice(counts.sum(), n_picked, replace=False))
        tracks = np.searchsorted(np.cumsum(counts), picked, side="right")
        skipped = (picked - (np.cumsum(counts) - counts)[tracks]) * _WINDOW
        pieces = whole.pieces(
            tracks,
            whole.starts[tracks] + skipped,
            np.minimum(lengths[tracks] - skipped, _WINDOW),
            np.arange(n_picked),
        )
        return Likelihood([pieces], self.likelihood.weights[whole.group[tracks]])

    @cached_property
    def tracks(self) -> Tracks:
        """The sample as one block."""
        blocks = self.sample.blocks
        source = (
            blocks[0][1] if len(blocks) == 1 else self.sample.sources[0].take(np.arange(self.sample.n_groups))
        )
        assert isinstance(source, Tracks)
        return source

    @cached_property
    def row_weights(self) -> Array:
        return np.repeat(self.sample.weights[self.tracks.group], np.diff(self.tracks.starts))

    @cached_property
    def _has_covariates(self) -> bool:
        return any(
            item.design.shape[1] > 1 for emission in self.tracks.emissions for item in emission.predictors
        )

    @cached_property
    def _features(self) -> list[Array]:
        """Standardised (feature, row) responses: as they are, and with covariates less a one-state fit."""
        tracks = self.tracks
        versions = [[emission.family.feature(emission.y) for emission in tracks.emissions]]
        if self._has_covariates:
            w = self.coordinates.w(self.from_shares(np.ones((tracks.n_states, len(tracks.index))), 0.5))
            slopes = [
                emission.density(w, None, tracks.group, 1).slopes[0][0] for emission in tracks.emissions
            ]
            versions.insert(0, slopes)
        found = []
        for version in versions:
            seen = [
                np.atleast_2d(x if item.observed is None else np.where(item.observed, x, np.nan))
                for x, item in zip(version, tracks.emissions, strict=True)
            ]
            values = np.concatenate(
                [
                    x
                    for x, item in sorted(
                        zip(seen, tracks.emissions, strict=True), key=lambda pair: pair[1].family.circular
                    )
                ]
            )
            values = np.ma.masked_invalid(values)
            values = (values - values.mean(axis=1, keepdims=True)) / (
                values.std(axis=1, keepdims=True) + POSITIVE
            )
            found.append(np.clip(values.filled(0), -5, 5))
        return found

    def draw(self, number: int) -> Array:
        """The first is the natural one, equal slices of the first response. Later ones are ever more
        varied."""
        rng, size = self.rng, self.tracks.n_states
        features = self._features[number % 3 == 2 and len(self._features) > 1]
        if number == 0:
            return self.from_labels(
                self._slices(features[0] + 0.01 * _smooth(features[0], 5), np.ones(size)), 0.7
            )
        style, width = number % 4, rng.choice([1, 1, 3, 7, 21])
        line = (
            features[rng.integers(len(features))]
            if rng.random() < 0.6
            else rng.normal(size=len(features)) @ features
        )
        if style == 0:
            labels = self._slices(
                _smooth(np.abs(line - np.quantile(line, rng.uniform(0.2, 0.8))), width),
                rng.dirichlet(np.full(size, 2.0)),
            )
        elif style == 2:
            labels = self._slices(_smooth(line, width), rng.dirichlet(np.full(size, 1.0)) + 0.01)
        else:
            labels = self._clusters(_smooth(features, width), n_steps=4 if style == 1 else 0)
        if self.labelled and number % 3:
            labels = rng.permutation(size)[labels] if number % 3 == 2 else size - 1 - labels
        return self.from_labels(labels, rng.choice([0.0, 0.5, 0.8, 0.95]))

    def near(self, point: Array) -> Array:
        """Dissolve one state of a fit into the others, and give it part of another state's rows."""
        rng, shares = self.rng, self.tracks.occupancy(self.coordinates.w(point)) + LEAST_SHARE
        size, features = len(shares), self._features[0]
        freed, split = rng.choice(size, 2, replace=False)
        if rng.random() < 0.5 and not self.labelled:
            freed, split = np.argsort(shares.sum(axis=1))[[0, int(rng.integers(1, size))]]
        shares[_nearest_state(shares, freed)] += shares[freed]
        line = features[rng.integers(len(features))] * rng.choice([-1, 1])
        members = shares[split] > 0.5 * shares[split].max()
        line = (
            np.abs(line - np.quantile(line[members], rng.random())) * rng.choice([-1, 1])
            if rng.random() < 0.4
            else line
        )
        line = _smooth(line, rng.choice([1, 1, 3, 9])) + _TIE_BREAK * rng.normal(size=len(line))
        moved = line >= np.quantile(line[members], rng.choice([0.5, 0.5, 0.8, 0.95]))
        shares[freed], shares[split] = (
            shares[split] * moved + LEAST_SHARE,
            shares[split] * ~moved + LEAST_SHARE,
        )
        return self.from_shares(shares / shares.sum(axis=0), rng.choice([0.0, 0.0, 0.5]))

    def without(self, point: Array, state: int) -> Array:
        """A fit with one state fewer: that state becomes a copy of the one most like it."""
        shares = self.tracks.occupancy(self.coordinates.w(point)) + LEAST_SHARE
        pair = [state, _nearest_state(shares, state)]
        shares[pair] = shares[pair].mean(axis=0)
        return self.from_shares(shares, 0)

    def within_groups(self, number: int) -> Array:
        """For random effects on an emission: slices of each row's distance from its group's mean, signed or
        not.

        The first two are even, and later ones vary.
        """
        rng, size = self.rng, self.tracks.n_states
        line = self._features[0][0 if number < 2 else rng.integers(len(self._features[0]))]
        seen = line != 0  # A missing response is at the mean.
        group = np.repeat(self.tracks.group, np.diff(self.tracks.starts))
        means = np.bincount(group, line) / np.maximum(np.bincount(group, seen), 1)
        line = np.where(
            seen,
            line - means[group] * (1 if number < 2 else rng.choice([1, 1, 0.5, 0])),
            rng.normal(size=len(line)),
        )
        line = (
            _smooth(np.abs(line), 5)
            if number % 3 == 1
            else _smooth(line, 1 if number < 2 else rng.choice([1, 3]))
        )
        sizes = np.ones(size) if number < 2 else rng.dirichlet(np.full(size, 4.0))
        return self.from_labels(self._slices(line, sizes), 0.5)

    def _slices(self, line: Array, sizes: Array) -> Array:
        order = np.argsort(line, kind="stable")
        cumulative = np.cumsum(self.row_weights[order])
        labels = np.empty(len(line), dtype=int)
        labels[order] = np.searchsorted(np.cumsum(sizes)[:-1] / sizes.sum() * cumulative[-1], cumulative)
        return labels

    def _clusters(self, features: Array, n_steps: int) -> Array:
        """k-means++ seeds, improved by a few steps of k-means."""
        rng, size, n_rows = self.rng, self.tracks.n_states, features.shape[1]
        features = features + 0.02 * rng.normal(size=features.shape)
        distances = np.full((size, n_rows), np.inf)
        for state in range(size):
            odds = np.cumsum(distances[:state].min(axis=0) if state else np.ones(n_rows))
            centre = features[:, min(np.searchsorted(odds, rng.random() * odds[-1]), n_rows - 1)]
            distances[state] = ((features - centre[:, None]) ** 2).sum(axis=0)
        labels = distances.argmin(axis=0)
        points, centres = np.ascontiguousarray(features.T), np.zeros((size, len(features)))
        for _ in range(n_steps + 1):
            centres = (
                np.transpose([np.bincount(labels, row, size) for row in features])
                / np.maximum(np.bincount(labels, minlength=size), 1)[:, None]
            )
            labels = vq(points, centres, check_finite=False)[0]
        return np.asarray(np.argsort(np.argsort(centres[:, 0]))[labels])

    def from_labels(self, labels: Array, persistence: float) -> Array:
        size = self.tracks.n_states
        return self.from_shares((labels == np.arange(size)[:, None]) + 3 / len(labels), persistence)

    def from_shares(self, shares: Array, persistence: float, moves: Array | None = None) -> Array:
        """A rough fit to (state, row) shares, with the transitions mixed with a chain that stays put, unless
        ``moves`` counts them."""
        tracks, size = self.tracks, len(shares)
        if tracks.allowed is not None:
            shares = (shares + _ALLOWED_SHARE) * np.exp(tracks.allowed) + _LEAST_TOTAL
        shares = shares / shares.sum(axis=0)
        weighted, w = shares * self.row_weights + POSITIVE, np.zeros(len(self.coordinates.unit))
        for emission in tracks.emissions:
            seen = (
                slice(None) if emission.observed is None or not emission.observed.any() else emission.observed
            )
            weights = weighted[:, seen] / weighted[:, seen].sum(axis=1, keepdims=True)
            for item, eta in zip(
                emission.predictors,
                emission.family.linked(emission.family.estimate(emission.y[..., seen], weights)),
                strict=True,
            ):
                w[item.columns] = np.nan_to_num(np.asarray(eta), posinf=5, neginf=-5)[:, None]
        pairs = inner(shares[:, :-1], weighted[:, 1:]) + _LEAST_TOTAL
        matrix = (
            (1 - persistence) * pairs / pairs.sum(axis=1, keepdims=True)
            + persistence * np.eye(size)
            + 0.02 / size
        )
        matrix = matrix if moves is None else moves + 0.1
        firsts = np.log(weighted[:, tracks.starts[:-1]].sum(axis=1) + 0.1 * self.sample.weights.sum() + 1)
        self.write_chain(
            w, np.tile(weighted.sum(axis=1), (size, 1)) if self.memoryless else matrix, firsts[1:] - firsts[0]
        )
        point = self.coordinates.z(w)
        if self._has_covariates or (self.coordinates.spread is not None):
            point = newton(
                self.coordinates.objective(lambda w, _: self._emission_fit(w, weighted)),
                point,
                maxiter=8,
                tolerance=0.5,
            ).point
        return point

    def improved(self, point: Array, n_steps: int, least_gain: float = 0.3) -> tuple[Array, float, float]:
        """Rough EM steps, which cost a small part of a Hessian, with their last value and gain."""
        tracks, best, value, gain = self.tracks, point, -np.inf, 0.0
        for _ in range(n_steps):
            found, shares, moves = tracks.expected(
                self.coordinates.w(point), self.sample.weights[tracks.group]
            )
            if not found > value:
                break
            best, value, gain = point, found, found - value
            if gain < least_gain:
                break
            point = self.from_shares(shares + _LEAST_EM_SHARE, 0, moves)
        return best, value, gain

    def _emission_fit(self, w: Array, weights: Array) -> Evaluation:
        """The log-likelihood of the responses alone, given the states' weights."""
        value, gradient, hessian = 0.0, np.zeros(len(w)), np.zeros((len(w), len(w)))
        for emission in self.tracks.emissions:
            found = emission.density(w, None, self.tracks.group, 2)
            possible = weights * np.isfinite(found.log[:, 0])
            value += float((possible * np.where(possible > 0, found.log[:, 0], 0)).sum())
            for item, slope in zip(emission.predictors, found.slopes, strict=True):
                pulls = possible * slope[:, 0]
                gradient[item.columns] = (
                    pulls if item.design.shape[1] > 1 else pulls.sum(axis=1, keepdims=True)
                ) @ item.design.T
            emission.add_curvature(found, possible, hessian)
        return Evaluation(value, gradient, hessian)


def _nearest_state(shares: Array, state: int) -> int:
    overlap = np.sqrt(shares) @ np.sqrt(shares[state])
    overlap[state] = 0
    return int(np.argmax(overlap))


def _smooth(values: Array, width: int) -> Array:
    return values if width == 1 else np.asarray(ndimage.uniform_filter1d(values, width, mode="nearest"))
