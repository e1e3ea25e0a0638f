"""ONNX files train as PyTorch trains their modules, or are refused with the cause.

An export takes a second or two, so each module is exported once and holds several cases.
"""

import copy
import functools
import io

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

import tensord
from tests.support.pytorch import Module, assert_steps_alike, assert_trains_alike, regression_steps

save_tensors = pytest.importorskip("safetensors.torch").save
nn, functional = torch.nn, torch.nn.functional

pytestmark = pytest.mark.filterwarnings("ignore")
both_ways = pytest.mark.parametrize("optimized", [False, True], ids=["plain", "optimized"])

PORTS = {"input_names": ["x"], "output_names": ["y"]}
MSE = {"kind": "mse", "output": "y"}
RATE = {"lr": 0.05}
SGD = {"kind": "sgd", **RATE}


def scalar(value):
    return nn.Parameter(torch.tensor(value))


def without_bias(layer):
    nn.init.zeros_(layer.bias)
    return layer


def norms():
    def forward(m, x):
        x = m.twice(m.twice(m.first(m.conv(x)).tanh()).tanh() * 2 + 1)
        for norm in m.bare, m.forgetful, m.instance, m.bare_instance, m.frozen:
            x = norm(x.tanh())
        return m.flat(m.out(m.deep(x.unsqueeze(2)).flatten(1)))

    module = Module(
        forward,
        conv=nn.Conv2d(2, 3, 2),
        first=nn.BatchNorm2d(3, momentum=0.3),
        twice=nn.BatchNorm2d(3, eps=1e-3),
        bare=nn.BatchNorm2d(3, affine=False),
        forgetful=nn.BatchNorm2d(3, track_running_stats=False),
        instance=nn.InstanceNorm2d(3, affine=True, track_running_stats=True, momentum=0.2),
        bare_instance=nn.InstanceNorm2d(3, track_running_stats=True),
        frozen=nn.BatchNorm2d(3).eval(),
        deep=nn.BatchNorm3d(3),
        out=nn.Linear(27, 2),
        flat=nn.BatchNorm1d(2),
    )
    return module, 3 * torch.randn(4, 2, 4, 4) + 1


def equal_tensors():
    """All that starts as ones or zeros is merged or removed, as is `gain` with the literal 0.5."""

    def forward(m, x):
        x = m.second_norm(m.clone(m.layer(m.first_norm(x - m.mean)).tanh()))
        x = m.groups(m.bare(m.batch(m.layer(x * m.mask).tanh()).tanh()))
        x = m.out(m.conv(x).tanh().flatten(1))
        return x * 0.5 + x.tanh() * m.gain

    layer = without_bias(nn.Linear(4, 4))
    module = Module(
        forward,
        gain=scalar(0.5),
        first_norm=nn.LayerNorm(4),
        second_norm=nn.LayerNorm(4),
        layer=layer,
        clone=copy.deepcopy(layer),
        batch=nn.BatchNorm1d(4),
        bare=nn.BatchNorm1d(4, affine=False),
        groups=nn.GroupNorm(2, 4),
        conv=without_bias(nn.Conv1d(4, 2, 2)),
        out=without_bias(nn.Linear(6, 3)),
        mean=torch.rand(4),
        mask=torch.ones(4),
        unused=nn.Linear(2, 2),
    )
    return module, torch.randn(5, 4, 4)


def language_model():
    def forward(m, ids):
        value, gate = m.lstm(m.embed(ids))[0].chunk(2, -1)
        return m.head(value * gate.sigmoid() * torch.tensor([1.0, 2, 3, 4]))

    module = Module(
        forward,
        embed=nn.Embedding(5, 4, padding_idx=1, scale_grad_by_freq=True),
        lstm=nn.LSTM(4, 8, batch_first=True),
        head=nn.Linear(4, 5, bias=False),
        unused=nn.Linear(2, 2),
    )
    module.head.weight = module.embed.weight
    return module, torch.tensor([[0, 2, 1, 1], [3, 2, 2, 1]])


