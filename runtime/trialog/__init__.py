"""Run a PyTorch trial that survives any kill with the same bits."""

import importlib
from typing import TYPE_CHECKING

from trialog._errors import (
    ConfigError,
    InvalidHP,
    LogCorrupted,
    Preempted,
    TrialFailed,
    TrialLocked,
    TrialogError,
)

if TYPE_CHECKING:
    from trialog._coordinator.runtime import Runtime, open_runtime
    from trialog._coordinator.trial import Trial
    from trialog._store.config import Config
    from trialog._store.views import Outcome, TrialState

__all__ = [
    "Config",
    "ConfigError",
    "InvalidHP",
    "LogCorrupted",
    "Outcome",
    "Preempted",
    "Runtime",
    "Trial",
    "TrialFailed",
    "TrialLocked",
    "TrialState",
    "TrialogError",
    "open_runtime",
]

# Imported on first use: a worker needs no trio, and neither a host nor `status` needs torch.
_HOMES = {
    "Config": "_store.config",
    "Outcome": "_store.views",
    "Runtime": "_coordinator.runtime",
    "Trial": "_coordinator.trial",
    "TrialState": "_store.views",
    "open_runtime": "_coordinator.runtime",
}
_SUBMODULES = ("pytorch",)

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name in _SUBMODULES:
            return importlib.import_module(f"trialog.{name}")
        if name in _HOMES:
            return getattr(importlib.import_module(f"trialog.{_HOMES[name]}"), name)
        raise AttributeError(f"module 'trialog' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *_HOMES, *_SUBMODULES})
