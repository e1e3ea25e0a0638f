"""Trainers in a group, held against one trainer on the joined batch."""

import numpy as np
import pytest
from replicas import (
    assert_identical,
    batch,
    bits_of,
    call_all,
    group_on,
    make_trainer,
    node,
    normal,
    perceptron,
    port,
    state_of,
    step_on,
    submit_all,
)

import tensord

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


@pytest.mark.threaded
@pytest.mark.parametrize("shares", [(4, 4), (2, 2, 2, 2), (5, 3, 0)])
def test_replicas_match_one_process_after_twenty_steps(server, shares):
    assert_trains_as_one(server, perceptron(), map(batch, range(20)), shares)


def test_ignored_targets_clipping_and_micro_batches_count_the_whole_group(server):
    batches = [batch(seed) for seed in range(6)]
    for feeds in batches:
        feeds["target"][:5] = -100
    assert_trains_as_one(server, perceptron(), batches, (4, 4), SGD, clip_norm=0.1, accumulate=2)


@pytest.mark.parametrize(
    "optimizer", [SGD, {"kind": "adam", "lr": 0.01}, {"kind": "adam", "lr": 0.01, "lazy": True}]
)
def test_rows_of_a_table_are_summed_although_a_replica_has_none(server, optimizer):
    graph = {
        "inputs": [port("x", "n", dtype="int64")],
        "variables": {"table": normal(0, 20000, 4), "b": normal(1, 4, 3)},
        "nodes": [node("Gather", "table x", "e"), node("MatMul", "e b", "y")],
        "outputs": ["y"],
    }
    ids = np.random.default_rng(0).integers(6, size=(5, 8)) * 3000
    batches = [batch(seed) | {"x": x} for seed, x in enumerate(ids)]
    assert_trains_as_one(server, graph, batches, (5, 0, 3), optimizer)


def test_a_parameter_that_one_replica_does_not_use_stays_identical(server):
    graph = perceptron()
    graph["inputs"].append(port("extra", dtype="bool"))
    graph["variables"]["c"] = np.zeros(3, "float32")
    graph["nodes"][-1] = node("MatMul", "t b", "z")
    branches = {
        "then_branch": {"nodes": [node("Add", "z c", "more")], "outputs": ["more"]},
        "else_branch": {"nodes": [node("Identity", "z", "same")], "outputs": ["same"]},
    }
    graph["nodes"].append(node("If", "extra", "y", **branches))
    clients = trainers(server, 2, graph)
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
    ],
    ids=["shape", "class", "nan", "name", "lr"],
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


def test_the_checksum_catches_a_drift_that_analysis_cannot(server):
    """The members' graphs differ only in a constant, which is taken to be equal."""
    clients = group_on(server, 2, checksum_every=2)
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
