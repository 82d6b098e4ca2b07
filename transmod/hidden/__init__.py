"""What only a chain of hidden states does. Importing it registers its part in the shared steps."""

from transmod.hidden import (
    comparisons,
    decoding,
    emissions,
    forecast,
    labels,
    predictions,
    search,
    separation,
    simulation,
)

__all__ = [
    "comparisons",
    "decoding",
    "emissions",
    "forecast",
    "labels",
    "predictions",
    "search",
    "separation",
    "simulation",
]
