"""No update commits a value that is not finite, and half parameters keep a float32 master copy."""

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy
import torch

import tensord
from tensord import Graph, RowSparse
from tests.support.graphs import node, port
from tests.support.replicas import assert_identical, call_all, group_on, make_trainer
from tests.support.variables import state

HALVES = {"float16": np.float16, "bfloat16": ml_dtypes.bfloat16}
OPTIMIZERS = {"sgd": torch.optim.SGD, "adam": torch.optim.Adam, "adamw": torch.optim.AdamW}


def fed_gradient(client, weights, optimizer, sparse=False, **options):
    """A trainer in which the gradient of `w`, or of its rows `ids`, is the feed `g`."""
    graph = Graph()
    used = graph.variable("w", weights)
    if sparse:
        used = graph.op("Gather", used, graph.input("ids", "int64", ["rows"]))
    product = graph.op("Cast", used, to=11) * graph.input("g", "float64", [None, weights.shape[1]])
    graph.output(loss=product.sum())
    return client.load(graph).trainer("loss", optimizer, **options)


def feeds(gradient, ids=None):
    gradient = np.float64(gradient)
    return {"g": gradient} if ids is None else {"g": gradient, "ids": np.int64(ids)}


def name_of(optimizer):
    return "-".join(f"{key}={value}" for key, value in optimizer.items())


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(
    "optimizer",
    [
        {"kind": "sgd", "lr": 1e-3},
        {"kind": "sgd", "lr": 1e30},
        {"kind": "sgd", "lr": 1e10, "weight_decay": 1e10},
        {"kind": "sgd", "lr": 1e5, "momentum": 0.9, "nesterov": True},
        {"kind": "sgd", "lr": 1e-20, "momentum": 1e9},
        {"kind": "adam", "lr": 1e-3},
        {"kind": "adam", "lr": 1e20},
        {"kind": "adam", "lr": 1e-3, "eps": 0},
        {"kind": "adam", "lr": 1e-3, "weight_decay": 1, "amsgrad": True},
        {"kind": "adamw", "lr": 1e3, "weight_decay": 1e6},
    ],
    ids=name_of,
)
def test_a_step_is_refused_exactly_when_pytorchs_leaves_a_value_not_finite(
    client, optimizer, dtype
):
    largest = 30 if dtype == "float32" else 150
    settings = {key: value for key, value in optimizer.items() if key != "kind"}
    for start, size in [(1, 1), (1, 0), (1, 1e17), (1, 10.0**largest), (1e25, 1)]:
        weights = np.ones((3, 7), dtype)
        weights[2, 5] = start
        trainer = fed_gradient(client, weights, optimizer)
        theirs = torch.tensor(weights, requires_grad=True)
        peer = OPTIMIZERS[optimizer["kind"]]([theirs], **settings)
        for _ in range(5):
            theirs.grad = torch.ones_like(theirs)
            theirs.grad[2, 5] = size
            gradient, before = theirs.grad.numpy().copy(), state(trainer)
            peer.step()
            if not all(each.isfinite().all() for each in [theirs, *peer.state[theirs].values()]):
                with pytest.raises(tensord.InvalidArgument, match="not finite"):
                    trainer.step(feeds(gradient))
                assert state(trainer) == before
                break
            loss = (torch.tensor(trainer["w"]).double() * torch.tensor(gradient)).sum()
            if not loss.isfinite():
                break
            trainer.step(feeds(gradient))
            np.testing.assert_allclose(trainer["w"], theirs.detach(), 1e-3, 1e-6)


def test_a_rate_that_is_far_too_large_is_refused(client):
    trainer = fed_gradient(client, np.float32([[-3.3e38]]), "adam")
    with pytest.raises(tensord.InvalidArgument, match="leave 'w' not finite"):
        trainer.step(feeds([[1]]), lr=2e37)
    trainer.step(feeds([[1]]), lr=2e36)
    assert trainer["w"].item() == pytest.approx(-3.32e38)


@pytest.mark.parametrize("option", [{"momentum": 8}, {"weight_decay": 9}])
def test_state_that_grows_step_by_step_is_stopped_just_short_of_overflow(client, option):
    trainer = fed_gradient(client, np.ones((1, 1), "float32"), {"kind": "sgd", "lr": 1, **option})
    with pytest.raises(tensord.InvalidArgument, match="update would leave"):
        list(map(trainer.step, [feeds([[1]])] * 50))
    assert 1e37 < abs(trainer["w"].item()) < np.inf


def test_learning_goes_on_after_a_wild_batch(client):
    trainer = fed_gradient(client, np.zeros((1, 2), "float32"), {"kind": "adam", "lr": 0.5})
    with pytest.raises(tensord.InvalidArgument, match="optimizer's state for 'w' not finite"):
        trainer.step(feeds([[1e22, 1]]))
    trainer.step(feeds([[1, -1]]))
    np.testing.assert_allclose(trainer["w"], [[-0.5, 0.5]], 1e-5)


