"""Which tokens a generation chooses, and where it ends, against ONNX Runtime's logits."""

import numpy as np
import pytest

from tests.e2e.generation.calls import (
    ALL,
    ENCODER_WIDTH,
    assert_greedy,
    assert_likeliest,
    assert_own_logprobs,
    chosen,
    encoding,
    generate,
    job,
    load,
    log_softmax,
    logits_before,
    prompt,
    read,
    together,
)
from tests.support.tiny_decoder import VOCABULARY, reference_greedy

PROMPT = prompt(7)
BOTH_WAYS = pytest.mark.parametrize("optimize", [True, False], ids=["batched", "general"])


@pytest.fixture
def model(client):
    return load(client)


def test_the_tiny_decoder_neither_repeats_itself_nor_forgets(client, model):
    tokens = prompt(100)
    first = generate(client, tokens, 400)["tokens"]
    second = generate(client, [(token + 1) % VOCABULARY for token in tokens[:8]] + tokens[8:], 400)
    assert len(set(first[-100:])) >= 10
    assert first != second["tokens"]


@BOTH_WAYS
@pytest.mark.parametrize(
    "options",
    [{}, {"key_heads": 4}, {"key_heads": 1}, {"positions": None}, {"encoder_width": ENCODER_WIDTH}],
    ids=str,
)
def test_by_default_each_token_is_the_likeliest(client, options, optimize):
    model = load(client, optimize, **options)
    feeds = encoding(21) if "encoder_width" in options else {}
    result = generate(client, PROMPT, 30, feeds=feeds)
    assert (len(result["tokens"]), result["finished"]) == (30, "length")
    assert_greedy(model, PROMPT, result, feeds)


def kept_probabilities(logits, temperature, top_k=VOCABULARY, top_p=1.0):
    """For each row, the probability of drawing the likeliest token, the second, and so on."""
    ranked = -np.sort(-logits / temperature, axis=1)
    ranked[:, top_k:] = -np.inf
    probabilities = np.exp(log_softmax(ranked))
    probabilities[probabilities.cumsum(axis=1) - probabilities >= top_p] = 0
    return probabilities / probabilities.sum(axis=1, keepdims=True)


def assert_frequency(happened, probabilities):
    """The number of events is within five standard deviations of what is expected."""
    deviation = np.sqrt(np.sum(probabilities * (1 - probabilities)))
    assert abs(happened.sum() - probabilities.sum()) <= 5 * deviation + 2


@pytest.mark.parametrize(
    "settings",
    [
        {"temperature": 1.0},
        {"temperature": 0.5},
        {"temperature": 3.0},
        {"temperature": 2.0, "top_k": 4},
        {"temperature": 1.0, "top_p": 0.6},
        {"temperature": 2.0, "top_p": 0.3},
        {"temperature": 2.0, "top_k": 8, "top_p": 0.7},
    ],
    ids=str,
)
def test_tokens_are_drawn_from_the_kept_set_in_proportion(client, model, settings):
    results = together(client, [job(PROMPT, 100, seed=seed, **settings) for seed in range(20)])
    logits = np.concatenate([logits_before(model, PROMPT, each["tokens"]) for each in results])
    tokens = np.concatenate([each["tokens"] for each in results])
    probabilities = kept_probabilities(logits, **settings)
    ranks = (logits > chosen(logits, tokens)[:, None]).sum(axis=1)
    last_kept = (probabilities > 0).sum(axis=1) - 1

    assert np.sum(ranks > last_kept) <= 1  # Rounding may move the edge of a set, but very seldom.
    assert_frequency(ranks == last_kept, chosen(probabilities, last_kept))
    for first, end in [(0, 1), (1, 2), (2, 4), (4, 8), (8, 32), (32, VOCABULARY)]:
        assert_frequency((first <= ranks) & (ranks < end), probabilities[:, first:end].sum(axis=1))


@pytest.mark.parametrize(
    "settings",
    [
        {"temperature": 5, "top_k": 1},
        {"temperature": 5, "top_p": 1e-9},
        {"temperature": 1e-30},
        {"temperature": 0, "top_k": 5, "top_p": 0.5, "seed": 3},
    ],
    ids=str,
)
def test_settings_that_keep_one_token_are_greedy(client, model, settings):
    assert_greedy(model, PROMPT, generate(client, PROMPT, 40, **settings))


def test_limits_that_keep_every_token_change_nothing(client, model):
    plain = generate(client, PROMPT, 40, temperature=2, seed=1)
    for limit in [{"top_k": 0}, {"top_k": VOCABULARY}, {"top_k": 2**62}, {"top_p": 1}]:
        assert generate(client, PROMPT, 40, temperature=2, seed=1, **limit) == plain


