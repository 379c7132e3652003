"""Follows a trial's state from its build on, for a driver to save and restore."""

import contextlib
import functools
import random
from collections.abc import Callable, Container, Iterable, Sequence
from typing import Any

import numpy as np
import torch

from trialog._engine.state.found import (
    autograd,
    classifying,
    foreign,
    kinds,
    libraries,
    names,
    notices,
    pickling,
)
from trialog._engine.state.found import wrapped as wrapping
from trialog._engine.state.found.assignments import Keys
from trialog._engine.state.found.entries import Entry, EntryKey, entries_of
from trialog._engine.state.found.graph import Change, Graph, Node
from trialog._engine.state.found.libraries import OwnCode
from trialog._engine.state.found.reach import Reach
from trialog._engine.state.found.references import References
from trialog._engine.state.found.samples import SpotChecks
from trialog._engine.state.found.saving import Capture, capture
from trialog._engine.state.found.steering import Steering
from trialog._engine.updates.optimization import Optimization

SEEDED_BY_POSITION = (random._inst, np.random.mtrand._rand, torch.default_generator)
_NEVER_COPIED = (
    torch.nn.Module,
    torch.nn.Parameter,
    torch.optim.Optimizer,
    torch.utils.data.Dataset,
)


class Tracker:
    """Anchors the objects of a built trial, and captures what has changed in them."""

    holds_back = True
    """Whether an object that has gained something unsavable stays as built, whole."""

    def __init__(
        self, roots: dict[str, Any], own: OwnCode, wrapped: Optimization, exclude: Sequence[str]
    ) -> None:
        self._wrapped, self._exclude = wrapped, exclude
        self._classifier = classifying.Classifier(own)
        self._roots = {"seeded": SEEDED_BY_POSITION} | wrapping.roots(wrapped) | roots
        self._roots |= {"torch": foreign.of_torch(), "globals": own.new_namespaces()}
        self._excluded_values: set[int] = set()
        self._excluded_places: set[tuple[int, Any]] = set()
        self.find_excluded()
        self.graph = graph = Graph(self._roots, own, self._classifier, self._excluded_values)
        for each in (*SEEDED_BY_POSITION, self._roots["globals"]):
            graph.by_id[id(each)].is_watched = False
        wrapping.mark(graph, wrapped)
        graph.read_contents()
        self._sealed = [node for node in graph.nodes if self._is_sealed(node)]
        references = self._references()
        for node in self._sealed:
            node.content = _fingerprint(node, references)
        self.tripwire = autograd.Tripwire()
        self.notices = notices.Notices()
        self.remade: dict[EntryKey, tuple[Entry, bytes | None]] = {}
        """The entries that this worker's start has set, each with the hash of its pickle."""
        self._started: set[EntryKey] = set()
        self._startable = [node for node in graph.nodes if libraries.is_startable(node.obj)]
        self._spot_checks = SpotChecks(graph)
        self.steering = Steering(graph, ())
        self._has_saved = False

    @functools.cached_property
    def unseen(self) -> list[Node]:
        """The nodes that may change with no sign of it."""
        return [node for node, _ in notices.unseen(self.graph)]

    @functools.cached_property
    def reach(self) -> Reach:
        """What the training loader can read."""
        return Reach(self.graph)

    def capture(self, saved: Container[int], leaving: Iterable[object] = ()) -> Capture:
        """Capture all changes, but for those in `leaving` and the tensors at `saved` addresses."""
        self.graph.add_new_modules()
        result = self._capture(self.graph.nodes, saved, leaving)
        for entry in result.sizes:
            if digest := self._as_started(entry):
                result.as_started[entry] = digest
        return result

    def capture_data(self, leaving: Iterable[object] = ()) -> dict[str, Any]:
        """A copy of the changes to all that the training loader can read, but for `leaving`."""
        stored = self._capture(self.reach.nodes, (), leaving, self.reach.covers).stored()
        return stored | {"tensors": [each.clone() for each in stored["tensors"]]}

    def give_notices(self, captured: Capture) -> None:
        if not self._has_saved:
            self._has_saved = True
            self.notices.of_build(self.graph)
        self.notices.of_capture(captured)
        for node in self._spot_checks.changed():
            self.notices.of_changed_samples(node)
        for path in self._exclude:
            if not names.places([path], self._roots, self._classifier):
                self.notices.of_unknown_path(path)

    def changes(self, *, elements: bool, nodes: Iterable[Node] | None = None) -> list[Change]:
        """What differs from the build. Elements are compared only if `elements`."""
        nodes = self.graph.nodes if nodes is None else nodes
        return self.graph.changes(nodes, wrapping.addresses(self._wrapped) if elements else None)

    def entry_at(self, key: EntryKey) -> Entry | None:
        entries = entries_of(self.changes(elements=True, nodes=[key[0]]), self.graph)
        return next((each for each in entries if each.key == key), None)

    def after_start_hooks(self, loaded: Keys, assigned: Keys) -> list[Change]:
        """All changes so far. Those that were not `loaded` are the work of `on_training_start`."""
        for node, keys in assigned.items():
            node.started = keys
        changes = self.changes(elements=True)
        for node, keys, _ in changes:
            others = {kinds.VALUES, *loaded.get(node, ())}
            node.started = [key for key in keys if key not in others]
        return changes

    def note_remade(
        self,
        changes: Iterable[Change],
        loaded: Container[EntryKey] = (),
        started: Container[EntryKey] | None = None,
    ) -> None:
        """Remember the entries that every worker sets by itself as it starts.

        They are those in `loaded` and `started`. By default, `on_training_start` has set them all.
        """
        self._startable = [each for each in self._startable if libraries.is_startable(each.obj)]
        for entry in entries_of(changes, self.graph):
            if started is None or entry.key in started:
                self.remade[entry.key] = entry, self.digest(entry)
                self._started.add(entry.key)
            elif entry.key in loaded:
                self.remade[entry.key] = entry, None

    def digest(self, entry: Entry | None) -> bytes | None:
        with contextlib.suppress(pickling.Unsavable):
            return pickling.dump(entry and entry.payload(self.graph), self._references()).digest()
        return None

    def is_excluded(self, node: Node, key: Any) -> bool:
        return (id(node.obj), key) in self._excluded_places or key in node.ignored

    def dump_value(self, value: Any, *, copies: bool) -> tuple[bytes, list[torch.Tensor]]:
        """Pickle a value of a `state_dict`. Raises `Unsavable`.

        With `copies`, built objects are copied too, so that `load_state_dict` can read them.
        """
        refers_to = _is_never_copied if copies else lambda _: True
        pickled = pickling.dump(value, References(self.graph, refers_to, {}))
        return pickled.data, [each.tensor for each in pickled.tensors]

    def load_value(self, data: bytes, tensors: list[torch.Tensor]) -> Any:
        return pickling.load(data, tensors, self.graph, self.tripwire)

    def _capture(
        self,
        nodes: list[Node],
        saved: Container[int],
        leaving: Iterable[object],
        covers: Callable[[Node, Any], bool] = lambda *_: True,
    ) -> Capture:
        self.find_excluded()
        changes = self.graph.changes(nodes, saved)
        if changes and (states := wrapping.saved_states(self._wrapped)):
            changes = [each for each in changes if not each.node.is_within(states)]
        replaced = self._add_sealed_changes(changes, nodes)
        if left := set(map(id, leaving)):
            changes = [each for each in changes if not each.node.is_within(left)]
            changes += self.steering.steered()
        kept = (
            Change(
                node, [k for k in keys if covers(node, k) and not self.is_excluded(node, k)], now
            )
            for node, keys, now in changes
        )
        entries = [
            entry
            for entry in entries_of((each for each in kept if each.keys), self.graph)
            if not self._replaces_ours(entry)
        ]
        references = self._references(lambda node: node not in replaced) if entries else None
        remade = {it.key: self._may_hold_state(it) for it in entries if self._is_as_remade(it)}
        lost = [
            (Entry(node.parent, {node.key: node.obj}), "a thread or a process that was started")
            for node in self._startable
            if node.parent and not libraries.is_startable(node.obj)
            if not self.is_excluded(node.parent, node.key)
        ]
        return (
            capture(entries, references, remade, lost, self.holds_back) if references else Capture()
        )

    def _references(self, refers_to: Callable[[Node], bool] = lambda _: True) -> References:
        moments = wrapping.moments(self.graph, self._wrapped, wrapping.saved_states(self._wrapped))
        return References(self.graph, refers_to, moments, self._excluded_values)

    def find_excluded(self) -> None:
        """See what the paths of `state.exclude` lead to now."""
        found = names.places(self._exclude, self._roots, self._classifier)
        self._excluded_places = {(id(each.holder), each.key) for each in found}
        self._excluded_values = {id(it.value) for it in found if self._classifier.of(it.value)}

    def _is_sealed(self, node: Node) -> bool:
        """Whether changes inside a node show only in its pickle, as in a set of objects."""
        if isinstance(node.kind, kinds.Set) and not node.is_shallow:
            members = node.built[kinds.ITEMS]
            return any(self._classifier.of(it) and id(it) not in self.graph.by_id for it in members)
        return node.kind is classifying.OPAQUE

    def _add_sealed_changes(self, changes: list[Change], nodes: list[Node]) -> set[Node]:
        """Find the sealed nodes that have changed, which a restore must replace with copies.

        Whatever holds one counts as changed, and is itself replaced if it cannot be changed.
        """
        sealed = [node for node in self._sealed if node.content]
        references = self._references() if sealed else None
        replaced = {
            node for node in sealed if references and _fingerprint(node, references) != node.content
        }
        by_node, count = {each.node: each for each in changes}, 0
        while count < len(replaced):
            count, addresses = len(replaced), {id(each.obj) for each in replaced}
            for node in nodes:
                keys = [k for k, each in node.kind.children(node.built) if id(each) in addresses]
                if keys and node.is_watched:
                    if node not in by_node:
                        by_node[node] = Change(node, [], node.kind.read(node.obj))
                        changes.append(by_node[node])
                    known = by_node[node].keys
                    keys = [kinds.ITEMS] if isinstance(node.kind, kinds.Sequence) else keys
                    known += [key for key in keys if key not in known]
                elif (
                    keys and not node.kind.can_change and not isinstance(node.kind, kinds.Function)
                ):
                    replaced.add(node)
        return replaced

    def _replaces_ours(self, entry: Entry) -> bool:
        """Whether an entry is an attribute that a built-in callback keeps, and saves, itself."""
        node, key = entry.key
        built = self.graph.by_id.get(id(node.built.get(key)))
        is_ours = built is not None and built.kind is classifying.KNOWN
        return is_ours and type(entry.values.get(key)) is type(node.built[key]) is not dict

    def _is_as_remade(self, entry: Entry) -> bool:
        """Whether an entry has the same objects as when this worker had started."""
        if entry.key not in self.remade:
            return False
        then = self.remade[entry.key][0].values
        if isinstance(entry.node.kind, kinds.Sequence):
            return kinds.same(*(kinds.Items(each[kinds.ITEMS][0]) for each in (then, entry.values)))
        return kinds.VALUES in then or not kinds.differing(then, entry.values)

    def _may_hold_state(self, entry: Entry) -> bool:
        """Whether `on_training_start` has set an entry to more than handles and plain values."""

        def holds(value: Any, depth: int) -> bool:
            kind = self._classifier.of(value)
            if kind in (None, classifying.HANDLE) or id(value) in self.graph.by_id:
                return False
            if not (kind and kind.is_container and depth):
                return True
            return any(holds(each, depth - 1) for _, each in kind.children(kind.read(value)))

        values = (each for each in entry.values.values() if each is not kinds.ABSENT)
        return entry.key in self._started and any(holds(each, 3) for each in values)

    def _as_started(self, entry: Entry) -> bytes | None:
        digest = self.remade[entry.key][1] if entry.key in self.remade else None
        if digest and not (self._is_as_remade(entry) and self.digest(entry) == digest):
            self.remade[entry.key], digest = (self.remade[entry.key][0], None), None
        return digest


def _fingerprint(node: Node, references: References) -> bytes | None:
    """The hash of a node's pickle, or None if it has none."""
    own = References(references.graph, lambda other: other is not node, references.moments)
    with contextlib.suppress(pickling.Unsavable):
        return pickling.dump(node.obj, own).digest()
    return None


def _is_never_copied(node: Node) -> bool:
    is_code = isinstance(node.kind, kinds.Function | kinds.Namespace)
    is_root = not node.parent or not node.parent.parent
    is_closed = type(node.kind) is kinds.Kind and node.kind is not classifying.OPAQUE
    is_data = node.in_dataset and node.key == "dataset"
    return is_code or is_root or is_closed or is_data or issubclass(type(node.obj), _NEVER_COPIED)
