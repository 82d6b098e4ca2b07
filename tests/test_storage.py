"""Saved fits: what the file holds, and that it keeps opening."""

import io
import os
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from pandas.testing import assert_frame_equal

import transmod as tm
from tests.cases import BUILDERS, fitted
from tests.panels import THREE, TWO, hidden, markov, panel
from transmod import storage

SAVED = Path(__file__).parent / "saved"


def stored_chain():
    data = tm.datasets.load_seizures()
    data["level"] = pd.cut(data["seizures"], [-1, 2, 6, 999], labels=["few", "some", "many"])
    formula = "level ~ lag(level) + first(level) + center(np.log(baseline)) + bs(age, df=3) + (1 | id)"
    return markov(formula, data, time="period", family="ordinal").fit()


def stored_hidden():
    data = tm.datasets.load_pooling("partial")
    data["day"] = pd.Timestamp("2024-01-01") + pd.to_timedelta(data["t"], unit="D")
    family = tm.families.Gaussian(sd="~ standardize(z)")
    return hidden("x ~ cr(t, df=3) - 1", data, time="day", family=family, transition="~ center(z)").fit()


@pytest.mark.parametrize(("name", "refit"), [("MarkovLogit", stored_chain), ("HMMPooled", stored_hidden)])
@pytest.mark.parametrize("number", range(1, storage.FORMAT + 1))
def test_a_file_of_each_format_opens_whole(number, name, refit):
    """The files are never rewritten. A new format adds two, with ``refit().save(path)``."""
    old, new = tm.load(SAVED / f"{name}.{number}.pickle"), refit()
    rows = new.model._problem.panel.frame.iloc[:40]
    assert type(old.model).__name__ == name
    assert (old.nobs, old.k_params, old.converged) == (new.nobs, new.k_params, True)
    assert_allclose([old.llf, old.loglike()], new.llf, atol=0.02)
    assert_frame_equal(old.conf_int(), new.conf_int(), atol=0.01, rtol=0.01)
    assert_frame_equal(old.predict(rows), new.predict(rows), atol=1e-3)
    assert_frame_equal(old.occupancy(3), new.occupancy(3), atol=1e-3)
    assert all(label in str(old.summary()) for label in new.params.index)


@pytest.mark.parametrize("name", ["hidden named", "hidden limited"])
def test_a_file_with_the_options_of_format_2_opens_whole(name):
    old, new = tm.load(SAVED / f"{name.replace(' ', '_')}.2.pickle"), fitted(name)
    assert_frame_equal(old.conf_int(), new.conf_int(), atol=1e-4)
    assert_frame_equal(old.predict(), new.predict(), atol=1e-4)


@pytest.mark.parametrize("path", sorted(SAVED.glob("defaults/*.1.pickle")), ids=lambda path: path.stem)
def test_a_fit_of_format_1_keeps_its_answers_under_the_new_defaults(path):
    answers, name = np.load(SAVED / "defaults/answers.npz"), path.name.split(".")[0]
    opened = tm.load(path)
    for fit in (opened, pickle.loads(pickle.dumps(opened))):
        assert_allclose(fit.params, answers[f"{name}.params"], rtol=1e-12)
        assert_allclose(fit.loglike(), answers[f"{name}.llf"], rtol=1e-6)
        assert_allclose(fit.predict(), answers[f"{name}.predict"], atol=1e-6)
        assert_allclose(fit.predict(fit.model._problem.panel.frame), answers[f"{name}.predict"], atol=1e-6)
        coefficients = ~fit.params.index.str.startswith("log_sd")
        assert_allclose(fit.pvalues[coefficients], answers[f"{name}.pvalues"][coefficients])
        assert str(fit.model._problem.sample.facts()["nobs"]) == str(fit.nobs)
        assert all(label in str(fit.summary()) for label in fit.params.index)


@pytest.mark.parametrize("name", BUILDERS)
def test_the_file_names_one_loader_and_otherwise_only_numpy(name):
    named = set()

    class Recorder(pickle.Unpickler):
        def find_class(self, module, attribute):
            named.add(f"{module}.{attribute}")
            return super().find_class(module, attribute)

    fitted(name).save(file := io.BytesIO())
    Recorder(io.BytesIO(file.getvalue())).load()
    assert {item for item in named if not item.startswith("numpy.")} == {"transmod.storage.restore"}


