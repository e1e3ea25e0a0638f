"""A session on a server."""

from __future__ import annotations

import contextlib
import functools
import importlib.util
import itertools
import os
import secrets
import ssl
import sys
from collections import deque
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, TypeAlias

import numpy as np
from numpy.typing import DTypeLike

from . import onnx_file
from .connection import Connection, Reply
from .errors import Error, FailedPrecondition, InvalidArgument, InvalidType
from .graph import Graph
from .model import Model
from .server import Server
from .tensor import Tensor, recording
from .trainer import Trainer
from .values import ValueLike, natural_value

if TYPE_CHECKING:
    import torch

Source: TypeAlias = "str | os.PathLike[str] | bytes | Graph | torch.nn.Module"

DEFAULT_ADDRESS = "127.0.0.1:7464"

_UNORDERED = frozenset({"server.ping", "server.stats", "request.cancel"})
_NUMPY_SCALARS = (np.number, np.bool_)
_MAX_DEFERRED = 128  # well within the server's queue
_GARBAGE_BATCH = 8
_PIECE_BYTES = 16 << 20
# Rank and size, as torchrun and Slurm set them.
_LAUNCHERS = (("RANK", "WORLD_SIZE"), ("SLURM_PROCID", "SLURM_NTASKS"))


class Client:
    """A connection and its session. `connect` and `local` make one."""

    def __init__(self, connection: Connection) -> None:
        self.rank, self.replicas = 0, 1
        self.session: str | None = None  # set by `open_session` and `attach`
        self.server: Server | None = None  # the private server, which closes with the client
        self._connection = connection
        self._prefix = f"%{secrets.token_hex(4)}."  # connections may share a session
        self._serial = itertools.count()
        # Requests that nobody waits for, each with the names that it drops.
        self._deferred: deque[tuple[Reply, list[str]]] = deque()
        # Appended to by finalizers, which may run in the middle of anything.
        self._garbage: deque[str] = deque()

    def call(self, method: str, /, **arguments: Any) -> dict[str, Any]:
        """Calls any method and returns its result, or raises the `Error` for its code.

        NumPy arrays, torch tensors, `RowSparse`, `Ragged` and `Array` travel as values, both ways.
        """
        with self._connection.lock:
            reply = self.submit(method, **arguments)
            reply.wait()
            if method not in _UNORDERED:
                self._settle(0)
        return reply.result()

    def submit(self, method: str, /, **arguments: Any) -> Reply:
        """Like `call`, but returns at once, so that requests can be pipelined or cancelled."""
        with self._connection.lock:
            if method not in _UNORDERED:
                self._collect(1)
            return self._send(method, _with_scalar_tensors(arguments))

    def synchronize(self) -> None:
        """Waits for all that tensors' operators have started, and raises the first error."""
        with self._connection.lock:
            self._collect(1)
            self._settle(0)

    def tensor(
        self,
        value: ValueLike,
        dtype: DTypeLike | None = None,
        *,
        requires_grad: bool = False,
        name: str | None = None,
    ) -> Tensor:
        """Uploads a value. With a `name` it stays in the session when the handle is gone."""
        held = natural_value(value, dtype)
        tensor = self._new_tensor() if name is None else Tensor(self, name)
        self._defer("var.put", name=tensor.name, value=held, requires_grad=requires_grad)
        tensor._leaf = requires_grad
        if isinstance(held, np.ndarray):
            tensor._dtype = held.dtype.name
            tensor._shape = held.shape if name is None else None
        return tensor

    def variable(self, name: str) -> Tensor:
        """A handle to a variable that the session already has."""
        return Tensor(self, name)

    def op(self, op: str, /, *inputs: Tensor | ValueLike | None, **attrs: Any) -> Tensor:
        """Starts an op and gives its first output. `None` skips an optional input."""
        return self.op_outputs(op, 1, *inputs, **attrs)[0]

    def op_outputs(
        self, op: str, count: int, /, *inputs: Tensor | ValueLike | None, **attrs: Any
    ) -> list[Tensor]:
        """Starts an op with `count` outputs."""
        outputs = [self._new_tensor() for _ in range(count)]
        reply = self._defer(
            "op.run",
            op=op,
            inputs=[self._input(operand) for operand in inputs],
            outputs=[output.name for output in outputs],
            attrs=attrs or None,
            grad=None if recording.get() else False,
        )
        for index, output in enumerate(outputs):
            output._origin = reply, index
        return outputs

    def zero_grad(self) -> None:
        """Zeroes every gradient in the session."""
        self._defer("grad.zero")

    def load(
        self,
        source: Source,
        example: Any = None,
        *,
        name: str | None = None,
        optimize: bool = True,
        repair: bool = True,
    ) -> Model:
        """Loads a PyTorch module, a `Graph`, or an ONNX model's bytes or file.

        A module needs an `example` of its arguments: a tensor, a tuple, or a dict of keywords.
        With `repair=False`, a file keeps its own variables and trains just as its nodes say.
        """
        name = name or self._new_name()
        load = functools.partial(self.call, "graph.load", name=name, optimize=optimize)
        if not repair:
            load = functools.partial(load, repair=False)
        if _is_torch_module(source):
            model, external = _export(source, example)
        elif example is not None:
            raise InvalidArgument("an example goes only with a PyTorch module")
        elif isinstance(source, Graph):
            return Model(self, name, load(graph=source))
        elif isinstance(source, bytes):
            model, external = memoryview(source), {}
        elif isinstance(source, str | os.PathLike):
            model = onnx_file.map_file(Path(source))
            external = onnx_file.external_data(model, Path(source).parent)
        else:
            raise InvalidType(f"cannot load a {type(source).__name__}")
        with self._as_arguments(model, *external.values()) as (onnx, *data):
            return Model(
                self, name, load(onnx=onnx, external=dict(zip(external, data, strict=True)))
            )

    def model(self, name: str) -> Model:
        """A graph that is already there: the session's, or a published `name` or `name@version`."""
        description = self.call("graph.describe", graph=name)
        return (Trainer if "step" in description else Model)(self, name, description)

    def stats(self) -> dict[str, Any]:
        """The server's statistics, once this client's work has finished."""
        self.synchronize()
        return self.call("server.stats")

    def open_session(
        self, *, device: str | None = None, ttl_s: float | None = None, tf32: bool | None = None
    ) -> str:
        """Moves to a new session, and returns the string by which others can attach to it."""
        opened = self.call("session.open", device=device, ttl_s=ttl_s, tf32=tf32)
        self.session = str(opened["session"])
        return self.session

    def attach(self, session: str) -> None:
        """Moves to a session that is already open."""
        self.call("session.attach", session=session)
        self.session = session

    def join(
        self,
        name: str,
        leader: str,
        *,
        rank: int | None = None,
        size: int | None = None,
        timeout_ms: int | None = None,
        checksum_every: int | None = None,
    ) -> None:
        """Joins a replica group at rank 0's server, and waits for the other members.

        `rank` and `size` default to what torchrun or Slurm put into the environment.
        """
        if rank is None or size is None:
            found = _launcher_rank_and_size()
            rank, size = found[0] if rank is None else rank, found[1] if size is None else size
        self.call(
            "group.join",
            name=name,
            leader=leader,
            rank=rank,
            size=size,
            timeout_ms=timeout_ms,
            checksum_every=checksum_every,
        )
        self.rank, self.replicas = rank, size

    def leave(self) -> None:
        self.call("group.leave")
        self.rank, self.replicas = 0, 1

    def close(self) -> None:
        """Disconnects at once, which stops work that nobody has waited for."""
        self._connection.close()
        if self.server is not None:
            self.server.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, *exception: object) -> None:
        try:
            if kind is None and self._deferred:
                self.synchronize()
        finally:
            self.close()

    def _send(self, method: str, arguments: dict[str, Any]) -> Reply:
        if self._deferred and method not in _UNORDERED:
            arguments["chain"] = True
        return self._connection.send(method, arguments)

    def _defer(self, method: str, /, **arguments: Any) -> Reply:
        """Sends a request whose error, if any, a later call raises."""
        given = {key: value for key, value in arguments.items() if value is not None}
        with self._connection.lock:
            if len(self._deferred) >= _MAX_DEFERRED:
                self._settle(_MAX_DEFERRED // 2)
            self._collect(_GARBAGE_BATCH)
            reply = self._send(method, given)
            self._deferred.append((reply, []))
            return reply

    def _collect(self, at_least: int) -> None:
        if len(self._garbage) >= at_least:
            names = [self._garbage.popleft() for _ in range(len(self._garbage))]
            self._deferred.append((self._send("var.drop", {"names": names}), names))

    def _settle(self, leaving: int) -> None:
        """Waits for deferred requests. After a failure, the chain fails all the rest too."""
        first: Error | None = None
        while len(self._deferred) > (0 if first else leaving):
            reply, dropped = self._deferred[0]
            reply.wait()
            self._deferred.popleft()
            if reply.error is not None:
                self._garbage.extend(dropped)
                first = first or reply.error
        if first is not None:
            raise first

    @contextlib.contextmanager
    def _as_arguments(self, *files: memoryview) -> Iterator[list[Any]]:
        """Files for one request: their bytes if they are small, or else uploads, sent in pieces."""
        if sum(map(len, files)) <= _PIECE_BYTES:
            yield list(files)
            return
        names = [self._new_name() for _ in files]
        try:
            for name, file in zip(names, files, strict=True):
                for offset in range(0, len(file) or 1, _PIECE_BYTES):
                    piece = file[offset : offset + _PIECE_BYTES]
                    self.call("upload.write", name=name, size=len(file), offset=offset, data=piece)
            yield [{"upload": name} for name in names]
        except Error:
            for name in names:  # which a request that succeeds consumes
                self.call("upload.drop", name=name)
            raise

    def _new_name(self) -> str:
        return f"{self._prefix}{next(self._serial)}"

    def _new_tensor(self) -> Tensor:
        tensor = Tensor(self, self._new_name())
        tensor._owned = True
        return tensor

    def _name_of(self, tensor: Tensor) -> str:
        shared = self.session is not None and self.session == tensor.client.session
        if tensor.client is not self and not shared:
            raise InvalidArgument("the tensor belongs to another session")
        return tensor.name

    def _input(self, operand: Tensor | ValueLike | None) -> Any:
        if operand is None:
            return ""
        return self._name_of(operand) if isinstance(operand, Tensor) else natural_value(operand)


def _is_torch_module(source: object) -> bool:
    """Whoever has a module has imported PyTorch, and nobody else should wait for that."""
    return "torch" in sys.modules and isinstance(source, sys.modules["torch"].nn.Module)


def _export(module: Any, example: Any) -> tuple[memoryview, dict[str, memoryview]]:
    if example is None:
        raise InvalidArgument("a PyTorch module needs an example: load(module, example)")
    if importlib.util.find_spec("onnxscript") is None:
        raise FailedPrecondition(
            "PyTorch's exporter needs onnxscript: pip install 'tensord[torch]'"
        )
    from . import pytorch

    return pytorch.export(module, example)


def _with_scalar_tensors(arguments: dict[str, Any]) -> dict[str, Any]:
    """A NumPy scalar is a tensor of rank 0 where a value belongs, and a number elsewhere."""
    for key in ("value", "seed", "inputs", "feeds"):
        if key in arguments:
            arguments[key] = _scalars_as_tensors(arguments[key])
    return arguments


def _scalars_as_tensors(item: Any) -> Any:
    if type(item) is list:
        return [_scalars_as_tensors(each) for each in item]
    if type(item) is dict and "dtype" not in item:
        return {key: _scalars_as_tensors(each) for key, each in item.items()}
    return np.asarray(item) if isinstance(item, _NUMPY_SCALARS) else item


def _launcher_rank_and_size() -> tuple[int, int]:
    for rank, size in _LAUNCHERS:
        if rank in os.environ and size in os.environ:
            return int(os.environ[rank]), int(os.environ[size])
    raise InvalidArgument("pass rank and size, or start the program with torchrun or srun")


def connect(
    address: str | None = None,
    *,
    token: str | None = None,
    tls: bool | ssl.SSLContext = False,
    ca_file: str | os.PathLike[str] | None = None,
    cert_file: str | os.PathLike[str] | None = None,
    key_file: str | os.PathLike[str] | None = None,
    server_name: str | None = None,
    device: str | None = None,
    session: str | None = None,
    timeout: float | None = None,
) -> Client:
    """Connects to `HOST:PORT` or `unix:PATH`; by default $TENSORD_SERVER, or 127.0.0.1:7464.

    `token` defaults to $TENSORD_TOKEN. `tls`, `ca_file` or `cert_file` turns on TLS, and the server
    must then prove that it is `server_name`, by default the host. `device` opens a session there,
    and `session` attaches to one. A reply that takes over `timeout` seconds raises TimeoutError.
    """
    if device is not None and session is not None:
        raise InvalidArgument("a session that is already open has its device")
    if key_file is not None and cert_file is None:
        raise InvalidArgument("key_file needs cert_file")
    context = tls if isinstance(tls, ssl.SSLContext) else None
    if context is None and (tls or ca_file or cert_file or server_name):
        context = ssl.create_default_context(cafile=ca_file)
        if cert_file is not None:
            context.load_cert_chain(cert_file, key_file)
    address = (address or os.environ.get("TENSORD_SERVER") or DEFAULT_ADDRESS).strip()
    client = Client(Connection(address, context, server_name, timeout))
    try:
        if token := (os.environ.get("TENSORD_TOKEN", "") if token is None else token).strip():
            client.call("server.hello", token=token)
        if device is not None:
            client.open_session(device=device)
        if session is not None:
            client.attach(session)
    except BaseException:
        client.close()
        raise
    return client


def local(*flags: object, device: str | None = None) -> Client:
    """Starts a private server with these flags, and connects. It stops with the client.

    What it saves and publishes lasts, in ./tensord-data unless the flags name a --data-dir.
    """
    server = Server(*flags)
    client = connect(server.address, token="", device=device)
    client.server = server
    return client


def load(source: Source, example: Any = None, *, device: str | None = None) -> Model:
    """Loads a model into a private server, which stops once nothing uses it."""
    return local(device=device).load(source, example)
