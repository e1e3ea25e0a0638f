"""Loading, planning and running graphs: checks, state, and control flow."""

import numpy as np
import pytest

import tensord
from tests.support.arrays import floats, ints
from tests.support.graphs import node, port


def load(client, inputs, nodes, outputs, **more):
    graph = {"inputs": inputs, "nodes": nodes, "outputs": outputs.split(), **more}
    return client.call("graph.load", name="g", graph=graph)


def run(client, options=None, **feeds):
    return client.call("graph.run", graph="g", feeds=feeds, **(options or {}))["outputs"]


def variable(client, name, scope="g"):
    return client.call("var.get", name=name, scope=scope)["value"]


def test_nodes_may_come_in_any_order(client):
    load(client, [port("x", "n")], [node("Mul", "a a", "y"), node("Neg", "x", "a")], "y")
    assert run(client, x=floats(2, 3))["y"].tolist() == [4, 9]


@pytest.mark.parametrize(
    ("nodes", "error", "words"),
    [
        ([node("Neg", "a", "y"), node("Neg", "y", "a")], tensord.InvalidArgument, "cycle"),
        ([node("Neg", "x", "y"), node("Abs", "x", "y")], tensord.InvalidArgument, "twice"),
        ([node("Neg", "ghost", "y")], tensord.InvalidArgument, "'ghost'"),
        ([node("Foo", "x", "a"), node("Bar", "a", "y")], tensord.Unsupported, "Foo, Bar"),
        ([node("MatMul", "x w", "y")], tensord.InvalidArgument, "3 and 4"),
        ([node("Not", "x", "y")], tensord.InvalidType, "float32"),
        ([node("Call", "x", "y", function="f")], tensord.NotFound, "'f'"),
    ],
)
def test_a_fault_that_no_size_cures_is_refused_at_load(client, nodes, error, words):
    with pytest.raises(error, match=words):
        load(client, [port("x", "n", 3)], nodes, "y", variables={"w": np.ones((4, 5), "float32")})
    assert client.call("graph.list")["graphs"] == []


@pytest.mark.parametrize(
    ("nodes", "words"),
    [
        ([node("Add", "x row", "y")], "3 and 5 do not broadcast"),
        ([node("Concat", "x w", "y", axis=0)], "3 and 5 differ"),
        ([node("Softmax", "x", "y", axis=2)], "axis 2"),
        ([node("Transpose", "x", "y", perm=[0, 0])], "repeated"),
        ([node("Einsum", "x w", "y", equation="ij,jk")], "sizes 3 and 4"),
        ([node("InstanceNormalization", "x row row", "y")], "for 3 channels"),
        ([node("Call", "x w", "y", function="product")], "3 and 4"),
        ([node("Neg", "x", "a"), node("Det", "w", "b"), node("Add", "a b", "y")], "not square"),
    ],
)
def test_a_fault_of_fixed_sizes_is_refused_at_load_beside_free_ones(client, nodes, words):
    variables = {"w": np.ones((4, 5), "float32"), "row": np.ones(5, "float32")}
    product = {"inputs": ["a", "b"], "nodes": [node("MatMul", "a b", "c")], "outputs": ["c"]}
    with pytest.raises(tensord.InvalidArgument, match=words):
        load(
            client,
            [port("x", "n", 3)],
            nodes,
            "y",
            variables=variables,
            functions={"product": product},
        )


@pytest.mark.parametrize("op", ["MatMul", "Det"])
def test_a_fault_that_only_one_unlikely_size_cures_is_left_to_the_run(client, op):
    nodes = [node(op, "x w" if op == "MatMul" else "x", "y")]
    load(client, [port("x", 7, "n")], nodes, "y", variables={"w": np.eye(7, dtype="float32")})
    assert run(client, x=np.eye(7, dtype="float32"))["y"].max() == 1


def test_an_update_is_refused_at_load_only_if_no_size_makes_it_fit(client):
    more = {"variables": {"w": np.ones((7, 2), "float32")}, "updates": {"w": "y"}}
    load(client, [port("x", "n", 2)], [node("Neg", "x", "y")], "y", **more)
    with pytest.raises(tensord.InvalidArgument, match="cannot be updated"):
        load(client, [port("x", 6, "n")], [node("Neg", "x", "y")], "y", **more)


