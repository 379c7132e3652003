"""Stores tensors in files that are named by their content, so that unchanged ones are written once.

A large tensor is a pack by itself. Small ones share a pack with others that are likely to change
at the same times, and very few stay in the rank's own file.
"""

import collections
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
import xxhash

from trialog_wire.events import TENSORS

TAG = "trialog:packed"
_ALONE_BYTES = 1 << 20
_LEAST_BYTES = 64 << 10
_MOST_BYTES = 16 << 20

Groups = Mapping[str, list[torch.Tensor]]
"""Tensors on the host that fill their memory, by a label that those with one fate share."""


def pack(
    groups: Groups, places: dict[int, tuple[Any, ...]]
) -> Iterator[tuple[str, str, list[memoryview]]]:
    """Yield each pack's name, hash and content, and put each tensor's place in `places` by id."""
    for tensors in _divided(groups):
        pieces, hasher, offset = [_bytes_of(each).data for each in tensors], xxhash.xxh3_128(), 0
        for piece in pieces:
            hasher.update(piece)
        name = f"{TENSORS}{hasher.hexdigest()}"
        for each in tensors:
            places[id(each)] = TAG, len(places), name, offset, each.dtype, each.shape, each.stride()
            offset += each.nbytes
        yield name, hasher.hexdigest(), pieces


class Unpacker:
    """Reads packed tensors from one checkpoint."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._read: dict[int, torch.Tensor] = {}

    def __call__(self, value: Any) -> Any:
        """The tensor that `value` stands for, or `value` itself if it stands for none."""
        if type(value) is not tuple or not value or type(value[0]) is not str or value[0] != TAG:
            return value
        _, number, name, offset, dtype, shape, stride = value
        if number not in self._read:
            tensor = self._read[number] = torch.empty_strided(
                shape, stride, dtype=dtype, device="cpu"
            )
            with (self._folder / Path(name).name).open("rb") as file:
                file.seek(offset)
                if file.readinto(_bytes_of(tensor).data) != tensor.nbytes:
                    raise OSError(f"{file.name} is too short")
        return self._read[number]


def _divided(groups: Groups) -> Iterator[list[torch.Tensor]]:
    for tensors in groups.values():
        small = collections.deque(each for each in tensors if 0 < each.nbytes < _ALONE_BYTES)
        yield from ([each] for each in tensors if each.nbytes >= _ALONE_BYTES)
        if sum(each.nbytes for each in small) < _LEAST_BYTES:
            continue
        while small:
            some, size = [], 0
            while small and size < _MOST_BYTES:
                some.append(small.popleft())
                size += some[-1].nbytes
            yield some


def _bytes_of(tensor: torch.Tensor) -> np.ndarray[Any, Any]:
    """A tensor's memory, in the order in which it lies there."""
    return np.from_dlpack(tensor.as_strided([tensor.numel()], [1]).view(torch.uint8))
