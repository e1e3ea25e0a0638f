"""Trainers of decoders need only the tokens, and have the losses of transformers."""

import copy

import numpy as np
import onnx
import pytest
import torch
from torch.nn import functional

import tensord
from tensord import Graph
from tests.support.exported_decoders import (
    FRAMES,
    VOCABULARY,
    WIDTH,
    causal_decoder,
    merged_decoder,
    tiny_model,
)
from tests.support.replicas import call_all, group_on, step_on

torch.set_num_threads(1)

SGD = {"kind": "sgd", "lr": 0.5}
IDS = np.random.default_rng(0).integers(3, VOCABULARY, (3, 7))
LENGTHS = [7, 4, 2]
TRAINED = "ln_f.weight"


@pytest.fixture
def gpt2(client):
    """It adds an embedding of each position, so wrong positions show."""
    return client.load(causal_decoder("gpt2"))


def their_loss(ids, labels=None):
    labels = ids if labels is None else labels
    return tiny_model("gpt2")(torch.tensor(ids), labels=torch.tensor(labels)).loss.item()


def test_steps_on_tokens_alone_are_those_of_transformers_and_the_trainer_still_generates(gpt2):
    theirs = copy.deepcopy(tiny_model("gpt2"))
    optimizer = torch.optim.SGD([theirs.transformer.ln_f.weight.requires_grad_()], SGD["lr"])
    trainer = gpt2.trainer("next_token", SGD, params=TRAINED)
    for _ in range(3):
        loss = theirs(torch.tensor(IDS), labels=torch.tensor(IDS)).loss
        evaluated = trainer.run({"input_ids": IDS}, fetch=["loss"])["loss"]
        assert [evaluated, trainer.step({"input_ids": IDS})] == pytest.approx(
            [loss.item()] * 2, 1e-5
        )
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    expected = theirs(torch.tensor(IDS[:1])).logits[0, -1].argmax().item()
    assert list(trainer.generate(IDS[0], 1)) == [expected]


def test_fed_labels_are_shifted_and_minus_100_is_ignored(gpt2):
    labels = np.where(np.arange(7) < 3, -100, IDS[::-1])
    trainer = gpt2.trainer("next_token", SGD, params=TRAINED)
    loss = trainer.step({"input_ids": IDS, "labels": labels})
    assert loss == pytest.approx(their_loss(IDS, labels), 1e-5)


@pytest.mark.parametrize("side", ["left", "right"])
def test_a_padded_batch_has_the_loss_of_its_rows_without_padding(gpt2, side):
    rows = [row[:length] for row, length in zip(IDS, LENGTHS, strict=True)]
    pads = [(7 - n, 0) if side == "left" else (0, 7 - n) for n in LENGTHS]
    ids = np.stack([np.pad(row, pad) for row, pad in zip(rows, pads, strict=True)])
    expected = np.average([their_loss(row[None]) for row in rows], weights=np.array(LENGTHS) - 1)
    trainer = gpt2.trainer("next_token", SGD, params=TRAINED)
    loss = trainer.step({"input_ids": ids, "attention_mask": np.int64(ids != 0)})
    assert loss == pytest.approx(expected, 1e-5)


def test_a_fed_cache_moves_the_positions_and_lengthens_the_mask(gpt2):
    trainer = gpt2.trainer("next_token", SGD, params=TRAINED)
    first = trainer(input_ids=IDS[:, :3])
    del first["logits"]
    cache = {name.replace("present", "past_key_values"): value for name, value in first.items()}
    expected = their_loss(IDS, np.where(np.arange(7) < 4, -100, IDS))
    assert trainer.step({"input_ids": IDS[:, 3:], **cache}) == pytest.approx(expected, 1e-5)


def test_labels_can_be_smoothed(gpt2):
    logits = tiny_model("gpt2")(torch.tensor(IDS)).logits[:, :-1].transpose(1, 2)
    expected = functional.cross_entropy(logits, torch.tensor(IDS[:, 1:]), label_smoothing=0.2)
    trainer = gpt2.trainer({"kind": "next_token", "label_smoothing": 0.2}, SGD, params=TRAINED)
    assert trainer.step({"input_ids": IDS}) == pytest.approx(expected.item(), 1e-5)


def test_replicas_share_the_rows_even_if_one_gets_none(server):
    clients = group_on(server, 3)
    for client in clients:
        model = client.load(causal_decoder("gpt2"))
        model.trainer("next_token", SGD, params=TRAINED, name="trainer")
    for result in call_all(clients, "graph.run", step_on({"input_ids": IDS}, [2, 0, 1])):
        assert result["outputs"]["loss"] == pytest.approx(their_loss(IDS), 1e-5)


