"""A progress bar that appears only once work has taken two seconds."""

import sys
import time
from typing import Any, Self

DELAY = 2.0


def is_watched() -> bool:
    """Whether the errors' stream is a terminal or a notebook, and so no log."""
    in_notebook = type(sys.stderr).__module__.startswith("ipykernel")
    return in_notebook or bool(getattr(sys.stderr, "isatty", bool)())


class Progress:
    """Call it after each piece of work, with what such pieces are called.

    tqdm starts a thread and a lock, so quick work never creates one.
    """

    def __init__(self, label: str, shown: bool = True, total: int | None = None) -> None:
        self._label, self._total, self._count, self._unit = label, total, 0, ""
        self._due = time.monotonic() + DELAY if shown and is_watched() else float("inf")
        self._bar: Any = None

    def __call__(self, unit: str) -> None:
        if unit != self._unit:
            self._close()
            self._count, self._unit = 0, unit
        self._count += 1
        if self._bar is not None:
            self._bar.update()
        elif time.monotonic() > self._due:
            from tqdm import tqdm

            self._bar = tqdm(
                desc=self._label, total=self._total, initial=self._count, unit=f" {unit}", leave=False
            )

    def _close(self) -> None:
        if self._bar is not None:
            self._bar.close()
            self._bar = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._close()
