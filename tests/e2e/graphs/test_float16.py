"""A float16 graph keeps float32 between its ops, as ONNX Runtime's CPU back end does."""

import os

import numpy as np
import pytest
import torch

import tensord
from tests.support.arrays import floats, ints, noise
from tests.support.onnx_runtime import assert_agrees, build, tensord_outputs

LARGE = (noise(2, 256) * 30).astype(np.float16)  # a row's squares add up to more than 65,504
NORM = "q = Mul({0}, {0}) s = ReduceSum(q, last) m = Mul(s, share) r = Sqrt(m) y = Div({0}, r)"
CONSTANTS = {"last": ints(-1), "share": np.float16(1 / 256)}
BRANCH = f"g () => (float16[] y) {{ {NORM.format('x')} }}"
TOLERANCE = 2e-3


@pytest.mark.parametrize("optimize", [True, False])
@pytest.mark.parametrize(
    "nodes",
    [
        pytest.param(NORM.format("x"), id="a norm"),
        pytest.param(
            "f = Cast<to = 1>(x) h = Cast<to = 10>(f) " + NORM.format("h"), id="after a cast"
        ),
        pytest.param(
            "n = NonZero(xs) i = Squeeze(n, first) g = Gather(x, i) " + NORM.format("g"),
            id="of a shape that depends on data",
        ),
        pytest.param(
            f"y = If<then_branch = {BRANCH}, else_branch = {BRANCH}>(xc)", id="in a branch"
        ),
        pytest.param(
            "q = Mul(x, x) s = ReduceSum(q, last) t = Transpose(s) y = Mul(t, share)",
            id="through a transpose",
        ),
        pytest.param("q = Mul(x, x) s = ReduceSum(q, last) y = Cast<to = 1>(s)", id="into a cast"),
        pytest.param(
            "q = Mul(x, x) s = ReduceSum(q, last) t, i = TopK<axis = 0>(s, one) y = Mul(t, share)",
            id="beside an integer output",
        ),
    ],
)
def test_a_sum_may_pass_the_range_of_float16_between_ops(client, nodes, optimize):
    others = {"xs": ints(1, 1), "xc": np.bool_([True]), "first": ints(0), "one": ints(1)}
    model, feeds = build(nodes, x=LARGE, **CONSTANTS, **others)
    assert_agrees(client, model, feeds, TOLERANCE, optimize=optimize)
    assert np.isfinite(tensord_outputs(client, model, feeds)[0]).all()


@pytest.mark.cpu_only
def test_a_product_may_pass_the_range_of_float16(client):
    nodes = "t = Transpose(x) p = MatMul(x, t) y = Mul(p, share)"
    assert_agrees(client, *build(nodes, x=LARGE, **CONSTANTS), TOLERANCE)


@pytest.mark.parametrize(
    ("nodes", "x"),
    [
        ("h = Cast<to = 10>(x) f = Cast<to = 1>(h) y = Sub(f, x)", floats(1e5, 1.0001)),
        ("a = Abs(x) h = Cast<to = 10>(a) y = Cast<to = 1>(h)", floats(1e5, 1.0001)),
        ("h = Cast<to = 10>(x) t = Transpose(h) y = Cast<to = 1>(t)", floats(1e5, 1.0001)),
        ("h = Cast<to = 10>(x) y = Cast<to = 7>(h)", ints(2049)),
        ("h = Cast<to = 10>(x) r = Sqrt(h) y = Cast<to = 1>(r)", floats(1e6, 1.0001)),
        ("h = Cast<to = 10>(x) y = Sqrt(h)", ints(10**6)),
        ("q = Mul(x, x) y = IsInf(q)", np.float16([300, 3])),
        ("y = Mul(x, x) z = Div(y, x)", np.float16([300, 3])),
    ],
)
def test_casts_and_outputs_round_as_in_onnx_runtime(client, nodes, x):
    outputs = "yz" if "z =" in nodes else "y"
    assert_agrees(client, *build(nodes, 20, outputs, x=x), 1e-6)


