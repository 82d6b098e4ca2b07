"""Likelihood-ratio and Wald tests against contingency tables and fits made by hand."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose
from scipy import stats

import transmod as tm
from tests.panels import ILLNESS, THREE, TWO, hidden, markov, panel, thinned, with_lag


def g_test(rows, given, factor):
    """The test that ``y`` is independent of a factor within strata, with df from the margins that occur."""
    tables = [pd.crosstab(stratum[factor], stratum["y"]) for _, stratum in rows.groupby(given)]
    tests = [stats.chi2_contingency(table, correction=False, lambda_="log-likelihood") for table in tables]
    return sum(test.statistic for test in tests), sum(test.dof for test in tests)


def test_orders_are_compared_on_common_rows(wheeze):
    first, second = (markov(f"y ~ lags(y, {order})", wheeze).fit() for order in (1, 2))
    statistic, pvalue, df = test = second.compare_lr_test(first)
    assert_allclose(
        [statistic, df], g_test(with_lag(wheeze).merge(with_lag(wheeze, steps=2)), "lag1", "lag2")
    )
    assert_allclose(pvalue, stats.chi2.sf(statistic, 2))
    assert (round(statistic, 2), test.method, test.nobs) == (24.16, "asymptotic", 1074)
    assert "24.16" in repr(test)
    assert "24.16" in test._repr_html_()
    table = first.test_order(2)
    assert list(table.index) == [0, 1, 2]
    assert_allclose(table.loc[2, ["lr", "df", "pvalue"]].astype(float), [statistic, df, pvalue])
    assert_allclose(
        table.loc[2, "wald"], second.wald_test("lag(y, 2)[T.1], lag(y, 1)[T.1]:lag(y, 2)[T.1]").statistic
    )


@pytest.mark.parametrize("options", [{"absorbing": 2}, {}, {"absorbing": 2, "reference": "stay"}])
def test_degrees_of_freedom_leave_out_what_cannot_occur(options):
    data = panel(ILLNESS, 300, first=[0.5, 0.5, 0])
    row = markov("y ~ lag(y)", data, **options).fit().test_order(2, method="asymptotic").loc[2]
    assert_allclose(
        [row["lr"], row["df"]],
        g_test(with_lag(data).merge(with_lag(data, steps=2)), "lag1", "lag2"),
        atol=1e-6,
    )


def test_higher_orders_cross_the_new_lag_with_the_terms_of_the_last(wheeze):
    result = markov("y ~ lag(y) * smoke", wheeze).fit()
    assert_allclose(result.test_order(3).loc[3, "llf"], markov("y ~ lags(y, 3) * smoke", wheeze).fit().llf)
    assert_allclose(
        result.test_order(2, saturated=False).loc[2, "llf"],
        markov("y ~ lag(y) * smoke + lag(y, 2)", wheeze).fit().llf,
    )
    assert_allclose(result.test_order(2).loc[0, "llf"], markov("y ~ smoke", wheeze, hold_back=2).fit().llf)


@pytest.mark.parametrize("formula", ["y ~ lag(y)", "y ~ lag(y) * C(t)", "y ~ 0 + lag(y)"])
def test_homogeneity_is_the_test_of_anderson_and_goodman(formula):
    data = thinned(panel(THREE, 400))
    test = markov(formula, data).fit().test_homogeneity()
    assert_allclose([test.statistic, test.df], g_test(with_lag(data), "lag1", "t"))


def test_homogeneity_of_one_long_sequence_uses_stretches_of_time():
    changing = pd.concat([panel(TWO, 1, 500), panel(TWO[::-1], 1, 500)], ignore_index=True)[["y"]]
    test = tm.MarkovLogit.from_formula("y ~ lag(y)", changing).fit().test_homogeneity()
    assert test.df == 18
    assert test.pvalue < 1e-10


def test_under_cluster_errors_only_wald_tests_are_given(wheeze):
    robust = markov("y ~ lag(y) + smoke", wheeze).fit(cov_type="cluster")
    for test in (robust.lr_test_terms, lambda: robust.compare_lr_test(markov("y ~ lag(y)", wheeze).fit())):
        with pytest.raises(ValueError, match="cluster"):
            test()
    table = robust.test_order(1)
    assert np.isnan(table.loc[1, "lr"])
    assert_allclose(table.loc[1, "wald"], robust.tvalues.iloc[1] ** 2)
    assert robust.test_homogeneity().method == "Wald"


def test_a_term_is_tested_over_all_its_equations():
    data = panel(THREE, effect=0.5)
    result = markov("y ~ lag(y) + z", data).fit()
    full, without = (
        smf.mnlogit(formula, with_lag(data)).fit(disp=False) for formula in ("y ~ C(lag1) + z", "y ~ C(lag1)")
    )
    assert_allclose(result.lr_test_terms().loc["z", "statistic"], 2 * (full.llf - without.llf))
    assert_allclose(
        result.wald_test_terms().loc["z", "statistic"], result.wald_test("to[1]:z, to[2]:z").statistic
    )
    assert list(result.wald_test_terms()["df_constraint"]) == [2, 4, 2]


def test_a_missing_covariate_narrows_both_fits():
    data = panel(effect=0.5)
    data.loc[::7, "z"] = np.nan
    rows = with_lag(data).dropna()
    expected = 2 * (
        smf.logit("y ~ lag1 + z", rows).fit(disp=False).llf - smf.logit("y ~ lag1", rows).fit(disp=False).llf
    )
    small, large, other = (
        markov(formula, data).fit() for formula in ("y ~ lag(y)", "y ~ lag(y) + z", "y ~ lag(y) + drug")
    )
    assert_allclose(large.compare_lr_test(small).statistic, expected)
    table = tm.compare(small, large, other, names=["a", "b", "c"])
    assert list(table["nobs"]) == [len(rows)] * 3
    assert_allclose(table["lr"], [np.nan, expected, np.nan])


def test_nesting_is_judged_by_what_the_models_span(wheeze):
    linear, free = markov("y ~ lag(y) + t", wheeze).fit(), markov("y ~ 0 + C(t) + lag(y)", wheeze).fit()
    assert free.compare_lr_test(linear).df == 1
    assert linear.compare_lr_test(linear.model.fit_constrained("t = 0.1")).df == 1


def test_fits_that_cannot_be_compared_are_refused_with_the_reason():
    data = panel(THREE, effect=0.5)
    full = markov("y ~ lag(y) + z", data).fit()
    others = {
        "not nested": [
            markov("y ~ lag(y) + drug", data),
            markov("y ~ lag(y) * z", data),
            markov("y ~ lag(y)", data, family="ordinal"),
        ],
        "different data": [
            markov("y ~ lag(y)", panel(THREE, seed=1)),
            markov("y ~ lag(y)", data, initial="estimated"),
            markov("y ~ lag(y)", data.assign(w=2), freq_weights="w"),
        ],
        "different outcomes": [markov("drug ~ 1", data), hidden("x ~ 1", data)],
    }
    for reason, models in others.items():
        for model in models:
            with pytest.raises(ValueError, match=reason):
                full.compare_lr_test(model.fit())
    with pytest.raises(ValueError, match="test_states"):
        hidden("x ~ 1", data, k_states=3).fit().compare_lr_test(hidden("x ~ 1", data).fit())


def test_a_sparse_table_gets_its_permutation_p_value():
    sticky = 0.9 * np.eye(5) + 0.02
    data = panel(sticky, 40, 12)
    row = markov("y ~ lag(y)", data).fit().test_order(2, n_sim=4000).loc[2]
    rows, rng = with_lag(data).merge(with_lag(data, steps=2)), np.random.default_rng(0)
    older, last, now = (rows[name].to_numpy() for name in ("lag2", "lag1", "y"))

    def statistic(outcomes):
        counts = np.bincount(25 * older + 5 * last + outcomes)
        return (counts * np.log(np.maximum(counts, 1))).sum()

    def permuted():
        shuffled = now.copy()
        shuffled[np.argsort(last, kind="stable")] = now[np.lexsort((rng.random(len(now)), last))]
        return statistic(shuffled)

    assert row["method"] == "simulated"
    assert row["pvalue"] == pytest.approx(
        np.mean([permuted() >= statistic(now) - 1e-9 for _ in range(4000)]), abs=0.035
    )


@pytest.mark.parametrize(
    "build",
    [
        lambda terms, data: markov(f"y ~ lag(y) + z + {terms}", data),
        lambda terms, data: markov(f"y ~ lag(y) + {terms}", thinned(data), gaps="sum"),
        lambda terms, data: hidden("x ~ 1", data, transition=f"~ {terms}"),
    ],
)
def test_simulated_p_values_agree_with_the_chi_squared_law_where_it_holds(build):
    data = panel(n_groups=120)
    full, restricted = build("drug", data).fit(), build("1", data).fit()
    simulated = full.compare_lr_test(restricted, method="simulated", n_sim=150, rng=1)
    assert simulated.method == "simulated"
    assert simulated.pvalue == pytest.approx(full.compare_lr_test(restricted).pvalue, abs=0.12)


def test_the_number_of_hidden_states():
    table = hidden("x ~ 1", panel(n_groups=30)).fit().test_states(3, n_sim=9, rng=0)
    assert table["bic"].idxmin() == 2
    assert table.loc[2, "pvalue"] == 0.1
    assert (table["icl"] >= table["bic"]).all()
    assert (table["cv_llf"] < table["llf"]).all()
    assert table.loc[2, "cv_llf"] > table.loc[1, "cv_llf"] + 10


def test_hidden_order_and_homogeneity_find_what_is_there():
    data = panel(n_steps=12)
    result = hidden("x ~ 1", data).fit()
    table = result.test_order(2)
    assert table.loc[1, "pvalue"] < 1e-10 < 0.01 < table.loc[2, "pvalue"]
    assert table.loc[2, "df"] == 2
    changed = pd.concat([data, panel(TWO[::-1], n_steps=12).assign(t=lambda d: d["t"] + 12)])
    assert (
        hidden("x ~ 1", changed).fit().test_homogeneity().pvalue
        < 1e-10
        < 0.01
        < result.test_homogeneity().pvalue
    )


def test_compared_hidden_fits_share_their_restarts():
    data = panel(effect=0.7)
    data.loc[(data["t"] == 4) & (data["id"] < 30), "z"] = np.nan
    split = data.assign(id=data["id"] + 1000 * ((data["t"] >= 4) & (data["id"] < 30)), z=data["z"].fillna(0))
    expected = 2 * (hidden("x ~ 1", split, transition="~ z").fit().llf - hidden("x ~ 1", split).fit().llf)
    full = hidden("x ~ 1", data, transition="~ z", restart=True).fit()
    assert_allclose(full.compare_lr_test(hidden("x ~ 1", data).fit()).statistic, expected, atol=1e-6)


def test_a_narrow_terminal_hides_no_column(wheeze):
    table = markov("y ~ lag(y)", wheeze).fit().test_order(2)
    with pd.option_context("display.max_columns", 4):
        assert repr(table).splitlines()[0].split() == list(table.columns)


def test_a_table_of_evenly_small_counts_is_simulated():
    result = markov("y ~ lag(y)", panel(np.full((3, 3), 1 / 3), 30, 4)).fit()
    counts = result.transition_counts(by_time=True).sum(axis=1).unstack(0)
    assert (counts.to_numpy()[..., None] * result.transition_matrix().to_numpy()[:, None]).min() > 1
    assert result.test_homogeneity().method == "simulated"
