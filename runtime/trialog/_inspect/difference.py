"""Finds the first result in which two trials differ."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from attrs import frozen

from trialog._inspect.history import History
from trialog_wire.codec import same_bits
from trialog_wire.events import WorkloadCompleted
from trialog_wire.workloads import Trained, Validated


@frozen
class Difference:
    """A metric that differs between two trials, with its value in each."""

    batch_idx: int
    """The batch that differs. For a step, its last batch; for a validation, the next batch."""
    metric: str
    first: Any
    second: Any


class _Result(NamedTuple):
    """The metrics of one batch, step or validation."""

    place: tuple[int, int]
    """The `batch_idx` to report for a difference, then a step's length, or 0 if it is no step."""
    metrics: dict[str, Any]
    timed: Sequence[str]


def first_difference(a: History, b: History) -> Difference | None:
    """Compare the batches, steps and validations that both trials have, bit for bit.

    Metrics that depend on the clock are left out. If no metric differs, the digests of checkpoints
    at the same batch count are compared.
    """
    found = [
        *_first(_batches(a), _batches(b)),
        *_first(_workloads(a, Trained), _workloads(b, Trained)),
        *_first(_workloads(a, Validated), _workloads(b, Validated)),
    ]
    if not found:
        digests = {each.steps_completed: each.digest for each in a.state.checkpoints}
        found = [
            Difference(max(count - 1, 0), "digest", digests[count], each.digest)
            for each in b.state.checkpoints
            if digests.get(count := each.steps_completed, each.digest) != each.digest
        ]
    return min(found, key=lambda difference: difference.batch_idx, default=None)


def _batches(history: History) -> Iterator[_Result]:
    for row in history.metrics("batch"):
        yield _Result((row["steps_completed"] - 1, 0), row["metrics"], ())


def _workloads(history: History, kind: type[Trained | Validated]) -> Iterator[_Result]:
    for event in history.events():
        if isinstance(event, WorkloadCompleted) and isinstance(response := event.response, kind):
            first, count = event.workload.total_batches_processed, event.workload.num_batches
            if isinstance(response, Trained):
                yield _Result((first + count - 1, count), response.avg_metrics, response.timed)
            else:
                yield _Result((first, 0), response.validation_metrics, response.timed)


def _first(a: Iterator[_Result], b: Iterator[_Result]) -> list[Difference]:
    for first, second in _at_same_places(a, b):
        if not same_bits(first.metrics, second.metrics):
            for name in first.metrics | second.metrics:
                values = first.metrics.get(name), second.metrics.get(name)
                if not same_bits(*values) and name not in (*first.timed, *second.timed):
                    return [Difference(first.place[0], name, *values)]
    return []


def _at_same_places(
    a: Iterator[_Result], b: Iterator[_Result]
) -> Iterator[tuple[_Result, _Result]]:
    """Pair the results that have the same place, from two streams that are sorted by place."""
    first, second = next(a, None), next(b, None)
    while first and second:
        here, there = first.place, second.place
        if here == there:
            yield first, second
        first = next(a, None) if here <= there else first
        second = next(b, None) if here >= there else second
