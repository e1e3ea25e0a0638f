"""A bare MessagePack-RPC peer, for tests of what the real client never sends."""

import itertools
import socket

import msgpack
import numpy as np

from tests.support.waiting import PATIENCE_S


def to_wire(value):
    array = np.asarray(value, order="C")
    data = array.tobytes()
    if array.dtype.name in ("int4", "uint4"):
        pairs = itertools.zip_longest(data[::2], data[1::2], fillvalue=0)
        data = bytes(low & 0xF | (high & 0xF) << 4 for low, high in pairs)
    return {"dtype": array.dtype.name, "shape": array.shape, "data": data}


def from_wire(value):
    return np.frombuffer(value["data"], value["dtype"]).reshape(value["shape"])


def pack(*message):
    return msgpack.packb(message, default=to_wire)


def request(request_id, method, /, **arguments):
    return pack(0, request_id, method, [arguments])


def code_of(error):
    return error and error.partition(": ")[0]


class Peer:
    def __init__(self, server):
        self.socket = socket.create_connection(("127.0.0.1", server.port), PATIENCE_S)
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.messages = msgpack.Unpacker(max_buffer_size=2**31 - 1)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.socket.close()

    def send(self, *messages):
        self.socket.sendall(b"".join(messages))

    def receive(self):
        """The next message, or None once the server has closed the connection."""
        while (message := next(self.messages, None)) is None:
            if not (data := self.socket.recv(1 << 20)):
                return None
            self.messages.feed(data)
        return message

    def outcomes(self, count):
        """The id and the error code, or None, of the next replies."""
        return [(reply[1], code_of(reply[2])) for reply in (self.receive() for _ in range(count))]

    def error(self, method, /, **arguments):
        self.send(request(0, method, **arguments))
        return self.receive()[2]

    def call(self, method, /, **arguments):
        self.send(request(0, method, **arguments))
        _, _, error, result = self.receive()
        assert error is None, error
        return result

    def farewell(self):
        """Why the server hangs up, which must be all that it has left to say."""
        kind, name, (error,) = self.receive()
        assert (kind, name) == (2, "error")
        assert self.receive() is None
        return error
