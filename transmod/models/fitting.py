"""From a model and options to results."""

import warnings
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from statsmodels.tools.sm_exceptions import ConvergenceWarning

from transmod.arrays import Array
from transmod.checks import check_choice, check_count, check_options
from transmod.components.sample import nesting
from transmod.estimation import rules
from transmod.estimation.coordinates import Coordinates
from transmod.estimation.effects import Integrand
from transmod.estimation.estimate import Estimate, describe
from transmod.estimation.mixed import Start, fit_mixed, public_estimate
from transmod.estimation.optimise import Optimum
from transmod.inference.wald import linear_hypothesis
from transmod.models import marginal
from transmod.progress import Progress

if TYPE_CHECKING:
    from transmod.models.base import PanelModel

Constraints = tuple[Array, Array]


@dataclass(frozen=True)
class Settings:
    """The options of a fit."""

    cov_type: str | None = None
    cov_kwds: Mapping[str, Any] | None = None
    n_starts: int | None = None
    n_quad: int | None = None
    rng: Any = None
    penalty: str | None = None
    maxiter: int = 200
    progress: bool = True
    warn: bool = True
    aligned: bool = False
    """Whether hidden states take the labels of the start's nearest states, instead of being sorted."""
    tick: Callable[[], object] = field(default=lambda: None)

    @classmethod
    def read(cls, **options: Any) -> "Settings":
        check_options(
            options,
            ["cov_type", "cov_kwds", "n_starts", "n_quad", "rng", "penalty", "maxiter", "progress", "disp"],
        )
        shown = bool(options.pop("disp", True)) and bool(options.pop("progress", True))
        settings = cls(**{**options, "progress": shown})
        check_choice("cov_type", settings.cov_type, [None, "nonrobust", "cluster"])
        check_choice("penalty", settings.penalty, [None, "firth"])
        check_options(settings.cov_kwds or {}, ["groups"])
        if settings.cov_kwds and settings.cov_type == "nonrobust":
            raise ValueError("cov_kwds names a cluster, which needs cov_type='cluster'.")
        for name in ("n_starts", "n_quad", "maxiter"):
            if getattr(settings, name) is not None:
                check_count(name, getattr(settings, name), 0 if name == "maxiter" else 1)
        return settings

    def repeatable(self) -> dict[str, Any]:
        """What a refit needs in order to be the same kind of fit."""
        return {
            name: getattr(self, name) for name in ("cov_type", "cov_kwds", "n_starts", "n_quad", "penalty")
        }


def read_constraints(model: "PanelModel", constraints: Any) -> Constraints:
    left, right = linear_hypothesis(model.layout.names, constraints, model.learned["omitted"])
    n_fixed = len(model.layout.coefficients)
    if left[:, n_fixed:].any():
        raise ValueError(
            "Constraints are on coefficients. To remove a random effect, take it out of the formula."
        )
    return left[:, :n_fixed], right


def read_params(model: "PanelModel", given: Any, exact: bool) -> Array:
    """A full vector, from a vector or from a mapping of natural values and named parameters."""
    layout = model.layout
    if (
        isinstance(given, pd.Series)
        and given.index.inferred_type == "string"
        and set(given.index) != set(layout.names)
    ):
        given = given.to_dict()
    if not isinstance(given, Mapping):
        return marginal.finite_params(model, given)
    natural = {name: value for name, value in given.items() if name not in layout.names and name != "sd"}
    coordinates = model.coordinates
    params = coordinates.beta(coordinates.z(model.natural_start(natural, exact)))
    if layout.random:
        scales = model.integrand(coordinates).scales[: len(layout.random)]
        sds = np.asarray(given.get("sd", 0.7 * scales), dtype=float)
        if sds.ndim > 1 or sds.size not in (1, len(scales)) or not (sds >= 0).all():
            raise ValueError(f"'sd' needs one standard deviation, or one for each of {layout.random}.")
        rest = np.zeros(len(layout.names) - len(params) - len(scales))
        params = np.concatenate([params, np.log(np.maximum(sds * np.ones(len(scales)), 1e-30)), rest])
    elif "sd" in given:
        raise ValueError(
            "'sd' is for random effects, and the model has none. A response's is named like 'x.sd'."
        )
    for name in set(given) & set(layout.names):
        params[layout.names.index(name)] = given[name]
    return marginal.finite_params(model, params)


