"""Quantization. Scales are powers of two, so that no rounding error decides a tie."""

import numpy as np

from tests.ops.case_spec import Case, Refusal, given, uniform

f32, u8, i8 = np.float32, np.uint8, np.int8
X = f32([[-1000, -1.25, 0.25, 0.75, 3.3], [1000, 1.25, -0.25, -7.9, 0]])


def octets(*shape, dtype="uint8"):
    return uniform(*shape, low=0 if dtype == "uint8" else -128, high=127, dtype=dtype)


def saturated(steps, zero_point):
    limits = np.iinfo(zero_point.dtype)
    return np.clip(np.rint(steps) + zero_point, limits.min, limits.max).astype(zero_point.dtype)


def by_rows_and_columns(a, a_scale, a_zero, b, b_scale, b_zero, y_scale, y_zero):
    a = (a.astype(float) - a_zero[:, None]) * a_scale[:, None]
    return saturated(a @ ((b.astype(float) - b_zero) * b_scale) / y_scale, y_zero)


def strided_conv(x, x_scale, x_zero, w, w_scale, w_zero, y_scale, y_zero, bias, strides):
    windows = np.lib.stride_tricks.sliding_window_view(x - x_zero.astype(float), w.shape[2], 2)
    sums = np.einsum("ncit,mct->nim", windows[:, :, :: strides[0]], w - w_zero.astype(float))
    return saturated((sums + bias) * x_scale * w_scale / y_scale, y_zero).swapaxes(1, 2)


def dynamically_rounded(x, axes):
    """What is left of `x` once each part of it along those axes is quantized by its own range."""
    low, high = x.min(axes, initial=0, keepdims=True), x.max(axes, initial=0, keepdims=True)
    scale = np.where(high == low, f32(1), (high - low) / f32(255))
    zero = np.rint(-low / scale)
    return (np.clip(np.rint(x / scale) + zero, 0, 255) - zero) * scale.astype(float)


def dynamic_product(a, b, scale):
    return f32(dynamically_rounded(a, -1) @ b * scale)


def dynamic_conv(x, w, scale, bias, pads):
    padded = np.pad(dynamically_rounded(x, (1, 2)), [(0, 0), (0, 0), pads])
    windows = np.lib.stride_tricks.sliding_window_view(padded, w.shape[2], 2)
    return f32(np.einsum("ncit,mct->nim", windows, w) * scale + bias).swapaxes(1, 2)


