"""Matrix products and attention."""

import numpy as np

from tests.ops.case_spec import FLOATS, Case, Refusal, small, uniform


def lora(y, x, a, b, scale=1):
    return y + scale * (x @ a.T @ b.T)


def multi_dot(*operands):
    return np.linalg.multi_dot(operands)


def gemm(a, b, c=0, transA=0, transB=0):
    return (a.swapaxes(-1, -2) if transA and a.ndim > 1 else a) @ (b.T if transB else b) + c


def grouped_product(x, weights, ids, bias=None, transB=0):
    y = np.einsum("mk,msnk->msn" if transB else "mk,mskn->msn", x, weights[ids])
    return y if bias is None else y + bias[ids]


def as_bytes(dtype, *shape):
    info = np.iinfo(dtype)
    return uniform(*shape, low=info.min, high=info.max, dtype=dtype)


def integer_product(a, b, a_zero=None, b_zero=None):
    a, b = a.astype(np.int32), b.astype(np.int32)
    if a_zero is not None:
        a = a - (a_zero[:, None] if a_zero.ndim == 1 else a_zero)
    return a @ (b if b_zero is None else b - b_zero)


def attention(q, k, v, mask=None, past_key=None, past_value=None, lengths=None, **attrs):
    """For what onnx.reference lacks."""
    queries, keys = np.arange(q.shape[2])[:, None], np.arange(k.shape[2])
    group = q.shape[1] // max(1, k.shape[1])  # of the query heads that share a key head
    scores = q @ k.repeat(group, 1).swapaxes(2, 3) / np.sqrt(max(1, q.shape[3]))
    seen, distances = np.ones(scores.shape, bool), keys - queries
    if mask is not None and mask.dtype == bool:
        seen, mask = seen & mask, None
    elif mask is not None:  # the keys past its end are hidden
        hidden = np.full((*mask.shape[:-1], len(keys) - mask.shape[-1]), -np.inf)
        mask = np.concatenate([mask, hidden], -1)
    cap = attrs.get("softcap")
    steps = [
        lambda x: cap * np.tanh(x / cap) if cap else x,
        lambda x: x if mask is None else x + mask,
    ]
    stages = [scores]
    for step in steps[:: -1 if attrs.get("mask_before_softcap") else 1]:
        stages.append(step(stages[-1]))
    if lengths is not None:
        seen &= keys < lengths[:, None, None, None]
        distances = distances - (lengths[:, None, None, None] - len(queries))
    seen &= distances >= -attrs.get("left_window_size", np.inf)
    seen &= distances <= (0 if attrs.get("is_causal") else attrs.get("right_window_size", np.inf))
    weights = np.where(seen, np.exp(stages[-1]), 0)
    y = weights @ v.repeat(group, 1) / np.maximum(weights.sum(3, keepdims=True), 1e-300)
    return y, k, v, stages[attrs.get("qk_matmul_output_mode", 0)]


