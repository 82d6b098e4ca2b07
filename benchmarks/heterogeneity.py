"""State dependence beside a random intercept: the bias of the lag's coefficient, and the level of
test_order."""

import warnings
from collections.abc import Iterator

import numpy as np

import transmod as tm
from benchmarks.report import publish, replicates
from benchmarks.workloads import chain, frame

N_SETS = 600
LAG, SD = 1.0, 1.5
MODELS = {
    '`(1 | id)`, `initial="conditional"`': ("(1 | id)", {"initial": "conditional"}),
    "`first(y) + (1 | id)`": ("first(y) + (1 | id)", {}),
    '`(1 | id)`, `initial="estimated"`': ("(1 | id)", {"initial": "estimated"}),
    "No random effect": ("1", {}),
}


def estimates(seed: int) -> list[list[float]]:
    """500 subjects are seen for 6 steps, after 20 unseen ones that tie the first state to the effect."""
    rng, logits = np.random.default_rng(seed), np.zeros((500, 1, 2, 2))
    logits[..., 1] = -1 + SD * rng.normal(size=(500, 1, 1)) + [0, LAG]
    data = frame(y=chain(np.broadcast_to(logits, (500, 26, 2, 2)), np.zeros(500, dtype=int), rng)[:, 20:])
    found = []
    for terms, options in MODELS.values():
        with warnings.catch_warnings(action="ignore"):
            result = tm.MarkovLogit.from_formula(
                f"y ~ lag(y) + {terms}", data, groups="id", time="t", **options
            ).fit()
            rejected = result.test_order(2, progress=False).loc[2, "pvalue"] <= 0.05
        lower, upper = result.conf_int().iloc[1]
        found.append([result.params.iloc[1], lower <= LAG <= upper, rejected])
    return found


def rows() -> Iterator[list[str]]:
    for name, (estimate, covered, rejected) in zip(
        MODELS, replicates(estimates, N_SETS).mean(axis=0), strict=True
    ):
        yield [name, f"{estimate:.3f}", f"{covered:.1%}", f"{rejected:.1%}"]


def main() -> None:
    publish(
        "validation.md",
        "heterogeneity",
        ["Model", "Mean estimate (truth 1)", "Coverage", "Order 1 rejected"],
        rows(),
    )


if __name__ == "__main__":
    main()
