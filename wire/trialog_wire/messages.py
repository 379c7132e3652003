"""The messages between the coordinator and its workers, and between it and a fork server."""

from typing import Any, Literal

from attrs import Factory, field, frozen

from trialog_wire.workloads import (
    Ended,
    Failure,
    Saved,
    ScriptBuild,
    Shape,
    Suspended,
    Then,
    Trained,
    Validated,
    Workload,
)


@frozen
class StoredCheckpoint:
    """A committed checkpoint to restore, taken after `batches` batches."""

    uuid: str
    path: str
    files: dict[str, str]
    """The hash of each file, by name, which the worker checks before it restores."""
    batches: int
    chunks: dict[str, list[str]] = Factory(dict)
    """Where the trial's bucket has each file, if there is a bucket."""


@frozen
class BucketAccess:
    """A trial's bucket, and the coordinator's variables for it, which hold its credentials."""

    url: str
    variables: dict[str, str] = field(repr=False)


@frozen
class Upload:
    """How to send a checkpoint to the trial's bucket."""

    name: str
    """What the names of its new chunks begin with."""
    previous: dict[str, list[str]]
    """The chunks of the latest checkpoint's files, which need not be sent again."""
    cached: str
    """The folder that takes the files once they are sent."""


VALIDATION_NOTES = "validations"
"""The file among a probe's notes with the batch count and metrics of each `log_validation`."""


@frozen
class ProbeOptions:
    """What a replay asks a worker to observe, and where to open the debugger."""

    console: list[int]
    """Inherited descriptors of the user's input and output."""
    debug: bool
    rank: int
    """The rank that is debugged."""
    notes: str
    """A folder where workers write the sample indices from `batch_idx` on, to outlast a crash."""
    batch_idx: int | None = None
    """The batch under investigation, if there is one."""
    stack: str = ""
    """The stack of the logged crash or hang, which tells the debugger where to stop."""
    find_nan_from: int | None = None
    """The first batch in which to look for values that are not finite."""


@frozen
class Start:
    """Build the trial, and restore it if there is a checkpoint."""

    trial_id: str
    config: dict[str, Any]
    first_config: dict[str, Any]
    """The config that the trial was created with."""
    root: str
    """The config's folder."""
    code: str
    """The folder of the recorded code."""
    output_dir: str
    threads: int
    checkpoint: StoredCheckpoint | None
    replaying: bool
    rendezvous: str
    """A file at which the ranks find each other."""
    probe: ProbeOptions | None = None
    rank: int = 0
    engine_scheme: int = 1
    build: ScriptBuild | None = None
    """What the script's first worker logged."""
    has_fallen_back: bool = False
    """A checkpoint has proved to be of no use, so a script should save where none can."""
    side_files: str | None = None
    """In a side run, the folder that takes what a script writes."""
    bucket: BucketAccess | None = None
    meeting_address: str | None = None
    """The `HOST:PORT` at which rank 0 awaits the others, if they do not all see `rendezvous`."""


@frozen
class Execute:
    """Run a step or a validation. A suspended step goes on from where it stopped."""

    workload: Workload
    replaying: bool = False
    suspend_at: int | None = None
    """Suspend the step exactly before this batch, as in repeating a logged suspension."""
    more: int = 0
    """How many steps of the same size follow, to which the worker may go on unasked."""
    suspend_from: int | None = None
    """Suspend the step at the first chance once the trial has trained this many batches."""
    witness: list[str] = Factory(list)
    """The hash that the first batch should have on each rank, where one is known."""
    logged: Then | None = None
    """If this repeats a logged workload, what the script did next."""


@frozen
class Save:
    """Take a snapshot and answer. Then write it to `path` in the background, and report.

    The report is `Written` or `WriteFailed`. An earlier write that is still under way is given up.
    """

    uuid: str
    path: str
    replaying: bool = False
    attempt: int = 0
    """Numbers the writes of one launch, so that a late report is not taken for a later one's."""
    again: bool = False
    """Write the previous snapshot again, and take no new one."""
    previous: str | None = None
    """The folder of the latest checkpoint, whose files are linked where they are unchanged."""
    upload: Upload | None = None


@frozen
class RunCommitHooks:
    """Run the hooks that follow a checkpoint's commit."""

    uuid: str
    path: str


@frozen
class ListState:
    """Say what has changed since the trial was built, and what a checkpoint leaves out."""


@frozen
class WeightsChoice:
    """Which of a checkpoint's weights to read. A script also keeps those of its validations."""

    model: str | None = None
    validation: bytes | None = None
    """The packed metrics of the validation whose weights are wanted."""
    between_batches: bool = False
    """Whether to take those of a validation that was logged outside a batch."""


@frozen
class Export:
    """Put a checkpoint's weights into the newly built model, and write a file or a folder."""

    checkpoint: str
    choice: WeightsChoice
    out: str
    as_folder: bool
    trainable: bool


@frozen
class Terminate:
    """Run the shutdown hooks."""

    witness_at: int | None = None
    """Before that, fetch this batch and answer with its hash, if it is the next one."""


Command = Start | Execute | Save | RunCommitHooks | ListState | Export | Terminate


@frozen
class Request:
    """A command for a worker. It is numbered from 1 in each launch, so it may arrive twice."""

    number: int
    command: Command
    traps: list[int | None] = Factory(list)
    """The batches before which to report `Trapped`. None stands for a command with no batches."""


@frozen
class Suspend:
    """Stop the steps of request `number` after the current batch."""

    number: int