def detaches():
    def forward(m, x):
        a, b = m.a(x), m.b(x)
        straight_through = a + (a.round() - a).detach()
        joined = torch.cat([a, b.detach()], 1).sum(1, keepdim=True)
        return straight_through * (b - b.detach() + 1) + functional.mse_loss(b, a.detach()) + joined

    return Module(forward, a=nn.Linear(4, 3), b=nn.Linear(4, 3)), torch.randn(5, 4)


def folded_scalar():
    def forward(m, x):
        return m.out(x) * m.heat.exp()

    return Module(forward, out=nn.Linear(4, 2), heat=scalar(0.5)), torch.randn(5, 4)


def erased_scalar():
    def forward(m, x):
        return m.out(x) / m.head.heat_weight

    head = Module(None, heat_weight=scalar(1.0))
    return Module(forward, out=nn.Linear(4, 2), head=head), torch.randn(5, 4)


def attention():
    """With equal scores and the identity for values, the result is attention's own weights."""

    def forward(m, x):
        return functional.scaled_dot_product_attention(x * 0, x, x * m.gain, dropout_p=0.25)

    return Module(forward, gain=scalar(64.0)), torch.eye(64)[None, None]


def moving_buffers():
    def forward(m, x):
        x = m.out(x)
        m.seen.copy_(m.seen + x.detach().mean(0))
        y = x - m.seen - m.average
        m.average.copy_((m.average + x.detach().mean(0)) / 2)
        return y

    module = Module(forward, out=nn.Linear(4, 2), seen=torch.rand(2), average=torch.rand(2))
    return module, torch.randn(5, 4)


def detach_in_a_branch():
    def forward(m, x):
        return torch.cond(x.sum() > -100, lambda h: h * h.detach(), lambda h: h.tanh(), (m.out(x),))

    return Module(forward, out=nn.Linear(4, 2)), torch.randn(5, 4)


def attention_in_a_branch():
    def attend(h):
        return functional.scaled_dot_product_attention(h, h, h, dropout_p=0.5).contiguous()

    def forward(m, x):
        return torch.cond(x.sum() > -100, attend, lambda h: h.tanh(), (m.out(x),))

    return Module(forward, out=nn.Linear(4, 2)), torch.randn(2, 1, 3, 4)


def cloned_layer():
    """The optimizer keeps one call on `x`, the clone's, with the variables of the original."""

    def forward(m, x):
        return m.clone(x).tanh() + m.out(x) + m.out(x.sin())

    out = nn.Linear(4, 2)
    return Module(forward, out=out, clone=copy.deepcopy(out)), torch.randn(5, 4)


def equal_gains():
    def forward(m, x):
        return m.out((x * m.second).tanh() + x * m.first)

    gains = {name: nn.Parameter(torch.full([4], 0.5)) for name in ("first", "second")}
    return Module(forward, **gains, out=nn.Linear(4, 2)), torch.randn(5, 4)


def two_layers():
    return nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 2)), torch.randn(2, 3, 4)


def fresh(build):
    torch.manual_seed(0)
    return build()


@functools.cache
def both_files(build):
    module, x = fresh(build)
    program = torch.onnx.export(module, (x,), optimize=False, verbose=False, **PORTS)
    plain = program.model_proto.SerializeToString()
    program.optimize()
    return plain, program.model_proto.SerializeToString()


def exported(build, optimized=False):
    return both_files(build)[optimized]


def traced(module, x, **options):
    """A file of the older exporter. Its trace runs the module, and so moves running statistics."""
    file = io.BytesIO()
    torch.onnx.export(module, (x,), file, dynamo=False, **PORTS, **options)
    return file.getvalue()


def assert_runs_as_in_onnx_runtime(model, file, x):
    (expected,) = onnxruntime.InferenceSession(file).run(None, {"x": x.numpy()})
    assert_allclose(model(x=x)["y"], expected, rtol=1e-3, atol=1e-4)


