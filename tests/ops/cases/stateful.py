"""The layers of linear transformers."""

import numpy as np

from tests.ops.case_spec import HALVES, Case, Refusal, small, uniform


def causal_conv(x, weight, bias=None, past=None, activation="none", dilation=1):
    length, taps = x.shape[2], weight.shape[2]
    past = np.zeros((*x.shape[:2], (taps - 1) * dilation)) if past is None else past
    padded = np.concatenate([past, x], 2)
    y = sum(weight[..., j] * padded[..., j * dilation :][..., :length] for j in range(taps))
    y = y if bias is None else y + bias[:, None]
    return y if activation == "none" else y / (1 + np.exp(-y)), padded[..., length:]


def linear_attention(q, k, v, past=None, decay=None, beta=None, *, scale=0, **attrs):
    query_heads, key_heads = attrs["q_num_heads"], attrs["kv_num_heads"]
    heads = attrs.get("v_num_heads", key_heads)
    output_heads = max(heads, query_heads)

    def split(x, count):
        return x.reshape(*x.shape[:2], count, x.shape[2] // count)

    q = split(q, query_heads).repeat(output_heads // query_heads, 2)
    k, v = split(k, key_heads).repeat(heads // key_heads, 2), split(v, heads)
    states = np.zeros((*k.shape, v.shape[3]))
    state = np.zeros((len(k), *states.shape[2:])) if past is None else past
    for t in range(k.shape[1]):
        update = v[:, t]
        if decay is not None:
            state = state * np.exp(split(decay, heads)[:, t, :, :, None])
        if beta is not None:
            update = beta[:, t, :, None] * (update - np.einsum("bhk,bhkv->bhv", k[:, t], state))
        states[:, t] = state = state + np.einsum("bhk,bhv->bhkv", k[:, t], update)
    y = np.einsum("bthk,bthkv->bthv", q, states.repeat(output_heads // heads, 2))
    y = y.reshape(*y.shape[:2], output_heads * v.shape[3]) * (scale or k.shape[3] ** -0.5)
    return y, state, states


def decays(width):
    return uniform(2, 3, width, low=-1, high=0)


def rates(width):
    return uniform(2, 3, width, low=0, high=1)


def Conv(*inputs, row=Case, **options):
    return row("CausalConvWithState", *inputs, oracle=causal_conv, outputs=2, **options)


def Attention(*inputs, row=Case, **options):
    usual = {"q_num_heads": 2, "kv_num_heads": 2, "outputs": 2, "oracle": linear_attention}
    return row("LinearAttention", *inputs, **usual | options)


Q, K, V = small(2, 3, 8), small(2, 3, 8), small(2, 3, 10)
PAST = small(2, 2, 4, 5)

CASES = [
    Conv((2, 3, 7), (3, 1, 4)),
    Conv((2, 3, 1), (3, 1, 4), (3,), (2, 3, 3), activation="silu"),
    Conv((1, 4, 5), (4, 1, 3), None, (1, 4, 6), dilation=3, activation="swish"),
    Conv((2, 3, 5), (3, 1, 1), (3,)),
    Conv((2, 3, 0), (3, 1, 2), None, (2, 3, 1), gradient=[3]),
    Conv((2, 3, 5), (3, 2, 4), row=Refusal, message="weight has size 2 along axis 1"),
    Conv((2, 3, 5), (3, 1, 0), row=Refusal, message="weight has size 0"),
    Conv((2, 3, 5), (3, 1, 4), None, (2, 3, 4), row=Refusal, message="past_state has size 4"),
    Attention(Q, K, V, update_rule="linear", scale=0.25),
    Attention(Q, K, V, PAST, decays(8), update_rule="gated"),
    Attention(Q, K, V, None, None, rates(1), update_rule="delta"),
    Attention(small(2, 3, 16), K, V, PAST, decays(2), rates(2), q_num_heads=4, outputs=3),
    Attention(Q, K, small(2, 3, 30), None, decays(6), rates(6), v_num_heads=6, outputs=3),
    Attention((2, 0, 8), (2, 0, 8), (2, 0, 10), PAST, update_rule="linear", outputs=3),
    Attention(
        *(Q, K, V, uniform(2, 2, 4, 5, dtype="float32"), decays(2), rates(2)),
        dtypes=HALVES,
        returns=(None, "float32"),
    ),
    Attention(Q, K, V, row=Refusal, message="gated_delta needs decay"),
    Attention(
        *(Q, K, V, None, decays(2), rates(2)),
        update_rule="gated",
        row=Refusal,
        message="gated takes no beta",
    ),
    Attention(Q, K, V, None, decays(4), rates(2), row=Refusal, message="decay has size 4"),
    Attention(Q, K, V, q_num_heads=1, row=Refusal, message="evenly"),
    Attention(Q, K, V, q_num_heads=4, v_num_heads=2, row=Refusal, message="must be equal"),
    Attention(Q, K, (2, 3, 9), row=Refusal, message="value, of width 9"),
]
