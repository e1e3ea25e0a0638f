"""ONNX Runtime's attention ops, and those that encode positions."""

import numpy as np

from tests.ops.case_spec import Case, Refusal, given, small
from tests.ops.cases.contrib_quantized import MS, weights
from tests.ops.cases.quantize import f32, i8, octets, u8

i32 = np.int32
ATTENTION, MULTI_HEAD = MS + "Attention", MS + "MultiHeadAttention"
GROUP_QUERY, ROTARY = MS + "GroupQueryAttention", MS + "RotaryEmbedding"

# ---- Attention and QAttention: 2 samples of 3 tokens, and 2 heads of width 4 ----

PROJECTION = [(2, 3, 5), small(5, 24), small(24)]
PAST = (2, 2, 2, 2, 4)
FLAGS = i32([[1, 1, 0], [0, 1, 1]])
QUANTIZED = [octets(2, 3, 5), weights(5, 24), small(24), given(0.01)]

PROJECTING = [
    *(
        Case(ATTENTION, *PROJECTION, mask, num_heads=2)
        for mask in [
            None,
            i32([3, 1]),
            i32([3, 2, 1, 0]),
            i32([2, 3, 0, 3, 6, 0, 3, 6]),
            FLAGS,
            i32([[1], [1]]),
            i32([[1]]),
            np.stack([FLAGS, FLAGS[::-1], FLAGS], 1),
        ]
    ),
    Case(ATTENTION, *PROJECTION, FLAGS, None, (1, 2, 3, 3), num_heads=2, mask_filter_value=-2.0),
    Case(ATTENTION, *PROJECTION, num_heads=2, qkv_hidden_sizes=[6, 6, 12], scale=0.3),
    Case(
        ATTENTION, *PROJECTION, FLAGS[::-1].copy() | i32([1, 0, 0]), num_heads=2, unidirectional=1
    ),
    Case(ATTENTION, *PROJECTION, i32([5, 4]), PAST, num_heads=2, unidirectional=1, outputs=2),
    Refusal(ATTENTION, *PROJECTION, i32([3, -1]), num_heads=2, message="mask_index holds -1"),
    Refusal(ATTENTION, *PROJECTION, i32([4, 3]), num_heads=2, message="mask_index holds 4"),
    Refusal(ATTENTION, *PROJECTION, i32([3, 3, 3]), num_heads=2, message="3 lengths"),
    Refusal(ATTENTION, *PROJECTION, np.ones((5, 1), i32), num_heads=2, message="has size 5"),
    Refusal(ATTENTION, *PROJECTION, num_heads=3, message="between 3 heads"),
    Refusal(ATTENTION, *PROJECTION, num_heads=2, qkv_hidden_sizes=[8, 8, 4], message="take 20"),
    Refusal(ATTENTION, *PROJECTION, num_heads=2, do_rotary=1, code="unsupported"),
    Refusal(ATTENTION, *PROJECTION, np.ones((2, 1, 4, 4), i32), num_heads=2, code="unsupported"),
    Case(MS + "QAttention", *QUANTIZED, given(0.01), num_heads=2),
    Case(
        MS + "QAttention",
        *[*QUANTIZED, given(np.linspace(0.005, 0.01, 24)), i32([5, 3]), u8(60)],
        *[i8(np.arange(24) % 3), PAST],
        num_heads=2,
        unidirectional=1,
        outputs=2,
    ),
    Refusal(
        MS + "QAttention",
        *[*QUANTIZED, f32(1)],
        num_heads=2,
        past_present_share_buffer=1,
        code="unsupported",
    ),
]

# ---- MultiHeadAttention ----


