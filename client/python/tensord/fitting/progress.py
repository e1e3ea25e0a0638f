"""A progress bar for training."""

import sys
import time

_WIDTH = 24


class Progress:
    """Redraws one line on a terminal. A file or pipe gets a line at each tenth of the way.

    Without a `total` there is no bar, and a file gets a line whenever the steps have doubled.
    """

    def __init__(self, total: int | None, is_shown: bool) -> None:
        self._total = total
        self._is_shown = is_shown
        self._is_terminal = sys.stderr.isatty()
        self._is_line_open = False
        self._started = self._drawn = time.monotonic()
        self._losses: list[float] = []

    def advance(self, done: int, label: str, loss: float) -> None:
        """Notes a step. The loss shown is the mean since the line before."""
        if not self._is_shown:
            return
        self._losses.append(loss)
        now = time.monotonic()
        if not (self._is_milestone(done) or (self._is_terminal and now - self._drawn > 0.1)):
            return
        line = (
            f"{label} {self._bar(done)} steps"
            f"  loss {sum(self._losses) / len(self._losses):.4f}  {now - self._started:.1f} s"
        )
        sys.stderr.write(f"\r{line}\x1b[K" if self._is_terminal else f"{line}\n")
        sys.stderr.flush()
        self._drawn, self._losses, self._is_line_open = now, [], self._is_terminal

    def say(self, line: str) -> None:
        """Writes a line that stays."""
        if self._is_shown:
            self.close()
            print(line, file=sys.stderr)

    def close(self) -> None:
        if self._is_line_open:
            sys.stderr.write("\n")
        self._is_line_open = False

    def _is_milestone(self, done: int) -> bool:
        if self._total is None:
            return done.bit_count() == 1
        return done * 10 // self._total > (done - 1) * 10 // self._total

    def _bar(self, done: int) -> str:
        if self._total is None:
            return str(done)
        filled = "#" * (done * _WIDTH // self._total)
        return f"[{filled.ljust(_WIDTH, '-')}] {done}/{self._total}"
