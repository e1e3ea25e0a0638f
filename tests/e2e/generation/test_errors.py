"""What is refused, and that a generation that fails takes no other with it."""

import contextlib
import math

import numpy as np
import onnx
import pytest

import tensord
from tests.e2e.generation.calls import (
    ALL,
    ENCODER_WIDTH,
    assert_greedy,
    await_counts,
    encoding,
    finish,
    generate,
    job,
    load,
    one_by_one,
    prompt,
    read,
    start,
    start_all,
    together,
)
from tests.support.graphs import linear
from tests.support.tiny_decoder import VOCABULARY, tiny_decoder

pytestmark = pytest.mark.cpu_only

PROMPT = prompt(7)
BOTH_WAYS = pytest.mark.parametrize("optimize", [True, False], ids=["batched", "general"])
OUTSIDE = [-1, VOCABULARY, 2**32, 2**63 - 1]
BAD_VALUES = {
    "tokens": [[], *([1, token] for token in OUTSIDE)],
    "max_tokens": [0, -1, -(2**63)],
    "stop": [[token] for token in OUTSIDE],
    "suppress": [[token] for token in OUTSIDE],
    "suppress_first": [[token] for token in OUTSIDE],
    "temperature": [-0.1, math.inf, math.nan, 1e300],
    "top_k": [-1],
    "top_p": [0, -0.5, 1.01, math.nan],
    "repetition_penalty": [0, -1, math.inf, math.nan, 1e-300],
    "beams": [2],
}
BAD_TYPES = {
    "graph": [1],
    "tokens": ["text", [1.5], [[1]], 1],
    "max_tokens": [1.5, "1"],
    "stop": [1, ["."]],
    "suppress": [1],
    "suppress_first": [1],
    "temperature": ["hot"],
    "top_k": [0.5],
    "top_p": [[0.5]],
    "repetition_penalty": ["none"],
    "seed": [0.5],
    "logprobs": [5],
    "feeds": [[1]],
}


@pytest.mark.parametrize(
    ("error", "table"), [(tensord.InvalidArgument, BAD_VALUES), (tensord.InvalidType, BAD_TYPES)]
)
def test_the_start_refuses_a_bad_argument_by_name(client, error, table):
    model = load(client)
    for name, values in table.items():
        for value in values:
            with pytest.raises(error, match=name):
                client.call("generate.start", **job(PROMPT, 3) | {name: value})
    await_counts(client, running=0, waiting=0)
    assert_greedy(model, PROMPT, generate(client, PROMPT, 3))


@pytest.mark.parametrize("name", ["graph", "tokens", "max_tokens"])
def test_the_start_names_a_missing_argument(client, name):
    load(client)
    with pytest.raises(tensord.InvalidArgument, match=name):
        client.call("generate.start", **job(PROMPT, 3) | {name: None})


def test_a_token_outside_the_vocabulary_is_pointed_out(client):
    load(client)
    with pytest.raises(tensord.InvalidArgument, match=r"tokens\[2\] is 100, .*vocabulary of 96"):
        start(client, [0, VOCABULARY - 1, 100], 3)


def test_unknown_graphs_and_generations_are_not_found(client):
    with pytest.raises(tensord.NotFound, match='"m"'):
        start(client, PROMPT, 3)
    load(client)
    generation = start(client, PROMPT, 3)
    for method in ("generate.read", "generate.stop"):
        for unknown in (-1, generation + 1, 2**63 - 1):
            with pytest.raises(tensord.NotFound):
                client.call(method, generation=unknown)


def test_a_bad_read_leaves_the_generation_as_it_was(client):
    model = load(client)
    generation = start(client, PROMPT, 3)
    with pytest.raises(tensord.InvalidArgument, match="at_least"):
        read(client, generation, -1)
    with pytest.raises(tensord.InvalidType, match="ordered"):
        read(client, generation, ordered="no")
    result = read(client, generation, 2**63 - 1)
    assert len(result["tokens"]) == 3
    assert_greedy(model, PROMPT, result)


@BOTH_WAYS
@pytest.mark.parametrize("length", [41, 500])
def test_a_prompt_past_the_positions_is_refused(client, optimize, length):
    model = load(client, optimize, positions=40)
    with pytest.raises(tensord.InvalidArgument, match="positions"):
        generate(client, prompt(length), 3)
    assert_greedy(model, prompt(40), generate(client, prompt(40), 1))


def states(*shape, dtype="float32"):
    return {"encoder_hidden_states": np.ones(shape, dtype)}


BAD_FEEDS = {
    "missing": ({}, tensord.InvalidArgument, "encoder_hidden_states"),
    "unknown": (encoding(3) | {"x": np.ones(1)}, tensord.InvalidArgument, "'x'"),
    "no input": (encoding(3) | {"logits": np.ones(1)}, tensord.InvalidArgument, "'logits'"),
    "the engine's": (
        encoding(3) | {"position_ids": np.int64([[0]])},
        tensord.InvalidArgument,
        "position_ids",
    ),
    "no such variable": ({"encoder_hidden_states": "states"}, tensord.NotFound, "states"),
    "dtype": (states(1, 3, ENCODER_WIDTH, dtype="int64"), tensord.InvalidType, "encoder_hidden"),
    "rank": (states(3, ENCODER_WIDTH), tensord.InvalidArgument, "encoder_hidden_states"),
    "width": (states(1, 3, 5), tensord.InvalidArgument, "encoder_hidden_states"),
    "two sequences": (states(2, 3, ENCODER_WIDTH), tensord.InvalidArgument, "encoder_hidden"),
}


