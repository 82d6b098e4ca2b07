"""Start-up, size, memory and threads, each in a process of its own."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import pandas as pd

from benchmarks.report import publish, seconds, wanted
from benchmarks.workloads import hidden_panel, observed_panel

FIRST_FIT = """
import transmod as tm
tm.HMMPooled.from_formula("x ~ 1", tm.datasets.load_pooling(), groups="id", time="t").fit(progress=False).bse
"""
MEASURE = """
import pandas as pd
from benchmarks.speed import *
data = pd.read_pickle({path!r})
{fit}
peak = next(line for line in open("/proc/self/status") if line.startswith("VmHWM")).split()[1]
elapsed, result = timed(lambda: {fit}.llf, 8)
print(elapsed, int(peak) * 1024 / 1e9, result)
"""
COVARIATES = "fit_hidden(data, hidden_truth(3), 3, transition='~ z1 + z2')"
LAPLACE = "fit_hidden(data, hidden_truth(2), 2, 1, transition='~ (1 | id)', initial='stationary')"


def process_time(code: str, **environment: str) -> float:
    began = time.perf_counter()
    subprocess.run([sys.executable, "-c", code], check=True, env=os.environ | environment)
    return time.perf_counter() - began


def measure(data: pd.DataFrame, fit: str, threads: int = 2) -> list[float]:
    """Seconds, the whole process's peak in GB, and the log-likelihood."""
    with tempfile.TemporaryDirectory() as folder:
        data.to_pickle(path := str(Path(folder) / "data"))
        environment = os.environ | {"TRANSMOD_NUM_THREADS": str(threads)}
        output = subprocess.check_output(
            [sys.executable, "-c", MEASURE.format(path=path, fit=fit)], env=environment
        )
    return list(map(float, output.split()))


def growth(work: str, small: pd.DataFrame, large: pd.DataFrame, fit: str, target: str) -> list[str]:
    (before, _, _), (after, memory, _) = measure(small, fit), measure(large, fit)
    return [
        work,
        f"{seconds(after)}, {after / before:.1f} times a tenth of the data; {memory:.2f} GB",
        f"12 times; {target}",
    ]


def threads(work: str, data: pd.DataFrame, fit: str) -> list[str]:
    one, two = measure(data, fit, 1), measure(data, fit, 2)
    assert one[2] == two[2]
    return [f"Two threads against one: {work}", f"{one[0] / two[0]:.2f} times", "1.6 times"]


def rows() -> Iterator[list[str]]:
    if wanted("start"):
        with tempfile.TemporaryDirectory() as cache:
            yield [
                "Import and first hidden fit, with compilation",
                seconds(process_time(FIRST_FIT, NUMBA_CACHE_DIR=cache)),
                "15 s",
            ]
            later = min(process_time(FIRST_FIT, NUMBA_CACHE_DIR=cache) for _ in range(3))
        base = min(process_time("import statsmodels.api") for _ in range(3))
        yield [
            "The same in later processes, beyond importing `statsmodels.api`",
            seconds(later - base),
            "1 s",
        ]
    if wanted("growth"):
        small, large = (hidden_panel(size, 200, 3, 2).drop(columns="state") for size in (5_000, 50_000))
        yield growth("10,000,000 rows, 3 hidden states, 2 covariates", small, large, COVARIATES, "3 GB")
        small, large = (
            observed_panel(size, 10, 3).drop(columns=["trt", "x3"]) for size in (100_000, 1_000_000)
        )
        yield growth(
            "10,000,000 rows, 3 observed states, 2 covariates",
            small,
            large,
            "fit_observed(data, 'lag(y) + x1 + x2')",
            "3 GB",
        )
        yield growth(
            "10,000 x 100, 2 random effects, Laplace",
            *(hidden_panel(size, 100, 2, sd=0.8) for size in (1_000, 10_000)),
            LAPLACE,
            "1 GB",
        )
    if wanted("threads"):
        yield threads(
            "5,000 x 200, 4 hidden states",
            hidden_panel(5_000, 200, 4),
            "fit_hidden(data, hidden_truth(4), 4)",
        )
        yield threads(
            "5,000 x 200, 3 hidden states, 2 covariates", hidden_panel(5_000, 200, 3, 2), COVARIATES
        )
        yield threads("10,000 x 100, Laplace", hidden_panel(10_000, 100, 2, sd=0.8), LAPLACE)
        yield threads(
            "1,000,000 transitions, 4 observed states",
            observed_panel(100_000, 11, 4),
            "fit_observed(data, 'lag(y) * (trt + x1 + x2 + x3)')",
        )


def main() -> None:
    publish("performance.md", "scaling", ["Work", "Measured", "Target"], rows())


if __name__ == "__main__":
    main()
