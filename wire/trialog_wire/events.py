"""The facts that a log holds, in the past tense."""

from typing import Any, Literal

from attrs import field, frozen

from trialog_wire.values import Metrics
from trialog_wire.workloads import Failure, Position, Response, Shape, Suspended, Workload

FRAMED = {"framed": True}
SCHEME = 1
"""The version of the ways to seed and to make a digest."""
ENGINE_SCHEME = 2
"""The version of the engine's rules that bear on results. A trial keeps the one it began with."""


@frozen(kw_only=True)
class Stamped:
    """Every event has a number and a time, which its frame gives it when it is appended."""

    seq: int = field(default=0, eq=False, metadata=FRAMED)
    time: float = field(default=0.0, eq=False, metadata=FRAMED)

    @property
    def type(self) -> str:
        return self.__class__.__name__


@frozen
class TrialCreated(Stamped):
    trial_id: str
    config: dict[str, Any]
    code: str
    seeding_scheme: int = SCHEME
    digest_scheme: int = SCHEME
    engine_scheme: int = 1
    """Format 1 has no such field, so its trials read as 1."""


@frozen
class TrialOpened(Stamped):
    """A writer took over. A workload that is neither answered nor suspended is void from here."""

    format: int
    root: str
    """The config's folder, where the trial's data files are."""
    root_from_trial: str
    """The same as a relative path, which holds when both folders move together."""


@frozen
class TrialAmended(Stamped):
    config: dict[str, Any]
    code: str


@frozen
class TrialForked(Stamped):
    """The events before this one are the parent's."""

    trial_id: str
    config: dict[str, Any]
    code: str
    parent: str
    """The parent's folder, relative to the fork's."""
    overrides: dict[str, Any]
    steps_completed: int


@frozen
class TrialResumed(Stamped):
    """The trial has a slot and work to do."""


Halt = Literal[
    "paused", "preempted", "completed", "stopped", "invalid_hp", "out_of_memory", "failed"
]


@frozen
class TrialHalted(Stamped):
    status: Halt
    failure: Failure | None = None


@frozen
class TargetReached(Stamped):
    steps_completed: int
    validation_metrics: Metrics


@frozen
class WorkerStarted(Stamped):
    pid: int
    revision: int
    checkpoint: str | None
    shape: Shape
    threads: int
    environment: dict[str, str]
    pids: list[int] = field(factory=list)
    """Of each rank. `pid` is the first."""


@frozen
class WorkerLost(Stamped):
    """A worker ended or hung."""

    failure: Failure


@frozen
class WorkloadIssued(Stamped):
    workload: Workload


@frozen
class WorkloadSuspended(Stamped):
    workload: Workload
    response: Suspended


@frozen
class WorkloadCompleted(Stamped):
    workload: Workload
    response: Response


@frozen
class WorkloadFailed(Stamped):
    """The trial raised: in `workload`, or with none, while it was built or restored."""

    workload: Workload | None
    failure: Failure


@frozen
class WorkloadRepeated(Stamped):
    """Catch-up ran a workload again."""

    workload: Workload
    identical: bool


@frozen
class Diverged(Stamped):
    batch_idx: int
    metric: str
    logged: Any
    repeated: Any


@frozen
class CheckpointCommitted(Stamped):
    uuid: str
    position: Position
    digest: str
    files: dict[str, str]
    """The hash of each file, by name."""
    sizes: dict[str, int] = field(factory=dict)
    """The length of each file, which tells a copy that is under way from a damaged one."""
    seconds: float = 0.0
    """How long the worker took to copy and write it, or 0 if that is not known."""
    automatic: bool = False
    """It was taken only to limit the work that a failure would cost."""


@frozen
class CheckpointFailed(Stamped):
    uuid: str
    failure: Failure
    fatal: bool = True
    """The worker is replaced. Otherwise it trains on, and the write is tried again."""


@frozen
class CheckpointDropped(Stamped):
    uuid: str
    damage: str | None = None
    """What was wrong with it, or None if retention let it go."""

    @property
    def may_turn_up(self) -> bool:
        """Whether its files are only absent, as in a folder that is still being copied."""
        return self.damage is not None and self.damage.endswith(" is missing")


@frozen
class FaultInjected(Stamped):
    """A fault that the user asked for is about to act."""

    fault: str


@frozen
class Recorded(Stamped):
    """A scheduler's decision, in a runtime's journal."""

    key: str
    value: Any


Answer = WorkloadCompleted | WorkloadSuspended

Event = (
    TrialCreated
    | TrialOpened
    | TrialAmended
    | TrialForked
    | TrialResumed
    | TrialHalted
    | TargetReached
    | WorkerStarted
    | WorkerLost
    | WorkloadIssued
    | WorkloadSuspended
    | WorkloadCompleted
    | WorkloadFailed
    | WorkloadRepeated
    | Diverged
    | CheckpointCommitted
    | CheckpointFailed
    | CheckpointDropped
    | FaultInjected
    | Recorded
)
