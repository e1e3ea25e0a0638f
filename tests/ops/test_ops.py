"""Runs every row of cases/ against a real server. rows.py says what a row can hold."""

import contextlib
from collections import Counter

import numpy as np
import onnx
import pytest

import tensord
from tests.ops.case_spec import FLOATS, Ragged, Refusal
from tests.ops.cases import cases_by_family
from tests.ops.oracle import assert_close, converted, each_array, elements, expected_outputs
from tests.ops.variations import emptied, hostile

ROWS = [row for family in cases_by_family().values() for row in family]
CASES = [row for row in ROWS if not isinstance(row, Refusal)]
TYPED_ERRORS = {"invalid_argument", "invalid_type", "unsupported", "resource_exhausted"}
STEP = 1e-6


def for_each(rows):
    seen = Counter()
    numbers = {id(row): (seen.update([row.op]), seen[row.op])[1] for row in ROWS}
    return pytest.mark.parametrize("case", rows, ids=lambda row: f"{row.op}-{numbers[id(row)]}")


def is_onnx(case, inputs):
    return (
        onnx.defs.has(case.op)
        and not any(isinstance(x, Ragged) for x in inputs)
        and not any(isinstance(attr, dict) for attr in case.attrs.values())
    )


def has_gradient_test(case):
    return case.differentiated and not case.check and "float64" in (case.dtypes or FLOATS)


def test_every_op_has_a_case(runner):
    missing = sorted(set(runner.ops()) - {case.op for case in CASES})
    assert not missing, " ".join(missing)


def test_every_gradient_has_a_case(runner):
    differentiable = {op for op in runner.ops() if runner.describe(op)["gradient"]}
    differentiable -= {case.op for case in CASES if case.check}  # their runs differ
    # Finite differences cannot show a gradient that passes straight through a rounding, so
    # test_quantized_gradients.py compares these with PyTorch.
    differentiable -= {"QuantizeLinear", "DynamicQuantizeLinear", "QLinearMatMul", "QLinearConv"}
    for case in filter(has_gradient_test, CASES):
        called = (case.functions or {}).values()
        differentiable -= {case.op, *(node["op"] for graph in called for node in graph["nodes"])}
    missing = sorted(differentiable)
    assert not missing, " ".join(missing)


@for_each(CASES)
def test_every_way_of_running_matches_the_oracle(runner, other_isas, case):
    for number, dtype in enumerate(runner.dtypes(case)):
        inputs = case.values(dtype)
        results = {
            "eager": runner.eager(case, inputs),
            "reference kernels": runner.eager(case, inputs, kernel="reference"),
            "graph": runner.graph(case, inputs),
        }
        if number == 0 or dtype in ("float16", "int64"):
            results["unoptimized graph"] = runner.graph(case, inputs, optimize=False)
            results["graph with weights"] = runner.graph(case, inputs, fed=1)
            results |= {isa: other.eager(case, inputs) for isa, other in other_isas.items()}
        if number == 0 and is_onnx(case, inputs):
            results["ONNX file"] = runner.onnx(case, inputs)

        expected = None if case.check else expected_outputs(case, inputs, dtype)
        for way, outputs in results.items():
            if case.check:
                case.check(outputs, inputs)
            else:
                assert_close(
                    outputs, expected, 0 if case.exact else case.tolerance, f"{way}, {dtype}"
                )


def assert_matches_finite_differences(runner, case, inputs, seeds, gradients):
    """Compares each gradient's component along random directions with the loss's slope."""
    generator = case.generator()

    def loss(position, shift):
        moved = list(inputs)
        moved[position] = each_array(lambda x: np.asarray(x + shift), inputs[position])
        outputs = runner.eager(case, moved)
        return sum(np.vdot(elements(outputs[at]), seed) for at, seed in seeds.items())

    for position, gradient in zip(case.differentiated, gradients, strict=True):
        assert gradient.shape == elements(inputs[position]).shape
        for _ in range(3):
            direction = generator.uniform(-1, 1, gradient.shape)
            rise = loss(position, STEP * direction) - loss(position, -STEP * direction)
            bound = 1e-5 * case.tolerance * max(1, np.linalg.norm(gradient))
            assert np.vdot(gradient, direction) == pytest.approx(rise / (2 * STEP), abs=bound), (
                f"the gradient of input {position}"
            )


