"""Loads a trial class that was pickled from a main script, by this release or an earlier one.

A pickle names the private modules in which trialog's classes lay when it was made.
"""

import contextlib
import importlib
import io
import pickle
from typing import Any

_HOMES = ("trialog.pytorch", "trialog", "trialog.testing", "trialog._core.config.settings")


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module.startswith("cloudpickle") and name == "subimport":
            return _import_unless_moved
        for home in (module, *_HOMES) if module.startswith("trialog.") else ():
            with contextlib.suppress(ImportError, AttributeError):
                return super().find_class(home, name)
        return super().find_class(module, name)


def load_class(pickled: bytes) -> object:
    """Unpickle the class. What has moved within trialog is found by its public name."""
    return _Unpickler(io.BytesIO(pickled)).load()


def _import_unless_moved(name: str) -> object:
    """cloudpickle lists `pytorch._data` for any method that uses `pytorch` and a `self._data`."""
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError:
        if name.startswith("trialog."):
            return None
        raise
