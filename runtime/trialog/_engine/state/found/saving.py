"""Pickles what has changed since the build, and works out what cannot be saved."""

import collections
import pickle
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import torch
from attrs import Factory, define

from trialog._engine.state.found import kinds, pickling
from trialog._engine.state.found.entries import Entry, EntryKey
from trialog._engine.state.found.pickling import Pickled, Unsavable
from trialog._engine.state.found.references import References


class Heading(NamedTuple):
    """What is known of a saved entry before its pickle is loaded."""

    name: str
    is_early: bool
    as_started: bytes | None
    """If `on_training_start` set it and nothing has changed it since, the hash of its pickle."""


class Loss(NamedTuple):
    """An entry that cannot be saved, and the entries that are held back with it."""

    entry: Entry
    holds: str
    others: list[Entry]
    is_remade: bool = False
    """Each worker's `on_training_start` makes it anew, so no flag can be left without it."""


@define
class Capture:
    """The changes of one moment. It refers to live tensors, until a snapshot copies them."""

    pickles: list[tuple[list[Entry], Pickled]] = Factory(list)
    sizes: dict[Entry, int] = Factory(dict)
    losses: list[Loss] = Factory(list)
    as_started: dict[Entry, bytes] = Factory(dict)

    @property
    def has_live_graph(self) -> bool:
        return any(each.has_live_graph for _, each in self.pickles) or any(
            isinstance(entry.node.kind, kinds.Tensor)
            and (entry.values.get(kinds.HISTORY) or [0])[0]
            for entry in self.sizes
        )

    def stored(self) -> dict[str, Any]:
        """The form for a checkpoint, which `restoring` reads."""
        numbers: dict[Any, int] = {}
        records = [
            (
                [(each.name, each.is_early, self.as_started.get(each)) for each in entries],
                pickled.data,
                [numbers.setdefault(each, len(numbers)) for each in pickled.tensors],
            )
            for entries, pickled in self.pickles
        ]
        return {"records": pickle.dumps(records, 5), "tensors": [each.tensor for each in numbers]}

    def tensors(self) -> Iterable[tuple[Entry, torch.Tensor]]:
        """Each tensor that is stored beside the pickles, with an entry that it is saved for."""
        return ((group[0], it.tensor) for group, pickled in self.pickles for it in pickled.tensors)


def capture(
    entries: Iterable[Entry],
    references: References,
    remade: Mapping[EntryKey, bool],
    lost: Iterable[tuple[Entry, str]],
    holds_back: bool,
) -> Capture:
    """Pickle these entries.

    `remade` has those that each worker sets anew, and says of each whether that may lose anything.
    `lost` has those that are known to be unsavable, each with what it holds. With
    `holds_back`, what may be a flag for an unsavable entry is left out with it.
    """
    result, failed = Capture(), list(lost)
    pickles, unsaved = _dump_each(entries, references)
    if unsaved and (named := references.graph.outside.names_in(unsaved, references)):
        references.named = named
        more, unsaved = _dump_each(unsaved, references)
        pickles |= more
    for entry, holds in unsaved.items():
        if entry.key not in remade:
            failed.append((entry, holds))
        elif remade[entry.key]:
            result.losses.append(Loss(entry, holds, [], is_remade=True))
    for entry, holds in failed:
        others = [it for it in pickles if holds_back and not it.is_early and _goes_with(it, entry)]
        result.losses.append(Loss(entry, holds, others))
        for each in others:
            del pickles[each]
    result.sizes = {entry: each.size for entry, each in pickles.items()}
    for group in _sharing(pickles, references):
        payloads = [each.payload(references.graph) for each in group] if len(group) > 1 else None
        pickled = pickling.dump(payloads, references) if payloads else pickles[group[0]]
        result.pickles.append((group, pickled))
    return result


def _dump_each(
    entries: Iterable[Entry], references: References
) -> tuple[dict[Entry, Pickled], dict[Entry, str]]:
    """The pickle of each entry that has one, and what each of the others holds."""
    pickles, unsaved = {}, {}
    for entry in entries:
        try:
            pickles[entry] = pickling.dump([entry.payload(references.graph)], references)
        except Unsavable as error:
            unsaved[entry] = str(error)
    return pickles, unsaved


def _sharing(pickles: dict[Entry, Pickled], references: References) -> list[list[Entry]]:
    """Group the entries that share a new object, since only one pickle can keep it as one.

    All others stay apart, so that one which no longer loads does not take the rest with it.
    """
    classifier = references.graph.classifier
    leader = {entry: entry for entry in pickles}
    first_user: dict[int, Entry] = {}

    def find(entry: Entry) -> Entry:
        while leader[entry] is not entry:
            leader[entry] = leader[leader[entry]]
            entry = leader[entry]
        return entry

    for entry, pickled in pickles.items() if len(pickles) > 1 else ():
        for address, (_, obj) in pickled.memo.items():
            other = first_user.setdefault(address, entry)
            if other is not entry and type(obj) is not tuple and classifier.of(obj):
                leader[find(entry)] = find(other)
    groups = collections.defaultdict(list)
    for entry in pickles:
        groups[find(entry)].append(entry)
    return list(groups.values())


def _goes_with(entry: Entry, lost: Entry) -> bool:
    """Whether an entry may be a flag for one that is lost, and so must not come back without it."""
    (node, key), (lost_node, lost_key) = _holder(entry), _holder(lost)
    if node is not lost_node:
        return False
    if type(node.kind) is kinds.Namespace:
        return key == lost_key or type(entry.values.get(key)) is bool
    return not isinstance(node.kind, kinds.Array)


def _holder(entry: Entry) -> EntryKey:
    """The object that an entry belongs to, or that holds its container, and the attribute."""
    node, key = entry.key
    while node.kind.is_container and node.parent and node.parent.parent:
        node, key = node.parent, node.key
    return node, key
