"""Life tables, elapsed time, cycles and the delta method, against closed forms."""

import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import special

import transmod as tm
from tests.panels import THREE, TWO, assert_same_fit, hidden, markov, panel, stationary_law


def lives(per_year=1, whole_years=False):
    rng, n_steps = np.random.default_rng(0), 3 * per_year
    age = rng.uniform(50, 90, (300, 1)) + np.arange(n_steps + 1) / per_year
    dead = np.maximum.accumulate(rng.random(age.shape) < 0.1 / per_year, axis=1) & (
        np.arange(n_steps + 1) > 0
    )
    group, step = np.indices(age.shape)
    age = np.floor(age) if whole_years else age
    frame = pd.DataFrame({"id": group.ravel(), "t": step.ravel(), "age": age.ravel(), "y": 1 * dead.ravel()})
    return frame.assign(
        date=pd.PeriodIndex.from_ordinals(frame["t"] * 12 // per_year, freq="M").to_timestamp()
    )


def life_table(risks, length):
    alive = np.append(1, np.cumprod(1 - risks))
    return length * (alive.sum() - (alive[0] + alive[-1]) / 2)


@pytest.mark.parametrize("time", ["t", "date"])
@pytest.mark.parametrize("per_year", [1, 12])
@pytest.mark.parametrize(("term", "lag"), [("age", 0), ("lag(age, 1)", 1)])
def test_life_expectancy_is_the_life_table_of_the_risks(time, per_year, term, lag):
    model = markov(f"y ~ {term}", lives(per_year), time=time, absorbing=1)
    fit = model.fix({"Intercept": -10 - np.log(per_year), term: 0.1})
    ages = 60 + (np.arange(1, 30 * per_year + 1) - lag) / per_year
    expected = life_table(special.expit(-10 - np.log(per_year) + 0.1 * ages), 1 / per_year)
    assert_allclose(fit.life_expectancy(60, 90)["estimate"], expected, rtol=1e-6)


def test_whole_years_are_age_last_birthday():
    fit = markov("y ~ age", lives(12, whole_years=True), absorbing=1).fix({"Intercept": -12, "age": 0.1})
    expected = life_table(special.expit(-12 + 0.1 * (59.5 + np.arange(1, 361) / 12)), 1 / 12)
    assert_allclose(fit.life_expectancy(60, 90)["estimate"], expected, rtol=2e-3)


def test_age_may_be_the_time_and_the_last_step_a_part_one():
    data = lives().assign(age=lambda d: 50 + 2 * d["t"] + 2 * (d["id"] % 9))
    fit = markov("y ~ 1", data, time="age", absorbing=1).fix([special.logit(0.2)])
    table = fit.life_expectancy([60, 62], 63)
    assert table.index.names == ["age", "from", "state"]
    assert_allclose(table.xs("total", level="state")["estimate"], [1.8 + (0.8 + 0.72) / 2, 0.95])


def test_a_prevalence_weights_the_starts():
    matrix = np.array([[0.8, 0.15, 0.05], [0.2, 0.6, 0.2], [0, 0, 1]])
    fit = markov("y ~ lag(y)", panel(matrix, first=[0.5, 0.5, 0]).eval("age = t + 60"), absorbing=2).fit()
    each, mixed = fit.life_expectancy(60, 400), fit.life_expectancy(60, 400, start={0: 0.7, 1: 0.3})
    visits = np.linalg.inv(np.eye(2) - fit.transition_matrix().to_numpy()[:2, :2]) - np.eye(2) / 2
    expected = np.column_stack([visits, visits.sum(axis=1)])
    assert_allclose(each["estimate"], expected.ravel())
    assert_allclose(mixed["estimate"], [0.7, 0.3] @ expected)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"column": "entry"}, "age at entry"),
        ({"column": "years"}, "no column 'years'"),
        ({"at": {"age": 70}}, "set by age="),
        ({"to_age": 50}, "below to_age"),
        ({"to_age": np.inf}, "finite"),
    ],
)
def test_life_expectancy_refuses_what_is_no_age(arguments, message):
    fit = markov("y ~ age", lives().eval("entry = 50 + id % 7"), absorbing=1).fit()
    with pytest.raises(ValueError, match=message):
        fit.life_expectancy(60, **arguments)


