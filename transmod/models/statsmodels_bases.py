"""statsmodels' base classes, with a stub in their place for type checkers.

statsmodels has no annotations, and a class with an untyped base is taken to have every attribute.
"""

from typing import TYPE_CHECKING, Any

__all__ = ["LikelihoodModel", "LikelihoodModelResults", "LikelihoodResultsWrapper"]

if TYPE_CHECKING:

    class LikelihoodModel:
        def initialize(self) -> None: ...

    class LikelihoodModelResults: ...

    class LikelihoodResultsWrapper:
        def __init__(self, results: Any) -> None: ...

else:
    from statsmodels.base.model import LikelihoodModel, LikelihoodModelResults, LikelihoodResultsWrapper
