"""Run a PyTorch trial that survives any kill, and ends with the same bits as an undisturbed run.

`batches`, `epochs`, `log` and `log_validation` make a plain script a trial, and `trialog.pytorch`
has the classes for writing one as a class. `run` trains one trial, `open_runtime` lets a scheduler
drive many, and `read` inspects a trial's folder.
"""

import importlib
from typing import TYPE_CHECKING

from trialog import _left_out
from trialog._errors import (
    ConfigError,
    InvalidHP,
    LogCorrupted,
    Preempted,
    StorageError,
    StreamDiverged,
    TrialFailed,
    TrialLocked,
    TrialogError,
)

if TYPE_CHECKING:
    from trialog import aio, events, metrics, pytorch, sync, testing, tune, workload  # noqa: F401
    from trialog._blocking import load_weights, replay, run
    from trialog._coordinator.slots import SlotsState
    from trialog._core.progress import Progress
    from trialog._inspect.history import History, read
    from trialog._marks import batches, epochs, get_context, log, log_validation
    from trialog._store.config import Config
    from trialog._store.printed import OutputLine
    from trialog._store.views import (
        Outcome,
        SavedCheckpoint,
        StepResult,
        TrialState,
        ValidationResult,
    )
    from trialog._trio import Runtime, Trial, open_runtime
    from trialog.events import Event, Failure

    TrialContext = pytorch.PyTorchTrialContext

__all__ = [
    "Config",
    "ConfigError",
    "Event",
    "Failure",
    "History",
    "InvalidHP",
    "LogCorrupted",
    "Outcome",
    "OutputLine",
    "Preempted",
    "Progress",
    "Runtime",
    "SavedCheckpoint",
    "SlotsState",
    "StepResult",
    "StorageError",
    "StreamDiverged",
    "Trial",
    "TrialFailed",
    "TrialLocked",
    "TrialState",
    "TrialogError",
    "ValidationResult",
    "batches",
    "epochs",
    "get_context",
    "load_weights",
    "log",
    "log_validation",
    "open_runtime",
    "read",
    "replay",
    "run",
]

# These are imported on first use, since a worker needs no trio, and a host needs no torch.
_NAMES_BY_MODULE = {
    "_blocking": ("load_weights", "replay", "run"),
    "_coordinator.slots": ("SlotsState",),
    "_core.progress": ("Progress",),
    "_store.printed": ("OutputLine",),
    "_inspect.history": ("History", "read"),
    "_marks": ("batches", "epochs", "get_context", "log", "log_validation"),
    "_store.config": ("Config",),
    "_store.views": ("Outcome", "SavedCheckpoint", "StepResult", "TrialState", "ValidationResult"),
    "_trio": ("Runtime", "Trial", "open_runtime"),
    "events": ("Event", "Failure"),
}
_SUBMODULES = ("aio", "events", "metrics", "pytorch", "sync", "testing", "workload")

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        # `dir` leaves out `tune`, which needs an extra, and the names that are only for porting.
        if name in (*_SUBMODULES, "tensorboard", "tune"):
            return importlib.import_module(f"trialog.{name}")
        if name == "TrialContext":
            return importlib.import_module("trialog.pytorch").PyTorchTrialContext
        for module, names in _NAMES_BY_MODULE.items():
            if name in names:
                # The name is kept, since a script looks up `trialog.log` in every batch.
                globals()[name] = getattr(importlib.import_module(f"trialog.{module}"), name)
                return globals()[name]
        raise _left_out.not_in_module(__name__, name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__, *_SUBMODULES})
