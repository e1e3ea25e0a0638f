"""Joining a group, and the collectives between its members."""

from concurrent.futures import FIRST_COMPLETED, ThreadPoolExecutor, wait

import numpy as np
import pytest

import tensord
from tests.support.arrays import normal
from tests.support.graphs import node, port
from tests.support.replicas import call_all, group_on, join, outcome, submit_all

REDUCTIONS = {"sum": np.sum, "mean": np.mean, "min": np.min, "max": np.max}


def collective(clients, op, values, **attrs):
    results = call_all(
        clients, "op.run", lambda rank: {"op": op, "inputs": [values[rank]], "attrs": attrs}
    )
    return [result["outputs"][0] for result in results]


def test_each_collective_gives_what_numpy_does_on_a_server_with_one_thread(start_server):
    clients = group_on(start_server("--threads", 1), 3)
    for dtype in ["float32", "float64", "float16", "int8", "int64", "uint32"]:
        values = (np.random.default_rng(0).integers(-9, 9, (3, 6, 2)) * 3).astype(dtype)
        values = values % 99 * 3 if dtype == "uint32" else values
        for name, reduce in REDUCTIONS.items():
            expected = reduce(values.astype("float64"), axis=0).astype(dtype)
            reduced = collective(clients, "AllReduce", values, reduce=name)
            np.testing.assert_array_equal(reduced, np.stack([expected] * 3), strict=True)
            scattered = collective(clients, "ReduceScatter", values, reduce=name)
            np.testing.assert_array_equal(np.concatenate(scattered), expected)
        gathered = collective(clients, "AllGather", values)
        np.testing.assert_array_equal(gathered, [np.concatenate(values)] * 3)
        sent = collective(clients, "Broadcast", values, root=2)
        np.testing.assert_array_equal(sent, [values[2]] * 3)


@pytest.mark.parametrize("count", [0, 1, 1_100_001])
def test_values_that_are_empty_or_outgrow_the_shared_memory_arrive_whole(server, count):
    clients, values = group_on(server, 2), normal(0, 2, count)
    for op, expected in [
        ("AllReduce", values[0] + values[1]),
        ("AllGather", values.ravel()),
        ("Broadcast", values[0]),
    ]:
        for result in collective(clients, op, values):
            assert np.array_equal(result, expected)


@pytest.mark.parametrize(
    ("op", "attrs", "forward"),
    [
        ("AllReduce", {}, lambda x: [x.sum(0)] * 2),
        ("AllReduce", {"reduce": "max"}, lambda x: [x.max(0)] * 2),
        ("ReduceScatter", {"reduce": "mean"}, lambda x: x.mean(0).reshape(2, 2)),
        ("AllGather", {}, lambda x: [x.ravel()] * 2),
        ("Broadcast", {"root": 1}, lambda x: [x[1]] * 2),
    ],
)
def test_a_gradient_is_that_of_the_sum_of_all_members_losses(server, op, attrs, forward):
    clients, x = group_on(server, 2), normal(0, 2, 4).astype("float64")
    seeds = normal(1, *np.shape(forward(x))).astype("float64")
    call_all(clients, "var.put", lambda r: {"name": "x", "value": x[r], "requires_grad": True})
    call_all(clients, "op.run", {"op": op, "inputs": ["x"], "outputs": ["y"], "attrs": attrs})
    call_all(clients, "grad.backward", lambda rank: {"loss": "y", "seed": seeds[rank]})
    nudges = np.eye(8).reshape(8, 2, 4) * 1e-6
    slopes = [np.sum((np.array(forward(x + h)) - forward(x - h)) * seeds) / 2e-6 for h in nudges]
    gradients = [result["value"] for result in call_all(clients, "var.get", {"name": "x@GRAD"})]
    np.testing.assert_allclose(np.ravel(gradients), slopes, atol=1e-7)


