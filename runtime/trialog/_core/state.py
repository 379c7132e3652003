"""What a log says about its trial. The size of this does not grow with the workloads."""

from collections.abc import Mapping
from typing import Literal, NamedTuple

from attrs import evolve, frozen

from trialog._core.config.settings import Settings
from trialog_wire.events import Halt, TargetReached, TrialForked, TrialOpened
from trialog_wire.values import Metrics
from trialog_wire.workloads import Failure, Position, Shape, Workload

Status = Halt | Literal["running", "interrupted"]


@frozen
class Revision:
    """A config and code, in force for the workloads after `since`."""

    settings: Settings
    code: str
    trial_id: str
    since: Position


@frozen
class Checkpoint:
    uuid: str
    position: Position
    metric: float | None = None
    """The searcher metric of a validation at the same batch count."""
    digest: str = ""
    files: Mapping[str, str] = {}
    handed_out: bool = False
    """A caller asked for it, and so knows its path."""
    automatic: bool = False
    """It was taken only to limit the work that a failure would cost."""
    sizes: Mapping[str, int] = {}


@frozen
class Validation:
    steps_completed: int
    metrics: Metrics
    metric: float | None
    improved: bool


@frozen
class FailureStreak:
    """Failures in a row that reached no batch beyond `furthest`, and got no nearer to it."""

    count: int = 0
    furthest: int = -1
    last: Failure | None = None
    repeated: bool = False
    saved: Position | None = None
    """Where the newest checkpoint was at the last failure."""


@frozen
class Stopwatch:
    """Time spent running: that of the stretches which have ended, and when this one began."""

    earlier: float = 0.0
    since: float | None = None

    def read(self, now: float) -> float:
        return self.earlier + (0.0 if self.since is None else max(0.0, now - self.since))


@frozen
class Lifetimes:
    """How long a trial runs between the deaths of its workers or its coordinator."""

    ended: tuple[float, ...] = ()
    """The seconds that each of the latest few lasted."""
    current: Stopwatch = Stopwatch()
    commits: int = 0
    """The checkpoints of the current life."""
    unsaved: int = 0
    """How many in a row have ended with no checkpoint."""


class State(NamedTuple):
    """A named tuple, since the fold copies it for every event."""

    revisions: tuple[Revision, ...]
    answered: int
    """The seq of the latest answer to a step or validation, or of the fresh start."""
    engine_scheme: int = 1
    status: Status = "paused"
    step_id: int = 0
    steps_completed: int = 0
    last_ckpt: int = 0
    last_val: int = 0
    last_asked_ckpt: int = 0
    """As `last_ckpt`, less the runtime's own checkpoints, which must not shift the schedule."""
    suspended: Workload | None = None
    pending: Checkpoint | None = None
    """Answered, but not yet committed."""
    checkpoints: tuple[Checkpoint, ...] = ()
    """Committed and kept, oldest position first."""
    missing: tuple[Checkpoint, ...] = ()
    """Committed, but with files that were absent when last looked for."""
    checkpoint_seconds: float = 0.0
    """What a checkpoint has cost of late, or 0 until that is known."""
    lives: Lifetimes = Lifetimes()
    validation: Validation | None = None
    best: Validation | None = None
    reached: TargetReached | None = None
    stop_requested: bool = False
    invalid_hp: Literal["after saving", "at once"] | None = None
    first_nan: int | None = None
    skipped_updates: int = 0
    diverged_at: int | None = None
    failure: Failure | None = None
    killed_at: Position | None = None
    """Where the trial last failed because its workers were killed."""
    restarts: int = 0
    streak: FailureStreak = FailureStreak()
    starts: int = 0
    validations: int = 0
    commits: int = 0
    faults: Mapping[str, int] = {}
    """How often each injected fault has fired."""
    shape: Shape | None = None
    threads: int | None = None
    environment: Mapping[str, str] | None = None
    opened: TrialOpened | None = None
    forked: TrialForked | None = None
    stopwatch: Stopwatch = Stopwatch()
    worked_at: float = 0.0
    """The time of the latest work, up to which a stretch counts if its coordinator dies."""

    @property
    def revision(self) -> Revision:
        return self.revisions[-1]

    @property
    def settings(self) -> Settings:
        return self.revisions[-1].settings

    @property
    def position(self) -> Position:
        return Position(self.answered, self.steps_completed)

    @property
    def batches_begun(self) -> int:
        """As `steps_completed`, but up to the end of a suspended step that must be finished."""
        step = self.suspended_until(self.steps_completed)
        return step.total_batches_processed + step.num_batches if step else self.steps_completed

    def suspended_until(self, batches: int) -> Workload | None:
        """The suspended step. One that a fork cut off is the parent's plan, so it may end early."""
        step, cut = self.suspended, self.forked.steps_completed if self.forked else 0
        if step is None or step.total_batches_processed >= cut:
            return step
        wanted = max(batches, self.steps_completed) - step.total_batches_processed
        return evolve(step, num_batches=min(step.num_batches, wanted))

    @property
    def seconds(self) -> float:
        return self.stopwatch.read(self.worked_at)

    @property
    def has_ended(self) -> bool:
        return self.status in ("stopped", "invalid_hp", "out_of_memory", "failed")

    @property
    def fresh(self) -> Position:
        """Where a trial is when it has just been built."""
        return self.revisions[0].since

    @property
    def saved(self) -> Checkpoint | None:
        """The committed checkpoint that nothing follows, if there is one."""
        if self.checkpoints and self.checkpoints[-1].position == self.position:
            return self.checkpoints[-1]
        return None


def _replace(state: State, **changes: object) -> State:
    """As the stock method, in time that grows with the changes and not with the fields."""
    values: list[object] = list(state)
    for name, value in changes.items():
        values[_PLACES[name]] = value
    return tuple.__new__(State, values)


_PLACES = {name: place for place, name in enumerate(State._fields)}
State._replace = _replace  # type: ignore[assignment, method-assign]