@pytest.mark.parametrize(
    ("optimizer", "dtype", "size"),
    [
        ({"kind": "sgd", "lr": 1e19}, "float32", 2e19),
        ({"kind": "adam", "lazy": True}, "float32", 1e22),
        ({"kind": "sgd", "lr": 1}, "float16", 4e4),
    ],
)
def test_rows_that_overflow_only_together_are_refused(client, optimizer, dtype, size):
    trainer = fed_gradient(client, np.zeros((9, 5), dtype), optimizer, sparse=True)
    before = state(trainer)
    with pytest.raises(tensord.InvalidArgument, match="'w' (is )?not finite"):
        trainer.step(feeds(np.full((2, 5), size), ids=[4, 4]))
    assert state(trainer) == before


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize(
    ("dtype", "fits", "overflows"), [("float16", 15, 16), ("bfloat16", 2.0**118, 2.0**119)]
)
def test_a_half_parameter_cannot_leave_its_range(client, dtype, fits, overflows, sparse):
    largest = ml_dtypes.finfo(HALVES[dtype]).max
    trainer = fed_gradient(client, np.full((1, 1), largest), {"kind": "sgd", "lr": 1}, sparse)
    push = feeds([[-1]], [0] if sparse else None)
    with pytest.raises(tensord.InvalidArgument, match="leave 'w' not finite"):
        trainer.step(push, lr=overflows)
    trainer.step(push, lr=fits)
    assert trainer["w"].item() == largest


def test_pending_sums_cannot_overflow(client):
    trainer = fed_gradient(client, np.zeros((1, 1), "float32"), "sgd", accumulate=3)
    trainer.step(feeds([[2e38]]))
    before = state(trainer)
    with pytest.raises(tensord.InvalidArgument, match="not finite"):
        trainer.step(feeds([[2e38]]))
    assert state(trainer) == before


def test_running_statistics_cannot_overflow(client):
    graph = Graph()
    x = graph.input("x", "float32", ["batch", 1])
    ones = [graph.variable(name, np.float32([1])) for name in ("scale", "bias", "mean", "variance")]
    graph.output(loss=graph.op("BatchNormalization", x, *ones, training_mode=1).mean())
    trainer = client.load(graph).trainer("loss", "sgd", params=["bias"])
    before = state(trainer)
    with pytest.raises(tensord.InvalidArgument, match="leave 'variance' not finite"):
        trainer.step({"x": np.float32([[1e25], [-1e25]])})
    assert state(trainer) == before


@pytest.mark.parametrize("sized", [True, False])
@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_a_graphs_own_update_keeps_its_infinities_and_adds_none(client, dtype, sized):
    graph = Graph()
    total, x = graph.variable("total", np.array([-np.inf, 1], dtype)), graph.input("x", dtype, [2])
    if not sized:
        x = graph.op("Compress", x, graph.op("Equal", x, x))
    graph.update(total, total + x)
    model, largest = client.load(graph), np.finfo(dtype).max
    model.run({"x": np.array([0, largest], dtype)})
    with pytest.raises(tensord.InvalidArgument, match="leave 'total' not finite"):
        model.run({"x": np.array([0, largest], dtype)})
    assert model["total"].tolist() == [-np.inf, largest]


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize(("dtype", "size"), [("float16", 2e4), ("float32", 1e38)])
def test_a_hook_that_would_overflow_is_taken_back(client, dtype, size, sparse):
    w = client.tensor(np.zeros((4, 2), dtype), requires_grad=True, name="w")
    graph = Graph()
    weights, total = graph.input("w", dtype, [4, 2]), graph.input("w@GRAD", dtype, [4, 2])
    graph.update(weights, weights - total * 2)
    client.call("grad.hook", name="w", graph=client.load(graph).name, when="reduced", clear=True)
    gradient = np.zeros((4, 2), dtype)
    gradient[3] = size
    gradient = RowSparse(gradient[3:], [3], 4) if sparse else gradient
    client.call("grad.accumulate", name="w", value=gradient)
    with pytest.raises(tensord.InvalidArgument, match="leave 'w' not finite"):
        client.call("grad.accumulate", name="w", value=gradient)
    np.testing.assert_allclose(w.numpy()[:, 0], [0, 0, 0, -2 * size], 1e-3)


def file_of(trainer, **changes):
    """The trainer's checkpoint, without the tensors that `changes` sets to None."""
    tensors = {name: trainer[name] for name in trainer.variables() if name not in ("@lr", "@place")}
    tensors |= {name.replace("_at_", "@"): value for name, value in changes.items()}
    return safetensors.numpy.save({k: v for k, v in tensors.items() if v is not None})


