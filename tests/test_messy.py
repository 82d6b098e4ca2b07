"""Data as people really store it give the fit of the clean frame."""

import pickle
from functools import cache

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose

from tests.panels import THREE, assert_same_fit, hidden, markov, panel, thinned


def clean():
    data = thinned(panel(THREE, 60, effect=0.5), 0.08).assign(z=lambda d: d["id"] % 5 - 2.0)
    return data.reset_index(drop=True)


SHIFT = pd.offsets.BusinessHour(start="10:00", end="13:00")
MODELS = {
    "observed": lambda data, **options: markov("y ~ lag(y) + z", data, **options),
    "summed": lambda data, **options: markov("y ~ lag(y) + z", data, gaps="sum", **options),
    "hidden": lambda data, **options: hidden("x ~ 1", data, transition="~ z", **options),
}


def timed(convert):
    return lambda d: d.assign(t=pd.Series(convert)[d["t"]].array)


def empty_rows(data):
    return data.reindex([-1, *data.index[:50], -2, *data.index[50:], -3])


def blank_rows(data):
    every = pd.MultiIndex.from_product([range(60), range(8)], names=["id", "t"])
    return data.set_index(["id", "t"]).reindex(every).reset_index()


VARIANTS = {
    "shuffled": lambda d: d.sample(frac=1, random_state=0),
    "duplicated index": lambda d: d.set_axis(d["t"].to_numpy()),
    "string index": lambda d: d.set_axis([f"r{i}" for i in d.index]),
    "keys in the index": lambda d: d.set_index(["id", "t"]),
    "keys in both": lambda d: d.set_index(["id", "t"], drop=False),
    "string ids": lambda d: d.assign(id="p" + d["id"].astype(str)),
    "float ids": lambda d: d.assign(id=d["id"] + 0.5),
    "huge ids": lambda d: d.assign(id=d["id"] + 2**60),
    "huge nullable ids": lambda d: empty_rows(d.assign(id=(d["id"] + 2**60).astype("Int64"))),
    "arrow dates": timed(pd.array(pd.date_range("2020-01-01", periods=8).date, "date32[pyarrow]")),
    "arrow durations": timed(pd.array(pd.to_timedelta(np.arange(8), unit="h"), "duration[s][pyarrow]")),
    "mixed ids": lambda d: d.assign(id=[i if i % 2 else f"p{i}" for i in d["id"]]),
    "category ids": lambda d: d.assign(id=pd.Categorical(d["id"], range(99, -1, -1))),
    "string states": lambda d: d.assign(y=d["y"].map({0: "(0, 10]", 1: "None", 2: "__import__('os')"})),
    "negative states": lambda d: d.assign(y=d["y"] - 1),
    "interval states": lambda d: d.assign(y=pd.cut(d["y"], [-1, 0, 1, 2])),
    "unused levels": lambda d: d.assign(y=pd.Categorical(d["y"], [9, 0, 1, 2])),
    "small types": lambda d: d.astype({"id": "uint8", "t": "int8", "y": "uint8", "z": "float32"}),
    "objects": lambda d: d.astype(object),
    "blank rows": blank_rows,
    "nullable": lambda d: blank_rows(d).convert_dtypes(),
    "arrow": lambda d: empty_rows(d).convert_dtypes(dtype_backend="pyarrow"),
    "arrow strings": lambda d: blank_rows(d.assign(y="s" + d["y"].astype(str))).convert_dtypes(
        dtype_backend="pyarrow"
    ),
    "empty rows": empty_rows,
    "columns named like functions": lambda d: d.assign(lag=1, C=2, time=3, first=4, np=5),
    "years": timed(range(2001, 2017, 2)),
    "fractions": lambda d: d.assign(t=np.where(d["id"] % 2, d["t"] / 10, np.cumsum([0] + [0.1] * 7)[d["t"]])),
    "twelfths": timed(2001 + np.arange(8) / 12),
    "month ends": timed(pd.date_range("2020-01-31", periods=8, freq="ME")),
    "quarters": timed(pd.period_range("2020Q3", periods=8, freq="Q")),
    "days over a clock change": timed(pd.date_range("2021-03-25", periods=8, freq="D", tz="Europe/Paris")),
    "hours over a clock change": timed(
        pd.date_range("2021-10-30 23:00", periods=8, freq="h", tz="Europe/Paris")
    ),
    "ISO strings": timed(pd.date_range("2020-12-07", periods=8, freq="7D").strftime("%Y-%m-%d")),
    "year first with slashes": timed(pd.date_range("2020-12-07", periods=8, freq="7D").strftime("%Y/%m/%d")),
    "ISO strings with offsets": timed(
        pd.date_range("2021-03-25", periods=8, freq="D", tz="Europe/Paris").map(pd.Timestamp.isoformat)
    ),
    "dates": timed(pd.date_range("2020-01-01", periods=8, freq="YS").date),
    "durations": timed(pd.to_timedelta(np.arange(8) * 30, unit="min")),
    "ordered waves": timed(
        pd.Categorical([f"wave{i}" for i in range(5, 13)], [f"wave{i}" for i in range(5, 13)], ordered=True)
    ),
    "polars": lambda d: pl.from_pandas(blank_rows(d)),
    "arrow table": pa.Table.from_pandas,
    "mapping": lambda d: d.to_dict("list"),
}


