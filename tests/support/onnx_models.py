"""Small ONNX files for the clients' tests, written with the onnx package."""

import numpy as np
import onnx
from onnx import helper, numpy_helper

WEIGHTS = np.arange(12, dtype="float32").reshape(4, 3) / 10 - 0.5
BIAS = np.array([0.5, -1, 0], "float32")


def port(name, dtype, shape):
    return helper.make_tensor_value_info(
        name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape
    )


def save(path, nodes, inputs, outputs, weights=None, **options):
    initializers = [numpy_helper.from_array(value, name) for name, value in (weights or {}).items()]
    graph = helper.make_graph(nodes, "graph", inputs, outputs, initializers)
    onnx.save(
        helper.make_model(graph, opset_imports=[helper.make_opsetid("", 20)]), path, **options
    )
    return path


def linear(path, external=None):
    """y = x @ WEIGHTS + BIAS, with the weights in the file `external` if that is given."""
    options = {"save_as_external_data": True, "location": external, "size_threshold": 0}
    return save(
        path,
        [
            helper.make_node("MatMul", ["x", "w"], ["product"]),
            helper.make_node("Add", ["product", "b"], ["y"]),
        ],
        [port("x", "float32", ["batch", 4])],
        [port("y", "float32", ["batch", 3])],
        {"w": WEIGHTS, "b": BIAS},
        **(options if external else {}),
    )


def identity(path, dtype, shape, outputs=("y",)):
    nodes = [helper.make_node("Identity", ["x"], [name]) for name in outputs]
    return save(
        path, nodes, [port("x", dtype, shape)], [port(name, dtype, shape) for name in outputs]
    )


def decoder(path):
    """Has the ports of a language model with a cache, which grows by a token in each run."""
    return save(
        path,
        [
            helper.make_node("Gather", ["table", "input_ids"], ["logits"]),
            helper.make_node("Concat", ["past.0", "key"], ["present.0"], axis=2),
        ],
        [port("input_ids", "int64", [1, "length"]), port("past.0", "float32", [1, 12, "seen", 64])],
        [port("logits", "float32", None), port("present.0", "float32", None)],
        {"table": np.eye(8, dtype="float32"), "key": np.ones((1, 12, 1, 64), "float32")},
    )


def in_hub_cache(folder):
    """The linear model as a Hugging Face cache holds it: links to files of other names."""
    blobs, snapshot = folder / "blobs", folder / "snapshots" / "main"
    blobs.mkdir()
    snapshot.mkdir(parents=True)
    linear(snapshot / "model.onnx", external="model.onnx_data")
    for number, file in enumerate(sorted(snapshot.iterdir())):
        file.rename(blobs / str(number))
        file.symlink_to(f"../../blobs/{number}")
    return snapshot / "model.onnx"


def with_location(folder, location):
    """The linear model, claiming that its weights are at `location`."""
    folder.mkdir()
    path = linear(folder / "model.onnx", external="weights")
    (folder / "weights").rename(folder.parent / "canary")
    model = onnx.load(path, load_external_data=False)
    for tensor in model.graph.initializer:
        next(entry for entry in tensor.external_data if entry.key == "location").value = location
    path.write_bytes(model.SerializeToString())
    return path
