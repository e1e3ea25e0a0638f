"""How an op is checked against its schema, and how names are found in scopes."""

import numpy as np
import pytest

import tensord
from tests.support.arrays import floats
from tests.support.graphs import node, port
from tests.support.variables import get
from tests.support.waiting import eventually

X = floats(-1)
NEGATION = {"inputs": [port("x", 1)], "nodes": [node("Neg", "x", "y")], "outputs": ["y"]}


def names(client):
    return [variable["name"] for variable in client.call("var.list")["variables"]]


def negated(client, graph="g", **feeds):
    return client.call("graph.run", graph=graph, feeds=feeds)["outputs"]["y"].item()


def test_names_resolve_each_time_that_an_op_runs(client):
    negation = {"op": "Neg", "inputs": ["x"], "outputs": ["y"]}
    with pytest.raises(tensord.NotFound, match='"x"'):
        client.call("op.run", **negation)
    assert names(client) == []
    for x in floats(1, 2), floats(3):
        client.call("var.put", name="x", value=x)
        client.call("op.run", **negation)
        assert get(client, "y").tolist() == (-x).tolist()


@pytest.mark.parametrize(("attrs", "alpha"), [({"alpha": 3.14}, 3.14), ({}, 1), ({"alpha": 2}, 2)])
def test_an_attribute_is_given_defaulted_or_converted(client, attrs, alpha):
    (y,) = client.call("op.run", op="Elu", inputs=[X], attrs=attrs)["outputs"]
    np.testing.assert_allclose(y, alpha * np.expm1(X), 1e-6)


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        ({"op": "Elu", "attrs": {"alpha": "x"}}, tensord.InvalidType, "'alpha'"),
        ({"op": "LRN", "attrs": {"size": 0}}, tensord.InvalidArgument, "'size'"),
        ({"op": "Cast"}, tensord.InvalidArgument, "'to' is required; the attributes are:"),
        (
            {"op": "Elu", "attrs": {"Alpha": 2}},
            tensord.InvalidArgument,
            "'Alpha' is unknown; the attributes are: alpha",
        ),
        ({"op": "matmul"}, tensord.Unsupported, "no op matmul.*MatMul"),
        (
            {"op": "Neg", "inputs": {"x": X}},
            tensord.InvalidArgument,
            "no input 'x'; the inputs are: X",
        ),
        ({"op": "AddRows", "inputs": [X, X, X]}, tensord.Unsupported, "AddRows"),
    ],
)
def test_what_the_schema_lacks_is_named_along_with_what_it_has(client, call, error, words):
    with pytest.raises(error, match=words):
        client.call("op.run", **{"inputs": [X], **call})


@pytest.mark.parametrize("inputs", [["array", "single"], ["single", "double"]])
def test_a_slot_that_gives_no_single_dtype_is_named(client, inputs):
    client.call("var.put", name="single", value=X)
    client.call("var.put", name="double", value=X.astype("float64"))
    client.call("op.run", op="SequenceConstruct", inputs=["single"], outputs=["array"])
    with pytest.raises(tensord.InvalidType, match="data_0"):
        client.call("op.run", op="Sum", inputs=inputs)


def test_offsets_must_end_at_the_row_count(client):
    def ragged(rows):
        lod = [[0, 2, 3], [0, 2, 2, 5]]
        return {"dtype": "int8", "shape": [rows], "data": [1] * rows, "lod": lod}

    client.call("var.put", name="x", value=ragged(5))
    with pytest.raises(tensord.InvalidArgument, match="4 rows"):
        client.call("var.put", name="x", value=ragged(4))


def test_a_gradients_name_leads_back_to_its_variable_and_no_other_name_does(client):
    values = {"X": 1, "XYZ": 2, "a": 3}
    for name, value in values.items():
        client.call("var.put", name=name, value=floats(0), requires_grad=True)
        client.call("grad.accumulate", name=name, value=floats(value))
    assert names(client) == ["X", "X@GRAD", "XYZ", "XYZ@GRAD", "a", "a@GRAD"]
    assert {name: get(client, f"{name}@GRAD").item() for name in values} == values
    assert get(client, "X") == 0
    with pytest.raises(tensord.NotFound):
        get(client, "a@GRADIENT")


def test_a_models_variable_shadows_the_sessions_and_leaves_it_alone(client):
    client.call("graph.load", name="g", graph=NEGATION)
    client.call("var.put", name="x", value=floats(1))
    assert negated(client) == -1
    assert get(client, "x", scope="g") == 1
    client.call("var.put", name="x", value=floats(2), scope="g")
    assert (negated(client, x=floats(3)), negated(client), get(client, "x")) == (-3, -2, 1)
    client.call("var.drop", names=["x"], scope="g")
    assert negated(client) == -1


def test_a_published_model_finds_the_variables_of_whichever_session_runs_it(server):
    publisher = server.connect()
    publisher.call("graph.load", name="g", graph=NEGATION)
    publisher.call("graph.publish", graph="g", name="shared")
    publisher.close()
    clients = {x: server.connect() for x in (1, 2)}
    for x, client in clients.items():
        client.call("var.put", name="x", value=floats(x))
    assert [negated(client, "shared") for client in [*clients.values()] * 2] == [-1, -2] * 2


def test_a_session_frees_the_variables_of_its_models(start_server):
    server = start_server()
    observer, client = server.connect(), server.connect()
    before = observer.stats()["tensor_bytes"]
    client.call("graph.load", name="g", graph=NEGATION)
    client.call("var.put", name="w", value=np.ones(1 << 20), scope="g")
    assert observer.stats()["tensor_bytes"] > before + (8 << 20)
    client.close()
    eventually(lambda: observer.stats()["tensor_bytes"] < before + (1 << 20))
