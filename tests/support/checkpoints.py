"""A small trainer to save and restore, and safetensors files written by hand."""

import json
import struct

import numpy as np

from tensord import Graph


def network():
    graph = Graph()
    w = graph.variable("w", np.arange(6, dtype="f4").reshape(2, 3))
    y = graph.input("x", "float32", ["batch", 2]) @ w + graph.variable("b", np.zeros(3, "f4"))
    graph.output(y=graph.op("Dropout", y, np.float32(0.25), np.True_))
    return graph


def make_trainer(client, **options):
    return client.load(network()).trainer("cross_entropy", {"kind": "adam", "lr": 0.1}, **options)


def entry(shape=(1,), offsets=(0, 4), dtype="F32"):
    return {"dtype": dtype, "shape": shape, "data_offsets": offsets}


def file_with(header, data=b""):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    return struct.pack("<Q", len(text)) + text + data
