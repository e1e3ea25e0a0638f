"""Replica groups whose members are on GPUs, and whose elements NCCL moves."""

import os
import signal
import subprocess

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tensord
from tests.support.arrays import normal
from tests.support.gpu import ADAM, network, traced
from tests.support.gpu import batch as ids_batch
from tests.support.graphs import node, port
from tests.support.replicas import (
    assert_identical,
    batch,
    call_all,
    join,
    make_trainer,
    outcome,
    perceptron,
    step_on,
    submit_all,
)
from tests.support.variables import bits_of, state_of
from tests.support.waiting import eventually

TIMEOUT_MS = 2000


def join_or_skip(clients, leader, timeout_ms=60000):
    """A build may lack NCCL's header, and a real host the library or enough GPUs."""
    is_real = "TENSORD_TEST_DEVICE" in os.environ and "TENSORD_CUDA_MODULE" not in os.environ
    excuses = ["nccl.h", *(["needs NCCL", "Duplicate GPU"] if is_real else [])]
    try:
        return join(clients, leader, timeout_ms=timeout_ms)
    except tensord.Error as error:
        if any(excuse in error.message for excuse in excuses):
            pytest.skip(error.message)
        raise


@pytest.fixture
def start_members(start_server, gpu_environment, device):
    """Starts a server for each member, and gives the servers and a client of each.

    NCCL refuses two ranks on one GPU, so where GPUs are too few, each server poses as another host.
    """

    def start(size):
        first = start_server(env=gpu_environment | {"NCCL_HOSTID": "0"})
        gpus = first.connect(device="cpu").call("server.hello")["devices"][1:]
        poses = len(gpus) < size
        hosts = [gpu_environment | {"NCCL_HOSTID": str(rank * poses)} for rank in range(1, size)]
        servers = [first, *(start_server(env=host) for host in hosts)]
        return servers, [
            server.connect(device=device if poses else gpus[rank])
            for rank, server in enumerate(servers)
        ]

    return start


@pytest.fixture
def group(start_members):
    def form(size):
        servers, clients = start_members(size)
        return join_or_skip(clients, servers[0].address)

    return form


@pytest.fixture
def standins(start_server, standin):
    """`standins(a, b)` is a tracing server, on a host of its own, for each of those settings."""

    def start(*settings):
        servers = [
            start_server(
                "--threads", 1, env=standin | {"STANDIN_TRACE": "1", "NCCL_HOSTID": str(rank)} | own
            )
            for rank, own in enumerate(settings)
        ]
        return servers, [server.connect(device="cuda:1") for server in servers]

    return start


def run_op(clients, op, inputs, **attrs):
    results = call_all(
        clients, "op.run", lambda r: {"op": op, "inputs": [inputs[r]], "attrs": attrs}
    )
    return [result["outputs"][0] for result in results]


def test_a_nan_wins_an_extreme_as_on_the_cpu(group):
    clients, xs = group(2), np.float32([[np.nan, 1, 2], [3, np.nan, 4]])
    for name, reduce in [("min", np.min), ("max", np.max)]:
        for y in run_op(clients, "AllReduce", xs, reduce=name):
            np.testing.assert_array_equal(y, reduce(xs, 0))


@pytest.mark.parametrize("size", [1, 2, 3])
def test_the_four_collectives(group, size):
    clients = group(size)
    for dtype, shape in [("float32", (6, 50_001)), ("float64", (6,)), ("int32", (12, 3))]:
        xs = [(normal(rank, *shape) * 100).round().astype(dtype) for rank in range(size)]
        for name, reduce in [("sum", np.sum), ("min", np.min), ("max", np.max)]:
            for y in run_op(clients, "AllReduce", xs, reduce=name):
                assert_array_equal(y, reduce(xs, axis=0))
        assert_array_equal(np.concatenate(run_op(clients, "ReduceScatter", xs)), np.sum(xs, axis=0))
        for y in run_op(clients, "AllGather", xs):
            assert_array_equal(y, np.concatenate(xs))
        for y in run_op(clients, "Broadcast", xs, root=size - 1):
            assert_array_equal(y, xs[-1])
    for y in run_op(clients, "AllGather", [np.zeros((0, 4), "float32")] * size):
        assert y.shape == (0, 4)


def wide():
    """Its gradients fill several buckets."""
    return {
        "inputs": [port("x", "n", 6)],
        "variables": {
            "a": normal(0, 6, 520) / 3,
            "b": normal(1, 520, 520) / 23,
            "c": normal(2, 520, 3) / 23,
        },
        "nodes": [
            node("MatMul", "x a", "g"),
            node("Tanh", "g", "h"),
            node("MatMul", "h b", "i"),
            node("Tanh", "i", "j"),
            node("MatMul", "j c", "y"),
        ],
        "outputs": ["y"],
    }