def test_a_graph_with_a_long_plan_key_finds_its_plan_again(start_server):
    client = start_server().connect()
    names = [f"x{i}" for i in range(600)]
    nodes = [node("Concat", " ".join(names), "y", axis=0)]
    load(client, [port(name, None) for name in names], nodes, "y")
    for last in (1, 2, 1, 2):
        feeds = {name: floats(0) for name in names} | {names[-1]: floats(*[1] * last)}
        assert run(client, **feeds)["y"].tolist() == [0] * 599 + [1] * last
    plans = client.stats()["plan_cache"]
    assert (plans["misses_total"], plans["hits_total"]) == (2, 2)


def test_a_graph_that_suits_only_some_sizes_loads_and_is_checked_per_run(client):
    load(
        client, [port("x", "n")], [node("Add", "x w", "y")], "y", variables={"w": floats(*[1] * 5)}
    )
    assert run(client, x=floats(1, 2, 3, 4, 5))["y"].tolist() == [2, 3, 4, 5, 6]
    with pytest.raises(tensord.InvalidArgument, match="4 and 5"):
        run(client, x=floats(1, 2, 3, 4))


SIZE_GAP = [node("Shape", "a", "n"), node("Shape", "b", "m"), node("Sub", "n m", "gap")]
BOUNDS = {"zero": ints(0), "two": ints(2), "far": ints(300), "farther": ints(302)}


@pytest.mark.parametrize(
    ("nodes", "sizes", "expected"),
    [
        ([*SIZE_GAP, node("Div", "n gap", "y")], (6, 4), [3]),
        (
            [
                *SIZE_GAP,
                node("Expand", "two gap", "t"),
                node("Reshape", "t far", "u"),
                node("Size", "u", "y"),
            ],
            (301, 1),
            300,
        ),
        ([node("Slice", "a zero two", "t"), node("Squeeze", "t zero", "y")], (1, 1), 0),
        (
            [
                node("Squeeze", "a", "t"),
                node("Unsqueeze", "t zero", "u"),
                node("Concat", "u b", "y", axis=0),
            ],
            (1, 1),
            [0, 0],
        ),
        (
            [node("Slice", "a far farther", "t"), node("Reshape", "t two", "y")],
            (400, 1),
            [300, 301],
        ),
    ],
)
def test_a_fault_that_most_sizes_share_is_left_to_the_run(client, nodes, sizes, expected):
    load(client, [port("a", "a"), port("b", "b")], nodes, "y", variables=BOUNDS)
    a, b = (np.arange(size, dtype="float32") for size in sizes)
    assert run(client, a=a, b=b)["y"].tolist() == expected


def test_an_output_is_listed_with_only_the_sizes_that_never_change(client):
    nodes = [
        node("Shape", "a", "n", end=1),
        node("Shape", "b", "m", end=1),
        node("Neg", "a", "same"),
        node("Slice", "a zero two", "head"),
        node("Slice", "a far farther", "late"),
        node("Slice", "a m n", "tail"),
    ]
    inputs = [port("a", "a", 5), port("b", "b", 5)]
    loaded = load(client, inputs, nodes, "same head late tail", variables=BOUNDS)
    assert [output["shape"] for output in loaded["outputs"]] == [[None, 5]] * 4


def test_one_request_cannot_write_a_variable_twice(client):
    nodes = [node("Add", "a b", "sum"), node("Mul", "a b", "product")]
    load(client, [port("a", 1), port("b", 1)], nodes, "sum", updates={"a": "sum", "b": "product"})
    for name in "uv":
        client.call("var.put", name=name, value=floats(3))
    with pytest.raises(tensord.InvalidArgument, match="both cannot be fed from 'v'"):
        run(client, a="v", b="v")
    with pytest.raises(tensord.InvalidArgument, match="both be stored"):
        run(client, {"store": {"sum": "v", "product": "v"}}, a="u", b="v")
    with pytest.raises(tensord.InvalidArgument, match="both be stored"):
        client.call("op.run", op="Dropout", inputs=["u"], outputs=["v", "v"])
    assert (variable(client, "u", None), variable(client, "v", None)) == (3, 3)
    assert run(client, {"store": {"sum": None}}, a="u", b="v")["sum"] == 6


def test_a_recorded_run_cannot_update_a_trainable_variable(client):
    load(client, [port("w", 1)], [node("Neg", "w", "y")], "y", updates={"w": "y"})
    client.call("var.put", name="w", value=floats(3), requires_grad=True)
    with pytest.raises(tensord.FailedPrecondition, match="'w' is trainable"):
        run(client, {"grad": True})
    assert run(client)["y"] == -3


