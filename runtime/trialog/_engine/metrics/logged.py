"""What a trial logs through `trialog.metrics`, as the metrics of a workload."""

import contextlib
from collections.abc import Iterator
from typing import Any

from trialog._errors import InvalidTrial
from trialog._meters.aggregate import Aggregate, derived, formulas
from trialog._meters.registry import DEFAULT, REGISTRY
from trialog_wire.codec import same_bits
from trialog_wire.values import Metrics


class LoggedMetrics:
    """This rank's share of a step, or of one part of a validation.

    The ranks are merged only at the end, so a suspension does not reorder any addition.
    """

    def __init__(self, prefix: str = "") -> None:
        self._prefix = prefix
        self._meters = Aggregate()
        self._given: Metrics = {}
        self.timed: list[str] = []

    @contextlib.contextmanager
    def listening(self, *, alone: bool) -> Iterator[None]:
        with REGISTRY.entered(self._meters, alone):
            before = list(REGISTRY.entries)
            yield
            if list(REGISTRY.entries) != before:
                raise InvalidTrial(
                    "A metrics.aggregate is open beyond one workload, so a restore would lose it. "
                    "Give it a name, and enter it in each batch."
                )
        for meters in REGISTRY.named.values():  # The host waits for the device here in any case.
            meters.settle()

    def news(self) -> Metrics:
        """The values that the last call did not give. All ranks must call this."""
        values, timed = REGISTRY.read_all_ranks(self._meters)
        given, self._given = self._given, values
        self.timed = [self._prefix + key for key in timed]
        return {
            self._prefix + key: value
            for key, value in values.items()
            if key not in given or not same_bits(value, given[key])
        }

    def can_be_saved(self, batches: int, declared: set[str]) -> bool:
        """Whether a restore gets each function back: it is declared, or logged in every batch."""
        others = [each for key, each in derived(self._meters).items() if key not in declared]
        return all(REGISTRY.allgather(all(each.times_logged >= max(batches, 2) for each in others)))

    def state_dict(self) -> dict[str, Any]:
        return {"step": self._meters.state_dict(), "named": REGISTRY.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._meters.merge([state["step"]], formulas(REGISTRY.named[DEFAULT]))
        REGISTRY.load_state_dict(state["named"])


def declared() -> set[str]:
    """Ask this once the trial is built, for the derived values that every worker will know."""
    return set(formulas(REGISTRY.named[DEFAULT]))
