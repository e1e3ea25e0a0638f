"""The tape and backward passes. Each op's own rule is checked in tests/ops."""

import numpy as np
import pytest

import tensord
from tensord import Graph, Ragged, RowSparse
from tests.support.variables import get


def leaf(client, name, value):
    return client.tensor(np.asarray(value, "f4"), requires_grad=True, name=name)


def run(client, op, inputs, output, **options):
    return client.call("op.run", op=op, inputs=inputs, outputs=[output], **options)


def live_bytes(client):
    return client.stats()["tensor_bytes"]


def test_gradients_add_up_over_fan_out_broadcasts_and_passes(client):
    w, b = leaf(client, "w", [[1, 2], [3, 4]]), leaf(client, "b", [10, 20])
    for passes in (1, 2):
        shifted = w + b
        (shifted * shifted + w).sum().backward()
        assert (get(client, "w@GRAD") / passes).tolist() == [[23, 45], [27, 49]]
        assert (get(client, "b@GRAD") / passes).tolist() == [48, 92]


def test_a_loss_of_several_elements_needs_a_seed_of_its_type(client):
    y = leaf(client, "x", [1, 2]) * 3
    with pytest.raises(tensord.InvalidArgument, match=r"\[2\].*seed"):
        client.call("grad.backward", loss=y.name)
    with pytest.raises(tensord.InvalidType, match="seed"):
        client.call("grad.backward", loss=y.name, seed=np.float64([1, 1]))
    y.backward([1, 10])
    assert get(client, "x@GRAD").tolist() == [3, 30]


def test_a_second_pass_needs_the_first_to_retain_the_graph(client):
    shared = leaf(client, "x", 3) * 2
    first, second = shared * 1, shared * 10
    first.backward(retain_graph=True)
    first.backward()
    for loss in (first, second):
        with pytest.raises(tensord.FailedPrecondition, match="retain_graph"):
            client.call("grad.backward", loss=loss.name)
    assert get(client, "x@GRAD") == 4


def test_unrecorded_stopped_and_integer_values_pass_no_gradient(client):
    x = leaf(client, "x", 3)
    run(client, "Neg", ["x"], "unrecorded", grad=False)
    with pytest.raises(tensord.FailedPrecondition, match="'unrecorded' was not recorded"):
        client.call("grad.backward", loss="unrecorded")
    (x * x.detach() + x.astype("int32").astype("float32") + client.op("Floor", x)).backward()
    assert get(client, "x@GRAD") == 3


def test_overwriting_or_dropping_variables_before_backward_leaves_the_gradient_right(client):
    leaf(client, "x", [2, 3])
    leaf(client, "gone", [5, 7])
    run(client, "Mul", ["x", "gone"], "y")
    run(client, "Mul", ["y", "x"], "y")
    doubling = Graph()
    x = doubling.input("x", "float32", [2])
    doubling.update(x, x * 2)
    client.load(doubling)()
    client.call("var.put", name="x", value=np.float32([0, 0]))
    client.call("var.drop", names=["gone"])
    client.call("grad.backward", loss="y", seed=np.float32([1, 1]))
    assert get(client, "x@GRAD").tolist() == [20, 42]
    assert {v["name"] for v in client.call("var.list")["variables"]} == {"x", "x@GRAD", "y"}


def test_only_an_unrecorded_write_of_the_same_type_keeps_a_variable_trainable(client):
    leaf(client, "x", [1]).backward()
    with pytest.raises(tensord.FailedPrecondition, match="'x' is trainable"):
        run(client, "Neg", ["x"], "x")
    run(client, "Sub", ["x", "x@GRAD"], "x", grad=False)
    client.call("grad.backward", loss="x")
    assert (get(client, "x"), get(client, "x@GRAD")) == (0, 2)
    client.call("var.put", name="x", value=np.float32([1, 2]))
    with pytest.raises(tensord.NotFound):
        get(client, "x@GRAD")
    with pytest.raises(tensord.FailedPrecondition):
        client.call("grad.backward", loss="x", seed=np.float32([1, 1]))


def test_dropping_a_variable_drops_its_gradient(client):
    leaf(client, "x", 1).backward()
    client.call("var.drop", names=["x"])
    assert client.call("var.list")["variables"] == []


def test_overwriting_a_result_forgets_where_it_came_from(client):
    leaf(client, "x", 1)
    run(client, "Neg", ["x"], "y")
    client.call("var.put", name="y", value=np.float32(1))
    with pytest.raises(tensord.FailedPrecondition):
        client.call("grad.backward", loss="y")


def test_sparse_gradients_stay_sparse_over_two_passes_and_a_batch_that_touches_no_row(client):
    table = leaf(client, "table", np.zeros((6, 1)))
    for ids in ([4, -1, 4], [], [1, 4]):
        client.op("Gather", table, np.int64(ids)).sum().backward()
    total = get(client, "table@GRAD")
    assert (list(total.rows), total.data.tolist()) == ([1, 4, 5], [[1], [3], [1]])


@pytest.mark.parametrize("order", [1, -1])
def test_a_table_tied_to_a_product_gets_both_gradients(client, order):
    table = leaf(client, "table", np.ones((3, 2)))
    parts = [lambda: client.op("Gather", table, [2, 2]).sum(), lambda: (table @ [1, 10]).sum()]
    first, second = (part() for part in parts[::order])
    (first + second).backward()
    assert get(client, "table@GRAD").tolist() == [[1, 10], [1, 10], [3, 12]]


