"""What a user of statsmodels and patsy types works as it does there, or is refused in our words."""

import inspect
import io
import pickle
import traceback
import tracemalloc
from functools import cache

import numpy as np
import pandas as pd
import patsy
import pytest
import statsmodels.formula.api as smf
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import stats
from statsmodels.discrete.discrete_model import Logit

import transmod as tm
from tests.panels import THREE, assert_same_fit, hidden, markov, panel, with_lag

SCORES = {"a": 0, "b": 1, "c": 4}


def data():
    frame = panel(effect=0.7).assign(
        arm=lambda d: np.array(list("abc"))[d["id"] % 3], site=lambda d: d["id"] % 9
    )
    return frame.assign(packs=frame["z"].abs().where(frame["drug"] == 1), u=np.cos(frame.index**2))


@cache
def pair():
    peer = smf.logit("y ~ C(lag1) + arm + z", with_lag(data())).fit(disp=False)
    return markov("y ~ lag(y) + arm + z", data()).fit(method="newton", maxiter=None, disp=0), peer


def test_the_null_model_and_the_degrees_of_freedom():
    fit, peer = pair()
    for name in ("llnull", "llr", "llr_pvalue", "prsquared", "df_model", "df_resid", "aic", "bic"):
        assert_allclose(getattr(fit, name), getattr(peer, name), rtol=1e-5, err_msg=name)
    assert_allclose(fit.pred_table(), peer.pred_table())
    assert_allclose(fit.resid_response.dropna(), peer.resid_response, atol=1e-7)
    three = panel(THREE)
    fit, peer = (
        markov("y ~ lag(y) + z", three).fit(),
        smf.mnlogit("y ~ C(lag1) + z", with_lag(three)).fit(disp=False),
    )
    assert_allclose(
        [fit.df_model, fit.model.df_model, fit.llnull], [peer.df_model, peer.df_model, peer.llnull]
    )
    full, null = hidden("x ~ drug", data(), transition="~ z").fit(), hidden("x ~ 1", data()).fit()
    assert_allclose([full.llr, full.llr_pvalue, full.df_model], full.compare_lr_test(null), rtol=1e-5)


def test_pairwise_and_combined_tests():
    fit, peer = pair()
    ours, theirs = (result.t_test_pairwise("arm").result_frame for result in (fit, peer))
    pd.testing.assert_frame_equal(ours, theirs, atol=1e-6)
    options = {"extra_constraints": [("mine", "z = 0.5")], "combine_terms": ["r"], "scalar": True}
    ours = fit.wald_test_terms(**options).table
    assert_allclose(
        ours.loc["mine", "statistic"], peer.wald_test("z = 0.5", scalar=True).statistic, rtol=1e-5
    )
    with_r = np.eye(len(peer.params))[peer.params.index.str.contains("r")]  # The intercept, and the arms.
    assert_allclose(ours.loc["r", "statistic"], peer.wald_test(with_r, scalar=True).statistic, rtol=1e-5)
    assert_allclose(fit.t_test("lag(y)[T.1] = 0").pvalue, peer.pvalues.iloc[1], rtol=1e-4)
    assert_allclose(
        fit.model.fit(use_t=True).pvalues, 2 * stats.t.sf(peer.tvalues.abs(), peer.df_resid), rtol=1e-4
    )


@pytest.mark.parametrize("at", ["overall", "mean", "median", "zero"])
def test_marginal_effects_at_the_observed_lag(at):
    fit, peer = pair()
    ours = fit.get_margeff(at=at).xs(("observed", 1), level=["from", "to"]).loc[["lag(y, 1)[1]", "z"]]
    dummy = at in ("overall", "mean")  # Elsewhere statsmodels has no discrete change to compare with.
    theirs = peer.get_margeff(at=at, dummy=dummy).summary_frame().loc[["C(lag1)[T.1]", "z"]]
    if not dummy:
        ours, theirs = ours.iloc[1:], theirs.iloc[1:]
    assert_allclose(ours["estimate"], theirs["dy/dx"], rtol=1e-4)
    assert_allclose(ours["se"], theirs["Std. Err."], rtol=1e-3)


