"""The frozen values that callers get."""

import copy
from pathlib import Path
from typing import Any

from attrs import field, frozen

from trialog._core.config.lengths import epochs
from trialog._core.state import Checkpoint, State, Status
from trialog._errors import ConfigError
from trialog._store.folder import Folder
from trialog_wire.workloads import Failure


@frozen
class SavedCheckpoint:
    uuid: str
    steps_completed: int
    path: Path
    digest: str
    """A hash of the models' tensors: two trials with one digest have the same bits."""


@frozen
class Best:
    """The best validation, with its checkpoint if one is kept."""

    steps_completed: int
    metric: float | None
    uuid: str | None
    path: Path | None
    validation_metrics: dict[str, Any]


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
    reason: str | None
    """Why the trial ended, in words. None while there is more to do."""
    epochs: float | None
    """`steps_completed` in epochs, or None where an epoch's length is not known."""
    seconds: float = field(eq=False)
    """Time spent running, which leaves out pauses and waits for a slot."""
    hyperparameters: dict[str, Any]


def checkpoint_view(checkpoint: Checkpoint, folder: Folder) -> SavedCheckpoint:
    uuid, batches = checkpoint.uuid, checkpoint.position.batches
    return SavedCheckpoint(uuid, batches, folder.checkpoint(uuid), checkpoint.digest)


def state_view(state: State, folder: Folder) -> TrialState:
    """The part of a folded state that callers may see."""
    checkpoints = tuple(checkpoint_view(each, folder) for each in state.checkpoints)
    best = None
    if state.best:
        count = state.best.steps_completed
        kept = {each.steps_completed: (each.uuid, each.path) for each in checkpoints}
        uuid, path = kept.get(count, (None, None))
        best = Best(count, state.best.metric, uuid, path, dict(state.best.metrics))
    return TrialState(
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
        reason=_reason(state),
        epochs=_epochs(state),
        seconds=state.seconds,
        hyperparameters=copy.deepcopy(dict(state.settings.hyperparameters)),
    )


def _reason(state: State) -> str | None:
    match state.status:
        case "completed":
            return f"it reached max_length ({state.settings.searcher.max_length})"
        case "stopped":
            return "it asked to stop" if state.stop_requested else "its scheduler stopped it"
        case "invalid_hp":
            return "it refused its hyperparameters"
        case "out_of_memory":
            return "it ran out of memory"
        case "failed":
            return "the restart policy gave up"
    return None


def _epochs(state: State) -> float | None:
    try:
        calendar = epochs(state.settings, state.shape.loader_length if state.shape else 0)
    except ConfigError:
        return None
    whole = calendar.containing(state.steps_completed)
    start, end = calendar.start(whole), calendar.start(whole + 1)
    return whole + (state.steps_completed - start) / (end - start)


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
