"""Trainers, apart from the optimizers' arithmetic."""

import numpy as np
import pytest

import tensord
from tensord import Graph, Ragged
from tests.support.variables import state

SGD = {"kind": "sgd", "lr": 0.1}
ADAM = {"kind": "adam", "lr": 0.01}
BATCH = {"x": np.float32([[1, 2], [3, -4]]), "target": [0, 2]}


def linear(after=lambda graph, y: y, dtype="float32"):
    graph = Graph()
    w = graph.variable("w", np.arange(6).reshape(2, 3) / 8, dtype)
    b = graph.variable("b", np.zeros(3), dtype)
    graph.output(y=after(graph, graph.input("x", dtype, ["batch", 2]) @ w + b))
    return graph


def dropout(graph, y):
    return graph.op("Dropout", y, np.float32(0.5), np.True_)


def log_softmax(y):
    return y - np.log(np.exp(y).sum(-1, keepdims=True))


def test_a_trainer_adds_a_target_gives_a_loss_and_leaves_its_source_alone(client):
    model = client.load(linear())
    before = state(model)
    trainer = model.trainer("cross_entropy", ADAM)
    assert sorted(trainer.params) == ["b", "w"]
    assert (list(trainer.inputs), list(trainer.outputs)) == (["x", "target"], ["loss"])
    assert trainer.inputs["target"]["dtype"] == "int64"
    losses = [trainer.step(BATCH) for _ in range(3)]
    assert losses[0] > losses[1] > losses[2]
    assert state(model) == before
    found = client.model(trainer.name)
    assert (found.steps, found.params) == (3, trainer.params)


def test_a_trainer_in_python_trains_only_when_it_is_told_to(client, tmp_path):
    trainer = client.load(linear()).trainer("cross_entropy", SGD)
    before = state(trainer)
    trainer.run(BATCH)
    trainer.submit(BATCH).result()
    trainer.profile(BATCH, tmp_path / "trace.json")
    loss = trainer.remote(BATCH, fetch="loss")["loss"].item()
    assert state(trainer) == before
    assert trainer.run(BATCH, mode="train")["loss"] == pytest.approx(loss)
    assert trainer.steps == 1


def test_a_step_can_fetch_and_store_what_its_forward_pass_computed(client):
    model = client.load(linear())
    trainer = model.trainer("cross_entropy", SGD)
    result = trainer.run(BATCH, mode="train", fetch=["y"], store={"loss": "kept"})
    np.testing.assert_allclose(result["y"], model(BATCH["x"])["y"])
    expected = -log_softmax(result["y"])[[0, 1], BATCH["target"]].mean()
    assert client.variable("kept").item() == pytest.approx(expected)


def test_a_graph_can_compute_its_own_loss(client):
    graph = Graph()
    a, b = graph.variable("a", np.float32([1, 2])), graph.variable("b", np.float32([30, 40]))
    graph.variable("unused", np.float32([7]))
    graph.output(loss=(a * b).sum())
    trainer = client.load(graph).trainer("loss", {"kind": "sgd", "lr": 1, "weight_decay": 0.5})
    assert trainer.step({}) == 110
    weights = {name: value.tolist() for name, value in trainer.weights().items()}
    assert weights == {"a": [-29.5, -39], "b": [14, 18], "unused": [7]}


def test_classes_can_lie_on_the_last_axis_and_any_index_can_be_ignored(client):
    scores = np.random.default_rng(0).normal(size=(2, 3, 4)).astype("f4")
    graph = Graph()
    graph.output(y=graph.variable("scores", scores))
    loss = {"kind": "cross_entropy", "output": "y", "target": "t", "axis": -1, "ignore_index": 0}
    trainer = client.load(graph).trainer(loss, SGD)
    expected = -log_softmax(scores)[[0, 1], [1, 2], [3, 1]].mean()
    assert trainer.step({"t": [[0, 3, 0], [0, 0, 1]]}) == pytest.approx(expected)
    before = trainer["scores"]
    assert trainer.step({"t": np.zeros((2, 3), int)}) == 0
    np.testing.assert_array_equal(trainer["scores"], before)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_mask_of_infinities_survives_as_a_parameter(client, dtype):
    def masked(graph, y):
        return y + graph.variable("mask", [0, -np.inf, 0], dtype)

    trainer = client.load(linear(masked, dtype)).trainer("cross_entropy", ADAM)
    assert trainer.step(BATCH) > trainer.step(BATCH)
    assert trainer["mask"][1] == -np.inf


