"""Small models of each of the benchmarks' kinds stay on the GPU, and agree with the CPU."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import tensord
from tests.support.gpu import cuda_graphs, traced
from tests.support.products import SPELLINGS, Net, attend


@pytest.fixture(scope="module")
def workloads(gpu_environment):
    from tests.bench import models  # slow to import, so not where the tests are skipped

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
    # The exporter's optimizer folds batch norms away, and they can then not be trained.
    file = workload.onnx(for_training=kind == "resnet")
    trainers = [client.load(file).trainer("cross_entropy", optimizer) for client in (gpu, cpu)]
    assert_allclose(*([trainer.step(batch) for _ in range(6)] for trainer in trainers), rtol=3e-4)

    for model, values in [(on_gpu, feeds), (trainers[0], batch)]:
        steps = model.explain({name: x.shape for name, x in values.items()})["steps"]
        assert {(step["device"], step["kernel"]) for step in steps} == {(device, "default")}
    captures, failed_captures, replays = cuda_graphs(gpu)
    assert failed_captures == 0
    assert replays > captures >= 2


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_attention_reads_its_heads_where_they_are(gpu, spelling):
    net = Net(gpu)
    ops = net.check(attend(net, 13, 13, lambda q, k: SPELLINGS[spelling](net, q, k, 13, 13)))
    assert ops[0] == ops[-1] == "Product"
    net.check_gradients()


def test_constant_filters_are_reordered_once(workloads, gpu):
    steps = gpu.load(workloads["cnn"].onnx()).explain({"x": (3, 1, 28, 28)})["steps"]
    # The first has one channel, and so only one order.
    assert [s["attrs"].get("taps_first") for s in steps if s["op"] == "Convolve"] == [None, 1]


def test_a_weights_gradient_takes_no_more_products_for_a_larger_batch(start_server, standin):
    server = start_server(env=standin | {"STANDIN_TRACE": "1"})
    random = np.random.default_rng(0)
    weight = random.normal(size=(8, 64)).astype("float32")

    def step(device, size):
        graph = tensord.Graph()
        y = graph.input("x", "float32", ["n", 64, 8]) @ graph.variable("w", weight)
        graph.output(y=graph.op("Transpose", y, perm=[0, 2, 1]))
        model = server.connect(device=device).load(graph)
        trainer = model.trainer("cross_entropy", {"kind": "sgd", "lr": 1.0})
        x = np.sin(np.arange(size * 512, dtype="float32")).reshape(size, 64, 8)
        batch = {"x": x, "target": np.ones((size, 64), "int64")}
        return traced(server, lambda: trainer.step(batch))["gemm"], model["w"]

    (few, _), (many, on_gpu) = step("cuda:1", 4), step("cuda:1", 9)
    assert few == many == 2
    assert_allclose(on_gpu, step("cpu", 9)[1], atol=1e-5)
