"""Run every timing, and rewrite the tables of docs/performance.md."""

import os
import platform
import re
from importlib.metadata import distributions
from pathlib import Path

from benchmarks import calls, scaling, speed
from benchmarks.report import publish

PACKAGES = ("numpy", "scipy", "pandas", "statsmodels", "numba", "hmmlearn", "dynamax")

processor = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())[0]
versions = sorted(f"{item.name} {item.version}" for item in distributions() if item.name in PACKAGES)
row = [
    f"{processor}, {os.cpu_count()} cores, {platform.system()}",
    f"Python {platform.python_version()}, {', '.join(versions)}",
]
publish("performance.md", "machine", ["Hardware", "Software"], [row])
speed.main()
scaling.main()
calls.main()
