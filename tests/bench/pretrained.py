"""Runs pretrained models from both of PyTorch's exporters, checks them and times them.

tensord is called over loopback TCP, and its peers in this process. An error is the largest
difference from PyTorch's result, relative to that result's largest element. A ratio above 1 means
that tensord is ahead of ONNX Runtime on the same file. The first run downloads and exports.
"""

import argparse
import functools
import time

import numpy as np
import onnxruntime
import torch
import transformers

import tensord
from tests.bench import checkpoints
from tests.bench.checkpoints import CHECKPOINTS, EXPORTERS
from tests.bench.measure import CORES, milliseconds, race, table, tcp_server

TOLERANCE = 2e-4
NEW_TOKENS = 72  # more lengths than the plan cache holds, so that each token needs a new plan
STEPS = 4
REVIEWS = {
    "A warm, funny and beautifully acted film, which I would gladly see again tomorrow.": 1,
    "Two hours that I will never get back.": 0,
    "The plot makes no sense, and nobody on the screen seems to care.": 0,
    "Small, strange and rather wonderful.": 1,
}


class Served:
    """Each engine lists a model's outputs, and decodes with a cache that it keeps its own way."""

    def __init__(self, client, checkpoint, exporter):
        self.client = client
        self.model = client.load(checkpoint.onnx(exporter), name=f"{checkpoint.name}-{exporter}")

    def run(self, feeds):
        return list(self.model.run(feeds).values())

    def keep(self, feeds):
        return self.model.remote(feeds)

    def decoder(self, empty, kept):
        past = {name: self.client.tensor(value) for name, value in empty.items()}
        store = {name.replace("past", "present"): tensor for name, tensor in past.items()}
        feeds = past | kept
        return lambda ids: self.model.run({"input_ids": ids, **feeds}, store=store)["logits"]


class InProcess:
    def keep(self, feeds):
        return dict(zip(self.checkpoint.outputs, self.run(feeds), strict=True))

    def decoder(self, empty, kept):
        past = dict(empty)

        def step(ids):
            logits, *present = self.run({"input_ids": ids, **past, **kept})
            past.update(zip(empty, present, strict=True))
            return logits

        return step


class Runtime(InProcess):
    def __init__(self, checkpoint, exporter):
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = CORES
        options.log_severity_level = 3
        self.checkpoint = checkpoint
        self.session = onnxruntime.InferenceSession(checkpoint.onnx(exporter), options)

    def run(self, feeds):
        return self.session.run(None, feeds)


class Eager(InProcess):
    def __init__(self, checkpoint):
        self.checkpoint, self.module = checkpoint, checkpoint.module()

    @torch.inference_mode()
    def run(self, feeds):
        result = self.module(*self.checkpoint.arguments(feeds))
        return [tensor.numpy() for tensor in (result if isinstance(result, tuple) else [result])]


def engines(client, name):
    checkpoint = CHECKPOINTS[name]
    found = {"PyTorch": Eager(checkpoint)}
    for exporter in EXPORTERS:
        found["tensord", exporter] = Served(client, checkpoint, exporter)
        found["ONNX Runtime", exporter] = Runtime(checkpoint, exporter)
    return found


def error(results, expected):
    pairs = zip(results, expected, strict=True)
    largest = max(np.abs(got - wanted).max() / np.abs(wanted).max() for got, wanted in pairs)
    if not largest <= TOLERANCE:
        raise SystemExit(f"a result differs from PyTorch's by {largest:.1e}")
    return f"{largest:.0e}"


def compare(title, calls, per=1):
    """A row for each exporter, from a function for each engine that gives a list of results."""
    expected = calls["PyTorch"]()
    errors = {exporter: error(calls["tensord", exporter](), expected) for exporter in EXPORTERS}
    times = race(calls, turns=2)
    for exporter in EXPORTERS:
        ours, theirs = times["tensord", exporter], times["ONNX Runtime", exporter]
        cells = [milliseconds(seconds / per) for seconds in (ours, theirs, times["PyTorch"])]
        yield [title, exporter, errors[exporter], *cells, f"{theirs / ours:.2f}"]


def forward(title, contenders, feeds):
    calls = {key: functools.partial(engine.run, feeds) for key, engine in contenders.items()}
    return compare(title, calls)


def generate(engine, name, prompt, kept):
    """The logits of each step of greedy decoding."""
    past = CHECKPOINTS[name].inputs[1]
    empty = np.zeros((*past.shape[:2], 0, past.shape[3]), np.float32)
    step = engine.decoder(dict.fromkeys(past.names, empty), kept)
    logits = [step(np.array([prompt]))]
    while len(logits) < NEW_TOKENS:
        logits.append(step(logits[-1].argmax(-1)))
    return logits


def reviews():
    tokenizer = transformers.AutoTokenizer.from_pretrained(checkpoints.DISTILBERT)
    encoded = tokenizer(list(REVIEWS), padding=True, return_tensors="np")
    return {name: encoded[name] for name in ("input_ids", "attention_mask")}


