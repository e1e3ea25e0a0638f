"""A graph calls other models, whose weights it shares."""

import numpy as np
import pytest

import tensord
from tests.fuzz.composition_seeds import composition_calls
from tests.support import onnx_models
from tests.support.graphs import counter, linear, node, port, trips
from tests.support.tiny_decoder import reference_greedy, tiny_decoder

RANDOM = np.random.default_rng(0)
W, V = RANDOM.standard_normal((2, 3, 3), "float32")
A, B = RANDOM.standard_normal((2, 4, 3), "float32")
SGD = {"kind": "sgd", "lr": 0.5}


def load(client, name, graph):
    client.call("graph.load", name=name, graph=graph)
    return client.model(name)


def calling(*nodes, inputs="x", outputs="y", entry=None, functions=None, **parts):
    """A graph whose function `f` is the model `m`."""
    return {
        "inputs": [port(name, "n", 3) for name in inputs.split()],
        "nodes": list(nodes),
        "outputs": outputs.split(),
        "functions": {"f": {"model": "m", **(entry or {})}, **(functions or {})},
        **parts,
    }


def call(inputs="x", outputs="y", function="f"):
    return node("Call", inputs, outputs, function=function)


def towers(client, model, second_name="f", **options):
    """Gives p = model(a) and q = model(b), and a loss of both."""
    graph = tensord.Graph()
    p = graph.call(model, graph.inputs_like(model, "a."), name="f", **options)["y"]
    q = graph.call(model, graph.inputs_like(model, "b."), name=second_name, **options)["y"]
    graph.output(p=p, q=q, loss=(p * graph.variable("gain", np.ones(1, "float32"))).sum() + q.sum())
    return client.load(graph)


def close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-5)


@pytest.fixture
def model(client):
    return load(client, "m", linear(W))


# ---- Running ----


def test_a_pipeline_is_planned_as_one_graph(client, model):
    graph = tensord.Graph()
    hidden = graph.call(model, name="first")["y"]
    second = load(client, "second", linear(V))
    graph.output(y=graph.call(second, name="second", x=hidden.relu())["y"])
    pipeline = client.load(graph)
    close(pipeline(x=A)["y"], np.maximum(A @ W, 0) @ V)
    assert pipeline.inputs == model.inputs
    assert list(pipeline.variables()) == ["first.w", "second.w"]
    assert not {"Relu", "Call", "Identity"} & {step["op"] for step in pipeline.explain()["steps"]}


@pytest.mark.parametrize("weights", [None, "int4"])
def test_calls_take_no_copy_of_the_weights(start_server, weights):
    client = start_server().connect(device=None)
    model = load(client, "m", linear(RANDOM.standard_normal((2048, 2048))))
    model = model.quantize(weights, name="m") if weights else model
    x = np.ones((1, 2048), "float32")
    expected = model(x=x)["y"]
    before = client.stats()["tensor_bytes"]
    graph = tensord.Graph()
    graph.output(p=graph.call(model, name="p")["y"], q=graph.call(model, name="q")["y"])
    np.testing.assert_array_equal(client.load(graph)(x=x)["q"], expected)
    assert client.stats()["tensor_bytes"] - before < 2048 * 2048 // 8


def test_a_graph_does_not_depend_on_the_model_afterwards(client, model):
    composed = load(client, "c", calling(call()))
    model["w"] = V
    close(composed(x=A)["y"], A @ W)
    composed["f.w"] = 2 * W
    close(model(x=A)["y"], A @ V)
    model.drop()
    close(composed(x=A)["y"], 2 * A @ W)


def test_a_published_composition_outlasts_its_model_and_the_server(start_server, tmp_path):
    server = start_server("--data-dir", tmp_path)
    client = server.connect()
    load(client, "own", linear(W)).publish("m")
    load(client, "own", linear(V)).publish("m")
    graph = calling(node("Neg", "x", "h"), call("h"), entry={"model": "m@1"})
    load(client, "c", graph).publish("composed", batch={"size": 4})
    client.call("graph.unpublish", name="m")
    server.stop()
    close(start_server("--data-dir", tmp_path).connect().model("composed")(x=A)["y"], -A @ W)


