"""How often 95% intervals cover the truth, which NumPy computes here."""

from collections.abc import Iterator

import numpy as np
import pandas as pd
from scipy import special

import transmod as tm
from benchmarks.report import publish, replicates, wanted
from benchmarks.workloads import chain, frame, hidden_panel, sticky

N_SETS = 1_000
KEYS = {"groups": "id", "time": "t"}


def covered(table: pd.DataFrame, truth: np.ndarray) -> float:
    return float(np.mean((table["lower"] <= truth.ravel()) & (truth.ravel() <= table["upper"])))


def laws(matrix: np.ndarray, start: int, horizon: int) -> np.ndarray:
    return np.array([np.linalg.matrix_power(matrix, step)[start] for step in range(1, horizon + 1)])


def occupancy(seed: int) -> float:
    rng, matrix = (
        np.random.default_rng(seed),
        np.array([[0.8, 0.15, 0.05], [0.25, 0.6, 0.15], [1e-300, 1e-300, 1]]),
    )
    y = chain(np.broadcast_to(np.log(matrix), (200, 7, 3, 3)), rng.integers(2, size=200), rng)
    result = tm.MarkovLogit.from_formula("y ~ lag(y)", frame(y=y), **KEYS, absorbing=2).fit()
    return covered(result.occupancy(6, start=0), laws(matrix, 0, 6))


def contrast(seed: int) -> float:
    rng, drug = np.random.default_rng(seed), np.arange(200) % 2
    below = special.expit(
        np.array([0.5, 2.5]) - np.array([0, 1.5, 3])[:, None] + 0.5 * np.arange(2)[:, None, None]
    )
    matrices = np.diff(below, prepend=0, append=1)
    y = chain(np.broadcast_to(np.log(matrices)[drug, None], (200, 7, 3, 3)), rng.integers(3, size=200), rng)
    result = tm.MarkovLogit.from_formula(
        "y ~ lag(y) + drug", frame(y=y, drug=drug[:, None]), **KEYS, family="ordinal"
    ).fit()
    truth = laws(matrices[1], 2, 6).sum(axis=0) - laws(matrices[0], 2, 6).sum(axis=0)
    return covered(result.time_in_state(6, start=2, contrast={"drug": [0, 1]}), truth)


def hidden(seed: int) -> float:
    result = tm.HMMPooled.from_formula("x ~ 1", hidden_panel(40, 25, 2, seed=seed), **KEYS).fit(
        progress=False
    )
    return covered(result.transition_probs(), sticky(2))


STUDIES = {
    "Occupancy over 6 steps: well, ill, dead; 200 x 7": occupancy,
    "A drug's effect on time in state: ordinal, 200 x 7": contrast,
    "Hidden transition probabilities: 2 states, 40 x 25": hidden,
}


def rows() -> Iterator[list[str]]:
    for name in filter(wanted, STUDIES):
        yield [name, f"{replicates(STUDIES[name], N_SETS).mean():.1%}"]


def main() -> None:
    publish("validation.md", "intervals", ["Interval", "Coverage"], rows())


if __name__ == "__main__":
    main()