def packed(codes, bits=0, radix=0, group_size=1, axis=-1, output_type=2):
    """Each row as one of Python's integers, which is then cut into words."""
    radix, word = radix or 2**bits, np.dtype("uint8" if output_type == 2 else "uint32")
    width = (radix**group_size - 1).bit_length()

    def pack_row(row):
        places = [divmod(i, group_size) for i in range(len(row))]
        whole = sum(int(x) * radix**j << g * width for x, (g, j) in zip(row, places, strict=True))
        groups = -(-len(row) // group_size)
        words = -(-groups * width // (8 * word.itemsize))
        return np.frombuffer(whole.to_bytes(words * word.itemsize, "little"), word)

    return np.apply_along_axis(pack_row, axis, codes)


def there_and_back(shape, output_type=2, **attrs):
    radix = attrs.get("radix") or 2 ** attrs["bits"]
    codes = np.random.default_rng(0).integers(radix, size=shape, dtype=u8)
    words = packed(codes, output_type=output_type, **attrs)
    count = shape[attrs.get("axis", -1)]
    yield Case("Pack", codes, output_type=output_type, oracle=packed, **attrs)
    yield Case("Unpack", words, count, oracle=lambda *_, **__: codes, **attrs)


CASES = [
    *there_and_back((2, 7), bits=4),
    *there_and_back((3,), bits=8),
    *there_and_back((2, 0), bits=3),
    *there_and_back((2, 11, 3), bits=3, axis=1),
    *there_and_back((9, 2), bits=6, axis=0, output_type=12),
    *there_and_back((2, 12), radix=3, group_size=5),
    *there_and_back((2, 9), radix=256, group_size=4, output_type=12),
    *there_and_back((2, 80), radix=3, group_size=39),
    Refusal("Pack", u8([1]), bits=2, radix=3, message="either bits"),
    Refusal("Pack", u8([1]), radix=2, group_size=63, message="do not fit"),
    Refusal("Pack", u8([1]), bits=2, output_type=1, code="invalid_type"),
    Refusal("Unpack", u8([1]), 3, bits=3, message="3 codes take 2 words"),
    Case("QuantizeLinear", X, f32(0.5)),
    Case("QuantizeLinear", X, f32([0.5, 2]), i8([-3, 5]), axis=0),
    Case("QuantizeLinear", X, f32(1 / 64), output_dtype=5),
    Case("QuantizeLinear", X, f32([[0.5, 1, 2], [4, 2, 1]]), u8([[1, 2, 3]] * 2), block_size=2),
    Case("QuantizeLinear", (3, 4), given(0.25), u8(9), dtypes="float16", exact=True),
    Refusal("QuantizeLinear", X, f32([1, 2, 3]), message="y_scale has size 3"),
    Refusal("QuantizeLinear", X, f32(1), u8(0), output_dtype=3, code="invalid_type"),
    Refusal("QuantizeLinear", X, f32(1), output_dtype=23, code="unsupported"),
    Case("DequantizeLinear", octets(2, 5), f32(0.3), u8(100)),
    Case("DequantizeLinear", np.int32([[5, -70000]]), f32([0.5, 3])),
    Case(
        "DequantizeLinear",
        *[i8([[1, -2, 3], [-128, 127, 0]]), (2, 2), i8([[1, 2], [-3, 127]])],
        block_size=2,
        oracle=lambda x, scale, zero, **_: (
            (x - zero.astype(int)[:, [0, 0, 1]]) * scale[:, [0, 0, 1]]
        ),
    ),
    Case("DynamicQuantizeLinear", f32([[-0.5, 0.3], [1.4921875, 0]]), outputs=3),
    Case("DynamicQuantizeLinear", f32([1, 2.1, 4]), outputs=3),
    Case("DynamicQuantizeLinear", f32([0, 0]), outputs=3, oracle=lambda x: (u8(x), f32(1), u8(0))),
    Case(
        "DynamicMatMul",
        *[(2, 3, 9), octets(9, 2, dtype="int8"), f32([0.01, 0.02])],
        oracle=dynamic_product,
        gradient=False,
    ),
    Refusal("DynamicMatMul", f32([[1]]), i8([[1, 2]]), f32([1]), message="scale has size 1"),
    Case(
        "DynamicConv",
        *[(2, 3, 8), octets(2, 3, 3, dtype="int8"), f32([0.01, 0.02]), f32([1, -1])],
        pads=[1, 2],
        oracle=dynamic_conv,
        gradient=False,
    ),
    Case(
        "QLinearMatMul",
        *[octets(2, 3, 7), f32([0.5, 0.25, 1]), u8([60, 70, 0])],
        *[octets(7, 2, dtype="int8"), f32([0.125, 0.5]), i8([0, -4]), f32(16), u8(131)],
        oracle=by_rows_and_columns,
    ),
    Case(
        "QLinearMatMul",
        *[i8([[20], [-20], [3]]), f32(1), i8(0), i8([[12]]), f32(1), i8(0), f32(1), i8(0)],
        oracle=lambda *_: i8([[127], [-128], [36]]),
    ),
    Case(
        "QLinearConv",
        *[octets(2, 3, 8), f32(0.5), u8(64), octets(4, 3, 2, dtype="int8"), f32([1, 2, 0.5, 4])],
        *[i8(1), f32(64), u8(127), np.int32([100, -2000, 0, 5])],
        strides=[2],
        oracle=strided_conv,
    ),
]
