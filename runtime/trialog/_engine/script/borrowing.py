"""What a driver must know of a library whose loops stand for a script's marked ones."""

from collections.abc import Callable, Iterable
from types import FrameType
from typing import Any

from attrs import frozen

from trialog_wire.workloads import Shape


@frozen
class Borrowed:
    """A call of a library's that trains, as its loop begins."""

    frame: FrameType
    """Its variables hold the library's trainer."""
    shape: Shape
    loaders: list[object]
    excluded: list[str]
    """Paths that are added to `state.exclude`."""
    remade: list[tuple[object, str]]
    """Attributes that the library sets again before it reads them, each with its object."""
    batches_in: Callable[[Any], Iterable[Any]]
    """The loader's batches that an item of the inner loop holds."""
