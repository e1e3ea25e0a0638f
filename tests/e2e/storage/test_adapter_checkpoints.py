"""The checkpoint of a trainer that has adapters holds what it trains, and digests of the rest."""

import hashlib

import numpy as np
import pytest
import safetensors
import safetensors.numpy

import tensord
from tests.support.graphs import node, port
from tests.support.paths import STORED_FORMATS
from tests.support.variables import state

W = np.linspace(-1, 1, 32 * 24, dtype="float32").reshape(32, 24)
BIAS = np.arange(24, dtype="float32")
BATCH = {"x": np.eye(4, 32, dtype="float32"), "target": np.ones((4, 24), "float32")}


def adapted(client, w=W, bias=BIAS):
    graph = {
        "inputs": [port("x", "n", 32)],
        "variables": {"w": w, "bias": bias},
        "nodes": [node("MatMul", "x w", "product"), node("Add", "product bias", "y")],
        "outputs": ["y"],
    }
    client.call("graph.load", name="base", graph=graph)
    return client.model("base").adapt(rank=2, seed=0)


def trained(client, steps=2, **options):
    trainer = adapted(client).trainer("mse", "adam", seed=1, **options)
    for _ in range(steps):
        trainer.step(BATCH)
    return trainer


def saved(server, trainer):
    """The names of the tensors in its checkpoint, and the metadata."""
    trainer.save("adapters")
    path = server.data_dir / "default/checkpoints/adapters.safetensors"
    with safetensors.safe_open(path, "np") as file:
        return set(file.keys()), file.metadata()


def test_it_holds_the_adapters_their_state_and_digests_of_the_rest(server, client):
    trainer = trained(client)
    names, metadata = saved(server, trainer)
    params = client.call("graph.describe", graph=trainer.name)["params"]
    slots = {name + slot for name in params for slot in ("", "@exp_avg", "@exp_avg_sq")}
    assert len(params) == 2
    assert names == slots | {"@step", "@random"}
    assert metadata["tensord.format"] == "3"
    assert metadata["tensord.frozen.w"] == f"float32 32 24 sha256:{hashlib.sha256(W).hexdigest()}"


def test_a_new_trainer_resumes_from_it_and_a_model_loads_it(client):
    first, second, model = trained(client), trained(client, steps=0), adapted(client)
    first.save("adapters", {"epoch": "1"})
    complete = {"step": 2, "metadata": {"epoch": "1"}, "missing": [], "unexpected": []}
    assert second.restore("adapters") == model.restore("adapters") == complete
    outputs = [each(x=BATCH["x"])["y"] for each in (model, first)]
    np.testing.assert_allclose(*outputs, rtol=1e-6)
    assert second.step(BATCH) == first.step(BATCH)
    assert state(second) == state(first)


@pytest.mark.parametrize("as_trainer", [True, False])
def test_other_frozen_weights_are_refused_unless_strict_is_off(client, as_trainer):
    trainer = trained(client)
    trainer.save("adapters")
    other = adapted(client, w=W + 1)
    other = other.trainer("mse", "adam") if as_trainer else other
    before = state(other)
    with pytest.raises(tensord.InvalidArgument, match=r"other frozen weights.*: 'w';"):
        other.restore("adapters")
    assert state(other) == before
    assert other.restore("adapters", strict=False)["missing"] == ["w"]
    for name in client.call("graph.describe", graph=trainer.name)["params"]:
        np.testing.assert_array_equal(other[name], trainer[name])


def test_a_frozen_variable_that_a_client_wrote_is_saved_from_then_on(server, client):
    trainer = trained(client)
    trainer["bias"] = -BIAS
    for _ in range(2):
        names, metadata = saved(server, trainer)
        assert "bias" in names and "w" not in names and "tensord.frozen.bias" not in metadata
        trainer = trained(client, steps=0)
        trainer.restore("adapters")
        np.testing.assert_array_equal(trainer["bias"], -BIAS)


def test_a_weight_that_a_step_changes_in_place_is_hashed_again(server, client):
    """This trainer trains the bias too, so the bias matches the checkpoint's only at first."""
    trainer = trained(client)
    trainer.save("adapters")
    params = [*client.call("graph.describe", graph=trainer.name)["params"], "bias"]
    other = adapted(client).trainer("mse", {"kind": "sgd", "lr": 0.0}, params=params)
    other.step(BATCH)
    assert "bias" not in other.restore("adapters", strict=False)["missing"]
    other.step(BATCH, lr=0.1)
    assert "bias" in other.restore("adapters", strict=False)["missing"]


def test_a_checkpoint_of_format_3_still_loads(client):
    fixture = STORED_FORMATS / "checkpoint-version-3.safetensors"
    trainer = trained(client, steps=0)
    assert trainer.restore(fixture)["step"] == 2
    for name, value in safetensors.numpy.load_file(fixture).items():
        np.testing.assert_array_equal(trainer[name], value)


def test_a_matrix_of_an_adapter_is_saved_although_it_is_not_trained(client):
    first = trained(client, params=["lora_B.weight"])
    first.save("adapters")
    second = client.model("base").adapt(rank=2, seed=1).trainer("mse", "adam", params=first.params)
    second.restore("adapters")
    assert second.step(BATCH) == first.step(BATCH)


def test_another_alpha_is_refused_unless_strict_is_off(client):
    trainer = trained(client)
    trainer.save("adapters")
    other = client.model("base").adapt(rank=2, alpha=16)
    with pytest.raises(tensord.InvalidArgument, match="alpha / rank = 1, and here that is 8"):
        other.restore("adapters")
    assert not other["w.lora_B.weight"].any()
    other.restore("adapters", strict=False)
    np.testing.assert_array_equal(other["w.lora_B.weight"], trainer["w.lora_B.weight"])
