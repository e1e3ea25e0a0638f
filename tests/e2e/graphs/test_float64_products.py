"""Products of float64 matrices that are large enough to be split among the pool's threads."""

import re
import resource
from pathlib import Path

import numpy as np
import pytest


def uniform(seed, *shape):
    return np.random.default_rng(seed).uniform(-1, 1, shape)


def multiply(client, a, b, op="MatMul", **attrs):
    return client.call("op.run", op=op, inputs=[a, b], attrs=attrs)["outputs"][0]


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("sizes", [(200, 1030, 390), (1, 700, 500), (500, 700, 1), (40, 0, 40)])
def test_they_agree_with_numpy(client, sizes, transposed):
    rows, depth, columns = sizes
    a, b = uniform(0, rows, depth), uniform(1, depth, columns)
    operands = (a.T.copy(), b.T.copy()) if transposed else (a, b)
    product = multiply(client, *operands, "Gemm", transA=transposed, transB=transposed)
    np.testing.assert_allclose(product, a @ b, rtol=0, atol=1e-12)


@pytest.mark.threaded
def test_the_number_of_threads_does_not_change_their_bits(start_server):
    a = uniform(0, 3, 200, 200)
    alone, shared = (multiply(start_server("--threads", n).connect(), a, a) for n in (1, 4))
    assert alone.tobytes() == shared.tobytes()


@pytest.mark.cpu_only
def test_they_need_little_address_space(start_server):
    """As under `ulimit -v`."""
    server = start_server("--threads", 2)
    client, process = server.connect(), server.process.pid
    a = uniform(0, 300, 300)
    client.call("op.run", op="Add", inputs=[a, a])
    used_kib = int(re.search(r"VmSize:\s*(\d+)", Path(f"/proc/{process}/status").read_text())[1])
    limits = resource.prlimit(process, resource.RLIMIT_AS)
    resource.prlimit(process, resource.RLIMIT_AS, ((used_kib << 10) + (64 << 20), limits[1]))
    try:
        product = multiply(client, a, a)
    finally:
        resource.prlimit(process, resource.RLIMIT_AS, limits)
    np.testing.assert_allclose(product, a @ a, rtol=0, atol=1e-12)
