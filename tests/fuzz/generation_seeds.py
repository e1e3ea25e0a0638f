"""Requests that generate tokens, from decoders of one layer that are small enough for a seed."""

import numpy as np
from onnx import TensorProto

from tests.fuzz.low_precision_seeds import contrib, floats
from tests.support.graphs import node, port

WIDTH = 8
PASTS = "past_key_values.0.key past_key_values.0.value"
PRESENTS = "present.0.key present.0.value"
ONE_HEAD = {"q_num_heads": 1, "kv_num_heads": 1}
VARIABLES = {
    "table": floats(5, WIDTH),
    "head": floats(WIDTH, 5),
    "places": floats(24, WIDTH),
    "one": np.int64([1]),
}
MASK = port("attention_mask", 1, "total", dtype="int64")
POSITIONS = port("position_ids", 1, "length", dtype="int64")
ENCODING = port("encoder_hidden_states", 1, "frames", WIDTH)


def attention(x, y):
    return node("Attention", f"{x} {x} {x} - {PASTS}", f"{y} {PRESENTS}", is_causal=1, **ONE_HEAD)


# The further inputs of each, and the nodes that make y of the embedded tokens x.
LAYERS = [
    ([], [attention("x", "y")]),
    (
        [POSITIONS],
        [
            node("Gather", "places position_ids", "place"),
            node("Add", "x place", "placed"),
            attention("placed", "y"),
        ],
    ),
    (
        [ENCODING],
        [
            attention("x", "h"),
            node("Attention", "h encoder_hidden_states encoder_hidden_states", "y", **ONE_HEAD),
        ],
    ),
    (
        [MASK],
        [
            node("ReduceSum", "attention_mask one", "sum", keepdims=0),
            node("Cast", "sum", "total", to=TensorProto.INT32),
            node("Sub", "sum one", "less"),
            node("Cast", "less", "last", to=TensorProto.INT32),
            contrib(
                "GroupQueryAttention",
                f"x x x {PASTS} last total",
                f"y {PRESENTS}",
                num_heads=1,
                kv_num_heads=1,
                local_window_size=4,
            ),
        ],
    ),
]


def decoder(inputs, layer):
    """A "-" stands for an absent input."""
    nodes = [node("Gather", "table input_ids", "x"), *layer, node("MatMul", "y head", "logits")]
    read = {name for each in nodes for name in each["inputs"]}
    return {
        "inputs": [
            port("input_ids", 1, "length", dtype="int64"),
            *(port(name, 1, 1, "past", WIDTH) for name in PASTS.split()),
            *inputs,
        ],
        "variables": {name: value for name, value in VARIABLES.items() if name in read},
        "nodes": [each | {"inputs": [x.strip("-") for x in each["inputs"]]} for each in nodes],
        "outputs": ["logits", *PRESENTS.split()],
    }


def generation_calls():
    """Lists of calls, each of which succeeds in a new session."""
    sampling = {"temperature": 0.5, "top_k": 3, "top_p": 0.9, "repetition_penalty": 1.5, "seed": 1}
    lists = {"stop": [4], "suppress": [0], "suppress_first": [4]}
    for inputs, layer in LAYERS:
        feeds = {"encoder_hidden_states": floats(1, 3, WIDTH)} if ENCODING in inputs else {}
        start = {"graph": "g", "tokens": [1, 2, 3] * 6, "max_tokens": 4, "feeds": feeds}
        for optimize in (True, False):
            yield [
                (
                    "graph.load",
                    {"name": "g", "graph": decoder(inputs, layer), "optimize": optimize},
                ),
                ("graph.explain", {"graph": "g", "generate": True}),
                ("generate.start", start | {"logprobs": True}),
                ("generate.read", {"generation": 1, "at_least": 4}),
                ("generate.start", start | sampling | lists),
                ("generate.start", start | {"max_tokens": 1000, "deadline_ms": 60_000}),
                ("var.put", {"scope": "g", "name": "head", "value": -VARIABLES["head"]}),
                ("generate.read", {"generation": 2}),
                ("generate.stop", {"generation": 3}),
            ]
