import numpy as np

from tests.ops.case_spec import ALL_DTYPES, Case, Refusal, sequence

THREE = sequence((2, 3), (1, 3), (4, 3))
PLAIN = {"exact": True, "gradient": False}

CASES = [
    Case("SequenceEmpty", dtype=7),
    Case("SequenceConstruct", (2, 3), (), (0,), **PLAIN),
    Refusal("SequenceConstruct", (2,), [1], code="invalid_type"),
    Case("SequenceInsert", THREE, (5,), **PLAIN),
    Case("SequenceInsert", THREE, (5,), -1, oracle=lambda s, x, _: [*s[:2], x, s[2]], **PLAIN),
    Case("SequenceInsert", THREE, (5,), 3, oracle=lambda s, x, _: [*s, x], **PLAIN),
    Case("SequenceInsert", sequence(), (5,), dtypes=ALL_DTYPES[:1], **PLAIN),
    Refusal("SequenceInsert", THREE, (5,), 4, message="out of range"),
    Refusal("SequenceInsert", THREE, [1], code="invalid_type"),
    Case("SequenceErase", THREE, oracle=lambda s: s[:-1], **PLAIN),
    Case("SequenceErase", THREE, np.int32(-3), oracle=lambda s, _: s[1:], **PLAIN),
    Refusal("SequenceErase", sequence(), message="out of range"),
    Case("SequenceAt", THREE, -2, **PLAIN),
    Refusal("SequenceAt", THREE, 3, message="out of range"),
    Refusal("SequenceAt", (3,), 0, code="invalid_type"),
    Case("SequenceLength", THREE, **PLAIN),
    Case("SplitToSequence", (2, 3), axis=1, keepdims=0, **PLAIN),
    Case("SplitToSequence", (5, 2), 2, **PLAIN),
    Case("SplitToSequence", (2, 5), [1, 0, 4], axis=-1, **PLAIN),
    Refusal("SplitToSequence", (5,), 0, message="size 0"),
    Refusal("SplitToSequence", (5,), [2, 2], message="add up to 4"),
    Case("ConcatFromSequence", THREE, axis=0, **PLAIN),
    Case(
        "ConcatFromSequence",
        sequence((2, 3), (2, 3)),
        axis=-2,
        new_axis=1,
        **PLAIN,
        oracle=lambda s, axis, new_axis: np.stack(s, axis),
    ),
    Refusal("ConcatFromSequence", THREE, axis=1, message="sizes 2 and 1"),
    Refusal("ConcatFromSequence", sequence(), axis=0, message="empty"),
]
