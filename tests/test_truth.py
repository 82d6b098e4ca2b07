"""Every question, under the default options, against what is counted in a large population.

Only the truth will do, or a refusal that names the remedy where the panel cannot tell the truth.
"""

from functools import cache
from typing import NamedTuple

import numpy as np
import pandas as pd
import pytest
from scipy import special

import transmod as tm
from tests import worlds
from tests.panels import hidden, markov
from tests.worlds import STEPS, World

CLOCKS = {"sex": 0.5, "age": 0.07}
ILLNESS = World(worlds.illness, (0.7, 0.3, 0), CLOCKS)
RARE = World(worlds.rare_death, (0.7, 0.3, 0), {"sex": 0.5})
CAUSES = World(worlds.two_deaths, (1, 0, 0), CLOCKS)
TRIAL = World(worlds.ordinal, (0.3, 0.3, 0.4), {"sex": 0.5, "treated": -1.0})
SEASONS = World(worlds.binary, (0.6, 0.4), {"sex": 0.5, "season": 1.0})
STEADY = World(worlds.binary, (0.6, 0.4), {"sex": 0.5})
FRAIL = World(worlds.binary, (0.6, 0.4), {"sex": 0.5, "age": 0.03}, subject_sd=1.3)
SITES = World(worlds.binary, (0.6, 0.4), {"sex": 0.5}, site_sd=0.8)
DEATHS = {"absorbing": 2, "exact": 2}


def hidden_illness(data):
    seen = data.assign(seen=data["y"].where(data["y"] == 2))
    return hidden("x ~ 1", seen, k_states=3, transition="~ sex + age", known_states="seen", **DEATHS)


class Study(NamedTuple):
    world: World
    build: object
    schemes: str
    dead: tuple = ()


STUDIES = {
    "illness": Study(
        ILLNESS,
        lambda d: markov("y ~ lag(y) * (sex + age)", d, **DEATHS),
        "complete missed dropout padded",
        (2,),
    ),
    "rare moves": Study(RARE, lambda d: markov("y ~ lag(y) * sex", d, **DEATHS), "complete missed", (2,)),
    "causes": Study(
        CAUSES, lambda d: markov("y ~ sex + age", d, absorbing=[1, 2], exact=[1, 2]), "missed", (1, 2)
    ),
    "trial": Study(
        TRIAL, lambda d: markov("y ~ lag(y) + sex + treated", d, family="ordinal"), "complete missed"
    ),
    "seasons": Study(SEASONS, lambda d: markov("y ~ lag(y) + sex + season", d, gaps="sum"), "missed padded"),
    "steady": Study(STEADY, lambda d: markov("y ~ lag(y) + sex", d), "missed dropout"),
    "Wooldridge": Study(FRAIL, lambda d: markov("y ~ lag(y) + sex + age + first(y) + (1 | id)", d), "missed"),
    "Heckman": Study(
        FRAIL, lambda d: markov("y ~ lag(y) + sex + age + (1 | id)", d, initial="estimated"), "dropout"
    ),
    "sites": Study(
        SITES, lambda d: markov("y ~ lag(y) + sex + (1 | site)", d, initial="estimated"), "complete"
    ),
    "hidden illness": Study(ILLNESS, hidden_illness, "missed padded", (2,)),
    "hidden seasons": Study(
        SEASONS, lambda d: hidden("x ~ 1", d, transition="~ sex + season"), "missed padded"
    ),
    "hidden steady": Study(STEADY, lambda d: hidden("x ~ 1", d, transition="~ sex"), "missed"),
}
CASES = [(name, scheme) for name, study in STUDIES.items() for scheme in study.schemes.split()]
N_STUDY, N_POPULATION = 3_000, 60_000


class Case(NamedTuple):
    world: World
    fit: object
    data: pd.DataFrame
    whole: pd.DataFrame
    dead: tuple
    scheme: str


@cache
def studied(name, scheme):
    study = STUDIES[name]
    whole = worlds.as_frame(study.world.live(N_STUDY, seed=1))
    data = getattr(worlds, scheme)(whole, study.dead)
    return Case(study.world, study.build(data).fit(), data, whole, study.dead, scheme)


@pytest.fixture(params=CASES, ids=" ".join)
def case(request):
    return studied(*request.param)


def shares(states, size):
    """The share in each state, on a new last axis."""
    return np.stack([(states == state).mean(axis=0) for state in range(size)], axis=-1)


def population(world, steps=STEPS, **given):
    return world.live(N_POPULATION, steps, seed=2, **given)