def unpacked_attention(packed, keys_and_values=None, num_heads=None):
    """ONNX Runtime takes packed operands only on a GPU."""
    if keys_and_values is None:
        q, k, v = np.moveaxis(packed, 3, 0)
    else:
        k, v = np.moveaxis(keys_and_values, 3, 0)
        q = packed.reshape(*packed.shape[:2], *k.shape[2:])
    powers = np.exp(np.einsum("bqhw,bkhw->bhqk", q, k) / np.sqrt(q.shape[-1]))
    y = np.einsum("bhqk,bkhw->bqhw", powers / powers.sum(-1, keepdims=True), v)
    return y.reshape(*y.shape[:2], y.shape[2] * y.shape[3])


SELF, CROSS = [(2, 3, 8)] * 3, [(2, 2, 8), (2, 3, 8), (2, 3, 6)]
PASTS = [(2, 2, 5, 4)] * 2
PACKED = {"num_heads": 2, "oracle": unpacked_attention, "empty_oracle": False}

MULTI_HEADED = [
    Case(MULTI_HEAD, *SELF, num_heads=2),
    Case(MULTI_HEAD, *CROSS, small(22), i32([3, 1]), num_heads=2, scale=0.3),
    Case(MULTI_HEAD, *CROSS, None, FLAGS, (2, 1, 2, 3), num_heads=2, outputs=3),
    Case(MULTI_HEAD, (2, 3, 8), *PASTS, small(24), num_heads=2),
    Case(MULTI_HEAD, *SELF, None, None, None, *PASTS, num_heads=2, unidirectional=1, outputs=3),
    Case(
        MULTI_HEAD,
        *[*[(2, 1, 8)] * 3, small(24), i32([[0, 1, 1, 1, 1, 1], [1] * 6]), (1, 2, 1, 6), *PASTS],
        num_heads=2,
        unidirectional=1,
        outputs=3,
    ),
    Case(
        MULTI_HEAD,
        *SELF,
        None,
        FLAGS,
        (1, 2, 3, 3),
        num_heads=2,
        outputs=4,
        dtypes="float32",
        returns=(None, None, None, "float32"),
    ),
    Case(MULTI_HEAD, *CROSS, num_heads=2, unidirectional=1),
    Case(MULTI_HEAD, (2, 5, 8), *SELF[1:], num_heads=2, unidirectional=1),
    Case(
        MULTI_HEAD,
        *[(2, 2, 8), *SELF[1:], None, i32([8, 7]), (1, 2, 2, 8), *PASTS],
        num_heads=2,
        unidirectional=1,
        outputs=3,
    ),
    Case(MULTI_HEAD, (2, 3, 2, 3, 4), **PACKED),
    Case(MULTI_HEAD, (2, 3, 8), (2, 5, 2, 2, 4), **PACKED),
    Refusal(MULTI_HEAD, *CROSS, small(24), num_heads=2, message="bias has size 24"),
    Refusal(MULTI_HEAD, *SELF, None, None, (2, 2, 3, 2), num_heads=2, message="attention_bias"),
    Refusal(MULTI_HEAD, *SELF, None, None, None, PASTS[0], num_heads=2, message="together"),
    Refusal(MULTI_HEAD, *SELF, None, None, None, *PASTS, i32([2]), num_heads=2, code="unsupported"),
]

# ---- GroupQueryAttention: 4 heads of queries and 2 of keys, of width 32 ----


def step(kind, tokens, past, lengths, total, packed=False, pairs=None, others=(), **attrs):
    """`lengths` are the samples' after the step. `others` are the inputs after sin_cache."""
    batch = len(lengths)
    operands = [small(batch, tokens, 32 * heads) for heads in ([8] if packed else [4, 2, 2])]
    pasts = [None if past is None else small(batch, 2, past, 32)] * 2
    angles = [pairs and small(12, pairs)] * 2
    inputs = [*operands, *[None] * 2 * packed, *pasts, i32(lengths) - 1, i32(total)]
    inputs += [*angles, *others] if pairs or others else []
    attrs = {"num_heads": 4, "kv_num_heads": 2, "do_rotary": int(bool(pairs))} | attrs
    return kind(GROUP_QUERY, *inputs, outputs=3, **attrs)


