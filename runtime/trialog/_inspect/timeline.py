"""Works out from a trial's events how it spent its time, in bounded memory."""

from typing import Literal, get_args

from attrs import define

from trialog._inspect.following import Transition
from trialog_wire import events
from trialog_wire.workloads import Saved, Validated

Activity = Literal["training", "validating", "saving", "recovering", "waiting"]
Marker = Literal["checkpoint", "restart", "preemption", "failure"]

_Failure = events.WorkerLost | events.WorkloadFailed | events.CheckpointFailed
_Pause = events.TrialOpened | events.TrialResumed | events.TrialHalted | events.WorkloadIssued


@define
class Span:
    """A stretch of one activity, or a marker's instant. It may be `count` spans joined into one."""

    start: float
    end: float
    first: Transition
    """The transition that ended the first of those spans."""
    count: int = 1
    gaps: float = 0.0
    """The seconds between the spans that were joined into this one."""


class Lane:
    """Spans in order of time. Once there are too many, those that lie close become one."""

    def __init__(self, most: int) -> None:
        self._most = most
        self._grain = 0.0
        self.spans: list[Span] = []

    def add(self, span: Span) -> None:
        self._join(span)
        if len(self.spans) > self._most:
            self._grain = 3 * (span.end - self.spans[0].start) / self._most
            apart, self.spans = self.spans, []
            for each in apart:
                self._join(each)

    def _join(self, span: Span) -> None:
        last = self.spans[-1] if self.spans else None
        if last and span.end - last.start <= self._grain:
            last.gaps += span.gaps + span.start - last.end
            last.end = span.end
            last.count += span.count
        else:
            self.spans.append(span)


class Timeline:
    """A lane of spans for each activity and each marker, with their totals.

    The time between two events goes to the activity that the later event ends.
    """

    def __init__(self, start: float, most_spans: int) -> None:
        self.start = self.end = start
        self.seconds: dict[Activity, float] = dict.fromkeys(get_args(Activity), 0.0)
        self.counts: dict[Marker, int] = dict.fromkeys(get_args(Marker), 0)
        self.lanes = {name: Lane(most_spans) for name in (*self.seconds, *self.counts)}
        self._in_workload = False
        self._is_recovering = False

    def add(self, transition: Transition) -> None:
        now = max(self.end, transition.event.time)  # A clock may be set back.
        if activity := self._activity(transition):
            self.seconds[activity] += now - self.end
            if now > self.end:
                self.lanes[activity].add(Span(self.end, now, transition))
            self.end = now
            self._in_workload = isinstance(transition.event, events.WorkloadIssued)
            self._is_recovering = activity == "recovering"
        if marker := marker_of(transition):
            self.counts[marker] += 1
            self.lanes[marker].add(Span(now, now, transition))

    def _activity(self, transition: Transition) -> Activity | None:
        """The activity that an event ends, or None if the current one goes on."""
        event = transition.event
        if isinstance(event, events.Answer):
            if isinstance(event.response, Saved):
                return "saving"
            return "validating" if isinstance(event.response, Validated) else "training"
        if isinstance(event, _Pause):
            return "waiting"
        if isinstance(event, events.CheckpointFailed) and not event.fatal:
            return None
        if isinstance(event, _Failure):
            was_idle = isinstance(event, events.WorkerLost) and not self._in_workload
            return "waiting" if was_idle and not self._is_recovering else "recovering"
        if isinstance(event, events.WorkloadRepeated | events.BatchSkipped):
            return "recovering"
        if isinstance(event, events.WorkerStarted):
            return "recovering" if transition.after.starts > 1 else "waiting"
        if isinstance(event, events.CheckpointCommitted) and not self._in_workload:
            return "recovering" if self._is_recovering else "saving"
        return None


def marker_of(transition: Transition) -> Marker | None:
    event, before, after = transition
    if isinstance(event, events.CheckpointCommitted):
        return "checkpoint"
    if isinstance(event, events.TrialHalted):
        if event.status == "preempted":
            return "preemption"
        return "failure" if event.failure else None
    if before and isinstance(event, events.TrialOpened) and before.status == "running":
        return "restart"
    return "restart" if before and after.restarts > before.restarts else None