def seeds_for(case, outputs):
    generator = case.generator()
    generator.random(7)  # so that a seed is not a multiple of the first input
    return {
        position: np.asarray(generator.uniform(-1, 1, elements(y).shape), np.float32).astype(float)
        for position, y in enumerate(outputs[: case.seeded])
        if not isinstance(y, list) and elements(y).dtype.name in FLOATS
    }


@for_each([case for case in CASES if has_gradient_test(case)])
def test_gradients_match_finite_differences(runner, other_isas, case):
    if not runner.describe(case.op)["gradient"] or "float64" not in runner.dtypes(case):
        return
    single = case.values("float32")
    double = [converted(x, "float64") if at in case.swept else x for at, x in enumerate(single)]
    seeds = seeds_for(case, runner.eager(case, double))
    exact = runner.gradients(case, double, seeds)
    assert_matches_finite_differences(runner, case, double, seeds, exact)

    in_graph = runner.gradients(case, double, seeds, in_graph=True)
    assert_close(in_graph, exact, case.tolerance, "in a graph")
    rounded = converted(exact, "float32")
    for isa, other in {"default": runner, **other_isas}.items():
        for in_graph in (False, True) if other is runner else (False,):
            gradients = other.gradients(case, single, seeds, in_graph=in_graph)
            assert_close(gradients, rounded, 4 * case.tolerance, f"float32, {isa}, {in_graph=}")


@contextlib.contextmanager
def typed_error_allowed(label, codes=TYPED_ERRORS):
    try:
        yield
    except tensord.Error as refusal:
        assert refusal.code in codes, f"{label}: {refusal}"
    except Exception as failure:
        failure.add_note(f"with {label}")
        raise


@for_each([case for case in CASES if case.swept])
def test_a_size_of_zero_gives_the_right_result_or_a_typed_error(runner, case):
    dtype = runner.dtypes(case)[0]
    for specs in emptied(case.inputs):
        inputs = case.values(dtype, specs)
        with typed_error_allowed(specs):
            outputs = runner.eager(case, inputs)
            if case.check:
                continue
            if any(np.size(elements(y)) for y in outputs if not isinstance(y, list)):
                runner.soil(outputs)
                again = runner.eager(case, inputs, kernel="reference")
                assert_close(again, outputs, case.tolerance, "from dirty memory")
            try:
                expected = expected_outputs(case, inputs, dtype) if case.empty_oracle else None
            except Exception:  # NumPy refuses much that has no elements.
                expected = None
            if expected is not None:
                assert_close(outputs, expected, case.tolerance, "against the oracle")
            if runner.describe(case.op)["gradient"] and has_gradient_test(case) and dtype in FLOATS:
                gradients = runner.gradients(case, inputs, seeds_for(case, outputs))
                shapes = [elements(inputs[position]).shape for position in case.differentiated]
                assert [gradient.shape for gradient in gradients] == shapes


@for_each([case for case in CASES if not case.functions])
def test_hostile_numbers_give_a_result_or_a_typed_error(runner, case):
    inputs = case.values(runner.dtypes(case)[0])
    for label, attrs, changed in hostile(case, inputs, runner.describe(case.op)["attrs"]):
        with typed_error_allowed(label, TYPED_ERRORS | {"deadline_exceeded"}):
            runner.attempt(case, changed, attrs)


@for_each([row for row in ROWS if isinstance(row, Refusal)])
def test_a_refusal_is_the_same_as_an_op_a_graph_and_an_onnx_file(runner, case):
    inputs = case.values(runner.dtypes(case)[0])
    for way in (runner.eager, runner.graph, runner.onnx)[: 3 if is_onnx(case, inputs) else 2]:
        with pytest.raises(tensord.Error) as refusal:
            way(case, inputs)
        assert refusal.value.code == case.code, f"{way.__name__}: {refusal.value}"
        assert case.message in str(refusal.value), way.__name__
