"""ONNX Runtime's quantized ops. Scales are chosen so that no rounding error decides a tie."""

import numpy as np

from tests.ops.case_spec import Case, Refusal, given, uniform
from tests.ops.cases.quantize import X, f32, i8, octets, saturated, u8

MS = "com.microsoft."


def weights(*shape):
    """Within 7 bits, where ONNX Runtime's sums do not saturate on any processor."""
    return uniform(*shape, low=-64, high=63, dtype="int8")


def unsigned(*shape):
    return uniform(*shape, low=0, high=255, dtype="uint8"), f32(0.0313), u8(120)


def signed(*shape):
    return octets(*shape, dtype="int8"), f32(0.0171), i8(-3)


def reduced_mean(x, scale, zero, y_scale, y_zero, axes, keepdims):
    """ONNX Runtime has no kernel for it."""
    mean = ((x - zero.astype(float)) * scale).mean(tuple(axes), keepdims=bool(keepdims))
    return saturated(mean / y_scale, y_zero)


TO_UNSIGNED, TO_SIGNED = (f32(0.0437), u8(99)), (f32(0.0291), i8(7))
COLUMN_SCALES = f32([0.011, 0.023, 0.007])
BIAS = f32([1, -2, 0.5])

PRODUCTS = [
    Case(MS + "DynamicQuantizeMatMul", X, weights(5, 3), f32(0.02)),
    Case(MS + "DynamicQuantizeMatMul", X[None], weights(5, 3), COLUMN_SCALES, i8([0, 2, -1]), BIAS),
    Case(MS + "DynamicQuantizeMatMul", X, octets(2, 5, 3), f32([0.02]), u8([64])),
    Refusal(MS + "DynamicQuantizeMatMul", X, weights(5, 3), f32(1), None, f32([1]), message="bias"),
    Case(MS + "MatMulIntegerToFloat", octets(2, 4, 5), weights(5, 3), given(0.5), given(0.02)),
    Case(
        MS + "MatMulIntegerToFloat",
        *[octets(4, 5), weights(5, 3), given([0.1]), given(COLUMN_SCALES)],
        *[u8(60), i8([0, 2, -1]), given(BIAS)],
    ),
    Case(MS + "MatMulIntegerToFloat", octets(2, 5), weights(5, 3), f32([[1], [2]]), f32(0.1)),
    Refusal(
        MS + "MatMulIntegerToFloat",
        *[octets(2, 5), weights(5, 1), f32(1), COLUMN_SCALES],
        message="do not fit",
    ),
    Case(MS + "QGemm", *unsigned(4, 5), weights(5, 3), f32(0.02), i8(0)),
    Case(MS + "QGemm", *unsigned(4, 5), weights(5, 3), f32(0.02), i8(0), None, f32(0.1)),
    Case(
        MS + "QGemm",
        *[*unsigned(4, 5), weights(3, 5), COLUMN_SCALES, i8([0, 0, 0])],
        *[np.int32([500, -70, 0]), *TO_UNSIGNED],
        transB=1,
    ),
    Case(
        MS + "QGemm",
        *[*signed(5, 2), weights(5, 3), COLUMN_SCALES, i8([1, 0, -2]), np.int32([[900], [-40]])],
        *TO_SIGNED,
        transA=1,
        alpha=0.7,
    ),
    Refusal(
        MS + "QGemm",
        *[*unsigned(4, 5), weights(5, 3), f32([1, 2]), i8([0, 0])],
        message="has size 2",
    ),
]

ELEMENTWISE = [
    *(
        case
        for op in (MS + "QLinearAdd", MS + "QLinearMul")
        for case in [
            Case(op, *unsigned(3, 7), *unsigned(7), *TO_UNSIGNED),
            Case(op, *signed(3, 1), *signed(2, 1, 5), *TO_SIGNED),
            Case(op, *signed(9), *signed(), f32(0.05)),
            Refusal(op, u8([1, 2]), f32([1, 2]), None, *unsigned(2), f32(1), message="A_scale"),
            Refusal(op, *unsigned(2), *signed(2), *TO_UNSIGNED, code="invalid_type"),
        ]
    ),
    Case(MS + "QLinearSigmoid", *unsigned(3, 7), f32(1 / 256), u8(0)),
    Case(MS + "QLinearSigmoid", *signed(20)[:2], None, f32(1 / 100), None),
    Case(MS + "QLinearLeakyRelu", *unsigned(3, 7), *TO_UNSIGNED),
    Case(MS + "QLinearLeakyRelu", *signed(3, 7), *TO_SIGNED, alpha=0.3),
    Case(MS + "QLinearWhere", [[True], [False]], *unsigned(2, 5), *unsigned(5), *TO_UNSIGNED),
    Case(MS + "QLinearWhere", [True, False], *signed(2), i8(5), f32(0.1), i8(1), *TO_SIGNED),
    Case(MS + "QuantizeLinear", X, f32(0.5)),
    Case(MS + "QuantizeLinear", X, f32([0.5, 2]), np.int16([-3, 5]), axis=0),
    Case(MS + "DequantizeLinear", np.uint16([[5, 60000]]), f32(0.3), np.uint16(100)),
    Case(MS + "DequantizeLinear", weights(2, 3), given(COLUMN_SCALES), i8([1, 0, -2]), axis=1),
]

