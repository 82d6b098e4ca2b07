"""MarkovLogit against counts and against statsmodels on lags made by hand."""

import numpy as np
import pandas as pd
import patsy
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose
from scipy import optimize, special, stats
from statsmodels.miscmodels.ordinal_model import OrderedModel

import transmod as tm
from tests.panels import (
    ILLNESS,
    THREE,
    TWO,
    assert_same_fit,
    markov,
    panel,
    stationary_law,
    thinned,
    with_lag,
)


def test_a_plain_chain_is_the_count_estimate():
    data = thinned(panel(THREE))
    counts = pd.crosstab(with_lag(data)["lag1"], with_lag(data)["y"]).to_numpy()
    result, totals = markov("y ~ lag(y)", data).fit(), counts.sum(axis=1, keepdims=True)
    assert_allclose(result.transition_counts(), counts)
    assert_allclose(result.transition_matrix(), counts / totals)
    assert_allclose(
        result.transition_probs()["se"], np.sqrt(counts * (totals - counts) / totals**3).ravel(), rtol=1e-5
    )
    assert_allclose(result.llf, special.xlogy(counts, counts / totals).sum())


@pytest.mark.parametrize("link", ["logit", "probit", "cloglog"])
def test_binary_matches_glm(link):
    data = thinned(panel(effect=0.7))
    links = {
        "logit": sm.families.links.Logit,
        "probit": sm.families.links.Probit,
        "cloglog": sm.families.links.CLogLog,
    }
    peer = smf.glm("y ~ C(lag1) * z + drug", with_lag(data), family=sm.families.Binomial(links[link]())).fit(
        method="newton"
    )
    result = markov("y ~ lag(y) * z + drug", data, link=link).fit()
    assert list(result.params.index) == [name.replace("C(lag1)", "lag(y, 1)") for name in peer.params.index]
    assert_same_fit(result, peer)


def test_multinomial_matches_mnlogit():
    data = thinned(panel(THREE, 300, effect=0.7))
    peer = smf.mnlogit("y ~ C(lag1) + C(lag2) + z", with_lag(data).merge(with_lag(data, steps=2))).fit(
        disp=False
    )
    result = markov("y ~ lag(y) + lag(y, 2) + z", data).fit()
    assert result.model.order == 2
    assert result.params.index[1] == "to[1]:lag(y, 1)[T.1]"
    assert_allclose(result.params, peer.params.to_numpy().T.ravel(), atol=1e-6)
    assert_allclose(result.bse, peer.bse.to_numpy().T.ravel(), rtol=1e-6)


@pytest.mark.parametrize("link", ["logit", "probit"])
def test_ordinal_matches_ordered_model(link):
    data = panel(THREE, effect=0.7)
    peer = OrderedModel.from_formula("y ~ C(lag1) + z", with_lag(data), distr=link).fit(
        method="newton", disp=False
    )
    result = markov("y ~ lag(y) + z", data, family="ordinal", link=link).fit()
    assert list(result.params.index[:2]) == ["cut[0|1]", "cut[1|2]"]
    assert_allclose(
        result.params.iloc[:2], peer.model.transform_threshold_params(peer.params.to_numpy())[1:-1], atol=1e-5
    )
    assert_allclose(result.params.iloc[2:], peer.params.iloc[:3], atol=1e-5)
    assert_allclose(result.bse.iloc[2:], peer.bse.iloc[:3], rtol=1e-4)


@pytest.mark.parametrize(
    "options",
    [{"reference": "stay"}, {"family": "ordinal", "nonproportional": "lag(y)"}, {"states": [2, 0, 1]}],
)
def test_saturated_chains_agree_whatever_their_form(options):
    data = panel(THREE)
    result, plain = markov("y ~ lag(y)", data, **options).fit(), markov("y ~ lag(y)", data).fit()
    assert result.k_params == 6
    assert_allclose(
        result.transition_matrix().loc[[0, 1, 2], [0, 1, 2]], plain.transition_matrix(), atol=1e-8
    )


def test_log_odds_against_staying():
    result = markov("y ~ 0 + lag(y)", panel(THREE), reference="stay").fit()
    counts = result.transition_counts().to_numpy()
    assert_allclose(result.params["to[2]:lag(y, 1)[1]"], np.log(counts[1, 2] / counts[1, 1]))
    assert "to[1]:lag(y, 1)[1]" in str(result.summary()).split("Omitted")[1]


