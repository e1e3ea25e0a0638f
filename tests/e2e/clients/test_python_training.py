"""Gradients and the trainer, as the Python package presents them."""

import dataclasses
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import safetensors.numpy
from numpy.testing import assert_allclose, assert_array_equal

import tensord
from tests.support import onnx_models, replicas

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(50, 4)).astype("float32")
DATA = {"x": X, "target": X[:, :3].argmax(1)}
ADAM = {"kind": "adam", "lr": 0.1}


@pytest.fixture
def model(client, tmp_path):
    return client.load(onnx_models.linear(tmp_path / "linear.onnx"))


def test_gradients_accumulate_until_they_are_zeroed(client):
    w = client.tensor([1.0, 2.0], requires_grad=True)
    for _ in range(2):
        (w * w * w.detach()).sum().backward()
    assert w.grad.numpy().tolist() == [4, 16]
    w.zero_grad()
    (w * 3).backward([1, 10])
    assert w.grad.numpy().tolist() == [3, 30]


def test_a_handwritten_descent_fits_a_line(client):
    x = client.tensor(X)
    w = client.tensor(np.zeros(4, "float32"), requires_grad=True)
    for _ in range(100):
        ((x @ w - X @ [1, -2, 3, 0]) ** 2).mean().backward()
        with tensord.no_grad():
            w -= 0.2 * w.grad
        client.zero_grad()
    assert_allclose(w.numpy(), [1, -2, 3, 0], atol=1e-3)


def test_nothing_is_recorded_under_no_grad_and_a_recorded_write_is_refused(client):
    w = client.tensor([2.0], requires_grad=True)
    with tensord.no_grad():
        constant = w * w
    (w * constant).sum().backward()
    assert w.grad.item() == 4
    w += 1
    with pytest.raises(tensord.FailedPrecondition):
        client.synchronize()
    w.assign([7])
    assert w.item() == 7


def test_a_gradient_flows_through_a_model(client, model):
    x = client.tensor(X[:2], requires_grad=True)
    model.remote({"x": x}, grad=True)["y"].sum().backward()
    assert_allclose(x.grad.numpy(), [onnx_models.WEIGHTS.sum(1)] * 2, atol=1e-6)


def test_fit_learns_shows_progress_and_leaves_the_model_alone(model, capsys):
    trainer = model.trainer("cross_entropy", ADAM)
    losses = trainer.fit(DATA, epochs=10, batch_size=16)
    assert len(losses) == trainer.steps == 40
    assert np.mean(trainer(X)["y"].argmax(1) == DATA["target"]) > 0.9
    assert_array_equal(model["w"], onnx_models.WEIGHTS)
    lines = capsys.readouterr().err.splitlines()
    assert len(lines) == 10
    assert lines[-1].startswith("epoch 10/10 [########################] 40/40 steps  loss 0.")


def test_a_resumed_fit_ends_where_an_unbroken_one_does(model):
    options = {"epochs": 3, "batch_size": 16, "progress": False}
    unbroken, first, second = (model.trainer("cross_entropy", ADAM) for _ in range(3))
    unbroken.fit(DATA, lr=lambda done: 0.1 - done / 20, **options)

    def interrupt(done):
        if done > 0.4:
            raise KeyboardInterrupt
        return 0.1 - done / 20

    with pytest.raises(KeyboardInterrupt):
        first.fit(DATA, lr=interrupt, **options)
    first.save("resumed-fit")
    second.restore("resumed-fit")
    assert len(second.fit(DATA, lr=lambda done: 0.1 - done / 20, resume=True, **options)) == 7
    assert_array_equal(second["w"], unbroken["w"])


def test_fit_in_a_loop_shuffles_as_one_long_fit_does(client, model):
    long, looped = (model.trainer("cross_entropy", ADAM) for _ in range(2))
    expected = long.fit(DATA, epochs=3, batch_size=16, progress=False)
    handles = [client.model(looped.name) for _ in range(3)]  # so that none can remember
    losses = [each.fit(DATA, batch_size=16, progress=False) for each in handles]
    assert np.concatenate(losses).tolist() == expected
    still = model.trainer("cross_entropy", {"kind": "sgd", "lr": 0})
    assert still.fit(DATA, progress=False) != still.fit(DATA, progress=False)


def row_counter(client):
    """A trainer whose weights are minus the number of times that it has seen each row."""
    graph = tensord.Graph()
    seen = graph.variable("seen", np.zeros(50, "float32"))[graph.input("row", "int64", ["n"])]
    graph.output(total=seen.sum())
    return client.load(graph).trainer("total", {"kind": "sgd", "lr": 1})


def stopped_within_an_epoch(client):
    def interrupt(done):
        if done > 0.6:
            raise KeyboardInterrupt
        return 1

    trainer = row_counter(client)
    with pytest.raises(KeyboardInterrupt):
        trainer.fit({"row": range(50)}, epochs=2, batch_size=4, lr=interrupt, progress=False)
    return trainer