def fix(model: "PanelModel", given: Any, n_quad: int | None) -> Any:
    with np.errstate(all="ignore"):
        point = read_params(model, given, exact=True)
        nothing = np.zeros((len(point), 0))
        estimate = Estimate(
            point,
            nothing,
            nothing,
            0 * point,
            model.loglike(point, n_quad),
            True,
            0,
            {"fixed": True, "n_quad": n_quad},
        )
    return model.results_class.wrapped(
        model,
        estimate,
        {
            "settings": Settings(n_quad=n_quad).repeatable(),
            "constraints": None,
            "cov_type": "none",
            "k_params": len(point),
        },
    )


def fit(model: "PanelModel", given: Any, settings: Settings, constraints: Constraints | None) -> Any:
    """``constraints`` are on the coefficients."""
    weighted = model.options["sampling_weights"] is not None
    cov_type = settings.cov_type or ("cluster" if weighted or settings.cov_kwds else "nonrobust")
    if settings.n_quad is not None and model.layout.random:
        # Refuse too many nodes before any work.
        rules.gauss_hermite(settings.n_quad, len(model.layout.random))
    clusters = _clusters(model, settings) if cov_type == "cluster" else None
    with np.errstate(all="ignore"), Progress("Fitting", settings.progress) as tick:
        settings = replace(settings, tick=tick)
        coordinates = model.coordinates if constraints is None else model.constrained(constraints)
        start = None if given is None else read_params(model, given, exact=False)
        estimate, scores, publish = (_fit_random if model.layout.random else _fit_fixed)(
            model, coordinates, start, settings
        )
        scale = model.sample.weights.scale
        if clusters is None:
            estimate = replace(estimate, root=estimate.root / np.sqrt(scale))
        else:
            estimate = estimate.clustered(*clusters(scores()))
        k_params = len(estimate.point) - estimate.n_unidentified
        estimate = publish(replace(estimate, llf=estimate.llf * scale))
    if not estimate.converged and settings.warn:
        message = "The fit did not converge. Raise maxiter, give other start_params, or simplify the model."
        if estimate.details.get("runaway"):
            message = (
                "The fit did not converge: a random effect or its loading grows without bound, as when it "
                "decides a state outright. Remove that effect, or condition on first(y) instead of "
                "modelling the first state."
            )
        warnings.warn(message, ConvergenceWarning, stacklevel=3)
    if estimate.flat.size:
        model.finite_points[marginal.fingerprint(estimate.shown)] = estimate.point
    record = {
        "settings": settings.repeatable(),
        "constraints": constraints,
        "cov_type": cov_type,
        "k_params": k_params,
    }
    return model.results_class.wrapped(model, estimate, record)


Fitted = tuple[Estimate, Callable[[], Array], Callable[[Estimate], Estimate]]
"""An estimate in the optimiser's coordinates, its scores by unit, and the way to the users' parameters."""


def _relabelling(
    model: "PanelModel", coordinates: Coordinates, point: Array, start: Array | None, settings: Settings
) -> tuple[Array, Array] | None:
    like = model.working(start) if settings.aligned and start is not None else None
    return model.relabelling(coordinates.w(point), like) if coordinates.constraints is None else None


def _pooled(
    model: "PanelModel", coordinates: Coordinates, start: Array | None, settings: Settings
) -> tuple[Optimum, dict[str, Any]]:
    optimum, details = model.maximise(coordinates, None if start is None else model.working(start), settings)
    change = _relabelling(model, coordinates, optimum.point, start, settings)
    if change is not None:
        point = coordinates.z(change[0] @ coordinates.w(optimum.point) + change[1])
        moves = np.array(
            [
                coordinates.z(change[0] @ (coordinates.w(axis) - coordinates.w(0 * axis)))
                for axis in np.eye(len(point))
            ]
        )
        back = np.linalg.inv(moves)
        optimum = replace(optimum, point=point, hessian=back @ optimum.hessian @ back.T)
    return optimum, details


def _fit_fixed(
    model: "PanelModel", coordinates: Coordinates, start: Array | None, settings: Settings
) -> Fitted:
    optimum, details = _pooled(model, coordinates, start, settings)
    estimate = describe(coordinates.objective(model.total), optimum, coordinates.rivals)
    estimate.details.update(details)
    return (
        estimate,
        lambda: coordinates.pull(model.likelihood.by_group(coordinates.w(estimate.point))[1][0]),
        lambda found: found.mapped(coordinates.beta(found.point), coordinates.jacobian),
    )


