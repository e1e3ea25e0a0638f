"""The examples do what they say, and the real MiniLM agrees with ONNX Runtime."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from tests.support.paths import ROOT

EXAMPLES = ROOT / "client" / "examples"


def output_of(*command, **environment):
    result = subprocess.run(
        command, env={**os.environ, **environment}, capture_output=True, text=True, timeout=500
    )
    assert result.returncode == 0, result.stderr
    return result.stdout


def example(name, *arguments):
    return output_of(
        sys.executable, EXAMPLES / name, *arguments, PYTHONPATH=str(ROOT / "client" / "python")
    )


@pytest.fixture(scope="module")
def minilm():
    hub = pytest.importorskip("huggingface_hub")
    http = pytest.importorskip("httpx2")  # the hub's own, whose proxy errors it passes on
    try:
        hub.hf_hub_download("Xenova/all-MiniLM-L6-v2", "tokenizer.json")
        return hub.hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    except (OSError, http.TransportError) as error:
        pytest.skip(f"the model hub cannot be reached: {type(error).__name__}")


def test_the_real_minilm_matches_onnx_runtime(client, minilm):
    reference = pytest.importorskip("onnxruntime").InferenceSession(minilm)
    model = client.load(minilm)
    random = np.random.default_rng(0)
    for batch, length in [(1, 1), (1, 16), (3, 7), (8, 33), (2, 128), (1, 300)]:
        kept = random.integers(1, length + 1, (batch, 1))
        feeds = {
            "input_ids": random.integers(1000, 30000, (batch, length)),
            "attention_mask": (np.arange(length) < kept).astype("int64"),
            "token_type_ids": np.zeros((batch, length), "int64"),
        }
        (expected,) = reference.run(None, feeds)
        np.testing.assert_allclose(model(**feeds)["last_hidden_state"], expected, rtol=0, atol=1e-4)


def test_sentence_search_puts_the_fitting_sentence_first(server, minilm):
    query, best, *rest = example("sentence_search.py", "--server", server.address).splitlines()
    assert "bread" in query
    assert "Knead the dough" in best
    assert len(rest) == 4


def test_a_stock_go_codec_runs_an_op_and_a_graph_and_reads_an_error(server):
    if not shutil.which("go") or not Path("/usr/share/gocode/src/github.com/ugorji").is_dir():
        pytest.skip("needs golang-go and golang-github-ugorji-go-codec-dev")
    environment = {"GO111MODULE": "off", "GOPATH": "/usr/share/gocode", "CGO_ENABLED": "0"}
    total, refusal, scores = output_of(
        "go", "run", EXAMPLES / "service.go", server.address, **environment
    ).splitlines()
    assert total == "sum: [11 22 33]"
    assert refusal.startswith("refused as invalid_argument (")
    assert scores == "scores: [5 0]"


def test_a_served_model_follows_its_drifting_data(server):
    printed = example("online_learning.py", "--server", server.address)
    rounds = re.findall(r"version (\d+) is right (\d+)%.* first version (\d+)%", printed)
    versions, latest, first = zip(*([int(number) for number in row] for row in rounds))
    assert list(versions) == sorted(set(versions))
    assert min(latest) >= 85
    assert first[-1] < 65


def test_the_c_example_learns_a_circle(server, build):
    right = re.search(r"(\d+) of 128", output_of(build / "example-train", server.address))[1]
    assert int(right) >= 120


def test_the_c_library_exports_only_its_own_names(build):
    symbols = output_of(
        "nm", "--dynamic", "--defined-only", "--just-symbols", build / "libtensord.so"
    )
    declared = re.findall(
        r"^\w[^(\n]*\b(tensord_\w+)\(", (ROOT / "client/c/tensord.h").read_text(), re.MULTILINE
    )
    assert {symbol.partition("@")[0] for symbol in symbols.split()} == {*declared, "TENSORD_0"}


def test_the_quickstart_example_learns_saves_and_serves(tmp_path):
    if not Path("/usr/share/datasets/fashion-mnist").is_dir():
        pytest.skip("needs dataset-fashion-mnist")
    printed = example("fashion_mnist.py", "--epochs", "1", "--data-dir", tmp_path)
    assert float(re.search(r"Test accuracy ([\d.]+)%", printed)[1]) > 83
    assert "trousers   (it is: trousers)" in printed
    assert any(path.name.startswith("fashion") and path.is_file() for path in tmp_path.rglob("*"))


def test_the_parameter_server_s_workers_fit_their_rows(server):
    before, after = example("parameter_server.py", "--server", server.address).splitlines()
    assert float(before.split()[-1]) > 900
    assert float(after.split()[-1]) < 0.01


def test_fine_tuning_the_real_minilm_makes_its_loss_fall(server, minilm):
    summary, *verdicts = example("fine_tune.py", "--server", server.address).splitlines()
    first, last = map(float, re.findall(r"\d+\.\d+", summary))
    assert last < first / 10
    assert [line.split()[0] for line in verdicts] == ["praise", "complaint"]


def test_lora_trains_only_its_adapters_and_the_loss_falls(server, minilm):
    summary, first, *_, last = example("lora.py", "--server", server.address).splitlines()
    assert summary.startswith("training 48 adapters")
    assert float(last.split()[-1]) < float(first.split()[-1]) / 4
