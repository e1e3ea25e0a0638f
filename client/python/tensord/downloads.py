"""Saves the files of an export, which the server gives out piece by piece."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from .errors import Error
from .local_files import check_replaceable, replace_together
from .session import SessionClient

_PIECE_BYTES = 8 << 20


def save_export(
    client: SessionClient, graph: str, path: Path, *, merge: bool, external_data: bool
) -> list[Path]:
    """Exports the graph to `path`, and gives the files that it wrote, the model first."""
    check_replaceable(path)
    options = {"file": path.name, "merge": merge, "external_data": external_data}
    files: dict[str, int] = client.call("graph.export", graph=graph, **options)["files"]
    # The names are made here, so that no reply can choose where the client writes.
    targets = [path, path.with_name(f"{path.name}.data")][: len(files)]
    try:
        replace_together({each: _pieces(client, each.name, files[each.name]) for each in targets})
    finally:
        with contextlib.suppress(Error):  # A lost connection must not hide the first failure.
            for name in files:
                client.call("download.drop", name=name)
    return targets


def _pieces(client: SessionClient, name: str, size: int) -> Iterator[bytes]:
    for offset in range(0, size, _PIECE_BYTES):
        yield client.call("download.read", name=name, offset=offset, size=_PIECE_BYTES)["data"]
