"""Wrote ``defaults/``: a format 1 fit for each default that has changed since, with what it answered then.

It must run on the code of that format (commit 516f8b6), so the files are never rewritten.
"""

from pathlib import Path

import numpy as np
import pandas as pd

import transmod as tm
from tests.panels import ILLNESS, TWO, hidden, markov, panel, thinned


def two(**options):
    return panel(TWO, **{"n_groups": 40, "effect": 0.5, **options})


def aged(data):
    return data.assign(age=50 + data["id"] % 9 + data["t"])


def deaths():
    data = panel(ILLNESS, 60, first=[0.6, 0.4, 0])
    return data[data.groupby("id")["y"].shift() != 2].query("t % 2 == 0 or y == 2 or id % 3 == 0")


def fits():
    padded = two().assign(x=lambda d: d["x"].where(d["t"] < 5 + d["id"] % 4))
    waves = thinned(two()).assign(season=lambda d: np.sin(d["t"]))
    return {
        "gaps with deaths": markov("y ~ lag(y)", deaths(), step=1, absorbing=2).fit(),
        "undated deaths": markov("y ~ lag(y)", deaths(), step=1, absorbing=2, gaps="sum").fit(),
        "hidden deaths": hidden(
            "x ~ 1",
            deaths().assign(seen=lambda d: d["y"].where(d["y"] == 2)),
            step=1,
            k_states=3,
            absorbing=2,
            known_states="seen",
        ).fit(),
        "age at gaps": markov("y ~ lag(y) + age", aged(thinned(two())), gaps="sum").fit(),
        "season at gaps": hidden("x ~ 1", waves, transition="~ season", restart=True).fit(),
        "restarts": markov("y ~ lag(y) + z + first(y) + (1 | id)", thinned(two(sd=2))).fit(),
        "group mean": markov("y ~ lag(y) + z + group_mean(z) + I(group_mean(z) ** 2)", two()).fit(),
        "centred group mean": markov("y ~ lag(y) + group_mean(center(z))", two()).fit(),
        "lagged response": hidden(
            "x ~ lag(x) + (1 | id)", thinned(two(n_steps=12), 0.1), initial="stationary"
        ).fit(),
        "clusters": markov("y ~ lag(y) + drug", two().eval("site = id % 6")).fit(cov_kwds={"groups": "site"}),
        "boundary": tm.MarkovLogit.from_counts([[50, 10, 0], [12, 30, 8], [3, 9, 40]]).fit(),
        "constrained": hidden("x ~ 1", two(), transition="~ z").fit_constrained("logit[0->1]:z = 0"),
        "sites": markov(
            "y ~ lag(y) + (1 | site)", two(sd=2).eval("site = id // 2"), initial="conditional"
        ).fit(),
        "padding": hidden("x ~ 1", padded, transition="~ center(z)").fit(),
        "step": markov("y ~ lag(y)", two().query("t % 2 == 0 or id < 8")).fit(),
        "coded months": markov(
            "y ~ lag(y)", two(n_steps=24).eval("t = (2019 + t // 12) * 100 + t % 12 + 1")
        ).fit(),
        "tolerance": markov(
            "y ~ lag(y) + t", two().assign(t=lambda d: d["t"] + 0.05 * np.sin(d.index)), step=1, tolerance=0.1
        ).fit(),
        "offset": markov(
            "y ~ lag(y)",
            two().assign(t=lambda d: pd.Timestamp("2020-01-01") + pd.to_timedelta(7 * d["t"], unit="D")),
            step="7D",
        ).fit(),
        "filled term": markov(
            "y ~ lag(y) + np.where(drug == 1, z, 0)", two().assign(z=lambda d: d["z"].where(d["x"] < 4))
        ).fit(),
        "whole column": markov("y ~ lag(y) + I(z - z.mean())", two()).fit(),
        "mapped labels": markov(
            "y ~ lag(y) + dose.map({'a': 0, 'b': 1, 'c': 4})",
            two().assign(dose=lambda d: np.array(list("abc"))[d["id"] % 3]),
        ).fit(),
        "missing marks": markov(
            "y ~ lag(y) + arm",
            two().assign(
                y=lambda d: d["y"].map({0: "well", 1: "ill"}).mask(d["z"] > 1, "?"),
                arm=lambda d: np.where(d["drug"], "missing", "a"),
            ),
        ).fit(),
        "splines": markov(
            "y ~ lag(y) + bs(z, df=4) + cc(t, df=2, constraints='center') + standardize(x)"
            " + te(cr(id, df=3), cr(z, df=3), constraints='center')",
            two(n_groups=150).assign(x=lambda d: np.cos(d.index)),
        ).fit(),
    }


if __name__ == "__main__":
    folder, answers = Path(__file__).parent / "defaults", {}
    for name, fit in fits().items():
        fit.save(folder / f"{name.replace(' ', '_')}.1.pickle")
        found = {"params": fit.params, "pvalues": fit.pvalues, "llf": fit.loglike(), "predict": fit.predict()}
        answers |= {f"{name.replace(' ', '_')}.{key}": np.asarray(value) for key, value in found.items()}
    np.savez_compressed(folder / "answers.npz", **answers)
