"""Checks that an iterable of epochs, when it is read again, is where it was at the checkpoint."""

from collections.abc import Container, Iterator
from pathlib import PurePath
from types import GeneratorType, NoneType
from typing import Any

import numpy as np
import torch
import xxhash
from torch.utils.data import DataLoader, Dataset

from trialog._engine.script import frames
from trialog._engine.script.iterating import generators, iterators
from trialog._engine.script.iterating.passes import Loading
from trialog._engine.state import finding
from trialog._engine.state.found import kinds, memory
from trialog._engine.state.found.libraries import OwnCode

_BY_VALUE = (NoneType, int, float, str, bytes, range, np.generic, PurePath)
_BEGAN = finding.clocks()
_ENTERED = kinds.Mapping, kinds.Sequence, kinds.Instance
_DEPTH = 6


class _Trained(Exception):
    """A value holds something that training changes, which a new reading would give untrained."""


def with_item(digest: str | None, item: object, built: Container[int]) -> str | None:
    """The hash of a loop's items, with one more. It is None once any holds a new model."""
    return None if digest is None else hash_of([digest, item], built)


def inner_state(iterator: object, built: Container[int], own: OwnCode) -> list[str | None]:
    """Two hashes of what the script's `own` generators and iterators hold.

    The second leaves out what a fork may change: their arguments, and their places in the code. It
    is empty once they have ended.
    """
    whole: list[object] = []
    derived: list[object] = []
    for each in iterators.walk(iterator):
        frame = each.gi_frame if type(each) is GeneratorType else None
        if frame and frame.f_globals.get("__name__") in own:
            variables, code = frames.read(frame), frame.f_code
            given = {*generators.parameters(code), *code.co_freevars}
            whole += frame.f_lasti, variables
            derived.append([it for name, it in variables.items() if name not in given])
        elif type(each).__module__ in own:
            whole.append(each)
    return [hash_of(whole, built), hash_of(derived, built) if derived else ""]


def hash_of(value: object, built: Container[int]) -> str | None:
    """None if a value holds a model. What was `built` is restored in place, and is not entered."""
    classifier = Loading.current.graph.classifier
    clocks = list(zip(_BEGAN, finding.clocks(), strict=True))[:2]

    def parts(value: Any, depth: int) -> Iterator[bytes]:
        cls, kind = type(value), classifier[type(value)]
        is_plain = issubclass(cls, _BY_VALUE) and not finding.is_time(value, clocks)
        yield ascii(value if is_plain else cls.__name__).encode()
        if not depth or id(value) in built or issubclass(cls, Dataset | DataLoader):
            return
        if _is_trained(value):
            raise _Trained
        if cls is torch.Tensor or (cls is np.ndarray and not value.dtype.hasobject):
            yield memory.content_hash(value)
        elif isinstance(kind, kinds.Set):
            yield from sorted(b" ".join(parts(each, depth - 1)) for each in value)
        elif isinstance(kind, _ENTERED) and not isinstance(kind, kinds.Module):
            for _, each in kind.children(kind.read(value)):
                yield from parts(each, depth - 1)

    try:
        return xxhash.xxh3_64_hexdigest(b" ".join(parts(value, _DEPTH)))
    except _Trained:
        return None


def _is_trained(value: Any) -> bool:
    cls = type(value)
    if issubclass(cls, torch.nn.Module):
        return bool(value.state_dict())
    is_parameter = issubclass(cls, torch.Tensor) and value.requires_grad
    return is_parameter or issubclass(cls, torch.optim.Optimizer)
