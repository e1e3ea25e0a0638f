"""What tensorctl does with a decoder."""

import json
import re
import signal
import subprocess

import numpy as np
import pytest
from numpy.testing import assert_allclose

from tests.support.tiny_decoder import reference_greedy, reference_logits, tiny_decoder

PROMPT = [5, 17, 60]
GREEDY = reference_greedy(tiny_decoder(), PROMPT, 12)


@pytest.fixture
def tensorctl(build, server, tmp_path, monkeypatch):
    """Runs a command line in a folder of decoders, and gives the output, or else the complaint."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "tiny.onnx").write_bytes(tiny_decoder())
    (tmp_path / "hearing.onnx").write_bytes(tiny_decoder(encoder_width=8))

    def run(line, status=0, stdin=""):
        command = [build / "tensorctl", "--server", server.address, *line.split()]
        result = subprocess.run(command, input=stdin, capture_output=True, text=True, timeout=120)
        assert result.returncode == status, result.stderr
        assert "Sanitizer" not in result.stderr
        return result.stderr if status else result.stdout

    return run


def ids(printed):
    return [int(line) for line in printed.splitlines()]


def test_generate_takes_ids_from_an_operand_a_file_or_stdin(tensorctl, tmp_path):
    (tmp_path / "prompt").write_text("[5, 17, 60]\n")
    for prompt in ["5,17,60", "@prompt", "-"]:
        printed = tensorctl(f"generate tiny.onnx {prompt} --max-tokens 12", stdin="5\n17\n60\n")
        assert ids(printed) == GREEDY


def test_generate_stops_at_a_token_and_prints_logprobs(tensorctl):
    printed = tensorctl(f"generate tiny.onnx 5,17,60 --stop {GREEDY[4]} --logprobs --temperature 0")
    tokens, logprobs = np.loadtxt(printed.splitlines(), ndmin=2).T
    assert list(tokens) == GREEDY[: GREEDY.index(GREEDY[4]) + 1]
    logits = reference_logits(tiny_decoder(), PROMPT + GREEDY)[len(PROMPT) - 1 :][: len(tokens)]
    assert_allclose(logprobs, logits.max(1) - np.logaddexp.reduce(logits, 1), atol=1e-4)


def test_generate_samples_as_python_does(tensorctl, client):
    options = {"temperature": 1.5, "top_k": 20, "top_p": 0.9, "repetition_penalty": 1.3, "seed": 0}
    options |= {"suppress": list(range(30)), "suppress_first": list(range(30, 90))}
    flags = (
        f"--{key.replace('_', '-')}={value}".replace(" ", "") for key, value in options.items()
    )
    printed = tensorctl(f"generate tiny.onnx 5,17,60 {' '.join(flags)}")
    assert ids(printed) == list(client.load(tiny_decoder()).generate(PROMPT, **options))


def test_generate_feeds_an_encoder_s_output(tensorctl):
    states = np.random.default_rng(0).standard_normal((1, 5, 8), "float32")
    np.save("states.npy", states)
    options = "--max-tokens 8 --input encoder_hidden_states=states.npy"
    assert ids(tensorctl(f"generate hearing.onnx 5,17,60 {options}")) == reference_greedy(
        tiny_decoder(encoder_width=8), PROMPT, 8, {"encoder_hidden_states": states}
    )


def test_ctrl_c_stops_a_generation_in_a_session_that_lives_on(build, server, client):
    session = client.open_session()
    client.load(tiny_decoder(positions=None), name="endless")
    options = ["--server", server.address, "--session", session, "--max-tokens", "1000000"]
    command = [build / "tensorctl", "generate", "endless", "1", *options]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        assert process.stdout.readline()
        process.send_signal(signal.SIGINT)
        process.communicate(timeout=60)
    assert process.returncode == 130
    assert client.stats()["generation"]["running"] == 0


@pytest.mark.parametrize(
    ("line", "status", "words"),
    [
        ("generate tiny.onnx", 2, "MODEL IDS"),
        ("generate tiny.onnx hello", 1, "'hello' is not one"),
        ("generate tiny.onnx 1 --stop 2,3.5", 1, "--stop takes token ids"),
        (f"generate tiny.onnx {2**64}", 1, "is not one"),
        ("generate tiny.onnx 96", 1, "vocabulary"),
        ("generate tiny.onnx 1 --temperature -1", 2, "0 or more"),
        ("generate tiny.onnx 1 --deadline-ms 0.001", 1, "deadline_exceeded"),
        ("generate hearing.onnx 1", 1, "encoder_hidden_states"),
        ("explain tiny.onnx --generate --dot", 2, "no drawing"),
        ("bench tiny.onnx --prompt-tokens 2000", 1, "positions"),
    ],
)
def test_a_mistake_is_named(tensorctl, line, status, words):
    assert words in tensorctl(line, status)


@pytest.mark.cpu_only
def test_explain_shows_the_step_or_why_a_decoder_runs_alone(tensorctl):
    printed = tensorctl("explain hearing.onnx --generate --shape encoder_hidden_states=1,5,8")
    assert printed.startswith("a vocabulary of 96 tokens, and 1024 positions\n")
    assert re.search(r"\n\d+ steps, .* of cache for each token\n$", printed)
    assert "runs alone" in tensorctl("explain tiny.onnx --generate --no-optimize")


@pytest.mark.cpu_only
def test_bench_generates_from_prompts_that_are_never_cached(tensorctl, client):
    before = client.stats()["generation"]
    client.load(tiny_decoder()).publish("decoder")
    options = "--prompt-tokens 40 --max-tokens 6 --connections 2 --duration 0.05 --json"
    runs = [json.loads(tensorctl(f"bench decoder {options}")) for _ in range(2)]
    for figures in runs:
        assert figures["tokens"] == 6 * figures["generations"] >= 12
        assert figures["tokens_per_s"] == pytest.approx(figures["tokens"] / figures["seconds"])
        assert 0 < figures["first_token_ms"]["p50"] <= figures["first_token_ms"]["max"]
    after = client.stats()["generation"]
    with_warm_ups = sum(figures["generations"] + 1 for figures in runs)
    assert after["prompt_tokens_total"] - before["prompt_tokens_total"] == 40 * with_warm_ups
    assert after["cached_tokens_total"] == before["cached_tokens_total"]


def test_bench_knows_a_decoder_unless_it_is_given_a_past(tensorctl):
    printed = tensorctl("bench hearing.onnx --shape encoder_hidden_states=1,5,8 --duration 0.01")
    assert re.search(r"tokens/s in all.*\ntime to the first token in ms: p50 \d", printed)
    shapes = [f"{name}=1,1" for name in ["input_ids", "position_ids"]] + ["attention_mask=1,4"]
    shapes += [f"past_key_values.{n}.{part}=1,2,3,16" for n in "01" for part in ["key", "value"]]
    printed = tensorctl(f"bench tiny.onnx --duration 0.01 --shape {' --shape '.join(shapes)}")
    assert re.match(r"\d+ requests in .* from 8 connections", printed)


def test_stats_count_the_generated_tokens(tensorctl):
    def generated():
        return int(re.search(r"generation_generated_tokens_total +(\d+)", tensorctl("stats"))[1])

    before = generated()
    tensorctl("generate tiny.onnx 1 --max-tokens 7")
    assert generated() == before + 7
    assert "# TYPE tensord_generation_cache_bytes gauge" in tensorctl("stats --prometheus")
