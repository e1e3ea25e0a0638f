"""Times a GPU session, over loopback TCP from Python, beside PyTorch on the same GPU.

All contenders take their inputs from the host and bring the result back. Each case runs in float32,
in TF32 and in half precision, which means a float16 model for inference, and bfloat16 products over
float32 weights for training. PyTorch runs eagerly, and compiled by Inductor with CUDA graphs.

Exporting and compiling take far longer than timing. So each case has a process and a server of its
own: all get ready at once, and are then timed one at a time while the others sleep.

Each result is first compared with PyTorch's, and its row gives the difference. A row that differs
too much or fails says so, and makes the exit status 1. A ratio above 1 means that tensord is ahead.
"""

import argparse
import contextlib
import os
import sys
import tempfile
import traceback
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import torch

import tensord
from tests.bench.measure import milliseconds, race, table, tcp_server
from tests.bench.models import (
    CLASSES,
    WORKLOADS,
    label,
    optimizer_for,
    to_half,
    to_numpy,
    torch_optimizer,
)

DEVICE = os.environ.get("TENSORD_TEST_DEVICE", "cuda:0")
CONTENDERS = ["tensord", "PyTorch eager", "PyTorch compiled"]
MOST_DIFFERENCE = {"float32": 3e-4, "TF32": 1e-2, "half": 5e-2}
CASES = [
    ("inference", "mlp", 1),
    ("inference", "bert-base", 1, 128),
    ("inference", "bert-base", 32, 128),
    ("inference", "resnet50", 1),
    ("inference", "resnet50", 32),
    ("inference", "gpt2", 1, 64),
    ("step", "mlp", 64),
    ("step", "cnn", 64),
    ("step", "bert-tiny", 16, 64),
    ("step", "bert-base", 16, 128),
]


def set_torch_precision(precision):
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = precision == "TF32"


class Case:
    """A workload at one size, with the contenders of each precision warmed up."""

    def __init__(self, kind, name, size, options):
        self.workload, self.size, self.options = WORKLOADS[name], size, options
        self.torch_device = "cpu" if options.rehearse else DEVICE
        self.resources = contextlib.ExitStack()
        self.cache = Path(self.resources.enter_context(tempfile.TemporaryDirectory()))
        server = self.resources.enter_context(tcp_server())
        self.prepared = {}
        for precision in MOST_DIFFERENCE:
            set_torch_precision(precision)
            client = self.resources.enter_context(tensord.connect(server.address))
            client.open_session(device=DEVICE, tf32=precision == "TF32")
            prepare = self.inference if kind == "inference" else self.training
            try:
                self.prepared[precision] = prepare(client, half=precision == "half")
            except (tensord.Error, RuntimeError):
                traceback.print_exc()

    def with_compiled(self, contenders, module, call_with):
        if not (self.options.rehearse or self.options.eager_only):
            call = call_with(torch.compile(module, mode="reduce-overhead", dynamic=False))
            for _ in range(3):
                call()
            contenders["PyTorch compiled"] = call
        return contenders

    def inference(self, client, half):
        module, feeds = (
            self.workload.module().to(self.torch_device),
            self.workload.feeds(*self.size),
        )
        if half:
            module, feeds = module.half(), to_half(feeds)
        model, arrays = (
            client.load(self.workload.onnx(half=half, cache=self.cache)),
            to_numpy(feeds),
        )

        def call_with(runner):
            @torch.no_grad()
            def call():
                torch.compiler.cudagraph_mark_step_begin()
                return runner(*(x.to(self.torch_device) for x in feeds.values())).cpu().numpy()

            return call

        contenders = {"tensord": lambda: model.run(arrays)["y"], "PyTorch eager": call_with(module)}
        for _ in range(4):  # So that a replay is what gets compared.
            ours, theirs = (call().astype(float) for call in contenders.values())
        difference = np.abs(ours - theirs).max() / np.abs(theirs).max()
        return self.with_compiled(contenders, module, call_with), difference

    def training(self, client, half):
        module, feeds = (
            self.workload.module().to(self.torch_device),
            self.workload.feeds(*self.size),
        )
        optimizer = optimizer_for(self.workload.name)
        target, stepper = torch.randint(CLASSES, self.size[:1]), torch_optimizer(module, optimizer)
        model = client.load(self.workload.onnx(for_training=True, cache=self.cache))
        compute_dtype = "bfloat16" if half else "float32"
        trainer = model.trainer("cross_entropy", optimizer, compute_dtype=compute_dtype)
        batch = to_numpy({**feeds, "target": target})

        def call_with(runner):
            def step():
                torch.compiler.cudagraph_mark_step_begin()
                with torch.autocast(torch.device(self.torch_device).type, torch.bfloat16, half):
                    scores = runner(*(x.to(self.torch_device) for x in feeds.values()))
                    loss = torch.nn.functional.cross_entropy(scores, target.to(self.torch_device))
                loss.backward()
                stepper.step()
                stepper.zero_grad()
                return loss.item()

            return step

        contenders = {"tensord": lambda: trainer.step(batch), "PyTorch eager": call_with(module)}
        ours, theirs = (np.array([step() for _ in range(6)]) for step in contenders.values())
        return self.with_compiled(contenders, module, call_with), np.abs(ours / theirs - 1).max()

    def cells(self, precision):
        """The times, the ratios and the difference, and whether the row is sound."""
        if precision not in self.prepared:
            return [""] * (len(CONTENDERS) + 2) + ["FAILED"], False
        contenders, difference = self.prepared[precision]
        set_torch_precision(precision)
        times = race(contenders, turns=3, turn_s=0.12, pause_s=0.01)
        agrees = difference <= MOST_DIFFERENCE[precision]
        return [
            *(milliseconds(times[who]) if who in times else "" for who in CONTENDERS),
            *(f"{times[w] / times['tensord']:.2f}" if w in times else "" for w in CONTENDERS[1:]),
            f"{difference:.1e}{'' if agrees else ' TOO LARGE'}",
        ], agrees


