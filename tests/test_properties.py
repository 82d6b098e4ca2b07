"""Properties that hold for any data."""

import contextlib
import warnings

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import transmod as tm
from tests.panels import THREE, TWO, hidden, markov, panel, thinned

seeds = st.integers(0, 10**6)
panels = st.builds(
    lambda matrix, size, seed: thinned(panel(matrix, size, 8, 0.5, seed=seed), 0.1, seed),
    st.sampled_from([TWO, THREE]),
    st.integers(25, 50),
    seeds,
)
builders = st.sampled_from(
    [
        lambda data, terms, **options: markov(f"y ~ lag(y) + {terms}", data, **options),
        lambda data, terms, **options: markov(
            f"y ~ lag(y) + {terms}", data, gaps="sum", initial="estimated", **options
        ),
        lambda data, terms, **options: hidden(f"x ~ {terms}", data, **options),
    ]
)


@given(panels, builders, seeds, st.sampled_from([1e-6, 1.0, 1e6]))
def test_row_order_labels_and_units_change_nothing(data, build, seed, scale):
    rng = np.random.default_rng(seed)
    other = data.assign(
        id=rng.permutation(100)[data["id"]],
        y=rng.permutation(3)[data["y"]],
        drug=data["drug"] * scale,
        t=3 * data["t"] + 1990,
    )
    assert_allclose(
        build(other.sample(frac=1, random_state=seed), "drug").fit().llf,
        build(data, "drug").fit().llf,
        atol=1e-6,
    )


@given(panels, builders, st.sampled_from(["nonrobust", "cluster"]))
def test_weights_equal_repetition(data, build, cov_type):
    data = data.assign(w=data["id"] % 3)
    repeated = pd.concat([data[data["w"] > copy].assign(id=data["id"] + 100 * copy) for copy in range(2)])
    weighted, plain = (
        build(data, "drug", freq_weights="w").fit(cov_type=cov_type),
        build(repeated, "drug").fit(cov_type=cov_type),
    )
    assert (weighted.nobs, weighted.n_groups) == (plain.nobs, plain.n_groups)
    assert_allclose(weighted.llf, plain.llf)
    assert_allclose(weighted.transition_probs(), plain.transition_probs(), atol=1e-4)


@given(panels, builders)
def test_probabilities_sum_to_one_and_a_nested_model_never_fits_better(data, build):
    result = build(data, "drug").fit()
    assert_allclose(result.transition_matrix(steps=2).sum(axis=1), 1)
    assert_allclose(
        (result.state_probs() if isinstance(result.model, tm.HMMPooled) else result.predict())
        .dropna()
        .sum(axis=1),
        1,
    )
    assert build(data, "1").fit().llf <= result.llf + 1e-7


TERMS = [
    "1",
    "0",
    "z",
    "C(z)",
    "lag(y)",
    "lags(y, 2)",
    "lag(y):z",
    "lag(z, 2)",
    "t",
    "C(t)",
    "first(y)",
    "group_mean(z)",
    "center(z)",
    "bs(z, df=3)",
    "np.log(z)",
    "I(z > 0)",
    "offset(z)",
    "(1 | id)",
    "id",
    "lag(x)",
]
CELLS = [
    st.integers(0, 1),
    st.integers(0, 2),
    st.sampled_from([0.5, -1.0, 2.0, np.nan]),
    st.sampled_from(["a", "b", None]),
    st.floats(-3, 3, width=16),
    st.booleans(),
]


@st.composite
def frames(draw):
    n_groups, n_steps = draw(st.integers(1, 5)), draw(st.integers(1, 7))
    columns = {
        name: draw(
            st.lists(draw(st.sampled_from(CELLS)), min_size=n_groups * n_steps, max_size=n_groups * n_steps)
        )
        for name in "yxz"
    }
    frame = pd.DataFrame(
        {"id": np.repeat(range(n_groups), n_steps), "t": np.tile(range(n_steps), n_groups), **columns}
    )
    return frame.drop(index=draw(st.sets(st.integers(0, len(frame) - 1), max_size=3)))


formulas = st.lists(st.sampled_from(TERMS), min_size=1, max_size=2).map(" + ".join)
OBSERVED = {
    "gaps": ["sum"],
    "family": ["ordinal"],
    "reference": ["stay"],
    "initial": ["estimated", "stationary"],
    "link": ["probit"],
    "absorbing": [1],
}
HIDDEN = {
    "family": ["poisson", "categorical", "bernoulli"],
    "order": [0, 2],
    "initial": ["stationary"],
    "k_states": [1, 3],
    "restart": [True],
    "absorbing": [1],
}


def options(choices):
    return st.lists(
        st.sampled_from([(name, value) for name, values in choices.items() for value in values]), max_size=2
    ).map(dict)


@contextlib.contextmanager
def only_our_errors():
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        try:
            yield
        except ValueError as error:
            info = pytest.ExceptionInfo.from_exception(error)
            if "transmod" not in info.traceback[-1].path.parts or "raise" not in str(
                info.traceback[-1].statement
            ):
                raise


def use(result):
    assert not np.isnan(result.llf)
    for name in (
        "summary",
        "predict",
        "pseudo_residuals",
        "transition_probs",
        "stationary",
        "wald_test_terms",
        "simulate",
        "initial_probs",
    ):
        with only_our_errors():
            getattr(result, name)()
    for name in ("occupancy", "forecast"):
        with only_our_errors():
            getattr(result, name)(2)


@settings(max_examples=150)
@given(frames(), formulas, options(OBSERVED))
def test_any_observed_model_fits_or_is_refused(frame, terms, chosen):
    with only_our_errors():
        use(markov(f"y ~ {terms}", frame, **chosen).fit(progress=False))


@settings(max_examples=100)
@given(frames(), formulas, st.booleans(), options(HIDDEN))
def test_any_hidden_model_fits_or_is_refused(frame, terms, on_emission, chosen):
    emission, transition = (terms, "1") if on_emission else ("1", terms)
    with only_our_errors():
        use(
            hidden(f"x ~ {emission}", frame, transition=f"~ {transition}", **chosen).fit(
                n_starts=2, progress=False
            )
        )
