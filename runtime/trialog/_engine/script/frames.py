"""Reads and writes the variables of functions that are running or suspended."""

import ctypes
import gc
import inspect
import sys
from collections.abc import Callable, Mapping, Sequence
from types import CellType, FrameType
from typing import Any


def own_frames(
    innermost: FrameType | None, is_own: Callable[[str], object], others: Sequence[FrameType]
) -> list[FrameType]:
    """The user's frames on a stack, with the innermost and `others`, outermost first."""
    frames, frame = [], innermost
    while frame:
        if frame is innermost or frame in others or is_own(frame.f_code.co_filename):
            frames.append(frame)
        frame = frame.f_back
    return frames[::-1]


def by_name(frames: Sequence[FrameType]) -> dict[str, FrameType]:
    """The frames of functions, by the function's name. A module's variables are its globals."""
    named: dict[str, FrameType] = {}
    for frame in frames:
        if frame.f_code.co_flags & inspect.CO_OPTIMIZED:
            name = frame.f_code.co_name
            while name in named:
                name += "_"
            named[name] = frame
    return named


def read(frame: FrameType) -> dict[str, Any]:
    """A copy of a function's variables."""
    view = frame.f_locals
    variables = dict(view)
    if sys.version_info < (3, 13) and sys.getrefcount(view) == 3 and not sys.gettrace():
        view.clear()  # The frame keeps this dict, which would keep old batches in memory.
    return variables


def write(frame: FrameType, variables: Mapping[str, Any]) -> None:
    """Set some of a function's variables."""
    code, view = frame.f_code, frame.f_locals
    for name in variables.keys() & {*code.co_varnames, *code.co_cellvars, *code.co_freevars}:
        view[name] = variables[name]
    if sys.version_info < (3, 13):  # Until then, `f_locals` was only a copy.
        ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), ctypes.c_int(0))
        del view
        read(frame)


def variable_in(cell: CellType, frame: FrameType) -> str | None:
    """The name of the frame's variable that lives in this cell, if one does."""
    if not frame.f_code.co_cellvars:
        return None
    try:
        value = cell.cell_contents
    except ValueError:
        value = _UNBOUND
    cell.cell_contents = marker = object()
    try:
        return next((name for name, each in read(frame).items() if each is marker), None)
    finally:
        _fill(cell, value)


def cell_of(frame: FrameType, name: str) -> CellType:
    """The cell of a variable that closures share. Python has no direct way to get it."""
    if name not in frame.f_code.co_cellvars:
        raise LookupError(f"{frame.f_code.co_name} no longer shares {name} with a closure")
    value, marker = read(frame).get(name, _UNBOUND), object()
    write(frame, {name: marker})
    cell = next(each for each in gc.get_referrers(marker) if type(each) is CellType)
    _fill(cell, value)
    return cell


_UNBOUND = object()


def _fill(cell: CellType, value: object) -> None:
    if value is _UNBOUND:
        del cell.cell_contents
    else:
        cell.cell_contents = value
