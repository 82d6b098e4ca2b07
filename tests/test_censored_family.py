"""The censored normal family, against SciPy and panels simulated without the library."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import transmod as tm
from tests.panels import TWO, differences, hidden, panel
from transmod.families import CensoredGaussian

TRUTH = {"x.mean": [0, 4], "x.sd": [1, 1.25]}


def clipped(lower, upper, shift=0.0, unit=1.0):
    data = panel(n_groups=150, n_steps=12)
    return data.assign(x=(shift + unit * data["x"]).clip(lower, upper))


@pytest.mark.parametrize(("lower", "upper"), [(-0.5, None), (None, 4.5), (1, 1.3)])
def test_predictions_are_the_expected_recorded_value(lower, upper):
    model = hidden("x ~ 1", clipped(lower, upper), family=CensoredGaussian(lower, upper), k_states=1)
    scores = stats.norm(1.5, 2).ppf((np.arange(10**6) + 0.5) / 10**6)
    predicted = model.fix({"x.mean": 1.5, "x.sd": 2}).predict()
    assert_allclose(predicted, scores.clip(lower, upper).mean(), atol=1e-5)


@pytest.mark.parametrize(("shift", "unit"), [(0, 1), (5e4, 1e3), (1, 1e-3)])
def test_the_latent_normal_is_recovered_in_any_units(shift, unit):
    bounds = shift - 0.2 * unit, shift + 4.2 * unit
    result = hidden("x ~ 1", clipped(*bounds, shift, unit), family=CensoredGaussian(*bounds)).fit()
    table, truth = result.emission_params(), unit * np.array([0, 4, 1, 1.25]) + [shift, shift, 0, 0]
    assert result.converged
    assert (np.abs(table["estimate"] - truth) < 3 * table["se"]).all()
    assert (table["se"] < 0.1 * unit).all()


@pytest.mark.parametrize("mean", [-40, 2, 45])
def test_both_tails_and_their_derivatives_are_right_far_from_the_mean(mean):
    data, law = clipped(1, 3).iloc[:100].assign(id=range(100)), stats.norm(mean, 0.8)
    model = hidden("x ~ 1", data, family=CensoredGaussian(1, 3), k_states=1)
    fixed, x = model.fix({"x.mean": mean, "x.sd": 0.8}), data["x"]
    assert_allclose(
        fixed.loglikeobs(), np.select([x == 1, x == 3], [law.logcdf(1), law.logsf(3)], law.logpdf(x))
    )
    point = fixed.params.to_numpy()
    assert_allclose(model.score(point), differences(model.loglike, point), rtol=1e-6)
    assert_allclose(model.hessian(point), differences(model.score, point), rtol=1e-6)


def test_residuals_are_spread_over_each_tail():
    data = clipped(1, 3)
    model = hidden("x ~ 1", data, family=CensoredGaussian(1, 3), k_states=1)
    residuals = model.fix({"x.mean": 2, "x.sd": 2}).pseudo_residuals()["x"]
    assert stats.kstest(residuals[data["x"] == 1], stats.truncnorm(-np.inf, -0.5).cdf).pvalue > 0.005
    assert stats.kstest(residuals[data["x"] == 3], stats.truncnorm(0.5, np.inf).cdf).pvalue > 0.005
    inside = data["x"].between(1, 3, inclusive="neither")
    assert_allclose(residuals[inside], (data["x"][inside] - 2) / 2, atol=1e-9)


def test_forecast_limits_are_exactly_the_bounds():
    model = hidden("x ~ 1", clipped(0.7, 3.3), family=CensoredGaussian(0.7, 3.3))
    forecast = model.fix({**TRUTH, "transition": TWO, "initial": [0.5, 0.5]}).forecast(2)
    assert (forecast["x.lower"] == 0.7).all()
    assert (forecast["x.upper"] == 3.3).all()


def test_an_autoregression_is_simulated_within_the_bounds_and_saved(tmp_path):
    result = hidden("x ~ lag(x)", clipped(1, 5), family=CensoredGaussian(1, 5, shared="sd")).fit()
    assert result.simulate(rng=0)["x"].agg(["min", "max"]).tolist() == [1, 5]
    result.save(tmp_path / "fit")
    assert_allclose(tm.load(tmp_path / "fit").predict(clipped(1, 5)), result.predict())


@pytest.mark.parametrize(
    ("bounds", "message"),
    [
        ({}, "needs a bound"),
        ({"lower": -np.inf}, "needs a bound"),
        ({"lower": 2, "upper": 2}, "below upper"),
        ({"lower": np.nan}, "below upper"),
        ({"upper": "limit"}, "one number"),
        ({"upper": 4}, "outside the support.*set a censored value to its bound"),
    ],
)
def test_wrong_bounds_are_refused(bounds, message):
    with pytest.raises(ValueError, match=message):
        hidden("x ~ 1", clipped(0, 5), family=CensoredGaussian(**bounds))
