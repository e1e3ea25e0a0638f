"""Warm-up and decay of the learning rate."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass

from ..errors import InvalidArgument

# The share of the peak that is left, given how much of the decay is done.
_DECAYS: dict[str | None, Callable[[float], float]] = {
    "linear": lambda done: 1 - done,
    "cosine": lambda done: (1 + math.cos(math.pi * done)) / 2,
    None: lambda done: 1,
}


@dataclass(frozen=True)
class Schedule:
    """A learning rate for `fit`, as a function of the fraction of the training that is done.

    It rises from 0 to `peak` over the fraction `warmup`, and then falls to 0 at the end. `decay` is
    "linear" or "cosine", or None to stay at the peak.
    """

    peak: float
    _: KW_ONLY
    warmup: float = 0
    decay: str | None = "linear"

    def __post_init__(self) -> None:
        if not 0 <= self.warmup < 1:
            raise InvalidArgument(f"warmup is a fraction of all steps, below 1, not {self.warmup}")
        if self.decay not in _DECAYS:
            raise InvalidArgument(f'decay is "linear", "cosine" or None, not {self.decay!r}')

    def __call__(self, done: float) -> float:
        if done < self.warmup:
            return self.peak * done / self.warmup
        return self.peak * _DECAYS[self.decay]((done - self.warmup) / (1 - self.warmup))