def test_the_marginal_effect_of_a_step_is_its_height():
    frame = data().assign(age=lambda d: 40 + d["id"] % 20, old=lambda d: 1 * (d["age"] >= 50))
    ours = markov("y ~ lag(y) + age + I(age >= 50)", frame).fit().get_margeff()
    theirs = markov("y ~ lag(y) + age + old", frame).fit().get_margeff(dummy=True)
    assert_allclose(ours.loc["I(age >= 50)[True]"], theirs.loc["old[1]"], atol=1e-6)
    assert_allclose(ours.loc["age"], theirs.loc["age"], atol=1e-4)


def test_subsets_and_clusters_by_value():
    frame = data()
    model = markov("y ~ lag(y) + z", frame, subset=frame["id"] < 60)
    assert_same_fit(
        model.fit(cov_type="cluster", cov_kwds={"groups": frame["site"]}),
        markov("y ~ lag(y) + z", frame.query("id < 60")).fit(cov_kwds={"groups": "site"}),
    )


def test_a_summary_takes_names_and_additions():
    fit = pair()[0]
    first, second = fit.summary(xname=list("pqrst"), yname="Wheezing"), fit.summary2(float_format="%.1f")
    first.add_extra_txt(["<A note>"])
    second.add_title("Mine"), second.add_text("More"), second.add_dict({"key": 0.123456})
    assert all(text in first.as_html() for text in (">q<", "Wheezing", "&lt;A note&gt;", "1 (t, inferred)"))
    assert all(text in second.as_text() for text in ("Mine", "More", "0.1235", f" {fit.params['z']:.1f} "))


def test_fix_names_what_it_was_not_given():
    with pytest.warns(UserWarning, match=r"not given 1 parameters.* z = 0"):
        markov("y ~ lag(y) + z", data()).fix({"Intercept": -1, "lag(y)[T.1]": 2})


def _arguments(fit):
    one = np.eye(len(fit.params))[1:2]
    return {
        "params": fit.params,
        "r_matrix": one,
        "constraints": (one, [0.3]),
        "crit": "aic",
        "term_name": "arm",
        "fname": io.BytesIO(pickle.dumps(fit)),
        "etext": ["text"],
        "string": "text",
        "df": pd.DataFrame({"a": [1.0]}),
        "array": np.eye(2),
        "d": {"a": 1},
        "formula": fit.model.formula,
        "data": data(),
    }


@pytest.mark.parametrize(
    "build", [lambda: markov("y ~ lag(y) + arm", data()), lambda: hidden("x ~ 1", data(), transition="~ arm")]
)
def test_every_public_name_of_logit_works_or_is_refused(build):
    peer, saved = pair()[1], pickle.dumps(build().fit())
    for part in (
        lambda fit: fit,
        lambda fit: fit.model,
        lambda fit: fit.summary(),
        lambda fit: fit.summary2(),
    ):
        for name in (name for name in dir(part(peer)) if not name.startswith("_")):
            fit = pickle.loads(saved)
            try:
                found = getattr(part(fit), name)
                if inspect.isroutine(found):
                    needed = [
                        key
                        for key, item in inspect.signature(found).parameters.items()
                        if item.default is item.empty and item.kind is item.POSITIONAL_OR_KEYWORD
                    ]
                    found(*(_arguments(fit)[key] for key in needed))
            except ValueError as error:
                assert "transmod" in traceback.extract_tb(error.__traceback__)[-1].filename, name
                assert len(str(error)) > 30, name


