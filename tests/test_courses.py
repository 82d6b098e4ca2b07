"""What covariates do between and after the rows, and what missed visits say."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

import transmod as tm
from tests.panels import ILLNESS, TWO, assert_same_fit, hidden, markov, panel, thinned, with_lag


def people(**options):
    data = panel(**{"n_groups": 200, "effect": 0.5, **options})
    return data.assign(born=np.random.default_rng(0).uniform(40, 80, len(data))[data["id"]])


def jitter(data, size):
    return np.random.default_rng(1).uniform(-size, size, len(data))


def cumulative(data, rate):
    return pd.Series(np.random.default_rng(1).poisson(rate, len(data))).groupby(data["id"]).cumsum()


COURSES = {
    "baseline": ("constant", lambda d: d["born"]),
    "age": ("clock", lambda d: d["born"] + d["t"]),
    "age at monthly visits": ("clock", lambda d: d["born"] + d["t"] / 12),
    "whole years at half-yearly visits": ("clock", lambda d: np.floor(d["born"] + d["t"] / 2)),
    "age at early and late visits": ("clock", lambda d: d["born"] + d["t"] + jitter(d, 0.25)),
    "whole years at late visits": ("clock", lambda d: np.floor(d["born"] + 2 * d["t"] + jitter(d, 0.4))),
    "age with a slip": ("clock", lambda d: d["born"] + d["t"] + 10 * (d.index == 20)),
    "whole years at monthly visits": ("clock", lambda d: np.floor(d["born"] + d["t"] / 12)),
    "capped age": ("clock", lambda d: np.minimum(d["born"] + d["t"], 86)),
    "baseline age, computed": ("constant", lambda d: (d["born"] + d["t"]) - d["t"]),
    "titrated dose": ("shared", lambda d: np.minimum(d["t"], 6) / 2),
    "exposure of nearly all": ("own", lambda d: d["t"] * (d["id"] > 5)),
    "years to retirement": ("clock", lambda d: 65 - d["born"] - d["t"]),
    "season": ("shared", lambda d: np.sin(d["t"])),
    "policy": ("shared", lambda d: np.where(d["t"] > 3, "after", "before")),
    "treatment": ("own", lambda d: 1 * (d["t"] > d["id"] % 7)),
    "children": ("own", lambda d: cumulative(d, 0.1)),
    "cumulative dose": ("own", lambda d: cumulative(d, 1.0)),
}


@pytest.mark.parametrize("name", COURSES)
def test_each_kind_is_recognised(name):
    kind, values = COURSES[name]
    assert markov("y ~ lag(y) + v", people().assign(v=values))._problem.courses["v"].kind == kind


@pytest.mark.parametrize("name", ["age", "age at monthly visits", "years to retirement", "season", "policy"])
def test_a_missed_step_gets_the_value_that_it_had(name):
    data = people().assign(v=COURSES[name][1])
    kept = thinned(data)
    blanked = data.assign(y=kept["y"], x=kept["x"])
    assert_same_fit(*(markov("y ~ lag(y) + v", d, gaps="sum").fit() for d in (kept, blanked)))
    assert_same_fit(*(hidden("x ~ 1", d, transition="~ v").fit() for d in (kept, blanked)), 1e-5)


def test_a_clock_follows_the_times_of_unequal_waves():
    data = (
        people()
        .assign(t=lambda d: np.array([0, 1, 3, 6, 12, 18, 24, 36])[d["t"]])
        .eval("age = born + t / 12")
    )
    kept = thinned(data)
    assert_same_fit(
        *(
            markov("y ~ lag(y) + age", d, step="wave", gaps="sum").fit()
            for d in (kept, data.assign(y=kept["y"]))
        )
    )


@pytest.mark.parametrize("term", ["age", "lag(age)", "bs(age, df=3, degree=1)", "I(age - age.mean())"])
def test_a_forecast_for_one_new_row_advances_its_age(term):
    data = people().eval("age = born + t")
    fit = markov(f"y ~ lag(y) + {term}", data).fit()
    new = pd.DataFrame({"id": [999], "t": 0, "y": 1, "age": 85.0})
    if "mean" in term:
        with pytest.raises(tm.NoAnswerError, match="whole column"):
            fit.forecast(10, new)
        return
    law = np.array([0, 1.0])
    for age in np.arange(10) + (85 if "lag" in term else 86):
        law = law @ fit.transition_matrix({"age": age}).to_numpy()
    assert_allclose(fit.forecast(10, new).iloc[-1], law)
    assert_allclose(fit.occupancy(10, 1, {"age": 85 if "lag" in term else 86}).loc[10, "estimate"], law)


def test_a_spline_goes_on_in_a_straight_line():
    fit = markov("y ~ lag(y) + bs(z, df=5)", people()).fit()
    edge = with_lag(people())["z"].max()
    at = edge + np.array([-1e-4, 0, 1, 2])
    logits = special.logit([fit.transition_matrix({"z": z}).loc[0, 1] for z in at])
    assert_allclose(np.diff(logits) / np.diff(at), logits[3] - logits[2], rtol=1e-2)


def test_with_a_falling_hazard_some_never_arrive():
    data = panel(np.array([[0.9, 0.1], [0, 1]]), first=[1, 0]).eval("age = id % 5 + t")
    fit = markov("y ~ age", data, absorbing=1).fix({"Intercept": -1, "age": -0.3})
    ever = 1 - special.expit(1 + 0.3 * np.arange(500)).prod()
    assert_allclose(fit.absorption({"age": 0})["estimate"], ever)
    assert np.isinf(fit.first_passage(1, {"age": 0})["estimate"]).all()


def test_gaps_that_cannot_be_summed_are_counted():
    data = thinned(people())
    note = f"At {(data.groupby('id')['t'].diff() > 1).sum()} gaps a covariate is unknown (z)"
    assert note in " ".join(str(markov("y ~ lag(y) + z", data, gaps="sum").fit().summary()).split())


def test_a_forecast_that_is_unknown_says_why():
    data = people()
    data.loc[7, ["y", "z"]] = np.nan
    with pytest.warns(UserWarning, match="1 groups have no forecast, such as id 0.*z is unknown"):
        table = markov("y ~ lag(y) + z", data).fit().forecast(2, at={"z": 0})
    assert table.isna().any(axis=1).sum() == 2


def registry():
    data = panel(ILLNESS, 300, first=[0.6, 0.4, 0])
    return data[data.groupby("id")["y"].shift() != 2].query("t % 3 == 0 or t == 7 or y == 2 or id % 4 == 0")


def test_dated_deaths_match_the_closed_form():
    data = registry()
    fit = markov("y ~ lag(y)", data, absorbing=2, exact=2).fit()
    matrix = fit.transition_matrix().to_numpy()
    pairs = data.join(data.groupby("id").shift().add_suffix("0")).dropna()
    alive = matrix * [1, 1, 0]
    terms = [
        (np.linalg.matrix_power(alive, int(r.t - r.t0) - 1) @ matrix)[int(r.y0), r.y]
        for r in pairs.itertuples()
    ]
    assert_allclose(fit.llf, np.log(terms).sum())
    masked = hidden(
        "y ~ 1", data, k_states=3, absorbing=2, exact=2, family=tm.families.Categorical(np.eye(3))
    )
    assert_allclose(masked.fit().transition_matrix(), matrix, atol=1e-5)


def test_a_death_needs_no_sex_and_no_age():
    data = registry().eval("age = 50 + id % 9 + t")
    bare = data.assign(**{name: data[name].where(data["y"] < 2) for name in ("age", "drug")})
    assert_same_fit(*(markov("y ~ lag(y) + age + drug", d, absorbing=2, exact=2).fit() for d in (data, bare)))


def test_the_dead_have_no_response():
    data = panel(ILLNESS, 600, first=[0.6, 0.4, 0])
    data = data[data.groupby("id")["y"].shift() != 2]
    data = data.assign(x=data["x"].where(data["y"] < 2), seen=data["y"].where(data["y"] == 2, 9))
    fit = hidden("x ~ 1", data, k_states=3, absorbing=2, known_states="seen", censored={9: [0, 1]}).fit()
    forecast = fit.forecast(1)
    assert forecast["x"].isna().equals(forecast[2] > 1 - 1e-9)
    assert_allclose(fit.pseudo_residuals().agg(["mean", "std"])["x"], [0, 1], atol=0.05)
    simulated = fit.simulate(rng=0)
    assert simulated["x"].isna().equals(simulated["state"] == 2)
    assert (simulated["seen"] == np.where(simulated["state"] == 2, 2, 9)).all()


def test_deaths_after_missed_visits_must_be_explained():
    data = registry()
    for build in (
        lambda: markov("y ~ lag(y)", data, absorbing=2),
        lambda: hidden(
            "x ~ 1",
            data.assign(seen=data["y"].where(data["y"] == 2)),
            k_states=3,
            absorbing=2,
            known_states="seen",
        ),
    ):
        with pytest.raises(ValueError, match=r"exact=2.*exact=False"):
            build()
    with pytest.raises(ValueError, match=r"z is unknown at .* missed steps.*lag\(z\)"):
        markov("y ~ lag(y) + z", data, absorbing=2, exact=2)
    with pytest.raises(ValueError, match="exact needs gaps='sum'"):
        markov("y ~ lag(y)", data, absorbing=2, exact=2, gaps="drop")


def test_simulated_deaths_are_dated_too():
    design = pd.DataFrame({"id": np.repeat(range(9_000), 4), "t": np.tile([0, 1, 4, 7], 9_000)})
    truth = markov("y ~ lag(y)", registry(), absorbing=2, exact=2).fix({"transition": ILLNESS})
    simulated = truth.simulate(design, start=0, rng=0)
    assert (simulated.query("t in (2, 3, 5, 6)")["y"] == 2).all()
    assert_allclose(
        markov("y ~ lag(y)", simulated, step=1, absorbing=2, exact=2).fit().transition_matrix(),
        ILLNESS,
        atol=0.02,
    )


def test_with_random_effects_the_rows_after_an_unknown_gap_are_counted_and_unused():
    data = thinned(people(sd=1.5), 0.1)
    data = data[data.groupby("id")["t"].transform(lambda t: 1 in t.to_numpy())]
    unbroken = data[data["t"] == data.groupby("id").cumcount()]
    formula = "y ~ lag(y) + z + first(y) + (1 | id)"
    fit = markov(formula, data).fit()
    assert_same_fit(fit, markov(formula, unbroken).fit(), 1e-4)
    assert "after a gap that cannot be summed" in str(fit.summary())
    assert markov(formula, data, restart=True).fit().nobs == len(with_lag(data))


@pytest.mark.parametrize(
    ("term", "rows"), [("group_mean(z)", "t > 0"), ("group_mean(z, all_rows=True)", "t >= 0")]
)
def test_a_group_mean_leaves_out_the_first_row(term, rows):
    data = people()
    data["mean"] = data["id"].map(data.query(rows).groupby("id")["z"].mean())
    assert_allclose(
        markov(f"y ~ lag(y) + {term}", data).fit().params, markov("y ~ lag(y) + mean", data).fit().params
    )
    assert_allclose(
        hidden(f"x ~ lag(x) + {term}", data).fit().llf, hidden("x ~ lag(x) + mean", data).fit().llf
    )


def test_an_autoregression_with_a_random_level_is_unbiased_given_its_first_response():
    rng = np.random.default_rng(0)
    level, x = rng.normal(size=1_500), np.zeros((1_500, 30))
    for t in range(1, 30):
        x[:, t] = 0.4 * x[:, t - 1] + level + rng.normal(size=1_500)
    data = pd.DataFrame(
        {"id": np.repeat(range(1_500), 6), "t": np.tile(range(6), 1_500), "x": x[:, -6:].ravel()}
    )
    with pytest.raises(ValueError, match=r"first\(x\)"):
        hidden("x ~ lag(x) + (1 | id)", data, k_states=1)
    fit = hidden("x ~ lag(x) + first(x) + (1 | id)", thinned(data, 0.1), k_states=1).fit()
    assert fit.params["x.mean[0]:lag(x, 1)"] == pytest.approx(0.4, abs=0.05)
    # Seed 0 would draw the very levels of the data again, which first(x) already tells of.
    assert fit.simulate(rng=1)["x"].std() == pytest.approx(data["x"].std(), rel=0.1)
    assert hidden("x ~ lag(x) + (1 | id)", data, k_states=1, initial="conditional").fit().params.iloc[1] > 0.6


def test_padding_changes_no_estimate_and_no_decoded_state():
    data = people(n_steps=14)
    short = data.query("t < 5 + id % 9")
    padded = data.assign(x=short["x"])
    fits = [hidden("x ~ 1", frame, transition="~ center(z)").fit() for frame in (short, padded)]
    assert_same_fit(*fits)
    assert_allclose(*(fit.transition_matrix() for fit in fits))
    assert fits[1].decode().loc[short.index].equals(fits[0].decode())
    assert fits[1].state_probs().notna().all(axis=None)


def test_predictions_use_the_other_groups_of_a_site():
    data = panel(TWO, 60, 4).eval("site = id // 10")
    data.loc[(data["site"] == 0) & (data["z"] > -1), "y"] = 1
    fit = markov("y ~ lag(y) + (1 | site)", data, initial="conditional").fit()
    intercept, lag, log_sd = fit.params
    effects, rows = np.linspace(-8, 8, 2001), with_lag(data).query("site == 0 and not (id == 3 and t >= 2)")
    logits = intercept + lag * rows["lag1"].to_numpy()[:, None] + effects
    weights = stats.bernoulli.pmf(rows["y"].to_numpy()[:, None], special.expit(logits)).prod(axis=0)
    weights *= stats.norm.pdf(effects, 0, np.exp(log_sd))
    expected = np.average(special.expit(intercept + lag * data.loc[13, "y"] + effects), weights=weights)
    assert fit.predict().loc[14, 1] == pytest.approx(expected, abs=1e-3)
    assert fit.predict(data.query("id == 3")).loc[14, 1] == pytest.approx(expected, abs=1e-3)
