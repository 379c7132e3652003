"""Buffers that a `state_dict` leaves out, and those that a fork builds differently."""

import logging
from collections.abc import Iterator, Mapping
from typing import Any

import torch
import xxhash

from trialog._core.config.settings import Settings
from trialog._engine.state.found import memory
from trialog._engine.state.snapshot import tensor_digest
from trialog_wire.codec import pack

Modules = Mapping[str, torch.nn.Module]
_STATISTICS = ("running_mean", "running_var", "num_batches_tracked")


class NonPersistentBuffers:
    """Saves and restores the buffers that a model's `state_dict` leaves out.

    If a fork changes the hyperparameters or the data config and so builds a buffer differently,
    such as class weights, the new value is kept instead of the saved one.
    """

    def __init__(self, modules: Modules, settings: Settings) -> None:
        self._inputs = _inputs(settings)
        self._as_built = {name: tensor_digest([at[key]]) for name, at, key in _places(modules)}

    def gather(self, modules: Modules) -> dict[str, Any]:
        values = {name: at[key] for name, at, key in _places(modules)}
        return {"inputs": self._inputs, "as_built": self._as_built, "values": values}

    def restore(
        self, modules: Modules, saved: dict[str, Any], device: torch.device, in_place: bool
    ) -> None:
        forked = saved["inputs"] != self._inputs
        for name, at, key in _places(modules):
            rebuilt = forked and saved["as_built"].get(name) != self._as_built.get(name)
            if name not in saved["values"] or rebuilt:
                continue
            built, value = at[key], saved["values"][name]
            if built is None or value is None:
                at[key] = None if value is None else value.to(device)
            elif not torch.nn.parameter.is_lazy(value):
                set_elements(built, value, in_place)


class ConstantBuffers:
    """Lets a fork's value win in a persistent buffer that training has never changed."""

    def __init__(self, models: list[torch.nn.Module], settings: Settings) -> None:
        self._models, self._seed = models, settings.reproducibility.experiment_seed
        self._inputs = _inputs(settings)
        self._as_built = [
            {name: tensor_digest([each]) for name, each in _constants(model).items()}
            for model in models
        ]

    def gather(self) -> dict[str, Any]:
        return {"inputs": self._inputs, "seed": self._seed, "as_built": self._as_built}

    def keep_new(self, saved: dict[str, Any], states: list[dict[str, Any]]) -> None:
        """Put such buffers into the saved `states`. Another seed would change random ones."""
        if saved["inputs"] == self._inputs or saved["seed"] != self._seed:
            return
        parts = zip(self._models, states, saved["as_built"], self._as_built, strict=False)
        for model, state, then, now in parts:
            for name, built in _constants(model).items():
                is_new = name in state and name in now and then.get(name) != now[name]
                if is_new and tensor_digest([state[name]]) == then.get(name):
                    state[name] = built
                    logging.getLogger("trialog").warning(
                        f"The buffer {name} takes the value that the new config builds, since "
                        "training has never changed it."
                    )


def _constants(model: torch.nn.Module) -> dict[str, torch.Tensor]:
    """A model's buffers, less the statistics of its norms, which are many and always change."""
    buffers = model.named_buffers(remove_duplicate=False)
    return {name: each for name, each in buffers if not name.endswith(_STATISTICS)}


def _inputs(settings: Settings) -> str:
    return xxhash.xxh3_64_hexdigest(pack([settings.hyperparameters, settings.data]))


def set_elements(tensor: torch.Tensor, value: torch.Tensor, in_place: bool) -> None:
    """Give a tensor saved elements. With `in_place`, its views get them too, if they fit."""
    if in_place and memory.fits(tensor, value):
        memory.copy_into(tensor, value)
    else:
        tensor.data = value.to(tensor.device)


def _places(modules: Modules) -> Iterator[tuple[str, dict[str, torch.Tensor | None], str]]:
    """Yield each non-persistent buffer's full name, the dict that holds it, and its key there."""
    for prefix, module in modules.items():
        for key, _ in module._buffers.items():
            if key in module._non_persistent_buffers_set:
                yield f"{prefix}.{key}", module._buffers, key
