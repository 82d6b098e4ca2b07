"""How often the default fit of a hidden model finds the highest proper maximum."""

import contextlib
import json
import runpy
import warnings
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import transmod as tm
from benchmarks.report import publish, replicates, wanted
from benchmarks.workloads import chain, frame

N_PROBLEMS, N_SEEDS = 200, 20
REFERENCE = Path(__file__).parents[2] / "shared" / "reference"


def problem(seed: int) -> tuple[tm.HMMPooled, dict[str, Any]]:
    """2 to 5 Gaussian or Poisson states on 600 to 2,000 rows. A third overlap heavily, and a third have a
    rare state."""
    rng, size, kind = np.random.default_rng([seed, 2]), 2 + seed % 4, seed % 3
    gaps = rng.uniform(*((1, 2) if kind == 1 else (2, 3.5)), size).cumsum()
    stay, moves = (
        rng.uniform(0.6, 0.95, (size, 1)),
        rng.dirichlet(np.full(size, 2.0), size) * (1 - np.eye(size)),
    )
    matrix = stay * np.eye(size) + (1 - stay) * moves / moves.sum(axis=1, keepdims=True)
    if kind == 2:
        rare = rng.integers(size)
        matrix[:, rare] = np.where(np.arange(size) == rare, 0.6, 0.015)
        matrix /= matrix.sum(axis=1, keepdims=True)
    n_groups = rng.choice([1, 10, 50])
    n_steps = rng.integers(600, 2_000) // n_groups
    states = chain(
        np.broadcast_to(np.log(matrix), (n_groups, n_steps, size, size)),
        rng.integers(size, size=n_groups),
        rng,
    )
    if seed % 5 == 0:
        family, truth = "poisson", {"x.mean": (gaps / 2) ** 2}
        x = rng.poisson(truth["x.mean"][states])
    else:
        family, truth = "gaussian", {"x.mean": gaps, "x.sd": rng.uniform(0.6, 1.4, size)}
        x = rng.normal(gaps[states], truth["x.sd"][states])
    model = tm.HMMPooled.from_formula(
        "x ~ 1", frame(x=x), groups="id", time="t", k_states=size, family=family
    )
    return model, {**truth, "transition": matrix}


def best_of_many(seed: int) -> float:
    """From the truth, and from 100 starts that owe nothing to the library's own."""
    (model, truth), rng = problem(seed), np.random.default_rng([seed, 1])
    x, size, best = model.endog, model.k_states, -np.inf
    for number in range(101):
        start = {
            "x.mean": np.abs(rng.choice(x, size) - x.min() + rng.random(size)) + x.min(),
            "x.sd": x.std() * rng.uniform(0.2, 1, size),
            "transition": np.array([rng.dirichlet(1 + 3 * size * row) for row in np.eye(size)]),
        }
        with (
            warnings.catch_warnings(action="ignore"),
            contextlib.suppress(ValueError),
        ):  # Degenerate maxima are refused.
            best = max(
                best,
                model.fit(
                    {name: start[name] for name in truth} if number else truth, n_starts=1, progress=False
                ).llf,
            )
    return best


def reaches_the_best(seed: int) -> bool:
    return problem(seed)[0].fit(progress=False).llf > best_of_many(seed) - 0.01


def reaches_the_reference(case: dict[str, Any], seed: int) -> bool:
    check = runpy.run_path(str(REFERENCE / "check.py"))
    return (
        check["fit"](case, check["read_data"](case), rng=seed, progress=False).llf
        > case["expect"]["llf"] - 0.01
    )


def rows() -> Iterator[list[str]]:
    if wanted("simulated"):
        reached = replicates(reaches_the_best, N_PROBLEMS)
        yield ["Simulated problems", f"{reached.sum():.0f} of {N_PROBLEMS}"]
        for size in range(2, 6):
            yield [f"... with {size} states", f"{reached[size - 2 :: 4].sum():.0f} of {N_PROBLEMS // 4}"]
    cases = (
        json.loads((REFERENCE / "cases.json").read_text()) if REFERENCE.exists() and wanted("real") else []
    )
    counts = [
        replicates(partial(reaches_the_reference, case), N_SEEDS).sum()
        for case in cases
        if case["name"].startswith("hmm_")
    ]
    if counts:
        yield [
            f"{len(counts)} fits of real data, {N_SEEDS} seeds each",
            f"{sum(counts):.0f} of {N_SEEDS * len(counts)}",
        ]
        yield ["... the worst of them", f"{min(counts):.0f} of {N_SEEDS}"]


def main() -> None:
    publish("validation.md", "starts", ["Problems", "Maximum reached"], rows())


if __name__ == "__main__":
    main()