ALONG_AXES = [
    Case(MS + "QLinearSoftmax", *unsigned(2, 3, 5), f32(1 / 256), u8(0), opset=13),
    Case(MS + "QLinearSoftmax", *signed(2, 3, 5), f32(1 / 256), i8(-128), opset=13, axis=1),
    Case(MS + "QLinearSoftmax", *unsigned(2, 3, 5), f32(1 / 256), u8(0), opset=11, axis=1),
    Case(
        MS + "QLinearReduceMean",
        *[*unsigned(2, 3, 5), *TO_UNSIGNED],
        axes=[1, -1],
        keepdims=0,
        oracle=reduced_mean,
    ),
    Case(MS + "QLinearConcat", *TO_UNSIGNED, *unsigned(2, 3), octets(2, 4), *TO_UNSIGNED, axis=-1),
    Case(MS + "QLinearConcat", *TO_SIGNED, *signed(2, 3) * 7, axis=0),
    Refusal(MS + "QLinearConcat", *TO_SIGNED, *signed(2)[:2], axis=0, message="each part"),
    Refusal(
        MS + "QLinearConcat",
        *[*TO_SIGNED, *signed(2) * 6, i8([1]), f32([1, 2]), i8(0)],
        axis=0,
        message="one element",
    ),
]

FILTER = weights(3, 2, 2, 2), COLUMN_SCALES, i8(0)
IMAGES = [
    Case(MS + "QLinearGlobalAveragePool", *unsigned(2, 3, 4, 5), *TO_UNSIGNED),
    Case(MS + "QLinearGlobalAveragePool", *signed(2, 3, 4, 5), *TO_SIGNED, channels_last=1),
    *(
        Case(MS + "QLinearAveragePool", *unsigned(2, 6, 5, 7), *TO_UNSIGNED, **window)
        for window in [
            {"kernel_shape": [2, 3], "strides": [2, 1], "pads": [1, 1, 0, 1]},
            {"kernel_shape": [3, 3], "pads": [1, 1, 1, 1], "count_include_pad": 1},
            {"kernel_shape": [2, 2], "strides": [2, 2], "ceil_mode": 1, "channels_last": 1},
            {"kernel_shape": [2, 2], "auto_pad": "SAME_UPPER"},
        ]
    ),
    Case(MS + "NhwcMaxPool", octets(2, 5, 4, 3), kernel_shape=[2, 3], pads=[1, 0, 0, 1]),
    Case(MS + "QLinearConv", *unsigned(2, 2, 4, 5), *FILTER, *TO_UNSIGNED, strides=[1, 2]),
    Case(
        MS + "QLinearConv",
        *[*unsigned(2, 4, 5, 2), *FILTER, *TO_UNSIGNED, np.int32([500, -70, 0])],
        pads=[1, 0, 0, 1],
        channels_last=1,
    ),
    Refusal(MS + "QLinearGlobalAveragePool", *signed(2), *TO_SIGNED, message="rank 3"),
]

BNB4, CODES = MS + "MatMulBnb4", u8(np.arange(53) * 29)
SIZES = {"K": 21, "N": 5, "block_size": 16}
CODEBOOKS = [
    Case(BNB4, (2, 3, 21), CODES, (7,), quant_type=0, **SIZES),
    Case(BNB4, (3, 21), CODES, (7,), quant_type=1, **SIZES),
    Refusal(BNB4, (3, 5), CODES, (7,), quant_type=1, transB=0, code="unsupported", **SIZES),
    Refusal(BNB4, (3, 21), CODES[1:], (7,), quant_type=1, message="B has size 52", **SIZES),
    Refusal(BNB4, (3, 21), CODES, (6,), quant_type=1, message="absmax has size 6", **SIZES),
]

CASES = CODEBOOKS + PRODUCTS + ELEMENTWISE + ALONG_AXES + IMAGES
