"""`write_back`: afterwards the module computes what the model does, or else is as it was."""

import copy

import numpy as np
import pytest
import torch
import transformers
from torch import nn

import tensord
from tests.support.small_modules import (
    TOKENS,
    Classifier,
    assert_same_logits,
    classifier,
    gpt2,
    module_and_model,
    randomly_adapted,
)

BATCH = {"input_ids": TOKENS, "target": [0, 2]}
SGD = {"kind": "sgd", "lr": 0.1}


def assert_same_state(module, expected, **tolerances):
    states = [
        {name: value for name, value in each.state_dict().items() if "tracked" not in name}
        for each in (module, expected)
    ]
    torch.testing.assert_close(*states, **tolerances)


def assert_refused(model, module, words, **options):
    before = copy.deepcopy(module)
    with pytest.raises(tensord.Error, match=words):
        model.write_back(module, **options)
    assert_same_state(module, before, rtol=0, atol=0)


def test_the_module_gets_the_weights_and_statistics_that_pytorch_would_have_trained(client):
    module, model = module_and_model(client, Classifier)
    trainer, expected = model.trainer("cross_entropy", SGD), copy.deepcopy(module)
    trainer.step(BATCH)
    nn.functional.cross_entropy(expected(TOKENS)["logits"], torch.tensor([0, 2])).backward()
    torch.optim.SGD(expected.parameters(), 0.1).step()
    weight = module.head.weight
    trainer.write_back(module)
    assert_same_state(module, expected, rtol=1e-4, atol=1e-5)
    assert module.head.weight is weight


def test_tied_weights_stay_tied(client):
    module, model = module_and_model(client, gpt2)
    trainer = model.trainer("next_token", SGD)
    trainer.step({"input_ids": TOKENS})
    trainer.write_back(module)
    assert_same_logits(trainer, module)
    assert module.lm_head.weight is module.transformer.wte.weight


@pytest.mark.parametrize("make", [classifier, gpt2])
def test_adapters_are_merged_once_however_often_it_is_called(client, make):
    module, model = module_and_model(client, make)
    adapted = randomly_adapted(model, rank=2, alpha=5)
    for _ in range(2):
        adapted.write_back(module)
        assert_same_logits(adapted, module)


def test_a_tied_head_with_an_adapter_gets_a_weight_of_its_own(client):
    module, model = module_and_model(client, gpt2)
    adapted = randomly_adapted(model, rank=2, targets="lm_head")
    assert_refused(adapted.trainer("next_token", SGD, params="lm_head.weight"), module, "embedding")
    with pytest.warns(RuntimeWarning, match="'lm_head'.* a weight of its own"):
        adapted.trainer("next_token", SGD).write_back(module)
    adapted.write_back(module)
    module.tie_weights()  # as transformers does when it loads a model
    assert_same_logits(adapted, module)


def test_a_head_is_not_untied_if_that_would_change_its_scale(client):
    sizes = {"vocab_size": 10, "d_model": 4, "d_kv": 2, "d_ff": 4, "num_layers": 1, "num_heads": 2}
    module = transformers.T5ForConditionalGeneration(transformers.T5Config(**sizes))
    graph = tensord.Graph()
    graph.output(y=graph.linear("lm_head", graph.input("x", "float32", ["n", 4]), 4, 10))
    assert_refused(client.load(graph).adapt(targets="lm_head"), module, "scales its outputs")
    assert module.config.tie_word_embeddings


def test_the_module_keeps_its_dtype_unless_that_cannot_hold_a_weight(client):
    module, model = module_and_model(client, classifier)
    model["head.bias"], model["norm.bias"] = [1, 2, 3], [1e6] * 6
    assert_refused(model, copy.deepcopy(module).half(), "'norm.bias'.* too large for torch.float16")
    model.write_back(module.bfloat16())
    assert torch.equal(module.head.bias, torch.tensor([1, 2, 3], dtype=torch.bfloat16))


def test_a_called_models_prefix_is_found_or_asked_for(client):
    module, model = module_and_model(client, classifier)

    def trained(*names):
        graph = tensord.Graph()
        adapted = randomly_adapted(model, rank=2)
        towers = [graph.call(adapted, name=name)["logits"] for name in names]
        graph.output(
            logits=graph.linear("top", graph.op("Concat", *towers, axis=1), 3 * len(names), 3)
        )
        trainer = client.load(graph).trainer("cross_entropy", SGD)
        trainer.step(BATCH)
        return trainer

    def assert_module_is(trainer, name):
        expected = trainer.run({"input_ids": TOKENS}, fetch=f"{name}.logits")[f"{name}.logits"]
        np.testing.assert_allclose(module(TOKENS)["logits"].detach(), expected, atol=1e-4)

    one, two = trained("encoder"), trained("left", "right")
    one.write_back(module)
    assert_module_is(one, "encoder")
    assert_refused(two, module, "'left.', 'right.'; pass one as prefix")
    assert_refused(two, module, "none of the module's names", prefix="middle")
    two.write_back(module, prefix="right")
    assert_module_is(two, "right")


def test_another_module_is_refused_and_left_as_it_was(client):
    module, model = module_and_model(client, classifier)
    trainer = model.trainer("cross_entropy", SGD)
    trainer.step(BATCH)
    assert_refused(trainer, nn.LSTM(2, 2), "none of the module's names")
    module.head = nn.Linear(6, 4)
    assert_refused(trainer, module, r"'head.bias' has shape \(3,\), and the module's \(4,\)")
    module.head = nn.Identity()
    assert_refused(trainer, module, "no tensor for 'head.")


def linear_model(client, **variables):
    graph = tensord.Graph()
    x = graph.input("x", "float32", ["n", 64])
    for name, value in variables.items():
        variable = graph.variable(name, value.astype("float32"))
        x = x @ variable.T if value.ndim == 2 else x + variable
    graph.output(y=x)
    return client.load(graph)


def test_a_part_of_another_name_is_named_as_the_cause(client):
    model = linear_model(client, **{"encoder.weight": np.eye(64), "head.weight": np.eye(64)})
    module = nn.ModuleDict({name: nn.Linear(64, 64, False) for name in ("backbone", "head")})
    assert_refused(
        model, module, "'encoder.weight'.* 'backbone.weight'; names must agree", prefix=""
    )
    model.write_back(module.backbone, prefix="encoder")
    assert torch.equal(module.backbone.weight, torch.eye(64))


def test_weights_that_were_renamed_or_quantized_are_not_skipped(client):
    weight, bias, module = np.eye(64), np.ones(64), nn.Sequential(nn.Linear(64, 64))
    renamed = linear_model(client, **{"val_7": weight, "0.bias": bias})
    assert_refused(renamed, module, "no tensor for 'val_7'")
    assert_refused(renamed.trainer("mse", SGD), module, "no tensor for 'val_7'")
    quantized = linear_model(client, **{"0.weight": weight, "0.bias": bias}).quantize("int4")
    assert_refused(quantized, module, "no tensor for '0.weight")
    assert_refused(quantized.adapt(), module, "not on a float weight")


def test_a_module_that_ties_what_differs_in_the_model_is_refused(client):
    module = nn.Sequential(nn.Linear(64, 64, bias=False), nn.Linear(64, 64, bias=False))
    module[1].weight = module[0].weight
    model = linear_model(client, **{"0.weight": np.eye(64), "1.weight": np.ones((64, 64))})
    assert_refused(model, module, "ties '0.weight' and '1.weight'")
