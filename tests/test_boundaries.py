"""Empty cells, few clusters, and resampling that could be seen to fail."""

import copy

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from scipy import optimize, stats
from statsmodels.tools.sm_exceptions import PerfectSeparationWarning

import transmod as tm
from tests.panels import THREE, TWO, hidden, markov, panel, with_lag
from transmod.inference import likelihood_ratio


def exact_limit(n, alpha=0.05):
    return 1 - alpha ** (1 / n)


@pytest.mark.parametrize("alpha", [0.05, 0.01])
@pytest.mark.parametrize(
    ("table", "options"),
    [
        ([[40, 0], [10, 30]], {}),
        ([[0, 40], [10, 30]], {"link": "probit"}),
        ([[0, 40], [10, 30]], {"link": "cloglog"}),
        ([[1, 39, 0], [5, 5, 5], [5, 5, 5]], {}),
        ([[0, 0, 40], [5, 5, 5], [5, 5, 5]], {}),
        ([[0, 30, 10], [5, 5, 5], [5, 5, 5]], {"reference": "stay"}),
    ],
)
def test_an_empty_cell_has_the_limit_at_which_it_would_be_empty_with_probability_alpha(table, options, alpha):
    fit = tm.MarkovLogit.from_counts(table, **options).fit()
    row = fit.transition_probs(alpha=alpha).loc[0][np.array(table[0]) == 0]
    assert_allclose(row["upper"], exact_limit(40, alpha), rtol=0.01)
    assert (row[["estimate", "lower"]] == 0).all(axis=None)
    bare = copy.deepcopy(fit)
    bare.remove_data()
    assert_allclose(
        bare.transition_probs(alpha=alpha)["upper"], fit.transition_probs(alpha=alpha)["upper"], rtol=0.05
    )


def test_the_limit_of_an_infinite_coefficient_is_near_its_profile():
    data = panel(effect=1, n_groups=150).assign(rare=lambda d: 1 * (d["id"] < 3))
    data.loc[(data["rare"] == 1) & (data["t"] > 0), "y"] = 0
    fit, rows = markov("y ~ lag(y) + z + rare", data).fit(), with_lag(data)

    def fall(value):
        exog = sm.add_constant(rows[["lag1", "z"]])
        return (
            fit.llf - sm.GLM(rows["y"], exog, sm.families.Binomial(), offset=value * rows["rare"]).fit().llf
        )

    limit = optimize.brentq(lambda value: fall(value) + np.log(0.05), -10, 5)
    assert_allclose(fit.conf_int().loc["rare"], [-np.inf, limit], atol=0.05)


def test_two_empty_cuts_of_a_nonproportional_term():
    data = panel(THREE).assign(arm=lambda d: 1 * (d["id"] < 4), y=lambda d: d["y"].where(d["arm"] == 0, 0))
    fit = markov("y ~ arm", data, family="ordinal", nonproportional="arm").fit()
    assert_allclose(fit.transition_probs({"arm": 1}).loc[0, "upper"].iloc[1:], exact_limit(32), rtol=0.02)
    assert fit.get_margeff()["estimate"].notna().all()
    assert np.isfinite(fit.bootstrap(5).conf_int().loc["cut[1|2]:arm", "upper"])


def test_a_contrast_with_an_empty_cell_has_about_the_exact_p_value():
    ids = np.arange(2_010)
    data = pd.DataFrame({"id": ids, "t": 0, "y": 1 * (ids < 200), "treated": 1 * (ids >= 2_000)})
    row = markov("y ~ treated", data).fit().transition_probs(contrast={"treated": [0, 1]}).iloc[1]
    assert row["pvalue"] == pytest.approx(0.9**10, rel=0.2)
    assert row["upper"] == pytest.approx(exact_limit(10) - 0.1, abs=0.01)


def test_an_empty_move_with_its_own_slope():
    data = panel(np.array([[0.8, 0.2, 0], [0.2, 0.6, 0.2], [0.1, 0.3, 0.6]]), effect=0.3)
    fit = markov("y ~ lag(y) * z", data).fit()
    assert fit.params["to[2]:Intercept"] == -np.inf
    assert np.isnan(fit.params["to[2]:z"])
    limit = exact_limit(fit.transition_counts().loc[0].sum())
    assert 0.9 * limit < fit.transition_probs({"z": 0}).loc[(0, 2), "upper"] < 3 * limit


