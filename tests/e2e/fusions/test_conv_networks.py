"""Convolutional networks: their results, their gradients, and what their plans are made of."""

import collections

import numpy as np
import pytest
from onnx import helper, numpy_helper

import tensord


class Network:
    """An ONNX model of one input, "x", with seeded weights that keep activations near 1."""

    def __init__(self, layers, dtype=np.float32):
        self.dtype, self.random = dtype, np.random.default_rng(0)
        self.nodes, self.weights, self.shape = [], [], layers.shape
        self.x = self.noise(*self.shape)
        self.nodes.append(helper.make_node("Identity", [layers(self, "x")], ["y"]))

    def noise(self, *shape):
        return self.random.standard_normal(shape, np.float32).astype(self.dtype)

    def constant(self, value):
        value = np.asarray(value)
        value = value.astype(self.dtype) if value.dtype.kind == "f" else value
        self.weights.append(numpy_helper.from_array(value, f"w{len(self.weights)}"))
        return self.weights[-1].name

    def op(self, op, *inputs, **attrs):
        names = [x if isinstance(x, str) else self.constant(x) for x in inputs]
        self.nodes.append(helper.make_node(op, names, [f"v{len(self.nodes)}"], **attrs))
        return self.nodes[-1].output[0]

    def conv(self, x, inputs, outputs, size=3, stride=1, group=1, pad=None):
        rank = len(self.shape) - 2
        weights = self.noise(outputs, inputs // group, *[size] * rank)
        weights /= np.sqrt(weights[0].size)
        pads = [size // 2 if pad is None else pad] * 2 * rank
        bias = self.noise(outputs) / 4
        return self.op("Conv", x, weights, bias, strides=[stride] * rank, pads=pads, group=group)

    def norm(self, x, channels, **attrs):
        scale, bias, mean, variance = self.noise(4, channels) / 4
        return self.op("BatchNormalization", x, 1 + scale, bias, mean, 1 + variance**2, **attrs)

    def onnx(self):
        kind = helper.np_dtype_to_tensor_dtype(np.dtype(self.dtype))
        inputs = [helper.make_tensor_value_info("x", kind, self.shape)]
        outputs = [helper.make_tensor_value_info("y", kind, None)]
        graph = helper.make_graph(self.nodes, "network", inputs, outputs, self.weights)
        opsets = [helper.make_opsetid("", 20)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=10).SerializeToString()


def takes(*shape):
    def mark(layers):
        layers.shape = shape
        return layers

    return mark


@takes(2, 3, 48, 44)
def residual(net, x):
    x = net.op("Relu", net.norm(net.conv(x, 3, 32, 7, stride=2), 32))
    x = net.op("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    for _ in range(6):
        y = net.op("Relu", net.norm(net.conv(x, 32, 32), 32))
        x = net.op("Relu", net.op("Add", x, net.norm(net.conv(y, 32, 32), 32)))
    x = net.op("Add", net.conv(x, 32, 40, stride=2), net.conv(x, 32, 40, 1, stride=2))
    return net.op("GlobalAveragePool", x)


@takes(2, 3, 15, 16)
def mobile(net, x):
    x = net.conv(net.op("Pad", x, [0, 0, 0, 1, 0, 0, 1, 2]), 3, 24, stride=2, pad=0)
    y = net.op("Clip", net.norm(net.conv(x, 24, 40, 1), 40), 0.0, 6.0)
    y = net.op("Pad", y, [0, 0, 1, 1, 0, 0, 1, 1])
    y = net.op("HardSwish", net.norm(net.conv(y, 40, 40, group=40, pad=0), 40))
    gate = net.op("Sigmoid", net.conv(net.op("GlobalAveragePool", y), 40, 40, 1))
    x = net.op("Add", net.conv(net.op("Mul", y, gate), 40, 24, 1), x)
    y = net.op("Relu", net.norm(net.conv(x, 24, 48, 1), 48))
    x = net.op("Relu", net.norm(net.conv(y, 48, 48, 5, stride=2, group=48), 48))
    return net.op("ReduceMean", x, [2, 3], keepdims=0)


@takes(2, 4, 12, 10)
def hourglass(net, x):
    skip = net.op("PRelu", net.conv(x, 4, 8), net.noise(8, 1, 1))
    x = net.conv(net.op("AveragePool", skip, kernel_shape=[2, 2], strides=[2, 2]), 8, 8, group=2)
    x = net.op("ConvTranspose", x, net.noise(8, 6, 4, 4) / 6, strides=[2, 2], pads=[1] * 4)
    x = net.op("Concat", net.op("Tanh", x), skip, axis=1)
    x = net.op("Slice", x, [1, 9], [13, 0], [1, -1], [1, -2])
    x = net.op("Pad", x, [0, 0, 1, 0, 0, 0, 2, 1], 0.5)
    return net.conv(net.op("Gather", x, [0, 2, 2, 5], axis=2), 12, 3, 1)


@takes(2, 10, 50)
def speech(net, x):
    x = net.op("Gelu", net.conv(x, 10, 24))
    x = net.op("Div", net.op("Sub", net.conv(x, 24, 24, stride=2), net.noise(24, 1)), 2.0)
    return net.op("Transpose", net.op("Gelu", x), perm=[0, 2, 1])


@takes(2, 6, 700)
def vocoder(net, x):
    """Its first norm is spelled out, and its channels are far from 0."""
    x = net.op("Add", net.conv(x, 6, 20), 3 * net.noise(20, 1))
    centered = net.op("Sub", x, net.op("ReduceMean", x, [2]))
    variance = net.op("ReduceMean", net.op("Mul", centered, centered), [2])
    x = net.op("Div", centered, net.op("Sqrt", net.op("Add", variance, 1e-5)))
    x = net.conv(net.op("Add", x, net.op("Sin", x)), 20, 1030, 1, stride=9)
    return net.conv(net.op("InstanceNormalization", x, *net.noise(2, 1030)), 1030, 2, 1)


@takes(2, 3, 21, 19)
def stylizer(net, x):
    x = net.op("InstanceNormalization", net.conv(x, 3, 7), *net.noise(2, 7))
    return net.conv(net.op("Tanh", x), 7, 3)


def steps(client, layers):
    plan = client.load(Network(layers).onnx()).explain()
    return collections.Counter(step["op"] for step in plan["steps"])


def assert_close(actual, expected, tolerance):
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * abs(expected).max())


NETWORKS = pytest.mark.parametrize(
    "layers", [residual, mobile, hourglass, speech, vocoder, stylizer]
)


@NETWORKS
@pytest.mark.parametrize("optimize", [True, False])
def test_results_match_onnxruntime(client, layers, optimize):
    net = Network(layers)
    onnxruntime = pytest.importorskip("onnxruntime")  # which deploy/bundle has no room for
    [expected] = onnxruntime.InferenceSession(net.onnx()).run(None, {"x": net.x})
    assert_close(client.load(net.onnx(), optimize=optimize)(net.x)["y"], expected, 1e-5)


def weight_changes(client, net, optimize):
    model = client.load(net.onnx(), optimize=optimize)
    names = [w.name for w in net.weights if len(w.dims) > 2]
    trainer = model.trainer("mse", {"kind": "sgd", "lr": 1.0}, params=names)
    trainer.step({"x": net.x, "target": np.ones_like(model(net.x)["y"])})
    return {name: trainer[name] - model[name] for name in names}


@NETWORKS
def test_gradients_match_those_of_the_reference_kernels_in_float64(client, layers):
    changes = weight_changes(client, Network(layers), optimize=True)
    for name, change in weight_changes(client, Network(layers, np.float64), False).items():
        assert_close(changes[name], change, 2e-4)


def test_results_repeat_whatever_the_thread_count(start_server):
    clients = [start_server("--threads", threads).connect() for threads in (1, 3)]
    for layers in residual, mobile:
        net = Network(layers)
        np.testing.assert_equal(*(client.load(net.onnx())(net.x) for client in clients))
        np.testing.assert_equal(*(weight_changes(client, net, True) for client in clients))


def test_a_residual_network_is_only_convolutions_and_pools(server):
    assert steps(server.connect(device=None), residual) == {
        "Transpose": 1,
        "Convolve": 3,
        "WinogradConvolve": 12,
        "WindowMax": 1,
        "Relu": 1,
        "Reduce": 1,
    }


@pytest.mark.cpu_only
def test_pads_and_norms_merge_into_a_mobile_network(client):
    counts = steps(client, mobile)
    assert (counts["Transpose"], counts["StridedWrite"], counts["Add"]) == (1, 0, 0)
    assert counts["PointwiseDepthwise"] == 1


def test_images_stay_channels_last_through_slices_and_joins(client):
    assert steps(client, hourglass)["Transpose"] == 2


def test_a_transpose_after_convolutions_in_time_cancels(client):
    assert steps(client, speech) == {"Transpose": 1, "Convolve": 2}


@pytest.mark.cpu_only
@pytest.mark.parametrize(("layers", "norms"), [(vocoder, 2), (stylizer, 1)])
def test_images_stay_channels_last_through_instance_norms(client, layers, norms):
    counts = steps(client, layers)
    assert (counts["Transpose"], counts["ChannelMoments"]) == (2, norms)


@pytest.mark.parametrize("channels", [28, 64, 512, 2000])
def test_integer_convolution_is_exact_at_any_depth(client, channels):
    random = np.random.default_rng(channels)
    x = random.integers(240, 256, (1, channels, 10, 10), np.uint8)
    w = random.integers(0, 12, (16, channels, 3, 3), np.uint8)
    graph = tensord.Graph()
    image = graph.input("x", "uint8", x.shape)
    graph.output(y=graph.op("ConvInteger", image, w, None, np.uint8(255)))
    patches = np.lib.stride_tricks.sliding_window_view(x.astype(np.int64), (3, 3), (2, 3))
    expected = np.einsum("nchwij,mcij->nmhw", patches, w.astype(np.int64) - 255)
    np.testing.assert_array_equal(client.load(graph)(x)["y"], expected)


def test_a_sum_that_has_two_readers_is_not_merged_away(client):
    @takes(1, 4, 6, 6)
    def forked(net, x):
        x = net.conv(x, 4, 4)
        return net.op("Mul", net.op("Relu", x), net.op("Add", x, x))

    test_results_match_onnxruntime(client, forked, optimize=True)


@pytest.mark.cpu_only
@pytest.mark.parametrize("op", ["Conv", "ConvTranspose"])
@pytest.mark.parametrize("hole", [np.nan, np.inf])
def test_a_hole_in_an_image_reaches_only_the_windows_that_hold_it(client, op, hole):
    torch = pytest.importorskip("torch")
    random = np.random.default_rng(0)
    x = random.standard_normal((2, 48, 23, 26), np.float32)
    x[1, 17, 9, 12] = x[1, 3, 22, 0] = hole
    w = random.standard_normal((64, 48, 3, 3) if op == "Conv" else (48, 64, 3, 3), np.float32)
    graph = tensord.Graph()
    image = graph.input("x", "float32", x.shape)
    graph.output(y=graph.op(op, image, graph.variable("w", w), pads=[1, 1, 1, 1]))
    model = client.load(graph)
    assert "WinogradConvolve" in [step["op"] for step in model.explain()["steps"]]

    reference = torch.conv2d if op == "Conv" else torch.conv_transpose2d
    expected = reference(torch.tensor(x).double(), torch.tensor(w).double(), padding=1).numpy()
    assert (~np.isfinite(expected)).sum() == 64 * (9 + 4)
    np.testing.assert_allclose(model(x)["y"], expected, atol=1e-3)
