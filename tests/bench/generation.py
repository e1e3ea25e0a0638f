"""Times generation from SmolLM2-135M, beside onnxruntime-genai in this process.

The int4 and float32 files are those of onnxruntime-genai's builder, and both contenders run them.
In the form "plain", tensord runs its own export in standard ops, and the peer the float32 file.
Each prompt is new, so no prefix is cached, except in the last table. A first run makes the files.
"""

import argparse
import json
import statistics
import subprocess
import sys
import time
from typing import NamedTuple

import huggingface_hub
import numpy as np
import onnxruntime_genai as genai
import transformers

import tensord
from tests.bench.measure import CORES, milliseconds, table, tcp_server
from tests.bench.models import CACHE

REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"
FORMS = ["int4", "float32", "plain"]
NEW_TOKENS, TURNS = 48, 5
RANDOM = np.random.default_rng(0)


class Times(NamedTuple):
    """Seconds until every stream has its first token, and until it has its last."""

    first: float
    last: float


# The name, the streams, the tokens of each prompt, and the tokens a second from the times.
ROWS = [
    ("prompt of 256", 1, 256, lambda times: 256 / times.first),
    ("after 256", 1, 256, lambda times: NEW_TOKENS / (times.last - times.first)),
    ("after 2,048", 1, 2048, lambda times: NEW_TOKENS / (times.last - times.first)),
    ("8 streams", 8, 16, lambda times: 8 * NEW_TOKENS / times.last),
]


def built(precision):
    folder = CACHE / f"onnxruntime-genai-{genai.__version__}" / f"smollm2-{precision}"
    if not (folder / "genai_config.json").exists():
        source = huggingface_hub.snapshot_download(REPOSITORY)
        builder = [sys.executable, "-m", "onnxruntime_genai.models.builder", "-e", "cpu"]
        options = ["-i", source, "-o", folder, "-p", precision, "-c", folder / "scratch"]
        subprocess.run([*builder, *options], check=True, capture_output=True)
    return folder


def exported():
    folder = CACHE / "smollm2-decoder"
    if not folder.exists():
        partial = folder.with_suffix(".partial")
        module = transformers.AutoModelForCausalLM.from_pretrained(REPOSITORY)
        tensord.export_decoder(module, partial / "model.onnx")
        partial.rename(folder)
    return folder


def random_prompts(streams, length):
    return RANDOM.integers(100, 9000, (streams, length), dtype=np.int32)


def on_server(model, prompts):
    start = time.perf_counter()
    generations = [model.generate(prompt, 1 + NEW_TOKENS) for prompt in prompts]
    for generation in generations:
        next(generation)
    first = time.perf_counter()
    for generation in generations:
        generation.wait()
    return Times(first - start, time.perf_counter() - start)


def load_peer(folder):
    config = genai.Config(str(folder))
    options = {"session_options": {"intra_op_num_threads": CORES}}
    config.overlay(json.dumps({"model": {"decoder": options}}))
    return genai.Model(config)


def in_peer(model, prompts):
    length = prompts.shape[1] + NEW_TOKENS + 2
    parameters = genai.GeneratorParams(model)
    parameters.set_search_options(batch_size=len(prompts), min_length=length, max_length=length)
    generator = genai.Generator(model, parameters)
    start = time.perf_counter()
    generator.append_tokens(prompts)
    generator.generate_next_token()
    first = time.perf_counter()
    for _ in range(NEW_TOKENS):
        generator.generate_next_token()
    return Times(first - start, time.perf_counter() - start)


def beside_peer(model, peer, form):
    for name, streams, length, rate in ROWS:
        ours, theirs = [], []
        for _ in range(TURNS):
            for rates, run, runner in [(ours, on_server, model), (theirs, in_peer, peer)]:
                time.sleep(0.25)  # The other's threads stop spinning.
                rates.append(rate(run(runner, random_prompts(streams, length))))
        ours, theirs = statistics.median(ours), statistics.median(theirs)
        yield [f"{form}, {name}", f"{ours:.0f}", f"{theirs:.0f}", f"{ours / theirs:.2f}"]


def second_turn(model, form):
    """The first turn has 1,000 tokens with its answer, and the second adds 20."""
    fresh, cached = [], []
    for _ in range(TURNS):
        prompt, question = random_prompts(1, 980)[0].tolist(), random_prompts(1, 20)[0].tolist()
        answer = model.generate(prompt, 20).wait().tokens
        cached.append(on_server(model, [prompt + answer + question]).first)
        fresh.append(on_server(model, random_prompts(1, 1020)).first)
    fresh, cached = statistics.median(fresh), statistics.median(cached)
    return [form, milliseconds(fresh), milliseconds(cached), f"{fresh / cached:.0f}"]


def all_rows(forms, prefix_rows):
    for form in forms:
        fused = built("int4" if form == "int4" else "fp32")
        with tcp_server() as server, tensord.connect(server.address) as client:
            model = client.load((exported() if form == "plain" else fused) / "model.onnx")
            yield from beside_peer(model, load_peer(fused), form)
            prefix_rows.append(second_turn(model, form))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("forms", nargs="*", help=f"any of {', '.join(FORMS)}")
    forms = parser.parse_args().forms or FORMS
    if not set(forms) <= set(FORMS):
        parser.error(f"the forms are {', '.join(FORMS)}")
    print(f"{CORES} cores; onnxruntime-genai {genai.__version__}\n")
    prefix_rows = []
    table(["Tokens/s", "tensord", "onnxruntime-genai", "Ratio"], all_rows(forms, prefix_rows))
    table(["ms to the first token", "Not cached", "Cached", "Ratio"], prefix_rows)


if __name__ == "__main__":
    main()