def test_a_composition_can_be_called_and_its_values_fetched(client):
    graph = linear(W)
    graph["nodes"][0]["name"] = "/layer/MatMul"
    load(client, "m", graph)
    load(client, "m", calling(call("x", "h"), call("h", "y")))
    twice = load(client, "c", calling(call()))
    assert list(twice.variables()) == ["f.f.w"]
    values = twice.run({"x": A}, fetch=["f.f.y", "f.f.y#2"])
    close(values["f.f.y"], A @ W)
    close(values["f.f.y#2"], A @ W @ W)
    assert all(step["node"] == "/f/f/layer/MatMul" for step in twice.explain()["steps"])


def test_a_composed_decoder_generates(client):
    graph = tensord.Graph()
    graph.output(**graph.call(client.load(tiny_decoder())))
    decoder = client.load(graph)
    assert list(decoder.generate([5, 17, 60], 8)) == reference_greedy(
        tiny_decoder(), [5, 17, 60], 8
    )
    assert "runs_alone" not in decoder.explain(generate=True)


def test_a_composition_is_quantized(client):
    weights = RANDOM.standard_normal((64, 64), "float32")
    composed = towers(client, load(client, "m", linear(weights)))
    quantized = composed.quantize("int8", samples={"a.x": weights, "b.x": -weights})
    assert quantized.report.quantized == ["f.w"]
    assert 0 < quantized.report.errors["q"].relative < 0.02


def test_a_composition_is_exported_with_one_copy_of_tied_weights(client, tmp_path):
    onnx, onnxruntime = pytest.importorskip("onnx"), pytest.importorskip("onnxruntime")
    graph = linear(W)
    graph["nodes"][0]["name"] = "/layer/MatMul"
    load(client, "m", graph)
    path = tmp_path / "model.onnx"
    load(client, "c", calling(call("x", "h"), call("h", "y"))).export(path)
    onnx.checker.check_model(path, full_check=True)
    assert [weight.name for weight in onnx.load(path).graph.initializer] == ["f.w"]
    close(onnxruntime.InferenceSession(path).run(None, {"x": A})[0], A @ W @ W)


def test_tied_towers_share_their_adapters(client):
    graph = linear(W)
    graph["nodes"][0]["name"] = "/layer/MatMul"
    trainer = towers(client, load(client, "m", graph)).adapt(2).trainer("loss", SGD)
    assert trainer.params == ["f.layer.lora_A.weight", "f.layer.lora_B.weight"]
    down = trainer["f.layer.lora_A.weight"]
    trainer.step({"a.x": A, "b.x": B})
    close(trainer["f.layer.lora_B.weight"], -0.5 * np.ones((3, 4)) @ (A + B) @ down.T)


def test_a_graph_reads_a_variable_of_its_model(client, model):
    tied = calling(call("x", "h"), node("Gemm", "h f.w", "y", transB=1))
    close(load(client, "c", tied)(x=A)["y"], A @ W @ W.T)


# ---- Nesting and names ----


def test_a_subgraph_calls_a_model_and_cannot_hide_its_names(client, model):
    body = {
        "inputs": ["trip", "going", "f.w"],
        "nodes": [node("Neg", "f.w", "f.y"), call("f.y", "next")],
        "outputs": ["going", "next"],
    }
    graph = calling(node("Loop", "trips yes x", "y", body=body))
    graph["variables"] = {"trips": np.array(3), "yes": np.array(True)}
    close(load(client, "c", graph)(x=A)["y"], -A @ W @ W @ W)


def test_functions_and_branches_call_a_model_from_python(client, model):
    graph = tensord.Graph()
    twice = graph.function("twice")
    twice.output(y=twice.call(model, x=twice.call(model)["y"])["y"])
    then, otherwise = graph.subgraph(), graph.subgraph()
    then.output(once=then.call(model)["y"])
    otherwise.output(again=otherwise.op("Call", graph.inputs["x"], function="twice"))
    flag = graph.input("flag", "bool", [])
    graph.output(y=graph.op("If", flag, then_branch=then, else_branch=otherwise))
    composed = client.load(graph)
    close(composed(x=A, flag=True)["y"], A @ W)
    close(composed(x=A, flag=False)["y"], A @ W @ W)
    assert list(composed.variables()) == ["model.w"]


