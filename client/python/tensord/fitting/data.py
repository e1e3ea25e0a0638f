"""The three kinds of data that `fit` reads, and how a batch's values find their inputs.

`Arrays` is a dict of whole columns, `Batches` an iterable that starts anew for each epoch, and
`Stream` an iterator, which can be read only once. Each gives an epoch's batches from any place on.
"""

from __future__ import annotations

import contextlib
import hashlib
import itertools
import sys
from collections import deque
from collections.abc import Container, Generator, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..errors import FailedPrecondition, InvalidArgument, InvalidType
from ..values import Dense, as_array
from .epochs import UNKNOWN_LENGTH, Place

DEFAULT_BATCH_SIZE = 32
_DIGEST_PIECE_BYTES = 16 << 20
_LABEL_KEYS = ("labels", "label")  # Hugging Face's names for the target


class Member(NamedTuple):
    """Who reads: one rank of a group. The default is a client that works alone."""

    rank: int = 0
    replicas: int = 1


class Data:
    """`rows` and `batch_size` are as epochs.py counts them."""

    rows = UNKNOWN_LENGTH
    batch_size = 1
    unit = "batches"

    def read(self, start: Place, member: Member, seed: int | None) -> Generator[Any, None, None]:
        """The batches that are left in an epoch, for one member of a group."""
        raise NotImplementedError

    def digest(self) -> int:
        """An int64 that must be the same on all members of a group."""
        return 0

    def mark_used(self) -> None:
        """Notes that the oldest batch which `read` gave was trained on."""

    def mark_refused(self) -> None:
        """Notes that this batch was refused, and would be again."""


