"""The other software. Each function gives its seconds and log-likelihood, or raises ``Absent``."""

import importlib
import json
import shutil
import subprocess
import tempfile
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import statsmodels.formula.api as smf
from statsmodels.miscmodels.ordinal_model import OrderedModel

from benchmarks.report import timed

HERE = Path(__file__).parent
BUILD = HERE.parent / "build" / "peers"


class Absent(Exception):
    """A peer is not installed."""


def _module(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError:
        raise Absent from None


@cache
def _require_r(package: str) -> None:
    if (
        not shutil.which("Rscript")
        or subprocess.run(
            ["Rscript", "-e", f"library({package}); library(jsonlite)"], capture_output=True
        ).returncode
    ):
        raise Absent


def _rscript(data: pd.DataFrame, before: list[Any], after: list[str]) -> tuple[float, float]:
    with tempfile.TemporaryDirectory() as folder:
        data.to_csv(path := Path(folder) / "data.csv", index=False)
        found = json.loads(
            subprocess.run(["Rscript", *before, path, *after], capture_output=True, check=True).stdout
        )
    return found["total"], found["llf"]


def tmb(
    data: pd.DataFrame, start: dict[str, Any], covariates: list[str], random: bool
) -> tuple[float, float]:
    """The time leaves out compiling the template, starting R and reading the data."""
    _require_r("TMB")
    if not list(BUILD.glob("tmb_hmm.[sd][ol]*")):
        BUILD.mkdir(parents=True, exist_ok=True)
        shutil.copy(HERE / "tmb_hmm.cpp", BUILD)
        command = 'TMB::compile("tmb_hmm.cpp", framework = "TMBad", flags = "-O2")'
        subprocess.run(["Rscript", "-e", command], cwd=BUILD, capture_output=True, check=True)
    values = [",".join(map(str, items)) for items in (start["x.mean"], start["x.sd"], covariates)]
    return _rscript(data, [HERE / "tmb_hmm.R", BUILD / "tmb_hmm"], [*values, "random" * random])


def glmmtmb(data: pd.DataFrame) -> tuple[float, float]:
    _require_r("glmmTMB")
    return _rscript(data, [HERE / "glmmtmb.R"], [])


def hmmlearn_model(start: dict[str, Any]) -> Any:
    """With its quicker, scaled recursions, and no prior."""
    size = len(start["x.mean"])
    model = _module("hmmlearn.hmm").GaussianHMM(
        size, n_iter=500, tol=1e-2, init_params="", covars_prior=0, implementation="scaling"
    )
    model.n_features, model.startprob_, model.transmat_ = (
        1,
        np.full(size, 1 / size),
        np.array(start["transition"]),
    )
    model.means_, model.covars_ = np.array(start["x.mean"])[:, None], np.array(start["x.sd"])[:, None] ** 2
    return model


def hmmlearn(data: pd.DataFrame, start: dict[str, Any]) -> tuple[float, float]:
    x, lengths = data[["x"]].to_numpy(), data.groupby("id").size().to_numpy()
    elapsed, model = timed(lambda: hmmlearn_model(start).fit(x, lengths))
    return elapsed, model.score(x, lengths)


def dynamax(data: pd.DataFrame, start: dict[str, Any]) -> tuple[float, float]:
    """It has no stopping rule, so it is given the number of EM steps that gain over 0.01, found
    beforehand."""
    jax = _module("jax")
    jax.config.update("jax_enable_x64", True)
    array, size = jax.numpy.asarray, len(start["x.mean"])
    model = _module("dynamax.hidden_markov_model").DiagonalGaussianHMM(size, 1)
    params, properties = model.initialize(
        initial_probs=array(np.full(size, 1 / size)),
        transition_matrix=array(start["transition"]),
        emission_means=array(start["x.mean"])[:, None],
        emission_scale_diags=array(start["x.sd"])[:, None],
    )
    x = array(data["x"].to_numpy().reshape(data["id"].nunique(), -1, 1))

    def fit(n_steps: int) -> tuple[Any, Any]:
        return jax.block_until_ready(model.fit_em(params, properties, x, num_iters=n_steps, verbose=False))

    n_steps = 1 + np.count_nonzero(np.diff(fit(50)[1]) > 1e-2)
    elapsed, (fitted, _) = timed(lambda: fit(n_steps))
    return elapsed, float(jax.vmap(lambda track: model.marginal_log_prob(fitted, track))(x).sum())


def shifted(data: pd.DataFrame, terms: str, ordinal: bool = False) -> tuple[float, float]:
    """A column shifted by hand, and statsmodels. A Categorical is what patsy codes quickest."""

    def fit() -> Any:
        rows = data.assign(previous=data.groupby("id")["y"].shift().astype("category")).dropna()
        formula = "y ~ " + terms.replace("lag(y)", "previous")
        if ordinal:
            result = OrderedModel.from_formula(formula, rows, distr="logit").fit(
                method="bfgs", maxiter=500, disp=False
            )
        else:
            result = (smf.logit if data["y"].max() == 1 else smf.mnlogit)(formula, rows).fit(disp=False)
        return result.llf, result.bse

    elapsed, (llf, _) = timed(fit)
    return elapsed, llf
