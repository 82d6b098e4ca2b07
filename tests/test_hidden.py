"""HMMPooled against an enumeration of paths, hmmlearn and statsmodels."""

import itertools

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from hmmlearn.hmm import GaussianHMM
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special, stats
from statsmodels.tools.sm_exceptions import ConvergenceWarning

import transmod as tm
from tests.panels import (
    ILLNESS,
    THREE,
    TWO,
    all_paths,
    assert_same_fit,
    forward,
    hidden,
    markov,
    panel,
    stationary_law,
    thinned,
)

NATURAL = {"x.mean": [0, 2, 4], "x.sd": [1, 1.5, 2], "transition": THREE, "initial": [0.5, 0.3, 0.2]}


def densities(x, values=NATURAL):
    return np.nan_to_num(stats.norm.pdf(np.asarray(x)[:, None], values["x.mean"], values["x.sd"]), nan=1)


def marginals(paths, probs, size=3):
    return np.array([np.bincount(column, probs, size) for column in paths.T]) / probs.sum()


@pytest.mark.parametrize("size", [2, 3, 5])
@pytest.mark.parametrize("initial", ["estimated", "stationary"])
def test_everything_matches_an_enumeration_of_paths(size, initial):
    data = panel(THREE, 4, 5).drop(index=[6, 7, 8, 9, 14])
    data.loc[[0, 12], "x"] = np.nan
    model = hidden("x ~ 1", data, k_states=size, transition="~ z", initial=initial)
    b = pd.Series(np.cos(np.arange(len(model.exog_names))), model.exog_names)
    result, states = model.fix(b), range(size)
    values = {"x.mean": b.filter(like="x.mean").to_numpy(), "x.sd": np.exp(b.filter(like="x.sd").to_numpy())}
    for group, track in data.groupby("id"):
        matrices = special.softmax(
            [
                [
                    [
                        b.get(f"logit[{i}->{j}]:Intercept", 0) + z * b.get(f"logit[{i}->{j}]:z", 0)
                        for j in states
                    ]
                    for i in states
                ]
                for z in track["z"]
            ],
            axis=2,
        )
        first = (
            stationary_law(matrices[0])
            if initial == "stationary"
            else special.softmax([0, *b.filter(like="initial")])
        )
        table = densities(track["x"], values)
        paths, probs = all_paths(first, matrices, table)
        assert_allclose(result.loglikeobs()[group], np.log(probs.sum()))
        assert_array_equal(result.decode()[track.index], paths[probs.argmax()])
        assert_allclose(result.state_probs().loc[track.index], marginals(paths, probs, size))
        for (step, row), (kind, unseen) in itertools.product(
            enumerate(track.index), [("filtered", 1), ("predicted", 0)]
        ):
            past = np.where(np.arange(len(track))[:, None] < step + unseen, table, 1)
            assert_allclose(
                result.state_probs(kind=kind).loc[row],
                marginals(*all_paths(first, matrices, past), size)[step],
            )


def test_drawn_paths_follow_their_law():
    data = panel(THREE, 1, 3)
    paths, probs = all_paths(NATURAL["initial"], [THREE] * 3, densities(data["x"]))
    draws = hidden("x ~ 1", data, k_states=3).fix(NATURAL).sample_states(n_draws=20_000, rng=0)
    assert_allclose(
        np.bincount([9, 3, 1] @ draws.to_numpy(), minlength=len(paths)) / 20_000,
        probs / probs.sum(),
        atol=0.012,
    )


def test_a_second_order_chain_matches_enumeration():
    data, rows = panel(TWO, 1, 7), np.array([[0.9, 0.1], [0.4, 0.6], [0.7, 0.3], [0.2, 0.8]])
    values = {"x.mean": [0, 2], "x.sd": [2, 3], "transition": rows, "initial": [0.3, 0.7]}
    paths, probs = all_paths([0.3, 0.7], np.ones((7, 2, 2)), densities(data["x"], values))
    padded = np.column_stack([paths[:, 0], paths])
    probs = probs * rows[2 * padded[:, :-2] + padded[:, 1:-1], padded[:, 2:]].prod(axis=1)
    result = hidden("x ~ 1", data, order=2).fix(values)
    assert "logit[0,1->0]:Intercept" in result.params
    assert_allclose(result.llf, np.log(probs.sum()))
    assert_array_equal(result.decode(), paths[probs.argmax()])
    assert_allclose(result.state_probs(), marginals(paths, probs, 2))


