"""`save_adapter` and `load_adapter`, with the real peft on the other side."""

import copy
import json

import numpy as np
import peft
import pytest
import torch
import transformers
from torch import nn

import tensord
from tests.support.small_modules import (
    TOKENS,
    assert_same_logits,
    classifier,
    gpt2,
    module_and_model,
    randomly_adapted,
)

# peft only warns of tensors that it does not find.
pytestmark = pytest.mark.filterwarnings("ignore", "error:.*missing adapter keys")


def saved_by_peft(module, folder, dtype=torch.float32, **options):
    """Its model, with random values in all that it would train."""
    torch.manual_seed(1)
    theirs = peft.get_peft_model(copy.deepcopy(module), peft.LoraConfig(**{"r": 2, **options}))
    trained = [each for each in theirs.parameters() if each.requires_grad]
    for each in trained:
        each.data = (torch.randn_like(each) / 3).to(dtype)
    theirs.save_pretrained(folder)
    return theirs.float().eval()


def loaded_by_peft(module, folder):
    return peft.PeftModel.from_pretrained(copy.deepcopy(module), folder)


def called(client, model, *names):
    graph = tensord.Graph()
    graph.output(logits=sum(graph.call(model, name=name)["logits"] for name in names))
    return client.load(graph)


@pytest.mark.parametrize(
    ("make", "options"),
    [
        (classifier, {"target_modules": ["up", "blocks.1.down"], "lora_alpha": 5}),
        (classifier, {"target_modules": r".*\.0\.(up|down)", "use_rslora": True}),
        (
            classifier,
            {
                "target_modules": ["up", "down"],
                "rank_pattern": {"0.up": 1, "up": 3},
                "alpha_pattern": {r"^blocks\.1\.down": 0.7},
            },
        ),
        (classifier, {"target_modules": ["up"], "dtype": torch.float16}),
        (classifier, {"target_modules": ["up"], "dtype": torch.bfloat16}),
        (classifier, {"target_modules": ["up"], "modules_to_save": ["head"]}),
        (gpt2, {"target_modules": "all-linear"}),
        (gpt2, {"target_modules": ["c_attn", "lm_head"]}),
    ],
)
def test_adapters_come_from_peft_and_go_back(client, tmp_path, make, options):
    module, model = module_and_model(client, make)
    theirs = saved_by_peft(module, tmp_path / "in", **options)
    adapted = model.load_adapter(tmp_path / "in")
    assert_same_logits(adapted, theirs)
    assert_same_logits(model, module)
    assert len(client.call("graph.list")["graphs"]) == 2
    adapted.save_adapter(tmp_path / "out", module if "modules_to_save" in options else None)
    assert_same_logits(adapted, loaded_by_peft(module, tmp_path / "out"))


def test_biases_that_peft_trained_are_loaded(client, tmp_path):
    module, model = module_and_model(client, classifier)
    theirs = saved_by_peft(module, tmp_path, target_modules=["up"], bias="lora_only")
    assert_same_logits(model.load_adapter(tmp_path), theirs)


def test_a_trainer_saves_its_adapters_with_the_other_modules_that_it_trains(client, tmp_path):
    module, model = module_and_model(client, classifier)
    params = ["*lora_*", "head.weight"]
    trainer = model.adapt(2).trainer("cross_entropy", {"kind": "adam", "lr": 0.1}, params=params)
    trainer.fit([(TOKENS, [0, 2])], epochs=3, progress=False)
    with pytest.raises(tensord.FailedPrecondition, match="'head.weight' must be saved too"):
        trainer.save_adapter(tmp_path)
    trainer.save_adapter(tmp_path, copy.deepcopy(module).to("meta"))
    assert_same_logits(trainer, loaded_by_peft(module, tmp_path))


