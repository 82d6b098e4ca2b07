"""Populations with a known law, and the panels that a study would see of them. No transmod code is used."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy import special

STEPS = 8
SEASON = np.array([0.0, 1.0, 0.3, -1.0, 0.8, -0.4, 1.0, -0.9, 0.2, 0.6, -0.2, 0.1])


@dataclass(frozen=True)
class World:
    """``law(state, risk)`` is the law of the next state, and ``risk`` adds up the ``slopes`` and the
    effects."""

    law: Callable
    first: tuple[float, ...]
    slopes: dict[str, float]
    subject_sd: float = 0.0
    site_sd: float = 0.0

    def live(self, n, steps=STEPS, seed=0, start=None, **given):
        """(subject, step) arrays. A given age is that at the first move, and any other covariate is held."""
        rng, t = np.random.default_rng(seed), np.arange(steps + 1)
        sex, site = np.arange(n)[:, None] % 2, np.arange(n)[:, None] // 20
        found = {
            "sex": sex,
            "site": site,
            "age": (given.pop("age") - 1 if "age" in given else rng.integers(50, 80, (n, 1))) + t,
            "treated": 1 * (t >= rng.integers(1, 12, (n, 1))),
            "season": SEASON[t % len(SEASON)],
        }
        found = {name: np.broadcast_to(given.get(name, x), (n, steps + 1)) for name, x in found.items()}
        effect = self.subject_sd * rng.normal(size=n) + self.site_sd * rng.normal(size=n)[site[:, 0]]
        state = np.empty((n, steps + 1), dtype=np.int8)
        # Those at higher risk are more often found in the second state.
        odds = np.array(self.first) * np.exp(np.outer(effect, np.arange(len(self.first)) == 1))
        state[:, 0] = pick(odds, rng)
        for step in t[1:]:
            risk = effect + sum(
                x * (found[name][:, step] - 65 * (name == "age")) for name, x in self.slopes.items()
            )
            state[:, step] = pick(self.law(state[:, step - 1], risk), rng)
        found["y"] = state
        return {name: x if start is None else x[state[:, 0] == start] for name, x in found.items()}


def pick(odds, rng):
    cumulative = np.cumsum(odds, axis=1)
    return (rng.random((len(odds), 1)) * cumulative[:, -1:] > cumulative).sum(axis=1)


def binary(state, risk):
    up = special.expit(-1.2 + 1.8 * state + risk)
    return np.column_stack([1 - up, up])


def illness(state, risk):
    """Well, ill and dead. The log odds of a move against staying rise with the risk, but not of recovery."""
    base = np.array([[1, 0.15, 0.03], [0.2, 1, 0.15], [0, 0, 1]])
    return base[state] * np.exp(risk[:, None] * np.array([[0, 1, 1], [0, 0, 1], [0, 0, 0]])[state])


def rare_death(state, risk):
    return illness(state, risk) * np.where((state[:, None] == 0) & (np.arange(3) == 2), 0.002, 1)


def two_deaths(state, risk):
    """Alive, and two causes of death of which only the first rises with the risk."""
    alive = np.column_stack([np.ones(len(state)), 0.04 * np.exp(risk), np.full(len(state), 0.05)])
    return np.where(state[:, None] == 0, alive, np.eye(3)[state])


def ordinal(state, risk):
    below = special.expit(np.array([0.3, 2.0]) - (1.1 * state + risk)[:, None])
    return np.diff(below, prepend=0, append=1)


def as_frame(life, seed=0):
    """Every step, with a noisy reading ``x`` of the state."""
    n, length = life["y"].shape
    keys = {"id": np.repeat(np.arange(n), length), "t": np.tile(np.arange(length), n)}
    data = pd.DataFrame(keys | {name: x.ravel() for name, x in life.items()}).astype({"y": int})
    return data.assign(x=np.random.default_rng(seed).normal(4.0 * data["y"], 1))


def chance(data, seed):
    return np.random.default_rng(seed).random(len(data))


def complete(data, dead):
    """Rows stop at death."""
    return data[~data.groupby("id")["y"].shift().isin(dead)]


def missed(data, dead):
    """A quarter of the visits between the first and the last are missed, and deaths are dated."""
    data = complete(data, dead)
    return data[(chance(data, 1) > 0.25) | data["t"].isin([0, STEPS]) | data["y"].isin(dead)]


def dropout(data, dead):
    """The ill leave the study sooner, after a visit at which they were seen ill."""
    data = complete(data, dead)
    leaves = pd.Series(chance(data, 2) < 0.03 + 0.15 * (data["y"] == 1), data.index)
    return data[leaves.groupby(data["id"]).cumsum() - leaves == 0]


def padded(data, dead):
    """Follow-up differs, and a rectangular file has blank rows after it."""
    kept = complete(data, dead).query("t <= 4 + id % 5")
    return data[["id", "t"]].join(kept.drop(columns=["id", "t"]))
