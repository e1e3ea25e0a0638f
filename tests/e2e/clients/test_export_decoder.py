"""`export_decoder` writes files that generate what transformers does."""

import pytest

import tensord

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

SIZES = {"vocab_size": 100, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
SIZES |= {"initializer_range": 0.3, "bos_token_id": None, "eos_token_id": None}
GROUPED = {"intermediate_size": 32, "num_key_value_heads": 1}


def random_model(kind, **options):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SIZES, **options)
    return transformers.AutoModelForCausalLM.from_config(config)


@pytest.mark.parametrize(
    ("kind", "options"),
    [("gpt2", {}), ("mistral", {"sliding_window": 12, "dtype": "bfloat16", **GROUPED})],
    ids=["gpt2", "mistral"],
)
def test_an_export_steps_in_batches_and_gives_the_tokens_of_transformers(
    server, tmp_path, kind, options
):
    module, path = random_model(kind, **options), tmp_path / "new" / "model.onnx"
    tensord.export_decoder(module, path)
    assert all(part.training for part in module.modules())
    assert str(module.dtype) == f"torch.{options.get('dtype', 'float32')}"
    assert list(path.parent.iterdir()) == [path]

    prompt = torch.tensor([[5, 6, 7]])
    module.float().eval()
    expected = module.generate(prompt, max_new_tokens=24, do_sample=False)[0, 3:].tolist()
    model = server.connect(device=None).load(path)
    assert list(model.generate(prompt, 24)) == expected
    assert "runs_alone" not in model.explain(generate=True)


def test_what_cannot_be_exported_is_refused_and_leaves_no_file(tmp_path):
    with pytest.raises(tensord.InvalidArgument, match="Linear is not a decoder"):
        tensord.export_decoder(torch.nn.Linear(1, 1), tmp_path / "model.onnx")
    module = random_model("gpt2")
    module.lm_head = torch.nn.Linear(1, 1)
    with pytest.raises(tensord.Unsupported, match="shapes cannot be multiplied"):
        tensord.export_decoder(module, tmp_path / "model.onnx")
    assert list(tmp_path.iterdir()) == []
