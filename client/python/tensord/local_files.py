"""Replaces local files, so that a failure leaves the old ones and nobody reads half of one."""

import contextlib
import os
import secrets
import stat
from collections.abc import Iterable, Mapping
from pathlib import Path

from .errors import InvalidArgument


def check_replaceable(path: Path) -> None:
    """Renaming a draft over a link, a pipe or a device would remove that, not write to it."""
    try:
        mode = path.lstat().st_mode
    except FileNotFoundError:
        if path.parent.is_dir():
            return
        raise
    if not stat.S_ISREG(mode):
        raise InvalidArgument(
            f"{path} is not a regular file; a folder, link, pipe or device is not replaced"
        )


def replace_together(files: Mapping[Path, Iterable[bytes]]) -> None:
    """Writes each file's pieces. None is replaced until all are whole, and the first one last."""
    for path in files:
        check_replaceable(path)
    drafts = {path: path.with_name(f".tensord-{secrets.token_hex(8)}") for path in files}
    try:
        for path, pieces in files.items():
            _write(drafts[path], pieces, path)
        for path in reversed(drafts):
            drafts[path].replace(path)
    finally:
        for draft in drafts.values():
            with contextlib.suppress(OSError):  # It must not hide the first failure.
                draft.unlink()


def _write(draft: Path, pieces: Iterable[bytes], path: Path) -> None:
    try:
        file = draft.open("xb")
    except OSError as error:
        error.filename = str(path)  # The draft's name would tell the caller nothing.
        raise
    with file:
        file.writelines(pieces)
        file.flush()
        os.fsync(file.fileno())
