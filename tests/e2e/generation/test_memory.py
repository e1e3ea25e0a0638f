"""When memory is short, generations wait for their turn. Only one that cannot fit alone fails."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tensord
from tests.e2e.generation.calls import (
    ALL,
    ENCODER_WIDTH,
    ENDLESS,
    await_counts,
    bytes_without_a_model,
    counts,
    encoding,
    finish,
    generate,
    job,
    load,
    model_flag,
    one_by_one,
    pairs,
    prompt,
    publish,
    read,
    start,
    together,
)
from tests.support.waiting import PATIENCE_S, eventually

pytestmark = pytest.mark.cpu_only

# Its cache takes 1 KiB for each token, which is much for how little it computes.
MODEL = {"hidden": 16, "key_heads": 4, "positions": None}
QUOTAS = ["--session-memory", "--tenant-memory", "--memory"]


@pytest.fixture
def limited(start_server, tmp_path):
    return lambda *flags: start_server(model_flag(tmp_path, **MODEL), *flags)


@pytest.mark.parametrize("quota", QUOTAS)
def test_a_prompt_that_could_never_fit_is_refused_at_the_start(limited, quota):
    client = limited(quota, "32M").connect()
    with pytest.raises(tensord.ResourceExhausted, match="40000 tokens"):
        start(client, prompt(40_000), 1)
    assert len(generate(client, prompt(20), 3)["tokens"]) == 3


def test_one_that_outgrows_the_quota_alone_gives_its_tokens_and_then_fails(limited):
    server = limited("--session-memory", "256K")
    client = server.connect()
    generation = start(client, prompt(150), ENDLESS)
    got = pairs(read(client, generation, ALL))
    with pytest.raises(tensord.ResourceExhausted, match="session"):
        read(client, generation)
    assert 200 < 150 + len(got) < 256
    assert got[:30] == pairs(generate(client, prompt(150), 30))


def test_they_wait_in_order_and_can_be_stopped_or_late_meanwhile(limited):
    server = limited("--session-memory", "160M")
    client, other = server.connect(), server.connect()
    # Each takes 100 MB, and would take minutes to compute.
    first, second, third = (start(client, prompt(100_000, seed), 1) for seed in range(3))
    small = start(client, prompt(5), 5)
    await_counts(client, running=1, waiting=3)
    expected = generate(other, prompt(5), 5)
    with pytest.raises(tensord.DeadlineExceeded):
        generate(client, prompt(5), 5, deadline_ms=30)
    assert read(client, small, 0)["tokens"] == []

    client.call("generate.stop", generation=second)
    await_counts(client, running=1, waiting=2)
    client.call("generate.stop", generation=first)
    assert finish(client, small) == expected
    await_counts(client, running=1, waiting=0)
    assert read(client, third, 0)["tokens"] == []


def test_sessions_that_are_full_do_not_keep_another_waiting(limited):
    server = limited("--session-memory", "8M")
    client, *full = (server.connect() for _ in range(21))
    # A session has room for one of these at a time.
    starts = [
        each.submit("generate.start", **job(prompt(4200, seed), ENDLESS))
        for seed, each in enumerate(full * 2)
    ]
    for reply in starts:
        reply.result()
    assert len(generate(client, prompt(5), 1, deadline_ms=1000 * PATIENCE_S)["tokens"]) == 1
    assert counts(client)["waiting"] == 20


def fill_session(client):
    """Loading the model needs a quota of 2 MiB. This leaves 640 KiB of that."""
    client.call("op.run", op="ConstantOfShape", inputs=[np.array([352 << 10])], outputs=["ballast"])


@pytest.mark.parametrize(
    ("optimize", "length"),
    [pytest.param(True, 250, marks=pytest.mark.threaded), (False, 60)],
    ids=["batched", "general"],
)
def test_generations_of_two_models_take_turns_in_one_quota(start_server, optimize, length):
    server = start_server("--session-memory", "2M")
    roomy, client = server.connect(), server.connect()
    publish(roomy, optimize, "a", **MODEL)
    publish(roomy, optimize, "b", seed=1, **MODEL)
    jobs = [job(prompt(40, n), length, graph="ab"[n % 2]) for n in range(6)]
    expected = one_by_one(roomy, jobs)
    fill_session(client)

    def has_preempted():
        assert together(client, jobs) == expected
        return counts(client)["preemptions_total"] > 0

    eventually(has_preempted)


@pytest.mark.parametrize("graph", "ab", ids=["of the same model", "of another"])
def test_a_stream_of_small_ones_does_not_keep_a_large_one_waiting(start_server, graph):
    client = start_server("--session-memory", "4M").connect()
    publish(client, True, "a", **MODEL)
    publish(client, True, "b", seed=1, **MODEL)
    small = [start(client, prompt(900, seed), 100, graph="a") for seed in range(2)]
    large = start(client, prompt(3000), 1, graph=graph)
    for seed in range(2, 12):
        small.append(start(client, prompt(900, seed), 100, graph="a"))
        finish(client, small.pop(0))
    assert "finished" in read(client, large, 0)


def test_a_queue_does_not_take_the_room_that_its_members_need(start_server):
    client = start_server("--session-memory", "4M").connect()
    load(client, encoder_width=ENCODER_WIDTH, **MODEL)
    jobs = [job(prompt(1000, seed), 20, feeds=encoding(400, seed)) for seed in range(75)]
    generate(client, **jobs.pop())
    started = []
    for reply in [client.submit("generate.start", **each) for each in jobs]:
        with contextlib.suppress(tensord.ResourceExhausted):
            started.append(reply.result()["generation"])
    assert len(started) > 1
    assert all(len(finish(client, each)["tokens"]) == 20 for each in started)


# The stress test.

SESSIONS = 4  # The last two disconnect midway.


def mixed_jobs():
    """Half of them begin with one of two system prompts."""
    random = np.random.default_rng(0)
    return [
        job(
            (prompt(40, seed % 4) if seed % 2 else []) + prompt(int(random.integers(1, 50)), seed),
            int(random.integers(1, 100)),
            temperature=seed % 3 / 2,
            seed=seed,
        )
        for seed in range(100)
    ]


@pytest.fixture(scope="module")
def lone_results(launch_server):
    server = launch_server("--prefix-memory", 0, "--threads", 1)
    client = server.connect()
    load(client, **MODEL)
    results = one_by_one(client, mixed_jobs())
    server.stop()
    return results


def run_session(client, jobs, number):
    """Returns each job's readings, and the most generations that it saw waiting."""
    random = np.random.default_rng(number)
    fates = random.choice(["finish", "stop", "deadline"], len(jobs), p=[0.6, 0.2, 0.2])
    readings, unfinished, most_waiting = [[] for _ in jobs], {}, 0
    deadlines = [int(random.integers(1, 300)) if fate == "deadline" else None for fate in fates]
    starts = [
        client.submit("generate.start", **each, deadline_ms=deadline)
        for each, deadline in zip(jobs, deadlines)
    ]
    for index, reply in enumerate(starts):
        with contextlib.suppress(tensord.DeadlineExceeded):
            unfinished[index] = reply.result()["generation"]

    while len(unfinished) > (len(jobs) // 2 if number >= SESSIONS - 2 else 0):
        index = random.choice(list(unfinished)[:6])
        at_least = int(random.choice([0, 1, 10]))
        try:
            reading = read(client, unfinished[index], at_least, ordered=bool(random.integers(2)))
        except tensord.DeadlineExceeded:
            assert fates[index] == "deadline"
            del unfinished[index]
            continue
        readings[index].append(reading)
        if "finished" in reading:
            del unfinished[index]
        elif fates[index] == "stop":
            client.call("generate.stop", generation=unfinished.pop(index))
        most_waiting = max(most_waiting, counts(client)["waiting"])
    for generation in unfinished.values():
        client.submit("generate.read", generation=generation, at_least=ALL, ordered=False)
    client.close()
    return readings, most_waiting


def run_and_check_all(clients, lone_results):
    """Returns the most generations that were seen waiting."""
    jobs = mixed_jobs()
    with ThreadPoolExecutor(SESSIONS) as threads:
        shares = [jobs[number::SESSIONS] for number in range(SESSIONS)]
        all_readings, waiting = zip(*threads.map(run_session, clients, shares, range(SESSIONS)))
    finished = 0
    for index, lone in enumerate(lone_results):
        readings = all_readings[index % SESSIONS][index // SESSIONS]
        got = pairs(*readings)
        is_finished = bool(readings) and "finished" in readings[-1]
        assert got == pairs(lone)[: None if is_finished else len(got)]
        finished += is_finished
    assert finished >= 30
    return max(waiting)


@pytest.mark.parametrize(
    ("quota", "size"),
    [
        ("--session-memory", "2M"),
        pytest.param("--tenant-memory", "4M", marks=pytest.mark.threaded),
        ("--memory", "5M"),
    ],
)
def test_a_hundred_generations_in_too_little_memory_give_their_lone_bits(
    start_server, lone_results, quota, size
):
    server = start_server(quota, size)
    observer = server.connect()
    before = bytes_without_a_model(observer)
    publish(observer, **MODEL)

    def has_run_short():
        """A round is repeated if the clients were too slow to fill the memory."""
        clients = [server.connect() for _ in range(SESSIONS)]
        for client in clients if quota == "--session-memory" else []:
            fill_session(client)
        most_waiting = run_and_check_all(clients, lone_results)
        await_counts(observer, running=0, waiting=0, cache_bytes=0)
        return most_waiting >= 10 and counts(observer)["preemptions_total"] > 0

    eventually(has_run_short)
    observer.call("graph.unpublish", name="m")  # Its plans and idle prefixes go with it.
    eventually(lambda: observer.stats()["tensor_bytes"] == before)
