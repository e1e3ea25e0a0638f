"""A progress bar for training."""

import sys
import time

_WIDTH = 24


class Progress:
    """Redraws one line on a terminal. A file or pipe gets a line at each tenth of the way."""

    def __init__(self, total: int) -> None:
        self._total = total
        self._is_terminal = sys.stderr.isatty()
        self._started = self._drawn = time.monotonic()
        self._losses: list[float] = []

    def advance(self, done: int, label: str, loss: float) -> None:
        """Notes a step. The loss shown is the mean since the line before."""
        self._losses.append(loss)
        now = time.monotonic()
        new_tenth = done * 10 // self._total > (done - 1) * 10 // self._total
        if not (new_tenth or (self._is_terminal and now - self._drawn > 0.1)):
            return
        bar = ("#" * (done * _WIDTH // self._total)).ljust(_WIDTH, "-")
        line = (
            f"{label} [{bar}] {done}/{self._total} steps"
            f"  loss {sum(self._losses) / len(self._losses):.4f}  {now - self._started:.1f} s"
        )
        sys.stderr.write(f"\r{line}\x1b[K" if self._is_terminal else f"{line}\n")
        sys.stderr.flush()
        self._drawn, self._losses = now, []

    def close(self) -> None:
        if self._is_terminal:
            sys.stderr.write("\n")
