"""Members that are killed, stopped or cut off."""

import contextlib
import os
import shutil
import signal
import socket
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import tensord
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
from tests.support.variables import bits_of

TIMEOUT_MS = 2000


def train_three(clients, leader):
    for client in join(clients, leader, timeout_ms=TIMEOUT_MS):
        make_trainer(client, perceptron())
    call_all(clients, "graph.run", step_on(batch(0), (3, 3, 2)))
    return bits_of(clients[0])


def assert_survivors_go_on(survivors, leader, before, lost):
    errors = submit_all(survivors, "graph.run", step_on(batch(1), (3, 3)))
    assert [type(error) for error in errors] == [tensord.Unavailable] * 2
    assert all(f"lost rank {lost}:" in error.message for error in errors), errors
    assert [bits_of(client) for client in survivors] == [before] * 2
    results = call_all(join(survivors, leader), "graph.run", step_on(batch(1), (4, 4)))
    assert [result["step"] for result in results] == [2, 2]
    assert_identical(survivors)


def helper_of(server):
    """The process id of the server's tensord-gloo, once it has one."""
    for _ in range(1000):
        for task in Path(f"/proc/{server.process.pid}/task").iterdir():
            with contextlib.suppress(OSError):
                if children := (task / "children").read_text().split():
                    return int(children[0])
        time.sleep(0.01)
    raise TimeoutError


@pytest.mark.parametrize("fate", ["killed", "stopped", "helper killed", "leader killed"])
def test_survivors_keep_a_whole_step_and_go_on_in_a_new_group(start_server, fate):
    servers = [start_server("--threads", 1) for _ in range(3)]
    clients = [server.connect() for server in servers]
    before = train_three(clients, servers[0].address)
    lost = 0 if fate == "leader killed" else 2
    victim, client = servers.pop(lost), clients.pop(lost)
    if fate == "stopped":
        victim.process.send_signal(signal.SIGSTOP)
    elif fate == "helper killed":
        os.kill(helper_of(victim), signal.SIGABRT)
        with pytest.raises(tensord.Unavailable):
            client.call("graph.run", graph="trainer", feeds=batch(1))
    else:
        victim.kill()
    try:
        assert_survivors_go_on(clients, servers[0].address, before, lost)
    finally:
        victim.process.send_signal(signal.SIGCONT)


def test_a_survivor_that_comes_late_is_told_who_was_lost(start_server):
    servers = [start_server("--threads", 1) for _ in range(3)]
    clients = [server.connect() for server in servers]
    train_three(clients, servers[0].address)
    servers[2].kill()
    replies = []
    for client in clients[:2]:
        time.sleep(0.2)
        replies.append(client.submit("graph.run", graph="trainer", feeds=batch(1)))
    assert [outcome(reply).message[:12] for reply in replies] == ["lost rank 2:"] * 2


@pytest.mark.parametrize("fate", [signal.SIGKILL, signal.SIGSTOP])
def test_a_step_is_not_taken_if_a_member_is_lost_after_it_sent_its_gradients(start_server, fate):
    graph = perceptron()
    graph["inputs"].append(port("trips", dtype="int64"))
    body = {
        "inputs": [{"name": name} for name in ("i", "go", "v")],
        "nodes": [node("Neg", "v", "next")],
        "outputs": ["go", "next"],
    }
    graph["nodes"].append(node("Loop", "", "spun", body=body) | {"inputs": ["trips", "", "x"]})
    servers = [start_server("--threads", 1) for _ in range(2)]
    clients = join(
        [server.connect() for server in servers], servers[0].address, timeout_ms=TIMEOUT_MS
    )

    def run(trips):
        return {
            "graph": "trainer",
            "feeds": batch(0) | {"trips": np.array(trips)},
            "fetch": ["spun"],
        }

    for client in clients:
        make_trainer(client, graph)
    call_all(clients, "graph.run", run(1))
    before = bits_of(clients[0])
    clients[1].submit("graph.run", **run(2**62))
    reply = clients[0].submit("graph.run", **run(1))
    time.sleep(0.2)
    servers[1].process.send_signal(fate)
    error = outcome(reply)
    servers[1].kill()
    assert isinstance(error, tensord.Unavailable)
    assert "lost rank 1" in error.message
    assert bits_of(clients[0]) == before
    assert join(clients[:1], servers[0].address)[0].call("graph.run", **run(1))["step"] == 2


def listening_port(process):
    for _ in range(1000):
        with contextlib.suppress(OSError):
            sockets = {str(link.readlink()) for link in Path(f"/proc/{process}/fd").iterdir()}
            for row in map(str.split, Path(f"/proc/{process}/net/tcp").read_text().splitlines()):
                if row[3] == "0A" and f"socket:[{row[9]}]" in sockets:
                    host, number = row[1].split(":")
                    assert host == "0100007F", "it listens beyond loopback"
                    return int(number, 16)
        time.sleep(0.01)
    raise TimeoutError


