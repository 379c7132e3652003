"""Finds the random generators that a data set or a collator owns, and seeds them by position."""

import contextlib
import random
from collections.abc import Iterable, Iterator
from types import FunctionType, MethodType
from typing import Any

import numpy as np
import torch

from trialog._engine.seeding import Seeder
from trialog._engine.state.found import classifying, kinds
from trialog._engine.state.found.graph import Graph

Owned = list[tuple[Any, int]]
"""Generators, each with a number that its seeds follow from."""

_MOST_OBJECTS = 2000
_MOST_ITEMS = 256


def rescan(owned: Owned, parts: Iterable[object], graph: Graph) -> bool:
    """Make `owned` list the generators in `parts`, and return whether that changes it.

    New generators that are in one state get the same number.
    """
    generators = list(_generators(parts, graph))
    if list(map(id, generators)) == [id(each) for each, _ in owned]:
        return False
    known = {id(each): number for each, number in owned}
    first = max((known.get(id(each), 0) for each in generators), default=0) + 1
    numbers: dict[Any, int] = {}
    owned[:] = [
        (each, known.get(id(each)) or numbers.setdefault(state_of(each), first + len(numbers)))
        for each in generators
    ]
    return True


@contextlib.contextmanager
def seeded(owned: Owned, seeder: Seeder, position: int) -> Iterator[None]:
    """Seed the generators, and put them back afterwards, since the trial may draw from them too."""
    states = [(each, state_of(each)) for each, _ in owned]
    _seed(owned, seeder, position)
    try:
        yield
    finally:
        for each, state in states:
            set_state(each, state)


def _seed(owned: Owned, seeder: Seeder, position: int) -> None:
    for generator, number in owned:
        value = seeder.private(position, number)
        if isinstance(generator, torch.Generator):
            generator.manual_seed(value)
        elif isinstance(generator, random.Random):
            random.Random.seed(generator, value)
        elif isinstance(generator, np.random.RandomState):
            generator.set_state(
                np.random.RandomState(type(generator._bit_generator)(value)).get_state(legacy=False)
            )
        else:
            generator.state = type(generator)(value).state


def state_of(generator: Any) -> Any:
    return classifying.GENERATOR.read(generator)[kinds.STATE]


def set_state(generator: Any, state: Any) -> None:
    classifying.GENERATOR.write(generator, kinds.STATE, state)


def _generators(parts: Iterable[object], graph: Graph) -> Iterator[Any]:
    for obj, kind in reachable(parts, graph):
        node = graph.by_id.get(id(obj))
        if kind is classifying.GENERATOR and (not node or node.is_watched):
            yield obj


def reachable(parts: Iterable[object], graph: Graph) -> Iterator[tuple[Any, kinds.Kind]]:
    """Yield the objects that a loader's parts hold or name in their code, each with its kind."""
    classifier, queue = graph.classifier, list(parts)
    seen: set[int] = set()
    for obj in queue:
        if len(seen) > _MOST_OBJECTS or id(obj) in seen or (kind := classifier.of(obj)) is None:
            continue
        seen.add(id(obj))
        node = graph.by_id.get(id(obj))
        if node and (node.kind is classifying.EXCLUDED or _is_root(obj, graph)):
            continue
        yield obj, kind
        is_leaf = isinstance(kind, kinds.Array | kinds.Namespace | kinds.Generator)
        if not is_leaf and not is_long(obj, kind):
            held = [each for _, each in kind.children(kind.read(obj)) if classifier[type(each)]]
            queue += [*held, *_named_in_code(obj, kind, graph)]


def _named_in_code(obj: Any, kind: kinds.Kind, graph: Graph) -> Iterator[Any]:
    """Globals that a loader's code names, and attributes of a trial whose method collates."""
    if isinstance(kind, kinds.Instance):
        classes = (each for each in type(obj).__mro__ if graph.classifier.of(each))
        yield from (
            it for each in classes for it in vars(each).values() if type(it) is FunctionType
        )
    elif kind is classifying.FUNCTION:
        yield from map(obj.__globals__.get, obj.__code__.co_names)
    elif type(obj) is MethodType and _is_root(obj.__self__, graph):
        attributes = getattr(obj.__self__, "__dict__", {})
        yield from map(attributes.get, getattr(obj, "__code__", rescan.__code__).co_names)


def _is_root(obj: object, graph: Graph) -> bool:
    node = graph.by_id.get(id(obj))
    return bool(node and graph.is_root(node))


def is_long(obj: Any, kind: kinds.Kind) -> bool:
    return isinstance(kind, kinds.Mapping | kinds.Sequence) and len(obj) > _MOST_ITEMS
