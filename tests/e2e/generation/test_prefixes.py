"""When a generation may reuse what another has computed, and when it must not."""

import numpy as np
import onnx
import pytest
import safetensors.numpy

from tests.e2e.generation.calls import (
    BLOCK,
    ENCODER_WIDTH,
    ENDLESS,
    assert_greedy,
    await_counts,
    cached_tokens,
    counts,
    encoding,
    generate,
    job,
    load,
    model_flag,
    pairs,
    prompt,
    publish,
    read,
    start,
    together,
)
from tests.support.tiny_decoder import VOCABULARY, first_run_feeds, tiny_decoder

pytestmark = pytest.mark.cpu_only

PROMPT = prompt(100)
WHOLE_BLOCKS = 96  # tokens of that prompt


def test_the_second_turn_of_a_chat_reuses_the_first_and_its_answer(client):
    model = load(client)
    cached, answer = cached_tokens(client, PROMPT, 50)
    assert cached == 0
    second_turn = PROMPT + answer["tokens"] + prompt(20)
    cached, answer = cached_tokens(client, second_turn)
    assert cached == 144
    assert_greedy(model, second_turn, answer)


def test_the_last_token_of_a_prompt_is_always_computed(client):
    model, tokens = load(client), prompt(2 * BLOCK)
    generate(client, tokens, 20)
    cached, result = cached_tokens(client, tokens)
    assert cached == BLOCK
    assert_greedy(model, tokens, result)


def test_a_block_is_reused_only_after_the_same_blocks(client):
    model = load(client)
    generate(client, PROMPT, 1)
    for changed, reusable in [(0, 0), (BLOCK - 1, 0), (BLOCK, BLOCK), (50, 48)]:
        tokens = list(PROMPT)
        tokens[changed] = (tokens[changed] + 1) % VOCABULARY
        cached, result = cached_tokens(client, tokens)
        assert cached == reusable
        assert_greedy(model, tokens, result)
    assert cached_tokens(client, PROMPT[BLOCK:])[0] == 0


@pytest.mark.threaded
def test_simultaneous_requests_compute_their_common_prefix_once(client):
    model, common = load(client), prompt(600)
    jobs = [job(common + prompt(5, seed), 3) for seed in range(8)]
    before = counts(client)
    results = together(client, jobs)
    grown = {name: value - before[name] for name, value in counts(client).items()}
    assert (grown["prompt_tokens_total"], grown["generated_tokens_total"]) == (8 * 605, 8 * 3)
    # Those that share a step with the end of the first may repeat that part of it.
    assert 600 <= grown["prompt_tokens_total"] - grown["cached_tokens_total"] < 2 * 600
    assert_greedy(model, jobs[-1]["tokens"], results[-1])


def test_a_published_models_prefix_outlives_the_session_that_computed_it(server, client):
    publish(client)
    first = server.connect()
    expected = generate(first, PROMPT, 4)
    first.close()
    assert cached_tokens(client, PROMPT) == (WHOLE_BLOCKS, expected)


def test_stopping_one_user_of_a_prefix_leaves_it_to_the_other(client):
    model = load(client, positions=None)
    first = start(client, PROMPT, ENDLESS)
    read(client, first)
    second = start(client, PROMPT, ENDLESS, temperature=1, seed=0)
    readings = [read(client, second)]
    client.call("generate.stop", generation=first)
    assert_greedy(model, prompt(90), generate(client, prompt(90), 4))  # It takes any freed memory.
    readings.append(read(client, second, 0))
    readings.append(read(client, second, 10))
    client.call("generate.stop", generation=second)
    load(client, positions=None)
    got = pairs(*readings)
    assert got == pairs(generate(client, PROMPT, len(got), temperature=1, seed=0))


