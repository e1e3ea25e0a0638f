"""The loss on data that is not trained on, and the weights that had the lowest."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from ..errors import InvalidArgument
from ..session import SessionClient
from ..values import Value
from .data import Data, Member
from .epochs import Place


def mean_loss(
    client: SessionClient,
    trainer: str,
    feeds_of: Callable[[Any], dict[str, Any]],
    data: Data,
    member: Member,
) -> float:
    """The loss that all the batches, of all members of a group, would have as one batch."""
    losses, counts, rows = [], [], []
    for feeds in map(feeds_of, data.read(Place(0, 0), member, seed=None)):
        if _row_count(feeds) == 0:  # a member's share may be empty, and many models fail on that
            continue
        run = {"graph": trainer, "feeds": feeds, "mode": "eval", "fetch": ["loss", "@count"]}
        outputs = client.call("graph.run", **run)["outputs"]
        losses.append(outputs["loss"].item())
        counts.append(outputs["@count"].item())
        rows.append(_row_count(feeds))
        data.mark_used()
    # A loss that the graph computes counts as one target, and is a mean over its batch's rows.
    weights = rows if set(counts) == {1} else counts
    total, count = sum_over_group(client, member, [np.dot(losses, weights), sum(weights)])
    if count == 0:
        raise InvalidArgument("the data to evaluate has no targets")
    return total / count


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