@pytest.mark.parametrize(
    ("graph", "shares", "steps"),
    [(perceptron(), (5, 3), 20), (perceptron(), (3, 0, 4, 1), 20), (wide(), (4, 4), 5)],
    ids=["two", "four", "buckets"],
)
def test_steps_match_one_process_and_replicas_are_identical(group, cpu, graph, shares, steps):
    clients = group(len(shares))
    for client in [*clients, cpu]:
        make_trainer(client, graph, {"kind": "sgd", "lr": 0.05, "momentum": 0.9})
    for seed in range(steps):
        alone = cpu.call("graph.run", graph="trainer", feeds=batch(seed))
        for result in call_all(clients, "graph.run", step_on(batch(seed), shares)):
            assert_allclose(result["outputs"]["loss"], alone["outputs"]["loss"], rtol=1e-4)
    assert_identical(clients)
    together, alone = state_of(clients[0]), state_of(cpu)
    for name in graph["variables"]:
        assert_allclose(together[name], alone[name], atol=1e-5)


def test_rows_of_a_table_travel_and_a_bad_index_fails_every_member(group, cpu):
    clients = group(2)
    for client in [*clients, cpu]:
        client.load(network()).trainer("cross_entropy", ADAM | {"lazy": True}, name="trainer")
    bad = ids_batch(0) | {"ids": np.array([0] * 7 + [50])}
    for seed in range(5):
        cpu.call("graph.run", graph="trainer", feeds=ids_batch(seed))
        call_all(clients, "graph.run", step_on(ids_batch(seed), (5, 3)))
        for error in submit_all(clients, "graph.run", step_on(bad, (5, 3))):
            assert isinstance(error, tensord.InvalidArgument)
            assert "index 50 is out of range" in error.message
    assert_identical(clients)
    assert_allclose(state_of(clients[0])["w0"], state_of(cpu)["w0"], atol=2e-4)


def test_survivors_of_a_killed_member_regroup(start_members):
    servers, clients = start_members(3)
    for client in join_or_skip(clients, servers[0].address):
        make_trainer(client, perceptron())
    call_all(clients, "graph.run", step_on(batch(0), (3, 3, 2)))
    before = bits_of(clients[0])
    servers[2].kill()
    assert_go_on(clients[:2], servers[0].address, before, step_on(batch(1), (4, 4)))


def assert_go_on(survivors, leader, before, step):
    for error in submit_all(survivors, "graph.run", step):
        assert isinstance(error, tensord.Unavailable)
    assert [bits_of(client) for client in survivors] == [before] * len(survivors)
    results = call_all(join(survivors, leader), "graph.run", step)
    assert [result["step"] for result in results] == [2] * len(survivors)
    assert_identical(survivors)


@pytest.mark.parametrize("fate", ["killed", "stopped", "stalled"])
def test_a_member_lost_within_a_collective_leaves_whole_steps(standins, fate):
    servers, clients = standins({}, {}, {"STANDIN_STALL_AT": "2"})
    for client in join_or_skip(clients, servers[0].address, timeout_ms=TIMEOUT_MS):
        make_trainer(client, perceptron())
    step = step_on(batch(0), (3, 3, 2))
    call_all(clients, "graph.run", step)
    before = bits_of(clients[0])
    replies = [client.submit("graph.run", **step(rank)) for rank, client in enumerate(clients)]
    eventually(lambda: all(server.log.count("trace: collective") == 2 for server in servers))
    if fate == "killed":
        servers[2].kill()
    elif fate == "stopped":
        servers[2].process.send_signal(signal.SIGSTOP)
    try:
        errors = [outcome(reply) for reply in replies[:2]]
    finally:
        servers[2].process.send_signal(signal.SIGCONT)
    assert [type(error) for error in errors] == [tensord.Unavailable] * 2
    if fate == "killed":
        assert any("rank 2" in error.message for error in errors)
    else:
        assert isinstance(outcome(replies[2]), tensord.Unavailable)
        assert bits_of(clients[2]) == before
    assert_go_on(clients[:2], servers[0].address, before, step)


def test_elements_that_a_quitting_member_spoilt_are_never_returned(standins):
    servers, clients = standins({}, {"STANDIN_STALL_AT": "1"})
    join_or_skip(clients, servers[0].address)
    arguments = {"op": "AllReduce", "inputs": [normal(0, 5)]}
    patient = clients[0].submit("op.run", **arguments)
    quitting = clients[1].submit("op.run", **arguments)
    eventually(lambda: "trace: collective" in servers[1].log)
    quitting.cancel()
    assert isinstance(outcome(quitting), tensord.Cancelled)
    with pytest.raises(tensord.Unavailable, match="rank 1"):
        patient.result()


