"""Where ONNX Runtime runs a node and its meaning is clear, tensord gives the same result.

The first table has a row for each way in which real files bend the standard. The seeded tests then
draw attributes and shapes for the ops whose geometry has the most room for disagreement.
"""

import numpy as np
import pytest
import torch
from onnx import helper
from onnx.reference import ReferenceEvaluator

import tensord
from tests.support.arrays import floats, ints, noise
from tests.support.onnx_runtime import assert_agrees, build, tensord_outputs

X, IMAGE = noise(2, 3, 4), noise(1, 2, 4, 5)
ONE, NOTHING = np.int64(1), floats()
BOXES = {"x": floats([[0, 0, 1, 1], [0, 0.1, 1, 1.1], [5, 5, 6, 6]]), "s": floats([[3, 2, -1]])}
LOOP_OVER_LISTS = """y, z = Loop<body = g (int64[1] i, bool[1] c, float[2] v)
    => (bool[1] d, float[2] w, int64[1] s)
    { d = Identity(c) w = Add(v, v) s = Identity(i) }>(n, , x)"""


def bend(name, nodes, **values):
    return pytest.param(nodes, values, id=name)


BENDS = [
    bend("squeeze repeats an axis", "y = Squeeze(x, a)", x=noise(1, 3, 1), a=ints(0, -3)),
    bend(
        "old squeeze lists no axes", "y = Squeeze<axes: ints = []>(x)", opset=11, x=noise(1, 3, 1)
    ),
    bend(
        "reshape infers a size beside 0",
        "y = Reshape<allowzero = 1>(x, s)",
        fed=True,
        x=noise(2, 0, 4),
        s=ints(0, -1),
    ),
    bend("expand's shape is a row", "y = Expand(x, s)", x=noise(3, 1), s=ints([3, 4])),
    bend("pads are a row", "y = Pad(x, p)", fed=True, x=noise(2, 3), p=ints([0, 1, 0, 1])),
    bend("scales are a row", "y = Resize(x, , s)", x=IMAGE, s=floats([1, 1, 2, 2])),
    bend(
        "concat ends in an empty part", "y = Concat<axis = 1>(x, e)", x=noise(2, 3), e=noise(5, 0)
    ),
    bend(
        "concat starts with an empty part", "y = Concat<axis = 1>(e, x, x)", x=X, e=noise(0, 0, 0)
    ),
    bend(
        "split lists no parts",
        "y, z = Split<axis = 2>(x, s)",
        opset=13,
        outputs="yz",
        x=X,
        s=ints(),
    ),
    bend(
        "compress has a long condition",
        "y = Compress<axis = 0>(x, c)",
        x=noise(3, 2),
        c=np.bool_([1, 0, 1, 0, 1]),
    ),
    bend(
        "compress has a matrix", "y = Compress(x, c)", x=noise(2, 2), c=np.bool_([[1, 0], [1, 1]])
    ),
    bend("a reduction repeats an axis", "y = ReduceMean(x, a)", x=X, a=ints(1, -2)),
    bend("a scalar is reduced", "y = ReduceL2(x, a)", fed=True, x=noise(), a=ints(-1)),
    bend("a scalar has a largest element", "y = ArgMax(x)", fed=True, x=noise()),
    bend("a slope broadcasts its input", "y = PRelu(x, s)", x=floats([-1], [2]), s=noise(3)),
    bend(
        "statistics are by position",
        "y = BatchNormalization<spatial = 0>(x, s, b, b, s)",
        opset=7,
        x=IMAGE,
        s=abs(noise(2, 4, 5)),
        b=IMAGE[0, ::-1],
    ),
    bend(
        "old layer norm mixes dtypes",
        "y = LayerNormalization(x, s)",
        opset=14,
        x=X.astype("float16"),
        s=noise(4),
    ),
    bend("stash_type is 0", "y = LayerNormalization<stash_type = 0>(x, s)", x=X, s=noise(4)),
    bend(
        "mean and variance repeat an axis",
        "y = MeanVarianceNormalization<axes = [3, 3]>(x)",
        x=IMAGE,
    ),
    bend("auto_pad is empty", 'y = Conv<auto_pad = "">(x, w)', x=IMAGE, w=noise(3, 2, 3, 3)),
    bend(
        "auto_pad overrules pads",
        'y = MaxPool<kernel_shape = [2, 2], auto_pad = "SAME_UPPER", pads = [1, 1, 1, 1]>(x)',
        x=IMAGE,
    ),
    *(
        bend(
            f"{op} overhangs by {kernel - 4}",
            f"y = {op}<kernel_shape = [{kernel}, 2], strides = [2, 2]>(x)",
            x=IMAGE,
        )
        for op in ("MaxPool", "AveragePool", "LpPool")
        for kernel in (5, 6)
    ),
    bend(
        "a scale changes no size",
        'y = Resize<mode = "linear">(x, , s)',
        x=IMAGE,
        s=floats(1, 1, 1.1, 1.1),
    ),
    bend(
        "a limit of suppression is empty",
        "y = NonMaxSuppression(x, s, m, t, e)",
        **BOXES,
        m=ints(5),
        t=floats(0.5),
        e=NOTHING,
    ),
    bend(
        "a signal has no last axis", "y = STFT(x, s, w)", x=noise(2, 16), s=np.int64(4), w=noise(8)
    ),
    bend(
        "a complex signal is one-sided", "y = STFT(x, s, w)", x=noise(1, 16, 2), s=ONE, w=noise(8)
    ),
    bend("a complex transform is one-sided", "y = DFT<onesided = 1>(x)", x=noise(1, 8, 2)),
    *(
        bend(
            f"unbind by {split}",
            "t = SplitToSequence<axis = 1, keepdims = 0>(x, s) y = SequenceAt(t, i)",
            x=X,
            s=np.int64(split),
            i=ONE,
        )
        for split in (1, [1, 1, 1])
    ),
    bend("a loop counts in a list", LOOP_OVER_LISTS, outputs="yz", x=noise(2), n=np.int64(3)),
    bend("an attribute is private", "y = Relu<__note = 1>(x)", x=X),
    bend(
        "attention's options are unset",
        "y = Attention<q_num_heads = 0, kv_num_heads = 0, softmax_precision = 0, "
        "qk_matmul_output_mode = -1>(x, x, x)",
        opset=23,
        x=IMAGE,
    ),
    bend("scale", "y = Scale<scale = 2.5>(x)", opset=9, x=X),
    bend("affine", "y = Affine<alpha = 2.0, beta = -1.0>(x)", opset=9, x=X),
    bend("image scaler", "y = ImageScaler<scale = 2.0, bias = [1.0, -3.0]>(x)", opset=9, x=IMAGE),
    bend(
        "dynamic slice",
        "y = DynamicSlice(x, b, e, a)",
        opset=9,
        x=X,
        b=ints(1),
        e=ints(3),
        a=ints(2),
    ),
]


