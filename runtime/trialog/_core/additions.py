"""The metrics that new code gives for logged work, and that the log lacks."""

from collections.abc import Iterable
from typing import Any, TypeVar

from attrs import evolve

from trialog._core.restore import first_row, position_after
from trialog._core.state import State
from trialog_wire.codec import pack, unpack
from trialog_wire.events import Answer, Event
from trialog_wire.values import Metrics
from trialog_wire.workloads import Suspended, Trained, Validated

Result = TypeVar("Result")

_KINDS = "batch", "training", "validation"


class Additions:
    """Takes the new metrics out of repeated results, so that the rest can be compared."""

    def __init__(self) -> None:
        self._found: dict[tuple[int, str], Metrics] = {}

    def rows(self, start: int, end: int) -> list[dict[str, Any]]:
        """What was found between two batch counts. Each row has the last batch trained by then."""
        places = sorted(self._found, key=lambda place: (place[0], _KINDS.index(place[1])))
        return [
            {
                "batch_idx": None if batch_idx < 0 else batch_idx,
                "kind": kind,
                "metrics": self._found[batch_idx, kind],
            }
            for batch_idx, kind in places
            if (batch_idx >= start or not start) and batch_idx < end
        ]

    def add(self, kind: str, batches: int, metrics: Metrics) -> None:
        """Keep metrics that were had after this many batches."""
        if metrics:
            self._found.setdefault((batches - 1, kind), {}).update(metrics)

    def take_from(self, repeated: Result, answer: Answer, restored: int, state: State) -> Result:
        """Return `repeated` without what `answer` lacks. The worker began at `restored` batches."""
        logged, first = answer.response, answer.workload.total_batches_processed
        if isinstance(repeated, Validated) and isinstance(logged, Validated):
            kept, new = _split(repeated.validation_metrics, logged.validation_metrics)
            self.add("validation", first, new)
            return evolve(repeated, validation_metrics=kept)
        if not (isinstance(repeated, Trained | Suspended) and isinstance(logged, type(repeated))):
            return repeated
        old, columns = unpack(logged.batch_metrics), unpack(repeated.batch_metrics)
        grown, offset = set(), first_row(logged)
        for name, column in columns.items():
            for row, value in enumerate(column[offset:]):
                if value is not None and (name not in old or old[name][row] is None):
                    self.add("batch", first + offset + row + 1, {name: value})
                    column[offset + row] = None
                    grown.add(name)
        repeated = evolve(repeated, batch_metrics=pack(columns))
        if isinstance(repeated, Trained) and isinstance(logged, Trained):
            kept, new = _split(repeated.avg_metrics, logged.avg_metrics)
            end = first + answer.workload.num_batches
            # What is gathered over a step would lack the batches before a checkpoint inside it.
            if first >= restored:
                self.add("training", end, _split(new, columns)[1])
            # If the code changed inside the step, the log has gathered over only a part of it.
            is_mixed = any(first < each.since.batches < end for each in state.revisions)
            means = {it: logged.avg_metrics[it] for it in kept if is_mixed or it in grown}
            return evolve(repeated, avg_metrics=kept | means)
        return repeated


def next_evidence(log: Iterable[Event], batches: int) -> int | None:
    """The least batch count from `batches` on, at which the log has a value to compare."""
    for answer in log:
        if not isinstance(answer, Answer) or (end := position_after(answer).batches) < batches:
            continue
        response = answer.response
        if isinstance(response, Trained | Suspended):
            first = answer.workload.total_batches_processed + first_row(response)
            columns = unpack(response.batch_metrics).values()
            for count in range(max(batches, first + 1), end + 1):
                if any(each[count - first - 1] is not None for each in columns):
                    return count
        is_gathered = isinstance(response, Trained) and any(
            name not in (*response.timed, *unpack(response.batch_metrics))
            for name in response.avg_metrics
        )
        if is_gathered or isinstance(response, Validated):
            return end
    return None


def _split(metrics: Metrics, known: Metrics) -> tuple[Metrics, Metrics]:
    """The metrics whose names are known, and the others."""
    return (
        {name: value for name, value in metrics.items() if name in known},
        {name: value for name, value in metrics.items() if name not in known},
    )
