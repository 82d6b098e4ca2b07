"""Hidden states with names, a fixed first law, and terms for single moves."""

import io
import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, special, stats

import transmod as tm
from tests.panels import THREE, TWO, forward, hidden, panel


def test_names_change_labels_and_nothing_else():
    data, names = panel(THREE, 60, 10), ["low", "mid", "high"]
    named = hidden("x ~ 1", data, states=names, forbidden=[("low", "high")]).fit()
    plain = hidden("x ~ 1", data, k_states=3, forbidden=[(0, 2)]).fit()
    assert_allclose(named.params, plain.params)
    assert {"logit[low->mid]:Intercept", "initial[high]:Intercept", "x.mean[mid]:Intercept"} < set(
        named.params.index
    )
    assert named.decode().tolist() == [names[state] for state in plain.decode()]
    assert named.sample_states(rng=0)[0].tolist() == [names[state] for state in plain.sample_states(rng=0)[0]]
    assert named.simulate(rng=0)["state"].tolist() == [
        names[state] for state in plain.simulate(rng=0)["state"]
    ]
    assert_allclose(named.forecast(2)[names], plain.forecast(2)[[0, 1, 2]])
    assert_allclose(named.occupancy(3, "mid"), plain.occupancy(3, 1))
    assert list(named.state_probs()) == list(named.transition_matrix()) == named.model.states == names


def test_numbers_may_name_states_in_any_order():
    data = panel(TWO, 60, 10)
    named, plain = (hidden("x ~ lag(x)", data, **options).fit() for options in ({"states": [1, 0]}, {}))
    assert_allclose(named.forecast(2)[1], plain.forecast(2)[0])
    assert (named.decode().astype(float) + plain.decode().astype(float)).dropna().eq(1).all()
    assert named.test_states(2, n_sim=0).loc[2, "llf"] == named.llf


def test_a_fixed_first_law_is_in_the_likelihood_and_has_no_parameters():
    data = panel(TWO, 30, 6)
    model = hidden("x ~ 1", data, initial={0: 0.9, 1: 0.1})
    fit = model.fix({"transition": TWO, "x.mean": [0, 3], "x.sd": 1})
    densities = stats.norm.logpdf(data["x"].to_numpy().reshape(30, 6, 1), [0, 3])
    assert fit.llf == pytest.approx(sum(forward(np.array([0.9, 0.1]), TWO, track) for track in densities))
    assert len(fit.params) == 6
    assert_allclose(model.fit().initial_probs()[["estimate", "se"]], [[0.9, 0], [0.1, 0]], atol=1e-12)
    firsts = fit.simulate(panel(TWO, 4_000, 2), rng=1).query("t == 0")["state"]
    assert firsts.mean() == pytest.approx(0.1, abs=0.015)


def test_cormack_jolly_seber():
    rng = np.random.default_rng(0)
    alive = np.cumprod(rng.random((400, 5)) < 0.6, axis=1)
    seen = alive * (rng.random(alive.shape) < 0.8)

    def minus_llf(logits):
        survival, recapture = special.expit(logits)
        never = [1.0]  # The chance of not being seen again, from the last occasion backwards.
        for _ in range(5):
            never.append(1 - survival + survival * (1 - recapture) * never[-1])
        last, count = (seen * np.arange(1, 6)).max(axis=1), seen.sum(axis=1)
        return -np.sum(
            last * np.log(survival)
            + count * np.log(recapture)
            + (last - count) * np.log(1 - recapture)
            + np.log(never)[5 - last]
        )

    expected = optimize.minimize(minus_llf, [0, 0])
    data = tm.wide_to_long(
        pd.DataFrame(np.column_stack([np.full(400, np.nan), seen])).add_prefix("seen"), "seen", time="t"
    )
    family = tm.families.Categorical(allowed=[[1, 1], [1, 0]])
    options = {"states": ["alive", "dead"], "moves": [("alive", "dead")], "initial": {"alive": 1}}
    fit = hidden("seen ~ 1", data, family=family, **options).fit()
    assert (fit.k_params, fit.llf) == (2, pytest.approx(-expected.fun))
    assert fit.transition_matrix().loc["alive", "alive"] == pytest.approx(
        special.expit(expected.x[0]), abs=1e-4
    )