def test_splines_and_centring_match_patsy_on_the_used_rows():
    data = panel(effect=0.7, n_groups=200)
    data.loc[::11, "z"] = np.nan
    terms = "bs(z, df=4) + center(x) + C(t, Sum) + I(z > 1) + np.abs(z)"
    data["x"] = np.cos(np.arange(len(data)))
    peer = sm.Logit(*patsy.dmatrices(f"y ~ C(lag1) + {terms}", with_lag(data).dropna())).fit(disp=False)
    result = markov(f"y ~ lag(y) + {terms}", data).fit()
    assert_same_fit(result, peer)
    assert_allclose(result.predict()[1].dropna(), peer.predict())


def test_lags_first_values_means_and_offsets_of_covariates():
    data = thinned(panel(effect=0.7))
    by_hand = data.assign(
        mean=data.groupby("id")["z"].transform("mean"), start=data.groupby("id")["z"].transform("first")
    )
    by_hand = with_lag(by_hand, "z")
    peer = smf.logit("y ~ I(lag1 ** 2) + mean", by_hand, offset=by_hand["drug"]).fit(disp=False)
    assert_same_fit(markov("y ~ lag(z ** 2) + group_mean(z) + offset(drug)", data).fit(), peer)


def test_arrays_give_the_formulas_fit():
    data = panel(effect=0.7)
    expected = markov("y ~ lags(y, 2) + z", data).fit()
    assert_same_fit(
        tm.MarkovLogit(
            data["y"], sm.add_constant(data[["z"]]), order=2, groups=data["id"], time=data["t"]
        ).fit(),
        expected,
    )
    model = tm.MarkovLogit(data["y"].to_numpy(), data["z"].to_numpy(), order=2, groups=data["id"].to_numpy())
    assert_same_fit(model.fit(), expected)
    assert_same_fit(sm.Logit(model.endog, model.exog).fit(disp=False), expected)


def test_stopping_at_death_equals_carrying_it_forward():
    data = panel(ILLNESS, 200, effect=0.5, first=[0.5, 0.5, 0])
    stopped = data[data.groupby("id")["y"].shift() != 2]
    carried = markov("y ~ lag(y) + z", data, absorbing=2).fit()
    assert_same_fit(carried, markov("y ~ lag(y) + z", stopped, absorbing=2).fit())
    assert carried.nobs == len(stopped) - 200
    assert f"{len(data) - len(stopped):,} after an absorbing state" in str(carried.summary())
    assert_allclose(carried.transition_matrix().loc[2], [0, 0, 1])


def test_a_state_that_is_never_an_origin_has_an_unknown_row():
    data = panel(ILLNESS, first=[0.5, 0.5, 0])
    result = markov("y ~ lag(y)", data[data.groupby("id")["y"].shift() != 2]).fit()
    with pytest.warns(UserWarning, match="absorbing="):
        assert result.transition_matrix().loc[2].isna().all()
    for question in (
        result.stationary,
        result.sojourn,
        lambda: result.occupancy(3),
        lambda: result.simulate(data, rng=0),
    ):
        with pytest.raises(ValueError, match="absorbing="):
            question()
    assert result.occupancy(1)["estimate"].sum() == pytest.approx(1)


def test_an_ordinal_model_renormalises_over_permitted_states():
    matrix = np.array([[0.7, 0.3, 0], [0.2, 0.5, 0.3], [0.1, 0.3, 0.6]])
    result = markov("y ~ lag(y)", panel(matrix), family="ordinal", forbidden=[(0, 2)]).fit()
    below = special.expit(result.params.iloc[:2].to_numpy())
    assert_allclose(result.transition_matrix().loc[0], [below[0] / below[1], 1 - below[0] / below[1], 0])


def test_an_empty_cell_is_zero_and_leaves_the_other_errors():
    counts = np.array([[50, 10, 0], [12, 30, 8], [0, 9, 40]])
    result = tm.MarkovLogit.from_counts(counts).fit()
    table, totals = result.transition_probs(), counts.sum(axis=1, keepdims=True)
    assert result.converged
    assert result.k_params == 6
    assert_allclose(table["estimate"], (counts / totals).ravel(), rtol=1e-7)
    assert_allclose(table["se"], np.sqrt(counts * (totals - counts) / totals**3).ravel(), rtol=1e-4)
    assert result.params["to[2]:Intercept"] == -np.inf
    assert_allclose(result.bse["to[1]:Intercept"], np.sqrt(1 / 50 + 1 / 10))
    assert_allclose(result.model.loglike(result.params), result.llf)
    assert_allclose(result.t_test("to[2]:Intercept + to[2]:lag(state, 1)[T.1]").effect, np.log(8 / 12))
    assert "0 -> 2; 2 -> 0" in str(result.summary())
    with pytest.warns(UserWarning, match="infinite"):
        assert np.isnan(result.wald_test("to[2]:Intercept = 0").statistic)


