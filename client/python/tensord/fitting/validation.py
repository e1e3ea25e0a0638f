"""The loss on data that is not trained on, and the weights that had the lowest."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Generator, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..errors import InvalidArgument, InvalidType
from ..session import SessionClient
from ..values import Value
from .data import Data, Member
from .epochs import Place


@dataclass(frozen=True)
class Evaluator:
    """Computes the loss of the trainer named `trainer`. `feeds_of` turns a batch into feeds."""

    client: SessionClient
    trainer: str
    feeds_of: Callable[[Any], dict[str, Any]]
    counts_targets: bool  # as each kind of loss does, and a loss that the graph computes does not

    def mean_loss(self, data: Data, member: Member) -> float:
        """The loss that all the batches, of all members of a group, would have as one batch."""
        total = count = 0.0
        for loss, weight in self._losses(data, member):
            total, count = total + loss * weight, count + weight
        total, count = sum_over_group(self.client, member, [total, count])
        if count == 0:
            raise InvalidArgument("the data to evaluate has no targets")
        return total / count

    def try_first_batch(self, data: Data, member: Member) -> None:
        with contextlib.closing(self._losses(data, member)) as losses:
            next(losses, None)

    def _losses(self, data: Data, member: Member) -> Generator[tuple[float, float], None, None]:
        """Each batch's loss, with its weight in the mean."""
        run = {"graph": self.trainer, "mode": "eval", "fetch": ["loss", "@count"]}
        for feeds in map(self.feeds_of, data.read(Place(0, 0), member, seed=None)):
            rows = _row_count(feeds)
            if rows == 0:  # a member's share may be empty, and many models fail on that
                continue
            outputs = self.client.call("graph.run", feeds=feeds, **run)["outputs"]
            data.mark_used()
            count = outputs["@count"].item()
            # The graph's own loss is a mean over rows, which the server may count as one target.
            yield outputs["loss"].item(), count if self.counts_targets or count != 1 else rows


@contextlib.contextmanager
def blaming_validation() -> Iterator[None]:
    """Says in an error that it is about the validation data, and not the training data."""
    try:
        yield
    except (InvalidArgument, InvalidType) as error:
        raise type(error)(f"validation: {error.message}") from None


def sum_over_group(client: SessionClient, member: Member, numbers: list[float]) -> list[float]:
    sums = np.array(numbers, np.float64)
    if member.replicas > 1:
        sums = client.call("op.run", op="AllReduce", inputs=[sums])["outputs"][0]
    return [float(each) for each in sums]


def _row_count(feeds: Mapping[str, Any]) -> int:
    """The first axis of the first array that has one."""
    arrays = (each for each in feeds.values() if isinstance(each, np.ndarray) and each.ndim)
    return next(map(len, arrays), 1)


class BestWeights:
    """A copy of what the steps change, from when the validation loss was lowest."""

    def __init__(self, client: SessionClient, trainer: str) -> None:
        self.epochs_since = 0
        self._client = client
        self._trainer = trainer
        self._loss = math.inf
        self._values: dict[str, Value] = {}

    def begin_with(self, loss: float) -> None:
        """Takes the present weights as the best, unless there is a copy already."""
        if not self._values:
            self.consider(loss)

    def consider(self, loss: float) -> None:
        if not loss < self._loss:  # A NaN is no better.
            self.epochs_since += 1
            return
        names = self._client.call("graph.describe", graph=self._trainer)["updated"]
        self._values = {name: self._download(name) for name in names}
        self._loss, self.epochs_since = loss, 0

    def restore(self) -> None:
        if self.epochs_since > 0:
            for name, value in self._values.items():
                self._client.call("var.put", name=name, scope=self._trainer, value=value)

    def _download(self, name: str) -> Value:
        value: Value = self._client.call("var.get", name=name, scope=self._trainer)["value"]
        return value