def test_the_fit_matches_hmmlearn():
    data = thinned(panel(THREE, 40, 30)).drop(columns="t")
    result = hidden("x ~ 1", data, time=None, k_states=3).fit()
    x, lengths = data[["x"]].to_numpy(), data.groupby("id").size().to_numpy()
    peer = GaussianHMM(3, n_iter=500, tol=1e-10, init_params="", covars_prior=0, random_state=0)
    peer.means_, peer.covars_ = np.array([[0.0], [4.0], [8.0]]), np.ones((3, 1))
    peer.startprob_, peer.transmat_ = np.ones(3) / 3, THREE
    peer.fit(x, lengths)
    order = np.argsort(peer.means_.ravel())
    assert_allclose(result.llf, peer.score(x, lengths), atol=1e-5)
    assert_allclose(result.transition_matrix(), peer.transmat_[np.ix_(order, order)], atol=1e-4)
    assert_allclose(result.state_probs(), peer.predict_proba(x, lengths)[:, order], atol=1e-3)
    assert_array_equal(order[result.decode()], peer.predict(x, lengths))


def test_a_switching_autoregression_matches_statsmodels():
    data = panel(TWO, 1, 400)
    result = hidden("x ~ lag(x)", data, initial="stationary").fit()
    peer = sm.tsa.MarkovRegression(
        data["x"].to_numpy()[1:], 2, exog=data["x"].to_numpy()[:-1], switching_variance=True
    )
    b = result.params
    values = [
        *result.transition_matrix()[0],
        *b.filter(regex="mean.*Intercept"),
        *b.filter(like="lag(x"),
        *np.exp(2 * b.filter(like="x.sd")),
    ]
    assert result.nobs == 399
    assert_allclose(result.llf, peer.loglike(np.array(values)))
    assert result.decode().isna().tolist() == [True] + [False] * 399


def test_one_state_is_a_regression():
    data = panel().assign(
        count=lambda d: np.random.default_rng(0).poisson(np.exp(0.3 * d["z"]) * (1 + d["t"]))
    )
    result = hidden("count ~ z + offset(np.log(1 + t))", data, k_states=1, family="poisson").fit()
    assert_same_fit(result, smf.poisson("count ~ z", data, exposure=1 + data["t"]).fit(disp=False))
    assert "Converged" in str(result.summary())


def test_a_wide_mean_beside_a_constant_sd():
    data = panel()
    result, peer = hidden("x ~ C(t) * z", data, k_states=1).fit(), smf.ols("x ~ C(t) * z", data).fit()
    assert_allclose(result.llf, peer.llf)
    assert_allclose(result.bse.iloc[:-1], peer.bse * np.sqrt(peer.df_resid / peer.nobs), rtol=1e-5)


def test_a_mixture_ignores_the_order_of_rows():
    data = panel()
    result = hidden("x ~ 1", data, order=0).fit()
    values = {name: result.emission_params()["estimate"][name].to_numpy() for name in ("x.mean", "x.sd")}
    assert result.k_params == 5
    assert_allclose(
        result.llf, np.log(densities(data["x"], values) @ result.stationary()["estimate"].to_numpy()).sum()
    )


def test_known_states_give_the_observed_chain():
    data = panel(THREE, effect=0.5)
    result = hidden("x ~ 1", data, k_states=3, known_states="y", transition="~ z").fit()
    chain = markov("y ~ lag(y) * z", data, initial="estimated").fit()
    emissions = sum(stats.norm.logpdf(x, x.mean(), x.std(ddof=0)).sum() for _, x in data.groupby("y")["x"])
    assert_allclose(result.llf, chain.llf + emissions)
    assert_array_equal(result.decode(), data["y"])


