"""A chat in the terminal, whose answers stream from the server. Ctrl-C stops one, and Ctrl-D ends.

It needs `pip install 'tensord[torch]' transformers`. The first run downloads SmolLM2-135M-Instruct,
which is 270 MB, and exports it to ONNX in ~/.cache/tensord.
"""

import argparse
import os
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import transformers

import tensord

REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "tensord" / "decoders"


def exported(repository: str) -> Path:
    path = CACHE / repository.replace("/", "--") / "model.onnx"
    if not path.exists():
        print(f"Exporting {repository} to {path}", file=sys.stderr)
        model = transformers.AutoModelForCausalLM.from_pretrained(repository, dtype="float32")
        tensord.export_decoder(model, path)
    return path


def questions() -> Iterator[str]:
    while True:
        try:
            if line := input("> " if sys.stdin.isatty() else "").strip():
                yield line
        except (EOFError, KeyboardInterrupt):
            return


def forget_what_does_not_fit(messages: list[dict[str, str]], tokenizer: Any, room: int) -> None:
    """Drops the oldest questions and their answers."""
    while len(messages) > 1:
        prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
        if len(prompt) <= room:
            return
        del messages[:2]


def stream(answer: tensord.Generation[str], asked: float) -> None:
    """Prints the answer as it comes, and then its speed."""
    first, tokens_by_then = None, 0
    try:
        for piece in answer:
            if first is None:
                first, tokens_by_then = time.perf_counter(), len(answer.tokens)
            print(piece, end="", flush=True)
    except KeyboardInterrupt:
        answer.stop()
    now = time.perf_counter()
    figures = (
        f"{len(answer.tokens)} tokens, the first after {((first or now) - asked) * 1e3:.0f} ms"
    )
    if first is not None and len(answer.tokens) > tokens_by_then:
        figures += f", then {(len(answer.tokens) - tokens_by_then) / (now - first):.0f} tokens/s"
    print(f"\n[{figures}]\n")


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--model", default=REPOSITORY, help="a repository of the hub, or a decoder's .onnx file")
    add("--tokenizer", help="a repository or a folder (default: the model's)")
    add("--quantize", choices=["int8", "int4", "none"], help="(default: int8; none for a file)")
    add("--max-tokens", type=int, default=400, help="of each answer")
    add("--temperature", type=float, default=0.2)
    add("--seed", type=int)
    add("--server", help="HOST:PORT or unix:PATH (default: start a private one)")
    return parser.parse_args()


def main() -> None:
    options = parse_options()
    is_file = options.model.endswith(".onnx")
    path = Path(options.model) if is_file else exported(options.model)
    source = options.tokenizer or (path.parent if is_file else options.model)
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    weights = options.quantize or ("none" if is_file else "int8")

    with tensord.connect(options.server) if options.server else tensord.local() as client:
        model = client.load(path)
        if weights != "none":
            model = model.quantize(weights, name=model.name)  # in place of the float32 one
        # This also compiles the decoder, which the first answer would otherwise wait for.
        positions = model.explain(generate=True).get("positions", tokenizer.model_max_length)

        messages = []
        for question in questions():
            messages.append({"role": "user", "content": question})
            forget_what_does_not_fit(messages, tokenizer, positions - options.max_tokens)
            asked = time.perf_counter()
            # The whole chat goes each time. The server has the earlier turns in its prefix cache.
            answer = model.generate(
                messages,
                options.max_tokens,
                tokenizer=tokenizer,
                temperature=options.temperature,
                top_p=0.9,
                seed=options.seed,
            )
            stream(answer, asked)
            messages.append({"role": "assistant", "content": answer.text})


if __name__ == "__main__":
    main()