@pytest.mark.parametrize("source", ["--model", "graph.publish"])
def test_tenants_share_no_prefix_and_no_counts(start_server, tmp_path, source):
    tokens = tmp_path / "tokens"
    tokens.write_text("red red-secret\nblue blue-secret\n")
    flags = [model_flag(tmp_path)] if source == "--model" else []
    server = start_server("--token-file", tokens, *flags)
    red, blue = server.connect(token="red-secret"), server.connect(token="blue-secret")
    if not flags:
        publish(red)
        publish(blue)
    expected = generate(red, PROMPT, 4)
    assert set(counts(blue).values()) == {0}
    assert cached_tokens(blue, PROMPT) == (0, expected)
    assert cached_tokens(server.connect(token="red-secret"), PROMPT) == (WHOLE_BLOCKS, expected)


def test_models_and_versions_share_no_prefix(client):
    publish(client)
    version = client.call("graph.describe", graph="m")["version"]
    old = generate(client, PROMPT, 4)
    for graph, model in [("m", publish(client, seed=1)), ("own", load(client, name="own", seed=2))]:
        cached, result = cached_tokens(client, PROMPT, graph=graph)
        assert cached == 0
        assert_greedy(model, PROMPT, result)
    assert generate(client, PROMPT, 4, graph=f"m@{version}") == old


def test_a_prefix_is_reused_only_with_the_same_feeds(client):
    model = load(client, encoder_width=ENCODER_WIDTH)
    last_differs = encoding(21)
    last_differs["encoder_hidden_states"][0, -1, -1] += 1
    all_feeds = [encoding(21), encoding(21, seed=1), encoding(20), encoding(22), last_differs]
    for reusable in (0, WHOLE_BLOCKS):
        for feeds in all_feeds:
            cached, result = cached_tokens(client, PROMPT, feeds=feeds)
            assert cached == reusable
            assert_greedy(model, PROMPT, result, feeds)


def test_a_variable_is_fed_as_it_was_at_the_start(client):
    model = load(client, encoder_width=ENCODER_WIDTH)
    named = {"encoder_hidden_states": "states"}
    client.call("var.put", name="states", value=encoding(21)["encoder_hidden_states"])
    started = client.submit("generate.start", **job(PROMPT, 200, feeds=named))
    client.call("op.run", op="Neg", inputs=["states"], outputs=["states"])
    assert_greedy(model, PROMPT, read(client, started.result()["generation"], 200), encoding(21))

    cached, result = cached_tokens(client, PROMPT, feeds=named)
    assert cached == 0
    assert_greedy(model, PROMPT, result, {name: -value for name, value in encoding(21).items()})


# Each of these writes the weight WRITTEN of the graph "m".
WRITTEN = "layers.0.attention.value.weight"
NEW_WEIGHT = np.random.default_rng(1).normal(0, 0.2, (64, 32)).astype("float32")


def put(client):
    client.call("var.put", scope="m", name=WRITTEN, value=NEW_WEIGHT)


def load_checkpoint(client):
    data = safetensors.numpy.save({WRITTEN: NEW_WEIGHT})
    client.call("checkpoint.load", scope="m", data=data, strict=False)


def train(client):
    feeds = first_run_feeds(tiny_decoder(), PROMPT[:8])
    client.call("graph.run", graph="m", feeds=feeds | {"target": np.ones((1, 8, VOCABULARY), "f")})


def load_writable(client, write):
    model = load(client, name="source" if write is train else "m", positions=None)
    if write is train:
        loss, optimizer = {"kind": "mse", "output": "logits"}, {"kind": "adam", "lr": 0.05}
        client.call(
            "train.create",
            name="m",
            graph="source",
            loss=loss,
            optimizer=optimizer,
            params=[WRITTEN],
        )
        train(client)  # The weight is now the trainer's alone, which may write it in place.
    return model


def as_written(client, model):
    """The model's file, with the weight that the server now has."""
    value = client.call("var.get", scope="m", name=WRITTEN)["value"]
    parsed = onnx.load_from_string(model)
    (weight,) = (each for each in parsed.graph.initializer if each.name == WRITTEN)
    weight.CopyFrom(onnx.numpy_helper.from_array(value, WRITTEN))
    return parsed.SerializeToString()


