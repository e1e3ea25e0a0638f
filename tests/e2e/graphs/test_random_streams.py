"""A random op's seed starts a stream."""

import numpy as np
import pytest

from tensord import Graph
from tests.support.replicas import call_all, group_on

ONES = np.ones((4, 32), "float32")


def dropout(graph, x):
    return graph.op("Dropout", x, np.float32(0.5), np.True_, seed=7)


def after_a_shape_that_depends_on_data(graph, x):
    return dropout(graph, graph.op("Compress", x, graph.op("Equal", x, x)))


DRAWS = [
    dropout,
    after_a_shape_that_depends_on_data,
    lambda graph, x: x * graph.op("RandomNormalLike", x, seed=7.0),
    lambda graph, x: x * graph.op("RandomUniform", shape=[4, 32], seed=7.0),
    lambda graph, x: x * graph.op("Bernoulli", x / 2, seed=7.0),
]


def load(client, draw):
    graph = Graph()
    y = draw(graph, graph.variable("w", ONES))
    graph.output(y=y, cost=y.sum())
    return client.load(graph)


def masks(trainer, count):
    return [trainer.run({}, mode="train", fetch=["y"])["y"].tobytes() for _ in range(count)]


@pytest.mark.parametrize("draw", DRAWS)
def test_each_run_draws_anew_and_each_load_repeats_the_stream(client, draw):
    first, second = load(client, draw), load(client, draw)
    streams = [[model.run({})["y"].tobytes() for _ in range(3)] for model in (first, second)]
    assert len(set(streams[0])) == 3
    assert streams[0] == streams[1]


@pytest.mark.parametrize("draw", DRAWS)
def test_each_step_draws_anew_and_a_checkpoint_resumes_the_stream(client, draw):
    first, second = (load(client, draw).trainer("cost", {"kind": "sgd", "lr": 0}) for _ in "12")
    start = masks(first, 2)
    first.save("drawing")
    rest = masks(first, 2)
    assert len({*start, *rest}) == 4
    assert masks(second, 1) == start[:1]
    second.restore("drawing")
    assert masks(second, 2) == rest


@pytest.mark.cpu_only
def test_replicas_draw_different_parts_of_the_stream(server):
    clients = group_on(server, 2)
    for client in clients:
        load(client, dropout).trainer("cost", "sgd", name="trainer")
    first, second = call_all(clients, "graph.run", {"graph": "trainer", "fetch": ["y"]})
    assert (first["outputs"]["y"] != second["outputs"]["y"]).any()
