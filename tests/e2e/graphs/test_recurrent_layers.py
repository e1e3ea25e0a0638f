"""Recurrent layers large enough for the workers to share, in each form of their weights."""

import ml_dtypes
import numpy as np
import onnxruntime
import pytest
from onnx import TensorProto, helper, numpy_helper

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
FEATURES = 40
# Steps, batch and units: shared by sequences, by units, and by units in blocks that split panels.
SIZES = pytest.mark.parametrize(
    ("steps", "batch", "size"), [(9, 131, 50), (5, 1, 272), (4, 70, 555)]
)


def random(*shape):
    return np.random.default_rng(shape).uniform(-1, 1, shape).astype(np.float32)


class Layer:
    """An ONNX model of one bidirectional layer, whose inputs are in the order of `operands`."""

    def __init__(self, op, steps, batch, size, /, *, optional=True, **attrs):
        width = GATES[op] * size
        self.op, self.before, self.x = op, [], random(steps, batch, FEATURES)
        self.attrs = {"hidden_size": size, "direction": "bidirectional", **attrs}
        self.operands = {
            "w": random(2, width, FEATURES) / FEATURES**0.5,
            "r": random(2, width, size) / size**0.5,
            "b": random(2, 2 * width),
            "lengths": np.arange(batch, dtype=np.int32)[::-1] * 3 % steps + 1 + (batch == 1),
            "h": random(2, batch, size),
        }
        if op == "LSTM":
            self.operands |= {"c": random(2, batch, size)[::-1], "p": random(2, 3 * size)}
        if not optional:
            self.operands |= dict.fromkeys(list(self.operands)[2:])
        self.outputs = ["y", "last_h", "last_c"][: 2 + (op == "LSTM")]
        self.stored = {}

    def store(self, name, op, *tensors, **attrs):
        """Has the graph compute an operand from stored tensors."""
        names = [f"{name}{i}" for i in range(len(tensors))]
        self.stored |= dict(zip(names, tensors, strict=True))
        self.before.append(helper.make_node(op, names, [name], **attrs))

    def onnx(self):
        given = {name: x for name, x in self.operands.items() if x is not None}
        inputs = ["x", *(name if name in given else "" for name in self.operands)]
        computed = {node.output[0] for node in self.before}
        tensors = {name: x for name, x in given.items() if name not in computed} | self.stored
        kind = helper.np_dtype_to_tensor_dtype(self.x.dtype)
        graph = helper.make_graph(
            [*self.before, helper.make_node(self.op, inputs, self.outputs, **self.attrs)],
            "layer",
            [helper.make_tensor_value_info("x", kind, self.x.shape)],
            [helper.make_tensor_value_info(name, kind, None) for name in self.outputs],
            [numpy_helper.from_array(x, name) for name, x in tensors.items()],
        )
        opsets = [helper.make_opsetid("", 22), helper.make_opsetid("com.microsoft", 1)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=10).SerializeToString()

    def by_onnxruntime(self):
        return onnxruntime.InferenceSession(self.onnx()).run(None, {"x": self.x})

    def on(self, client):
        return list(client.load(self.onnx())(x=self.x).values())


def assert_close(actual, expected, tolerance):
    for ours, theirs in zip(actual, expected, strict=True):
        np.testing.assert_allclose(ours.astype(np.float32), theirs, 0, tolerance)


def assert_holds_weights_once(client, layer):
    model = client.load(layer.onnx(), name="measured")
    loaded = client.call("server.stats")["tensor_bytes"]
    model(x=layer.x)
    steps = [step["op"] for step in model.explain()["steps"]]
    assert "RecurrentLayer" in steps
    assert not {"DequantizeWeights", "Product"} & set(steps)
    if layer.attrs["hidden_size"] > 100:
        added = client.call("server.stats")["tensor_bytes"] - loaded
        assert added < layer.operands["r"].size


@pytest.fixture(scope="module")
def teams(launch_server):
    """Clients of servers with different numbers of threads."""
    servers = [launch_server("--threads", threads) for threads in (1, 2, 5)]
    yield [server.connect(device=None) for server in servers]
    for server in servers:
        server.stop()


def run_on_all(teams, layer):
    first, *others = (layer.on(client) for client in teams)
    for other in others:
        np.testing.assert_equal(other, first)
    return first


@SIZES
@pytest.mark.parametrize(
    ("op", "attrs"),
    [("RNN", {}), ("GRU", {}), ("GRU", {"linear_before_reset": 1}), ("LSTM", {"optional": False})],
)
def test_any_number_of_threads_gives_onnxruntimes_result(teams, op, attrs, steps, batch, size):
    layer = Layer(op, steps, batch, size, **attrs)
    assert_close(run_on_all(teams, layer), layer.by_onnxruntime(), 2e-5)


@pytest.mark.parametrize(
    ("op", "attrs"),
    [
        ("GRU", {}),
        ("RNN", {"activations": ["Relu", "Softsign"]}),
        ("LSTM", {"clip": 3.0, "input_forget": 1}),
    ],
)
def test_no_option_makes_a_plan_grow_with_the_steps(client, op, attrs):
    layer = Layer(op, 20_000, 1, 8, **attrs)
    assert [step["op"] for step in client.load(layer.onnx()).explain()["steps"]] == [
        "RecurrentLayer"
    ]


