"""Many connections from one thread, for the benchmarks of the server under load."""

import asyncio

import msgpack
import numpy as np

from tensord import values

PATIENCE_S = 120


class Connection:
    @classmethod
    async def open(cls, server):
        self = cls()
        self.reader, self.writer = await asyncio.open_connection("127.0.0.1", server.port)
        self.replies = msgpack.Unpacker()
        self.last_id = 0
        return self

    async def attempt(self, method, /, **arguments):
        """The error's code, or None, and the result. A reply that is missing or extra raises."""
        self.last_id += 1
        request = [0, self.last_id, method, [arguments]]
        self.writer.write(msgpack.packb(request, default=values.encode))
        async with asyncio.timeout(PATIENCE_S):
            while (reply := next(self.replies, None)) is None:
                data = await self.reader.read(1 << 16)
                assert data, "the server hung up"
                self.replies.feed(data)
        _, reply_id, error, result = reply
        assert reply_id == self.last_id, reply
        return (error.partition(": ")[0], error) if error else (None, values.decode(result))

    async def call(self, method, /, **arguments):
        code, result = await self.attempt(method, **arguments)
        assert code is None, result
        return result

    def close(self):
        self.writer.transport.abort()


def layer(weights):
    """y = x @ weights."""
    return {
        "inputs": [{"name": "x", "dtype": "float32", "shape": ["n", len(weights)]}],
        "variables": {"w": weights},
        "nodes": [{"op": "MatMul", "inputs": ["x", "w"], "outputs": ["y"]}],
        "outputs": ["y"],
    }


# The arguments of an op.run that never ends.
ENDLESS = {
    "op": "Loop",
    "inputs": ["", np.array(True), np.array(1)],
    "attrs": {
        "body": {
            "inputs": ["trip", "going", "a"],
            "nodes": [{"op": "Neg", "inputs": ["a"], "outputs": ["b"]}],
            "outputs": ["going", "b"],
        }
    },
}
