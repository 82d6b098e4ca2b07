"""Simulated panels, drawn with NumPy alone."""

import numpy as np
import pandas as pd
from scipy import special


def chain(logits: np.ndarray, first: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """(group, step) states from (group, step, from, to) logits, which may be a broadcast view."""
    n_groups, n_steps = logits.shape[:2]
    states, everyone = np.empty((n_groups, n_steps), dtype=int), np.arange(n_groups)
    states[:, 0] = first
    for step in range(1, n_steps):
        cumulative = special.softmax(logits[everyone, step, states[:, step - 1]], axis=1).cumsum(axis=1)
        states[:, step] = (rng.random((n_groups, 1)) > cumulative[:, :-1]).sum(axis=1)
    return states


def frame(**columns: np.ndarray) -> pd.DataFrame:
    """Long data from (group, step) or (group, 1) arrays."""
    n_groups, n_steps = shape = np.broadcast_shapes(*(values.shape for values in columns.values()))
    keys = {"id": np.arange(n_groups)[:, None], "t": np.arange(n_steps)}
    return pd.DataFrame(
        {name: np.broadcast_to(values, shape).ravel() for name, values in (keys | columns).items()}
    )


def sticky(n_states: int, log_odds: float = -2.0) -> np.ndarray:
    """The matrix whose every move has these log odds against staying."""
    return special.softmax(log_odds * (1 - np.eye(n_states)), axis=1)


def hidden_truth(n_states: int) -> dict[str, np.ndarray]:
    return {
        "x.mean": 3.0 * np.arange(n_states),
        "x.sd": 1 + 0.2 * np.arange(n_states),
        "transition": sticky(n_states),
    }


def hidden_panel(
    n_groups: int, n_steps: int, n_states: int, n_covariates: int = 0, sd: float = 0.0, seed: int = 0
) -> pd.DataFrame:
    """Gaussian tracks at ``hidden_truth``, with row-level covariates ``z1``, ... and random effects on the
    moves."""
    rng, truth, moves = np.random.default_rng(seed), hidden_truth(n_states), 1 - np.eye(n_states)
    z = rng.normal(size=(n_covariates, n_groups, n_steps))
    logits = np.log(truth["transition"]) + sd * moves * rng.normal(size=(n_groups, 1, n_states, n_states))
    if n_covariates:
        logits = logits + np.tensordot(
            z, moves * rng.uniform(-0.5, 0.5, (n_covariates, n_states, n_states)), (0, 0)
        )
    states = chain(
        np.broadcast_to(logits, (n_groups, n_steps, n_states, n_states)),
        rng.integers(n_states, size=n_groups),
        rng,
    )
    x = rng.normal(truth["x.mean"][states], truth["x.sd"][states])
    return frame(x=x, state=states, **{f"z{number + 1}": column for number, column in enumerate(z)})


def observed_panel(
    n_groups: int, n_steps: int, n_states: int, sd: float = 0.0, seed: int = 0
) -> pd.DataFrame:
    """A chain ``y`` that a treatment, three row-level covariates and a random effect push towards higher
    states."""
    rng = np.random.default_rng(seed)
    trt, x = rng.integers(2, size=(n_groups, 1)), rng.normal(size=(3, n_groups, n_steps))
    push = 0.4 * trt + 0.3 * x[0] - 0.2 * x[1] + sd * rng.normal(size=(n_groups, 1))
    logits = np.log(sticky(n_states, -1.3)) + push[..., None, None] * np.linspace(0, 1, n_states)
    return frame(
        y=chain(logits, rng.integers(n_states, size=n_groups), rng), trt=trt, x1=x[0], x2=x[1], x3=x[2]
    )
