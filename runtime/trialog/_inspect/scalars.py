"""Turns events into the tagged numbers that TensorBoard and the other trackers plot."""

from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from trialog._inspect.history import MetricKind, MetricRows
from trialog_wire.events import Event
from trialog_wire.values import as_number


class ScalarRow(NamedTuple):
    """The numbers of one validation, step or batch, under tags such as `training/loss`."""

    step: int
    """The batch count after it."""
    time: float
    values: dict[str, float]


class ScalarRows:
    """Gives each tag one value for each step. Of several at one batch count, the first is kept."""

    def __init__(self, kinds: Iterable[MetricKind], log: Path) -> None:
        self._sources = {kind: MetricRows(kind, log) for kind in kinds}
        self._latest: dict[str, int] = {}

    def of(self, event: Event) -> Iterator[ScalarRow]:
        """Yield the rows that one more event adds."""
        for kind, rows in self._sources.items():
            for row in rows.of(event):
                step, tagged = row["steps_completed"], _tagged(kind, row["metrics"])
                values = {tag: value for tag, value in tagged if step > self._latest.get(tag, -1)}
                if values:
                    self._latest |= dict.fromkeys(values, step)
                    yield ScalarRow(step, event.time, values)


def _tagged(prefix: str, metrics: Mapping[str, Any]) -> Iterator[tuple[str, float]]:
    for name, value in metrics.items():
        tag = f"{prefix}/{name}".encode(errors="backslashreplace").decode()
        if (number := as_number(value)) is not None:
            yield tag, number
        elif isinstance(value, dict):
            yield from _tagged(tag, value)
