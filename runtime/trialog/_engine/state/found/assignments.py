"""Sees which attributes a trial's own code assigns, even where the value is the one as built."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from trialog._engine.state.found import classifying, kinds
from trialog._engine.state.found.graph import Graph, Node

Keys = dict[Node, list[Any]]


@contextlib.contextmanager
def recording(graph: Graph) -> Iterator[Keys]:
    """Note each assignment to a built object whose class is of the trial's own code."""
    assigned: Keys = {}

    def noting(assign: Callable[[Any, str, Any], None]) -> Callable[[Any, str, Any], None]:
        def note(obj: Any, name: str, value: Any) -> None:
            assign(obj, name, value)
            if (node := graph.by_id.get(id(obj))) and name in node.built:
                assigned.setdefault(node, []).append(name)

        return note

    classes = {type(node.obj) for node in graph.nodes if isinstance(node.kind, kinds.Instance)}
    own = [each for each in classes if graph.classifier.of(each) is classifying.CLASS]
    before = {each: vars(each).get("__setattr__", kinds.ABSENT) for each in own}
    patches = {each: noting(each.__setattr__) for each in own}  # type: ignore[arg-type]
    try:
        for each, patch in patches.items():
            classifying.CLASS.write(each, "__setattr__", patch)
        yield assigned
    finally:
        for each, method in before.items():
            classifying.CLASS.write(each, "__setattr__", method)
