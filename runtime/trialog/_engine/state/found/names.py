"""The paths that users read in messages, and write in `state.exclude`."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from trialog._core.config.paths import ANY, parse_path, write_step
from trialog._engine.state.found import kinds
from trialog._engine.state.found.classifying import Classifier
from trialog._engine.state.found.graph import Node

_ROOTS = kinds.Mapping(dict)


class Place(NamedTuple):
    """An attribute, a key or an item that a path leads to."""

    holder: Any
    key: Any
    value: Any


def name_of(node: Node, key: Any = kinds.STATE) -> str:
    """The path of a node, or of one of its fields."""
    steps = [_step(node.kind, key)]
    for each in node.ancestors():
        if each.label:
            steps.append(f".{each.label}")
            break
        steps.append(_step(each.parent.kind, each.key) if each.parent else "")
    return "".join(reversed(steps)).removeprefix(".")


def places(paths: Iterable[str], roots: dict[str, Any], by_kind: Classifier) -> list[Place]:
    """All that these paths lead to, in the trial as it is now."""
    found = []
    for path in paths:
        level = [Place(None, None, roots)]
        for step in parse_path(path):
            level = [
                place
                for _, _, holder in level
                for place in _fields(holder, _ROOTS if holder is roots else None, by_kind)
                if step is ANY or (type(place.key) in (str, int) and str(place.key) == str(step))
            ]
        found += level
    return found


def _fields(holder: Any, kind: kinds.Kind | None, by_kind: Classifier) -> Iterator[Place]:
    kind = kind or by_kind.of(holder) or kinds.Kind("")
    facet = by_kind.attributes(holder) if kind.is_container else None
    for each in (kind, facet) if facet else (kind,):
        for key, value in each.children(each.read(holder)):
            if _is_hidden(each, key) and by_kind.of(value):
                yield from _fields(value, None, by_kind)
            elif isinstance(by_kind.of(value), kinds.Cell):
                yield Place(value, kinds.STATE, kinds.Cell("").read(value).get(kinds.STATE))
            else:
                yield Place(holder, key, value)


def _is_hidden(kind: kinds.Kind, key: Any) -> bool:
    """Whether a step is one that nobody writes, such as from a module to its `_modules`."""
    if type(key) is not str:
        return False
    is_part = isinstance(kind, kinds.Module) and key in kinds.MODULE_PARTS
    return is_part or key in ("__dict__", "__func__") or key.startswith(kinds.INTERNAL)


def _step(kind: kinds.Kind, key: Any) -> str:
    if _is_hidden(kind, key):
        return ""
    return write_step(key if type(key) in (str, int) else ANY)
