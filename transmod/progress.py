"""A progress bar that appears only once work has taken two seconds."""

import time
from typing import Any, Self

DELAY = 2.0


class Progress:
    """Call it after each step. tqdm starts a thread and a lock, so quick work never creates one."""

    def __init__(self, label: str, shown: bool = True, total: int | None = None) -> None:
        self._label, self._total, self._count = label, total, 0
        self._due = time.monotonic() + DELAY if shown else float("inf")
        self._bar: Any = None

    def __call__(self) -> None:
        self._count += 1
        if self._bar is not None:
            self._bar.update()
        elif time.monotonic() > self._due:
            from tqdm import tqdm

            self._bar = tqdm(
                desc=self._label, total=self._total, initial=self._count, unit=" steps", leave=False
            )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        if self._bar is not None:
            self._bar.close()
