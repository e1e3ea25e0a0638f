"""Finds the prefix of a module's names in a model, and a module's linear layers."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Container, Iterable, Iterator
from typing import Any

from ..errors import InvalidArgument, NotFound

# What transformers calls the layers that its classes for a task add to a pretrained model.
TASK_HEADS = ("classifier", "pre_classifier", "score", "qa_outputs")
_MOST_SHOWN = 3


def as_prefix(given: str) -> str:
    """A prefix is empty, or ends in a dot."""
    return given if not given or given.endswith(".") else f"{given}."


def parent_of(path: str) -> str:
    """The module that holds a tensor or another module. It is empty for the outermost."""
    return path.rpartition(".")[0]


def splits(name: str) -> Iterator[tuple[str, str]]:
    """Each prefix of a name with the rest, from the empty prefix on."""
    for start in [0, *(dot.end() for dot in re.finditer(r"\.", name))]:
        yield name[:start], name[start:]


def find_prefix(names: Iterable[str], paths: Container[str]) -> str:
    """What the model's `names` have before a module's `paths`, if there is just one answer."""
    counts = Counter(prefix for name in names for prefix, rest in splits(name) if rest in paths)
    if not counts:
        raise NotFound("the model has none of the module's names, with any prefix")
    best, most = counts.most_common(1)[0]
    # A module's inner parts repeat some of its names, such as "bias".
    rivals = [each for each in counts if not (each.startswith(best) and counts[each] < most)]
    if len(rivals) > 1:
        raise InvalidArgument(
            f"the module fits after {some_of(sorted(rivals))}; pass one as prefix"
        )
    return best


def is_exporters_name(name: str) -> bool:
    """Whether an exporter made it up, for a weight that it has transposed or folded."""
    return re.search(r"(^|\.)(onnx::\w+|val_\d+)", name) is not None


def some_of(names: Iterable[str]) -> str:
    """For a message."""
    listed = [repr(name) for name in names]
    more = f" and {len(listed) - _MOST_SHOWN} more" if len(listed) > _MOST_SHOWN else ""
    return ", ".join(listed[:_MOST_SHOWN]) + more


def is_transposed_layer(layer: Any) -> bool:
    """Whether it is transformers' Conv1D, a linear layer whose weight is [inputs, outputs]."""
    return type(layer).__name__ == "Conv1D" and hasattr(layer, "nf")


def linear_shape(layer: Any) -> tuple[int, int] | None:
    """The numbers of outputs and inputs, or None if it is no linear layer."""
    if is_transposed_layer(layer):
        return layer.nf, layer.weight.shape[0]
    if hasattr(layer, "in_features") and hasattr(layer, "out_features"):
        return layer.out_features, layer.in_features
    return None