def test_a_fresh_process_opens_splines_and_centring(tmp_path):
    data = panel(THREE, effect=0.5)
    fits = [
        markov("y ~ lag(y) + bs(z, df=4) + center(drug) + np.sqrt(t)", data).fit(),
        hidden("x ~ standardize(drug)", data, transition="~ cr(z, df=3) - 1").fit(n_starts=1),
    ]
    for number, fit in enumerate(fits):
        fit.save(tmp_path / f"{number}.whole")
        fit.save(tmp_path / f"{number}.bare", remove_data=True)
        (tmp_path / f"{number}.pickled").write_bytes(pickle.dumps(fit))
    saved, rows = sorted(tmp_path.iterdir()), data.query("id in (3, 5)")
    rows.to_csv(tmp_path / "rows.csv", index=False)
    code = (
        "import pickle, sys, pandas\n"
        "for path in sys.argv[1:]:\n"
        "    fit = pickle.load(open(path, 'rb'))\n"
        "    fit.summary(), fit.predict(pandas.read_csv('rows.csv')).to_csv(path + '.csv', index=False)"
    )
    subprocess.run([sys.executable, "-c", code, *saved], check=True, cwd=tmp_path)
    for path in saved:
        found = pd.read_csv(f"{path}.csv", skip_blank_lines=False)
        assert_allclose(found, fits[int(path.stem)].predict().loc[rows.index])


def test_a_newer_format_is_refused(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(storage.state, "FORMAT", storage.FORMAT + 1)
        content = pickle.dumps(fitted("binary"))
    with pytest.raises(ValueError, match=r"newer transmod.*Upgrade"):
        tm.load(io.BytesIO(content))


def test_a_cut_file_is_refused():
    with pytest.raises(ValueError, match="not a whole saved fit"):
        tm.load(io.BytesIO(pickle.dumps(fitted("binary"))[:500]))


def test_a_failed_save_leaves_the_good_file(tmp_path, monkeypatch):
    fitted("binary").save(path := tmp_path / "fit")

    def local(values):
        return values**2

    with pytest.raises(ValueError, match="top of a module"):
        markov("y ~ lag(y) + local(z)", panel()).fit().save(path)

    def full_disk(_):
        raise OSError("No space left on device")

    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(OSError, match="No space"):
        fitted("probit").save(path)
    assert list(tmp_path.iterdir()) == [path]
    assert tm.load(path).llf == fitted("binary").llf


@pytest.mark.parametrize(
    "build",
    [
        lambda data: markov("y ~ lag(y) + z + group_mean(z) + first(y) + (1 | id)", data, gaps="sum"),
        lambda data: markov("y ~ lag(y) + center(z)", data, sampling_weights="w"),
        lambda data: hidden("x ~ z + (1 | id)", data, transition="~ standardize(z)"),
    ],
)
def test_without_its_data_the_file_holds_no_id_and_no_value(build):
    data = panel(TWO, 40, sd=1).assign(id=lambda d: "patient" + d["id"].astype(str), note="private")
    data["w"] = data.groupby("id")["z"].transform("std")
    result = build(data.set_axis("row" + data.index.astype(str) + "of")).fit(n_starts=1)
    result.save(whole := io.BytesIO())
    result.save(bare := io.BytesIO(), remove_data=True)
    numbers = data[["x", "z", "w"]].to_numpy().ravel()
    secrets = [
        b"patient",
        b"row1of",
        *(np.array(x, kind).tobytes() for x in numbers for kind in ("<f8", ">f8")),
    ]
    assert sum(secret in whole.getvalue() for secret in secrets) > len(data)
    assert not any(secret in bare.getvalue() for secret in secrets)
    assert b"private" not in whole.getvalue()
    assert result.model._problem.has_data


@pytest.mark.parametrize(
    "times",
    [
        pd.date_range("2024-03-28", periods=8, freq="D", tz="Europe/Berlin"),
        pd.period_range("2024-01", periods=8, freq="M"),
        pd.to_timedelta(range(8), unit="h"),
        pd.Categorical(list("hgfedcba"), list("hgfedcba"), ordered=True),
    ],
)
def test_every_kind_of_time_and_index_comes_back(times):
    data = panel().assign(t=lambda d: times.take(d["t"].to_numpy()), id=lambda d: "s" + d["id"].astype(str))
    result = markov("y ~ lag(y) + z", data.sample(frac=0.9, random_state=0).set_index(["id", "t"])).fit()
    found = pickle.loads(pickle.dumps(result)).predict()
    assert found.index.tolist() == result.predict().index.tolist()
    assert_allclose(found, result.predict())


def test_labels_and_lookups_of_pandas_are_written_as_plain_data():
    days = pd.date_range("2024-01-01", periods=8, tz="Asia/Tokyo")
    data = panel().assign(
        t=lambda d: days[d["t"]], band=lambda d: pd.cut(d["z"], [-9, 0, 9]), arm=lambda d: d["id"] % 3
    )
    dose = pd.Series([0.0, 1, 4])
    result = markov("y ~ lag(y) + C(t) + band + arm.map(dose)", data, states=pd.Index([1, 0])).fit()
    dose[1] = 99
    saved = pickle.dumps(result)
    assert b"pandas" not in saved
    assert_allclose(pickle.loads(saved).loglike(), result.llf)
    assert_frame_equal(pickle.loads(saved).predict(data), result.predict())


def test_a_lookup_of_ids_cannot_be_saved_without_its_data():
    ward = {number: number % 3 for number in range(100)}  # noqa: F841
    with pytest.raises(ValueError, match="looks ids up in ward"):
        markov("y ~ lag(y) + id.map(ward)", panel()).fit().remove_data()