@pytest.mark.parametrize(("nodes", "values"), BENDS)
def test_a_node_that_bends_the_standard_runs_as_in_onnx_runtime(client, nodes, values):
    assert_agrees(client, *build(nodes, **values))


@pytest.mark.parametrize(
    ("nodes", "values"),
    [
        bend("a flag is 2", "y = ReduceSum<keepdims = 2>(x)", x=X),
        bend(
            "a part is empty on another axis", "y = Concat<axis = 1>(x, e)", x=X[0], e=noise(0, 2)
        ),
        bend("pads repeat an axis", "y = Pad(x, p, , a)", x=X, p=ints(0, 1, 2, 1), a=ints(1, 1)),
        bend("a shape is a matrix", "y = Expand(x, s)", x=noise(1), s=ints([1, 2], [3, 4])),
        bend("a filter overhangs", "y = Conv<strides = [3]>(x, w)", x=X, w=noise(1, 3, 5)),
    ],
)
def test_a_node_without_a_clear_meaning_is_refused(client, nodes, values):
    with pytest.raises(tensord.InvalidArgument):
        tensord_outputs(client, *build(nodes, **values))


@pytest.mark.parametrize("scale", [0.2, 1 / 3, 0.8, 1.6])
def test_the_nearest_pixel_is_the_one_that_pytorch_picks(client, scale):
    x = np.arange(60, dtype=np.float32).reshape(1, 1, 60)
    nodes = (
        'y = Resize<nearest_mode = "floor", coordinate_transformation_mode = "asymmetric">(x, , s)'
    )
    (y,) = tensord_outputs(client, *build(nodes, x=x, s=floats(1, 1, scale)))
    expected = torch.nn.functional.interpolate(torch.tensor(x), scale_factor=scale)
    np.testing.assert_array_equal(y, expected.numpy(), strict=True)