def query_seqlens(*counts):
    return [*[None] * 7, i32(counts)]


GROUPED = [
    # Prompts.
    step(Case, 3, None, [3, 1], 3),
    step(Case, 5, 0, [5, 5], 5, packed=True, pairs=16, local_window_size=2, scale=0.3),
    step(Case, 3, 7, [2, 3], 3, pairs=8, others=[[[4, 0, 0], [1, 1, 1]]], rotary_interleaved=1),
    step(Case, 3, None, [3, 2], 3, causal=0, softcap=0.5),
    step(Case, 3, None, [3], 3, smooth_softmax=1),
    # Single tokens.
    step(Case, 1, 5, [6, 3], 6, packed=True, pairs=16),
    step(Case, 1, 9, [1, 7, 4], 7, local_window_size=3, softcap=0.5),
    step(Case, 1, 3, [4, 2], 4, pairs=16, others=[[[9], [0]], (2, 4, 1, 4)]),
    step(Case, 1, 3, [4, 2], 4, pairs=16, others=[[[9, 3, 1], [0, 5, 7]]]),
    # With this many heads, those of a group become the queries of one attention.
    step(Case, 1, 3, [4, 2, 1, 3], 4, others=[None, (4, 4, 1, 4)]),
    step(Case, 1, 3, [4, 2, 1, 3], 4, others=[None, None, (4,)]),
    # Several tokens after a past.
    step(Case, 3, 4, [7], 7, pairs=16),
    step(Case, 3, 9, [5], 8, packed=True, pairs=8),
    step(Case, 3, 4, [6], 7, local_window_size=3),
    step(Case, 2, 4, [5], 6, pairs=16, others=[[[7, 2]], (1, 1, 2, 6)]),
    step(Case, 2, 4, [5], 6, causal=0),
    step(Case, 2, 8, [6, 2], 7, pairs=16, others=query_seqlens(2, 2)),
    step(Refusal, 1, 5, [7], 6, message="seqlens_k holds 6"),
    step(Refusal, 1, 5, [0], 6, message="seqlens_k holds -1"),
    step(Refusal, 3, 5, [2], 8, message="seqlens_k holds 1"),
    step(Refusal, 1, 3, [5], 5, message="total_sequence_length is 5"),
    step(Refusal, 3, 3, [2], 2, message="total_sequence_length is 2"),
    step(Refusal, 2, 4, [6], 6, others=query_seqlens(1), message="query_seqlens holds 5"),
    step(Refusal, 1, 3, [4], 4, pairs=16, others=[[[-1]]], message="position_ids holds -1"),
    step(Refusal, 1, 12, [13], 13, pairs=16, message="out of range"),
    step(Refusal, 1, 3, [4], 4, pairs=24, message="cannot be rotated"),
    step(Refusal, 1, 3, [4], 4, do_rotary=1, message="needs cos_cache"),
    step(Refusal, 1, 3, [4], 4, kv_num_heads=3, message="evenly"),
    step(Refusal, 1, 3, [4], 4, local_window_size=0, message="local_window_size"),
    step(Refusal, 1, 3, [4], 4, k_quant_type="PER_TENSOR", code="unsupported"),
    step(Refusal, 1, 3, [4], 4, sliding_window_cache=1, local_window_size=4, message="cannot hold"),
    step(Refusal, 1, 3, [4], 4, qk_output=1, code="unsupported"),
    step(Refusal, 1, 3, [4], 4, others=[*[None] * 5, (32,)], message="together"),
    step(Refusal, 2, 3, [5], 5, pairs=16, others=[[[1]]], message="position_ids has size 1"),
    Refusal(
        GROUP_QUERY,
        *[(1, 2, 32), *[(1, 0, 16)] * 2, *[(1, 1, 5, 16)] * 2, i32([4]), i32(5)],
        num_heads=2,
        kv_num_heads=1,
        code="unsupported",
    ),
]