def assert_true(table, truth, slack=0.012):
    """Within twice the 95% margin on that side, and the noise of the count."""
    estimate, truth = table["estimate"].to_numpy(), np.ravel(truth)
    margin = np.where(truth > estimate, table["upper"] - estimate, estimate - table["lower"])
    assert (margin < 0.35 * np.maximum(np.abs(truth), 1)).all(), "so wide an interval would accept anything"
    assert (np.abs(estimate - truth) <= 2 * margin + slack).all(), table.assign(truth=truth)


def lacks_own_rows(case):
    return "treated" in case.world.slopes and case.scheme != "complete"


def has_effects(world):
    return bool(world.subject_sd or world.site_sd)


def held(world):
    return {name: value for name, value in {"treated": 1, "season": 0.5}.items() if name in world.slopes}


def test_occupancy_and_time_in_state_of_the_groups_as_they_are(case):
    if lacks_own_rows(case):
        with pytest.raises(tm.NoAnswerError, match=r"'treated'.*at=.*path="):
            case.fit.occupancy(STEPS)
        return
    truth = shares(population(case.world)["y"][:, 1:], len(case.world.first))
    assert_true(case.fit.occupancy(STEPS), truth, 0.02)
    assert_true(case.fit.time_in_state(STEPS), truth.sum(axis=0), 0.05)


def test_a_subject_of_given_age_and_first_state(case):
    world, start = case.world, 0 if case.world is CAUSES else 1
    at = {"sex": 1, **held(world), **({"age": 60} if "age" in world.slopes else {})}
    truth = shares(population(world, 20, start=start, **at)["y"][:, 1:], len(world.first))
    assert_true(case.fit.occupancy(20, start, at), truth)
    assert_true(case.fit.time_in_state(20, start, at), truth.sum(axis=0), 0.1)
    if not has_effects(world):
        assert_true(case.fit.transition_probs(at, steps=5).loc[start], truth[4])


def test_contrasts(case):
    world, at = case.world, held(case.world)
    women, men = (shares(population(world, sex=sex, **at)["y"][:, 1:], len(world.first)) for sex in (0, 1))
    assert_true(
        case.fit.time_in_state(STEPS, at=at, contrast={"sex": [0, 1]}), (men - women).sum(axis=0), 0.03
    )


def test_one_step_and_marginal_effects(case):
    world = case.world
    at = {**held(world), **({"age": 70} if "age" in world.slopes else {})}
    effects = np.random.default_rng(3).normal(size=20_000) * np.hypot(world.subject_sd, world.site_sd)
    risk = effects + sum(world.slopes[name] * (value - 65 * (name == "age")) for name, value in at.items())

    def matrix(sex):
        odds = [world.law(np.full(len(risk), state), risk + 0.5 * sex) for state in range(len(world.first))]
        return np.array([(row / row.sum(axis=1, keepdims=True)).mean(axis=0) for row in odds])

    assert_true(case.fit.transition_probs({**at, "sex": 1}), matrix(1))
    assert_true(case.fit.get_margeff(at, dummy=True).loc["sex[1]"], matrix(1) - matrix(0))


def test_first_states(case):
    assert_true(
        case.fit.initial_probs(), shares(population(case.world, 1)["y"][:, 0], len(case.world.first)), 0.02
    )


def test_the_long_run(case):
    world, fit = case.world, case.fit
    at = {"sex": 0, **held(world)}
    if changing := set(world.slopes) - {"sex"}:
        for question in (fit.stationary, fit.sojourn):
            with pytest.raises(tm.NoAnswerError, match=f"at=.'{changing.copy().pop()}'"):
                question()
    if not case.dead and "age" not in world.slopes:
        y = world.live(20_000, 60, seed=2, **at)["y"][:, 20:]
        assert_true(fit.stationary(at), shares(y.ravel(), len(world.first)))
        if not has_effects(world):
            stays = [
                (y[:, :-1] == s).sum() / ((y[:, :-1] == s) & (y[:, 1:] != s)).sum() for s in fit.model.states
            ]
            assert_true(fit.sojourn(at), stays, 0.03)


