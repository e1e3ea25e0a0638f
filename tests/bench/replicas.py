"""Times a step of two replicas of one thread each, beside PyTorch's DDP on Gloo, over loopback.

Each replica takes a whole batch of the size shown. A ratio above 1 means that tensord is ahead.
"Apart" is the same two trainers without a group, and so shows what the collectives cost.
"""

import argparse
import contextlib
import os
import tempfile

import numpy as np
import torch
import torch.distributed
import torch.multiprocessing
from measure import milliseconds, race, table, tcp_server
from models import CLASSES, TRAINING, WORKLOADS, label, optimizer_for, to_numpy, torch_optimizer

import tensord

REPLICAS = 2
NAMES = ["mlp", "cnn", "bert-tiny"]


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


def tensord_stepper(clients, name, size):
    batches = []
    for rank, client in enumerate(clients):
        model = client.load(WORKLOADS[name].onnx(for_training=True), name="model")
        model.trainer("cross_entropy", optimizer_for(name), name="trainer")
        feeds, target = batch_of(name, size, rank)
        batches.append(to_numpy({**feeds, "target": target}))

    def step():
        replies = [
            client.submit("graph.run", graph="trainer", feeds=feeds)
            for client, feeds in zip(clients, batches, strict=True)
        ]
        return np.mean([reply.result()["outputs"]["loss"] for reply in replies])

    return step


def race_steps(members, loners, pipe, name, size, turns):
    pipe.send((name, size))
    own_step = torch_stepper(name, size, 0)

    def torch_step():
        pipe.send(True)
        return (own_step() + pipe.recv()) / REPLICAS

    steps = {"tensord": tensord_stepper(members, name, size), "DDP": torch_step}
    np.testing.assert_allclose(*([step() for _ in range(5)] for step in steps.values()), rtol=3e-4)
    times = race({"apart": tensord_stepper(loners, name, size), **steps}, turns)
    ratio = times["DDP"] / times["tensord"]
    return [label(name, *size), *map(milliseconds, times.values()), f"{ratio:.2f}"]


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
        table(
            ["Step of two replicas, ms", "tensord, apart", "tensord", "PyTorch DDP", "Ratio"],
            (
                race_steps(clients, loners, pipe, name, size, options.turns)
                for name, *size in TRAINING
                if name in options.workloads
            ),
        )
        pipe.send(None)
        follower.join()


if __name__ == "__main__":
    main()
