"""Each of the stand-in's rules can fail: misuse.cc makes one mistake at a time."""

import signal
import subprocess

import pytest

RULES = {
    "allocation in capture": "forbidden while its thread captures",
    "blocking stream": "must be non-blocking",
    "capture changes threads": "must end on the thread that began it",
    "compute type": "compute type does not suit",
    "default stream": "default stream",
    "discarded workspace": "no workspace",
    "divergent barrier": "only some threads",
    "double free": "freed before",
    "empty grid": "grid or block is out of range",
    "empty product": "empty product",
    "foreign memory": "another device",
    "global capture": "must be thread-local",
    "host access": "host code touched device memory",
    "host matrix": "not within an allocation on the device",
    "large overrun": "an access past the end",
    "leading dimension": "leading dimension",
    "misaligned workspace": "aligned to 256",
    "nccl blocking": "would wait for ever",
    "nccl captured": "capture a collective together",
    "nccl host elements": "not within an allocation",
    "nccl not ready": "is in progress",
    "nccl on any interface": "pick an interface",
    "nccl other thread": "for one thread",
    "nccl second group": "two groups on one GPU",
    "nccl status service": "status service",
    "no shared memory": "without shared memory",
    "pageable copy": "not pinned",
    "reduced precision": "rounded to 16 bits",
    "small overrun": "a write past the end",
    "spinning event": "would spin",
    "unjoined stream": "was not waited for",
    "use after free": "after it was freed",
    "wait in capture": "forbidden while its thread captures",
    "wrong device": "current device",
}


@pytest.fixture
def misuse(build, standin):
    def run(*mistake):
        command = [build / "standin-misuse", *mistake]
        result = subprocess.run(command, capture_output=True, text=True, check=False)
        if result.stdout == "no nccl.h\n":
            pytest.skip("the build found no nccl.h")
        return result

    return run


@pytest.mark.parametrize("way", ["", "nccl"])
def test_a_program_without_mistakes_gets_its_result(misuse, way):
    result = misuse(way)
    assert (result.returncode, result.stdout) == (0, "42\n"), result.stderr


@pytest.mark.parametrize(("mistake", "rule"), RULES.items(), ids=list(RULES))
def test_a_broken_rule_aborts(misuse, mistake, rule):
    result = misuse(mistake)
    assert result.returncode == -signal.SIGABRT
    assert rule in result.stderr


def test_a_misaligned_vector_traps(misuse):
    assert -misuse("misaligned vector").returncode in (signal.SIGILL, signal.SIGTRAP)


@pytest.mark.parametrize(("mistake", "seen"), [("missing wait", 0), ("buffer reused early", 32)])
def test_work_is_deferred_until_something_waits(misuse, mistake, seen):
    assert misuse(mistake).stdout == f"{seen}\n"


@pytest.mark.parametrize("mistake", ["nccl not polled", "nccl aborted"])
def test_an_unfinished_collective_leaves_wrong_elements(misuse, mistake):
    assert misuse(mistake).stdout == "0\n"
