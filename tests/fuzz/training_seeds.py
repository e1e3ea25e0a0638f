"""Calls that train with each loss's options, and through loops, for seeds.py."""

import numpy as np

from tests.fuzz.generation_seeds import LAYERS, decoder
from tests.support.graphs import linear, node, port

X = np.arange(4, dtype="float32").reshape(2, 2)
GROUPED = {"kind": "sgd", "groups": [{"params": ["*"], "lr_scale": 2, "weight_decay": 0.1}]}


def steps(graph, loss, feeds):
    trainer = {"name": "t", "graph": "g", "loss": loss, "optimizer": GROUPED, "params": ["?*"]}
    return [
        ("graph.load", {"name": "g", "graph": graph}),
        ("train.create", trainer),
        ("graph.run", {"graph": "t", "feeds": feeds, "fetch": ["loss", "grad_norm"]}),
        ("graph.run", {"graph": "t", "feeds": feeds, "fetch": ["loss"], "mode": "eval"}),
    ]


def looping():
    """Each trip reads a column of a capture, and appends to a sequence."""
    body = {
        "inputs": ["trip", "more", "items"],
        "nodes": [
            node("Gather", "h trip", "column", axis=1),
            node("SequenceAt", "items trip", "item"),
            node("Mul", "column item", "product"),
            node("SequenceInsert", "items product", "longer"),
        ],
        "outputs": ["more", "longer", "product"],
    }
    return {
        "inputs": [port("x", 2, 2)],
        "variables": {"w": X, "trips": np.array(2), "yes": np.array(True)},
        "nodes": [
            node("MatMul", "x w", "h"),
            node("SplitToSequence", "h", "rows", keepdims=0),
            node("Loop", "trips yes rows", "all seen", body=body),
            node("SequenceErase", "all", "fewer"),
            node("ConcatFromSequence", "fewer", "joined", axis=0, new_axis=1),
            node("MatMul", "joined seen", "y"),
        ],
        "outputs": ["y"],
    }


def training_calls():
    """Lists of calls, each of which succeeds in a new session."""
    smoothed = {"kind": "cross_entropy", "weight": [1, 2], "label_smoothing": 0.1}
    for loss, target in [
        (smoothed, np.array([0, -100])),
        (smoothed | {"soft_targets": True, "weight": X[1]}, X),
        ({"kind": "bce", "pos_weight": [1, 2], "axis": 0}, X),
    ]:
        yield steps(linear(X), loss, {"x": X, "target": target})

    inputs, layer = LAYERS[1]
    masked = decoder([*inputs, port("attention_mask", 1, "total", dtype="int64")], layer)
    ids = np.array([[1, 2, 3]])
    for more in ({}, {"attention_mask": np.array([[0, 1, 1]])}, {"labels": ids}):
        yield steps(masked, {"kind": "next_token"}, {"input_ids": ids, **more})

    yield steps(looping(), {"kind": "l1"}, {"x": X, "target": np.ones((3, 2), "float32")})
