"""Gradients pass through quantization as they do through PyTorch's fake quantization."""

import numpy as np
import pytest
import torch
from torch.nn import functional

from tensord import Graph
from tests.support.arrays import normal

SCALE = np.float32(0.0125)


def fake(x, scale=SCALE, zero=3, low=-128, high=127):
    return torch.fake_quantize_per_tensor_affine(x, float(scale), zero, low, high)


def fake_dynamic(x):
    low, high = min(x.min().item(), 0), max(x.max().item(), 0)
    scale = (high - low) / 255
    return fake(x, scale, round(-low / scale), 0, 255)


def quantize(on, x, dtype="int8"):
    return on.op("QuantizeLinear", x, SCALE, np.array(3, dtype))


def dequantize(on, q, dtype="int8"):
    return on.op("DequantizeLinear", q, SCALE, np.array(3, dtype))


def integers(*shape):
    return np.random.default_rng(1).integers(-127, 128, shape, "int8")


def reals(*shape):
    return torch.tensor(integers(*shape) / 512, dtype=torch.float32)


def dynamic(on, op, x, weights):
    q, scale, zero = on.op_outputs("DynamicQuantizeLinear", 3, x)
    return on.op("Cast", on.op(op, q, weights, zero), to=1) * (scale / 512)


def static(on, op, x, weights, *bias):
    three, none = np.int8(3), np.int8(0)
    operands = quantize(on, x), SCALE, three, weights, np.float32(1 / 512), none, SCALE, three
    return dequantize(on, on.op(op, *operands, *bias))


def moved(on, x):
    pooled = on.op("MaxPool", quantize(on, x), kernel_shape=[1, 2])
    turned = on.op("Transpose", pooled, perm=[3, 1, 2, 0])
    return dequantize(on, on.op("Gather", turned, np.int64([2, 0])))


def per_channel(on, x):
    scales, zeros = np.float32([0.004, 0.02]), np.uint8([100, 128])
    return on.op("DequantizeLinear", on.op("QuantizeLinear", x, scales, zeros), scales, zeros)


def fake_per_channel(x):
    scales, zeros = torch.tensor([0.004, 0.02]), torch.tensor([100, 128], dtype=torch.int32)
    return torch.fake_quantize_per_channel_affine(x, scales, zeros, 1, 0, 255)


IMAGE = (1, 2, 4, 4)
FORMS = {
    "int8": (IMAGE, lambda on, x: dequantize(on, quantize(on, x)), fake),
    "uint16": (
        IMAGE,
        lambda on, x: dequantize(on, quantize(on, x, "uint16"), "uint16"),
        lambda x: fake(x, low=0, high=65535),
    ),
    "per channel": (IMAGE, per_channel, fake_per_channel),
    "moved": (
        IMAGE,
        moved,
        lambda x: functional.max_pool2d(fake(x), (1, 2), 1).permute(3, 1, 2, 0)[[2, 0]],
    ),
    "MatMulInteger": (
        (3, 600),
        lambda on, x: dynamic(on, "MatMulInteger", x, integers(600, 5)),
        lambda x: fake_dynamic(x) @ reals(600, 5),
    ),
    "ConvInteger": (
        (1, 40, 4, 4),
        lambda on, x: dynamic(on, "ConvInteger", x, integers(2, 40, 3, 3)),
        lambda x: functional.conv2d(fake_dynamic(x), reals(2, 40, 3, 3)),
    ),
    "DynamicMatMul": (
        (3, 60),
        lambda on, x: on.op("DynamicMatMul", x, integers(60, 5), np.full(5, 1 / 512, "float32")),
        lambda x: torch.stack([fake_dynamic(row) for row in x]) @ reals(60, 5),
    ),
    "DynamicConv": (
        (2, 4, 4, 4),
        lambda on, x: on.op("DynamicConv", x, integers(2, 4, 3, 3), np.float32([1, 1]) / 512),
        lambda x: functional.conv2d(torch.stack([*map(fake_dynamic, x)]), reals(2, 4, 3, 3)),
    ),
    "QLinearMatMul": (
        (6, 40),
        lambda on, x: static(on, "QLinearMatMul", x, integers(40, 5)),
        lambda x: fake(fake(x) @ reals(40, 5)),
    ),
    "QLinearConv": (
        IMAGE,
        lambda on, x: static(on, "QLinearConv", x, integers(3, 2, 3, 3), np.zeros(3, "int32")),
        lambda x: fake(functional.conv2d(fake(x), reals(3, 2, 3, 3))),
    ),
}


def by_trainer(client, form, start, dy, reshape=lambda graph, x: x):
    graph = Graph()
    graph.output(cost=(form(graph, reshape(graph, graph.variable("x", start))) * dy).sum())
    trainer = client.load(graph).trainer("cost", {"kind": "sgd", "momentum": 0.5}, params="x")
    trainer.step({})
    return trainer["x@momentum_buffer"]


def by_trainer_without_sizes(client, form, start, dy):
    def reshape(graph, x):
        flat = graph.op("Compress", x, graph.op("Equal", x, x).reshape(-1))
        return flat.reshape(*start.shape)

    return by_trainer(client, form, start, dy, reshape)


def eagerly(client, form, start, dy):
    x = client.tensor(start, requires_grad=True)
    (form(client, x) * dy).sum().backward()
    return x.grad.numpy()


@pytest.mark.parametrize("gradient", [by_trainer, by_trainer_without_sizes, eagerly])
@pytest.mark.parametrize("name", FORMS)
def test_the_gradient_is_that_of_fake_quantization(client, name, gradient):
    shape, ours, theirs = FORMS[name]
    start = normal(0, *shape)
    start.flat[:4] = SCALE * np.float32([124, 125, -131, -132])  # each end of int8, and past it
    x = torch.tensor(start, requires_grad=True)
    y = theirs(x)
    dy = normal(1, *y.shape)
    y.backward(torch.tensor(dy))
    np.testing.assert_allclose(gradient(client, ours, start, dy), x.grad, 1e-4, 1e-5)