def test_a_model_keeps_its_own_functions_and_subgraphs(client):
    inner = counter(step=2)
    scale = {
        "inputs": ["a", "unused"],
        "variables": {"ten": np.array(10)},
        "nodes": [{"op": "Mul", "inputs": {"B": "a", "A": "ten"}, "outputs": {"C": "y"}}],
        "outputs": ["y"],
    }
    inner |= {"functions": {"f": scale}, "nodes": [*inner["nodes"], call("y", "z")]}
    load(client, "m", inner | {"outputs": ["z"]})
    graph = calling(call("trips", "h"), call("h", "y")) | {"inputs": inner["inputs"]}
    assert load(client, "c", graph).run(trips(3))["y"] == 3 * 20 * 20


def test_a_nested_function_hides_a_model_of_its_name(client, model):
    negate = {"inputs": ["a"], "nodes": [node("Neg", "a", "b")], "outputs": ["b"]}
    outer = {"inputs": ["x"], "nodes": [call()], "outputs": ["y"], "functions": {"f": negate}}
    graph = calling(call("x", "h", "g"), call("h"), functions={"g": outer})
    close(load(client, "c", graph)(x=A)["y"], -A @ W)


def test_a_value_of_the_graph_keeps_a_name_that_one_of_the_model_would_take(client, model):
    graph = calling(call("f.y#2"), node("Neg", "x", "f.y"), node("Abs", "f.y", "f.y#2"))
    values = load(client, "c", graph).run({"x": A}, fetch=["y", "f.y"])
    close(values["y"], abs(A) @ W)
    close(values["f.y"], -A)


# ---- Arguments ----


@pytest.fixture
def two_ways(client):
    nodes = [node("Neg", "a", "p"), node("Add", "p b", "sum"), node("Abs", "sum", "q")]
    inputs = [port("a", "n", 3), port("b", "n", 3)]
    return load(client, "m", {"inputs": inputs, "nodes": nodes, "outputs": ["p", "q"]})


def test_an_input_may_be_left_out_or_be_a_constant(client, two_ways):
    graph = tensord.Graph()
    graph.output(p=graph.call(two_ways, b=None)["p"], q=graph.call(two_ways, b=B.tolist())["q"])
    composed = client.load(graph)
    assert list(composed.inputs) == ["a"]
    close(composed(a=A)["p"], -A)
    close(composed(a=A)["q"], abs(B - A))


@pytest.mark.parametrize("nodes", [[call("x", "p y")], [call("x", "p q"), node("Neg", "q", "y")]])
def test_an_input_that_is_needed_and_left_out_is_named(client, two_ways, nodes):
    with pytest.raises(
        tensord.InvalidArgument, match="the input b of f, which the call leaves out"
    ):
        load(client, "c", calling(*nodes))


@pytest.mark.parametrize(
    ("given", "error", "cause"),
    [
        (port("x", "n", 3, dtype="float64"), tensord.InvalidType, "float64, and must be float32"),
        (port("x", 3), tensord.InvalidArgument, "rank 1, and must have 2"),
        (port("x", "n", 5), tensord.InvalidArgument, "size 5 along axis 1, and must have 3"),
    ],
)
def test_an_argument_must_fit_the_model_s_port(client, model, given, error, cause):
    with pytest.raises(error, match=f"the input x of f.*{cause}"):
        load(client, "c", calling(call()) | {"inputs": [given]})


def test_a_free_size_is_checked_against_the_port_by_the_run(client, two_ways):
    composed = load(client, "c", calling(call()) | {"inputs": [port("x", "n", "width")]})
    close(composed(x=A)["y"], -A)
    with pytest.raises(tensord.InvalidArgument, match="the input a of f.*size 4 along axis 1"):
        composed(x=A.T)


# ---- Training ----


