"""Decoders that are written with fused ops, against ONNX Runtime run token by token."""

import numpy as np
import onnxruntime
import pytest
from numpy.testing import assert_allclose
from onnx import numpy_helper, parser

import tensord
from tests.e2e.generation.calls import (
    chosen,
    generate,
    job,
    log_softmax,
    one_by_one,
    prompt,
    together,
)
from tests.support.tiny_decoder import VOCABULARY

pytestmark = pytest.mark.cpu_only

HEADS, HEAD_WIDTH, WIDTH = 4, 16, 64
POSITIONS, WINDOW, SHORT_POSITIONS = 160, 9, 40
JOBS = [job(prompt(1), 20), job(prompt(21), 120), job(prompt(135), 8)]

# One layer. An attention reads q, k, v and the pasts, and gives y and the presents.
DECODER = """
<ir_version: 10, opset_import: ["" : 23, "com.microsoft" : 1]>
decoder (
    int64[batch, tokens] input_ids, int64[batch, total] attention_mask,
    int64[batch, tokens] position_ids,
    {dtype}[batch, {key_heads}, past, {width}] "{past_key}",
    {dtype}[batch, {key_heads}, past, {width}] "{past_value}"
) => (
    {dtype}[batch, tokens, ?] logits,
    {dtype}[batch, {key_heads}, ?, ?] "{present_key}",
    {dtype}[batch, {key_heads}, ?, ?] "{present_value}"
) <int64[1] one = {{1}}, int64 token_axis = {{1}}> {{
    past_key = Identity("{past_key}")
    past_value = Identity("{past_value}")
    ones = ReduceSum <keepdims = 0> (attention_mask, one)
    lasts = Sub(ones, one)
    seqlens_k = Cast <to = 6> (lasts)
    mask_shape = Shape(attention_mask)
    length = Gather(mask_shape, token_axis)
    total = Cast <to = 6> (length)

    x = Gather(embedding, input_ids)
    q = MatMul(x, for_q)
    k = MatMul(x, for_k)
    v = MatMul(x, for_v)
    {attention}
    sum = Add(x, y)
    logits = MatMul(sum, head)
    "{present_key}" = Identity(present_key)
    "{present_value}" = Identity(present_value)
}}
"""
USUAL_NAMES = (
    "past_key_values.0.key",
    "past_key_values.0.value",
    "present.0.key",
    "present.0.value",
)
WHISPER_NAMES = (
    "past_key_self_0",
    "past_value_self_0",
    "present_key_self_0",
    "present_value_self_0",
)


