"""No signal that the server documents can kill it, from its start to its exit."""

import contextlib
import itertools
import os
import signal
import subprocess

import numpy as np
import pytest
from onnx import helper

from tests.support import onnx_models
from tests.support.graphs import FOREVER, counter
from tests.support.replicas import call_all, group_on
from tests.support.waiting import await_running, eventually
from tests.support.wire import Peer, request

THREADS = 2


@pytest.fixture(scope="module")
def slow_model(tmp_path_factory):
    length = 5000
    nodes = [helper.make_node("Sin", [f"x{i}"], [f"x{i + 1}"]) for i in range(length)]
    first, last = (onnx_models.port(f"x{i}", "float32", [1]) for i in (0, length))
    return onnx_models.save(tmp_path_factory.mktemp("slow") / "model.onnx", nodes, [first], [last])


@contextlib.contextmanager
def loading(build, model, copies):
    """A server that has started its threads, after which it loads its models."""
    flags = ["--listen=127.0.0.1:0", f"--threads={THREADS}", "--exit-with-stdin"]
    flags += [f"--model=m{i}={model}" for i in range(copies)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([build / "tensord", *flags], text=True, **pipes) as process:
        try:
            eventually(lambda: len(os.listdir(f"/proc/{process.pid}/task")) > THREADS)
            yield process
        finally:
            process.kill()


def test_sighup_while_models_load_does_not_stop_the_server(build, slow_model):
    with loading(build, slow_model, copies=5) as process:
        process.send_signal(signal.SIGHUP)
        assert process.stdout.readline().startswith("listening on ")
        process.terminate()
        assert process.wait(60) == 0


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_stop_while_models_load_does_not_wait_for_them(build, slow_model, number):
    with loading(build, slow_model, copies=500) as process:
        process.send_signal(number)
        assert process.wait(60) == 0
        assert process.stdout.read() == ""


def test_under_a_storm_of_signals_every_exit_is_clean(start_server):
    for _ in range(20):
        process = start_server().process
        storm = itertools.cycle([signal.SIGHUP, signal.SIGTERM, signal.SIGINT])
        while process.poll() is None:
            process.send_signal(next(storm))
        assert process.returncode == 0


def test_a_second_stop_cancels_what_the_first_waits_for(start_server):
    server = start_server("--drain-timeout", 3600)
    with Peer(server) as peer:
        peer.call("graph.load", name="g", graph=counter())
        peer.send(request(1, "graph.run", graph="g", feeds=FOREVER))
        await_running(peer)
        server.process.send_signal(signal.SIGTERM)
        server.process.send_signal(signal.SIGINT)
        assert peer.outcomes(1) == [(1, "cancelled")]
    assert server.process.wait(60) == 0


@pytest.mark.cpu_only
def test_sighup_to_the_whole_process_group_leaves_a_replica_group_whole(start_server):
    server = start_server()
    members = group_on(server, 2)
    os.killpg(server.process.pid, signal.SIGHUP)
    results = call_all(members, "op.run", {"op": "AllReduce", "inputs": [np.float32(2)]})
    assert [result["outputs"][0] for result in results] == [4, 4]
