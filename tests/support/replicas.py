"""What the tests of replica groups share: one client drives every member."""

import itertools

import numpy as np

import tensord
from tests.support.arrays import normal
from tests.support.graphs import node, port
from tests.support.variables import bits_of

NAMES = (f"group-{number}" for number in itertools.count())


def submit_all(clients, method, arguments):
    """Each member's result or error. `arguments` is a map, or a function from a rank to one."""
    replies = [
        client.submit(method, **(arguments(rank) if callable(arguments) else arguments))
        for rank, client in enumerate(clients)
    ]
    return [outcome(reply) for reply in replies]


def outcome(reply):
    try:
        return reply.result()
    except tensord.Error as error:
        return error


def call_all(clients, method, arguments):
    results = submit_all(clients, method, arguments)
    for result in results:
        if isinstance(result, tensord.Error):
            raise result
    return results


def join(clients, leader, **options):
    group = {"name": next(NAMES), "size": len(clients), "leader": leader, "timeout_ms": 20000}
    call_all(clients, "group.join", lambda rank: {**group, **options, "rank": rank})
    return clients


def group_on(server, size, **options):
    return join([server.connect() for _ in range(size)], server.address, **options)


def perceptron(seed=0):
    return {
        "inputs": [port("x", "n", 6)],
        "variables": {"a": normal(seed, 6, 16) / 3, "b": normal(seed + 1, 16, 3) / 3},
        "nodes": [node("MatMul", "x a", "h"), node("Tanh", "h", "t"), node("MatMul", "t b", "y")],
        "outputs": ["y"],
    }


def make_trainer(client, graph, optimizer=None, loss=None, **options):
    client.call("graph.load", name="model", graph=graph)
    client.call(
        "train.create",
        name="trainer",
        graph="model",
        loss=loss or {"kind": "cross_entropy", "output": "y"},
        optimizer=optimizer or {"kind": "adam", "lr": 0.01},
        **options,
    )


def batch(seed, rows=8):
    return {
        "x": normal(seed, rows, 6),
        "target": np.random.default_rng(seed).integers(3, size=rows),
    }


def step_on(feeds, shares):
    """The arguments of a step in which the ranks take that many rows each."""
    ends = np.cumsum([0, *shares])
    return lambda rank: {
        "graph": "trainer",
        "feeds": {name: column[ends[rank] : ends[rank + 1]] for name, column in feeds.items()},
    }


def assert_identical(clients, scope="trainer"):
    first, *rest = (bits_of(client, scope) for client in clients)
    assert rest == [first] * len(rest)
