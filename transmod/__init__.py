"""Markov transition models and hidden Markov models for panel data, built on statsmodels."""

from transmod import datasets, families
from transmod.data.movement import steps_and_angles
from transmod.data.reshape import wide_to_long
from transmod.models.hidden_results import HMMPooledResults
from transmod.models.hmm import HMMPooled
from transmod.models.hypotheses import compare
from transmod.models.markov_logit import MarkovLogit
from transmod.models.markov_results import MarkovLogitResults
from transmod.storage import load
from transmod.support.errors import FitError, NoAnswerError

__version__ = "0.1.0"

__all__ = [
    "FitError",
    "HMMPooled",
    "HMMPooledResults",
    "MarkovLogit",
    "MarkovLogitResults",
    "NoAnswerError",
    "compare",
    "datasets",
    "families",
    "load",
    "steps_and_angles",
    "wide_to_long",
]
