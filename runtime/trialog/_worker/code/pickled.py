"""Loads a trial class that was pickled from a main script, by this release or an earlier one.

A pickle names trialog's classes by their private modules, which may have moved since.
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
    """Unpickle the class. A class that has moved within trialog is found by its public name."""
    return _Unpickler(io.BytesIO(pickled)).load()


def _import_unless_moved(name: str) -> object:
    """Import a submodule that the pickle lists, unless it is one of trialog's that has moved.

    cloudpickle lists submodules that the class does not need: for example `pytorch._data`, for any
    method that uses both `pytorch` and a `self._data`.
    """
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError:
        if name.startswith("trialog."):
            return None
        raise
