"""Integer products and convolutions are exact, on every instruction set that the host can run."""

import itertools

import numpy as np
import pytest

import tensord
from tensord import Graph
from tests.support.instruction_sets import INTEGER_ISAS

SIGNS = list(itertools.product(["uint8", "int8"], repeat=2))


@pytest.fixture(scope="module", params=INTEGER_ISAS)
def on_isa(request, launch_server):
    try:
        server = launch_server("--threads", 3, env={"TENSORD_INTEGER_ISA": request.param})
    except tensord.Error as error:
        assert "TENSORD_INTEGER_ISA" in str(error)
        pytest.skip(f"this host cannot run {request.param}")
    client = server.connect()
    assert client.call("server.hello")["integer_isa"] == request.param
    yield client
    server.stop()


def octets(rng, dtype, *shape, bits=8):
    middle = 128 if dtype == "uint8" else 0
    low, high = (-128, 128) if bits == 8 else (-64, 65)
    return (rng.integers(low, high, shape) + middle).astype(dtype)


def with_packed_weights(client, op, x, *constants, **attrs):
    graph = Graph()
    weights = graph.variable("w", constants[0])
    fed = graph.input("x", x.dtype.name, x.shape)
    graph.output(y=graph.op(op, fed, weights, *constants[1:], **attrs))
    model = client.load(graph)
    y = model(x=x)["y"]
    np.testing.assert_array_equal(model["w"], constants[0], strict=True)
    return y


@pytest.mark.parametrize(
    ("rows", "depth", "columns"),
    [
        (1, 1, 1),
        (2, 5, 17),
        (3, 64, 16),
        (17, 130, 49),
        (49, 67, 130),
        (101, 384, 96),
        (5, 9, 2100),
    ],
)
def test_a_product_is_exact(on_isa, rows, depth, columns):
    rng = np.random.default_rng(rows)
    for (a_dtype, b_dtype), bits, varies in itertools.product(SIGNS, (7, 8), (False, True)):
        a, b = octets(rng, a_dtype, rows, depth), octets(rng, b_dtype, depth, columns, bits=bits)
        a_zero = octets(rng, a_dtype, rows if varies else 1)
        b_zero = octets(rng, b_dtype, columns if varies else 1)
        expected = (a - a_zero[:, None].astype(float)) @ (b - b_zero.astype(float))
        actual = with_packed_weights(on_isa, "MatMulInteger", a, b, a_zero, b_zero)
        np.testing.assert_array_equal(actual, expected.astype("int32"), strict=True)
    eager = on_isa.op("MatMulInteger", a, b).numpy()
    np.testing.assert_array_equal(eager, a.astype(float) @ b)


@pytest.mark.parametrize("weight", [-128, -65, -64, -33, -32, 32, 33, 64, 65, 127])
def test_the_largest_operands_do_not_saturate(on_isa, weight):
    a, b = np.full((37, 32768), 255, "uint8"), np.full((32768, 3), weight, "int8")
    actual = with_packed_weights(on_isa, "MatMulInteger", a, b)
    np.testing.assert_array_equal(actual, np.full((37, 3), 32768 * 255 * weight))


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("terms", [1, 2, 8, 16])
def test_sums_on_either_side_of_16_bits_are_exact(on_isa, sign, terms):
    """AVX2 adds that many products in 16 bits. Equal operands meet its bound with no slack."""
    places = [k for k in range(32) if k % 4 < 2][:terms]
    b = np.zeros((192, 16 * 128), "int8")
    for first in 0, 34:
        b[np.add(places, first), ::16] = sign * np.arange(128) - (sign < 0)
    for rows_per_value in 6, 1:
        a = np.zeros((256 * rows_per_value, 192), "uint8")
        a[::rows_per_value] = b.any(axis=1) * np.arange(256)[:, None]
        actual = with_packed_weights(on_isa, "MatMulInteger", a, b)
        np.testing.assert_array_equal(actual, a.astype(float) @ b)


@pytest.mark.parametrize("depth", [17, 40, 147, 1024])
def test_rows_of_mostly_small_bytes_are_exact(on_isa, depth):
    rng = np.random.default_rng(depth)
    for rows, bits in itertools.product((1, 5, 59), (7, 8)):
        a = (rng.standard_t(2, (rows, depth)) * 25).clip(0, 255).astype("uint8")
        b = octets(rng, "int8", depth, 37, bits=bits)
        actual = with_packed_weights(on_isa, "MatMulInteger", a, b)
        np.testing.assert_array_equal(actual, a.astype(float) @ b)


@pytest.mark.parametrize("spread", [15, 20, 35])
def test_a_few_large_weights_among_small_ones_do_not_saturate(on_isa, spread):
    rng = np.random.default_rng(spread)
    b = rng.normal(0, spread, (1001, 40)).clip(-128, 127).astype("int8")
    a = np.concatenate([b.T > 0, b.T < 0]).astype("uint8") * 255
    actual = with_packed_weights(on_isa, "MatMulInteger", a, b)
    np.testing.assert_array_equal(actual, a.astype(float) @ b)


