"""Einsum, Det, and the parts of transformer layers."""

import numpy as np

from tests.ops.case_spec import FLOATS, Case, Refusal, given, uniform


def einsum(equation, *shapes, **options):
    options.setdefault("dtypes", ("float32", "float64"))
    oracle = lambda *inputs, equation: np.asarray(np.einsum(equation, *inputs))  # noqa: E731
    return Case("Einsum", *shapes, equation=equation, oracle=oracle, **options)


def gelu_tanh(x):
    return x / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3)))


CASES = [
    einsum("bij, bjk -> bik", (2, 3, 4), (2, 4, 5), dtypes=None),
    einsum("bhqd,bhkd->bqhk", (2, 3, 4, 5), (2, 3, 6, 5)),
    # The gradient of the second sums over a batch that cannot be merged with the depth.
    einsum("bik,kj->bji", (5, 3, 4), (4, 6)),
    einsum("cBa", (2, 3, 4)),
    einsum("ij->", (3, 4)),
    einsum("...ii->...i", (2, 3, 3)),
    einsum("iji", (3, 2, 3)),
    einsum("i,i", (5,), (5,)),
    einsum("i,j->ji", (3,), (4,)),
    einsum("->", ()),
    einsum(",a", (), (3,)),
    einsum("...ij,...jk", (4, 1, 2, 3), (5, 3, 2)),
    einsum("i...,ij->j...i", (1, 2, 3), (4, 5)),
    einsum("ab,cd,bc,de,ax->ea", (2, 3), (4, 5), (3, 4), (5, 6), (2, 7)),
    Refusal("Einsum", (2, 3), (4, 5), equation="ij,jk", message="sizes 3 and 4"),
    Refusal("Einsum", (1, 3), equation="ii", message="sizes 1 and 3"),
    Refusal("Einsum", (2, 3), equation="ijk", message="has rank 2"),
    Refusal("Einsum", (2, 3), equation="ij,jk", message="1 terms"),
    Refusal("Einsum", (2, 3), equation="ij->ii", message="repeats"),
    Refusal("Einsum", (2, 3), equation="ij->k", message="no input has"),
    Refusal("Einsum", (2, 3), equation="i..j", message="only letters"),
    Case("Det", (1, 1)),
    Case("Det", (2, 3, 5, 5)),
    Case("Det", given([[[1, 2, 3], [2, 4, 6], [1, 0, 1]], [[0, 1, 2], [0, 3, 1], [0, 1, 1]]])),
    Refusal("Det", (2, 3), message="2 by 3"),
    Refusal("Det", (3,), message="rank 1"),
    Case("RotaryEmbedding", (2, 3, 4, 6), (9, 3), (9, 3), [[0, 8, 2, 2], [5, 6, 7, 8]]),
    Case("RotaryEmbedding", (2, 3, 4, 6), (2, 4, 3), (2, 4, 3), interleaved=1),
    Case("RotaryEmbedding", (2, 4, 14), (2, 4, 2), (2, 4, 2), num_heads=2, rotary_embedding_dim=4),
    Refusal("RotaryEmbedding", (2, 4, 6), (2, 4, 3), (2, 4, 3), message="num_heads"),
    Refusal("RotaryEmbedding", (1, 1, 1, 5), (1, 1, 2), (1, 1, 2), message="in pairs"),
    Refusal("RotaryEmbedding", (1, 1, 1, 4), (3, 2), (3, 2), [[3]], message="out of range"),
    Case(
        "SwiGLU",
        *[(3, 7), (3, 7)],
        alpha=1.5,
        oracle=lambda a, b, alpha: a / (1 + np.exp(-alpha * a)) * b,
    ),
    Case("GeGLU", (3, 7), (3, 7), approximate="tanh", oracle=lambda a, b, **_: gelu_tanh(a) * b),
    Refusal("GeGLU", (3, 7), (3, 1), message="B has size 1"),
    *[
        Case(
            "BitCast",
            uniform(3, 5, low=1),
            to=number,
            dtypes=dtypes,
            exact=True,
            gradient=False,
            oracle=lambda x, to, dtype=dtype: x.view(dtype),
        )
        for number, dtype, dtypes in [
            (6, "int32", ("float32", "uint32")),
            (11, "float64", ("int64",)),
            (4, "uint16", FLOATS[2:]),
        ]
    ],
    Case("BitCast", np.uint8([0, 1, 2]), to=9, oracle=lambda x, to: x != 0),
    Refusal("BitCast", (3,), to=7, code="invalid_type", message="differ in width"),
    Case("OptionalHasElement", (2,), gradient=False, oracle=lambda x: np.array(True)),
    Case("OptionalHasElement", None, oracle=lambda x: np.array(False)),
    Case("OptionalGetElement", (2, 3), oracle=lambda x: x),
]
