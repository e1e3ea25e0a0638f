"""Builds small ONNX models from text, and compares what tensord and ONNX Runtime make of them."""

import numpy as np
import onnxruntime
from onnx import helper, numpy_helper, parser, printer


def port(name, value, shape):
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(value.dtype), shape)


def build(nodes, opset=18, outputs="y", fed=False, **values):
    """A model of `nodes`, in ONNX's text syntax, and its feeds. Each letter of `outputs` is a name.

    Values whose names start with x are inputs of free sizes, and the others initializers. With
    `fed`, all are inputs of any rank, so that ONNX Runtime checks nothing before it runs.
    """
    header = f'<ir_version: 10, opset_import: ["" : {opset}]>'
    model = parser.parse_model(f"{header} graph () => () {{ {nodes} }}")
    feeds = {}
    for name, given in values.items():
        value = np.asarray(given)
        if fed or name.startswith("x"):
            feeds[name] = value
            model.graph.input.append(port(name, value, None if fed else [None] * value.ndim))
        else:
            model.graph.initializer.append(numpy_helper.from_array(value, name))
    for name in outputs:
        model.graph.output.add(name=name)
    return model, feeds


def onnxruntime_outputs(model, feeds):
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, feeds)


def tensord_outputs(client, model, feeds, **options):
    client.call("graph.load", name="m", onnx=model.SerializeToString(), **options)
    outputs = client.call("graph.run", graph="m", feeds=feeds)["outputs"]
    return [outputs[output.name] for output in model.graph.output]


def assert_agrees(client, model, feeds, tolerance=1e-4, **options):
    expected = onnxruntime_outputs(model, feeds)
    actual = tensord_outputs(client, model, feeds, **options)
    label = onnx_text(model, feeds)
    for ours, theirs in zip(actual, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, tolerance, tolerance, err_msg=label, strict=True)


def onnx_text(model, feeds):
    shapes = {name: value.shape for name, value in feeds.items()}
    return f"{printer.to_text(model.graph)[:2000]}\n{shapes}"
