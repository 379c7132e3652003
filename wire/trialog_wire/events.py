"""The events of a log. Each is a fact, named in the past tense."""

from typing import Any, Literal

from attrs import field, frozen

from trialog_wire.values import Metrics
from trialog_wire.workloads import (
    Failure,
    Position,
    Response,
    ScriptBuild,
    Shape,
    Suspended,
    Workload,
)

FRAMED = {"framed": True}
"""Marks a field that is stored in the frame's head, and left out of the event's body."""
SCHEME = 1
"""The version of the rules by which seeds and digests are derived."""
ENGINE_SCHEME = 2
"""The version of the engine's rules that bear on results. A trial keeps the one it began with."""
TENSORS = "tensors-"
"""Begins the name of a checkpoint's file that is named by its content."""


@frozen(kw_only=True)
class Stamped:
    """The base of all events. The number and the time are set when the event is appended."""

    seq: int = field(default=0, eq=False, metadata=FRAMED)
    """The event's number in its log, from 0."""
    time: float = field(default=0.0, eq=False, metadata=FRAMED)
    """Seconds since 1970."""

    @property
    def type(self) -> str:
        """The name of the event's class, such as `"WorkloadCompleted"`."""
        return self.__class__.__name__


@frozen
class TrialCreated(Stamped):
    """The trial was created. This is always the first event of its log."""

    trial_id: str
    config: dict[str, Any]
    """The config, with its defaults filled in."""
    code: str
    """The name of the folder under `code/` that holds the recorded code."""
    seeding_scheme: int = SCHEME
    digest_scheme: int = SCHEME
    engine_scheme: int = 1
    """The version of the engine's rules. Format 1 has no such field, so its trials read as 1."""


@frozen
class TrialOpened(Stamped):
    """A writer opened the log. Any earlier workload that is not answered or suspended is void."""

    format: int
    """The log format of the release that opened it."""
    root: str
    """The config's folder, where the trial's data files are."""
    root_from_trial: str
    """`root` relative to the trial's folder, which stays right if both folders move together."""


@frozen
class TrialAmended(Stamped):
    """The config or the code changed, so a new revision begins. `config` is the whole new one."""

    config: dict[str, Any]
    code: str


@frozen
class TrialForked(Stamped):
    """This trial was forked from another. The events before this one are the parent's."""

    trial_id: str
    config: dict[str, Any]
    code: str
    parent: str
    """The parent's folder, relative to the fork's."""
    overrides: dict[str, Any]
    """The changes that the fork asked for in the parent's config."""
    steps_completed: int
    """The number of batches after which the fork left its parent."""


@frozen
class TrialResumed(Stamped):
    """The trial got a slot and has work to do, so its status is `running`."""


Halt = Literal[
    "paused", "preempted", "completed", "stopped", "invalid_hp", "out_of_memory", "failed"
]


@frozen
class TrialHalted(Stamped):
    """The trial stopped running, and now has this status."""

    status: Halt
    failure: Failure | None = None
    """The cause, if a failure ended the trial."""


@frozen
class TargetReached(Stamped):
    """A `run` got to its target. `validation_metrics` are the latest validation's, if any."""

    steps_completed: int
    """The target, in batches."""
    validation_metrics: Metrics


@frozen
class WorkerStarted(Stamped):
    """The workers, one for each rank, built the trial and restored the checkpoint, if any."""

    pid: int
    """The process id of rank 0."""
    revision: int
    """Which revision of the config and code they run, from 0."""
    checkpoint: str | None
    """The uuid of the restored checkpoint, or None for a fresh start."""
    shape: Shape
    threads: int
    """How many threads torch uses in each worker."""
    environment: dict[str, str]
    """The versions and hardware on which the results may depend."""
    pids: list[int] = field(factory=list)
    """The process id of each rank, in order."""
    build: ScriptBuild | None = None
    """What a script has built, if no earlier worker of this revision has logged that."""


@frozen
class WorkerLost(Stamped):
    """A worker exited unexpectedly, or hung and was killed."""

    failure: Failure


@frozen
class WorkloadIssued(Stamped):
    """An attempt at a workload began. This is logged again for each new attempt.

    It is written before the worker is asked, except in a burst of quick steps, where the worker has
    already gone on to the step.
    """

    workload: Workload