def test_publishing_takes_a_snapshot_of_the_form_that_evaluates(start_server):
    client = start_server().connect()
    trainer = client.load(linear(dropout)).trainer("cross_entropy", SGD)
    trainer.step(BATCH)
    expected = BATCH["x"] @ trainer["w"] + trainer["b"]
    trainer.publish("snapshot")
    trainer.step(BATCH)
    published = client.model("snapshot")
    assert (list(published.inputs), sorted(published.variables())) == (["x"], ["b", "w"])
    np.testing.assert_allclose(published(BATCH["x"])["y"], expected, rtol=1e-6)


def test_an_input_can_be_the_target(client):
    graph = Graph()
    graph.output(y=graph.input("x", "float32", ["n"]) * graph.variable("w", np.float32([3])))
    trainer = client.load(graph).trainer({"kind": "mse", "output": "y", "target": "x"}, SGD)
    assert trainer.step({"x": [1, 2]}) == 10


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x": [[np.nan, 1], [1, 1]]}, "the loss is not finite"),
        ({"x": [[0, 0], [1, 1]]}, "the gradient of '[wb]' is not finite"),
        ({"target": [0, 3]}, "3"),
        ({"target": [0]}, "target"),
    ],
)
def test_a_failed_step_says_why_and_changes_nothing(client, change, message):
    model = client.load(linear(lambda graph, y: abs(y).sqrt()))
    trainer = model.trainer("cross_entropy", ADAM)
    trainer.step(BATCH)
    trainer["b"] = [0, 0, 0]
    before = state(trainer)
    with pytest.raises(tensord.InvalidArgument, match=message):
        trainer.step(BATCH | change)
    assert state(trainer) == before


@pytest.mark.threaded
def test_a_step_that_is_stopped_at_any_moment_is_whole_or_absent(client):
    graph = Graph()
    w = graph.variable("w", np.full((512, 512), 0.01, "f4"))
    graph.output(y=graph.input("x", "float32", [256, 512]) @ w)
    model = client.load(graph)
    stopped, whole = (model.trainer("mse", ADAM, seed=0) for _ in range(2))
    batch = {name: client.tensor(np.ones((256, 512), "f4")) for name in ("x", "target")}
    client.synchronize()
    refused = 0
    for deadline_ms in [*range(1, 12), None]:
        reply = stopped.submit(batch, mode="train", deadline_ms=deadline_ms)
        if deadline_ms in (3, 6, 9):
            reply.cancel()
        try:
            reply.result()
            whole.step(batch)
        except (tensord.Cancelled, tensord.DeadlineExceeded):
            refused += 1
    assert state(stopped) == state(whole)
    assert stopped["@step"] == 12 - refused


def test_dropout_differs_from_step_to_step_and_repeats_with_the_seed(client):
    model, batch = client.load(linear(dropout)), {"x": np.ones((64, 2)), "target": [1] * 64}

    def losses(seed):
        trainer = model.trainer("cross_entropy", SGD, seed=seed)
        return [trainer.step(batch, lr=0) for _ in range(3)]

    assert len({*losses(1), *losses(2)}) == 6
    assert losses(1) == losses(1)


def dropout_in_a_branch(graph, y):
    function = graph.function("drop")
    function.output(dropped=dropout(function, function.input("v", "float32", ["n", 3])))
    yes, no = graph.subgraph(), graph.subgraph()
    yes.output(called=yes.op("Call", y, function="drop"))
    no.output(direct=dropout(no, y))
    return graph.op("If", y.sum() > 0, then_branch=yes, else_branch=no)


@pytest.mark.parametrize("after", [dropout, dropout_in_a_branch])
def test_evaluation_uses_the_current_weights_without_dropout_target_or_update(client, after):
    trainer = client.load(linear(after)).trainer("cross_entropy", ADAM, params=["w"])
    for bias in (1, -50):
        trainer.step(BATCH)
        trainer["b"] = [bias] * 3
        before = state(trainer)
        expected = BATCH["x"] @ trainer["w"] + bias
        np.testing.assert_allclose(trainer(x=BATCH["x"])["y"], expected, rtol=1e-6)
        loss = trainer.run(BATCH, fetch=["loss"])["loss"]
        assert loss == pytest.approx(-log_softmax(expected)[[0, 1], [0, 2]].mean(), rel=1e-4)
        assert state(trainer) == before


