"""A Markov chain of observed states, fitted as a regression on its own past."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import pandas as pd
import patsy

from transmod import storage
from transmod.core.spec import frame_from_arrays
from transmod.data.formula import quote
from transmod.models.arguments import Arguments, Result, public, with_parameters
from transmod.models.base import PanelModel
from transmod.models.markov_results import MarkovLogitResults
from transmod.observed.counts import to_panel, transition_counts
from transmod.observed.problem import ObservedProblem
from transmod.support.checks import check_count

_OPTIONS = """
states : list
    The states in order. By default the Categorical's order, else sorted.
family : {"multinomial", "ordinal"}
    Multinomial covers binary. Ordinal is ``link(P(Y <= k)) = cut - x'beta``.
link : {"logit", "probit", "cloglog"}
    The last two are for binary and ordinal outcomes.
reference : {"first", "stay"}
    What a multinomial's log odds are against.
nonproportional : str or list of str
    Ordinal terms whose effect differs by threshold.
initial : {"conditional", "estimated", "stationary"} or formula
    How the first states enter the likelihood. By default they are conditioned on.
gaps : {"drop", "sum"}
    Drop rows with an incomplete history, or sum over the unseen states. The default is ``"sum"`` with
    an absorbing state, random effects or ``censored``, else ``"drop"``.
restart : bool
    With random effects, go on after a gap that cannot be summed over, which biases the lags.
hold_back : int
    Steps of history that a row needs, if more than the order.
correlated : bool
    Whether the random effects of different logits correlate. By default only with ``reference="first"``.
missing : {"drop", "complete", "raise"}
    Drop a row if a term is missing, or if any column that a term reads is. The summary counts them.
"""


def _public(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    return public(function, also=_OPTIONS)


class MarkovLogit(PanelModel[MarkovLogitResults]):
    """A Markov chain of any order, as a regression of each state on earlier states and covariates.

    Most users call ``from_formula``, which takes the same options.

    Parameters
    ----------
    endog : array_like
        The state in each row.
    exog : array_like, optional
        Covariates. The model is ``endog ~ lags(endog, order) + exog``, with an intercept.
    order : int
        The order of the chain. With a formula it is the deepest lag of the outcome.

    References
    ----------
    Anderson, T. W. and Goodman, L. A. (1957). Statistical inference about Markov chains. Annals of
    Mathematical Statistics 28, 89-110.

    Examples
    --------
    >>> import transmod as tm
    >>> wheeze = tm.datasets.load_wheeze()
    >>> model = tm.MarkovLogit.from_formula("wheeze ~ lag(wheeze)", wheeze, groups="id", time="age")
    >>> model.fit().transition_matrix().round(3)  # doctest: +NORMALIZE_WHITESPACE
    to        0      1
    from
    0     0.913  0.087
    1     0.536  0.464
    """

    _kind = ObservedProblem
    _results_class = MarkovLogitResults
    _problem: ObservedProblem

    @public
    def __init__(
        self,
        endog: Any,
        exog: Any = None,
        order: int = 1,
        *,
        groups: Any = None,
        time: Any = None,
        step: Any = None,
        tolerance: Any = None,
        states: Sequence[Any] | None = None,
        family: str = "multinomial",
        link: str = "logit",
        reference: str = "first",
        nonproportional: str | Sequence[str] | None = None,
        initial: str | None = None,
        hold_back: int | None = None,
        gaps: str | None = None,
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
        if len(responses) != 1:
            raise ValueError("endog must be one column of states.")
        outcome = quote(responses[0])
        history = f"lags({outcome}, {order})" if check_count("order", order, 0) else "1"
        self._problem = ObservedProblem.from_frame(
            f"{outcome} ~ {' + '.join([history, *map(quote, covariates)])}",
            frame,
            options,
            {},
            arrays={"endog": responses, "exog": covariates},
        )

    __doc__ = with_parameters(__doc__, inspect.signature(__init__).parameters, _OPTIONS)

    @classmethod
    @_public
    def from_formula(
        cls,
        formula: str,
        data: Any,
        subset: Any = None,
        *,
        eval_env: int | patsy.EvalEnvironment = 0,
        groups: Any = None,
        time: Any = None,
        step: Any = None,
        tolerance: Any = None,
        states: Sequence[Any] | None = None,
        family: str = "multinomial",
        link: str = "logit",
        reference: str = "first",
        nonproportional: str | Sequence[str] | None = None,
        initial: str | None = None,
        hold_back: int | None = None,
        gaps: str | None = None,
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
        """Build a model from a formula and data with one row for each subject and time.

        Parameters
        ----------
        formula : str
            A patsy formula, which may also hold ``lag``, ``lags``, ``first``, ``group_mean``, ``offset``
            and ``(1 | id)``. A formula is Python code and is run, so take it only from a source that you
            trust.
        data : DataFrame
            Or a polars frame, an Arrow table or a mapping of columns. The model keeps its own copy.

        Returns
        -------
        MarkovLogit
            The model, ready for ``fit``.
        """
        return cls._from_formula(locals())

    @classmethod
    @_public
    def from_counts(
        cls,
        table: Any,
        formula: str | None = None,
        *,
        states: Sequence[Any] | None = None,
        family: str = "multinomial",
        link: str = "logit",
        reference: str = "first",
        nonproportional: str | Sequence[str] | None = None,
        initial: str | None = None,
        hold_back: int | None = None,
        absorbing: Any = None,
        forbidden: Any = None,
        moves: Any = None,
        exact: Any = None,
        censored: Mapping[Any, Any] | None = None,
        gaps: str | None = None,
        correlated: bool | None = None,
        missing: str = "drop",
    ) -> Self:
        """Build a model from a published table of transitions.

        Parameters
        ----------
        table : DataFrame or array_like
            Counts with the origin in rows and the destination in columns, as ``transition_counts`` gives
            them. An index of several levels is a history, oldest first.
        formula : str, optional
            In terms of ``state``. By default, one law for each history.
        states : list, optional
            The table's own labels, in another order.

        Returns
        -------
        MarkovLogit
            The model, ready for ``fit``.
        """
        frame, found, depth = to_panel(table)
        options = cls._options(locals()) | {"groups": "cell", "time": "step", "freq_weights": "count"}
        options["states"] = found if states is None else states
        options["hold_back"] = depth if hold_back is None else hold_back
        formula = formula or f"state ~ lags(state, {depth})"
        return cls._from_formula({**options, "formula": formula, "data": frame, "eval_env": 0})

    @public
    def transition_counts(self, order: int | None = None, by_time: bool = False) -> pd.DataFrame:
        """Count the observed transitions.

        Parameters
        ----------
        order : int, optional
            The length of the history, oldest state first. By default the model's order, and at least 1.
        by_time : bool
            Add an outer index level for the time that each move leads into.

        Returns
        -------
        DataFrame
            With the origin in rows.
        """
        order = max(self.order, 1) if order is None else check_count("order", order)
        return transition_counts(self._problem, order, by_time)


storage.register(ObservedProblem, MarkovLogit._published)
