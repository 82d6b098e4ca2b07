"""Threads, workers, signals and the state of the process."""

import multiprocessing
import re
import signal
import subprocess
import sys
import warnings
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import joblib
import numpy as np
import pytest
from distributed import Client
from numpy.testing import assert_allclose, assert_array_equal

from tests.cases import BUILDERS, fitted
from tests.panels import THREE, hidden, markov, panel
from transmod.support import progress


def large_fits(_=None):
    data = panel(THREE, 400, 100, effect=0.5)
    models = markov("y ~ lag(y) * z", data), hidden("x ~ 1", data, k_states=3, transition="~ z")
    return np.concatenate(
        [np.append(fit.params, fit.bse) for fit in (model.fit(n_starts=1) for model in models)]
    )


def test_the_number_of_threads_changes_no_digit(monkeypatch):
    monkeypatch.setenv("TRANSMOD_NUM_THREADS", "1")
    alone = large_fits()
    monkeypatch.setenv("TRANSMOD_NUM_THREADS", "3")
    assert_array_equal(large_fits(), alone)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("kind", ["threads", *multiprocessing.get_all_start_methods()[:2]])
def test_workers_give_the_same_numbers(kind):
    expected = large_fits()
    with (
        ThreadPoolExecutor(2)
        if kind == "threads"
        else ProcessPoolExecutor(1, multiprocessing.get_context(kind)) as pool
    ):
        for found in pool.map(large_fits, range(2)):
            assert_array_equal(found, expected)


def test_replicates_do_not_depend_on_the_workers():
    result = fitted("hidden")
    alone = result.bootstrap(6, rng=3).params
    assert_allclose(result.bootstrap(6, rng=3, n_jobs=2).params, alone, rtol=1e-9)
    with (
        Client(n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None),
        joblib.parallel_config(backend="dask"),
    ):
        assert_allclose(result.bootstrap(6, rng=3, n_jobs=-1).params, alone, rtol=1e-9)


def test_nothing_is_printed_and_no_global_state_changes(capsys):
    before = np.geterr(), list(warnings.filters), np.random.get_state()[1].tolist()  # noqa: NPY002
    for name in ("random intercept", "hidden movement"):
        result = BUILDERS[name]().fit(progress=False)
        result.summary(), result.simulate(), result.pseudo_residuals()
    assert capsys.readouterr() == ("", "")
    assert (np.geterr(), warnings.filters, np.random.get_state()[1].tolist()) == before  # noqa: NPY002


@pytest.mark.parametrize("shown", [True, False])
def test_slow_work_shows_a_bar_unless_it_is_turned_off(shown, capsys, monkeypatch):
    monkeypatch.setattr(progress, "DELAY", 0)
    BUILDERS["hidden"]().fit(progress=shown)
    assert capsys.readouterr().err == "", "a log gets no bar"
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True, raising=False)
    BUILDERS["hidden"]().fit(progress=shown)
    assert bool(re.search("Fitting: . starts", capsys.readouterr().err)) == shown


def test_a_plain_observed_chain_loads_neither_numba_nor_matplotlib(pytestconfig):
    code = (
        "import sys; from tests.panels import markov, panel; fit = markov('y ~ lag(y) + z', panel()).fit();"
        "fit.summary(), fit.predict(), fit.occupancy(3), fit.test_order(2); sys.exit('numba' in sys.modules "
        "or 'matplotlib' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True, cwd=pytestconfig.rootpath)


@pytest.mark.skipif(sys.platform == "win32", reason="sends a POSIX signal")
def test_an_interrupt_stops_an_endless_fit(pytestconfig):
    code = (
        "import signal; signal.signal(signal.SIGINT, signal.default_int_handler); from tests.panels"
        " import *; tm.support.progress.is_watched = lambda: True; signal.alarm(60);"
        "hidden('x ~ 1', panel(THREE, 250, 110), k_states=3).fit(n_starts=10**9)"
    )
    with subprocess.Popen(
        [sys.executable, "-c", code], stderr=subprocess.PIPE, cwd=pytestconfig.rootpath
    ) as process:
        assert process.stderr.read(8).strip() == b"Fitting"  # The progress bar has appeared.
        process.send_signal(signal.SIGINT)
        assert b"KeyboardInterrupt" in process.communicate(timeout=30)[1]
