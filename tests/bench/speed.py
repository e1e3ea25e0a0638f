"""Times tensord, over loopback TCP from Python, beside libraries that run in this process.

Each result is first compared with PyTorch's. A ratio above 1 means that tensord is ahead.
"""

import argparse
import functools
import itertools

import matplotlib.pyplot as plt
import numpy as np
import onnxruntime
import openvino
import torch

import tensord
from tests.bench.measure import CORES, milliseconds, race, table, tcp_server
from tests.bench.models import (
    CLASSES,
    INFERENCE,
    TRAINING,
    WORKLOADS,
    label,
    optimizer_for,
    to_numpy,
    torch_optimizer,
)

PEERS = ["ONNX Runtime", "OpenVINO", "PyTorch"]


def runners(client, workload):
    """For each contender, a function from feeds to the model's output."""
    path, module = workload.onnx(), workload.module()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = CORES
    session = onnxruntime.InferenceSession(path, options)
    settings = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": CORES}
    settings["ENABLE_CPU_PINNING"] = False  # It would pin this thread for the others too.
    request = openvino.Core().compile_model(path, "CPU", settings).create_infer_request()
    model = client.load(path, name="model")

    @torch.inference_mode()
    def eager(feeds):
        return module(*map(torch.from_numpy, feeds.values())).numpy()

    return {
        "tensord": lambda feeds: model.run(feeds)["y"],
        "ONNX Runtime": lambda feeds: session.run(None, feeds)[0],
        "OpenVINO": lambda feeds: request.infer(feeds)[0],
        "PyTorch": eager,
    }


def race_on(contenders, feeds):
    expected = contenders["PyTorch"](feeds)
    for name, run in contenders.items():
        np.testing.assert_allclose(
            run(feeds), expected, 0, 2e-4 * np.abs(expected).max(), err_msg=name
        )
    return race({name: functools.partial(run, feeds) for name, run in contenders.items()})


def race_new_lengths(contenders, workload):
    """One call is a request at each of more lengths than the plan cache holds."""
    lengths = np.random.default_rng(0).permutation(np.arange(8, 104))
    batches = [to_numpy(workload.feeds(1, int(length))) for length in lengths]
    sweeps = {
        name: lambda run=run: [run(feeds) for feeds in batches] for name, run in contenders.items()
    }
    return {name: seconds / len(batches) for name, seconds in race(sweeps, turns=3).items()}


def inference(client, wanted):
    for name, cases in itertools.groupby(INFERENCE, lambda case: case[0]):
        if not wanted(name):
            continue
        contenders = runners(client, WORKLOADS[name])
        for _, *size in cases:
            yield label(name, *size), race_on(contenders, to_numpy(WORKLOADS[name].feeds(*size)))
        if name == "minilm":
            yield "minilm, new length each time", race_new_lengths(contenders, WORKLOADS[name])


def race_steps(client, name, size):
    workload, optimizer = WORKLOADS[name], optimizer_for(name)
    module, feeds = workload.module(), workload.feeds(*size)
    target, stepper = torch.randint(CLASSES, size[:1]), torch_optimizer(module, optimizer)
    model = client.load(workload.onnx(for_training=True), name="model")
    trainer = model.trainer("cross_entropy", optimizer, name="trainer")
    batch = to_numpy({**feeds, "target": target})

    def torch_step():
        loss = torch.nn.functional.cross_entropy(module(*feeds.values()), target)
        loss.backward()
        stepper.step()
        stepper.zero_grad()
        return loss.item()

    steps = {"tensord": lambda: trainer.step(batch), "PyTorch": torch_step}
    np.testing.assert_allclose(*([step() for _ in range(10)] for step in steps.values()), rtol=3e-4)
    return race(steps)


def training(client, wanted):
    for name, *size in TRAINING:
        if wanted(name):
            yield label(name, *size), race_steps(client, name, size)


def report(title, peers, results):
    ratios = {}

    def rows():
        for case, times in results:
            ratios[case] = {peer: times[peer] / times["tensord"] for peer in peers}
            cells = [milliseconds(times[name]) for name in ["tensord", *peers]]
            yield [case, *cells, f"{min(ratios[case].values()):.2f}"]

    table([f"{title}, ms", "tensord", *peers, "Ratio to the fastest"], rows())
    return ratios


def plot(panels, path):
    figure, axes = plt.subplots(
        len(panels), figsize=(8, 7), layout="constrained", sharex=True, height_ratios=[4, 1]
    )
    for axis, (title, ratios) in zip(axes, panels.items(), strict=True):
        peers = list(next(iter(ratios.values())))
        for place, peer in enumerate(peers):
            values = np.array([each[peer] for each in ratios.values()])
            rows = np.arange(len(values)) + (place - (len(peers) - 1) / 2) * 0.8 / len(peers)
            bars = axis.barh(
                rows, values - 1, 0.8 / len(peers), 1, color=f"C{PEERS.index(peer)}", label=peer
            )
            axis.bar_label(bars, [f"{value:.2f}" for value in values], fontsize=7, padding=2)
        axis.set(title=title, xscale="log", yticks=range(len(ratios)), yticklabels=list(ratios))
        axis.set_xticks(ticks := [0.125, 0.25, 0.5, 1, 2, 4, 8], map(str, ticks))
        axis.minorticks_off()
        axis.axvline(1, color="black", linewidth=0.8)
        axis.invert_yaxis()
    axes[0].legend()
    axes[-1].set_xlabel("the peer's time over tensord's (tensord is ahead to the right of 1)")
    figure.savefig(path, dpi=100)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", help=f"among {', '.join(WORKLOADS)} (default: all)")
    parser.add_argument("--plot", metavar="FILE", help="draw the ratios of a whole run")
    options = parser.parse_args()
    if set(options.models) - set(WORKLOADS) or (options.models and options.plot):
        parser.error("name known models, or none with --plot")
    torch.set_num_threads(CORES)
    versions = (library.__version__ for library in (onnxruntime, openvino, torch))
    print(CORES, "cores;", *(f"{p} {v};" for p, v in zip(PEERS, versions, strict=True)), "\n")

    def wanted(name):
        return not options.models or name in options.models

    with tcp_server() as server, tensord.connect(server.address) as client:
        panels = {"Inference": report("Inference", PEERS, inference(client, wanted))}
        panels["Training step"] = report("Training step", ["PyTorch"], training(client, wanted))
    if options.plot:
        plot(panels, options.plot)


if __name__ == "__main__":
    main()
