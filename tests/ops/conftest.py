"""Servers for the op table. One that a case brings down is replaced, so that no other fails."""

import pytest

import tensord
from tests.ops.runner import Runner

# Small enough that a hostile size is refused before much is written.
QUOTA = ("--session-memory", "256M")


@pytest.fixture(scope="module")
def _runner_on(launch_server):
    running = {}

    def runner_on(isa):
        if isa in running and running[isa][0].process.poll() is not None:
            del running[isa]
        if isa not in running:
            server = launch_server(*QUOTA, env={"TENSORD_ISA": isa} if isa else {})
            running[isa] = server, Runner(server.connect())
        return running[isa]

    yield runner_on
    for server, _ in running.values():
        server.stop()


@pytest.fixture
def _in_group(request):
    """Puts a runner into a group of one, for as long as the test of a collective lasts."""
    case = request.getfixturevalue("case") if "case" in request.fixturenames else None

    def prepare(server, runner):
        if case and case.op in ("AllReduce", "AllGather", "ReduceScatter", "Broadcast"):
            runner.call("group.join", name="alone", rank=0, size=1, leader=server.address)
            request.addfinalizer(lambda: runner.call("group.leave"))
        return runner

    return prepare


@pytest.fixture
def runner(_runner_on, _in_group):
    server, runner = _runner_on(None)
    yield _in_group(server, runner)
    try:
        runner.call("server.ping")
    except (tensord.Error, TimeoutError):
        server.stop()
        raise


@pytest.fixture(scope="module")
def _slower_isas(_runner_on):
    chosen = _runner_on(None)[1].call("server.hello").get("isa")
    order = ["baseline", "avx2", "avx512"]
    return order[: order.index(chosen)] if chosen in order else []


@pytest.fixture
def other_isas(_runner_on, _slower_isas, _in_group):
    """A runner for each instruction set that the host has beside its best."""
    return {isa: _in_group(*_runner_on(isa)) for isa in _slower_isas}
