"""With a loss that the graph computes, batches that are combined count by their rows."""

import numpy as np
import pytest

from tests.support.arrays import normal
from tests.support.graphs import node, port
from tests.support.replicas import call_all, group_on, make_trainer, step_on
from tests.support.variables import state_of

SGD = {"kind": "sgd", "lr": 0.1}
START = normal(0, 4, 1)
FEEDS = {"x": normal(1, 32, 4), "t": normal(2, 32, 1)}
MISS = FEEDS["x"] @ START - FEEDS["t"]
EXPECTED = START - 0.1 * 2 * FEEDS["x"].T @ MISS / 32

GRAPH = {
    "inputs": [port("unused", "m"), port("gain", 1), port("x", "n", 4), port("t", "n", 1)],
    "variables": {"w": START},
    "nodes": [
        node("MatMul", "x w", "y"),
        node("Sub", "y t", "miss"),
        node("Mul", "miss miss", "square"),
        node("ReduceMean", "square", "mean", keepdims=0),
        node("Mul", "mean gain", "cost"),
    ],
    "outputs": ["cost"],
}


def share(shares, index):
    step = step_on(FEEDS, shares)(index)
    step["feeds"]["gain"] = np.float32([1])
    return step


@pytest.mark.parametrize("shares", [[2, 30], [2, 0, 30]])
def test_micro_batches_make_the_step_of_the_joined_batch(client, shares):
    make_trainer(client, GRAPH, SGD, "cost", accumulate=len(shares))
    results = [client.call("graph.run", **share(shares, index)) for index in range(len(shares))]
    assert results[0]["outputs"]["loss"] == pytest.approx((MISS[:2] ** 2).mean(), rel=1e-5)
    np.testing.assert_allclose(state_of(client)["w"], EXPECTED, 1e-5)


def test_replicas_make_the_step_of_the_joined_batch(server):
    clients = group_on(server, 2)
    for client in clients:
        make_trainer(client, GRAPH, SGD, "cost")
    results = call_all(clients, "graph.run", lambda rank: share([2, 30], rank))
    for client, result in zip(clients, results, strict=True):
        assert result["outputs"]["loss"] == pytest.approx((MISS**2).mean(), rel=1e-5)
        np.testing.assert_allclose(state_of(client)["w"], EXPECTED, 1e-5)
