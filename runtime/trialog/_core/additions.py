"""The metrics that new code gives for logged work, and that the log lacks."""

from typing import Any, TypeVar

from attrs import evolve

from trialog._core.restore import first_row
from trialog_wire.codec import pack, unpack
from trialog_wire.events import Answer
from trialog_wire.values import Metrics
from trialog_wire.workloads import Suspended, Trained, Validated

Result = TypeVar("Result")

_KINDS = "batch", "training", "validation"


class Additions:
    """Takes the new metrics out of repeated results, so that the rest can be compared."""

    def __init__(self) -> None:
        self._found: dict[tuple[int, str], Metrics] = {}

    def rows(self, start: int) -> list[dict[str, Any]]:
        """What was found from batch `start` on. A step or a validation has its last batch."""
        places = sorted(self._found, key=lambda place: (place[0], _KINDS.index(place[1])))
        return [
            {"batch_idx": batch_idx, "kind": kind, "metrics": self._found[batch_idx, kind]}
            for batch_idx, kind in places
            if batch_idx >= start or not start
        ]

    def add(self, kind: str, batches: int, metrics: Metrics) -> None:
        """Keep metrics that were had after this many batches."""
        if metrics:
            self._found.setdefault((batches - 1, kind), {}).update(metrics)

    def take_from(self, repeated: Result, answer: Answer, restored: int) -> Result:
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
            # What is gathered over a step would lack the batches before a checkpoint inside it.
            if first >= restored:
                self.add("training", first + answer.workload.num_batches, _split(new, columns)[1])
            means = {name: logged.avg_metrics[name] for name in grown & kept.keys()}
            return evolve(repeated, avg_metrics=kept | means)
        return repeated


def _split(metrics: Metrics, known: Metrics) -> tuple[Metrics, Metrics]:
    """The metrics whose names are known, and the others."""
    return (
        {name: value for name, value in metrics.items() if name in known},
        {name: value for name, value in metrics.items() if name not in known},
    )