def test_a_state_that_is_never_left_has_a_least_stay_and_a_bootstrap_interval():
    fit = tm.MarkovLogit.from_counts([[50, 10], [0, 40]]).fit()
    assert_allclose(
        fit.sojourn().loc[1, ["estimate", "lower", "upper"]], [np.inf, 1 / exact_limit(40), np.inf], rtol=0.01
    )
    boot = fit.bootstrap(20, statistic=lambda refit: refit.transition_matrix().loc[1, 0])
    assert_allclose(boot.conf_int(), [[0, exact_limit(40)]], atol=1e-3)


def test_a_first_state_that_nobody_has():
    assert_allclose(
        markov("y ~ lag(y)", panel(first=[1, 0])).fit().initial_probs().loc[1, "upper"], exact_limit(100)
    )


def test_an_sd_of_zero_has_its_profile_limit():
    data = panel(TWO, 60).assign(y=lambda d: 1 * ((d["t"] + d["id"]) % 3 == 0))
    fit = markov("y ~ 1 + (1 | id)", data).fit()
    row = fit.random_effects_sd().iloc[0]
    best = optimize.minimize_scalar(lambda b: -fit.model.loglike([b, np.log(row["upper"])]), (-1, 0))
    assert row["estimate"] == 0
    assert fit.llf + best.fun == pytest.approx(1.92, abs=0.02)
    assert np.isnan(markov("y ~ 1 + (1 | id)", panel(sd=2)).fit().pvalues.iloc[-1])


def clustered(n_sites):
    data = panel(TWO, 240, 5).assign(site=lambda d: d["id"] % n_sites)
    data.loc[(data["site"] % 3 == 0) & (data["z"] > -0.5), "y"] = 1
    return markov("y ~ lag(y) + drug + C(t)", data).fit(cov_kwds={"groups": "site"})


def test_cluster_tests_are_hotellings():
    fit, names = clustered(10), ["C(t)[T.2]", "C(t)[T.3]", "C(t)[T.4]"]
    wald = fit.params[names] @ np.linalg.solve(fit.cov_params(column=names), fit.params[names])
    pvalue = stats.f.sf(wald * 7 / 27, 3, 7)
    assert_allclose(
        [fit.wald_test(", ".join(names)).pvalue, fit.wald_test_terms().loc["C(t)", "pvalue"]], pvalue
    )
    assert_allclose(fit.conf_int()[1] - fit.params, stats.t.ppf(0.975, 9) * fit.bse)
    row = fit.transition_probs(contrast={"drug": [0, 1]}).iloc[1]
    assert_allclose(row["pvalue"], 2 * stats.t.sf(abs(row["estimate"] / row["se"]), 9))
    assert "10 clusters" in str(fit.summary())
    with pytest.warns(UserWarning, match="3 restrictions .* 3 clusters"):
        assert np.isnan(clustered(3).wald_test(", ".join(names)).pvalue)


def test_the_bootstrap_draws_whole_clusters():
    fit = clustered(30)
    assert_allclose(fit.bootstrap(150).bse["drug"], fit.bse["drug"], rtol=0.25)
    assert fit.bse["drug"] > 1.5 * fit.model.fit().bse["drug"]
    with pytest.raises(ValueError, match="within 'site'"):
        fit.bootstrap(5, method="parametric")


def test_a_wald_test_is_on_the_degrees_of_freedom_that_are_shown():
    data = panel(np.array([[0.9, 0.08, 0.02], [0.1, 0.8, 0.1], [0.02, 0.08, 0.9]]), 60)
    table = markov("y ~ lag(y)", data).fit().test_order(2, method="asymptotic")
    assert np.isnan(table.loc[2, "wald"])
    table = (
        markov("y ~ lag(y)", data).fit(cov_type="cluster", use_t=False).test_order(2).dropna(subset="wald")
    )
    assert_allclose(table["wald_pvalue"], stats.chi2.sf(table["wald"], table["df"]))


@pytest.mark.parametrize("method", ["groups", "parametric"])
@pytest.mark.parametrize(
    "build",
    [lambda data: markov("y ~ lag(y) + z", data), lambda data: hidden("x ~ 1", data, transition="~ z")],
)
def test_bootstrap_errors_are_the_fits_own(build, method):
    fit = build(panel(effect=0.5)).fit()
    assert_allclose(fit.bootstrap(120, method=method).bse, fit.bse, rtol=0.25)


