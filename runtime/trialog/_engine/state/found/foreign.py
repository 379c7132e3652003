"""Kinds for the few objects of libraries whose state lies behind methods of their own."""

import contextlib
import functools
import queue
from typing import Any

import torch
from torch.optim import optimizer

from trialog._engine.state.found.kinds import STATE, Fields, Instance, Kind

_SWITCHES: dict[str, tuple[Any, Any]] = {
    "default_dtype": (torch.get_default_dtype, torch.set_default_dtype),
    "grad_enabled": (torch.is_grad_enabled, torch.set_grad_enabled),
    "matmul_precision": (torch.get_float32_matmul_precision, torch.set_float32_matmul_precision),
    "autocast_cache": (torch.is_autocast_cache_enabled, torch.set_autocast_cache_enabled),
} | {
    f"{device}_{name}": (functools.partial(read, device), functools.partial(write, device))
    for device in ("cpu", "cuda")
    for name, read, write in (
        ("autocast", torch.is_autocast_enabled, torch.set_autocast_enabled),
        ("autocast_dtype", torch.get_autocast_dtype, torch.set_autocast_dtype),
    )
}
"""The getter and the setter of each."""


class TorchSwitches(Kind):
    """Stands for the switches that torch has for a whole process, and is their kind as well."""

    can_change = True

    def read(self, obj: Any) -> Fields:
        fields = {}
        for name, (read, _) in _SWITCHES.items():
            with contextlib.suppress(RuntimeError):  # A newer way to set precision bars the older.
                fields[name] = read()
        return fields

    def write(self, obj: Any, key: Any, value: Any) -> None:
        _SWITCHES[key][1](value)


SWITCHES = TorchSwitches("switches")


def of_torch() -> dict[str, Any]:
    """torch's switches, and its dicts of the hooks for all modules and all optimizers."""
    variables = vars(torch.nn.modules.module) | vars(optimizer)
    hooks = {k: it for k, it in variables.items() if "global" in k and isinstance(it, dict)}
    return hooks | {"switches": SWITCHES}


class Shared(Kind):
    """A `multiprocessing.Value` or `Array`, by which a trial may steer its loader processes."""

    can_change = True

    def read(self, obj: Any) -> Fields:
        return {STATE: bytes(obj.get_obj())}

    def write(self, obj: Any, key: Any, value: Any) -> None:
        memoryview(obj.get_obj()).cast("B")[:] = value


class Queue(Kind):
    """A `queue.Queue`, which another thread may be waiting on."""

    can_change = True

    def read(self, obj: "queue.Queue[Any]") -> Fields:
        return {STATE: tuple(obj.queue)}

    def write(self, obj: "queue.Queue[Any]", key: Any, value: Any) -> None:
        with obj.not_empty:
            obj.unfinished_tasks += len(value) - len(obj.queue)
            obj.queue.clear()
            obj.queue.extend(value)
            obj.not_empty.notify_all()


class Seeds(Kind):
    """A NumPy `SeedSequence`, which counts the children that it has spawned."""

    can_change = True

    def read(self, obj: Any) -> Fields:
        return {STATE: obj.n_children_spawned}

    def write(self, obj: Any, key: Any, value: Any) -> None:
        obj.spawn(max(value - obj.n_children_spawned, 0))


class NumPyGenerator(Kind):
    """A NumPy `Generator`, whose state is all in its parts."""

    def read(self, obj: Any) -> Fields:
        return {"bit_generator": obj.bit_generator, "seed_seq": obj.bit_generator.seed_seq}


class Table(Instance):
    """A Hugging Face `Dataset`. Its rows are bulk, and its format holds any transform."""

    def read(self, obj: Any) -> Fields:
        return {key: it for key, it in vars(obj).items() if "format" in key or "column" in key}
