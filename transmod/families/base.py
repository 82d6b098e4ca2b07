"""What an emission family must provide, and defaults for all that it may leave out."""

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
from scipy import special

from transmod.support.arrays import Array
from transmod.support.checks import check_choice, check_options
from transmod.support.tolerances import POSITIVE, ROUNDING

LOG_ROOT_2PI = 0.5 * np.log(2 * np.pi)
CERTAIN_LOGIT = 90.0
"""Stands for a given probability of zero or one, which it rounds to."""
_STEP = 1e-4
"""On the link scale. Differences of differences lose digits with a smaller one."""
_LEAST_VARIANCE = 1e-3
"""A state starts with at least this share of the median state's variance, so that it is no spike."""


class Scale(NamedTuple):
    """A link function and its inverse."""

    link: Callable[[Any], Any]
    inverse: Callable[[Any], Any]


SCALES = {
    "identity": Scale(np.asarray, np.asarray),
    "log": Scale(np.log, np.exp),
    "softplus": Scale(lambda x: x + np.log(-np.expm1(-x)), lambda eta: np.logaddexp(0, eta)),
    "logit": Scale(special.logit, special.expit),
    "atanh": Scale(np.arctanh, np.tanh),
}


class Density(NamedTuple):
    """A log density, with derivatives in the link-scale parameters up to the order asked for."""

    log: Array
    slopes: list[Array]
    curvature: dict[tuple[int, int], Array]
    """The upper triangle. Entries that are always zero may be left out."""