def test_an_unknown_kernel_is_refused(client):
    with pytest.raises(tensord.InvalidArgument, match="refrence"):
        client.call("op.run", op="Neg", inputs=[floats(1)], kernel="refrence")


TALL = 2**40


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_a_sum_of_row_sparse_values_has_ascending_and_unique_ids(client, dtype):
    a = tensord.RowSparse(np.array([[1], [2]], dtype), rows=[3, 1], height=TALL)
    b = tensord.RowSparse(np.array([[10], [20], [5]], dtype), rows=[1, 1, 0], height=TALL)
    (total,) = client.call("op.run", op="Add", inputs=[a, b])["outputs"]
    assert (list(total.rows), total.data.tolist()) == ([0, 1, 3], [[5], [32], [1]])
    assert total.data.dtype == dtype


def test_adding_a_row_sparse_value_to_itself_adds_no_rows(client):
    nodes = [node("Add", f"x{i} x{i}", f"x{i + 1}") for i in range(60)]
    load(client, [port("x0", TALL)], nodes, "x60")
    x = tensord.RowSparse(floats(1), rows=[7], height=TALL)
    assert run(client, x0=x)["x60"].data.tolist() == [2**60]


def test_rows_of_a_row_sparse_variable_are_read_without_the_rest(client):
    value = tensord.RowSparse(floats(1, 2, 4, 8), rows=[9, 3, TALL - 1, 3], height=TALL)
    client.call("var.put", name="v", value=value)
    rows = client.call("var.get", name="v", rows=[3, 5, -1, 3])["value"]
    assert rows.tolist() == [10, 0, 4, 10]
    with pytest.raises(tensord.InvalidArgument, match=str(TALL)):
        client.call("var.get", name="v", rows=[TALL])


def test_a_graph_with_very_many_ports_is_explained(client):
    names = [f"x{i}" for i in range(10_000)]
    nodes = [node("Concat", " ".join(names), "y", axis=0)]
    load(client, [port(name, name) for name in names], nodes, "y")
    plan = client.call("graph.explain", graph="g", shapes=dict.fromkeys(names[1:], (2,)))
    assert plan["values"][plan["outputs"][0]]["shape"] == [19_999]


def test_feeds_are_checked_against_the_declared_inputs(client):
    load(client, [port("a", "n", 2), port("b", "n")], [node("Neg", "a", "y")], "y b")
    a = np.zeros((3, 2), "float32")
    for feeds, error, words in [
        ({"a": a, "b": floats(1)}, tensord.InvalidArgument, "size 'n' is 3"),
        ({"a": a.T, "b": floats(1, 2)}, tensord.InvalidArgument, r"must have \[n,2\]"),
        ({"a": a.astype("int8")}, tensord.InvalidType, "must be float32"),
        ({"a": a}, tensord.InvalidArgument, "'b' is not fed"),
        ({"a": a, "c": a}, tensord.InvalidArgument, "its inputs are: a, b"),
    ]:
        with pytest.raises(error, match=words):
            run(client, **feeds)
    assert run(client, {"fetch": ["y"]}, a=a)["y"].shape == (3, 2)


def test_shape_arithmetic_leaves_no_step(client):
    nodes = [
        node("Shape", "x", "rows", end=1),
        node("Concat", "rows rest", "shape", axis=0),
        node("Reshape", "x shape", "flat"),
        node("Exp", "flat", "y"),
    ]
    load(client, [port("x", "n", 2, 3)], nodes, "y", variables={"rest": np.array([-1])})
    plan = client.call("graph.explain", graph="g", shapes={"x": [7, 2, 3]})
    assert [step["op"] for step in plan["steps"]] == ["Exp"]
    assert plan["values"][plan["outputs"][0]]["shape"] == [7, 6]


@pytest.mark.cpu_only
def test_temporaries_share_an_arena(client):
    nodes = [node("MatMul", f"v{i} w", f"v{i + 1}") for i in range(20)]
    graph = {"inputs": [port("v0", 64, 16)], "nodes": nodes, "outputs": ["v20"]}
    graph["variables"] = {"w": np.eye(16, dtype="float32")}
    client.call("graph.load", name="g", graph=graph, optimize=False)
    plan = client.call("graph.explain", graph="g")
    assert len(plan["steps"]) == 20
    assert plan["arena_bytes"] <= 3 * 64 * 16 * 4


