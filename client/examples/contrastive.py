"""Teaches MiniLM's embeddings a shop's made-up product names, with two towers of tied weights.

In each batch, a query's own page is the right answer and the other pages are the wrong ones.
"""

from typing import Any

import minilm

import tensord

PRODUCTS = {
    "Kestrel": "kettle", "Juniper": "bicycle", "Basalt": "printer", "Comet": "mattress",
    "Marlin": "lawn mower", "Saffron": "backpack", "Tundra": "guitar", "Otter": "camera",
}  # fmt: skip
QUERIES = ["My {} is broken.", "How much is a {}?", "{} manual", "Can I return the {}?"]
PAGES = ["Repairing your {}", "Prices of each {}", "How to use a {}", "Refunds for a {}"]
HELD_OUT = "Which colours does the {} come in?", "Choosing a finish for the {}"


def pairs(query: str, page: str) -> dict[str, Any]:
    queries = minilm.tokenize([query.format(name) for name in PRODUCTS], "query.")
    return queries | minilm.tokenize([page.format(kind) for kind in PRODUCTS.values()], "page.")


def report(when: str, model: tensord.Model) -> None:
    best = model(pairs(*HELD_OUT))["scores"].argmax(axis=1)
    right = sum(page == query for query, page in enumerate(best))
    print(f"{when} training, {right} of {len(best)} new queries find their page")


def main() -> None:
    with tensord.local() as client:
        encoder = client.load(minilm.model_path())
        graph = tensord.Graph()
        scores = minilm.embed(graph, encoder, "query.") @ minilm.embed(graph, encoder, "page.").T
        chances = (20 * scores).log_softmax(axis=1)  # a temperature of 0.05
        loss = -(chances * graph.op("EyeLike", chances)).sum(axis=1).mean()
        graph.output(scores=scores, loss=loss)

        model = client.load(graph)
        report("Before", model)
        trainer = model.trainer("loss", {"kind": "adamw", "lr": 1e-4})
        trainer.fit(list(map(pairs, QUERIES, PAGES)), epochs=3)
        report("After", trainer)


if __name__ == "__main__":
    main()
