"""The server's own costs: the wire beside a bare socket, start-up, idling, and memory."""

import socket
import statistics
import subprocess
import sys
import time
from pathlib import Path

import msgpack
import numpy as np

import tensord
from tests.bench.measure import race, resident_bytes, table, tcp_server
from tests.bench.models import WORKLOADS, to_numpy

DEPTH = 500
SETTLE_S = 5

# Reads messages of a fixed size on the socket that is its standard input, and acknowledges each.
SINK = """
import socket, sys
peer, message = socket.socket(fileno=0), bytearray(int(sys.argv[1]))
while peer.recv_into(message, 0, socket.MSG_WAITALL):
    peer.send(b".")
"""


def dial(port):
    connection = socket.create_connection(("127.0.0.1", port))
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return connection


def round_trip(connection, message, reply_bytes):
    def once():
        connection.sendall(message)
        assert len(connection.recv(reply_bytes, socket.MSG_WAITALL)) == reply_bytes

    return once


def to_sink(message):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        connection = dial(listener.getsockname()[1])
        with listener.accept()[0] as peer:
            subprocess.Popen([sys.executable, "-c", SINK, str(len(message))], stdin=peer)
    return round_trip(connection, message, 1)


def to_server(connection, message, repeats=1):
    """Replays encoded bytes, so that little of the time is Python's."""
    connection.sendall(message)
    reply = connection.recv(1 << 16)
    assert msgpack.unpackb(reply)[2] is None, reply
    return round_trip(connection, message * repeats, len(reply) * repeats)


def put(name, count):
    value = {"dtype": "float32", "shape": [count], "data": np.ones(count, "float32").tobytes()}
    return msgpack.packb([0, 1, "var.put", [{"name": name, "value": value}]])


def wire_rows():
    add = msgpack.packb([0, 1, "op.run", [{"op": "Add", "inputs": ["a", "a"], "outputs": ["b"]}]])
    upload = put("large", 16 << 20)
    with tcp_server() as server, dial(server.port) as connection:
        to_server(connection, put("a", 4))
        times = race(
            {
                "op": to_server(connection, add),
                "bare op": to_sink(add),
                "pipelined": to_server(connection, add, DEPTH),
                "upload": to_server(connection, upload),
                "bare upload": to_sink(upload),
            }
        )
    yield "One op, round trip", *(f"{times[k] * 1e6:.0f} µs" for k in ("op", "bare op"))
    yield f"{DEPTH} ops pipelined", f"{DEPTH / times['pipelined']:,.0f} ops/s", ""
    rates = (len(upload) / times[k] / 1e9 for k in ("upload", "bare upload"))
    yield "Upload of 64 MiB", *(f"{rate:.2f} GB/s" for rate in rates)


def busy_seconds(process):
    tasks = Path(f"/proc/{process.pid}/task").glob("*/schedstat")
    return sum(int(task.read_text().split()[0]) for task in tasks) / 1e9


def seconds_to_start():
    start = time.perf_counter()
    with tcp_server():
        return time.perf_counter() - start


def footprint_rows():
    yield (
        "Start to ready",
        f"{statistics.median(seconds_to_start() for _ in range(20)) * 1e3:.0f} ms",
    )
    with tcp_server() as server, tensord.connect(server.address) as client:
        client.call("server.ping")
        before = busy_seconds(server.process)
        time.sleep(SETTLE_S)
        yield "Idle, share of a core", f"{(busy_seconds(server.process) - before) / SETTLE_S:.2%}"
        yield "Idle, resident", f"{resident_bytes(server.process) / 1e6:.1f} MB"


def memory_row(name):
    workload = WORKLOADS[name]
    with tcp_server() as server, tensord.connect(server.address) as client:
        model = client.load(workload.onnx())
        loaded = resident_bytes(server.process)
        weights = sum(value.nbytes for value in model.weights().values())
        for size in [(1, n) for n in range(2, 200)] if "input_ids" in model.inputs else [(1,)]:
            model.run(to_numpy(workload.feeds(*size)))
        time.sleep(SETTLE_S)
        used = resident_bytes(server.process)
    return (
        name,
        f"{weights / 1e6:.0f}",
        *(f"{b / 1e6:.0f} ({b / weights:.2f})" for b in (loaded, used)),
    )


if __name__ == "__main__":
    table(["Wire", "tensord", "Bare socket"], wire_rows())
    table(["Footprint", "tensord"], footprint_rows())
    header = ["Resident MB (over the weights)", "Weights", "Once loaded", "With its caches full"]
    table(header, map(memory_row, ["minilm", "gpt2", "resnet18"]))