def assert_file_trains(model, module, x):
    trainer = assert_trains_alike(model, module, [x] * 4, RATE, tolerance=1e-3)
    expected = copy.deepcopy(module).eval()(x).detach()
    assert_allclose(trainer(x=x)["y"], expected, rtol=1e-3, atol=1e-4)
    return trainer


def refusal(model, loss=MSE):
    with pytest.raises(tensord.InvalidArgument) as caught:
        model.trainer(loss, SGD)
    return caught.value.message


def trained_names(client, trainer):
    return set(client.call("graph.describe", graph=trainer.name)["params"])


@both_ways
@pytest.mark.parametrize("build", [equal_tensors, language_model, detaches])
def test_an_export_trains_as_its_module_does(client, build, optimized):
    module, x = fresh(build)
    model = client.load(exported(build, optimized))
    assert_runs_as_in_onnx_runtime(model, exported(build, optimized), x)
    assert_file_trains(model, module, x)


def test_parameters_are_trained_and_buffers_are_not(client):
    module, _ = fresh(equal_tensors)
    trainer = client.load(exported(equal_tensors)).trainer(MSE, SGD)
    used = {name for name, _ in module.named_parameters() if not name.startswith("unused")}
    assert trained_names(client, trainer) == used


def test_norms_use_the_batch_in_a_step_and_keep_pytorch_s_statistics(client):
    module, x = fresh(norms)
    model = client.load(exported(norms))
    assert_runs_as_in_onnx_runtime(model, exported(norms), x)
    trainer = assert_file_trains(model, module, x)
    assert {"twice.running_var", "bare_instance.running_mean"} <= trainer.variables().keys()


@pytest.mark.parametrize(
    ("build", "lost"),
    [
        (norms, "first.weight"),
        (folded_scalar, "heat"),
        (erased_scalar, "head.heat_weight"),
        (detach_in_a_branch, "detach"),
        (cloned_layer, "clone.weight"),
        (equal_gains, "first"),
    ],
)
def test_what_the_optimizer_lost_is_refused_by_name(client, build, lost):
    module, x = fresh(build)
    damaged = client.load(exported(build, optimized=True))
    assert f"'{lost}'" in refusal(damaged)
    assert "optimize=False" in refusal(damaged)
    assert_runs_as_in_onnx_runtime(damaged, exported(build, optimized=True), x)
    assert trained_names(client, damaged.trainer(MSE, SGD, params=["out.weight"])) == {"out.weight"}
    assert_file_trains(client.load(exported(build)), module, x)


def test_a_lost_parameter_that_the_loss_does_not_reach_is_no_reason_to_refuse(client):
    module, x = fresh(folded_scalar)
    trainer = client.load(exported(folded_scalar, True)).trainer({**MSE, "output": "linear"}, SGD)
    assert_steps_alike(trainer, module.out, RATE, regression_steps(module.out, [x] * 4))


@both_ways
def test_attention_drops_in_a_step_and_nowhere_else(client, optimized):
    _, x = fresh(attention)
    model = client.load(exported(attention, optimized))
    trainer = model.trainer(MSE, {**SGD, "lr": 0}, seed=1)
    weights = trainer.run({"x": x, "target": x}, mode="train", fetch=["y"])["y"]
    assert (weights == 0).mean() == pytest.approx(0.25, abs=0.03)
    assert_allclose(weights[weights != 0], 1 / 0.75, rtol=1e-5)
    assert_allclose(model(x=x)["y"], 1, rtol=1e-5)
    assert_allclose(trainer(x=x)["y"], 1, rtol=1e-5)


def test_attention_s_dropout_that_was_erased_from_a_branch_is_refused(client):
    message = refusal(client.load(exported(attention_in_a_branch, optimized=True)))
    assert "dropout" in message
    assert "optimize=False" in message
    trainer = client.load(exported(attention_in_a_branch)).trainer(MSE, {**SGD, "lr": 0})
    _, x = fresh(attention_in_a_branch)
    feeds = {"x": x, "target": x[..., :2]}
    assert trainer.step(feeds) != trainer.step(feeds)