def attention_of_joined_heads(q, k, v, q_num_heads, kv_num_heads):
    def split(x, heads):
        return x.reshape(*x.shape[:2], heads, x.shape[2] // heads).swapaxes(1, 2)

    y = attention(split(q, q_num_heads), split(k, kv_num_heads), split(v, kv_num_heads))[0]
    return y.swapaxes(1, 2).reshape(*q.shape[:2], q_num_heads * y.shape[3])


WIDE = ("float32", "float64", "int32")

CHAINS = [
    [(2, 8), (8, 4)],
    [(2, 10), (10, 0), (0, 3)],
    [(0, 10), (10, 4), (4, 3)],
    [(2, 10), (10, 4), (4, 3)],
    [(3, 4), (4, 8), (8, 2)],
    [(8, 6), (6, 3), (3, 4), (4, 5)],
    [(4,), (4, 3)],
    [(4,), (4, 3), (3, 3)],
    [(4,), (4, 3), (3, 4), (4, 5)],
    [(3, 6), (6,)],
    [(2, 4), (4, 3), (3,)],
    [(2, 3), (3, 2), (2, 3), (3,)],
    [(4,), (4,)],
    [(6,), (6, 4), (4,)],
    [(3,), (3, 4), (4, 2), (2,)],
]

HEADS = (2, 2, 3, 4), (2, 2, 5, 4), (2, 2, 5, 3)
GROUPED = (2, 4, 3, 4), (2, 2, 5, 4), (2, 2, 5, 3)
PAST = (2, 2, 2, 4), (2, 2, 2, 3)
HIDES_A_ROW = np.array([[1, 0, 1, 1, 0], [0, 0, 0, 0, 0], [1, 1, 1, 0, 0]], bool)
LONG = small(1, 2, 200, 8), small(1, 2, 530, 8), small(1, 2, 530, 20)

CASES = [
    Case("MatMul", (7, 9), (9, 17)),
    Case("MatMul", (5,), (5,)),
    Case("MatMul", (5,), (2, 5, 3)),
    Case("MatMul", (2, 3, 5), (5,)),
    Case("MatMul", (2, 3, 4), (4, 5)),
    Case("MatMul", (3, 4), (2, 4, 5)),
    Case("MatMul", (2, 1, 3, 4), (3, 4, 2)),
    Case("MatMul", (3, 2, 1, 4), (2, 4, 1)),
    Case("MatMul", (3, 0), (2, 0, 4)),
    Case("MatMul", (0, 3, 2), (2, 4)),
    Case("MatMul", small(200, 1030), small(1030, 70), dtypes=WIDE, gradient=False),
    Refusal("MatMul", (2, 3), (4, 5), message="inner sizes 3 and 4 differ"),
    Refusal("MatMul", (), (4, 5), message="rank 0"),
    Refusal("MatMul", (2, 3, 4), (3, 4, 5)),
    Case("Gemm", (3, 4), (4, 5)),
    Case("Gemm", (4, 3), (4, 5), (5,), transA=1),
    Case("Gemm", (3, 4), (5, 4), (3, 1), transB=1, alpha=2.0, beta=3.0),
    Case("Gemm", (4, 3), (5, 4), (3, 5), transA=1, transB=1, alpha=0.5, beta=-0.25, dtypes=FLOATS),
    Case("Gemm", (3, 4), (4, 5), (), alpha=0.5, dtypes=("int32", "int64")),
    Case("Gemm", (19, 33), (35, 33), (35,), transB=1, dtypes=WIDE),
    Case("Gemm", small(900, 50), small(900, 60), (60,), transA=1, gradient=False),
    Case("Gemm", (4,), (4, 5), (5,), transA=1, oracle=gemm),
    Case("Gemm", (2, 3, 4), (5, 4), (3, 1), transB=1, oracle=gemm),
    Case("Gemm", (2, 1, 4, 3), (4, 5), transA=1, oracle=gemm),
    Refusal("Gemm", (3, 4), (2, 4, 5), message="they have 2 and 3"),
    Refusal("Gemm", (), (4, 5), message="they have 0 and 2"),
    Refusal("Gemm", (3, 4), (4, 5), (2, 3, 5), message="does not broadcast"),
    Refusal("Gemm", (3, 4), (4, 5), transB=1, message="inner sizes 4 and 5 differ"),
    *(
        Case("GroupedMatMul", (len(ids), 4), *rest, transB=flag, oracle=grouped_product)
        for ids in ([[2, 0]], [[1, 1], [0, 2], [2, 1]])
        for flag, rest in enumerate([((3, 4, 5), ids, (3, 5)), ((3, 5, 4), np.int32(ids))])
    ),
    Refusal("GroupedMatMul", (1, 4), (2, 4, 5), [[2]], message="out of range"),
    Refusal("GroupedMatMul", (1, 4), (2, 4, 5), [[0, 1, 2]], message="out of range"),
    Refusal("GroupedMatMul", (2, 4), (2, 4, 5), [[0]], message="group_indices has size 1"),
    Refusal("GroupedMatMul", (1, 3), (2, 4, 5), [[0]], message="inner sizes 3 and 4 differ"),
    Refusal("GroupedMatMul", (1, 4), (2, 4, 5), [[0]], (2, 1), message="bias has size 1"),
    Case("MatMulInteger", as_bytes("uint8", 2, 3, 4), as_bytes("int8", 4, 5)),
    Case(
        "MatMulInteger",
        as_bytes("uint8", 3, 4),
        as_bytes("uint8", 4, 2),
        np.uint8(12),
        np.uint8(200),
    ),
    Case(
        "MatMulInteger",
        as_bytes("int8", 3, 3),
        as_bytes("uint8", 3, 2),
        np.int8([-128, 0, 127]),
        np.uint8([1, 255]),
        oracle=integer_product,
    ),
    *(
        Case(
            "MatMulInteger",
            uniform(2, depth, low=251, high=255, dtype="uint8"),
            uniform(depth, 3, low=-128, high=-125, dtype="int8"),
            None,
            zero,
            oracle=integer_product,
        )
        for depth, zero in ((1999, None), (777, np.int8([127, 0, 126])), (20001, np.int8(127)))
    ),
    Refusal(
        "MatMulInteger",
        as_bytes("int8", 3, 4),
        as_bytes("int8", 4, 2),
        np.int8([1, 2]),
        message="a_zero_point",
    ),
    Refusal(
        "MatMulInteger",
        as_bytes("int8", 3, 4),
        as_bytes("int8", 4, 2),
        np.uint8(1),
        code="invalid_type",
    ),
    Case("Lora", (2, 3, 5), (2, 3, 4), (2, 4), (5, 2), scale=0.5, oracle=lora),
    Case("Lora", (5,), (4,), (3, 4), (5, 3), oracle=lora),
    Refusal("Lora", (1, 5), (3, 4), (2, 4), (5, 2), message="Y has"),
    Refusal("Lora", (3, 5), (3, 4), (4,), (5, 2), message="rank 1"),
    *(Case("MultiDot", *(small(*s) for s in shapes), oracle=multi_dot) for shapes in CHAINS),
    Refusal("MultiDot", (3, 2), message="not 1"),
    Refusal("MultiDot", (3, 2, 3), (3, 2), message="rank 3"),
    Refusal("MultiDot", (3, 2), (3, 2, 2), message="rank 3"),
    Refusal("MultiDot", (3, 2), (2,), (2, 2), message="rank 1"),
    Refusal("MultiDot", (), (3, 2), message="rank 0"),
    Refusal("MultiDot", (3, 2), (3, 2), message="inner sizes 2 and 3 differ"),
    Refusal("MultiDot", *[(1, 1)] * 129, message="128"),
    Refusal("MultiDot", *[np.ones((2, 2), np.int32)] * 2, code="invalid_type"),
    Refusal("MultiDot", (2, 2), np.ones((2, 2), np.float64), code="invalid_type"),
    Case("Attention", *HEADS, empty_oracle=attention),
    Case("Attention", *HEADS, (2, 1, 3, 5), scale=0.25, empty_oracle=False),
    Case("Attention", *HEADS, (3, 4), empty_oracle=False),
    Case("Attention", *HEADS, HIDES_A_ROW, oracle=attention),
    Case("Attention", *HEADS, is_causal=1, empty_oracle=attention),
    Case("Attention", *HEADS, left_window_size=1, right_window_size=2, oracle=attention),
    Case("Attention", *GROUPED, (4, 3, 5), is_causal=1, empty_oracle=False),
    Case(
        "Attention",
        (2, 3, 16),
        (2, 5, 8),
        (2, 5, 6),
        q_num_heads=4,
        kv_num_heads=2,
        empty_oracle=attention_of_joined_heads,
    ),
    Case("Attention", *HEADS, None, *PAST, is_causal=1, outputs=3),
    Case("Attention", *HEADS, None, None, None, [2, 5], is_causal=1, oracle=attention),
    Case(
        "Attention",
        *HEADS,
        (3, 5),
        softcap=1.5,
        is_causal=1,
        softmax_precision=11,
        oracle=attention,
    ),
    *(
        Case(
            "Attention",
            *GROUPED,
            (3, 7),
            *PAST,
            qk_matmul_output_mode=m,
            outputs=4,
            empty_oracle=False,
        )
        for m in (2, 3)
    ),
    *(
        Case(
            "Attention",
            *HEADS,
            (3, 5),
            softcap=1.5,
            qk_matmul_output_mode=mode,
            mask_before_softcap=order,
            outputs=4,
            oracle=attention,
            empty_oracle=False,
        )
        for mode in (1, 2)
        for order in (0, 1)
    ),
    Case("Attention", *HEADS, HIDES_A_ROW, softcap=1.5, mask_before_softcap=1, oracle=attention),
    Case("Attention", *LONG, dtypes="float32", gradient=False, empty_oracle=attention),
    Case(
        "Attention",
        *LONG,
        (1, 530),
        left_window_size=30,
        oracle=attention,
        dtypes="float32",
        gradient=False,
    ),
    Refusal("Attention", (2, 3, 8), (2, 5, 8), (2, 5, 8), message="q_num_heads"),
    Refusal("Attention", (2, 3, 3, 4), *HEADS[1:], message="evenly"),
    Refusal("Attention", (2, 2, 3, 5), *HEADS[1:], message="head sizes"),
    Refusal("Attention", *HEADS, (4, 5), message="attn_mask"),
    Refusal("Attention", *HEADS, None, PAST[0], message="together"),
]
