"""Hidden states with names, a fixed first law, and terms for single moves."""

import io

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
