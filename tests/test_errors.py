"""Bad input gets a ValueError of ours that names the cause."""

import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

import transmod as tm
from tests.cases import fitted
from tests.panels import ILLNESS, THREE, hidden, markov, panel


def data(**changes):
    return panel(THREE, 30).assign(**changes)


def once(column, value, row=11):
    frame = data().astype({column: object if isinstance(value, str) else float})
    frame.loc[row, column] = value
    return frame


def raises(pattern, action):
    with pytest.raises(ValueError, match=pattern) as caught:
        action()
    assert "transmod" in caught.traceback[-1].path.parts


BOTH = {
    "id 1, t 2 occurs more": (once("t", 2), {}),
    "'id' is missing.*row 11": (once("id", np.nan), {}),
    "'t' is missing.*row 11": (once("t", np.nan), {}),
    "'t' has an infinite": (once("t", np.inf), {}),
    "ambiguous.*1, 2, 3.*wave": (data(t=lambda d: np.array([0, 1, 3, 6, 12, 18, 24, 36])[d["t"]]), {}),
    "ambiguous.*most often by 7 days": (
        once("t", 3.15).assign(
            t=lambda d: pd.Timestamp("2024") + pd.to_timedelta((7 * d["t"]).round(), unit="D")
        ),
        {},
    ),
    "202103, look like dates": (data(t=lambda d: np.where(d["t"] < 5, 202008, 202096) + d["t"]), {}),
    "20240108, look like dates": (data(t=lambda d: 20240101 + d["t"]), {}),
    "'z' has the label 'missing'": (data(z=lambda d: np.where(d["z"] > 1, "missing", "seen")), {}),
    "nobody has those that a calendar skips": (
        data(t=lambda d: np.where(d["t"] < 5, 2023.08, 2023.96) + d["t"] / 100),
        {},
    ),
    "no weekends": (data(t=lambda d: pd.bdate_range("2024-01-03", periods=8)[d["t"]]), {}),
    "'z' holds lists": (data(z=[[1]] * 240), {}),
    "too large to stay distinct": (data(id=lambda d: d["id"] * 1024.0 + 2**60), {}),
    "exact=1 names a state that is not absorbing": (data(), {"exact": 1}),
    "no clear order.*wave": (data(t=lambda d: "wave" + d["t"].astype(str)), {}),
    "no clear order.*03/0": (data(t=lambda d: "03/0" + (d["t"] + 1).astype(str) + "/2020"), {}),
    "'z' holds numbers as text.*n/a": (once("z", "n/a"), {}),
    "'z' holds numbers as text.*,": (data(z=lambda d: d["z"].round(1).astype(str).str.replace(".", ",")), {}),
    "z is infinite": (once("z", np.inf), {}),
    "'z' has the labels 'A' and 'a'": (data(z=lambda d: np.where(d["z"] > 0, "a", "A")), {}),
    "'id' has the labels": (data(id=lambda d: d["id"].astype(str) + np.where(d["t"] > 5, " ", "")), {}),
    "z holds dates": (data(z=pd.Timestamp("2020")), {}),
    "'w' has a negative weight": (data(w=-1), {"freq_weights": "w"}),
    "'t' varies within a group": (data(), {"freq_weights": "t"}),
    "no usable transition": (data(id=range(240)), {}),
    "no rows": (data().iloc[:0], {}),
    "no column 'idd'. Did you mean 'id'": (data(), {"groups": "idd"}),
    "'absorbng'. Did you mean 'absorbing'": (data(), {"absorbng": 2}),
    "several columns named 'z'": (pd.concat([data(), data()["z"]], axis=1), {}),
    "absorbing names 7": (data(), {"absorbing": 7}),
    "pairs": (data(), {"forbidden": [1]}),
    "'z' is missing.*id 1, t 3": (once("z", np.nan), {"missing": "raise"}),
    "tolerance needs step": (data(), {"tolerance": 0.1}),
    "positive number": (data(), {"step": "wav"}),
    "need time=": (data(), {"time": None, "step": 2}),
    "stray time": (once("t", 1e12), {}),
    "must be a DataFrame": ("data.csv", {}),
    "a vector with a value for each": (data(), {"groups": ["id", "t"]}),
}


