"""`Model.generate`, and the iterator that it gives."""

import copy
import itertools
import os
import signal
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import msgpack
import numpy as np
import pytest
from numpy.testing import assert_allclose

import tensord
from tests.support.tiny_decoder import VOCABULARY, reference_greedy, reference_logits, tiny_decoder
from tests.support.waiting import PATIENCE_S, eventually

DECODER = tiny_decoder(positions=None)
PROMPT = [5, 17, 60]
GREEDY = reference_greedy(DECODER, PROMPT, 12)
ENDLESS = 10**6  # tokens, which no test waits for


@pytest.fixture
def model(client):
    return client.load(DECODER)


def generations(client):
    counts = client.stats()["generation"]
    return counts["running"] + counts["waiting"]


def requests_of(client, method):
    return sum(
        row["requests_total"] for row in client.stats()["methods"] if row["method"] == method
    )


@pytest.mark.parametrize("form", [list, tuple, np.uint8, lambda ids: np.array([ids])])
def test_ids_in_any_form_yield_the_greedy_tokens(model, form):
    generation = model.generate(form(PROMPT), 12)
    assert list(generation) == GREEDY
    assert (generation.tokens, generation.logprobs, generation.finished) == (GREEDY, [], "length")
    assert list(generation) == []


def test_a_prompt_may_be_a_torch_tensor(model):
    torch = pytest.importorskip("torch")
    assert list(model.generate(torch.tensor([PROMPT]), 12)) == GREEDY


def test_max_tokens_has_a_default(model):
    assert len(model.generate(PROMPT).wait().tokens) == 256


def test_the_fields_follow_the_iterator_and_wait_takes_the_rest(model):
    generation = model.generate(PROMPT, 12, logprobs=True)
    assert [next(generation), next(generation)] == generation.tokens == GREEDY[:2]
    assert (len(generation.logprobs), generation.finished) == (2, None)
    assert generation.wait().tokens == GREEDY
    logits = reference_logits(DECODER, PROMPT + GREEDY)[len(PROMPT) - 1 : -1].astype("float64")
    assert_allclose(generation.logprobs, logits.max(1) - np.logaddexp.reduce(logits, 1), atol=1e-4)


def test_waiting_for_everything_takes_one_request(client, model):
    before = requests_of(client, "generate.read")
    model.generate(PROMPT, 100).wait()
    assert requests_of(client, "generate.read") == before + 1


@pytest.mark.parametrize("form", [int, np.int32, lambda id: [id], lambda id: {id}])
def test_a_stop_token_is_the_last(model, form):
    generation = model.generate(PROMPT, 12, stop=form(GREEDY[4])).wait()
    assert generation.tokens == GREEDY[: GREEDY.index(GREEDY[4]) + 1]
    assert generation.finished == "stop"


def test_the_sampling_options_reach_the_server(client, model):
    options = {"temperature": 1.5, "top_k": 20, "top_p": 0.9, "repetition_penalty": 1.3}
    options |= {"suppress": list(range(30)), "suppress_first": list(range(30, 90))}
    started = client.call(
        "generate.start", graph=model.name, tokens=PROMPT, max_tokens=40, seed=7, **options
    )
    expected = client.call("generate.read", at_least=40, **started)["tokens"]
    assert list(model.generate(PROMPT, np.int64(40), seed=np.int64(7), **options)) == expected
    assert list(model.generate(PROMPT, 40, seed=8, **options)) != expected


def test_feeds_are_converted_or_may_be_remote_tensors(client):
    file = tiny_decoder(encoder_width=8)
    states = np.random.default_rng(0).normal(size=(1, 5, 8))
    expected = reference_greedy(file, PROMPT, 8, {"encoder_hidden_states": np.float32(states)})
    model = client.load(file)
    assert list(model.generate(PROMPT, 8, feeds={"encoder_hidden_states": states})) == expected
    feeds = {"encoder_hidden_states": client.tensor(states / 2, "float32") * 2}
    generation = model.generate(PROMPT, 8, feeds=feeds)
    feeds.clear()
    client.synchronize()  # which drops the variable
    assert list(generation) == expected


@pytest.mark.parametrize(
    ("prompt", "options", "error", "words"),
    [
        ("text", {}, tensord.InvalidType, "needs a tokenizer"),
        ([{"role": "user", "content": "hi"}], {}, tensord.InvalidType, "needs a tokenizer"),
        ([1.5], {}, tensord.InvalidType, "must be token ids"),
        ([[1], [2]], {}, tensord.InvalidArgument, r"not \[2, 1\]"),
        (PROMPT, {"stop": "\n"}, tensord.InvalidType, "stop must be token ids"),
        (PROMPT, {"tokenizer": "gpt2"}, tensord.InvalidType, "not a Hugging Face tokenizer"),
        ([VOCABULARY], {}, tensord.InvalidArgument, "vocabulary"),
    ],
)
def test_a_wrong_request_raises_at_once(model, prompt, options, error, words):
    with pytest.raises(error, match=words):
        model.generate(prompt, **options)


def test_text_needs_a_tokenizer_and_a_generation_cannot_be_copied(model):
    generation = model.generate(PROMPT, 1)
    with pytest.raises(tensord.FailedPrecondition, match="tokenizer"):
        _ = generation.text
    with pytest.raises(TypeError, match="cannot be copied"):
        copy.copy(generation)


