"""The two failures that are statistical outcomes. Any other exception is bad input or a bug."""

import inspect
import warnings


class FitError(ValueError):
    """The model could not be fitted to these data, as when no start reaches a proper maximum."""


class NoAnswerError(ValueError):
    """The fit has no answer to this question, such as the stationary law of a chain that changes with age."""


class NotNested(NoAnswerError):
    """Two fits have no likelihood-ratio test."""


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    """Warn at the caller's line, however deep in the package the cause is."""
    frame, level = inspect.currentframe(), 1
    while frame is not None and frame.f_globals.get("__name__", "").startswith("transmod."):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level)
