"""An If on a condition that only a run can tell: each branch is planned like any other graph."""

import numpy as np
import pytest

import tensord
from tests.support.graphs import node, port

WIDTH = 512
RANDOM = np.random.default_rng(0)
X = RANDOM.uniform(0.5, 1, (2, WIDTH)).astype("float32")
W = RANDOM.uniform(-0.05, 0.05, (WIDTH, WIDTH)).astype("float32")
BY_SIGN = [node("ReduceSum", "x", "sum"), node("Greater", "sum zero", "positive")]


def branch(*nodes):
    return {"nodes": list(nodes), "outputs": [nodes[-1]["outputs"][0]]}


def layer(activation):
    return branch(node("MatMul", "x w", "p"), node(activation, "p", "a"))


def load(client, nodes, *inputs, w=W):
    graph = {
        "inputs": [port("x", "n", WIDTH, dtype=w.dtype.name), *inputs],
        "variables": {"w": w, "zero": np.zeros((), w.dtype)},
        "nodes": nodes,
        "outputs": ["y"],
    }
    client.call("graph.load", name="g", graph=graph)


def choice(output="y", then_branch=None):
    branches = {"then_branch": then_branch or layer("Relu"), "else_branch": layer("Tanh")}
    return node("If", "positive", output, **branches)


def run(client, **feeds):
    return client.call("graph.run", graph="g", feeds=feeds)["outputs"]["y"]


def profiled_steps(client, **feeds):
    return client.call("graph.run", graph="g", feeds=feeds, profile=True)["profile"]["traceEvents"]


def plans_compiled(client):
    return client.stats()["plan_cache"]["misses_total"]


@pytest.fixture
def client(server):
    """On the CPU, whatever device the other tests use."""
    return server.connect(device=None)


def test_each_branch_is_compiled_once_whatever_it_is_fed(client):
    by_token = branch(node("Gather", "w token", "row"), node("Add", "x row", "a"))
    load(client, [*BY_SIGN, choice(then_branch=by_token)], port("token", 1, dtype="int64"))
    before = plans_compiled(client)
    for token in range(5):
        feeds = {"token": np.array([token])}
        np.testing.assert_array_equal(run(client, x=X, **feeds), X + W[token])
        np.testing.assert_allclose(run(client, x=-X, **feeds), np.tanh(-X @ W), atol=1e-5)
    assert plans_compiled(client) - before == 3


def test_a_profile_shows_the_fused_steps_of_nested_branches_within_their_ifs(client):
    load(client, [*BY_SIGN, choice(then_branch=branch(choice("inner")))])
    outer, inner, product = profiled_steps(client, x=X)[-3:]
    assert [outer["name"], inner["name"], product["name"]] == ["If", "If", "Product"]
    assert product["args"]["fusion"] == "product and activation"
    assert outer["ts"] <= inner["ts"] <= product["ts"]
    assert outer["dur"] >= inner["dur"] >= product["dur"]


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("is_fed", [False, True])
def test_a_weight_that_both_branches_read_is_held_once(client, dtype, is_fed):
    w, before = W.astype(dtype), client.stats()["session_bytes"]
    if is_fed:
        load(client, [choice()], port("positive", dtype="bool"), w=w)
    else:
        load(client, [*BY_SIGN, choice()], w=w)
    for x, expected in (X, np.maximum(X @ W, 0)), (-X, np.tanh(-X @ W)):
        flag = {"positive": x.sum() > 0} if is_fed else {}
        np.testing.assert_allclose(run(client, x=x.astype(dtype), **flag), expected, atol=5e-3)
    assert client.stats()["session_bytes"] - before < 1.5 * w.nbytes


def test_a_branch_sees_a_weight_that_was_written(client):
    load(client, [*BY_SIGN, choice()])
    run(client, x=X)
    client.call("var.put", scope="g", name="w", value=-W)
    np.testing.assert_allclose(run(client, x=X), np.maximum(X @ -W, 0), atol=1e-5)


def test_what_follows_is_planned_if_the_branches_agree_on_a_shape(client):
    after = [node("MatMul", "chosen w", "q"), node("Sigmoid", "q", "y")]
    doubled = branch(node("Concat", "x x", "both", axis=0))
    for then_branch, chosen, steps in [
        (layer("Relu"), np.maximum(X @ W, 0), ["Product"]),
        (doubled, np.concatenate([X, X]), ["Remainder"]),
    ]:
        load(client, [*BY_SIGN, choice("chosen", then_branch), *after])
        plan = client.call("graph.explain", graph="g", shapes={"x": X.shape})
        ops = [step["op"] for step in plan["steps"]]
        assert ops[ops.index("If") + 1 :] == steps
        np.testing.assert_allclose(run(client, x=X), 1 / (1 + np.exp(-chosen @ W)), atol=1e-5)


def test_a_branch_that_cannot_take_its_inputs_fails_only_the_runs_that_choose_it(client):
    load(client, [*BY_SIGN, choice(then_branch=branch(node("MatMul", "x x", "square")))])
    np.testing.assert_allclose(run(client, x=-X), np.tanh(-X @ W), atol=1e-5)
    with pytest.raises(tensord.InvalidArgument, match=f"MatMul.*{WIDTH} and 2"):
        run(client, x=X)


def test_the_plans_of_many_branches_stay_cached(client):
    chain = []
    for i in range(100):
        negated = branch(node("Neg", f"v{i}" if i else "x", "negated"))
        chain.append(node("If", "positive", f"v{i + 1}", then_branch=negated, else_branch=negated))
    load(client, [*BY_SIGN, *chain, node("Identity", "v100", "y")])
    run(client, x=X)
    compiled = plans_compiled(client)
    np.testing.assert_array_equal(run(client, x=X), X)
    assert plans_compiled(client) == compiled