def test_outputs_keep_the_dtypes_that_the_graph_gives_them(client):
    nodes = "a = Neg(x) y, m, d = LayerNormalization(a, s) p = Pow(xf, a) i = ArgMax(a)"
    x = noise(2, 8).astype(np.float16)
    model, feeds = build(nodes, outputs="ymdpi", x=x, xf=abs(noise(8)), s=x[0])
    dtypes = [output.dtype.name for output in tensord_outputs(client, model, feeds)]
    assert dtypes == ["float16", "float32", "float32", "float32", "int64"]


def test_float16_still_does_not_mix_with_float32(client):
    with pytest.raises(tensord.InvalidType, match="float32, but A is float16"):
        tensord_outputs(client, *build("a = Neg(x) y = Add(a, w)", x=LARGE, w=noise(256)))


def test_an_error_describes_operands_as_the_graph_has_them(client):
    with pytest.raises(tensord.InvalidArgument, match=r"float16\[2,256\], float16\[2,256\]"):
        tensord_outputs(client, *build("a = Neg(x) y = MatMul(a, w)", x=LARGE, w=LARGE))


def test_a_table_is_not_widened_to_look_a_row_up(client):
    table = noise(5000, 8).astype(np.float16)
    model, feeds = build("g = Gather(table, x) y = Tanh(g)", x=ints(3, 4999), table=table)
    assert_agrees(client, model, feeds, TOLERANCE)
    values = client.call("graph.explain", graph="m")["values"]
    assert [value["dtype"] for value in values if value["shape"] == [5000, 8]] == ["float16"]


def test_products_take_float16_activations_on_a_gpu_alone(client):
    w = noise(256, 32).astype(np.float16)
    tensord_outputs(client, *build("a = Tanh(x) p = MatMul(a, w) y = Tanh(p)", x=LARGE, w=w))
    plan = client.call("graph.explain", graph="m", shapes={"x": [2, 256]})
    dtypes = {value["id"]: value["dtype"] for value in plan["values"]}
    (product,) = (step for step in plan["steps"] if step["op"].endswith("Product"))
    expected = "float16" if os.environ.get("TENSORD_TEST_DEVICE") else "float32"
    assert [dtypes[each] for each in product["inputs"] if each in dtypes] == [expected, "float16"]


def test_a_trainer_sees_the_same_values_and_gradients_as_float32_would_give(client):
    gain = np.ones(256, np.float16)
    model, feeds = build("g = Mul(x, gain) " + NORM.format("g"), x=LARGE, gain=gain, **CONSTANTS)
    client.call("graph.load", name="m", onnx=model.SerializeToString())
    loss, optimizer = {"kind": "mse", "output": "y", "target": "t"}, {"kind": "sgd", "lr": 10}
    client.call(
        "train.create", name="t", graph="m", loss=loss, optimizer=optimizer, params=["gain"]
    )
    target = noise(256, 2).T.astype(np.float16)
    client.call("graph.run", graph="t", feeds={**feeds, "t": target})

    weight = torch.ones(256, requires_grad=True)
    y = torch.nn.functional.rms_norm(torch.tensor(LARGE).float() * weight, [256])
    torch.nn.functional.mse_loss(y, torch.tensor(target).float()).backward()
    trained = client.call("var.get", scope="t", name="gain")["value"]
    np.testing.assert_allclose(trained, 1 - 10 * weight.grad.numpy(), atol=TOLERANCE)


def test_weights_are_not_kept_in_float32_beside_their_float16(client):
    w = noise(256, 64).astype(np.float16)
    tensord_outputs(client, *build("y = MatMul(x, w)", x=LARGE, w=w))
    values = client.call("graph.explain", graph="m", shapes={"x": [2, 256]})["values"]
    assert [value["dtype"] for value in values if value["home"] == "constant"] == ["float16"]
