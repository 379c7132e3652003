"""What a worker is asked to do, and how it can turn out."""

from enum import StrEnum
from typing import Literal

from attrs import Factory, frozen

from trialog_wire.values import Metrics

SCHEDULE = "schedule"
CALL = "call"
RUNTIME = "runtime"


@frozen
class Workload:
    """One step of training, one validation or one checkpoint."""

    class Kind(StrEnum):
        RUN_STEP = "RUN_STEP"
        COMPUTE_VALIDATION_METRICS = "COMPUTE_VALIDATION_METRICS"
        CHECKPOINT_MODEL = "CHECKPOINT_MODEL"
        TERMINATE = "TERMINATE"

    kind: Kind
    step_id: int = 0
    num_batches: int = 0
    total_batches_processed: int = 0
    origin: str = CALL


@frozen
class Trained:
    avg_metrics: Metrics
    batch_metrics: bytes
    """Packed columns, so that replaying a log need not decode them."""
    num_inputs: int
    stop_requested: bool = False
    first_nan: int | None = None
    """The first `batch_idx` of this step whose loss was not finite."""
    skipped_updates: int = 0
    timed: list[str] = Factory(list)
    """The metrics that follow the clock, and so differ from run to run."""


@frozen
class Validated:
    validation_metrics: Metrics
    num_inputs: int
    stop_requested: bool = False
    timed: list[str] = Factory(list)


@frozen
class Saved:
    uuid: str
    stop_requested: bool = False


Response = Trained | Validated | Saved


@frozen
class Suspended:
    """A step that stopped between two batches."""

    batches_done: int
    batch_metrics: bytes
    first_row: int = 0
    """The columns leave out so many of the step's batches, which an earlier suspension logged."""


FailureKind = Literal[
    "exception",  # Raised by the trial. Twice at one batch means that it always will be.
    "transient",  # Raised by the world around it, such as an OSError.
    "misuse",  # The trial broke a rule of trialog's, which no retry will mend.
    "invalid_hp",
    "out_of_memory",
    "exit",
    "hang",
]


@frozen
class Failure:
    """Why a worker could not go on."""

    kind: FailureKind
    type: str
    message: str
    batch_idx: int | None = None
    sample_indices: list[object] | None = None
    rank: int = 0
    traceback: str = ""
    signal: int | None = None
    """The number of the signal that ended the worker, if one did."""


@frozen(order=True)
class Position:
    """A point in a trial's life.

    `seq` is the event that answered the last step or validation before it. `batches` is beyond
    that event's count when the point lies inside the next step.
    """

    seq: int
    batches: int


@frozen
class Shape:
    """What only the built trial can tell the schedule."""

    loader_length: int
    """0 for a stream with no length."""
    validates: bool
