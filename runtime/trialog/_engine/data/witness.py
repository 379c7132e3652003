"""The hash of a batch, by which a resumed worker can tell that its data is another's."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
import xxhash

from trialog._engine.state.found import memory

_MAX_DEPTH = 16


def batch_hash(batch: Any) -> str:
    """A hash of a batch's tensors and arrays. Text is left out, since it may hold a path."""
    hasher = xxhash.xxh3_128()
    for each in _values(batch, _MAX_DEPTH, set()):
        hasher.update(f"{each.dtype}{list(each.shape)}".encode() + memory.content_hash(each))
    return hasher.hexdigest()


def _values(value: Any, depth: int, seen: set[int]) -> Iterator[memory.Values]:
    if isinstance(value, torch.Tensor):
        yield from [value] if memory.has_values(value) else ()
    elif isinstance(value, np.ndarray):
        yield from [value] if value.dtype.kind in "biufc" else ()
    elif depth and id(value) not in seen:
        members: Any = ()
        if isinstance(value, Mapping):
            members = value.values()
        elif isinstance(value, list | tuple):
            members = value
        elif dataclasses.is_dataclass(value) and not isinstance(value, type):
            members = [getattr(value, each.name, None) for each in dataclasses.fields(value)]
        elif not callable(value):
            members = getattr(value, "__dict__", {}).values()
        for each in members:
            yield from _values(each, depth - 1, seen | {id(value)})