@pytest.mark.parametrize("as_dates", [False, True])
@pytest.mark.parametrize("terms", ["lag(y)", "lag(y) + t"])
def test_elapsed_time_follows_uneven_waves(as_dates, terms):
    days = np.array([0, 1, 2, 7, 14, 28])
    data = panel(TWO, 100, 6).assign(day=lambda d: days[d["t"]])
    if as_dates:
        data["day"] = pd.Timestamp("2020-02-20") + pd.to_timedelta(data["day"], unit="D")
    fit = markov(f"y ~ {terms}", data, time="day", step="wave").fit()
    by_step = fit.occupancy(5, 0)["estimate"].to_numpy().reshape(5, 2)
    table = fit.time_in_state(5, 0, elapsed=True)
    assert_allclose(table["estimate"], np.diff(days) @ by_step)
    assert_allclose(table["se"], fit.time_in_state(5, 0, elapsed=np.diff(days))["se"], rtol=1e-5)
    with pytest.raises(tm.NoAnswerError, match="past the last known"):
        fit.time_in_state(6, 0, elapsed=True)


@pytest.mark.parametrize(("term", "lag"), [("hour", 0), ("lag(hour, 1)", 1)])
def test_the_periodic_law_is_that_of_the_product_of_the_matrices(term, lag):
    data = panel(TWO, 50, 12).eval("hour = t % 4")
    fit = markov(f"y ~ lag(y) + {term}", data).fix({"Intercept": -3, "lag(y, 1)[T.1]": 3.5, term: 0.6})
    ups = [special.expit(-3 + np.array([0, 3.5]) + 0.6 * ((hour - lag) % 4)) for hour in range(4)]
    matrices = [np.column_stack([1 - up, up]) for up in ups]
    expected = [
        stationary_law(np.linalg.multi_dot(matrices[hour + 1 :] + matrices[: hour + 1])) for hour in range(4)
    ]
    table = fit.stationary(cycle={"hour": range(4)})
    assert table.index.names == ["hour", "state"]
    assert_allclose(table["estimate"], np.ravel(expected))
    lines = fit.plot_stationary(cycle={"hour": range(4)}).axes[0].lines
    assert_allclose([line.get_ydata() for line in lines[:2]], np.transpose(expected))


def test_a_risk_ratio_has_the_textbook_interval():
    fit = tm.MarkovLogit.from_counts([[80, 20], [40, 60]]).fit()
    margin = 1.959964 * np.sqrt(1 / 20 - 1 / 100 + 1 / 60 - 1 / 100)

    def ratio(results):
        return results.transition_probs()["estimate"].iloc[[1, 3]].pct_change().iloc[1] + 1

    assert_allclose(
        fit.delta(ratio, log=True)[["lower", "upper"]], [3 * np.exp([-margin, margin])], rtol=1e-5
    )
    fit.remove_data()
    assert_allclose(fit.delta(ratio)["se"], 3 * margin / 1.959964, rtol=1e-5)


def test_the_delta_method_allows_for_an_empty_cell():
    fit = tm.MarkovLogit.from_counts([[30, 0], [40, 60]]).fit()
    table = fit.delta(lambda results: {"rare": results.transition_matrix().loc[0, 1]}, log=True)
    assert table.loc["rare", "upper"] == pytest.approx(fit.transition_probs().loc[(0, 1), "upper"])
    assert table.loc["rare", "upper"] == pytest.approx(1 - 0.05 ** (1 / 30), rel=0.01)


