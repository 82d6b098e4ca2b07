"""Plots draw the numbers of the tables."""

import sys

import numpy as np
import pandas as pd
import pytest
from matplotlib import pyplot
from matplotlib.colors import to_hex
from numpy.testing import assert_allclose

import transmod as tm
from tests.cases import BUILDERS, data_of, fitted
from tests.panels import ILLNESS, THREE, hidden, markov, panel


@pytest.mark.parametrize("name", BUILDERS)
def test_every_plot_draws_on_the_callers_axes(name):
    result = fitted(name)
    for plot in (method for method in dir(result) if method.startswith("plot_")):
        if plot != "plot_random_effects" or "random" in name:
            figure, ax = pyplot.subplots()
            assert getattr(result, plot)(ax=ax) is figure
            assert any(axes.has_data() for axes in figure.axes)
            pyplot.close(figure)


def test_the_heat_map_and_the_diagram_show_the_matrix():
    result = fitted("memoryless")
    matrix = result.transition_matrix().to_numpy()
    assert_allclose(result.plot_transition_matrix().axes[0].images[0].get_array(), matrix)
    assert {f"{prob:.2f}" for prob in matrix.ravel()} <= {
        text.get_text() for text in result.plot_diagram().axes[0].texts
    }


def test_curves_are_the_tables_at_each_value():
    result = fitted("binary")
    line = result.plot_transition_probs("z", [-1, 0, 2], at={"drug": 1}).axes[1].lines[0]
    assert_allclose(
        line.get_ydata(), [result.transition_matrix({"z": z, "drug": 1}).loc[1, 0] for z in (-1, 0, 2)]
    )


def test_observed_occupancy_counts_the_dead_who_left_the_data():
    data = panel(ILLNESS, 200, first=[0.5, 0.5, 0])
    figure = (
        markov("y ~ lag(y)", data[data.groupby("id")["y"].shift() != 2], absorbing=2).fit().plot_occupancy()
    )
    points = [line.get_ydata() for line in figure.axes[0].lines[1::2]]
    assert_allclose(np.transpose(points), pd.crosstab(data["t"], data["y"], normalize="index"))


def test_state_densities_add_up_to_one():
    x, total = fitted("hidden covariates").plot_densities().axes[0].lines[-1].get_data()
    assert total.sum() * (x[1] - x[0]) == pytest.approx(1, abs=0.01)


def test_autocorrelation_pairs_only_rows_of_one_group_one_step_apart():
    result = fitted("hidden")
    data = data_of(result).assign(r=lambda _: result.pseudo_residuals()["x"])
    data["r"] = (data["r"] - data["r"].mean()) / data["r"].std(ddof=0)
    pairs = data.merge(data.assign(t=data["t"] + 1), on=["id", "t"])
    assert_allclose(result.plot_acf().axes[0].lines[0].get_ydata()[0], (pairs["r_x"] * pairs["r_y"]).mean())


def test_a_state_has_one_colour_in_every_plot():
    result = fitted("hidden")
    figures = [
        result.plot_occupancy(),
        result.plot_decoded(),
        result.plot_sequences(),
        result.plot_stationary(),
    ]
    keys = [
        [to_hex(patch.get_facecolor()) for patch in figure.axes[0].get_legend().get_patches()]
        for figure in figures
    ]
    assert keys == [[to_hex(line.get_color()) for line in result.plot_densities().axes[0].lines[:2]]] * 4


def test_a_missing_matplotlib_is_explained(monkeypatch):
    result = markov("y ~ lag(y)", panel(THREE)).fit()
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "matplotlib", None)
        for plot in (result.plot_diagram, result.plot_diagnostics, result.plot_sequences):
            with pytest.raises(ImportError, match=r"transmod\[plot\]"):
                plot()


