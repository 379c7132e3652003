"""The frozen values that callers get."""

from pathlib import Path
from typing import Any, Self

from attrs import frozen

from trialog._core.state import Checkpoint, State, Status
from trialog._store.folder import Folder
from trialog_wire.workloads import Failure


@frozen
class SavedCheckpoint:
    uuid: str
    steps_completed: int
    path: Path
    digest: str
    """A hash of the models' tensors: two trials with one digest have the same bits."""

    @classmethod
    def of(cls, checkpoint: Checkpoint, folder: Folder) -> Self:
        uuid = checkpoint.uuid
        return cls(uuid, checkpoint.position.batches, folder.checkpoint(uuid), checkpoint.digest)


@frozen
class Best:
    """The best validation, with its checkpoint if one is kept."""

    steps_completed: int
    metric: float | None
    uuid: str | None
    path: Path | None


@frozen
class TrialState:
    """What a trial's log says. Every count is in batches, bar `step_id`, which counts steps."""

    name: str
    status: Status
    step_id: int
    steps_completed: int
    last_ckpt: int
    last_val: int
    restarts: int
    skipped_updates: int
    """Those that a scaler left out, since their gradients overflowed."""
    digest: str | None
    validation_metrics: dict[str, Any]
    """Those of the latest validation."""
    best: Best | None
    checkpoints: tuple[SavedCheckpoint, ...]
    diverged_at: int | None
    failure: Failure | None

    @classmethod
    def of(cls, state: State, folder: Folder) -> Self:
        checkpoints = tuple(SavedCheckpoint.of(each, folder) for each in state.checkpoints)
        best = None
        if state.best:
            count = state.best.steps_completed
            kept = {each.steps_completed: (each.uuid, each.path) for each in checkpoints}
            best = Best(count, state.best.metric, *kept.get(count, (None, None)))
        return cls(
            name=state.settings.name,
            status=state.status,
            step_id=state.step_id,
            steps_completed=state.steps_completed,
            last_ckpt=state.last_ckpt,
            last_val=state.last_val,
            restarts=state.restarts,
            skipped_updates=state.skipped_updates,
            digest=checkpoints[-1].digest if checkpoints else None,
            validation_metrics=dict(state.validation.metrics) if state.validation else {},
            best=best,
            checkpoints=checkpoints,
            diverged_at=state.diverged_at,
            failure=state.failure,
        )


@frozen
class StepResult:
    avg_metrics: dict[str, Any]
    batch_metrics: list[dict[str, Any]]
    num_inputs: int
    stop_requested: bool


@frozen
class ValidationResult:
    validation_metrics: dict[str, Any]
    num_inputs: int
    stop_requested: bool


@frozen
class Outcome:
    """How `run` ended. The metrics are those of the latest validation up to that point."""

    status: Status
    steps_completed: int
    metric: float | None
    validation_metrics: dict[str, Any]