def test_moves_are_the_complement_of_forbidden():
    data = panel(np.array([[0.8, 0.2, 0], [0.2, 0.6, 0.2], [0, 0, 1]]), first=[0.5, 0.5, 0])
    moves, barred = [(0, 1), (1, 0), (1, 2)], {"forbidden": [(0, 2)], "absorbing": 2}
    assert_same_fit(markov("y ~ lag(y)", data, moves=moves).fit(), markov("y ~ lag(y)", data, **barred).fit())
    assert_same_fit(
        *(hidden("x ~ 1", data, k_states=3, **options).fit() for options in ({"moves": moves}, barred))
    )
    with pytest.raises(ValueError, match="moves= rules out"):
        markov("y ~ lag(y)", panel(THREE), moves=moves)
    with pytest.raises(ValueError, match="not both"):
        markov("y ~ lag(y)", data, moves=moves, **barred)
    with pytest.raises(ValueError, match="way out"):
        markov("y ~ lag(y)", data, moves=moves, absorbing=1)


@pytest.mark.parametrize(("time", "term"), [("t", "after(4)"), ("day", "after('2020-01-05')")])
def test_after_is_one_from_that_time_on(time, term):
    data = panel().assign(day=lambda d: pd.Timestamp("2020-01-01") + pd.to_timedelta(d["t"], unit="D"))
    fit = markov(f"y ~ lag(y) + {term}", data.drop(columns={"t", "day"} - {time}), time=time).fit()
    expected = markov("y ~ lag(y) + late", data.assign(late=1 * (data["t"] >= 4))).fit()
    assert fit.params[term] == pytest.approx(expected.params["late"])
    reopened = pickle.loads(pickle.dumps(fit))
    assert_allclose(reopened.occupancy(9), expected.occupancy(9, path={"late": 1 * (np.arange(1, 10) >= 4)}))


@pytest.mark.parametrize("terms", ["centred", "entry", "I(entry + t)", "centred + I(age > 80)"])
def test_a_recoded_age_is_refused(terms):
    data = lives().eval("centred = age - 70").eval("entry = age - t")
    with pytest.raises(tm.NoAnswerError, match="all but determines 'age'"):
        markov(f"y ~ {terms}", data, absorbing=1).fit().life_expectancy(60)


def test_a_held_year_gives_a_period_life_table():
    fit = markov("y ~ age + t", lives(), absorbing=1).fix({"Intercept": -10, "age": 0.1, "t": -0.2})
    expected = life_table(special.expit(-10 + 0.1 * np.arange(61, 91) - 0.4), 1)
    assert_allclose(fit.life_expectancy(60, 90, path={"t": 2})["estimate"], expected)


def test_a_path_for_the_time_changes_no_length_of_a_step():
    fit = markov("y ~ lag(y) + t", panel().eval("t = 2000 + 2 * t")).fit()
    held = {"t": [2004] * 3}
    assert_allclose(fit.time_in_state(3, 0, path=held, elapsed=True), 2 * fit.time_in_state(3, 0, path=held))
    with pytest.raises(ValueError, match="no path replaces it"):
        markov("y ~ lag(y) + t", panel(), step="wave").fit().time_in_state(
            3, path={"t": [1] * 3}, elapsed=True
        )


def test_moves_may_be_any_iterable_of_pairs_but_no_mapping():
    pairs = markov("y ~ lag(y)", panel(), moves=zip([0, 1], [1, 0], strict=True))
    assert pairs.fit().k_params == 2
    with pytest.raises(ValueError, match="not a mapping"):
        markov("y ~ lag(y)", panel(), moves={0: [1], 1: [0]})


def test_a_row_with_a_response_that_the_dead_lack_is_of_somebody_alive():
    matrix = np.array([[0.8, 0.15, 0.05], [0.1, 0.7, 0.2], [0, 0, 1]])
    data = panel(matrix, 600, first=[0.5, 0.5, 0])
    data = data.assign(dead=data["y"].where(data["y"] == 2), x=data["x"].where(data["y"] < 2))
    fit = hidden("x ~ 1", data, k_states=3, absorbing=2, known_states="dead").fit()
    assert ((fit.decode() == 2) == (data["y"] == 2)).all()
    assert_allclose(fit.transition_matrix(), matrix, atol=0.03)
