"""Many connections of mixed work: every reply must be right, and memory must stay flat.

soak.py [SECONDS [CONNECTIONS]]
"""

import asyncio
import collections
import resource
import statistics
import sys
import time

import numpy as np

from tests.bench.crowd import ENDLESS, Connection, layer
from tests.bench.measure import resident_bytes, table, tcp_server

WIDTH = 32
SAMPLES = 30
MOST_GROWTH = 1.1


def whole_numbers(random, *shape):
    """Small ones, whose products are exact in any order of summing."""
    return random.integers(-4, 5, shape).astype("float32")


async def eager(connection, random):
    x = whole_numbers(random, random.choice([4, 400, 40_000]))
    await connection.call("var.put", name="x", value=x)
    await connection.call("op.run", op="Mul", inputs=["x", "x"], outputs=["y"])
    assert np.array_equal((await connection.call("var.get", name="y"))["value"], x * x)
    await connection.call("var.drop", names=["x", "y"])


async def own_graph(connection, random):
    w, x = whole_numbers(random, WIDTH, WIDTH), whole_numbers(random, random.integers(99), WIDTH)
    await connection.call("graph.load", name="g", graph=layer(w))
    result = await connection.call("graph.run", graph="g", feeds={"x": x})
    assert np.array_equal(result["outputs"]["y"], x @ w)
    await connection.call("graph.drop", name="g")


async def published(connection, random):
    x = whole_numbers(random, random.integers(1, 4), WIDTH)
    result = await connection.call("graph.run", graph="scale", feeds={"x": x}, ordered=False)
    assert np.array_equal(result["outputs"]["y"], x * result["version"])


async def training(connection, random):
    w, x, target = (whole_numbers(random, WIDTH, WIDTH) for _ in range(3))
    loss, optimizer = {"kind": "mse", "output": "y"}, {"kind": "sgd", "lr": 0.5}
    await connection.call("graph.load", name="t", graph=layer(w))
    await connection.call("train.create", name="t", graph="t", loss=loss, optimizer=optimizer)
    await connection.call("graph.run", graph="t", feeds={"x": x, "target": target})
    stepped = (await connection.call("var.get", scope="t", name="w"))["value"]
    assert np.allclose(stepped, w - x.T @ (x @ w - target) / target.size, atol=1e-4)
    await connection.call("graph.drop", name="t")


async def refused(connection, random):
    inputs = [whole_numbers(random, 2), whole_numbers(random, 3)]
    assert (await connection.attempt("op.run", op="Add", inputs=inputs))[0] == "invalid_argument"


async def past_its_deadline(connection, random):
    code, _ = await connection.attempt("op.run", **ENDLESS, deadline_ms=random.uniform(0, 2))
    assert code == "deadline_exceeded"


WORK = [eager, eager, own_graph, published, published, training, refused, past_its_deadline]


async def client(server, seed, end, done):
    random = np.random.default_rng(seed)
    while time.monotonic() < end:
        connection = await Connection.open(server)
        while time.monotonic() < end and random.random() > 0.02:
            work = random.choice(WORK)
            await work(connection, random)
            done[work.__name__] += 1
        await connection.call("var.put", name="left behind", value=np.ones(10_000))
        connection.close()
        done["connection"] += 1


async def publish(connection, version):
    weights = np.eye(WIDTH, dtype="float32") * version
    await connection.call("graph.load", name="g", graph=layer(weights))
    batch = {"size": 32, "delay_ms": 2}
    await connection.call("graph.publish", graph="g", name="scale", batch=batch)


async def soak(server, seconds, connections):
    observer, done, resident = await Connection.open(server), collections.Counter(), []
    await publish(observer, 1)
    end = time.monotonic() + seconds
    async with asyncio.TaskGroup() as group:
        for seed in range(connections):
            group.create_task(client(server, seed, end, done))
        for sample in range(SAMPLES):
            await asyncio.sleep((end - time.monotonic()) / (SAMPLES - sample))
            resident.append(resident_bytes(server.process))
            await publish(observer, sample + 2)
    stats = await observer.call("server.stats")
    observer.close()
    return done, resident, sum(row["requests_total"] for row in stats["methods"])


def main(seconds=300, connections=1000):
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    with tcp_server() as server:
        done, resident, requests = asyncio.run(soak(server, seconds, connections))
    third = SAMPLES // 3
    thirds = [statistics.median(resident[i : i + third]) for i in range(0, SAMPLES, third)]
    rows = [
        ("Requests, all answered correctly", f"{requests:,}"),
        ("Connections opened", f"{done['connection']:,}"),
        ("Resident MB, by thirds of the time", ", ".join(f"{b / 1e6:.0f}" for b in thirds)),
    ]
    table([f"{connections:,} connections for {seconds} s", ""], rows)
    if thirds[2] > MOST_GROWTH * thirds[1]:
        sys.exit("memory is still growing")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
