"""Carries a script's files, bars and writers across a resume, though no pickle can hold them.

A checkpoint has the path to each. The script has made its own by the time of a restore, and that
one takes the place, with what little state a script can read from it.
"""

import collections
import contextlib
import io
import os
import subprocess
import sys
import threading
from collections.abc import Iterable, Iterator
from concurrent.futures import Executor
from multiprocessing.pool import Pool
from multiprocessing.process import BaseProcess
from typing import Any, NamedTuple

import numpy as np

from trialog._core.config.paths import write_step
from trialog._engine.script.host import Unusable
from trialog._engine.script.marked import Marked
from trialog._engine.script.saving.lost import Lost
from trialog._engine.state.found import classifying, kinds, libraries, names, pickling
from trialog._engine.state.found.entries import Entry
from trialog._engine.state.found.graph import Graph, Node
from trialog._engine.state.found.references import References

_HOLDERS_AMONG_STOCK = {"builtins", "collections", "types", "argparse", "functools"}
_STOCK_OUTLETS = {"_csv", "csv", "logging", "socket", "sqlite3"}
"""Python's other handles may hold a result, as a future, a queue or a hash does."""
_RUNS_APART = threading.Thread, BaseProcess, subprocess.Popen
"""One of these would go on working for the object that made it, and not for a restored copy."""
_UNTOLD = "untold"
"""The state of a text file that is read with `next`, which Python will not give the place of."""

Steps = tuple[Any, ...]


class _Found(NamedTuple):
    handle: Any
    node: Node
    steps: Steps


