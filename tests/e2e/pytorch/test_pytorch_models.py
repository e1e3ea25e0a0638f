"""Small, freshly initialised models of the common families train to PyTorch's losses.

As modules they always do. As files that an exporter wrote with its default options, they do so too,
or `train.create` refuses and says how to export.
"""

import copy
import dataclasses
import io
from collections.abc import Callable

import pytest
import torch
from numpy.testing import assert_allclose

import tensord
from tests.support.pytorch import assert_steps_alike

transformers = pytest.importorskip("transformers")
nn = torch.nn

WORDS, CLASSES = 23, 3
SGD = {"lr": 0.1, "momentum": 0.9}


def gpt2():
    sizes = {"vocab_size": WORDS, "n_positions": 16, "n_embd": 8, "n_layer": 2, "n_head": 2}
    no_dropout = {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}
    config = transformers.GPT2Config(**sizes, **no_dropout, bos_token_id=0, eos_token_id=0)
    return transformers.GPT2LMHeadModel(config)


def bert():
    config = transformers.BertConfig(
        vocab_size=WORDS,
        hidden_size=8,
        num_hidden_layers=1,
        num_attention_heads=2,
        intermediate_size=16,
        max_position_embeddings=16,
        hidden_dropout_prob=0,
        attention_probs_dropout_prob=0,
        initializer_range=0.3,
        num_labels=CLASSES,
    )
    return transformers.BertForSequenceClassification(config)


def resnet():
    config = transformers.ResNetConfig(
        embedding_size=4, hidden_sizes=[4, 8], depths=[1, 1], layer_type="basic", num_labels=CLASSES
    )
    return transformers.ResNetForImageClassification(config)


class Lstm(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(WORDS, 6)
        self.lstm = nn.LSTM(6, 5, num_layers=2, batch_first=True, bidirectional=True)
        self.head = nn.Linear(10, CLASSES)

    def forward(self, input_ids):
        return {"logits": self.head(self.lstm(self.embedding(input_ids))[0][:, -1])}


def words(rows, length):
    return {"input_ids": torch.randint(WORDS, (rows, length))}


def padded_words(rows, length):
    mask = (torch.arange(length) <= torch.randint(length, (rows, 1))).long()
    return {"input_ids": words(rows, length)["input_ids"] * mask, "attention_mask": mask}


def images(rows, length):
    return {"pixel_values": 2 * torch.randn(rows, 3, 4 * length, 4 * length + 1) + 1}


@dataclasses.dataclass
class Family:
    build: Callable
    batch: Callable
    refused: tuple = ()  # the exporters whose default options lose what training needs


FAMILIES = {
    "gpt2": Family(gpt2, words, refused=("default",)),
    "bert": Family(bert, padded_words, refused=("default", "older")),
    "resnet": Family(resnet, images, refused=("default", "older")),
    "lstm": Family(Lstm, words),
}


@pytest.fixture(params=FAMILIES)
def family(request):
    torch.manual_seed(0)
    return FAMILIES[request.param]


def classification_steps(module, batches):
    for batch in batches:
        logits = module(**batch)["logits"]
        target = torch.randint(CLASSES, logits.shape[:-1])
        loss = nn.functional.cross_entropy(logits.flatten(0, -2), target.flatten())
        yield {**batch, "target": target}, loss


def assert_evaluates_alike(trainer, module, batch):
    expected = module.eval()(**batch)["logits"].detach()
    assert_allclose(trainer(batch)["logits"], expected, rtol=1e-3, atol=1e-4)


def make_trainer(model):
    loss = {"kind": "cross_entropy", "output": "logits", "axis": -1}
    return model.trainer(loss, {"kind": "sgd", **SGD})


def test_a_module_trains_at_sizes_other_than_its_example_s(client, family):
    module = family.build().train()
    trainer = make_trainer(client.load(module, family.batch(1, 4)))
    sizes = [(3, 5), (4, 7), (2, 3), (3, 5), (5, 6)]
    batches = [family.batch(*size) for size in sizes]
    assert_steps_alike(trainer, module, SGD, classification_steps(module, batches))
    assert_evaluates_alike(trainer, module, family.batch(1, 1))
    assert_evaluates_alike(trainer, module, family.batch(2, 9))


class Logits(nn.Module):
    """What a user must wrap a Hugging Face module in, for either exporter to take it."""

    def __init__(self, module, names):
        super().__init__()
        self.module, self.names = module, names

    def forward(self, *inputs):
        return self.module(**dict(zip(self.names, inputs)))["logits"]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("exporter", ["default", "older"])
def test_a_file_trains_or_is_refused_with_the_way_to_export(client, family, exporter):
    module, example, file = family.build().train(), family.batch(3, 5), io.BytesIO()
    wrapped = Logits(copy.deepcopy(module), list(example))
    names = {"input_names": list(example), "output_names": ["logits"]}
    torch.onnx.export(wrapped, tuple(example.values()), file, dynamo=exporter == "default", **names)
    model = client.load(file.getvalue())
    if exporter in family.refused:
        with pytest.raises(tensord.Error, match="optimize=False"):
            make_trainer(model)
    else:
        trainer = make_trainer(model)
        batches = [family.batch(3, 5) for _ in range(5)]
        assert_steps_alike(trainer, module, SGD, classification_steps(module, batches))
        assert_evaluates_alike(trainer, module, example)