def test_censored_states_masks_and_forbidden_moves_match_enumeration():
    data = pd.DataFrame(
        {"id": 0, "t": range(5), "grade": [0, 1, 0, None, 2], "seen": [None, None, None, "alive", 2]}
    )
    emits = np.array([[0.8, 0.2, 0], [0.3, 0.7, 0], [0, 0, 1]])
    family = tm.families.Categorical(allowed=emits > 0)
    model = hidden(
        "grade ~ 1",
        data,
        k_states=3,
        family=family,
        absorbing=2,
        known_states="seen",
        censored={"alive": [0, 1]},
    )
    result = model.fix(
        {
            "transition": ILLNESS,
            "initial": [0.6, 0.3, 0.1],
            **{f"grade.prob[{c}]": emits[:, c] for c in range(3)},
        }
    )
    paths, probs = all_paths(
        [0.6, 0.3, 0.1], [ILLNESS] * 5, np.array([*emits.T[[0, 1, 0]], [1, 1, 0], [0, 0, 1]])
    )
    assert_allclose(result.llf, np.log(probs.sum()))
    assert_allclose(result.state_probs(), marginals(paths, probs), atol=1e-12)
    assert_allclose(result.emission_params()["estimate"], emits.T.ravel(), atol=1e-12)


@pytest.mark.parametrize("options", [{}, {"order": 2}, {"order": 0}, {"transition": "~ t + drug"}])
def test_absent_steps_equal_missing_responses(options):
    data = panel(np.array([[0.97, 0.03], [0.05, 0.95]]), 60, 50)
    kept = thinned(data).query("t < 15 or t > 33")
    result = hidden("x ~ 1", kept, step=1, **options).fit()
    assert_same_fit(result, hidden("x ~ 1", data.assign(x=kept["x"]), **options).fit())
    assert_array_equal(result.decode(), result.decode(data.assign(x=kept["x"]))[kept.index])


def test_a_gap_of_a_billion_steps_forgets_the_state():
    data = panel(THREE, 1, 10).assign(t=lambda d: d["t"] + 10**9 * (d["t"] > 4))
    logs = np.log(densities(data["x"]))
    expected = forward(NATURAL["initial"], THREE, logs[:5]) + forward(stationary_law(THREE), THREE, logs[5:])
    assert_allclose(hidden("x ~ 1", data, k_states=3, step=1).fix(NATURAL).llf, expected)


@pytest.mark.parametrize("matrix", [THREE, np.array([[0.9, 0.1, 0], [0, 0.9, 0.1], [0, 0, 1]])])
def test_an_outlier_a_thousand_sds_away_does_not_underflow(matrix):
    data = panel(THREE, 1, 900).assign(x=lambda d: d["x"].mask(d["t"] == 5, 2000.0) - 4 * (d["t"] > 400))
    model = hidden("x ~ 1", data, k_states=3, forbidden=np.argwhere(matrix == 0).tolist())
    result = model.fix({**NATURAL, "transition": matrix})
    logs = stats.norm.logpdf(data[["x"]].to_numpy(), NATURAL["x.mean"], NATURAL["x.sd"])
    assert_allclose(result.llf, forward(NATURAL["initial"], matrix, logs), rtol=1e-12)
    assert np.isfinite(model.score(result.params)).all()
    assert_allclose(result.state_probs().sum(axis=1), 1)
    assert result.decode()[5] == 2


def test_a_million_rows_do_not_underflow():
    x = np.random.default_rng(0).normal(2, 2, 10**6)
    law = np.array([0.5, 0.3, 0.2])
    result = tm.HMMPooled(x, k_states=3).fix(
        {"y.mean": NATURAL["x.mean"], "y.sd": NATURAL["x.sd"], "transition": [law] * 3, "initial": law}
    )
    assert_allclose(result.llf, np.log(densities(x) @ law).sum(), rtol=1e-11)


