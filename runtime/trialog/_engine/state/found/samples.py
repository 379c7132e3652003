"""Notices changes inside a data set that is too long to enter, by looking at a few of its items."""

from collections.abc import Iterator
from typing import Any

from trialog._engine.state.found import classifying, kinds
from trialog._engine.state.found.graph import Graph, Node

_DEPTH = 3
_MOST_FIELDS = 32


class SpotChecks:
    """Keeps some items of each long container in a data set as they were built."""

    def __init__(self, graph: Graph) -> None:
        self._classifier = graph.classifier
        self._built = [
            (node, each, self._outline(each, _DEPTH))
            for node in graph.nodes
            if node.kind is not classifying.EXCLUDED
            for each in node.samples
            if id(each) not in graph.by_id
        ]

    def changed(self) -> Iterator[Node]:
        """Yield the containers in which a checked item has changed."""
        for node, item, outline in self._built:
            if not kinds.same(outline, self._outline(item, _DEPTH)):
                yield node

    def _outline(self, obj: Any, depth: int) -> Any:
        """Nested tuples of the first values in an object."""
        kind = self._classifier.of(obj)
        if kind is classifying.TENSOR:
            return 0 if obj.is_inference() else obj._version
        if kind is classifying.ARRAY:
            return obj.flat[:_MOST_FIELDS].tobytes()
        if not depth or not isinstance(kind, kinds.Instance | kinds.Mapping | kinds.Sequence):
            return obj
        values = kind.read(obj)[kinds.ITEMS] if isinstance(kind, kinds.Sequence) else None
        values = tuple(kind.read(obj).values()) if values is None else values
        return len(values), *(self._outline(each, depth - 1) for each in values[:_MOST_FIELDS])