this_process_case = None


def get_ready(kind, name, size, options):
    global this_process_case
    torch.set_num_threads(2)
    torch.backends.cudnn.benchmark = True
    this_process_case = Case(kind, name, size, options)


def measure():
    with this_process_case.resources:
        return {precision: this_process_case.cells(precision) for precision in MOST_DIFFERENCE}


def rows(cases, options, faulty):
    """Adds to `faulty` the title of each row that fails or differs."""
    processes = [ProcessPoolExecutor(1, get_context("spawn")) for _ in cases]
    getting_ready = [
        process.submit(get_ready, kind, name, size, options)
        for process, (kind, name, *size) in zip(processes, cases)
    ]
    for future in getting_ready:
        future.result()
    for process, (kind, name, *size) in zip(processes, cases):
        title = f"{label(name, *size)} {kind}"
        for precision, (cells, is_sound) in process.submit(measure).result().items():
            if not is_sound:
                faulty.append(f"{title} in {precision}")
            yield [title, precision, *cells]
    for process in processes:
        process.shutdown()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", help="only the cases of these models")
    parser.add_argument("--eager-only", action="store_true", help="do not wait for Inductor")
    parser.add_argument(
        "--rehearse",
        action="store_true",
        help="for the stand-in: the mlp alone, with PyTorch on the CPU. Its times mean nothing",
    )
    options = parser.parse_args()
    if not options.rehearse and not torch.cuda.is_available():
        parser.error("this PyTorch has no GPU")
    models = ["mlp"] if options.rehearse else options.models
    cases = [case for case in CASES if case[1] in models or not models]
    if not cases:
        parser.error(f"the models are {', '.join(sorted({case[1] for case in CASES}))}")
    where = "the stand-in, NOT a GPU" if options.rehearse else torch.cuda.get_device_name(DEVICE)
    # The cases already compile side by side.
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "2")
    faulty = []
    ratios = ["Ratio to eager", "To compiled"]
    header = [f"On {where}, ms", "Precision", *CONTENDERS, *ratios, "Difference"]
    table(header, rows(cases, options, faulty))
    print(f"PyTorch {torch.__version__}", *(f"{title} is faulty" for title in faulty), sep="; ")
    return 1 if faulty else 0


if __name__ == "__main__":
    sys.exit(main())
