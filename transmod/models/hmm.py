"""A hidden Markov model over many tracks."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import patsy

from transmod import storage
from transmod.components.responses import as_family
from transmod.components.states import as_list
from transmod.core.spec import frame_from_arrays
from transmod.data.formula import quote
from transmod.hidden.problem import HiddenProblem
from transmod.models.arguments import Arguments, Result, public, with_parameters
from transmod.models.base import PanelModel
from transmod.models.hidden_results import HMMPooledResults

_OPTIONS = """
k_states : int
    The number of states, 2 by default. They count from 0.
states : list, optional
    Names for the states, in place of ``k_states``. Unless other options tell the states apart, the first
    name goes to the state with the lowest mean.
family : str, Family or list
    One for each formula, or one for all. ``"gaussian"`` by default.
transition : str
    The formula of every move's log odds against staying, such as ``"~ z + (1 | id)"``.
by_move : dict, optional
    Terms for one move alone, on top of those in ``transition``, such as ``{("well", "ill"): "~ age"}``.
initial : {"estimated", "stationary", "conditional"}, formula or dict
    The law of the first state, which a dict such as ``{"well": 1}`` fixes.
    ``"conditional"`` estimates it too, and accepts the bias of treating a
    first response that is only a lag as unrelated to the random effects.
order : {0, 1, 2}
    Of the hidden chain. Order 0 is a mixture, whose first rows have their own law only if ``initial`` is
    a formula. With order 2, a track's second state is drawn as if its first had lasted two steps, unless
    the start is stationary.
sort_by : str, optional
    The emission parameter that orders the states, such as ``"x.sd"``. By default, the first mean.
known_states : str
    A column with the state where it is known, and missing values elsewhere.
exact : state, list or False
    The absorbing states whose time of entry is known, from ``known_states`` or an emission mask.
censored : dict
    Labels in ``known_states`` that stand for a set of states.
restart : bool
    Begin a new track where a transition covariate is unknown. By default that is an error. With a lagged
    response and random effects, also go on after a missing response.
correlated : bool
    Whether the random effects of different logits correlate. By default they do not.
missing : {"drop", "complete", "raise"}
    By default a missing response has density one, and the chain moves on.
"""


def _public(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    return public(function, also=_OPTIONS)


class HMMPooled(PanelModel[HMMPooledResults]):
    """A hidden Markov model whose parameters are pooled over tracks, fully, by covariates or at random.

    Most users call ``from_formula``, with one emission formula or a list of them, and the same options.

    Parameters
    ----------
    endog : array_like
        One column for each response.
    exog : array_like, optional
        Covariates of each response's first parameter. There is always an intercept.
    exog_transition : array_like, optional
        Covariates of the transitions.

    References
    ----------
    Zucchini, W., MacDonald, I. L. and Langrock, R. (2016). Hidden Markov Models for Time Series, 2nd
    edition. CRC Press.

    Examples
    --------
    >>> import transmod as tm
    >>> tracks = tm.datasets.load_pooling("complete")
    >>> model = tm.HMMPooled.from_formula("x ~ 1", tracks, groups="id", time="t", k_states=2)
    >>> model.fit().emission_params()["estimate"].round().tolist()
    [15.0, 59.0, 10.0, 40.0]
    """

    _kind = HiddenProblem
    _results_class = HMMPooledResults
    _problem: HiddenProblem

    @public
    def __init__(
        self,
        endog: Any,
        exog: Any = None,
        exog_transition: Any = None,
        *,
        groups: Any = None,
        time: Any = None,
        step: Any = None,
        tolerance: Any = None,
        k_states: int = 2,
        states: Sequence[Any] | None = None,
        family: Any = "gaussian",
        transition: str = "~ 1",
        by_move: Mapping[tuple[Any, Any], str] | None = None,
        initial: str | Mapping[Any, float] = "estimated",
        order: int = 1,
        known_states: Any = None,
        sort_by: str | None = None,
        absorbing: Any = None,
        forbidden: Any = None,
        moves: Any = None,
        exact: Any = None,
        censored: Mapping[Any, Any] | None = None,
        restart: bool = False,
        infer_covariates: bool = True,
        other_groups: str = "all",
        correlated: bool | None = None,
        freq_weights: Any = None,
        sampling_weights: Any = None,
        missing: str = "drop",
    ) -> None:
        options = self._options(locals())
        frame, responses, covariates = frame_from_arrays(endog, exog)
        names: list[str] = []
        if exog_transition is not None:
            frame, _, names = frame_from_arrays(frame, exog_transition, stem="z")
            options["transition"] = "~ " + " + ".join(["1", *map(quote, names)])
        right, left = " + ".join(["1", *map(quote, covariates)]), list(map(quote, responses))
        if as_family(as_list(family)[0]).multivariate:
            left = [" + ".join(left)]
        self._problem = HiddenProblem.from_frame(
            [f"{name} ~ {right}" for name in left],
            frame,
            options,
            {},
            arrays={"endog": responses, "exog": covariates, "exog_transition": names},
        )

    __doc__ = with_parameters(__doc__, inspect.signature(__init__).parameters, _OPTIONS)

    @classmethod
    @_public
    def from_formula(
        cls,
        formula: str | Sequence[str],
        data: Any,
        subset: Any = None,
        *,
        eval_env: int | patsy.EvalEnvironment = 0,
        groups: Any = None,
        time: Any = None,
        step: Any = None,
        tolerance: Any = None,
        k_states: int = 2,
        states: Sequence[Any] | None = None,
        family: Any = "gaussian",
        transition: str = "~ 1",
        by_move: Mapping[tuple[Any, Any], str] | None = None,
        initial: str | Mapping[Any, float] = "estimated",
        order: int = 1,
        known_states: Any = None,
        sort_by: str | None = None,
        absorbing: Any = None,
        forbidden: Any = None,
        moves: Any = None,
        exact: Any = None,
        censored: Mapping[Any, Any] | None = None,
        restart: bool = False,
        infer_covariates: bool = True,
        other_groups: str = "all",
        correlated: bool | None = None,
        freq_weights: Any = None,
        sampling_weights: Any = None,
        missing: str = "drop",
    ) -> Self:
        """Build a model from a formula for each response, and data with one row for each track and time.

        Parameters
        ----------
        formula : str or list of str
            A patsy formula, which may also hold ``lag``, ``lags``, ``first``, ``group_mean``, ``offset``
            and ``(1 | id)``. A formula is Python code and is run, so take it only from a source that you
            trust.
        data : DataFrame
            Or a polars frame, an Arrow table or a mapping of columns. The model keeps its own copy.

        Returns
        -------
        HMMPooled
            The model, ready for ``fit``.
        """
        return cls._from_formula(locals())

    @property
    def k_states(self) -> int:
        """The number of hidden states."""
        return self._problem.k_states


storage.register(HiddenProblem, HMMPooled._published)
