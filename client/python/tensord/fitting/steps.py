"""Keeps a trainer's next step waiting on the server while one runs.

Each step is chained to the one before it, so the server skips it if that one fails. However
training ends, the queue first learns what became of every step that it sent. So the steps that it
reports are exactly those that the trainer took.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple, Self

from ..connection import Reply
from ..errors import Error
from ..session import SessionClient


class _Sent(NamedTuple):
    reply: Reply
    report: Callable[[Reply], None]


class StepQueue:
    """Use it in a `with` block, whose end waits for the steps."""

    def __init__(self, client: SessionClient) -> None:
        self._client = client
        self._sent: deque[_Sent] = deque()

    @property
    def is_busy(self) -> bool:
        return bool(self._sent)

    def send(self, arguments: dict[str, Any], report: Callable[[Reply], None]) -> None:
        """Sends a step, and waits for the one before it.

        `report` gets the step's reply, unless the step is skipped because an earlier one failed.
        """
        previous = self._sent[-1].reply if self._sent else None
        reply = self._client.submit_after(previous, "graph.run", **arguments)
        self._sent.append(_Sent(reply, report))
        self.wait(leaving=1)

    def wait(self, leaving: int = 0) -> None:
        """Waits until only `leaving` steps are under way, and raises the error of one that fails.

        Ctrl-C or the client's timeout cancels them all.
        """
        try:
            failure = self._report(leaving)
        except (KeyboardInterrupt, TimeoutError):
            for step in reversed(self._sent):
                step.reply.cancel()
            self._report(leaving=0)  # It may have been too late to cancel.
            raise
        if failure is not None:
            raise failure

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, exception: BaseException | None, traceback: object) -> None:
        try:
            self.wait()
        except Error:
            if not isinstance(exception, KeyboardInterrupt):
                raise

    def _report(self, leaving: int) -> Error | None:
        while len(self._sent) > leaving:
            self._sent[0].reply.wait()
            reply, report = self._sent.popleft()
            report(reply)
            if reply.error is not None:
                self._sent.clear()  # The server skips them.
                return reply.error
        return None
