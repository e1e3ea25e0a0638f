"""Gradients and the trainer, as the Python package presents them."""

import numpy as np
import onnx_models
import pytest
import safetensors.numpy
from numpy.testing import assert_allclose, assert_array_equal

import tensord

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