@pytest.mark.parametrize("matrix", [THREE, 1e-5 + (1 - 3e-5) * np.eye(3)])
def test_long_tracks_match_hmmlearn_whether_or_not_the_chain_forgets(matrix):
    rng = np.random.default_rng(0)
    data = pd.DataFrame({"id": np.repeat([0, 1, 2], [50_000, 7, 35_000]), "x": rng.normal(0.1, 1, 85_007)})
    values = {"x.mean": [0, 0.1, 0.2], "x.sd": 1, "transition": matrix, "initial": NATURAL["initial"]}
    result, peer = (
        hidden("x ~ 1", data, time=None, k_states=3).fix(values),
        GaussianHMM(3, implementation="scaling"),
    )
    peer.n_features, peer.means_, peer.covars_ = 1, np.array([[0], [0.1], [0.2]]), np.ones((3, 1))
    peer.startprob_, peer.transmat_ = np.array(values["initial"]), matrix
    llf, smoothed = peer.score_samples(data[["x"]], [50_000, 7, 35_000])
    problem = result.model._problem
    assert problem.windows.are_exact(problem.working(result.params.to_numpy())) == (matrix is THREE)
    assert_allclose(result.llf, llf, rtol=1e-12)
    assert_allclose(result.state_probs(), smoothed, atol=1e-10)
    assert_allclose(
        result.model.score(result.params), result.model.score_obs(result.params).sum(axis=0), atol=1e-7
    )


def test_one_long_track_reaches_the_maximum_of_the_uncut_likelihood():
    result = hidden("x ~ 1", panel(THREE, 100, 500), groups=None, time=None, k_states=3).fit()
    assert result.converged
    assert_allclose(result.llf, result.loglike(), rtol=1e-12)
    assert (np.abs(result.model.score_obs(result.params)[0] * result.bse).dropna() < 1e-3).all()
    assert sorted(result.initial_probs()["estimate"]) == [0, 0, 1]


def test_large_data_are_screened_on_a_sample_and_reach_the_same_maximum():
    model = hidden("x ~ 1", panel(THREE, 100, 600), k_states=3)
    result = model.fit()
    assert np.abs(model.score(result.params) * result.bse).max() < 1e-3
    assert_allclose(result.transition_matrix(), THREE, atol=0.02)


@pytest.mark.parametrize(("scale", "shift"), [(1e-6, 0), (1e9, 0), (1, 1e9)])
def test_units_and_offsets_change_nothing(scale, shift):
    data = panel(effect=0.5)
    plain = hidden("x ~ z", data, transition="~ z").fit()
    moved = hidden(
        "x ~ z", data.assign(x=data["x"] * scale + shift, z=data["z"] * scale + shift), transition="~ z"
    ).fit()
    assert moved.converged
    assert_allclose(moved.llf + len(data) * np.log(scale), plain.llf, atol=1e-3)
    assert_allclose(moved.tvalues.filter(like=":z"), plain.tvalues.filter(like=":z"), atol=1e-3)
    assert_allclose(moved.transition_probs(), plain.transition_probs(), atol=1e-4)


def test_states_are_sorted_whatever_the_start_but_never_by_fix():
    model = hidden("x ~ 1", panel(effect=0.5), transition="~ z")
    backwards = {"x.mean": [4, 0], "x.sd": 1}
    assert_same_fit(model.fit(backwards, n_starts=1), model.fit())
    assert model.fix(backwards).params["x.mean[0]:Intercept"] == pytest.approx(4)
    with pytest.raises(tm.FitError, match="change places"):
        model.fit_constrained("x.mean[0]:Intercept = 4")


def test_a_shared_sd_is_an_equality_constraint():
    data = panel()
    shared = hidden("x ~ 1", data, family=tm.families.Gaussian(shared="sd")).fit()
    free = hidden("x ~ 1", data).fit()
    assert "x.sd:Intercept" in shared.params
    assert_allclose(shared.llf, free.model.fit_constrained("x.sd[0]:Intercept = x.sd[1]:Intercept").llf)
    assert free.compare_lr_test(shared).df == 1


def test_track_specific_parameters_are_separate_fits():
    data = panel(TWO, 3, 150)
    joint = hidden(
        "x ~ C(id)",
        data,
        transition="~ C(id)",
        initial="stationary",
        family=tm.families.Gaussian(sd="~ C(id)"),
    ).fit()
    assert_allclose(
        joint.llf,
        sum(hidden("x ~ 1", track, initial="stationary").fit().llf for _, track in data.groupby("id")),
    )