def with_a_bias(file):
    """The file's own weights are constants of its branches."""
    model = onnx.load_from_string(file)
    model.graph.node[0].output[0] = "unbiased"
    model.graph.node.append(onnx.helper.make_node("Add", ["unbiased", "bias"], ["logits"]))
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.zeros(VOCABULARY, "f4"), "bias"))
    return model.SerializeToString()


def test_an_encoder_decoder_predicts_its_own_tokens_and_refuses_to_shift_labels(client):
    encoded = np.random.default_rng(1).normal(size=(3, FRAMES, WIDTH)).astype("f4")
    feeds = {"input_ids": IDS, "encoder_hidden_states": encoded}
    logits = tiny_model("whisper")(
        decoder_input_ids=torch.tensor(IDS), encoder_outputs=(torch.tensor(encoded),)
    ).logits.transpose(1, 2)
    graph = client.load(with_a_bias(merged_decoder("whisper")))
    trainer = graph.trainer("next_token", SGD)
    with pytest.raises(tensord.InvalidArgument, match="labels are not shifted"):
        trainer.step({**feeds, "labels": IDS})
    expected = functional.cross_entropy(logits[..., :-1], torch.tensor(IDS[:, 1:]))
    assert trainer.step(feeds) == pytest.approx(expected.item(), 1e-5)

    unshifted = graph.trainer({"kind": "cross_entropy", "axis": -1}, SGD)
    expected = functional.cross_entropy(logits, torch.tensor(IDS))
    assert unshifted.step({**feeds, "target": IDS}) == pytest.approx(expected.item(), 1e-5)


def bigram(attends=False):
    graph = Graph()
    ids = graph.input("input_ids", "int32", ["batch", "length"])
    mask = graph.input("attention_mask", "int32", ["batch", "length"])
    x = graph.op("Gather", graph.variable("table", np.zeros((VOCABULARY, VOCABULARY), "f4")), ids)
    if attends:
        last = mask.sum(1) - 1
        operands = x, x, x, None, None, last, np.int32(7)
        x = graph.op("com.microsoft.GroupQueryAttention", *operands, num_heads=1, kv_num_heads=1)
    graph.output(y=x)
    return graph


@pytest.mark.parametrize(("length", "loss"), [(7, np.log(VOCABULARY)), (1, 0), (0, 0)])
def test_a_graph_needs_no_cache_and_a_row_no_second_token(client, length, loss):
    trainer = client.load(bigram()).trainer("next_token", SGD)
    assert trainer.step({"input_ids": np.int32(IDS[:, :length])}) == pytest.approx(loss)


def test_padding_that_the_graph_cannot_hide_is_refused(client):
    trainer = client.load(bigram(attends=True)).trainer("next_token", SGD)
    mask = np.int32(np.arange(7) < np.array(LENGTHS)[:, None])
    feeds = {"input_ids": np.int32(IDS), "attention_mask": mask}
    with pytest.raises(tensord.InvalidArgument, match=r"row 1 .* pad on the right"):
        trainer.step({**feeds, "attention_mask": mask[:, ::-1]})
    with pytest.raises(tensord.InvalidArgument, match=r"shape \[3,5\], and the tokens need"):
        trainer.step({**feeds, "attention_mask": mask[:, :5]})
    assert trainer.step(feeds) == pytest.approx(np.log(VOCABULARY))


def test_padding_is_no_target_even_if_the_tokens_are_named_as_the_target(gpt2):
    batch = {"input_ids": IDS, "attention_mask": np.int64(np.arange(7) < np.c_[LENGTHS])}
    losses = ["next_token", {"kind": "next_token", "target": "input_ids"}]
    default, named = (gpt2.trainer(loss, SGD, params=TRAINED).step(batch) for loss in losses)
    assert named == default


@pytest.mark.parametrize(
    ("loss", "shapes"),
    [
        ("next_token", {}),
        ("next_token", {"input_ids": [2, 7]}),
        ({"kind": "cross_entropy", "axis": -1}, {"input_ids": [1, 1]}),
    ],
)
def test_explaining_a_step_makes_up_the_inputs_that_have_no_shape(gpt2, loss, shapes):
    assert gpt2.trainer(loss, SGD, params=TRAINED).explain(shapes)["arena_bytes"] > 0
