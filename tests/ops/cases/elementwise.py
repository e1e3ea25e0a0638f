"""Arithmetic, functions, activations, comparisons, logic, selection and casts."""

import math

import numpy as np
from onnx import TensorProto

from tests.ops.case_spec import (
    FLOATS,
    INT64_MAX,
    INT64_MIN,
    INTEGERS,
    SIGNED,
    Case,
    Refusal,
    given,
    positive,
    uniform,
)

SPECIAL = [math.nan, math.inf, -math.inf, 0.0, -0.0, 1.0, -1.0, 0.5, -2.5, 100.0, -100.0]
ROW, COLUMN = given(SPECIAL), given([[x] for x in SPECIAL])
PLAIN_FLOATS = ("float32", "float64")
erf = np.vectorize(math.erf, otypes=[float])


def special(op, *inputs, **options):
    return Case(op, *inputs, dtypes=PLAIN_FLOATS, gradient=False, **options)


def truths(*shape):
    return uniform(*shape, dtype="bool")


def divide(a, b):
    return a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b


def modulo(a, b, fmod=0):
    return np.fmod(a, b) if fmod else np.mod(a, b)


def gelu(x, approximate="none"):
    if approximate == "tanh":
        return x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))
    return x / 2 * (1 + erf(x / math.sqrt(2)))


def shift(x, y, direction):
    bits = 8 * x.itemsize

    def one(value, by):
        by = by if 0 <= by < bits else bits
        return (value << by if direction == "LEFT" else value >> by) % 2**bits

    shifted = np.frompyfunc(one, 2, 1)(x.astype(object), y.astype(object))
    return shifted.astype(np.uint64).astype(x.dtype)


def cast(x, to):
    names = {1: "float32", 3: "int8", 7: "int64", 9: "bool", 10: "float16", 11: "float64"}
    return x.astype(names.get(to, "bfloat16"))


ARITHMETIC = [
    # Each way of walking a broadcast, within a block and across blocks and tiles.
    Case("Add", (3, 17), (3, 17)),
    Case("Add", (), ()),
    Case("Add", (2, 1, 5), (3, 1)),
    Case("Add", (701, 25), (25,), dtypes=("float32", "int16")),
    Case("Add", (13, 1300), (1300,), dtypes=("float32", "float16")),
    Case("Sub", (3, 1, 7), (1, 4, 1)),
    Case("Sub", (13, 1), (13, 1300), dtypes=("float32", "uint8")),
    Case("Mul", (2, 3, 4, 5), (3, 1, 5)),
    Case("Mul", (5, 7, 500), (5, 1, 500), dtypes=("float32", "float64")),
    Case("Mul", (9,), 3.0),
    Case("Add", np.int64([INT64_MAX, INT64_MIN]), np.int64([1, -1])),
    Case("Div", (3, 17), uniform(17, low=1), oracle=divide),
    Case("Div", (3, 5), uniform(3, 1, high=-1), dtypes=FLOATS + SIGNED, oracle=divide),
    Case("Div", np.uint64([2**64 - 1, 5]), np.uint64([2, 2**63]), oracle=divide),
    special("Div", ROW, COLUMN),
    Case("Mod", (4, 9), given([[3], [-3], [7], [-1]]), dtypes=FLOATS + SIGNED, oracle=modulo),
    Case("Mod", (4, 9), given([[3], [2], [7], [1]]), fmod=1, oracle=modulo),
    Case("Mod", np.int64([INT64_MIN]), np.int64([-1]), oracle=lambda a, b: a * 0),
    special("Mod", ROW, COLUMN, oracle=modulo),
    Case("Pow", positive(3, 9), (9,), dtypes=FLOATS),
    Case("Pow", (3, 9), np.float32(2), dtypes=FLOATS),
    Case("Pow", (3, 9), 3),
    Case("Pow", positive(9), np.float32(0.5)),
    Case("Pow", given([0.0, 1.5, -2.0]), 0, dtypes=FLOATS),
    Case("Pow", [2, 1, -1, -1], [-1, -5, -3, -2], oracle=lambda a, b: np.int64([0, 1, -1, 1])),
    special("Pow", ROW, COLUMN),
    special("Pow", ROW, 0.5, oracle=lambda x, y: np.power(x, np.full_like(x, y))),
    Case("Max", (3, 9), (9,), (3, 1)),
    Case("Max", (5,)),
    Case("Min", (3, 9), (9,)),
    Case("Max", np.uint64([2**63, 1]), np.uint64([1, 2**64 - 1])),
    special("Max", ROW, COLUMN),
    special("Min", ROW, COLUMN),
    Case("Sum", (3, 9), (9,), (3, 1)),
    Case("Mean", (3, 9), (9,), (3, 1), oracle=lambda *xs: sum(xs) / 3),
    Case("Clip", (3, 17), 0.0, 1.0),
    Case("Clip", (17,), None, 1.0),
    Case("Clip", (17,), 1.0),
    Case("Clip", (17,)),
    Case("Clip", (17,), 2.0, 1.0),
    special("Clip", ROW, -1.0, 1.0),
    *(Case(op, (3, 17)) for op in ("Neg", "Abs", "Sign", "Floor", "Ceil", "Round")),
    *(special(op, ROW) for op in ("Abs", "Sign", "Floor", "Ceil", "Round", "Reciprocal", "Sqrt")),
    special("Round", given([0.5, 1.5, 2.5, -0.5, 8388607.5, 8388609.0, 3e30])),
    Case("Reciprocal", positive(3, 17)),
    Case("Sqrt", positive(3, 17)),
    Refusal("Add", (2, 3), (4,), message="broadcast"),
    Refusal("Add", (2,), [1, 2], code="invalid_type"),
    Refusal("Div", [1, 2], [1, 0], message="division by zero"),
    Refusal("Mod", np.uint8([1]), np.uint8([0]), message="division by zero"),
    Refusal("Pow", [0], [-1], message="division by zero"),
    Refusal("Div", [INT64_MIN], [-1], message="overflows"),
    Refusal("Div", np.int32([-(2**31)]), np.int32([-1]), message="overflows"),
    Refusal("Clip", (3,), (3,), message="scalar"),
]

