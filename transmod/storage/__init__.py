"""Saved fits.

A pickle of a model or of results is one call, ``transmod.storage.restore(state)``, where the state is made of
dicts, lists, scalars and NumPy arrays. That name and the keys of each format never change. Only the caller's
own functions, families and labels are pickled as objects.
"""

import copyreg
import os
import pickle
import shutil
import tempfile
from collections.abc import Callable
from importlib import metadata
from pathlib import Path
from typing import Any

from transmod.core.fit import Fit
from transmod.core.problem import Problem
from transmod.storage.state import FORMAT, fit_state, problem_state, rebuild

_KINDS: dict[str, tuple[type[Problem], Callable[[Any], Any]]] = {}


def register(kind: type[Problem], publish: Callable[[Any], Any]) -> None:
    """Let a kind of model be saved. ``publish`` puts its problem, or a fit of it, in its public class."""
    _KINDS[kind.name] = kind, publish
    copyreg.pickle(kind, _for_a_worker)


def _for_a_worker(item: Problem | Fit) -> Any:
    """Other processes get the same plain data as a file holds, and read the rows again."""
    if isinstance(item, Fit):
        return rebuild, (type(item.problem), fit_state(item))
    return rebuild, (type(item), problem_state(item))


copyreg.pickle(Fit, _for_a_worker)


def restore(state: dict[str, Any]) -> Any:
    """Rebuild a public model or results from a saved state of any format up to the current one."""
    if state["format"] > FORMAT or state["model"] not in _KINDS:
        raise ValueError(
            f"This fit was saved in format {state['format']}, by a newer transmod than this one "
            f"({metadata.version('transmod')}, format {FORMAT}). Upgrade transmod to open it."
        )
    kind, publish = _KINDS[state["model"]]
    return publish(rebuild(kind, state))


class _Call:
    """Pickles as ``restore(state)``."""

    def __init__(self, state: dict[str, Any]) -> None:
        self.state = state

    def __reduce__(self) -> Any:
        return restore, (self.state,)


def save(fit: Fit, fname: Any, remove_data: bool = False) -> None:
    """Save the fit to a path or an open binary file."""
    try:
        content = pickle.dumps(_Call(fit_state(fit, remove_data)), protocol=4)
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise ValueError(
            f"The fit cannot be saved: {error}. Define the formula's functions and families at the top of a "
            "module."
        ) from None
    if hasattr(fname, "write"):
        fname.write(content)
        return
    path = Path(fname).resolve()
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        draft = Path(folder) / path.name
        with draft.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        if path.exists():
            shutil.copymode(path, draft)
        draft.replace(path)


def load(fname: Any) -> Any:
    """Open a saved fit, from a path or an open binary file.

    The file is a pickle, and loading a pickle can run any code. Open only files from a source that you trust.

    Parameters
    ----------
    fname : path or file
        What ``save`` wrote.

    Returns
    -------
    MarkovLogitResults or HMMPooledResults
        The fit.
    """
    try:
        return pickle.loads(fname.read() if hasattr(fname, "read") else Path(fname).read_bytes())
    except (pickle.UnpicklingError, EOFError) as error:
        raise ValueError(f"{fname} is not a whole saved fit: {error}.") from None