def test_gradients_pass_through_sparse_and_ragged_values(client):
    scale, table = leaf(client, "scale", 2), leaf(client, "table", np.ones((4, 1)))
    scaled = client.tensor(RowSparse(np.float32([[3], [4]]), [1, 1], 3)) * scale
    (scaled * scaled).sum().backward()
    assert get(client, "scale@GRAD") == 2 * 2 * 7**2
    bags = client.op("Gather", table, Ragged(np.int64([3, 0, 3]), [[0, 2, 3]])).exp().log()
    client.op("RaggedPool", bags, mode="mean").sum().backward()
    total = get(client, "table@GRAD")
    assert (list(total.rows), total.data.ravel()) == ([0, 3], pytest.approx([0.5, 1.5]))


def test_an_op_without_a_gradient_says_so_by_name(client):
    body = {"inputs": ["item"], "nodes": [], "outputs": ["item"]}
    items = client.op(
        "SequenceMap", client.op("SequenceConstruct", leaf(client, "x", 1)), body=body
    )
    loss = client.op("SequenceAt", items, np.int64(0))
    with pytest.raises(tensord.Unsupported, match="SequenceMap has no gradient"):
        client.call("grad.backward", loss=loss.name)


def test_an_array_passes_gradients_on_but_is_no_loss(client):
    items = client.op("Identity", client.op("SequenceConstruct", leaf(client, "x", 1)))
    with pytest.raises(tensord.InvalidArgument, match="is an array"):
        client.call("grad.backward", loss=items.name, seed=np.float32(1))
    client.op("SequenceAt", items, np.int64(0)).backward(np.float32(3))
    assert get(client, "x@GRAD") == 3


def test_an_array_cannot_be_trainable(client):
    with pytest.raises(tensord.InvalidType):
        client.call("var.put", name="x", value={"items": [np.float32([1])]}, requires_grad=True)


def branching():
    """y is w * x**2 where x sums to more than 0, and else 3 * x; both through a Call."""
    graph = Graph()
    x, w = graph.input("x", "float32", ["n"]), graph.variable("w", np.float32(5))
    times = graph.function("times")
    times.output(product=times.input("a", "float32", ["n"]) * times.input("b", "float32", ["n"]))
    yes, no = graph.subgraph(), graph.subgraph()
    yes.output(squared=yes.op("Mul", yes.op("Call", x, x, function="times"), w))
    no.output(tripled=no.op("Mul", x, np.float32(3)))
    chosen = graph.op("If", x.sum() > 0, then_branch=yes, else_branch=no)
    graph.output(y=graph.op("Call", chosen, graph.constant([1, 1], "f4"), function="times"))
    return graph


@pytest.mark.parametrize(("x", "of_x", "of_w"), [([1, 2], [10, 20], 5), ([1, -2], [3, 3], 0)])
def test_a_recorded_run_passes_gradients_through_call_and_if(client, x, of_x, of_w):
    model = client.load(branching())
    client.call("var.put", scope=model.name, name="w", value=np.float32(5), requires_grad=True)
    model.remote({"x": leaf(client, "x", x)}, grad=True)["y"].sum().backward()
    assert (get(client, "x@GRAD").tolist(), model["w@GRAD"]) == (of_x, of_w)


def test_a_run_is_recorded_only_when_asked_and_outlives_its_graph(client):
    model, feeds = client.load(branching()), {"x": leaf(client, "x", [1, 2])}
    plain, recorded = model.remote(feeds)["y"], model.remote(feeds, grad=True)["y"]
    model["w"] = 0
    model.drop()
    with pytest.raises(tensord.FailedPrecondition):
        client.call("grad.backward", loss=plain.name, seed=np.float32([1, 1]))
    recorded.backward([1, 1])
    assert get(client, "x@GRAD").tolist() == [10, 20]


@pytest.mark.parametrize("in_graph", [False, True])
def test_the_backward_pass_uses_the_mask_that_dropout_drew(client, in_graph):
    x = leaf(client, "x", np.ones(5000))
    if in_graph:
        graph = Graph()
        dropped = graph.op("Dropout", graph.input("x", "float32", ["n"]), np.float32(0.5), np.True_)
        graph.output(y=dropped)
        y = client.load(graph).remote({"x": x}, grad=True)["y"]
    else:
        y = client.op("Dropout", x, np.float32(0.5), np.True_)
    y.sum().backward()
    assert set(y.numpy()) == {0, 2}
    np.testing.assert_array_equal(get(client, "x@GRAD"), y.numpy())


def chain(client, length):
    """Leaves only `y`, which is `length` negations of `x`."""
    names = ["x", *map(str, range(1, length)), "y"]
    for first in range(0, length, 200):
        for at in range(first, first + 200):
            reply = client.submit("op.run", op="Neg", inputs=[names[at]], outputs=[names[at + 1]])
        reply.result()
        client.call("var.drop", names=names[max(first, 1) : first + 200])


@pytest.mark.cpu_only
def test_a_chain_of_100_000_ops_neither_overflows_the_stack_nor_leaks(start_server):
    client = start_server().connect()
    leaf(client, "x", 1).backward()
    before = live_bytes(client)
    chain(client, 100_000)
    client.call("grad.backward", loss="y", retain_graph=True)
    assert get(client, "x@GRAD") == 2
    assert live_bytes(client) > before + 10_000_000
    client.call("var.drop", names=["y"])
    assert live_bytes(client) < before + 100_000


def test_a_backward_pass_frees_what_it_went_through(start_server):
    client = start_server().connect()
    x = leaf(client, "x", 1)
    before = live_bytes(client)
    loss = (x * np.ones(1_000_000, "f4")).exp().sum()
    assert live_bytes(client) > before + 8_000_000
    loss.backward()
    assert live_bytes(client) < before + 100_000