def test_parameters_between_two_empty_cells_are_counted():
    counts = np.array([[50, 10, 3, 1], [0, 30, 0, 0], [0, 9, 40, 0], [2, 2, 2, 2]])
    assert tm.MarkovLogit.from_counts(counts).fit().k_params == 12


def test_separation_leaves_the_fit_of_the_other_rows():
    data = panel(effect=0.7)
    data["sure"] = (data["y"] == 1) & (data["x"] > 5)
    result = markov("y ~ lag(y) + z + sure", data).fit()
    peer = smf.logit("y ~ lag1 + z", with_lag(data).query("not sure")).fit(disp=False)
    assert result.converged
    assert result.params["sure[T.True]"] == np.inf
    assert_allclose(result.params.drop("sure[T.True]"), peer.params, atol=1e-6)
    assert_allclose(result.bse.dropna(), peer.bse, rtol=1e-5)


def test_complete_separation_by_a_number_reaches_the_supremum():
    data = panel().assign(y=lambda d: (d["z"] > 0.3).astype(int))
    result = markov("y ~ lag(y) + z", data).fit()
    assert result.converged
    assert result.llf > -1e-6
    assert result.params["z"] == np.inf


def test_an_ordinal_state_that_is_never_entered():
    data = panel(TWO, effect=0.5).assign(y=lambda d: 2 * d["y"])
    result = markov("y ~ lag(y) + z", data, family="ordinal", states=[0, 1, 2]).fit()
    assert_allclose(result.llf, markov("y ~ lag(y) + z", data).fit().llf, atol=1e-4)


def test_aliased_columns_are_dropped_and_named():
    data = panel(effect=0.7).assign(twice=lambda d: 2 * d["z"] + 1)
    result = markov("y ~ lag(y) + z + twice", data).fit()
    assert_same_fit(result, markov("y ~ lag(y) + z", data).fit())
    assert "twice" in str(result.summary()).split("Omitted")[1]


def test_firth_adds_a_half_to_each_cell_of_a_saturated_table():
    counts = np.array([[20, 0, 3], [4, 9, 0], [1, 2, 7]])
    result = tm.MarkovLogit.from_counts(counts).fit(penalty="firth")
    assert result.converged
    assert_allclose(
        result.transition_matrix(), (counts + 0.5) / (counts + 0.5).sum(axis=1, keepdims=True), atol=1e-6
    )


def test_firth_maximises_the_penalised_likelihood():
    data = panel(n_groups=6).assign(y=lambda d: (d["z"] > 0).astype(int))
    peer = smf.logit("y ~ lag1 + z", with_lag(data))
    best = optimize.minimize(
        lambda b: -peer.loglike(b) - np.linalg.slogdet(-peer.hessian(b))[1] / 2, np.zeros(3), tol=1e-10
    )
    assert_allclose(markov("y ~ lag(y) + z", data).fit(penalty="firth").params, best.x, atol=1e-3)


def test_constraints_match_a_reparametrised_fit():
    data = panel(effect=0.7)
    result = markov("y ~ lag(y) + z + drug", data).fit_constrained("z + drug = 0.5")
    rows = with_lag(data)
    peer = smf.logit("y ~ lag1 + I(z - drug)", rows, offset=0.5 * rows["drug"]).fit(disp=False)
    assert result.k_params == 3
    assert_allclose(result.params.iloc[:3], peer.params, atol=1e-7)
    assert_allclose(result.bse, [*peer.bse, peer.bse.iloc[2]], rtol=1e-6)


