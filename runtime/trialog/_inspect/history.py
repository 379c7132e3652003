"""A trial's log, for readers: no lock, no torch and none of the trial's code."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, Literal, TypedDict, get_args

from trialog._core.restore import position_after
from trialog._errors import ConfigError
from trialog._store.config import StrPath
from trialog._store.disk import Disk
from trialog._store.folder import Folder
from trialog._store.views import TrialState
from trialog_wire.codec import batch_rows
from trialog_wire.events import Answer, Event
from trialog_wire.workloads import Suspended, Trained, Validated

MetricKind = Literal["validation", "training", "batch"]


class MetricRow(TypedDict):
    steps_completed: int
    metrics: dict[str, Any]


class History:
    """Get one from `trialog.read`."""

    def __init__(self, folder: Folder) -> None:
        folder.require_trial()
        self._folder = folder
        self._state: TrialState | None = None

    @property
    def path(self) -> Path:
        return self._folder.path

    @property
    def state(self) -> TrialState:
        """The state when this was first asked for."""
        self._state = self._state or TrialState.of(self._folder.read_state(), self._folder)
        return self._state

    def events(self) -> Iterator[Event]:
        return self._folder.events()

    def metrics(self, kind: MetricKind = "validation") -> Iterator[MetricRow]:
        """One row for each validation, step or batch, however often it was repeated."""
        if kind not in get_args(MetricKind):
            raise ConfigError(f"kind is {kind!r}. Use one of {', '.join(get_args(MetricKind))}.")
        return metric_rows(self.events(), kind)


def read(path: StrPath) -> History:
    """The history of the trial in a folder. It may be running."""
    return History(Folder(Disk(), Path(path).resolve()))


def metric_rows(events: Iterable[Event], kind: MetricKind) -> Iterator[MetricRow]:
    shown = 0
    for event in events:
        if not isinstance(event, Answer):
            continue
        response, batches = event.response, position_after(event).batches
        if kind == "validation" and isinstance(response, Validated):
            yield MetricRow(steps_completed=batches, metrics=response.validation_metrics)
        elif kind == "training" and isinstance(response, Trained):
            yield MetricRow(steps_completed=batches, metrics=response.avg_metrics)
        elif kind == "batch" and isinstance(response, Trained | Suspended):
            first = event.workload.total_batches_processed
            rows = batch_rows(response.batch_metrics, batches - first)
            for batch_idx in range(max(shown, first), batches):
                yield MetricRow(steps_completed=batch_idx + 1, metrics=rows[batch_idx - first])
            shown = batches