def _fit_random(
    model: "PanelModel", coordinates: Coordinates, start: Array | None, settings: Settings
) -> Fitted:
    if settings.penalty is not None:
        raise ValueError("penalty='firth' is for models without random effects.")
    if np.count_nonzero(model.likelihood.sizes) < 2:
        raise ValueError(f"Random effects need at least two values of {model.random_column!r}. Remove them.")
    integrand, layout = model.integrand(coordinates), model.layout
    pooled, details = _pooled(model, coordinates, start, settings)
    factor = 0.7 * np.eye(*layout.covariance.free.shape) * integrand.scales[:, None]
    # The random effects may bring a probability back from the boundary.
    is_logit = model.by_part(lambda part: part in ("transition", "initial"))[coordinates.pivots]
    inside = np.where(
        is_logit & (np.abs(np.diagonal(pooled.hessian)) < 1e-4), np.clip(pooled.point, -20, 20), pooled.point
    )
    points = [inside]
    if start is not None:
        factor = layout.covariance.factor(start[len(layout.coefficients) :])
        # At zero spread the gradient vanishes by symmetry, so that would never move.
        factor += (
            0.05
            * np.eye(*factor.shape)
            * integrand.scales[:, None]
            * (np.abs(factor) < 1e-3 * integrand.scales[:, None])
        )
        points += [coordinates.z(model.working(start))] * bool(integrand.multimodal.any())
    if settings.n_starts != 1:
        points += [coordinates.z(w) for w in model.other_starts(coordinates.w(inside))]
    starts = [Start(integrand.theta(point, factor), pooled.hessian) for point in points]
    found = fit_mixed(integrand, starts, settings.n_quad, settings.maxiter, settings.tick)
    size = coordinates.size
    change = _relabelling(model, coordinates, found.estimate.point[:size], start, settings)
    if change is not None:
        starts = [Start(_relabelled(integrand, found.estimate.point, *change), pooled.hessian)]
        found = fit_mixed(integrand, starts, settings.n_quad, settings.maxiter, settings.tick)
    if not found.estimate.converged and not found.estimate.llf > pooled.value - 1 and settings.maxiter > 25:
        raise ValueError(
            "The fit with random effects reached no proper maximum. They may decide a state or a response "
            "outright. Use fewer of them."
        )
    found.estimate.details.update(details)
    return (
        found.estimate,
        lambda: found.marginal.by_group(found.estimate.point, 1)[1],
        lambda estimate: public_estimate(integrand, estimate),
    )


def _relabelled(integrand: Integrand, theta: Array, matrix: Array, offset: Array) -> Array:
    coordinates, directions = integrand.coordinates, integrand.directions
    moved = np.linalg.lstsq(directions, matrix @ directions @ integrand.factor(theta), rcond=None)[0]
    factor = np.linalg.cholesky(moved @ moved.T + np.diag((0.02 * integrand.scales) ** 2))
    return integrand.theta(coordinates.z(matrix @ coordinates.w(theta[: coordinates.size]) + offset), factor)


def _clusters(model: "PanelModel", settings: Settings) -> Callable[[Array], tuple[Array, Array]]:
    """A function from the units' scores to the clusters' scores and multiplicities."""
    sample, column = model.sample, (settings.cov_kwds or {}).get("groups")
    units, panel = sample.units, sample.panel
    rows = np.flatnonzero(sample.modelled)
    used = np.unique(units.of_group[panel.group[rows]])
    multiplicity, weights, cluster = units.frequency[used], units.weights[used], np.arange(len(used))
    if not isinstance(column, Hashable):
        raise ValueError("cov_kwds={'groups': ...} takes the name of a column.")
    if column in (None, units.labels.name):
        weights = weights / multiplicity
    else:
        codes = nesting(panel, column, rows, "a cluster must hold whole groups")[0]
        of_unit = np.zeros(len(units.labels), dtype=int)
        of_unit[units.of_group[codes >= 0]] = codes[codes >= 0]
        if (of_unit[units.of_group[codes >= 0]] != codes[codes >= 0]).any():
            raise ValueError(
                f"Column {column!r} varies within {units.labels.name!r}: a cluster must hold whole subjects."
            )
        cluster, multiplicity = of_unit[used], np.ones(codes.max() + 1)
    if multiplicity.sum() < 2:
        raise ValueError(
            f"Cluster errors need at least two clusters, but {column or panel.groups or 'the data'!r} gives "
            "one. Use cov_type='nonrobust', or give groups=."
        )

    def add_up(scores: Array) -> tuple[Array, Array]:
        sums = np.zeros((len(multiplicity), scores.shape[1]))
        np.add.at(sums, cluster, scores[used] * weights[:, None])
        return sums, multiplicity

    return add_up
