"""An optimizer for remote tensors, which is a trainer in disguise.

The trainer's graph takes each parameter and its gradient as inputs, and its loss is the sum of
their products. The gradient of that loss is just the gradient that was fed. So the server's own
step checks, clips and applies it, and writes the tensors in place, all or none, in one request.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from .errors import InvalidArgument, InvalidType, Unsupported
from .graph import Graph, Symbol
from .model import Model
from .session import SessionClient
from .tensor import Tensor
from .values import Value

_LOSS = ":loss"  # The names with a colon stay apart from those of the parameters.


class Optimizer:
    """Made by `Client.optimizer`. `optimizer["w@exp_avg"]` downloads a part of its state."""

    def __init__(
        self,
        client: SessionClient,
        load: Callable[[Graph], Model],
        params: Mapping[str, Tensor] | Iterable[Tensor],
        options: str | Mapping[str, Any],
        clip_norm: float | None,
    ) -> None:
        self._client = client
        self.params = _named(params)
        options = {"kind": options} if isinstance(options, str) else dict(options)
        if options.get("lazy"):
            raise Unsupported("an optimizer of remote tensors updates whole tensors, so not lazily")
        if options.get("groups"):
            options["groups"] = [self._with_names(group) for group in options["groups"]]
        model = load(self._graph())
        try:
            names = list(self.params)
            self._trainer = model.trainer(_LOSS, options, params=names, clip_norm=clip_norm)
        finally:
            model.drop()
        self._unreached = set(self.params)  # those that have never had a gradient

    def step(self, *, lr: float | None = None) -> Tensor:
        """Updates the parameters from their gradients, and gives the norm of those before clipping.

        `lr` is for this step alone. Like an operator, it seldom waits for the server.
        """
        if self._unreached:
            held = self._session_variables()
            self._unreached = {
                name for name in self._unreached if self.params[name].grad.name not in held
            }
        feeds: dict[str, Any] = {}
        for name, tensor in self.params.items():
            is_reached = name not in self._unreached
            feeds[name] = tensor
            feeds[f"{name}:gradient"] = tensor.grad if is_reached else tensor  # which is not read
            feeds[f"{name}:reached"] = np.zeros(int(is_reached), np.bool_)
        return self._trainer.remote(feeds, fetch="grad_norm", mode="train", lr=lr)["grad_norm"]

    def zero_grad(self) -> None:
        """Zeroes the parameters' gradients."""
        self._client.defer("grad.zero", names=[tensor.name for tensor in self.params.values()])

    @property
    def steps(self) -> int:
        """The number of updates so far. It asks the server."""
        return self._trainer.steps

    def __getitem__(self, name: str) -> Value:
        return self._trainer[name]

    __iter__ = None  # without it, Python would ask for the items 0, 1, ...

    def save(self, checkpoint: str) -> int:
        """Writes its state, without the parameters, as a checkpoint. It returns the size."""
        return self._trainer.save(checkpoint)

    def restore(self, checkpoint: str | bytes | Path) -> None:
        """Loads the state of an optimizer whose parameters had the same names and shapes."""
        self._trainer.restore(checkpoint)

    def drop(self) -> None:
        """Frees the state now, instead of with its session."""
        self._trainer.drop()

    def _session_variables(self) -> dict[str, dict[str, Any]]:
        return {each["name"]: each for each in self._client.call("var.list")["variables"]}

    def _with_names(self, group: Mapping[str, Any]) -> dict[str, Any]:
        """A group may list tensors beside globs."""
        names = {tensor.name: name for name, tensor in self.params.items()}
        members = group.get("params")
        if not isinstance(members, list | tuple):
            raise InvalidType('a group\'s "params" is a list of tensors or of globs')
        if any(isinstance(each, Tensor) and each.name not in names for each in members):
            raise InvalidArgument("a group has a tensor that is none of the optimizer's parameters")
        listed = [names[each.name] if isinstance(each, Tensor) else each for each in members]
        return {**group, "params": listed}

    def _graph(self) -> Graph:
        graph, held = Graph(), self._session_variables()
        terms = []
        for name, tensor in self.params.items():
            variable = held.get(tensor.name_for(self._client), {})
            if tensor.is_temporary() or not variable.get("requires_grad"):
                raise InvalidArgument(f"the parameter {name!r} was not made with requires_grad")
            terms.append(_term(graph, name, variable["dtype"], variable["shape"]))
        graph.output(**{_LOSS: graph.op("Sum", *terms)})
        return graph


def _term(graph: Graph, name: str, dtype: str, shape: list[int]) -> Symbol:
    """A parameter's part of the loss, which leaves it out if the input `reached` is empty.

    That is a matter of shapes, so the server decides it when it plans the step.
    """
    parameter = graph.input(name, dtype, shape)
    gradient = graph.input(f"{name}:gradient", dtype, shape)
    reached = graph.input(f"{name}:reached", "bool", [f"{name}:count"])
    product, zero = graph.subgraph(), graph.subgraph()
    total = product.op("ReduceSum", product.op("Mul", parameter, gradient), keepdims=0)
    product.output(**{":term": total})
    zero.output(**{":term": zero.constant(0, dtype)})
    term = graph.op("If", graph.op("Size", reached) > 0, then_branch=product, else_branch=zero)
    return term.astype("float64")


def _named(params: Mapping[str, Tensor] | Iterable[Tensor]) -> dict[str, Tensor]:
    """A list's tensors are named by their positions."""
    if isinstance(params, Tensor):
        raise InvalidType("params is a list or a dict of tensors, not one tensor")
    pairs = params.items() if isinstance(params, Mapping) else enumerate(params)
    named = {str(name): tensor for name, tensor in pairs}
    if not all(isinstance(tensor, Tensor) for tensor in named.values()):
        raise InvalidType("each parameter must be a remote tensor, from client.tensor")
    if not named or len({tensor.name for tensor in named.values()}) < len(named):
        raise InvalidArgument("an optimizer needs one or more parameters, and each only once")
    return named
