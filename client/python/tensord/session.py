"""Requests to a session: those that are waited for, and deferred ones that are not.

A tensor's operator does not wait for the server. It sends its request, and leaves the `Reply` in a
queue here until some call waits. While that queue is not empty, requests are sent with `chain`, so
that the server skips each one whose predecessor failed. The call that waits raises the first error.

A collected tensor leaves its variable's name in `garbage`. A finalizer can run in the middle of
sending, so it must not send anything itself; a later request drops those names in one batch. A
collected generation leaves its number in `abandoned`, and the next request stops it.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import secrets
import threading
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, Self

import numpy as np

from .connection import Connection, Reply
from .errors import Error, NotFound

# The server answers these at once, ahead of the session's queue, so they are no part of a chain.
_UNQUEUED_METHODS = frozenset({"server.ping", "server.stats", "request.cancel"})
_NUMPY_SCALARS = (np.number, np.bool_)
_MAX_DEFERRED = 128  # well within the server's queue
_GARBAGE_BATCH = 8
_PIECE_BYTES = 16 << 20


class SessionClient:
    """The part of a `Client` that tensors and models use. Threads may share it."""

    def __init__(self, connection: Connection) -> None:
        self.session: str | None = None  # set by `open_session` and `attach`
        self.rank, self.replicas = 0, 1  # set by `join` and `leave`
        self.garbage: deque[str] = deque()
        self.abandoned: deque[tuple[str | None, int]] = deque()  # each with its session
        self._connection = connection
        self._lock = threading.RLock()  # keeps the chain in the order of `_deferred`
        self._prefix = f"%{secrets.token_hex(4)}."  # connections may share a session
        self._serial = itertools.count()
        self._last_queued: int | None = None  # the request that a chained one would follow
        # One that frees garbage has a function that puts the garbage back, in case it fails.
        self._deferred: deque[tuple[Reply, Callable[[], None] | None]] = deque()

    def call(self, method: str, /, **arguments: Any) -> dict[str, Any]:
        """Calls any method and returns its result, or raises the `Error` for its code.

        NumPy arrays, torch tensors, `RowSparse`, `Ragged` and `Array` travel as values, both ways.
        """
        with self._lock:
            reply = self.submit(method, **arguments)
            reply.wait()
            if method not in _UNQUEUED_METHODS:
                self._wait_for_deferred(leaving=0)
        return reply.result()

    def submit(self, method: str, /, **arguments: Any) -> Reply:
        """Like `call`, but returns at once, so that requests can be pipelined or cancelled."""
        with self._lock:
            if method not in _UNQUEUED_METHODS:
                self._drop_garbage(at_least=1)
            return self._send(method, _with_scalar_tensors(arguments))

    def submit_after(self, previous: Reply | None, method: str, /, **arguments: Any) -> Reply:
        """Like `submit`, for a request that must run only if `previous` succeeds."""
        with self._lock:
            if previous is not None and previous.id == self._last_queued:
                return self._send(method, {**_with_scalar_tensors(arguments), "chain": True})
            if previous is not None:  # Other requests came between, so a chain would follow those.
                previous.result()
            self.synchronize()
            return self.submit(method, **arguments)

    def call_unordered(self, method: str, /, **arguments: Any) -> dict[str, Any]:
        """Calls a method that may wait for long, outside the session's order and its chain.

        Other threads go on meanwhile. The client's timeout ends the wait only if the server does
        not answer a ping either.
        """
        if self.abandoned:  # they may hold the memory that this request is waiting for
            with self._lock:
                self._stop_abandoned()
        reply = self._connection.send(method, {**arguments, "ordered": False})
        while not reply.done:
            try:
                reply.wait()
            except TimeoutError:
                self._connection.send("server.ping", {}).wait()
        return reply.result()

    def synchronize(self) -> None:
        """Waits for all that tensors' operators have started, and raises the first error."""
        with self._lock:
            self._drop_garbage(at_least=1)
            self._wait_for_deferred(leaving=0)

    def defer(self, method: str, /, **arguments: Any) -> Reply:
        """Sends a request whose error, if any, a later call raises."""
        given = {key: value for key, value in arguments.items() if value is not None}
        with self._lock:
            if len(self._deferred) >= _MAX_DEFERRED:
                self._wait_for_deferred(leaving=_MAX_DEFERRED // 2)
            self._drop_garbage(at_least=_GARBAGE_BATCH)
            reply = self._send(method, given)
            self._deferred.append((reply, None))
            return reply

    @contextlib.contextmanager
    def file_arguments(self, *files: memoryview) -> Iterator[list[Any]]:
        """Files for one request: their bytes if they are small, or else uploads, sent in pieces."""
        if sum(map(len, files)) <= _PIECE_BYTES:
            yield list(files)
            return
        names = [self.new_name() for _ in files]
        try:
            for name, file in zip(names, files, strict=True):
                for offset in range(0, len(file) or 1, _PIECE_BYTES):
                    piece = file[offset : offset + _PIECE_BYTES]
                    self.call("upload.write", name=name, size=len(file), offset=offset, data=piece)
            yield [{"upload": name} for name in names]
        except Error:
            for name in names:  # only a request that succeeds consumes its uploads
                self.call("upload.drop", name=name)
            raise

    def new_name(self) -> str:
        """A name for a variable, model or upload, which nothing in the session has."""
        return f"{self._prefix}{next(self._serial)}"

    def close(self) -> None:
        """Disconnects at once, which stops work that nobody has waited for."""
        self._connection.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, *exception: object) -> None:
        try:
            if kind is None and self._deferred:
                self.synchronize()
        finally:
            self.close()

    def _send(self, method: str, arguments: dict[str, Any]) -> Reply:
        if method in _UNQUEUED_METHODS:
            return self._connection.send(method, arguments)
        if self._deferred:
            arguments["chain"] = True
        reply = self._connection.send(method, arguments)
        self._last_queued = reply.id
        return reply

    def _drop_garbage(self, at_least: int) -> None:
        self._stop_abandoned()
        if len(self.garbage) >= at_least:
            names = [self.garbage.popleft() for _ in range(len(self.garbage))]
            put_back = functools.partial(self.garbage.extend, names)
            self._deferred.append((self._send("var.drop", {"names": names}), put_back))

    def _stop_abandoned(self) -> None:
        while self.abandoned and len(self._deferred) < _MAX_DEFERRED:
            session, number = self.abandoned.popleft()
            if session == self.session:  # in another, the number means another generation
                put_back = functools.partial(self.abandoned.append, (session, number))
                reply = self._send("generate.stop", {"generation": number})
                self._deferred.append((reply, put_back))

    def _wait_for_deferred(self, leaving: int) -> None:
        """Waits until only `leaving` requests remain, and raises the first error.

        After an error it waits for them all, since the chain fails the rest too.
        """
        first: Error | None = None
        while len(self._deferred) > leaving:
            reply, put_back = self._deferred[0]
            reply.wait()
            self._deferred.popleft()
            if reply.error is not None:
                if put_back is not None and not isinstance(reply.error, NotFound):
                    put_back()
                first = first or reply.error
                leaving = 0
        if first is not None:
            raise first


def _with_scalar_tensors(arguments: dict[str, Any]) -> dict[str, Any]:
    """A NumPy scalar is a tensor of rank 0 where a value belongs, and a number elsewhere."""
    for key in ("value", "seed", "inputs", "feeds"):
        if key in arguments:
            arguments[key] = _scalars_as_tensors(arguments[key])
    return arguments


def _scalars_as_tensors(item: Any) -> Any:
    if type(item) is list:
        return [_scalars_as_tensors(each) for each in item]
    if type(item) is dict and "dtype" not in item:
        return {key: _scalars_as_tensors(each) for key, each in item.items()}
    return np.asarray(item) if isinstance(item, _NUMPY_SCALARS) else item
