"""Calls that load graphs whose functions are models, for seeds.py."""

import numpy as np

from tests.support.graphs import counter, linear, node, port

X = np.arange(4, dtype="float32").reshape(2, 2)


def call(inputs, outputs, function="f"):
    return node("Call", inputs, outputs, function=function)


def composition_calls():
    stateful = linear(X) | {
        "variables": {"w": X, "total": X, "average": X},
        "nodes": [node("MatMul", "x w", "h"), node("Dropout", "h", "y", seed=1, trains=1)],
        "updates": {"total": "h"},
        "marks": [{"name": "average", "kind": "buffer", "value": "h"}],
    }
    twice = {"inputs": ["a"], "nodes": [call("a", "b"), call("b", "c")], "outputs": ["c"]}
    branch = {"nodes": [call("x", "z")], "outputs": ["z"]}
    choice = node("If", "yes", "y", then_branch=branch, else_branch=branch)
    for model, entry, only_node in [
        (stateful, {}, call("x", "y", "twice")),
        (stateful, {"trainable": False}, call("x", "y")),
        (linear(X), {}, choice),
    ]:
        graph = {
            "inputs": [port("x", "n", "m")],
            "variables": {"yes": np.array(True)},
            "nodes": [only_node],
            "outputs": ["y"],
            "functions": {"f": {"model": "m", **entry}, "twice": twice},
        }
        trainer = {"loss": {"kind": "mse", "output": "y"}, "optimizer": {"kind": "sgd"}}
        yield [
            ("graph.load", {"name": "m", "graph": model}),
            ("graph.load", {"name": "g", "graph": graph}),
            ("train.create", {"name": "t", "graph": "g", "params": ["f.w"], **trainer}),
            ("graph.run", {"graph": "t", "feeds": {"x": X, "target": X}}),
        ]
    looping = counter() | {"nodes": [call("trips", "y")], "functions": {"f": {"model": "m"}}}
    yield [
        ("graph.load", {"name": "m", "graph": counter()}),
        ("graph.load", {"name": "m", "graph": looping}),
        ("graph.run", {"graph": "m", "feeds": {"trips": np.array(3)}}),
    ]
