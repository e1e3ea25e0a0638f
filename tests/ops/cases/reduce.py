"""Reductions, running totals, softmax, normalisation and losses."""

import math

import numpy as np

from tests.ops.case_spec import FLOATS, Case, Refusal, given, positive, uniform

PLAIN_FLOATS = ("float32", "float64")
LONG_ROW = 2**18 + 3
WITH_NAN = given([[1.0, math.nan, 3.0, math.nan], [2.0, -math.inf, 5.0, 5.0]])


def reduction(function):
    def oracle(x, axes=None, keepdims=1):
        axes = None if axes is None else tuple(axes)
        return np.asarray(function(x, axis=axes, keepdims=bool(keepdims))).astype(x.dtype)

    return oracle


def totals(function, start):
    def oracle(x, axis, exclusive=0, reverse=0):
        x = np.moveaxis(x, axis, 0)[:: -1 if reverse else 1]
        if exclusive:
            x = np.concatenate([np.full_like(x[:1], start), x[:-1]])
        return np.moveaxis(function(x, 0, x.dtype)[:: -1 if reverse else 1], 0, axis)

    return oracle


def log_softmax(x, axis=-1):
    return x - np.logaddexp.reduce(x, axis, keepdims=True)


def standard(x, axes, epsilon, centered=True):
    mean = x.mean(axes, keepdims=True) * centered
    inverse = (((x - mean) ** 2).mean(axes, keepdims=True) + epsilon) ** -0.5
    return (x - mean) * inverse, mean, inverse


def layer_norm(x, scale, bias=0, axis=-1, epsilon=1e-5):
    y, mean, inverse = standard(x, tuple(range(axis % x.ndim, x.ndim)), epsilon)
    return y * scale + bias, mean, inverse


def rms_norm(x, scale, axis=-1, epsilon=1e-5):
    return standard(x, tuple(range(axis % x.ndim, x.ndim)), epsilon, centered=False)[0] * scale


def group_norm(x, scale, bias, num_groups=None, epsilon=1e-5):
    if x.size == 0:
        return x
    y = standard(x.reshape(len(x), num_groups or x.shape[1], -1), 2, epsilon)[0].reshape(x.shape)
    return (y.swapaxes(1, -1) * scale + bias).swapaxes(1, -1)


def mean_variance_norm(x, axes=(0, 2, 3)):
    axes = tuple(axes)
    return (x - x.mean(axes, keepdims=True)) / (x.std(axes, keepdims=True) + 1e-9)


def likelihood(x, labels, weights=None, ignore_index=None, reduction="mean"):
    kept = labels != ignore_index
    labels = np.where(kept, labels, 0)
    shares = kept * (1.0 if weights is None else weights[labels])
    losses = -np.take_along_axis(x, labels[:, None], 1)[:, 0] * shares
    return {"none": losses, "sum": losses.sum(), "mean": losses.sum() / shares.sum()}[reduction]


def cross_entropy(x, *others, **attrs):
    return likelihood(log_softmax(x, 1), *others, **attrs), log_softmax(x, 1)


def labels(*shape, classes, dtype="int64"):
    return uniform(*shape, low=0, high=classes - 1, dtype=dtype)


