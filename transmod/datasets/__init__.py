"""Small example data sets, each in long form with one row for each subject and time."""

from importlib.resources import files

import numpy as np
import pandas as pd

from transmod.support.checks import check_choice

__all__ = ["load_pooling", "load_seizures", "load_wheeze"]


def _read(name: str) -> pd.DataFrame:
    with files(__name__).joinpath(f"{name}.csv").open("rb") as file:
        return pd.read_csv(file)


def load_wheeze() -> pd.DataFrame:
    """Yearly wheeze of 537 children in Steubenville, Ohio, from the Six Cities study.

    The columns are ``id``, ``age`` (7 to 10), ``wheeze`` (0 or 1) and ``smoke`` (whether the mother smoked at
    the start). The source is a table of counts of each pattern, so the ids are arbitrary.

    Returns
    -------
    DataFrame
        A row for each child and age.

    References
    ----------
    Fitzmaurice, G. M. and Laird, N. M. (1993). A likelihood-based method for analysing longitudinal binary
    responses. Biometrika 80, 141-151. The counts agree with ``ohio`` in the R package geepack.
    """
    table = _read("wheeze")
    children = table.loc[table.index.repeat(table["count"])]
    return pd.DataFrame(
        {
            "id": np.repeat(np.arange(len(children)), 4),
            "age": np.tile([7, 8, 9, 10], len(children)),
            "wheeze": children[["age7", "age8", "age9", "age10"]].to_numpy().ravel(),
            "smoke": np.repeat(children["smoke"].to_numpy(), 4),
        }
    )


def load_seizures() -> pd.DataFrame:
    """Seizure counts of 59 patients with epilepsy, in four successive two-week periods.

    The columns are ``id``, ``period``, ``seizures``, ``treatment`` (placebo or progabide), ``baseline`` (the
    count in the eight weeks before) and ``age``.

    Returns
    -------
    DataFrame
        A row for each patient and period.

    References
    ----------
    Thall, P. F. and Vail, S. C. (1990). Some covariance models for longitudinal count data with
    overdispersion. Biometrics 46, 657-671. The counts agree with ``epil`` in the R package MASS.
    """
    long = pd.wide_to_long(_read("seizures"), "seizures", "id", "period").sort_index().reset_index()
    return long[["id", "period", "seizures", "treatment", "baseline", "age"]]


def load_pooling(kind: str = "complete") -> pd.DataFrame:
    """Simulated tracks with two hidden states, whose responses have means 15 and 60 and sds 10 and 40.

    The columns are ``id``, ``t``, ``x`` and ``true_state``. They follow the recipe of the "Longitudinal data"
    vignette of the R package LaMa.

    Parameters
    ----------
    kind : {"complete", "partial", "random"}
        200 tracks of 50 steps with one transition matrix; 5 of 200 whose matrices depend on a covariate
        ``z``; or 50 of 100 with a random effect on each logit.

    Returns
    -------
    DataFrame
        A row for each track and step.
    """
    check_choice("kind", kind, ["complete", "partial", "random"])
    return _read(f"pooling_{kind}")
