"""ONNX Runtime's norms, activations, gates and fused products. An op that it runs only on a GPU
has an oracle of its own."""

import math

import numpy as np

from tests.ops.case_spec import Case, Refusal, small, uniform
from tests.ops.cases.contrib_quantized import MS, signed, unsigned

i32, f32 = np.int32, np.float32
WIDE = ("float32", "float64")
ALL_OUTPUTS = {"outputs": 4, "returns": (None, "float32", "float32", None), "seeded": 1}


def gelu(x):
    return x / 2 * (1 + np.vectorize(math.erf, otypes=[float])(x / math.sqrt(2)))


def split_gelu(x, bias):
    left, right = np.split(x + bias, 2, -1)
    return left * gelu(right)


def matmul_fast_gelu(x, w, bias):
    y = x @ w + bias
    return y / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (y + 0.044715 * y**3)))


def bias_softmax(x, bias, axis, is_inner_broadcast):
    """The cases' biases have the axes that NumPy broadcasts in the way that the flag says."""
    powers = np.exp(x + bias)
    return powers / powers.sum(tuple(range(axis, x.ndim)), keepdims=True)


def group_norm(x, gamma, beta, groups, activation, channels_last=1, epsilon=1e-5):
    x = x if channels_last else np.moveaxis(x, 1, -1)
    grouped = x.reshape(len(x), math.prod(x.shape[1:-1]), groups, x.shape[-1] // groups)
    centered = grouped - grouped.mean((1, 3), keepdims=True)
    y = centered / np.sqrt(grouped.var((1, 3), keepdims=True) + epsilon)
    y = y.reshape(x.shape) * gamma + beta
    y = y / (1 + np.exp(-y)) if activation else y
    return y if channels_last else np.moveaxis(y, -1, 1)


def skip_group_norm(x, gamma, beta, skip, bias=0, **attrs):
    total = x + bias + (skip[:, None, None] if skip.ndim == 2 else skip)
    return group_norm(total, gamma, beta, **attrs), total


def channels_last_conv(x, w, bias, strides):
    windows = np.lib.stride_tricks.sliding_window_view(x, w.shape[1:3], (1, 2))
    return np.einsum("nyxcij,mijc->nyxm", windows[:, :: strides[0], :: strides[1]], w) + bias


NORMS = [
    Case("SimplifiedLayerNormalization", (2, 3, 8), (8,)),
    Case(
        "SimplifiedLayerNormalization",
        *[(2, 3, 4), (3, 4)],
        axis=1,
        epsilon=0.1,
        outputs=2,
        returns=(None, "float32"),
        seeded=1,
    ),
    *(
        case
        for op, vectors in [
            (MS + "SkipLayerNormalization", [(8,)] * 3),
            (MS + "SkipSimplifiedLayerNormalization", [(8,)] * 2),
        ]
        for case in [
            Case(op, (2, 3, 8), (2, 3, 8), *vectors, **ALL_OUTPUTS, dtypes=WIDE),
            # The statistics are float32, but of a sum that may have been rounded.
            Case(op, (2, 3, 8), (2, 3, 8), (8,), **ALL_OUTPUTS, dtypes="float16", tolerance=20),
            Case(op, (2, 3, 8), (1, 3, 8), (8,), epsilon=0.1),
            Case(op, (2, 3, 8), (3, 8), *vectors[:2]),
            Case(op, (3, 8), (3, 8), (8,)),
            Refusal(op, (2, 3, 8), (2, 1, 8), (8,), message="skip has size 1"),
            Refusal(op, (2, 3, 8), (2, 3, 8), (1,), message="gamma has size 1"),
        ]
    ),
    Case(MS + "GroupNorm", (2, 3, 5, 6), (6,), (6,), groups=2, activation=1, oracle=group_norm),
    Case(
        MS + "GroupNorm",
        *[(2, 6, 3, 5), (6,), (6,)],
        groups=3,
        activation=0,
        channels_last=0,
        oracle=group_norm,
    ),
    *(
        Case(
            MS + "SkipGroupNorm",
            *[(2, 3, 5, 6), (6,), (6,), *rest],
            groups=2,
            activation=1,
            outputs=2,
            oracle=skip_group_norm,
        )
        for rest in [[(2, 3, 5, 6), (6,)], [(2, 6)]]
    ),
]

IDS, SEGMENTS = i32([[4, 0, 6], [1, 1, 2]]), i32([[0, 0, 1], [1, 0, 1]])
MASK = i32([[1, 1, 0], [1, 0, 1]])
TABLES, AFFINE = [(7, 8), (5, 8)], [(8,), (8,)]


def quantized_embedding(kind, has_segments):
    weights = [kind(7, 8), kind(5, 8), kind(2, 8) if has_segments else [None] * 3, kind(8), kind(8)]
    tables, scales, zero_points = zip(*weights, strict=True)
    inputs = [IDS, SEGMENTS if has_segments else None, *tables, MASK, *scales, *zero_points]
    return Case(MS + "QEmbedLayerNormalization", *inputs, outputs=2, epsilon=1e-3)


EMBED = MS + "EmbedLayerNormalization"
EMBEDDINGS = [
    Case(EMBED, IDS, SEGMENTS, *TABLES, (2, 8), *AFFINE, MASK, outputs=3, epsilon=0.1),
    Case(EMBED, IDS, None, *TABLES, None, *AFFINE, outputs=2),
    Case(EMBED, IDS, None, *TABLES, None, *AFFINE, None, i32([[4, 2, 3]]), mask_index_type=0),
    Case(EMBED, IDS, None, *TABLES, None, *AFFINE, MASK, SEGMENTS + 2, outputs=2),
    Refusal(EMBED, -IDS, None, *TABLES, None, *AFFINE, message="input_ids holds -4"),
    Refusal(EMBED, IDS, None, (7, 8), (2, 8), None, *AFFINE, message="only 2 positions"),
    Refusal(EMBED, IDS, SEGMENTS, *TABLES, None, *AFFINE, message="given together"),
    quantized_embedding(unsigned, has_segments=True),
    quantized_embedding(signed, has_segments=False),
]

ACTIVATIONS = [
    Case(MS + "Gelu", (3, 7)),
    Case(MS + "BiasGelu", (2, 3, 7), (7,)),
    Case(MS + "FastGelu", (3, 7)),
    Case(MS + "FastGelu", (2, 3, 7), (7,)),
    Refusal(MS + "FastGelu", (3, 7), (3,), message="bias has size 3"),
    Case(MS + "QuickGelu", (3, 7)),
    Case(MS + "QuickGelu", (3, 7), alpha=1.0),
    Case(MS + "BiasSplitGelu", (2, 3, 8), (8,), oracle=split_gelu),
    Refusal(MS + "BiasSplitGelu", (2, 3, 7), (7,), message="cannot be halved"),
    Case(MS + "BiasAdd", (2, 3, 7), (7,), (2, 3, 7), oracle=lambda x, bias, skip: x + bias + skip),
    *(
        Case(
            MS + "BiasSoftmax",
            *[(2, 3, 4, 5), bias],
            axis=axis,
            is_inner_broadcast=inner,
            oracle=bias_softmax,
            empty_oracle=False,
        )
        for bias, axis, inner in [((2, 1, 1, 5), 3, 1), ((3, 4, 5), 2, 0)]
    ),
]

IMAGE, FILTER = small(2, 4, 5, 6), small(3, 4, 2, 3)
FUSED = [
    Case(MS + "FusedMatMul", (2, 3, 4), (4, 5), alpha=0.5),
    Case(MS + "FusedMatMul", (2, 4, 3), (2, 5, 4), transA=1, transB=1),
    Case(MS + "FusedMatMul", (3, 2, 6, 4), (5, 2, 6, 4), transBatchA=1, transBatchB=1, transB=1),
    Case(MS + "FusedMatMul", (4, 2, 3), (2, 4, 5), transBatchA=1, transA=1),
    Case(MS + "FusedMatMul", (4,), (5, 4), transA=1, transB=1),
    Refusal(MS + "FusedMatMul", (3, 4), (4, 5), transBatchA=1, message="rank 3"),
    Case(MS + "TransposeMatMul", (4, 3), (4, 5), transA=1, alpha=2.0),
    Case(MS + "GemmFastGelu", (2, 3, 4), (4, 5), (5,), oracle=matmul_fast_gelu),
    Case(MS + "FusedGemm", (4, 3), (5, 4), (5,), transA=1, transB=1, beta=0.5, activation="Relu"),
    *(
        Case(MS + "FusedGemm", small(3, 4), (4, 5), activation=name, **attrs)
        for name, attrs in {
            "Tanh": {"alpha": 0.5},
            "Softplus": {},
            "LeakyRelu": {"activation_alpha": 0.2},
            "HardSigmoid": {"activation_alpha": 0.3, "activation_beta": 0.4},
            "Selu": {"activation_alpha": 1.5, "activation_gamma": 1.1},
        }.items()
    ),
    Refusal(MS + "FusedGemm", (3, 4), (4, 5), activation="ScaledTanh", code="unsupported"),
    Case(MS + "FusedConv", IMAGE, FILTER, (3,), (2, 3, 4, 4), activation="Relu"),
    Case(MS + "FusedConv", IMAGE, small(6, 2, 3, 3), group=2, pads=[1, 0, 1, 2], strides=[2, 1]),
    *(
        Case(MS + "FusedConv", IMAGE, FILTER, activation=name, **attrs)
        for name, attrs in {
            "Sigmoid": {"dilations": [2, 1]},
            "LeakyRelu": {"activation_params": [0.2]},
            "HardSigmoid": {"activation_params": [0.3, 0.4]},
            "Clip": {"activation_params": [0.0, 1.5]},
        }.items()
    ),
    Refusal(MS + "FusedConv", IMAGE, FILTER, activation="Clip", message="takes 2"),
    Refusal(MS + "FusedConv", IMAGE, FILTER, activation="Exp", code="unsupported"),
    Refusal(MS + "FusedConv", IMAGE, FILTER, winograd=1, code="unsupported", message="winograd"),
    Case(
        MS + "NhwcConv",
        *[uniform(2, 5, 6, 4), small(3, 2, 3, 4), (3,)],
        strides=[1, 2],
        oracle=channels_last_conv,
        empty_oracle=False,
    ),
]

STATEFUL = [
    Case(MS + "CausalConvWithState", (2, 4, 5), (4, 1, 3), outputs=2),
    Case(
        MS + "CausalConvWithState",
        (2, 3, 1),
        (3, 1, 3),
        (3,),
        (2, 3, 4),
        outputs=2,
        activation="silu",
        dilation=2,
    ),
    Refusal(MS + "CausalConvWithState", (2, 4, 5), (4, 1, 3), state_window=2, code="unsupported"),
    Refusal(MS + "CausalConvWithState", (2, 4, 5, 5), (4, 1, 3, 3), ndim=2, code="unsupported"),
    Case(
        MS + "LinearAttention",
        *[small(2, 3, 8)] * 3,
        small(2, 2, 4, 4),
        uniform(2, 3, 2, high=0),
        small(2, 3, 2),
        outputs=2,
        q_num_heads=2,
        kv_num_heads=2,
    ),
    Case(
        MS + "LinearAttention",
        small(2, 3, 8),
        small(2, 3, 4),
        small(2, 3, 6),
        outputs=2,
        q_num_heads=4,
        kv_num_heads=2,
        update_rule="linear",
        scale=0.3,
    ),
    # Fewer heads of queries or of keys than of values.
    *(
        Case(
            MS + "LinearAttention",
            *[small(2, 3, 5 * queries), small(2, 3, 5 * keys), small(2, 3, 4), small(2, 4, 5, 1)],
            *[uniform(2, 3, 4, high=0), small(2, 3, 4)],
            outputs=2,
            q_num_heads=queries,
            kv_num_heads=4,
        )
        for queries, keys in [(2, 2), (2, 4), (8, 2)]
    ),
    Refusal(
        MS + "LinearAttention", *[(2, 3, 6)] * 3, q_num_heads=2, kv_num_heads=3, message="evenly"
    ),
]

GATE, GATED_NORM, GATED_ADD = MS + "LinearAttentionGate", MS + "GatedRMSNorm", MS + "GatedAdd"
GATES = [
    Case(GATE, (2, 3, 4), (4,), (4,), (2, 3, 4), outputs=2),
    Case(GATE, (3, 4), f32([-100, 0, 1, 100]), f32([-1, -2, -0.5, -0.01])),
    Refusal(GATE, (2, 3, 4), (4,), (4,), outputs=2, message="needs the input b"),
    Refusal(GATE, (2, 3, 4), (4,), (1,), message="decay_scale has size 1"),
    Case(GATED_NORM, (2, 3, 12), (4,), (2, 3, 12)),
    Case(GATED_NORM, (3, 8), (8,), (3, 8), activation="sigmoid", epsilon=0.1),
    Case(GATED_NORM, (3, 8), (4,), (3, 8), activation="swish"),
    Refusal(GATED_NORM, (3, 8), (3,), (3, 8), message="heads of 3"),
    Refusal(GATED_NORM, (3, 8), (4,), (3, 1), message="gate has size 1"),
    Case(GATED_ADD, (2, 3, 5), (2, 3, 5), (2, 3, 1)),
    Refusal(GATED_ADD, (2, 3, 5), (2, 3, 5), (1, 3, 1), message="gate has size 1"),
    Refusal(GATED_ADD, (3, 5), (3, 5), (3, 4), (4, 1), code="unsupported", message="gate_weight"),
]

CASES = NORMS + EMBEDDINGS + ACTIVATIONS + FUSED + STATEFUL + GATES
