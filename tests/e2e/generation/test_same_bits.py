"""The same request gives the same tokens and log-probabilities, bit for bit."""

import pytest
from numpy.testing import assert_allclose

import tensord
from tests.e2e.generation.calls import (
    ENCODER_WIDTH,
    ENDLESS,
    assert_greedy,
    cached_tokens,
    encoding,
    generate,
    job,
    load,
    one_by_one,
    pairs,
    prompt,
    read,
    start,
    together,
)
from tests.support.instruction_sets import FLOAT_ISAS, INTEGER_ISAS

pytestmark = pytest.mark.cpu_only

# Around the sizes of a block, a run of keys, and the pieces that a prompt is cut into.
LENGTHS = [1, 2, 15, 16, 17, 47, 130, 195, 410]
JOBS = [job(prompt(n), 6 + n % 7, temperature=n % 2, seed=n) for n in LENGTHS]
SETTINGS = [
    *(("TENSORD_ISA", isa, "float32 int8 int4 float16") for isa in FLOAT_ISAS),
    *(("TENSORD_INTEGER_ISA", isa, "int8 int4") for isa in INTEGER_ISAS),
]


@pytest.fixture(scope="module")
def servers_for(launch_server):
    """Gives servers of 1, 2 and 3 threads for an instruction set, and stops the ones before."""
    running = {}

    def stop():
        for server in running.popitem()[1] if running else []:
            server.stop()

    def get(variable, isa):
        if (variable, isa) not in running:
            stop()
            try:
                running[variable, isa] = [
                    launch_server("--threads", count, env={variable: isa}) for count in (1, 2, 3)
                ]
            except tensord.Error as error:
                assert variable in str(error)
                pytest.skip(f"this host cannot run {isa}")
        return running[variable, isa]

    yield get
    stop()


def with_model(server, weights="float32", **options):
    """A new session, whose model has no cached prefix yet."""
    client = server.connect()
    load(client, positions=None, **options)
    if weights != "float32":
        assert client.call("graph.quantize", graph="m", name="m", weights=weights)["quantized"]
    return client


def assert_steps_in_batches(client, **arguments):
    assert "runs_alone" not in client.call("graph.explain", graph="m", generate=True, **arguments)


@pytest.mark.parametrize(
    ("variable", "isa", "weights"),
    [(variable, isa, each) for variable, isa, formats in SETTINGS for each in formats.split()],
)
def test_batches_threads_and_cached_prefixes_change_no_bit(servers_for, variable, isa, weights):
    one, two, three = (with_model(server, weights) for server in servers_for(variable, isa))
    assert_steps_in_batches(one)
    alone = one_by_one(one, JOBS)
    assert together(one, JOBS) == alone  # on the prefixes that those left
    assert together(two, JOBS) == alone

    # Beside a sequence that is generating, prompts are cut into smaller pieces.
    bystander = start(three, [1], ENDLESS)
    assert together(three, JOBS[::-1]) == alone[::-1]
    three.call("generate.stop", generation=bystander)

    # Tokens that were generated one by one are now a prompt, which is computed in pieces.
    long = generate(one, [2], 210)
    assert pairs(generate(two, [2, *long["tokens"][:200]], 10)) == pairs(long)[200:]


@pytest.mark.parametrize(
    "weights", [pytest.param("float32", marks=pytest.mark.threaded), "int8", "int4"]
)
def test_a_model_wide_enough_for_threads_to_share_its_products_too(start_server, weights):
    options = {"layers": 1, "width": 256, "hidden": 704, "heads": 8, "vocabulary": 2100}
    jobs = [JOBS[0], JOBS[4], JOBS[5], JOBS[6]]
    one, three = (with_model(start_server("--threads", n), weights, **options) for n in (1, 3))
    alone = one_by_one(one, jobs)
    assert together(three, jobs) == alone
    assert one_by_one(three, jobs) == alone


@pytest.mark.parametrize("length", [130, 195, 410])
def test_a_prompt_in_pieces_gives_what_one_run_gives(client, length):
    model = load(client)
    assert_greedy(model, prompt(length), generate(client, prompt(length), 20))


@pytest.mark.parametrize("shared", [15, 16, 17, 128, 199, 200])
def test_it_does_not_matter_how_much_of_the_prompt_was_cached(server, shared):
    tokens = prompt(200)
    client = with_model(server)
    generate(client, [*tokens[:shared], *prompt(30)], 1)
    expected = generate(with_model(server), tokens, 10)
    assert cached_tokens(client, tokens, 10) == (shared // 16 * 16, expected)


def test_more_sequences_than_a_step_has_rows_each_get_their_own(server):
    kinds = [job(prompt(3, seed), 30, temperature=1, seed=seed) for seed in range(7)]
    alone = one_by_one(with_model(server), kinds)
    assert together(with_model(server), kinds * 40) == alone * 40


def test_sequences_with_different_feeds_step_together_unchanged(server):
    jobs = [job(prompt(20), 20, feeds=encoding(frames)) for frames in (1, 16, 21, 150)]
    first, second = (with_model(server, encoder_width=ENCODER_WIDTH) for _ in range(2))
    assert_steps_in_batches(first, shapes={"encoder_hidden_states": [1, 21, ENCODER_WIDTH]})
    assert together(first, jobs) == one_by_one(second, jobs)


def test_it_does_not_matter_how_the_tokens_are_read(server):
    client = with_model(server)
    generation = start(client, [1], 300, temperature=1, seed=0)
    readings = [read(client, generation, 0)]
    while "finished" not in readings[-1]:
        readings.append(read(client, generation, len(readings) % 4))
    assert pairs(*readings) == pairs(generate(client, [1], 300, temperature=1, seed=0))


def test_on_the_general_way_neither_company_nor_threads_change_a_bit(start_server):
    one, three = (with_model(start_server("--threads", n), optimize=False) for n in (1, 3))
    assert "runs_alone" in one.call("graph.explain", graph="m", generate=True)
    assert together(three, JOBS) == one_by_one(one, JOBS)


def test_the_general_way_agrees_with_the_batched_way_to_rounding(server):
    general = together(with_model(server, optimize=False), JOBS)
    for ours, theirs in zip(general, together(with_model(server), JOBS), strict=True):
        assert ours["tokens"] == theirs["tokens"]
        assert_allclose(ours["logprobs"], theirs["logprobs"], rtol=0, atol=1e-3)