@pytest.mark.parametrize(("feeds", "error", "words"), BAD_FEEDS.values(), ids=BAD_FEEDS)
def test_bad_feeds_are_refused_in_the_first_generation_and_in_later_ones(
    client, feeds, error, words
):
    model = load(client, encoder_width=ENCODER_WIDTH)
    for _ in range(2):
        with pytest.raises(error, match=words):
            generate(client, PROMPT, 3, feeds=feeds)
        assert_greedy(model, PROMPT, generate(client, PROMPT, 3, feeds=encoding(5)), encoding(5))


@pytest.mark.parametrize("shape", [(1, 0, ENCODER_WIDTH), (2, 3, ENCODER_WIDTH)], ids=str)
def test_odd_feeds_in_the_first_generation_do_not_change_later_ones(server, shape):
    client, fresh = server.connect(), server.connect()
    load(client, encoder_width=ENCODER_WIDTH)
    load(fresh, encoder_width=ENCODER_WIDTH)
    with contextlib.suppress(tensord.InvalidArgument):
        generate(client, PROMPT, 3, feeds=states(*shape))
    later = job(PROMPT, 20, feeds=encoding(5))
    assert generate(client, **later) == generate(fresh, **later)


def renamed(old, new):
    """The tiny decoder, with `new` for `old` in all its names."""
    model = onnx.load_from_string(tiny_decoder())
    for port in [*model.graph.input, *model.graph.output]:
        port.name = port.name.replace(old, new)
    for node in model.graph.node:
        for names in (node.input, node.output):
            names[:] = [name.replace(old, new) for name in names]
    return model.SerializeToString()


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("input_ids", "words"),
        ("logits", "scores"),
        ("past_key_values", "memory"),
        ("present.1.value", "last"),
    ],
)
def test_a_graph_that_is_no_decoder_is_refused_with_what_it_lacks(client, old, new):
    client.call("graph.load", name="m", onnx=renamed(old, new))
    with pytest.raises(tensord.InvalidArgument, match=f"not a decoder.*{old}"):
        start(client, PROMPT, 3)
    with pytest.raises(tensord.InvalidArgument, match=f"not a decoder.*{old}"):
        client.call("graph.explain", graph="m", generate=True)


def test_a_plain_graph_is_no_decoder(client):
    client.call("graph.load", name="m", graph=linear([[1]]))
    with pytest.raises(tensord.InvalidArgument, match="not a decoder"):
        start(client, PROMPT, 3)


@pytest.mark.parametrize("temperature", [0, 1])
@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_one_logit_that_is_not_finite_is_an_error(client, bad, temperature):
    load(client)
    head = client.call("var.get", scope="m", name="head.weight")["value"].copy()
    head[0, -2:] = bad, -bad
    client.call("var.put", scope="m", name="head.weight", value=head)
    generation = start(client, PROMPT, 3, temperature=temperature)
    with pytest.raises(tensord.InvalidArgument, match="NaN or infinite"):
        read(client, generation)
    with pytest.raises(tensord.NotFound):
        read(client, generation)


@pytest.mark.parametrize("name", ["suppress", "suppress_first"])
def test_suppressing_every_token_is_an_error(client, name):
    load(client)
    with pytest.raises(tensord.InvalidArgument, match="suppress"):
        generate(client, PROMPT, 3, **{name: list(range(VOCABULARY))})


def with_nan_for_the_last_token(embedding):
    return np.concatenate([embedding[:-1], np.full_like(embedding[-1:], np.nan)])


def without_the_last_token(embedding):
    return embedding[:-1]


@BOTH_WAYS
@pytest.mark.parametrize(
    ("spoil", "words"), [(with_nan_for_the_last_token, "NaN"), (without_the_last_token, "Gather")]
)
def test_sequences_that_fail_leave_the_rest_of_their_batch_alone(client, spoil, words, optimize):
    """One way spoils a sequence's logits and its cache. The other fails the whole step."""
    load(client, optimize)
    embedding = client.call("var.get", scope="m", name="embedding.weight")["value"]
    client.call("var.put", scope="m", name="embedding.weight", value=spoil(embedding))
    fatal = VOCABULARY - 1
    prompts = [[token % fatal for token in prompt(length)] for length in (3, 20, 70, 250)]
    good = [job(tokens, 30, suppress=[fatal]) for tokens in prompts]
    in_the_prompt = [job([*tokens[:-2], fatal, 0], 30) for tokens in prompts]
    generating_it = job(prompts[1], 30, suppress_first=list(range(fatal)))

    mixed = [each for pair in zip(in_the_prompt, good) for each in pair]
    *generations, last = start_all(client, [*mixed, generating_it])
    for generation in generations[::2]:
        with pytest.raises(tensord.InvalidArgument, match=words):
            read(client, generation)
    assert read(client, last, ALL)["tokens"] == [fatal]
    with pytest.raises(tensord.InvalidArgument, match=words):
        read(client, last)
    results = [finish(client, generation) for generation in generations[1::2]]

    # These use the memory that the failed ones have filled with NaN.
    client.call("var.put", scope="m", name="embedding.weight", value=embedding)
    assert results == one_by_one(client, good)


def test_a_sequence_that_reaches_the_last_position_leaves_the_rest_alone(client):
    load(client, positions=40)
    jobs = [job(prompt(length), 100) for length in (1, 20, 38, 40)]
    results = together(client, jobs)
    assert [len(each["tokens"]) for each in results] == [40, 21, 3, 1]
    assert results == one_by_one(client, jobs)
