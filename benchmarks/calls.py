"""Every other call that users make, beside the time of its fit."""

import io
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import matplotlib
import numpy as np
import pandas as pd
from matplotlib import pyplot
from scipy import special

import transmod as tm
from benchmarks.report import publish, seconds, timed, wanted
from benchmarks.workloads import hidden_panel, observed_panel

KEYS = {"groups": "id", "time": "t"}
CALLS = {
    "summary": (),
    "wald_test_terms": (),
    "transition_probs": (),
    "initial_probs": (),
    "stationary": (),
    "sojourn": (),
    "occupancy": (10,),
    "time_in_state": (10,),
    "get_margeff": (),
    "predict": (),
    "get_prediction": (),
    "pseudo_residuals": (),
    "simulate": (),
    "decode": (),
    "state_probs": (),
    "emission_params": (),
    "group_effects": (),
}


def observed(terms: str, data: pd.DataFrame, **options: Any) -> Callable[[], Any]:
    return lambda: tm.MarkovLogit.from_formula(f"y ~ {terms}", data, **KEYS, **options).fit(progress=False)


def hidden(data: pd.DataFrame, formula: str = "x ~ 1", **options: Any) -> Callable[[], Any]:
    return lambda: tm.HMMPooled.from_formula(formula, data, **KEYS, **options).fit(progress=False)


def as_text(data: pd.DataFrame) -> pd.DataFrame:
    return data.assign(id="p" + data["id"].astype(str), y="s" + data["y"].astype(str)).sample(
        frac=1, random_state=0
    )


MODELS: dict[str, Callable[[], Callable[[], Any]]] = {
    "Observed, 300 x 6, 3 states": lambda: observed("lag(y) + trt + x1", observed_panel(300, 6, 3, seed=1)),
    "Observed, 100,000 x 10, 3 states": lambda: observed(
        "lag(y) + trt + x1", observed_panel(100_000, 10, 3, seed=1)
    ),
    "Observed, 100,000 x 10, text, shuffled": lambda: observed(
        "lag(y) * trt", as_text(observed_panel(100_000, 10, 3, seed=1))
    ),
    "Observed, 10,000 x 10, 10 states": lambda: observed(
        "lag(y) + trt + x1", observed_panel(10_000, 10, 10, seed=1)
    ),
    "Observed, 20,000 x 10, order 2, summed gaps": lambda: observed(
        "lags(y, 2) + trt", observed_panel(20_000, 10, 3, seed=1).query("x3 < 1"), gaps="sum"
    ),
    "Observed, 2,000 x 10, random intercept": lambda: observed(
        "lag(y) + first(y) + x1 + (1 | id)", observed_panel(2_000, 10, 2, 1, seed=1)
    ),
    "Hidden, 20 x 50, 2 states": lambda: hidden(hidden_panel(20, 50, 2, 1, seed=1), transition="~ z1"),
    "Hidden, 2,000 x 500, 3 states": lambda: hidden(
        hidden_panel(2_000, 500, 3, 1, seed=1), k_states=3, transition="~ z1"
    ),
    "Hidden, 200,000 x 3, 2 states": lambda: hidden(hidden_panel(200_000, 3, 2, seed=1)),
    "Hidden, 100 x 200, 10 states": lambda: hidden(hidden_panel(100, 200, 10, seed=1), k_states=10),
    "Hidden, 100 x 100, 2 random effects": lambda: hidden(
        hidden_panel(100, 100, 2, sd=0.8, seed=1), transition="~ (1 | id)"
    ),
}


def drawn(plot: Callable[[], Any]) -> None:
    plot().savefig(io.BytesIO(), format="raw")
    pyplot.close("all")


def times_of(calls: dict[str, Callable[[], Any]]) -> dict[str, float]:
    """Of the calls that apply to the model."""
    found = {}
    for name, call in calls.items():
        try:
            with warnings.catch_warnings(action="ignore"):
                found[name] = timed(call, 0.3)[0]
        except ValueError:
            continue
    return found