@pytest.mark.parametrize("batch_size", [1, 7, 64])
def test_a_fit_resumed_with_another_batch_size_sees_each_row_once_an_epoch(client, batch_size):
    stopped_within_an_epoch(client).save("within")
    trainer = row_counter(client)
    trainer.restore("within")
    trainer.fit({"row": range(50)}, epochs=3, batch_size=batch_size, resume=True, progress=False)
    assert trainer["seen"].tolist() == [-3] * 50


def test_an_epoch_is_not_resumed_on_other_data(client):
    with pytest.raises(tensord.FailedPrecondition, match="epoch of 50 rows, and this data has 40"):
        stopped_within_an_epoch(client).fit({"row": range(40)}, epochs=2, resume=True)


def test_a_checkpoint_without_a_place_resumes_by_its_count_of_steps(client):
    first, second = row_counter(client), stopped_within_an_epoch(client)
    for start in (0, 10, 20):
        first.step({"row": range(start, start + 10)})
    first.save("placeless")
    second.restore("placeless")
    options = {"seed": None, "resume": True, "progress": False}
    with pytest.raises(tensord.FailedPrecondition, match="with the batch_size that it had"):
        second.fit({"row": range(50)}, batch_size=25, **options)
    second.fit({"row": range(50)}, batch_size=10, **options)
    assert second["seen"].tolist() == [-1] * 50


@pytest.mark.parametrize("place", [[0, 1], [0, 5, 5], [-1, 0, 5]])
def test_a_step_with_an_impossible_place_is_not_taken(model, place):
    trainer = model.trainer("cross_entropy", ADAM)
    with pytest.raises(tensord.InvalidArgument, match="place is"):
        trainer.step(DATA, place=place)
    assert trainer.steps == 0


def on_two_ranks(server, prepare, train):
    """What each rank's `train(trainer, rank)` comes to, as a future."""
    name = next(replicas.NAMES)

    def member(rank):
        client = server.connect()
        trainer = prepare(client, rank)
        client.join(name, server.address, rank=rank, size=2)
        return train(trainer, rank)

    with ThreadPoolExecutor(2) as pool:
        return [pool.submit(member, rank) for rank in range(2)]


@pytest.mark.cpu_only
@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (lambda rank: {"data": {"row": range(rank, 50, 2)}}, "the data differs"),
        (lambda rank: {"data": {"row": range(50)}, "seed": rank}, "differ in fit's"),
    ],
)
def test_ranks_that_would_share_out_different_batches_are_told_so(server, arguments, words):
    for outcome in on_two_ranks(
        server,
        lambda client, rank: row_counter(client),
        lambda trainer, rank: trainer.fit(**arguments(rank)),
    ):
        with pytest.raises(tensord.InvalidArgument, match=words):
            outcome.result()


@pytest.mark.cpu_only
def test_a_new_member_resumes_at_the_place_of_its_group(server):
    def train(trainer, rank):
        options = {"epochs": 2, "batch_size": 4, "resume": True, "progress": False}
        return trainer.fit({"row": range(50)}, lr=lambda done: 1 - done, **options)

    first, second = on_two_ranks(
        server, lambda client, rank: (row_counter, stopped_within_an_epoch)[rank](client), train
    )
    assert first.result() == second.result()
    assert len(first.result()) == 26 - 16


def test_weights_load_from_a_plain_safetensors_file(model, tmp_path):
    weights = {"w": np.ones((4, 3), "float32"), "b": np.zeros(3, "float32")}
    safetensors.numpy.save_file(weights, tmp_path / "weights.safetensors")
    model.restore(tmp_path / "weights.safetensors")
    assert model([[1, 2, 3, 4]])["y"].tolist() == [[10, 10, 10]]


def test_columns_of_different_lengths_are_refused(model):
    with pytest.raises(tensord.InvalidArgument, match="'x': 50, 'target': 49"):
        model.trainer("cross_entropy", ADAM).fit({"x": X, "target": DATA["target"][1:]})


def test_a_resumed_fit_counts_micro_batches(model):
    trainer = model.trainer("cross_entropy", ADAM, accumulate=2)
    trainer.fit(DATA, epochs=1, batch_size=10, progress=False)
    assert len(trainer.fit(DATA, epochs=3, batch_size=10, progress=False, resume=True)) == 10


def test_assign_refuses_another_dtype_or_shape_and_leaves_the_tensor_trainable(client):
    w = client.tensor([1.0, 2.0], requires_grad=True)
    for value in (0, [1, 2, 3], w.sum()):
        with pytest.raises(tensord.InvalidArgument, match=r"to a tensor of shape \(2,\)"):
            w.assign(value)
    with pytest.raises(tensord.InvalidType, match="int64 to a tensor of float32"):
        w.assign(client.tensor([1, 2]))
    w.assign(w + 1)
    (w * w).sum().backward()
    assert w.grad.numpy().tolist() == [4, 6]


