"""Runs the op table's rows and some training steps on a server under the given command, if any."""

import contextlib
import itertools
import os
import signal
import socket
import struct
import subprocess
import sys
import tempfile
import time

import tensord
from tests.ops.case_spec import Refusal
from tests.ops.cases import cases_by_family
from tests.ops.runner import Runner
from tests.support.gpu import ADAM, batch, network


def exercise(client):
    runner, families = Runner(client), cases_by_family()
    del families["collective"]  # They need a group, and have no kernels of ours.
    for case in itertools.chain(*families.values()):
        dtypes = runner.dtypes(case)
        inputs = case.values("float32" if "float32" in dtypes else dtypes[0])
        try:
            runner.eager(case, inputs)
        except tensord.Error:
            if not isinstance(case, Refusal):
                raise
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
