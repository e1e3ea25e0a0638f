"""Flags, the configuration file, and listening."""

import re
import subprocess

import pytest

import tensord
from tests.support.paths import ROOT

DOCS = ROOT / "docs"


def limits(server):
    return server.connect().call("server.hello")["limits"]


@pytest.fixture
def run(build):
    def run(*flags):
        command = [build / "tensord", *map(str, flags)]
        return subprocess.run(command, capture_output=True, text=True, timeout=60)

    return run


@pytest.mark.parametrize("size", ["1536K", "1.5M", "1.5m", "1.5 MiB", "1.5Mi", "1.5MB", "1572864"])
def test_a_size_may_be_spelled_in_the_usual_ways(start_server, size):
    assert limits(start_server(f"--session-memory={size}"))["session_memory"] == 1536 << 10


def test_flags_override_the_file_which_reads_the_same_however_it_was_typed(start_server, tmp_path):
    file = tmp_path / "tensord.conf"
    lines = [
        "\ufeff# Limits",
        "",
        "  max-queue\t=\t7   # small",
        'Session_Memory = "2M"',
        "--keep-versions 3",
        "tenant-sessions=5",
        "allow-anonymous",
        "listen = nowhere",
    ]
    file.write_bytes("\r\n".join(lines).encode())
    found = limits(start_server("--tenant-sessions", 9, "--config", file))
    wanted = {"queue": 7, "session_memory": 2 << 20, "keep_versions": 3, "tenant_sessions": 9}
    assert found.items() >= wanted.items()


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("thread = 2", 'no option "thread"'),
        ("threads =", "threads needs a value"),
        ("threads = 1,000", "whole number"),
        ("memory = 1e9", "size such as"),
        ("memory = 8Q", "size such as"),
        ("drain-timeout = 5m", "seconds"),
        ('data-dir = "open', "quotes"),
        ("config = other", "cannot name another"),
    ],
)
def test_a_bad_line_is_refused_with_its_place_and_cause(run, tmp_path, line, words):
    file = tmp_path / "tensord.conf"
    file.write_text(f"# first\n{line}\n")
    done = run("--config", file)
    assert done.returncode == 2
    assert re.search(f"tensord.conf:2: .*{words}", done.stderr)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--threads", 0], "whole number"),
        (["--threads"], "needs a value"),
        (["--threads", 18, "--memory", "64M"], "room for 17 threads"),
        (["stray"], "no option"),
        (["--tls-cert", "alone"], "tls-key"),
        (["--listen", "7464"], "neither HOST:PORT"),
        (["--listen", "127.0.0.1:65536"], "neither HOST:PORT"),
        (["--listen", "unix:" + "x" * 200], "107 bytes"),
        (["--config", "/no/such/file"], "No such file"),
        (["--data-dir", "/no/such/folder"], "No such file"),
        (["--model", "m=/no/such/model.onnx"], "No such file"),
        (["--model", f"m={__file__}"], "--model m="),
    ],
)
def test_a_server_that_cannot_start_says_why(run, flags, words):
    done = run("--listen", "127.0.0.1:0", *flags)
    assert (done.returncode > 0, done.stdout) == (True, "")
    assert words in done.stderr


def test_every_listener_is_announced_and_serves(start_server, tmp_path):
    server = start_server("--listen", "127.0.0.1:0", "--listen", f"unix:{tmp_path}/socket")
    assert server.addresses[1] == f"unix:{tmp_path}/socket"
    for address in server.addresses:
        with tensord.connect(address) as client:
            assert client.call("server.ping") == {}


def test_a_socket_file_is_taken_over_only_from_a_server_that_is_dead(start_server, run, tmp_path):
    flags = ("--listen", f"unix:{tmp_path}/socket")
    first = start_server(*flags)
    assert "in use" in run(*flags).stderr
    assert first.connect().call("server.ping") == {}
    first.kill()
    assert start_server(*flags).connect().call("server.ping") == {}


def test_the_manual_names_every_flag_limit_and_method(run, client):
    operations, protocol = ((DOCS / page).read_text() for page in ("operations.md", "protocol.md"))
    flags = re.findall(r"^  (--[a-z-]+)", run("--help").stdout, re.MULTILINE)
    assert len(flags) > 20
    assert [flag for flag in flags if f"`{flag}" not in operations] == []
    names = client.call("server.hello")["limits"]
    assert [name for name in names if f"`{name}`" not in operations] == []
    with pytest.raises(tensord.NotFound) as refusal:
        client.call("?")
    methods = refusal.value.message.partition("there are ")[2].split(", ")
    assert [method for method in methods if f"`{method}`" not in protocol] == []
