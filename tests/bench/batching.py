"""Throughput of MiniLM for 32 clients that each send one sentence of 8 tokens at a time.

batching.py [SECONDS]
"""

import asyncio
import statistics
import sys
import time

import tensord
from tests.bench.crowd import Connection
from tests.bench.measure import milliseconds, table, tcp_server
from tests.bench.models import WORKLOADS, to_numpy

CLIENTS = 32
TURNS = 3
MODELS = {"alone": None, "batched": {"size": CLIENTS, "delay_ms": 2}}


async def client(server, name, feeds, end, latencies):
    connection = await Connection.open(server)
    while (start := time.perf_counter()) < end:
        await connection.call("graph.run", graph=name, feeds=feeds)
        latencies.append(time.perf_counter() - start)
    connection.close()


async def turn(server, name, feeds, seconds):
    """Requests per second, and their median latency."""
    latencies, start = [], time.perf_counter()
    clients = (client(server, name, feeds, start + seconds, latencies) for _ in range(CLIENTS))
    await asyncio.gather(*clients)
    return len(latencies) / (time.perf_counter() - start), statistics.median(latencies)


def main(seconds=3):
    workload = WORKLOADS["minilm"]
    feeds, turns = to_numpy(workload.feeds(1, 8)), {name: [] for name in MODELS}
    with tcp_server() as server, tensord.connect(server.address) as author:
        author.load(workload.onnx(), name="source")
        for name, batch in MODELS.items():
            author.call("graph.publish", graph="source", name=name, batch=batch)
        for name in list(MODELS) * TURNS:
            turns[name].append(asyncio.run(turn(server, name, feeds, seconds)))
    medians = {name: statistics.median_low(each) for name, each in turns.items()}
    rows = (
        (name.capitalize(), f"{rate:,.0f}", milliseconds(wait), f"{rate / medians['alone'][0]:.2f}")
        for name, (rate, wait) in medians.items()
    )
    table([f"MiniLM, {CLIENTS} clients", "Requests/s", "Median ms", "Ratio"], rows)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
