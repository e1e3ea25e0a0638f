"""Makes an adapted model from peft's files.

A model that is adapted everywhere, and dropped again, tells which linear layers there are. The
files are checked against those. Then one `graph.adapt` for each distinct rank and scale adds the
adapters, whose matrices are overwritten.
"""

from __future__ import annotations

import contextlib
import glob
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from ..errors import AlreadyExists, InvalidArgument, NotFound, Unsupported
from ..session import SessionClient
from ..values import Dense, as_array
from . import genai
from .contents import Adapter, Contents
from .names import as_prefix, some_of, splits
from .peft_files import AdapterFiles, Lora

_MOST_TARGETS = 1024  # of one request


class _Renaming(NamedTuple):
    """From a path in the files to a name in the model. Either may have had a wrapper around it."""

    removed: str
    added: str

    def apply(self, path: str) -> str | None:
        is_within = path.startswith(self.removed)
        return self.added + path.removeprefix(self.removed) if is_within else None


def load_peft(
    client: SessionClient, model: str, files: AdapterFiles, name: str, prefix: str | None
) -> list[str]:
    """Makes the model `name`, and lists its variables that the files replaced."""
    with _scratch_model(client) as probe:
        try:
            client.call("graph.adapt", graph=model, name=probe, rank=1, targets=["*"])
        except AlreadyExists:
            raise AlreadyExists("the model has adapters already; load into its base") from None
        contents = Contents(client, probe)
        layers = _layers_by_name(contents)
        renaming = _find_renaming(list(files.adapters), layers, prefix)
        adapters = _place_adapters(contents, layers, files.adapters, renaming)
        replaced = _place_tensors(contents, files.tensors, renaming)
    values = dict(replaced)
    for layer, lora in adapters.items():
        for variable, matrix in ((layer.a, lora.a), (layer.b, lora.b)):
            values[variable] = as_array(matrix, contents.variables[variable]["dtype"])
    _add_adapters(client, model, name, adapters)
    for variable, value in values.items():
        client.call("var.put", name=variable, scope=name, value=value)
    return list(replaced)


@contextlib.contextmanager
def _scratch_model(client: SessionClient) -> Iterator[str]:
    name = client.new_name()
    try:
        yield name
    finally:
        with contextlib.suppress(NotFound):
            client.call("graph.drop", name=name)


def _layers_by_name(contents: Contents) -> dict[str, Adapter]:
    """Each layer under its own name, and under those that it had in transformers."""
    layers = {layer.module: layer for layer in contents.adapters}
    if genai.is_built(contents.variables):
        for layer in contents.adapters:
            for name in (genai.original_path(layer.module), *genai.original_parts(layer.module)):
                layers.setdefault(name, layer)
    return layers


def _find_renaming(
    paths: list[str], layers: Mapping[str, Adapter], prefix: str | None
) -> _Renaming:
    """The only one by which each path names a layer, or else the one that changes nothing."""
    if prefix is not None:
        candidates = {_Renaming(removed, as_prefix(prefix)) for removed, _ in splits(paths[0])}
    else:
        wanted = set(paths)
        candidates = {_Renaming("", "")}
        for name in layers:
            candidates |= {_Renaming("", added) for added, rest in splits(name) if rest in wanted}
        for path in paths:
            candidates |= {
                _Renaming(removed, "") for removed, rest in splits(path) if rest in layers
            }
    missing = {
        each: [path for path in paths if each.apply(path) not in layers]
        for each in sorted(candidates)
    }
    fitting = [each for each in missing if not missing[each]]
    if not fitting:
        fewest = min(missing.values(), key=len)
        raise NotFound(
            f"the model has no linear layer for {some_of(fewest)}; its layers are {some_of(layers)}"
        )
    if len(fitting) > 1 and fitting[0] != ("", "") and prefix is None:
        prefixes = some_of(each.added for each in fitting)
        raise InvalidArgument(f"the adapters fit after {prefixes}; pass one as prefix")
    return fitting[0]


def _place_adapters(
    contents: Contents,
    layers: Mapping[str, Adapter],
    adapters: Mapping[str, Lora],
    renaming: _Renaming,
) -> dict[Adapter, Lora]:
    placed: dict[Adapter, Lora] = {}
    parts: dict[Adapter, dict[str, Lora]] = defaultdict(dict)
    for path, lora in adapters.items():
        name = renaming.apply(path) or ""
        layer = layers[name]
        if name in genai.original_parts(layer.module):
            parts[layer][name.rpartition(".")[2]] = lora
        elif lora.shape == contents.layer_shape(layer):
            placed[layer] = lora
        else:
            raise InvalidArgument(
                f"the adapter of {path!r} is for a weight of shape {lora.shape}, and the model's "
                f"is {contents.layer_shape(layer)}; was it made for another model?"
            )
    for layer, each in parts.items():
        placed[layer] = genai.fuse(each, layer.module, contents.layer_shape(layer))
    return placed


def _place_tensors(
    contents: Contents, tensors: Mapping[str, Dense], renaming: _Renaming
) -> dict[str, Dense]:
    """New values for the model's variables, such as those of a classifier that peft trained."""
    placed = {}
    weights = {layer.weight for layer in contents.adapters}
    for path, tensor in tensors.items():
        name = renaming.apply(path)
        if name is None or name not in contents.variables:
            raise NotFound(f"the files also replace {path!r}, and the model has no such variable")
        if tensor.shape != contents.shape(name):
            raise InvalidArgument(
                f"{path!r} has shape {tensor.shape}, and the model's {contents.shape(name)}"
            )
        value = as_array(tensor, contents.variables[name]["dtype"])
        if np.array_equal(value, contents.download(name)):
            continue
        if name in weights and contents.is_table(name):
            raise Unsupported(f"the files replace {path!r}, which is both a head and an embedding")
        placed[name] = value
    return placed


def _add_adapters(
    client: SessionClient, model: str, name: str, adapters: Mapping[Adapter, Lora]
) -> None:
    alike: dict[tuple[int, float], list[str]] = defaultdict(list)
    for layer, lora in adapters.items():
        alike[lora.rank, lora.scale].append(glob.escape(layer.module))
    requests = [
        {"rank": rank, "alpha": scale * rank, "targets": targets[start : start + _MOST_TARGETS]}
        for (rank, scale), targets in alike.items()
        for start in range(0, len(targets), _MOST_TARGETS)
    ]
    with _scratch_model(client) as partial:
        for request in requests:
            made = name if request is requests[-1] else partial
            client.call("graph.adapt", graph=model, name=made, **request)
            model = made