def test_a_head_trains_alone_on_a_frozen_model_or_with_it(client, model):
    for trainable in (False, True):
        graph = tensord.Graph()
        features = graph.call(model, name="encoder", trainable=trainable)["y"]
        graph.output(y=graph.linear("head", features, 3, 2, seed=0))
        trainer = client.load(graph).trainer("mse", SGD)
        weight, bias = trainer["head.weight"], trainer["head.bias"]
        assert weight.shape == (2, 3)
        assert 0 < abs(weight).max() <= 3**-0.5
        trainer.step({"x": A, "target": B[:, :2]})
        slope = 2 * (A @ W @ weight.T + bias - B[:, :2]) / 8
        close(trainer["head.weight"], weight - 0.5 * slope.T @ A @ W)
        close(trainer["encoder.w"], W - 0.5 * trainable * A.T @ slope @ weight)
    close(model["w"], W)


def test_towers_are_tied_by_one_name_and_part_under_two(client, model):
    by_a, by_b = A.T @ np.ones((4, 3)), B[:2].T @ np.ones((2, 3))
    feeds = {"a.x": A, "b.x": B[:2]}
    tied = towers(client, model).trainer("loss", SGD)
    tied.step(feeds)
    close(tied["f.w"], W - 0.5 * (by_a + by_b))
    untied = towers(client, model, "g").trainer("loss", SGD)
    untied.step(feeds)
    close(untied["f.w"], W - 0.5 * by_a)
    close(untied["g.w"], W - 0.5 * by_b)


@pytest.mark.parametrize("found_by_name", [False, True])
def test_a_trainer_is_called_with_its_current_weights(client, model, found_by_name):
    trainer = model.trainer("mse", SGD, name="t")
    trainer.step({"x": A, "target": B})
    weights = trainer["w"]
    graph = tensord.Graph()
    graph.output(**graph.call(client.model("t") if found_by_name else trainer))
    composed = client.load(graph)
    trainer.step({"x": A, "target": B})
    assert list(composed.inputs) == ["x"]
    close(composed(x=A)["y"], A @ weights)


def test_marks_come_along_and_the_graph_s_own_override_them(client):
    marks = [{"name": "w", "kind": "buffer"}, {"name": "tied", "kind": "alias", "value": "w"}]
    load(client, "m", linear(W) | {"marks": marks})
    graph = calling(call("x", "h"), node("MatMul", "h v", "y"), variables={"v": V})
    composed = load(client, "c", graph)
    assert composed.trainer("mse", SGD).params == ["v"]
    composed.restore(pytest.importorskip("safetensors.numpy").save({"v": V, "f.tied": 2 * W}))
    close(composed["f.w"], 2 * W)
    graph["marks"] = [{"name": "f.w", "kind": "parameter"}]
    assert load(client, "c", graph).trainer("mse", SGD).params == ["v", "f.w"]


def test_what_a_model_has_lost_stops_training_unless_it_is_frozen(client):
    lost = {"name": "dropout", "kind": "lost", "value": "y", "cause": "it was erased"}
    model = load(client, "m", linear(W) | {"marks": [lost]})
    with pytest.raises(tensord.InvalidArgument, match=r"'f\.dropout': it was erased"):
        towers(client, model).trainer("loss", SGD)
    assert towers(client, model, trainable=False).trainer("loss", SGD).params == ["gain"]


def batch_norm():
    ones, zeros = np.ones(3, "float32"), np.zeros(3, "float32")
    return {
        "inputs": [port("x", "n", 3)],
        "variables": {"scale": ones, "bias": zeros, "mean": zeros, "variance": ones},
        "nodes": [
            node("BatchNormalization", "x scale bias mean variance", "h", trains=1, epsilon=0.0),
            node("Dropout", "h", "y", trains=1),
        ],
        "outputs": ["y"],
    }


def test_tied_batch_norms_update_their_statistics_in_turn(client):
    trainer = towers(client, load(client, "m", batch_norm())).trainer("loss", SGD)
    dropped = trainer.run({"a.x": A, "b.x": B}, mode="train", fetch="p")["p"]
    assert (dropped == 0).any()
    close(trainer["f.mean"], 0.9 * 0.1 * A.mean(axis=0) + 0.1 * B.mean(axis=0))


