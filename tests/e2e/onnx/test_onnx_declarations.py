"""ONNX files whose names and declared shapes are not what the standard asks, but which ONNX Runtime
runs."""

import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper

import tensord
from tests.support.arrays import ints, noise
from tests.support.onnx_runtime import assert_agrees, build, onnxruntime_outputs, port

X, W = noise(2, 3), noise(3)


def declare(ports, **shapes):
    for each in ports:
        each.CopyFrom(port(each.name, X, shapes[each.name]) if each.name in shapes else each)


def load(client, model):
    return client.call("graph.load", name="m", onnx=model.SerializeToString())


def decoder_with_one_name_for_two_lengths():
    model, feeds = build("y = Concat<axis = 1>(x, xs)", x=noise(1, 1), xs=noise(1, 5))
    declare(model.graph.input, x=["batch", "length"], xs=["batch", "length"])
    return model, feeds


def test_sizes_of_one_name_may_differ_and_keep_their_names(client):
    model, feeds = decoder_with_one_name_for_two_lengths()
    assert_agrees(client, model, feeds)
    assert [each["shape"] for each in load(client, model)["inputs"]] == [["batch", "length"]] * 2


def test_sizes_of_one_name_may_still_differ_in_a_stored_model(start_server, tmp_path):
    model, feeds = decoder_with_one_name_for_two_lengths()
    first = start_server("--data-dir", tmp_path)
    publisher = first.connect()
    load(publisher, model)
    publisher.call("graph.publish", graph="m", name="decoder")
    first.stop()
    outputs = (
        start_server("--data-dir", tmp_path)
        .connect()
        .call("graph.run", graph="decoder", feeds=feeds)
    )
    np.testing.assert_array_equal(outputs["outputs"]["y"], onnxruntime_outputs(model, feeds)[0])


def test_a_fixed_size_of_an_input_is_still_checked(client):
    model, feeds = build("y = Neg(x)", x=X)
    declare(model.graph.input, x=[1, 3])
    load(client, model)
    with pytest.raises(tensord.InvalidArgument, match=r"must have \[1,3\]"):
        client.call("graph.run", graph="m", feeds=feeds)


@pytest.mark.parametrize(
    ("nodes", "x"), [("y = Mul(x, w)", noise(1)), ("y = Mul(x, w)", X), ("y = Reshape(x, six)", X)]
)
def test_an_input_of_rank_0_takes_any_shape(client, nodes, x):
    model, feeds = build(nodes, x=x, w=W, six=ints(6))
    declare(model.graph.input, x=[])
    assert_agrees(client, model, feeds)


@pytest.mark.parametrize(
    ("declared", "listed"),
    [
        (["rows", 3], ["rows", 3]),
        ([1, 3], [None, 3]),
        (["rows", 9], ["rows", 3]),
        (["count"], [None, 3]),
        ([], [None, 3]),
    ],
)
def test_a_wrong_shape_of_an_output_is_corrected(client, declared, listed):
    model, feeds = build("t = Add(x, w) y = Neg(t)", x=X, w=W)
    declare(model.graph.input, x=["rows", 3])
    declare(model.graph.output, y=declared)
    model.graph.value_info.append(port("t", X, [7, 7, 7]))
    assert_agrees(client, model, feeds)
    assert load(client, model)["outputs"][0]["shape"] == listed


def constant(name, value):
    return helper.make_node("Constant", [], [name], value=numpy_helper.from_array(value))


@pytest.mark.parametrize(("initializers", "constants"), [(2, 0), (1, 1), (0, 2)])
def test_the_last_weight_of_a_name_counts(client, initializers, constants):
    model, feeds = build("y = Add(x, w)", x=X)
    model.graph.initializer.extend(numpy_helper.from_array(W + i, "w") for i in range(initializers))
    for i in range(constants):
        model.graph.node.insert(i, constant("w", W * (i + 2)))
    assert_agrees(client, model, feeds)


@pytest.mark.parametrize(
    "weight",
    [
        numpy_helper.from_array(W, ""),
        helper.make_tensor("note", TensorProto.STRING, [1], [b"text"]),
        helper.make_tensor("packed", TensorProto.FLOAT4E2M1, [2], [1, 2]),
    ],
    ids=["unnamed", "string", "float4"],
)
def test_a_weight_that_nothing_reads_may_be_anything(client, weight):
    model, feeds = build("y = Add(x, w)", x=X, w=W)
    model.graph.initializer.append(weight)
    assert_agrees(client, model, feeds)


def test_a_weight_of_an_unsupported_type_is_refused_if_a_branch_reads_it(client):
    branch = "g () => (float[] r) { r = Cast<to = 1>(packed) }"
    model, _ = build(f"y = If<then_branch = {branch}, else_branch = {branch}>(x)", x=np.True_)
    model.graph.initializer.append(
        helper.make_tensor("packed", TensorProto.FLOAT4E2M1, [2], [1, 2])
    )
    with pytest.raises(tensord.Unsupported, match="'packed'.*float4"):
        load(client, model)


def test_a_name_may_hold_an_at_sign(client):
    branch = 'g () => (float[] r) { r = Mul("x@0", "w@0") }'
    nodes = f'y = If<then_branch = {branch}, else_branch = {branch}>(c) "t@0" = Add("x@0", "w@0")'
    values = {"x@0": X, "w@0": W, "c": np.True_}
    assert_agrees(client, *build(nodes, outputs=["y", "t@0", "w@0"], **values))


def test_an_escaped_at_sign_is_not_taken_for_a_name_that_is_spelled_so(client):
    branch = r'g () => (float[] r) { "w\\x40" = Neg(x) r = Sub("w@", "w\\x40") }'
    nodes = f"y = If<then_branch = {branch}, else_branch = {branch}>(c)"
    assert_agrees(client, *build(nodes, x=X, c=np.True_, **{"w@": W}))
    weights = {"w@@": W, r"w\x40@": X}
    assert_agrees(client, *build(r'y = Sub("w@@", "w\\x40@")', **weights))


def test_an_escaped_byte_is_not_taken_for_a_name_that_is_spelled_so(client):
    model, _ = build("y = Sub(wQ, wQuad)", wQ=W, wQuad=X)
    file = model.SerializeToString().replace(b"wQuad", rb"w\xff").replace(b"wQ", b"w\xff")
    client.call("graph.load", name="m", onnx=file)
    np.testing.assert_array_equal(client.call("graph.run", graph="m")["outputs"]["y"], W - X)


@pytest.mark.parametrize("name", ["w@GRAD", "w@exp_avg", "w@m", "@step"])
def test_a_weight_with_an_at_sign_trains_apart_from_the_trainers_own_state(client, name):
    weights = {"w": noise(3, 3), name: noise(3)}
    model, feeds = build(f'p = MatMul(x, w) y = Add(p, "{name}")', x=X, **weights)
    load(client, model)
    loss = {"kind": "mse", "output": "y", "target": "t"}
    client.call(
        "train.create", name="t", graph="m", loss=loss, optimizer={"kind": "adam", "lr": 0.5}
    )
    client.call("graph.run", graph="t", feeds={**feeds, "t": np.full((2, 3), 100, np.float32)})
    trained = client.call("var.get", scope="t", name=name.replace("@", "\\x40"))
    # Adam's first step moves each element by the learning rate.
    np.testing.assert_allclose(trained["value"], weights[name] + 0.5, 1e-5)
