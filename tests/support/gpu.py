"""A small network for GPU sessions, and counts of what the server asks of CUDA."""

from collections import Counter

import numpy as np

import tensord

RANDOM = np.random.default_rng(0)
ADAM = {"kind": "adam", "lr": 0.01}
WEIGHTS = [RANDOM.normal(size=shape).astype("float32") for shape in [(50, 16), (16, 24), (24, 5)]]


def network():
    graph = tensord.Graph()
    table, first, second = (graph.variable(f"w{i}", w) for i, w in enumerate(WEIGHTS))
    rows = graph.op("Gather", table, graph.input("ids", "int64", ["n"]))
    graph.output(y=graph.op("Tanh", rows @ first) @ second)
    return graph


def expected(ids):
    return np.tanh(WEIGHTS[0][ids] @ WEIGHTS[1]) @ WEIGHTS[2]


def batch(seed, size=8):
    generator = np.random.default_rng(seed)
    return {"ids": generator.integers(50, size=size), "target": generator.integers(5, size=size)}


def traced(server, action):
    """How many launches, replays and waits the stand-in sees during an action."""
    before = len(server.log)
    action()
    lines = server.log[before:].splitlines()
    return Counter(line.removeprefix("trace: ") for line in lines if line.startswith("trace: "))


def cuda_graphs(client):
    """The server's counts of captures, failed captures and replays."""
    counts = client.call("server.stats")["cuda_graphs"]
    return counts["captures_total"], counts["failed_captures_total"], counts["replays_total"]
