"""A training step on the server, and the loop around it."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from .errors import InvalidArgument, Unavailable
from .model import Feeds, Model
from .progress import Progress
from .tensor import Tensor
from .values import Dense, as_array

if TYPE_CHECKING:
    from .client import Client


class Trainer(Model):
    """Made by `Model.trainer`. `step` and `fit` train.

    A call, `run`, `submit`, `remote` and `profile` evaluate with the current weights: dropout is
    off and nothing is updated, unless they are given `mode="train"`.
    """

    def __init__(self, client: Client, name: str, description: Mapping[str, Any]) -> None:
        super().__init__(client, name, description)
        self.params: list[str] = description["params"]
        self._evaluated: list[str] | None = None  # the outputs of the graph that it trains

    @property
    def steps(self) -> int:
        """The number of updates so far. It asks the server."""
        return int(self.client.call("graph.describe", graph=self.name)["step"])

    def step(self, feeds: Feeds, *, lr: float | None = None, **options: Any) -> float:
        """Trains on one batch, and returns its loss. A step that fails changes nothing."""
        if options.get("fetch") is not None or "loss" in (options.get("store") or ()):
            raise InvalidArgument(
                'step returns the loss; to fetch, or to store the loss, use run(mode="train")'
            )
        return float(self.run(feeds, mode="train", lr=lr, **options)["loss"].item())

    def fit(
        self,
        data: Mapping[str, ArrayLike],
        *,
        epochs: int = 1,
        batch_size: int = 32,
        lr: float | Callable[[float], float] | None = None,
        seed: int | None = 0,
        resume: bool = False,
        progress: bool = True,
        regroup: Callable[[Unavailable], None] | None = None,
    ) -> list[float]:
        """Trains on the rows of `data`, an array for each input, and returns each step's loss.

        `lr` is a learning rate, or maps the fraction of the training that is done to one. Rows are
        shuffled anew each epoch, unless `seed` is None. With `resume`, the batches that this
        trainer's steps have already covered are skipped, so a restored run goes on as if it had
        not stopped.

        In a group, every replica passes the same data and takes its share of each batch. When the
        group fails, `regroup` is called to join a new one, and training goes on from its state.
        """
        columns = {name: as_array(column) for name, column in data.items()}
        rows = _row_count(columns)
        if epochs < 1 or batch_size < 1:
            raise InvalidArgument("epochs and batch_size must be at least 1")
        per_epoch = -(-rows // batch_size)
        total = epochs * per_epoch
        earlier = 0 if resume else self._runs()
        start = self._runs() - earlier
        losses: list[float] = []
        with contextlib.closing(Progress(total)) as bar:
            batches = itertools.islice(_batches(rows, batch_size, epochs, seed), start, None)
            for done, chosen in enumerate(batches, start):
                if done < start:
                    continue
                rate = lr(done / total) if callable(lr) else lr
                group = self.client._joins
                losses.append(self._step_on(columns, chosen, rate, regroup))
                if (resume and len(losses) == 1) or group != self.client._joins:
                    # The step took the state of the replica that was furthest on.
                    start = self._runs() - earlier
                if progress:
                    bar.advance(done + 1, f"epoch {done // per_epoch + 1}/{epochs}", losses[-1])
        return losses

    def _arguments(
        self, feeds: Feeds, store: Mapping[str, Tensor | str] | None = None, **options: Any
    ) -> dict[str, Any]:
        return super()._arguments(feeds, store, **{"mode": "eval", **options})

    def _default_fetch(self, feeds: Feeds, options: Mapping[str, Any]) -> list[str]:
        if options.get("mode", "eval") != "eval":
            return ["loss"]
        if self._evaluated is None:  # `graph.describe` lists only the outputs of a step
            self._evaluated = list(self.run(feeds, **options))
        return self._evaluated

    def _runs(self) -> int:
        """With `accumulate`, this is not the count of steps."""
        return int(as_array(self["@random"])[1])

    def _step_on(
        self,
        columns: Mapping[str, Dense],
        chosen: Dense,
        lr: float | None,
        regroup: Callable[[Unavailable], None] | None,
    ) -> float:
        while True:
            share = chosen[self.client.rank :: self.client.replicas]
            try:
                return self.step({name: column[share] for name, column in columns.items()}, lr=lr)
            except Unavailable as failure:
                if regroup is None:
                    raise
                regroup(failure)


def _row_count(columns: Mapping[str, Dense]) -> int:
    counts = {name: len(column) if column.ndim else 0 for name, column in columns.items()}
    if len(set(counts.values())) != 1 or 0 in counts.values():
        raise InvalidArgument(f"the arrays need the same number of rows, above 0: {counts}")
    return next(iter(counts.values()))


def _batches(rows: int, size: int, epochs: int, seed: int | None) -> Iterator[Dense]:
    random = np.random.default_rng(seed)
    for _ in range(epochs):
        order = np.arange(rows) if seed is None else random.permutation(rows)
        for first in range(0, rows, size):
            yield order[first : first + size]
