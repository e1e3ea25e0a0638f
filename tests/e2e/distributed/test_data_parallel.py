"""Trainers in a group, held against one trainer on the joined batch."""

import itertools
import re

import numpy as np
import pytest

import tensord
from tests.support.arrays import normal
from tests.support.graphs import node, port
from tests.support.replicas import (
    assert_identical,
    batch,
    call_all,
    group_on,
    make_trainer,
    perceptron,
    step_on,
    submit_all,
)
from tests.support.variables import bits_of, state_of

SGD = {"kind": "sgd", "lr": 0.1}


def trainers(server, size, graph, optimizer=None, group=None, **options):
    clients = group_on(server, size, **(group or {}))
    for client in clients:
        make_trainer(client, graph, optimizer, **options)
    return clients


def assert_trains_as_one(server, graph, batches, shares, optimizer=None, **options):
    clients, alone = trainers(server, len(shares), graph, optimizer, **options), server.connect()
    make_trainer(alone, graph, optimizer, **options)
    for feeds in batches:
        expected = alone.call("graph.run", graph="trainer", feeds=feeds)["outputs"]["loss"]
        for result in call_all(clients, "graph.run", step_on(feeds, shares)):
            np.testing.assert_allclose(result["outputs"]["loss"], expected, atol=1e-5)
    assert_identical(clients)
    state = state_of(clients[0])
    for name, expected in state_of(alone).items():
        if name != "@random":
            np.testing.assert_allclose(state[name], expected, 0, 1e-5, err_msg=name)


@pytest.mark.parametrize("shares", [(4, 4), (2, 2, 2, 2), (5, 3, 0)])
def test_replicas_match_one_process_after_twenty_steps(server, shares):
    assert_trains_as_one(server, perceptron(), map(batch, range(20)), shares)


def test_a_replica_without_rows_skips_a_model_that_cannot_take_none(server):
    graph = perceptron()
    graph["variables"]["sizes"] = np.array([0, -1])
    graph["nodes"][:1] = [node("Reshape", "x sizes", "flat"), node("MatMul", "flat a", "h")]
    assert_trains_as_one(server, graph, map(batch, range(3)), (5, 0, 3))


def test_a_replica_without_rows_adds_nothing_to_the_graphs_own_loss(server):
    graph = perceptron()
    graph["nodes"] += [node("Mul", "y y", "squares"), node("ReduceMean", "squares", "cost")]
    batches = [{"x": batch(seed)["x"]} for seed in range(3)]
    assert_trains_as_one(server, graph, batches, (4, 0, 4), loss="cost")


def deep_perceptron():
    """Its gradients fill three buckets."""
    widths = [6, 512, 512, 512, 3]
    graph = {"inputs": [port("x", "n", 6)], "variables": {}, "nodes": [], "outputs": ["y"]}
    for layer, (wide, high) in enumerate(itertools.pairwise(widths)):
        graph["variables"][f"w{layer}"] = normal(layer, wide, high) / np.float32(wide**0.5)
        source, product = f"t{layer - 1}" if layer else "x", "y" if high == 3 else f"h{layer}"
        graph["nodes"].append(node("MatMul", f"{source} w{layer}", product))
        graph["nodes"].append(node("Tanh", product, f"t{layer}"))
    return graph


def test_gradients_in_several_buckets_match_one_process(server):
    assert_trains_as_one(server, deep_perceptron(), map(batch, range(3)), (5, 3, 0), SGD)


def test_buckets_start_while_the_backward_pass_has_products_left(server):
    clients = trainers(server, 2, deep_perceptron())
    run = {"graph": "trainer", "feeds": batch(0), "profile": True}
    ops = [
        step["name"] for step in call_all(clients, "graph.run", run)[0]["profile"]["traceEvents"]
    ]
    kept = "".join({"Product": "p", "StartSum": "s", "AwaitSum": "a"}.get(op, "") for op in ops)
    assert re.fullmatch("p+sp+sp+saaa", kept)


@pytest.mark.threaded
def test_a_member_that_fails_before_or_among_the_buckets_leaves_the_group_in_step(server):
    graph = deep_perceptron()
    graph["inputs"].append(port("index", dtype="int64"))
    graph["nodes"].append(node("Gather", "x index", "row"))
    clients = trainers(server, 3, graph, SGD)

    def run(**feeds):
        return {"graph": "trainer", "feeds": batch(0) | feeds, "fetch": ["loss", "row"]}

    good = run(index=np.array(0))
    faults = [run(index=np.array(0), target=np.full(8, 3)), run(index=np.array(99))]
    for step, fault in enumerate(faults, 1):
        errors = submit_all(clients, "graph.run", lambda rank, f=fault: f if rank == 1 else good)
        assert ["rank 1 failed" in error.message for error in errors] == [True, False, True]
        assert [result["step"] for result in call_all(clients, "graph.run", good)] == [step] * 3
    assert_identical(clients)


