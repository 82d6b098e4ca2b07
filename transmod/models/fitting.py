"""From a model and options to results."""

import warnings
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field, replace
from itertools import cycle
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from statsmodels.tools.sm_exceptions import ConvergenceWarning, PerfectSeparationWarning

from transmod.arrays import Array
from transmod.checks import check_choice, check_count, check_options
from transmod.components.clusters import Clusters
from transmod.data import columns
from transmod.errors import FitError
from transmod.estimation import rules
from transmod.estimation.coordinates import Coordinates
from transmod.estimation.effects import Integrand
from transmod.estimation.estimate import FAR, Estimate, describe
from transmod.estimation.mixed import Start, fit_mixed, marginal_at, most_promising, public_estimate
from transmod.estimation.optimise import Optimum
from transmod.estimation.search import same_states
from transmod.inference.wald import linear_hypothesis, parameter_name
from transmod.models import marginal
from transmod.progress import Progress

if TYPE_CHECKING:
    from transmod.models.base import PanelModel

Constraints = tuple[Array, Array]
SWAPPED = (
    "Under these constraints the hidden states change places. Their names mean the sorted states of the "
    "unconstrained fit, so check which state each constraint should name."
)
_STEEP = 10.0
"""This many logits for one standard deviation of a covariate is a step."""
_REPEATED = ("cov_type", "cov_kwds", "n_starts", "n_quad", "penalty", "use_t")


@dataclass(frozen=True)
class Settings:
    """The options of a fit."""

    cov_type: str | None = None
    cov_kwds: Mapping[str, Any] | None = None
    n_starts: int | None = None
    n_quad: int | None = None
    rng: Any = None
    penalty: str | None = None
    use_t: bool | None = None
    maxiter: int = 200
    progress: bool = True
    warn: bool = True
    aligned: bool = False
    """Whether hidden states take the labels of the start's nearest states, instead of being sorted."""
    reference: Array | None = None
    """The working coefficients of a fit whose hidden states a constrained one must keep."""
    tick: Callable[[str], object] = field(default=lambda _: None)

    @classmethod
    def read(cls, **options: Any) -> "Settings":
        check_options(options, [*_REPEATED, "rng", "maxiter", "progress", "disp", "method", "full_output"])
        if options.pop("method", "newton") != "newton":
            raise ValueError(
                "method can only be 'newton': the fit has exact Hessians, and picks its own starts."
            )
        if not options.pop("full_output", True):
            raise ValueError("full_output cannot be turned off: mle_retvals is always there.")
        shown = [options.pop(name, True) for name in ("disp", "progress")]
        if options.get("maxiter", 0) is None:
            del options["maxiter"]
        settings = cls(**{**options, "progress": all(shown)})
        check_choice("use_t", settings.use_t, [None, True, False])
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
        return {name: getattr(self, name) for name in _REPEATED}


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
    given = {parameter_name(layout.names, name): value for name, value in given.items()}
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