@pytest.mark.parametrize("penalty", [0.7, 1.3, 50])
@pytest.mark.parametrize("length", [7, 600], ids=["few seen", "all seen"])
def test_the_penalty_scales_the_logit_of_each_token_seen_once(client, model, penalty, length):
    """Suppressing most tokens leaves steps where the best logit is negative."""
    tokens, suppress = prompt(length), list(range(6, VOCABULARY))
    for options in [{}, {"suppress": suppress}]:
        new = generate(client, tokens, 60, repetition_penalty=penalty, **options)["tokens"]
        scores = logits_before(model, tokens, new)
        for step, row in enumerate(scores):
            seen = np.unique(tokens + new[:step])
            row[seen] = np.where(row[seen] < 0, row[seen] * penalty, row[seen] / penalty)
        scores[:, options.get("suppress", [])] = -np.inf
        assert_likeliest(scores, new)


def test_suppressed_tokens_give_way_to_the_next_likeliest(client, model):
    suppress = reference_greedy(model, PROMPT, 10)
    new = generate(client, PROMPT, 60, suppress=suppress)["tokens"]
    scores = logits_before(model, PROMPT, new)
    scores[:, suppress] = -np.inf
    assert_likeliest(scores, new)


def test_top_k_counts_only_the_tokens_that_are_not_suppressed(client, model):
    allowed = {3, 40, 95}
    suppress = sorted(set(range(VOCABULARY)) - allowed)
    result = generate(client, PROMPT, 100, suppress=suppress, temperature=9, top_k=3, seed=0)
    assert set(result["tokens"]) == allowed


def test_suppress_first_holds_only_for_the_first_token(client, model):
    new = generate(client, PROMPT, 20, suppress_first=list(range(1, VOCABULARY)))["tokens"]
    assert reference_greedy(model, PROMPT, 1) != [0]
    assert new[0] == 0
    assert_likeliest(logits_before(model, PROMPT, new)[1:], new[1:])


def test_a_seed_fixes_the_tokens_in_any_session(server, client, model):
    seeds = [0, 1, -1, 2**32, 2**63 - 1, -(2**63)]
    jobs = [job(PROMPT, 20, temperature=1.5, seed=seed) for seed in seeds]
    results = together(client, jobs)
    other = server.connect()
    load(other)
    assert together(other, jobs[::-1]) == results[::-1]
    assert len({tuple(each["tokens"]) for each in results}) == len(seeds)


def test_without_a_seed_each_generation_differs(server):
    results = []
    for client in (server.connect(), server.connect()):
        load(client)
        results += together(client, [job(PROMPT, 30, temperature=3)] * 3)
    assert len({tuple(each["tokens"]) for each in results}) == 6


def test_logprobs_are_the_models_own_whatever_the_settings(client, model):
    settings = {"temperature": 3, "top_k": 20, "top_p": 0.9, "repetition_penalty": 1.5}
    result = generate(client, PROMPT, 60, suppress=list(range(30)), seed=0, **settings)
    assert_own_logprobs(logits_before(model, PROMPT, result["tokens"]), result)


def test_logprobs_come_only_when_asked_for(client, model):
    started = client.call("generate.start", graph="m", tokens=PROMPT, max_tokens=3)
    expected = {"tokens": reference_greedy(model, PROMPT, 3), "finished": "length"}
    assert read(client, started["generation"], ALL) == expected


def test_the_first_stop_token_ends_it_and_is_returned(client, model):
    greedy = reference_greedy(model, PROMPT, 20)
    for stop in [greedy[:1], [greedy[19], greedy[9]]]:
        end = min(map(greedy.index, stop)) + 1
        for max_tokens in (20, end):
            result = generate(client, PROMPT, max_tokens, stop=stop)
            assert (result["tokens"], result["finished"]) == (greedy[:end], "stop")


def test_a_stop_token_in_the_prompt_does_not_end_it(client, model):
    greedy = reference_greedy(model, PROMPT, 5)
    stop = sorted(set(PROMPT) - set(greedy))
    assert PROMPT[-1] in stop
    result = generate(client, PROMPT, 5, stop=stop)
    assert (result["tokens"], result["finished"]) == (greedy, "length")


@pytest.mark.parametrize("count", [1, 2, 64, 65, 200])
def test_it_gives_exactly_max_tokens(client, model, count):
    result = generate(client, [5], count)
    assert (len(result["tokens"]), result["finished"]) == (count, "length")
    assert_greedy(model, [5], result)


@BOTH_WAYS
@pytest.mark.parametrize("length", [30, 39, 40])
def test_it_ends_with_the_token_that_the_last_position_gives(client, length, optimize):
    model = load(client, optimize, positions=40)
    result = generate(client, prompt(length), 2**63 - 1)
    assert (len(result["tokens"]), result["finished"]) == (41 - length, "length")
    assert_greedy(model, prompt(length), result)