def test_ignored_targets_clipping_and_micro_batches_count_the_whole_group(server):
    batches = [batch(seed) for seed in range(6)]
    for feeds in batches:
        feeds["target"][:5] = -100
    assert_trains_as_one(server, perceptron(), batches, (4, 4), SGD, clip_norm=0.1, accumulate=2)


def embedding(height):
    return {
        "inputs": [port("x", "n", dtype="int64")],
        "variables": {"table": normal(0, height, 4), "b": normal(1, 4, 3)},
        "nodes": [node("Gather", "table x", "e"), node("MatMul", "e b", "y")],
        "outputs": ["y"],
    }


@pytest.mark.parametrize(
    "optimizer", [SGD, {"kind": "adam", "lr": 0.01}, {"kind": "adam", "lr": 0.01, "lazy": True}]
)
def test_rows_of_a_table_are_summed_although_a_replica_has_none(server, optimizer):
    ids = np.random.default_rng(0).integers(6, size=(5, 8)) * 3000
    batches = [batch(seed) | {"x": x} for seed, x in enumerate(ids)]
    assert_trains_as_one(server, embedding(20000), batches, (5, 0, 3), optimizer)


@pytest.mark.cpu_only
def test_rows_are_applied_in_place_so_a_step_needs_no_room_for_a_second_table(start_server):
    clients = trainers(start_server("--session-memory", "56M"), 2, embedding(1_000_000), SGD)
    step = step_on(batch(0) | {"x": np.arange(8)}, (5, 3))
    call_all(clients, "graph.drop", {"name": "model"})
    call_all(clients, "graph.run", step)
    call_all(clients, "var.put", {"name": "ballast", "value": np.zeros(22 << 20, "uint8")})
    with pytest.raises(tensord.ResourceExhausted):
        clients[0].call("var.put", name="table", value=np.zeros((1_000_000, 4), "float32"))
    assert [result["step"] for result in call_all(clients, "graph.run", step)] == [2, 2]


def with_an_optional_bias():
    graph = perceptron()
    graph["inputs"].append(port("extra", dtype="bool"))
    graph["variables"]["c"] = np.zeros(3, "float32")
    graph["nodes"][-1] = node("MatMul", "t b", "z")
    branches = {
        "then_branch": {"nodes": [node("Add", "z c", "more")], "outputs": ["more"]},
        "else_branch": {"nodes": [node("Identity", "z", "same")], "outputs": ["same"]},
    }
    graph["nodes"].append(node("If", "extra", "y", **branches))
    return graph


@pytest.mark.parametrize("size", [1, 2])
@pytest.mark.parametrize("accumulate", [1, 2])
def test_a_parameter_moves_in_just_the_updates_in_which_some_batch_reaches_it(
    server, size, accumulate
):
    clients = group_on(server, size) if size > 1 else [server.connect()]
    for client in clients:
        make_trainer(client, with_an_optional_bias(), accumulate=accumulate)

    def run(extra):
        feeds = [batch(rank) | {"extra": np.array(extra and rank == 0)} for rank in range(size)]
        call_all(clients, "graph.run", lambda rank: {"graph": "trainer", "feeds": feeds[rank]})

    for index in range(accumulate):
        run(extra=index == 0)
    moved = state_of(clients[0])["c"]
    assert moved.all()
    for _ in range(accumulate):
        run(extra=False)
    assert_identical(clients)
    np.testing.assert_array_equal(state_of(clients[0])["c"], moved)


def test_a_parameter_that_one_replica_does_not_use_stays_identical(server):
    clients = trainers(server, 2, with_an_optional_bias())
    for seed in range(3):
        call_all(
            clients,
            "graph.run",
            lambda r, s=seed: {
                "graph": "trainer",
                "feeds": batch(s + r) | {"extra": np.array(r > 0)},
            },
        )
    assert_identical(clients)
    assert state_of(clients[0])["c"].all()


def test_a_table_that_one_replica_does_not_use_stays_identical(server):
    graph = embedding(20000)
    graph["inputs"].append(port("looks", dtype="bool"))
    graph["variables"]["other"] = normal(2, 20000, 4)
    branches = {
        side: {"nodes": [node("Gather", f"{table} x", "rows")], "outputs": ["rows"]}
        for side, table in [("then_branch", "table"), ("else_branch", "other")]
    }
    graph["nodes"][0] = node("If", "looks", "e", **branches)
    clients, feeds = trainers(server, 2, graph, SGD), batch(0) | {"x": np.arange(8)}
    call_all(
        clients,
        "graph.run",
        lambda r: {"graph": "trainer", "feeds": feeds | {"looks": np.array(r > 0)}},
    )
    assert_identical(clients)
    for name in ("table", "other"):
        moved = (state_of(clients[0])[name] != graph["variables"][name]).any(axis=1)
        assert list(np.flatnonzero(moved)) == list(range(8))


