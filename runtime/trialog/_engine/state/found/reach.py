"""Works out which built objects the training loader can read, by the names in its code.

Loader processes keep those as they were when they were forked, so a restore must do the same.
"""

from collections.abc import Iterator

import torch

from trialog._engine.state.found import classifying, kinds
from trialog._engine.state.found.graph import Graph, Node
from trialog._engine.state.found.references import nested_code


class Reach:
    """The loader's own objects, and the attributes and globals that its code names."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._whole: dict[Node, None] = {}
        self._by_name = dict.fromkeys(it for it in graph.nodes if it.kind is classifying.NAMESPACE)
        self._names = {"__class__", "__bases__"}
        queue = [node for node in graph.nodes if node.feeds]
        while queue:
            for node in queue:
                if node not in self._whole:
                    queue += self._enter(node)
            queue = [node for node in self._named() if node not in self._whole]
        self.nodes = sorted(self._whole | self._by_name, key=lambda node: node.index)

    def covers(self, node: Node, key: object) -> bool:
        return node in self._whole or key in self._names

    def _enter(self, node: Node) -> list[Node]:
        self._whole[node] = None
        if node.kind is classifying.FUNCTION:
            for namesakes in nested_code(node.obj.__code__).values():
                self._names.update(name for code in namesakes for name in code.co_names)
        children = () if node.is_shallow else node.kind.children(node.built)
        held = [each for _, child in children if (each := self._sort(child))]
        return [*held, node.attributes] if node.attributes else held

    def _named(self) -> Iterator[Node]:
        """Yield what the trial, its classes and its modules hold under the names so far."""
        holders = list(self._by_name)
        for holder in holders:
            fields = holder.built
            for each in (fields.get("__class__"), *fields.get("__bases__", ())):
                if (node := self._graph.by_id.get(id(each))) and node not in self._by_name:
                    self._by_name[node] = None
                    holders.append(node)
            for name in sorted(self._names.intersection(fields) - {"__class__", "__bases__"}):
                if node := self._sort(fields[name]):
                    yield node

    def _sort(self, obj: object) -> Node | None:
        """The node of an object that counts as a whole. A root counts only by name."""
        node = self._graph.by_id.get(id(obj))
        if node is None or node.feeds or node in self._by_name:
            return None
        if node.early or isinstance(obj, torch.optim.Optimizer):
            return None  # A copy of what is wrapped for each epoch would cost too much.
        if isinstance(node.kind, kinds.Instance) and self._graph.is_root(node):
            self._by_name[node] = None
            return None
        return node