@pytest.mark.parametrize("pattern", BOTH)
def test_both_models_refuse(pattern):
    frame, options = BOTH[pattern]
    raises(pattern, lambda: markov("y ~ lag(y) + z", frame, **options).fit())
    raises(pattern, lambda: hidden("x ~ z", frame, **options).fit())


OBSERVED = {
    "differ only in case": ("y ~ lag(y)", data(y=lambda d: d["y"].map({0: "ill", 1: "Ill ", 2: "well"})), {}),
    "'y' holds numbers as text.*n/a": ("y ~ lag(y)", once("y", "n/a"), {}),
    "no stated order": (
        "y ~ lag(y)",
        data(y=lambda d: d["y"].map({0: "low", 1: "mid", 2: "high"})),
        {"family": "ordinal"},
    ),
    "'y' has the label '\\?'": (
        "y ~ lag(y)",
        data(y=lambda d: d["y"].map({0: "ill", 1: "?", 2: "well"})),
        {},
    ),
    "span a missed step and would be lost": (
        "y ~ lag(y)",
        data(t=lambda d: np.cumsum([0, 1, 1, 1, 2, 2, 3, 4])[d["t"]]),
        {},
    ),
    "reference level": ("y ~ lag(y) + C(t, Treatment(0))", data(), {}),
    "cannot be stationary": (
        "y ~ lag(y)",
        data(y=lambda d: d.groupby("id")["y"].cummax()),
        {"absorbing": 2, "initial": "stationary"},
    ),
    "only one observed state": ("y ~ lag(y)", data(y=1), {}),
    "looks continuous": ("x ~ lag(x)", data(), {}),
    "'y' has an infinite": ("y ~ lag(y)", once("y", np.inf), {}),
    "not among the states": ("y ~ lag(y)", data(), {"states": [0, 1]}),
    "moves from 2 to . at id": ("y ~ lag(y)", data(), {"absorbing": 2}),
    "Use lag\\(z\\)": (
        "y ~ lag(y) + z",
        data(y=lambda d: d.groupby("id")["y"].cummax(), z=lambda d: d["z"].where(d["y"] < 2)),
        {"absorbing": 2},
    ),
    "z is missing at .* entries.* 0% of the other rows": (
        "y ~ lag(y) + z",
        panel(ILLNESS, 400).assign(z=lambda d: d["z"].mask((d["y"] == 2) & (d["id"] % 4 == 0))),
        {"absorbing": 2},
    ),
    "first\\(y\\).*initial='estimated'": ("y ~ lag(y) + (1 | id)", data(), {}),
    "Crossed": ("y ~ 1 + (1 | id) + (1 | drug)", data(), {}),
    "one grouping column": ("y ~ 1 + (1 | drug/id)", data(), {}),
    "not to cross": ("y ~ 1 + (1 | t)", data(), {}),
    "needs brackets": ("y ~ 1 | id", data(), {}),
    "cannot predict itself": ("y ~ y", data(), {}),
    "no column 'durg'. Did you mean 'drug'": ("y ~ durg", data(), {}),
    "Unknown function 'lagg'": ("y ~ lagg(y)", data(), {}),
    "whole number of steps": ("y ~ lag(y, -1)", data(), {}),
    "Cannot read the formula": ("y ~ lag(y", data(), {}),
    "must be one column": ("I(y > 1) ~ lag(y)", data(), {}),
    "Cannot evaluate": ("y ~ np.log(lag(y))", data(), {}),
    "binary and ordinal": ("y ~ lag(y)", data(), {"link": "probit"}),
    "not a term": ("y ~ lag(y)", data(), {"family": "ordinal", "nonproportional": "z"}),
    "hold_back": ("y ~ lags(y, 2)", data(), {"hold_back": 1}),
    "Did you mean 'sum'": ("y ~ lag(y)", data(), {"gaps": "summ"}),
}


