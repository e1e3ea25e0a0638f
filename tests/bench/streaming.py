"""Times Silero VAD, whose calls are so short that the trip to the server is a large part of one.

So it gives the server's own time too, from a request's arrival to its reply. The first run
downloads the model's wheel. A ratio above 1 means that tensord is ahead.
"""

import statistics
import time

import numpy as np
import onnxruntime

import tensord
from tests.bench.agreement import from_wheel, noise
from tests.bench.measure import CORES, table, tcp_server

TURNS, CALLS, PAUSE_S = 15, 500, 0.2
CASES = [("silero_vad", 1), ("silero_vad", 8), ("silero_vad_16k_op15", 1)]


def seconds_served(client):
    (runs,) = (each for each in client.stats()["methods"] if each["method"] == "graph.run")
    return runs["latency_seconds"]["sum"]


def seconds_per_call(call):
    start = time.perf_counter()
    for _ in range(CALLS):
        call()
    return (time.perf_counter() - start) / CALLS


def take_turn(client, ours, theirs):
    """The mean seconds of a call: with the trip, in the server, and in ONNX Runtime."""
    time.sleep(PAUSE_S)  # ONNX Runtime's threads stop spinning.
    before = seconds_served(client)
    with_trip = seconds_per_call(ours)
    return with_trip, (seconds_served(client) - before) / CALLS, seconds_per_call(theirs)


def row(client, file, streams):
    content = from_wheel("silero-vad", "6.3", f"silero_vad/data/{file}.onnx").SerializeToString()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = CORES
    session = onnxruntime.InferenceSession(content, options)
    client.call("graph.load", name="model", onnx=content)
    feeds = {
        "input": noise(streams, 576) / 4,
        "state": noise(2, streams, 128),
        "sr": np.array(16000),
    }

    def ours():
        return client.call("graph.run", graph="model", feeds=feeds)["outputs"]

    def theirs():
        return session.run(None, feeds)

    for port, expected in zip(session.get_outputs(), theirs(), strict=True):
        np.testing.assert_allclose(ours()[port.name], expected, atol=1e-4)
    turns = [take_turn(client, ours, theirs) for _ in range(TURNS)]
    with_trip, served, peer = map(statistics.median, zip(*turns, strict=True))
    cells = [f"{seconds * 1e6:.0f}" for seconds in (with_trip, served, peer)]
    return [f"{file}, batch of {streams}", *cells, f"{peer / served:.2f}"]


def main():
    header = ["32 ms of speech, µs", "With the trip", "In the server", "ONNX Runtime"]
    with tcp_server() as server, tensord.connect(server.address) as client:
        table([*header, "Ratio in the server"], (row(client, *case) for case in CASES))


if __name__ == "__main__":
    main()
