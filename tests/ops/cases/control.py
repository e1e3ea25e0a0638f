import numpy as np

from tests.ops.case_spec import FLOATS, Case, Refusal


def body(inputs, outputs, *nodes):
    """Each node is (op, its inputs, its output), with names between spaces."""
    return {
        "inputs": [{"name": name} for name in inputs.split()],
        "nodes": [{"op": op, "inputs": names.split(), "outputs": [y]} for op, names, y in nodes],
        "outputs": outputs.split(),
    }


def constant(*elements):
    node = {"op": "Constant", "inputs": [], "outputs": ["c"], "attrs": {"value_ints": elements}}
    return {"inputs": [], "nodes": [node], "outputs": ["c"]}


def doubled(trips, _, x, body):
    steps = np.array([x * 2**trip for trip in range(trips + 1)])
    return steps[-1], steps[1:]


BRANCHES = {"then_branch": constant(1, 2), "else_branch": constant(3)}
DOUBLE = body(
    "trip more x",
    "still twice seen",
    ("Identity", "more", "still"),
    ("Add", "x x", "twice"),
    ("Identity", "twice", "seen"),
)
FUNCTIONS = {"f": body("a b", "y", ("Mul", "a b", "product"), ("Add", "product a", "y"))}

# An If's float operands are those that its branches capture, so it is differentiated within a Call.
CHOICE = body("pick a b", "y", ("If", "pick", "y"))
CHOICE["nodes"][0]["attrs"] = {
    "then_branch": body("", "product", ("Mul", "a b", "product")),
    "else_branch": body("", "difference", ("Sub", "b a", "difference")),
}

CASES = [
    *(
        Case(
            "Call",
            pick,
            (2, 3),
            (3,),
            function="f",
            functions={"f": CHOICE},
            dtypes=FLOATS,
            oracle=lambda pick, a, b, function: a * b if pick else b - a,
        )
        for pick in (True, False)
    ),
    Case("If", True, **BRANCHES, oracle=lambda *_, **__: np.array([1, 2])),
    Case("If", False, **BRANCHES, oracle=lambda *_, **__: np.array([3])),
    Refusal("If", [True, False], **BRANCHES),
    Case(
        "Loop",
        3,
        True,
        (2, 3),
        body=DOUBLE,
        outputs=2,
        dtypes=FLOATS,
        oracle=doubled,
    ),
    Case(
        "Call",
        (2, 3),
        (3,),
        function="f",
        functions=FUNCTIONS,
        dtypes=FLOATS,
        oracle=lambda a, b, function: a * b + a,
    ),
]