@pytest.mark.parametrize("changed", ["head.bias", "blocks.0.up.bias", "norm.running_mean"])
def test_what_differs_from_the_base_model_is_saved_by_any_model(client, tmp_path, changed):
    module, model = module_and_model(client, classifier)
    adapted = randomly_adapted(model, rank=2)
    adapted[changed] = adapted[changed] + 1
    adapted.save_adapter(tmp_path, module)
    assert_same_logits(adapted, loaded_by_peft(module, tmp_path))
    config = json.loads((tmp_path / "adapter_config.json").read_text())
    assert config["modules_to_save"] == [changed.rpartition(".")[0]]


@pytest.mark.parametrize("ours", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("theirs", [torch.float32, torch.bfloat16])
def test_rounding_to_half_precision_is_no_difference(client, tmp_path, ours, theirs):
    module, model = module_and_model(client, classifier)
    adapted = model.adapt(2)
    adapted["head.weight"] = module.head.weight.to(ours).float()
    adapted.save_adapter(tmp_path, module.to(theirs))
    assert not json.loads((tmp_path / "adapter_config.json").read_text())["modules_to_save"]


def test_differences_that_peft_cannot_restore_are_refused(client, tmp_path):
    module, model = module_and_model(client, gpt2)
    adapted = randomly_adapted(model, rank=2)
    adapted.write_back(module)
    with pytest.raises(tensord.Unsupported, match="every adapter is in a module"):
        adapted.save_adapter(tmp_path, module)
    module.lm_head.weight.data += 1
    with pytest.raises(tensord.Unsupported, match="a tensor that is tied"):
        adapted.save_adapter(tmp_path, module)
    module.folded = nn.BatchNorm1d(2)
    with pytest.raises(tensord.FailedPrecondition, match="folded batch norms"):
        adapted.save_adapter(tmp_path, module)


@pytest.mark.parametrize("kind", ["bert", "distilbert", "roberta"])
def test_the_layers_that_a_task_adds_are_saved_though_they_are_frozen(client, tmp_path, kind):
    sizes = {"hidden_size": 8, "num_attention_heads": 1, "num_hidden_layers": 1, "vocab_size": 10}
    sizes |= {"hidden_dim" if kind == "distilbert" else "intermediate_size": 8}
    config = transformers.AutoConfig.for_model(kind, initializer_range=0.5, **sizes)
    transformers.AutoModelForMaskedLM.from_config(config).save_pretrained(tmp_path / "base")
    load = transformers.AutoModelForSequenceClassification.from_pretrained
    module, folder = load(tmp_path / "base"), tmp_path / "adapter"
    model = client.load(module, {"input_ids": TOKENS})
    adapted = randomly_adapted(model, rank=2)
    with pytest.raises(tensord.FailedPrecondition, match="classifier.* must be saved too"):
        adapted.save_adapter(folder)
    adapted.save_adapter(folder, module)
    assert_same_logits(adapted, loaded_by_peft(load(tmp_path / "base"), folder))
    assert_same_logits(model.load_adapter(folder), loaded_by_peft(module, folder))
    assert_same_logits(adapted, peft.AutoPeftModelForSequenceClassification.from_pretrained(folder))


def test_a_quantized_head_that_cannot_be_compared_is_refused(client, tmp_path):
    config = transformers.GPT2Config(n_layer=1, n_embd=64, n_head=1, vocab_size=10, num_labels=64)
    module, graph = transformers.GPT2ForSequenceClassification(config), tensord.Graph()
    x = graph.linear("transformer.h.0.attn.c_proj", graph.input("x", "float32", ["n", 64]), 64, 64)
    graph.output(logits=x @ graph.variable("score.weight", np.eye(64, dtype="float32")).T)
    adapted = client.load(graph).quantize("int8").adapt(2)
    module.transformer.to("meta")
    with pytest.raises(tensord.NotFound, match="lacks 'score.weight'; if that is quantized"):
        adapted.save_adapter(tmp_path, module)


def test_peft_finds_the_base_model_by_itself(client, tmp_path):
    module, model = module_and_model(client, gpt2)
    module.save_pretrained(tmp_path / "base")
    adapted, folder = randomly_adapted(model, rank=2), tmp_path / "adapter"
    adapted.save_adapter(folder, type(module).from_pretrained(tmp_path / "base"))
    assert_same_logits(adapted, peft.AutoPeftModelForCausalLM.from_pretrained(folder))


def test_a_tied_weight_that_was_trained_is_not_saved(client, tmp_path):
    module, model = module_and_model(client, gpt2)
    trainer = model.adapt(2).trainer("next_token", "sgd", params=["*lora_*", "lm_head.weight"])
    with pytest.raises(tensord.Unsupported, match="'lm_head.weight' was trained too"):
        trainer.save_adapter(tmp_path, module)
    assert list(tmp_path.iterdir()) == []


def test_a_wrapper_on_either_side_is_seen_through(client, tmp_path):
    module, model = module_and_model(client, gpt2)
    theirs = saved_by_peft(module, tmp_path / "in", target_modules=["c_fc"])
    adapted = called(client, model, "model").load_adapter(tmp_path / "in")
    assert_same_logits(adapted, theirs)
    adapted.save_adapter(tmp_path / "out")
    assert_same_logits(adapted, loaded_by_peft(module, tmp_path / "out"))

    wrapped = saved_by_peft(nn.ModuleDict({"lm": module}), tmp_path, target_modules=["c_fc"])
    assert_same_logits(model.load_adapter(tmp_path), wrapped.lm)


def test_the_wrapper_of_export_decoder_is_left_out_without_a_base_model(client, tmp_path):
    module = gpt2()
    tensord.export_decoder(module, tmp_path / "model.onnx")
    adapted = randomly_adapted(client.load(tmp_path / "model.onnx"), rank=2)
    adapted.save_adapter(tmp_path)
    loss = adapted.trainer("next_token", "sgd").evaluate([TOKENS])
    expected = loaded_by_peft(module, tmp_path)(TOKENS, labels=TOKENS).loss.item()
    assert loss == pytest.approx(expected, rel=1e-4)


def test_one_of_two_towers_is_picked_by_its_prefix(client, tmp_path):
    module, model = module_and_model(client, classifier)
    theirs = saved_by_peft(module, tmp_path / "in", target_modules=["up"])
    towers = called(client, model, "left", "right")
    with pytest.raises(tensord.InvalidArgument, match="'left.', 'right.'; pass one as prefix"):
        towers.load_adapter(tmp_path / "in")
    adapted = towers.load_adapter(tmp_path / "in", prefix="right")
    assert {name[:6] for name in adapted.variables() if "lora" in name} == {"right."}
    adapted.save_adapter(tmp_path / "out", module)
    logits = [each(TOKENS)["logits"] for each in (theirs, loaded_by_peft(module, tmp_path / "out"))]
    torch.testing.assert_close(*logits)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"target_modules": ["up"], "use_dora": True}, "use_dora"),
        ({"target_modules": ["up"], "lora_bias": True}, "lora_bias"),
        ({"target_modules": ["up"], "init_lora_weights": "pissa"}, "change the base model"),
        ({"target_modules": ["up", "embed"]}, "embed.lora_embedding_A"),
        ({"target_modules": ["up", "unused"]}, "no linear layer for 'unused'"),
        ({"target_modules": ["up"], "modules_to_save": ["unused"]}, "replace 'unused.bias'"),
    ],
)
def test_what_cannot_be_loaded_is_refused_and_not_skipped(client, tmp_path, options, words):
    module, model = module_and_model(client, classifier)
    saved_by_peft(module, tmp_path, **options)
    with pytest.raises(tensord.Error, match=words):
        model.load_adapter(tmp_path)
    assert len(client.call("graph.list")["graphs"]) == 1


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"peft_type": "IA3"}, "only 'LORA'"),
        ({"a_later_option": 1}, "a_later_option"),
        ({"r": 3}, "rank 3"),
        ({"lora_alpha": "8"}, "not a positive number"),
        ({"use_rslora": "false"}, "not true or false"),
        ({"rank_pattern": {"(": 1}}, "no map of expressions"),
    ],
)
def test_a_configuration_that_is_not_understood_is_refused(client, tmp_path, change, words):
    module, model = module_and_model(client, classifier)
    saved_by_peft(module, tmp_path, target_modules=["up"])
    config = tmp_path / "adapter_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    with pytest.raises(tensord.Error, match=words):
        model.load_adapter(tmp_path)