def test_a_boundary_estimate_is_flagged_and_the_other_errors_stay_finite():
    result = hidden("x ~ 1", panel(TWO, 1, 300)).fit()
    assert result.converged
    assert np.isinf(result.params["initial[1]:Intercept"])
    assert result.bse.drop("initial[1]:Intercept").between(0.01, 1).all()
    assert sorted(result.initial_probs()["estimate"]) == [0, 1]
    assert "On the boundary" in str(result.summary())


def test_tied_values_never_give_a_collapsed_state():
    data = panel(TWO, 10, 20)
    data.loc[50:53, "x"] = 2.0
    result = hidden("x ~ 1", data).fit({"x.mean": [2, 2.1], "x.sd": [0.001, 3]})
    assert result.emission_params()["estimate"]["x.sd"].min() > 0.5
    with pytest.raises(ValueError, match="collapse"):
        hidden("x ~ 1", data.assign(x=data["x"] * data["y"])).fit()


def test_stopping_early_is_reported():
    with pytest.warns(ConvergenceWarning):
        result = hidden("x ~ 1", panel()).fit({"x.mean": [1.9, 2.0], "x.sd": 2}, n_starts=1, maxiter=1)
    assert not result.converged
    assert np.isfinite(result.params).all()
    assert "did not converge" in str(result.summary())


def test_pseudo_residuals_and_forecasts_come_from_the_predicted_mixture():
    data = panel(THREE, 2, 5)
    result = hidden("x ~ 1", data, k_states=3).fix(NATURAL)
    mean, sd = NATURAL["x.mean"], NATURAL["x.sd"]
    below = (result.state_probs(kind="predicted") * stats.norm.cdf(data[["x"]].to_numpy(), mean, sd)).sum(
        axis=1
    )
    assert_allclose(result.pseudo_residuals()["x"], stats.norm.ppf(below))
    row, law = (
        result.forecast(3, alpha=0.1).loc[(1, 3)],
        result.state_probs().iloc[-1] @ np.linalg.matrix_power(THREE, 3),
    )
    assert_allclose(row[[0, 1, 2, "x"]], [*law, law @ mean])
    assert_allclose(
        [law @ stats.norm.cdf(row[side], mean, sd) for side in ("x.lower", "x.upper")],
        [0.05, 0.95],
        atol=1e-8,
    )


def test_held_out_tracks_have_their_own_likelihood():
    data = panel(THREE, 3, 6)
    result = hidden("x ~ 1", data.query("id < 2"), k_states=3).fix(NATURAL)
    track = data.query("id == 2")
    assert_allclose(result.loglike(track), forward(NATURAL["initial"], THREE, np.log(densities(track["x"]))))


def test_arrays_give_the_formulas_fit():
    data = panel(effect=0.5)
    model = tm.HMMPooled(
        data["x"].to_numpy(), data["drug"].to_numpy(), data["z"].to_numpy(), groups=data["id"].to_numpy()
    )
    assert_same_fit(model.fit(), hidden("x ~ drug", data, transition="~ z").fit())


def with_narrow_state(rows):
    """Two states, with 12 of the rows made nearly equal in the middle of the first."""
    data = panel(TWO, 10, 100)
    data.loc[rows(data), "x"] = np.linspace(0.47, 0.53, 12)
    start = {"x.mean": [0, 0.5, 4], "x.sd": [1, 0.02, 1.25], "transition": [[0.8, 0.02, 0.18]] * 3}
    return hidden("x ~ 1", data, k_states=3).fit(start, n_starts=1)


def test_a_small_narrow_state_is_kept_only_if_it_is_more_than_chance():
    run = with_narrow_state(lambda data: data.index[40:52])
    assert_allclose(run.emission_params().loc[("x.sd", 1), "estimate"], 0.019, atol=0.003)
    with pytest.raises(ValueError, match="narrowed onto a few close values"):
        with_narrow_state(lambda data: data.query("y == 0").index[:600:50])