class Handles:
    """The handles that were built, and those that the latest capture or restore has met."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._built = {it: _state(it.obj) for it in graph.nodes if it.kind is classifying.HANDLE}
        self._found: list[_Found] = []
        self._states: list[tuple[Any, Any]] = []
        self._untold: list[Node] = []
        self.present: list[Any] = []
        """During a restore, what takes the place of each handle that the checkpoint numbers."""

    def forget(self) -> None:
        self._found, self._states, self.present = [], [], []

    def number(self, entries: Iterable[Entry], references: References) -> dict[int, int]:
        """Find the handles that these entries hold, each by its shortest path, and number them."""
        queue = collections.deque(
            _Found(value, entry.node, (step,))
            for entry in entries
            for step, value in self._members(entry.node.obj, entry.node.kind).items()
            if entry.key[1] in (None, step)
        )
        seen = {}
        while queue:
            obj, node, steps = found = queue.popleft()
            built = self._graph.by_id.get(id(obj))
            if id(obj) in seen or (built and references.refers_to(built)):
                continue
            seen[id(obj)] = obj
            if issubclass(type(obj), _RUNS_APART) and (len(steps) > 1 or node.kind.is_container):
                continue
            if self._is_handle(obj) and not _can_pickle(obj, references):
                self._found.append(found)
            else:
                queue += (_Found(it, node, (*steps, k)) for k, it in self._members(obj).items())
        return {id(each.handle): number for number, each in enumerate(self._found)}

    def saved(self) -> dict[str, Any]:
        """What a restore needs. This also flushes files, so that a kill loses no finished work."""
        for each in (*(it.obj for it in self._built), *(it.handle for it in self._found)):
            _flush(each)
        path = self._graph.path
        states = ((node, _state(node.obj), then) for node, then in self._built.items())
        return {
            "built": [(path(it), now) for it, now, then in states if now != then or now == _UNTOLD],
            "new": [
                (path(node), steps, _name(node, steps), _likeness(handle), _state(handle))
                for handle, node, steps in self._found
            ],
        }

    def find(self, saved: dict[str, Any]) -> None:
        """Fill `present`. Call this before a restore changes anything."""
        states = dict(self._built)
        for path, state in saved["built"]:
            if (node := self._node(path)) in states:
                states[node] = state
        self._untold = [node for node, state in states.items() if state == _UNTOLD]
        self._states, self.present = [(node.obj, it) for node, it in states.items()], []
        members: dict[int, dict[Any, Any]] = {}
        for path, steps, name, likeness, state in saved["new"]:
            node = self._node(path)
            obj = node.obj if node else kinds.ABSENT
            for step in steps:
                if id(obj) not in members:
                    members[id(obj)] = self._members(obj)
                obj = members[id(obj)].get(step, kinds.ABSENT)
            # A handle of the build's is an earlier one, which the script had replaced.
            is_earlier = id(obj) in self._graph.by_id and type(obj) is not Marked
            if likeness and state != _UNTOLD and _likeness(obj) == likeness and not is_earlier:
                self._states.append((obj, state))
            else:
                obj = Lost(name)
            self.present.append(obj)

    def set_states(self) -> None:
        """Call this once the variables are restored. Raises `Unusable`."""
        for node in self._untold:
            name, parent = f"the place in the file {names.name_of(node)}", node.parent
            if node.is_shared or not (parent and isinstance(parent.kind, kinds.Namespace)):
                raise Unusable(f"it does not hold {name}")
            if parent.obj.get(node.key) is node.obj:
                parent.kind.write(parent.obj, node.key, Lost(name))
        for handle, state in self._states:
            if state not in (None, _UNTOLD) and _state(handle) is not None:
                _set_state(handle, state)

    def _node(self, path: Any) -> Node | None:
        with contextlib.suppress(LookupError, TypeError, ImportError):
            return self._graph.find(path)
        return None

    def _members(self, obj: Any, kind: kinds.Kind | None = None) -> dict[Any, Any]:
        kind = kind or self._graph.classifier.of(obj)
        if type(obj) is np.ndarray:  # Matplotlib gives its axes in one.
            return dict(enumerate(obj.flat)) if obj.dtype.hasobject else {}
        children = enumerate(kind.children(kind.read(obj)) if kind else ())
        return {key if type(key) in (str, int) else (place,): it for place, (key, it) in children}

    def _is_handle(self, obj: object) -> bool:
        """Whether an object is only a way to the outside world, so a new one serves as well."""
        cls, kind = type(obj), self._graph.classifier.of(obj)
        if kind in (None, classifying.HANDLE):
            return bool(kind)
        if libraries.is_ours(cls):
            return cls is Marked or cls.__module__.startswith("trialog.pytorch.")
        package = str(cls.__module__).partition(".")[0]
        is_stock = package in sys.stdlib_module_names and package not in _HOLDERS_AMONG_STOCK
        return is_stock and not issubclass(cls, Iterator)


def _can_pickle(obj: object, references: References) -> bool:
    with contextlib.suppress(pickling.Unsavable):
        return bool(pickling.dump(obj, references))
    return False


def _name(node: Node, steps: Steps) -> str:
    rest = (write_step(each) for each in steps[1:] if type(each) is not tuple)
    return names.name_of(node, steps[0]) + "".join(rest)


def _likeness(handle: Any) -> object:
    """What another handle must share with this one to take its place, or None if none can."""
    cls = type(handle)
    if issubclass(cls, io.IOBase):
        name = getattr(handle, "name", "")
        path = os.fsdecode(name) if isinstance(name, str | bytes | os.PathLike) else ""
        # An output may lie in a folder that has a time stamp.
        path = path if _is_input(handle) else path.rpartition(os.sep)[2]
        return cls.__qualname__, _is_open(handle), path
    package = str(cls.__module__).partition(".")[0]
    is_outlet = package not in sys.stdlib_module_names - _STOCK_OUTLETS
    return cls.__qualname__ if is_outlet or issubclass(cls, Executor | Pool) else None


def _is_open(stream: Any) -> bool:
    with contextlib.suppress(ValueError):
        return not stream.closed
    return False


def _is_input(stream: Any) -> bool:
    mode = str(getattr(stream, "mode", ""))
    return _is_open(stream) and stream.readable() and not {"a", "w"} & set(mode)


def _is_bar(handle: object) -> bool:
    tqdm = sys.modules.get("tqdm.std")
    return bool(tqdm) and issubclass(type(handle), vars(tqdm)["tqdm"])


def _is_stream(handle: object) -> bool:
    """Whether it is a stream of Hugging Face's `datasets`, which shuffles by its epoch."""
    return type(handle).__module__ == "datasets.iterable_dataset" and hasattr(handle, "set_epoch")


def _state(handle: Any) -> Any:
    """A bar's count, a stream's epoch, the content of a file in memory, or a read file's place."""
    if _is_bar(handle):
        return handle.n
    if _is_stream(handle):
        return int(handle.epoch)
    if not (issubclass(type(handle), io.IOBase) and _is_open(handle)):
        return None
    if isinstance(handle, io.StringIO | io.BytesIO):
        return handle.getvalue(), handle.tell()
    try:
        return handle.tell() if _is_input(handle) and handle.seekable() else None
    except OSError:
        return _UNTOLD


def _set_state(handle: Any, state: Any) -> None:
    if _is_bar(handle):
        handle.n = handle.last_print_n = state
    elif _is_stream(handle):
        handle.set_epoch(state)
    elif type(state) is not tuple:
        handle.seek(state)
    elif _state(handle) != state:
        # This is how pickle fills one, and it leaves the ends of lines as they are.
        kept = handle.__getstate__()
        handle.__setstate__((state[0], *kept[1:-2], state[1], None))


def _flush(handle: Any) -> None:
    cls = type(handle)
    package = str(cls.__module__).partition(".")[0]
    is_writer = cls.__name__ == "SummaryWriter" or (cls.__name__, package) == ("File", "h5py")
    # The script meets such an error itself, if it matters.
    with contextlib.suppress(OSError, ValueError, RuntimeError):
        if (issubclass(cls, io.IOBase) and handle.writable()) or is_writer:
            handle.flush()