def model_rows() -> Iterator[list[str]]:
    for name in filter(wanted, MODELS):
        fit, result = timed(MODELS[name](), 1)
        calls = times_of(
            {
                method: lambda m=method, a=arguments, r=result: getattr(r, m)(*a)
                for method, arguments in CALLS.items()
                if hasattr(result, method)
            }
        )
        plots = times_of(
            {
                method: lambda m=method, r=result: drawn(getattr(r, m))
                for method in dir(result)
                if method.startswith("plot_")
            }
        )
        slow = [f"`{call}` {seconds(time)}" for call, time in calls.items() if time > max(fit, 0.05)]
        slow += [f"`{call}` {seconds(time)}" for call, time in plots.items() if time > 2]
        yield [
            name,
            seconds(fit),
            seconds(calls["summary"]),
            seconds(calls["simulate"]),
            seconds(float(np.median(list(calls.values())))),
            seconds(max(plots.values())),
            ", ".join(slow) or "none",
        ]


def family_rows() -> Iterator[list[str]]:
    data, rng = hidden_panel(1_000, 100, 2, seed=1), np.random.default_rng(1)
    x, state = data["x"].to_numpy(), data["state"].to_numpy()
    size, count, angle = (
        rng.gamma(3, 1 + 3 * state),
        rng.poisson(rng.gamma(5, 0.4 + 2 * state)),
        rng.vonmises(2 * state, 2),
    )
    kept, wins = rng.random(len(x)) > 0.1, rng.binomial(4, 0.2 + 0.6 * state)
    responses = {
        "gaussian": x,
        "student_t": 3 * state + rng.standard_t(4, len(x)),
        "censored_gaussian": np.maximum(x, 0),
        "multivariate_gaussian": x,
        "multivariate_t": 3 * state + rng.standard_t(4, len(x)),
        "gamma": size,
        "lognormal": size,
        "weibull": size,
        "zero_inflated_gamma": size * kept,
        "beta": special.expit(x - 1),
        "poisson": count,
        "negative_binomial": count,
        "zero_inflated_poisson": count * kept,
        "bernoulli": wins > 1,
        "binomial": wins,
        "categorical": wins,
        "ordinal": wins,
        "von_mises": angle,
        "wrapped_cauchy": angle,
    }
    for family in filter(wanted, responses):
        formula = "x + other ~ 1" if family.startswith("multivariate") else "x ~ 1"
        option = tm.families.CensoredGaussian(lower=0) if family == "censored_gaussian" else family
        fit, result = timed(
            hidden(data.assign(x=responses[family], other=np.log(size), trials=4), formula, family=option), 1
        )
        yield [
            f"`{family}`",
            seconds(fit),
            seconds(timed(result.pseudo_residuals, 0.3)[0]),
            seconds(timed(lambda r=result: r.forecast(5), 0.3)[0]),
        ]


def test_rows() -> Iterator[list[str]]:
    for name in filter(wanted, list(MODELS)[:2] + list(MODELS)[5:7]):
        result = MODELS[name]()()
        calls = {
            test: lambda t=test, r=result: getattr(r, t)(progress=False)
            for test in ("test_order", "test_homogeneity", "lr_test_terms")
        }
        yield [name, *map(seconds, times_of(calls).values())]


def main() -> None:
    matplotlib.use("Agg")
    publish(
        "performance.md",
        "calls",
        ["Model", "Default fit", "`summary`", "`simulate`", "Median call", "Slowest plot", "Over the budget"],
        model_rows(),
    )
    publish(
        "performance.md",
        "families",
        ["Family", "Default fit", "`pseudo_residuals`", "`forecast(5)`"],
        family_rows(),
    )
    publish(
        "performance.md",
        "tests",
        ["Model", "`test_order`", "`test_homogeneity`", "`lr_test_terms`"],
        test_rows(),
    )


if __name__ == "__main__":
    main()