def test_assign_takes_values_that_are_not_dense(client):
    for value in (tensord.RowSparse(X[:2], [4, 0], 5), tensord.Ragged(X[:2], [[0, 1, 2]])):
        tensor = client.tensor(value)
        tensor.assign(dataclasses.replace(value, data=X[2:4]))
        assert_array_equal(tensor.get().data, X[2:4])


def test_any_handle_knows_whether_a_gradient_flows_to_it(client):
    w = client.tensor([1.0], requires_grad=True, name="w")
    handles = (w, client.variable("w"), w * 2, w.detach(), client.tensor([1.0]))
    assert [each.requires_grad for each in handles] == [True, True, True, False, False]


@pytest.mark.parametrize("options", [{"fetch": ["y"]}, {"store": {"loss": "kept"}}])
def test_a_step_that_could_not_return_its_loss_is_not_taken(model, options):
    trainer = model.trainer("cross_entropy", ADAM)
    with pytest.raises(tensord.InvalidArgument, match="use run"):
        trainer.step(DATA, **options)
    assert trainer.steps == 0


def test_remote_gives_what_a_run_of_a_trainer_gives(client, model):
    made = model.trainer("cross_entropy", ADAM)
    for trainer in (made, client.model(made.name)):
        assert_array_equal(trainer.remote({"x": X})["y"].numpy(), trainer(X)["y"])
        assert list(trainer.remote(DATA)) == ["y"]
        before = trainer.run(DATA, fetch="loss")["loss"]
        assert trainer.remote(DATA, mode="train")["loss"].item() == pytest.approx(before)
    assert made.steps == 2


def test_steps_is_the_count_of_the_server(model):
    trainer = model.trainer("cross_entropy", ADAM)
    trainer.submit(DATA, mode="train")
    assert trainer.steps == 1
    trainer.restore(safetensors.numpy.save(model.weights()))
    assert trainer.steps == 1


def test_a_kind_a_name_and_a_rate_stand_for_a_map_a_list_and_a_schedule(model):
    short = model.trainer("cross_entropy", "adam", params="w")
    long = model.trainer("cross_entropy", ADAM, params=["w"])
    assert short.fit(DATA, lr=ADAM["lr"], progress=False) == long.fit(DATA, progress=False)


def test_save_says_that_it_writes_no_local_file(model, tmp_path):
    with pytest.raises(tensord.InvalidType, match="on the server, not a path"):
        model.save(tmp_path / "weights.safetensors")


def test_a_gradient_flows_past_constants_beside_an_op(client):
    graph = tensord.Graph()
    w = graph.variable("w", [0.0])
    graph.output(total=(graph.op("Identity", w) * 0.5 * -3 * 2).sum())
    trainer = client.load(graph).trainer("total", {"kind": "sgd", "lr": 1})
    trainer.step({})
    assert trainer["w"].tolist() == [3]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("training", [False, True])
def test_the_documented_exports_train_as_pytorch_does(client, tmp_path, training):
    torch = pytest.importorskip("torch")

    class Net(torch.nn.Sequential):
        """Tied weights, norms that start equal, a scalar parameter and a buffer."""

        def __init__(self, nn):
            norms = [kind(4) for kind in (nn.LayerNorm, nn.BatchNorm1d) * 2]
            super().__init__(nn.Embedding(9, 4), *norms, nn.Linear(4, 9, bias=False))
            self[-1].weight = self[0].weight
            self.scale = nn.Parameter(torch.tensor(0.5))
            self.register_buffer("fixed", torch.rand(9))

        def forward(self, x):
            return super().forward(x) * self.scale * self.fixed

    torch.manual_seed(0)
    module, (x, target) = Net(torch.nn).train(training), torch.randint(9, (2, 12))
    older = {"dynamo": False, "training": torch.onnx.TrainingMode.TRAINING}
    options = {**older, "do_constant_folding": False} if training else {"optimize": False}
    torch.onnx.export(module, (x,), tmp_path / "net.onnx", input_names=["x"], **options)
    model = client.load(tmp_path / "net.onnx")
    params = dict(module.named_parameters(remove_duplicate=False)).keys() & model.variables()
    trainer = model.trainer("cross_entropy", {"kind": "sgd", "lr": 0.1}, params=sorted(params))
    optimizer = torch.optim.SGD(module.parameters(), 0.1)
    for _ in range(5):
        loss = torch.nn.functional.cross_entropy(module(x), target)
        assert trainer.step({"x": x, "target": target}) == pytest.approx(loss.item(), rel=1e-5)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()


def test_a_linear_layers_default_weights_follow_from_its_name(client):
    def weight(name, **options):
        graph = tensord.Graph()
        graph.output(y=graph.linear(name, graph.input("x", "float32", ["n", 4]), 4, 3, **options))
        return client.load(graph)[f"{name}.weight"].tolist()

    assert weight("head") == weight("head", seed=2817783452) != weight("tail")
