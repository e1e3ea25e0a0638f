"""The collectives in a group of one. tests/e2e/distributed has larger groups."""

from tests.ops.case_spec import Case, Refusal


def same(x, **_):
    return x


CASES = [
    Case("AllReduce", (3, 5), oracle=same),
    Case("AllReduce", (7,), reduce="max", oracle=same),
    Case("ReduceScatter", (4, 3), reduce="mean", oracle=same),
    Case("AllGather", (2, 3), oracle=same),
    Case("Broadcast", (2, 3), root=0, oracle=same),
    Refusal("Broadcast", (2,), root=1, message="no rank 1"),
    Refusal("ReduceScatter", (), message="no rows"),
]