REDUCTIONS = [
    Case("ReduceSum", (3, 19), [1], oracle=reduction(np.sum)),
    Case("ReduceSum", (2, 3, 4, 5), [0, 2, -1], keepdims=0, oracle=reduction(np.sum)),
    Case("ReduceSum", (2, 1, 4), [0, 2], oracle=reduction(np.sum)),
    Case("ReduceSum", (3, 4), [], noop_with_empty_axes=1),
    Case("ReduceSum", (), keepdims=0, dtypes=FLOATS),
    # In several parts, and several strips.
    Case("ReduceSum", (2, 17000), [1], dtypes=("float32", "int64"), tolerance=4),
    Case("ReduceSum", (67, 1030), [0], dtypes="float32"),
    # Around the widths of a vector, a warp and a block. Odd ones leave later rows unaligned.
    *(Case("ReduceSum", (5, n), [1], dtypes="float32") for n in (4, 127, 128, 129, 8192, 8193)),
    *(Case("ReduceMin", (3, 9, n), [1], dtypes=("float32", "int8")) for n in (3, 4, 5, 32, 33)),
    Case("ReduceSum", (2, 1025, 8), [1], dtypes=("float32", "bfloat16")),
    Case("ReduceMean", (2, 700, 3), [1], dtypes=PLAIN_FLOATS),
    Case("ReduceMean", (2, 3, 7, 7), [2, 3], oracle=reduction(np.mean)),
    Case("ReduceMean", (3, 5), keepdims=0, oracle=reduction(np.mean)),
    Case("ReduceMax", (3, 19, 2), [1]),
    Case("ReduceMin", (3, 19), [-1], keepdims=0),
    *(
        Case(op, WITH_NAN, [1], dtypes=PLAIN_FLOATS, gradient=False)
        for op in ("ReduceMax", "ReduceMin")
    ),
    Case("ReduceMax", np.zeros((2, 0), np.int32), [1]),
    Case("ReduceMin", np.zeros((2, 0), np.uint8), [1]),
    Case("ReduceMax", np.uint64([1, 2**63, 5])),
    Case("ReduceProd", (3, 4, 2), [1]),
    Case("ReduceProd", given([[2.0, 0.0, 3.0], [0.0, 0.0, 1.0]]), [1]),
    Case("ReduceL1", (3, 9), [0]),
    Case("ReduceL2", (3, 9), [1], dtypes=(*FLOATS, "int32")),
    Case("ReduceSumSquare", (3, 9), [1], oracle=reduction(lambda x, **how: np.sum(x * x, **how))),
    Case("ReduceLogSum", positive(3, 9), [1]),
    Case("ReduceLogSumExp", (3, 9), [1], oracle=reduction(np.logaddexp.reduce)),
    Case(
        "ReduceLogSumExp",
        given([[1000.0, 999.0], [-math.inf, -math.inf], [math.inf, 0.0]]),
        [1],
        gradient=False,
        oracle=reduction(np.logaddexp.reduce),
    ),
    Case("ArgMax", (3, 19), axis=1),
    Case("ArgMax", (7, 3, 2), select_last_index=1, keepdims=0),
    Case("ArgMin", (3, 19, 2), axis=-2),
    Case("ArgMin", WITH_NAN, axis=1, dtypes=PLAIN_FLOATS),
    Case("CumSum", (3, 9), 1, oracle=totals(np.cumsum, 0)),
    Case("CumSum", (4, 70), 0, exclusive=1, reverse=1, oracle=totals(np.cumsum, 0)),
    Case("CumSum", (17000,), 0, reverse=1, dtypes="int64", oracle=totals(np.cumsum, 0)),
    Case("CumProd", (3, 4), -1, exclusive=1, oracle=totals(np.cumprod, 1)),
    Case("CumProd", given([2.0, 3.0, 0.0, 5.0, 0.0, 2.0]), 0, oracle=totals(np.cumprod, 1)),
    Case("LogCumSumExp", (3, 9), axis=1, oracle=np.logaddexp.accumulate),
    Refusal("ReduceSum", (2, 3), [2], message="axis"),
    Case("ReduceSum", (2, 3), [1, -1], oracle=lambda x, _: x.sum(1, x.dtype, keepdims=True)),
    Refusal("ArgMax", (0, 3), message="size 0"),
    Refusal("CumSum", (2, 3), [0, 1], message="one element"),
]

SOFTMAXES = [
    Case("Softmax", (3, 19)),
    *(Case("Softmax", (5, n), dtypes="float32") for n in (3, 4, 5, 128, 257, 2049)),
    Case("Softmax", (131, 8)),
    Case("Softmax", (2, 5, 3), axis=1),
    Case("Softmax", given([[1000.0, 999.0, -math.inf], [-math.inf] * 3]), gradient=False),
    Case("LogSoftmax", (3, 19), oracle=log_softmax),
    Case("LogSoftmax", (5, 3), axis=0, oracle=log_softmax),
    Case("LogSoftmax", (LONG_ROW,), dtypes="float32", oracle=log_softmax),
    Case("Hardmax", (3, 5, 2), axis=1),
    Refusal("Softmax", (2, 3), axis=2, message="axis"),
]

