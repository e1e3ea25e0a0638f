"""Ops whose work is cut up differently once their inputs are longer than the op table's."""

import numpy as np
import onnxruntime
import pytest
from onnx import TensorProto, helper, numpy_helper

import tensord


def random(*shape):
    return np.random.default_rng(shape).uniform(-0.5, 0.5, shape).astype(np.float32)


def model_of(node, shape, **weights):
    graph = helper.make_graph(
        [node],
        "model",
        [helper.make_tensor_value_info("x", TensorProto.FLOAT, shape)],
        [helper.make_empty_tensor_value_info(name) for name in node.output if name],
        [numpy_helper.from_array(value, name) for name, value in weights.items()],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)], ir_version=10)
    return model.SerializeToString()


def assert_runs_as_onnxruntime(client, op, x, weights, **attrs):
    named = {f"w{i}": weight for i, weight in enumerate(weights) if weight is not None}
    inputs = ["" if weight is None else f"w{i}" for i, weight in enumerate(weights)]
    model = model_of(helper.make_node(op, ["x", *inputs], ["y"], **attrs), x.shape, **named)
    (expected,) = onnxruntime.InferenceSession(model).run(None, {"x": x})
    np.testing.assert_allclose(client.load(model).run({"x": x})["y"], expected, 1e-4, 1e-4)


@pytest.mark.parametrize(("steps", "batch", "size"), [(200_000, 1, 8), (70, 101, 50), (9, 37, 370)])
@pytest.mark.parametrize(("op", "gates"), [("RNN", 1), ("GRU", 3), ("LSTM", 4)])
def test_a_recurrent_layer_runs_more_steps_than_could_be_unrolled(
    client, op, gates, steps, batch, size
):
    weights = [random(1, gates * size, 3), random(1, gates * size, size) / size**0.5]
    attrs = {"linear_before_reset": 1} if op == "GRU" else {}
    x = random(steps, batch, 3)
    assert_runs_as_onnxruntime(client, op, x, weights, hidden_size=size, **attrs)


@pytest.mark.parametrize(("steps", "batch", "size"), [(40, 50, 100), (5, 7, 220)])
@pytest.mark.parametrize(("op", "gates"), [("GRU", 3), ("LSTM", 4)])
def test_a_large_layer_has_the_gradients_of_the_unrolled_one(client, op, gates, steps, batch, size):
    shapes = [(steps, batch, 3), (1, gates * size, 3), (1, gates * size, size)]
    attrs = {"linear_before_reset": 1} if op == "GRU" else {}
    gradients = []
    for dtype in (np.float32, np.float64):
        leaves = [
            client.tensor(random(*shape).astype(dtype) / 4, requires_grad=True) for shape in shapes
        ]
        y = client.op(op, *leaves, **attrs)
        client.op("ReduceSumSquare", y, keepdims=0).backward()
        gradients.append([np.asarray(leaf.grad) for leaf in leaves])
    for by_kernel, unrolled in zip(*gradients):
        np.testing.assert_allclose(by_kernel, unrolled, 0, 1e-4 * abs(unrolled).max())


@pytest.mark.parametrize("shape", [(2, 3, 150, 170), (1, 1, 3, 20_000), (1, 300, 9, 7)])
def test_large_images_are_resized(client, shape):
    scales = np.float32([1, 1, 2, 2])
    assert_runs_as_onnxruntime(client, "Resize", random(*shape), [None, scales], mode="linear")


def test_regions_of_many_channels_are_pooled(client):
    regions = np.sort(random(50, 2, 2) * 30 + 12, 1).reshape(50, 4)
    weights, x = [regions, np.arange(50) % 2], random(2, 300, 20, 24)
    assert_runs_as_onnxruntime(client, "RoiAlign", x, weights, output_height=3, output_width=2)


@pytest.mark.parametrize("length", [4096, 10_007, 2**18, 70_001])
def test_a_long_fourier_transform_is_accurate(client, length):
    x = random(2, length, 2).astype(np.float64)
    y = client.op("DFT", x).numpy()
    np.testing.assert_allclose(y @ [1, 1j], np.fft.fft(x @ [1, 1j]), 0, 1e-9)


def decaying_sum(shape):
    """A Scan whose body reads a variable of the graph around it."""
    nodes = [
        helper.make_node("Mul", ["sum", "decay"], ["kept"]),
        helper.make_node("Add", ["kept", "item"], ["next"]),
    ]
    ports = [
        [helper.make_empty_tensor_value_info(name) for name in names]
        for names in (["sum", "item"], ["next"])
    ]
    body = helper.make_graph(nodes, "body", *ports)
    scan = helper.make_node("Scan", ["start", "x"], ["y"], body=body, num_scan_inputs=1)
    return model_of(scan, shape, start=np.zeros(4, np.float32), decay=np.float32(0.5))


def test_a_scan_takes_any_number_of_steps(client):
    model = client.load(decaying_sum(["steps", 4]))
    for steps in (0, 1, 5000):
        x = random(steps, 4)
        expected = 0.5 ** np.arange(steps)[::-1] @ x
        np.testing.assert_allclose(model.run({"x": x})["y"], expected, 1e-5, 1e-6)


def test_a_scan_past_the_node_limit_is_refused(client):
    with pytest.raises(tensord.ResourceExhausted, match="limit"):
        client.load(decaying_sum(["steps", 4])).run({"x": np.zeros((1_000_001, 4), np.float32)})


def test_arrays_that_grow_from_one_array_each_keep_their_own_items(client):
    def appended(array, number):
        return client.op("SequenceInsert", array, np.full(1000, number))

    def numbers(array):
        return [item[0] for item in array.get()]

    trunk = [client.op("SequenceEmpty", dtype=TensorProto.INT64)]
    for number in range(9):
        trunk.append(appended(trunk[-1], number))
    branches = [appended(array, -1) for array in trunk]
    for length, (array, branch) in enumerate(zip(trunk, branches, strict=True)):
        assert (numbers(array), numbers(branch)) == ([*range(length)], [*range(length), -1])

    del branches, branch
    before = client.stats()["session_bytes"]
    assert numbers(appended(trunk[-1], 9)) == [*range(10)]
    assert client.stats()["session_bytes"] < before + 1000