def test_a_buffer_whose_new_value_the_exporter_dropped_is_refused(client):
    message = refusal(client.load(exported(moving_buffers)))
    assert "'average'" in message
    assert "'seen'" not in message


def test_a_buffer_whose_new_value_is_in_the_file_moves_in_each_step(client):
    module, x = fresh(moving_buffers)
    trainer = client.load(exported(moving_buffers)).trainer(MSE, SGD, params=["out.bias"])
    trainer.step({"x": x, "target": module(x).detach()})
    assert_allclose(trainer["seen"], module.seen, rtol=1e-5)


def test_marks_survive_rewriting_publishing_and_a_restart(start_server, tmp_path):
    module, x = fresh(norms)
    server = start_server("--data-dir", tmp_path)
    client = server.connect()
    client.load(exported(norms, optimized=True)).publish("damaged")
    pattern = {
        "nodes": [
            {"id": "in", "kind": "value", "role": "input"},
            {"id": "tanh", "kind": "op", "op": ["Tanh"], "role": "intermediate"},
            {"id": "out", "kind": "value", "role": "output"},
        ],
        "edges": [["in", "tanh"], ["tanh", "out"]],
    }
    same = [{"op": "Tanh", "inputs": ["in"], "outputs": ["out"]}]
    trainer = assert_file_trains(client.load(exported(norms)).rewrite(pattern, same), module, x)
    trainer.publish("trained")
    server.stop()

    client = start_server("--data-dir", tmp_path).connect()
    assert "'first.weight'" in refusal(client.model("damaged"))
    assert_file_trains(client.model("trained"), module, x)


@pytest.mark.parametrize("dropped", ["embed.weight", "head.weight", None])
def test_a_state_dict_loads_with_a_tied_weight_under_either_name(client, dropped):
    module, x = fresh(language_model)
    model = client.load(exported(language_model))
    module.embed.weight.data += 1
    state = {name: value.clone() for name, value in module.state_dict().items() if name != dropped}
    model.restore(save_tensors(state))
    assert_allclose(model(x=x)["y"], module(x).detach(), rtol=1e-4, atol=1e-5)


def test_a_checkpoint_in_which_tied_weights_differ_is_refused(client):
    module, _ = fresh(language_model)
    state = {name: value.clone() for name, value in module.state_dict().items()}
    state["embed.weight"] += 1
    with pytest.raises(tensord.InvalidArgument, match=r"embed\.weight"):
        client.load(exported(language_model)).restore(save_tensors(state))


def edited_metadata(file, edit):
    model = onnx.load_from_string(file)
    for holder in model.graph, *model.graph.node, *model.graph.value_info:
        for entry in holder.metadata_props:
            entry.value = edit(entry.value)
    return model.SerializeToString()


