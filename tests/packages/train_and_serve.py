"""Trains a model and serves it, with nothing but the installed packages."""

import subprocess
import sys
from importlib import metadata, resources

import numpy as np

import tensord

assert tensord.__file__.startswith(sys.prefix)
assert resources.files("tensord").joinpath("py.typed").is_file()

x = np.random.default_rng(0).normal(size=(256, 3))
graph = tensord.Graph()
graph.output(y=graph.input("x", "float32", ["n", 3]) @ graph.variable("w", [0.0, 0.0, 0.0]))
with tensord.connect(sys.argv[1]) as client:
    assert client.call("server.hello")["version"] == metadata.version("tensord")
    client.join("alone", sys.argv[1], rank=0, size=1)  # which takes the installed tensord-gloo
    trainer = client.load(graph).trainer("mse", {"kind": "sgd", "lr": 0.1})
    trainer.fit({"x": x, "target": x @ [1, 2, 3]}, epochs=10, progress=False)
    version = trainer.publish("line")

np.save("x.npy", np.eye(3))
command = ["tensorctl", "run", f"line@{version}", "--input", "x.npy", "--output", "."]
subprocess.run([*command, "--server", sys.argv[1]], check=True)
np.testing.assert_allclose(np.load("y.npy"), [1, 2, 3], atol=1e-3)

assert tensord.load(graph)([[1, 1, 1]])["y"] == 0  # on a private server, found on the PATH
