"""Runs the op table's rows and some training steps on a server under the given command."""

import contextlib
import importlib
import os
import subprocess
import sys
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "ops"))

from rows import Refusal
from runner import Runner
from test_sessions import ADAM, batch, network

import tensord


def exercise(client):
    runner, cases = Runner(client), Path(sys.path[-1], "cases")
    for path in sorted(cases.glob("*.py")):
        for case in importlib.import_module(f"cases.{path.stem}").CASES:
            dtypes = runner.dtypes(case)
            inputs = case.values("float32" if "float32" in dtypes else dtypes[0])
            with contextlib.suppress(*[tensord.Error] * isinstance(case, Refusal)):
                runner.eager(case, inputs)
    for optimizer in [ADAM, ADAM | {"lazy": True}]:
        trainer = client.load(network()).trainer("cross_entropy", optimizer)
        for seed in range(6):
            trainer.step(batch(seed, 300))


def main():
    command = [*sys.argv[1:], os.environ["TENSORD"], "--exit-with-stdin", "--listen", "127.0.0.1:0"]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as server:
        ready = next(line for line in server.stdout if line.startswith("listening on "))
        with tensord.connect(ready.split()[-1], device=os.environ["TENSORD_TEST_DEVICE"]) as client:
            exercise(client)
        print(server.communicate()[0].strip())
    return server.returncode


if __name__ == "__main__":
    sys.exit(main())
