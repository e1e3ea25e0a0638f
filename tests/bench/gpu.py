"""Times a GPU session, over loopback TCP from Python, beside PyTorch on the same GPU.

All contenders take their inputs from the host and bring the result back, in float32 without TF32.
Each result is first compared with PyTorch's, and its row gives the difference. A row that differs
too much or fails says so, and makes the exit status 1. A ratio above 1 means that tensord is ahead.
"""

import argparse
import os
import sys
import traceback

import numpy as np
import torch
from measure import milliseconds, race, table, tcp_server
from models import (
    CLASSES,
    INFERENCE,
    TRAINING,
    WORKLOADS,
    label,
    optimizer_for,
    to_numpy,
    torch_optimizer,
)

import tensord

CONTENDERS = ["tensord", "PyTorch eager", "PyTorch compiled"]
MOST_DIFFERENCE = 3e-4


def with_compiled(contenders, module, call_with):
    """Adds the module compiled with CUDA graphs, unless PyTorch cannot do that for this one.

    That back end captures the eager kernels, and takes seconds where generating code takes minutes.
    """
    if torch.cuda.is_available():
        torch.compiler.reset()
        call = call_with(torch.compile(module, backend="cudagraphs"))
        try:
            for _ in range(3):
                call()
            contenders["PyTorch compiled"] = call
        except Exception as error:  # Its failures share no narrower class.
            print("not compiled:", error, file=sys.stderr)
    return contenders


def inference(client, device, name, size):
    workload = WORKLOADS[name]
    module, feeds = workload.module().to(device), workload.feeds(*size)
    model, arrays = client.load(workload.onnx(), name="model"), to_numpy(feeds)

    def call_with(runner):
        @torch.no_grad()
        def call():
            torch.compiler.cudagraph_mark_step_begin()
            return runner(*(x.to(device) for x in feeds.values())).cpu().numpy()

        return call

    contenders = {"tensord": lambda: model.run(arrays)["y"], "PyTorch eager": call_with(module)}
    ours, theirs = (call() for call in contenders.values())
    difference = np.abs(ours - theirs).max() / np.abs(theirs).max()
    return with_compiled(contenders, module, call_with), difference


def training(client, device, name, size):
    workload, optimizer = WORKLOADS[name], optimizer_for(name)
    module, feeds = workload.module().to(device), workload.feeds(*size)
    target, stepper = torch.randint(CLASSES, size[:1]), torch_optimizer(module, optimizer)
    model = client.load(workload.onnx(for_training=True), name="model")
    trainer = model.trainer("cross_entropy", optimizer, name="trainer")
    batch = to_numpy({**feeds, "target": target})

    def call_with(runner):
        def step():
            torch.compiler.cudagraph_mark_step_begin()
            scores = runner(*(x.to(device) for x in feeds.values()))
            loss = torch.nn.functional.cross_entropy(scores, target.to(device))
            loss.backward()
            stepper.step()
            stepper.zero_grad()
            return loss.item()

        return step

    contenders = {"tensord": lambda: trainer.step(batch), "PyTorch eager": call_with(module)}
    ours, theirs = (np.array([step() for _ in range(6)]) for step in contenders.values())
    return with_compiled(contenders, module, call_with), np.abs(ours / theirs - 1).max()


def rows(client, device, prepare, cases, turns, faulty):
    """Adds to `faulty` the label of each row that fails or differs."""
    for name, *size in cases:
        title = label(name, *size)
        try:
            contenders, difference = prepare(client, device, name, size)
            times = race(contenders, turns=turns, turn_s=0.2)
        except (tensord.Error, RuntimeError) as error:
            traceback.print_exc()
            faulty.append(title)
            yield [title, *[""] * (len(CONTENDERS) + 1), f"FAILED: {type(error).__name__}"]
            continue
        agrees = difference <= MOST_DIFFERENCE
        if not agrees:
            faulty.append(title)
        cells = [milliseconds(times[who]) if who in times else "" for who in CONTENDERS]
        ratio = times["PyTorch eager"] / times["tensord"]
        yield [title, *cells, f"{ratio:.2f}", f"{difference:.1e}{'' if agrees else ' TOO LARGE'}"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--rehearse",
        action="store_true",
        help="for the stand-in: the mlp alone, with PyTorch on the CPU. Its times mean nothing",
    )
    rehearses = parser.parse_args().rehearse
    device = os.environ.get("TENSORD_TEST_DEVICE", "cuda:0")
    if not rehearses and not torch.cuda.is_available():
        parser.error("this PyTorch has no GPU")
    torch.backends.cudnn.allow_tf32 = False
    torch.backends.cudnn.benchmark = True
    where = "the stand-in, NOT a GPU" if rehearses else torch.cuda.get_device_name(device)
    torch_device, turns = ("cpu", 1) if rehearses else (device, 3)
    faulty = []
    with tcp_server() as server, tensord.connect(server.address, device=device) as client:
        for title, prepare, cases in [
            ("Inference", inference, INFERENCE),
            ("Step", training, TRAINING),
        ]:
            chosen = [case for case in cases if case[0] == "mlp" or not rehearses]
            table(
                [f"{title} on {where}, ms", *CONTENDERS, "Ratio to eager", "Difference"],
                rows(client, torch_device, prepare, chosen, turns, faulty),
            )
    print(f"PyTorch {torch.__version__}", *(f"{title} is faulty" for title in faulty), sep="; ")
    return 1 if faulty else 0


if __name__ == "__main__":
    sys.exit(main())