def test_files_that_are_missing_damaged_or_for_another_model_are_refused(client, tmp_path):
    module, model = module_and_model(client, classifier)
    with pytest.raises(tensord.NotFound, match="adapter_config.json"):
        model.load_adapter(tmp_path)
    module.blocks[0].up = nn.Linear(6, 9)
    saved_by_peft(module, tmp_path, target_modules=["up"])
    with pytest.raises(tensord.InvalidArgument, match="made for another model"):
        model.load_adapter(tmp_path)
    with pytest.raises(tensord.AlreadyExists, match="has adapters already"):
        model.adapt().load_adapter(tmp_path)
    weights = tmp_path / "adapter_model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-1])
    with pytest.raises(tensord.DataLoss, match="is damaged"):
        model.load_adapter(tmp_path)


def test_adapters_that_peft_could_not_place_are_not_saved(client, tmp_path):
    graph = tensord.Graph()
    graph.output(y=graph.input("x", "float32", [1, 2]) @ graph.variable("w", [[1.0], [2.0]]))
    model = client.load(graph)
    with pytest.raises(tensord.FailedPrecondition, match="has no adapters"):
        model.save_adapter(tmp_path)
    with pytest.raises(tensord.Unsupported, match="which PyTorch module 'w'"):
        model.adapt().save_adapter(tmp_path)