def test_a_late_generation_keeps_raising_its_error(client, model):
    generation = model.generate(PROMPT, ENDLESS, deadline_ms=200)
    for _ in range(2):
        with pytest.raises(tensord.DeadlineExceeded):
            generation.wait()
    assert generation.tokens[:12] == GREEDY[: len(generation.tokens)]
    assert generation.finished is None
    assert generations(client) == 0


def test_a_block_or_stop_ends_a_generation(client, model):
    with model.generate(PROMPT, ENDLESS) as generation:
        next(generation)
        assert generations(client) == 1
    assert generations(client) == 0
    assert (list(generation), generation.tokens, generation.finished) == ([], GREEDY[:1], None)
    generation.stop()


def test_a_break_has_the_next_request_stop_the_generation(client, model):
    for _ in model.generate(PROMPT, ENDLESS):
        break
    assert generations(client) == 0


def test_an_abandoned_generation_is_stopped_although_a_deferred_op_fails(client, model):
    generation = model.generate(PROMPT, ENDLESS)
    client.op("MatMul", [[1.0, 2.0]], [[1.0, 2.0]])
    del generation
    with pytest.raises(tensord.InvalidArgument):
        client.synchronize()
    assert generations(client) == 0


def test_reads_leave_the_error_of_a_deferred_op_for_the_next_call(client, model):
    generation = model.generate(PROMPT, 12)
    client.op("MatMul", [[1.0, 2.0]], [[1.0, 2.0]])
    assert list(generation) == GREEDY
    with pytest.raises(tensord.InvalidArgument):
        client.synchronize()


def test_a_generation_of_a_former_session_touches_none_of_the_present_one(client, model):
    read, dropped = model.generate(PROMPT, 1), model.generate(PROMPT, 1)
    client.open_session()
    model = client.load(DECODER)
    present = [model.generate(PROMPT, 12) for _ in range(2)]  # which get the same numbers
    with pytest.raises(tensord.FailedPrecondition, match="left the session"):
        next(read)
    del dropped
    client.synchronize()
    assert [list(each) for each in present] == [GREEDY, GREEDY]


def test_ctrl_c_stops_the_generation_and_leaves_the_client_usable(client, model):
    generation = model.generate(PROMPT, ENDLESS)
    with pytest.raises(KeyboardInterrupt):
        threading.Timer(0.1, os.kill, [os.getpid(), signal.SIGINT]).start()
        generation.wait()
    assert generations(client) == 0
    assert list(model.generate(PROMPT, 12)) == GREEDY


@pytest.mark.threaded
def test_a_thread_that_waits_holds_up_no_other_and_another_can_stop_it(client, model):
    endless = model.generate(PROMPT, ENDLESS)
    with ThreadPoolExecutor(5) as pool, endless:
        waiting = pool.submit(endless.wait)
        eventually(lambda: client.call("server.stats")["running_requests"] > 0)
        streams = pool.map(lambda _: list(model.generate(PROMPT, 12)), range(8), timeout=PATIENCE_S)
        assert list(streams) == [GREEDY] * 8
        assert not waiting.done()
    assert waiting.result().finished is None


def test_closing_the_client_fails_a_read_in_another_thread(server, client, model):
    observer, generation = server.connect(), model.generate(PROMPT, ENDLESS)
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(generation.wait)
        eventually(lambda: observer.call("server.stats")["running_requests"] > 0)
        client.close()
        assert isinstance(waiting.exception(PATIENCE_S), tensord.Unavailable)
    eventually(lambda: generations(observer) == 0)


def serve_slowly(listener, pings):
    """A server that answers a read only at the third ping, and falls silent after `pings`."""
    results = {"graph.describe": {"inputs": [], "outputs": []}, "generate.start": {"generation": 1}}
    counter = itertools.count(1)
    connection, _ = listener.accept()
    with connection, connection.makefile("rb", buffering=0) as stream:
        for _, number, method, _ in msgpack.Unpacker(stream):
            if method == "generate.read":
                read = number
            elif method != "server.ping":
                connection.sendall(msgpack.packb([1, number, None, results[method]]))
            elif (count := next(counter)) <= pings:
                connection.sendall(msgpack.packb([1, number, None, {}]))
                if count == 3:
                    last = {"tokens": [7], "finished": "length"}
                    connection.sendall(msgpack.packb([1, read, None, last]))


@pytest.mark.parametrize("pings", [3, 0])
def test_the_timeout_ends_a_read_only_if_the_server_is_silent(pings):
    with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor(1) as pool:
        pool.submit(serve_slowly, listener, pings)
        with tensord.connect(f"127.0.0.1:{listener.getsockname()[1]}", timeout=0.25) as client:
            generation = client.model("decoder").generate(PROMPT)
            if pings:
                assert generation.wait().tokens == [7]
            else:
                with pytest.raises(TimeoutError):
                    generation.wait()


@pytest.mark.cpu_only
def test_explain_gives_the_step_or_why_a_decoder_runs_alone(client, model):
    plan = model.explain(generate=True)
    assert plan["vocabulary"] == VOCABULARY
    assert plan["steps"]
    assert "runs_alone" in client.load(DECODER, optimize=False).explain(generate=True)
