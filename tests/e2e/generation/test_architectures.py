"""Decoders of several families give the tokens that transformers does."""

import numpy as np
import pytest
import torch
import transformers
from numpy.testing import assert_allclose

import tensord
from tests.e2e.generation.calls import (
    BLOCK,
    cached_tokens,
    chosen,
    generate,
    job,
    one_by_one,
    prompt,
    together,
)
from tests.support.exported_decoders import (
    FRAMES,
    POSITIONS,
    WIDTH,
    causal_decoder,
    expected_logprobs,
    merged_decoder,
    tiny_model,
)

pytestmark = pytest.mark.cpu_only

# Both the prompts and the new tokens pass a window, a block, and a run of 128 keys.
LENGTHS = [(1, 20), (21, 120), (135, 8)]


def load(client, file):
    client.call("graph.load", name="m", onnx=file)


def explain(client, feeds=None):
    shapes = {name: list(value.shape) for name, value in (feeds or {}).items()}
    return client.call("graph.explain", graph="m", generate=True, shapes=shapes)


def assert_as_transformers(model, request, result, tolerance=1e-4):
    expected = expected_logprobs(model, request["tokens"], result["tokens"], request.get("feeds"))
    assert len(result["tokens"]) == request["max_tokens"]
    assert result["tokens"] == expected.argmax(axis=1).tolist()
    assert_allclose(result["logprobs"], chosen(expected, result["tokens"]), 0, tolerance)


def assert_steps_as_transformers(client, file, model, jobs):
    """The file is loaded twice, so that the batch finds no prefix in the cache."""
    load(client, file)
    assert explain(client, jobs[0].get("feeds")).get("runs_alone") is None
    alone = one_by_one(client, jobs)
    for request, result in zip(jobs, alone):
        assert_as_transformers(model, request, result)
    load(client, file)
    assert together(client, jobs) == alone


@pytest.mark.parametrize(
    ("architecture", "export"),
    [
        pytest.param("llama", {}, id="grouped heads"),
        pytest.param("llama", {"dynamo": True}, id="Attention and RotaryEmbedding from dynamo"),
        pytest.param("gpt2", {}, id="a table of positions"),
        pytest.param("bloom", {}, id="ALiBi"),
        pytest.param("mistral", {"keeps_window": True}, id="a present of only the window"),
        pytest.param("gemma2", {}, id="soft caps and alternating windows"),
    ],
)
def test_a_language_model_gives_the_tokens_of_transformers(client, architecture, export):
    jobs = [job(prompt(length), count) for length, count in LENGTHS]
    file = causal_decoder(architecture, **export)
    assert_steps_as_transformers(client, file, tiny_model(architecture), jobs)


def encoded(frames, padding=None, seed=0):
    states = np.random.default_rng([frames, seed]).normal(size=(1, frames, WIDTH))
    feeds = {"encoder_hidden_states": states.astype("float32")}
    if padding is not None:
        feeds["encoder_attention_mask"] = np.int64([np.arange(frames) < frames - padding])
    return feeds


def test_t5_gives_the_tokens_of_transformers_for_padded_texts_of_any_lengths(client):
    texts = [encoded(1, 0), encoded(19, 4), encoded(140, 30)]
    jobs = [job(prompt(n), count, feeds=text) for (n, count), text in zip(LENGTHS, texts)]
    assert_steps_as_transformers(client, merged_decoder("t5"), tiny_model("t5"), jobs)


def test_whisper_gives_the_tokens_of_transformers(client):
    jobs = [job(prompt(n), count, feeds=encoded(FRAMES, seed=n)) for n, count in LENGTHS]
    assert_steps_as_transformers(client, merged_decoder("whisper"), tiny_model("whisper"), jobs)


def test_whisper_shares_a_prompt_only_between_generations_for_the_same_audio(client):
    load(client, merged_decoder("whisper"))
    tokens = prompt(2 * BLOCK + 1)
    audio, other = encoded(FRAMES), encoded(FRAMES)
    other["encoder_hidden_states"][0, -1] *= -1
    first = generate(client, tokens, 4, feeds=audio)

    shared, result = cached_tokens(client, tokens, 4, feeds=other)
    assert shared == 0
    assert result["logprobs"] != first["logprobs"]
    assert_as_transformers(tiny_model("whisper"), job(tokens, 4, feeds=other), result)
    assert cached_tokens(client, tokens, 4, feeds=audio) == (2 * BLOCK, first)


@pytest.mark.parametrize("architecture", ["gpt2", "whisper"])
def test_a_table_of_positions_ends_a_generation_and_refuses_a_longer_prompt(client, architecture):
    is_whisper = architecture == "whisper"
    load(client, (merged_decoder if is_whisper else causal_decoder)(architecture))
    feeds = encoded(FRAMES) if is_whisper else {}
    result = generate(client, prompt(POSITIONS - 3), 10, feeds=feeds)
    assert (len(result["tokens"]), result["finished"]) == (4, "length")
    with pytest.raises(tensord.InvalidArgument, match=f"only {POSITIONS} positions"):
        generate(client, prompt(POSITIONS + 1), 1, feeds=feeds)


def test_a_mixture_of_experts_runs_alone_and_explain_says_why(client):
    load(client, causal_decoder("mixtral"))
    assert "TopK" in explain(client)["runs_alone"]
    request = job(prompt(70), 6)
    assert_as_transformers(tiny_model("mixtral"), request, generate(client, **request))


# ---- The real Whisper ----

TRANSCRIBE_ENGLISH = [50258, 50259, 50359, 50363]


def downloaded(fetch):
    http = pytest.importorskip("httpx2")  # the hub's own, whose proxy errors it passes on
    try:
        return fetch()
    except (OSError, http.TransportError) as error:
        pytest.skip(f"the model hub cannot be reached: {type(error).__name__}")


def whisper_file(name):
    hub = pytest.importorskip("huggingface_hub")
    return downloaded(lambda: hub.hf_hub_download("Xenova/whisper-tiny", f"onnx/{name}.onnx"))


def whisper_jobs(graph, count):
    """Random numbers stand for the encoder's output, which spares the time of encoding audio."""
    for seed in range(count):
        states = np.random.default_rng(seed).normal(size=(1, 1500, 384)).astype("float32")
        yield job(TRANSCRIBE_ENGLISH, 6, graph=graph, feeds={"encoder_hidden_states": states})


def test_the_real_whisper_gives_the_tokens_of_transformers(client):
    maker = transformers.WhisperForConditionalGeneration
    model = downloaded(lambda: maker.from_pretrained("openai/whisper-tiny", dtype=torch.float32))
    (request,) = whisper_jobs(client.load(whisper_file("decoder_model_merged")).name, 1)
    assert_as_transformers(model.eval(), request, generate(client, **request), 1e-3)


def test_the_real_quantized_whisper_gives_its_lone_bits_in_a_batch(client):
    graph = client.load(whisper_file("decoder_model_merged_quantized")).name
    shapes = {"encoder_hidden_states": [1, 1500, 384]}
    assert "steps" in client.call("graph.explain", graph=graph, generate=True, shapes=shapes)
    jobs = list(whisper_jobs(graph, 2))
    alone = one_by_one(client, jobs)
    assert alone[0] != alone[1]
    assert together(client, jobs) == alone