class Attention(nn.Module):
    """The projections of a decoder's first layer, with the names of transformers."""

    def __init__(self):
        super().__init__()
        shapes = {"q_proj": (4, 6), "k_proj": (4, 2), "v_proj": (4, 2), "o_proj": (10, 4)}
        parts = nn.ModuleDict({name: nn.Linear(*shape, False) for name, shape in shapes.items()})
        self.layers = nn.ModuleList([nn.ModuleDict({"self_attn": parts})])

    def forward(self, input_ids):
        *projections, output = self.layers[0].self_attn.values()
        joined = torch.cat([each(input_ids.float()) for each in projections], 1)
        return {"logits": output(joined.tanh())}

    def as_genai_builds_it(self):
        *projections, output = (
            each.weight.detach().T for each in self.layers[0].self_attn.values()
        )
        graph = tensord.Graph()
        x = graph.input("input_ids", "int64", ["n", 4]).astype("float32")
        fused = graph.variable("layers.0.attn.qkv_proj.MatMul.weight", np.hstack(projections))
        output = graph.variable("layers.0.attn.o_proj.MatMul.weight", output)
        graph.output(logits=(x @ fused).tanh() @ output)
        return graph


@pytest.mark.parametrize("letters", ["qkvo", "qv", "q", "k", "v"])
def test_adapters_of_q_k_and_v_load_into_a_fused_layer(client, tmp_path, letters):
    module, targets = Attention(), [f"{letter}_proj" for letter in letters]
    patterns = {"rank_pattern": {"k_proj": 1}, "alpha_pattern": {"v_proj": 3}}
    theirs = saved_by_peft(module, tmp_path, target_modules=targets, lora_alpha=1, **patterns)
    assert_same_logits(client.load(module.as_genai_builds_it()).load_adapter(tmp_path), theirs)


def test_a_fused_layers_adapter_is_saved_in_parts_that_fit_the_base_model(client, tmp_path):
    module = Attention()
    adapted = randomly_adapted(client.load(module.as_genai_builds_it()), rank=2, targets="*")
    with pytest.raises(tensord.FailedPrecondition, match="as `base`"):
        adapted.save_adapter(tmp_path)
    adapted.save_adapter(tmp_path, module)
    assert_same_logits(adapted, loaded_by_peft(module, tmp_path))
    del module.layers[0].self_attn["k_proj"]
    with pytest.raises(tensord.NotFound, match="no linear layer 'layers.0.attn.qkv_proj'"):
        adapted.save_adapter(tmp_path, module)