def test_a_member_whose_commit_fails_takes_the_others_state(standins):
    def first_step(*settings):
        servers, clients = standins(*settings)
        for client in join_or_skip(clients, servers[0].address):
            make_trainer(client, perceptron())
        return servers[0], clients, submit_all(clients, "graph.run", step)

    step = step_on(batch(0), (4, 4))
    log = first_step({}, {})[0].log
    last = log.count("trace: launch") + log.count("trace: gemm")
    _, clients, (failure, success) = first_step({"STANDIN_REFUSE_AT": str(last)}, {})
    assert isinstance(failure, tensord.DataLoss)
    assert success["step"] == 1
    assert [result["step"] for result in call_all(clients, "graph.run", step)] == [2, 2]
    assert_identical(clients)


def test_a_step_replays_its_graphs_around_the_collective(standins):
    servers, clients = standins({}, {})
    for client in join_or_skip(clients, servers[0].address):
        make_trainer(client, perceptron())
    step = step_on(batch(0), (4, 4))
    for _ in range(5):
        call_all(clients, "graph.run", step)
    calls = traced(servers[0], lambda: call_all(clients, "graph.run", step))
    assert calls["replay"] >= 1
    assert (calls["collective"], calls["gemm"], calls["capture"]) == (1, 0, 0)
    assert "trace: interface =lo\n" in servers[0].log


def test_leaving_gives_everything_back(standins):
    servers, clients = standins({}, {})
    join_or_skip(clients, servers[0].address)
    used = []
    for _ in range(3):
        run_op(clients, "AllReduce", [normal(0, 1000)] * 2)
        call_all(clients, "group.leave", {})
        used.append(clients[0].call("server.stats")["tensor_bytes"])
        join(clients, servers[0].address)
    assert max(used) - min(used) < 4000
    assert servers[0].log.count("trace: abort") == 3


def errors_of_joining(clients, leader):
    place = {"name": "unfit", "size": len(clients), "leader": leader, "timeout_ms": 20000}
    return submit_all(clients, "group.join", lambda rank: place | {"rank": rank})


@pytest.mark.parametrize(
    ("setting", "session", "kind", "message"),
    [
        ({}, {"device": "cpu"}, tensord.FailedPrecondition, "rank 1 on the CPU"),
        ({}, {"device": "cuda:0", "tf32": True}, tensord.FailedPrecondition, "tf32"),
        ({"STANDIN_SMS": "108"}, {"device": "cuda:0"}, tensord.FailedPrecondition, "108 SMs"),
        ({"STANDIN_NCCL": "21903"}, {"device": "cuda:0"}, tensord.Unavailable, "not 21903"),
    ],
    ids=["cpu", "tf32", "unlike GPU", "old NCCL"],
)
def test_members_that_cannot_work_together_are_all_told_why(
    standins, setting, session, kind, message
):
    servers, clients = standins({}, setting)
    join_or_skip(clients[:1], servers[0].address)[0].leave()
    clients[1].open_session(**session)
    for error in errors_of_joining(clients, servers[0].address):
        assert isinstance(error, kind)
        assert message in error.message
    assert servers[0].log.count("trace: invitation") == 1
    join(clients[:1], servers[0].address)


def test_two_servers_cannot_share_a_gpu_in_one_group(standins):
    servers, clients = standins({}, {"NCCL_HOSTID": "0"})
    join_or_skip(clients[:1], servers[0].address)[0].leave()
    for error in errors_of_joining(clients, servers[0].address):
        assert isinstance(error, tensord.FailedPrecondition)
        assert "Duplicate GPU" in error.message


def test_a_gpu_is_in_one_group_at_a_time(standins):
    (server,), (first,) = standins({})
    second = server.connect(device="cuda:1")
    join_or_skip([first, server.connect(device="cuda:0")], server.address)
    with pytest.raises(tensord.FailedPrecondition, match="cuda:1 is in a group"):
        join([second], server.address)
    first.close()
    assert_array_equal(run_op(join([second], server.address), "AllReduce", [np.ones(1)]), [[1]])


def test_the_module_loads_without_nccl(build):
    module = build / "tensord-cuda.so"
    if not module.exists():
        pytest.skip("the build has no GPU module")
    needed = subprocess.check_output(["ldd", module], text=True)
    assert "libcublas" in needed
    assert "libnccl" not in needed