@frozen
class WorkloadSuspended(Stamped):
    """A step stopped between two batches, or a fork cut it there."""

    workload: Workload
    response: Suspended


@frozen
class WorkloadCompleted(Stamped):
    """A step, a validation or a checkpoint finished. This is logged once for each workload.

    A checkpoint's workload finishes when the state has been copied. The checkpoint is on disk only
    at the later `CheckpointCommitted`.
    """

    workload: Workload
    response: Response


@frozen
class WorkloadFailed(Stamped):
    """The trial's code raised an exception."""

    workload: Workload | None
    """None if it was outside any workload, as while the trial was built or restored."""
    failure: Failure


@frozen
class WorkloadRepeated(Stamped):
    """A restored worker ran a logged workload again, to catch up with the log."""

    workload: Workload
    identical: bool
    """Whether the results had the same bits as the logged ones."""


@frozen
class BatchSkipped(Stamped):
    """A batch's loss was not finite, so the trial goes back to before it and leaves it out.

    If the trial is amended, forked or tried again before it has passed the batch, this is void.
    """

    batch_idx: int


@frozen
class Diverged(Stamped):
    """Repeated work gave another result than the log holds. This is the first value to differ."""

    batch_idx: int
    metric: str
    """The value's name: a metric's, `num_inputs`, `stop_requested`, `digest` or `data`.

    `digest` stands for the weights, and `data` for a batch that differs from its witness.
    """
    logged: Any
    """The value that the log holds."""
    repeated: Any
    """The value that the repeated work gave."""


@frozen
class WitnessTaken(Stamped):
    """Workers that were about to end hashed the next batch, for their successors to compare."""

    position: Position
    hashes: list[str]
    """The hash of the batch's tensors and arrays on each rank, or an empty string for none."""


@frozen
class CheckpointCommitted(Stamped):
    """A checkpoint is on disk, and can be restored.

    A checkpoint that was dropped as missing is committed again if its files turn up.
    """

    uuid: str
    """The name of its folder under `checkpoints/`."""
    position: Position
    digest: str
    """The hash of the models' weights."""
    files: dict[str, str]
    """The hash of each file, by name."""
    sizes: dict[str, int] = field(factory=dict)
    """The length of each file, which tells a copy that is under way from a damaged one."""
    seconds: float = 0.0
    """How long the worker took to copy and write it, or 0 if that is not known."""
    automatic: bool = False
    """Whether it was taken only to limit the work that a failure would cost."""
    has_live_graph: bool = False
    """Whether it was taken while a backward pass was pending, and so may prove to be of no use."""
    depth: int = 0
    """For a script, how many loops have first lines that a restore must run again."""


@frozen
class CheckpointFailed(Stamped):
    """A checkpoint could not be written."""

    uuid: str
    failure: Failure
    fatal: bool = True
    """If true, the worker is replaced. Otherwise it trains on, and the write is tried again."""


@frozen
class CheckpointDropped(Stamped):
    """A checkpoint is no longer kept, because it was pruned or found damaged."""

    uuid: str
    damage: str | None = None
    """What was wrong with it, or None if the retention policy pruned it."""
    is_intact: bool = False
    """Whether its files were sound, but the trial could not go on exactly from them."""

    @property
    def may_turn_up(self) -> bool:
        """Whether its files are only absent, as in a folder that is still being copied."""
        return self.damage is not None and self.damage.endswith(" is missing")


@frozen
class FaultInjected(Stamped):
    """A fault that the user asked for is about to act."""

    fault: str
    """Its spec, such as `kill-worker@batch=130`. It has no `times`: each firing is one event."""


@frozen
class Recorded(Stamped):
    """A scheduler kept a decision with `Runtime.record`. Only a runtime's journal has these."""

    key: str
    value: Any


Answer = WorkloadCompleted | WorkloadSuspended
"""The events that hold a worker's results for a workload."""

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
    | BatchSkipped
    | Diverged
    | WitnessTaken
    | CheckpointCommitted
    | CheckpointFailed
    | CheckpointDropped
    | FaultInjected
    | Recorded
)
