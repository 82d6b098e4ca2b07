"""The options of a fit."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from transmod.support.arrays import Array
from transmod.support.checks import check_choice, check_count, check_options

_REPEATED = ("cov_type", "cov_kwds", "n_starts", "n_quad", "penalty", "use_t")


@dataclass(frozen=True)
class Settings:
    """The options of a fit."""

    cov_type: str | None = None
    cov_kwds: Mapping[str, Any] | None = None
    n_starts: int | None = None
    n_quad: int | None = None
    rng: Any = None
    penalty: str | None = None
    use_t: bool | None = None
    maxiter: int = 200
    progress: bool = True
    warn: bool = True
    aligned: bool = False
    """Whether hidden states take the labels of the start's nearest states, instead of being sorted."""
    reference: Array | None = None
    """The working coefficients of a fit whose hidden states a constrained one must keep."""
    tick: Callable[[str], object] = field(default=lambda _: None)

    def __post_init__(self) -> None:
        check_choice("use_t", self.use_t, [None, True, False])
        check_choice("cov_type", self.cov_type, [None, "nonrobust", "cluster"])
        check_choice("penalty", self.penalty, [None, "firth"])
        check_options(self.cov_kwds or {}, ["groups"])
        if self.cov_kwds and self.cov_type == "nonrobust":
            raise ValueError("cov_kwds names a cluster, which needs cov_type='cluster'.")
        for name in ("n_starts", "n_quad", "maxiter"):
            if getattr(self, name) is not None:
                check_count(name, getattr(self, name), 0 if name == "maxiter" else 1)

    def repeatable(self) -> dict[str, Any]:
        """What a refit needs in order to be the same kind of fit."""
        return {name: getattr(self, name) for name in _REPEATED}
