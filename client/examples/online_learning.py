"""Keeps a served model up to date with data that drifts, without ever pausing its service.

One session trains and publishes. Another calls the model by name all the while, and so always gets
the newest whole version.
"""

import argparse
import contextlib
import math
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from numpy.typing import NDArray

import tensord

NAME = "drifting"
ROUNDS, STEPS_PER_ROUND = 8, 40

random = np.random.default_rng(0)


def observe(time: float, count: int) -> dict[str, NDArray[Any]]:
    """Points on the two sides of a line, which makes a quarter turn as time goes from 0 to 1."""
    points = random.normal(size=(count, 2))
    normal = [math.cos(time * math.pi / 2), math.sin(time * math.pi / 2)]
    return {"point": points, "target": points @ normal > 0}


def accuracy(model: tensord.Model, data: dict[str, NDArray[Any]]) -> float:
    return float(np.mean(model(data["point"])["logits"].argmax(1) == data["target"]))


def serve(address: str, stop: threading.Event) -> set[int]:
    """Stands for a service's traffic, and returns the versions that answered it."""
    versions = set()
    with tensord.connect(address) as client:
        model = client.model(NAME)
        while not stop.is_set():
            versions.add(model.submit({"point": [[1.0, -1.0]]}).result()["version"])
    return versions


def learn(trainer: tensord.Trainer, time: float) -> int:
    for _ in range(STEPS_PER_ROUND):
        trainer.step(observe(time, 64))
    return trainer.publish(NAME)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--server", help="HOST:PORT or unix:PATH (default: start a private one)")
    options = parser.parse_args()

    graph = tensord.Graph()
    weight = graph.variable("weight", np.zeros((2, 2)), "float32")
    graph.output(logits=graph.input("point", "float32", ["batch", 2]) @ weight)

    with contextlib.ExitStack() as stack:
        address = options.server
        if address is None:
            scratch = stack.enter_context(tempfile.TemporaryDirectory())
            address = stack.enter_context(tensord.Server("--data-dir", scratch)).address
        client = stack.enter_context(tensord.connect(address))
        optimizer = {"kind": "sgd", "lr": 0.5, "weight_decay": 0.05}
        trainer = client.load(graph).trainer("cross_entropy", optimizer)
        first = client.model(f"{NAME}@{learn(trainer, 0)}")
        stack.callback(client.call, "graph.unpublish", name=NAME)

        stop = threading.Event()
        traffic = stack.enter_context(ThreadPoolExecutor(1)).submit(serve, address, stop)
        stack.callback(stop.set)
        for time in np.linspace(0, 1, ROUNDS + 1)[1:]:
            version, fresh = learn(trainer, time), observe(time, 1000)
            print(
                f"version {version} is right {accuracy(client.model(NAME), fresh):.0%} of the time,"
                f" and the first version {accuracy(first, fresh):.0%}"
            )
        stop.set()
        print(f"Meanwhile, {len(traffic.result())} versions answered the other client")


if __name__ == "__main__":
    main()
