"""Fixtures for GPU sessions. They use the stand-in, unless TENSORD_TEST_DEVICE names a device."""

import os

import pytest


@pytest.fixture(scope="session")
def standin(build):
    """The environment of a server that runs on the stand-in."""
    module = build / "tensord-cuda-standin.so"
    if not module.exists():
        pytest.skip("the stand-in is built only with the CUDA toolkit, and without sanitizers")
    return {"TENSORD_CUDA_MODULE": str(module)}


@pytest.fixture(scope="session")
def device():
    """Not the stand-in's first, which a thread would have without asking."""
    return os.environ.get("TENSORD_TEST_DEVICE", "cuda:1")


@pytest.fixture(scope="session")
def gpu_environment(request):
    return {} if "TENSORD_TEST_DEVICE" in os.environ else request.getfixturevalue("standin")


@pytest.fixture
def gpu_server(start_server, gpu_environment):
    return start_server(env=gpu_environment)


@pytest.fixture
def gpu(gpu_server, device):
    return gpu_server.connect(device=device)


@pytest.fixture
def cpu(gpu_server):
    """A session of the same server, to compare with."""
    return gpu_server.connect(device="cpu")
