"""int4 and uint4, which are only for storage."""

import shutil

import ml_dtypes
import numpy as np
import pytest
import safetensors
from numpy.testing import assert_allclose, assert_array_equal
from onnx import TensorProto, helper, numpy_helper

import tensord
from tensord import Graph
from tests.support import onnx_models
from tests.support.paths import STORED_FORMATS

VERSION_2 = STORED_FORMATS / "checkpoint-version-2.safetensors"
SIGNED = np.arange(-8, 7).reshape(3, 5).astype(ml_dtypes.int4)  # an odd count, and odd rows
UNSIGNED = np.arange(1, 16).reshape(3, 5).astype(ml_dtypes.uint4)
both = pytest.mark.parametrize("x", [SIGNED, UNSIGNED], ids=["int4", "uint4"])


def run(client, op, *inputs, **attrs):
    return client.call("op.run", op=op, inputs=list(inputs), attrs=attrs)["outputs"][0]


def assert_same(actual, expected):
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    assert_array_equal(actual.astype(int), expected.astype(int))


@pytest.mark.parametrize("data", [bytes([0x8F, 0xA3]), [-1, -8, 3]], ids=["bytes", "list"])
def test_the_first_element_is_in_the_low_bits(client, data):
    x = {"dtype": "int4", "shape": [3], "data": data}
    assert run(client, "Cast", x, to=TensorProto.INT32).tolist() == [-1, -8, 3]


@pytest.mark.parametrize(
    ("fields", "error", "message"),
    [
        ({"data": bytes(3)}, tensord.InvalidArgument, "takes 2 bytes"),
        ({"data": [0, 8, 0]}, tensord.InvalidArgument, "8 does not fit into int4"),
        ({"data": bytes(2), "rows": [0, 1, 2], "height": 3}, tensord.InvalidType, "row-sparse"),
    ],
)
def test_a_malformed_tensor_is_refused(client, fields, error, message):
    with pytest.raises(error, match=message):
        client.call("var.put", name="x", value={"dtype": "int4", "shape": [3], **fields})


@both
def test_the_ops_that_move_elements_keep_them(client, x):
    wide = x.astype(int)
    assert_same(run(client, "Transpose", x), x.T)
    assert_same(run(client, "Reshape", x, np.int64([5, 3])), x.reshape(5, 3))
    assert_same(run(client, "Identity", x), x)
    assert run(client, "Shape", x).tolist() == [3, 5]
    padded = run(client, "Pad", x, np.int64([0, 1, 1, 0]), np.array(7, x.dtype))
    assert_same(padded, np.pad(wide, [(0, 1), (1, 0)], constant_values=7).astype(x.dtype))
    filled = run(client, "ConstantOfShape", np.int64([5000, 3]), value=x[0, :1])
    assert_same(filled, np.full((5000, 3), wide[0, 0]).astype(x.dtype))


def test_a_cast_rounds_to_even_and_keeps_the_low_bits(client):
    x = np.tile(np.float32([-2.5, -0.6, 1.5, 6.7, 9]), 7001)  # several tiles
    expected = np.tile([-2, -1, 2, 7, -7], 7001).astype(ml_dtypes.int4)
    assert_same(run(client, "Cast", x, to=TensorProto.INT4), expected)


def test_casts_are_not_fused_away(client):
    graph = Graph()
    x = graph.input("x", "float32", ["n"])
    graph.output(y=graph.op("Cast", graph.op("Cast", x * 2, to=TensorProto.UINT4), to=1) + 1)
    y = client.load(graph)(x=np.tile(np.float32([0.3, 7, 9]), 3001))["y"]
    assert_array_equal(y, np.tile([2, 15, 3], 3001))


def test_every_op_that_does_not_list_them_refuses_them(client):
    refused = 0
    for op in client.call("op.list")["ops"]:
        schema = client.call("op.describe", op=op)
        slots = schema["inputs"]
        if not slots or "int4" in slots[0]["dtypes"]:
            continue
        with pytest.raises(tensord.Error) as refusal:
            run(client, op, *[SIGNED] * len(slots))
        refused += isinstance(refusal.value, tensord.InvalidType)
    assert refused > 100  # The rest lack an attribute.


def test_quantization_to_four_bits_passes_gradients_straight_through(client):
    graph = Graph()
    w = graph.variable("w", np.float32([-9, -0.4, 1.2, 9]))
    codes = graph.op("QuantizeLinear", w, np.float32(0.5), output_dtype=TensorProto.INT4)
    y = graph.op("DequantizeLinear", codes, np.float32(0.5))
    graph.output(loss=(y * graph.input("x", "float32", [4])).sum())
    trainer = client.load(graph).trainer("loss", {"kind": "sgd", "lr": 1})
    trainer.step({"x": np.float32([1, 2, 3, 4])})
    trained = client.call("var.get", name="w", scope=trainer.name)["value"]
    assert_allclose(trained, [-9, -2.4, -1.8, 9], 1e-6)


@pytest.mark.parametrize("raw", [True, False])
def test_an_onnx_weight_survives_publishing_and_a_restart(start_server, tmp_path, raw):
    weight = helper.make_tensor("w", TensorProto.INT4, [3, 5], SIGNED.astype(int).ravel())
    graph = helper.make_graph(
        [helper.make_node("DequantizeLinear", ["w", "scale"], ["y"])],
        "graph",
        [onnx_models.port("scale", "float32", [])],
        [onnx_models.port("y", "float32", [3, 5])],
        [numpy_helper.from_array(SIGNED, "w") if raw else weight],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)])
    with start_server("--data-dir", tmp_path).connect() as client:
        client.call("graph.load", name="source", onnx=model.SerializeToString())
        client.call("graph.publish", graph="source", name="m")
    with start_server("--data-dir", tmp_path).connect() as client:
        y = client.call("graph.run", graph="m", feeds={"scale": np.float32([2]).reshape(())})
    assert_array_equal(y["outputs"]["y"], 2 * SIGNED.astype(int))


def test_a_checkpoint_holds_their_bytes_and_restores_their_types(start_server, tmp_path):
    client = start_server("--data-dir", tmp_path).connect()
    client.call("var.put", name="signed", value=SIGNED)
    client.call("var.put", name="unsigned", value=UNSIGNED)
    client.call("checkpoint.save", name="new")
    (saved,) = tmp_path.glob("default/checkpoints/*")
    with safetensors.safe_open(saved, "numpy") as file:
        assert file.metadata()["tensord.type.signed"] == "int4 3 5"
        assert file.get_tensor("signed").tobytes() == numpy_helper.from_array(SIGNED).raw_data

    shutil.copy(VERSION_2, saved.with_stem("stored"))
    for name in ("new", "stored"):
        client.call("var.put", name="signed", value=np.zeros_like(SIGNED))
        client.call("checkpoint.load", name=name)
        assert_same(client.call("var.get", name="signed")["value"], SIGNED)
        assert_same(client.call("var.get", name="unsigned")["value"], UNSIGNED)
