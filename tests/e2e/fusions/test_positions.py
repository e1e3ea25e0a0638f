"""How transformers encode positions: rotations become one step, and tables are computed once."""

import numpy as np
import pytest

from tests.support.products import BATCH, HEADS, WIDTH, Net, number, split_heads

LENGTH, HALF = 5, WIDTH // 2


@pytest.fixture
def net(server):
    """On the CPU, whatever device the other tests use."""
    return Net(server.connect(device=None))


def part(net, x, start, end):
    return net.op("Slice", x, *np.array([[start], [end], [-1]]))


def rotated(net, x, cosines, sines, cut=HALF):
    turned = net.op("Concat", -part(net, x, cut, WIDTH), part(net, x, 0, cut), axis=-1)
    return x * cosines + turned * sines


def computed_angles(net):
    half = net.input(BATCH, LENGTH, HALF)
    angles = net.op("Concat", half, half, axis=-1)
    return [
        net.reshape(net.op(op, angles) * number(1.5), BATCH, 1, LENGTH, WIDTH)
        for op in ("Cos", "Sin")
    ]


def looked_up_angles(net):
    positions = net.feed(np.array([3, 0, 8, 1, 1]))
    return [net.op("Gather", np.tile(net.noise((9, HALF)), 2), positions) for _ in range(2)]


@pytest.mark.parametrize("angles", [computed_angles, looked_up_angles])
@pytest.mark.parametrize("splits_heads", [False, True])
def test_a_spelled_out_rotation_becomes_one_step(net, angles, splits_heads):
    if splits_heads:
        x = split_heads(net, net.input(BATCH, LENGTH, HEADS * WIDTH))
    else:
        x = net.input(BATCH, HEADS, LENGTH, WIDTH)
    steps = net.check(rotated(net, x, *angles(net)))
    assert steps[steps.index("RotatePairs") :] == ["RotatePairs"] + ["Transpose"] * splits_heads
    net.check_gradients()


@pytest.mark.parametrize(
    ("angles", "cut"),
    [
        pytest.param(lambda net: [net.noise((LENGTH, WIDTH))] * 2, HALF, id="unequal halves"),
        pytest.param(lambda net: [net.input(LENGTH, WIDTH)] * 2, HALF, id="unknown halves"),
        pytest.param(
            lambda net: [np.tile(net.noise((HEADS, LENGTH, HALF)), 2)] * 2, HALF, id="by head"
        ),
        pytest.param(looked_up_angles, HALF - 1, id="cut elsewhere"),
    ],
)
def test_what_only_looks_like_a_rotation_is_left_alone(net, angles, cut):
    x = net.input(BATCH, HEADS, LENGTH, WIDTH)
    assert "RotatePairs" not in net.check(rotated(net, x, *angles(net), cut))


def biased_by_distance(net, length):
    positions = net.op("Range", *np.array([0, length, 1]))
    distances = net.op("Abs", positions - net.reshape(positions, length, 1))
    biases = net.op("Gather", net.weight(8), net.op("Min", distances, np.array(7)))
    return net.input(length, length) + biases


def test_a_table_of_relative_positions_is_computed_once_and_follows_its_weight(net):
    assert net.check(biased_by_distance(net, 100)) == ["Add"]
    net.model["w1"] = np.arange(8, dtype="float32")
    distances = abs(np.arange(100) - np.arange(100)[:, None])
    expected = net.feeds["x0"] + np.minimum(distances, 7).astype("float32")
    np.testing.assert_array_equal(net.model.run(net.feeds)["y0"], expected)


def test_a_plan_keeps_no_large_table(net):
    before = net.client.stats()["session_bytes"]
    assert "Gather" in net.check(biased_by_distance(net, 600))
    assert net.client.stats()["session_bytes"] - before < 600 * 600
