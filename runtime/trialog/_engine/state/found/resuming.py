"""The order in which found state is restored around a trial's own ways of restoring.

First comes the structure of what was wrapped, so that its `state_dict`s fit. Then those are loaded,
then the author's, and `on_training_start` runs. All of these expect the objects as built, so the
rest comes last. It leaves alone whatever a `load_state_dict` has set.
"""

from collections.abc import Callable, Iterable
from pathlib import PurePath
from types import NoneType
from typing import Any

from trialog._engine.state.found import kinds
from trialog._engine.state.found.assignments import Keys
from trialog._engine.state.found.entries import Entry, EntryKey, entry_key
from trialog._engine.state.found.graph import Change, Node
from trialog._engine.state.found.restoring import Loaded, Restoration
from trialog._engine.state.found.tracker import Tracker


class Resume:
    """One restore of found state. Call its methods in the order in which they stand."""

    def __init__(self, tracker: Tracker, stored: dict[str, Any], is_forked: bool) -> None:
        """`is_forked` says that the config or the code differs from the checkpoint's."""
        self._tracker, self._is_forked = tracker, is_forked
        self._saved = self._restoration(stored)
        self._changes: list[Change] = []
        self._loaded: Keys = {}
        self._has_start_hooks = False
        self._started: set[EntryKey] = set()
        self._overwritten: set[EntryKey] = set()

    def restore_structure(self) -> None:
        self._saved.load(only_early=True)
        for each in self._saved.in_order():
            if each.heading.is_early:
                self._saved.write(each)

    def note_loaded(self, assigned: Keys, *, by_author: bool) -> None:
        """See what the `load_state_dict`s have set. Only an author's can have set elements."""
        self._saved.load()
        self._changes = self._tracker.changes(elements=False)
        if self._saved.mend(self._changes) or by_author:
            self._changes = self._tracker.changes(elements=by_author)
        self._loaded = _keys([each for each in self._changes if not each.node.is_late])
        # A flag that was reset so that a hook is registered again must not miss the restored hook.
        has_hooks = any(_holds_hooks(node) for node, _ in self._saved.loaded)
        for node, keys in assigned.items():
            flags = [key for key in keys if has_hooks and type(node.built[key]) in (bool, NoneType)]
            self._loaded.setdefault(node, []).extend(key for key in keys if key not in flags)

    def note_started(self, assigned: Keys) -> None:
        """See what `on_training_start` has set. Call this only if the trial has such a hook."""
        before, self._has_start_hooks = _entry_keys(self._changes), True
        self._changes = self._tracker.after_start_hooks(self._loaded, assigned)
        self._started = _entry_keys(self._changes) - before

    def names(self, wanted: Callable[[Node], bool]) -> list[str]:
        """The paths of the saved changes to some nodes."""
        return [it.heading.name for (node, _), it in self._saved.loaded.items() if wanted(node)]

    def reopen_data(
        self, as_opened: dict[str, Any], reopen: Callable[[], None], leaving: Iterable[object]
    ) -> None:
        """Call `reopen` with all that the loader reads as it was when its pass began.

        Loader processes keep that state for the whole pass, and a stream is read again from it.
        """
        then = self._restoration(as_opened)
        then.load()
        written = [each for each in then.in_order() if self._unless_loaded(each)]
        for each in written:
            then.write(each)
        before = {node: node.kind.read(node.obj) for node in self._tracker.reach.nodes}
        reopen()
        for node, fields in before.items():
            if node.feeds and (keys := node.kind.changed(fields, node.kind.read(node.obj))):
                self._loaded.setdefault(node, []).extend(keys)
        left = set(map(id, leaving))
        for each in written:
            if self._unless_loaded(each) and not each.entry.node.is_within(left):
                _undo(each.entry, self._saved.loaded.get(each.entry.key))
                self._overwritten.add(each.entry.key)

    def finish(self, is_time: Callable[[object], bool]) -> None:
        """Write all that is left, and tell the tracker what each worker's start sets by itself.

        An entry is left alone if a `load_state_dict` has set it, or if it is `_standing`. The
        structure of what is wrapped is written already, but a start hook may have changed it.
        """
        tracker, standing = self._tracker, self._standing(is_time)
        own, started = _entry_keys(self._changes), set(self._started)
        for each in self._saved.in_order():
            key = each.entry.key
            if key in standing:
                continue
            if each.heading.is_early:
                if self._has_start_hooks and each.entry.node.kind.is_container:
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

    def _is_alike(self, saved: Loaded, now: Entry | None) -> bool:
        return saved.is_alone and self._tracker.digest(now) == saved.heading.as_started

    def _standing(self, is_time: Callable[[object], bool]) -> set[EntryKey]:
        """The entries that keep what `on_training_start` has set in this worker.

        A time belongs to its worker, and a fork's value is meant to differ. A whole number or a
        text that differs shows that the hook depends on where the worker began, so all its values
        may fit only each other.
        """
        standing: set[EntryKey] = set()
        own: list[Loaded] = []
        lost: list[Loaded] = []
        for key in self._saved.loaded.keys() & self._started - self._overwritten:
            saved, now = self._saved.loaded[key], self._tracker.entry_at(key)
            values = list(now.values.values()) if now else []
            if now and not kinds.differing(saved.entry.values, now.values):
                standing.add(key)
            elif not saved.heading.as_started:
                lost.append(saved)
            elif self._is_forked or all(map(is_time, values)) or self._is_alike(saved, now):
                standing.add(key)
            else:
                is_own = all(isinstance(each, int | str | PurePath) for each in values)
                (own if is_own else lost).append(saved)
        lost = [each for each in lost if not each.heading.is_early]
        if own and lost:
            self._tracker.notices.of_start(
                *(sorted(it.heading.name for it in each) for each in (own, lost))
            )
        return standing | {each.entry.key for each in (own + lost if own else ())}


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


def _undo(entry: Entry, saved: Loaded | None) -> None:
    """Put an entry's fields back as they were built, but for those that `saved` will overwrite.

    Loader processes may already be reading a value in shared memory.
    """
    node, later = entry.node, saved.entry.values if saved else {}
    keys = [key for key in entry.values if key not in later]
    for key in keys if not isinstance(node.kind, kinds.Array) else ():
        kinds.put_back(node.kind, node.obj, key, node.built)
