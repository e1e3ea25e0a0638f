"""MessagePack-RPC over one socket, with any number of requests in flight.

There is no reader thread. Whoever sends or waits reads what has arrived, and hands each response to
the `Reply` with its id. The first failure of the socket or of the protocol ends the connection: it
fails every request in flight, and every later one.

A lock guards sending and reading, but not waiting. Of the threads that wait, one polls the socket,
and the others sleep until it has read. So a slow reply holds up only the thread that wants it.
"""

from __future__ import annotations

import select
import socket
import ssl
import threading
import time
from collections.abc import Callable
from typing import Any

import msgpack

from . import errors, packing, values

_REQUEST = 0  # a response is of type 1, and a notification of type 2
_CONNECT_TIMEOUT_S = 10
# A poll is not woken when another thread closes the connection, or reads its reply while sending.
_LONGEST_POLL_S = 0.1
_TOO_LATE = "the server did not answer in time"
_WOULD_BLOCK = (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError)


class Reply:
    """The answer to a request that has been sent."""

    __slots__ = ("_connection", "_result", "done", "error", "id")

    def __init__(self, connection: Connection, request_id: int) -> None:
        self._connection = connection
        self._result: dict[str, Any] = {}
        self.id = request_id
        self.done = False
        self.error: errors.Error | None = None

    def wait(self, timeout: float | None = None, unless: Callable[[], bool] | None = None) -> None:
        """Returns once the answer is here, whatever it says; or raises TimeoutError.

        It asks `unless` ten times a second or more, and returns early if that is true.
        """
        if not self.done:
            self._connection.wait(self, timeout, unless)

    def result(self, timeout: float | None = None) -> dict[str, Any]:
        """Waits for the result, or raises the request's error."""
        self.wait(timeout)
        if self.error is not None:
            raise self.error
        return self._result

    def cancel(self) -> None:
        """Asks the server to stop. Unless it has already finished, the answer is `Cancelled`."""
        if not self.done:
            self._connection.send("request.cancel", {"id": self.id})

    def finish(self, result: dict[str, Any], error: errors.Error | None) -> None:
        """For the connection, when the answer arrives or never will."""
        self._result, self.error, self.done = result, error, True


def _open_socket(
    address: str, tls: ssl.SSLContext | None, server_name: str | None
) -> socket.socket:
    if address.startswith("unix:"):
        host, stream = "localhost", socket.socket(socket.AF_UNIX)
        try:
            stream.settimeout(_CONNECT_TIMEOUT_S)
            stream.connect(address.removeprefix("unix:"))
        except OSError:
            stream.close()
            raise
    else:
        host, _, port = address.rpartition(":")
        if not host or not port.isdecimal() or int(port) > 65535:
            raise errors.InvalidArgument(f"{address!r} is neither HOST:PORT nor unix:PATH")
        host = host.removeprefix("[").removesuffix("]")
        stream = socket.create_connection((host, int(port)), _CONNECT_TIMEOUT_S)
        stream.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    if tls is not None:
        stream = tls.wrap_socket(stream, server_hostname=server_name or host)
    stream.setblocking(False)
    return stream


