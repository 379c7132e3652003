"""Writes saved changes into the objects that this worker has built."""

import functools
import logging
import pickle
from collections.abc import Callable, Iterator
from typing import Any

from attrs import define

from trialog._engine.state.found import autograd, kinds, memory, pickling
from trialog._engine.state.found.entries import Entry, EntryKey, entry_key, read_payload
from trialog._engine.state.found.graph import Change, Graph, Node
from trialog._engine.state.found.pouring import pour
from trialog._engine.state.found.saving import Heading

_TENSOR_ORDER = {"__class__": 0, kinds.LAYOUT: 1, kinds.VALUES: 2, kinds.HISTORY: 3}

_log = logging.getLogger("trialog")


@define(eq=False)
class Loaded:
    """A saved entry, with its values unpickled."""

    entry: Entry
    heading: Heading
    is_alone: bool
    """It shares no new object with another entry."""
    goes_with_early: bool
    """It shares one with the structure of something wrapped, so no other object can stand in."""


class Restoration:
    """The entries of one stored capture, which are unpickled and written in stages."""

    def __init__(
        self,
        stored: dict[str, Any],
        graph: Graph,
        tripwire: autograd.Tripwire,
        is_excluded: Callable[[Node, Any], bool],
        on_loss: Callable[[Heading, str], None] | None = None,
    ) -> None:
        """`on_loss` is told of each entry that cannot be restored. By default it gives a notice."""
        self._on_loss = on_loss or give_notice
        self._graph, self._tripwire, self._is_excluded = graph, tripwire, is_excluded
        # A tensor that torch has read from a file could never be resized.
        self._tensors = [
            each.clone()
            if memory.is_dense(each) and not each.untyped_storage().resizable()
            else each
            for each in stored["tensors"]
        ]
        self._records = [
            ([Heading(*each) for each in headings], data, numbers)
            for headings, data, numbers in pickle.loads(stored["records"])
        ]
        self.loaded: dict[EntryKey, Loaded] = {}

    def load(self, *, only_early: bool = False) -> None:
        """Unpickle the entries. One that does not fit this worker's objects gets a notice."""
        records, self._records = self._records, []
        for record in records:
            if only_early and not any(each.is_early for each in record[0]):
                self._records.append(record)
            else:
                self.loaded |= {each.entry.key: each for each in self._unpickle(*record)}

    def write(self, saved: Loaded) -> None:
        try:
            saved.entry.write(self._tripwire)
        except (ValueError, RuntimeError, TypeError, AttributeError) as error:
            self._on_loss(saved.heading, str(error))

    def in_order(self) -> list[Loaded]:
        """The loaded entries, in the order in which they must be written."""

        def place(saved: Loaded) -> tuple[int, int]:
            node, key = saved.entry.key
            return node.index, _TENSOR_ORDER.get(key, len(_TENSOR_ORDER))

        return sorted(self.loaded.values(), key=place)

    def mend(self, changes: list[Change]) -> bool:
        """Where a `load_state_dict` has replaced an object that others hold, put that one back.

        Returns whether there was any.
        """
        by_id, views = self._graph.by_id, functools.cache(lambda: _sharing_memory(self._graph))
        has_mended = False

        def keeps(obj: Any) -> bool:
            node = by_id.get(id(obj))
            return bool(node and node.is_watched and (node.is_shared or node in views()))

        def has_moved(holder: Any, key: Any) -> bool:
            saved = (node := by_id.get(id(holder))) and self.loaded.get(entry_key(node, key))
            return bool(saved and (key in saved.entry.values or kinds.ITEMS in saved.entry.values))

        for node, keys, now in changes:
            for key in keys if not isinstance(node.kind, kinds.Sequence | kinds.Array) else ():
                saved = self.loaded.get(entry_key(node, key))
                if key not in now:
                    continue
                if not (saved and key in saved.entry.values):
                    value = pour(node.built.get(key), now[key], keeps, has_moved)
                elif saved.is_alone or saved.heading.is_early:
                    continue
                elif saved.goes_with_early:
                    value = saved.entry.values[key]
                else:  # Another entry holds the saved object, which appeared after the build.
                    value = pour(saved.entry.values[key], now[key], lambda it: id(it) not in by_id)
                if value is not now[key]:
                    node.kind.write(node.obj, key, value)
                    has_mended = True
        return has_mended

    def _unpickle(
        self, headings: list[Heading], data: bytes, numbers: list[int]
    ) -> Iterator[Loaded]:
        tensors = [self._tensors[each] for each in numbers]
        try:
            payloads = pickling.load(data, tensors, self._graph, self._tripwire)
        except Exception as error:
            for heading in headings:
                self._on_loss(heading, str(error))
            return
        for heading, payload in zip(headings, payloads, strict=True):
            try:
                entry = read_payload(payload, self._graph)
            except LookupError:
                self._on_loss(heading, "the trial no longer builds it")
                continue
            node, values = entry.node, entry.values
            entry.values = {k: each for k, each in values.items() if not self._is_excluded(node, k)}
            if entry.values and node.is_watched:
                yield Loaded(
                    entry, heading, len(headings) == 1, any(it.is_early for it in headings)
                )


def _sharing_memory(graph: Graph) -> set[Node]:
    """The watched tensors and arrays whose memory another one uses too."""
    by_start: dict[int, list[Node]] = {}
    for node in graph.nodes:
        has_memory = isinstance(node.kind, kinds.Array) and node.content is not None
        if has_memory and (not isinstance(node.kind, kinds.Tensor) or memory.is_dense(node.obj)):
            by_start.setdefault(memory.span_of(node.obj).start, []).append(node)
    return {node for nodes in by_start.values() if len(nodes) > 1 for node in nodes}


def give_notice(heading: Heading, why: str) -> None:
    _log.warning(
        f"The checkpoint's {heading.name} is not restored: {why:.200}. "
        "If the trial still needs it, put the code that builds it back as it was."
    )