ANYWHERE = ("Exp", "Sin", "Cos", "Atan", "Sinh", "Cosh", "Tanh", "Asinh")
FUNCTIONS = [
    *(Case(op, (3, 17)) for op in ANYWHERE),
    *(Case(op, uniform(17, low=-0.9, high=0.9)) for op in ("Tan", "Asin", "Acos", "Atanh")),
    Case("Acosh", uniform(17, low=1.1, high=9)),
    Case("Erf", (3, 17), oracle=erf),
    Case("Expm1", (3, 17), oracle=np.expm1),
    Case("Log", positive(3, 17)),
    Case("Log1p", uniform(17, low=-0.9), oracle=np.log1p),
    *(special(op, ROW) for op in ("Exp", "Log", "Tanh")),
    special("Erf", ROW, oracle=erf),
]

ACTIVATIONS = [
    Case("Relu", (3, 17)),
    Case("LeakyRelu", (3, 17), alpha=0.25),
    Case("PRelu", (2, 3, 5), (3, 1)),
    Case("Elu", (3, 17), alpha=0.5),
    Case("Celu", (3, 17), alpha=2.0),
    Case("Selu", (3, 17)),
    Case("Sigmoid", (3, 17)),
    Case("Swish", (3, 17), alpha=1.5, oracle=lambda x, alpha: x / (1 + np.exp(-alpha * x))),
    Case("HardSigmoid", (3, 17), alpha=0.5, beta=0.25),
    Case(
        "HardSwish", uniform(3, 17, low=-5, high=5), oracle=lambda x: x * (x / 6 + 0.5).clip(0, 1)
    ),
    Case("Softplus", uniform(3, 17, low=-20, high=20)),
    Case("Softsign", (3, 17)),
    Case("Mish", (3, 17)),
    Case("ThresholdedRelu", (3, 17), alpha=0.5),
    Case("Shrink", (3, 17), bias=1.0, lambd=1.5, dtypes=FLOATS + SIGNED),
    Case("Gelu", uniform(3, 17, low=-7, high=7), oracle=gelu),
    Case("Gelu", uniform(3, 17, low=-7, high=7), approximate="tanh", oracle=gelu),
    special("Relu", ROW),
    special("Sigmoid", ROW, oracle=lambda x: 1 / (1 + np.exp(-x))),
    special("Softplus", ROW, oracle=lambda x: np.logaddexp(0, x)),
    Case("PRelu", (3,), (2, 1), oracle=lambda x, slope: np.where(x < 0, slope * x, x)),
    Refusal("PRelu", (3,), (2,), message="broadcast"),
    Refusal("Gelu", (3,), approximate="fast", message="tanh"),
]

COMPARISONS = ("Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual")
LOGIC = [
    *(Case(op, (5, 19), (19,)) for op in COMPARISONS),
    *(special(op, ROW, COLUMN) for op in COMPARISONS),
    Case("Less", np.uint64([2**63, 1]), np.uint64([1, 2**63])),
    Case("Equal", [2**53 + 1], [2**53]),
    Case("IsNaN", ROW, dtypes=FLOATS),
    Case("IsInf", ROW, dtypes=FLOATS),
    Case("IsInf", ROW, detect_negative=0, dtypes=FLOATS),
    Case("Not", (3, 17)),
    Case("BitwiseNot", (3, 17)),
    *(Case(op, (3, 17), (17,)) for op in ("And", "Or", "Xor")),
    *(Case(op, (3, 17), (17,)) for op in ("BitwiseAnd", "BitwiseOr", "BitwiseXor")),
    *(
        Case("BitShift", (5, 1), given([0, 1, 7, 8, 63, 64, -1]), direction=way, oracle=shift)
        for way in ("LEFT", "RIGHT")
    ),
    Case("Where", truths(3, 70), (3, 70), (70,)),
    Case("Where", truths(3, 1), 1.0, (2, 1, 5)),
    Case("Where", [True, False], [INT64_MAX, 0], [0, INT64_MIN + 1]),
    *(
        Case("Cast", uniform(3, 35, low=0), to=to, oracle=cast, exact=True, gradient=False)
        for to in (1, 3, 7, 9, 10, TensorProto.BFLOAT16)
    ),
    Case("Cast", (3, 5), to=TensorProto.DOUBLE, oracle=cast),
    Case("Cast", [300, -129], to=TensorProto.INT8, oracle=cast),
    Case("CastLike", (3, 5), np.float64(0), returns="float64"),
    Case("CastLike", (3, 5), np.int32([1, 2]), dtypes=INTEGERS),
    Refusal("Cast", (3,), to=TensorProto.STRING, code="unsupported"),
    Refusal("Where", (3,), (3,), (3,), dtypes="float32", code="invalid_type", message="condition"),
]

CASES = ARITHMETIC + FUNCTIONS + ACTIVATIONS + LOGIC