def decoder(attention, key_heads=2, dtype="float32", names=USUAL_NAMES):
    ports = dict(zip(("past_key", "past_value", "present_key", "present_value"), names))
    # Files leave the width of a head free only where this op takes the past.
    ports["width"] = "width" if "GroupQueryAttention" in attention else HEAD_WIDTH
    text = DECODER.format(
        attention=attention, key_heads=key_heads, dtype=dtype.removesuffix("32"), **ports
    )
    model = parser.parse_model(text)
    remove_identities(model.graph)
    normal = np.random.default_rng(0).normal
    angles = np.outer(np.arange(POSITIONS), 0.5 ** np.arange(HEAD_WIDTH // 2))
    weights = {
        "embedding": normal(size=(VOCABULARY, WIDTH)),
        "for_q": normal(0, 0.2, (WIDTH, WIDTH)),
        "for_k": normal(0, 0.2, (WIDTH, key_heads * HEAD_WIDTH)),
        "for_v": normal(0, 0.2, (WIDTH, key_heads * HEAD_WIDTH)),
        "head": normal(0, 0.1, (WIDTH, VOCABULARY)),
        "sinks": normal(size=HEADS),
        "cos": np.cos(angles),
        "sin": np.sin(angles),
        "long_cos": np.cos(angles / 4),
        "long_sin": np.sin(angles / 4),
    }
    for name, value in weights.items():
        model.graph.initializer.append(numpy_helper.from_array(value.astype(dtype), name))
    return model.SerializeToString()


def remove_identities(graph):
    """They only let DECODER give short names to its ports, which real files use directly."""
    outputs = {output.name for output in graph.output}
    renamed = {}
    for node in [node for node in graph.node if node.op_type == "Identity"]:
        (source,), (result,) = node.input, node.output
        renamed.update({source: result} if result in outputs else {result: source})
        graph.node.remove(node)
    for node in graph.node:
        node.input[:] = [renamed.get(name, name) for name in node.input]
        node.output[:] = [renamed.get(name, name) for name in node.output]


def group_query(attributes="", operands="q, k, v", more="cos, sin", rotary=1):
    return f"""
    y, present_key, present_value = com.microsoft.GroupQueryAttention
        <num_heads = 4, kv_num_heads = 2, do_rotary = {rotary} {attributes}>
        ({operands}, past_key, past_value, seqlens_k, total, {more})
    """


def rotated(op="com.microsoft.RotaryEmbedding", operands="position_ids, cos, sin"):
    return f"""
    rotated_q = {op} <num_heads = 4> (q, {operands})
    rotated_k = {op} <num_heads = 2> (k, {operands})
    """


PACKED = "packed = Concat <axis = 2> (q, k, v)" + group_query(operands='packed, "", ""')
ROTATED_APART = rotated() + group_query(operands="rotated_q, rotated_k, v", rotary=0)
WINDOWED = group_query(f", local_window_size = {WINDOW}, softcap = 2.0")
SLIDING_CACHE = group_query(f", local_window_size = {WINDOW}, sliding_window_cache = 1")
MULTI_HEAD = """
    y, present_key, present_value = com.microsoft.MultiHeadAttention
        <num_heads = 4, unidirectional = 1> (q, k, v, "", "", "", past_key, past_value)
"""
STANDARD = (
    rotated("RotaryEmbedding", "cos, sin, position_ids")
    + """
    y, present_key, present_value = Attention <q_num_heads = 4, kv_num_heads = 2, softcap = 2.0>
        (rotated_q, rotated_k, v, "", past_key, past_value)
    """
)

# How onnxruntime-genai gave grouped heads to MultiHeadAttention, which knows of no groups.
REPEATED_HEADS = """
    by_heads = Constant <value_ints = [0, 0, 2, 16]> ()
    group_axis = Constant <value_ints = [2]> ()
    group = Constant <value_ints = [1, 1, 2, 1, 1]> ()
    all_heads = Constant <value_ints = [1, 4, -1, 16]> ()
    merged = Constant <value_ints = [0, 0, 64]> ()
"""
for _part in ("key", "value"):
    REPEATED_HEADS += f"""
    {_part}_heads = Reshape({_part[0]}, by_heads)
    new_{_part} = Transpose <perm = [0, 2, 1, 3]> ({_part}_heads)
    present_{_part} = Concat <axis = 2> (past_{_part}, new_{_part})
    {_part}_groups = Unsqueeze(present_{_part}, group_axis)
    {_part}_copies = Expand({_part}_groups, group)
    {_part}_by_head = Reshape({_part}_copies, all_heads)
    {_part}_by_token = Transpose <perm = [0, 2, 1, 3]> ({_part}_by_head)
    {_part}s = Reshape({_part}_by_token, merged)
    """
REPEATED_HEADS += "y = com.microsoft.MultiHeadAttention <num_heads = 4> (q, keys, values)"

# The first columns of the queries are padding, and the last are constants.
PADDED_QUERIES = """
    first = Constant <value_ints = [3]> ()
    end = Constant <value_ints = [62]> ()
    last_axis = Constant <value_ints = [2]> ()
    pads = Constant <value_ints = [0, 0, 3, 0, 0, 0]> ()
    tail = Constant <value = float[1, 1, 2] {2, -3}> ()
    middle = Slice(q, first, end, last_axis)
    padded = Pad(middle, pads)
    queries = Concat <axis = 2> (padded, tail)
""" + group_query(operands="queries, k, v")

LONG_ROPE_BY_IF = f"""
    bound = Constant <value_int = {SHORT_POSITIONS}> ()
    is_long = Greater(length, bound)
    cosines, sines = If(is_long) <
        then_branch = long () => (float[?, ?] a, float[?, ?] b) {{
            a = Identity(long_cos)
            b = Identity(long_sin)
        }},
        else_branch = short () => (float[?, ?] a, float[?, ?] b) {{
            a = Identity(cos)
            b = Identity(sin)
        }}>
""" + group_query(more="cosines, sines")


# Both tables are in one, and the greatest position says which half to read.
LONG_ROPE_BY_OFFSET = (
    f"""
    bound = Constant <value_int = {SHORT_POSITIONS}> ()
    greatest = ReduceMax <keepdims = 0> (position_ids)
    is_long = GreaterOrEqual(greatest, bound)
    half = Cast <to = 7> (is_long)
    offset = Mul(half, bound)
    rows = Add(position_ids, offset)
    """
    + rotated(operands="rows, cos, sin")
    + group_query(operands="rotated_q, rotated_k, v", rotary=0)
)

# The difference of two lengths is 1 only until the present drops its first token.
COUNTS_DROPPED_TOKENS = f"""
    held = Shape <start = 2, end = 3> (past_key)
    dropped = Sub(length, held)
    factor = Cast <to = 1> (dropped)
    queries = Div(q, factor)
    y, keys, values = Attention <q_num_heads = 4, kv_num_heads = 2>
        (queries, k, v, "", past_key, past_value)
    first = Constant <value_ints = [{-WINDOW}]> ()
    end = Constant <value_ints = [{2**62}]> ()
    axis = Constant <value_ints = [2]> ()
    present_key = Slice(keys, first, end, axis)
    present_value = Slice(values, first, end, axis)
"""


def assert_as_onnx_runtime(file, request, result, tolerance=1e-4, first_past=0):
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    options.enable_mem_reuse = False  # It would take all sizes that have no name for equal.
    session = onnxruntime.InferenceSession(file, options)
    ports = session.get_inputs()[3:]
    dtype = "float16" if "16" in ports[0].type else "float32"
    pasts = [np.zeros((1, port.shape[1], first_past, HEAD_WIDTH), dtype) for port in ports]
    rows = []
    for position, token in enumerate(request["tokens"] + result["tokens"][:-1]):
        feeds = {
            "input_ids": np.int64([[token]]),
            "attention_mask": np.ones((1, position + 1), "int64"),
            "position_ids": np.int64([[position]]),
            **{port.name: past for port, past in zip(ports, pasts)},
        }
        logits, *pasts = session.run(None, feeds)
        rows.append(logits.ravel().astype("float64"))
    expected = log_softmax(np.array(rows[len(request["tokens"]) - 1 :]))
    assert_allclose(result["logprobs"], chosen(expected, result["tokens"]), 0, tolerance)
    assert_allclose(result["logprobs"], expected.max(axis=1), 0, tolerance)


def load(client, file, **options):
    """Returns what graph.explain says of it."""
    client.call("graph.load", name="m", onnx=file, **options)
    return client.call("graph.explain", graph="m", generate=True)


def case(name, attention, tolerance=1e-4, first_past=0, **options):
    return pytest.param(attention, options, tolerance, first_past, id=name)


@pytest.mark.parametrize(
    ("attention", "options", "tolerance", "first_past"),
    [
        case("GroupQueryAttention", PACKED),
        case("a window and a soft cap", WINDOWED),
        case("a sliding cache", SLIDING_CACHE, first_past=WINDOW),
        case("float16", PACKED, 2e-2, dtype="float16"),
        case("float16, rotated apart", ROTATED_APART, 2e-2, dtype="float16"),
        case("MultiHeadAttention", MULTI_HEAD, key_heads=HEADS, names=WHISPER_NAMES),
        case("MultiHeadAttention with repeated heads", REPEATED_HEADS),
        case("Attention and RotaryEmbedding", STANDARD),
        case("padding and constants", PADDED_QUERIES),
    ],
)
def test_a_fused_attention_steps_in_batches(client, attention, options, tolerance, first_past):
    file = decoder(attention, **options)
    assert load(client, file).get("runs_alone") is None
    alone = one_by_one(client, JOBS)
    for request, result in zip(JOBS, alone):
        assert len(result["tokens"]) == request["max_tokens"]
        assert_as_onnx_runtime(file, request, result, tolerance, first_past)
    load(client, file)
    assert together(client, JOBS) == alone


def test_a_sliding_cache_works_in_whole_runs_too(client):
    file, request = decoder(SLIDING_CACHE), job(prompt(70), 12)
    assert "runs_alone" in load(client, file, optimize=False)
    assert_as_onnx_runtime(file, request, generate(client, **request), first_past=WINDOW)


def test_a_graph_that_counts_the_tokens_before_its_window_takes_whole_runs(client):
    file, request = decoder(COUNTS_DROPPED_TOKENS), job(prompt(1), 3 * WINDOW)
    assert "dropped" in load(client, file)["runs_alone"]
    assert_as_onnx_runtime(file, request, generate(client, **request))


def assert_ends_at(client, file, positions):
    request = job(prompt(positions - 3), 10)
    result = generate(client, **request)
    assert (len(result["tokens"]), result["finished"]) == (4, "length")
    assert_as_onnx_runtime(file, request, result)
    with pytest.raises(tensord.InvalidArgument, match=f"only {positions} positions"):
        generate(client, prompt(positions + 1), 1)


@pytest.mark.parametrize("attention", [LONG_ROPE_BY_IF, LONG_ROPE_BY_OFFSET], ids=["If", "offset"])
def test_long_rope_ends_where_it_would_change_its_tables(client, attention):
    file = decoder(attention)
    explained = load(client, file)
    assert (explained.get("runs_alone"), explained["positions"]) == (None, SHORT_POSITIONS)
    assert_ends_at(client, file, SHORT_POSITIONS)


def test_head_sinks_take_whole_runs_up_to_the_last_position(client):
    file = decoder(group_query(more='cos, sin, "", "", sinks'))
    assert "GroupQueryAttention" in load(client, file)["runs_alone"]
    assert_ends_at(client, file, POSITIONS)