@pytest.mark.parametrize("pattern", OBSERVED)
def test_markov_logit_refuses(pattern):
    formula, frame, options = OBSERVED[pattern]
    raises(pattern, lambda: markov(formula, frame, **options).fit())


HIDDEN = {
    "z is unknown in 1 rows.*id 1, t 3.*restart=True": ("x ~ 1", once("z", np.nan), {"transition": "~ z"}),
    "needed for the first state": ("x ~ 1", once("z", np.nan, 8), {"initial": "~ z"}),
    "'x' must hold numbers.*n/a": ("x ~ 1", once("x", "n/a"), {}),
    "only one value": ("x ~ 1", data(x=1.0), {}),
    "Did you mean 'gaussian'": ("x ~ 1", data(), {"family": "gausian"}),
    "list of formulas": ("x + z ~ 1", data(), {}),
    "no left-hand side": ("x ~ 1", data(), {"transition": "y ~ z"}),
    "k_states": ("x ~ 1", data(), {"k_states": 0}),
    "no single stationary law": (
        "x ~ 1",
        data(),
        {"k_states": 3, "absorbing": [0, 1], "initial": "stationary"},
    ),
    "id .* have probability zero": ("x ~ 1", data(), {"k_states": 3, "absorbing": 2, "known_states": "y"}),
    "shared names 'sdd'": ("x ~ 1", data(), {"family": tm.families.Gaussian(shared="sdd")}),
    "a row for each": ("y ~ 1", data(), {"family": tm.families.Categorical([[1, 1]])}),
}


@pytest.mark.parametrize("pattern", HIDDEN)
def test_hmm_pooled_refuses(pattern):
    formula, frame, options = HIDDEN[pattern]
    raises(pattern, lambda: hidden(formula, frame, **options).fit())


CALLS = {
    "at least two clusters": lambda r: r.model.from_formula(
        r.model.formula, panel(n_groups=1, n_steps=99)
    ).fit(cov_type="cluster"),
    "Did you mean 'n_starts'": lambda r: r.model.fit(n_start=1),
    "Expected .* parameters": lambda r: r.model.fit([1, 2]),
    "each row summing to one": lambda r: r.model.fix({"transition": [[1, 1], [1, 1]]}),
    "Cannot read the hypothesis": lambda r: r.t_test("durg = 0"),
    "contradict": lambda r: r.model.fit_constrained((np.eye(len(r.params))[[0, 0]], [0, 1])),
    "at names 'durg'.*Did you mean 'drug'": lambda r: r.stationary({"durg": 1}),
    "contrast takes two values": lambda r: r.stationary(contrast={"drug": 1}),
    "start names 5": lambda r: r.occupancy(3, start=5),
    "start must be a law": lambda r: r.occupancy(3, start=[0.5, 0.9]),
    "each of the 3 steps": lambda r: r.occupancy(3, path={"drug": [1]}),
    "no absorbing state": lambda r: r.absorption(),
    "no random effects": lambda r: r.random_effects_sd(),
    "alpha": lambda r: r.transition_probs(alpha=95),
    "no column 'drug'": lambda r: r.predict(data(y=0).drop(columns="drug")),
    "drug.* must hold numbers": lambda r: r.transition_probs({"drug": "yes"}),
}


@pytest.mark.parametrize("pattern", CALLS)
@pytest.mark.parametrize("name", ["binary", "hidden"])
def test_results_refuse(pattern, name):
    raises(pattern, lambda: CALLS[pattern](fitted(name)))


def test_new_data_with_an_unseen_level():
    frame = data(arm=lambda d: np.where(d["drug"], "a", "b"))
    for result in (markov("y ~ lag(y) + arm", frame).fit(), hidden("x ~ arm", frame).fit()):
        raises("arm has the level 'c'", lambda result=result: result.predict(frame.assign(arm="c")))