def test_batch_norm_keeps_running_statistics_and_evaluates_with_them(client):
    graph = Graph()
    starts = {"scale": 1, "shift": 0, "mean": 0, "variance": 1}
    variables = [graph.variable(name, np.full(2, start, "f4")) for name, start in starts.items()]
    x = graph.input("x", "float32", ["batch", 2])
    graph.output(y=graph.op("BatchNormalization", x, *variables, training_mode=1, momentum=0.75))
    trainer = client.load(graph).trainer("mse", SGD)
    assert sorted(trainer.params) == ["scale", "shift"]
    x = BATCH["x"]
    assert trainer.step({"x": x, "target": np.zeros((2, 2))}) == pytest.approx(1, rel=1e-4)
    w = trainer.weights()
    np.testing.assert_allclose(w["mean"], 0.25 * x.mean(0))
    np.testing.assert_allclose(w["variance"], 0.75 + 0.25 * x.var(0))
    expected = (x - w["mean"]) / np.sqrt(w["variance"] + 1e-5) * w["scale"] + w["shift"]
    np.testing.assert_allclose(trainer(x=x)["y"], expected, rtol=1e-5)


def test_the_source_graph_s_own_updates_run_with_each_step(client):
    def count_runs(graph, y):
        runs = graph.variable("runs", np.float32([0]))
        graph.update(runs, runs + 1)
        return y

    trainer = client.load(linear(count_runs)).trainer("cross_entropy", SGD)
    trainer.step(BATCH)
    trainer(x=BATCH["x"])
    assert (sorted(trainer.params), trainer["runs"]) == (["b", "w"], 1)


def test_a_step_passes_through_a_branch_that_is_chosen_as_it_runs(client):
    graph = Graph()
    x = graph.input("x", "float32", ["n"])
    a, b = graph.variable("a", np.float32([2])), graph.variable("b", np.float32([3]))
    yes, no = graph.subgraph(), graph.subgraph()
    yes.output(first=yes.op("Mul", x, a))
    no.output(second=no.op("Mul", x, b * b))
    graph.output(loss=graph.op("If", x.sum() > 0, then_branch=yes, else_branch=no).sum())
    trainer = client.load(graph).trainer("loss", {"kind": "sgd", "lr": 1})
    assert (trainer.step({"x": [1, 4]}), trainer["a"], trainer["b"]) == (10, -3, 3)
    assert (trainer.step({"x": [-1]}), trainer["a"], trainer["b"]) == (-9, -3, 9)


def without_a_gradient(graph, x):
    body = {"inputs": ["item"], "nodes": [], "outputs": ["item"]}
    mapped = graph.op("SequenceMap", graph.op("SequenceConstruct", x), body=body)
    return graph.op("SequenceAt", mapped, np.int64(0))


def no_gradient_in_a_branch(condition):
    graph = Graph()
    x, w = graph.input("x", "float32", [1]), graph.variable("w", np.float32([2]))
    yes, no = graph.subgraph(), graph.subgraph()
    yes.output(first=yes.op("Mul", x, w))
    no.output(second=without_a_gradient(no, w))
    graph.output(loss=graph.op("If", condition(graph, x), then_branch=yes, else_branch=no).sum())
    return graph


def test_an_op_without_a_gradient_in_a_branch_that_data_may_choose_is_refused_at_once(client):
    model = client.load(no_gradient_in_a_branch(lambda graph, x: x.sum() > 0))
    with pytest.raises(tensord.Unsupported, match="SequenceMap has no gradient"):
        model.trainer("loss", SGD)


def test_a_branch_that_the_client_never_picks_needs_no_gradient(client):
    model = client.load(no_gradient_in_a_branch(lambda graph, x: graph.input("trains", "bool", [])))
    trainer = model.trainer("loss", SGD)
    assert trainer.step({"x": [3], "trains": True}) == 6
    with pytest.raises(tensord.Unsupported, match="SequenceMap has no gradient"):
        trainer.step({"x": [3], "trains": False})


def test_a_model_whose_last_layer_was_replaced_trains_on_targets_of_the_new_shape(client):
    model = client.load(linear())
    for name, shape in {"w": (2, 5), "b": 5}.items():
        client.call("var.put", scope=model.name, name=name, value=np.zeros(shape, "float32"))
    assert model.trainer("mse", SGD).step({"x": [[1, 2]], "target": np.ones((1, 5))}) == 1


