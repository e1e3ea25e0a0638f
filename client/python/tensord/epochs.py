"""Which rows each step of `fit` trains on.

An epoch's order depends only on the seed and on the epoch's number, and a trainer counts epochs
over its whole life. So a `Place` is all that training needs to go on, with any batch size. Each
step hands the server the place after it, which the trainer keeps with its weights.
"""

from __future__ import annotations

import hashlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from .errors import InvalidArgument
from .values import Dense

_DIGEST_PIECE_BYTES = 16 << 20


class Place(NamedTuple):
    """The next row to train on is number `row` in the order of `epoch`. Both count from 0."""

    epoch: int
    row: int


@dataclass(frozen=True)
class Epochs:
    """The epochs from `first` up to `end`, over `rows` rows."""

    first: int
    end: int
    rows: int
    batch_size: int
    seed: int | None

    @property
    def steps_per_epoch(self) -> int:
        return self._steps_for(self.rows)

    @property
    def steps(self) -> int:
        return (self.end - self.first) * self.steps_per_epoch

    def steps_before(self, place: Place) -> int:
        """All the steps, less those that are still to come at `place`."""
        later_epochs = self.end - place.epoch - 1
        to_come = self._steps_for(self.rows - place.row) + later_epochs * self.steps_per_epoch
        return self.steps - to_come

    def batches(self, start: Place) -> Iterator[tuple[Place, Dense, Place]]:
        """From `start` on, the place before each batch, its rows, and the place after it."""
        for epoch in range(start.epoch, self.end):
            order = self._order(epoch)
            first_row = start.row if epoch == start.epoch else 0
            for row in range(first_row, self.rows, self.batch_size):
                stop = row + self.batch_size
                after = Place(epoch, stop) if stop < self.rows else Place(epoch + 1, 0)
                yield Place(epoch, row), order[row:stop], after

    def _steps_for(self, rows: int) -> int:
        return (rows + self.batch_size - 1) // self.batch_size

    def _order(self, epoch: int) -> Dense:
        if self.seed is None:
            return np.arange(self.rows)
        return np.random.default_rng([self.seed, epoch]).permutation(self.rows)


def row_count(columns: Mapping[str, Dense]) -> int:
    counts = {name: len(column) if column.ndim else 0 for name, column in columns.items()}
    if len(set(counts.values())) != 1 or 0 in counts.values():
        raise InvalidArgument(f"the arrays need the same number of rows, above 0: {counts}")
    return next(iter(counts.values()))


def digest(columns: Mapping[str, Dense]) -> int:
    """An int64 by which replicas can tell whether they hold the same arrays."""
    hasher = hashlib.sha256()
    for name, column in sorted(columns.items()):
        hasher.update(f"{name} {column.dtype} {column.shape}".encode())
        # In pieces, since a strided array must be copied and may be larger than memory.
        piece = max(1, _DIGEST_PIECE_BYTES // max(1, column[:1].nbytes))
        for row in range(0, len(column), piece):
            hasher.update(column[row : row + piece].tobytes())
    return int.from_bytes(hasher.digest()[:8], "little", signed=True)