def _not_given(model: "PanelModel", given: Any) -> list[str]:
    """The parameters that a mapping neither names nor covers by a natural value."""
    if not isinstance(given, Mapping) and not (
        isinstance(given, pd.Series) and given.index.inferred_type == "string"
    ):
        return []
    layout = model.layout
    keys = {parameter_name(layout.names, key) for key in given.keys()}  # noqa: SIM118
    owners = {name: layout.terms[name][0] for name in layout.coefficients}
    owners |= {f"log_sd[{name}]": "sd" for name in layout.random}
    return [name for name in layout.names if name not in keys and owners.get(name) not in keys]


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
    if guessed := _not_given(model, given):
        values = ", ".join(f"{name} = {point[model.layout.names.index(name)]:.4g}" for name in guessed[:30])
        estimate.details["note"] = f"fix was not given {len(guessed)} parameters, and has used {values}."
        warnings.warn(estimate.details["note"], stacklevel=3)
    return model.results_class.wrapped(
        model,
        estimate,
        {
            "n_clusters": None,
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
    cluster = (settings.cov_kwds or {}).get("groups")
    if not isinstance(cluster, Hashable) or isinstance(cluster, tuple):
        model, cluster = model.with_column("cluster", cluster)
        settings = replace(settings, cov_kwds={"groups": cluster})
    clusters = Clusters.read(model.sample, cluster) if cov_type == "cluster" else None
    with np.errstate(all="ignore"), Progress("Fitting", settings.progress) as tick:
        settings = replace(settings, tick=tick)
        coordinates = model.coordinates if constraints is None else model.constrained(constraints)
        start = None if given is None else read_params(model, given, exact=False)
        if constraints is not None and model.is_hidden and len(model.space) > 1:
            start, settings = _with_reference(model, start, settings)
        estimate, scores, publish = (_fit_random if model.layout.random else _fit_fixed)(
            model, coordinates, start, settings
        )
        scale = model.sample.weights.scale
        if clusters is None:
            estimate = replace(estimate, root=estimate.root / np.sqrt(scale))
        else:
            estimate = estimate.clustered(clusters.add_up(scores()), clusters.multiplicity)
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
    if model.is_hidden and (names := _step_functions(model, estimate)):
        estimate.details["note"] = (
            f"{', '.join(names)} separates the hidden moves, so their probability is a step function of it "
            "and its errors mean nothing. The states can absorb such a step by chance: drop the term, or "
            "use fewer states."
        )
        if settings.warn:
            warnings.warn(estimate.details["note"], PerfectSeparationWarning, stacklevel=3)
    record = {
        "settings": settings.repeatable(),
        "constraints": constraints,
        "cov_type": cov_type,
        "k_params": k_params,
        "aligned": settings.aligned,
        "n_clusters": None if clusters is None else columns.plain(clusters.multiplicity.sum()),
    }
    return model.results_class.wrapped(model, estimate, record)


def _with_reference(
    model: "PanelModel", start: Array | None, settings: Settings
) -> tuple[Array | None, Settings]:
    """Constraints name the states of the unconstrained fit, so start there and keep those states."""
    if not settings.aligned or start is None:
        try:
            free = fit(model, start, replace(settings, warn=False, progress=False), None)
        except FitError:  # Only the constraints give this model a maximum, so they define its states.
            return start, settings
        start = free.estimate.pulled_back
    return start, replace(settings, reference=model.working(start))


def _step_functions(model: "PanelModel", estimate: Estimate) -> list[str]:
    """The transitions' slopes that are too steep for the data to bound, on moves that do occur."""
    part, matrix = model.layout.parts["transition"], model.sample.designs["transition"].matrix
    found = []
    for name, column in part.labelled("fixed").items():
        if name in model.layout.terms and matrix.shape[1] > len(matrix):
            number = model.layout.names.index(name)
            slope, spread = abs(estimate.point[number]), matrix[column].std()
            unbounded = estimate.flat[number].any() or slope < 2 * np.linalg.norm(estimate.root[number])
            if slope * spread > _STEEP and unbounded and len(np.unique(matrix[column])) > 2:
                equation = next(row for row, labels in enumerate(part.labels) if name in labels)
                eta = model.layout.eta("transition", matrix, estimate.point, None, np.zeros(1, dtype=int))[
                    equation
                ]
                if eta.min() < -FAR and eta.max() > -FAR / 2:
                    found.append(name)
    return found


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
    estimate = describe(coordinates.objective(model.total), optimum, coordinates)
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
        raise FitError(f"Random effects need at least two values of {model.random_column!r}. Remove them.")
    integrand, layout = model.integrand(coordinates), model.layout
    pooled, details = _pooled(model, coordinates, start, replace(settings, reference=None))
    identity = np.eye(*layout.covariance.free.shape) * integrand.scales[:, None]
    # The random effects may bring a probability back from the boundary.
    is_logit = model.by_part(lambda part: part in ("transition", "initial"))[coordinates.pivots]
    inside = np.where(
        is_logit & (np.abs(np.diagonal(pooled.hessian)) < 1e-4), np.clip(pooled.point, -20, 20), pooled.point
    )
    points, factor = [inside], 0.7 * identity
    if start is not None:
        factor = layout.covariance.factor(start[len(layout.coefficients) :])
        # At zero spread the gradient vanishes by symmetry, so that would never move.
        factor += 0.05 * identity * (np.abs(factor) < 1e-3 * integrand.scales[:, None])
        own = coordinates.z(model.working(start))
        own = np.where(is_logit, np.clip(own, -20, 20), own)
        if integrand.multimodal.any() or settings.reference is not None:
            points = [own] if settings.n_starts == 1 or settings.reference is not None else [own, inside]
    starts = [Start(integrand.theta(point, factor), pooled.hessian) for point in points]
    others = (
        []
        if settings.n_starts == 1 or settings.reference is not None
        else model.other_starts(coordinates.w(inside), settings)
    )
    if others:
        # A wide spread lets each group pick a state as its level, so narrower ones are tried too.
        starts += [
            Start(integrand.theta(coordinates.z(w), share * identity), pooled.hessian)
            for w, share in zip(others, cycle([0.3, 0.45, 0.2]))
        ]
        starts, details = most_promising(integrand, starts, int(start is not None), settings.tick)
    found = fit_mixed(integrand, starts, settings.n_quad, settings.maxiter, settings.tick)
    if start is not None and settings.maxiter:
        # The rough first stage can lead away from a good start. The fit must not end below it.
        close = Start(integrand.theta(own, factor), pooled.hessian, is_close=True)
        if (
            found.estimate.llf
            < marginal_at(integrand, close.theta, settings.n_quad)(close.theta, 0).value - 0.02
        ):
            found = fit_mixed(integrand, [close], settings.n_quad, settings.maxiter, settings.tick)
    if settings.reference is not None:
        tracks: Any = model.sources[0]
        ours = tracks.occupancy(coordinates.w(found.estimate.point[: coordinates.size]))
        if not same_states(tracks.occupancy(settings.reference), ours):
            raise FitError(SWAPPED)
    size = coordinates.size
    change = _relabelling(model, coordinates, found.estimate.point[:size], start, settings)
    if change is not None:
        starts = [Start(_relabelled(integrand, found.estimate.point, *change), pooled.hessian)]
        found = fit_mixed(integrand, starts, settings.n_quad, settings.maxiter, settings.tick)
    if not found.estimate.converged and not found.estimate.llf > pooled.value - 1 and settings.maxiter > 25:
        raise FitError(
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