@cache
def expected(model):
    return MODELS[model](clean()).fit()


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("variant", VARIANTS)
def test_the_same_fit(model, variant, tmp_path):
    result = MODELS[model](VARIANTS[variant](clean())).fit()
    assert_same_fit(result, expected(model))
    result.save(tmp_path / "fit")
    for fit in (result, result.load(tmp_path / "fit")):
        assert_allclose(fit.pseudo_residuals().count(), result.nobs)
        assert_allclose(fit.occupancy(3), expected(model).occupancy(3), atol=1e-5)
        if variant != "ordered waves":  # Those have no next label.
            assert fit.forecast(2).count().min() > 100
    assert MODELS[model](result.simulate(rng=0)).fit().nobs == result.nobs


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize(
    ("times", "options"),
    [
        ([0, 1, 3, 6, 12, 18, 24, 36], {"step": "wave"}),
        (pd.bdate_range("2024-01-03", periods=8), {"step": "B"}),
        (pd.date_range("2024-01-01", periods=8, freq="2MS"), {"step": pd.DateOffset(months=2)}),
        (pd.period_range("2024-01", periods=24, freq="M")[::3], {"step": "3MS"}),
        (pd.date_range("2024-01-07", periods=8, freq="W"), {"step": "W"}),
        (pd.date_range("2024-01-07", periods=8, freq="2D"), {"step": np.timedelta64(2, "D")}),
        (pd.date_range("2024-03-28", periods=8, tz="Europe/Rome"), {"step": pd.DateOffset(days=1)}),
        (
            pd.date_range("2024-01-01", periods=8, freq=pd.DateOffset(months=1, days=3)),
            {"step": pd.DateOffset(months=1, days=3)},
        ),
        (pd.period_range("2024-01", periods=24, freq="M")[::3], {"step": "Q"}),
        (pd.date_range("2024-01-02 10:00", periods=8, freq=SHIFT), {"step": SHIFT}),
        (
            pd.date_range("2024-01-01", periods=8, freq="MS")
            + pd.to_timedelta([0, -2, 1, 0, 2, -1, 0, 1], unit="D"),
            {"step": "MS", "tolerance": "3D"},
        ),
        (pd.to_timedelta(np.arange(8), unit="W"), {"step": pd.Timedelta(weeks=1)}),
    ],
)
def test_a_stated_step(model, times, options):
    result = MODELS[model](timed(times)(clean()), **options).fit()
    assert_same_fit(result, expected(model))
    saved = pickle.dumps(result)
    assert b"pandas" not in saved
    assert_allclose(pickle.loads(saved).loglike(), result.llf)


@pytest.mark.parametrize("model", MODELS)
def test_jittered_times_snap_to_the_grid(model):
    data = clean()
    stamps = pd.Timestamp("2024-05-01") + pd.to_timedelta(
        data["t"] * 7200 + 200 * np.cos(data.index.to_numpy()), unit="s"
    )
    assert_same_fit(MODELS[model](data.assign(t=stamps), step="2h", tolerance="5min").fit(), expected(model))
    by_time = markov("y ~ lag(y) + C(t)", data.assign(t=stamps), step="2h", tolerance="5min")
    assert "to[1]:C(t)[T.Timestamp('2024-05-01 04:00:00')]" in by_time.exog_names
    assert_allclose(by_time.fit().llf, markov("y ~ lag(y) + C(t)", data).fit().llf)
    with pytest.raises(ValueError, match="off the grid"):
        MODELS[model](data.assign(t=stamps), step="2h", tolerance="1min")


@pytest.mark.parametrize("model", MODELS)
def test_rows_as_steps_bridge_gaps_on_request(model):
    assert_same_fit(
        MODELS[model](clean().sample(frac=1, random_state=0), step="row").fit(),
        MODELS[model](clean(), time=None).fit(),
    )


def test_boolean_outcomes():
    data = panel()
    assert_same_fit(markov("y ~ lag(y)", data.astype({"y": bool})).fit(), markov("y ~ lag(y)", data).fit())
    assert_same_fit(
        hidden("y ~ 1", data.astype({"y": "boolean"}), family="bernoulli").fit(),
        hidden("y ~ 1", data, family="bernoulli").fit(),
    )


def test_names_with_spaces_accents_and_those_of_functions():
    data = clean().rename(columns={"y": "état civil", "z": "lag", "t": "C", "id": "n° patient", "x": "time"})
    keys = {"groups": "n° patient", "time": "C"}
    result = markov("Q('état civil') ~ lag(Q('état civil')) + lag", data, **keys).fit()
    assert_same_fit(result, expected("observed"))
    assert_allclose(result.test_homogeneity(), expected("observed").test_homogeneity())
    assert_allclose(result.test_order(2)["lr"], expected("observed").test_order(2)["lr"])
    assert_same_fit(hidden("time ~ 1", data, transition="~ lag", **keys).fit(), expected("hidden"))


def test_whole_floats_are_labelled_as_integers():
    assert "to[1]:lag(y, 1)[T.2]" in MODELS["observed"](blank_rows(clean())).exog_names


def test_a_missing_lag_inside_an_expression_stays_missing():
    data = thinned(panel())
    assert_same_fit(markov("y ~ I(lag(y) == 1)", data).fit(), markov("y ~ lag(y)", data).fit())


@pytest.mark.parametrize("model", MODELS)
def test_the_callers_frame_and_the_fit_leave_each_other_alone(model):
    data = clean()
    built = MODELS[model](data)
    built.fit().simulate(rng=0)
    pd.testing.assert_frame_equal(data, clean())
    data.loc[:, ["x", "y", "z"]] = 0
    assert_same_fit(built.fit(), expected(model))
    assert_allclose(built.fit().predict(), expected(model).predict())


@pytest.mark.parametrize("model", MODELS)
def test_every_row_is_used_or_counted(model):
    data = empty_rows(blank_rows(clean()))
    result = MODELS[model](data).fit()
    assert f"Unused rows:       {len(data) - result.nobs} of {len(data)}: 3 empty" in str(result.summary())
    assert "other" not in str(result.summary()).split("Unused rows")[1].splitlines()[0]
