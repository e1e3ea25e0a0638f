"""What fuses into products and attention, and that the fused graph still computes the formula."""

import numpy as np
import pytest

import tensord
from tests.support.products import (
    BATCH,
    HEADS,
    LOWEST,
    SPELLINGS,
    WIDTH,
    Net,
    attend,
    causal,
    guarded,
    merge_heads,
    number,
    softmax,
    split_heads,
)


@pytest.fixture
def net(client):
    return Net(client)


def test_transposes_of_operands_and_result_become_strides(net):
    a = net.transpose(net.input(2, 7, 3, 5), 0, 2, 1, 3)
    b = net.transpose(net.input(2, 9, 3, 5), 0, 2, 3, 1)
    assert net.check(net.transpose(a @ b, 0, 3, 1, 2)) == ["Product"]
    net.check_gradients()


def test_a_transpose_that_leaves_no_axis_adjacent_stays_a_copy(net):
    a = net.transpose(net.input(4, 5, 3), 2, 0, 1)
    assert net.check(a @ net.input(3, 5, 6)) == ["Transpose", "Product"]


def test_slices_are_read_in_place(net):
    a, b = net.graph.op_outputs("Split", 2, net.input(8, 16), axis=1, num_outputs=2)
    assert net.check(a @ b) == ["Product"]


def test_a_transposed_weight_needs_no_step_and_reads_back_unchanged(net):
    weight = net.noise((1000, 512))
    y = net.input(3, 512) @ net.transpose(net.graph.variable("w", weight), 1, 0)
    assert [step["op"] for step in net.plan(y)] == ["Product"]
    actual = net.model.run(net.feeds)["y0"]
    np.testing.assert_allclose(actual, net.feeds["x0"] @ weight.T, atol=1e-4)
    np.testing.assert_array_equal(net.model["w"], weight)


@pytest.mark.parametrize(
    ("activation", "attrs"),
    [
        ("Relu", {}),
        ("Gelu", {}),
        ("Gelu", {"approximate": "tanh"}),
        ("Sigmoid", {}),
        ("Tanh", {}),
        ("Swish", {}),
        ("HardSwish", {}),
        ("LeakyRelu", {"alpha": 0.2}),
    ],
)
def test_scale_bias_residual_and_activation_join_the_product(net, activation, attrs):
    y = net.op("Gemm", net.input(14, 24), net.weight(37, 24), net.weight(37), transB=1, alpha=0.5)
    y = net.input(2, 7, 37) + net.reshape(y * net.weight(37), 2, 7, 37)
    assert net.check(net.op(activation, y, **attrs)) == ["Product"]


def test_a_bias_by_row_is_not_taken_for_one_by_column(net):
    assert len(net.check(net.input(6, 4) @ net.weight(4, 6) + net.weight(6, 1))) == 2


def test_a_product_that_is_also_an_output_keeps_its_value(net):
    y = net.input(6, 4) @ net.weight(4, 6)
    assert len(net.check(y, y.relu())) == 2


def test_projections_of_one_value_are_one_step(net):
    x = net.input(2, 5, 48)
    outputs = [x @ net.weight(48, width) + net.weight(width) for width in (16, 100, 33)]
    assert net.check(*outputs) == ["Projections"]


def test_a_chain_is_reordered_where_that_pays(net):
    steps = net.plan(net.input(90, 80) @ net.input(80, 70) @ net.input(70, 2))
    assert steps[-1]["attrs"]["order"] == "A(BC)"
    a, b, c = net.feeds.values()
    np.testing.assert_allclose(net.model.run(net.feeds)["y0"], a @ b @ c, atol=1e-3)


def test_a_chain_that_is_already_cheapest_is_left_alone(net):
    steps = net.plan(net.input(4, 90) @ net.weight(90, 8) @ net.weight(8, 90))
    assert [step["attrs"].get("order") for step in steps] == [None, None]


