"""Tells what training has set on a stream from what the stream sets as it is read.

A stream with a `state_dict` brings back its own place, and expects the rest of itself as it was
when its pass began. Only the fields that were set between two fetches are saved for it.
"""

from collections.abc import Iterable, Iterator
from typing import Any

from trialog._engine.state.found import kinds
from trialog._engine.state.found.graph import Change, Graph, Node

_MOST_OBJECTS = 32
_MOST_ITEMS = 256


class Steering:
    """Compares the fields of a stream's objects before and after each fetch."""

    def __init__(self, graph: Graph, streams: Iterable[object]) -> None:
        ids = set(map(id, streams))
        nodes = [
            node
            for node in (graph.nodes if ids else ())
            if node.is_watched
            and isinstance(node.kind, kinds.Instance | kinds.Mapping | kinds.Sequence)
            if node.is_within(ids) and not _is_long(node)
        ]
        self._seen = {node: node.built for node in nodes[:_MOST_OBJECTS]}
        self._keys: dict[Node, dict[Any, None]] = {node: {} for node in self._seen}

    def before_fetch(self) -> None:
        for node, key in self._changes():
            self._keys[node][key] = None

    def after_fetch(self) -> None:
        for node, key in self._changes():
            self._keys[node].pop(key, None)

    def steered(self) -> list[Change]:
        """The fields that training was the last to set."""
        self.before_fetch()
        return [
            Change(node, list(keys), self._seen[node])
            for node, keys in self._keys.items()
            if keys and not _is_long(node)
        ]

    def _changes(self) -> Iterator[tuple[Node, Any]]:
        for node, then in self._seen.items():
            if not _is_long(node):
                now = self._seen[node] = node.kind.read(node.obj)
                yield from ((node, key) for key in kinds.differing(then, now))


def _is_long(node: Node) -> bool:
    return node.kind.is_container and len(node.obj) > _MOST_ITEMS