def test_shapes_that_depend_on_data_are_sized_as_they_run(client):
    nodes = [node("NonZero", "x", "at"), node("Cast", "at", "f", to=1), node("Neg", "f", "y")]
    load(client, [port("x", 4)], nodes, "y")
    assert run(client, x=floats(0, 1, 0, 1))["y"].tolist() == [[-1, -3]]
    assert run(client, x=floats(0, 0, 0, 0))["y"].shape == (1, 0)


def test_writing_a_variable_invalidates_what_was_folded_or_packed(client):
    rng = np.random.default_rng(0)
    x, first, second = (rng.standard_normal((80, 80), "float32") for _ in range(3))
    nodes = [node("MatMul", "x w", "p"), node("Neg", "s", "t"), node("Mul", "p t", "y")]
    load(client, [port("x", "n", 80)], nodes, "y", variables={"w": first, "s": floats(2)})
    np.testing.assert_allclose(run(client, x=x)["y"], -2 * x @ first, atol=1e-3)
    np.testing.assert_array_equal(variable(client, "w"), first)
    np.testing.assert_array_equal(run(client, {"fetch": ["w"]})["w"], first)
    client.call("var.put", name="w", value=second, scope="g")
    client.call("var.put", name="s", value=floats(3), scope="g")
    np.testing.assert_allclose(run(client, x=x)["y"], -3 * x @ second, atol=1e-3)


def test_updates_read_the_old_state_and_commit_all_or_none(client):
    nodes = [node("Gather", "table i", "step"), node("Add", "a step", "sum")]
    state = {"a": floats(1), "b": floats(5), "table": floats(10, 20)}
    inputs = [port("i", 1, dtype="int64")]
    load(client, inputs, nodes, "a", variables=state, updates={"a": "b", "b": "sum"})
    assert run(client, i=np.array([1]))["a"] == 1
    with pytest.raises(tensord.InvalidArgument, match="out of range"):
        run(client, i=np.array([2]))
    assert (variable(client, "a"), variable(client, "b")) == (5, 21)


def test_an_update_cannot_change_a_shape(client):
    with pytest.raises(tensord.InvalidArgument, match=r"float32\[1\].*float32\[2\]"):
        load(client, [port("x", 2)], [], "x", variables={"w": floats(1)}, updates={"w": "x"})


def test_a_sparse_update_writes_in_place_but_never_under_another_holder(client):
    nodes = [node("Mul", "g rate", "step"), node("Sub", "w step", "next")]
    inputs = [port("w", 4, 1), port("g", 4, 1)]
    load(client, inputs, nodes, "step", variables={"rate": floats(2)}, updates={"w": "next"})
    client.call("var.put", name="w", value=np.zeros((4, 1), "float32"))
    client.call("op.run", op="Identity", inputs=["w"], outputs=["before"])
    gradient = tensord.RowSparse(floats([1], [2], [3]), np.array([3, 0, 3]), 4)
    for _ in range(2):
        assert isinstance(run(client, w="w", g=gradient)["step"], tensord.RowSparse)
    assert variable(client, "w", None).ravel().tolist() == [-8, 0, 0, -16]
    assert not variable(client, "before", None).any()


def test_a_store_may_replace_a_feed_with_a_new_shape(client):
    load(client, [port("past", "n"), port("x", 1)], [node("Concat", "past x", "y", axis=0)], "y")
    client.call("var.put", name="cache", value=floats())
    for token in range(3):
        assert run(client, {"store": {"y": "cache"}}, past="cache", x=floats(token)) == {}
    assert variable(client, "cache", None).tolist() == [0, 1, 2]


def function(inputs, nodes, outputs):
    return {
        "inputs": [{"name": n} for n in inputs.split()],
        "nodes": nodes,
        "outputs": outputs.split(),
    }


def test_functions_call_each_other_but_not_themselves(client):
    functions = {
        "fourth": function(
            "a",
            [node("Call", "a", "b", function="square"), node("Call", "b", "c", function="square")],
            "c",
        ),
        "square": function("a", [node("Mul", "a a", "b")], "b"),
    }
    call = [node("Call", "x", "y", function="fourth")]
    load(client, [port("x", "n")], call, "y", functions=functions)
    assert run(client, x=floats(2, 3))["y"].tolist() == [16, 81]
    functions["square"] = function("a", [node("Call", "a", "b", function="fourth")], "b")
    with pytest.raises(tensord.InvalidArgument, match="calls itself"):
        load(client, [port("x", "n")], call, "y", functions=functions)


