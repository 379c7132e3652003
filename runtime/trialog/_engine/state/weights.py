"""Reads one model's weights from a checkpoint, and converts them to safetensors."""

import functools
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from trialog._engine.state import snapshot
from trialog._errors import ConfigError

_WAY_OUT = "Read the weights in Python with trialog.load_weights, and save them with torch.save."


def read_weights(checkpoint: Path, model: str | None) -> dict[str, Any]:
    """The `state_dict` of the named model, or of the first. Raises `ConfigError` if unknown."""
    saved = snapshot.read(checkpoint, wants=("model_names", "models_state_dict").__contains__)
    names = saved["model_names"]
    if model is not None and model not in names:
        known = ", ".join(name for name in names if name) or "none"
        raise ConfigError(
            f"No model is named {model!r}; the names given to wrap_model are: {known}. "
            "Use one of those, or no name for the first model."
        )
    state = snapshot.decode(saved["models_state_dict"][names.index(model) if model else 0])
    # torch.compile puts a module behind this attribute.
    return {key.replace("_orig_mod.", ""): value for key, value in state.items()}


def as_safetensors(weights: dict[str, Any]) -> bytes:
    """The weights as a safetensors file. Raises `ConfigError` for a value that it cannot hold."""
    for key, value in weights.items():
        if not isinstance(value, torch.Tensor) or torch.nn.parameter.is_lazy(value):
            raise ConfigError(
                f"The model's {key} is not a tensor with values, so safetensors cannot hold it. "
                f"{_WAY_OUT}"
            )
        if value.is_quantized or not _holds(value.dtype):
            raise ConfigError(
                f"The model's {key} has the dtype {value.dtype}, which safetensors cannot hold. "
                f"{_WAY_OUT}"
            )
    # The format cannot hold tied, sparse or non-contiguous tensors.
    apart = {key: value.to_dense().contiguous().clone() for key, value in weights.items()}
    return safetensors.torch.save(apart, metadata={"format": "pt"})


@functools.cache
def _holds(dtype: torch.dtype) -> bool:
    """Whether safetensors can store a dtype. This tries it, since each version supports more."""
    try:
        safetensors.torch.save({"probe": torch.zeros(16, dtype=torch.uint8).view(dtype)})
    except (KeyError, ValueError, safetensors.SafetensorError):
        return False
    return True
