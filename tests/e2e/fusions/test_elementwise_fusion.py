"""What exporters spell out becomes one step, and what only resembles it keeps its meaning."""

import math

import numpy as np
import pytest

import tensord

RANDOM = np.random.default_rng(7)
X = RANDOM.normal(size=(2, 8, 8)).astype(np.float32)
SCALE, BIAS = RANDOM.normal(size=(2, 8)).astype(np.float32)
RATE = math.sqrt(2 / math.pi)


def steps_of(client, formula, x=X):
    """The ops that compute `formula(graph, x)`, once their results equal the unoptimized ones."""
    graph = tensord.Graph()
    results = formula(graph, graph.input("x", x.dtype, x.shape))
    results = results if isinstance(results, tuple) else (results,)
    graph.output(**{f"y{position}": y for position, y in enumerate(results)})
    outputs = []
    for optimize in (False, True):
        client.call("graph.load", name="fused", graph=graph, optimize=optimize)
        outputs.append(client.call("graph.run", graph="fused", feeds={"x": x})["outputs"])
    bound = 1e-5 if x.itemsize > 2 else 1e-2
    for name, plain in outputs[0].items():
        np.testing.assert_allclose(outputs[1][name], plain, bound, bound, strict=True)
    steps = client.call("graph.explain", graph="fused")["steps"]
    return [step["op"] for step in steps if step["op"] != "View"]


def erf_gate(g, x, divisor=2**0.5):
    return g.op("Erf", x / divisor) + 1


def mean(g, x, axis=-1):
    return g.op("ReduceMean", x, np.int64([axis]))


def deviation(g, x, axis=-1):
    return g.op("Sqrt", mean(g, x**2, axis) + 1e-5)


def layer_norm(g, x, axis=-1):
    centered = x - mean(g, x, axis)
    return centered / deviation(g, centered)


SPELLINGS = {
    "Gelu": [
        lambda g, x: x * erf_gate(g, x) * 0.5,
        lambda g, x: x * 0.5 * erf_gate(g, x),
        lambda g, x: x * (0.5 * erf_gate(g, x)),
        lambda g, x: (1 + g.op("Erf", math.sqrt(0.5) * x)) * x / 2,
        lambda g, x: 0.5 * x * (1 + g.op("Tanh", RATE * (x + 0.044715 * x**3))),
        lambda g, x: 0.5 * x * (1 + g.op("Tanh", x * RATE * (1 + 0.044715 * x * x))),
    ],
    "Swish": [lambda g, x: x * g.op("Sigmoid", x), lambda g, x: g.op("Sigmoid", 1.702 * x) * x],
    "LayerNorm": [layer_norm, lambda g, x: layer_norm(g, x) * SCALE + BIAS],
    "RmsNorm": [
        lambda g, x: g.constant(SCALE) * (x * g.op("Reciprocal", deviation(g, x))),
        lambda g, x: x * (1 / deviation(g, g.op("Cast", x, to=1))) * SCALE,
        lambda g, x: x * (mean(g, x * x) + 1e-6) ** -0.5,
    ],
}


@pytest.mark.parametrize(("op", "formula"), [(op, f) for op in SPELLINGS for f in SPELLINGS[op]])
def test_each_spelling_becomes_one_op(client, op, formula):
    assert steps_of(client, formula) == [op]


@pytest.mark.parametrize(
    ("op", "formula"),
    [
        ("Gelu", lambda g, x: x * erf_gate(g, x, 1.4) * 0.5),
        ("Gelu", lambda g, x: x * erf_gate(g, x) * 0.25),
        ("Gelu", lambda g, x: x * (g.op("Erf", x / 2**0.5) + 2) * 0.5),
        ("Gelu", lambda g, x: 0.5 / (x * erf_gate(g, x))),
        ("Gelu", lambda g, x: g.op("Abs", x) * erf_gate(g, x) * 0.5),
        ("Swish", lambda g, x: x * g.op("Sigmoid", x + 1)),
        ("LayerNorm", lambda g, x: layer_norm(g, x, axis=1)),
        ("RmsNorm", lambda g, x: x / deviation(g, x, axis=1)),
        ("RmsNorm", lambda g, x: deviation(g, x) / x),
        ("RmsNorm", lambda g, x: x * deviation(g, x)),
        ("RmsNorm", lambda g, x: x / deviation(g, x + 1)),
    ],
)
def test_a_near_miss_is_not_taken_for_the_op(client, op, formula):
    assert op not in steps_of(client, formula)


def test_a_scale_down_the_columns_stays_outside_the_norm(client):
    assert steps_of(client, lambda g, x: layer_norm(g, x) * SCALE[:, None]) == ["LayerNorm", "Mul"]


def test_ops_that_change_nothing_are_dropped(client):
    def formula(g, x):
        same = g.op("Where", np.ones(8, bool), (1 * x + 0) / 1 - 0, np.float32(5))
        return g.op("Softmax", g.op("Cast", same, to=1))

    assert steps_of(client, formula) == ["SoftmaxRows"]


def test_an_expand_is_dropped_only_if_broadcasting_does_its_work(client):
    def expanded(g, x):
        return g.op("Expand", mean(g, x), np.int64(X.shape))

    assert steps_of(client, lambda g, x: x + expanded(g, x)) == ["Reduce", "Add"]
    assert "Expand" in steps_of(client, lambda g, x: expanded(g, x) + 2)


def test_log_softmax_and_likelihood_become_cross_entropy(client):
    def formula(g, x):
        return g.op("NegativeLogLikelihoodLoss", g.op("LogSoftmax", x), np.arange(8))

    assert steps_of(client, formula, X[0]) == ["CrossEntropy", "Reduce"]


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_a_chain_with_a_diamond_and_a_condition_is_one_pass(client, dtype):
    def formula(g, x):
        shared = g.op("Tanh", x * 3 + BIAS.astype(dtype))
        clipped = g.op("Clip", shared, None, np.asarray(0.5, dtype))
        return g.op("Where", g.op("Less", x, np.asarray(0, dtype)), g.op("Sin", shared), clipped)

    assert steps_of(client, formula, X.astype(dtype)) == ["Elementwise"]


def test_a_chain_ends_at_an_output_and_at_a_cast_that_rounds(client):
    def formula(g, x):
        first = x * 3 + 1
        return first, g.op("Cast", g.op("Cast", first * 5, to=10), to=1) * 1024

    assert steps_of(client, formula) == ["Elementwise"] * 3


def test_a_long_chain_is_cut_into_few_steps(client):
    def formula(g, x):
        for term in range(500):
            x = g.op("Tanh", x + (term + 1) / 500)
        return x

    assert len(steps_of(client, formula)) < 60


@pytest.mark.parametrize("seed", range(8))
def test_random_chains_keep_their_results(client, seed):
    choose = np.random.default_rng(seed)

    def formula(g, x):
        values = [x, mean(g, x), mean(g, x, 1), g.constant(BIAS)]
        for _ in range(60):
            a, b = values[-1 - choose.integers(3)], values[choose.integers(len(values))]
            op = str(choose.choice(["Add", "Sub", "Mul", "Max", "Min"]))
            values.append(g.op(str(choose.choice(["Tanh", "Softsign", "Sin"])), g.op(op, a, b)))
        return values[-1], values[-9]

    assert "Elementwise" in steps_of(client, formula)
