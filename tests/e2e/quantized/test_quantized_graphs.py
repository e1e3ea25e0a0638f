"""What ONNX Runtime's quantizers write fuses into integer kernels, and gives the same results."""

import numpy as np
import onnx
import pytest
from onnxruntime import quantization
from onnxruntime.quantization import QuantFormat, QuantType

from tensord import Graph
from tests.support.arrays import normal
from tests.support.onnx_runtime import build, onnxruntime_outputs, port

IMAGES = """
    stem = Conv<pads = [1, 1, 1, 1]>(x, w1, b1)
    active = Relu(stem)
    pooled = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(active)
    spread = Conv<group = 40, pads = [1, 1, 1, 1]>(pooled, w2, b2)
    bounded = Relu(spread)
    mixed = Conv(bounded, w3, b3)
    joined = Add(mixed, pooled)
    flat = Flatten(joined)
    y = Gemm<transB = 1>(flat, w4, b4)
"""
IMAGE_SHAPES = {"x": (2, 3, 8, 8), "w1": (40, 3, 3, 3), "w2": (40, 1, 3, 3), "w3": (40, 40, 1, 1)}
IMAGE_SHAPES |= {"w4": (10, 640), "b1": (40,), "b2": (40,), "b3": (40,), "b4": (10,)}

TOKENS = """
    wide = MatMul(x, w1)
    biased = Add(wide, b1)
    active = Gelu(biased)
    narrow = MatMul(active, w2)
    shifted = Add(narrow, b2)
    y = Add(shifted, x)
"""
TOKEN_SHAPES = {"x": (2, 19, 48), "w1": (48, 100), "b1": (100,), "w2": (100, 48), "b2": (48,)}


def float_model(nodes, shapes):
    values = {name: normal(seed, *shape) / 4 for seed, (name, shape) in enumerate(shapes.items())}
    model, feeds = build(nodes, opset=20, **values)
    (y,) = onnxruntime_outputs(model, feeds)
    model.graph.output[0].CopyFrom(port("y", y, [None] * y.ndim))
    return model, feeds


def quantized_statically(path, model, feeds, form, **options):
    class Batches(quantization.CalibrationDataReader):
        left = iter([feeds])

        def get_next(self):
            return next(self.left, None)

    # Without reduce_range, ONNX Runtime's own sums saturate on some processors.
    quantization.quantize_static(model, path, Batches(), form, reduce_range=True, **options)
    return onnx.load(path)


def run(client, model, feeds):
    """The result, the ops of the plan, and the result without any fusion."""
    fused = client.load(model.SerializeToString())
    plan = fused.explain({"x": feeds["x"].shape})
    plain = client.load(model.SerializeToString(), optimize=False)
    ops = [step["op"] for step in plan["steps"] if step["op"] not in ("View", "Transpose")]
    return fused(**feeds)["y"], ops, plain(**feeds)["y"]


def assert_few_steps_apart(actual, expected):
    """A rounding that falls the other way moves a few results by about one step of 8 bits."""
    steps = abs(actual - expected) / (np.ptp(expected) / 255)
    assert steps.max() < 2.5
    assert steps.mean() < 0.3


@pytest.mark.parametrize("form", [QuantFormat.QDQ, QuantFormat.QOperator], ids=str)
@pytest.mark.parametrize("activations", [QuantType.QUInt8, QuantType.QInt8], ids=str)
@pytest.mark.parametrize("per_channel", [False, True])
def test_a_static_network_stays_in_integers(client, tmp_path, form, activations, per_channel):
    model, feeds = float_model(IMAGES, IMAGE_SHAPES)
    options = {"activation_type": activations, "per_channel": per_channel}
    model = quantized_statically(tmp_path / "m.onnx", model, feeds, form, **options)
    y, ops, unfused = run(client, model, feeds)
    layers = ["IntegerConvolve", "WindowMax", "IntegerConvolve", "IntegerConvolve"]
    assert ops == ["Quantize", *layers, "IntegerProduct", "Dequantize"]
    assert_few_steps_apart(y, unfused)
    assert_few_steps_apart(y, onnxruntime_outputs(model, feeds)[0])


def test_a_static_network_has_the_same_bits_on_any_processor(client, start_server, tmp_path):
    model, feeds = float_model(IMAGES, IMAGE_SHAPES | {"x": (64, 3, 8, 8)})
    path = tmp_path / "m.onnx"
    quantized_statically(path, model, feeds, QuantFormat.QDQ, per_channel=True)
    oldest = {} if client.call("server.hello")["isa"] == "neon" else {"TENSORD_ISA": "baseline"}
    other = start_server(env=oldest | {"TENSORD_INTEGER_ISA": "portable"}).connect()
    np.testing.assert_array_equal(client.load(path)(**feeds)["y"], other.load(path)(**feeds)["y"])


@pytest.mark.parametrize(
    "options",
    [
        {"extra_options": {"AddQDQPairToWeight": True}, "per_channel": True},
        {"extra_options": {"ActivationSymmetric": True, "QDQKeepRemovableActivations": True}},
        {"activation_type": QuantType.QUInt8, "weight_type": QuantType.QUInt8},
    ],
    ids=["float weights", "explicit activations", "unsigned weights"],
)
@pytest.mark.parametrize("network", [(IMAGES, IMAGE_SHAPES), (TOKENS, TOKEN_SHAPES)], ids="it")
def test_other_settings_multiply_integers_too(client, tmp_path, network, options):
    model, feeds = float_model(*network)
    model = quantized_statically(tmp_path / "m.onnx", model, feeds, QuantFormat.QDQ, **options)
    y, ops, unfused = run(client, model, feeds)
    assert {op for op in ops if "Product" in op or "Conv" in op} <= {
        "IntegerProduct",
        "IntegerConvolve",
    }
    assert_few_steps_apart(y, unfused)
    assert_few_steps_apart(y, onnxruntime_outputs(model, feeds)[0])


