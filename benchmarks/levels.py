"""How often the tests of order and homogeneity reject a true null at the 5% level."""

from collections.abc import Iterator
from functools import partial

import numpy as np

import transmod as tm
from benchmarks.report import publish, replicates, wanted
from benchmarks.workloads import chain, frame, sticky

N_SETS = 2_000
TABLES = {
    "Dense: 2 states, 300 x 6": (300, 6, sticky(2, -1)),
    "Dense: 3 states, 500 x 6": (500, 6, sticky(3, -1)),
    "Sparse: 4 states, 30 x 6": (30, 6, sticky(4, -1)),
    "Sparse: 5 states that are seldom left, 100 x 10": (100, 10, sticky(5, -3.5)),
    "Sparse: 3 states, one of them rare, 80 x 6": (
        80,
        6,
        np.array([[0.8, 0.18, 0.02], [0.3, 0.67, 0.03], [0.4, 0.4, 0.2]]),
    ),
}


def outcomes(n_groups: int, n_steps: int, matrix: np.ndarray, seed: int) -> list[bool]:
    rng = np.random.default_rng(seed)
    y = chain(
        np.broadcast_to(np.log(matrix), (n_groups, n_steps, *matrix.shape)),
        rng.integers(len(matrix), size=n_groups),
        rng,
    )
    result = tm.MarkovLogit.from_formula("y ~ lag(y)", frame(y=y), groups="id", time="t").fit()
    order, time = result.test_order(2, rng=rng).loc[2], result.test_homogeneity(rng=rng)
    asymptotic = (
        result.test_order(2, method="asymptotic").loc[2, "pvalue"],
        result.test_homogeneity(method="asymptotic").pvalue,
    )
    return [pvalue <= 0.05 for pvalue in (order["pvalue"], time.pvalue, *asymptotic)]


def rows() -> Iterator[list[str]]:
    for name in filter(wanted, TABLES):
        yield [
            name,
            *(f"{share:.1%}" for share in replicates(partial(outcomes, *TABLES[name]), N_SETS).mean(axis=0)),
        ]


def main() -> None:
    publish(
        "validation.md",
        "levels",
        ["Table", "Order", "Homogeneity", "Order, chi-squared only", "Homogeneity, chi-squared only"],
        rows(),
    )


if __name__ == "__main__":
    main()
