"""What follows a size that depends on data is planned once a run knows that size."""

import numpy as np
import pytest

import tensord
from tensord import Graph

pytestmark = pytest.mark.cpu_only

RNG = np.random.default_rng(0)
WIDTH = 256
FIRST, SECOND = (RNG.normal(0, 0.1, (WIDTH, WIDTH)).astype("float32") for _ in range(2))
X = RNG.normal(size=(9, WIDTH)).astype("float32")


def kept_rows(graph, x, flags):
    return graph.op("Compress", x, flags, axis=0)


def filtered_layer():
    graph = Graph()
    x, flags = graph.input("x", "float32", [9, WIDTH]), graph.input("flags", "bool", [9])
    early = x @ graph.variable("first", FIRST)
    late = kept_rows(graph, early, graph.op("Not", flags)) @ graph.variable("second", SECOND)
    graph.output(early=early, y=graph.op("Relu", late))
    return graph


def profiled_ops(client, model, **feeds):
    reply = client.call("graph.run", graph=model.name, feeds=feeds, profile=True)
    return [event["name"] for event in reply["profile"]["traceEvents"]]


def test_each_size_gives_the_right_result_and_is_planned_once(client):
    model = client.load(filtered_layer())
    for count in (0, 4, 9, 4):
        flags = np.arange(9) >= count
        outputs = model(x=X, flags=flags)
        np.testing.assert_allclose(outputs["early"], X @ FIRST, 0, 1e-4)
        np.testing.assert_allclose(outputs["y"], np.maximum(X[:count] @ FIRST @ SECOND, 0), 0, 1e-4)
    ops = profiled_ops(client, model, x=X, flags=flags)
    assert ops[-2:] == ["Remainder", "Product"], "the Relu is fused"


def test_its_weights_are_packed_where_they_lie(client):
    model = client.load(filtered_layer())
    before = client.call("server.stats")["tensor_bytes"]
    model(x=X, flags=np.arange(9) > 3)
    assert client.call("server.stats")["tensor_bytes"] < before + SECOND.nbytes
    np.testing.assert_array_equal(model["second"], SECOND)


def test_a_weight_that_is_written_is_seen_by_the_next_run(client):
    model = client.load(filtered_layer())
    flags = np.arange(9) > 3
    model(x=X, flags=flags)
    model["second"] = FIRST
    expected = np.maximum(X[:4] @ FIRST @ FIRST, 0)
    np.testing.assert_allclose(model(x=X, flags=flags)["y"], expected, 0, 1e-4)


def test_more_such_sizes_may_follow_than_are_planned(client):
    graph = Graph()
    y, expected = graph.input("x", "float32", [9, WIDTH]), X
    weights = graph.variable("w", FIRST)
    for _ in range(7):
        firsts = graph.op("Gather", y, 0, axis=1)
        y = kept_rows(graph, y, graph.op("Less", firsts, graph.op("ReduceMax", firsts))) @ weights
        expected = expected[expected[:, 0] < expected[:, 0].max()] @ FIRST
    graph.output(y=y)
    np.testing.assert_allclose(client.load(graph)(x=X)["y"], expected, 0, 1e-2)


def test_an_error_names_the_node_at_fault(client):
    graph = Graph()
    x, flags = graph.input("x", "float32", [9, WIDTH]), graph.input("flags", "bool", [9])
    late = kept_rows(graph, x, graph.op("Not", flags)) @ graph.variable("w", FIRST)
    graph.output(y=graph.op("Add", late, x))
    model = client.load(graph)
    with pytest.raises(tensord.InvalidArgument, match=r"Add: .*\[4, ?256\]") as failure:
        model(x=X, flags=np.arange(9) > 3)
    assert "Remainder" not in str(failure.value)
    np.testing.assert_allclose(model(x=X, flags=np.zeros(9, bool))["y"], X @ FIRST + X, 0, 1e-4)
