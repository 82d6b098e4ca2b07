"""How often 95% intervals cover the truth, which NumPy computes here."""

from collections.abc import Iterator

import numpy as np
import pandas as pd
from scipy import special

import transmod as tm
from benchmarks.report import publish, replicates, wanted
from benchmarks.workloads import chain, frame, hidden_panel, sticky

N_SETS, N_HARD_SETS = 1_000, 2_000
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


def small_arm(seed: int) -> tuple[float, float]:
    rng, treated = np.random.default_rng(seed), np.arange(420) < 20
    y = np.column_stack([np.zeros(420, dtype=int), rng.random(420) < 0.05])
    model = tm.MarkovLogit.from_formula(
        "y ~ treated", frame(y=y, treated=1 * treated[:, None]), **KEYS, hold_back=1
    )
    table = model.fit().transition_probs(contrast={"treated": [0, 1]}).iloc[[1]]
    return table["pvalue"].iloc[0] <= 0.05, covered(table, np.zeros(1))


def rare_default(seed: int) -> tuple[float, float]:
    rng, matrix = np.random.default_rng(seed), np.array([[0.977, 0.02, 0.003], [0.05, 0.93, 0.02], [0, 0, 1]])
    counts = [rng.multinomial(200, matrix[0]), rng.multinomial(1_000, matrix[1]), [0, 0, 0]]
    table = tm.MarkovLogit.from_counts(counts, absorbing=2).fit().transition_probs(steps=5).iloc[[2]]
    coverage = covered(table, np.linalg.matrix_power(matrix, 5)[0, 2:])
    return 1 - coverage, coverage


def arm_by_site(seed: int) -> tuple[float, float]:
    rng, site, logits = np.random.default_rng(seed), np.repeat(np.arange(12), 30), np.zeros((360, 1, 2, 2))
    logits[..., 1] = -1 + rng.normal(size=12)[site, None, None] + [0, 1]
    y = chain(np.broadcast_to(logits, (360, 4, 2, 2)), np.zeros(360, dtype=int), rng)
    data = frame(y=y, site=site[:, None], arm=site[:, None] % 2)
    result = tm.MarkovLogit.from_formula("y ~ lag(y) + arm", data, **KEYS).fit(cov_kwds={"groups": "site"})
    return result.pvalues["arm"] <= 0.05, covered(
        result.time_in_state(3, 0, contrast={"arm": [0, 1]}), np.zeros(2)
    )


HARD_CASES = {
    "A contrast of 20 against 400 subjects, both at 5% risk": small_arm,
    "A five-step default probability: 200 obligors, one step 0.003": rare_default,
    "A treatment without effect, given by site: 12 sites of 30": arm_by_site,
}


def hard_rows() -> Iterator[list[str]]:
    for name in filter(wanted, HARD_CASES):
        yield [name, *(f"{share:.1%}" for share in replicates(HARD_CASES[name], N_HARD_SETS).mean(axis=0))]


def main() -> None:
    publish("validation.md", "hard cases", ["Question", "Truth rejected", "Coverage"], hard_rows())
    publish("validation.md", "intervals", ["Interval", "Coverage"], rows())


if __name__ == "__main__":
    main()