def test_a_term_that_reads_its_whole_column_is_not_silently_recomputed():
    result = markov("y ~ lag(y) + I(z - z.mean())", data()).fit()
    raises("center", lambda: result.predict(data().iloc[:40].eval("z = z + 1")))
    raises("center", lambda: result.predict(data().eval("z = z + 1")))
    raises("center", lambda: result.transition_probs({"z": 1}))
    pd.testing.assert_frame_equal(result.predict(data().iloc[:40]), result.predict().iloc[:40])


def test_labels_that_differ_in_case_are_states_if_listed():
    frame = data(y=lambda d: d["y"].map({0: "a", 1: "A", 2: "b"}))
    assert markov("y ~ lag(y)", frame, states=["a", "A", "b"]).fit().llf == pytest.approx(
        markov("y ~ lag(y)", data()).fit().llf
    )


@pytest.mark.parametrize(
    ("pattern", "table"),
    [
        ("margin", pd.DataFrame(1, ["a", "All"], ["a", "All"])),
        ("not proportions", THREE),
        ("not negative", [[1, -1], [1, 1]]),
        ("not among its columns", pd.DataFrame(1, ["a", "c"], ["a", "b"])),
    ],
)
def test_a_bad_table_of_counts(pattern, table):
    raises(pattern, lambda: tm.MarkovLogit.from_counts(table))


LIMITS = """
import resource, numpy as np, pytest
from tests.panels import THREE, hidden, markov, panel

data = panel(THREE, 20_000, 10).assign(row=lambda d: d.index)
stray = data.assign(t=np.where(data.index == 9, 1e9, data["t"]))
small = markov("y ~ lag(y)", data.iloc[:500]).fit()
used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + 2**29,) * 2)
for job in [
    lambda: markov("y ~ lags(y, 30)", data),
    lambda: markov("y ~ lags(y, 8)", data),
    lambda: markov("y ~ lag(y) * C(row)", data),
    lambda: markov("y ~ lag(y) + lag(y, 9)", data, initial="stationary"),
    lambda: markov("id ~ lag(id)", data),
    lambda: markov("y ~ lag(y)", stray, gaps="sum"),
    lambda: hidden("x ~ 1", stray, transition="~ t"),
    lambda: hidden("x ~ 1", data, k_states=10**6),
    lambda: hidden("x ~ 1", data, k_states=9, transition="~ C(id)"),
    lambda: hidden("row ~ 1", data, family="categorical"),
    lambda: hidden("x ~ 1", data, k_states=3, transition="~ (1 | id)").fit(n_quad=50),
    lambda: small.test_order(30),
    lambda: small.occupancy(10**10),
    lambda: small.transition_counts(30),
]:
    with pytest.raises(ValueError, match="Too many .* limit"):
        job()
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads the address space from /proc")
def test_jobs_past_a_limit_are_refused_before_allocating(pytestconfig):
    subprocess.run([sys.executable, "-c", LIMITS], check=True, cwd=pytestconfig.rootpath)


@pytest.mark.parametrize(
    "typed", ["se\u0301ve\u0300re", "\uff53évère", "sévère.", "sévère\u200b", "sé\u00advère"]
)
def test_one_label_typed_in_two_ways_is_refused(typed):
    frame = data(kind=lambda d: np.where(d["drug"] == 1, "sévère", "mild").astype(object))
    frame.loc[9, "kind"] = typed
    for formula in ("y ~ lag(y) + kind", "kind ~ lag(kind)"):
        with pytest.raises(ValueError, match="differ only in"):
            markov(formula, frame)


def test_the_example_of_a_number_as_text_is_one_that_is_at_fault():
    frame = data(z=lambda d: d["z"].round(2).astype(str).str.replace("-", "\u2212"))
    with pytest.raises(ValueError, match="such as '\u2212"):
        markov("y ~ lag(y) + z", frame)
