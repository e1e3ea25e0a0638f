"""The ONNX standard's own test cases, from the installed onnx package.

A case may be refused as unsupported, but never answered wrongly.
"""

import re
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import tensord

DATA = Path(onnx.__file__).parent / "backend" / "test" / "data"
# The standard's expected values for these come from NumPy's generator, which it does not prescribe.
UNREPEATABLE = ("test_bernoulli", "test_training_dropout")
# Later releases of ONNX expect other results of these; see docs/ops.md.
CORRECTED = re.compile(r"test_qlinearmatmul_\dD_int8|test_resize_downsample_scales_\w+_corners")
TOLERANCES = {"float16": 4e-3, "bfloat16": 2e-2, "float32": 1e-4, "float64": 1e-4}


def stored_values(folder, prefix, ports):
    for position, port in enumerate(ports):
        content = (folder / f"{prefix}_{position}.pb").read_bytes()
        if port.type.HasField("sequence_type"):
            yield (
                port.name,
                tensord.Array(numpy_helper.to_list(onnx.SequenceProto.FromString(content))),
            )
        else:
            yield port.name, numpy_helper.to_array(onnx.TensorProto.FromString(content))


def assert_same(actual, expected):
    if isinstance(expected, tensord.Array):
        for pair in zip(actual, expected, strict=True):
            assert_same(*pair)
        return
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    tolerance = TOLERANCES.get(expected.dtype.name)
    if tolerance is None:
        np.testing.assert_array_equal(actual, expected)
        return
    actual, expected = actual.astype(float), expected.astype(float)
    largest = abs(expected[np.isfinite(expected)]).max(initial=1)
    np.testing.assert_allclose(
        actual, expected, max(tolerance, 1e-3), tolerance * min(largest, 20) / 10
    )


def run_case(client, folder):
    content = (folder / "model.onnx").read_bytes()
    client.call("graph.load", name="case", onnx=content)
    try:
        graph = onnx.ModelProto.FromString(content).graph
        weights = {tensor.name for tensor in graph.initializer}
        inputs = [port for port in graph.input if port.name not in weights]
        stored = folder / "test_data_set_0"
        feeds = dict(stored_values(stored, "input", inputs))
        outputs = client.call("graph.run", graph="case", feeds=feeds)["outputs"]
    finally:
        client.call("graph.drop", name="case")
    for name, expected in stored_values(stored, "output", graph.output):
        assert_same(outputs[name], expected)


@pytest.mark.parametrize(
    ("suite", "passed_before"),
    [("node", 1436), ("simple", 15), ("pytorch-converted", 76), ("pytorch-operator", 31)],
)
def test_no_case_is_wrong_and_none_is_lost(client, suite, passed_before):
    passed, wrong = 0, []
    for folder in sorted((DATA / suite).iterdir()):
        if folder.name.startswith(UNREPEATABLE) and "zero_ratio" not in folder.name:
            continue
        if CORRECTED.match(folder.name):
            continue
        try:
            run_case(client, folder)
            passed += 1
        except tensord.Unsupported:
            pass
        except (tensord.Error, AssertionError, ValueError) as error:
            wrong.append(f"{folder.name}: {' '.join(str(error).split())[:200]}")
    assert not wrong, "\n".join(wrong)
    assert passed >= passed_before
