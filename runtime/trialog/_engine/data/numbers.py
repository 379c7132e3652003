"""Sums up what a loader can read as a number for each path, and runs none of its code."""

import contextlib
import functools
import itertools
import os
import pickle
import random
import sys
import time
import types
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
import xxhash
from torch.utils.data import DataLoader, Dataset, Sampler

from trialog._engine.state.found import libraries, memory

_MOST_VALUES = 20_000
_LONGEST_PATH = 300
"""The paths along a linked list would take memory that grows with the square of its length."""
_ITEMS = 16
_OF_A_LOADER = ("dataset", "collate_fn", "sampler", "batch_sampler", "generator", "worker_init_fn")
_NO_OWN_CODE = libraries.OwnCode((), lambda _: False)
_Members = Iterator[tuple[str, Any]]


def numbers_of(loader: Any, holders: Sequence[object], *, seeds: bool) -> dict[str, int]:
    """A number for each thing that the loader holds, which changes if the thing is moved along.

    It stands for a whole number, a container's length, an array's first values, or else a type.
    Text and floats count only by type, since they may be a temporary path or a duration.

    Of `holders`, such as the trial, and of modules and classes, only the attributes that the
    loader's code names are followed. With `seeds`, the states of random generators count too.
    """
    return _Walk(holders, seeds).run(loader)


