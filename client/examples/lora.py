"""Adds LoRA adapters to MiniLM with one rewrite, and trains only those.

The task: make the first token's embedding say whether a sentence is about food or about travel.
"""

import argparse

import minilm
import numpy as np

import tensord

WIDTH, RANK = 384, 8

FOOD = ["Simmer the sauce gently.", "This soup needs more salt.", "Bake until golden brown."]
TRAVEL = ["The flight boards at noon.", "We missed the last ferry.", "Pack light for the hike."]

# Every product with a square weight: the four projections of each attention block.
PROJECTION = {
    "nodes": [
        {"id": "x", "kind": "value", "role": "input"},
        {"id": "w", "kind": "value", "role": "input", "shape": [WIDTH, WIDTH]},
        {"id": "product", "kind": "op", "op": ["MatMul"]},
        {"id": "y", "kind": "value", "role": "output"},
    ],
    "edges": [["x", "product", 0], ["w", "product", 1], ["product", "y"]],
}

ADAPTED = [
    {"op": "MatMul", "inputs": ["x", "w"], "outputs": ["frozen"]},
    {"op": "MatMul", "inputs": ["x", "lora_down"], "outputs": ["narrow"]},
    {"op": "MatMul", "inputs": ["narrow", "lora_up"], "outputs": ["change"]},
    {"op": "Add", "inputs": ["frozen", "change"], "outputs": ["y"]},
]


def add_adapters(model: tensord.Model) -> tensord.Model:
    """Each match gets its own copy of both variables. With `lora_up` zero, nothing changes yet."""
    down = np.random.default_rng(0).normal(0, WIDTH**-0.5, (WIDTH, RANK)).astype("float32")
    up = np.zeros((RANK, WIDTH), "float32")
    return model.rewrite(PROJECTION, ADAPTED, variables={"lora_down": down, "lora_up": up})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--server", help="HOST:PORT or unix:PATH (default: start a private one)")
    options = parser.parse_args()

    feeds = minilm.tokenize(FOOD + TRAVEL)
    # Two of the embedding's dimensions serve as the classes. Other tokens have no target.
    feeds["target"] = np.full_like(feeds["input_ids"], -100)
    feeds["target"][:, 0] = [0] * len(FOOD) + [1] * len(TRAVEL)
    loss = {"kind": "cross_entropy", "output": "last_hidden_state", "axis": -1}

    with tensord.connect(options.server) if options.server else tensord.local() as client:
        model = add_adapters(client.load(minilm.model_path()))
        adapters = [name for name in model.variables() if name.startswith("lora_")]
        trainer = model.trainer(loss, {"kind": "adam", "lr": 2e-3}, params=adapters)
        print(f"training {len(adapters)} adapters of {len(model.variables())} variables")
        for step in range(1, options.steps + 1):
            print(f"step {step}: loss {trainer.step(feeds):.3f}")


if __name__ == "__main__":
    main()