def store_as(layer, name, form):
    """Stores W or R in a narrow form, and returns the floats that it then stands for."""
    weights = layer.operands[name]
    if form in ("float16", "bfloat16"):
        halves = weights.astype(ml_dtypes.bfloat16 if form == "bfloat16" else form)
        layer.store(name, "Cast", halves, to=TensorProto.FLOAT)
        return halves.astype(np.float32)
    scale = abs(weights).max((2,) if form == "int8 rows" else (0, 2), keepdims=True) / 100
    codes = np.rint(weights / scale)
    if form == "int8 rows":
        blocks = {"axis": 2, "block_size": weights.shape[2]}
        layer.store(name, "DequantizeLinear", codes.astype(np.int8), scale, **blocks)
    else:
        zeros = 120 + np.arange(scale.size) % 9
        stored = (codes + zeros[:, None]).astype(np.uint8), scale.ravel(), zeros.astype(np.uint8)
        layer.store(name, "DequantizeLinear", *stored, axis=1)
    return codes * scale


@pytest.mark.cpu_only
@pytest.mark.parametrize(("op", "batch", "size"), [("LSTM", 1, 272), ("GRU", 19, 150)])
@pytest.mark.parametrize("form", ["float16", "bfloat16", "int8 rows", "uint8"])
def test_narrow_weights_are_read_as_they_are_stored(client, form, op, batch, size):
    narrow, wide = (Layer(op, 5, batch, size) for _ in range(2))
    for name in "wr":
        wide.operands[name] = store_as(narrow, name, form)
    assert_close(narrow.on(client), wide.by_onnxruntime(), 2e-5)
    assert_holds_weights_once(client, narrow)


@pytest.mark.cpu_only
@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float16, 2e-3), (ml_dtypes.bfloat16, 2e-2)])
def test_a_layer_of_halves_keeps_its_weights_as_halves(client, dtype, tolerance):
    narrow, wide = (Layer("LSTM", 5, 3, 150) for _ in range(2))
    narrow.x = narrow.x.astype(dtype)
    wide.x = narrow.x.astype(np.float32)
    for name in "wrbhcp":
        narrow.operands[name] = narrow.operands[name].astype(dtype)
        wide.operands[name] = narrow.operands[name].astype(np.float32)
    assert_close(narrow.on(client), wide.by_onnxruntime(), tolerance)
    assert_holds_weights_once(client, narrow)


def quantize(layer, dtype, by_column):
    """Makes the layer a DynamicQuantizeLSTM, and returns the float weights that it stands for. They
    take 7 bits, so that ONNX Runtime's sums do not saturate."""
    layer.op, floats = "DynamicQuantizeLSTM", {}
    layer.attrs["domain"] = "com.microsoft"
    for name in "wr":
        weights, zero = layer.operands[name], 70 if dtype == np.uint8 else 0
        scale = abs(weights).max((2,) if by_column else (1, 2), keepdims=True) / 55
        codes = np.rint(weights / scale)
        floats[name] = codes * scale
        scale = scale[..., 0] if by_column else scale.ravel()
        layer.operands[name] = (codes + zero).astype(dtype).swapaxes(1, 2)
        layer.operands |= {f"{name}_scale": scale, f"{name}_zero": np.full_like(scale, zero, dtype)}
    return floats


@SIZES
@pytest.mark.parametrize(
    ("dtype", "by_column", "options"),
    [
        (np.int8, False, {"optional": False}),
        (np.uint8, True, {"clip": 0.8, "input_forget": 1}),
        (np.int8, True, {"activations": ["Sigmoid", "Softsign", "Tanh"] * 2}),
    ],
)
def test_a_quantized_lstm_is_as_close_to_the_float_one_as_onnxruntimes(
    teams, dtype, by_column, options, steps, batch, size
):
    quantized, exact = (Layer("LSTM", steps, batch, size, **options) for _ in range(2))
    exact.operands |= quantize(quantized, dtype, by_column)
    ours, theirs = run_on_all(teams, quantized), quantized.by_onnxruntime()
    assert_close(ours, theirs, 0.02)
    for our, their, truth in zip(ours, theirs, exact.by_onnxruntime(), strict=True):
        assert np.linalg.norm(our - truth) < 1.2 * np.linalg.norm(their - truth)
    assert_holds_weights_once(teams[0], quantized)


def test_a_quantized_lstm_gives_a_sequence_the_same_result_in_any_batch(client):
    layer = Layer("LSTM", 6, 5, 48, optional=False)
    quantize(layer, np.int8, by_column=True)
    layer.x[:, 1:] *= 50
    together = layer.on(client)[0]
    layer.x = layer.x[:, :1]
    np.testing.assert_array_equal(layer.on(client)[0], together[:, :, :1])


@pytest.mark.parametrize("form", ["float16", "int8 rows"])
def test_gradients_pass_through_narrow_weights(client, form):
    narrow, wide = (Layer("LSTM", 3, 2, 64) for _ in range(2))
    for name in "wr":
        wide.operands[name] = store_as(narrow, name, form)
    biases = []
    for layer in narrow, wide:
        layer.outputs = ["y"]
        trainer = client.load(layer.onnx()).trainer("mse", {"kind": "sgd", "lr": 9.0}, params=["b"])
        trainer.step({"x": layer.x, "target": np.ones((3, 2, 2, 64), np.float32)})
        biases.append(trainer["b"] - layer.operands["b"])
    assert abs(biases[1]).max() > 1e-3
    np.testing.assert_allclose(*biases, 0, 1e-5)
