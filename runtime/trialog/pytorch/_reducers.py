"""Metrics that a trial reduces in its own way."""

import abc
import itertools
from collections.abc import Callable
from typing import Any


class MetricReducer(abc.ABC):
    """Feed it as you like during a step or a validation, and trialog reduces it at the end.

    Give it `state_dict` and `load_state_dict`, and a step that feeds it can be suspended.
    """

    @abc.abstractmethod
    def reset(self) -> None:
        """Runs before each step and each validation."""

    @abc.abstractmethod
    def per_slot_reduce(self) -> Any:
        """What this rank has to give."""

    @abc.abstractmethod
    def cross_slot_reduce(self, per_slot_metrics: list[Any]) -> Any:
        """The metric, or with no name given to `wrap_reducer` a dict of metrics."""


class Collector(MetricReducer):
    """What `wrap_reducer` makes of a function: that is given every value from `update`."""

    def __init__(self, function: Callable[[list[Any]], Any]) -> None:
        self._function = function
        self._values: list[Any] = []

    def update(self, value: Any) -> None:
        self._values.append(value)

    def reset(self) -> None:
        self._values = []

    def per_slot_reduce(self) -> list[Any]:
        return self._values

    def cross_slot_reduce(self, per_slot_metrics: list[Any]) -> Any:
        return self._function(interleaved(per_slot_metrics))

    def state_dict(self) -> dict[str, Any]:
        return {"values": self._values}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._values = state["values"]


def interleaved(by_rank: list[list[Any]]) -> list[Any]:
    """In the order of the batches, which the ranks take in turn."""
    absent = object()
    rounds = itertools.zip_longest(*by_rank, fillvalue=absent)
    return [value for values in rounds for value in values if value is not absent]