class Family:
    """The distribution of one response given the hidden state.

    A subclass sets ``parameters`` and writes ``logpdf`` and ``from_moments``. It may add ``slopes`` and
    ``curvature`` for speed, and needs ``cdf`` for residuals and forecast intervals, and ``sample`` for
    simulation. Every method takes the parameters on their natural scale, as arrays that broadcast.

    With ``multivariate = True``, ``y`` has a row for each column of the response, and ``driven`` names one
    parameter for each, in order. ``logpdf`` is joint. ``cdf`` (of each margin), ``sample`` and ``mean`` have
    the columns on their first axis, and so have the arguments of ``from_moments``.

    With ``trials``, ``y`` has the successes and the trials as its two rows. ``from_moments`` gets the moments
    of the proportions, ``mean`` is that of one trial, and ``sample`` gets the trials after the parameters.

    Parameters
    ----------
    shared : list of str
        What is the same in every state: a parameter (``"sd"``), a term of the emission formula
        (``"age"``), or a term of another parameter (``"sd:age"``).
    fixed : dict, optional
        Parameters that are not estimated, such as ``{"mean": 0}``: one value, or one for each state with None
        where it is estimated.
    random : {"shared", "by_state"}
        Whether a group's random effect moves all states alike, or each state draws its own.
    **formulas : str
        A formula for any parameter but the first, such as ``sd="~ age"``.

    Attributes
    ----------
    parameters : dict
        Each parameter's link: ``"identity"``, ``"log"``, ``"logit"``, ``"atanh"``, or ``"softplus"`` for a
        positive parameter that is ``log(1 + exp(eta))``.
    discrete : bool
        Whether the response is a whole number.
    circular : bool
        Whether the response is an angle in radians.
    multivariate : bool
        Whether the response has several columns, as in ``"a + b ~ 1"``.
    takes_partial_rows : bool
        Whether ``logpdf`` gives the density of the other columns where some are NaN.
    nominal : bool
        Whether the response is a category, and the parameters are the probabilities of all categories.
    ordered : bool
        Whether the response is the rank of an ordered category, from zero. It needs ``category_probs``.
    binary : bool
        Whether the response is 0 or 1, which two labels may stand for.
    trials : str or int, optional
        For counts of successes, the column or the number of trials.
    location : bool
        Whether shifting the response shifts the driven parameters and nothing else.
    mean_range : tuple
        The least and greatest expected response.
    support : str
        What ``supports`` accepts, and the remedy for other values.

    Examples
    --------
    >>> import numpy as np, transmod as tm
    >>> class Exponential(tm.families.Family):
    ...     parameters = {"mean": "log"}
    ...     def logpdf(self, y, mean):
    ...         return -y / mean - np.log(mean)
    ...     def from_moments(self, mean, sd):
    ...         return (mean,)
    """

    name = ""
    parameters: dict[str, str] = {}
    discrete = False
    circular = False
    multivariate = False
    takes_partial_rows = False
    nominal = False
    ordered = False
    binary = False
    trials: str | int | None = None
    location = False
    mean_range = (-np.inf, np.inf)
    support = "values for which the density is defined"
    fixed: Mapping[str, Any] = {}
    random = "shared"

    def __init__(
        self,
        *,
        shared: str | Sequence[str] = (),
        fixed: Mapping[str, Any] | None = None,
        random: str = "shared",
        **formulas: str,
    ) -> None:
        check_choice("random", random, ["shared", "by_state"])
        if not isinstance(fixed, Mapping | None) or any(
            isinstance(x, Mapping) for x in (fixed or {}).values()
        ):
            raise ValueError(
                "fixed takes a number, or a list by state, for each of some parameters, as in "
                f"{{'mean': 0}}, not {fixed!r}."
            )
        self.shared = [shared] if isinstance(shared, str) else list(shared)
        self.fixed = {name: np.asarray(value, dtype=float).tolist() for name, value in (fixed or {}).items()}
        self.random = random
        self.formulas = formulas
        if self.parameters:
            self._check_formulas()

    def _check_formulas(self) -> None:
        for name in self.driven:
            if name in self.formulas:
                raise ValueError(f"The emission formula drives {name!r}. Put its terms there.")
        check_options(self.formulas, {"shared", *self.parameters, *map(self.kind, self.parameters)})
        check_options(self.fixed, self.parameters)
        for name in self.fixed:
            if self.nominal or self.parameters[name] == "atanh":
                raise ValueError(
                    f"{name!r} cannot be fixed alone, since it constrains other parameters. Use "
                    "fit_constrained()."
                )

    def __repr__(self) -> str:
        options = ", ".join(f"{name}={value!r}" for name, value in self.options().items())
        return f"{type(self).__name__}({options})"

    def options(self) -> dict[str, Any]:
        """The arguments that would build this family again."""
        given = {
            "shared": self.shared,
            "fixed": self.fixed,
            "random": self.random != "shared" and self.random,
        }
        return {**{name: value for name, value in given.items() if value}, **self.formulas}

    def form(self) -> dict[str, Any]:
        """The options that two fits must agree on to be nested."""
        free = {"shared", "fixed", "random", *self.formulas}
        return {name: value for name, value in self.options().items() if name not in free}

    def with_states(self, states: list[Any]) -> Self:
        """The family for a chain with these states, if its options name them."""
        return self

    def fixed_on_link_scale(self, parameter: str, n_states: int) -> Array:
        """A parameter's fixed value in each state, and NaN where it is estimated."""
        values = np.asarray(self.fixed.get(parameter, np.nan))
        if values.shape not in ((), (n_states,)):
            raise ValueError(
                f"fixed needs one value of {parameter!r}, or one for each of the {n_states} states."
            )
        link = self.parameters[parameter]
        with np.errstate(all="ignore"):
            eta = SCALES[link].link(values)
        if (np.isnan(eta) != np.isnan(values)).any() or (link != "logit" and np.isinf(eta).any()):
            raise ValueError(
                f"{parameter!r} cannot be fixed at {self.fixed[parameter]}, which is outside its range."
            )
        return np.asarray(
            np.broadcast_to(np.clip(eta, -CERTAIN_LOGIT, CERTAIN_LOGIT) if link == "logit" else eta, n_states)
        )

    def bind(self, labels: list[Any], n_states: int) -> Self:
        """The family for data with these categories or columns, if its parameters depend on them."""
        return self

    def with_intercepts_only(self) -> Self:
        """The same family without covariates, for the null model."""
        bare = copy.copy(self)
        names = {*self.parameters, *map(self.kind, self.parameters), "Intercept"}
        bare.formulas = {}
        bare.shared = [item for item in self.shared if item in names or item.endswith(":Intercept")]
        return bare

    @property
    def driven(self) -> Sequence[str]:
        """The parameters that the emission formula drives."""
        return list(self.parameters)[:1]

    @property
    def predicts_categories(self) -> bool:
        """Whether a prediction is the probability of each category, and not a mean."""
        return self.nominal or self.ordered

    def kind(self, parameter: str) -> str:
        """The name under which options address this parameter together with its like."""
        return parameter

    def label(self, response: str, parameter: str) -> str:
        """The parameter's name in results."""
        return f"{response}.{parameter}"

    def free(self, parameter: str, n_states: int) -> Array:
        """Mark the states in which the parameter is estimated."""
        return np.ones(n_states, dtype=bool)

    def possible_states(self, y: Array, n_states: int) -> Array:
        """Mark the (row, state) pairs in which the value can occur, where options rule some out."""
        return np.ones((y.shape[-1], n_states), dtype=bool)

    @property
    def names_states(self) -> bool:
        """Whether the options treat the states differently, so that they cannot be exchanged."""
        return any(len(np.unique(values)) > 1 for values in self.fixed.values())

    def supports(self, y: Array) -> Array:
        """Mark the values that the family can produce."""
        return np.ones(y.shape[-1], dtype=bool)

    def atoms(self, y: Array) -> Array:
        """Mark the values that have positive probability."""
        return np.full(y.shape[-1], self.discrete)

    def logpdf(self, y: Array, *params: Any) -> Any:
        """The log density or log probability, with every constant."""
        raise NotImplementedError(f"{type(self).__name__} needs a logpdf method.")

    def cdf(self, y: Array, *params: Any) -> Any:
        """``P(Y <= y)``."""
        raise NotImplementedError(f"{type(self).__name__} needs a cdf method for this.")

    def cdf_below(self, y: Array, *params: Any) -> Any:
        """``P(Y < y)``. By default, the cdf half a unit below each atom, which is right for whole numbers and
        for an atom at the bottom of the support."""
        below = y.copy()
        np.atleast_2d(below)[: None if self.trials is None else -1] -= 0.5 * self.atoms(y)
        return self.cdf(below, *params)

    def sample(self, rng: np.random.Generator, *params: Any) -> Any:
        """One draw for each element of the parameters, which all have one shape."""
        raise NotImplementedError(f"{type(self).__name__} needs a sample method for this.")

    def mean(self, *params: Any) -> Any:
        """The expected response. By default, the driven parameter of each column."""
        if not self.multivariate:
            return params[0]
        by_name = dict(zip(self.parameters, params, strict=True))
        return np.stack(np.broadcast_arrays(*(by_name[name] for name in self.driven)))

    def category_probs(self, *params: Any) -> list[Array]:
        """The probability of each category. By default, the parameters themselves."""
        return list(params)

    def resultant(self, *params: Any) -> Any:
        """For a circular family, the expected value of ``exp(1j * y)``."""
        raise NotImplementedError(f"{type(self).__name__} needs a resultant method for this.")

    def from_moments(self, mean: Array, sd: Array) -> Sequence[Any]:
        """Rough parameters for a state with this mean and standard deviation."""
        raise NotImplementedError(f"{type(self).__name__} needs a from_moments method.")

    def estimate(self, y: Array, weights: Array) -> Sequence[Any]:
        """Rough parameters for each state, from (state, row) weights that sum to one over rows."""
        if self.multivariate:
            means, sds = zip(*(moments(column, weights) for column in self.feature(y)), strict=True)
            return self.from_moments(np.array(means), np.array(sds))
        return self.from_moments(*moments(y if self.trials is None else self.feature(y), weights))

    def feature(self, y: Array) -> Array:
        """Numbers along which states are likely to differ, for starting values."""
        if self.trials is not None:
            return np.asarray((y[0] + 0.5) / (y[1] + 1))
        return np.where(np.isnan(y), np.nanmean(y, axis=1, keepdims=True), y) if self.multivariate else y

    def natural(self, eta: Sequence[Array]) -> list[Array]:
        """From the link scale."""
        return [
            SCALES[link].inverse(value) for link, value in zip(self.parameters.values(), eta, strict=True)
        ]

    def linked(self, params: Sequence[Any]) -> list[Array]:
        """To the link scale."""
        return [
            SCALES[link].link(value) for link, value in zip(self.parameters.values(), params, strict=True)
        ]

    def slopes(self, y: Array, *params: Any) -> Sequence[Any]:
        """Derivatives of ``logpdf`` in each link-scale parameter. By default, central differences."""
        return [self._difference(lambda *at: [self.logpdf(y, *at)], params, a)[0] for a in range(len(params))]

    def curvature(self, y: Array, *params: Any) -> dict[tuple[int, int], Any]:
        """Second derivatives for each pair ``a <= b``. By default, central differences of ``slopes``."""
        rows = [self._difference(lambda *at: self.slopes(y, *at), params, a) for a in range(len(params))]
        return {(a, b): rows[b][a] for b in range(len(params)) for a in range(b + 1)}

    def _difference(self, function: Callable[..., Sequence[Any]], params: Sequence[Any], a: int) -> list[Any]:
        eta, step = self.linked(params), _STEP
        up, down = (
            function(*self._inside([value + sign * step * (a == b) for b, value in enumerate(eta)]))
            for sign in (1, -1)
        )
        return [(high - low) / (2 * step) for high, low in zip(up, down, strict=True)]

    def _inside(self, eta: Sequence[Array]) -> list[Array]:
        """Natural parameters that rounding has not put on the edge of their range."""
        bounds = {"log": (-300, 300), "softplus": (-300, np.inf), "logit": (-300, 35), "atanh": (-17, 17)}
        links = self.parameters.values()
        return self.natural(
            [np.clip(x, *bounds[link]) if link in bounds else x for link, x in zip(links, eta, strict=True)]
        )

    def density(self, y: Array, eta: Sequence[Array], n_derivatives: int) -> Density:
        """Everything that the likelihood needs. Override it only to share work between the derivatives."""
        params = self._inside(eta)
        return Density(
            self.logpdf(y, *params),
            list(self.slopes(y, *params)) if n_derivatives >= 1 else [],
            self.curvature(y, *params) if n_derivatives == 2 else {},
        )


def moments(y: Array, weights: Array) -> tuple[Array, Array]:
    """Weighted means and standard deviations, the latter kept away from zero."""
    mean = weights @ y
    variance = (weights * (y - mean[:, None]) ** 2).sum(axis=1)
    return mean, np.sqrt(
        np.maximum(variance, _LEAST_VARIANCE * np.median(variance) + ROUNDING * np.var(y) + POSITIVE)
    )


def log_rising(base: Array, count: Array | float) -> Array:
    """``log(gamma(base + count) / gamma(base) / base**count)``, accurate however large ``base`` is."""
    exact = special.gammaln(base + count) - special.gammaln(base) - count * np.log(base)
    stirling = (base + count - 0.5) * np.log1p(count / base) - count - count / (12 * base * (base + count))
    return np.asarray(np.where(base < 1e3, exact, stirling))


def log_rising_slope(base: Array, count: Array | float) -> Array:
    """The derivative of ``log_rising`` in ``log(base)``."""
    total = base + count
    exact = base * (special.digamma(total) - special.digamma(base))
    stirling = (
        base * np.log1p(count / base) + count / (2 * total) + count * (base + total) / (12 * base * total**2)
    )
    slope: Array = np.where(base < 1e3, exact, stirling) - count
    return slope
