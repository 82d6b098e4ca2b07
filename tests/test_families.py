"""One battery for every emission family."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

import transmod as tm
from tests.panels import TWO, differences, hidden
from transmod.families import BY_NAME


class Exponential(tm.families.Family):
    parameters = {"mean": "log"}

    def logpdf(self, y, mean):
        return -y / mean - np.log(mean)

    def cdf(self, y, mean):
        return -np.expm1(-np.maximum(y, 0) / mean)

    def sample(self, rng, mean):
        return rng.exponential(mean)

    def from_moments(self, mean, sd):
        return (mean,)


def gamma(mean, sd):
    return stats.gamma((mean / sd) ** 2, scale=sd**2 / mean)


def log_density(law, y):
    return law.logpmf(y) if hasattr(law, "logpmf") else law.logpdf(y)


def inflated(base, zero_prob, discrete):
    return lambda y: np.log(
        (1 - zero_prob) * np.exp(log_density(base, y)) * (discrete | (y > 0)) + zero_prob * (y == 0)
    )


def censored(law, lower, upper):
    return lambda y: np.select([y == lower, y == upper], [law.logcdf(y), law.logsf(y)], law.logpdf(y))


# Each family's parameters in two states, and its SciPy law or log density.
FAMILIES = {
    "gaussian": ({"mean": [0, 4], "sd": [1, 2]}, stats.norm),
    "censored_gaussian": (
        {"mean": [0, 4], "sd": [1, 2]},
        lambda mean, sd: censored(stats.norm(mean, sd), -1, 8),
    ),
    "student_t": (
        {"mean": [0, 6], "scale": [1, 2], "df": [4, 3]},
        lambda mean, scale, df: stats.t(df, mean, scale),
    ),
    "gamma": ({"mean": [1, 6], "sd": [0.8, 3]}, gamma),
    "lognormal": (
        {"meanlog": [0, 2], "sdlog": [0.5, 0.7]},
        lambda mean, sd: stats.lognorm(sd, scale=np.exp(mean)),
    ),
    "weibull": (
        {"scale": [1, 6], "shape": [1.2, 3]},
        lambda scale, shape: stats.weibull_min(shape, scale=scale),
    ),
    "beta": (
        {"mean": [0.2, 0.7], "precision": [8, 5]},
        lambda mean, size: stats.beta(mean * size, (1 - mean) * size),
    ),
    "poisson": ({"mean": [1, 7]}, stats.poisson),
    "negative_binomial": (
        {"mean": [2, 14], "size": [2, 5]},
        lambda mean, size: stats.nbinom(size, size / (size + mean)),
    ),
    "bernoulli": ({"mean": [0.05, 0.9]}, stats.bernoulli),
    "binomial": ({"mean": [0.2, 0.7]}, lambda mean: stats.binom(8, mean)),
    "von_mises": (
        {"mean": [-1, 2.5], "kappa": [4, 2]},
        lambda mean, kappa: stats.vonmises(kappa, mean).logpdf,
    ),
    "wrapped_cauchy": (
        {"mean": [-1, 2.5], "rho": [0.8, 0.6]},
        lambda mean, rho: lambda y: stats.wrapcauchy(rho).logpdf((y - mean) % (2 * np.pi)),
    ),
    "zero_inflated_gamma": (
        {"mean": [1, 6], "sd": [0.8, 3], "zero_prob": [0.2, 0.05]},
        lambda mean, sd, p: inflated(gamma(mean, sd), p, False),
    ),
    "zero_inflated_poisson": (
        {"mean": [2, 9], "zero_prob": [0.3, 0.1]},
        lambda mean, p: inflated(stats.poisson(mean), p, True),
    ),
    "categorical": (
        {"prob[0]": [0.8, 0.05], "prob[1]": [0.15, 0.15], "prob[2]": [0.05, 0.8]},
        lambda *probs: stats.rv_discrete(values=(range(3), probs)),
    ),
    "ordinal": (
        {"location": [-1.5, 4], "gap[1]": [1, 2.5]},
        lambda location, gap: stats.rv_discrete(
            values=(range(3), np.diff(special.expit(np.array([-np.inf, 0, gap, np.inf]) - location)))
        ),
    ),
    "multivariate_gaussian": (
        {
            "mean": [0, 3],
            "b.mean": [1, -1],
            "c.mean": [0, 0],
            "sd": [1, 2],
            "b.sd": [2, 1],
            "c.sd": [1, 1],
            "corr[a,b]": [0.5, -0.3],
            "corr[a,c]": [0.2, 0.4],
            "corr[b,c]": [-0.1, 0.3],
        },
        lambda *p: stats.multivariate_normal(
            p[:3], np.outer(p[3:6], p[3:6]) * [[1, p[6], p[7]], [p[6], 1, p[8]], [p[7], p[8], 1]]
        ),
    ),
    "multivariate_t": (
        {
            "mean": [0, 5],
            "b.mean": [1, -1],
            "c.mean": [0, 0],
            "scale": [1, 2],
            "b.scale": [2, 1],
            "c.scale": [1, 1],
            "corr[a,b]": [0.5, -0.3],
            "corr[a,c]": [0.2, 0.4],
            "corr[b,c]": [-0.1, 0.3],
            "a_b_c.df": [4, 6],
        },
        lambda *p: (
            stats.multivariate_t(
                p[:3], np.outer(p[3:6], p[3:6]) * [[1, p[6], p[7]], [p[6], 1, p[8]], [p[7], p[8], 1]], p[9]
            ).logpdf
        ),
    ),
    "custom": ({"mean": [1, 15]}, lambda mean: stats.expon(scale=mean)),
}
OBJECTS = {"custom": Exponential(), "censored_gaussian": tm.families.CensoredGaussian(-1, 8)}
CATEGORIES = ("categorical", "ordinal")


class Case:
    def __init__(self, name):
        parameters, self.law = FAMILIES[name]
        self.values = {
            key if "." in key or "corr" in key else f"a.{key}": value for key, value in parameters.items()
        }
        self.family = OBJECTS.get(name, name)
        self.columns = ["a", "b", "c"] if name.startswith("multivariate") else ["a"]
        seeds = (
            [0.2, 0.4, 0.6]
            if name in ("beta", "gamma", "lognormal", "weibull")
            else [0, 1, 1 + (name != "bernoulli")]
        )
        design = pd.DataFrame(
            {
                "id": np.repeat(range(60), 50),
                "t": np.tile(range(50), 60),
                "trials": 8,
                "z": np.cos(np.arange(3000)),
            }
        )
        self.truth = self.model(design.assign(**dict.fromkeys(self.columns, np.tile(seeds, 1000)))).fix(
            {**self.values, "transition": TWO}
        )
        self.data = self.truth.simulate(rng=0)

    def model(self, data, terms="1", **options):
        return hidden(f"{' + '.join(self.columns)} ~ {terms}", data, family=self.family, **options)


@pytest.fixture(params=FAMILIES, scope="module")
def case(request):
    return Case(request.param)


def test_the_battery_covers_every_family():
    assert set(FAMILIES) == {*BY_NAME, "custom"}


def test_density_matches_scipy(case):
    rows, first = (
        case.data.iloc[:200].assign(id=range(200)),
        {name: values[0] for name, values in case.values.items()},
    )
    law, y = case.law(*first.values()), rows[case.columns].to_numpy().squeeze()
    model = case.model(rows, k_states=1)
    if case.family in CATEGORIES:
        assert model._problem.responses[0].categories == [0, 1, 2]
    assert_allclose(
        model.fix(first).loglikeobs(), log_density(law, y) if hasattr(law, "cdf") else law(y), rtol=1e-9
    )


def test_derivatives_match_differences(case):
    rows = case.data.iloc[:300].copy()
    rows.loc[::9, "a"] = np.nan
    model = case.model(rows, "z")
    point = model.fix({**case.values, "transition": TWO}).params.to_numpy() + 0.05
    assert_allclose(model.score(point), differences(model.loglike, point), atol=1e-4, rtol=1e-5)
    assert_allclose(model.hessian(point), differences(model.score, point), atol=2e-3, rtol=1e-4)


def test_samples_follow_the_cdf_and_the_mean(case):
    residuals = case.truth.pseudo_residuals(case.data, rng=0)
    assert all(stats.kstest(residuals[name], "norm").pvalue > 0.005 for name in case.columns)
    predicted = case.truth.predict(case.data)
    observed = pd.get_dummies(case.data["a"]) if case.family in CATEGORIES else case.data[case.columns]
    errors = observed.to_numpy(float) - predicted.to_numpy()
    errors = np.sin(errors) if case.family in ("von_mises", "wrapped_cauchy") else errors
    assert (np.abs(errors.mean(axis=0)) < 4 * errors.std(axis=0) / np.sqrt(len(errors))).all()


def test_forecast_intervals_cover(case):
    forecast = case.truth.forecast(1, case.data.assign(id=np.arange(3000) // 5).query("t % 5 < 4"))
    if case.family in CATEGORIES:
        assert_allclose(forecast.filter(like="prob").sum(axis=1), 1)
        return
    covered = (
        case.data["a"].iloc[4::5].set_axis(forecast.index).between(forecast["a.lower"], forecast["a.upper"])
    )
    assert 0.92 < covered.mean() <= (1 if case.truth.model._problem.responses[0].family.discrete else 0.99)


def test_the_default_fit_recovers_the_truth(case):
    result = case.model(case.data).fit()
    table = result.emission_params()
    assert result.converged
    derived = [f"a.prob[{code}]" for code in range(3)] if case.family == "ordinal" else []
    assert list(table.index.unique("parameter")) == [*case.values, *derived]
    table = table.loc[list(case.values)]
    assert (np.abs(table["estimate"] - np.ravel(list(case.values.values()))) < 3.5 * table["se"]).all()
    assert result.plot_densities().axes


@pytest.mark.parametrize(
    ("family", "value", "remedy"),
    [
        ("gamma", 0, "zero_inflated_gamma"),
        ("poisson", 1.5, "whole numbers"),
        ("beta", 1, "between 0 and 1"),
        ("von_mises", 90, "radians"),
        ("bernoulli", 2, "categorical"),
        ("binomial", 9, "trials"),
        ("gaussian", np.inf, "infinite"),
    ],
)
def test_a_value_outside_the_support_names_the_row_and_the_remedy(family, value, remedy):
    data = pd.DataFrame({"id": "elk", "t": range(6), "trials": 8, "a": 0.5 if family == "beta" else 1.0})
    data.loc[4, "a"] = value
    with pytest.raises(ValueError, match=f"id 'elk', t 4.*{remedy}"):
        hidden("a ~ 1", data, family=family)
