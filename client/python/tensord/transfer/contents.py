"""What a model on the server holds."""

from __future__ import annotations

from typing import Any, NamedTuple

from ..session import SessionClient
from ..values import Dense, as_array


class Adapter(NamedTuple):
    """An entry of `graph.describe`'s `adapters`."""

    module: str
    a: str
    b: str
    scale: float
    weight: str | None = None  # the float variable that the layer multiplies by, if it has one
    transposed: bool = False  # whether that is [inputs, outputs]


class Contents:
    def __init__(self, client: SessionClient, model: str) -> None:
        self._client = client
        self._model = model
        description = client.call("graph.describe", graph=model)
        listed = client.call("var.list", scope=model)["variables"]
        self.variables: dict[str, dict[str, Any]] = {
            each["name"]: each for each in listed if "@" not in each["name"] and "kind" not in each
        }
        self.adapters = [
            Adapter(**{key: each[key] for key in Adapter._fields if key in each})
            for each in description.get("adapters", [])
        ]
        self.is_trainer = "step" in description
        matrices = {name for adapter in self.adapters for name in (adapter.a, adapter.b)}
        # Both leave out the adapters' matrices.
        self.weights = [name for name in self.variables if name not in matrices]
        self.trained: list[str] = [
            name for name in description.get("updated", []) if name not in matrices
        ]

    def shape(self, variable: str) -> tuple[int, ...]:
        return tuple(self.variables[variable]["shape"])

    def layer_shape(self, adapter: Adapter) -> tuple[int, int]:
        """The numbers of outputs and inputs."""
        return self.shape(adapter.b)[0], self.shape(adapter.a)[1]

    def download(self, variable: str) -> Dense:
        return as_array(self._client.call("var.get", name=variable, scope=self._model)["value"])

    def is_table(self, variable: str) -> bool:
        """Whether the model looks rows up in it, as in an embedding."""
        nodes = [
            {"id": "table", "kind": "value", "name": [variable]},
            {"id": "lookup", "kind": "op", "op": ["Gather"]},
        ]
        pattern = {"nodes": nodes, "edges": [["table", "lookup", 0]]}
        return bool(self._client.call("graph.match", graph=self._model, pattern=pattern)["matches"])