@frozen
class Trapped:
    """The worker has reached a point where a fault is to be injected, and waits for an `Act`."""

    batch_idx: int | None


@frozen
class Act:
    """Tells a `Trapped` worker which fault to act out, or to go on."""

    action: Literal["go-on", "hang", "raise", "out-of-memory"]


@frozen
class Ready:
    """The answer to `Start`: the trial is built and restored."""

    shape: Shape
    environment: dict[str, str]
    has_callbacks: bool
    build: ScriptBuild | None = None


@frozen
class Damaged:
    """The restored checkpoint is of no use.

    It answers `Start` if the files are not those that were committed. An intact one is of no use if
    the trial needs something that it could not hold, such as an autograd graph.
    """

    reason: str
    is_intact: bool = False


@frozen
class ShortStep:
    """A step that a script has ended after only `batches` batches."""

    batches: int
    response: Trained


@frozen
class Done:
    """The answer to a command that has no result."""

    witness: list[str] = Factory(list)
    """After `Terminate`, the hash of the next batch on each rank, or an empty string for none."""


@frozen
class Exported:
    """The answer to `Export`."""

    tensors: int
    left_out: list[str]
    """The keys of tensors that training has changed, and that the library did not write."""


@frozen
class StateListing:
    """The answer to `ListState`."""

    changed: dict[str, int]
    """The size in bytes of each thing that has changed, by its path."""
    left_out: dict[str, str]
    """The reason for each thing that is not saved, by its path."""


WorkResult = Trained | ShortStep | Suspended | Validated | Ended
"""The answers to `Execute`. A script may answer a step with a validation, or with its end."""
Result = Ready | Damaged | WorkResult | Saved | Done | StateListing | Exported | Failure


@frozen
class Reply:
    """A worker's answer to request `number`. In a burst of steps, each step gets one."""

    number: int
    result: Result
    index: int = 0
    """How many steps of this request were answered before."""
    goes_on: bool = False
    """Whether the worker has begun the next step of the burst."""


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
    """A batch of training or validation ended. `batches` is how many the trial has trained."""

    batches: int


@frozen
class Written:
    """The background write of a `Save` has finished."""

    uuid: str
    digest: str
    """The hash of the models' weights."""
    files: dict[str, str]
    """The hash of each file, by name."""
    attempt: int = 0
    seconds: float = 0.0
    has_live_graph: bool = False
    depth: int = 0
    chunks: dict[str, list[str]] = Factory(dict)
    """After an upload, where the bucket has each file."""


@frozen
class SaveHere:
    """A script is about to answer at the start of an epoch, and wants a checkpoint there."""


@frozen
class OtherData:
    """The batch `batch_idx` has the hash `found`, and its witness had the hash `expected`."""

    batch_idx: int
    expected: str
    found: str


@frozen
class WriteFailed:
    """The background write of a `Save` has failed."""

    uuid: str
    failure: Failure
    attempt: int = 0


@frozen
class Undecodable:
    """A message between this worker and its coordinator could not be read."""

    reason: str


ToWorker = Request | Suspend | Act
FromWorker = (
    Hello
    | Reply
    | Progress
    | Trapped
    | Debugging
    | Notice
    | Written
    | WriteFailed
    | OtherData
    | SaveHere
    | Undecodable
)


@frozen
class Keys:
    """The keys for ZeroMQ's CURVE: the coordinator's public key, and the key pair of one launch."""

    server: bytes
    public: bytes
    secret: bytes = field(repr=False)


@frozen
class Fork:
    """Asks the fork server for a worker on `device`, to connect to the coordinator's `address`."""

    launch: str
    """The id of this launch, by which later messages name the worker."""
    address: str
    device: str
    output: str
    """The file that takes what the worker prints."""
    keys: Keys | None = None
    rank: int = 0
    env: dict[str, str | None] = field(factory=dict, repr=False)
    """The worker's changes to the server's environment. None removes a name."""


@frozen
class Kill:
    """Asks the fork server to kill a worker, and with `want_stack` to get its stack first."""

    launch: str
    want_stack: bool


@frozen
class RemoveOnExit:
    """Asks the fork server to remove this folder if the coordinator dies."""

    folder: str


@frozen
class Serving:
    """The fork server is ready, and sees this many GPUs."""

    gpus: int
    version: str = "0.1.0"
    """The server's `version.VERSION`. The first release sent none, and reads as the default."""
    variables_read: list[str] = Factory(list)
    """The environment variables that its Python code has looked up so far."""


@frozen
class Forked:
    """The answer to `Fork`: the worker's process exists."""

    launch: str
    pid: int


@frozen
class Lingering:
    """A worker has been at this batch count for a while, and may be unable to say so itself."""

    launch: str
    batches: int


@frozen
class Activity:
    """What a worker was doing when it ended, from the memory that it shares with its server."""

    writing: bool = False
    """Whether it was writing a checkpoint."""
    waiting: bool = False
    """Whether it was in one of trialog's own exchanges with the other ranks."""
    collectives: int = 0
    """How many collective calls it had begun."""


@frozen
class Exited:
    """The fork server reports that a worker has ended."""

    launch: str
    returncode: int
    """The exit code, or minus the number of the signal that ended it."""
    batch_idx: int | None = None
    """The batch that it was training, if any."""
    stack: str = ""
    """What faulthandler wrote at a crash, or for a `Kill` with `want_stack`."""
    activity: Activity = Activity()


ToServer = Fork | Kill | RemoveOnExit
FromServer = Serving | Forked | Lingering | Exited
