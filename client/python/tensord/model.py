"""A graph on the server, called like a function."""

from __future__ import annotations

import functools
import json
import os
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from .connection import Reply
from .errors import Error, InvalidArgument, InvalidType, NotFound
from .onnx_file import map_file
from .tensor import Tensor, recording
from .values import Array, Value, ValueLike, as_value
from .weights_file import shards_of

if TYPE_CHECKING:
    from .client import Client
    from .trainer import Trainer

Feeds: TypeAlias = Mapping[str, Tensor | ValueLike]


class Model:
    """A loaded or published graph. `inputs` and `outputs` describe its ports, in order."""

    def __init__(self, client: Client, name: str, description: Mapping[str, Any]) -> None:
        self.client = client
        self.name = name
        self.inputs = _ports(description["inputs"])
        self.outputs = _ports(description["outputs"])

    def __repr__(self) -> str:
        ports = f"({', '.join(self.inputs)}) -> {', '.join(self.outputs)}"
        return f"<tensord.{type(self).__name__} {self.name}{ports}>"

    def __call__(
        self, /, *values: Tensor | ValueLike | Feeds, **feeds: Tensor | ValueLike
    ) -> dict[str, Any]:
        """Runs the model on inputs in order, by name or in a dict, and gives a dict of outputs."""
        return self.run(self._bind(values, feeds) if values else feeds)

    def run(self, feeds: Feeds, **options: Any) -> dict[str, Any]:
        """Like a call, with the options of `graph.run`: `fetch`, `store`, `deadline_ms`, ..."""
        outputs: dict[str, Any] = self._run(feeds, **options)["outputs"]
        return outputs

    def submit(self, feeds: Feeds, **options: Any) -> Reply:
        """Starts a run without waiting; its `result()["outputs"]` are the outputs."""
        return self.client.submit("graph.run", **self._arguments(feeds, **options))

    def remote(
        self,
        feeds: Feeds,
        *,
        fetch: str | Sequence[str] | None = None,
        grad: bool = False,
        **options: Any,
    ) -> dict[str, Tensor]:
        """Starts a run whose outputs stay on the server, recorded for `backward` if `grad`."""
        names = self._default_fetch(feeds, options) if fetch is None else _names(fetch)
        outputs = {name: self.client._new_tensor() for name in names}
        grad = grad and recording.get()
        arguments = self._arguments(feeds, store=outputs, fetch=names, grad=grad, **options)
        self.client._defer("graph.run", **arguments)
        return outputs

    def profile(self, feeds: Feeds, path: str | os.PathLike[str], **options: Any) -> dict[str, Any]:
        """Runs the model, and writes the time of each step to `path`, for ui.perfetto.dev."""
        result = self._run(feeds, profile=True, **options)
        Path(path).write_text(json.dumps(result["profile"]), encoding="utf-8")
        outputs: dict[str, Any] = result["outputs"]
        return outputs

    def explain(self, shapes: Mapping[str, Sequence[int]] | None = None) -> dict[str, Any]:
        """The plan for inputs of these shapes: its steps, fusions, kernels and memory."""
        return self.client.call("graph.explain", graph=self.name, shapes=shapes and dict(shapes))

    def variables(self) -> dict[str, dict[str, Any]]:
        """Describes each of the graph's variables."""
        return _ports(self.client.call("var.list", scope=self.name)["variables"])

    def __getitem__(self, name: str) -> Value:
        """Downloads a variable."""
        value: Value = self.client.call("var.get", name=name, scope=self.name)["value"]
        return value

    def __setitem__(self, name: str, value: ValueLike) -> None:
        """Overwrites a variable that the graph has. A dense one keeps its shape."""
        variable = self.variables().get(name)
        if variable is None:
            raise NotFound(f"the model has no variable {name!r}; variables() lists them")
        new = as_value(value, variable.get("dtype"))
        if isinstance(new, np.ndarray) and "kind" not in variable:
            shape = tuple(variable["shape"])
            if new.shape != shape:
                raise InvalidArgument(f"the variable {name!r} has shape {shape}, not {new.shape}")
        self.client.call("var.put", name=name, scope=self.name, value=new)

    def __contains__(self, name: object) -> bool:
        return name in self.variables()

    __iter__ = None  # without it, Python would ask for the variables 0, 1, ...

    def weights(self) -> dict[str, Value]:
        """Downloads every variable, less gradients and optimizer state."""
        return {name: self[name] for name in self.variables() if "@" not in name}

    def trainer(
        self,
        loss: str | Mapping[str, Any],
        optimizer: str | Mapping[str, Any],
        *,
        params: str | Sequence[str] | None = None,
        name: str | None = None,
        **options: Any,
    ) -> Trainer:
        """A trainer with its own copy of the weights that it trains.

        `loss` is the name of a scalar output, or "cross_entropy", "mse" or "l1" on the first
        output, or the protocol's map. `optimizer` is a kind, or a map such as
        `{"kind": "adam", "lr": 1e-3}`.
        """
        from .trainer import Trainer

        if isinstance(loss, str) and loss not in self.outputs and loss in _LOSSES:
            loss = {"kind": loss, "output": next(iter(self.outputs), None)}
        name = name or self.client._new_name()
        self.client.call(
            "train.create",
            name=name,
            graph=self.name,
            loss=loss if isinstance(loss, str) else dict(loss),
            optimizer={"kind": optimizer} if isinstance(optimizer, str) else dict(optimizer),
            params=None if params is None else _names(params),
            **options,
        )
        trainer = Trainer(self.client, name, self.client.call("graph.describe", graph=name))
        trainer._evaluated = list(self.outputs)
        return trainer

    def match(self, pattern: Mapping[str, Any]) -> list[dict[str, str]]:
        """Where a pattern occurs: for each match, the node or value that each id stands for."""
        return list(self.client.call("graph.match", graph=self.name, pattern=pattern)["matches"])

    def rewrite(
        self,
        pattern: Mapping[str, Any],
        replacement: Sequence[Mapping[str, Any]],
        *,
        name: str | None = None,
        **options: Any,
    ) -> Model:
        """A new model, with `replacement` in place of each match of `pattern`."""
        name = name or self.client._new_name()
        arguments = {"pattern": pattern, "replacement": replacement, **options}
        self.client.call("graph.rewrite", graph=self.name, name=name, **arguments)
        return self.client.model(name)

    def save(self, checkpoint: str, metadata: Mapping[str, str] | None = None) -> int:
        """Writes a checkpoint on the server, and returns its size in bytes."""
        if isinstance(checkpoint, os.PathLike):
            raise InvalidType(
                "save takes the name of a checkpoint on the server, not a path; for a local file, "
                "use safetensors.numpy.save_file(model.weights(), path)"
            )
        arguments = {"scope": self.name, "metadata": metadata and dict(metadata)}
        result = self.client.call("checkpoint.save", name=checkpoint, **arguments)
        _warn_unless_durable(result, f"the checkpoint {checkpoint!r}")
        return int(result["bytes"])

    def restore(self, checkpoint: str | bytes | Path, *, strict: bool = True) -> dict[str, Any]:
        """Loads the server's checkpoint of that name, or a safetensors file's `Path` or bytes.

        A path that ends in `.json` is the index of a sharded model, whose shards lie beside it.
        """
        load = functools.partial(
            self.client.call, "checkpoint.load", scope=self.name, strict=strict
        )
        if isinstance(checkpoint, str):
            return load(name=checkpoint)
        file = map_file(checkpoint) if isinstance(checkpoint, Path) else memoryview(checkpoint)
        shards = {}
        if isinstance(checkpoint, Path) and checkpoint.suffix.lower() == ".json":
            shards = shards_of(checkpoint)
        with self.client._as_arguments(file, *shards.values()) as (data, *files):
            return load(data=data, shards=dict(zip(shards, files, strict=True)) or None)

    def publish(self, name: str, **options: Any) -> int:
        """Makes it the next version of `name` for the whole tenant, and returns that version."""
        result = self.client.call("graph.publish", graph=self.name, name=name, **options)
        _warn_unless_durable(result, f"{name}@{result['version']}")
        if "runs_alone" in result:
            message = f"runs of {name!r} will not be batched: {result['runs_alone']}"
            warnings.warn(message, RuntimeWarning, stacklevel=2)
        return int(result["version"])

    def drop(self) -> None:
        """Frees the graph now, instead of with its session."""
        self.client.call("graph.drop", name=self.name)

    def _bind(self, values: Sequence[Any], feeds: Feeds) -> Feeds:
        if len(values) == 1 and isinstance(values[0], Mapping):
            if twice := sorted(values[0].keys() & feeds.keys()):
                raise InvalidArgument(f"the inputs {twice} are given both in a dict and by name")
            return {**values[0], **feeds}
        if len(values) > len(self.inputs):
            raise InvalidArgument(f"{len(values)} values for the inputs {list(self.inputs)}")
        in_order = dict(zip(self.inputs, values, strict=False))
        if twice := sorted(in_order.keys() & feeds.keys()):
            raise InvalidArgument(f"the inputs {twice} are given both in order and by name")
        return {**in_order, **feeds}

    def _default_fetch(self, feeds: Feeds, options: Mapping[str, Any]) -> list[str]:
        """The names of what `run` would give."""
        return list(self.outputs)

    def _run(self, feeds: Feeds, **options: Any) -> dict[str, Any]:
        return self.client.call("graph.run", **self._arguments(feeds, **options))

    def _arguments(
        self, feeds: Feeds, store: Mapping[str, Tensor | str] | None = None, **options: Any
    ) -> dict[str, Any]:
        arguments = {"graph": self.name, "feeds": self._feeds(feeds), **options}
        if options.get("fetch") is not None:
            arguments["fetch"] = _names(options["fetch"])
        if store is not None:
            arguments["store"] = {name: self._target(each) for name, each in store.items()}
        return arguments

    def _target(self, variable: Tensor | str) -> str:
        if not isinstance(variable, Tensor):
            return variable
        variable._dtype = variable._shape = variable._origin = None  # the run decides them
        return self.client._name_of(variable)

    def _feeds(self, feeds: Feeds) -> dict[str, Any]:
        if not hasattr(feeds, "items"):
            raise InvalidType(f"feeds are a dict with the keys {list(self.inputs)}")
        return {name: self._feed(name, value) for name, value in feeds.items()}

    def _feed(self, name: str, value: Any) -> Any:
        if isinstance(value, Tensor):
            return self.client._name_of(value)
        port = self.inputs.get(name, {})
        if port.get("kind") == "array" and isinstance(value, list | tuple):
            value = Array(value)
        try:
            return as_value(value, port.get("dtype"))
        except Error as error:
            raise type(error)(f"input {name!r}: {error.message}") from None


_LOSSES = ("cross_entropy", "mse", "l1")


def _warn_unless_durable(result: Mapping[str, Any], what: str) -> None:
    if not result.get("durable", True):
        warnings.warn(
            f"{what} is in use, but may not outlast the server or a power cut: the server has no "
            "--data-dir, or its file system cannot flush a folder",
            RuntimeWarning,
            stacklevel=3,
        )


def _names(names: str | Sequence[str]) -> list[str]:
    return [names] if isinstance(names, str) else list(names)


def _ports(ports: Sequence[Any]) -> dict[str, dict[str, Any]]:
    described = ({"name": port} if isinstance(port, str) else port for port in ports)
    return {port["name"]: port for port in described}
