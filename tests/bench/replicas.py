"""Times a step of two replicas of one thread each, beside PyTorch's DDP on Gloo, over loopback.

Each replica takes a whole batch of the size shown. A ratio above 1 means that tensord is ahead.
"Apart" is the same two trainers without a group, and so shows what the collectives cost.
A second table estimates larger groups from those times.
"""

import argparse
import contextlib
import itertools
import math
import os
import tempfile
from dataclasses import dataclass

import numpy as np
import torch
import torch.distributed
import torch.multiprocessing

import tensord
from tests.bench.measure import milliseconds, race, table, tcp_server
from tests.bench.models import (
    CLASSES,
    TRAINING,
    WORKLOADS,
    label,
    optimizer_for,
    to_numpy,
    torch_optimizer,
)

REPLICAS = 2
NAMES = ["mlp", "cnn", "bert-tiny"]

# What the estimate assumes: nodes and gigabits per second, and the seconds that a message takes.
NETWORKS = list(itertools.product([8, 64], [10, 100]))
FLIGHT_S = 50e-6
HEADER_S = 10e-6


@dataclass
class Measured:
    label: str
    seconds: dict[str, float]
    gradient_bytes: int
    buckets: int

    def row(self):
        ratio = self.seconds["DDP"] / self.seconds["tensord"]
        return [self.label, *map(milliseconds, self.seconds.values()), f"{ratio:.2f}"]

    def estimate(self, nodes, gigabits):
        """The step of two replicas, plus a network that overlaps none of it."""
        exchanges = self.buckets + 2  # a step opens with a comparison and ends with a vote
        headers = exchanges * (FLIGHT_S + (nodes - 1) * HEADER_S)
        rounds = self.buckets * 2 * math.log2(nodes) * FLIGHT_S
        elements = 2 * (nodes - 1) / nodes * self.gradient_bytes * 8 / (gigabits * 1e9)
        step = self.seconds["tensord"] + headers + rounds + elements
        return f"{milliseconds(step)} ({self.seconds['apart'] / step:.0%})"

    def estimates(self):
        sizes = [f"{self.gradient_bytes / 1e6:.1f}", self.buckets]
        return [self.label, *sizes, *itertools.starmap(self.estimate, NETWORKS)]


def batch_of(name, size, rank):
    torch.manual_seed(rank)
    return WORKLOADS[name].feeds(*size), torch.randint(CLASSES, size[:1])


def torch_stepper(name, size, rank):
    module = torch.nn.parallel.DistributedDataParallel(
        WORKLOADS[name].module(), gradient_as_bucket_view=True
    )
    stepper = torch_optimizer(module, optimizer_for(name))
    feeds, target = batch_of(name, size, rank)

    def step():
        loss = torch.nn.functional.cross_entropy(module(*feeds.values()), target)
        loss.backward()
        stepper.step()
        stepper.zero_grad()
        return loss.item()

    return step


def join_torch(store, rank):
    torch.set_num_threads(1)
    torch.distributed.init_process_group("gloo", f"file://{store}", world_size=REPLICAS, rank=rank)


def follow(store, pipe):
    """PyTorch's rank 1. It is sent a workload, or True for a step, or None at the end."""
    join_torch(store, 1)
    step = None
    while (order := pipe.recv()) is not None:
        if order is True:
            pipe.send(step())
        else:
            step = torch_stepper(*order, 1)


def feeds_of(name, size):
    batches = (batch_of(name, size, rank) for rank in range(REPLICAS))
    return [to_numpy({**feeds, "target": target}) for feeds, target in batches]


def run_trainers(clients, batches, **options):
    replies = [
        client.submit("graph.run", graph="trainer", feeds=feeds, **options)
        for client, feeds in zip(clients, batches, strict=True)
    ]
    return [reply.result() for reply in replies]


def tensord_stepper(clients, name, size):
    for client in clients:
        model = client.load(WORKLOADS[name].onnx(for_training=True), name="model")
        model.trainer("cross_entropy", optimizer_for(name), name="trainer")
    batches = feeds_of(name, size)
    return lambda: np.mean([reply["outputs"]["loss"] for reply in run_trainers(clients, batches)])


def count_buckets(members, name, size):
    profile = run_trainers(members, feeds_of(name, size), profile=True)[0]["profile"]
    return sum(step["name"] == "StartSum" for step in profile["traceEvents"])


def race_steps(members, loners, pipe, name, size, turns):
    pipe.send((name, size))
    own_step = torch_stepper(name, size, 0)

    def torch_step():
        pipe.send(True)
        return (own_step() + pipe.recv()) / REPLICAS

    steps = {"tensord": tensord_stepper(members, name, size), "DDP": torch_step}
    np.testing.assert_allclose(*([step() for _ in range(5)] for step in steps.values()), rtol=3e-4)
    times = race({"apart": tensord_stepper(loners, name, size), **steps}, turns)
    gradient_bytes = sum(parameter.nbytes for parameter in WORKLOADS[name].module().parameters())
    return Measured(label(name, *size), times, gradient_bytes, count_buckets(members, name, size))


def report(results):
    header = ["Step of two replicas, ms", "tensord, apart", "tensord", "PyTorch DDP", "Ratio"]
    table(header, map(Measured.row, results))
    networks = [f"{nodes} nodes, {gigabits} Gb/s" for nodes, gigabits in NETWORKS]
    header = ["Estimated step, ms (efficiency)", "Gradient MB", "Buckets", *networks]
    table(header, map(Measured.estimates, results))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=NAMES)
    parser.add_argument("--turns", type=int, default=5)
    options = parser.parse_args()
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    with contextlib.ExitStack() as stack:
        store = f"{stack.enter_context(tempfile.TemporaryDirectory())}/store"
        context = torch.multiprocessing.get_context("spawn")
        pipe, far_end = context.Pipe()
        follower = context.Process(target=follow, args=(store, far_end), daemon=True)
        follower.start()
        join_torch(store, 0)
        servers = [stack.enter_context(tcp_server("--threads", 1)) for _ in range(REPLICAS)]
        clients = [stack.enter_context(tensord.connect(server.address)) for server in servers]
        loners = [stack.enter_context(tensord.connect(server.address)) for server in servers]
        group = {"name": "bench", "size": REPLICAS, "leader": servers[0].address}
        for reply in [c.submit("group.join", **group, rank=r) for r, c in enumerate(clients)]:
            reply.result()
        results = [
            race_steps(clients, loners, pipe, name, size, options.turns)
            for name, *size in TRAINING
            if name in options.workloads
        ]
        pipe.send(None)
        follower.join()
    report(results)


if __name__ == "__main__":
    main()
