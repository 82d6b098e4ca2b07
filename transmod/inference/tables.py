"""The object that a likelihood-ratio test comes back in."""

from typing import Any, Self

import pandas as pd


class LRTest(tuple[float, float, int]):
    """A likelihood-ratio test, which unpacks as ``(statistic, pvalue, df)``.

    Attributes
    ----------
    method : str
        Where the p-value came from: ``"asymptotic"``, ``"simulated"`` or ``"chi-bar-squared"``.
    nobs : float
        The observations that both fits used.
    n_failed : int
        Simulated data sets that could not be fitted.
    """

    method: str
    nobs: float
    n_failed: int

    def __new__(cls, values: tuple[float, float, int], **details: Any) -> Self:
        test = super().__new__(cls, values)
        vars(test).update(details)
        return test

    @property
    def statistic(self) -> float:
        """Twice the difference in log-likelihood."""
        return self[0]

    @property
    def pvalue(self) -> float:
        """The p-value."""
        return self[1]

    @property
    def df(self) -> int:
        """The degrees of freedom."""
        return self[2]

    def summary_frame(self) -> pd.DataFrame:
        """The test as a table of one row.

        Returns
        -------
        DataFrame
            The statistic, its degrees of freedom, the p-value and the method.
        """
        details = {name: value for name, value in vars(self).items() if name != "n_failed" or value}
        return pd.DataFrame(
            {"statistic": self.statistic, "df": self.df, "pvalue": self.pvalue, **details},
            ["Wald test" if self.method == "Wald" else "LR test"],
        )

    def __repr__(self) -> str:
        return str(self.summary_frame().to_string())

    def _repr_html_(self) -> str:
        return str(self.summary_frame().to_html())