def test_calls_that_multiply_past_the_limit_are_refused(start_server):
    functions = {"f0": function("a", [], "a")}
    for level in range(1, 28):
        twice = [node("Call", a, b, function=f"f{level - 1}") for a, b in ("ab", "bc")]
        functions[f"f{level}"] = function("a", twice, "c")
    client = start_server("--session-memory", "32M").connect()
    with pytest.raises(tensord.ResourceExhausted):
        load(
            client,
            [port("x", 1)],
            [node("Call", "x", "y", function="f27")],
            "y",
            functions=functions,
        )


def test_if_runs_one_branch_on_the_values_around_it(client):
    branches = {
        "then_branch": function("", [node("Concat", "x x", "t", axis=0)], "t"),
        "else_branch": function("", [node("Gather", "x far", "e")], "e"),
    }
    nodes = [
        node("ReduceSum", "x", "s"),
        node("Greater", "s zero", "c"),
        node("If", "c", "y", **branches),
    ]
    load(client, [port("x", "n")], nodes, "y", variables={"zero": floats(0), "far": np.array([2])})
    assert run(client, x=floats(1))["y"].tolist() == [1, 1]
    assert run(client, x=floats(-1, -2, -3))["y"].tolist() == [-3]


def load_collatz(client):
    body = function(
        "i go n",
        [
            node("Mod", "n two", "rest"),
            node("Equal", "rest one", "odd"),
            node("Mul", "n three", "tripled"),
            node("Add", "tripled one", "up"),
            node("Div", "n two", "down"),
            node("Where", "odd up down", "next"),
            node("Greater", "next one", "again"),
        ],
        "again next next",
    )
    numbers = {name: np.array(i + 1) for i, name in enumerate(["one", "two", "three"])}
    inputs = [port("limit", dtype="int64"), port("go", dtype="bool"), port("start", dtype="int64")]
    load(
        client,
        inputs,
        [node("Loop", "limit go start", "last path", body=body)],
        "last path",
        variables=numbers,
    )


@pytest.mark.parametrize(
    ("limit", "go", "path"),
    [(99, True, [3, 10, 5, 16, 8, 4, 2, 1]), (2, True, [3, 10]), (99, False, [])],
)
def test_a_loop_ends_at_its_count_or_its_condition(client, limit, go, path):
    load_collatz(client)
    outputs = run(client, limit=np.array(limit), go=np.array(go), start=np.array(6))
    assert outputs["path"].tolist() == path
    assert outputs["last"] == [6, *path][-1]


def test_each_iteration_and_run_draws_new_random_numbers(client):
    body = function("i go", [node("RandomUniform", "", "r", shape=[4])], "go r")
    nodes = [{"op": "Loop", "inputs": ["n", ""], "outputs": ["y"], "attrs": {"body": body}}]
    load(client, [], nodes, "y", variables={"n": np.array(3)})
    drawn = np.concatenate([run(client)["y"], run(client)["y"]])
    assert len(np.unique(drawn)) == 24


@pytest.mark.cpu_only
def test_plans_for_ever_new_shapes_take_bounded_memory(start_server):
    client = start_server("--session-memory", "2M").connect()
    load(client, [port("x", "n")], [node("Neg", "x", "a"), node("Exp", "a", "y")], "y")
    for length in range(600):
        assert run(client, x=np.zeros(length, "float32"))["y"].sum() == length


def test_a_profile_has_an_event_for_each_step_of_the_plan(client):
    load(client, [port("x", 3, 3)], [node("MatMul", "x x", "a"), node("Softmax", "a", "y")], "y")
    feeds = {"x": np.eye(3, dtype="float32")}
    events = client.call("graph.run", graph="g", feeds=feeds, profile=True)["profile"][
        "traceEvents"
    ]
    steps = client.call("graph.explain", graph="g")["steps"]
    assert [event["name"] for event in events] == [step["op"] for step in steps]
    assert events[0]["ts"] + events[0]["dur"] <= events[1]["ts"]


def test_a_ragged_variable_keeps_its_offsets(client):
    ragged = tensord.Ragged(floats([1], [2], [3]), [[0, 2, 3]])
    nodes = [node("Neg", "r", "n"), node("RaggedPool", "n", "y")]
    load(client, [], nodes, "y", variables={"r": ragged})
    assert run(client)["y"].tolist() == [[-3], [-3]]
