"""Families that a user writes from the documentation, against the built-in ones that they equal."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import transmod as tm
from tests.panels import TWO, hidden, markov, panel


class TwoNormals(tm.families.Family):
    multivariate = location = True
    parameters = {"m1": "identity", "s1": "log", "m2": "identity", "s2": "log"}
    driven = ("m1", "m2")

    def logpdf(self, y, m1, s1, m2, s2):
        return stats.norm.logpdf(y[0], m1, s1) + stats.norm.logpdf(y[1], m2, s2)

    def from_moments(self, mean, sd):
        return mean[0], sd[0], mean[1], sd[1]

    def cdf(self, y, m1, s1, m2, s2):
        return np.stack([stats.norm.cdf(y[0], m1, s1), stats.norm.cdf(y[1], m2, s2)])

    def sample(self, rng, m1, s1, m2, s2):
        return np.stack([rng.normal(m1, s1), rng.normal(m2, s2)])


class TwoCounts(tm.families.Family):
    multivariate = discrete = True
    parameters = {"m1": "log", "m2": "log"}
    driven = ("m1", "m2")

    def logpdf(self, y, m1, m2):
        return stats.poisson.logpmf(y[0], m1) + stats.poisson.logpmf(y[1], m2)

    def from_moments(self, mean, sd):
        return mean[0] + 0.1, mean[1] + 0.1

    def cdf(self, y, m1, m2):
        return np.stack([stats.poisson.cdf(y[0], m1), stats.poisson.cdf(y[1], m2)])

    def sample(self, rng, m1, m2):
        return np.stack([rng.poisson(m1), rng.poisson(m2)])


class Successes(tm.families.Family):
    discrete, trials = True, "n"
    parameters = {"mean": "logit"}

    def logpdf(self, y, mean):
        return stats.binom.logpmf(y[0], y[1], mean)

    def from_moments(self, mean, sd):
        return (mean,)

    def cdf(self, y, mean):
        return stats.binom.cdf(y[0], y[1], mean)

    def sample(self, rng, mean, trials):
        return rng.binomial(trials.astype(int), mean)


def data():
    frame, rng = panel(TWO, 60, 10), np.random.default_rng(1)
    y = frame["y"].to_numpy()
    return frame.assign(
        a=rng.poisson(2 + 6 * y), b=rng.poisson(40 + 15 * y), n=9, c=rng.binomial(9, 0.2 + 0.5 * y)
    )


@pytest.mark.parametrize(
    ("formula", "own", "formulas", "built_in"),
    [
        ("a + b ~ 1", TwoNormals, ["a ~ 1", "b ~ 1"], "gaussian"),
        ("a + b ~ 1", TwoCounts, ["a ~ 1", "b ~ 1"], "poisson"),
        ("c ~ 1", Successes, "c ~ 1", tm.families.Binomial("n")),
    ],
)
def test_a_users_family_gives_the_answers_of_the_one_that_it_equals(formula, own, formulas, built_in):
    ours, theirs = hidden(formula, data(), family=own).fit(), hidden(formulas, data(), family=built_in).fit()
    assert ours.llf == pytest.approx(theirs.llf, abs=1e-6)
    for method, arguments in [
        ("predict", ()),
        ("pseudo_residuals", ()),
        ("forecast", (2,)),
        ("state_densities", ()),
    ]:
        pd.testing.assert_frame_equal(
            *(getattr(fit, method)(*arguments) for fit in (ours, theirs)), atol=1e-4
        )
    names = list(ours.predict().columns)
    assert_allclose(ours.simulate(rng=1)[names].mean(), data()[names].mean(), rtol=0.15)


def test_a_row_with_only_some_columns_needs_a_family_that_allows_for_it():
    with pytest.raises(ValueError, match=r"Only some of a, b are missing in 60 rows.*takes_partial_rows"):
        hidden("a + b ~ 1", data().assign(b=lambda d: d["b"].where(d["t"] != 3)), family=TwoCounts)


def test_a_multivariate_family_must_drive_each_column():
    class Careless(TwoCounts):
        driven = ("m1",)

    with pytest.raises(ValueError, match="one parameter for each of the columns"):
        hidden("a + b ~ 1", data(), family=Careless)


def test_state_densities_are_the_weighted_laws():
    fit = hidden("a ~ 1", data(), family="poisson").fit()
    table, means = fit.state_densities(), fit.emission_params()["estimate"].to_numpy()
    shares = fit.state_probs().mean().to_numpy()
    assert_allclose(table, shares * stats.poisson.pmf(table.index.to_numpy()[:, None], means), atol=1e-9)


def test_a_bootstrap_keeps_a_users_subclass():
    class Mine(tm.MarkovLogit):
        def answer(self):
            return 42

    fit = Mine.from_formula("y ~ lag(y)", data(), groups="id", time="t").fit()
    assert fit.bootstrap(2, statistic=lambda again: again.model.answer()).params[0].tolist() == [42, 42]
    assert fit.llf == markov("y ~ lag(y)", data()).fit().llf
