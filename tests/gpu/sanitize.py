"""Runs the op table's rows and some training steps on a server under the given command, if any."""

import contextlib
import importlib
import os
import signal
import socket
import struct
import subprocess
import sys
import tempfile
import time
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "ops"))

from rows import Refusal
from runner import Runner
from test_sessions import ADAM, batch, network

import tensord


def exercise(client):
    runner, cases = Runner(client), Path(sys.path[-1], "cases")
    # The collectives need a group, and have no kernels of ours.
    for path in sorted(set(cases.glob("*.py")) - {cases / "collective.py"}):
        for case in importlib.import_module(f"cases.{path.stem}").CASES:
            dtypes = runner.dtypes(case)
            inputs = case.values("float32" if "float32" in dtypes else dtypes[0])
            with contextlib.suppress(*[tensord.Error] * isinstance(case, Refusal)):
                runner.eager(case, inputs)
    for optimizer in [ADAM, ADAM | {"lazy": True}]:
        trainer = client.load(network()).trainer("cross_entropy", optimizer)
        for seed in range(6):
            trainer.step(batch(seed, 300))


def await_server(path, tool):
    """The id of the process that comes to listen there, which may be any descendant of the tool."""
    while tool.poll() is None:
        with socket.socket(socket.AF_UNIX) as probe:
            if probe.connect_ex(path) == 0:
                credentials = probe.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
                return struct.unpack("3i", credentials)[0]
        time.sleep(0.1)
    sys.exit("the server did not start")


def main():
    """It does not count on the tool to pass on a signal or the standard streams."""
    with tempfile.TemporaryDirectory() as folder:
        path = f"{folder}/socket"
        command = [*sys.argv[1:], os.environ["TENSORD"], "--listen", f"unix:{path}"]
        with subprocess.Popen(command) as tool:
            server = await_server(path, tool)
            try:
                device = os.environ["TENSORD_TEST_DEVICE"]
                with tensord.connect(f"unix:{path}", device=device) as client:
                    exercise(client)
            finally:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(server, signal.SIGTERM)
    return tool.returncode


if __name__ == "__main__":
    sys.exit(main())
