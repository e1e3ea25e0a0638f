"""A session on a GPU generates by whole runs of the decoder."""

import pytest

from tests.e2e.generation.calls import (
    ENCODER_WIDTH,
    ENDLESS,
    assert_greedy,
    await_counts,
    encoding,
    generate,
    job,
    load,
    one_by_one,
    prompt,
    publish,
    read,
    start,
    together,
)
from tests.support.waiting import eventually

PROMPT = prompt(70)  # It takes two runs.


def test_it_generates_from_a_variable_on_the_device(gpu):
    model = load(gpu, layers=1, encoder_width=ENCODER_WIDTH)
    gpu.call("op.run", op="Neg", inputs=[-encoding(9)["encoder_hidden_states"]], outputs=["states"])
    result = generate(gpu, PROMPT, 6, feeds={"encoder_hidden_states": "states"})
    assert len(result["tokens"]) == 6
    assert_greedy(model, PROMPT, result, encoding(9))


def test_generations_that_take_turns_give_their_lone_bits(gpu):
    load(gpu, layers=1)
    jobs = [job(prompt(3, seed), 5, temperature=1, seed=seed) for seed in range(3)]
    assert together(gpu, jobs) == one_by_one(gpu, jobs)


def test_one_published_model_generates_on_each_device_in_its_own_way(gpu, cpu):
    model = publish(cpu, layers=1)
    assert "GPU" in gpu.call("graph.explain", graph="m", generate=True)["runs_alone"]
    assert "runs_alone" not in cpu.call("graph.explain", graph="m", generate=True)
    for client in (gpu, cpu):
        assert_greedy(model, PROMPT, generate(client, PROMPT, 4))


@pytest.mark.parametrize("ordered", [True, False])
def test_a_disconnect_frees_a_running_generation(gpu_server, cpu, device, ordered):
    before = cpu.stats()["tensor_bytes"]
    gpu = gpu_server.connect(device=device)
    load(gpu, layers=1, positions=None)
    assert read(gpu, start(gpu, [1], ENDLESS), 2, ordered=ordered)["tokens"]
    gpu.close()
    await_counts(cpu, running=0, waiting=0)
    eventually(lambda: cpu.stats()["tensor_bytes"] == before)
