"""All that a report shows of one trial, gathered in one pass and in bounded memory."""

from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any

from trialog._core.state import State
from trialog._inspect.curve import Curve
from trialog._inspect.following import Transition, transitions
from trialog._inspect.timeline import Timeline
from trialog._store.columns import batch_columns, first_batch
from trialog._store.folder import Folder
from trialog_wire import events
from trialog_wire.values import as_number
from trialog_wire.workloads import Failure, Trained, Validated

MOST_CURVES = 12
_FIRST_INCIDENTS, _LAST_INCIDENTS = 10, 50
_ROUTINE = (
    events.WorkloadIssued,
    events.WorkloadCompleted,
    events.WorkloadSuspended,
    events.WorkloadRepeated,
    events.CheckpointCommitted,
    events.TrialResumed,
    events.TargetReached,
)


class Curves:
    """The curves of the first `MOST_CURVES` metrics that have a number as a value."""

    def __init__(self, detail: int) -> None:
        self._detail = detail
        self.by_name: dict[str, Curve] = {}
        self.has_more = False

    def extend(self, first: int, columns: Mapping[str, Sequence[Any]], keep: str | None) -> None:
        """Add values from batch `first` on. The metric `keep` gets a curve even past the limit."""
        for name, column in columns.items():
            values = [it if type(it) is float else as_number(it) for it in column]
            if name not in self.by_name:
                if values.count(None) == len(values):
                    continue
                if len(self.by_name) >= MOST_CURVES and name != keep:
                    self.has_more = True
                    continue
                self.by_name[name] = Curve(self._detail)
            self.by_name[name].extend(first, values)


class TrialSummary:
    """One trial's state, curves, timeline and incidents, read from its log.

    `detail` bounds the points of each curve, and the spans of each lane of the timeline.
    """

    state: State
    timeline: Timeline

    def __init__(self, folder: Folder, detail: int) -> None:
        self.folder = folder
        self.training = Curves(detail)
        """The per-batch metrics, by `batch_idx`."""
        self.validation = Curves(detail)
        """The validation metrics, by the count of batches trained."""
        self.first_incidents: list[Transition] = []
        self.last_incidents: deque[Transition] = deque(maxlen=_LAST_INCIDENTS)
        self.incidents_left_out = 0
        self.last_failure: Failure | None = None
        self.environment: dict[str, str] = {}
        self._detail = detail
        was_locked = folder.is_locked()
        for transition in transitions(folder):
            self._take(transition)
        if self.state.status == "running" and not was_locked and not folder.is_locked():
            self.state = self.state._replace(status="interrupted")

    def _take(self, transition: Transition) -> None:
        event, before, self.state = transition
        if before is None or isinstance(event, events.TrialForked):
            self.timeline = Timeline(event.time, self._detail)  # A fork omits its parent's time.
        self.timeline.add(transition)
        if before and isinstance(event, events.Answer):
            self._measure(event, before)
        elif isinstance(event, events.WorkerStarted):
            self.environment = event.environment | {"threads": str(event.threads)}
        elif isinstance(event, events.TrialHalted):
            self.last_failure = event.failure or self.last_failure
        elif isinstance(event, events.TrialForked):
            self.last_failure = None
        if _is_incident(transition):
            if len(self.first_incidents) < _FIRST_INCIDENTS:
                self.first_incidents.append(transition)
            else:
                self.incidents_left_out += len(self.last_incidents) == _LAST_INCIDENTS
                self.last_incidents.append(transition)

    def _measure(self, answer: events.Answer, before: State) -> None:
        done = before.steps_completed
        if isinstance(answer.response, Validated):
            metrics = {name: [value] for name, value in answer.response.validation_metrics.items()}
            self.validation.extend(done, metrics, before.settings.searcher.metric)
        else:
            # The answer to a step that was suspended repeats batches that were already added.
            seen = max(done - first_batch(answer), 0)
            columns = batch_columns(answer, self.folder.log)
            self.training.extend(
                done, {name: each[seen:] for name, each in columns.items()}, "loss"
            )


def _is_incident(transition: Transition) -> bool:
    event, before, after = transition
    if isinstance(event, events.WorkloadCompleted) and isinstance(event.response, Trained):
        return before is not None and before.first_nan != after.first_nan
    if isinstance(event, events.CheckpointDropped):
        return event.damage is not None
    return not isinstance(event, _ROUTINE)
