"""ONNX Runtime's ops on weights in blocks. test_narrow_weights.py has gradients, and rounding."""

import numpy as np

from tests.ops.case_spec import Case, Refusal, uniform
from tests.ops.cases.quantize import octets

MATMUL, GATHER = "com.microsoft.MatMulNBits", "com.microsoft.GatherBlockQuantized"


def scales(*shape):
    return uniform(*shape, low=0.002, high=0.02)


def nibbles(dtype, *shape):
    return np.random.default_rng(shape).integers(0, 16, shape).astype(dtype)


def operands(depth, columns, bits=4, block_size=16, rows=(3,)):
    blocks = -(-depth // block_size)
    inputs = [
        (*rows, depth),
        octets(columns, blocks, block_size * bits // 8),
        scales(columns, blocks),
    ]
    return inputs, {"K": depth, "N": columns, "bits": bits, "block_size": block_size}


def matmul(depth, columns, *more, kind=Case, bits=4, block_size=16, rows=(3,), **options):
    inputs, attrs = operands(depth, columns, bits, block_size, rows)
    return kind(MATMUL, *inputs, *more, **attrs | options)


def by_groups(a, b, scale, zero, groups, **_):
    """ONNX Runtime passes over packed zero points that are fed beside g_idx."""
    codes, zeros = (
        np.stack([x & 15, x >> 4], -1).reshape(len(x), -1).astype(int) for x in (b, zero)
    )
    return a @ ((codes - zeros[:, groups]) * scale[:, groups]).T


GROUPS = np.int32(np.arange(48) % 3)
A, B, SCALES = operands(40, 5)[0]
ATTRS = operands(40, 5)[1]

PRODUCTS = [
    matmul(32, 5),
    matmul(40, 19, octets(19, 2), None, (19,), rows=(2, 4)),
    matmul(70, 3, octets(3, 3), bits=8, block_size=32, accuracy_level=1),
    matmul(64, 4, bits=8, block_size=64, rows=()),
    matmul(80, 17, octets(17, 2), bits=2),
    matmul(48, 4, bits=2, block_size=32),
    matmul(130, 2, block_size=128),
    matmul(48, 5, uniform(5, 3, low=5, high=10)),
    matmul(48, 5, None, GROUPS),
    matmul(48, 5, octets(5, 2), GROUPS, oracle=by_groups, empty_oracle=False),
    matmul(48, 5, None, np.sort(GROUPS)),
    Case(MATMUL, A, B, scales(15), octets(10), **ATTRS),
    Case(MATMUL, A, octets(0, 3, 8), scales(0), None, None, (5,), **ATTRS),
    Refusal(MATMUL, A, octets(5, 2, 8), SCALES, **ATTRS, message="B has"),
    Refusal(MATMUL, A, B, scales(14), **ATTRS, message="scales has"),
    Refusal(MATMUL, A, B, SCALES, octets(5, 3), **ATTRS, message="zero_points has"),
    Refusal(MATMUL, (3, 41), B, SCALES, **ATTRS, message="but K is 40"),
    matmul(48, 5, None, GROUPS + 1, kind=Refusal, message="g_idx holds 3"),
    matmul(48, 5, None, GROUPS - 1, kind=Refusal, message="g_idx holds -1"),
    matmul(48, 5, None, GROUPS[1:], kind=Refusal, message="g_idx has"),
    matmul(48, 5, None, None, (4,), kind=Refusal, message="bias has"),
    matmul(48, 5, kind=Refusal, block_size=24, message="power of 2"),
    matmul(48, 5, kind=Refusal, bits=3, code="unsupported", message="bits is 3"),
    matmul(48, 5, kind=Refusal, weight_prepacked=1, code="unsupported"),
    matmul(48, 5, kind=Refusal, accuracy_level=5, message="accuracy_level"),
]

ROWS = [[4, 0, -1], [2, 2, -5]]

GATHERS = [
    Case(GATHER, octets(5, 20), ROWS, scales(5, 3), block_size=16),
    Case(GATHER, octets(5, 24), ROWS, scales(5, 3), octets(5, 2), block_size=16),
    Case(GATHER, octets(5, 40), np.int32(3), scales(5, 2), octets(5, 2), block_size=32, bits=8),
    Case(GATHER, octets(5, 16), ROWS, scales(5, 4), octets(5, 1), block_size=16, bits=2),
    Case(GATHER, octets(5, 2, 16), ROWS, scales(5, 2, 2), block_size=16, quantize_axis=-1),
    Case(GATHER, octets(5, 8), [1, 5, -6], scales(5, 1), block_size=16),
    Case(GATHER, nibbles("int4", 5, 33), ROWS, scales(5, 3), block_size=16),
    Case(GATHER, nibbles("uint4", 5, 33), ROWS, scales(5, 1), nibbles("uint4", 5, 1)),
    Case(
        GATHER,
        *[nibbles("int4", 19, 5), ROWS, scales(2, 5), nibbles("int4", 2, 5)],
        gather_axis=1,
        quantize_axis=0,
        block_size=16,
    ),
    Case(GATHER, nibbles("uint4", 19, 3), [18, 2], scales(2, 3), quantize_axis=0, block_size=16),
    Refusal(GATHER, octets(5, 20), ROWS, scales(5, 2), block_size=16, message="scales has"),
    Refusal(GATHER, octets(5, 8), ROWS, scales(5, 1), octets(4, 1), message="zero_points has"),
    Refusal(GATHER, octets(5, 8), ROWS, scales(5, 1), gather_axis=1, message="gather_axis"),
    Refusal(GATHER, octets(5, 8), ROWS, scales(1, 8), quantize_axis=0, code="unsupported"),
    Refusal(GATHER, nibbles("int4", 5, 8), ROWS, scales(5, 1), bits=8, message="bits is 8"),
]

CASES = PRODUCTS + GATHERS
for case in CASES:
    case.differentiated = []  # Finite differences need float64, which these ops do not take.
