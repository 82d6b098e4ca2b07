import matplotlib
import pytest
from hypothesis import HealthCheck, settings
from matplotlib import pyplot

import transmod as tm

matplotlib.use("Agg")
settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=25,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def close_figures():
    yield
    pyplot.close("all")


@pytest.fixture
def wheeze():
    return tm.datasets.load_wheeze().rename(columns={"age": "t", "wheeze": "y"})