def test_adam_with_decoupled_weight_decay_is_adamw(client):
    model, decay = client.load(linear()), {"weight_decay": 0.5}
    weights = []
    for options in ({"decoupled_weight_decay": True}, {"kind": "adamw"}, {}):
        trainer = model.trainer("cross_entropy", {**ADAM, **decay, **options})
        trainer.step(BATCH)
        weights.append(trainer["w"].tolist())
    assert weights[0] == weights[1] != weights[2]


def test_a_step_passes_through_shapes_that_depend_on_data(client):
    graph = Graph()
    x = graph.input("x", "float32", [4])
    kept = graph.op("Compress", x * graph.variable("w", np.float32([1, 1, 1, 1])), x > 0)
    graph.output(loss=(kept * kept * kept.argmax(0).astype("float32")).sum())
    trainer = client.load(graph).trainer("loss", {"kind": "sgd", "lr": 1})
    assert trainer.step({"x": [1, -1, 2, -5]}) == 5
    assert trainer["w"].tolist() == [-1, 1, -7, 1]
    assert [s["op"] for s in trainer.explain()["steps"] if s["commits"]] == ["OptimizerUpdate"]


def bag_of_words(height, ragged):
    graph = Graph()
    table = graph.variable("table", np.zeros((height, 8), "f4"))
    ids = graph.input("ids", "int64", ["n"] if ragged else ["n", 2], lod_level=int(ragged))
    rows = graph.op("Gather", table, ids)
    graph.output(y=graph.op("RaggedPool", rows, mode="sum") if ragged else rows.sum(1))
    return graph


@pytest.mark.parametrize("ragged", [False, True])
@pytest.mark.parametrize("optimizer", [SGD, ADAM | {"lazy": True}], ids=["sgd", "lazy"])
def test_a_step_on_a_large_table_touches_only_its_rows(client, optimizer, ragged):
    trainer = client.load(bag_of_words(200_000, ragged)).trainer("mse", optimizer)
    ids = np.int64([[7, 199_999], [7, 7]])
    trainer.step({"ids": Ragged.from_segments(ids) if ragged else ids, "target": np.ones((2, 8))})
    table = trainer["table"]
    assert np.flatnonzero(table.any(1)).tolist() == [7, 199_999]
    expected = [0.0375, 0.0125] if optimizer is SGD else [0.01, 0.01]
    assert table[[7, 199_999], 0] == pytest.approx(expected, rel=1e-5)
    plan = trainer.explain({"ids": [2] if ragged else [1, 2], "target": [1, 8]})
    large = [value for value in plan["values"] if value.get("shape", [])[:1] == [200_000]]
    assert {value["home"] for value in large} == {"input", "variable"}


def test_an_empty_batch_touches_no_row(client):
    trainer = client.load(bag_of_words(10, False)).trainer("mse", SGD)
    assert trainer.step({"ids": np.zeros((0, 2), int), "target": np.zeros((0, 8))}) == 0
    assert not trainer["table"].any()


@pytest.mark.parametrize("order", [1, -1])
def test_a_table_tied_to_a_product_is_updated_by_both_gradients(client, order):
    graph = Graph()
    table = graph.variable("table", np.ones((3, 2), "f4"))
    parts = [lambda: graph.op("Gather", table, [2, 2]).sum(), lambda: (table @ [1, 10]).sum()]
    first, second = (part() for part in parts[::order])
    graph.output(loss=first + second)
    trainer = client.load(graph).trainer("loss", {"kind": "sgd", "lr": 1})
    trainer.step({})
    assert trainer["table"].tolist() == [[0, -9], [0, -9], [-2, -11]]


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_half_weights_have_float32_state(client, dtype):
    half, full = (
        client.load(linear(dtype=each)).trainer("cross_entropy", ADAM)
        for each in (dtype, "float32")
    )
    for _ in range(3):
        assert half.step(BATCH) == pytest.approx(full.step(BATCH), rel=0.03)
    assert (half["w"].dtype.name, half["w@exp_avg"].dtype.name) == (dtype, "float32")


@pytest.mark.cpu_only
def test_evaluating_and_stepping_in_turn_copy_no_weights(start_server):
    client = start_server().connect()
    graph = Graph()
    w = graph.variable("w", np.ones((1024, 1024), "f4"))
    graph.output(y=graph.input("x", "float32", [1, 1024]) @ w)
    trainer = client.load(graph).trainer("mse", SGD)
    batch = {"x": np.zeros((1, 1024)), "target": np.zeros((1, 1024))}
    trainer.step(batch)
    before = client.stats()["tensor_bytes"]
    for _ in range(2):
        trainer(x=batch["x"])
        trainer.step(batch)
    assert client.stats()["tensor_bytes"] < before + 1024 * 1024