def test_a_statistic_sees_the_resampled_groups_in_any_model_that_it_derives():
    fit = markov("y ~ lag(y)", panel()).fit()
    boot = fit.bootstrap(5, statistic=lambda refit: [refit.llf, refit.test_order(1).loc[1, "llf"]])
    assert_allclose(boot.params[0], boot.params[1])
    assert boot.bse[0] > 1


def test_a_state_too_many_is_not_significant():
    pvalues = [
        hidden("x ~ 1", panel(n_groups=15, seed=seed).eval("x = z"), k_states=1)
        .fit()
        .test_states(2, n_sim=19)
        .loc[2, "pvalue"]
        for seed in range(4)
    ]
    assert 0.25 < np.mean(pvalues) < 0.9


def test_a_larger_fit_that_stays_below_the_smaller_has_no_test(monkeypatch):
    data = panel(effect=1)
    small, model = markov("y ~ lag(y)", data).fit(), markov("y ~ lag(y) + drug", data)
    with pytest.warns(Warning, match="did not converge"):
        stuck = model.fit([3, 3, 3], maxiter=0)

    def fail(*args):
        raise tm.FitError("no proper maximum")

    assert stuck.compare_lr_test(small).statistic == pytest.approx(2 * (model.fit().llf - small.llf))
    monkeypatch.setattr(likelihood_ratio, "embedded_start", fail)
    with pytest.raises(tm.FitError, match="stays below"):
        stuck.compare_lr_test(small)
    with pytest.warns(UserWarning, match="has no test"):
        assert tm.compare(small, stuck).loc[1, "method"] == "failed"


def test_a_constraint_cannot_move_to_another_hidden_move():
    data = panel(THREE, 150, effect=1.5)
    model = hidden("x ~ 1", data, k_states=3, transition="~ z")
    free, constrained = model.fit(), model.fit_constrained("logit[0->2]:z = 0")
    assert_allclose(constrained.emission_params()["estimate"], free.emission_params()["estimate"], atol=0.2)
    assert free.compare_lr_test(constrained).statistic > 0.5 * free.tvalues["logit[0->2]:z"] ** 2


def test_a_covariate_that_separates_hidden_moves_is_reported():
    data = panel(n_groups=40).assign(x=lambda d: 8.0 * (d["z"] > 0) + np.cos(d.index))
    with pytest.warns(PerfectSeparationWarning, match="step function"):
        fit = hidden("x ~ 1", data, transition="~ z").fit()
    assert "step function" in " ".join(str(fit.summary()).split())


def test_a_peak_far_out_in_the_prior_is_integrated():
    x = np.random.default_rng(0).normal(-12, 1, 60)
    given = {"x.mean": [0, 9], "x.sd": [4, 1], "transition": [[0.5, 0.5]] * 2, "initial": [0.5, 0.5], "sd": 3}
    data = pd.DataFrame({"id": np.repeat([0, 1], 60), "t": np.tile(range(60), 2), "x": np.append(x, -x)})
    effects = np.linspace(-40, 40, 16_001)
    densities = stats.norm.pdf(x[:, None, None] - effects[:, None], [0, 9], [4, 1]).mean(axis=2)
    expected = np.log((densities.prod(axis=0) * stats.norm.pdf(effects, 0, 3)).sum() * 0.005)
    assert hidden("x ~ 1 + (1 | id)", data).fix(given).loglikeobs()[0] == pytest.approx(expected, abs=0.02)


def test_shearing_responses_until_nearly_collinear_changes_no_likelihood():
    data = panel(n_groups=40).assign(e=lambda d: 1e-4 * np.cos(d.index**2))
    plain, sheared = (
        hidden("x + z + e ~ 1", frame, family="multivariate_gaussian").fit()
        for frame in (data, data.eval("e = e + x - z"))
    )
    assert sheared.converged
    assert sheared.llf == pytest.approx(plain.llf, abs=1e-3)
    with pytest.raises(tm.FitError, match="'e' is a linear function"):
        hidden("x + z + e ~ 1", data.eval("e = x - z"), family="multivariate_gaussian").fit()
