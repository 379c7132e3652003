"""The order in which found state is restored around a trial's own ways of restoring.

First comes the structure of what was wrapped, so that its `state_dict`s fit. Then those are loaded,
then the author's, and `on_training_start` runs. All of these expect the objects as built, so the
rest comes last. It leaves alone whatever a `load_state_dict` has set.
"""

from collections.abc import Callable, Iterable
from typing import Any

from trialog._engine.state.found import kinds
from trialog._engine.state.found.entries import Entry, EntryKey, entry_key
from trialog._engine.state.found.graph import Change, Node
from trialog._engine.state.found.restoring import Loaded, Restoration
from trialog._engine.state.found.tracker import Tracker

Keys = dict[Node, list[Any]]

_TENSOR_ORDER = {"__class__": 0, kinds.LAYOUT: 1, kinds.VALUES: 2, kinds.HISTORY: 3}


class Resume:
    """One restore of found state. Call its methods in the order in which they stand."""

    def __init__(self, tracker: Tracker, stored: dict[str, Any], is_forked: bool) -> None:
        """`is_forked` says that the config or the code differs from the checkpoint's."""
        self._tracker, self._is_forked = tracker, is_forked
        self._saved = self._restoration(stored)
        self._changes: list[Change] = []
        self._loaded: Keys = {}

    def restore_structure(self) -> None:
        self._saved.load(only_early=True)
        for each in _in_order(self._saved):
            if each.heading.is_early:
                self._saved.write(each)

    def note_loaded(self, *, by_author: bool) -> None:
        """See what the `load_state_dict`s have set. Only an author's can have set elements."""
        self._saved.load()
        self._changes = self._tracker.changes(elements=False)
        if self._saved.mend(self._changes) or by_author:
            self._changes = self._tracker.changes(elements=by_author)
        self._loaded = _keys([each for each in self._changes if not each.node.is_late])

    def data_set_entries(self) -> list[str]:
        """The paths of the saved changes to data sets."""
        return [
            each.heading.name for (node, _), each in self._saved.loaded.items() if node.in_dataset
        ]

    def reopen_data(
        self, as_opened: dict[str, Any], reopen: Callable[[], None], leaving: Iterable[object]
    ) -> None:
        """Call `reopen` with the loader as it was when its pass began.

        Loader processes keep that state for the whole pass, and a stream is read again from it.
        """
        then = self._restoration(as_opened)
        then.load()
        if not then.loaded and not any(node.feeds for node, _ in self._saved.loaded):
            return
        for each in _in_order(then):
            if self._unless_loaded(each):
                then.write(each)
        before = {node: node.kind.read(node.obj) for node in self._tracker.feeding}
        reopen()
        for node, fields in before.items():
            if keys := node.kind.changed(fields, node.kind.read(node.obj)):
                self._loaded.setdefault(node, []).extend(keys)
        left = set(map(id, leaving))
        for each in then.loaded.values():
            node = each.entry.node
            if self._unless_loaded(each) and not any(id(it.obj) in left for it in node.ancestors()):
                _undo(each.entry)

    def finish(self, *, has_start_hooks: bool) -> None:
        """Write all that is left, and note what this worker's start has set by itself."""
        tracker = self._tracker
        changes = tracker.after_start_hooks(self._loaded) if has_start_hooks else self._changes
        started = _entry_keys(changes) - _entry_keys(self._changes)
        own = _entry_keys(changes)
        for each in _in_order(self._saved):
            key = each.entry.key
            if each.heading.as_started and key in started and self._stands(each):
                continue
            if each.heading.is_early:
                if has_start_hooks and each.entry.node.kind.is_container:
                    self._saved.write(each)
            elif self._unless_loaded(each):
                _drop_other_hooks(each.entry)
                self._saved.write(each)
            else:
                continue
            if each.heading.as_started:
                started.add(key)
            else:
                started.discard(key)
                own.discard(key)
        nodes = sorted({node for node, _ in own | started}, key=lambda node: node.index)
        tracker.note_remade(tracker.changes(elements=bool(started), nodes=nodes), own, started)

    def _restoration(self, stored: dict[str, Any]) -> Restoration:
        tracker = self._tracker
        return Restoration(stored, tracker.graph, tracker.tripwire, tracker.is_excluded)

    def _unless_loaded(self, saved: Loaded) -> bool:
        """Take the fields that were loaded out of an entry, and say whether any is left."""
        entry = saved.entry
        if loaded := self._loaded.get(entry.node):
            # A hook that the author has registered again has another key than the saved one.
            keys = set(entry.values if _holds_hooks(entry.node) else loaded)
            if not (values := {k: each for k, each in entry.values.items() if k not in keys}):
                return False
            entry.values = values
        return True

    def _stands(self, saved: Loaded) -> bool:
        """Whether to keep what `on_training_start` has set here, in place of its first value.

        A plain value such as a time belongs to its worker, and a fork's value is meant to differ.
        """
        entry, tracker = saved.entry, self._tracker
        if self._is_forked or not any(map(tracker.graph.classifier.of, entry.values.values())):
            return True
        digest = tracker.digest(tracker.entry_at(entry.key))
        return saved.is_alone and digest == saved.heading.as_started


def _in_order(restoration: Restoration) -> list[Loaded]:
    def place(saved: Loaded) -> tuple[int, int]:
        node, key = saved.entry.key
        return node.index, _TENSOR_ORDER.get(key, len(_TENSOR_ORDER))

    return sorted(restoration.loaded.values(), key=place)


def _keys(changes: list[Change]) -> Keys:
    return {node: list(keys) for node, keys, _ in changes}


def _entry_keys(changes: list[Change]) -> set[EntryKey]:
    return {entry_key(node, key) for node, keys, _ in changes for key in keys}


def _holds_hooks(node: Node) -> bool:
    return type(node.key) is str and "_hooks" in node.key and isinstance(node.kind, kinds.Mapping)


def _drop_other_hooks(entry: Entry) -> None:
    """Remove hooks that `on_training_start` has registered, since the entry has them all."""
    node = entry.node
    for key in list(node.obj) if _holds_hooks(node) else ():
        if key not in node.built and key not in entry.values:
            node.kind.write(node.obj, key, kinds.ABSENT)


def _undo(entry: Entry) -> None:
    """Put an entry's fields back as they were built. Changed elements are saved in any case."""
    node = entry.node
    for key in entry.values if not isinstance(node.kind, kinds.Array) else ():
        is_order = isinstance(node.kind, kinds.Mapping) and key == kinds.ORDER
        node.kind.write(
            node.obj, key, list(node.built) if is_order else node.built.get(key, kinds.ABSENT)
        )
