"""Graphs that compute with the length of the sequence, in ways that a short one does not show."""

import numpy as np
import onnx
import onnxruntime
import pytest

from tests.e2e.generation.calls import generate
from tests.support.tiny_decoder import first_run_feeds, tiny_decoder

pytestmark = pytest.mark.cpu_only

# Each gives an offset for the positions, which is the same for all lengths up to 12.
OFFSETS = {
    "tokens before a window": """
        window = Slice(attention_mask, last_twelve, end, axis)
        kept = Shape<start = 1>(window)
        offset = Sub(total, kept)""",
    "chunks": """
        starts = Range(zero, total, twelve)
        offset = Shape(starts)""",
    "a range that begins empty": """
        late = Range(twelve, total, one)
        offset = Shape(late)""",
    "a tensor of a bounded size": """
        bounded = Max(total, twelves)
        filled = ConstantOfShape(bounded)
        offset = Shape(filled)""",
}
GRAPH = """
offsets (int64[1, T] attention_mask, int64[1, N] position_ids) => (int64[1, N] moved)
<int64 zero = {0}, int64 one = {1}, int64 twelve = {12}, int64[1] twelves = {12},
 int64[1] last_twelve = {-12}, int64[1] end = {1000000}, int64[1] axis = {1}>
{
    sizes = Shape(attention_mask)
    total = Gather(sizes, one)
    OFFSET
    moved = Add(position_ids, offset)
}"""


def decoder_with(offset):
    model = onnx.load_from_string(tiny_decoder(layers=1))
    before = onnx.parser.parse_graph(GRAPH.replace("OFFSET", offset))
    for node in model.graph.node:
        node.input[:] = ["moved" if name == "position_ids" else name for name in node.input]
    for node in reversed(before.node):
        model.graph.node.insert(0, node)
    model.graph.initializer.extend(before.initializer)
    return model.SerializeToString()


def greedy_step_by_step(model, count):
    session, feeds = onnxruntime.InferenceSession(model), first_run_feeds(model, [1])
    for position in range(1, count + 1):
        logits, key, value = session.run(["logits", "present.0.key", "present.0.value"], feeds)
        token = int(logits[0, -1].argmax())
        yield token
        feeds = {
            "input_ids": np.array([[token]]),
            "attention_mask": np.ones((1, position + 1), np.int64),
            "position_ids": np.array([[position]]),
            "past_key_values.0.key": key,
            "past_key_values.0.value": value,
        }


@pytest.mark.parametrize("offset", OFFSETS.values(), ids=OFFSETS)
def test_a_size_that_changes_late_is_not_taken_for_a_constant(client, offset):
    model = decoder_with(offset)
    client.call("graph.load", name="m", onnx=model)
    assert generate(client, [1], 30)["tokens"] == list(greedy_step_by_step(model, 30))