class Arrays(Data):
    unit = "rows"

    def __init__(self, columns: Mapping[str, Any], batch_size: int) -> None:
        if batch_size < 1:
            raise InvalidArgument("batch_size must be at least 1")
        self._columns = {name: _column(name, column) for name, column in columns.items()}
        counts = {name: len(each) if each.ndim else 0 for name, each in self._columns.items()}
        if len(set(counts.values())) != 1 or 0 in counts.values():
            raise InvalidArgument(f"the arrays need the same number of rows, above 0: {counts}")
        self.rows = next(iter(counts.values()))
        self.batch_size = batch_size

    def read(self, start: Place, member: Member, seed: int | None) -> Generator[Any, None, None]:
        order = np.arange(self.rows)
        if seed is not None:
            order = np.random.default_rng([seed, start.epoch]).permutation(self.rows)
        for row in range(start.row, self.rows, self.batch_size):
            share = order[row : row + self.batch_size][member.rank :: member.replicas]
            yield {name: column[share] for name, column in self._columns.items()}

    def digest(self) -> int:
        hasher = hashlib.sha256()
        for name, column in sorted(self._columns.items()):
            hasher.update(f"{name} {column.dtype} {column.shape}".encode())
            # In pieces, since a strided array must be copied and may be larger than memory.
            piece = max(1, _DIGEST_PIECE_BYTES // max(1, column[:1].nbytes))
            for row in range(0, len(column), piece):
                hasher.update(column[row : row + piece].tobytes())
        return int.from_bytes(hasher.digest()[:8], "little", signed=True)


class Batches(Data):
    def __init__(self, batches: Iterable[Any]) -> None:
        self._batches = batches
        self.rows = _length(batches)

    def read(self, start: Place, member: Member, seed: int | None) -> Generator[Any, None, None]:
        count = 0
        with self._in_order_of(start, member.rank, seed):
            for count, batch in enumerate(self._batches, 1):
                if count > self.rows:
                    raise InvalidArgument(f"the data has more batches than its len, {self.rows}")
                if count > start.row:
                    yield batch
        _check_count(count, start)

    @contextlib.contextmanager
    def _in_order_of(self, start: Place, rank: int, seed: int | None) -> Iterator[None]:
        """Makes a shuffle depend on the epoch's number alone, so that the epoch can be resumed."""
        sampler = _sampler_of(self._batches)
        for each in (self._batches, sampler):
            if hasattr(each, "set_epoch"):  # such as a DistributedSampler
                each.set_epoch(start.epoch)
        if not hasattr(sampler, "generator"):  # which all of PyTorch's random samplers have
            yield
        elif seed is not None and sampler.generator is None:
            [own_seed] = np.random.SeedSequence([seed, start.epoch, rank]).generate_state(1)
            sampler.generator = sys.modules["torch"].Generator().manual_seed(int(own_seed))
            try:
                yield
            finally:
                sampler.generator = None
        elif start.row > 0:
            raise FailedPrecondition(
                "the trainer stopped within an epoch, whose shuffle cannot be repeated with "
                "seed=None or the DataLoader's own generator; begin a new epoch with resume=False"
            )
        else:
            yield


class Stream(Data):
    """It holds each batch until that is used. `fit` reads ahead, and may stop with some in hand."""

    def __init__(self, iterator: Iterator[Any]) -> None:
        self.iterator = iterator
        self.rows = _length(iterator)
        self._held: deque[Any] = deque()
        self._used = 0  # in this epoch

    def begin_epoch(self) -> None:
        """What is left of the iterator is to be an epoch of its own."""
        self._used = 0

    def read(self, start: Place, member: Member, seed: int | None) -> Generator[Any, None, None]:
        if start.row < self._used:
            raise FailedPrecondition(
                f"the trainer is at batch {start.row} of its epoch, and the iterator cannot go "
                f"back there from batch {self._used}; pass a new one"
            )
        count = self._used
        for count, batch in enumerate(self._unused(), self._used + 1):
            if count > start.row:
                yield batch
            else:
                self.mark_used()
        _check_count(count, start)

    def mark_used(self) -> None:
        self._held.popleft()
        self._used += 1

    def mark_refused(self) -> None:
        self._held.popleft()

    def _unused(self) -> Iterator[Any]:
        yield from list(self._held)
        while True:
            count = len(self._held)
            self._held.extend(itertools.islice(self.iterator, 1))  # Ctrl-C cannot come between
            if len(self._held) == count:
                return
            yield self._held[-1]


def data_of(source: Any, batch_size: int | None, inputs: Sequence[str]) -> Data:
    """Wraps what a user passes for a trainer with these inputs."""
    has_one_each = isinstance(source, tuple) and len(source) == len(inputs) > 1
    if has_one_each and hasattr(source[0], "dtype"):
        raise InvalidType(
            "a tuple of arrays would be read as so many batches; pass a dict with the keys "
            f"{list(inputs)}, or a list of batches"
        )
    if isinstance(source, Mapping):
        return Arrays(source, DEFAULT_BATCH_SIZE if batch_size is None else batch_size)
    if not isinstance(source, Iterable) or isinstance(source, str) or hasattr(source, "dtype"):
        raise InvalidType(
            "data is a dict with an array for each input, or an iterable of batches such as a "
            f"DataLoader, and not a {type(source).__name__}"
        )
    return Stream(source) if isinstance(source, Iterator) else Batches(source)


def check_batch_size_applies(batch_size: int | None, *sources: Any) -> None:
    if batch_size is not None and not any(isinstance(each, Mapping) for each in sources):
        raise InvalidArgument("batch_size cuts a dict of arrays; an iterable's batches stay whole")


def named_values(batch: Any, inputs: Sequence[str], target: str) -> dict[str, Any]:
    """A batch as a dict. Values without a key go, in order, to the inputs that no key names."""
    parts = batch if isinstance(batch, tuple | list) else [batch]
    named = dict(itertools.chain(*(part.items() for part in parts if isinstance(part, Mapping))))
    named = with_labels_as_target(named, inputs, target)
    unnamed = [part for part in parts if not isinstance(part, Mapping)]
    free = [name for name in inputs if name not in named]
    # With fewer, a decoder's (tokens, labels) would be taken for its tokens and its mask.
    is_ambiguous = 0 < len(unnamed) < len(free) and len(parts) > 1
    if is_ambiguous or len(unnamed) > len(free):
        raise InvalidArgument(
            f"a batch has {len(unnamed)} values for the inputs {free}; give one each, or a dict"
        )
    return {**named, **dict(zip(free, unnamed, strict=False))}


def with_labels_as_target(
    values: Mapping[str, Any], inputs: Container[str], target: str
) -> dict[str, Any]:
    named = dict(values)
    for key in _LABEL_KEYS:
        if key in named and key not in inputs and target in inputs and target not in named:
            named[target] = named.pop(key)
    return named


def check_batch(values: Mapping[str, Any], inputs: Mapping[str, Mapping[str, Any]]) -> None:
    """Refuses what a dataset's rows often have, and a step would not explain or not notice."""
    for name, value in values.items():
        if name not in inputs:
            raise InvalidArgument(
                f"the data has a key {name!r}, which is no input; the inputs are {list(inputs)}"
            )
        if inputs[name].get("kind") != "array" and _is_list_of_torch_tensors(value):
            raise InvalidType(
                f"input {name!r} is a list of tensors. A DataLoader makes that of rows that are "
                "lists, with the batch as the last axis; give it rows of tensors, or a collate_fn "
                "that stacks them"
            )


def _is_list_of_torch_tensors(value: Any) -> bool:
    """At any depth. A list of scalars has only one reading, and does not count."""
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(value, list | tuple) or not value:
        return False
    first = value[0]
    return first.ndim > 0 if torch.is_tensor(first) else _is_list_of_torch_tensors(first)


def _column(name: str, column: Any) -> Dense:
    try:
        return as_array(column)
    except InvalidArgument as error:
        raise InvalidArgument(
            f"the rows of {name!r} must be padded to one shape: {error.message}"
        ) from None


def _length(batches: Any) -> int:
    try:
        length = len(batches)
    except TypeError:  # also from a DataLoader whose dataset has no length
        return UNKNOWN_LENGTH
    if length == 0:
        raise InvalidArgument("the data has no batches")
    return length


def _check_count(count: int, start: Place) -> None:
    if count == 0:
        raise InvalidArgument("the data gave no batches; if it is an iterator, it is used up")
    if count < start.row:
        raise FailedPrecondition(
            f"the trainer stopped after {start.row} batches of an epoch, and this data has "
            f"{count}; resume with the same data, or begin a new epoch with resume=False"
        )


def _sampler_of(batches: object) -> Any:
    """What picks a DataLoader's rows, or None. Whoever has one has imported PyTorch already."""
    torch_data = sys.modules.get("torch.utils.data")
    if torch_data is None or not isinstance(batches, torch_data.DataLoader):
        return None
    sampler = batches.sampler if batches.batch_sampler is None else batches.batch_sampler
    return sampler.sampler if isinstance(sampler, torch_data.BatchSampler) else sampler