# ---- Positions ----


def relative_bias(table, queries, keys, max_distance, is_bidirectional=0):
    """T5's formula, since ONNX Runtime has a kernel only for GPUs."""
    ahead, buckets = np.arange(keys) - np.arange(queries)[:, None], len(table)
    if is_bidirectional:
        buckets //= 2
    distance = abs(ahead) if is_bidirectional else np.maximum(-ahead, 0)
    exact = buckets // 2
    far = np.log(np.maximum(distance, 1) / exact) / np.log(max_distance / exact) * (buckets - exact)
    ids = np.where(distance < exact, distance, np.minimum(exact + far.astype(int), buckets - 1))
    return table.reshape(table.shape[::-1])[None, :, ids + is_bidirectional * buckets * (ahead > 0)]


ANGLES, IDS = [(9, 4)] * 2, [[0, 8, 2], [5, 6, 7]]
POSITIONS = [
    Case(ROTARY, (2, 3, 16), IDS, *ANGLES),
    Case(ROTARY, (2, 5, 3, 8), [4], *ANGLES, interleaved=1),
    Case(ROTARY, (2, 3, 24), [6], *ANGLES, num_heads=2, rotary_embedding_dim=8),
    Case(ROTARY, (2, 3, 16), IDS, *ANGLES, num_heads=2, rotary_embedding_dim=4),
    Case(ROTARY, (2, 5, 3, 8), [4], *ANGLES, num_heads=5, rotary_embedding_dim=6),
    Refusal(ROTARY, (2, 3, 16), [7], *ANGLES, message="position_ids holds 7"),
    Refusal(ROTARY, (1, 2, 16), [[0, -1]], *ANGLES, message="position_ids holds -1"),
    Refusal(ROTARY, (2, 3, 16), IDS, *ANGLES, scale=2.0, code="unsupported"),
    Refusal(ROTARY, (2, 3, 16), IDS, *ANGLES, is_packed_batching=1, code="unsupported"),
    *(
        Case(
            MS + "RelativePositionBias",
            *[(12, 2), 20, 19],
            max_distance=17,
            is_bidirectional=both_ways,
            oracle=relative_bias,
        )
        for both_ways in (0, 1)
    ),
]

THREE_IDS = np.arange(18).reshape(3, 2, 3) * 5 % 7


def multimodal(kind, shape, sections, ids=THREE_IDS, **attrs):
    return kind(MS + "MRotaryEmbedding", shape, ids, *[(7, 8)] * 2, mrope_section=sections, **attrs)


MULTIMODAL = [
    multimodal(Case, (2, 3, 32), [2, 3, 3], num_heads=2),
    multimodal(Case, (2, 2, 3, 16), [5, 0, 3], interleaved=1),
    multimodal(Case, (2, 3, 16), [5, 2, 1], num_heads=1, mrope_layout=1),
    multimodal(Case, (2, 1, 3, 16), [1, 4, 3], mrope_layout=1),
    multimodal(Case, (2, 3, 40), [3, 3, 2], num_heads=2, rotary_embedding_dim=16, scale=0.5),
    multimodal(Refusal, (2, 3, 16), [3, 3, 2], message="needs num_heads"),
    multimodal(Refusal, (2, 1, 3, 16), [8], message="three sizes"),
    multimodal(Refusal, (2, 1, 3, 16), [3, 3, 1], message="has 7 pairs"),
    multimodal(Refusal, (2, 1, 3, 16), [3, 3, 2], THREE_IDS - 1, message="position_ids holds -1"),
    multimodal(Refusal, (2, 1, 3, 16), [3, 3, 2], is_packed_batching=1, code="unsupported"),
]

CASES = PROJECTING + MULTI_HEADED + GROUPED + POSITIONS + MULTIMODAL
