"""Checks that an iterable of epochs, when it is read again, is where it was at the checkpoint."""

from collections.abc import Callable, Iterator
from pathlib import PurePath
from types import GeneratorType, NoneType
from typing import Any

import numpy as np
import torch
import xxhash
from torch.utils.data import DataLoader, Dataset

from trialog._engine.script import frames
from trialog._engine.script.iterating import iterators
from trialog._engine.script.iterating.passes import Loading
from trialog._engine.state.found import kinds, memory
from trialog._engine.state.found.graph import Graph
from trialog._engine.state.found.libraries import OwnCode

_BY_VALUE = (NoneType, int, float, str, bytes, range, np.generic, PurePath)
_TRAINED = (torch.nn.Module, torch.optim.Optimizer)
_ENTERED = kinds.Mapping, kinds.Sequence, kinds.Instance
_DEPTH = 6


class _Trained(Exception):
    """A value holds something that training changes, which a new reading would give untrained."""


def with_item(digest: str | None, item: object) -> str | None:
    """The hash of a loop's items, with one more. It is None once any holds a model."""
    return None if digest is None else _hash([digest, item], lambda _: False)


def inner_state(iterator: object, graph: Graph, own: OwnCode) -> str | None:
    """The hash of what the script's `own` generators and iterators hold, or None for a model."""
    held: list[object] = []
    for each in iterators.walk(iterator):
        frame = each.gi_frame if type(each) is GeneratorType else None
        if frame and frame.f_globals.get("__name__") in own:
            held += frame.f_lasti, frames.read(frame)
        elif type(each).__module__ in own:
            held.append(each)
    return _hash(held, lambda it: id(it) in graph.by_id)


def _hash(value: object, is_restored: Callable[[object], bool]) -> str | None:
    classifier = Loading.current.graph.classifier

    def parts(value: Any, depth: int) -> Iterator[bytes]:
        cls, kind = type(value), classifier[type(value)]
        yield ascii(value if issubclass(cls, _BY_VALUE) else cls.__name__).encode()
        if not depth or is_restored(value) or issubclass(cls, Dataset | DataLoader):
            return
        if issubclass(cls, _TRAINED) or (issubclass(cls, torch.Tensor) and value.requires_grad):
            raise _Trained
        if cls is torch.Tensor or (cls is np.ndarray and not value.dtype.hasobject):
            yield memory.content_hash(value)
        elif isinstance(kind, _ENTERED) and not isinstance(kind, kinds.Set):
            for _, each in kind.children(kind.read(value)):
                yield from parts(each, depth - 1)

    try:
        return xxhash.xxh3_64_hexdigest(b" ".join(parts(value, _DEPTH)))
    except _Trained:
        return None