class Connection:
    """Threads may share a connection."""

    def __init__(
        self,
        address: str,
        tls: ssl.SSLContext | None = None,
        server_name: str | None = None,
        timeout: float | None = None,
    ) -> None:
        try:
            self._socket = _open_socket(address, tls, server_name)
        except OSError as cause:
            raise errors.Unavailable(f"cannot connect to {address}: {cause}") from cause
        self._lock = threading.RLock()
        self._poller: int | None = None  # the thread that polls for all who wait
        self._turn_ended = threading.Condition(self._lock)
        self._timeout = timeout
        self._readable, self._ready = select.poll(), select.poll()  # for the poller, and a sender
        self._readable.register(self._socket, select.POLLIN)
        self._ready.register(self._socket, select.POLLIN | select.POLLOUT)
        self._inbox = memoryview(bytearray(1 << 18))
        self._unpacker = msgpack.Unpacker(max_buffer_size=2**40, unicode_errors="replace")
        self._in_flight: dict[int, Reply] = {}
        self._last_id = 0
        self._hangup_reason: errors.Error | None = None  # which the server may send first
        self._failure: errors.Error | None = None

    def send(self, method: str, arguments: dict[str, Any]) -> Reply:
        """Writes a request, reading replies meanwhile so that neither side can stall the other."""
        with self._lock:
            if self._failure is not None:
                raise self._failure
            self._last_id = (self._last_id + 1) % 2**32
            pieces = packing.pack((_REQUEST, self._last_id, method, (arguments,)))
            reply = Reply(self, self._last_id)
            self._in_flight[reply.id] = reply
            try:
                for piece in pieces:
                    self._write(piece)
            except BaseException:
                self._fail(errors.Unavailable("a request was interrupted while it was being sent"))
                raise
            return reply

    def wait(self, reply: Reply, timeout: float | None, unless: Callable[[], bool] | None) -> None:
        """Reads until `reply` is done. Ctrl-C cancels its request."""
        deadline = _deadline(self._timeout if timeout is None else timeout)
        try:
            while not reply.done and not (unless and unless()):
                self._take_turn(reply, deadline)
                if not reply.done and _seconds_left(deadline) == 0:
                    raise TimeoutError(_TOO_LATE)
        except KeyboardInterrupt:
            reply.cancel()
            raise

    def close(self) -> None:
        """Requests that are still in flight fail."""
        with self._lock:
            self._fail(errors.Unavailable("the connection is closed"))

    def _take_turn(self, reply: Reply, deadline: float | None) -> None:
        """Polls the socket and reads once, or sleeps while another thread does that."""
        me, is_readable = threading.get_ident(), False
        try:
            with self._lock:
                if reply.done:
                    return
                if self._poller is not None:
                    self._turn_ended.wait(_seconds_left(deadline))
                    return
                self._poller = me
            left = _seconds_left(deadline)
            limit = _LONGEST_POLL_S if left is None else min(left, _LONGEST_POLL_S)
            is_readable = bool(self._readable.poll(limit * 1000))
        finally:
            if self._poller == me:
                self._end_turn(is_readable)

    def _end_turn(self, is_readable: bool) -> None:
        with self._lock:
            self._poller = None
            self._turn_ended.notify_all()
            try:
                if is_readable:
                    self._read()
            except BaseException:
                self._fail(errors.Unavailable("a reply was interrupted while it was being read"))
                raise

    def _write(self, rest: memoryview) -> None:
        deadline = _deadline(self._timeout)
        while rest and self._failure is None:
            try:
                rest = rest[self._socket.send(rest) :]
            except _WOULD_BLOCK:
                left = _seconds_left(deadline)
                if not self._ready.poll(None if left is None else left * 1000):
                    raise TimeoutError(_TOO_LATE) from None
                self._read()
            except OSError as cause:
                while self._read():  # the server may have said why it hung up
                    pass
                self._fail(errors.Unavailable(f"the connection failed: {cause}"))

    def _read(self) -> bool:
        """Takes in what has arrived, and says whether anything had."""
        try:
            # The inbox is larger than a TLS record, so nothing stays hidden from poll.
            size = self._socket.recv_into(self._inbox)
        except _WOULD_BLOCK:
            return False
        except OSError as cause:
            self._fail(errors.Unavailable(f"the connection failed: {cause}"))
            return False
        if size == 0:
            self._fail(errors.Unavailable("the server closed the connection"))
            return False
        try:
            self._unpacker.feed(self._inbox[:size])
            for message in self._unpacker:
                self._dispatch(message)
        except (ValueError, TypeError, KeyError, msgpack.UnpackException) as cause:
            self._fail(errors.Internal(f"the server broke the protocol: {cause!r}"))
            return False
        return True

    def _dispatch(self, message: object) -> None:
        match message:
            case [1, int(request_id), None, {} as result]:
                reply = self._in_flight[request_id]
                try:
                    reply.finish(values.decode(result), None)
                except ImportError:
                    reply.finish({}, errors.Unsupported(values.NEEDS_ML_DTYPES))
                del self._in_flight[request_id]
            case [1, int(request_id), str(error), _]:
                self._in_flight.pop(request_id).finish({}, errors.from_wire(error))
            case [2, "error", [str(error)]]:
                self._hangup_reason = errors.from_wire(error)
            case _:
                raise ValueError("a message is neither a response nor an error")

    def _fail(self, error: errors.Error) -> None:
        if self._failure is None:
            self._failure = self._hangup_reason or error
            self._socket.close()
        while self._in_flight:
            _, reply = self._in_flight.popitem()
            reply.finish({}, self._failure)


def _deadline(timeout: float | None) -> float | None:
    return None if timeout is None else time.monotonic() + timeout


def _seconds_left(deadline: float | None) -> float | None:
    return None if deadline is None else max(deadline - time.monotonic(), 0)
