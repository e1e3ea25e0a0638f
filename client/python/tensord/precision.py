"""What a model loses at a lower precision."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from .values import Array, Dense, RowSparse, Value, dense_part


@dataclass(frozen=True)
class OutputError:
    """How far an output is from what it should be. Both are infinite if its shape differs."""

    relative: float  # the norm of the difference, over that of the expected output
    largest: float  # the largest difference of an element

    def __str__(self) -> str:
        return f"relative error {self.relative:.2g}, largest {self.largest:.2g}"


@dataclass(frozen=True)
class QuantizationReport:
    """What `Model.quantize` did. The bytes are those of all variables and constants."""

    weights: str
    quantized: list[str]  # the names of the weights that it replaced
    source_bytes: int
    bytes: int
    errors: dict[str, OutputError]  # by output; empty without samples

    def __str__(self) -> str:
        sizes = f"from {self.source_bytes / 1e6:.3g} MB to {self.bytes / 1e6:.3g} MB in all"
        lines = [f"{self.weights}, weights quantized: {len(self.quantized)}, {sizes}"]
        return "\n".join(lines + [f"{name}: {error}" for name, error in self.errors.items()])


def output_errors(
    expected: Iterable[Mapping[str, Value]], actual: Iterable[Mapping[str, Value]]
) -> dict[str, OutputError]:
    """For each output that two models share, its error over all their runs."""
    wanted: dict[str, list[Dense]] = defaultdict(list)
    given: dict[str, list[Dense]] = defaultdict(list)
    for right, near in zip(expected, actual, strict=True):
        for name in filter(near.__contains__, right):
            wanted[name] += _tensors(right[name])
            given[name] += _tensors(near[name])
    return {name: _error(wanted[name], given[name]) for name in wanted}


def _tensors(value: Value) -> list[Dense]:
    if isinstance(value, Array):
        return list(value)
    return [value.dense() if isinstance(value, RowSparse) else dense_part(value)]


def _error(expected: Sequence[Dense], actual: Sequence[Dense]) -> OutputError:
    if [each.shape for each in expected] != [each.shape for each in actual]:
        return OutputError(math.inf, math.inf)
    right, near = (np.concatenate([[], *map(_reals, each)]) for each in (expected, actual))
    # An infinity or a NaN, such as a masked logit, is no error if both have it.
    differs = (right != near) & ~(np.isnan(right) & np.isnan(near))
    if not differs.any():
        return OutputError(0.0, 0.0)
    difference = np.abs(near[differs] - right[differs])
    norm = float(np.linalg.norm(right[np.isfinite(right)]))
    relative = float(np.linalg.norm(difference)) / norm if norm else math.inf
    return OutputError(relative, float(difference.max()))


def _reals(tensor: Dense) -> Dense:
    return tensor.astype(np.float64).ravel()
