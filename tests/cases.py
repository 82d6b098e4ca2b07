"""One model of each kind, for the tests that every model must pass."""

from functools import cache

import numpy as np
import pandas as pd

import transmod as tm
from tests.panels import ILLNESS, THREE, TWO, hidden, markov, panel, thinned


def _two(**options):
    return panel(TWO, **{"effect": 0.5, **options})


def _three(**options):
    return panel(THREE, **{"n_groups": 150, "effect": 0.5, **options})


def _illness():
    data = panel(ILLNESS, 200, effect=0.5, first=[0.6, 0.4, 0])
    return data.assign(y=data["y"].map({0: "well", 1: "ill", 2: "dead"}))


def _censored():
    data = _illness()
    return data.assign(y=data["y"].mask((data["z"] > 1) & (data["y"] != "dead") & (data["t"] > 0), "alive"))


def _responses():
    data, rng = _two(n_steps=12), np.random.default_rng(1)
    state = data["y"].to_numpy()
    return data.assign(
        step=rng.gamma(3, 1 + 3 * state) * (rng.random(len(state)) > 0.05),
        angle=np.where(rng.random(len(state)) < 0.05, np.nan, rng.vonmises(2.0 * state, 1 + state)),
        count=rng.poisson(1 + 6 * state),
        trials=10,
        wins=rng.binomial(10, 0.2 + 0.5 * state),
        kind=np.array(["a", "b", "c"])[
            np.where(rng.random(len(state)) < 0.7, 2 * state, rng.integers(0, 3, len(state)))
        ],
        x2=np.where(rng.random(len(state)) < 0.1, np.nan, 0.5 * data["x"] + rng.normal(size=len(state))),
    )


ILL = {"absorbing": "dead", "states": ["well", "ill", "dead"]}

BUILDERS = {
    "binary": lambda: markov("y ~ lag(y) * drug + z", thinned(_two())),
    "probit": lambda: markov("y ~ lag(y) + drug", _two(), link="probit"),
    "memoryless": lambda: markov("y ~ drug + z", _three()),
    "absorbing": lambda: markov("y ~ lag(y) + drug + z", _illness(), **ILL),
    "stay": lambda: markov("y ~ 0 + lag(y) + lag(y):drug", _illness(), reference="stay", **ILL),
    "ordinal": lambda: markov("y ~ lag(y) + drug + z", _three(), family="ordinal", nonproportional="drug"),
    "ordinal absorbing": lambda: markov(
        "y ~ lag(y) + drug", _illness(), family="ordinal", link="cloglog", **ILL
    ),
    "second order": lambda: markov("y ~ lags(y, 2) + drug + lag(z)", _two()),
    "summed gaps": lambda: markov("y ~ lag(y) + lag(y, 2) + drug", thinned(_three()), gaps="sum"),
    "censored": lambda: markov("y ~ lag(y) + drug", _censored(), censored={"alive": ["well", "ill"]}, **ILL),
    "stationary": lambda: markov("y ~ lags(y, 2) + drug", thinned(_two()), initial="stationary", gaps="sum"),
    "initial formula": lambda: markov("y ~ lag(y) + drug", _three(), initial="~ drug"),
    "weighted": lambda: markov(
        "y ~ lag(y) + drug", _two().assign(w=lambda d: 1 + d["id"] % 3), freq_weights="w"
    ),
    "random intercept": lambda: markov("y ~ lag(y) + drug + first(y) + (1 | id)", thinned(_two(sd=1.5))),
    "random initial": lambda: markov("y ~ lag(y) + drug + (1 | id)", _two(sd=1.5), initial="estimated"),
    "random ordinal": lambda: markov(
        "y ~ lag(y) + drug + first(y) + (1 | id)", _three(sd=2, n_groups=80), family="ordinal"
    ),
    "hidden": lambda: hidden("x ~ 1", thinned(_two()), transition="~ drug"),
    "hidden covariates": lambda: hidden(
        "x ~ drug",
        _three(),
        k_states=3,
        transition="~ drug + z",
        initial="~ drug",
        family=tm.families.Gaussian(sd="~ z", shared=["drug"]),
    ),
    "hidden stationary": lambda: hidden(
        "x ~ 1",
        _two().assign(t=lambda d: d["t"] + 40 * (d["t"] > 4)),
        step=1,
        transition="~ drug",
        initial="stationary",
    ),
    "hidden mixture": lambda: hidden("x ~ 1", _two(), transition="~ drug", order=0),
    "hidden second order": lambda: hidden("x ~ 1", thinned(_two(n_steps=12)), transition="~ drug", order=2),
    "hidden autoregression": lambda: hidden("x ~ lag(x)", _two(), transition="~ drug"),
    "hidden movement": lambda: hidden(
        ["step ~ 1", "angle ~ 1"],
        _responses(),
        family=["zero_inflated_gamma", "von_mises"],
        transition="~ drug",
    ),
    "hidden discrete": lambda: hidden(
        ["count ~ 1", "wins ~ 1", "kind ~ 1"],
        _responses(),
        family=["poisson", "binomial", "categorical"],
        transition="~ drug",
    ),
    "hidden multivariate": lambda: hidden(
        "x + x2 ~ 1", _responses(), family="multivariate_gaussian", transition="~ drug"
    ),
    "hidden known": lambda: hidden(
        "x ~ 1",
        panel(ILLNESS, 200, first=[0.5, 0.4, 0.1]).assign(seen=lambda d: d["y"].where(d["y"] == 2)),
        k_states=3,
        absorbing=2,
        known_states="seen",
        transition="~ drug",
    ),
    "hidden limited": lambda: hidden(
        ["x ~ 1", "item ~ 1"],
        _responses().assign(
            x=lambda d: d["x"].clip(lower=-0.5), item=lambda d: np.digitize(d["x2"].fillna(0), [0, 1, 2])
        ),
        family=[tm.families.CensoredGaussian(lower=-0.5, fixed={"sd": 1}), "ordinal"],
        transition="~ drug",
    ),
    "hidden named": lambda: hidden(
        "x ~ 1",
        _two(),
        states=["calm", "busy"],
        initial={"calm": 0.6, "busy": 0.4},
        by_move={("calm", "busy"): "~ drug"},
    ),
    "hidden random": lambda: hidden(
        "x ~ 1", _two(sd=1.2, n_groups=30, n_steps=40), transition="~ drug + (1 | id)", initial="stationary"
    ),
    "hidden random mean": lambda: hidden(
        "x ~ 1 + (1 | id)",
        _two(n_groups=40, n_steps=15).assign(x=lambda d: d["x"] + np.sin(d["id"])),
        transition="~ drug",
    ),
}


@cache
def fitted(name):
    return BUILDERS[name]().fit()


def data_of(result) -> pd.DataFrame:
    return result.model._problem.panel.frame.copy()