def convolved(x, w, group=1, strides=None, dilations=None, pads=None):
    rank = x.ndim - 2
    strides, dilations, pads = strides or [1] * rank, dilations or [1] * rank, pads or [0, 0] * rank
    x = np.pad(x, [(0, 0), (0, 0), *zip(pads[:rank], pads[rank:], strict=True)])
    spans = [(size - 1) * step + 1 for size, step in zip(w.shape[2:], dilations, strict=True)]
    windows = np.lib.stride_tricks.sliding_window_view(x, spans, tuple(range(2, x.ndim)))
    windows = windows[(..., *(slice(None, None, step) for step in [*strides, *dilations]))]
    summed = [1, *range(x.ndim, windows.ndim)], range(1, w.ndim)
    pairs = zip(np.split(windows, group, 1), np.split(w, group), strict=True)
    return np.moveaxis(np.concatenate([np.tensordot(*pair, summed) for pair in pairs], -1), -1, 1)


CONVOLUTIONS = {
    "stem": ((2, 3, 19, 23), (20, 3, 7, 7), {"strides": [2, 2], "pads": [3, 3, 3, 3]}),
    "3 x 3": ((1, 70, 9, 11), (67, 70, 3, 3), {"pads": [1, 0, 2, 1]}),
    "1 x 1": ((3, 24, 5, 5), (40, 24, 1, 1), {}),
    "strided 1 x 1": ((1, 40, 7, 7), (8, 40, 1, 1), {"strides": [2, 2]}),
    "dilated line": ((2, 9, 150), (33, 9, 5), {"dilations": [3], "pads": [6, 20]}),
    "volume": ((1, 2, 4, 5, 6), (3, 2, 2, 3, 2), {"pads": [1, 0, 1, 0, 1, 1]}),
    "mostly padding": ((1, 5, 1, 2), (4, 5, 3, 3), {"pads": [4, 4, 4, 4]}),
    "groups": ((2, 12, 6, 6), (30, 4, 3, 3), {"group": 3, "pads": [1, 1, 1, 1]}),
    "multiplier": ((1, 5, 6, 6), (10, 1, 3, 3), {"group": 5}),
    "depthwise": ((2, 19, 9, 9), (19, 1, 3, 3), {"group": 19, "pads": [1, 1, 1, 1]}),
    "wide depthwise": ((1, 300, 7, 9), (300, 1, 5, 5), {"group": 300, "strides": [1, 2]}),
    "dilated depthwise": (
        (2, 70, 3, 4, 41),
        (70, 1, 2, 2, 3),
        {"group": 70, "dilations": [1, 2, 3], "pads": [1, 0, 5, 0, 2, 9], "strides": [2, 1, 1]},
    ),
    "1 x 1 depthwise": ((3, 7, 2, 3), (7, 1, 1, 1), {"group": 7, "pads": [0, 2, 1, 2]}),
    "long depthwise": ((1, 2, 1100), (2, 1, 1030), {"group": 2}),
}


@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_a_convolution_is_exact(on_isa, name):
    x_shape, w_shape, attrs = CONVOLUTIONS[name]
    rng = np.random.default_rng(0)
    for (x_dtype, w_dtype), bits in zip(SIGNS, (8, 7, 7, 8), strict=True):
        x, w = octets(rng, x_dtype, *x_shape), octets(rng, w_dtype, *w_shape, bits=bits)
        x_zero, w_zero = octets(rng, x_dtype), octets(rng, w_dtype, len(w))
        centered = w - w_zero.astype(float).reshape(-1, *[1] * (w.ndim - 1))
        expected = convolved(x - x_zero.astype(float), centered, **attrs)
        actual = with_packed_weights(on_isa, "ConvInteger", x, w, x_zero, w_zero, **attrs)
        np.testing.assert_array_equal(actual, expected.astype("int32"), strict=True)


@pytest.mark.parametrize("dtype", ["uint8", "int8"])
def test_requantizing_follows_the_standard_to_the_bit(on_isa, dtype):
    rng = np.random.default_rng(0)
    x, w = octets(rng, dtype, 2, 16, 12, 12), octets(rng, "int8", 37, 16, 3, 3)
    scales, bias = rng.uniform(1, 2, 37).astype("float32"), rng.integers(-9999, 9999, 37, "int32")
    x_scale, y_scale, zero = np.float32(0.013), np.float32(17), np.array(100, dtype)
    operands = w, x_scale, zero, scales, np.zeros(37, "int8"), y_scale, zero, bias
    graph = Graph()
    fed = graph.input("x", dtype, x.shape)
    graph.output(y=graph.op("QLinearConv", fed, *operands[1:3], w, *operands[3:]))
    sums = (convolved(x - 100.0, w.astype(float)) + bias[:, None, None]).astype("float32")
    steps = np.rint(sums * (x_scale * scales / y_scale)[:, None, None]) + 100
    expected = np.clip(steps, np.iinfo(dtype).min, np.iinfo(dtype).max).astype(dtype)
    np.testing.assert_array_equal(on_isa.load(graph)(x=x)["y"], expected, strict=True)


def test_an_unknown_instruction_set_stops_the_server(launch_server):
    with pytest.raises(tensord.Error, match=r"TENSORD_INTEGER_ISA.*mmx.*portable"):
        launch_server(env={"TENSORD_INTEGER_ISA": "mmx"})
