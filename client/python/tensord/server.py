"""Starts and stops a server of one's own."""

from __future__ import annotations

import itertools
import os
import shutil
import subprocess
import tempfile
import threading
import weakref
from collections.abc import Mapping
from pathlib import Path
from typing import Self

from .errors import Unavailable

_START_AND_STOP_TIMEOUT_S = 60
_DEFAULT_DATA_DIR = "tensord-data"
# A socket's path has at most 107 bytes, of which the folder's and the socket's names take 24.
_LONGEST_SOCKET_PARENT = 83


class Server:
    """A child `tensord`, which stops when it is closed or collected, or this process dies.

    Unless `flags` say otherwise, it listens on a Unix socket that only this user can reach, and
    keeps checkpoints and published models in ./tensord-data, which it makes at the first write.
    `binary` defaults to $TENSORD, then to `tensord` on the PATH.
    """

    def __init__(
        self,
        *flags: object,
        binary: str | os.PathLike[str] | None = None,
        env: Mapping[str, str] | None = None,
    ) -> None:
        program = shutil.which(binary or os.environ.get("TENSORD") or "tensord")
        if program is None:
            raise Unavailable("no tensord program: put it on the PATH, or set TENSORD to its path")
        self._folder = Path(tempfile.mkdtemp(prefix="tensord-", dir=_socket_parent()))
        self._final_log: str | None = None
        arguments = [str(flag) for flag in flags]
        if not _values_of("--listen", arguments):
            arguments += ["--listen", f"unix:{self._folder}/socket"]
        if not _values_of("--data-dir", arguments):
            arguments += ["--data-dir", os.path.abspath(_DEFAULT_DATA_DIR), "--defer-data-dir"]
        self.data_dir = Path(_values_of("--data-dir", arguments)[-1])
        with (self._folder / "log").open("wb") as log:
            # In a session of its own, so that Ctrl-C cancels a request and not the server.
            self.process = subprocess.Popen(  # not among the public members
                [program, "--exit-with-stdin", *arguments],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
                env={**os.environ, **(env or {})},
                start_new_session=True,
            )
        self._cleanup = weakref.finalize(self, _clean_up, self.process, self._folder, os.getpid())
        self.addresses = self._await_listeners(len(_values_of("--listen", arguments)))
        self.address = self.addresses[0]

    @property
    def port(self) -> int:
        """The first listener's TCP port."""
        return int(self.address.rpartition(":")[2])

    @property
    def log(self) -> str:
        """What the server has written to its standard error."""
        if self._final_log is not None:
            return self._final_log
        return (self._folder / "log").read_text(errors="replace")

    def close(self) -> int:
        """Stops the server with SIGTERM, and returns its exit status."""
        _terminate(self.process)
        self._final_log = self.log
        self._cleanup()
        return self.process.returncode

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _await_listeners(self, count: int) -> list[str]:
        assert self.process.stdout is not None
        watchdog = threading.Timer(_START_AND_STOP_TIMEOUT_S, self.process.kill)
        watchdog.start()
        try:
            lines = [self.process.stdout.readline() for _ in range(count)]
        finally:
            watchdog.cancel()
        if not all(line.startswith("listening on ") for line in lines):
            self.close()
            raise Unavailable(f"the server did not start: {self.log.strip()}")
        return [line.removeprefix("listening on ").strip() for line in lines]


def _socket_parent() -> str:
    """$TMPDIR, unless a socket's address has no room for it."""
    folder = tempfile.gettempdir()
    return folder if len(os.fsencode(folder)) <= _LONGEST_SOCKET_PARENT else "/tmp"


def _values_of(flag: str, arguments: list[str]) -> list[str]:
    """From both `--flag VALUE` and `--flag=VALUE`."""
    apart = [value for name, value in itertools.pairwise(arguments) if name == flag]
    return apart + [word.partition("=")[2] for word in arguments if word.startswith(f"{flag}=")]


def _terminate(process: subprocess.Popen[str]) -> None:
    process.terminate()
    try:
        process.wait(_START_AND_STOP_TIMEOUT_S)
    except subprocess.TimeoutExpired:
        process.kill()
        process.wait()


def _clean_up(process: subprocess.Popen[str], folder: Path, owner: int) -> None:
    if os.getpid() != owner:  # a forked worker must not stop its parent's server
        return
    _terminate(process)
    process.communicate()  # closes the pipes
    shutil.rmtree(folder, ignore_errors=True)
