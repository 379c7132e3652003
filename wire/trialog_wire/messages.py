"""What the coordinator says to workers and to the fork server, and what they say back."""

from typing import Any, Literal

from attrs import Factory, field, frozen

from trialog_wire.workloads import (
    Failure,
    Saved,
    Shape,
    Suspended,
    Trained,
    Validated,
    Workload,
)


@frozen
class StoredCheckpoint:
    uuid: str
    path: str
    files: dict[str, str]
    batches: int


@frozen
class Probe:
    """What a replay wants to see."""

    console: list[int]
    """Inherited descriptors of the user's input and output."""
    debug: bool
    rank: int
    notes: str
    """A folder for the sample indices of `batch_idx`, which thus outlast a crash."""
    batch_idx: int | None = None
    stack: str = ""
    """Of the logged crash or hang."""
    hunt_from: int | None = None
    """The first batch in which to look for values that are not finite."""


@frozen
class Start:
    """Build the trial, and restore it if there is a checkpoint."""

    trial_id: str
    config: dict[str, Any]
    first_config: dict[str, Any]
    root: str
    code: str
    output_dir: str
    threads: int
    checkpoint: StoredCheckpoint | None
    replaying: bool
    rendezvous: str
    """A file at which the ranks find each other."""
    probe: Probe | None = None
    rank: int = 0
    engine_scheme: int = 1


@frozen
class Execute:
    """Run a step or a validation. A step that is open goes on from where it is."""

    workload: Workload
    replaying: bool = False
    suspend_at: int | None = None
    more: int = 0
    """Steps of the same size that come next, to which the worker may go on unasked."""
    pause_from: int | None = None
    """Suspend the step as soon as it can be, once the trial has trained so many batches."""


@frozen
class Save:
    """Take a snapshot and answer. Then write it to `path` in the background, and report.

    A write that is still under way is given up.
    """

    uuid: str
    path: str
    replaying: bool = False
    attempt: int = 0
    """Numbers the writes of one launch, so that a late report is not taken for a later one's."""
    again: bool = False
    """Write the last snapshot, and take no new one."""


@frozen
class RunCommitHooks:
    """Run the hooks that follow a checkpoint's commit."""

    uuid: str
    path: str


@frozen
class Terminate:
    """Run the shutdown hooks."""


Command = Start | Execute | Save | RunCommitHooks | Terminate


@frozen
class Request:
    """Numbered from 1 in each launch, so that it may safely arrive twice."""

    number: int
    command: Command
    traps: list[int | None] = Factory(list)
    """Batches before which to report `Trapped`. None is for a command that has no batches."""


@frozen
class Suspend:
    """Stop the steps of request `number` after the current batch."""

    number: int


@frozen
class Trapped:
    """The worker is where a fault is due, and waits for an `Act`."""

    batch_idx: int | None


@frozen
class Act:
    action: Literal["go-on", "hang", "raise", "out-of-memory"]


@frozen
class Ready:
    shape: Shape
    environment: dict[str, str]
    has_callbacks: bool


@frozen
class Damaged:
    """The checkpoint to restore is not what was committed."""

    reason: str


@frozen
class Done:
    pass


Result = Ready | Damaged | Trained | Suspended | Validated | Saved | Done | Failure


@frozen
class Reply:
    number: int
    result: Result
    index: int = 0
    """How many steps of this request were answered before."""
    goes_on: bool = False
    """The worker has begun the next step."""


@frozen
class Hello:
    """The worker is connected, so requests now reach it."""


@frozen
class Debugging:
    """A person is at a prompt in the worker, so its silence is no hang."""


@frozen
class Notice:
    """A warning for the user, which the coordinator gives once however many workers send it."""

    text: str


@frozen
class Progress:
    """A batch of training or validation ended. `batches` counts those of training."""

    batches: int


@frozen
class Written:
    uuid: str
    digest: str
    files: dict[str, str]
    attempt: int = 0
    seconds: float = 0.0


@frozen
class WriteFailed:
    uuid: str
    failure: Failure
    attempt: int = 0


@frozen
class Undecodable:
    """A message between this worker and its coordinator could not be read."""

    reason: str


ToWorker = Request | Suspend | Act
FromWorker = (
    Hello | Reply | Progress | Trapped | Debugging | Notice | Written | WriteFailed | Undecodable
)


@frozen
class Keys:
    """For CURVE: the coordinator's public key, and the pair of one launch."""

    server: bytes
    public: bytes
    secret: bytes = field(repr=False)


@frozen
class Fork:
    launch: str
    address: str
    device: str
    output: str
    """The file that takes what the worker prints."""
    keys: Keys | None = None


@frozen
class Kill:
    launch: str
    want_stack: bool


@frozen
class RemoveOnExit:
    """Remove this folder if the coordinator dies."""

    folder: str


@frozen
class Serving:
    gpus: int
    version: str = "0.1.0"
    """That of `version.py`. The first release sent none."""


@frozen
class Forked:
    launch: str
    pid: int


@frozen
class Activity:
    """What a worker was doing when it ended, from the memory that it shares with its server."""

    writing: bool = False
    waiting: bool = False
    """It was in one of trialog's own exchanges with the other ranks."""
    collectives: int = 0
    """How many collective calls it had begun."""


@frozen
class Exited:
    launch: str
    returncode: int
    batch_idx: int | None = None
    stack: str = ""
    activity: Activity = Activity()


ToServer = Fork | Kill | RemoveOnExit
FromServer = Serving | Forked | Exited
