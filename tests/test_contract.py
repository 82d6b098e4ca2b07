"""What every fit of either model must do."""

import copy
import pickle
import re

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from pandas.testing import assert_frame_equal
from statsmodels.base.model import LikelihoodModel, LikelihoodModelResults, LikelihoodResultsWrapper
from statsmodels.iolib.summary2 import summary_col

import transmod as tm
from tests.cases import BUILDERS, data_of, fitted
from tests.panels import differences

COLUMNS = ["estimate", "se", "lower", "upper"]


@pytest.fixture(params=BUILDERS)
def result(request):
    return fitted(request.param)


def has_effects(result):
    return any(name.startswith("log_sd") for name in result.params.index)


def held(result):
    """A value for the covariate that changes at random, if the model has it."""
    return (
        {"z": 0.3}
        if any("z" in re.findall(r"\w+", name.split("]:")[-1]) for name in result.params.index)
        else {}
    )


def test_is_a_statsmodels_result(result):
    assert isinstance(result.model, LikelihoodModel)
    assert isinstance(result, LikelihoodResultsWrapper)
    assert isinstance(result._results, LikelihoodModelResults)
    assert result.converged
    assert list(result.params.index) == result.model.exog_names == list(result.cov_params().columns)
    assert_allclose(result.bse**2, np.diag(result.cov_params()))
    assert_allclose(result.conf_int()[1] - result.params, 1.959964 * result.bse, rtol=1e-6)
    assert_allclose(result.aic, 2 * result.k_params - 2 * result.llf)
    assert_allclose(result.bic, np.log(result.nobs) * result.k_params - 2 * result.llf)


def test_derivatives_match_differences(result):
    model, options = result.model, {"n_quad": 3} if has_effects(result) else {}
    point = result.params.to_numpy() + 0.03 * np.cos(np.arange(len(result.params)))
    step, tolerance = (1e-3, 2e-3) if options else (1e-5, 1e-5)
    scores = differences(lambda at: model.loglikeobs(at, **options), point, step)
    assert_allclose(model.score_obs(point, **options), scores, atol=tolerance, rtol=tolerance)
    assert_allclose(model.score(point, **options), model.score_obs(point, **options).sum(axis=0), atol=1e-8)
    assert_allclose(model.loglike(point, **options), model.loglikeobs(point, **options).sum())
    hessian = differences(lambda at: model.score(at, **options), point, step)
    assert_allclose(model.hessian(point, **options), hessian, atol=10 * tolerance, rtol=tolerance)


def test_errors_are_the_inverse_information_at_a_maximum(result):
    model, params, rough = result.model, result.params, has_effects(result)
    assert_allclose(model.loglike(params), result.llf, atol=0.02 if rough else 1e-8, rtol=0)
    assert np.abs(model.score(params) * result.bse).max() < (0.03 if rough else 1e-4)
    assert_allclose(
        np.sqrt(np.diag(np.linalg.inv(model.information(params)))), result.bse, rtol=0.03 if rough else 1e-3
    )


def test_wald_tests_agree_with_the_table(result):
    name = next(name for name in result.params.index if name.endswith("drug"))
    assert_allclose(result.t_test(f"{name} = 0").pvalue, result.pvalues[name])
    assert_allclose(result.wald_test(f"{name} = 0").statistic, result.tvalues[name] ** 2)
    assert_allclose(result.f_test({name: 0}).fvalue, result.tvalues[name] ** 2)
    assert result.wald_test_terms().table["df_constraint"].sum() == sum(
        ":loading" not in name and "log_sd" not in name for name in result.params.index
    )


def test_lr_tests_of_terms_are_near_their_wald_twins(result):
    lr, wald = result.lr_test_terms(method="asymptotic"), result.wald_test_terms()
    assert list(lr.index) == list(wald.index)
    term = next(term for term in lr.index if term.endswith("drug"))
    assert lr.loc[term, "df_constraint"] == wald.loc[term, "df_constraint"]
    assert_allclose(lr.loc[term, "statistic"], wald.loc[term, "statistic"], rtol=0.25, atol=0.2)


