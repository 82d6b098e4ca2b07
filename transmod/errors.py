"""The two failures that are statistical outcomes. Any other exception is bad input or a bug."""


class FitError(ValueError):
    """The model could not be fitted to these data, as when no start reaches a proper maximum."""


class NoAnswerError(ValueError):
    """The fit has no answer to this question, such as the stationary law of a chain that changes with age."""
