"""Finds the files of a sharded safetensors model."""

from __future__ import annotations

import json
from pathlib import Path

from .errors import DataLoss
from .mapped_files import map_beside


def shards_of(index: Path) -> dict[str, memoryview]:
    """The bytes of each file that an index, such as model.safetensors.index.json, names."""
    try:
        contents = json.loads(index.read_bytes())
    except ValueError as error:
        raise DataLoss(f"the index {index} is not JSON: {error}") from None
    file_of = contents.get("weight_map") if isinstance(contents, dict) else None
    if not isinstance(file_of, dict) or not all(isinstance(name, str) for name in file_of.values()):
        raise DataLoss(f'the index {index} has no "weight_map" from tensors to files')
    return {name: map_beside(index.parent, name, "shard") for name in sorted({*file_of.values()})}
