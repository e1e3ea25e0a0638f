"""A training step on the server, and the loop around it."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from .epochs import Epochs, Place, digest, row_count
from .errors import FailedPrecondition, InvalidArgument, Unavailable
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

        `lr` is a learning rate, or maps the fraction of the training that is done to one. Each
        epoch of the trainer's life has a shuffle of its own, unless `seed` is None. With `resume`,
        training goes on from the trainer's place in the data until it has done `epochs` in all, so
        a restored run ends as if it had not stopped.

        In a group, every replica passes the same data and takes its share of each batch. When the
        group fails, `regroup` is called to join a new one, and training goes on from its state.
        """
        columns = {name: as_array(column) for name, column in data.items()}
        rows = row_count(columns)
        if epochs < 1 or batch_size < 1:
            raise InvalidArgument("epochs and batch_size must be at least 1")
        losses: list[float] = []
        plan: Epochs | None = None
        while True:
            try:
                if self.client.replicas > 1:
                    self.client.call("train.sync", graph=self.name)
                if plan is None:
                    first = 0 if resume else self._next_epoch()
                    plan = Epochs(first, first + epochs, rows, batch_size, seed)
                if self.client.replicas > 1:
                    self._check_replicas_agree(plan, columns)
                start = self._place_to_resume(plan) if resume else self._place_within(plan)
                for loss in self._train(columns, plan, start, lr, progress):
                    losses.append(loss)
                return losses
            except Unavailable as failure:
                if regroup is None:
                    raise
                regroup(failure)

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

    def _train(
        self,
        columns: Mapping[str, Dense],
        plan: Epochs,
        start: Place,
        lr: float | Callable[[float], float] | None,
        progress: bool,
    ) -> Iterator[float]:
        """Takes the plan's steps from `start` on, and yields their losses."""
        with contextlib.closing(Progress(plan.steps)) as bar:
            for before, chosen, after in plan.batches(start):
                done = plan.steps_before(before)
                share = chosen[self.client.rank :: self.client.replicas]
                loss = self.step(
                    {name: column[share] for name, column in columns.items()},
                    lr=lr(done / plan.steps) if callable(lr) else lr,
                    place=[*after, plan.rows],
                )
                if progress:
                    label = f"epoch {before.epoch - plan.first + 1}/{plan.end - plan.first}"
                    bar.advance(done + 1, label, loss)
                yield loss

    def _stored_place(self) -> tuple[Place, int]:
        """The server's place, and the number of rows that it lies in: 0 if no step has set it."""
        epoch, row, rows = as_array(self["@place"]).tolist()
        return Place(epoch, row), rows

    def _next_epoch(self) -> int:
        """The first epoch that has not been begun."""
        place, _ = self._stored_place()
        return place.epoch + (place.row > 0)

    def _place_within(self, plan: Epochs) -> Place:
        """The plan's start, or how far it had come when its group failed."""
        place, _ = self._stored_place()
        return max(place, Place(plan.first, 0))

    def _place_to_resume(self, plan: Epochs) -> Place:
        place, rows = self._stored_place()
        if rows == 0:
            return self._place_from_runs(plan)
        if place.row > 0 and rows != plan.rows:
            raise FailedPrecondition(
                f"the trainer stopped within an epoch of {rows} rows, and this data has "
                f"{plan.rows}; resume with the same data, or begin a new epoch with resume=False"
            )
        return place

    def _place_from_runs(self, plan: Epochs) -> Place:
        """Steps that gave no place are taken to have been the plan's first batches."""
        runs = int(as_array(self["@random"])[1])  # with `accumulate`, more than the updates
        if runs > plan.steps:
            raise FailedPrecondition(
                f"the trainer's state holds no place in the data, and its {runs} steps are more "
                f"than the {plan.steps} of these epochs; resume with the batch_size that it had"
            )
        epoch, batch = divmod(runs, plan.steps_per_epoch)
        return Place(epoch, batch * plan.batch_size)

    def _check_replicas_agree(self, plan: Epochs, columns: Mapping[str, Dense]) -> None:
        seed = -1 if plan.seed is None else int(plan.seed) % 2**63
        own = np.array([[digest(columns), plan.first, plan.end, plan.batch_size, seed]], np.int64)
        gathered = self.client.call("op.run", op="AllGather", inputs=[own])["outputs"][0]
        for rank, differs in enumerate(gathered != gathered[0]):
            if differs[0]:
                raise InvalidArgument(
                    f"the data differs between ranks 0 and {rank}: fit takes the whole data on "
                    "every rank, and shares it out; to train on shards of your own, call step"
                )
            if differs.any():
                raise InvalidArgument(
                    f"ranks 0 and {rank} differ in fit's epochs, batch_size, seed or resume"
                )