def test_structure_tests_run_on_common_rows(result):
    weakly_identified = len(result.params) > 20 or any("loading" in name for name in result.params.index)
    table = result.test_order(1 if weakly_identified else 2, method="asymptotic")
    assert table["nobs"].nunique() == 1
    if "(1 | id)" in result.model.options.get("transition", ""):
        table = table.iloc[1:]  # A mixture's one effect is no case of two independent ones.
    assert (np.diff(table["llf"]) > -0.03).all()
    assert_allclose(table["lr"].iloc[1:], np.maximum(2 * np.diff(table["llf"]), 0), atol=1e-6)
    assert (table["df"].iloc[1:] > 0).all()
    test = result.test_homogeneity(periods=2, method="asymptotic")
    assert (test.statistic > 0, test.nobs) == (True, result.nobs)
    assert test.df > 0


def test_cluster_errors_are_the_sandwich(result):
    robust, model = result.model.fit(result.params, cov_type="cluster", n_starts=1), result.model
    weights = data_of(result).groupby("id")["w"].first().to_numpy() if model.options["freq_weights"] else 1.0
    scores, bread = model.score_obs(result.params), result.cov_params().to_numpy()
    expected = bread @ (scores.T / weights) @ scores @ bread * result.n_groups / (result.n_groups - 1)
    assert_allclose(robust.bse, np.sqrt(np.diag(expected)), rtol=0.02 if has_effects(result) else 1e-5)


def test_summaries_name_every_parameter(result):
    summary = result.summary()
    assert all(
        name in summary.as_text() and name in result.summary2().as_text() for name in result.params.index
    )
    assert (
        summary.as_html().count("<table") == summary.as_latex().count("begin{tabular}") == len(summary.tables)
    )
    assert f"{result.params.iloc[0]:.4f}" in str(summary_col([result, result]))


def test_tables_are_laws_with_intervals_in_range(result):
    size, at = len(result.model.states), held(result)
    for table in (
        result.transition_probs(),
        result.transition_probs(at, steps=3),
        result.initial_probs(),
        result.stationary(at),
        result.occupancy(4, at=at),
    ):
        assert list(table.columns) == COLUMNS
        assert_allclose(table["estimate"].to_numpy().reshape(-1, size).sum(axis=1), 1)
        assert table.eval("0 <= lower <= estimate <= upper <= 1").all()
    assert_allclose(result.transition_matrix().to_numpy().ravel(), result.transition_probs()["estimate"])
    assert_allclose(
        result.time_in_state(4, at=at)["estimate"],
        result.occupancy(4, at=at)["estimate"].to_numpy().reshape(4, -1).sum(axis=0),
    )
    assert (result.sojourn(at)["estimate"] >= 1).all()
    assert (result.first_passage(result.model.states[-1], at)["estimate"] >= 1).all()


def test_the_delta_method_repeats_a_tables_own_errors(result):
    at = held(result)
    own, again = result.occupancy(2, at=at), result.delta(lambda fit: fit.occupancy(2, at=at))
    assert_frame_equal(again[["estimate", "se"]], own[["estimate", "se"]], rtol=0.02, atol=1e-7)


def test_weights_horizons_and_cycles_agree_with_the_plain_answers(result):
    at, states = held(result), result.model.states
    by_step = result.occupancy(4, at=at)["estimate"].to_numpy().reshape(4, -1)
    lengths, rewards = np.array([1, 2, 3, 7]), np.arange(len(states)) - 1.0
    table = result.time_in_state([2, 4], at=at, rewards=rewards, discount=0.1, elapsed=lengths)
    values = np.cumsum(by_step * (lengths / 1.1 ** np.arange(1, 5))[:, None], axis=0)[[1, 3]] * rewards
    assert_allclose(table["estimate"], np.column_stack([values, values.sum(axis=1)]).ravel(), atol=1e-12)
    assert table.eval("lower <= estimate <= upper").all()
    ever = result.first_passage_probs(states[-1], 4, at=at)["estimate"]
    assert ever.is_monotonic_increasing
    assert (ever >= by_step[:, -1] - 1e-12).all()
    others = {key: value for key, value in at.items() if key != "drug"}
    steady = result.stationary({**others, "drug": 1})["estimate"]
    assert_allclose(
        result.stationary(others, cycle={"drug": [1, 1]})["estimate"], np.tile(steady, 2), atol=1e-9
    )


