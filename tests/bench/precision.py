"""Times models of low precision, and measures their error and memory.

The first table has files that other tools wrote, beside ONNX Runtime and OpenVINO on the same file.
A ratio above 1 means that tensord is ahead. In a row named "-here", tensord quantizes the float32
model itself. The second table has each precision that `quantize` offers.

An error is the norm of the first output's difference from the float32 model's, over the norm of
that. Memory held is what the server's tensors and plans take after the runs. The first run
downloads and converts the files.
"""

import argparse
import functools
import logging
import os
from typing import NamedTuple

import numpy as np
import onnxruntime
import openvino

import tensord
from tests.bench.low_precision_files import FEEDS, FILES
from tests.bench.measure import CORES, milliseconds, race, table, tcp_server

PEERS = ["ONNX Runtime", "OpenVINO"]
CONTENDERS = ["tensord", *PEERS]
PRECISIONS = ["float32", "float16", "bfloat16", "int8", "int4"]
ONE_SENTENCE = slice(1, 2)


class Row(NamedTuple):
    model: str
    form: str  # of the file
    sizes: slice = slice(None)  # which of the model's feeds
    quantize: str | None = None

    @property
    def name(self):
        return f"{self.model}-{self.form}{'-here' if self.quantize else ''}"


ROWS = [
    Row("minilm", "int8"),
    Row("minilm", "int8", quantize="int8"),
    Row("minilm", "fused", ONE_SENTENCE),
    Row("minilm", "float16", slice(2)),
    Row("minilm", "int4", slice(2)),
    Row("resnet50", "qdq"),
    Row("resnet50", "qoperator"),
    Row("kokoro", "float32"),
    Row("kokoro", "int8"),
    Row("smollm2", "int4"),
    Row("smollm2", "int4", quantize="int4"),
]
CHOICES = {"minilm": slice(0, 3, 2), "resnet50": slice(None), "smollm2": slice(None)}


def spectrum(wave):
    """Kokoro takes the phase of bins that hold rounding noise, so its waves cannot be compared."""
    frames = wave.ravel()[: wave.size // 64 * 64].reshape(-1, 64)
    return np.sqrt(np.mean(abs(np.fft.rfft(frames)) ** 2, axis=0))


def onnx_runtime(path):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = CORES
    session = onnxruntime.InferenceSession(path, options)
    return lambda feeds: session.run(None, feeds)[0]


def open_vino(path, form):
    """None if it refuses the file. Left to itself, it computes in bfloat16 wherever it can."""
    settings = {
        "INFERENCE_PRECISION_HINT": "f16" if form == "float16" else "f32",
        "INFERENCE_NUM_THREADS": CORES,
        "ENABLE_CPU_PINNING": False,  # It would pin this thread for the others too.
    }
    try:
        request = openvino.Core().compile_model(path, "CPU", settings).create_infer_request()
    except Exception:  # Its front ends' errors have no other common class.
        return None
    return lambda feeds: request.infer(feeds)[0]


def served(model, feeds):
    """A call that gives the first output. A decoder's caches stay on the server."""
    first, *others = model.outputs
    keep = model.client.tensor
    sent = {name: keep(x) if name.startswith("past.") else x for name, x in feeds.items()}
    store = {name: name for name in others}
    return lambda: model.run(sent, fetch=first, store=store)[first]


@functools.cache
def samples(model):
    """For each size, the feeds and what the float32 model makes of them."""
    run = onnx_runtime(FILES[model]["float32"]())
    made = {size: make() for size, make in FEEDS[model].items()}
    return [(size, feeds, run(feeds)) for size, feeds in made.items()]


def error(model, result, expected):
    if model == "kokoro":
        result, expected = spectrum(result), spectrum(expected)
    return f"{np.linalg.norm(result - expected) / np.linalg.norm(expected):.2g}"


def megabytes(count):
    return f"{count / 1e6:.0f}"


def load(client, row):
    if not row.quantize:
        path = FILES[row.model][row.form]()
        return client.load(path), os.path.getsize(path)
    model = client.load(FILES[row.model]["float32"](), name="m").quantize(row.quantize, name="m")
    return model, model.report.bytes


def beside_peers(client, row):
    path = FILES[row.model][row.form]()
    peers = {"ONNX Runtime": onnx_runtime(path), "OpenVINO": open_vino(path, row.form)}
    model, size_in_bytes = load(client, row)
    for size, feeds, expected in samples(row.model)[row.sizes]:
        calls = {name: functools.partial(run, feeds) for name, run in peers.items() if run}
        calls["tensord"] = served(model, feeds)
        errors = {name: error(row.model, call(), expected) for name, call in calls.items()}
        times = race(calls, turns=3)
        ratios = {peer: f"{times[peer] / times['tensord']:.2f}" for peer in peers if peer in times}
        cells = {name: milliseconds(seconds) for name, seconds in times.items()}
        yield [
            f"{row.name}, {size}",
            *(cells.get(name, "refused") for name in CONTENDERS),
            " / ".join(ratios.get(peer, "-") for peer in PEERS),
            " / ".join(errors.get(name, "-") for name in CONTENDERS),
            megabytes(client.stats()["tensor_bytes"]),
            megabytes(size_in_bytes),
        ]


def each_precision(client, name):
    source = client.load(FILES[name]["float32"]())
    models = {weights: source.quantize(weights) for weights in PRECISIONS[1:]}
    sizes = {weights: model.report.bytes for weights, model in models.items()}
    sizes["float32"], models["float32"] = models["int8"].report.source_bytes, source
    yield [name, "MB", *(megabytes(sizes[weights]) for weights in PRECISIONS)]
    for size, feeds, expected in samples(name)[CHOICES[name]]:
        calls = {weights: served(models[weights], feeds) for weights in PRECISIONS}
        errors = [error(name, calls[weights](), expected) for weights in PRECISIONS[1:]]
        times = race(calls, turns=3, pause_s=0)
        yield ["", f"ms, {size}", *(milliseconds(times[weights]) for weights in PRECISIONS)]
    yield ["", "Error", "", *errors]


def on_new_servers(measure, subjects):
    """So that the memory held is that of one model."""
    for subject in subjects:
        with tcp_server() as server, tensord.connect(server.address) as client:
            yield from measure(client, subject)


def main():
    names = [row.name for row in ROWS] + [f"{name}-choices" for name in CHOICES]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", help=f"the starts of any of {', '.join(names)}")
    starts = tuple(parser.parse_args().rows or [""])
    if not all(any(name.startswith(start) for name in names) for start in starts):
        parser.error(f"the rows are {', '.join(names)}")
    logging.disable(logging.ERROR)
    onnxruntime.set_default_logger_severity(4)
    print(
        f"{CORES} cores; ONNX Runtime {onnxruntime.__version__}; OpenVINO {openvino.__version__}\n"
    )

    if rows := [row for row in ROWS if row.name.startswith(starts)]:
        header = ["ms", *CONTENDERS, "Ratios", "Errors", "MB held", "MB in the file"]
        table(header, on_new_servers(beside_peers, rows))
    if models := [name for name in CHOICES if f"{name}-choices".startswith(starts)]:
        table(["Model", "", *PRECISIONS], on_new_servers(each_precision, models))


if __name__ == "__main__":
    main()
