"""Convolutions, pools and batch normalisation.

The oracles pad and slice whole arrays, because onnx.reference is wrong about several of these
attributes. The standard's own cases, in the conformance tests, pin down what the attributes mean.
"""

import functools
import itertools
import math

import numpy as np

from tests.ops.case_spec import FLOATS, Case, Refusal, given, positive, uniform


def per_axis(kernel, strides, dilations):
    rank = len(kernel)
    strides, dilations = strides or [1] * rank, dilations or [1] * rank
    spans = [(size - 1) * dilation + 1 for size, dilation in zip(kernel, dilations, strict=True)]
    return strides, dilations, spans


def split_padding(totals, auto_pad):
    totals = [max(total, 0) for total in totals]
    small, large = [total // 2 for total in totals], [total - total // 2 for total in totals]
    return small + large if auto_pad == "SAME_UPPER" else large + small


def taps(kernel, strides, dilations, counts):
    """Each tap, and the index of what it meets in a padded image."""
    for tap in itertools.product(*map(range, kernel)):
        axes = zip(tap, strides, dilations, counts, strict=True)
        yield tap, (..., *(slice(t * d, t * d + n * s, s) for t, s, d, n in axes))


def windows(
    x,
    fill,
    kernel_shape,
    strides=None,
    dilations=None,
    pads=None,
    auto_pad="NOTSET",
    ceil_mode=0,
    overhang=None,
):
    """Each tap's elements, stacked along a new first axis."""
    rank, sizes = len(kernel_shape), x.shape[2:]
    strides, dilations, spans = per_axis(kernel_shape, strides, dilations)
    pads = pads or [0] * 2 * rank
    if auto_pad.startswith("SAME"):
        axes = zip(sizes, strides, spans, strict=True)
        pads = split_padding([(-(-n // s) - 1) * s + span - n for n, s, span in axes], auto_pad)
    counts = []
    for axis, size in enumerate(sizes):
        steps = (size + pads[axis] + pads[rank + axis] - spans[axis]) / strides[axis]
        count = (math.ceil(steps) if ceil_mode else math.floor(steps)) + 1
        if count < 1 and not auto_pad.startswith("SAME"):
            raise ValueError("the kernel is larger than the input")
        counts.append(count - bool(ceil_mode and (count - 1) * strides[axis] >= size + pads[axis]))
    whole, overhang = [(0, 0), (0, 0)], fill if overhang is None else overhang
    x = np.pad(x, [*whole, *zip(pads[:rank], pads[rank:], strict=True)], constant_values=fill)
    x = np.pad(x, whole + [(0, s) for s in strides], constant_values=overhang)
    return np.stack([x[index] for _, index in taps(kernel_shape, strides, dilations, counts)])


def with_bias(y, bias):
    return y if bias is None else y + bias.reshape(-1, *[1] * (y.ndim - 2))


def conv(x, w, bias=None, group=1, kernel_shape=None, **attrs):
    patches = windows(x, 0, w.shape[2:], **attrs)
    count, batch, _, *sizes = patches.shape
    patches = patches.reshape(count, batch, group, w.shape[1], math.prod(sizes))
    filters = w.reshape(group, len(w) // group, w.shape[1], count)
    y = np.einsum("tngcp,gmct->ngmp", patches, filters, optimize=True)
    return with_bias(y.reshape(batch, len(w), *sizes), bias)


def conv_transpose(
    x,
    w,
    bias=None,
    group=1,
    strides=None,
    dilations=None,
    pads=None,
    auto_pad="NOTSET",
    output_padding=None,
    output_shape=None,
):
    (batch, channels, *counts), kernel = x.shape, w.shape[2:]
    strides, dilations, spans = per_axis(kernel, strides, dilations)
    rank, outputs = len(kernel), w.shape[1] * group
    reach = (np.array(counts) - 1) * strides + spans + (output_padding or 0)
    if auto_pad.startswith("SAME"):
        output_shape = np.multiply(counts, strides)
    if output_shape is None:
        pads = pads or [0] * 2 * rank
        output_shape = reach - pads[:rank] - pads[rank:]
    else:
        pads = split_padding(reach - output_shape, auto_pad)
    y = np.zeros((batch, outputs, *(np.maximum(reach, output_shape) + strides)))
    grouped = x.reshape(batch, group, channels // group, math.prod(counts))
    for tap, index in taps(kernel, strides, dilations, counts):
        filters = w[(..., *tap)].reshape(group, channels // group, w.shape[1])
        y[index] += np.einsum("ngcp,gcm->ngmp", grouped, filters).reshape(batch, outputs, *counts)
    kept = (slice(pads[axis], pads[axis] + output_shape[axis]) for axis in range(rank))
    return with_bias(y[(..., *kept)], bias)


def conv_integer(x, w, x_zero=0, w_zero=0, **attrs):
    w_zero = np.reshape(w_zero, (-1, *[1] * (w.ndim - 1)))
    return conv(x.astype(int) - x_zero, w.astype(int) - w_zero, **attrs).astype(np.int32)


def max_pool(x, **attrs):
    return windows(x.astype(float), -np.inf, **attrs).max(0).astype(x.dtype)


def max_pool_with_indices(x, storage_order=0, **attrs):
    places = np.arange(x.size).reshape(x.shape)
    if storage_order:
        places = places.reshape(x.shape[:2] + x.shape[:1:-1])
        places = places.transpose(0, 1, *range(x.ndim - 1, 1, -1))
    winners = windows(x.astype(float), -np.inf, **attrs).argmax(0)
    indices = np.take_along_axis(windows(places, -1, **attrs), winners[None], 0)[0]
    return max_pool(x, **attrs), indices


def average_pool(x, count_include_pad=0, **attrs):
    counts = windows(np.ones_like(x), count_include_pad, overhang=0, **attrs).sum(0)
    return windows(x, 0, **attrs).sum(0) / np.maximum(counts, 1)


def lp_pool(x, p=2, **attrs):
    return (abs(windows(x, 0, **attrs)) ** p).sum(0) ** (1 / p)


def over_images(reduce):
    return lambda x, **attrs: reduce(x, axis=tuple(range(2, x.ndim)), keepdims=True, **attrs)


def largest(x, **where):
    return x.max(initial=-np.inf, **where)


def lp_norm(x, p=2, **where):
    return (abs(x) ** p).sum(**where) ** (1 / p)


def lrn(x, size, alpha=1e-4, beta=0.75, bias=1.0):
    sums = np.zeros_like(x)
    for channel in range(x.shape[1]):
        near = x[:, max(0, channel - (size - 1) // 2) : channel + size // 2 + 1]
        sums[:, channel] = (near**2).sum(1)
    return x / (bias + alpha / size * sums) ** beta


def batch_norm(x, scale, bias, mean, variance, epsilon=1e-5, momentum=0.9, training_mode=0):
    running = ()
    if training_mode:
        axes = (0, *range(2, x.ndim))
        running = tuple(
            momentum * old + (1 - momentum) * new
            for old, new in [(mean, x.mean(axes)), (variance, x.var(axes))]
        )
        mean, variance = x.mean(axes), x.var(axes)
    y = (np.moveaxis(x, 1, -1) - mean) / np.sqrt(variance + epsilon) * scale + bias
    return (np.moveaxis(y, -1, 1), *running)


def distinct(*shape):
    """Without ties in any float dtype, where a maximum has no gradient."""
    count = math.prod(shape)
    return given((np.random.default_rng(count).permutation(count) - count // 2).reshape(shape) / 8)


Conv = functools.partial(Case, "Conv", oracle=conv)
Transposed = functools.partial(Case, "ConvTranspose", oracle=conv_transpose)
MaxPool = functools.partial(Case, "MaxPool", oracle=max_pool, dtypes=FLOATS)
Indices = functools.partial(MaxPool, oracle=max_pool_with_indices, outputs=2)
AveragePool = functools.partial(Case, "AveragePool", oracle=average_pool)
BatchNorm = functools.partial(Case, "BatchNormalization", oracle=batch_norm)
IMAGE, FILTER = (1, 2, 5, 5), (3, 2, 3, 3)
STATISTICS = (3,), (3,), (3,), positive(3)
WINNERS = [[[[0, 3], [9, 14]]]]

CASES = [
    Conv((2, 3, 6, 5), (4, 3, 3, 2), (4,)),
    Conv((1, 2, 11), (3, 2, 3), strides=[2], pads=[2, 1], dilations=[2]),
    Conv((1, 2, 4, 3, 5), (2, 2, 2, 3, 2), (2,), strides=[1, 2, 2], pads=[1, 0, 1, 0, 1, 1]),
    Conv((2, 4, 5, 5), (6, 2, 3, 3), (6,), group=2, pads=[1, 1, 1, 1]),
    Conv((2, 19, 4, 9), (19, 1, 3, 3), (19,), group=19, pads=[1, 1, 1, 1]),
    Conv((1, 3, 7, 7), (6, 1, 3, 3), group=3, strides=[2, 2]),
    Conv((2, 16, 4, 3), (4, 8, 3, 2), group=2, pads=[1, 0, 1, 1]),
    Conv((1, 8, 5, 4), (8, 1, 2, 3), group=8, strides=[2, 1], dilations=[1, 2], pads=[0, 2, 1, 1]),
    Conv((1, 33, 4, 4), (2, 33, 3, 3), strides=[2, 2], pads=[1] * 4, dtypes="float32"),
    Conv((2, 5, 3, 3), (17, 5, 1, 1)),
    Conv(IMAGE, (3, 2, 1, 1), strides=[2, 2]),
    Conv(IMAGE, (3, 2, 2, 4), auto_pad="SAME_UPPER"),
    Conv(IMAGE, (3, 2, 2, 4), auto_pad="SAME_LOWER", strides=[2, 3]),
    Conv(IMAGE, FILTER, auto_pad="VALID", kernel_shape=[3, 3]),
    Conv((1, 1, 2, 2), (1, 1, 2, 2), (1,), pads=[3, 0, 0, 4]),
    Conv((1, 0, 4, 4), (2, 0, 3, 3), (2,)),
    Refusal("Conv", IMAGE, (3, 4, 3, 3), message="2 channels, but the filter takes 4"),
    Refusal("Conv", IMAGE, (3, 1, 3, 3), group=2, message="not a multiple of group 2"),
    Refusal("Conv", IMAGE, (3, 2, 3), message="rank 4, but the filter 3"),
    Refusal("Conv", IMAGE, (3, 2, 6, 3), message="spans 6, but the padded input has size 5"),
    Refusal("Conv", IMAGE, FILTER, (2,), message="3 output channels"),
    Refusal("Conv", IMAGE, FILTER, kernel_shape=[3, 2], message="kernel_shape"),
    Refusal("Conv", IMAGE, FILTER, pads=[1, 1], message="pads has 2 values and needs 4"),
    Refusal("Conv", IMAGE, FILTER, strides=[1, 2**40], message="over the limit"),
    Refusal("Conv", IMAGE, FILTER, pads=[1] * 4, auto_pad="VALID", message="auto_pad"),
    Refusal("Conv", (2, 3), (2, 3), message="a spatial axis"),
    Refusal("Conv", (1,) * 6, (1,) * 6, code="unsupported", message="4 spatial axes"),
    Transposed((2, 3, 4, 3), (3, 2, 3, 2), (2,)),
    Transposed((1, 2, 5), (2, 3, 4), strides=[2], pads=[1, 2], output_padding=[1]),
    Transposed((1, 2, 3, 3), (2, 2, 3, 2), (2,), strides=[2, 4], dilations=[2, 3]),
    Transposed((1, 4, 2, 3, 2), (4, 3, 2, 2, 3), (6,), group=2, strides=[2, 1, 3]),
    Transposed((1, 5, 3, 6), (5, 1, 4, 4), (5,), group=5, strides=[2, 2], pads=[1] * 4),
    Transposed((1, 1, 3, 3), (1, 2, 3, 3), strides=[3, 2], output_shape=[10, 6]),
    Transposed((1, 1, 3, 3), (1, 2, 3, 3), strides=[2, 2], auto_pad="SAME_UPPER"),
    Transposed((1, 1, 3), (1, 0, 3)),
    Transposed((1, 0, 3), (0, 2, 3), (2,)),
    Refusal("ConvTranspose", IMAGE, FILTER, message="2 channels, but the filter takes 3"),
    Refusal("ConvTranspose", (1, 1, 2), (1, 1, 2), pads=[2, 2], message="pads are more"),
    Case("ConvInteger", IMAGE, FILTER, oracle=conv_integer, exact=True),
    Case(
        "ConvInteger",
        uniform(2, 2, 4, 4, low=0, high=255, dtype="uint8"),
        uniform(*FILTER, low=-128, high=127),
        np.uint8(131),
        (3,),
        pads=[1] * 4,
        dtypes="int8",
        oracle=conv_integer,
        exact=True,
    ),
    Refusal("ConvInteger", IMAGE, FILTER, None, (2,), message="w_zero_point is [2]"),
    MaxPool(distinct(2, 3, 6, 5), kernel_shape=[2, 2], strides=[2, 2]),
    MaxPool(distinct(1, 2, 7, 6), kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4, ceil_mode=1),
    MaxPool(distinct(1, 8, 4, 3), kernel_shape=[3, 2], pads=[1] * 4),
    MaxPool(distinct(1, 35, 6), kernel_shape=[3], dilations=[2], pads=[1, 2]),
    MaxPool(distinct(1, 1, 3, 4, 5), kernel_shape=[2, 2, 3], auto_pad="SAME_LOWER"),
    MaxPool(given([[[1, np.nan, 3, -np.inf, -np.inf]]]), kernel_shape=[2], gradient=False),
    MaxPool(IMAGE, kernel_shape=[3, 2], pads=[1, 0, 1, 1], dtypes=("int8", "uint8"), exact=True),
    Indices(distinct(2, 2, 4, 5), kernel_shape=[2, 3], pads=[1, 1, 0, 1]),
    Indices(distinct(2, 2, 4, 5), kernel_shape=[2, 2], strides=[2, 2], storage_order=1),
    Indices(given([[[2, 2, 2, 1]]]), kernel_shape=[2], gradient=False),
    Refusal("MaxPool", IMAGE, kernel_shape=[2], message="kernel_shape has 1 values and needs 2"),
    AveragePool((2, 3, 6, 5), kernel_shape=[2, 2], strides=[2, 2]),
    AveragePool((1, 35, 5, 4), kernel_shape=[3, 3], pads=[1, 2, 1, 0]),
    AveragePool(
        IMAGE, kernel_shape=[3, 4], strides=[3, 2], pads=[1] * 4, count_include_pad=1, ceil_mode=1
    ),
    AveragePool((1, 2, 9), kernel_shape=[3], dilations=[2], auto_pad="SAME_UPPER"),
    AveragePool((1, 2, 3, 4, 3), kernel_shape=[2, 2, 2], strides=[1, 3, 1], ceil_mode=1),
    # Windows that overhang the input, none at all, and those that leave some of it over.
    *(
        Case(
            op,
            distinct(2, 9, 4),
            kernel_shape=[size],
            strides=[2],
            oracle=oracle,
            empty_oracle=False,
        )
        for op, size, oracle in [
            ("MaxPool", 5, lambda x, **_: x.max(2, keepdims=True)),
            ("AveragePool", 5, lambda x, **_: x.mean(2, keepdims=True)),
            ("MaxPool", 6, lambda x, **_: x[..., :0]),
        ]
    ),
    *(
        Case(
            op,
            distinct(2, 9, 12),
            kernel_shape=[1],
            strides=[4],
            auto_pad=pad,
            empty_oracle=False,
            oracle=lambda x, first=first, **_: x[..., first::4],
        )
        for op, pad, first in [("MaxPool", "SAME_UPPER", 2), ("AveragePool", "SAME_LOWER", 1)]
    ),
    Refusal("MaxPool", IMAGE, kernel_shape=[9, 1], message="the kernel spans 9"),
    Case("LpPool", IMAGE, kernel_shape=[2, 3], pads=[1, 0, 0, 1], oracle=lp_pool),
    Case("LpPool", (2, 3, 7), kernel_shape=[3], strides=[2], p=3, oracle=lp_pool),
    Case("GlobalAveragePool", (2, 3, 4, 5), oracle=over_images(np.mean), empty_oracle=False),
    Case("GlobalMaxPool", distinct(2, 3, 4, 5), oracle=over_images(largest)),
    Case("GlobalLpPool", (2, 3, 7), p=3, oracle=over_images(lp_norm)),
    Refusal("GlobalMaxPool", (3,), message="a channel axis"),
    Case("MaxUnpool", (1, 1, 2, 2), WINNERS, kernel_shape=[2, 2], strides=[2, 2]),
    Case("MaxUnpool", (1, 1, 2, 2), WINNERS, [1, 1, 5, 6], kernel_shape=[2, 2], strides=[2, 2]),
    Refusal("MaxUnpool", (1, 1, 2, 2), WINNERS, kernel_shape=[2, 2], message="out of range"),
    Case("LRN", (2, 6, 3, 2), size=3, alpha=0.5, oracle=lrn),
    Case("LRN", (1, 5, 4), size=4, alpha=0.25, beta=0.5, bias=2.0, oracle=lrn),
    BatchNorm((2, 3, 4, 5), *STATISTICS, epsilon=0.01),
    BatchNorm((4, 3), *STATISTICS),
    BatchNorm((2, 3, 4, 5), *STATISTICS, training_mode=1, outputs=3, empty_oracle=False),
    BatchNorm((6, 3), *STATISTICS, training_mode=1, momentum=0.5, outputs=3, empty_oracle=False),
    Refusal("BatchNormalization", (2, 4, 5), *STATISTICS, message="has 4 channels"),
]