@pytest.mark.parametrize(
    "edit",
    [
        lambda text: text[: len(text) * 2 // 3],
        lambda text: text.replace("weight", "bias"),
        lambda text: text.replace("%p_", "%b_").replace("PARAMETER", "BUFFER_MUTATION"),
        lambda text: text.replace("args = (", "args = (" + "[(" * 5000),
        lambda text: text.replace("'", "\0'@"),
    ],
)
@pytest.mark.parametrize("build", [equal_tensors, language_model, norms])
def test_marks_that_are_garbled_or_false_do_not_change_inference(client, build, edit):
    _, x = fresh(build)
    file = exported(build, optimized=True)
    garbled = client.load(edited_metadata(file, edit))
    assert_allclose(garbled(x=x)["y"], client.load(file)(x=x)["y"], rtol=1e-4, atol=1e-5)


def test_a_node_whose_marks_cannot_be_understood_is_not_trained_through(client):
    file = edited_metadata(exported(detaches), lambda text: text.replace("[target=", "[op="))
    assert "cannot be understood" in refusal(client.load(file))


def tied_and_merged():
    """The head is the embedding, and the two norms start out equal."""
    embed, head = nn.Embedding(5, 4), nn.Linear(4, 5, bias=False)
    head.weight = embed.weight
    module = nn.Sequential(embed, nn.LayerNorm(4), nn.Tanh(), nn.LayerNorm(4), head)
    return module, torch.tensor([[0, 2, 1, 1], [3, 2, 2, 1]])


def test_the_older_exporter_s_equal_parameters_train_apart_and_tied_ones_together(client):
    module, x = fresh(tied_and_merged)
    file = traced(module, x)
    assert "3.weight" not in {each.name for each in onnx.load_from_string(file).graph.initializer}
    model = client.load(file)
    assert_runs_as_in_onnx_runtime(model, file, x)
    assert_file_trains(model, module, x)


def test_a_row_of_zeros_from_the_older_exporter_may_be_padding_and_is_refused(client):
    module, x = fresh(tied_and_merged)
    module[0].weight.data[1] = 0
    message = refusal(client.load(traced(module, x)))
    assert "'0.weight'" in message
    assert "padding_idx" in message


@pytest.mark.parametrize(
    "forward",
    [
        lambda m, x: functional.linear(x, m.out.weight * m.mask, m.out.bias),
        lambda m, x: x @ m.out.weight.T + m.out.bias * 0.1,
        lambda m, x: x / x.square().mean().sqrt() * (1 + m.out.bias),
    ],
    ids=["masked weight", "scaled bias", "shifted gain"],
)
def test_a_formula_that_the_older_exporter_folded_is_refused(client, forward):
    module = Module(forward, out=nn.Linear(4, 4), mask=torch.ones(4, 4).tril())
    assert "do_constant_folding=False" in refusal(client.load(traced(module, torch.randn(3, 4))))


ADAM = {"kind": "adam", "lr": 0.05}


def checkpoint_unrepaired(client, file, x, **options):
    """Trains the file's own variables, as every trainer did before the importer made repairs."""
    trainer = client.load(file, repair=False).trainer(MSE, ADAM, **options)
    feeds = {"x": x, "target": np.ones_like(trainer(x=x)["y"])}
    for _ in range(3):
        trainer.step(feeds)
    trainer.save("unrepaired")
    return trainer, feeds


def merged_and_removed():
    def forward(m, x):
        return m.second(m.out(m.first(x - m.mean)).tanh()) * m.gain

    norms = {"first": nn.LayerNorm(4), "second": nn.LayerNorm(4)}
    out = without_bias(nn.Linear(4, 4))
    return Module(forward, **norms, out=out, mean=torch.rand(4), gain=scalar(0.7)), torch.randn(
        5, 4
    )


@both_ways
def test_a_checkpoint_of_the_unrepaired_file_loads_whole(start_server, tmp_path, optimized):
    client = start_server("--data-dir", tmp_path).connect()
    file, (_, x) = exported(merged_and_removed, optimized), fresh(merged_and_removed)
    saved, feeds = checkpoint_unrepaired(client, file, x)
    assert ("second.weight" in saved) != optimized
    assert "mean@exp_avg" in saved

    model, trainer = client.load(file), client.load(file).trainer(MSE, ADAM)
    trainer.step(feeds)
    for restored in model, trainer:
        restored.restore("unrepaired")
        assert_allclose(restored(x=x)["y"], saved(x=x)["y"], rtol=1e-5, atol=1e-6)
    source = "first" if optimized else "second"
    assert_array_equal(trainer["second.weight@exp_avg"], saved[f"{source}.weight@exp_avg"])
    assert trainer["gain@exp_avg"] == 0
    assert trainer.steps == 3


def test_a_state_dict_that_lacks_a_merged_parameter_is_refused(client):
    module, _ = fresh(merged_and_removed)
    state = {name: value for name, value in module.state_dict().items() if name != "second.bias"}
    with pytest.raises(tensord.InvalidArgument, match=r"lacks 'second\.bias'"):
        client.load(exported(merged_and_removed, optimized=True)).restore(save_tensors(state))


def test_a_checkpoint_s_head_joins_its_table_unless_they_were_trained_apart(start_server, tmp_path):
    client = start_server("--data-dir", tmp_path).connect()
    module, x = fresh(tied_and_merged)
    file = traced(module, x)
    saved, _ = checkpoint_unrepaired(client, file, x, params=["1.weight", "1.bias"])
    model = client.load(file)
    model.restore("unrepaired")
    assert_allclose(model(x=x)["y"], saved(x=x)["y"], rtol=1e-5, atol=1e-6)

    saved, feeds = checkpoint_unrepaired(client, file, x)
    with pytest.raises(tensord.InvalidArgument, match=r"no 'onnx::MatMul.*repair: false"):
        model.restore("unrepaired")
    resumed = client.load(file, repair=False).trainer(MSE, ADAM)
    resumed.restore("unrepaired")
    assert resumed.step(feeds) == saved.step(feeds)


def convolution_and_norm(**options):
    torch.manual_seed(0)
    norm = nn.BatchNorm1d(3, **options)
    return nn.Sequential(nn.Conv1d(2, 3, 2), norm, nn.Tanh(), norm), torch.randn(2, 2, 2)


def test_the_older_exporter_s_batch_norm_keeps_the_unbiased_variance(client):
    module, x = convolution_and_norm()
    file = traced(module, x, training=torch.onnx.TrainingMode.TRAINING)
    assert_file_trains(client.load(file), module, x)


def test_what_the_older_exporter_lost_or_left_in_doubt_is_refused_with_the_cause(client):
    training = {"training": torch.onnx.TrainingMode.TRAINING}
    assert "batch norm" in refusal(client.load(traced(*convolution_and_norm())))
    cumulative = traced(*convolution_and_norm(momentum=None), **training)
    assert "momentum=None" in refusal(client.load(cumulative))
    assert "'heat'" in refusal(client.load(traced(*fresh(folded_scalar))))

    layer, x = nn.Linear(3, 3), torch.randn(2, 2, 3)
    shared = nn.Sequential(layer, nn.Tanh(), layer)
    for options in {}, training:
        assert "do_constant_folding=False" in refusal(client.load(traced(shared, x, **options)))
    assert_file_trains(client.load(traced(shared, x, do_constant_folding=False)), shared, x)


def test_the_older_exporter_s_attention_drops_in_a_step(client):
    module, x = fresh(attention)
    trainer = client.load(traced(module, x)).trainer(MSE, SGD, params=["gain"], seed=1)
    weights = trainer.run({"x": x, "target": x}, mode="train", fetch=["y"])["y"]
    assert (weights == 0).mean() == pytest.approx(0.25, abs=0.03)


def test_an_export_that_was_quantized_afterwards_trains_what_is_still_float(client, tmp_path):
    quantization = pytest.importorskip("onnxruntime.quantization")
    source = onnx.load_from_string(exported(two_layers, optimized=True))
    quantization.quantize_dynamic(source, tmp_path / "small.onnx")
    model = client.load(tmp_path / "small.onnx")
    assert any(name.endswith("_scale") for name in model.variables())
    assert trained_names(client, model.trainer(MSE, SGD)) == {"0.bias", "2.bias"}


def unmarked(text, **variables):
    """A file that says nothing of where it came from."""
    model = onnx.parser.parse_model(
        f'<ir_version: 9, opset_import: ["": 20]> g (float[n, 4] x) => (float[n, 4] y) {{{text}}}'
    )
    for name, value in variables.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(value), name))
    return model.SerializeToString()


