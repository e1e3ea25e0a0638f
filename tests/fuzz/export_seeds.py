"""Calls that export graphs and download them, for seeds.py."""

import numpy as np

from tests.support.graphs import counter, linear, node, port

X = np.arange(4, dtype="float32").reshape(2, 2)


def exported(graph="g", **options):
    return [
        ("graph.export", {"graph": graph, **options}),
        ("download.read", {"name": "model.onnx", "offset": 3, "size": 4096}),
        ("download.drop", {"name": "model.onnx"}),
    ]


def export_calls():
    row = {"inputs": ["s", "r"], "nodes": [node("Add", "s r", "t")], "outputs": ["t", "s"]}
    branch = {"nodes": [node("NonZero", "x", "z")], "outputs": ["z"]}
    twice = {"inputs": ["a"], "nodes": [node("Expm1", "a", "b")], "outputs": ["b", "a"]}
    bodies = [
        [node("Scan", "v x", "y z", body=row, num_scan_inputs=1, scan_output_axes=[-1])],
        [node("If", "yes", "y", then_branch=branch, else_branch=branch)],
        [node("Call", "x", "c d", function="f"), node("MultiDot", "c d x", "y")],
        [node("BatchNormalization", "x v v v v", "y m s", training_mode=1, unbiased=1)],
        [node("DynamicMatMul", "x q v", "h"), node("SimplifiedLayerNormalization", "h v", "y")],
        [node("SplitToSequence", "x", "s"), node("ConcatFromSequence", "s", "y", axis=0)],
    ]
    for nodes in bodies:
        graph = {
            "inputs": [port("x", "n", 2)],
            "variables": {"v": X[1], "q": X.astype("int8"), "yes": np.array(True)},
            "nodes": nodes,
            "outputs": ["y"],
            "functions": {"f": twice},
        }
        yield [("graph.load", {"name": "g", "graph": graph}), *exported()]
    stateful = counter() | {"updates": {"zero": "y"}}
    yield [("graph.load", {"name": "g", "graph": stateful}), *exported(external_data=True)]
    for merge in (True, False):
        yield [
            ("graph.load", {"name": "g", "graph": linear(X)}),
            ("graph.adapt", {"graph": "g", "name": "a", "rank": 1}),
            *exported("a", merge=merge),
        ]
