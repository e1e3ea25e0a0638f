"""Saves the files of an export, which the server gives out piece by piece."""

import contextlib
import os
import secrets
from collections.abc import Mapping
from pathlib import Path

from .errors import Error
from .session import SessionClient

_PIECE_BYTES = 8 << 20


def save_export(
    client: SessionClient, graph: str, path: Path, *, merge: bool, external_data: bool
) -> list[Path]:
    """Exports the graph to `path`, and gives the files that it wrote, the model first."""
    options = {"file": path.name, "merge": merge, "external_data": external_data}
    files: dict[str, int] = client.call("graph.export", graph=graph, **options)["files"]
    # The names are made here, so that no reply can choose where the client writes.
    targets = [path, path.with_name(f"{path.name}.data")][: len(files)]
    try:
        _save_together(client, {target: files[target.name] for target in targets})
    finally:
        with contextlib.suppress(Error):  # A lost connection must not hide the first failure.
            for name in files:
                client.call("download.drop", name=name)
    return targets


def _save_together(client: SessionClient, sizes: Mapping[Path, int]) -> None:
    """No file is replaced until all have arrived, and the first of them is replaced last."""
    drafts = {target: target.with_name(f".tensord-{secrets.token_hex(8)}") for target in sizes}
    try:
        for target, size in sizes.items():
            _download(client, target.name, size, drafts[target])
        for target in reversed(drafts):
            drafts[target].replace(target)
    finally:
        for draft in drafts.values():
            draft.unlink(missing_ok=True)


def _download(client: SessionClient, name: str, size: int, path: Path) -> None:
    with path.open("xb") as file:
        for offset in range(0, size, _PIECE_BYTES):
            piece = client.call("download.read", name=name, offset=offset, size=_PIECE_BYTES)
            file.write(piece["data"])
        file.flush()
        os.fsync(file.fileno())
