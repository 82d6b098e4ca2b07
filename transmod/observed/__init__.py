"""What only a chain of observed states does. Importing it registers its part in the shared steps."""

from transmod.observed import comparisons, null_draws, predictions, search, simulation

__all__ = ["comparisons", "null_draws", "predictions", "search", "simulation"]
