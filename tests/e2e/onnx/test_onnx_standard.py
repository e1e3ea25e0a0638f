"""The ONNX standard's own test cases, from the installed onnx package.

A case may be refused as unsupported, but never answered wrongly. Those that pass are listed in
onnx_passing_cases.txt. With TENSORD_REWRITE_DOCS=1, cases that have begun to pass are added to it.
"""

import os
import re
import warnings
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper
from onnx.backend.test.case import model, node

import tensord

PASSING = Path(__file__).with_name("onnx_passing_cases.txt")
# The standard's expected values for these come from NumPy's generator, which it does not prescribe.
UNREPEATABLE = re.compile("bernoulli|random|training_dropout(?!_zero_ratio)")
# These cast floats that are out of range, whose result the standard leaves undefined.
UNDEFINED = re.compile(r"cast(like)?_FLOAT(16)?_to_U?INT4")
# ONNX Runtime and PyTorch agree against these; see docs/onnx.md.
DISPUTED = {"test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True"}
TOLERANCES = {"float16": 4e-3, "bfloat16": 2e-2, "float32": 1e-4, "float64": 1e-4}


def standard_cases():
    with warnings.catch_warnings(action="ignore"):
        cases = [*node.collect_testcases(None), *model.collect_testcases()]
    return [
        case
        for case in cases
        if case.model
        and case.name not in DISPUTED
        and not UNREPEATABLE.search(case.name)
        and not UNDEFINED.search(case.name)
    ]


def as_value(given):
    if isinstance(given, list):
        return tensord.Array(map(as_value, given))
    if isinstance(given, onnx.TensorProto):
        return numpy_helper.to_array(given)
    return np.asarray(given)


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


def run_case(client, case):
    graph, (given, expected) = case.model.graph, case.data_sets[0]
    client.call("graph.load", name="case", onnx=case.model.SerializeToString())
    try:
        feeds = {port.name: as_value(x) for port, x in zip(graph.input, given, strict=False)}
        outputs = client.call("graph.run", graph="case", feeds=feeds)["outputs"]
    finally:
        client.call("graph.drop", name="case")
    for port, value in zip(graph.output, expected, strict=True):
        assert_same(outputs[port.name], as_value(value))


def test_no_case_is_wrong_and_the_listed_ones_pass(client):
    passed, wrong = set(), []
    for case in standard_cases():
        try:
            run_case(client, case)
            passed.add(case.name)
        except tensord.Unsupported:
            pass
        except (tensord.Error, AssertionError, ValueError) as error:
            wrong.append(f"{case.name}: {' '.join(str(error).split())[:200]}")
    assert not wrong, "\n".join(wrong)

    listed = set(PASSING.read_text().split())
    assert not listed - passed, "these cases no longer pass"
    if os.environ.get("TENSORD_REWRITE_DOCS"):
        PASSING.write_text("".join(f"{name}\n" for name in sorted(passed)))
    else:
        assert not passed - listed, f"these cases pass, and are not in {PASSING.name}"
