"""Graphs that were built by hand, as ONNX files."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tensord
from tests.support.exports import checked_export, load, op_types, opset, run_elsewhere
from tests.support.graphs import counter, linear, node, port

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(3, 4)).astype("float32")
W = RANDOM.normal(size=(4, 4)).astype("float32")


def export(client, nodes, outputs="y", inputs=(), **more):
    """A graph of the input x, which has four columns."""
    graph = {"inputs": [port("x", "n", 4), *inputs], "nodes": nodes, "outputs": outputs.split()}
    client.call("graph.load", name="g", graph=graph | more)
    return checked_export(client, "g")


def declared(model):
    """The shape of each output, with None for a size that is free."""
    return {
        output.name: [size.dim_value or None for size in output.type.tensor_type.shape.dim]
        for output in model.graph.output
    }


def test_nodes_may_be_in_any_order_and_name_their_slots(client):
    clip = {"op": "Clip", "inputs": {"max": "top", "input": "h"}, "outputs": {"output": "y"}}
    product = node("Gemm", "x w", "h", alpha=2, transB=True)  # ONNX needs a float and an integer
    model = export(client, [clip, product], variables={"w": W, "top": np.array(1, "float32")})
    assert_allclose(run_elsewhere(model, {"x": X})["y"], np.minimum(2 * X @ W.T, 1), atol=1e-6)
    assert declared(model) == {"y": [None, 4]}
    assert model.graph.input[0].type.tensor_type.shape.dim[0].dim_param == "n"


def test_what_no_output_needs_is_left_out(client):
    nodes = [node("Relu", "x", "y"), node("AllReduce", "w", "unread")]
    model = export(client, nodes, variables={"w": W})
    assert op_types(model) == {"Relu"}
    assert not model.graph.initializer


def test_an_output_may_be_an_input_or_a_variable_or_repeated(client):
    nodes = [node("StopGradient", "x", "y"), node("StopGradient", "w", "z")]
    model = export(client, nodes, "x w y z y", variables={"w": W})
    outputs = run_elsewhere(model, {"x": X})
    assert list(outputs) == ["x", "w", "y", "z"]
    for name, expected in zip(outputs, [X, W, X, W], strict=True):
        assert_array_equal(outputs[name], expected)


@pytest.mark.parametrize(
    ("nodes", "expected"),
    [
        ([node("Relu", "x", "y")], 13),
        ([node("ReduceMean", "x axes", "y", noop_with_empty_axes=0)], 13),
        ([node("Swish", "x", "y")], 13),
        ([node("HardSwish", "x", "y")], 14),
        ([node("Shape", "x", "y", start=0)], 13),
        ([node("Shape", "x", "y", start=1)], 15),
        ([node("ReduceMean", "x axes", "h"), node("Mish", "h", "y")], 18),
        ([node("Neg", "axes", "computed"), node("ReduceMean", "x computed", "y")], 18),
        ([node("Gelu", "x", "y")], 20),
    ],
)
def test_the_opset_is_the_lowest_that_has_the_nodes(client, nodes, expected):
    model = export(client, nodes, variables={"axes": np.array([1])})
    assert opset(model) == client.call("graph.export", graph="g")["opset"] == expected
    ours = client.call("graph.run", graph="g", feeds={"x": X})["outputs"]["y"]
    assert_allclose(run_elsewhere(model, {"x": X})["y"], ours, atol=1e-6)


def test_operands_take_the_strict_form_of_the_standard(client):
    nodes = [
        node("Unsqueeze", "x axis", "cube"),
        node("ConstantOfShape", "sizes", "twos", value=np.array(2, "float32")),
        node("Mul", "cube twos", "h"),
        node("Gemm", "h w", "y", transB=1),
    ]
    variables = {"axis": np.array(0, "int32"), "sizes": np.array([2, 1, 1], "int32"), "w": W}
    y = run_elsewhere(export(client, nodes, variables=variables), {"x": X})["y"]
    assert_allclose(y, np.stack([2 * X @ W.T] * 2), atol=1e-5)


def test_small_integers_are_summed_in_a_dtype_that_onnx_has(client):
    nodes = [node("Cast", "x", "bytes", to=3), node("ReduceSum", "bytes", "y", keepdims=0)]
    y = run_elsewhere(export(client, nodes), {"x": X * 9})["y"]
    assert_array_equal(y, (X * 9).astype("int8").sum(dtype="int8"), strict=True)


def test_expm1_and_log1p_stay_accurate(client):
    model = export(client, [node("Expm1", "x", "y"), node("Log1p", "x", "z")], "y z")
    x = np.array([[0, 1e-30, -1e-6, 3e-4], [-0.99, 0.99, 80, np.inf]], "float32")
    outputs = run_elsewhere(model, {"x": x})
    assert_allclose(outputs["y"], np.expm1(x), rtol=1e-5)
    assert_allclose(outputs["z"], np.log1p(x), rtol=1e-5)


def test_outputs_whose_sizes_depend_on_data_have_their_types(client):
    nodes = [
        node("NonZero", "x", "places"),
        node("Reshape", "x shape", "cube"),
        node("MatMul", "cube w", "h"),
        node("ArgMax", "h", "best", axis=-1, keepdims=0),
        node("Greater", "h h", "never"),
    ]
    inputs = [port("shape", 3, dtype="int64")]
    model = export(client, nodes, "places best never", inputs, variables={"w": W})
    assert declared(model) == {"places": [None] * 2, "best": [None] * 2, "never": [None] * 3}
    outputs = run_elsewhere(model, {"x": X, "shape": np.array([3, 1, 4])})
    assert_array_equal(outputs["places"], np.nonzero(X))
    assert_array_equal(outputs["best"], (X @ W).argmax(1)[:, None])
    assert_array_equal(outputs["never"], np.zeros((3, 1, 4), bool), strict=True)


def test_calls_are_inlined_and_their_weights_stored_once(client):
    large = RANDOM.normal(size=(4, 100)).astype("float32")
    layer = {
        "inputs": ["x", "limit"],
        "variables": {"w": large},
        "nodes": [
            node("MatMul", "x w", "h") | {"name": "product"},
            node("Gemm", "h w", "g", transB=1, alpha=0.01) | {"name": "product"},
            node("Clip", "g limit", "y"),
        ],
        "outputs": ["y"],
    }
    nodes = [node("Call", "x", "h", function="f"), node("Call", "h low", "y", function="f")]
    model = export(client, nodes, functions={"f": layer}, variables={"low": np.array(0, "float32")})
    square = 0.01 * large @ large.T
    expected = np.maximum(X @ square @ square, 0)
    assert_allclose(run_elsewhere(model, {"x": X})["y"], expected, atol=1e-5)
    assert sorted(tuple(tensor.dims) for tensor in model.graph.initializer) == [(), (4, 100)]


def test_a_graph_that_calls_a_model_is_one_file(client):
    graph, layer = tensord.Graph(), load(client, linear(W))
    hidden = graph.call(layer)["y"]
    graph.output(z=graph.call(layer, x=graph.op("Relu", hidden))["y"])
    model = checked_export(client, client.load(graph).name)
    assert_allclose(run_elsewhere(model, {"x": X})["z"], np.maximum(X @ W, 0) @ W, atol=1e-5)
    assert len(model.graph.initializer) == 1


@pytest.mark.parametrize("choice", [True, False])
def test_branches_may_shadow_names_and_pass_values_on(client, choice):
    shadowing = {"nodes": [node("Neg", "x", "w"), node("Exp", "w", "y")], "outputs": ["y", "y"]}
    passing = {"nodes": [], "outputs": ["x", "w"]}
    nodes = [node("If", "choice", "y z", then_branch=shadowing, else_branch=passing)]
    model = export(client, nodes, "y z", [port("choice", dtype="bool")], variables={"w": W})
    outputs = run_elsewhere(model, {"x": X, "choice": np.array(choice)})
    assert_allclose(outputs["y"], np.exp(-X) if choice else X, rtol=1e-6)
    assert_allclose(outputs["z"], np.exp(-X) if choice else W, rtol=1e-6)


def test_a_loop_needs_no_declared_types(client):
    client.call("graph.load", name="g", graph=counter(step=3))
    assert run_elsewhere(checked_export(client, "g"), {"trips": np.array(5)})["y"] == 15


def test_a_loop_without_a_condition_ignores_that_of_its_body(client):
    body = {
        "inputs": ["trip", "going", "sum"],
        "nodes": [node("Not", "going", "stop"), node("Add", "sum x", "more")],
        "outputs": ["stop", "more", "sum", "trip"],
    }
    loop = {"op": "Loop", "inputs": ["n", "", "x"], "outputs": ["y", "z"], "attrs": {"body": body}}
    model = export(client, [loop], "y z", variables={"n": np.array(3)})
    outputs = run_elsewhere(model, {"x": X})
    assert_allclose(outputs["y"], 4 * X, rtol=1e-6)
    assert_allclose(outputs["z"], [X, 2 * X, 3 * X], rtol=1e-6)
    assert declared(model)["z"] == [None] * 3


def test_arrays_and_row_sparse_variables_become_nodes(client):
    variables = {
        "items": tensord.Array([X, W]),
        "sparse": tensord.RowSparse(rows=[2, 0], data=X[:2], height=3),
        "one": np.array(1),
    }
    nodes = [node("SequenceAt", "items one", "y"), node("Add", "x sparse", "z")]
    outputs = run_elsewhere(export(client, nodes, "y z", variables=variables), {"x": X})
    assert_array_equal(outputs["y"], W)
    assert_array_equal(outputs["z"], X + np.stack([X[1], 0 * X[1], X[0]]))


def test_state_becomes_an_input_with_a_default_and_an_output(client):
    nodes = [node("Add", "total x", "sum"), node("Neg", "sum", "y")]
    graph = {"inputs": [port("x", 3, 4)], "nodes": nodes, "outputs": ["y"]}
    model = load(client, graph | {"variables": {"total": X}, "updates": {"total": "sum"}})
    model(x=X)
    exported = checked_export(client, model.name)
    first = run_elsewhere(exported, {"x": X})
    second = run_elsewhere(exported, {"x": X, "total": first["total@NEXT"]})
    assert_allclose([first["y"], second["y"]], [-3 * X, -4 * X], rtol=1e-6)
    again = client.load(exported.SerializeToString())
    assert_allclose(again(x=X)["total@NEXT"], 3 * X, rtol=1e-6)


def test_a_rewritten_graph_is_exported_as_rewritten(client):
    graph = linear(W) | {"nodes": [node("MatMul", "x w", "h"), node("Relu", "h", "y")]}
    pattern = {
        "nodes": [
            {"id": "in", "kind": "value"},
            {"id": "relu", "kind": "op", "op": ["Relu"]},
            {"id": "out", "kind": "value"},
        ],
        "edges": [["in", "relu"], ["relu", "out"]],
    }
    rewritten = load(client, graph).rewrite(pattern, [node("Tanh", "in", "out")])
    y = run_elsewhere(checked_export(client, rewritten.name), {"x": X})["y"]
    assert_allclose(y, np.tanh(X @ W), atol=1e-6)


@pytest.mark.parametrize(
    ("declaration", "op", "cause"),
    [
        (port("x", "n", 4, lod_level=1), "RaggedPool", "input 'x' is ragged"),
        (port("x", "n", 4), "AllReduce", "AllReduce: ONNX has no collectives"),
        ({"name": "x", "kind": "array"}, "SequenceLength", "input 'x' declares no dtype"),
    ],
)
def test_what_onnx_cannot_express_is_refused(client, declaration, op, cause):
    graph = {"inputs": [declaration], "nodes": [node(op, "x", "y")], "outputs": ["y"]}
    client.call("graph.load", name="g", graph=graph)
    with pytest.raises(tensord.Unsupported, match=cause):
        client.call("graph.export", graph="g")


CUBE = RANDOM.normal(size=(4, 4, 4)).astype("float32")


@pytest.mark.parametrize(
    ("nodes", "x"),
    [
        ([node("Gemm", "x w", "y", transA=1)], W.T),
        ([node("Gemm", "x w", "y", transA=1)], CUBE),
        ([node("SimplifiedLayerNormalization", "x v", "y", axis=1)], X),
        ([node("BatchNormalization", "x v v v v", "y", training_mode=1)], X),
        ([node("BatchNormalization", "x v v v v", "y", training_mode=1)], CUBE),
        ([node("ArgMax", "x", "y", axis=2)], CUBE),
        ([node("ArgMax", "x", "like", axis=1), node("CastLike", "x like", "y")], 5 * X),
    ],
)
def test_an_input_without_a_shape_may_have_any_rank(client, tmp_path, nodes, x):
    graph = {"inputs": [{"name": "x", "dtype": "float32"}], "nodes": nodes, "outputs": ["y"]}
    model = load(client, graph | {"variables": {"w": W, "v": abs(W[0])}})
    model.export(tmp_path / "m.onnx")
    theirs, ours = run_elsewhere(tmp_path / "m.onnx", {"x": x})["y"], model(x=x)["y"]
    assert_allclose(theirs, ours, atol=1e-5, strict=True)
