"""The classes of the events in a trial's log, and of the values in their fields.

`History.events` and `Trial.events` yield them, so `match` and `isinstance` can narrow an `Event`:

    match event:
        case events.WorkloadCompleted(workload, events.Validated(metrics)):
            print(workload.total_batches_processed, metrics)

A later release may add classes and fields. docs/log-format.md describes each event.
"""

from trialog_wire.events import (
    BatchSkipped,
    CheckpointCommitted,
    CheckpointDropped,
    CheckpointFailed,
    Diverged,
    Event,
    FaultInjected,
    Recorded,
    TargetReached,
    TrialAmended,
    TrialCreated,
    TrialForked,
    TrialHalted,
    TrialOpened,
    TrialResumed,
    WitnessTaken,
    WorkerLost,
    WorkerStarted,
    WorkloadCompleted,
    WorkloadFailed,
    WorkloadIssued,
    WorkloadRepeated,
    WorkloadSuspended,
)
from trialog_wire.workloads import (
    Ended,
    Failure,
    Position,
    Saved,
    Shape,
    Suspended,
    Trained,
    Validated,
    Workload,
)

__all__ = [
    "BatchSkipped",
    "CheckpointCommitted",
    "CheckpointDropped",
    "CheckpointFailed",
    "Diverged",
    "Ended",
    "Event",
    "Failure",
    "FaultInjected",
    "Position",
    "Recorded",
    "Saved",
    "Shape",
    "Suspended",
    "TargetReached",
    "Trained",
    "TrialAmended",
    "TrialCreated",
    "TrialForked",
    "TrialHalted",
    "TrialOpened",
    "TrialResumed",
    "Validated",
    "WitnessTaken",
    "WorkerLost",
    "WorkerStarted",
    "Workload",
    "WorkloadCompleted",
    "WorkloadFailed",
    "WorkloadIssued",
    "WorkloadRepeated",
    "WorkloadSuspended",
]
