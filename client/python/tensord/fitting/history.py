"""The record of a call of `fit`."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

from ..errors import FailedPrecondition

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class History(list[float]):
    """A list of each step's loss, which also has the rest of what `fit` measured."""

    def __init__(self) -> None:
        super().__init__()
        self.learning_rates: list[float] = []  # for each step
        self.grad_norms: list[float] = []  # for each step, before any clipping
        self.validation_losses: list[float] = []  # for each epoch
        self.validation_steps: list[int] = []  # how many steps came before each of those
        self.stopped_early = False  # by `patience` or a callback

    @property
    def losses(self) -> list[float]:
        return list(self)

    def plot(self, path: str | os.PathLike[str] | None = None) -> Figure:
        """Draws the losses, learning rates and gradient norms with matplotlib.

        The figure is saved to `path`. Without one it is left to pyplot, so a notebook shows it.
        """
        figure = _new_figure(in_pyplot=path is None)
        loss, rate, norm = figure.subplots(3, sharex=True, height_ratios=[2, 1, 1])
        steps = range(1, len(self) + 1)
        loss.plot(steps, self, label="training")
        if self.validation_losses:
            loss.plot(self.validation_steps, self.validation_losses, "o-", label="validation")
            loss.legend()
        loss.set(ylabel="loss")
        rate.plot(steps, self.learning_rates)
        rate.set(ylabel="learning rate")
        norm.plot(steps, self.grad_norms)
        norm.set(ylabel="gradient norm", xlabel="step")
        if path is not None:
            figure.savefig(path)
        return figure


def _new_figure(in_pyplot: bool) -> Figure:
    try:
        from matplotlib.figure import Figure  # optional, and slow to import
    except ImportError:
        raise FailedPrecondition("a plot needs matplotlib: pip install matplotlib") from None
    if not in_pyplot:
        return Figure(figsize=(7, 7), layout="constrained")
    from matplotlib import pyplot

    return pyplot.figure(figsize=(7, 7), layout="constrained")