@pytest.mark.parametrize(
    "damage", [{"w_at_exp_avg_sq": np.inf}, {"w_at_exp_avg_sq": -1}, {"w_at_exp_avg": 1e38}]
)
def test_no_step_follows_from_a_loaded_state_that_is_spoilt(client, damage):
    trainer = fed_gradient(client, np.zeros((1, 1), "float32"), "adam")
    sound = file_of(trainer)
    trainer.restore(file_of(trainer, **{k: np.float32([[v]]) for k, v in damage.items()}))
    with pytest.raises(tensord.FailedPrecondition, match="the loaded 'w@exp_avg"):
        trainer.step(feeds([[1]]))
    trainer.restore(sound)
    trainer.step(feeds([[1]]))


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize(
    ("optimizer", "sparse"),
    [
        ({"kind": "sgd"}, False),
        ({"kind": "sgd"}, True),
        ({"kind": "sgd", "momentum": 0.5, "weight_decay": 0.1}, True),
        ({"kind": "adam", "lazy": True}, True),
        ({"kind": "adamw", "amsgrad": True}, False),
    ],
    ids=lambda value: name_of(value) if isinstance(value, dict) else f"sparse={value}",
)
def test_updates_too_small_for_a_half_add_up_as_in_float32(client, optimizer, sparse, dtype):
    trainer = fed_gradient(client, np.ones((2, 5), HALVES[dtype]), optimizer | {"lr": 1e-4}, sparse)
    theirs = torch.ones(2, 5, requires_grad=True)
    settings = {key: value for key, value in optimizer.items() if key not in ("kind", "lazy")}
    peer = OPTIMIZERS[optimizer["kind"]]([theirs], 1e-4, **settings)
    theirs.grad = torch.ones(2, 5)
    for _ in range(40):
        trainer.step(feeds(theirs.grad, [1, 0] if sparse else None))
        peer.step()
    np.testing.assert_allclose(trainer["w@master"], theirs.detach(), 1e-5)
    np.testing.assert_array_equal(trainer["w"], theirs.detach().numpy().astype(HALVES[dtype]))
    assert (trainer["w"] < 1).all()


def test_the_master_copy_is_saved_and_follows_whatever_writes_the_weights(client):
    def half(value):
        return np.full((1, 1), value, "float16")

    trainer = fed_gradient(client, half(1), {"kind": "sgd", "lr": 2**-14})

    def master_after_a_step():
        trainer.step(feeds([[1]]))
        return trainer["w@master"].item() + 2**-14

    assert master_after_a_step() == 1
    trainer.save("with-master")
    older, edited = file_of(trainer, w_at_master=None), file_of(trainer, w=half(3))
    trainer["w"] = half(2)
    assert master_after_a_step() == 2
    trainer.restore("with-master")
    assert master_after_a_step() == 1 - 2**-14
    trainer.restore(older)
    assert master_after_a_step() == 1
    trainer.restore(edited)
    assert master_after_a_step() == 3
    trainer.restore(safetensors.numpy.save({"w": half(4)}))
    assert master_after_a_step() == 4


@pytest.mark.cpu_only
def test_a_half_gradient_that_only_its_sum_over_rows_would_overflow_is_taken(client):
    graph = Graph()
    x = graph.input("x", "float16", ["batch", 2])
    graph.output(y=x @ graph.op("Transpose", graph.variable("w", np.ones((1, 2), "float16"))))
    trainer = client.load(graph).trainer("l1", {"kind": "sgd", "lr": 2**-10})
    trainer.step(
        {"x": np.full((1024, 2), 256, "float16"), "target": np.zeros((1024, 1), "float16")}
    )
    assert trainer["w"].tolist() == [[0.75, 0.75]]


@pytest.mark.cpu_only
def test_replicas_keep_one_master_copy(server):
    graph = {
        "inputs": [port("x", "n", 1, dtype="float16")],
        "variables": {"w": np.ones((1, 1), "float16")},
        "nodes": [node("MatMul", "x w", "y")],
        "outputs": ["y"],
    }
    clients = group_on(server, 2)
    for client in clients:
        make_trainer(client, graph, {"kind": "sgd", "lr": 2**-14}, {"kind": "l1", "output": "y"})
    clients[1].call("var.put", scope="trainer", name="w", value=np.float16([[2]]))
    batch = {"x": np.float16([[1]]), "target": np.float16([[0]])}
    call_all(clients, "graph.run", {"graph": "trainer", "feeds": batch})
    assert_identical(clients)
    assert clients[0].model("trainer")["w@master"].item() == 2 - 2**-14
