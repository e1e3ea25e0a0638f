"""Generation over the bare protocol. The graph is "m" unless a call names another."""

import numpy as np
from numpy.testing import assert_allclose

from tests.support.tiny_decoder import VOCABULARY, reference_logits, tiny_decoder
from tests.support.waiting import eventually

BLOCK = 16  # tokens
ALL = 2**30  # as at_least, it waits for the end
ENDLESS = 2**40  # as max_tokens, for a model without a last position
ENCODER_WIDTH = 24


def prompt(length, seed=0):
    return np.random.default_rng([length, seed]).integers(VOCABULARY, size=length).tolist()


def encoding(frames, seed=0):
    """The feeds of a decoder with cross-attention."""
    states = np.random.default_rng(seed).normal(size=(1, frames, ENCODER_WIDTH))
    return {"encoder_hidden_states": states.astype("float32")}


def load(client, optimize=True, name="m", **options):
    """Loads `tiny_decoder(**options)`, and returns its file."""
    model = tiny_decoder(**options)
    client.call("graph.load", name=name, onnx=model, optimize=optimize)
    return model


def publish(client, optimize=True, name="m", **options):
    model = load(client, optimize, "source", **options)
    client.call("graph.publish", graph="source", name=name)
    client.call("graph.drop", name="source")
    return model


def model_flag(folder, **options):
    """The flag that makes a server serve `tiny_decoder(**options)` as "m"."""
    path = folder / "model.onnx"
    path.write_bytes(tiny_decoder(**options))
    return f"--model=m={path}"


def job(tokens, max_tokens, **options):
    """The arguments of generate.start."""
    return {"graph": "m", "tokens": tokens, "max_tokens": max_tokens, "logprobs": True, **options}


def start(client, tokens, max_tokens, **options):
    return client.call("generate.start", **job(tokens, max_tokens, **options))["generation"]


def start_all(client, jobs):
    """It sends them all before it waits for a reply."""
    replies = [client.submit("generate.start", **each) for each in jobs]
    return [reply.result()["generation"] for reply in replies]


def read(client, generation, at_least=1, **options):
    return client.call("generate.read", generation=generation, at_least=at_least, **options)


def finish(client, generation):
    """All that is left of it, or its error."""
    result = read(client, generation, ALL)
    if "finished" not in result:
        read(client, generation)
        raise AssertionError("a read stopped short of the end, but no error followed")
    return result


def generate(client, tokens, max_tokens, **options):
    return finish(client, start(client, tokens, max_tokens, **options))


def one_by_one(client, jobs):
    return [generate(client, **each) for each in jobs]


def together(client, jobs):
    return [finish(client, generation) for generation in start_all(client, jobs)]


def pairs(*readings):
    """Each token of the readings, with its log-probability."""
    return [pair for each in readings for pair in zip(each["tokens"], each["logprobs"])]


def counts(client):
    return client.call("server.stats")["generation"]


def await_counts(client, **wanted):
    eventually(lambda: wanted.items() <= counts(client).items())


def bytes_without_a_model(client):
    """What the server holds once a published model has come and gone: it remembers the name."""
    publish(client, layers=1, width=16, hidden=16)
    client.call("graph.unpublish", name="m")
    return client.stats()["tensor_bytes"]


def cached_tokens(client, tokens, max_tokens=4, **options):
    """How many of the prompt's tokens a generation takes from the prefix cache, and its result."""
    before = counts(client)["cached_tokens_total"]
    result = generate(client, tokens, max_tokens, **options)
    return counts(client)["cached_tokens_total"] - before, result


def logits_before(model, tokens, new_tokens, feeds=None):
    """ONNX Runtime's logits for the choice of each new token."""
    logits = reference_logits(model, tokens + new_tokens[:-1], feeds)
    return logits[len(tokens) - 1 :].astype("float64")


def log_softmax(logits):
    return logits - np.logaddexp.reduce(logits, axis=-1, keepdims=True)


def chosen(rows, tokens):
    return rows[np.arange(len(tokens)), tokens]


def assert_likeliest(scores, tokens):
    """Rounding may decide between two tokens that almost tie."""
    assert_allclose(chosen(scores, tokens), scores.max(axis=1), rtol=0, atol=1e-3)


def assert_own_logprobs(logits, result):
    expected = chosen(log_softmax(logits), result["tokens"])
    assert_allclose(result["logprobs"], expected, rtol=0, atol=1e-3)


def assert_greedy(model, tokens, result, feeds=None):
    logits = logits_before(model, tokens, result["tokens"], feeds)
    assert_likeliest(logits, result["tokens"])
    assert_own_logprobs(logits, result)