def test_a_term_for_one_move_is_a_zero_in_the_others():
    data = panel(TWO, 100, 10, effect=1)
    own = hidden("x ~ 1", data, transition="~ z", by_move={(0, 1): "~ drug"}).fit()
    whole = hidden("x ~ 1", data, transition="~ z + drug").fit()
    expected = whole.model.fit_constrained("logit[1->0]:drug = 0")
    assert_allclose(own.params, expected.params[own.params.index], atol=1e-5)
    assert_allclose(own.bse, expected.bse[own.params.index], rtol=1e-4)
    assert whole.compare_lr_test(own).df == 1
    assert own.llnull == pytest.approx(whole.llnull)
    file = io.BytesIO()
    own.save(file)
    assert_allclose(
        tm.load(io.BytesIO(file.getvalue())).occupancy(2, at={"z": 0}), own.occupancy(2, at={"z": 0})
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"states": ["a", "a"]}, "distinct names"),
        ({"states": ["a", "b"], "k_states": 3}, "Leave k_states out"),
        ({"states": ["x", "b"]}, "both a state and a response"),
        ({"initial": {0: 0.5}}, "initial"),
        ({"initial": {"well": 1}}, "not a state"),
        ({"initial": {0: 1}, "order": 0}, "mixture"),
        ({"by_move": {(0, 0): "~ z"}}, "no logit of its own"),
        ({"by_move": {(0, 1): "~ (1 | id)"}}, "no random effects"),
        ({"by_move": {(0, 1): "~ z", (1, 0): "~ I(2 * z)"}}, "spell it in the same way"),
        ({"by_move": {(0, 1): "~ C(drug):z", (1, 0): "~ z"}}, "Add that term to this move"),
    ],
)
def test_what_cannot_be_meant_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        hidden("x ~ 1", panel(), **options)


def volatile():
    data = panel(TWO, 40, 40)
    return data.assign(x=np.random.default_rng(1).normal(0, 3 - 2.5 * data["y"]))


def test_a_fixed_mean_is_a_constraint_and_the_states_then_sort_by_spread():
    fixed = hidden("x ~ 1", volatile(), family=tm.families.Gaussian(fixed={"mean": 0.1})).fit()
    free = hidden("x ~ 1", volatile(), sort_by="x.sd").fit()
    expected = free.model.fit_constrained({"x.mean[0]:Intercept": 0.1, "x.mean[1]:Intercept": 0.1})
    assert_allclose(fixed.params, expected.params[fixed.params.index], atol=1e-4)
    assert_allclose(fixed.emission_params()["estimate"], [0.1, 0.1, 0.5, 3], rtol=0.08)
    assert_allclose(fixed.predict(), 0.1)
    assert free.compare_lr_test(fixed).df == 2
    assert pickle.loads(pickle.dumps(fixed)).loglike() == pytest.approx(fixed.llf)
    given = {"transition": TWO, "initial": [0.5, 0.5], "x.mean": 0.1, "x.sd": [1, 2]}
    assert_allclose(fixed.model.fix(given).emission_params()["estimate"], [0.1, 0.1, 1, 2])


