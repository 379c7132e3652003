"""Run a PyTorch trial that survives any kill with the same bits."""

import importlib
from typing import TYPE_CHECKING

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
    from trialog._blocking import load_weights, replay, run
    from trialog._coordinator.runtime import Runtime, open_runtime
    from trialog._coordinator.trial import Trial
    from trialog._inspect.history import History, read
    from trialog._store.config import Config
    from trialog._store.views import Outcome, TrialState

__all__ = [
    "Config",
    "ConfigError",
    "History",
    "InvalidHP",
    "LogCorrupted",
    "Outcome",
    "Preempted",
    "Runtime",
    "StorageError",
    "StreamDiverged",
    "Trial",
    "TrialFailed",
    "TrialLocked",
    "TrialState",
    "TrialogError",
    "load_weights",
    "open_runtime",
    "read",
    "replay",
    "run",
]

# Imported on first use: a worker needs no trio, and neither a host nor `status` needs torch.
_HOMES = {
    "Config": "_store.config",
    "History": "_inspect.history",
    "Outcome": "_store.views",
    "Runtime": "_coordinator.runtime",
    "Trial": "_coordinator.trial",
    "TrialState": "_store.views",
    "load_weights": "_blocking",
    "open_runtime": "_coordinator.runtime",
    "read": "_inspect.history",
    "replay": "_blocking",
    "run": "_blocking",
}
_SUBMODULES = ("aio", "metrics", "pytorch", "sync", "testing", "workload")

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name in (*_SUBMODULES, "tune"):  # `dir` leaves that out, since it needs an extra.
            return importlib.import_module(f"trialog.{name}")
        if name in _HOMES:
            return getattr(importlib.import_module(f"trialog.{_HOMES[name]}"), name)
        raise AttributeError(f"module 'trialog' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *_HOMES, *_SUBMODULES})
