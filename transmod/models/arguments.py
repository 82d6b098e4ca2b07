"""The arguments that many public methods share: their types, their descriptions and their checks."""

import inspect
import re
from collections.abc import Callable, Iterable, Mapping
from functools import wraps
from typing import Any, ParamSpec, TypeAlias, TypeVar

import numpy as np
import pandas as pd

from transmod.support.checks import check_options

At: TypeAlias = Mapping[str, Any] | pd.DataFrame | pd.Series | None
Contrast: TypeAlias = Mapping[str, Any] | None
Whole: TypeAlias = int | np.integer[Any]
Seed: TypeAlias = Whole | np.random.Generator | None
Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_SHARED = """
data : DataFrame, optional
    Other data, with the columns of the fitted ones. By default, the fitted data.
exog : DataFrame, optional
    statsmodels' name for ``data``.
at : mapping or DataFrame, optional
    Covariate values, such as ``{"age": 50}``. A list of values, or a frame, gives a scenario for each.
    Answers are averaged over those that it leaves out, but the long run needs all that change over time.
path : mapping or DataFrame, optional
    A covariate's value at each step, such as ``{"dose": [1, 1, 0]}``.
contrast : mapping, optional
    Such as ``{"drug": [0, 1]}``: the second setting's answer minus the first's, with a p-value.
start : state, tuple or law, optional
    A state, a history of states with the oldest first, or a law of either.
horizon : int
    The number of steps.
steps : int
    How many steps ahead.
alpha : float
    One minus the level of the intervals.
method : {"delta", "simulation"}
    Whether errors come from the delta method or from draws of the parameters.
n_sim : int
    The number of draws, with ``method="simulation"``.
rng : int or Generator, optional
    The source of randomness. The default is a fixed seed.
n_jobs : int, optional
    The number of joblib workers, which does not change the result.
progress : bool
    Whether a terminal or a notebook shows a progress bar after two seconds.
params : array_like
    The parameters, in the order of ``exog_names``.
n_quad : int, optional
    By default random effects are integrated to about 0.01 in the log-likelihood. 1 is the Laplace
    approximation, and a larger number is adaptive Gauss-Hermite nodes in each dimension.
start_params : array_like or mapping, optional
    A vector like ``params``, or any of ``"transition"`` (a matrix), ``"initial"`` (a law),
    ``"x.mean"`` (a value for each state) and ``"sd"`` (of the random effects) on the natural scale.
    Keys may also be names of parameters.
cov_type : {"nonrobust", "cluster"}, optional
    By default the observed information, or cluster errors if there are sampling weights.
cov_kwds : dict, optional
    ``{"groups": column}`` names a coarser cluster than the model's groups, or gives it for each row.
n_starts : int, optional
    How many starting points to try. By default, as many as the problem turns out to need.
penalty : {"firth"}, optional
    Gives a ``MarkovLogit`` finite estimates under separation.
use_t : bool, optional
    Whether to use t and F laws, which are the default under cluster errors.
maxiter : int
    The most iterations of each ascent.
disp : bool
    statsmodels' name for ``progress``.
r_matrix : str, mapping or tuple
    Such as ``"smoke = 0, age = 2 * dose"``, ``{"smoke": 0}``, ``R`` or ``(R, q)`` for ``R @ params == q``.
response : str, optional
    Which response. By default, the first.
covariate : str, optional
    The covariate along the horizontal axis. By default, the first.
values : list, optional
    The values of the covariate. By default they span the data.
ax : Axes or list of Axes, optional
    Where to draw. By default, in a new figure.
title : str, optional
    The heading.
yname : str, optional
    A name for the outcome.
xname : list of str, optional
    A name for each parameter.
subset : array_like, optional
    The rows to keep, as booleans or as labels of the index.
eval_env : int or EvalEnvironment
    How many frames above the caller to look for the functions that the formula names, or where.
groups : str or array_like, optional
    The column, or the values, of each row's subject or track. By default all rows are one.
time : str or array_like, optional
    The time of each row: numbers, dates, periods or durations. By default, the order of the rows.
step : number, str or offset, optional
    One step of the chain, or ``"wave"`` or ``"row"``. By default it is inferred, and the summary shows it.
tolerance : number, str or Timedelta, optional
    How far a time may be off the grid of steps.
absorbing : state or list, optional
    The states that are never left.
forbidden : list of tuple, optional
    The ``(from, to)`` moves of probability zero.
moves : list of tuple, optional
    The permitted ``(from, to)`` moves, in place of ``forbidden``. A state with no way out absorbs.
exact : state, list or False, optional
    The absorbing states whose time of entry is known, as with dated deaths. It must be given if
    somebody enters one right after a missed step.
censored : dict, optional
    Labels that stand for a set of states, such as ``{"alive": ["well", "ill"]}``.
infer_covariates : bool
    Whether clocks such as age, and covariates that all groups share, are known at a missed step.
other_groups : {"all", "earlier"}
    With effects by a column that groups nest in, which other groups of its level inform a prediction.
freq_weights : str or array_like, optional
    How many subjects each group stands for.
sampling_weights : str or array_like, optional
    Survey weights, which bring cluster errors.
"""
_STATSMODELS_DEFAULTS = {
    "transform": True,
    "which": "mean",
    "average": False,
    "count": False,
    "full_output": True,
    **dict.fromkeys(["atexog", "cov_p", "df_constraints", "invcov", "other", "scale"]),
}
"""Options of statsmodels that have no meaning here, and the value that asks for what is done anyway."""


def _entries(section: str) -> dict[str, str]:
    """The paragraph of each name in a numpydoc section."""
    return {
        match[1]: match[0] for match in re.finditer(r"^\*?(\w+) : .*(?:\n {4}.*)+", section, re.MULTILINE)
    }


def with_parameters(doc: str | None, names: Iterable[str], also: str = "") -> str:
    """A docstring whose Parameters section describes each name, from its own text or else the shared one."""
    text, heading = inspect.cleandoc(doc or ""), "\n\nParameters\n----------\n"
    before, *after = re.split(r"(?=\n\n[A-Z][\w ]+\n-{4,}\n)", text)
    own = after.pop(0) if after and after[0].startswith(heading) else ""
    entries = _entries(_SHARED) | _entries(also) | _entries(own)
    described = "\n".join(entries[name] for name in names if name in entries)
    return before + (heading + described if described else "") + "".join(after)


def public(function: Callable[Arguments, Result], also: str = "") -> Callable[Arguments, Result]:
    """Describe a function's shared arguments, and make it refuse a misspelt one with the nearest name."""
    parameters = inspect.signature(function).parameters
    names = [name for name in parameters if name not in ("self", "cls")]
    keywords_first = sorted(names, key=lambda name: parameters[name].kind != inspect.Parameter.KEYWORD_ONLY)

    @wraps(function)
    def checked(*args: Arguments.args, **options: Arguments.kwargs) -> Result:
        for name in [name for name in options if name not in names and name in _STATSMODELS_DEFAULTS]:
            value, default = options.pop(name), _STATSMODELS_DEFAULTS[name]
            if value is not None and not (isinstance(value, type(default)) and value == default):
                raise ValueError(f"{function.__name__} does not take {name}= in transmod.")
        check_options(options, keywords_first)
        return function(*args, **options)

    checked.__doc__ = with_parameters(function.__doc__, names, also)
    return checked


def data_or_exog(data: Any, exog: Any) -> Any:
    if data is not None and exog is not None:
        raise ValueError("exog is another name for data. Give one of them.")
    return exog if data is None else data
