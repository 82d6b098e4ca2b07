"""Random effects against brute-force integration on a fine grid."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, special, stats
from statsmodels.regression.mixed_linear_model import MixedLM
from statsmodels.tools.sm_exceptions import ConvergenceWarning

import transmod as tm
from tests.panels import THREE, TWO, assert_same_fit, differences, forward, hidden, markov, panel, with_lag

GRID = np.linspace(-7, 7, 1401)
LOG_PRIOR = special.log_softmax(-(GRID**2) / 2)


def binary_terms(data, params, effects):
    """The (group, step, node) log-likelihoods of ``y ~ lag(y) + z``, for (row, node) shifts."""
    rows = with_lag(data)
    eta = (params.iloc[0] + params.iloc[1] * rows["lag1"] + params["z"] * rows["z"]).to_numpy()[
        :, None
    ] + effects
    return special.log_expit(eta * (2 * rows[["y"]].to_numpy() - 1)).reshape(
        data["id"].nunique(), -1, eta.shape[1]
    )


@pytest.fixture(scope="module")
def binary():
    data = panel(effect=0.5, sd=2.5, n_groups=150)
    result = markov("y ~ lag(y) + z + (1 | id)", data, initial="conditional").fit()
    sd = result.random_effects_sd().loc["Intercept", "estimate"]
    return data, result, sd, binary_terms(data, result.params, sd * GRID)


def test_the_default_integral_matches_the_grid(binary):
    _, result, _, terms = binary
    assert_allclose(
        result.llf, special.logsumexp(terms.sum(axis=1) + LOG_PRIOR, axis=1).sum(), atol=0.01, rtol=0
    )
    assert "estimated error" in str(result.summary())
    fine = result.model.fit(n_quad=40)
    assert_allclose(result.params, fine.params, atol=2e-3)
    assert_allclose(result.bse, fine.bse, rtol=5e-3)


def test_group_effects_and_own_matrices_are_posterior_means(binary):
    _, result, sd, terms = binary
    posterior = special.softmax(terms.sum(axis=1) + LOG_PRIOR, axis=1)
    means = posterior @ (sd * GRID)
    assert_allclose(result.random_effects["Intercept"], means, atol=1e-3)
    assert_allclose(
        result.random_effects_se["Intercept"] ** 2, posterior @ (sd * GRID) ** 2 - means**2, atol=2e-3
    )
    onset = special.expit(result.params["Intercept"] + sd * GRID)
    assert_allclose(result.transition_matrix({"z": 0}, group=7).loc[0, 1], posterior[7] @ onset, atol=1e-4)
    assert_allclose(result.transition_matrix({"z": 0}).loc[0, 1], np.exp(LOG_PRIOR) @ onset, atol=1e-5)


def test_predictions_integrate_the_effect_given_the_past(binary):
    data, result, _, terms = binary
    evidence = special.logsumexp(terms.cumsum(axis=1) + LOG_PRIOR, axis=2)
    observed = np.take_along_axis(result.predict().to_numpy(), data[["y"]].to_numpy(), axis=1).reshape(
        150, -1
    )[:, 1:]
    assert_allclose(observed, np.exp(np.diff(evidence, prepend=0)), atol=5e-4)


def test_occupancy_averages_each_subjects_own_chain(binary):
    _, result, sd, _ = binary
    up = special.expit(result.params.iloc[0] + sd * GRID[:, None] + [0, result.params.iloc[1]])
    cubed = np.linalg.matrix_power(np.stack([1 - up, up], axis=2), 3)
    assert_allclose(
        result.occupancy(3, start=0, at={"z": 0}).loc[3, "estimate"],
        np.exp(LOG_PRIOR) @ cubed[:, 0],
        atol=1e-4,
    )


def test_one_node_is_the_laplace_approximation(binary):
    data, result, sd, _ = binary
    rows, total = with_lag(data), 0.0
    for _, track in rows.groupby("id"):
        eta = (
            result.params.iloc[0]
            + result.params.iloc[1] * track["lag1"].to_numpy()
            + result.params["z"] * track["z"].to_numpy()
        )
        y = track["y"].to_numpy()
        mode = optimize.brentq(
            lambda e, eta=eta, y=y: sd * (y - special.expit(eta + sd * e)).sum() - e, -9, 9
        )
        p = special.expit(eta + sd * mode)
        total += stats.bernoulli.logpmf(y, p).sum() - mode**2 / 2 - np.log1p(sd**2 * p @ (1 - p)) / 2
    model, point = result.model, result.params.to_numpy()
    assert_allclose(model.loglike(point, n_quad=1), total, atol=1e-4, rtol=0)
    assert_allclose(
        model.score(point, n_quad=1),
        differences(lambda at: model.loglike(at, n_quad=1), point, 1e-3),
        atol=5e-3,
    )
    laplace = model.fit(n_quad=1)
    assert np.abs(model.score(laplace.params, n_quad=1) * laplace.bse).max() < 0.01
    assert np.corrcoef(laplace.random_effects["Intercept"], result.random_effects["Intercept"])[0, 1] > 0.99


def test_correlated_slopes_match_a_product_grid():
    data = panel(effect=0.5, sd=1.5, n_groups=30)
    model = markov("y ~ lag(y) + z + (1 + z | id)", data, initial="conditional")
    params = pd.Series([-1, 2, 0.5, np.log(1.5), np.log(0.8), np.arctanh(0.5)], model.exog_names)
    first, second = (axis.ravel() for axis in np.meshgrid(GRID[::20], GRID[::20]))
    effects = 1.5 * first + 0.8 * with_lag(data)[["z"]].to_numpy() * (0.5 * first + np.sqrt(0.75) * second)
    expected = special.logsumexp(
        binary_terms(data, params, effects).sum(axis=1) + special.log_softmax(-(first**2 + second**2) / 2),
        axis=1,
    )
    assert_allclose(model.loglikeobs(params), expected, atol=2e-3)
    assert_allclose(model.fix(params).random_effects_corr()["estimate"], [0.5])
    assert len(markov("y ~ z + (1 + z || id)", data).exog_names) == 4


def test_one_gaussian_state_is_a_linear_mixed_model():
    rng = np.random.default_rng(1)
    data = panel(n_groups=40).assign(site=lambda d: d["id"] // 2)
    data["x"] = (
        rng.normal(size=len(data))
        + rng.normal(size=20)[data["site"]]
        + rng.normal(size=20)[data["site"]] * data["z"]
    )
    peer = MixedLM.from_formula("x ~ z", data, groups="site", re_formula="~ z").fit(reml=False)
    for n_quad in (None, 1):
        result = hidden("x ~ z + (1 + z | site)", data, k_states=1).fit(n_quad=n_quad)
        assert_allclose(result.llf, peer.llf, atol=1e-4, rtol=0)
        assert_allclose(result.random_effects_sd()["estimate"] ** 2, np.diag(peer.cov_re), rtol=5e-3)
        assert_allclose(result.random_effects, pd.DataFrame(peer.random_effects).T, atol=5e-3)
    assert "Correlations" in str(result.summary())


def test_a_multinomials_correlated_effects_do_not_depend_on_the_order_of_states():
    data = panel(THREE, 120, sd=1.5)
    one, other = (
        markov("y ~ lag(y) + (1 | id)", data, initial="conditional", states=states).fit()
        for states in ([0, 1, 2], [2, 0, 1])
    )
    assert_allclose(one.llf, other.llf, atol=0.02, rtol=0)
    assert_allclose(one.transition_matrix(), other.transition_matrix().loc[[0, 1, 2], [0, 1, 2]], atol=2e-3)


def test_a_poisson_mean_with_a_mode_for_each_state():
    rng = np.random.default_rng(0)
    data = panel(np.array([[0.9, 0.1], [0.1, 0.9]]), 80, 4)
    data["count"] = rng.poisson(np.exp(2 + 1.5 * data["y"] + rng.normal(size=80)[data["id"]]))
    result = hidden("count ~ 1 + (1 | id)", data, family="poisson").fit()
    sd, logs = (
        result.random_effects_sd().loc["count.mean:Intercept", "estimate"],
        result.params.filter(regex=r"^count").to_numpy(),
    )
    counts = data["count"].to_numpy().reshape(80, 4).T[:, :, None, None]
    table = stats.poisson.logpmf(counts, np.exp(logs + sd * GRID[:, None]))
    by_node = (
        forward(result.initial_probs()["estimate"].to_numpy(), result.transition_matrix().to_numpy(), table)
        + LOG_PRIOR
    )
    assert_allclose(result.llf, special.logsumexp(by_node, axis=1).sum(), atol=0.01, rtol=0)
    assert_allclose(
        result.random_effects.iloc[:, 0], special.softmax(by_node, axis=1) @ (sd * GRID), atol=5e-3
    )
    assert_allclose([*logs, sd], [2, 3.5, 1], atol=0.3)
    assert (result.decode() == data["y"]).mean() > 0.7


def test_hidden_transitions_match_a_product_grid():
    data = panel(TWO, 6, 25, sd=1.5)
    result = hidden("x ~ 1", data, transition="~ 1 + (1 | id)", initial="stationary").fix(
        {"x.mean": [0, 4], "x.sd": 1.5, "transition": TWO, "sd": [1.5, 0.7]}
    )
    first, second = (axis.ravel() for axis in np.meshgrid(GRID[::25], GRID[::25]))
    up, down = (
        special.expit(special.logit(0.15) + 1.5 * first),
        special.expit(special.logit(0.25) + 0.7 * second),
    )
    matrices, law = (
        np.array([[1 - up, up], [down, 1 - down]]).transpose(2, 0, 1),
        np.column_stack([down, up]) / (up + down)[:, None],
    )
    table = stats.norm.logpdf(data["x"].to_numpy().reshape(6, 25).T[:, :, None, None], [0, 4], 1.5)
    prior = special.log_softmax(-(first**2 + second**2) / 2)
    evidence = special.logsumexp(forward(law, matrices, table) + prior, axis=1)
    assert_allclose(result.loglikeobs(), evidence, atol=2e-3)
    table[10, ..., 0] = -np.inf
    smoothed = np.exp(special.logsumexp(forward(law, matrices, table) + prior, axis=1) - evidence)
    assert_allclose(result.state_probs()[1].iloc[10::25], smoothed, atol=1e-3)
    assert_allclose(result.sample_states(n_draws=3000, rng=0).mean(axis=1).iloc[10::25], smoothed, atol=0.04)


def test_six_effects_match_plain_monte_carlo():
    data = panel(THREE, 12, 15, sd=1)
    model = hidden("x ~ 1", data, k_states=3, transition="~ 1 + (1 | id)")
    values = {"x.mean": [0, 4, 8], "x.sd": 1.3, "transition": THREE, "sd": 0.6}
    logits = np.tile(np.log(THREE), (2**13, 1, 1))
    logits[:, ~np.eye(3, dtype=bool)] += 0.6 * stats.norm.ppf(stats.qmc.Sobol(6, seed=1).random(2**13))
    table = stats.norm.logpdf(data["x"].to_numpy().reshape(12, 15).T[:, :, None, None], [0, 4, 8], 1.3)
    expected = special.logsumexp(
        forward(np.ones(3) / 3, special.softmax(logits, axis=2), table), axis=1
    ) - np.log(2**13)
    assert_allclose(model.fix(values).loglikeobs(), expected, atol=0.01)
    result = model.fit(values, n_starts=1)
    assert result.converged
    assert result.llf > expected.sum()
    assert "quasi-Monte Carlo" in str(result.summary())


@pytest.mark.parametrize("n_quad", [None, 1, 5])
def test_an_sd_of_zero_is_an_ordinary_outcome(n_quad):
    data = pd.DataFrame(
        {"id": np.repeat(range(40), 6), "t": np.tile(range(6), 40), "y": np.tile([0, 1, 1, 0, 0, 0], 40)}
    )
    result, pooled = markov("y ~ 1 + (1 | id)", data).fit(n_quad=n_quad), markov("y ~ 1", data).fit()
    assert result.converged
    assert result.random_effects_sd().loc["Intercept", "estimate"] == 0
    assert_allclose([result.llf, result.bse["Intercept"]], [pooled.llf, pooled.bse["Intercept"]], rtol=1e-3)
    assert result.compare_lr_test(pooled).pvalue > 0.49
    assert_allclose(result.random_effects, 0, atol=1e-12)


def test_a_variance_is_tested_by_the_chi_bar_squared_law(wheeze):
    full = markov("y ~ lag(y) + first(y) + (1 | id)", wheeze).fit()
    test = full.compare_lr_test(markov("y ~ lag(y) + first(y)", wheeze).fit())
    assert (test.method, test.df) == ("chi-bar-squared", 1)
    assert_allclose(test.pvalue, stats.chi2.sf(test.statistic, 1) / 2)


def test_first_conditions_on_every_held_back_outcome():
    data = panel(sd=1.5, n_groups=200)
    wide = data.pivot(index="id", columns="t", values="y")
    by_hand = data.assign(a=wide[0].to_numpy()[data["id"]], b=wide[1].to_numpy()[data["id"]])
    table = markov("y ~ lag(y) + first(y) + (1 | id)", data).fit().test_order(2)
    expected = markov("y ~ lag(y) + a + b + (1 | id)", by_hand, initial="conditional", hold_back=2).fit()
    assert_allclose(table.loc[1, "llf"], expected.llf, atol=0.01, rtol=0)


def test_frequency_weights_equal_repeated_subjects():
    data = panel(sd=2, n_groups=50).assign(w=lambda d: 1 + d["id"] % 2)
    repeated = pd.concat([data, data.query("w == 2").assign(id=lambda d: d["id"] + 100)])
    formula = "y ~ lag(y) + first(y) + (1 | id)"
    assert_same_fit(
        markov(formula, data, freq_weights="w").fit(n_quad=15), markov(formula, repeated).fit(n_quad=15), 1e-4
    )


def test_an_effect_that_decides_the_outcome_stops_with_a_warning():
    data = panel(n_groups=40).assign(y=lambda d: d["id"] % 2)
    with pytest.warns(ConvergenceWarning, match="without bound"):
        assert not markov("y ~ 1 + (1 | id)", data).fit().converged


def test_the_pooling_vignette():
    """The values are those of the TMB program in the benchmarks."""
    options = {"transition": "~ 1 + (1 | id)", "initial": "stationary"}
    assert_allclose(
        hidden("x ~ 1", tm.datasets.load_pooling("random"), **options).fit(n_quad=1).llf,
        -23454.0393,
        atol=1e-3,
        rtol=0,
    )
    assert_allclose(
        hidden("x ~ 1", tm.datasets.load_pooling(), initial="stationary").fit().llf,
        -42585.0518,
        atol=1e-3,
        rtol=0,
    )
    assert_allclose(
        hidden("x ~ 1", tm.datasets.load_pooling("partial"), initial="stationary", transition="~ z")
        .fit()
        .llf,
        -4583.8655,
        atol=1e-3,
        rtol=0,
    )