@pytest.mark.cpu_only
def test_memory_is_flat_over_10_000_steps(start_server):
    client = start_server().connect()
    trainer = client.load(linear(dropout)).trainer("cross_entropy", ADAM, clip_norm=1)
    feeds, live = {name: client.tensor(value) for name, value in BATCH.items()}, []
    for _ in range(50):
        for reply in [trainer.submit(feeds, mode="train", lr=0.001) for _ in range(200)]:
            reply.result()
        live.append(client.stats()["tensor_bytes"])
    assert trainer["@step"] == 10_000
    assert max(live[25:]) <= max(live[:25])


@pytest.mark.parametrize(
    ("after", "error", "message"),
    [
        (without_a_gradient, tensord.Unsupported, "SequenceMap has no gradient"),
        (lambda graph, y: y.detach(), tensord.InvalidArgument, "no gradient reaches"),
        (lambda graph, y: y.sum(), tensord.InvalidArgument, "axis"),
    ],
)
def test_a_graph_that_cannot_be_trained_is_refused_at_once(client, after, error, message):
    with pytest.raises(error, match=message):
        client.load(linear(after)).trainer("cross_entropy", SGD)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"optimizer": {"kind": "lion"}}, tensord.InvalidArgument, "adamw"),
        ({"optimizer": {}}, tensord.InvalidArgument, "kind"),
        ({"optimizer": SGD | {"eps": 1}}, tensord.InvalidArgument, "eps"),
        ({"optimizer": SGD | {"lr": -1}}, tensord.InvalidArgument, "'lr'"),
        ({"optimizer": SGD | {"lr": float("nan")}}, tensord.InvalidArgument, "'lr'"),
        ({"optimizer": SGD | {"lr": "fast"}}, tensord.InvalidType, "lr"),
        ({"optimizer": SGD | {"nesterov": True}}, tensord.InvalidArgument, "needs a momentum"),
        ({"optimizer": ADAM | {"betas": [0.9, 1]}}, tensord.InvalidArgument, "betas"),
        ({"optimizer": ADAM | {"betas": [0.9]}}, tensord.InvalidArgument, "betas"),
        ({"optimizer": ADAM | {"lazy": True}, "accumulate": 2}, tensord.Unsupported, "lazy"),
        ({"accumulate": 0}, tensord.InvalidArgument, "accumulate"),
        ({"params": []}, tensord.InvalidArgument, "no parameter"),
        ({"params": ["w", "b", "w"]}, tensord.InvalidArgument, "'w' is repeated"),
        ({"params": ["absent"]}, tensord.NotFound, "'absent'"),
        ({"params": ["x"]}, tensord.InvalidType, "'x'"),
        ({"loss": "y"}, tensord.InvalidArgument, "one element"),
        ({"loss": "z"}, tensord.NotFound, "'z'"),
        ({"loss": 3}, tensord.InvalidType, "loss"),
        ({"loss": {"kind": "hinge", "output": "y"}}, tensord.InvalidArgument, "cross_entropy"),
        ({"graph": "absent"}, tensord.NotFound, "absent"),
    ],
)
def test_bad_arguments_are_refused_by_name(client, arguments, error, message):
    client.load(linear(), name="g")
    good = {"name": "t", "graph": "g", "loss": {"kind": "mse", "output": "y"}, "optimizer": SGD}
    with pytest.raises(error, match=message):
        client.call("train.create", **good | arguments)
    assert [graph["name"] for graph in client.call("graph.list")["graphs"]] == ["g"]


def test_options_of_a_step_are_checked(client):
    model = client.load(linear())
    trainer = model.trainer("cross_entropy", SGD)
    for options in ({"lr": float("inf")}, {"lr": 1e300}, {"mode": "test"}, {"grad": True}):
        with pytest.raises(tensord.InvalidArgument):
            trainer.run(BATCH, **{"mode": "train"} | options)
    with pytest.raises(tensord.InvalidArgument, match="trainer"):
        model.run({"x": BATCH["x"]}, lr=0.1)
    with pytest.raises(tensord.InvalidArgument):
        trainer["w"] = np.zeros((3, 3))
    with pytest.raises(tensord.InvalidArgument):
        trainer.step(BATCH | {"w": np.zeros((2, 3), "f4")})
    assert trainer["@step"] == 0