def test_a_reduced_hook_can_all_reduce_a_gradient(server):
    clients = group_on(server, 2)
    averaging = {
        "inputs": [port("x@GRAD", 1)],
        "nodes": [node("AllReduce", "x@GRAD", "mean", reduce="mean")],
        "updates": {"x@GRAD": "mean"},
    }
    call_all(clients, "var.put", {"name": "x", "value": np.float32([0]), "requires_grad": True})
    call_all(clients, "graph.load", {"name": "g", "graph": averaging})
    call_all(clients, "grad.hook", {"name": "x", "graph": "g", "when": "reduced"})
    call_all(clients, "grad.accumulate", lambda r: {"name": "x", "value": np.float32([10 + r * 4])})
    assert [r["value"][0] for r in call_all(clients, "var.get", {"name": "x@GRAD"})] == [12, 12]


def test_shared_memory_is_charged_and_given_back_once_it_is_not_needed(start_server):
    server = start_server("--session-memory", "32M")
    [client], large = group_on(server, 1), np.zeros(2 << 20, "float32")
    collective([client], "AllReduce", [large])
    ballast = {"name": "ballast", "value": np.zeros(23 << 20, "uint8")}
    with pytest.raises(tensord.ResourceExhausted):
        client.call("var.put", **ballast)
    for _ in range(256):
        collective([client], "AllReduce", [large[:1]])
    client.call("var.put", **ballast)


def test_a_graph_loaded_before_joining_follows_the_size_of_each_group(server):
    clients = [server.connect() for _ in range(3)]
    graph = {
        "inputs": [port("x", 1), port("k", 1, broadcast=True)],
        "variables": {"w": np.ones(1, "float32")},
        "nodes": [node("AllGather", "x", "a"), node("Mul", "a k", "b"), node("Mul", "b w", "y")],
        "outputs": ["y"],
    }
    call_all(clients, "graph.load", {"name": "g", "graph": graph})
    clients[1].call("var.put", scope="g", name="w", value=np.zeros(1, "float32"))

    def run(rank):
        return {"graph": "g", "feeds": {"x": np.float32([rank]), "k": np.float32([10 + rank])}}

    with pytest.raises(tensord.FailedPrecondition, match="no group"):
        clients[0].call("graph.run", **run(0))
    for size in (2, 3):
        results = call_all(join(clients[:size], server.address), "graph.run", run)
        assert [list(r["outputs"]["y"]) for r in results] == [[0, 10, 20][:size]] * size
        call_all(clients, "group.leave", {})


@pytest.mark.parametrize(
    ("odd", "words"),
    [
        ({"op": "AllGather"}, "AllGather"),
        ({"attrs": {"reduce": "max"}}, "(max)"),
        ({"inputs": [np.ones(4, "float64")]}, "4 float64"),
        ({"inputs": [np.ones(5, "float32")]}, "5 float32"),
        ({"inputs": [np.ones((2, 2), "float32")]}, "another shape"),
    ],
)
def test_members_that_disagree_on_a_collective_are_all_told_and_can_join_again(server, odd, words):
    clients, usual = group_on(server, 3), {"op": "AllReduce", "inputs": [np.ones(4, "float32")]}
    for error in submit_all(clients, "op.run", lambda rank: usual | odd if rank == 2 else usual):
        assert isinstance(error, tensord.InvalidArgument)
        assert "disagree" in error.message
        assert words in error.message
    with pytest.raises(tensord.Unavailable, match="dissolved"):
        clients[0].call("op.run", **usual)
    assert call_all(join(clients, server.address), "op.run", usual)[0]["outputs"][0][0] == 3


@pytest.mark.parametrize(
    "bad", [{"rank": 2}, {"size": 0}, {"size": 257}, {"timeout_ms": 0}, {"leader": "unix:/x"}]
)
def test_a_join_with_a_bad_argument_is_refused(server, client, bad):
    good = {"name": "g", "rank": 0, "size": 2, "leader": server.address}
    with pytest.raises(tensord.InvalidArgument):
        client.call("group.join", **good | bad)


