"""Graph descriptions as the protocol spells them: their parts, and a few whole ones."""

import numpy as np


def node(op, inputs, outputs, **attrs):
    return {"op": op, "inputs": inputs.split(), "outputs": outputs.split(), "attrs": attrs}


def port(name, *shape, dtype="float32", **more):
    return {"name": name, "dtype": dtype, "shape": list(shape), **more}


def linear(weights):
    """y = x @ weights."""
    weights = np.asarray(weights, "float32")
    return {
        "inputs": [port("x", "n", len(weights))],
        "variables": {"w": weights},
        "nodes": [node("MatMul", "x w", "y")],
        "outputs": ["y"],
    }


def counter(step=1):
    """y = trips * step, by adding `step` that many times."""
    body = {
        "inputs": ["trip", "going", "sum"],
        "nodes": [node("Identity", "going", "still"), node("Add", "sum step", "more")],
        "outputs": ["still", "more"],
    }
    return {
        "inputs": [port("trips", dtype="int64")],
        "variables": {"yes": np.array(True), "zero": np.array(0), "step": np.array(step)},
        "nodes": [node("Loop", "trips yes zero", "y", body=body)],
        "outputs": ["y"],
    }


def trips(count):
    return {"trips": np.array(count, "int64")}


FOREVER = trips(2**62)
