"""Places in the data, and the steps between them.

A trainer counts epochs over its whole life, and an epoch's order depends only on the seed and on
the epoch's number. So a `Place` is all that training needs to go on. Each step hands the server the
place after it, which the trainer keeps with its weights.

In arrays a place counts rows, so it holds with any batch size. In an iterable, a "row" is a whole
batch, and the batch size is 1.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

UNKNOWN_LENGTH = 2**63 - 1  # the rows of an iterable without a `len`, which no place reaches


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

    @property
    def has_length(self) -> bool:
        """Without one, the counts of steps are only upper bounds."""
        return self.rows != UNKNOWN_LENGTH

    @property
    def steps_per_epoch(self) -> int:
        return self._steps_for(self.rows)

    @property
    def steps(self) -> int:
        return (self.end - self.first) * self.steps_per_epoch

    def fraction_before(self, place: Place) -> float:
        return self.steps_before(place) / self.steps

    def steps_before(self, place: Place) -> int:
        """All the steps, less those that are still to come at `place`."""
        later_epochs = self.end - place.epoch - 1
        to_come = self._steps_for(self.rows - place.row) + later_epochs * self.steps_per_epoch
        return self.steps - to_come

    def after(self, place: Place) -> Place:
        """The place that follows the batch at `place`."""
        row = place.row + self.batch_size
        return Place(place.epoch, row) if row < self.rows else Place(place.epoch + 1, 0)

    def _steps_for(self, rows: int) -> int:
        return (rows + self.batch_size - 1) // self.batch_size
