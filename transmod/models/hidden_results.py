"""The results of ``HMMPooled``."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from transmod.inference import effects, hidden, structure
from transmod.inference.uncertainty import Answer
from transmod.models.results import PanelResults
from transmod.plots import rows

if TYPE_CHECKING:
    from transmod.models.hmm import HMMPooled


class HMMPooledResults(PanelResults):
    """A fitted ``HMMPooled``. See ``PanelResults`` for what it shares with the observed model."""

    model: "HMMPooled"

    def _predictor(self, data: Any) -> tuple[Any, Any, pd.Index]:
        names = [name for response in self.model.responses for name in hidden.prediction_columns(response)]
        return self.model.on(data, every_row=True), hidden.predicted, pd.Index(names, name="response")

    def _prediction_answer(self, model: Any, answer: Answer) -> Answer:
        ranges = [
            response.family.mean_range
            for response in model.responses
            for _ in hidden.prediction_columns(response)
        ]
        low, high = np.tile(np.array(ranges, dtype=float).T, len(answer.value) // len(ranges))
        return replace(answer, low=low, high=high)

    emission_params = effects.emission_params
    decode = hidden.decode
    state_probs = hidden.state_probs
    sample_states = hidden.sample_states
    pseudo_residuals = hidden.pseudo_residuals
    test_states = structure.test_states

    plot_decoded = rows.plot_decoded
    plot_densities = rows.plot_densities
