"""Trains a Fashion-MNIST classifier through a server, saves it, and serves its predictions."""

import argparse
import contextlib
import gzip
import math
import os
import struct
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

import tensord

CLASSES = "T-shirt trousers pullover dress coat sandal shirt sneaker bag boot".split()  # noqa: SIM905
NAME = "fashion"
PEAK_RATE = 3e-3

Data = dict[str, NDArray[Any]]


def read_idx(path: Path) -> NDArray[np.uint8]:
    content = gzip.decompress(path.read_bytes())
    rank = content[3]
    shape = struct.unpack_from(f">{rank}I", content, 4)
    return np.frombuffer(content, np.uint8, offset=4 + 4 * rank).reshape(shape)


def read_split(folder: Path, split: str) -> Data:
    return {
        "image": read_idx(folder / f"{split}-images-idx3-ubyte.gz"),
        "target": read_idx(folder / f"{split}-labels-idx1-ubyte.gz"),
    }


def classifier() -> tensord.Graph:
    """Two hidden layers. Images travel as bytes, and the server scales them."""
    random = np.random.default_rng(0)
    graph = tensord.Graph()
    image = graph.input("image", "uint8", ["batch", 28, 28])
    x = image.astype("float32").reshape(-1, 784) / 128 - 0.6
    for layer, (width, height) in enumerate([(784, 256), (256, 128), (128, len(CLASSES))]):
        initial = random.normal(0, math.sqrt(1 / width), (width, height))
        weight = graph.variable(f"weight{layer}", initial, "float32")
        bias = graph.variable(f"bias{layer}", np.zeros(height), "float32")
        x = (x.relu() if layer else x) @ weight + bias
    graph.output(logits=x)
    return graph


def learning_rate(done: float) -> float:
    """Up for the first tenth, and then down to nothing."""
    return PEAK_RATE * min(0.01 + done * 10, (1 - done) / 0.9)


def train(servers: list[tensord.Server], rank: int, data: Data, epochs: int) -> tensord.Trainer:
    client = tensord.connect(servers[rank].address, token="")
    if len(servers) > 1:
        client.join(NAME, leader=servers[0].address, rank=rank, size=len(servers))
    trainer = client.load(classifier()).trainer("cross_entropy", {"kind": "adamw", "lr": PEAK_RATE})
    trainer.fit(data, epochs=epochs, batch_size=128, lr=learning_rate, progress=rank == 0)
    return trainer


def start_servers(stack: contextlib.ExitStack, count: int, folder: Path) -> list[tensord.Server]:
    folder.mkdir(parents=True, exist_ok=True)
    flags: list[object] = ["--listen", "127.0.0.1:0"]
    if count > 1:
        flags += ["--threads", max(len(os.sched_getaffinity(0)) // count, 1)]
    leader = stack.enter_context(tensord.Server(*flags, "--data-dir", folder))
    return [leader, *(stack.enter_context(tensord.Server(*flags)) for _ in range(count - 1))]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--replicas", type=int, default=1, help="local servers that train together")
    parser.add_argument("--dataset", type=Path, default=Path("/usr/share/datasets/fashion-mnist"))
    parser.add_argument("--data-dir", type=Path, default=Path("fashion"), help="keeps the results")
    options = parser.parse_args()
    if options.epochs < 1 or options.replicas < 1:
        parser.error("--epochs and --replicas must be at least 1")
    if not options.dataset.is_dir():
        parser.error(f"{options.dataset} is missing: install Debian's dataset-fashion-mnist")
    training, test = read_split(options.dataset, "train"), read_split(options.dataset, "t10k")

    with ThreadPoolExecutor(options.replicas) as pool, contextlib.ExitStack() as stack:
        servers = start_servers(stack, options.replicas, options.data_dir)
        addresses = " and ".join(server.address for server in servers)
        print(f"Training on {len(training['image']):,} images, through {addresses}", flush=True)
        started = time.monotonic()
        ranks = range(options.replicas)
        trainer, *_ = pool.map(lambda rank: train(servers, rank, training, options.epochs), ranks)
        seconds = time.monotonic() - started

        accuracy = np.mean(trainer(test["image"])["logits"].argmax(1) == test["target"])
        print(f"Test accuracy {accuracy:.2%}, after {trainer.steps} steps in {seconds:.1f} s")
        print(f"Saved the checkpoint '{NAME}' ({trainer.save(NAME):,} bytes) in {options.data_dir}")
        print(f"Published the model '{NAME}' as version {trainer.publish(NAME)}")

        print("Another client asks it about some test images:")
        with tensord.connect(servers[0].address, token="") as other:
            logits = other.model(NAME)(image=test["image"][:5])["logits"]
        for guess, truth in zip(logits.argmax(1), test["target"][:5], strict=True):
            print(f"  {CLASSES[guess]:10} (it is: {CLASSES[truth]})")
    print(
        f"To serve it again: {os.environ.get('TENSORD', 'tensord')} --data-dir {options.data_dir}"
    )


if __name__ == "__main__":
    main()