def test_cluster_errors_match_statsmodels():
    data = panel(effect=0.7, sd=1).assign(site=lambda d: d["id"] // 5)
    rows = with_lag(data)
    for column, size in (("id", 100), ("site", 20)):
        peer = smf.logit("y ~ lag1 + z", rows).fit(
            disp=False, cov_type="cluster", cov_kwds={"groups": rows[column], "use_correction": False}
        )
        result = markov("y ~ lag(y) + z", data).fit(cov_type="cluster", cov_kwds={"groups": column})
        assert_allclose(result.bse, peer.bse * np.sqrt(size / (size - 1)), rtol=1e-6)


def test_sampling_weights_give_the_weighted_estimate_and_errors_free_of_their_scale():
    data = panel(effect=0.7).assign(w=lambda d: 1.5 + np.cos(np.arange(len(d))))
    rows = with_lag(data)
    peer = smf.glm("y ~ lag1 + z", rows, family=sm.families.Binomial(), var_weights=rows["w"]).fit()
    result = markov("y ~ lag(y) + z", data, sampling_weights="w").fit()
    scaled = markov("y ~ lag(y) + z", data.assign(w=data["w"] * 1e4), sampling_weights="w").fit()
    assert (result.cov_type, result.nobs) == ("cluster", len(rows))
    assert np.isnan(result.aic)
    assert_allclose(result.params, peer.params, atol=1e-7)
    assert_allclose(result.llf, rows["w"] @ stats.bernoulli.logpmf(rows["y"], peer.predict()))
    assert_allclose(scaled.bse, result.bse)


def test_an_estimated_start_adds_the_first_states_own_regression():
    data = panel(THREE)
    first = smf.mnlogit("y ~ drug", data.query("t == 0")).fit(disp=False)
    result = markov("y ~ lag(y)", data, initial="~ drug").fit()
    assert result.nobs == len(data)
    assert_allclose(result.llf, markov("y ~ lag(y)", data).fit().llf + first.llf)
    assert_allclose(
        result.initial_probs({"drug": 1})["estimate"],
        first.predict(pd.DataFrame({"drug": [1]})).iloc[0],
        atol=1e-7,
    )


def test_a_true_stationary_start_lowers_the_errors():
    data = panel(TWO, 500, 3, first=stationary_law(TWO))
    result, conditional = (
        markov("y ~ lag(y)", data, initial="stationary").fit(),
        markov("y ~ lag(y)", data).fit(),
    )
    matrix = result.transition_matrix().to_numpy()
    firsts = np.log(stationary_law(matrix))[data.query("t == 0")["y"]].sum()
    assert_allclose(result.llf, firsts + (result.transition_counts().to_numpy() * np.log(matrix)).sum())
    assert (result.transition_probs()["se"] < 0.95 * conditional.transition_probs()["se"]).all()


def test_counts_by_time_and_history_and_back(wheeze):
    model = markov("y ~ lags(y, 2)", wheeze)
    by_time = model.transition_counts(order=1, by_time=True)
    assert_allclose(
        by_time, pd.crosstab([with_lag(wheeze)["t"], with_lag(wheeze)["lag1"]], with_lag(wheeze)["y"])
    )
    assert_same_fit(tm.MarkovLogit.from_counts(model.transition_counts()).fit(), model.fit())


def test_wide_data_become_long(wheeze):
    wide = wheeze.pivot(index=["id", "smoke"], columns="t", values="y").add_prefix("y_").reset_index()
    pd.testing.assert_frame_equal(tm.wide_to_long(wide, "y", "id", "t"), wheeze)
    listed = tm.wide_to_long(
        wide.drop(columns="id"), {"y": ["y_7", "y_8", "y_9", "y_10"]}, time="t", times=[7, 8, 9, 10]
    )
    pd.testing.assert_frame_equal(listed, wheeze)


def test_residuals_and_predictions_match_logit():
    data = panel(effect=0.7)
    peer, result = (
        smf.logit("y ~ lag1 + z", with_lag(data)).fit(disp=False),
        markov("y ~ lag(y) + z", data).fit(),
    )
    assert_allclose(result.resid_pearson.dropna(), peer.resid_pearson, atol=1e-7)
    assert_allclose(result.resid_deviance.dropna(), peer.resid_dev, atol=1e-7)
    assert_allclose(
        result.get_prediction().xs(1, level="state")["se"].dropna(), peer.get_prediction().se, rtol=1e-5
    )
    assert_allclose(result.odds_ratios()[["lower", "upper"]], np.exp(peer.conf_int()), rtol=1e-6)


def test_expected_counts_match_where_the_model_is_saturated():
    result = markov("y ~ lag(y) + C(t)", panel(THREE)).fit()
    for table in (result.expected_transitions(), result.prevalence()):
        assert_allclose(table["expected"], table["observed"], atol=1e-6)
    assert_allclose(
        result.expected_transitions(2)["observed"], result.transition_counts(2).to_numpy().ravel()
    )
    assert list(result.residuals().columns) == [0, 1, 2]


def test_many_distinct_rows_take_the_sampled_route_to_the_same_fit():
    data = panel(effect=0.5, n_groups=15_000, n_steps=10)
    result = markov("y ~ lag(y) * z", data).fit()
    assert_same_fit(result, smf.logit("y ~ lag1 * z", with_lag(data)).fit(disp=False), 1e-5)
    assert result.compare_lr_test(markov("y ~ lag(y) + z", data).fit()).df == 1
