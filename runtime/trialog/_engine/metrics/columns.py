"""Collects the metrics that the batches of one workload return, and reduces them."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from trialog._errors import InvalidTrial
from trialog.pytorch._metrics import Reducer
from trialog_wire.values import MAX_ITEMS, Metrics, plain


class MetricColumns:
    """For each metric, a list with one value per batch, or None where a batch did not report it."""

    def __init__(self) -> None:
        self._values: dict[str, list[Any]] = {}
        self._on_device: list[tuple[str, int]] = []
        self.rows = 0

    def add(self, metrics: Mapping[str, Any]) -> None:
        for name, value in metrics.items():
            column = self._values.get(name)
            if column is None:
                column = self._values[_checked_name(name)] = []
            if len(column) < self.rows:
                column += [None] * (self.rows - len(column))
            if type(value) is float:
                pass
            elif type(value) is not torch.Tensor or value.is_complex():
                value = plain(value, f"The metric {name}")
            elif not value.is_cpu and value.numel() <= MAX_ITEMS:
                value = value.detach().clone()  # Reading it now would make the host wait.
                self._on_device.append((name, self.rows))
            else:
                value = value.item() if value.ndim == 0 else plain(value, f"The metric {name}")
            column.append(value)
        self.rows += 1

    def values(self) -> dict[str, list[Any]]:
        """The columns as plain values. This waits for any that are still on the device."""
        # All copies are queued first, so that the host waits for the device only once.
        copies = [self._values[n][row].to("cpu", non_blocking=True) for n, row in self._on_device]
        if copies:
            torch.accelerator.synchronize()
        for (name, row), copy in zip(self._on_device, copies, strict=True):
            self._values[name][row] = plain(copy, f"The metric {name}")
        self._on_device.clear()
        for column in self._values.values():
            column += [None] * (self.rows - len(column))
        return self._values


def held(metrics: Mapping[str, Any]) -> Metrics:
    """A copy of metrics for a later `MetricColumns.add`. This does not wait for a device."""
    copies = {}
    for name, value in metrics.items():
        if type(value) is not torch.Tensor or value.is_complex() or value.numel() > MAX_ITEMS:
            value = plain(value, f"The metric {name}")
        elif value.is_cpu and value.ndim == 0:
            value = value.item()
        else:
            value = value.detach().clone()
        copies[name if type(name) is str else _checked_name(name)] = value
    return copies


def as_metrics(metrics: object, method: str) -> Mapping[str, Any]:
    """Return what the trial's `method` returned, or raise `InvalidTrial` if it is no mapping."""
    if not isinstance(metrics, Mapping):
        raise InvalidTrial(
            f"{method} returned {type(metrics).__name__}. Return a dict of names to metrics."
        )
    return metrics


def storable(metrics: Mapping[str, Any]) -> Metrics:
    """Convert metrics to the plain values that the log can hold."""
    return {
        _checked_name(name): plain(each, f"The metric {name}") for name, each in metrics.items()
    }


def average(column: list[Any]) -> float | None:
    """The mean of every number in a training metric, or None if it holds anything else."""
    try:
        return float(sum(column) / len(column))
    except TypeError:
        numbers = _numbers([value for value in column if value is not None])
        return sum(numbers) / len(numbers) if numbers else None


def first_non_finite(column: list[Any]) -> int | None:
    """The index of the first row whose mean is NaN or infinite, or None."""
    if math.isfinite(average(column) or 0.0):
        return None
    rows = (i for i, value in enumerate(column) if not math.isfinite(average([value]) or 0.0))
    return next(rows, None)


def reduce_all(columns: dict[str, list[Any]], lengths: list[int], reducers: Any) -> Metrics:
    """Reduce each validation metric to one value. Averages are weighted by the batch `lengths`."""
    by_name = reducers if isinstance(reducers, Mapping) else dict.fromkeys(columns, reducers)
    if by_name.keys() != columns.keys() or not all(
        isinstance(reducer, Reducer) for reducer in by_name.values()
    ):
        raise InvalidTrial(
            f"evaluation_reducer returned {reducers!r:.200}. Return one pytorch.Reducer, or a dict "
            f"with one for each of {', '.join(columns)}."
        )
    return {name: _reduce(column, lengths, by_name[name]) for name, column in columns.items()}


def _reduce(column: list[Any], lengths: list[int], reducer: Reducer) -> Any:
    present = [pair for pair in zip(column, lengths, strict=True) if pair[0] is not None]
    values = [value for value, _ in present]
    if values and all(isinstance(value, dict) for value in values):
        keys = dict.fromkeys(key for value in values for key in value)
        return {
            key: _reduce([(value or {}).get(key) for value in column], lengths, reducer)
            for key in keys
        }
    numbers = _numbers(values)
    if not numbers:
        return values[0] if values and values.count(values[0]) == len(values) else None
    if reducer is Reducer.SUM:
        return sum(numbers) + 0.0 if abs(sum(numbers)) >= 2**63 else sum(numbers)
    if reducer is not Reducer.AVG:
        # Unlike the built-in max and min, NumPy's always propagate NaN.
        return (np.max if reducer is Reducer.MAX else np.min)(numbers).item()
    means = [(mean, length) for value, length in present if (mean := average([value])) is not None]
    total = sum(length for _, length in means)
    return sum(mean * length for mean, length in means) / total if total else None


def _numbers(values: list[Any]) -> list[float] | None:
    """Flatten nested lists of numbers. Return None if they hold anything else."""
    flat: list[float] = []
    for value in values:
        inner = _numbers(value) if isinstance(value, list) else [value]
        if inner is None or not all(isinstance(number, int | float) for number in inner):
            return None
        flat += inner
    return flat


def _checked_name(name: object) -> str:
    if not isinstance(name, str):
        raise InvalidTrial(f"A metric is named {name!r:.60}. Name metrics with text.")
    return str(name)