def test_masks_by_name_and_by_a_fixed_probability_agree():
    data = panel(np.array([[0.7, 0.3], [0, 1]]), 200, 5, first=[1, 0])
    data["seen"] = (data["y"] == 0) * (np.random.default_rng(1).random(len(data)) < 0.8) * 1
    options = {"states": ["alive", "dead"], "absorbing": "dead", "initial": {"alive": 1}}
    families = [
        tm.families.Categorical(allowed=[[1, 1], [1, 0]]),
        tm.families.Categorical(allowed={"dead": 0, "alive": [0, 1]}),
        tm.families.Bernoulli(fixed={"mean": [None, 0]}),
    ]
    first, *others = (hidden("seen ~ 1", data, family=family, **options).fit() for family in families)
    for other in others:
        assert_allclose(
            [other.llf, *other.params, *other.bse], [first.llf, *first.params, *first.bse], atol=1e-4
        )
        assert pickle.loads(pickle.dumps(other)).loglike() == pytest.approx(first.llf)


def test_each_state_can_have_its_own_random_effect():
    data, rng = panel(TWO, 120, 30), np.random.default_rng(1)
    levels = rng.normal([0, 10], [0.4, 1.2], (120, 2))
    data["x"] = levels[data["id"], data["y"]] + rng.normal(size=len(data))
    fit = hidden("x ~ 1 + (1 | id)", data, family=tm.families.Gaussian(random="by_state")).fit(n_starts=1)
    assert list(fit.random_effects) == ["x.mean[0]:Intercept", "x.mean[1]:Intercept"]
    assert_allclose(fit.random_effects_sd()["estimate"], levels.std(axis=0), rtol=0.15)


@pytest.mark.parametrize(
    ("formula", "family", "options", "message"),
    [
        ("x ~ z", {"fixed": {"mean": 0}}, {}, "no terms but the intercept"),
        ("x ~ 1", {"fixed": {"sd": -1}}, {}, "outside its range"),
        ("x ~ 1", {"fixed": {"sd": [1, 2, 3]}}, {}, "each of the 2 states"),
        ("x ~ 1", {"shared": "sd"}, {"sort_by": "x.sd"}, "sort_by cannot be"),
        ("x ~ 1", {}, {"sort_by": "x.sd", "absorbing": 1}, "Drop sort_by"),
    ],
)
def test_fixed_and_sorted_parameters_must_make_sense(formula, family, options, message):
    with pytest.raises(ValueError, match=message):
        hidden(formula, panel(), family=tm.families.Gaussian(**family), **options)


def test_fits_with_different_floors_are_not_nested():
    data = panel().assign(x=lambda d: d["x"].clip(lower=0))
    one, other = (hidden("x ~ 1", data, family=tm.families.CensoredGaussian(0, x)).fit() for x in (None, 99))
    with pytest.raises(ValueError, match="bounds"):
        one.compare_lr_test(other)


LADDER = [(0, 1), (1, 0), (1, 2), (2, 1)]


@pytest.mark.parametrize(
    "options",
    [
        {"moves": LADDER},
        {"moves": LADDER, "order": 2},
        {"moves": LADDER, "by_move": {(2, 1): "~ drug"}},
        {"initial": {0: 0.45, 1: 0.1, 2: 0.45}, "sort_by": "x.mean"},
        {"initial": {0: 0.45, 1: 0.1, 2: 0.45}, "by_move": {(2, 1): "~ drug"}},
    ],
)
def test_options_that_are_the_same_upside_down_leave_the_states_sorted(options):
    matrix = np.array([[0.8, 0.2, 0], [0.15, 0.7, 0.15], [0, 0.3, 0.7]])
    data = panel(matrix, 80, 10, effect=1, first=[0.45, 0.1, 0.45])
    model = hidden("x ~ 1", data, k_states=3, **options)
    fits = [model.fit(), model.fit({"x.mean": [8, 4, 0]})]
    for fit in fits:
        assert_allclose(
            fit.emission_params().loc["x.mean", "estimate"], data.groupby("y")["x"].mean(), atol=0.3
        )
        assert fit.loglike() == pytest.approx(fits[0].llf)
    assert (fits[0].bootstrap(3).params["x.mean[0]:Intercept"].abs() < 0.5).all()
