"""Reads a trial's log from its start, and gives it to one tracker's backend."""

import contextlib
import tempfile
import time
from collections.abc import Callable, Iterable
from pathlib import Path

from trialog._core.config.parsing import unparse
from trialog._core.state import State, Status
from trialog._errors import TrialLocked
from trialog._inspect.following import Tail
from trialog._inspect.history import trial_folder
from trialog._inspect.scalars import ScalarRows
from trialog._store.disk import Lock, writing
from trialog._store.folder import Folder
from trialog._store.urls import Url
from trialog._tracking.backend import Backend, Description, Run
from trialog._tracking.job import Extent, Job

_LOCK_TRIES, _LOCK_SECONDS = 50, 0.1


def send(job: Job, extents: Iterable[Extent], progressed: Callable[[], None]) -> None:
    """Send the log up to each extent in turn, and finish after the last."""
    folder = trial_folder(job.path)
    trial_id = folder.read_state().revision.trial_id
    lock = _wait_for_lock(folder, job.tracker, trial_id)
    run = Run(trial_id, folder.path.name, Path(job.local) if job.local else None)
    backend = _open_backend(job.tracker, run)
    tail, rows = Tail(folder), ScalarRows(("validation", "training"), folder.log)
    seen = 0
    for extent in extents:
        for event, before, after in tail.read() if seen < extent.events else ():
            for row in rows.of(event):
                backend.add(row)
            if not before or before.settings is not after.settings or before.status != after.status:
                backend.describe(_description(after, after.status, event.time))
            progressed()
            if (seen := event.seq + 1) >= extent.events:
                break
        backend.flush()
    if tail.state and tail.state.status == "running" and _is_interrupted(folder):
        backend.describe(_description(tail.state, "interrupted", tail.state.worked_at))
        backend.flush()
    backend.finish()
    lock.release()


def _is_interrupted(folder: Folder) -> bool:
    return folder.read_state().status == "interrupted"


def _description(state: State, status: Status, time: float) -> Description:
    return Description(unparse(state.settings), status, state.steps_completed, time)


def _open_backend(tracker: str, run: Run) -> Backend:
    if tracker == "mlflow":
        from trialog._tracking.backends.mlflow import MlflowBackend

        return MlflowBackend(run)
    if tracker == "wandb":
        from trialog._tracking.backends.wandb import WandbBackend

        return WandbBackend(run)
    from trialog._tracking.backends.tensorboard import TensorBoardBackend

    return TensorBoardBackend(run)


def _wait_for_lock(folder: Folder, tracker: str, trial_id: str) -> Lock:
    """Two senders at once would each send the same rows. An earlier one may be about to end."""
    for _ in range(_LOCK_TRIES):
        with contextlib.suppress(TrialLocked):
            return _lock(folder, tracker, trial_id)
        time.sleep(_LOCK_SECONDS)
    raise TrialLocked("Another process is sending this trial there.")


def _lock(folder: Folder, tracker: str, trial_id: str) -> Lock:
    """Lock a file in the trial's folder, or on this machine if that cannot be written."""
    if not isinstance(folder.path, Url):
        with contextlib.suppress(OSError):
            folder.disk.make_folder(logs := folder.worker_log.parent)
            return folder.disk.lock(logs / f".{tracker}.lock", tracker)
    path = Path(tempfile.gettempdir(), f"trialog-{trial_id}-{tracker}.lock")
    with writing(path):
        return folder.disk.lock(path, tracker)
