"""What becomes of a variable that a checkpoint cannot hold."""

from typing import NoReturn

from trialog._engine.script.iterating.passes import Loading
from trialog._engine.state.found import pickling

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
