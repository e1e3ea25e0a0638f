"""The loop of `Trainer.fit`.

The loop keeps no position of its own. Each step hands the server the place in the data that follows
it (epochs.py), which the trainer stores with its weights. So the first attempt, a run resumed from
a checkpoint and the attempt after a group has failed all begin alike: they ask the server where to
go on.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping

import numpy as np
from numpy.typing import ArrayLike

from .epochs import Epochs, Place, digest, row_count
from .errors import FailedPrecondition, InvalidArgument, Unavailable
from .progress import Progress
from .session import SessionClient
from .values import Dense, as_array


class TrainingLoop:
    """Feeds `data` to the trainer named `trainer`, through `step`, which is `Trainer.step`."""

    def __init__(
        self,
        client: SessionClient,
        trainer: str,
        step: Callable[..., float],
        data: Mapping[str, ArrayLike],
    ) -> None:
        self._client = client
        self._trainer = trainer
        self._step = step
        self._columns = {name: as_array(column) for name, column in data.items()}
        self._rows = row_count(self._columns)

    def run(
        self,
        epochs: int,
        batch_size: int,
        lr: float | Callable[[float], float] | None,
        seed: int | None,
        resume: bool,
        progress: bool,
        regroup: Callable[[Unavailable], None] | None,
    ) -> list[float]:
        """`Trainer.fit` says what the arguments mean."""
        if epochs < 1 or batch_size < 1:
            raise InvalidArgument("epochs and batch_size must be at least 1")
        losses: list[float] = []
        schedule: Epochs | None = None
        while True:
            try:
                if self._client.replicas > 1:
                    self._client.call("train.sync", graph=self._trainer)
                if schedule is None:
                    first = 0 if resume else self._next_epoch()
                    schedule = Epochs(first, first + epochs, self._rows, batch_size, seed)
                if self._client.replicas > 1:
                    self._check_replicas_agree(schedule)
                start = self._place_to_resume(schedule) if resume else self._place_within(schedule)
                # One by one, so that the losses before a failure are kept.
                for loss in self._train(schedule, start, lr, progress):
                    losses.append(loss)
                return losses
            except Unavailable as failure:
                if regroup is None:
                    raise
                regroup(failure)

    def _train(
        self,
        schedule: Epochs,
        start: Place,
        lr: float | Callable[[float], float] | None,
        progress: bool,
    ) -> Iterator[float]:
        """Takes the schedule's steps from `start` on, and yields their losses."""
        with contextlib.closing(Progress(schedule.steps)) as bar:
            for before, chosen, after in schedule.batches(start):
                done = schedule.steps_before(before)
                share = chosen[self._client.rank :: self._client.replicas]
                loss = self._step(
                    {name: column[share] for name, column in self._columns.items()},
                    lr=lr(done / schedule.steps) if callable(lr) else lr,
                    place=[*after, schedule.rows],
                )
                if progress:
                    epoch = before.epoch - schedule.first + 1
                    bar.advance(done + 1, f"epoch {epoch}/{schedule.end - schedule.first}", loss)
                yield loss

    def _variable(self, name: str) -> Dense:
        return as_array(self._client.call("var.get", name=name, scope=self._trainer)["value"])

    def _stored_place(self) -> tuple[Place, int]:
        """The server's place, and the number of rows that it lies in: 0 if no step has set it."""
        epoch, row, rows = self._variable("@place").tolist()
        return Place(epoch, row), rows

    def _next_epoch(self) -> int:
        """The first epoch that has not been begun."""
        place, _ = self._stored_place()
        return place.epoch + 1 if place.row > 0 else place.epoch

    def _place_within(self, schedule: Epochs) -> Place:
        """The schedule's start, or how far it had come when its group failed."""
        place, _ = self._stored_place()
        return max(place, Place(schedule.first, 0))

    def _place_to_resume(self, schedule: Epochs) -> Place:
        place, rows = self._stored_place()
        if rows == 0:
            return self._place_from_runs(schedule)
        if place.row > 0 and rows != schedule.rows:
            raise FailedPrecondition(
                f"the trainer stopped within an epoch of {rows} rows, and this data has "
                f"{schedule.rows}; resume with the same data, or begin a new epoch with "
                "resume=False"
            )
        return place

    def _place_from_runs(self, schedule: Epochs) -> Place:
        """Steps that gave no place are taken to have been the schedule's first batches."""
        # The second word of the random state counts the runs. With `accumulate`, they are more than
        # the updates.
        runs = int(self._variable("@random")[1])
        if runs > schedule.steps:
            raise FailedPrecondition(
                f"the trainer's state holds no place in the data, and its {runs} steps are more "
                f"than the {schedule.steps} of these epochs; resume with the batch_size that it had"
            )
        epoch, batch = divmod(runs, schedule.steps_per_epoch)
        return Place(epoch, batch * schedule.batch_size)

    def _check_replicas_agree(self, schedule: Epochs) -> None:
        seed = -1 if schedule.seed is None else int(schedule.seed) % 2**63
        own = np.array(
            [[digest(self._columns), schedule.first, schedule.end, schedule.batch_size, seed]],
            np.int64,
        )
        gathered = self._client.call("op.run", op="AllGather", inputs=[own])["outputs"][0]
        for rank, differs in enumerate(gathered != gathered[0]):
            if differs[0]:  # the digest
                raise InvalidArgument(
                    f"the data differs between ranks 0 and {rank}: fit takes the whole data on "
                    "every rank, and shares it out; to train on shards of your own, call step"
                )
            if differs.any():
                raise InvalidArgument(
                    f"ranks 0 and {rank} differ in fit's epochs, batch_size, seed or resume"
                )