@pytest.mark.parametrize("size", range(5, 13))
@pytest.mark.parametrize("kernel", [1, 2])
def test_same_pads_centre_pools_whose_stride_is_above_their_kernel(client, size, kernel):
    window = f'kernel_shape = [{kernel}], strides = [4], auto_pad = "SAME_UPPER"'
    model, feeds = build(f"y, i = MaxPool<{window}>(x)", outputs="yi", x=noise(1, 1, size))
    expected = ReferenceEvaluator(model).run(None, feeds)
    for ours, standard in zip(tensord_outputs(client, model, feeds), expected, strict=True):
        np.testing.assert_array_equal(ours, standard, strict=True)


class Draw:
    """Seeded choices for one node."""

    def __init__(self, seed):
        self.generator = np.random.default_rng(seed)

    def number(self, low, high):
        return int(self.generator.integers(low, high, endpoint=True))

    def numbers(self, count, low, high):
        return [self.number(low, high) for _ in range(count)]

    def choice(self, *options):
        return options[self.number(0, len(options) - 1)]

    def tensor(self, *shape):
        return self.generator.standard_normal(shape).astype(np.float32)


def text_of(**attrs):
    return ", ".join(f"{name} = {value!r}".replace("'", '"') for name, value in attrs.items())


def pool(draw):
    op, rank = draw.choice("MaxPool", "AveragePool", "LpPool"), draw.number(1, 3)
    kernel = draw.numbers(rank, 1, 4)
    attrs = {"kernel_shape": kernel}
    if draw.number(0, 2):
        attrs["pads"] = [draw.number(0, size // 2) for size in kernel * 2]
        attrs["strides"], attrs["ceil_mode"] = draw.numbers(rank, 2, 4), draw.number(0, 1)
    else:
        attrs["auto_pad"] = draw.choice("SAME_UPPER", "SAME_LOWER")
        attrs["strides"] = [draw.number(1, size) for size in kernel]
    if op == "AveragePool":
        attrs["count_include_pad"] = draw.number(0, 1)
    x = draw.tensor(2, 3, *draw.numbers(rank, 2, 7))
    return build(f"y = {op}<{text_of(**attrs)}>(x)", 19, x=x)


def convolution(draw):
    rank, groups, transposed = draw.number(1, 2), draw.number(1, 2), draw.number(0, 1)
    kernel = draw.numbers(rank, 2, 3)
    attrs = {"group": groups, "strides": draw.numbers(rank, 1, 2)}
    if draw.number(0, 1):
        attrs["pads"] = draw.numbers(2 * rank, 0, 2)
        attrs["dilations"] = draw.numbers(rank, 1, 2)
    else:
        attrs["auto_pad"] = draw.choice("SAME_UPPER", "SAME_LOWER", "VALID")
    if transposed:
        attrs["output_padding"] = [draw.number(0, stride - 1) for stride in attrs["strides"]]
    x = draw.tensor(2, 2 * groups, *draw.numbers(rank, 5, 8))
    op, w = "ConvTranspose" if transposed else "Conv", draw.tensor(2 * groups, 2, *kernel)
    return build(f"y = {op}<{text_of(**attrs)}>(x, w)", x=x, w=w)


def resize(draw):
    mode = draw.choice("nearest", "nearest", "linear", "cubic")
    attrs = text_of(
        mode=mode,
        nearest_mode=draw.choice("floor", "ceil", "round_prefer_floor", "round_prefer_ceil"),
        coordinate_transformation_mode=draw.choice(
            "asymmetric", "half_pixel", "pytorch_half_pixel"
        ),
    )
    scales = [draw.choice(0.2, 1 / 3, 0.4, 0.6, 0.7, 0.8, 1.2, 1.5, 1.6, 2, 10 / 3) for _ in "hw"]
    x = draw.tensor(1, 2, *draw.numbers(2, 10, 30))
    return build(f"y = Resize<{attrs}>(x, , s)", x=x, s=floats(1, 1, *scales))


def slice_and_pad(draw):
    mode = draw.choice("constant", "edge", "reflect", "wrap")
    return build(
        f'p = Pad<mode = "{mode}">(x, n) y = Slice(p, b, e, , s)',
        19,
        x=draw.tensor(*draw.numbers(2, 4, 6)),
        n=ints(*draw.numbers(4, -1, 1)),
        b=ints(*draw.numbers(2, -9, 9)),
        e=ints(*draw.numbers(2, -9, 9)),
        s=ints(*(draw.choice(-2, -1, 1, 3) for _ in "hw")),
    )


def reduction(draw):
    op = draw.choice("Sum", "Mean", "Max", "Min", "Prod", "L1", "L2", "LogSumExp", "SumSquare")
    rank = draw.number(1, 4)
    attrs = text_of(keepdims=draw.number(0, 1), noop_with_empty_axes=draw.number(0, 1))
    axes = ints(*draw.numbers(draw.number(0, 3), -rank, rank - 1))
    x = draw.tensor(*draw.numbers(rank, 1, 3))
    return build(f"y = Reduce{op}<{attrs}>(x, a)", x=x, a=axes)


def recurrence(draw):
    op, gates = draw.choice(("RNN", 1), ("GRU", 3), ("LSTM", 4))
    direction, ways = draw.choice(("forward", 1), ("reverse", 1), ("bidirectional", 2))
    outputs, states = ("y, h, c", "s, s") if op == "LSTM" else ("y, h", "s")
    return build(
        f"{outputs} = {op}<{text_of(hidden_size=2, direction=direction)}>(x, w, r, b, n, {states})",
        outputs=outputs.split(", "),
        x=draw.tensor(3, 4, 5),
        w=draw.tensor(ways, 2 * gates, 5),
        r=draw.tensor(ways, 2 * gates, 2),
        b=draw.tensor(ways, 4 * gates),
        n=np.int32([0, *draw.numbers(3, 0, 3)]),
        s=draw.tensor(ways, 4, 2),
    )


@pytest.mark.parametrize(
    "family", [pool, convolution, resize, slice_and_pad, reduction, recurrence]
)
def test_seeded_nodes_run_as_in_onnx_runtime(client, family):
    for seed in range(100):
        assert_agrees(client, *family(Draw(seed)))


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
def test_a_float_past_the_range_of_a_signed_integer_saturates(client, dtype):
    cast = f"y = Cast<to = {helper.np_dtype_to_tensor_dtype(np.dtype(dtype))}>(x)"
    largest = np.iinfo(dtype).max
    beyond = floats(np.inf, 3e38, 1.5 * largest)
    assert_agrees(client, *build(cast, x=-beyond), tolerance=0)
    # Upwards, ONNX Runtime gives what its processor's instruction does, so it is no oracle.
    assert tensord_outputs(client, *build(cast, x=beyond))[0].tolist() == [largest] * 3


OLD_SCAN = """t, y = Scan<num_scan_inputs = 2, directions = [0, 1], body =
    g (float[2] s, float[2] a, float[2] b) => (float[2] n, float[2] o)
    {{ p = Mul(s, a) n = Add(p, b) o = Mul(n, w) }}>({lengths}, xs, xa, xb)"""
OLD_SCANS_VALUES = {"xs": noise(3, 2), "xa": noise(3, 4, 2), "xb": -noise(3, 4, 2), "w": noise(2)}


def test_a_scan_of_opset_8_runs_for_each_row_of_its_batch(client):
    assert_agrees(client, *build(OLD_SCAN.format(lengths='""'), 8, "ty", **OLD_SCANS_VALUES))


def test_a_scan_of_opset_8_with_lengths_is_refused(client):
    model, feeds = build(OLD_SCAN.format(lengths="l"), 8, "ty", l=ints(4, 2, 1), **OLD_SCANS_VALUES)
    with pytest.raises(tensord.Error, match="Scan is not supported as of opset 8"):
        tensord_outputs(client, model, feeds)
