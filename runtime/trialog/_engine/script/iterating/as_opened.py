"""Keeps a loader's objects as they were when a pass began, so that it can be opened again alike.

Loader processes keep that state for the whole pass, and a stream is read again from it.
"""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from trialog._engine.script.host import Unusable
from trialog._engine.state.found import classifying, generators, kinds, memory
from trialog._engine.state.found.graph import Graph

_MOST_BYTES = 16 << 20

Changes = list[tuple[Any, kinds.Fields, list[Any]]]
"""For each object that has changed: the object, the earlier fields that it had, and their keys."""


class AsOpened:
    """The fields of all that a loader can reach. With `is_deep`, also its long lists and arrays."""

    def __init__(self, parts: Iterable[object], graph: Graph, *, is_deep: bool) -> None:
        self._then: list[tuple[Any, kinds.Kind, kinds.Fields]] = []
        self._globals: list[tuple[Any, kinds.Fields]] = []
        self._elements: list[tuple[Any, Any]] = []
        for obj, kind in generators.reachable(parts, graph):
            node = graph.by_id.get(id(obj))
            if kind is classifying.FUNCTION:
                names = obj.__globals__.keys() & obj.__code__.co_names
                self._globals.append((obj.__globals__, {it: obj.__globals__[it] for it in names}))
            elif isinstance(kind, kinds.Array):
                is_dense = kind is classifying.ARRAY or memory.is_dense(obj)
                if is_deep and is_dense and obj.nbytes <= _MOST_BYTES:
                    self._elements.append((obj, _copy(obj)))
            elif (
                kind is classifying.NAMESPACE
                or not kind.can_change
                or (node and not node.is_watched)
            ):
                continue
            elif is_deep or not generators.is_long(obj, kind):
                self._then.append((obj, kind, kind.read(obj)))

    def changes(self) -> Changes:
        """What it takes to put the objects back."""
        found = [(it, then, kind.changed(then, kind.read(it))) for it, kind, then in self._then]
        for scope, then in self._globals:
            now = {name: scope[name] for name in then if name in scope}
            found.append((scope, then, kinds.differing(then, now)))
        for obj, then in self._elements:
            if memory.fits(obj, then) and memory.content_hash(obj) != memory.content_hash(then):
                found.append((obj, {kinds.VALUES: then}, [kinds.VALUES]))
        return [(obj, _needed(then, keys), keys) for obj, then, keys in found if keys]


def _needed(then: kinds.Fields, keys: list[Any]) -> kinds.Fields:
    """The fields that putting back `keys` takes, in a form that can be pickled."""
    fields = then if kinds.ORDER in keys else {key: then[key] for key in keys if key in then}
    return {key: tuple(it) if type(it) is kinds.Items else it for key, it in fields.items()}


@contextlib.contextmanager
def put_back(changes: Changes, graph: Graph, *, must_agree: bool) -> Iterator[None]:
    """Undo the changes during a block. Afterwards each returns, unless the block has set it.

    With `must_agree`, a random generator that the block draws from must end up as it is now.
    """
    undone = []
    for obj, then, keys in changes:
        kind = graph.classifier.of(obj)
        assert kind, "only objects with a kind are kept"
        now = _read(obj, kind)
        _write(obj, kind, then, keys)
        undone.append((obj, kind, now, _read(obj, kind), keys))
    yield
    for obj, kind, now, then, keys in undone:
        after = _read(obj, kind)
        if isinstance(kind, kinds.Array):
            _write(obj, kind, now, keys)
            continue
        touched = kind.changed(then, after)
        if must_agree and kind is classifying.GENERATOR and touched and kind.changed(now, after):
            raise Unusable("a stream shares a random generator with the code that trains")
        _write(obj, kind, now, [key for key in keys if key not in touched])


def _copy(values: Any) -> Any:
    return values.detach().clone() if isinstance(values, torch.Tensor) else values.copy()


def _read(obj: Any, kind: kinds.Kind) -> kinds.Fields:
    return {kinds.VALUES: _copy(obj)} if isinstance(kind, kinds.Array) else kind.read(obj)


def _write(obj: Any, kind: kinds.Kind, fields: kinds.Fields, keys: list[Any]) -> None:
    if isinstance(kind, kinds.Array):
        return memory.copy_into(obj, fields[kinds.VALUES])
    for key in keys:
        kinds.put_back(kind, obj, key, fields)
    return None
