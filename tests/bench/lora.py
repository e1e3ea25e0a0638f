"""Times a step of LoRA on SmolLM2-135M, beside peft in this process, and measures its memory.

Both train adapters of rank 8 on every layer with AdamW. peft always trains the float32 module.
The files are those of the benchmark `generation`, and a first run makes them.
"""

import argparse
import functools
import time

import numpy as np
import peft
import torch
import transformers

import tensord
from tests.bench import generation
from tests.bench.measure import CORES, milliseconds, race, table, tcp_server

RANK, RATE = 8, 1e-3
TEXT = "The lighthouse keeper climbed the stairs every evening, and wrote down each ship he saw. "
LONG = 2048


def tokens(count):
    tokenizer = transformers.AutoTokenizer.from_pretrained(generation.REPOSITORY)
    return np.int64([tokenizer.encode(TEXT * (count // 8))[:count]])


def peer_step(ids):
    module = transformers.AutoModelForCausalLM.from_pretrained(
        generation.REPOSITORY, dtype=torch.float32
    )
    config = peft.LoraConfig(r=RANK, lora_alpha=RANK, target_modules="all-linear")
    module, ids = peft.get_peft_model(module.eval(), config), torch.tensor(ids)
    optimizer = torch.optim.AdamW(
        [p for p in module.parameters() if p.requires_grad], RATE, fused=True
    )

    def step():
        loss = module(input_ids=ids, labels=ids, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    return step


def trainer_of(client, form):
    folder = generation.built("int4") if form == "int4" else generation.exported()
    adapted = client.load(folder / "model.onnx").adapt(RANK, seed=0)
    return adapted.trainer("next_token", {"kind": "adamw", "lr": RATE})


def speed_rows(server):
    for length in (128, 512):
        ids = tokens(length)
        theirs = peer_step(ids)
        first_loss = theirs()
        for form in ("float32", "int4"):
            with tensord.connect(server.address) as client:
                trainer = trainer_of(client, form)
                own_loss = trainer.step({"input_ids": ids})
                if form == "float32" and abs(own_loss - first_loss) > 1e-3:
                    raise SystemExit(f"the first loss is {own_loss}, and peft's is {first_loss}")
                ours = functools.partial(trainer.step, {"input_ids": ids})
                times = race({"tensord": ours, "peft": theirs})
            cells = map(milliseconds, times.values())
            yield [f"{form}, {length} tokens", *cells, f"{times['peft'] / times['tensord']:.2f}"]


def memory_rows():
    feeds = {"input_ids": tokens(LONG)}
    for quota in ("8G", "1500M", "1200M"):
        with (
            tcp_server("--session-memory", quota) as server,
            tensord.connect(server.address) as client,
        ):
            trainer = trainer_of(client, "float32")
            trainer.step(feeds)
            start = time.perf_counter()
            loss = trainer.step(feeds)
            seconds = time.perf_counter() - start
            temporaries = trainer.explain({"input_ids": [1, LONG]})["arena_bytes"]
        yield [quota, f"{temporaries / 1e6:,.0f}", f"{seconds:.1f}", repr(loss)]


def main():
    argparse.ArgumentParser(description=__doc__).parse_args()
    torch.set_num_threads(CORES)
    transformers.logging.disable_progress_bar()
    print(f"{CORES} cores; PyTorch {torch.__version__}; peft {peft.__version__}\n")
    with tcp_server() as server:
        table(["LoRA step, ms", "tensord", "peft", "Ratio"], speed_rows(server))
    header = [f"Session's quota, at {LONG:,} tokens", "Temporaries, MB", "Step, s", "Second loss"]
    table(header, memory_rows())


if __name__ == "__main__":
    main()
