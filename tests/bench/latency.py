"""How promptly a server answers, and stops work, while training keeps all its threads busy.

latency.py [SECONDS]
"""

import sys
import time

import numpy as np

import tensord
from tests.bench.crowd import ENDLESS, layer
from tests.bench.measure import milliseconds, table, tcp_server

WIDTH = 2048
STEPS_AHEAD = 4000


def start_training(client):
    """Queues more steps than there is time for, so that Python has nothing to do meanwhile."""
    x = np.random.default_rng(0).standard_normal((WIDTH, WIDTH), "float32")
    loss, optimizer = {"kind": "mse", "output": "y"}, {"kind": "adam", "lr": 1e-4}
    client.call("graph.load", name="g", graph=layer(x / WIDTH))
    client.call("train.create", name="t", graph="g", loss=loss, optimizer=optimizer)
    client.call("var.put", name="x", value=x)
    for _ in range(STEPS_AHEAD):
        client.submit("graph.run", graph="t", feeds={"x": "x", "target": "x"})


def timed(method, /, **arguments):
    def once(client):
        start = time.perf_counter()
        client.call(method, **arguments)
        return time.perf_counter() - start

    return once


def cancelled(**arguments):
    def once(client):
        reply = client.submit("op.run", **arguments)
        time.sleep(0.02)
        start = time.perf_counter()
        reply.cancel()
        reply.wait()
        assert isinstance(reply.error, tensord.Cancelled), reply.error
        return time.perf_counter() - start

    return once


def row(label, once, client, seconds):
    times, end = [], time.monotonic() + seconds
    while time.monotonic() < end:
        time.sleep(0.002)
        times.append(once(client))
    return label, len(times), *map(milliseconds, np.percentile(times, [50, 99, 100]))


def main(seconds=10):
    probes = {
        "server.ping": timed("server.ping"),
        "A small model": timed("graph.run", graph="g", feeds={"x": np.ones((1, 64), "float32")}),
        "Cancelling an endless Loop": cancelled(**ENDLESS),
        "Cancelling a product of 8192 cubed": cancelled(op="MatMul", inputs=["big", "big"]),
    }
    with (
        tcp_server() as server,
        tensord.connect(server.address) as heavy,
        tensord.connect(server.address) as light,
    ):
        light.call("graph.load", name="g", graph=layer(np.ones((64, 64), "float32")))
        light.call("var.put", name="big", value=np.ones((8192, 8192), "float32"))
        start_training(heavy)
        rows = (row(label, once, light, seconds) for label, once in probes.items())
        table(["Beside training, in ms", "Samples", "Median", "p99", "Worst"], rows)
        assert light.call("server.stats")["queued_requests"] > 0, "the training ran out"


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
