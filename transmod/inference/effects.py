"""Tables of effects and of parameters on their natural scale."""

from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from transmod.arrays import Array
from transmod.errors import NoAnswerError
from transmod.estimation import posterior
from transmod.families.circular import wrap
from transmod.inference import scenarios
from transmod.inference.chains import crossed
from transmod.inference.scenarios import At, Population, answer_at
from transmod.inference.tables import Table
from transmod.inference.uncertainty import Answer, Intervals, OfParams, tabulate

if TYPE_CHECKING:
    from transmod.components.responses import Response
    from transmod.models.results import PanelResults

_RANGES = {"identity": (-np.inf, np.inf), "log": (0, np.inf), "logit": (0, 1), "atanh": (-1, 1)}


def odds_ratios(results: "PanelResults", alpha: float = 0.05) -> Table:
    """The exponential of each coefficient of a logit, with its interval and p-value.

    In an ordinal model a ratio above one favours the higher states, and the cuts are left out.
    """
    model = results.model
    if model.options.get("link", "logit") != "logit":
        raise NoAnswerError(
            f"The coefficients of link={model.options['link']!r} are no log odds. Use get_margeff()."
        )
    ordinal = model.options["family"] == "ordinal"
    names = [
        name
        for name, (part, term) in model.layout.terms.items()
        if part in ("transition", "initial") and not (ordinal and (part, term) == ("transition", "Intercept"))
    ]
    names.sort(key=model.layout.names.index)
    with np.errstate(all="ignore"):
        ratios, limits = np.exp(results.params[names]), np.exp(results.conf_int(alpha).loc[names])
    return Table(
        {
            "estimate": ratios,
            "se": ratios * results.bse[names],
            "lower": limits[0],
            "upper": limits[1],
            "pvalue": results.pvalues[names],
        }
    )


def natural_parameters(
    results: "PanelResults", response: "Response", values: Any, n_rows: int, nodes: Array | None
) -> OfParams:
    """A response's (parameter, state, node, row) natural parameters at given covariates."""
    model = results.model
    rows = {name: design.evaluate(values, n_rows) for name, design in response.designs.items()}
    matrices = {name: model.determined(name, found.matrix)[:, found.index] for name, found in rows.items()}
    group = np.zeros(n_rows, dtype=int)

    def of_params(params: Array) -> Array:
        eta = [model.layout.eta(name, matrix, params, nodes, group) for name, matrix in matrices.items()]
        return np.array(np.broadcast_arrays(*response.family.natural(eta)))

    return of_params


def emission_params(
    results: "PanelResults", at: Any = None, *, contrast: Any = None, **options: Any
) -> Table:
    """Each emission parameter on its natural scale, indexed by ``parameter`` (such as ``"x.mean"``) and
    ``state``."""
    model: Any = results.model
    intervals = Intervals.read(options)
    links = [link for response in model.responses for link in response.family.parameters.values()]
    low, high = np.repeat(np.array([_RANGES[link] for link in links], dtype=float), model.k_states, axis=0).T
    if (
        at is None
        and contrast is None
        and (kept := results.kept("emission_params", intervals, low, high)) is not None
    ):
        return kept

    def of_response(response: "Response", one: At) -> tuple[Array, OfParams]:
        names = list(response.designs)
        rows = scenarios.population(model, scenarios.covariates(model, names), one, response.name)
        nodes, weights = scenarios.prior_nodes(model, names)

        def prepare(some: Population) -> OfParams:
            natural = natural_parameters(results, response, some.values, len(some), nodes)
            return lambda params: np.moveaxis((found := natural(params)).reshape(-1, *found.shape[2:]), 0, -1)

        value, function = scenarios.average(results, rows, weights, prepare, len(names) * model.k_states)
        # A replicate's angles stay beside those of the fit that it repeats, even across pi.
        if response.family.circular and not results.record.get("aligned"):
            value[: model.k_states] = wrap(value[: model.k_states])
        return value, function

    def question(one: At) -> Answer:
        values, functions = zip(*(of_response(response, one) for response in model.responses), strict=True)
        names = pd.Index(
            [name for response in model.responses for name in response.designs], name="parameter"
        )
        is_angle = [
            response.family.circular and number == 0
            for response in model.responses
            for number in range(len(response.designs))
        ]
        return Answer(
            crossed(names, pd.Index(model.states, name="state")),
            np.concatenate(values),
            lambda params: np.concatenate([function(params) for function in functions]),
            low,
            high,
            is_angle=np.repeat(is_angle, model.k_states),
        )

    return answer_at(results, question, at, contrast, intervals)


def _spreads(results: "PanelResults") -> slice:
    layout = results.model.layout
    if not layout.random:
        raise NoAnswerError("The model has no random effects. Add a term such as (1 | id) to a formula.")
    return slice(len(layout.coefficients), len(layout.coefficients) + len(layout.random))


def random_effects_sd(results: "PanelResults", **options: Any) -> Table:
    """The standard deviation of each random effect, indexed by the coefficient that varies.

    One that is estimated as zero has no Wald error, and a profile-likelihood upper limit. Test it
     with ``compare_lr_test``.
    """
    place, index = _spreads(results), pd.Index(results.model.layout.random, name="effect")
    sds = np.exp(results.params.to_numpy()[place])
    with np.errstate(all="ignore"):
        table = tabulate(
            results, Answer(index, sds, lambda params: np.exp(params[place]), 0.0), Intervals.read(options)
        )
    table.loc[sds == 0, "se"] = np.nan
    return table


def random_effects_corr(results: "PanelResults", **options: Any) -> Table:
    """The estimated correlations of the random effects, indexed by the two effects."""
    layout, start = results.model.layout, _spreads(results).stop
    pairs = layout.covariance.pairs
    place = slice(start, start + len(pairs[0]))
    index = pd.MultiIndex.from_arrays(
        [np.array(layout.random)[side] for side in pairs], names=["effect", "with"]
    )
    with np.errstate(all="ignore"):
        answer = Answer(
            index, np.tanh(results.params.to_numpy()[place]), lambda params: np.tanh(params[place]), -1.0, 1.0
        )
        return tabulate(results, answer, Intervals.read(options))


def group_effects(results: "PanelResults", data: Any = None) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Each group's random effects given its data, and their conditional standard deviations.

    They are posterior means, or after ``n_quad=1`` modes as in lme4. ``data`` may hold new groups.
    """
    place, model, point = _spreads(results), results.model, results.estimate.point
    model = model if data is None else model.on(model.with_fitted_groups(model.read_frame(data)))
    factor = model.layout.covariance.factor(point[place.start :])[: len(model.layout.random)]
    locate = (
        posterior.peak_and_spread if results.estimate.details["n_quad"] == 1 else posterior.mean_and_spread
    )
    with np.errstate(all="ignore"):
        centre, covariance = locate(*model.integrand_at(point))
    sds = np.sqrt(np.einsum("ad,gde,ae->ga", factor, covariance, factor))
    labels = model.sample.units.labels, pd.Index(model.layout.random, name="effect")
    return pd.DataFrame(centre @ factor.T, *labels), pd.DataFrame(sds, *labels)
