"""Fine-tunes MiniLM with a new head to tell praise from complaint, and takes it to ONNX Runtime.

It needs `pip install huggingface_hub tokenizers onnxruntime`, and writes classifier.onnx.
"""

import minilm
import onnxruntime

import tensord

CLASSES = {
    "complaint": ["dreadful", "terrible", "a letdown", "worse than I feared", "broken", "awful"],
    "praise": ["wonderful", "excellent", "a delight", "better than I hoped", "flawless", "superb"],
}
TOPICS = ["The soup", "This phone", "Our hotel room", "The concert"]
HELD_OUT = ["The film was brilliant.", "My flight was a disaster.", "I loved it!", "What a mess."]


def main() -> None:
    labels = {
        f"{topic} was {verdict}.": label
        for label, verdicts in enumerate(CLASSES.values())
        for verdict in verdicts
        for topic in TOPICS
    }
    data = {**minilm.tokenize(list(labels)), "target": list(labels.values())}

    with tensord.local() as client:
        encoder = client.load(minilm.model_path())
        graph = tensord.Graph()
        first_token = graph.call(encoder, name="encoder")["last_hidden_state"][:, 0]
        graph.output(logits=graph.linear("head", first_token, minilm.WIDTH, len(CLASSES), seed=0))

        trainer = client.load(graph).trainer("cross_entropy", {"kind": "adamw", "lr": 1e-4})
        losses = trainer.fit(data, epochs=5, batch_size=12)
        trainer.export("classifier.onnx")
    print(f"loss: {losses[0]:.3f} at first, {losses[-1]:.3f} after {len(losses)} steps")

    session = onnxruntime.InferenceSession("classifier.onnx")
    (logits,) = session.run(["logits"], minilm.tokenize(HELD_OUT))
    for sentence, label in zip(HELD_OUT, logits.argmax(axis=1), strict=True):
        print(f"{list(CLASSES)[label]:10} {sentence}")


if __name__ == "__main__":
    main()
