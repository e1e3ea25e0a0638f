"""Fine-tunes the pretrained MiniLM to tell praise from complaint.

The encoder has no classifying head, so the first two features of its first token are trained to be
the scores of the two classes: the target ignores every other token.
"""

import argparse

import minilm
import numpy as np

import tensord

CLASSES = {
    "complaint": ["dreadful", "terrible", "a letdown", "worse than I feared", "broken", "awful"],
    "praise": ["wonderful", "excellent", "a delight", "better than I hoped", "flawless", "superb"],
}
TOPICS = ["The soup", "This phone", "Our hotel room", "The concert"]
HELD_OUT = ["The film was brilliant.", "My flight was a disaster."]
OUTPUT = "last_hidden_state"
IGNORED = -100


def training_data() -> dict[str, np.ndarray]:
    labelled = [
        (f"{topic} was {verdict}.", label)
        for label, verdicts in enumerate(CLASSES.values())
        for verdict in verdicts
        for topic in TOPICS
    ]
    data = minilm.tokenize([sentence for sentence, _ in labelled])
    data["target"] = np.full_like(data["input_ids"], IGNORED)
    data["target"][:, 0] = [label for _, label in labelled]
    return data


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--server", help="HOST:PORT or unix:PATH (default: start a private one)")
    options = parser.parse_args()

    with tensord.connect(options.server) if options.server else tensord.local() as client:
        loss = {"kind": "cross_entropy", "output": OUTPUT, "axis": -1}
        optimizer = {"kind": "adamw", "lr": 1e-4}
        trainer = client.load(minilm.model_path()).trainer(loss, optimizer, clip_norm=1.0)
        losses = trainer.fit(training_data(), epochs=options.epochs, batch_size=12)
        scores = trainer(**minilm.tokenize(HELD_OUT))[OUTPUT][:, 0, : len(CLASSES)]
    print(f"loss: {losses[0]:.3f} at first, {losses[-1]:.3f} after {len(losses)} steps")
    for sentence, label in zip(HELD_OUT, scores.argmax(axis=1), strict=True):
        print(f"{list(CLASSES)[label]:10} {sentence}")


if __name__ == "__main__":
    main()
