"""Missed visits and censored states against an enumeration of what was not seen."""

import itertools

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special

from tests.panels import ILLNESS, THREE, TWO, assert_same_fit, markov, panel, stationary_law, thinned


def completions(track, allowed=lambda label: [label]):
    """Every sequence of 0 and 1 that agrees with a track, from time 0 to its last."""
    seen = dict(zip(track["t"], track["y"], strict=True))
    return itertools.product(
        *(allowed(seen[t]) if t in seen else (0, 1) for t in range(track["t"].max() + 1))
    )


def test_a_plain_chain_uses_matrix_powers():
    data = thinned(panel(THREE), 0.4)
    result = markov("y ~ lag(y)", data, gaps="sum").fit()
    matrix = result.transition_matrix().to_numpy()
    pairs = data.join(data.groupby("id").shift().add_suffix("0")).dropna()
    terms = [
        np.linalg.matrix_power(matrix, int(row.t - row.t0))[int(row.y0), row.y] for row in pairs.itertuples()
    ]
    assert_allclose(result.llf, np.log(terms).sum())
    assert result.nobs == len(pairs)
    assert "sums over" in str(result.summary())


def test_missing_outcomes_equal_absent_rows():
    data = panel(THREE)
    kept = thinned(data)
    blanked = data.assign(y=kept["y"], drug=kept["drug"])
    for gaps in ("drop", "sum"):
        assert_same_fit(
            markov("y ~ lag(y) + drug + t", blanked, gaps=gaps).fit(),
            markov("y ~ lag(y) + drug + t", kept, gaps=gaps).fit(),
        )


@pytest.mark.parametrize("initial", ["conditional", "estimated", "stationary"])
def test_a_second_order_chain_in_time_matches_enumeration(initial):
    data = thinned(panel(TWO, 40, 7), 0.3)
    if initial == "conditional":
        data = data[data.groupby("id")["t"].transform(lambda t: 1 in t.to_numpy())]
    result = markov("y ~ lag(y) + lag(y, 2) + drug + t", data, gaps="sum", initial=initial).fit()
    b, total = result.params.to_numpy(), 0.0
    for _, track in data.groupby("id"):
        drug = track["drug"].iloc[0]

        def move(older, last, state, t, drug=drug):
            return special.expit((2 * state - 1) * (b[:5] @ [1, last, older, drug, t]))

        first = np.ones(4) if initial == "conditional" else special.softmax([0, *b[5:]])
        if initial == "stationary":
            first = stationary_law(
                [[(j // 2 == i % 2) * move(i // 2, i % 2, j % 2, 0) for j in range(4)] for i in range(4)]
            )
        paths = [path for path in completions(track) if len(path) > 1] or [
            (track["y"].iloc[0], state) for state in (0, 1)
        ]
        total += np.log(
            sum(
                first[2 * y[0] + y[1]] * np.prod([move(*y[t - 2 : t + 1], t) for t in range(2, len(y))])
                for y in paths
            )
        )
    assert_allclose(result.llf, total)


def test_an_unknown_covariate_restarts_the_chain_and_is_counted():
    data = thinned(panel(effect=0.5))
    result = markov("y ~ lag(y) + z", data, gaps="sum").fit()
    assert_same_fit(result, markov("y ~ lag(y) + z", data).fit())
    assert "gaps a covariate is unknown" in str(result.summary())


def test_censored_labels_match_enumeration():
    data = panel(ILLNESS, 80, 6, first=[0.5, 0.5, 0])
    data["y"] = data["y"].mask((data["z"] > 0.7) & (data["y"] < 2) & (data["t"] > 0), 99)
    result = markov("y ~ lag(y)", data, absorbing=2, censored={99: [0, 1]}).fit()
    matrix = result.transition_matrix().to_numpy()
    likelihoods = [
        sum(
            matrix[y[:-1], y[1:]].prod()
            for y in completions(track, lambda label: (0, 1) if label == 99 else [label])
        )
        for _, track in data.groupby("id")
    ]
    assert result.model.states == [0, 1, 2]
    assert_allclose(result.loglikeobs(), np.log(likelihoods), atol=1e-12)


def test_a_prediction_after_a_gap_is_a_matrix_power():
    data = thinned(panel(THREE), 0.3)
    result = markov("y ~ lag(y)", data, gaps="sum").fit()
    after = data.join(data.groupby("id").shift().add_suffix("0")).query("t - t0 == 2")
    assert_allclose(result.predict().loc[after.index], result.transition_matrix(steps=2).loc[after["y0"]])


def test_with_every_second_visit_missed_the_chain_is_a_matrix_root():
    data = panel(TWO, 300, 9).query("t % 2 == 0")
    result = markov("y ~ lag(y)", data, step=1, gaps="sum").fit()
    assert_allclose(
        result.transition_matrix(steps=2), markov("y ~ lag(y)", data).fit().transition_matrix(), atol=1e-6
    )
