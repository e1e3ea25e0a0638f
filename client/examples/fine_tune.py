"""Fine-tunes the pretrained MiniLM, as a PyTorch module, to tell praise from complaint.

It needs `pip install 'tensord[torch]' transformers`, and downloads 90 MB the first time.
"""

import argparse
from collections.abc import Sequence
from typing import Any

import torch
import transformers

import tensord

REPOSITORY = "sentence-transformers/all-MiniLM-L6-v2"
CLASSES = {
    "complaint": ["dreadful", "terrible", "a letdown", "worse than I feared", "broken", "awful"],
    "praise": ["wonderful", "excellent", "a delight", "better than I hoped", "flawless", "superb"],
}
TOPICS = ["The soup", "This phone", "Our hotel room", "The concert"]
HELD_OUT = ["The film was brilliant.", "My flight was a disaster."]


def tokenize(sentences: Sequence[str]) -> dict[str, Any]:
    tokenizer = transformers.AutoTokenizer.from_pretrained(REPOSITORY)
    return dict(tokenizer(list(sentences), padding=True, return_tensors="pt"))


def training_data() -> dict[str, Any]:
    labelled = [
        (f"{topic} was {verdict}.", label)
        for label, verdicts in enumerate(CLASSES.values())
        for verdict in verdicts
        for topic in TOPICS
    ]
    sentences, labels = zip(*labelled, strict=True)
    return {**tokenize(sentences), "target": labels}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=12)
    parser.add_argument("--server", help="HOST:PORT or unix:PATH (default: start a private one)")
    options = parser.parse_args()

    torch.manual_seed(0)  # for the new head
    module = transformers.AutoModelForSequenceClassification.from_pretrained(
        REPOSITORY, num_labels=len(CLASSES)
    )
    held_out = tokenize(HELD_OUT)
    with tensord.connect(options.server) if options.server else tensord.local() as client:
        model = client.load(module.train(), held_out)  # in training mode, so that dropout drops
        trainer = model.trainer("cross_entropy", {"kind": "adamw", "lr": 1e-4}, clip_norm=1.0)
        losses = trainer.fit(training_data(), epochs=options.epochs, batch_size=12)
        scores = trainer(held_out)["logits"]
    print(f"loss: {losses[0]:.3f} at first, {losses[-1]:.3f} after {len(losses)} steps")
    for sentence, label in zip(HELD_OUT, scores.argmax(axis=1), strict=True):
        print(f"{list(CLASSES)[label]:10} {sentence}")


if __name__ == "__main__":
    main()
