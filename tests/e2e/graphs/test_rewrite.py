"""graph.match and graph.rewrite."""

import numpy as np
import pytest

import tensord
from tests.support.graphs import node

RNG = np.random.default_rng(0)
X, W1, W2 = (RNG.standard_normal(shape, "float32") for shape in [(3, 4), (4, 4), (4, 2)])

PRODUCT = {
    "nodes": [
        {"id": "x", "kind": "value", "role": "input", "dtype": "float32"},
        {"id": "w", "kind": "value", "role": "input"},
        {"id": "product", "kind": "op", "op": ["MatMul", "Gemm"]},
        {"id": "y", "kind": "value", "role": "output"},
    ],
    "edges": [["x", "product", 0], ["w", "product", 1], ["product", "y"]],
}


def with_demand(which, **demand):
    nodes = [{**node, **demand} if node["id"] == which else node for node in PRODUCT["nodes"]]
    return {**PRODUCT, "nodes": nodes}


@pytest.fixture
def model(client):
    graph = {
        "inputs": [{"name": "in", "dtype": "float32", "shape": ["n", 4]}],
        "nodes": [
            {**node("MatMul", "in w1", "hidden"), "name": "first"},
            node("Relu", "hidden", "active"),
            {**node("Gemm", "active w2", "out"), "attrs": {"alpha": 2}},
        ],
        "outputs": ["out"],
        "variables": {"w1": W1, "w2": W2},
    }
    client.call("graph.load", name="model", graph=graph)
    return client.model("model")


def test_matches_come_in_the_order_of_the_nodes(model):
    assert model.match(PRODUCT) == [
        {"x": "in", "w": "w1", "product": "first", "y": "hidden"},
        {"x": "active", "w": "w2", "product": "Gemm#2", "y": "out"},
    ]


@pytest.mark.parametrize(
    ("pattern", "weights"),
    [
        (with_demand("w", name=["w2"]), ["w2"]),
        (with_demand("w", shape=[4, 4]), ["w1"]),
        (with_demand("product", name=["first"]), ["w1"]),
        (with_demand("x", dtype="float64"), []),
    ],
)
def test_a_pattern_node_narrows_the_matches(model, pattern, weights):
    assert [match["w"] for match in model.match(pattern)] == weights


def test_a_rewrite_makes_a_new_graph_with_new_variables_for_each_match(model):
    replacement = [node("product", "x w", "plain"), node("Add", "plain shift", "y")]
    shifted = model.rewrite(PRODUCT, replacement, variables={"shift": np.ones(1, "float32")})
    shifted["shift.1"] = [10]
    np.testing.assert_allclose(
        shifted(X)["out"], 2 * np.maximum(X @ W1 + 1, 0) @ W2 + 10, atol=1e-4
    )
    np.testing.assert_allclose(model(X)["out"], 2 * np.maximum(X @ W1, 0) @ W2, atol=1e-4)


@pytest.mark.parametrize(
    ("replacement", "error", "words"),
    [
        ([node("MatMul", "w w", "y")], tensord.InvalidArgument, "2 and 4"),
        ([node("MatMul", "x ghost", "y")], tensord.InvalidArgument, "'ghost'"),
        ([node("Neg", "product", "y")], tensord.InvalidArgument, "'product'"),
        ([node("Neg", "y", "y")], tensord.InvalidArgument, "cycle"),
        ([node("Nope", "x", "y")], tensord.Unsupported, "Nope"),
    ],
)
def test_a_replacement_is_checked_like_any_graph(client, model, replacement, error, words):
    with pytest.raises(error, match=words):
        model.rewrite(PRODUCT, replacement, name="new")
    assert [graph["name"] for graph in client.call("graph.list")["graphs"]] == ["model"]


@pytest.mark.parametrize(
    ("pattern", "words"),
    [
        ({"nodes": []}, "must have a node"),
        ({**PRODUCT, "edges": []}, "connect"),
        ({**PRODUCT, "edges": [["x", "w"]]}, "an op and a value"),
        ({**PRODUCT, "edges": [["x", "ghost"]]}, "'ghost'"),
        ({**PRODUCT, "edges": [["x", "product", -1]]}, "port"),
        (with_demand("w", id="x"), "repeated"),
        (with_demand("w", role="inner"), "'inner'"),
        (with_demand("product", op=["Matmul"]), "Matmul"),
    ],
)
def test_a_malformed_pattern_is_refused(model, pattern, words):
    with pytest.raises(tensord.InvalidArgument, match=words):
        model.match(pattern)


def test_a_pattern_can_name_an_unnamed_node_as_a_match_does(client):
    graph = tensord.Graph()
    graph.output(y=abs(abs(abs(graph.input("x", "float32", [1])))))
    names = ["Abs#2", "Neg#1", "Abs#0"]
    matches = client.load(graph).match({"nodes": [{"id": "n", "kind": "op", "name": names}]})
    assert matches == [{"n": "Abs#0"}, {"n": "Abs#2"}]
