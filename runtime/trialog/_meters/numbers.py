"""Turns logged values into Python numbers, without waiting for a device while logging."""

import sys
from typing import Any

from trialog._errors import ConfigError


def capture(value: Any, key: str) -> Any:
    """A logged value as a Python number, or as a detached copy if it is on an accelerator.

    Reading such a tensor would make the host wait. Raises `ConfigError` unless it is one number.
    """
    try:
        if not getattr(value, "is_cpu", True):
            return value.detach().reshape(()).clone()
        number = value.item() if hasattr(value, "item") else value
        if type(number) is float:
            return number
        if not isinstance(number, str | bytes):
            return int(number) if isinstance(number, int) else float(number)
    except (TypeError, ValueError, RuntimeError):
        pass
    shape = getattr(value, "shape", None)
    what = f"{value!r:.60}" if shape is None else f"values of shape {list(shape)}"
    raise ConfigError(f"The metric {key} was given {what}. Log one real number at a time.")


def to_numbers(values: list[Any]) -> list[float]:
    """Turn results of `capture` into Python numbers, with one transfer per device and dtype."""
    numbers = list(values)
    places: dict[object, list[int]] = {}
    for index, value in enumerate(values):
        if not isinstance(value, int | float):
            places.setdefault((value.device, value.dtype), []).append(index)
    for indices in places.values():
        stacked = sys.modules["torch"].stack([values[index] for index in indices])
        for index, number in zip(indices, stacked.tolist(), strict=True):
            numbers[index] = number
    return numbers