VECTOR, MATRIX = np.full(4, 0.5, "float32"), np.eye(4, dtype="float32")


def test_without_marks_weights_biases_and_gains_are_trained(client):
    file = unmarked(
        """t = Transpose(a) p = MatMul(x, t) h = Add(b, p)
        square = Mul(h, h) mean = ReduceMean(square) padded = Add(mean, small) root = Sqrt(padded)
        normal = Div(h, root) scaled = Mul(normal, c) shifted = Add(scaled, d)
        y = BatchNormalization(shifted, e, f, running, spread)""",
        a=MATRIX,
        small=np.float32(1e-5),
        **dict.fromkeys(["b", "c", "d", "e", "f", "running", "spread"], VECTOR),
    )
    assert trained_names(client, client.load(file).trainer(MSE, SGD)) == set("abcdef")


def test_without_marks_a_variable_of_unclear_use_is_refused_by_name(client):
    text = "centred = Sub(x, mean) scaled = Div(centred, spread) y = MatMul(scaled, w)"
    model = client.load(unmarked(text, mean=VECTOR, spread=VECTOR, w=MATRIX))
    assert "'mean', 'spread'" in refusal(model)
    assert trained_names(client, model.trainer(MSE, SGD, params=["w", "mean"])) == {"w", "mean"}