@pytest.mark.threaded
def test_a_join_names_the_ranks_that_never_came_and_can_be_cancelled(server, client):
    group = {"name": "short", "rank": 1, "size": 3, "leader": server.address}
    with pytest.raises(tensord.Unavailable, match="missing: rank 0 rank 2"):
        client.call("group.join", **group, timeout_ms=500)
    reply = client.submit("group.join", **group)
    reply.cancel()
    assert isinstance(outcome(reply), tensord.Cancelled)
    join([client], server.address)
    with pytest.raises(tensord.FailedPrecondition, match="already"):
        join([client], server.address)


def test_a_group_admits_only_its_own_tenant(start_server, tmp_path):
    ours, theirs = "a" * 32, "b" * 32
    (tmp_path / "tokens").write_text(f"ours {ours}\ntheirs {theirs}\n")
    server = start_server("--token-file", tmp_path / "tokens")
    clients = [server.connect(token=token) for token in (ours, theirs)]
    group = {"name": "g", "size": 2, "leader": server.address, "timeout_ms": 500}
    errors = submit_all(clients, "group.join", lambda rank: {**group, "rank": rank})
    assert [type(error) for error in errors] == [tensord.Unavailable] * 2
    with pytest.raises(tensord.Unauthenticated):
        start_server().connect().call("group.join", **group, rank=1)
    join([clients[0], server.connect(token=ours)], server.address)


def test_a_tenant_has_only_so_many_members(start_server):
    server = start_server("--tenant-members", 2)
    clients, third = group_on(server, 2), server.connect()
    with pytest.raises(tensord.ResourceExhausted, match="--tenant-members"):
        join([third], server.address)
    clients[0].call("group.leave")
    join([third], server.address)


def test_a_meeting_hands_each_member_its_cards_and_refuses_those_that_do_not_fit(server):
    first, rival, second = (server.connect() for _ in range(3))
    meeting = {"name": "cards", "size": 2, "rank": 1, "cards": b"cd"}
    rivals = [
        each.submit("group.meet", **meeting | {"rank": 0, "cards": b"ab"})
        for each in (first, rival)
    ]
    with ThreadPoolExecutor(2) as pool:
        [refused], [waiting] = wait(
            [pool.submit(outcome, each) for each in rivals], None, FIRST_COMPLETED
        )
        assert isinstance(refused.result(), tensord.AlreadyExists)
        for odd in [
            {"cards": b""},
            {"cards": b"cde"},
            {"cards": bytes(600)},
            {"size": 3, "cards": b"cde"},
        ]:
            with pytest.raises(tensord.InvalidArgument):
                second.call("group.meet", **meeting | odd)
        assert second.call("group.meet", **meeting)["cards"].tobytes() == b"bd"
        assert waiting.result()["cards"].tobytes() == b"ac"


@pytest.mark.parametrize("names", [("RANK", "WORLD_SIZE"), ("SLURM_PROCID", "SLURM_NTASKS")])
def test_the_python_client_takes_its_place_from_the_launcher(server, client, monkeypatch, names):
    monkeypatch.delenv("RANK", raising=False)
    monkeypatch.setenv(names[0], "1")
    monkeypatch.setenv(names[1], "2")
    leader = server.connect().submit(
        "group.join", name="job", rank=0, size=2, leader=server.address
    )
    client.join("job", server.address)
    leader.result()
    assert (client.rank, client.replicas) == (1, 2)


def test_members_use_the_best_kernels_that_all_of_them_have(start_server):
    servers = [start_server(), start_server(env={"TENSORD_ISA": "baseline"})]
    clients = [server.connect() for server in servers]
    product = {"op": "MatMul", "inputs": [normal(0, 32, 300), normal(1, 300, 32)]}
    plainest = clients[1].call("op.run", **product)["outputs"][0]
    for result in call_all(join(clients, servers[0].address), "op.run", product):
        assert result["outputs"][0].tobytes() == plainest.tobytes()