def test_a_frozen_model_neither_drops_nor_gathers_statistics(client):
    trainer = towers(client, load(client, "m", batch_norm()), trainable=False).trainer("loss", SGD)
    close(trainer.run({"a.x": A, "b.x": B}, mode="train", fetch="p")["p"], A)
    close(trainer["f.mean"], 0)


def test_tied_towers_train_as_pytorch_s_do(client):
    torch = pytest.importorskip("torch")

    class Tower(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.layer, self.norm = torch.nn.Linear(3, 3), torch.nn.BatchNorm1d(3)
            self.register_buffer("average", torch.zeros(3))

        def forward(self, x):
            hidden = self.norm(self.layer(x)).tanh()
            self.average.mul_(0.5).add_(hidden.detach().mean(dim=0))
            return {"y": hidden * self.average}

    torch.manual_seed(0)
    module = Tower().train()
    trainer = towers(client, client.load(module, torch.tensor(A))).trainer("loss", SGD)
    trainer.step({"a.x": A, "b.x": B})
    first = module(torch.tensor(A))["y"].sum()
    first.backward()
    module(torch.tensor(B))["y"].sum().backward()
    torch.optim.SGD(module.parameters(), 0.5).step()
    for name in ("layer.weight", "norm.weight", "norm.running_var", "average"):
        close(trainer[f"f.{name}"], module.state_dict()[name])


def in_branch():
    branch = {"nodes": [call("x", "inner")], "outputs": ["inner"]}
    choice = node("If", "yes", "y", then_branch=branch, else_branch=branch)
    return calling(choice, variables={"yes": np.array(True)})


@pytest.mark.parametrize(
    "inner", [batch_norm(), linear(W) | {"marks": [{"name": "w", "kind": "buffer", "value": "y"}]}]
)
def test_buffers_that_a_subgraph_would_not_keep_stop_training(client, inner):
    load(client, "m", inner)
    with pytest.raises(tensord.InvalidArgument, match="model that a subgraph calls"):
        load(client, "c", in_branch()).trainer("mse", SGD)


def test_outside_training_no_call_sees_what_another_would_write_to_a_buffer(client):
    graph = running_total() | {"marks": [{"name": "total", "kind": "buffer", "value": "y"}]}
    model = load(client, "m", graph | {"updates": {}})
    composed, feeds = towers(client, model), {"a.x": A, "b.x": B}
    trainer = composed.trainer("loss", SGD)
    for each in (composed, trainer):
        close(each.run(feeds)["q"], B + 1)
    trainer.step(feeds)
    close(trainer["f.total"], A + B + 1)


def test_each_call_of_a_seeded_model_draws_its_own_numbers(client):
    noise = node("RandomUniformLike", "x", "y", seed=1.5)
    model = load(client, "m", {"inputs": [port("x", "n", 3)], "nodes": [noise], "outputs": ["y"]})
    first, again = (towers(client, model).run({"a.x": A, "b.x": A}) for _ in range(2))
    np.testing.assert_array_equal(first["p"], model(x=A)["y"])
    np.testing.assert_array_equal(first["q"], again["q"])
    assert (first["p"] != first["q"]).all()


# ---- Updates ----


def running_total(of="total"):
    return {
        "inputs": [port("x", "n", 3)],
        "variables": {"total": np.ones_like(A)},
        "nodes": [node("Add", "x total", "y")],
        "outputs": ["y"],
        "updates": {of: "y"},
    }


def test_each_call_updates_the_graph_s_own_copy_of_the_state(client):
    model = load(client, "m", running_total())
    composed = towers(client, model)
    for runs in (1, 2):
        close(composed.run({"a.x": A, "b.x": B})["q"], 1 + runs * (A + B))
    close(composed["f.total"], 1 + 2 * (A + B))
    close(model["total"], 1)


def test_an_update_of_an_input_writes_the_argument(client):
    load(client, "m", running_total(of="x"))
    composed = load(client, "c", calling(call("state"), inputs="", variables={"state": A}))
    composed()
    close(composed["state"], A + 1)
    with pytest.raises(tensord.InvalidArgument, match="'h' is updated, but is not a variable"):
        load(client, "c", calling(node("Neg", "x", "h"), call("h")))


def test_a_subgraph_cannot_call_a_model_with_updates(client):
    load(client, "m", running_total())
    with pytest.raises(tensord.Unsupported, match="'f' is a model with updates"):
        load(client, "c", in_branch())


# ---- Refusals ----


def chain(length, calls_each):
    """Functions of which each calls the one before, and the first calls the model."""
    functions, before = {}, "f"
    for level in range(length):
        nodes = [call(f"v{i}", f"v{i + 1}", before) for i in range(calls_each)]
        before = f"level{level}"
        functions[before] = {"inputs": ["v0"], "nodes": nodes, "outputs": [f"v{calls_each}"]}
    return calling(call(function=before), functions=functions)


NESTED = {"inputs": ["x"], "nodes": [call()], "outputs": ["y"], "functions": {"f": {"model": "m"}}}
REFUSED = {
    "no graph|not found|no model": ("not_found", calling(call(), entry={"model": "absent"})),
    "trainable": ("invalid_type", calling(call(), entry={"trainable": "no"})),
    "nodes": ("invalid_argument", calling(call(), entry={"nodes": []})),
    "takes 1 inputs, not 2": ("invalid_argument", calling(call("x x"))),
    "gives 1 outputs, not 2": ("invalid_argument", calling(call("x", "y z"))),
    r"'f\.w' is assigned twice": ("invalid_argument", calling(call(), variables={"f.w": W})),
    "cannot be empty or have '@'": ("invalid_argument", calling(functions={"a@": {"model": "m"}})),
    "'@' marks gradients": ("invalid_argument", calling(call(), variables={"v@GRAD": W})),
    "there is no op View": ("unsupported", calling(call(), node("View", "y", "z", shape=[3]))),
    "only of the outermost graph": ("invalid_argument", calling(functions={"g": NESTED})),
    "past the limit of 1000000 nodes": ("resource_exhausted", chain(25, 8)),
    "nest past the limit of 32": ("resource_exhausted", chain(5000, 1)),
    "limit of 1024 models": (
        "resource_exhausted",
        calling(call(), functions={str(i): {"model": "m"} for i in range(1024)}),
    ),
}


@pytest.mark.parametrize("cause", REFUSED)
def test_a_bad_composition_is_refused_and_replaces_nothing(client, model, cause):
    code, graph = REFUSED[cause]
    with pytest.raises(tensord.Error, match=cause) as refusal:
        load(client, "m", graph)
    assert refusal.value.code == code
    close(model(x=A)["y"], A @ W)


def test_the_builder_refuses_an_unknown_input_and_a_name_that_is_taken(client, model):
    graph = tensord.Graph()
    with pytest.raises(tensord.InvalidArgument, match=r"no inputs \['z'\]; it has \['x'\]"):
        graph.call(model, z=A)
    graph.call(model)
    with pytest.raises(tensord.AlreadyExists, match="another `name`"):
        graph.call(load(client, "other", linear(V)))


def test_a_tenant_calls_its_own_and_preloaded_models_and_no_others(start_server, tmp_path):
    (tmp_path / "tokens").write_text(f"red {'r' * 32}\nblue {'b' * 32}\n")
    onnx_models.linear(tmp_path / "model.onnx")
    server = start_server(
        "--token-file", tmp_path / "tokens", "--model", f"shared={tmp_path / 'model.onnx'}"
    )
    red, blue = server.connect(token="r" * 32), server.connect(token="b" * 32)
    load(red, "own", linear(W)).publish("m")
    close(load(server.connect(token="r" * 32), "c", calling(call()))(x=A)["y"], A @ W)
    for name in ("m", "own"):
        with pytest.raises(tensord.NotFound, match="function 'f'"):
            load(blue, "c", calling(call(), entry={"model": name}))
    graph, shared = tensord.Graph(), blue.model("shared")
    graph.output(**graph.call(shared))
    np.testing.assert_equal(blue.load(graph)(A.T), shared(A.T))


@pytest.mark.parametrize("calls", list(composition_calls()))
def test_the_fuzzer_s_seeds_succeed(client, calls):
    *_, last = (client.call(method, **arguments) for method, arguments in calls)
    assert last["outputs"]