def test_without_marks_a_scalar_is_refused_unless_it_is_plainly_a_literal(client):
    text = """square = Pow(x, two) padded = Add(square, small) root = Sqrt(padded)
        half = Mul(root, const_3) p = MatMul(half, w) y = Mul(p, heat)"""
    scalars = {"two": 2, "small": 1e-5, "const_3": 0.5, "heat": 0.5}
    file = unmarked(text, w=MATRIX, **{name: np.float32(each) for name, each in scalars.items()})
    assert "would: 'heat': " in refusal(client.load(file))


def test_quantization_scales_are_no_parameters(client):
    file = unmarked(
        """first = DequantizeLinear(integers, scales) p = MatMul(x, first) h = Add(p, a)
        q, scale, zero = DynamicQuantizeLinear(h) sums = MatMulInteger(q, integers, zero)
        wide = Cast<to = 1>(sums) both = Mul(scale, more_scales) r = Mul(wide, both)
        y = Add(r, b)""",
        integers=MATRIX.astype("int8"),
        **dict.fromkeys(["scales", "more_scales", "a", "b"], VECTOR),
    )
    trainer = client.load(file).trainer(MSE, SGD)
    assert trained_names(client, trainer) == {"a", "b"}
    trainer.step({"x": MATRIX, "target": -MATRIX})
    assert_array_equal(trainer["scales"], VECTOR)


def described(client, *marks):
    graph = {
        "inputs": [{"name": "x", "dtype": "float32", "shape": [4]}],
        "variables": {"a": VECTOR, "b": VECTOR, "c": np.array(2, "float32")},
        "nodes": [{"op": "Sum", "inputs": ["x", "a", "b", "c"], "outputs": ["y"]}],
        "outputs": ["y"],
        "marks": list(marks),
    }
    client.call("graph.load", name="described", graph=graph)
    return client.model("described")


def test_a_description_s_marks_choose_its_parameters(client):
    marks = {"name": "a", "kind": "buffer"}, {"name": "c", "kind": "parameter"}
    assert trained_names(client, described(client).trainer(MSE, SGD)) == {"a", "b"}
    assert trained_names(client, described(client, *marks).trainer(MSE, SGD)) == {"b", "c"}
    lost = {"name": "d", "kind": "lost", "cause": "it fell out"}
    assert "'d': it fell out" in refusal(described(client, lost))


@pytest.mark.parametrize(
    ("mark", "words"),
    [({"name": "a", "kind": "weight"}, "no kind"), ({"name": "d", "kind": "alias"}, "needs")],
)
def test_a_malformed_mark_is_refused(client, mark, words):
    with pytest.raises(tensord.InvalidArgument, match=words):
        described(client, mark)