def test_a_segment_of_the_map_has_the_state_of_the_row_that_starts_it(tmp_path):
    data = panel(n_groups=30).assign(east=lambda d: 10.0 * d["id"] + d["t"], north=lambda d: d["t"] ** 2)
    data["x"] = data["z"] + 50 * data["t"].isin([1, 2, 6])
    data["north"] = data["north"].mask(data["t"] == 7)
    result = hidden("x ~ 1", data[data["t"] != 3].sample(frac=1, random_state=0)).fit()
    (axes,) = result.plot_decoded(2, x="east", y="north").axes
    (track,) = axes.collections
    assert_allclose(
        track.get_segments(),
        [[(20, 0), (21, 1)], [(21, 1), (22, 4)], [(24, 16), (25, 25)], [(25, 25), (26, 36)]],
    )
    low, high = (to_hex(patch.get_facecolor()) for patch in axes.get_legend().get_patches())
    assert [to_hex(colour) for colour in track.get_colors()] == [low, high, low, low]
    assert axes.get_aspect() == 1
    with pytest.raises(ValueError, match="both x= and y="):
        result.plot_decoded(x="east")
    result.save(tmp_path / "fit")
    with pytest.raises(ValueError, match=r"no column 'east'.*saved fit"):
        tm.load(tmp_path / "fit").plot_decoded(x="east", y="north")


def heights(lines):
    return np.transpose([line.get_ydata() for line in lines])


def test_each_arm_has_the_lines_and_points_of_its_own_groups():
    data = panel(THREE, 120, effect=1).assign(w=lambda d: 1 + d["id"] % 5)
    data["site"] = np.where(data["id"] % 3 == 0, "a", np.where(data["id"] < 100, "b", None))
    result = markov("y ~ lag(y) + drug", data, freq_weights="w").fit()
    matrices = np.array([result.transition_matrix({"drug": drug}) for drug in (0, 1)])
    figure, table = result.plot_occupancy(by="site"), result.observed_occupancy(by="site")
    for axes, (site, own) in zip(figure.axes, data.groupby("site"), strict=True):
        shares = pd.crosstab(own["t"], own["y"], own["w"], aggfunc="sum", normalize="index")
        first = own[own["t"] == 0]
        laws = [np.linalg.matrix_power(matrices, step)[first["drug"], first["y"]] for step in range(1, 8)]
        assert axes.get_title() == f"site = {site}"
        assert_allclose(heights(axes.lines[::2]), np.average(laws, axis=1, weights=first["w"]))
        assert_allclose(heights(axes.lines[1::2]), shares)
        assert_allclose(table.loc[site], shares)


def test_a_hidden_chains_arms_average_to_the_whole():
    result = fitted("hidden")
    arms = [heights(axes.lines[::2]) for axes in result.plot_occupancy(4, by="drug").axes]
    assert_allclose(arms[1].ravel(), result.occupancy(4, at={"drug": 1})["estimate"])
    assert_allclose(np.mean(arms, axis=0).ravel(), result.occupancy(4)["estimate"])


@pytest.mark.parametrize(
    "setting", [{"start": 1, "at": {"z": 0}}, {"path": {"z": [2, 0, -2]}}, {"at": {"z": 1, "drug": [0, 1]}}]
)
def test_a_supposed_population_has_lines_and_no_points(setting):
    result = fitted("binary")
    lines = [heights(axes.lines) for axes in result.plot_occupancy(3, **setting).axes]
    assert_allclose(np.ravel(lines), result.occupancy(3, **setting)["estimate"])


def test_stacked_areas_and_points_are_cumulative():
    data = panel(THREE)
    result = markov("y ~ lag(y)", data).fit()
    (axes,) = result.plot_occupancy(stacked=True).axes
    shares = pd.crosstab(data["t"], data["y"], normalize="index")
    assert_allclose(heights(axes.lines), shares.cumsum(axis=1)[[0, 1]])
    x, y = axes.collections[1].get_paths()[0].vertices.T
    law = shares.loc[0] @ result.transition_matrix().to_numpy()
    assert_allclose([y[x == 1].min(), y[x == 1].max()], [law[0], law[0] + law[1]])


