"""What a session on a GPU does besides computing: devices, waits, recordings, memory and faults."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tensord
from tests.support.gpu import ADAM, RANDOM, WEIGHTS, batch, cuda_graphs, expected, network, traced
from tests.support.waiting import eventually


@pytest.fixture
def tracing(start_server, standin):
    return start_server(env=standin | {"STANDIN_TRACE": "1"})


def test_hello_lists_the_devices(start_server, standin):
    client = start_server(env=standin).connect(device="cpu")
    assert client.call("server.hello")["devices"] == ["cpu", "cuda:0", "cuda:1"]
    with pytest.raises(tensord.Unavailable, match="its last GPU is cuda:1"):
        client.open_session(device="cuda:2")
    for name in ["gpu", "cuda:", "cuda:-1", "cuda:0x", ""]:
        with pytest.raises(tensord.InvalidArgument, match="cpu or cuda:N"):
            client.open_session(device=name)
    with pytest.raises(tensord.InvalidArgument, match="tf32"):
        client.open_session(tf32=True)


def test_a_missing_toolkit_or_driver_is_named(start_server, build):
    built = (build / "tensord-cuda.so").exists()
    if built and Path("/dev/nvidiactl").exists():
        pytest.skip("this host has a driver")
    client = start_server(env={"TENSORD_CUDA_MODULE": ""}).connect(device="cpu")
    assert client.call("server.hello")["devices"] == ["cpu"]
    with pytest.raises(tensord.Unavailable, match="no NVIDIA driver" if built else "CUDA toolkit"):
        client.open_session(device="cuda:0")


def test_a_missing_gpu_is_named(start_server, standin):
    with pytest.raises(tensord.Unavailable, match="finds no GPU"):
        start_server(env=standin | {"STANDIN_DEVICES": "0"}).connect(device="cuda:0")


def test_eager_ops_do_not_wait_for_each_other(tracing):
    client = tracing.connect(device="cuda:1")
    x = client.tensor(np.ones((40, 40), "float32"))
    client.call("var.list")  # The first request warms cuBLAS up.

    def compute():
        y = x
        for _ in range(10):
            y = (y @ x) / 40
        assert_allclose(y.numpy(), 1, rtol=1e-5)

    calls = traced(tracing, compute)
    assert (calls["gemm"], calls["wait"]) == (10, 1)


TABLE = np.arange(60 * 40).reshape(60, 40)
CHECKED = {
    "Gather": ([[3, -60, 59]], [[3, 60]]),
    "GatherElements": ([[[0] * 40, [-1] * 40]], [[[-61] * 40]]),
    "GatherND": ([[[1, 2], [39, -40]]], [[[59, 40]]]),
    "Div": ([7], [[7] * 39 + [0]]),
    "Mod": ([-7], [0]),
    "Pow": ([2], [-1]),
}


@pytest.mark.parametrize("op", CHECKED)
def test_operands_from_the_host_are_checked_without_a_wait(tracing, op):
    gpu, cpu = (tracing.connect(device=device) for device in ["cuda:1", "cpu"])
    good, bad = (np.array(operand) for (operand,) in CHECKED[op])

    def run(client, operand):
        client.call("op.run", op=op, inputs=["table", operand], outputs=["y"])

    messages = []
    for client in gpu, cpu:
        client.call("var.put", name="table", value=TABLE)
        assert traced(tracing, lambda c=client: run(c, good))["wait"] == 0
        with pytest.raises(tensord.InvalidArgument) as refusal:
            run(client, bad)
        messages.append(str(refusal.value).split("; inputs")[0])
    assert messages[0] == messages[1]
    assert_array_equal(*(client.call("var.get", name="y")["value"] for client in (gpu, cpu)))


def test_indices_that_the_gpu_computed_are_checked_there(gpu):
    table, ids = gpu.tensor(TABLE), gpu.tensor(np.array([1, 59]))
    with pytest.raises(tensord.InvalidArgument, match="index 60 is out of range"):
        gpu.op("Gather", table, ids + 1).numpy()


def test_a_plan_that_recurs_is_one_replay_and_one_wait(tracing):
    model = tracing.connect(device="cuda:1").load(network())

    def run(seed):
        ids = batch(seed)["ids"]
        assert_allclose(model(ids)["y"], expected(ids), atol=1e-5)

    for seed in range(4):
        run(seed)
    assert traced(tracing, lambda: run(4)) == {"replay": 1, "wait": 1}


def test_a_step_that_recurs_waits_once(tracing):
    trainer = tracing.connect(device="cuda:1").load(network()).trainer("cross_entropy", ADAM)
    for seed in range(5):
        trainer.step(batch(seed))
    calls = traced(tracing, lambda: trainer.step(batch(5)))
    assert calls["replay"] >= 1
    assert (calls["gemm"], calls["capture"], calls["wait"]) == (0, 0, 1)


def test_a_plan_that_cannot_be_captured_still_runs(start_server, standin):
    server = start_server(env=standin | {"STANDIN_NO_GRAPHS": "1"})
    client = server.connect(device="cuda:1")
    model = client.load(network())
    for seed in range(5):
        assert_allclose(model(batch(seed)["ids"])["y"], expected(batch(seed)["ids"]), atol=1e-5)
    assert cuda_graphs(client) == (0, 1, 0)


def test_a_plan_is_captured_on_its_third_run_and_then_replayed(gpu):
    model = gpu.load(network())
    for seed in range(6):
        assert_allclose(model(batch(seed)["ids"])["y"], expected(batch(seed)["ids"]), atol=1e-5)
    assert cuda_graphs(gpu) == (1, 0, 4)


def test_replays_follow_their_inputs_and_leave_stored_results_alone(gpu):
    model, batches = gpu.load(network()), [batch(seed, 5000)["ids"] for seed in range(7)]
    stored = [model.remote({"ids": gpu.tensor(ids)})["y"] for ids in batches]
    for ids, y in zip(batches, stored, strict=True):
        assert_allclose(y.numpy(), expected(ids), atol=1e-4)


@pytest.mark.parametrize(
    "optimizer",
    [ADAM, ADAM | {"lazy": True}, {"kind": "sgd", "lr": 0.1}],
    ids=["adam", "lazy", "sgd"],
)
def test_replayed_steps_follow_the_rate_and_written_weights(gpu, cpu, optimizer):
    def train(client):
        trainer, losses = client.load(network()).trainer("cross_entropy", optimizer), []
        for seed in range(12):
            if seed == 6:
                trainer["w1"] = WEIGHTS[1] / 2
            losses.append(trainer.step(batch(seed, 300), lr=0.02 / (1 + seed)))
        return losses, trainer["w0"]

    for on_gpu, on_cpu in zip(train(gpu), train(cpu), strict=True):
        assert_allclose(on_gpu, on_cpu, atol=2e-4)


@pytest.mark.parametrize("steps_before", [0, 5])
def test_a_bad_index_stops_the_commit_and_nothing_else(gpu, cpu, steps_before):
    graph = network()
    trainers = [client.load(graph).trainer("cross_entropy", ADAM) for client in (gpu, cpu)]
    for name, value in [("ids", 50), ("target", 7)]:
        bad, messages = batch(0) | {name: np.full(8, value)}, []
        for trainer in trainers:
            for seed in range(steps_before):
                trainer.step(batch(seed))
            before = trainer["w0"]
            with pytest.raises(tensord.InvalidArgument, match="out of range") as refusal:
                trainer.step(bad)
            messages.append(str(refusal.value))
            assert_array_equal(trainer["w0"], before)
        assert messages[0] == messages[1]
    assert_allclose(*(trainer.step(batch(9)) for trainer in trainers), rtol=1e-4)


def test_large_tensors_cross_the_staging_buffers_intact(gpu):
    x = RANDOM.integers(1 << 30, size=2_500_001, dtype="int32")
    assert_array_equal((gpu.tensor(x) + 1).numpy(), x + 1)


def test_an_op_without_a_kernel_falls_back_and_explain_says_so(gpu, device):
    graph = tensord.Graph()
    x = graph.input("x", "float32", [4, 3, 3])
    graph.output(y=graph.op("Exp", graph.op("Det", graph.op("Sin", x))))
    model, value = gpu.load(graph), RANDOM.normal(size=(4, 3, 3)).astype("float32")
    steps = [(step["op"], step["device"]) for step in model.explain()["steps"]]
    assert steps == [("Sin", device), ("Det", "cpu"), ("Exp", device)]
    for _ in range(4):
        assert_allclose(model(value)["y"], np.exp(np.linalg.det(np.sin(value))), rtol=1e-5)


def test_tf32_is_used_only_on_request(gpu, device):
    a = np.full((256, 256), 1 + 2**-13, "float32")
    assert (gpu.tensor(a) @ gpu.tensor(np.eye(256, dtype="float32"))).numpy()[0, 0] == a[0, 0]
    gpu.open_session(device=device, tf32=True)
    assert (gpu.tensor(a) @ gpu.tensor(np.eye(256, dtype="float32"))).numpy()[0, 0] == 1


@pytest.mark.parametrize("session", ["gpu", "cpu"])
def test_a_trainer_can_multiply_in_bfloat16_over_float32_weights(request, session):
    model = request.getfixturevalue(session).load(network())
    exact = model.trainer("cross_entropy", ADAM)
    mixed = model.trainer("cross_entropy", ADAM, compute_dtype="bfloat16")
    plan = mixed.explain()
    products = [step["outputs"][0] for step in plan["steps"] if step["op"] == "Product"]
    assert {plan["values"][value]["dtype"] for value in products} == {"bfloat16"}
    assert_allclose(*([t.step(batch(i, 64)) for i in range(8)] for t in (mixed, exact)), rtol=0.02)
    assert mixed["w1"].dtype == np.float32
    with pytest.raises(tensord.InvalidArgument, match="float32 or bfloat16"):
        model.trainer("cross_entropy", ADAM, compute_dtype="int8")


def test_a_published_model_serves_every_device_at_once(start_server, standin):
    server = start_server(env=standin)
    with server.connect(device="cuda:1") as publisher:
        publisher.load(network()).publish("shared")

    def use(device):
        model = server.connect(device=device).model("shared")
        batches = [batch(seed)["ids"] for seed in range(30)]
        replies = [model.submit({"ids": ids}, ordered=False) for ids in batches]
        for ids, reply in zip(batches, replies, strict=True):
            assert_allclose(reply.result()["outputs"]["y"], expected(ids), atol=1e-5)

    with ThreadPoolExecutor() as pool:
        list(pool.map(use, ["cpu", "cuda:0", "cuda:1", "cuda:1"]))


@pytest.mark.parametrize(
    ("flags", "limit", "message"),
    [
        (["--session-memory", "16M"], 1 << 30, "--session-memory"),
        ([], 16 << 20, "cuda:1 has no room"),
    ],
    ids=["quota", "device"],
)
def test_running_out_of_memory_is_an_error_like_any_other(
    start_server, standin, flags, limit, message
):
    client = start_server(*flags, env=standin | {"STANDIN_MEMORY": str(limit)}).connect(
        device="cuda:1"
    )

    def fill(name):
        inputs = [np.float32(2), np.array([2_500_000])]
        client.call("op.run", op="Expand", inputs=inputs, outputs=[name])

    fill("first")
    with pytest.raises(tensord.ResourceExhausted, match=message):
        fill("second")
    client.call("var.drop", names=["first"])
    fill("second")
    assert client.call("var.get", name="second", rows=[7])["value"].tolist() == [2]


def use_gpu(client):
    assert (client.tensor(np.ones((9, 9), "float32")) @ np.ones((9, 9), "float32")).numpy()[
        0, 0
    ] == 9


def test_a_stream_counts_against_the_quota_while_it_is_open(start_server, standin):
    server = start_server("--memory", "14M", env=standin)
    clients = [server.connect(device="cuda:1") for _ in range(4)]
    for client in clients[:3]:
        client.call("var.list")
    with pytest.raises(tensord.ResourceExhausted, match="--memory"):
        clients[3].call("var.list")
    clients[0].call("session.close", destroy=True)
    eventually(lambda: clients[0].call("server.stats")["tensor_bytes"] < 10 << 20)
    clients[3].call("var.list")


def test_a_device_has_at_most_1024_streams(start_server, standin):
    server = start_server("--tenant-sessions", 2000, "--memory", "8G", env=standin)
    client = server.connect(device="cpu")
    for _ in range(1024):
        client.call("session.open", device="cuda:1", ttl_s=600)
        client.call("var.list")
    with pytest.raises(tensord.ResourceExhausted, match="1024 sessions"):
        server.connect(device="cuda:1").call("var.list")
    use_gpu(server.connect(device="cuda:0"))


def test_sessions_share_warm_handles_and_give_pinned_memory_back(start_server, standin):
    server = start_server("--threads", 2, env=standin | {"STANDIN_TRACE": "1"})
    clients = [server.connect(device="cuda:1") for _ in range(6)]
    first = traced(server, lambda: clients[0].call("var.list"))
    assert (first["handle"], first["gemm"]) == (2, 60)
    others = traced(server, lambda: [use_gpu(client) for client in clients])
    assert (others["handle"], others["gemm"], others["pin"]) == (0, 6, 5)
    for client in clients[1:]:
        client.call("session.close", destroy=True)
    eventually(lambda: server.log.count("trace: unpin") == 3)
    again = traced(server, lambda: [use_gpu(server.connect(device="cuda:1")) for _ in range(5)])
    assert (again["pin"], again["pin little"]) == (3, 0)


def test_a_launch_that_fails_in_the_commit_is_reported(tracing, start_server, standin):
    def first_step(server):
        trainer = server.connect(device="cuda:1").load(network()).trainer("cross_entropy", ADAM)
        trainer.step(batch(0))

    calls = traced(tracing, lambda: first_step(tracing))
    last = calls["launch"] + calls["gemm"]
    with pytest.raises(tensord.DataLoss, match=r"partly updated.*out of memory"):
        first_step(start_server(env=standin | {"STANDIN_REFUSE_AT": str(last)}))


def test_after_a_fatal_fault_only_cpu_sessions_go_on(start_server, standin):
    server = start_server(env=standin | {"STANDIN_FAULT_AT": "2"})
    victim, bystander, cpu = (server.connect(device=d) for d in ["cuda:1", "cuda:0", "cpu"])
    ids = batch(0)["ids"]
    with pytest.raises(tensord.Unavailable, match="restart the server"):
        victim.load(network())(ids)
    with pytest.raises(tensord.Unavailable, match="restart the server"):
        bystander.load(network())
    with pytest.raises(tensord.Unavailable, match="restart the server"):
        server.connect(device="cuda:0")
    assert_allclose(cpu.load(network())(ids)["y"], expected(ids), atol=1e-5)
    victim.open_session(device="cpu")
    assert_allclose(victim.load(network())(ids)["y"], expected(ids), atol=1e-5)