NORMS = [
    Case("LayerNormalization", (2, 3, 19), (19,), (19,), oracle=layer_norm),
    Case("LayerNormalization", (70, 260), (260,), (260,), dtypes=PLAIN_FLOATS, oracle=layer_norm),
    Case("LayerNormalization", (67, 4), (4,), (4,), oracle=layer_norm),
    Case("LayerNormalization", (33, 257), (257,), (257,), dtypes="float32", oracle=layer_norm),
    Case("LayerNormalization", (2, 3, 4), (4,), axis=1, epsilon=0.25, oracle=layer_norm),
    Case(
        "LayerNormalization",
        (3, 8),
        (3, 1),
        (8,),
        outputs=3,
        seeded=1,
        returns=(None, "float32", "float32"),
        oracle=layer_norm,
    ),
    Case("LayerNormalization", (LONG_ROW,), 2.0, dtypes="float32", oracle=layer_norm),
    Case("RMSNormalization", (2, 3, 19), (19,), oracle=rms_norm),
    Case("RMSNormalization", (2, 3, 4), (3, 4), axis=-2, oracle=rms_norm),
    Case("RMSNormalization", (3, 4), np.ones(4), returns="float64", oracle=rms_norm),
    Case("GroupNormalization", (2, 6, 3, 2), (6,), (6,), num_groups=2, oracle=group_norm),
    Case("InstanceNormalization", (2, 3, 9), (3,), (3,), oracle=group_norm),
    Case("LpNormalization", (3, 9), oracle=lambda x: x / np.linalg.norm(x, axis=1, keepdims=True)),
    Case("LpNormalization", (3, 9), axis=0, p=1, oracle=lambda x, **_: x / abs(x).sum(0)),
    Case("LpNormalization", given([0.0, 0.0]), gradient=False, oracle=lambda x: x),
    Case("MeanVarianceNormalization", (2, 3, 4, 2), oracle=mean_variance_norm),
    Case("MeanVarianceNormalization", (3, 9), axes=[1], oracle=mean_variance_norm),
    Refusal("LayerNormalization", (2, 3), (4,), message="Scale"),
    Refusal("GroupNormalization", (1, 6, 2), (6,), (6,), num_groups=4, message="groups"),
    Refusal("InstanceNormalization", (1, 3, 2), (3,), (2,), message="channels"),
    Refusal("LpNormalization", (3,), p=3, message="1 or 2"),
]

LOSSES = [
    row
    for op, oracle in (
        ("NegativeLogLikelihoodLoss", likelihood),
        ("SoftmaxCrossEntropyLoss", cross_entropy),
    )
    for row in (
        Case(op, (5, 19), labels(5, classes=19), oracle=oracle),
        Case(op, (4, 3), [2, -100, 0, 1], ignore_index=-100, oracle=oracle),
        Case(op, (4, 3), [2, 1, 0, 1], positive(3), ignore_index=1, oracle=oracle),
        Case(op, (2, 3, 4), labels(2, 4, classes=3), positive(3), reduction="none", oracle=oracle),
        Case(
            op,
            (2, 3, 2, 2),
            labels(2, 2, 2, classes=3, dtype="int32"),
            reduction="sum",
            oracle=oracle,
        ),
        Refusal(op, (2, 3), [0, 3], message="label 3 is out of range"),
        Refusal(op, (2, 3), [0, -1], message="label -1 is out of range"),
        Refusal(op, (2, 3), [0, 1, 2], message="labels"),
    )
]
LOSSES += [
    Case("SoftmaxCrossEntropyLoss", (2, 3, 2), [[0, 1], [2, 0]], outputs=2, oracle=cross_entropy)
]

CASES = REDUCTIONS + SOFTMAXES + NORMS + LOSSES
