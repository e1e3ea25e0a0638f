"""MessagePack-RPC over one socket, with any number of requests in flight.

There is no reader thread. Whoever sends or waits reads what has arrived, and hands each response to
the `Reply` with its id. The first failure of the socket or of the protocol ends the connection: it
fails every request in flight, and every later one.
"""

from __future__ import annotations

import select
import socket
import ssl
import threading
import time
from typing import Any

import msgpack

from . import errors, packing, values

_REQUEST = 0  # a response is of type 1, and a notification of type 2
_CONNECT_TIMEOUT_S = 10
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

    def wait(self, timeout: float | None = None) -> None:
        """Returns once the answer is here, whatever it says; or raises TimeoutError."""
        if not self.done:
            self._connection.wait(self, timeout)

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
    """Threads may share a connection; they take turns, a whole send or wait at a time."""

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
        self.lock = threading.RLock()
        self._timeout = timeout
        self._poll = select.poll()
        self._inbox = memoryview(bytearray(1 << 18))
        self._unpacker = msgpack.Unpacker(max_buffer_size=2**40, unicode_errors="replace")
        self._in_flight: dict[int, Reply] = {}
        self._last_id = 0
        self._hangup_reason: errors.Error | None = None  # which the server may send first
        self._failure: errors.Error | None = None

    def send(self, method: str, arguments: dict[str, Any]) -> Reply:
        """Writes a request, reading replies meanwhile so that neither side can stall the other."""
        with self.lock:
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

    def wait(self, reply: Reply, timeout: float | None) -> None:
        """Reads until `reply` is done. Ctrl-C cancels its request."""
        deadline = _deadline(self._timeout if timeout is None else timeout)
        with self.lock:
            while not reply.done:
                try:
                    self._poll_for(select.POLLIN, deadline)
                except KeyboardInterrupt:
                    reply.cancel()
                    raise
                try:
                    self._read()
                except BaseException:
                    self._fail(
                        errors.Unavailable("a reply was interrupted while it was being read")
                    )
                    raise

    def close(self) -> None:
        """Requests that are still in flight fail."""
        with self.lock:
            self._fail(errors.Unavailable("the connection is closed"))

    def _write(self, rest: memoryview) -> None:
        deadline = _deadline(self._timeout)
        while rest and self._failure is None:
            try:
                rest = rest[self._socket.send(rest) :]
            except _WOULD_BLOCK:
                self._poll_for(select.POLLIN | select.POLLOUT, deadline)
                self._read()
            except OSError as cause:
                while self._read():  # the server may have said why it hung up
                    pass
                self._fail(errors.Unavailable(f"the connection failed: {cause}"))

    def _poll_for(self, events: int, deadline: float | None) -> None:
        self._poll.register(self._socket, events)
        left_ms = None if deadline is None else max(deadline - time.monotonic(), 0) * 1000
        if not self._poll.poll(left_ms):
            raise TimeoutError("the server did not answer in time")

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
