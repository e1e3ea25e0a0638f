"""Keeps the table in docs/ops.md equal to the server's registry.

After changing an op, run this test with TENSORD_REWRITE_DOCS=1 to rewrite the table.
"""

import os

from tests.support.paths import ROOT

PAGE = ROOT / "docs" / "ops.md"
HEADER = "| Op | Inputs | Dtypes | Devices | Gradient |\n|---|---|---|---|---|\n"
FLOATS = ["float16", "bfloat16", "float32", "float64"]
SIGNED = ["int8", "int16", "int32", "int64"]
UNSIGNED = ["uint8", "uint16", "uint32", "uint64"]
GROUPS = {
    "all": ["bool", *SIGNED, *UNSIGNED, *FLOATS],
    "numbers": SIGNED + UNSIGNED + FLOATS,
    "floats": FLOATS,
    "integers": SIGNED + UNSIGNED,
    "signed": SIGNED,
    "unsigned": UNSIGNED,
    "4-bit": ["int4", "uint4"],
}


def abbreviated(dtypes):
    words = []
    for word, members in GROUPS.items():
        if set(members) <= set(dtypes):
            words.append(word)
            dtypes = [dtype for dtype in dtypes if dtype not in members]
    return ", ".join(words + dtypes)


def row(op):
    inputs = [
        slot["name"] + ("…" if slot["variadic"] else "?" if slot["optional"] else "")
        for slot in op["inputs"]
    ]
    devices = sorted({kernel["device"] for kernel in op["kernels"]})
    cells = [
        f"`{op['op']}`",
        ", ".join(inputs),
        abbreviated(op["inputs"][0]["dtypes"]) if inputs else "",
        ", ".join(devices) or ("expanded" if op["expands"] else "engine"),
        "yes" if op["gradient"] else "",
    ]
    return f"| {' | '.join(cells)} |\n"


def test_the_table_of_ops_is_current(client):
    ops = [client.call("op.describe", op=name) for name in client.call("op.list")["ops"]]
    prose, _ = PAGE.read_text("utf-8").split(HEADER)
    current = prose + HEADER + "".join(map(row, ops))
    if os.environ.get("TENSORD_REWRITE_DOCS"):
        PAGE.write_text(current, "utf-8")
    assert PAGE.read_text("utf-8") == current, __doc__
