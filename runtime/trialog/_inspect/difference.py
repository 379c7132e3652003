"""Where two trials' results part."""

from collections.abc import Iterator
from typing import Any

from attrs import frozen

from trialog._inspect.history import History, MetricRow
from trialog_wire.codec import same_bits


@frozen
class Difference:
    batch_idx: int
    """For a validation, the batch that follows it."""
    metric: str
    first: Any
    second: Any


def first_difference(a: History, b: History) -> Difference | None:
    """Over the batches that both trained, and the validations and digests at counts both have."""
    found = [
        *_first(zip(a.metrics("batch"), b.metrics("batch"), strict=False), -1),
        *_first(_at_same_counts(a.metrics("validation"), b.metrics("validation")), 0),
    ]
    if not found:
        digests = {each.steps_completed: each.digest for each in a.state.checkpoints}
        found = [
            Difference(max(count - 1, 0), "digest", digests[count], each.digest)
            for each in b.state.checkpoints
            if digests.get(count := each.steps_completed, each.digest) != each.digest
        ]
    return min(found, key=lambda difference: difference.batch_idx, default=None)


def _first(pairs: Iterator[tuple[MetricRow, MetricRow]], shift: int) -> list[Difference]:
    for first, second in pairs:
        a, b = first["metrics"], second["metrics"]
        if not same_bits(a, b):
            for name in a | b:
                if not same_bits(a.get(name), b.get(name)):
                    batch_idx = first["steps_completed"] + shift
                    return [Difference(batch_idx, name, a.get(name), b.get(name))]
    return []


def _at_same_counts(
    a: Iterator[MetricRow], b: Iterator[MetricRow]
) -> Iterator[tuple[MetricRow, MetricRow]]:
    first, second = next(a, None), next(b, None)
    while first and second:
        lead = first["steps_completed"] - second["steps_completed"]
        if lead == 0:
            yield first, second
        first = next(a, None) if lead <= 0 else first
        second = next(b, None) if lead >= 0 else second