def test_running_statistics_are_the_groups(server):
    graph = perceptron()
    ones, zeros = np.ones(6, "float32"), np.zeros(6, "float32")
    graph["variables"] |= {"scale": ones, "shift": zeros, "mean": zeros, "variance": ones}
    graph["nodes"][:1] = [
        node("BatchNormalization", "x scale shift mean variance", "u", training_mode=1),
        node("MatMul", "u a", "h"),
    ]
    clients = trainers(server, 3, graph)
    call_all(clients, "graph.run", step_on(batch(0), (5, 3, 0)))
    assert_identical(clients)
    np.testing.assert_allclose(state_of(clients[0])["mean"], batch(0)["x"].mean(0) / 10, atol=1e-6)


def test_replicas_drop_different_elements(server):
    graph = perceptron()
    graph["variables"] |= {"ratio": np.array(0.5, "float32"), "on": np.array(True)}
    graph["nodes"][1] = node("Dropout", "h ratio on", "t")
    clients = trainers(server, 2, graph)
    results = call_all(
        clients, "graph.run", {"graph": "trainer", "feeds": batch(0), "fetch": ["t"]}
    )
    assert not np.array_equal(*(result["outputs"]["t"] for result in results))
    assert_identical(clients)


def test_the_first_step_starts_from_the_replica_that_is_furthest_on(server):
    clients, ahead = group_on(server, 2), server.connect()
    make_trainer(ahead, perceptron(7))
    ahead.call("graph.run", graph="trainer", feeds=batch(0))
    ahead.call("checkpoint.save", name="ahead", scope="trainer")
    for client in clients:
        make_trainer(client, perceptron())
    clients[1].call("checkpoint.load", name="ahead", scope="trainer")
    ahead.call("checkpoint.drop", name="ahead")
    expected = ahead.call("graph.run", graph="trainer", feeds=batch(1))["outputs"]["loss"]
    for result in call_all(clients, "graph.run", step_on(batch(1), (4, 4))):
        assert (result["step"], result["outputs"]["loss"]) == (2, pytest.approx(expected, 1e-5))

    clients[1].call("var.put", scope="trainer", name="a", value=normal(3, 6, 16))
    call_all(clients, "graph.run", step_on(batch(2), (4, 4)))
    assert_identical(clients)


@pytest.mark.parametrize(
    "fault",
    [
        {"feeds": batch(0) | {"x": normal(0, 8, 5)}},
        {"feeds": batch(0) | {"target": np.full(8, 3)}},
        {"feeds": batch(0) | {"x": np.full((8, 6), np.nan, "float32")}},
        {"feeds": {"x": "missing"}},
        {"lr": 0.5},
        {"mode": "guess"},
    ],
    ids=["shape", "class", "nan", "name", "lr", "mode"],
)
def test_a_step_that_fails_on_one_rank_fails_on_all_and_the_group_goes_on(server, fault):
    clients = trainers(server, 2, perceptron(), group={"checksum_every": 1})
    usual = {"graph": "trainer", "feeds": batch(0)}
    call_all(clients, "graph.run", usual)
    before = bits_of(clients[0])
    errors = submit_all(clients, "graph.run", lambda rank: usual | fault if rank else usual)
    assert isinstance(errors[0], tensord.Error)
    assert errors[0].code == errors[1].code != "unavailable"
    assert [bits_of(client) for client in clients] == [before] * 2
    assert [result["step"] for result in call_all(clients, "graph.run", usual)] == [2, 2]


def test_a_step_that_is_refused_before_it_begins_can_be_sent_again(server):
    first, second = clients = trainers(server, 2, perceptron())
    waiting = first.submit("graph.run", graph="trainer", feeds=batch(0))
    with pytest.raises(tensord.NotFound):
        second.call("graph.run", graph="trianer", feeds=batch(0))
    assert second.call("graph.run", graph="trainer", feeds=batch(0))["step"] == 1
    assert waiting.result()["step"] == 1
    assert_identical(clients)


@pytest.mark.parametrize("options", [{}, {"checksum_every": 2}])
def test_the_checksum_catches_a_drift_that_analysis_cannot(server, options):
    """The members' graphs differ only in a constant, which is taken to be equal."""
    clients = group_on(server, 2, **options)
    for rank, client in enumerate(clients):
        graph = {
            "variables": {"w": np.zeros(1, "float32")},
            "nodes": [node("Constant", "", "c", value=np.float32([rank])), node("Add", "w c", "v")],
            "outputs": ["v"],
            "updates": {"w": "v"},
        }
        client.call("graph.load", name="g", graph=graph)
    call_all(clients, "graph.run", {"graph": "g"})
    errors = submit_all(clients, "graph.run", {"graph": "g"})
    assert [type(error) for error in errors] == [tensord.DataLoss] * 2
