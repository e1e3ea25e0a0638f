"""Ranks sentences by how close they are in meaning to a query."""

import argparse

import minilm

import tensord

SENTENCES = [
    "The train to the airport leaves every twenty minutes.",
    "Knead the dough, then let it rise for an hour.",
    "Interest rates went up again this spring.",
    "Our cat sleeps on the radiator all winter.",
    "The compiler warns about an unused variable.",
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("query", nargs="?", default="How do I bake bread?")
    parser.add_argument("sentences", nargs="*", default=SENTENCES)
    parser.add_argument("--server", help="HOST:PORT or unix:PATH (default: start a private one)")
    options = parser.parse_args()

    with tensord.connect(options.server) if options.server else tensord.local() as client:
        encoder = client.load(minilm.model_path())
        graph = tensord.Graph()
        query = minilm.embed(graph, encoder, "query.")
        graph.output(scores=minilm.embed(graph, encoder) @ query[0])
        feeds = minilm.tokenize(options.sentences) | minilm.tokenize([options.query], "query.")
        scores = client.load(graph)(feeds)["scores"]
    print(options.query)
    for score, sentence in sorted(zip(scores, options.sentences, strict=True), reverse=True):
        print(f"{score:6.3f}  {sentence}")


if __name__ == "__main__":
    main()