def test_the_axis_is_time_only_if_all_groups_start_together():
    def axis(times, formula="y ~ lag(y)", **setting):
        (axes,) = markov(formula, data.assign(t=times)).fit().plot_occupancy(2, **setting).axes
        return axes.get_xlabel(), list(axes.lines[0].get_xdata())

    data, months = panel(), pd.date_range("2024-01-01", periods=8, freq="MS")
    assert axis(10 + 5 * data["t"]) == ("t", [15, 20])
    assert axis(10 + 5 * data["t"], "y ~ lags(y, 2)") == ("t", [20, 25])
    assert axis(months[data["t"]]) == axis(months.to_period()[data["t"]]) == ("t", list(months[1:3]))
    assert axis(10 + data["t"] + data["drug"]) == ("steps since the start", [1, 2])
    assert axis(10 + data["t"], "y ~ lag(y) + t", at={"t": 14}) == ("steps since the start", [1, 2])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"by": "z"}, "'z' varies within a group"),
        ({"by": "drugs"}, "Did you mean 'drug'"),
        ({"by": "id"}, "100 panels"),
        ({"by": "drug", "at": {"drug": 1}}, "cannot also set it"),
    ],
)
def test_panels_that_would_mislead_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        fitted("binary").plot_occupancy(**options)


@pytest.mark.parametrize(
    ("threshold", "notes"),
    [
        (0.01, []),
        (0.03, ["Not drawn: 1 move with probability under 0.03"]),
        (0.1, ["Not drawn: 2 moves with probability under 0.1"]),
    ],
)
def test_the_diagram_counts_the_moves_that_it_hides_but_not_the_impossible(threshold, notes):
    result = tm.MarkovLogit.from_counts([[78, 20, 2], [5, 65, 30], [0, 0, 50]], absorbing=2).fit()
    texts = [item.get_text() for item in result.plot_diagram(threshold=threshold).axes[0].texts]
    assert [item for item in texts if item.startswith("Not")] == notes


def test_the_extremes_of_many_groups_are_named():
    result = fitted("hidden random mean")
    effects = pd.DataFrame(result.random_effects).iloc[:, 0]
    highest, lowest = (item.get_text().split()[1:] for item in result.plot_random_effects().axes[0].texts)
    assert highest == [str(label) for label in effects.nlargest(5).index]
    assert lowest == [str(label) for label in effects.nsmallest(5).index[::-1]]


def test_profiles_of_known_states_are_the_means_and_shares_of_their_rows():
    data = data_of(fitted("hidden discrete")).assign(odd=lambda d: d["count"] % 2)
    families = {
        "step": "zero_inflated_gamma",
        "count": "poisson",
        "wins": "binomial",
        "odd": "bernoulli",
        "kind": "categorical",
        "angle": "von_mises",
    }
    formulas = [f"{name} ~ 1" for name in families]
    result = hidden(formulas, data, family=list(families.values()), known_states="y").fit()
    figure = result.plot_profiles()
    shown = {axes.get_title(): heights(axes.lines) for axes in figure.axes}
    bars = np.array(figure.axes[2].collections[1].get_segments())[0, :, 1]
    assert_allclose(bars, result.emission_params().loc[("wins.mean", 1), ["lower", "upper"]], rtol=1e-5)
    means = data.assign(wins=data["wins"] / 10).groupby("y")[["step", "count", "wins", "odd"]].mean()
    for name in means:
        assert_allclose(shown[name][0], means[name], rtol=1e-4)
    assert_allclose(shown["kind"], pd.crosstab(data["kind"], data["y"], normalize="columns"), rtol=1e-4)
    assert_allclose(
        shown["angle"][0], np.angle(np.exp(1j * data["angle"]).groupby(data["y"]).sum()), atol=1e-4
    )


def test_profiles_follow_at_and_give_each_column_a_panel():
    data = panel().assign(x2=lambda d: d["z"] - 3 * d["y"] + d["drug"])
    result = hidden("x + x2 ~ drug", data, family="multivariate_gaussian", known_states="y").fit()
    shown = [heights(axes.lines)[0] for axes in result.plot_profiles({"drug": 1}).axes]
    assert_allclose(shown, data[data["drug"] == 1].groupby("y")[["x", "x2"]].mean().T, atol=1e-4)
    with pytest.raises(ValueError, match="one value for each covariate"):
        result.plot_profiles({"drug": [0, 1]})