def test_a_contrast_is_the_difference_of_two_answers(result):
    at = held(result)
    treated, untreated = (result.time_in_state(5, at={**at, "drug": value})["estimate"] for value in (1, 0))
    contrast = result.time_in_state(5, at=at, contrast={"drug": [0, 1]})
    assert_allclose(contrast["estimate"], treated - untreated, atol=1e-9)
    simulated = result.time_in_state(5, at=at, contrast={"drug": [0, 1]}, method="simulation", n_sim=300)
    assert_allclose(simulated["se"], contrast["se"], rtol=0.25)
    effect = result.get_margeff(dummy=True).loc["drug[1]", "estimate"]
    assert_allclose(effect, result.transition_probs(contrast={"drug": [0, 1]})["estimate"])


def test_rows_keep_the_callers_index_and_order(result):
    data = data_of(result)
    mixed = data.sample(frac=1, random_state=0)
    assert result.predict().index.equals(data.index)
    assert result.predict().notna().any(axis=1).mean() > 0.4
    assert_frame_equal(result.predict(mixed), result.fittedvalues.loc[mixed.index], atol=1e-7)
    some = data[data["id"] < 3]
    assert_frame_equal(result.predict(some), result.predict().loc[some.index], atol=1e-3)
    table = result.get_prediction(some).dropna()
    assert_allclose(table["estimate"], result.predict(some).stack(future_stack=True).dropna(), atol=1e-12)
    assert table.eval("lower <= estimate <= upper").all()


def test_a_prediction_reads_only_the_past(result):
    data = data_of(result)
    past = data[data["t"] <= 4]
    assert_frame_equal(result.predict(past), result.predict().loc[past.index], atol=2e-3)


def test_residuals_are_standard_normal(result):
    residuals = result.pseudo_residuals(rng=1)
    assert residuals.index.equals(data_of(result).index)
    assert_allclose(residuals.mean(), 0, atol=0.12)
    assert_allclose(residuals.std(), 1, atol=0.1)


def test_the_first_forecast_is_the_next_rows_prediction(result):
    data = data_of(result).query("id < 6").assign(z=0.3)
    past, last = data[data["t"] < 4], data[(data["t"] == 4) & (data["t"].diff() == 1)]
    forecast = result.forecast(2, past, at=held(result)).xs(1, level=1).loc[last["id"]]
    if isinstance(result.model, tm.HMMPooled):
        expected = pd.concat([result.state_probs(data, kind="predicted"), result.predict(data)], axis=1).loc[
            last.index
        ]
    else:
        expected = result.predict(data).loc[last.index]
    known = expected.notna().all(axis=1).to_numpy()
    assert known.any()
    assert_allclose(
        forecast[expected.columns][known],
        expected[known],
        atol=0.15 if "lag(x)" in result.model.formula else 2e-3,
    )


def test_simulated_data_fit_straight_back(result):
    data = data_of(result)
    larger = pd.concat([data.assign(id=data["id"] + 1000 * copy) for copy in range(4)], ignore_index=True)
    simulated = result.simulate(larger, rng=1)
    assert_frame_equal(simulated, result.simulate(larger, rng=1))
    refit = (
        type(result.model)
        .from_formula(result.model.formula, simulated, **result.model.options)
        .fit(result.params, n_starts=1)
    )
    assert (np.abs(refit.params - result.params) < 4 * refit.bse).all()
    assert len(result.simulate(rng=0)) >= len(data)


@pytest.mark.parametrize("method", ["groups", "parametric"])
def test_the_bootstrap_stays_near_the_estimates(result, method):
    boot = result.bootstrap(5, method=method)
    assert boot.n_failed == 0
    assert (np.abs(boot.params.median() - result.params) < 3 * result.bse).all()


def test_copies_give_the_same_answers(result):
    for other in (pickle.loads(pickle.dumps(result)), copy.deepcopy(result)):
        assert str(other.summary()) == str(result.summary())
        assert_frame_equal(other.predict(), result.predict())


def test_without_its_data_a_fit_still_summarises_and_predicts(result):
    bare, data = copy.deepcopy(result), data_of(result)
    bare.remove_data()
    assert str(bare.summary()) == str(result.summary())
    assert_frame_equal(bare.wald_test_terms().table, result.wald_test_terms().table)
    assert_frame_equal(bare.predict(data), result.predict(), atol=1e-7)
    with pytest.raises(ValueError, match="removed"):
        bare.predict()


def test_fixed_parameters_give_the_same_model(result):
    fixed = result.model.fix(result.params)
    assert_allclose(fixed.llf, result.llf, atol=0.02)
    assert fixed.bse.isna().all()
    assert_frame_equal(fixed.transition_matrix(), result.transition_matrix())
    assert "fixed" in str(fixed.summary())
