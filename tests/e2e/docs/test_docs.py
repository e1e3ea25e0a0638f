"""The snippets of the README and the docs run, and their links lead somewhere.

A page's snippets run in order, in a folder that holds the files which they mention. Every address
in them is replaced by one on loopback.
"""

import json
import os
import re
import shlex
import subprocess
from pathlib import Path

import numpy as np
import pytest

import tensord
from tests.support import onnx_models
from tests.support.paths import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
SNIPPET = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
ADDRESS = re.compile(r"[\w.-]+:7464")

# These change the machine, need a cluster, or are the commands that run the tests.
ELSEWHERE = ("sudo", "sudoedit", "docker", "sbatch", "kubectl")
SCRIPTS = ("tests/", "deploy/")

C_PROGRAM = "#include <err.h>\n{includes}\nint main(void) {{\n{body}\n}}\n"


class Reader:
    """Follows one page."""

    def __init__(self, start_server, build):
        self.start_server, self.build = start_server, build
        self.server = start_server()
        client = self.client = self.server.connect()
        features = np.random.default_rng(0).standard_normal((64, 4), "float32")
        labels = features[:, :3].argmax(axis=1)
        for name, array in [("in", features), ("images", features), ("labels", labels)]:
            np.save(name, array)
        onnx_models.linear(Path("model.onnx"))
        onnx_models.decoder(Path("decoder.onnx"))
        client.load("model.onnx", name="encoder").publish("classifier")
        Path("tokens").write_text(f"team {'0' * 64}\n")
        self.names = {"tensord": tensord, "np": np}
        self.names |= {"features": features, "labels": labels, "held_out": features}
        self.names["batches"] = [(features, labels)]

    def python(self, code):
        if "torch." in code or "module" in code:
            torch = self.names["torch"] = pytest.importorskip("torch")
            self.names |= {"module": torch.nn.Linear(4, 3).eval(), "example": (torch.ones(2, 4),)}
        self.names["client"] = self.client  # in place of one that an earlier snippet has closed
        exec(
            ADDRESS.sub(self.server.address, code).replace("7464", str(self.server.port)),
            self.names,
        )

    def sh(self, code):
        for command in code.replace("\\\n", " ").splitlines():
            program, *arguments = shlex.split(command, comments=True) or ["true"]
            if program == "tensord":
                self.serve(arguments)
            elif program.startswith(SCRIPTS):
                assert os.access(ROOT / program, os.X_OK), program
            elif program not in ELSEWHERE:
                subprocess.run(
                    ["bash", "-o", "pipefail", "-c", ADDRESS.sub(self.server.address, command)],
                    env={**os.environ, "PATH": f"{self.build}:{os.environ['PATH']}"},
                    check=True,
                )

    def serve(self, arguments):
        certificate = (
            "openssl req -x509 -newkey ed25519 -nodes -subj /CN=docs -keyout key.pem -out chain.pem"
        )
        subprocess.run(certificate.split(), check=True, capture_output=True)
        self.start_server(*map(self.localised, arguments)).stop()

    def localised(self, text):
        return re.sub(
            r"/(etc|run|var/lib)/tensord", str(Path.cwd()), ADDRESS.sub("127.0.0.1:0", text)
        )

    def ini(self, code):
        Path("tensord.conf").write_text(self.localised(code))
        self.serve(["--config", "tensord.conf"])

    def c(self, code):
        includes, body = ADDRESS.sub(self.server.address, code).split("\n\n", 1)
        body = body.replace("/* ... */", 'if (y[1] != 0 || y[2] != 3) errx(1, "a wrong result");')
        Path("snippet.c").write_text(C_PROGRAM.format(includes=includes, body=body))
        cache = (self.build / "CMakeCache.txt").read_text()
        sanitizers = [f"-fsanitize={s}" for s in re.findall(r"TENSORD_SANITIZE:STRING=(.+)", cache)]
        flags = [f"-I{ROOT}/client/c", f"-L{self.build}", f"-Wl,-rpath,{self.build}", *sanitizers]
        subprocess.run(["cc", "-Wall", "-Werror", "snippet.c", "-ltensord", *flags], check=True)
        subprocess.run(["./a.out"], check=True)

    def json(self, code):
        json.loads(code)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_snippets_run(page, start_server, build, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    reader = Reader(start_server, build)
    for language, code in SNIPPET.findall(page.read_text()):
        if language not in ("", "yaml"):  # a grammar, a listing, or a part of a manifest
            getattr(reader, language)(code)


def anchors(page):
    headings = re.findall(r"^#+ (.+)$", SNIPPET.sub("", page.read_text()), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_links_lead_somewhere(page):
    prose = re.sub(r"`[^`\n]*`", "", SNIPPET.sub("", page.read_text()))
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text()
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in readme] == []