@pytest.mark.parametrize("activations", [QuantType.QUInt8, QuantType.QInt8], ids=str)
def test_a_function_of_one_byte_is_looked_up(client, tmp_path, activations):
    nodes = "gate = Sigmoid(x) gated = Mul(x, gate) curved = Tanh(gated) y = Add(curved, x)"
    model, feeds = float_model(nodes, {"x": (3, 500)})
    path = tmp_path / "m.onnx"
    model = quantized_statically(path, model, feeds, QuantFormat.QDQ, activation_type=activations)
    y, ops, unfused = run(client, model, feeds)
    assert ops == ["Quantize", "LookUp", "Dequantize"]
    np.testing.assert_array_equal(y, unfused)


@pytest.mark.parametrize("per_channel", [False, True])
def test_a_dynamic_layer_is_two_steps(client, tmp_path, per_channel):
    model, feeds = float_model(TOKENS, TOKEN_SHAPES)
    path = tmp_path / "m.onnx"
    quantization.quantize_dynamic(model, path, per_channel=per_channel, reduce_range=True)
    model = onnx.load(path)
    y, ops, unfused = run(client, model, feeds)
    assert ops == ["DynamicQuantize", "IntegerProduct"] * 2
    assert_few_steps_apart(y, unfused)
    assert_few_steps_apart(y, onnxruntime_outputs(model, feeds)[0])


def test_dynamic_convolutions_stay_channels_last(client, tmp_path):
    model, feeds = float_model(IMAGES, IMAGE_SHAPES)
    path = tmp_path / "m.onnx"
    quantization.quantize_dynamic(model, path, weight_type=QuantType.QUInt8)
    model = onnx.load(path)
    y, ops, _ = run(client, model, feeds)
    assert ops.count("IntegerConvolve") == 3
    plan = client.load(path).explain({"x": IMAGE_SHAPES["x"]})
    assert sum(step["op"] == "Transpose" for step in plan["steps"]) == 2
    assert_few_steps_apart(y, onnxruntime_outputs(model, feeds)[0])


@pytest.mark.parametrize(
    "head",
    [
        "w = DequantizeLinear(turned, scale, zero) y = MatMul(rows, w)",
        "q, s, z = DynamicQuantizeLinear(rows) y = MatMulInteger(q, turned, z, zero)",
    ],
)
def test_a_table_that_is_also_the_last_layer_is_held_twice_at_most(start_server, head):
    table = np.random.default_rng(0).integers(256, size=(4000, 256), dtype="uint8")
    nodes = "codes = Gather(table, x) rows = DequantizeLinear(codes, scale, zero)"
    values = {"table": table, "scale": np.float32(0.5), "zero": np.uint8(120), "x": [3, 3999]}
    model, feeds = build(f"{nodes} turned = Transpose(table) {head}", **values)
    client = start_server().connect(device=None)
    actual = client.load(model.SerializeToString())(**feeds)["y"]
    np.testing.assert_array_equal(actual, onnxruntime_outputs(model, feeds)[0])
    assert client.call("server.stats")["tensor_bytes"] < 2.2 * table.nbytes


@pytest.mark.parametrize("length", [1, 77, 12288, 40001])
@pytest.mark.parametrize("spread", [1e-42, 1, 1e37])
def test_dynamic_quantization_divides_exactly(client, length, spread):
    x = normal(length, length) * np.float32(spread)
    scale = (max(x.max(), np.float32(0)) - min(x.min(), np.float32(0))) / np.float32(255)
    inside = x[(x != x.max()) & (x != x.min())][: length // 2]
    x = np.append(x, (np.trunc(inside / scale * 0.9) + 0.5).astype("float32") * scale)  # ties
    zero = np.rint(-min(x.min(), np.float32(0)) / scale)
    actual = [part.numpy() for part in client.op_outputs("DynamicQuantizeLinear", 3, x)]
    np.testing.assert_array_equal(actual[0], np.clip(np.rint(x / scale) + zero, 0, 255))
    assert actual[1:] == [scale, min(zero, 255)]


@pytest.mark.parametrize("length", [5, 300, 40001])
def test_a_nan_is_not_quantized_away(client, length):
    x = normal(0, length)
    x[length // 3] = np.nan
    assert np.isnan(client.op_outputs("DynamicQuantizeLinear", 3, x)[1].numpy())


@pytest.mark.parametrize(
    ("op", "x_shape", "w_shape", "attrs"),
    [
        ("DynamicMatMul", (70, 3, 50), (50, 21), {}),
        ("DynamicConv", (5, 6, 7, 7), (21, 6, 3, 3), {"pads": [1, 1, 1, 1]}),
    ],
)
def test_no_row_depends_on_its_batch(client, op, x_shape, w_shape, attrs):
    x = normal(0, *x_shape)
    x = (x.T * np.geomspace(1e-3, 1e3, len(x), dtype="float32")).T.copy()
    w = np.random.default_rng(0).integers(-64, 65, w_shape, "int8")
    graph = Graph()
    fed = graph.input("x", "float32", ["batch", *x_shape[1:]])
    graph.output(y=graph.op("Relu", graph.op(op, fed, w, abs(normal(1, 21)), **attrs)))
    model = client.load(graph)
    ops = {step["op"] for step in model.explain({"x": x_shape})["steps"]}
    assert not ops & {"Elementwise", "Mul", "Cast", "Relu"}
    alone = np.concatenate([model(x=row[None])["y"] for row in x])
    np.testing.assert_array_equal(model(x=x)["y"], alone)
