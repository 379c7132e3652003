"""What becomes of a variable that a checkpoint cannot hold."""

import sys
from collections.abc import Iterator
from types import BuiltinMethodType, MethodType
from typing import Any, NoReturn

import numpy as np

from trialog._engine.script.iterating.passes import Loading
from trialog._engine.state.found import classifying, libraries, pickling
from trialog._engine.state.found.classifying import Classifier

_OPERATORS = """bool call contains enter eq float format getitem iter len next repr setitem str
    add radd sub rsub mul rmul truediv lt gt le ge index"""


class Lost:
    """Takes the place of an unsaved value. If the script uses it, the checkpoint is of no use.

    Most such values are never used again, as with a figure from an earlier epoch.
    """

    def __init__(self, name: str) -> None:
        vars(self)["name of the lost value"] = name

    def __getattr__(self, _: str) -> NoReturn:
        _used(self)

    def __setattr__(self, *_: object) -> NoReturn:
        _used(self)

    __hash__ = object.__hash__


def _used(lost: Lost, *_: object, **__: object) -> NoReturn:
    name = vars(lost)["name of the lost value"]
    Loading.current.host.reject_checkpoint(f"it does not hold {name}, which the script still uses")


def _lost(name: str) -> Lost:
    return Lost(name)


def install() -> None:
    for name in _OPERATORS.split():
        setattr(Lost, f"__{name}__", _used)
    pickling.register(Lost, lambda it, _: (_lost, tuple(vars(it).values())), {"lost": _lost})


def is_handle(value: Any, classifier: Classifier, depth: int = 3) -> bool:
    """Whether a value is only a way to the outside world, so that a new one serves as well."""
    kind = type(value)
    if classifier.of(value) is classifying.HANDLE:
        return True
    if libraries.is_ours(kind):
        return kind.__module__.startswith("trialog.pytorch.")
    if kind in (MethodType, BuiltinMethodType):
        return is_handle(value.__self__, classifier, depth)
    if kind in (list, tuple, dict, np.ndarray):
        items = value.values() if kind is dict else value.flat if kind is np.ndarray else value
        held = (each for each in items if classifier.of(each))
        return bool(depth) and all(is_handle(each, classifier, depth - 1) for each in held)
    package = kind.__module__.partition(".")[0]
    is_stock = package in sys.stdlib_module_names - {"builtins", "collections", "types", "argparse"}
    return is_stock and package != "functools" and not issubclass(kind, Iterator)