@pytest.mark.parametrize(
    ("shapes", "order", "cost"),
    [
        ([(2, 8), (8, 4)], "AB", 64),
        ([(2, 10), (10, 0), (0, 3)], "(AB)C", 0),
        ([(0, 10), (10, 4), (4, 3)], "(AB)C", 0),
        ([(2, 10), (10, 4), (4, 3)], "(AB)C", 104),
        ([(3, 4), (4, 8), (8, 2)], "A(BC)", 88),
        ([(8, 6), (6, 3), (3, 4), (4, 5)], "(AB)(CD)", 324),
        ([(4,), (4, 3)], "AB", 12),
        ([(4,), (4, 3), (3, 3)], "(AB)C", 21),
        ([(4,), (4, 3), (3, 4), (4, 5)], "((AB)C)D", 44),
        ([(3, 6), (6,)], "AB", 18),
        ([(2, 4), (4, 3), (3,)], "A(BC)", 20),
        ([(2, 3), (3, 2), (2, 3), (3,)], "A(B(CD))", 18),
        ([(4,), (4,)], "AB", 4),
        ([(6,), (6, 4), (4,)], "(AB)C", 28),
        ([(3,), (3, 4), (4, 2), (2,)], "((AB)C)D", 22),
        ([(2048, 2048)] * 4, "A(B(CD))", 25769803776),
        ([(2**22, 2**22)] * 3, "A(BC)", 2**63 - 1),
    ],
)
def test_explain_shows_the_order_and_cost_of_multi_dot(net, shapes, order, cost):
    operands = [net.graph.input(f"x{i}", "float32", shape) for i, shape in enumerate(shapes)]
    attrs = net.plan(net.op("MultiDot", *operands))[-1]["attrs"]
    assert (attrs["order"], attrs["cost"]) == (order, cost)


def test_multi_dot_refuses_plain_numbers(client):
    with pytest.raises(tensord.InvalidType):
        client.call("op.run", op="MultiDot", inputs=[1, 2])


@pytest.mark.parametrize(("queries", "keys"), [(1, 19), (13, 13), (100, 270)])
@pytest.mark.parametrize("spelling", SPELLINGS)
def test_attention_is_one_step_however_it_is_spelled(net, spelling, queries, keys):
    y = attend(net, queries, keys, lambda q, k: SPELLINGS[spelling](net, q, k, queries, keys))
    assert net.check(y) == ["TiledAttention"]
    net.check_gradients()


@pytest.mark.parametrize("low", [LOWEST, -np.inf])
@pytest.mark.parametrize("normalise", [softmax, guarded])
def test_a_query_that_sees_no_key_gets_what_the_graph_says(net, normalise, low):
    mask = number(np.where(causal(9, 9), 0, low))
    mask[4] = low
    y = attend(net, 9, 9, lambda q, k: normalise(net, q @ k + net.feed(mask)))
    assert net.check(y) == ["TiledAttention"]


def test_a_fused_projection_is_split_by_strides(net):
    fused = net.input(BATCH, 7, 3 * HEADS * WIDTH)
    q, k, v = (
        split_heads(net, x) for x in net.graph.op_outputs("Split", 3, fused, axis=2, num_outputs=3)
    )
    y = merge_heads(net, softmax(net, q @ net.transpose(k, 0, 1, 3, 2)) @ v)
    assert net.check(y) == ["TiledAttention"]
    net.check_gradients()


def test_heads_folded_into_the_batch_are_found(net):
    q, k, v = (split_heads(net, net.input(BATCH, 7, HEADS * WIDTH)) for _ in range(3))
    q, k, v = (net.reshape(x, -1, 7, WIDTH) for x in (q, k, v))
    scores = net.reshape(q @ net.transpose(k, 0, 2, 1), BATCH, HEADS, 7, 7)
    weights = softmax(net, net.reshape(scores + net.input(BATCH, 1, 7, 7), -1, 7, 7))
    y = merge_heads(net, net.reshape(weights @ v, BATCH, HEADS, 7, WIDTH))
    assert net.check(y) == ["TiledAttention"]
    net.check_gradients()


def test_repeated_key_heads_are_not_copied(net):
    def repeated():
        x = net.op("Expand", net.input(BATCH, 2, 1, 9, WIDTH), np.array([BATCH, 2, 3, 9, WIDTH]))
        return net.reshape(x, BATCH, 6, 9, WIDTH)

    scores = net.input(BATCH, 6, 5, WIDTH) @ net.transpose(repeated(), 0, 1, 3, 2)
    assert net.check(softmax(net, scores) @ repeated()) == ["TiledAttention"]
    net.check_gradients()


