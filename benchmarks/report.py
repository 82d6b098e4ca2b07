"""Time a call, and put a table into a page of the docs."""

import re
import sys
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np
from joblib import Parallel, delayed

DOCS = Path(__file__).parent.parent / "docs"


def timed(call: Callable[[], Any], budget: float = 3.0) -> tuple[float, Any]:
    """The least of up to five times, as for the R peers, and the result. A first call that is quick only
    warms up."""
    times = []
    while len(times) < 6 and (sum(times) < budget or (len(times) == 1 and times[0] < 20)):
        began = time.perf_counter()
        result = call()
        times.append(time.perf_counter() - began)
    return min(times), result


def seconds(value: float) -> str:
    return f"{value:.3g} s" if value >= 1 else f"{1000 * value:.3g} ms"


def wanted(name: str) -> bool:
    """Arguments pick the rows whose names contain them. The docs are then left alone."""
    return len(sys.argv) == 1 or any(word in name for word in sys.argv[1:])


def publish(page: str, block: str, header: Iterable[str], rows: Iterable[Iterable[Any]]) -> None:
    """Print each row as it comes, then replace what is between the block's two comments in the page."""
    header = list(header)
    lines = [f"| {' | '.join(header)} |", "|---" * len(header) + "|"]
    print(*lines, sep="\n")
    for row in rows:
        lines.append("| " + " | ".join(str(cell).replace("|", r"\|") for cell in row) + " |")
        print(lines[-1], flush=True)
    if len(sys.argv) == 1:
        path, table = DOCS / page, "\n".join(lines)
        pattern = re.compile(f"(?<=<!-- {block} -->).*?(?=<!-- end -->)", re.S)
        path.write_text(pattern.sub(lambda _: f"\n\n{table}\n\n", path.read_text()))


def replicates(task: Callable[[int], Any], count: int) -> np.ndarray:
    """``task(seed)`` for the seeds from 0, on every core."""
    return np.array(Parallel(-1)(delayed(task)(seed) for seed in range(count)), dtype=float)