def test_passage_and_absorption(case):
    world, fit = case.world, case.fit
    if has_effects(world):
        return  # A first state tells of the effect, so the population has nobody to count.
    at = {"sex": 1, **held(world), **({"age": 60} if "age" in world.slopes else {})}
    targets = list(case.dead) or [len(world.first) - 1]
    y = world.live(20_000, 250, seed=2, start=0, **at)["y"]
    assert np.isin(y, targets).any(axis=1).all()
    assert_true(fit.first_passage(targets, at).iloc[:1], np.isin(y, targets).argmax(axis=1).mean(), 0.3)
    if case.dead:
        assert_true(fit.absorption(at).loc[0], [(y[:, -1] == state).mean() for state in case.dead], 0.015)


def test_forecasts_and_predictions_are_calibrated(case):
    fit, size = case.fit, len(case.world.first)
    other = worlds.as_frame(
        case.world.live(6_000, seed=4, **held(case.world).copy() if case.world is TRIAL else {})
    )
    other = other.assign(id=other["id"] + 10**5, site=other["site"] + 10**5)
    other = other.assign(seen=other["y"].where(other["y"] == 2))
    if case.world is TRIAL:
        with pytest.raises(tm.NoAnswerError, match="at= or path="):
            fit.forecast(3, other.query("t <= 4"))
    forecast = fit.forecast(3, other.query("t <= 4"), at=held(TRIAL) if case.world is TRIAL else None)
    later, before = other.query("t == 7")["y"].to_numpy(), other.query("t == 4")["y"].to_numpy()
    ahead = forecast.xs(3, level="step")[list(range(size))].to_numpy()
    one_step = fit.state_probs(other, "predicted") if hasattr(fit, "decode") else fit.predict(other)
    for state in np.unique(before):
        rows = before == state
        noise = 0.02 + 2 / np.sqrt(rows.sum())
        assert np.abs(ahead[rows].mean(axis=0) - shares(later[rows], size)).max() < noise
        now = other.query("t == 5")["y"].to_numpy()[rows]
        assert (
            np.abs(one_step[other["t"] == 5].to_numpy()[rows].mean(axis=0) - shares(now, size)).max() < noise
        )


def test_simulation_of_the_whole_design(case):
    simulated = case.fit.simulate(case.whole.drop(columns="x"), rng=0)
    states = simulated["state" if "state" in simulated else "y"].to_numpy().reshape(N_STUDY, -1)
    size = len(case.world.first)
    noise = 0.08 if case.world is SITES else 0.045
    assert np.abs(shares(states, size) - shares(population(case.world)["y"], size)).max() < noise


