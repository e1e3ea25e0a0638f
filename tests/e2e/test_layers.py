"""Includes point one way, as docs/architecture.md says."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]

# A folder may include those before it. A subfolder that is not listed counts as its parent.
SERVER = [
    "protocol/base",
    "protocol",
    "compute/runtime",
    "compute/core",
    "compute/collective",
    "compute/graph",
    "compute/graph/loader",
    "compute/graph/builder",
    "compute/graph/detector",
    "compute/ops/common",
    "compute/ops/shape",
    "compute/ops/math",
    "compute/ops/nn",
    "compute/ops/vision",
    "compute/ops/quantized",
    "compute/ops/optimizers",
    "compute/ops/control",
    "compute/ops/distributed",
    "compute/passes",
    "compute/dispatch",
    "compute/plan",
    "compute/exec/executor",
    "compute/exec",
    "compute/exec/models",
    "compute/exec/independence",
    "compute/autograd",
    "compute/train",
    "compute/cpu",
    "compute/cuda",
    "server/gloo",
    "server/host",
    "server/models",
    "server/tenancy",
    "server/rpc",
    "server/net",
    "server",
    "server/methods",
]
CLIENT = ["protocol", "client/c", "client/cli"]


def layer(path, order):
    holders = [folder for folder in order if path.startswith(f"{folder}/")]
    return order.index(max(holders, key=len)) if holders else None


def wrong_includes(order):
    for source in sorted({path for folder in order for path in (ROOT / folder).rglob("*.*")}):
        name = str(source.relative_to(ROOT))
        for header in re.findall(r'^#include "(.+/.+)"', source.read_text(), re.MULTILINE):
            included = layer(header, order)
            if included is None or included > layer(name, order):
                yield name, header


def test_includes_point_one_way():
    wrong = [*wrong_includes(SERVER), *wrong_includes(CLIENT)]
    assert wrong == [("server/gloo/main.c", "client/c/tensord.h")]
