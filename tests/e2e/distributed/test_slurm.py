"""deploy/train.slurm on one node, with scripts in place of Slurm's commands."""

import os
import socket
import subprocess
import sys

from tests.support.paths import ROOT

COMMANDS = {
    "scontrol": "echo 127.0.0.1",
    "srun": 'shift; SLURM_PROCID=0 SLURM_NTASKS=1 exec "$@"',
    "tensord": 'exec "$TENSORD" "${@/0.0.0.0/127.0.0.1}"',
}
JOB = """
import os, tensord
client = tensord.connect()
client.join("job", os.environ["TENSORD_LEADER"])
print(client.rank, client.replicas)
"""


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def test_the_command_finds_its_server_and_joins_a_group(tmp_path):
    commands = tmp_path / "bin"
    commands.mkdir()
    for name, text in COMMANDS.items():
        (commands / name).write_text(f"#!/usr/bin/env bash\n{text}\n")
        (commands / name).chmod(0o755)
    environment = os.environ | {
        "PATH": f"{commands}:{os.environ['PATH']}",
        "PYTHONPATH": str(ROOT / "client/python"),
        "TENSORD_PORT": str(free_port()),
        "SLURM_JOB_NODELIST": "node",
        "SLURM_CPUS_ON_NODE": "1",
    }
    command = ["bash", ROOT / "deploy/train.slurm", "127.0.0.0/8", sys.executable, "-c", JOB]
    job = subprocess.run(
        command, cwd=tmp_path, env=environment, capture_output=True, text=True, check=False
    )
    assert (job.returncode, job.stdout) == (0, "0 1\n"), job.stderr
