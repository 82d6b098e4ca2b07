"""The clusters that robust errors and the bootstrap treat as independent."""

from collections.abc import Hashable
from dataclasses import dataclass

import numpy as np

from transmod.components.sample import Sample, nesting
from transmod.support.arrays import Array
from transmod.support.errors import FitError


@dataclass
class Clusters:
    """Sets of whole units."""

    used: Array
    """The units that have a modelled row."""
    cluster: Array
    weights: Array
    """Each of those units' cluster, and its weight within one copy of that cluster."""
    multiplicity: Array
    """How many clusters each stands for."""

    @classmethod
    def read(cls, sample: Sample, column: Hashable | None) -> "Clusters":
        """By default each unit is a cluster."""
        units, panel, rows = sample.units, sample.panel, np.flatnonzero(sample.modelled)
        rows = rows[units.frequency[units.of_group[panel.group[rows]]] > 0]
        used = np.unique(units.of_group[panel.group[rows]])
        if column in (None, units.labels.name):
            multiplicity = units.frequency[used]
            found = cls(used, np.arange(len(used)), units.weights[used] / multiplicity, multiplicity)
        else:
            codes = nesting(panel, column, rows, "a cluster must hold whole groups")[0]
            of_unit = np.zeros(len(units.labels), dtype=int)
            of_unit[units.of_group[codes >= 0]] = codes[codes >= 0]
            if (of_unit[units.of_group[codes >= 0]] != codes[codes >= 0]).any():
                raise ValueError(
                    f"Column {column!r} varies within {units.labels.name!r}: a cluster must hold whole "
                    "subjects."
                )
            found = cls(used, of_unit[used], units.weights[used], np.ones(codes.max() + 1))
        if found.multiplicity.sum() < 2:
            raise FitError(
                f"Cluster errors need at least two clusters, but {column or panel.groups or 'the data'!r} "
                "gives one. Use cov_type='nonrobust', or give groups=."
            )
        return found

    def add_up(self, scores: Array) -> Array:
        """From the units' scores to the clusters'."""
        sums = np.zeros((len(self.multiplicity), scores.shape[1]))
        np.add.at(sums, self.cluster, scores[self.used] * self.weights[:, None])
        return sums

    def resampled(self, frequency: Array, rng: np.random.Generator) -> Array:
        """The units' frequencies once the clusters are drawn with replacement."""
        total = self.multiplicity.sum()
        drawn = rng.multinomial(round(total), self.multiplicity / total) / self.multiplicity
        result = np.zeros(len(frequency))
        result[self.used] = frequency[self.used] * drawn[self.cluster]
        return np.round(result, 9)