TERMS = [
    "z",
    "np.log(z)",
    "I(z ** 2)",
    "C(arm, Sum)",
    "C(arm, Treatment('b'))",
    "arm.map(SCORES).astype(float)",
    "np.where(drug == 1, packs, 0)",
    "packs.fillna(packs.mean())",
    "I(packs > 0.5)",
    "packs",
    "I(u > u.median())",
    "I(u - u.mean())",
    "u.groupby(id).transform('first')",
    "u.rank()",
    "u.shift().fillna(0)",
    "C(pd.qcut(u, 3, labels=False))",
    "stats.zscore(u)",
    "u.clip(upper=u.quantile(0.9))",
    "standardize(u)",
    "cr(u, df=3, constraints='center')",
    "drug:z",
]


@settings(max_examples=80)
@given(st.lists(st.sampled_from(TERMS), min_size=1, max_size=3, unique=True), st.integers(0, 9))
def test_generated_formulas_give_the_fit_of_logit(terms, seed):
    frame, right = data().sample(frac=0.9, random_state=seed), " + ".join(terms)
    frame["lag1"] = frame.merge(with_lag(frame), how="left")["lag1"].to_numpy()
    if "cr(" in right:  # Its knots come from the used rows, which statsmodels must then be given.
        right = right.replace("df=3", "knots=[-0.5, 0.2], lower_bound=-1, upper_bound=1")
    with np.errstate(invalid="ignore"):
        y, exog = patsy.dmatrices(f"y ~ lag1 + {right}", frame, return_type="dataframe")
    independent = np.abs(np.diagonal(np.linalg.qr(exog, mode="r"))) > 1e-8
    peer = Logit(y["y"].to_numpy(), exog.to_numpy()[:, independent]).fit(disp=False)
    fit = markov(f"y ~ lag(y) + {right}", frame).fit()
    assert (fit.nobs, fit.k_params) == (peer.nobs, independent.sum())
    assert_allclose(fit.llf, peer.llf)
    assert_allclose(fit.predict().loc[y.index, 1], peer.predict(), atol=1e-6)


@pytest.mark.parametrize(
    "term",
    [
        "I(z > z.median())",
        "z.clip(upper=z.quantile(0.99))",
        "I(z / z.max())",
        "z.fillna(z.mean())",
        "pd.qcut(z, 2)",
    ],
)
def test_a_term_that_reads_other_rows_is_always_noticed(term):
    for seed in range(15):
        fit = markov(f"y ~ lag(y) + {term}", panel(n_groups=30, seed=seed)).fit()
        with pytest.raises(tm.NoAnswerError, match="whole column"):
            fit.transition_probs(contrast={"z": [-2, 2]})


def test_arrays_score_arrays():
    frame = data()
    x, z, ids = (frame[name].to_numpy() for name in ("x", "z", "id"))
    fit = tm.HMMPooled(x, exog_transition=z, groups=ids).fit()
    given = {"endog": x[:80], "exog_transition": z[:80], "groups": ids[:80]}
    assert_allclose(fit.loglike(given), fit.loglikeobs().iloc[:10].sum())
    assert_allclose(fit.loglike((x[:8], None, z[:8])), fit.loglikeobs().iloc[0])
    chain = tm.MarkovLogit(frame["y"].to_numpy(), groups=ids).fit()
    assert_allclose(chain.loglike(frame["y"].to_numpy()), chain.llf)
    with pytest.raises(ValueError, match="same groups"):
        chain.loglike(1 - frame["y"].to_numpy())
    with pytest.raises(ValueError, match="exog_transition with 1 columns"):
        fit.loglike(x)


def test_new_data_without_an_outcome_have_no_score():
    fit = pair()[0]
    with pytest.raises(ValueError, match="no column 'y'"):
        fit.loglike(data().drop(columns="y"))
    with pytest.raises(tm.NoAnswerError, match="800 missing outcome"):
        fit.loglike(data().assign(y=np.nan))


def test_simulated_intervals_do_not_store_their_draws():
    fit = markov("y ~ lag(y) + z", panel(n_groups=500, effect=1)).fit()
    tracemalloc.start()
    table = fit.get_prediction(method="simulation")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 150 * 8 * len(table)
    assert_allclose(table, fit.get_prediction(), atol=0.015)
