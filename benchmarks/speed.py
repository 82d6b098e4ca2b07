"""transmod beside its peers, in one run."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

import transmod as tm
from benchmarks import peers
from benchmarks.report import publish, seconds, timed, wanted
from benchmarks.workloads import hidden_panel, hidden_truth, observed_panel, sticky

KEYS = {"groups": "id", "time": "t"}
POOLING_START = {"x.mean": [15, 60], "x.sd": [10, 40], "transition": sticky(2)}
Row = list[str]


def fit_hidden(
    data: pd.DataFrame, start: dict[str, Any] | None, size: int, n_quad: int | None = None, **options: Any
) -> Any:
    """From the frame to the errors. Without a start, the default search."""
    model = tm.HMMPooled.from_formula("x ~ 1", data, **KEYS, k_states=size, **options)
    result = model.fit(start, n_starts=1 if start else None, n_quad=n_quad, progress=False)
    assert result.converged
    assert result.bse.notna().any()
    return result


def fit_observed(data: pd.DataFrame, terms: str, n_quad: int | None = None, **options: Any) -> Any:
    result = tm.MarkovLogit.from_formula(f"y ~ {terms}", data, **KEYS, **options).fit(n_quad=n_quad)
    assert result.converged
    assert result.bse.notna().all()
    return result


def measured(peer: Callable[[], tuple[float, float]]) -> tuple[float, float] | None:
    try:
        return peer()
    except peers.Absent:
        return None


def row(
    work: str, ours: float, llf: float, name: str, theirs: tuple[float, float] | None, target: float | None
) -> Row:
    """``llf`` is ours by the peer's method, or NaN if there is none to compare."""
    if theirs is None:
        return [work, seconds(ours), f"{name}: skipped", "", "", ""]
    ratio, gap = theirs[0] / ours, llf - theirs[1]
    if gap < -0.01 or gap > 1:
        raise SystemExit(f"{work}: transmod reached {llf}, and {name} {theirs[1]}.")
    verdict = "" if target is None else f"{target:g}" + " (missed)" * (ratio < target)
    return [
        work,
        seconds(ours),
        f"{name}, {seconds(theirs[0])}",
        f"**{ratio:.1f}**",
        verdict,
        "" if np.isnan(gap) else f"{gap:+.4f}",
    ]


def against_tmb(
    work: str,
    load: Callable[[], pd.DataFrame],
    start: dict[str, Any],
    covariates: list[str],
    target: float,
    random: bool = False,
    accurate: float | None = None,
) -> Iterator[Row]:
    if not wanted(work):
        return
    data, size = load(), len(start["x.mean"])
    options = {
        "transition": " + ".join(["~ 1", *covariates, *["(1 | id)"] * random]),
        "initial": "stationary",
    }
    start = {**start, "sd": 1} if random else start
    theirs = measured(lambda: peers.tmb(data, start, covariates, random))
    ours, result = timed(lambda: fit_hidden(data, start, size, 1 if random else None, **options))
    yield row(work, ours, result.llf, "TMB", theirs, target)
    if random:
        ours, _ = timed(lambda: fit_hidden(data, start, size, **options))
        yield row("... accurate integration", ours, np.nan, "TMB (Laplace)", theirs, accurate)
    ours, result = timed(lambda: fit_hidden(data, None, size, 1 if random else None, **options))
    yield row(
        "... with the search for starts",
        ours,
        result.llf,
        "TMB (one start)",
        theirs,
        None if covariates == ["z"] else 1,
    )


