"""The table that estimates come back in."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import pandas as pd


class Table(pd.DataFrame):  # type: ignore[misc]
    """A DataFrame that also answers to the names of statsmodels' result objects."""

    @property
    def _constructor(self) -> Callable[..., pd.DataFrame]:
        return pd.DataFrame  # type: ignore[no-any-return]

    def __repr__(self) -> str:
        # In a terminal pandas would hide the middle columns, which in a test hold the p-values.
        return str(self.to_string(max_rows=pd.get_option("display.max_rows"), show_dimensions="truncate"))

    @classmethod
    def at_any_level(cls, make: Callable[[Any], "Table"], intervals: Any) -> "Table":
        """``make(intervals)``, which ``summary_frame`` can call again with another ``alpha``."""
        table = make(intervals)
        object.__setattr__(table, "_at_level", lambda alpha: make(replace(intervals, alpha=alpha)))
        return table

    def summary_frame(self, alpha: float | None = None) -> pd.DataFrame:
        """The table as a plain DataFrame, with its intervals at another level if ``alpha`` is given."""
        if alpha is None:
            return pd.DataFrame(self)
        if "_at_level" not in vars(self) or not 0 < alpha < 1:
            raise ValueError(
                f"This table cannot take alpha={alpha!r}. Give a level to the call that made it."
            )
        return pd.DataFrame(self._at_level(alpha))

    summary = summary_frame
    table = property(summary_frame)
    margeff = predicted = property(lambda self: self["estimate"].to_numpy())
    margeff_se = property(lambda self: self["se"].to_numpy())
    pvalues = property(lambda self: self["pvalue"].to_numpy())

    def conf_int(self, alpha: float | None = None) -> pd.DataFrame:
        """The lower and upper limits."""
        return self.summary_frame(alpha)[["lower", "upper"]]