@pytest.mark.parametrize("write", [put, load_checkpoint, train])
def test_no_prefix_outlives_a_write_to_the_weights(client, write):
    model = load_writable(client, write)
    old = generate(client, PROMPT, 4)
    assert cached_tokens(client, PROMPT) == (WHOLE_BLOCKS, old)
    write(client)
    cached, new = cached_tokens(client, PROMPT)
    assert (cached, new != old) == (0, True)
    assert_greedy(as_written(client, model), PROMPT, new)


def drop(client):
    client.call("graph.drop", name="m")


def replace(client):
    load(client, seed=1)


def assert_goes_on_unchanged(client, change):
    client.call("graph.publish", graph="m", name="before")
    generation = start(client, PROMPT, ENDLESS)
    readings = [read(client, generation)]
    change(client)
    readings.append(read(client, generation, 0))
    readings.append(read(client, generation, 20))
    client.call("generate.stop", generation=generation)
    got = pairs(*readings)
    assert got == pairs(generate(client, PROMPT, len(got), graph="before"))


@pytest.mark.threaded
@pytest.mark.parametrize("change", [put, load_checkpoint, train, drop, replace])
def test_a_running_generation_keeps_the_weights_that_it_began_with(client, change):
    load_writable(client, change)
    assert_goes_on_unchanged(client, change)


@pytest.mark.threaded
def test_a_running_generation_outlives_the_published_model(client):
    publish(client, positions=None)
    assert_goes_on_unchanged(client, lambda _: client.call("graph.unpublish", name="m"))


def test_what_an_old_generation_computes_after_a_write_is_not_reused(client):
    model = load(client, positions=None)
    old = start(client, PROMPT, ENDLESS)
    put(client)
    read(client, old)
    cached, result = cached_tokens(client, PROMPT)
    assert cached == 0
    assert_greedy(as_written(client, model), PROMPT, result)


def test_idle_prefixes_are_charged_to_the_tenant_until_their_model_goes(start_server):
    client = start_server().connect()
    publish(client)
    size = client.call("graph.explain", graph="m", generate=True)["bytes_per_token"]
    before = client.stats()
    generate(client, prompt(800), 1)
    after = client.stats()
    assert after["generation"]["cache_bytes"] == 0
    assert after["generation"]["idle_prefix_bytes"] >= 800 * size
    assert after["tensor_bytes"] >= before["tensor_bytes"] + 800 * size
    assert after["session_bytes"] < before["session_bytes"] + 100 * size
    client.call("graph.unpublish", name="m")
    await_counts(client, idle_prefix_bytes=0)


def test_past_prefix_memory_the_longest_unused_prefix_goes(start_server):
    client = start_server("--prefix-memory", "280K").connect()  # for two of these, but not three
    model = load(client)
    first, second, third = (prompt(200, seed) for seed in range(3))
    for tokens in (first, second, first, third):
        generate(client, tokens, 1)
        assert counts(client)["idle_prefix_bytes"] <= 280 << 10
    assert cached_tokens(client, first, 1)[0] == 192
    cached, result = cached_tokens(client, second)
    assert cached < 192
    assert_greedy(model, second, result)


def test_prefix_memory_of_one_byte_keeps_nothing(start_server):
    client = start_server("--prefix-memory", 0).connect()
    load(client)
    expected = generate(client, PROMPT, 4)
    assert counts(client)["idle_prefix_bytes"] == 0
    assert cached_tokens(client, PROMPT) == (0, expected)


@pytest.mark.parametrize("quota", ["--tenant-memory", "--memory"])
def test_idle_prefixes_give_way_to_other_uses_of_memory(start_server, quota):
    client = start_server(quota, "32M", "--prefix-memory", "unlimited").connect()
    load(client, key_heads=4)
    jobs = [job(prompt(100, seed), 1) for seed in range(30)]
    results = together(client, jobs)
    stats = client.stats()
    idle = stats["generation"]["idle_prefix_bytes"]
    size = (32 << 20) - stats["tensor_bytes"] + stats["plan_cache"]["bytes"] + idle // 4
    client.call("op.run", op="ConstantOfShape", inputs=[np.array([size // 4])], outputs=["large"])
    assert counts(client)["idle_prefix_bytes"] <= idle * 3 // 4
    client.call("var.drop", names=["large"])
    assert together(client, jobs) == results
