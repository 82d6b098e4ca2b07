"""The results of ``MarkovLogit``."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any

import pandas as pd

from transmod.inference import observed
from transmod.inference.uncertainty import Answer
from transmod.models.results import PanelResults

if TYPE_CHECKING:
    from transmod.models.markov_logit import MarkovLogit


class MarkovLogitResults(PanelResults):
    """A fitted ``MarkovLogit``. See ``PanelResults`` for what it shares with the hidden model."""

    model: "MarkovLogit"

    def _predictor(self, data: Any) -> tuple[Any, Any, pd.Index]:
        return (
            self.model.on(data, every_row=True),
            observed.predicted,
            pd.Index(self.model.states, name="state"),
        )

    def _prediction_answer(self, model: Any, answer: Answer) -> Answer:
        se = None
        if model.is_plain and self.estimate.root.size:
            se = (
                model.sample.panel.to_caller(
                    observed.predicted_se(model, self.estimate.point, self.estimate.root)
                ).ravel()[: len(answer.value)]
                + 0 * answer.value
            )
        return replace(answer, low=0.0, high=1.0, se=se)

    def transition_counts(self, order: int | None = None, by_time: bool = False) -> pd.DataFrame:
        """The model's ``transition_counts``."""
        return self.model.transition_counts(order, by_time)

    @property
    def resid_pearson(self) -> pd.Series | pd.DataFrame:
        """Pearson residuals. See ``residuals``."""
        return observed.residuals(self, kind="pearson")

    @property
    def resid_deviance(self) -> pd.Series:
        """Deviance residuals. See ``residuals``."""
        return observed.residuals(self, kind="deviance")

    resid_dev = resid_deviance

    @property
    def resid_response(self) -> pd.Series | pd.DataFrame:
        """The outcome less its probability. See ``residuals``."""
        return observed.residuals(self, kind="response")

    residuals = observed.residuals
    pred_table = observed.pred_table
    pseudo_residuals = observed.pseudo_residuals
    expected_transitions = observed.expected_transitions
    prevalence = observed.prevalence