class _Walk:
    def __init__(self, holders: Sequence[object], seeds: bool) -> None:
        self._holders, self._seeds = set(map(id, holders)), seeds
        self._names: set[str] = set()
        self._by_name: dict[str, Any] = {}
        self._seen: dict[int, object] = {}

    def run(self, loader: Any) -> dict[str, int]:
        found: dict[str, int] = {}
        queue = deque([("train_loader", loader)])
        for _ in range(_MOST_VALUES):
            if not queue:
                named = [it for it in self._by_name if it.rpartition(".")[2] in self._names]
                queue += [(path, self._by_name.pop(path)) for path in named]
            if not queue:
                break
            path, value = queue.popleft()
            found[path] = self._number(value)
            if id(value) not in self._seen and len(path) < _LONGEST_PATH:
                self._seen[id(value)] = value
                queue += [(path + step, each) for step, each in self._members(path, value)]
        return found

    def _number(self, value: Any) -> int:
        kind = type(value)
        if issubclass(kind, int | np.integer) and not issubclass(kind, np.timedelta64):
            return -1 if _is_of_this_process(int(value)) else _hash(int(value))
        if kind in (range, slice):
            return _hash(repr(value))
        if base := _container(kind):
            return int(base.__len__(value))
        if kind is np.ndarray and value.dtype.kind in "biuf":
            return _hash((value.shape, value.flat[:_ITEMS].tobytes()))
        if kind is torch.Tensor and memory.is_dense(value):
            start = value.detach()[(slice(2),) * (value.ndim - 1)]
            start = start[..., :_ITEMS] if value.ndim else start
            return _hash((tuple(value.shape), memory.content_hash(start)))
        if self._seeds and kind is torch.Generator:
            return _hash(value.initial_seed())
        if self._seeds and kind in (random.Random, np.random.RandomState, np.random.Generator):
            return xxhash.xxh32_intdigest(pickle.dumps(value))
        return _hash(kind.__qualname__)

    def _members(self, path: str, value: Any) -> _Members:
        kind = type(value)
        yield from _items(value)
        if kind is functools.partial:
            yield from {".func": value.func, ".args": value.args, ".keys": value.keywords}.items()
        elif kind is types.MethodType:
            yield from {".__self__": value.__self__, ".__func__": value.__func__}.items()
        elif kind is types.FunctionType:
            yield from self._of_function(value)
        elif kind is types.GeneratorType and value.gi_frame:
            yield from ((f".{name}", each) for name, each in value.gi_frame.f_locals.items())
        elif issubclass(kind, type):
            self._follow_by_name(_path_of(value), _attributes(value))
        elif id(value) in self._holders:
            self._follow_by_name(path, _attributes(value))
            yield ".__class__", kind
        elif kind is DataLoader:
            yield from ((f".{name}", getattr(value, name)) for name in _OF_A_LOADER)
        elif _is_entered(kind):
            yield from ((f".{name}", each) for name, each in _attributes(value).items())
            for base in kind.__mro__:
                yield from ((f".{name}", it) for name, it in self._methods(base))

    def _methods(self, kind: type) -> _Members:
        if id(kind) not in self._seen and not _is_stock(kind.__module__):
            self._seen[id(kind)] = kind
            self._follow_by_name(_path_of(kind), _attributes(kind))
            yield from ((k, it) for k, it in vars(kind).items() if type(it) is types.FunctionType)

    def _of_function(self, function: Any) -> _Members:
        if _is_stock(module := function.__module__):
            return
        codes = [function.__code__]
        for code in codes:
            self._names.update(code.co_names)
            codes += [each for each in code.co_consts if type(each) is types.CodeType]
        if id(function.__globals__) not in self._seen:
            self._seen[id(function.__globals__)] = function.__globals__
            self._follow_by_name(f"globals.{module}", function.__globals__)
        yield ".__defaults__", function.__defaults__
        for name, cell in zip(codes[0].co_freevars, function.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # The cell is empty.
                yield f".{name}", cell.cell_contents

    def _follow_by_name(self, path: str, attributes: dict[str, Any]) -> None:
        self._by_name |= {f"{path}.{name}": each for name, each in attributes.items()}


def _container(kind: type) -> Any:
    return next((base for base in (list, tuple, deque, dict, set) if issubclass(kind, base)), None)


def _items(value: Any) -> list[tuple[str, Any]]:
    """A container's first items. They are copied at once, since a thread may be changing it."""
    base = _container(type(value))
    if base is dict:
        items = list(itertools.islice(dict.items(value), 4 * _ITEMS))
        return [(f"[{key!r}]", each) for key, each in items if type(key) in (int, str)]
    first = list(itertools.islice(base.__iter__(value), _ITEMS)) if base not in (None, set) else []
    return [(f"[{index}]", each) for index, each in enumerate(first)]


def _attributes(value: object) -> dict[str, Any]:
    """The attributes of an object or a class. This calls no `__getattr__`."""
    if issubclass(type(value), type):
        return dict(vars(value))
    found: dict[str, Any] = {}
    with contextlib.suppress(Exception):  # A proxy's `__dict__` may be a property that raises.
        found |= object.__getattribute__(value, "__dict__")
    for base in type(value).__mro__:
        for name, slot in vars(base).items() if "__slots__" in vars(base) else ():
            if type(slot) is types.MemberDescriptorType:
                with contextlib.suppress(AttributeError):
                    found[name] = slot.__get__(value)
    return found


def _path_of(kind: type) -> str:
    return f"globals.{kind.__module__}.{kind.__name__}"


def _is_entered(kind: type) -> bool:
    if issubclass(kind, Dataset | Sampler | DataLoader):
        return True
    if issubclass(kind, torch.nn.Module | torch.optim.Optimizer | types.ModuleType):
        return False
    return not (libraries.is_ours(kind) or libraries.is_handle(kind, _NO_OWN_CODE))


def _is_stock(module: object) -> bool:
    package = str(module).partition(".")[0]
    return package in ("torch", "numpy", "trialog") or package in sys.stdlib_module_names


def _is_of_this_process(number: int) -> bool:
    """Whether a number looks like this process's id, an address, or a reading of the clock."""
    if number in (os.getpid(), os.getppid()) or abs(number) >= 1 << 40:
        return True
    return abs(number - time.time()) < 86_400


def _hash(value: object) -> int:
    return xxhash.xxh32_intdigest(repr(value).encode())
