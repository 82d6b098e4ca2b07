"""The multivariate t family, against SciPy and panels simulated without the library."""

import numpy as np
from numpy.testing import assert_allclose
from scipy import stats

import transmod as tm
from tests.panels import differences, hidden, panel

SHAPE = np.array([[1, 1.2], [1.2, 4]])
VALUES = {"a.mean": 0, "b.mean": 100, "a.scale": 1, "b.scale": 2, "corr[a,b]": 0.6}


def heavy_tailed(n_groups):
    data = panel(n_groups=n_groups)
    noise = stats.multivariate_t([0, 100], SHAPE, df=3).rvs(len(data), random_state=0)
    return data.assign(a=noise[:, 0] + 5 * data["y"], b=noise[:, 1])


def test_a_partly_missing_row_has_the_marginal_density():
    data = heavy_tailed(5).assign(id=range(40), a=lambda x: x["a"].mask(x.index % 3 == 0))
    fixed = hidden("a + b ~ 1", data, family="multivariate_t", k_states=1).fix({**VALUES, "a_b.df": 3})
    joint = stats.multivariate_t([0, 100], SHAPE, df=3).logpdf(data[["a", "b"]].fillna(0))
    assert_allclose(
        fixed.loglikeobs(), np.where(data["a"].isna(), stats.t(3, 100, 2).logpdf(data["b"]), joint)
    )


def test_it_becomes_normal_as_df_grows():
    data = heavy_tailed(5).assign(id=range(40))
    fixed = hidden("a + b ~ 1", data, family="multivariate_t", k_states=1).fix({**VALUES, "a_b.df": 1e15})
    assert_allclose(fixed.loglikeobs(), stats.multivariate_normal([0, 100], SHAPE).logpdf(data[["a", "b"]]))


def test_derivatives_with_a_formula_for_every_parameter():
    family = tm.families.MultivariateT(scale="~ z", corr="~ z", df="~ z")
    model = hidden("a + b ~ z", heavy_tailed(15), family=family, k_states=1)
    point = model.fix({**VALUES, "a_b.df": 3}).params.to_numpy() + 0.1
    assert_allclose(model.score(point), differences(model.loglike, point), atol=1e-5)
    assert_allclose(model.hessian(point), differences(model.score, point), atol=1e-5)


def test_simulated_columns_share_their_outliers():
    model = hidden("a + b ~ 1", heavy_tailed(500), family="multivariate_t", k_states=1)
    rows = model.fix({**VALUES, "a_b.df": 3}).simulate(rng=0)[["a", "b"]].to_numpy() - [0, 100]
    squares = (rows @ np.linalg.inv(SHAPE) * rows).sum(axis=1)
    assert stats.kstest(squares / 2, stats.f(2, 3).cdf).pvalue > 0.005


def test_a_shared_shape_is_recovered_and_saved(tmp_path):
    data, family = heavy_tailed(300), tm.families.MultivariateT(shared=["scale", "corr", "df"])
    result = hidden("a + b ~ 1", data, family=family).fit()
    table = result.emission_params()
    assert len(result.params.filter(regex="scale|corr|df")) == 4
    assert (np.abs(table["estimate"] - [0, 5, *np.repeat([100, 1, 2, 0.6, 3], 2)]) < 3 * table["se"]).all()
    result.save(tmp_path / "fit")
    assert_allclose(tm.load(tmp_path / "fit").pseudo_residuals(data), result.pseudo_residuals())
