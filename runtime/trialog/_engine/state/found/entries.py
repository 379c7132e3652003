"""The unit that is saved or lost as a whole: one attribute, or all changes to one container."""

import itertools
import os
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from attrs import define

from trialog._engine.state.found import autograd, classifying, kinds, memory
from trialog._engine.state.found.graph import Change, Graph, Node
from trialog._engine.state.found.kinds import ABSENT, HISTORY, ITEMS, LAYOUT, ORDER, VALUES
from trialog._engine.state.found.names import name_of
from trialog._engine.state.found.references import Copy, OwnPid

EntryKey = tuple[Node, Any]
"""A node, and the name of an attribute or None for a container."""


@define(eq=False)
class Entry:
    """New values for some fields of a node. A field that is gone has the value `ABSENT`."""

    node: Node
    values: kinds.Fields

    @property
    def key(self) -> EntryKey:
        return entry_key(self.node, next(iter(self.values)))

    @property
    def name(self) -> str:
        return name_of(self.node, kinds.STATE if self.key[1] is None else self.key[1])

    @property
    def is_early(self) -> bool:
        """Whether it changes the structure of something wrapped, and so is restored before that."""
        node, parent = self.node, self.node.parent
        return self.key[1] in node.early or bool(parent and _is_in(node.key, parent.early))

    def payload(self, graph: Graph) -> tuple[Any, ...]:
        """What is pickled. `read_payload` is the inverse."""
        node, key = self.key
        values = {k: each for k, each in self.values.items() if each is not ABSENT}
        gone = [k for k, each in self.values.items() if each is ABSENT]
        return graph.path(node), node.kind.name, key in node.built, values, gone

    def write(self, tripwire: autograd.Tripwire) -> None:
        """Put the saved values into the node's object."""
        node, obj = self.node, self.node.obj
        for key, value in self.values.items():
            if not isinstance(node.kind, kinds.Array) or key not in (VALUES, HISTORY):
                is_items = isinstance(node.kind, kinds.Sequence)
                node.kind.write(obj, key, _joined(node, *value) if is_items else value)
            elif key == VALUES:
                _write_elements(obj, *value)
                node.was_changed = True
            elif value is None:
                obj.detach_()
            else:
                tripwire.attach(obj, value)


def entry_key(node: Node, key: Any) -> EntryKey:
    return node, None if node.kind.is_container else key


def entries_of(changes: Iterable[Change], graph: Graph) -> Iterator[Entry]:
    for node, keys, now in changes:
        values = {key: _saved_value(node, key, now, graph) for key in keys}
        if node.kind.is_container:
            yield Entry(node, values)
        else:
            yield from (Entry(node, {key: value}) for key, value in values.items())


def read_payload(payload: tuple[Any, ...], graph: Graph) -> Entry:
    """The entry for this worker's objects. Raises `LookupError` if they have no such place."""
    path, kind, was_built, values, gone = payload
    try:
        node = graph.find(path)
    except (TypeError, ImportError):
        raise LookupError from None
    entry = Entry(node, values | dict.fromkeys(gone, ABSENT))
    if node.is_watched and (
        node.kind.name != kind or (was_built and entry.key[1] not in node.built)
    ):
        raise LookupError
    return entry


def _is_in(key: Any, keys: Any) -> bool:
    return type(key) is str and key in keys


def _saved_value(node: Node, key: Any, now: kinds.Fields, graph: Graph) -> Any:
    obj, kind = node.obj, node.kind
    if isinstance(kind, kinds.Sequence):
        return _split(node, now[ITEMS], graph)
    if isinstance(kind, kinds.Mapping):
        return list(now) if key is ORDER else now.get(key, ABSENT)
    if isinstance(kind, kinds.Array):
        if key == VALUES and isinstance(obj, np.ndarray):
            return Copy(torch.from_numpy(memory.flat_bytes(obj))), obj.dtype, obj.shape
        if key == VALUES:
            tensor = memory.plain(obj).resolve_conj().resolve_neg()
            return Copy(tensor), obj.dtype, obj.shape
        if key == LAYOUT:
            return memory.plain(obj)
        if key == HISTORY:
            return None if now[key] is None else autograd.history_of(obj)
    return OwnPid() if _guards_generator(key, now, graph) else now.get(key, ABSENT)


def _guards_generator(key: Any, now: kinds.Fields, graph: Graph) -> bool:
    """Whether a field says which process made the generator beside it, as a collator's may.

    The restored generator would be thrown away if that still named the old process.
    """
    if not (type(key) is str and key.endswith("pid") and kinds.same(now.get(key), os.getpid())):
        return False
    return any(graph.classifier.of(each) in classifying.RANDOM for each in now.values())


def _split(node: Node, items: kinds.Items, graph: Graph) -> tuple[list[Any], Any]:
    """The new items, and for each place the index of the built item there, or -1 for a new one.

    So a fork's new values stay where the trial left them alone, and a data set's samples are not
    saved when it is shuffled.
    """
    built, by_class = node.built[ITEMS], graph.classifier
    if not built or isinstance(node.kind, kinds.Set):
        return list(items), None
    moved = {}
    if node.is_shallow:
        moved = {id(each): i for i, each in enumerate(built) if by_class[type(each)]}
    kept = [
        i if kinds.same(old, new) and id(new) not in graph.by_id else moved.get(id(new), -1)
        for i, (new, old) in enumerate(zip(items, itertools.chain(built, _ABSENTS), strict=False))
    ]
    return [new for new, i in zip(items, kept, strict=True) if i < 0], np.array(kept, np.int64)


_ABSENTS = itertools.repeat(ABSENT)


def _joined(node: Node, new: list[Any], kept: Any) -> list[Any]:
    if kept is None:
        return new
    built, rest = node.built[ITEMS], iter(new)
    if kept.max(initial=-1) >= len(built):
        raise ValueError("it is now built with fewer items")
    return [next(rest) if i < 0 else built[i] for i in kept.tolist()]


def _write_elements(target: memory.Values, saved: torch.Tensor, dtype: Any, shape: Any) -> None:
    if (target.dtype, target.shape) != (dtype, shape) or isinstance(dtype, np.dtype) != isinstance(
        target, np.ndarray
    ):
        raise ValueError("it is now built with another shape or dtype")
    is_array = isinstance(target, np.ndarray)
    memory.copy_into(target, np.ndarray(shape, dtype, saved.numpy()) if is_array else saved)