def test_weights_that_are_also_an_output_are_still_computed(net):
    weights = softmax(net, net.input(2, 5, 4) @ net.input(2, 4, 6))
    assert "TiledAttention" not in net.check(weights @ net.input(2, 6, 3), weights)


def encoder_layer(net, x):
    width = HEADS * WIDTH
    q, k, v = (split_heads(net, x @ net.weight(width, width) + net.weight(width)) for _ in range(3))
    scores = q @ net.transpose(k, 0, 1, 3, 2) / number(30) + net.input(BATCH, 1, 10, 10)
    x = x + merge_heads(net, softmax(net, scores) @ v) @ net.weight(width, width)
    x = net.op("LayerNormalization", x, net.weight(width), net.weight(width))
    return x + net.op("Gelu", x @ net.weight(width, 40)) @ net.weight(40, width) / number(9)


@pytest.mark.parametrize(
    ("select", "tokens"),
    [
        (lambda net, y: net.op("Gather", y, np.array(0), axis=1), 1),
        (lambda net, y: net.op("Gather", y, np.array([-1]), axis=-2), 1),
        (lambda net, y: net.op("Slice", y, np.array([4]), np.array([7]), np.array([1])), 3),
    ],
)
def test_only_the_tokens_that_are_read_are_computed(net, select, tokens):
    net.check(select(net, encoder_layer(net, net.input(BATCH, 10, HEADS * WIDTH))))
    net.check_gradients()
    steps = {step["op"]: step["attrs"] for step in net.model.explain()["steps"]}
    assert steps["TiledAttention"]["sizes"][:2] == [tokens, 10]
    assert steps["Product"]["sizes"][0] == BATCH * tokens


def test_a_gather_past_the_end_of_a_product_is_still_refused(net):
    with pytest.raises(tensord.InvalidArgument, match="out of range"):
        net.check(net.op("Gather", net.input(6, 4) @ net.weight(4, 5), np.array(6)))


def scrambled(net, shape, depth=3):
    """A value of this shape that came through a few random copies."""
    random, rank = net.random, len(shape)
    kind = random.choice(["input", "weight", "transpose", "transpose", "view", "slice", "expand"])
    axis = random.integers(rank)
    if kind == "weight":
        return net.weight(*shape)
    if kind == "input" or depth == 0:
        return net.input(*shape)
    if kind == "transpose":
        perm = random.permutation(rank)
        source = scrambled(net, [shape[i] for i in np.argsort(perm)], depth - 1)
        return net.transpose(source, *perm.tolist())
    if kind == "view":
        regrouped = [int(size) for size in random.permutation(shape)]
        if rank > 2 and random.random() < 0.5:
            regrouped[:2] = [regrouped[0] * regrouped[1]]
        return net.reshape(scrambled(net, regrouped, depth - 1), *shape)
    source = list(shape)
    if kind == "expand":
        source[axis] = 1
        return net.op("Expand", scrambled(net, source, depth - 1), np.array(shape))
    start, step = random.integers(3), random.integers(1, 3)
    source[axis] = int(start + step * shape[axis])
    bounds = (np.array([n]) for n in (start, source[axis], axis, step))
    return net.op("Slice", scrambled(net, source, depth - 1), *bounds)


@pytest.mark.parametrize("attends", [False, True])
def test_random_copies_around_a_product_change_no_result(client, attends):
    for seed in range(150):
        net = Net(client, seed)
        *batch, rows, depth, columns = net.random.choice([1, 2, 3, 4, 6], 5).tolist()

        def operand(*matrix, net=net, batch=batch):
            return scrambled(
                net, [n if net.random.random() < 0.8 else 1 for n in batch] + [*matrix]
            )

        y = scrambled(net, [*batch, rows, depth]) @ operand(depth, columns)
        if attends:
            y = softmax(net, y + operand(rows, columns)) @ operand(columns, depth)
        elif seed % 2:
            y = (y + net.weight(columns)).relu()
        net.check(net.transpose(y, *net.random.permutation(4).tolist()))
        if net.feeds:
            net.check_gradients()