def against_em(work: str, n_groups: int) -> Iterator[Row]:
    if not wanted(work):
        return
    data, start = hidden_panel(5_000, 200, 4), hidden_truth(4)
    if n_groups == 1:
        data = data.assign(id=0, t=data.index)
    found = {
        peer.__name__: times
        for peer in (peers.hmmlearn, peers.dynamax)
        if (times := measured(partial(peer, data, start)))
    }
    name = min(found, key=lambda key: found[key][0], default="hmmlearn, dynamax")
    ours, result = timed(lambda: fit_hidden(data, start, 4))
    yield row(work, ours, result.llf, name, found.get(name), 5)
    ours, searched = timed(lambda: fit_hidden(data, None, 4))
    yield row("... with the search for starts", ours, searched.llf, f"{name} (one start)", found.get(name), 1)
    x, lengths = data[["x"]].to_numpy(), data.groupby("id").size().to_numpy()
    for label, call, method in (
        ("Viterbi", result.decode, "predict"),
        ("posteriors", result.state_probs, "predict_proba"),
    ):
        theirs = measured(
            lambda method=method: (
                timed(partial(getattr(peers.hmmlearn_model(start), method), x, lengths))[0],
                np.nan,
            )
        )
        yield row(f"... {label}", timed(call)[0], np.nan, "hmmlearn", theirs, 2)


def against_statsmodels(
    n_groups: int, size: int, terms: str, target: float, ordinal: bool = False
) -> Iterator[Row]:
    work = f"{10 * n_groups:,} transitions, {size} {'ordered ' * ordinal}states, `{terms}`"
    if wanted(work):
        data = observed_panel(n_groups, 11, size)
        ours, result = timed(
            lambda: fit_observed(data, terms, family="ordinal" if ordinal else "multinomial")
        )
        name = "OrderedModel" if ordinal else "Logit" if size == 2 else "MNLogit"
        yield row(work, ours, result.llf, name, peers.shifted(data, terms, ordinal), target)


def against_glmmtmb(work: str) -> Iterator[Row]:
    if wanted(work):
        data, terms = observed_panel(2_000, 8, 2, sd=1.2), "lag(y) + first(y) + trt + x1 + (1 | id)"
        ours, _ = timed(lambda: fit_observed(data, terms))
        yield row(
            work,
            ours,
            fit_observed(data, terms, 1).llf,
            "glmmTMB (Laplace)",
            measured(lambda: peers.glmmtmb(data)),
            10,
        )


def rows() -> Iterator[Row]:
    def pooling(kind: str) -> Callable[[], pd.DataFrame]:
        return partial(tm.datasets.load_pooling, kind)

    yield from against_tmb(
        "200 x 50, 2 hidden states, complete pooling", pooling("complete"), POOLING_START, [], 10
    )
    yield from against_tmb(
        "5 x 200, 2 hidden states, partial pooling", pooling("partial"), POOLING_START, ["z"], 2
    )
    yield from against_tmb(
        "1,000 x 200, 3 hidden states, 2 row-level covariates",
        partial(hidden_panel, 1_000, 200, 3, 2),
        hidden_truth(3),
        ["z1", "z2"],
        30,
    )
    yield from against_tmb(
        "50 x 100, 2 hidden states, 2 random effects, Laplace",
        pooling("random"),
        POOLING_START,
        [],
        20,
        True,
        5,
    )
    yield from against_tmb(
        "100 x 100, 3 hidden states, 6 random effects, Laplace",
        partial(hidden_panel, 100, 100, 3, sd=0.7),
        hidden_truth(3),
        [],
        25,
        True,
    )
    yield from against_em("5,000 x 200, 4 hidden states", 5_000)
    yield from against_em("One track of 1,000,000 rows, 4 hidden states", 1)
    for size, terms, target in (
        (2, "(trt + x1 + x2 + x3)", 4),
        (4, "(trt + x1 + x2 + x3)", 8),
        (2, "trt", 5),
        (4, "trt", 30),
    ):
        yield from against_statsmodels(100_000, size, f"lag(y) * {terms}", target)
    yield from against_statsmodels(10_000, 4, "lag(y) + trt + x1 + x2 + x3", 30, ordinal=True)
    yield from against_glmmtmb("2,000 x 8, binary, random intercept, accurate integration")


def main() -> None:
    publish(
        "performance.md",
        "peers",
        ["Work", "transmod", "Peer", "Times faster", "Target", "Log-likelihood gap"],
        rows(),
    )


if __name__ == "__main__":
    main()