def test_the_plot_of_occupancy_shows_the_truth_twice(case):
    truth = shares(population(case.world)["y"], len(case.world.first))
    lines = case.fit.plot_occupancy(6).axes[0].lines
    assert len(lines) == 2 * truth.shape[1]
    for number, line in enumerate(lines):
        if number % 2 and has_effects(case.world) and case.scheme == "dropout":
            continue  # The frail leave, which only a model can allow for.
        steps, drawn = line.get_data()
        assert len(steps) >= 6
        assert np.abs(drawn - truth[steps, number // 2]).max() < (0.06 if case.world is SITES else 0.04)


def test_checks_find_nothing_wrong_with_the_true_model(case):
    fit = case.fit
    if hasattr(fit, "prevalence"):
        for table in (fit.prevalence(), fit.expected_transitions()):
            assert table.query("expected > 5")["z"].abs().max() < 4
    else:
        assert (fit.decode() == case.data["y"])[case.data["y"].notna()].mean() > 0.95
        means = fit.emission_params().loc["x.mean"]
        assert_true(means, 4.0 * means.index)
    if not has_effects(case.world):
        assert fit.test_homogeneity(periods=2, method="asymptotic").pvalue > 0.001
    else:
        sd = np.hypot(case.world.subject_sd, case.world.site_sd)
        if "first(y)" not in fit.model.formula:
            assert_true(fit.random_effects_sd(), sd)
        assert fit.conf_int(0.001).loc["lag(y, 1)[T.1]"].sub(1.8).prod() < 0


@pytest.mark.parametrize("exact", [False, 2])
def test_observed_occupancy_allows_for_deaths_that_are_noticed_late(exact):
    rng, n_groups = np.random.default_rng(0), 20_000
    matrix = np.array([[0.7, 0.2, 0.1], [0.1, 0.65, 0.25], [0, 0, 1]])
    states = np.zeros((n_groups, 8), dtype=int)
    for step in range(1, 8):
        states[:, step] = (rng.random((n_groups, 1)) > matrix[states[:, step - 1]].cumsum(axis=1)).sum(axis=1)
    seen = rng.random(states.shape) > 0.4
    seen[:, [0, -1]] = True
    seen |= bool(exact) & (states == 2)
    group, step = np.nonzero(seen)
    data = pd.DataFrame({"id": group, "t": step, "y": states[seen]})
    table = markov("y ~ lag(y)", data, absorbing=2, exact=exact).fit().observed_occupancy(5)
    truth = [np.linalg.matrix_power(matrix, step)[0] for step in range(6)]
    np.testing.assert_allclose(table, truth, atol=0.012)


def test_ever_reaching_a_state(case):
    world, target = case.world, len(case.world.first) - 1 - (case.world is ILLNESS)
    at = held(world)
    ever = np.maximum.accumulate(population(world, **at)["y"] == target, axis=1)
    assert_true(case.fit.first_passage_probs(target, STEPS, at=at), ever.mean(axis=0)[1:], 0.02)
    ever = np.maximum.accumulate(population(world, start=0, **at)["y"] == target, axis=1)
    assert_true(case.fit.first_passage_probs(target, STEPS, 0, at), ever.mean(axis=0)[1:], 0.02)


def test_discounted_rewards_and_a_ratio_of_them(case):
    world, at = case.world, held(case.world)
    rewards = np.array([1, 0.6, -0.1])[: len(world.first)]
    women, men = (
        (rewards[population(world, sex=sex, **at)["y"][:, 1:]] / 1.05 ** np.arange(1, STEPS + 1))
        .sum(axis=1)
        .mean()
        for sex in (0, 1)
    )

    def totals(fit):
        table = fit.time_in_state(STEPS, at={**at, "sex": [0, 1]}, rewards=rewards, discount=0.05)
        return table.xs("total", level="state")

    assert_true(totals(case.fit), [women, men], 0.03)
    assert_true(case.fit.delta(lambda fit: totals(fit)["estimate"].pct_change().iloc[1]), men / women - 1)


def test_life_expectancy(case):
    if not case.dead:
        with pytest.raises(tm.NoAnswerError, match="absorbing="):
            case.fit.life_expectancy(60)
        return
    y = case.world.live(30_000, 40, seed=2, start=0, sex=1, age=61)["y"]
    years = np.array(
        [(y == state) @ np.r_[0.5, np.ones(39), 0.5] for state in range(3) if state not in case.dead]
    )
    table = case.fit.life_expectancy(60, 100, at={"sex": 1}).loc[0]
    assert_true(table, [*years.mean(axis=1), years.sum(axis=0).mean()], 0.15)


def test_the_periodic_law(case):
    if "season" in case.world.slopes:
        period = len(worlds.SEASON)
        y = case.world.live(40_000, 9 * period, seed=2, sex=1)["y"][:, 8 * period : 9 * period]
        assert_true(case.fit.stationary({"sex": 1}, cycle={"season": worlds.SEASON}), shares(y, 2))


def test_named_states_with_terms_for_one_move_and_limited_responses():
    rng, (n_groups, n_steps) = np.random.default_rng(5), (1_500, 8)
    age, state = (
        rng.integers(50, 80, (n_groups, 1)) + np.arange(n_steps),
        np.zeros((n_groups, n_steps), dtype=int),
    )
    for step in range(1, n_steps):
        falls_ill = rng.random(n_groups) < special.expit(
            -1.5 + 0.06 * (age[:, step] - 65) + 0.7 * (step >= 4)
        )
        state[:, step] = np.where(state[:, step - 1] == 0, falls_ill, rng.random(n_groups) > 0.25)
    group, step = np.indices(state.shape)
    columns = {
        "id": group,
        "t": step,
        "age": age,
        "x": np.maximum(rng.normal(3 * state, 1), 0),
        "item": np.digitize(rng.logistic(2.5 * state), [0, 1, 2]),
    }
    data = pd.DataFrame({name: values.ravel() for name, values in columns.items()})
    fit = hidden(
        ["x ~ 1", "item ~ 1"],
        data[(data["t"] == 0) | (rng.random(len(data)) > 0.25)],
        states=["well", "ill"],
        initial={"well": 1},
        by_move={("well", "ill"): "~ I(age - 65) + after(4)"},
        family=[tm.families.CensoredGaussian(lower=0, fixed={"sd": 1}), "ordinal"],
    ).fit()
    truth = [-1.5, 0.06, 0.7, special.logit(0.25), 0, 3, -1, 1.5]
    assert (np.abs(fit.params.iloc[:8] - truth) < 3.5 * fit.bse.iloc[:8]).all()
    assert_true(fit.occupancy(n_steps - 1), shares(state[:, 1:], 2))