@pytest.mark.parametrize("fate", ["killed", "stopped", "helper killed", "stray bytes"])
def test_a_member_lost_while_joining_ends_no_server_and_the_other_can_regroup(start_server, fate):
    servers = [start_server(), start_server()]
    clients = [server.connect() for server in servers]
    group = {"name": "g", "size": 2, "leader": servers[0].address, "timeout_ms": TIMEOUT_MS}
    early = clients[1].submit("group.join", **group, rank=1)
    helper = helper_of(servers[1])
    number = listening_port(helper)
    if fate == "stray bytes":
        with socket.create_connection(("127.0.0.1", number)) as stray:
            stray.sendall(b"\xff" * 64)
    elif fate == "helper killed":
        os.kill(helper, signal.SIGKILL)
    else:
        servers[1].process.send_signal(signal.SIGKILL if fate == "killed" else signal.SIGSTOP)
    joined = outcome(clients[0].submit("group.join", **group, rank=0))
    reduce = {"op": "AllReduce", "inputs": [batch(0)["x"]]}
    if fate == "stray bytes":  # Of a pair's two ports, Gloo uses only one.
        outcome(early)
        submit_all(clients, "op.run", reduce)
    else:
        failure = joined if joined != {} else outcome(clients[0].submit("op.run", **reduce))
        assert isinstance(failure, tensord.Unavailable)
        assert "rank 1" in failure.message
    if fate in ("killed", "stopped"):
        servers[1].kill()
        clients[1] = servers[0].connect()
    call_all(clients, "group.leave", {})
    for result in call_all(join(clients, servers[0].address), "op.run", reduce):
        assert (result["outputs"][0] == 2 * batch(0)["x"]).all()


def test_fit_regroups_when_asked_and_takes_every_step(start_server):
    servers = [start_server("--threads", 1) for _ in range(2)]

    def fit(rank):
        client = servers[rank].connect()
        client.join("first", servers[0].address, rank=rank, size=2)
        make_trainer(client, perceptron())
        trainer = tensord.Trainer(client, "trainer", client.call("graph.describe", graph="trainer"))

        def rate(done):
            if rank == 1 and done >= 0.5:
                servers[1].kill()
            return 0.01

        def regroup(failure):
            if rank == 1:
                raise failure
            client.join("second", servers[0].address, rank=0, size=1)

        trainer.fit(batch(0, 80), batch_size=8, lr=rate, progress=False, regroup=regroup)
        return trainer.steps, client.replicas

    with ThreadPoolExecutor(2) as pool:
        survivor, victim = pool.submit(fit, 0), pool.submit(fit, 1)
        assert survivor.result() == (10, 1)
        assert isinstance(victim.exception(), tensord.Unavailable)


def run(command):
    subprocess.run(command.split(), check=True, capture_output=True)


@pytest.fixture
def namespaces():
    """Three network namespaces on a bridge, at 10.77.0.1, .2 and .3."""
    names = [f"tensord-{os.getpid()}-{number}" for number in range(3)]
    with contextlib.ExitStack() as stack:
        try:
            for name in names:
                run(f"ip netns add {name}")
                stack.callback(run, f"ip netns delete {name}")
            run(f"ip netns exec {names[0]} nft list ruleset")
            run(f"ip -n {names[0]} link add wire type bridge")
            for number, name in enumerate(names[1:]):
                run(f"ip -n {names[0]} link add to{number} type veth peer name wire netns {name}")
                run(f"ip -n {names[0]} link set to{number} master wire up")
        except (OSError, subprocess.CalledProcessError) as error:
            pytest.skip(f"needs ip, nft and the privilege to make network namespaces: {error}")
        for number, name in enumerate(names):
            run(f"ip -n {name} address add 10.77.0.{number + 1}/24 dev wire")
            run(f"ip -n {name} link set wire up")
            run(f"ip -n {name} link set lo up")
        yield names


@pytest.fixture
def server_in(build, tmp_path):
    """Starts a server in a namespace. Its client comes through a Unix socket."""
    with contextlib.ExitStack() as stack:

        def start(namespace, *flags):
            script = tmp_path / f"server-{len(list(tmp_path.iterdir()))}"
            command = f'{shutil.which("ip")} netns exec {namespace} "{build}/tensord" "$@"'
            script.write_text(f"#!/bin/sh\nexec {command}\n")
            script.chmod(0o700)
            flags = ("--listen", f"unix:{script}.socket", "--allow-anonymous", *flags)
            server = stack.enter_context(tensord.Server(*flags, binary=script))
            return stack.enter_context(tensord.connect(server.address, timeout=60))

        yield start


def test_a_member_that_is_cut_off_is_left_behind(namespaces, server_in):
    clients = [
        server_in(name, "--listen", f"10.77.0.{number + 1}:7464", "--peers", "10.77.0.0/24")
        for number, name in enumerate(namespaces)
    ]
    before = train_three(clients, "10.77.0.1:7464")
    firewall = f"ip netns exec {namespaces[2]} nft add"
    run(f"{firewall} table inet cut")
    for hook in ("input", "output"):
        policy = f"type filter hook {hook} priority 0; policy drop;"
        run(f"{firewall} chain inet cut {hook} {{ {policy} }}")
    cut_off = clients.pop().submit("graph.run", graph="trainer", feeds=batch(1))
    assert_survivors_go_on(clients, "10.77.0.1:7464", before, lost=2)
    assert isinstance(outcome(cut_off), tensord.Unavailable)


def test_a_server_reaches_only_its_peers_and_only_from_where_it_listens(namespaces, server_in):
    leader = "10.77.0.1:7464"
    first = server_in(namespaces[0], "--listen", leader, "--peers", "10.77.0.1")
    with pytest.raises(tensord.PermissionDenied, match="--peers"):
        join([server_in(namespaces[1], "--peers", "10.77.0.2/31")], leader)
    with pytest.raises(tensord.FailedPrecondition, match="does not listen"):
        join([server_in(namespaces[1], "--peers", "10.77.0.0/24")], leader)
    second = server_in(namespaces[1], "--listen", "10.77.0.2:7464", "--peers", "10.77.0.0/24")
    with pytest.raises(tensord.PermissionDenied, match="rank 1's address"):
        join([first, second], leader, timeout_ms=500)
