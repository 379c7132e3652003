"""What a pickle refers to and does not hold: built objects, their memory, and their code."""

import bisect
import functools
from collections.abc import Callable, Container, Iterator
from types import CodeType
from typing import Any

import numpy as np
import torch
from attrs import define

from trialog._engine.state.found import classifying, kinds, memory
from trialog._engine.state.found.graph import Graph, Node


@define(eq=False)
class Copy:
    """Stands for a copy of a tensor's elements, whatever else shares its memory."""

    tensor: torch.Tensor


class OwnPid:
    """Stands for the id of whichever process loads it."""


class References:
    """What the pickles of one checkpoint share."""

    def __init__(
        self,
        graph: Graph,
        refers_to: Callable[[Node], bool],
        moments: dict[int, tuple[Any, ...]],
        blanks: Container[int] = (),
    ) -> None:
        self.graph, self.refers_to = graph, refers_to
        self.moments = moments
        """The place in a wrapped optimizer's `state` of each object there, by its id."""
        self.blanks = blanks
        """The ids of excluded objects."""
        self.named: dict[int, object] = {}
        """The names that the graph's `outside` has given to handles, by their ids."""
        self._new: dict[memory.Span, Copy] = {}

    def memory_of(self, values: memory.Values) -> tuple[Any, int]:
        """The built object or the copy that has the memory of `values`, and the offset into it."""
        span, address = memory.span_of(values), memory.address_of(values)
        starts, built = self._built_memory
        if (place := bisect.bisect_right(starts, span[:2]) - 1) >= 0:
            other, node = built[place]
            if other.device == span.device and span.start + span.size <= other.start + other.size:
                return node.obj, address - other.start
        if isinstance(values, np.ndarray) and memory.is_mapped(values):
            raise TypeError("a memory-mapped array")
        if span not in self._new:
            is_whole = torch.is_tensor(values) and values.is_contiguous()
            is_whole = is_whole and values.nbytes == span.size
            # In the same shape, a tensor that a `state_dict` holds as well is stored only once.
            self._new[span] = Copy(
                memory.plain(values) if is_whole else memory.whole_memory(values)
            )
        return self._new[span], address - span.start

    @functools.cached_property
    def code(self) -> dict[int, tuple[Any, ...]]:
        """The place of each nested function's code in a built function, by the code's id."""
        return {
            id(code): (node.obj, name, place, len(namesakes))
            for node in self.graph.nodes
            if node.kind is classifying.FUNCTION
            for name, namesakes in nested_code(node.obj.__code__).items()
            for place, code in enumerate(namesakes)
        }

    @functools.cached_property
    def _built_memory(self) -> tuple[list[tuple[str, int]], list[tuple[memory.Span, Node]]]:
        """The spans of the built tensors and arrays in order, less those inside another."""
        built: list[tuple[memory.Span, Node]] = []
        for span, node in sorted(self._spans(), key=lambda each: (*each[0][:2], -each[0].size)):
            last = built[-1][0] if built else None
            if not (last and last.device == span.device and span.start < last.start + last.size):
                built.append((span, node))
        return [span[:2] for span, _ in built], built

    def _spans(self) -> Iterator[tuple[memory.Span, Node]]:
        for node in self.graph.nodes:
            if node.kind is classifying.TENSOR:
                layout = kinds.layout_of(node.obj)
                is_usable = bool(layout) and layout == node.built[kinds.LAYOUT]
            else:
                is_usable = issubclass(type(node.obj), np.ndarray)
                is_usable &= node.kind not in (classifying.OPAQUE, classifying.EXCLUDED)
            if is_usable and self.refers_to(node):
                yield memory.span_of(node.obj), node


def nested_code(outer: CodeType) -> dict[str, list[CodeType]]:
    """A function's code and all that is nested in it, by name."""
    found: dict[str, list[CodeType]] = {}
    codes = [outer]
    for code in codes:
        codes += [each for each in code.co_consts if isinstance(each, CodeType)]
        found.setdefault(code.co_qualname, []).append(code)
    return found
