"""Small models of each of the benchmarks' kinds stay on the GPU, and agree with the CPU."""

import sys
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose


@pytest.fixture(scope="module")
def workloads(gpu_environment):
    sys.path.append(str(Path(__file__).parents[1] / "bench"))
    import models

    auto, text = models.transformers, (models.sentences, (2, 16))
    small = {"vocab_size": 1000, "num_labels": models.CLASSES}
    decoder = {"n_layer": 1, "n_embd": 32, "n_head": 2, "use_cache": False, "vocab_size": 1000}
    blocks = {"layer_type": "basic", "depths": [1, 1], "hidden_sizes": [8, 16], "embedding_size": 8}
    kinds = [
        models.Workload(
            "small-bert",
            lambda: models.encoder(auto.AutoModelForSequenceClassification, 1, 32, 2, **small),
            *text,
        ),
        models.Workload(
            "small-gpt2",
            lambda: models.Text(models.from_config(models.BASE, "gpt2", **decoder)),
            *text,
        ),
        models.Workload(
            "small-resnet", lambda: models.classifier("resnet", **blocks), models.floats(3, 32, 32)
        ),
        models.Workload(
            "small-recommender",
            lambda: models.nn.Sequential(models.MeanOfRows(5000, 8), models.dense(8, 16, 10)),
            lambda batch, count: {"ids": models.torch.randint(5000, (batch, count))},
            (2, 16),
        ),
        models.WORKLOADS["mlp"],
        models.WORKLOADS["cnn"],
    ]
    return {kind.name.removeprefix("small-"): kind for kind in kinds}


@pytest.mark.parametrize("kind", ["mlp", "cnn", "resnet", "bert", "gpt2", "recommender"])
def test_no_step_falls_back_forward_or_backward(workloads, gpu, cpu, device, kind):
    workload = workloads[kind]
    feeds = {name: x.numpy() for name, x in workload.feeds(3, *workload.example[1:]).items()}
    on_gpu, on_cpu = (client.load(workload.onnx()) for client in (gpu, cpu))
    y = on_cpu.run(feeds)["y"]
    for _ in range(4):  # The last are replays.
        assert_allclose(on_gpu.run(feeds)["y"], y, atol=2e-5 * np.abs(y).max())

    batch = feeds | {"target": np.ones(np.delete(y.shape, 1), "int64")}
    optimizer = {"kind": "sgd" if kind == "recommender" else "adam", "lr": 1e-4}
    trainers = [model.trainer("cross_entropy", optimizer) for model in (on_gpu, on_cpu)]
    assert_allclose(*([trainer.step(batch) for _ in range(6)] for trainer in trainers), rtol=3e-4)

    for model, values in [(on_gpu, feeds), (trainers[0], batch)]:
        steps = model.explain({name: x.shape for name, x in values.items()})["steps"]
        assert {(step["device"], step["kernel"]) for step in steps} == {(device, "default")}
