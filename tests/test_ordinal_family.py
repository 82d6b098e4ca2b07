"""The ordinal family, against statsmodels and panels simulated without the library."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import special
from statsmodels.miscmodels.ordinal_model import OrderedModel

import transmod as tm
from tests.panels import differences, hidden, panel

LABELS = ["none", "mild", "moderate", "bad", "awful"]
CUTS = np.array([[0, 1.5, 2.5, 4], [-4, -3, -1.5, 0.5]])


def likert(cuts=CUTS, slope=0.0, n_groups=300):
    """With the rank ``r``, from a latent logistic variable and each state's cuts."""
    data = panel(np.array([[0.93, 0.07], [0.1, 0.9]]), n_groups, 12)
    latent = slope * data["z"].to_numpy() + np.random.default_rng(1).logistic(size=len(data))
    return data.assign(r=(latent[:, None] > cuts[data["y"]]).sum(axis=1))


def probabilities(cuts):
    return np.diff(special.expit(cuts), prepend=0, append=1)


@pytest.mark.parametrize("n_categories", [2, 4, 5])
def test_one_state_is_statsmodels_ordered_logit(n_categories):
    data = likert(slope=0.8, n_groups=50).assign(r=lambda x: x["r"].clip(upper=n_categories - 1))
    theirs = OrderedModel(data["r"], data[["z"]], distr="logit").fit(method="newton", disp=False)
    ours = hidden("r ~ z", data, family="ordinal", k_states=1).fit()
    assert len(ours.params) == len(theirs.params)
    assert_allclose(ours.llf, theirs.llf, atol=1e-6)
    assert_allclose(ours.params["r.location[0]:z"], theirs.params["z"], rtol=1e-4)
    assert_allclose(ours.bse["r.location[0]:z"], theirs.bse["z"], rtol=1e-4)
    assert_allclose(ours.predict(), theirs.predict(), atol=1e-5)
    table = ours.emission_params(at={"z": 1.0})["estimate"]
    assert_allclose(
        table.iloc[-n_categories:], theirs.model.predict(theirs.params, np.ones((1, 1)))[0], atol=1e-5
    )


def test_derivatives_with_cuts_on_both_sides_of_the_middle():
    data = likert(n_groups=20)
    data = data.assign(r=(data["r"] + data["drug"]).mask(data.index % 9 == 4))
    model = hidden("r ~ z", data, family=tm.families.Ordinal(gap="~ z"))
    point = np.random.default_rng(0).normal(0, 0.5, len(model.fit(n_starts=1).params))
    assert_allclose(model.score(point), differences(model.loglike, point), atol=1e-5)
    assert_allclose(model.hessian(point), differences(model.score, point), atol=1e-5)


def test_labels_keep_their_order_through_fitting_simulating_and_saving(tmp_path):
    data = likert()
    data["r"] = pd.Categorical.from_codes(data["r"], [*LABELS, "unused"], ordered=True)
    result = hidden("r ~ 1", data, family="ordinal").fit()
    names = [f"r.prob[{label}]" for label in LABELS]
    table = result.emission_params().loc[names]
    assert (np.abs(table["estimate"] - probabilities(CUTS).T.ravel()) < 3 * table["se"]).all()
    assert (table["se"] < 0.03).all()
    simulated = result.simulate(rng=0)["r"]
    assert simulated.dtype == pd.CategoricalDtype(LABELS, ordered=True)
    shares = simulated.value_counts(normalize=True)
    assert_allclose(shares[LABELS], data["r"].value_counts(normalize=True)[LABELS], atol=0.04)
    result.save(tmp_path / "fit")
    loaded = tm.load(tmp_path / "fit")
    assert list(loaded.predict(data)) == names
    assert_allclose(loaded.predict(data), result.predict())
    assert_allclose(loaded.emission_params().loc[names], table)


def test_numbers_are_sorted_unless_a_categorical_orders_them():
    data = likert(n_groups=20)
    for ordered, expected in ((False, range(5)), (True, range(4, -1, -1))):
        given = data.assign(r=pd.Categorical(data["r"], range(4, -1, -1), ordered=ordered))
        predicted = hidden("r ~ 1", given, family="ordinal", k_states=1).fit().predict()
        assert list(predicted) == [f"r.prob[{code}]" for code in expected]
        assert_allclose(predicted.iloc[0], data["r"].value_counts(normalize=True)[list(expected)], atol=1e-5)


def test_shared_gaps_leave_each_state_only_its_location():
    data = likert(np.array([CUTS[0], CUTS[0] - 4]))
    result = hidden("r ~ 1", data, family=tm.families.Ordinal(shared="gap")).fit()
    table = result.emission_params().iloc[:8]
    assert len(result.params.filter(like="gap")) == 3
    assert (np.abs(table["estimate"] - [-1.5, 2.5, 1.5, 1.5, 1, 1, 1.5, 1.5]) < 3 * table["se"]).all()


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_states_that_never_show_an_end_reach_the_categorical_maximum():
    data = likert(np.array([[0, 1.5, 3, np.inf], [-np.inf, -3, -1.5, 0.5]]))
    ordinal, nominal = (hidden("r ~ 1", data, family=name).fit() for name in ("ordinal", "categorical"))
    assert ordinal.converged
    assert_allclose(ordinal.llf, nominal.llf, atol=1e-4)
    expected = nominal.emission_params()[["estimate", "se"]]
    assert_allclose(ordinal.emission_params().loc[expected.index, ["estimate", "se"]], expected, atol=1e-4)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_state_that_never_shows_the_lower_half_converges():
    data = likert(np.array([[0, 1.5, 2.5, 4], [-np.inf, -np.inf, -1.5, 0.5]]), n_groups=60)
    ordinal, nominal = (
        hidden("r ~ 1", data, family=name, known_states="y").fit() for name in ("ordinal", "categorical")
    )
    assert ordinal.converged
    expected = nominal.emission_params()["estimate"]
    assert_allclose(ordinal.emission_params().loc[expected.index, "estimate"], expected, atol=1e-6)


@pytest.mark.parametrize(
    ("column", "message"),
    [
        (["low", "high"], "ordered=True"),
        (pd.Categorical(["low", "high"]), "ordered=True"),
        ([3, 3], "two categories"),
    ],
)
def test_labels_without_an_order_are_refused(column, message):
    with pytest.raises(ValueError, match=message):
        hidden("r ~ 1", pd.DataFrame({"id": 0, "t": [0, 1], "r": column}), family="ordinal")