def pictures(count):
    """Smooth waves of colour, in the range of a normalized photograph."""
    rates = np.random.default_rng(0).uniform(-0.1, 0.1, (2, count, 3, 1, 1))
    rows, columns = np.indices((224, 224))
    return {"x": np.sin(rates[0] * rows + rates[1] * columns).astype(np.float32)}


def distilbert(client):
    return forward("distilbert, 4 sentences", engines(client, "distilbert"), reviews())


def distilgpt2(client):
    tokenizer = transformers.AutoTokenizer.from_pretrained(checkpoints.DISTILGPT2)
    prompt = tokenizer.encode("The lighthouse keeper opened the door and")
    calls = {
        key: functools.partial(generate, engine, "distilgpt2", prompt, {})
        for key, engine in engines(client, "distilgpt2").items()
    }
    return compare("distilgpt2, per token", calls, NEW_TOKENS)


def vit(client):
    return forward("vit-base, 1 image", engines(client, "vit"), pictures(1))


def resnet50(client):
    return forward("resnet-50, 1 image", engines(client, "resnet50"), pictures(1))


def whisper(client):
    extractor = transformers.AutoFeatureExtractor.from_pretrained(checkpoints.WHISPER)
    rate = extractor.sampling_rate
    rising_tone = np.sin(2 * np.pi * 100 * (np.arange(10 * rate) / rate) ** 2)
    feeds = {"features": extractor(rising_tone, sampling_rate=rate).input_features}
    encoders = engines(client, "whisper-encoder")
    yield from forward("whisper-tiny, encoding 30 s", encoders, feeds)
    start = ["<|startoftranscript|>", "<|en|>", "<|transcribe|>", "<|notimestamps|>"]
    tokenizer = transformers.AutoTokenizer.from_pretrained(checkpoints.WHISPER)
    prompt = tokenizer.convert_tokens_to_ids(start)
    calls = {
        key: functools.partial(
            generate, engine, "whisper-decoder", prompt, encoders[key].keep(feeds)
        )
        for key, engine in engines(client, "whisper-decoder").items()
    }
    yield from compare("whisper-tiny, per token", calls, NEW_TOKENS)


def timed_steps(step):
    """The losses, and the least time of a step."""
    losses, times = [], []
    for _ in range(STEPS):
        start = time.perf_counter()
        losses.append(step())
        times.append(time.perf_counter() - start)
    return np.array(losses), min(times)


def fine_tune(client, name, feeds, target):
    checkpoint, rate = CHECKPOINTS[name], 1e-5
    module = checkpoint.module()
    optimizer = torch.optim.AdamW(module.parameters(), rate, fused=True)

    def torch_step():
        logits = module(*checkpoint.arguments(feeds))
        loss = torch.nn.functional.cross_entropy(logits, torch.tensor(target))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    expected, theirs = timed_steps(torch_step)
    for exporter in EXPORTERS:
        model = client.load(checkpoint.onnx(exporter, for_training=True), name="model")
        trainer = model.trainer("cross_entropy", {"kind": "adamw", "lr": rate}, name="trainer")
        losses, ours = timed_steps(functools.partial(trainer.step, {**feeds, "target": target}))
        cells = [error([losses], [expected]), milliseconds(ours), milliseconds(theirs)]
        course = f"{losses[0]:.3f} to {losses[-1]:.3f}"
        yield [f"{name}, batch of {len(target)}", exporter, course, *cells, f"{theirs / ours:.2f}"]


INFERENCE = {run.__name__: run for run in [distilbert, distilgpt2, vit, resnet50, whisper]}
TRAINING = {
    # The labels are reversed, since the model already knows the right ones.
    "distilbert": lambda client: fine_tune(
        client, "distilbert", reviews(), [1 - label for label in REVIEWS.values()]
    ),
    "resnet50": lambda client: fine_tune(client, "resnet50", pictures(4), [0, 1, 2, 3]),
}


def rows(server, cases, wanted):
    for name, case in cases.items():
        if name in wanted:
            with tensord.connect(server.address) as client:  # whose end frees the models
                yield from case(client)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", help=f"among {', '.join(INFERENCE)} (default: all)")
    wanted = set(parser.parse_args().models or INFERENCE)
    if wanted - set(INFERENCE):
        parser.error(f"the models are {', '.join(INFERENCE)}")
    torch.set_num_threads(CORES)
    transformers.logging.disable_progress_bar()
    print(f"{CORES} cores; ONNX Runtime {onnxruntime.__version__}; PyTorch {torch.__version__}\n")
    with tcp_server() as server:
        header = ["Inference, ms", "Exporter", "Error", "tensord", "ONNX Runtime", "PyTorch"]
        table([*header, "Ratio to ONNX Runtime"], rows(server, INFERENCE, wanted))
        if wanted & set(TRAINING):
            header = ["AdamW step, ms", "Exporter", f"Loss over {STEPS} steps", "Error", "tensord"]
            table([*header, "PyTorch", "Ratio"], rows(server, TRAINING, wanted))


if __name__ == "__main__":
    main()
