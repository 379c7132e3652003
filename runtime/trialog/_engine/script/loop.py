"""One run of a marked loop: its iterator, its place, and the seeds that follow from that."""

import ast
import collections
from collections.abc import Callable, Container, Iterator, Sequence
from types import FrameType, NoneType
from typing import Any

import numpy as np
import torch

from trialog._engine.script import frames as framing
from trialog._engine.script.iterating import iterators, rereading
from trialog._engine.script.iterating.passes import Loading
from trialog._engine.script.source import Route, Site, route_of
from trialog._engine.seeding import Seeds
from trialog._engine.state.found import kinds
from trialog._engine.state.found.libraries import OwnCode

Values = dict[str, dict[str, Any]]
"""Some variables of each function by its name, and of the script's globals under the empty name."""

_PLAIN = {NoneType, bool, int, float, str, np.int64, np.float32, np.float64}
_FEW_ELEMENTS = 1024


class Loop:
    """An open `batches` or `epochs` loop. `index` counts the items that it has given."""

    def __init__(
        self,
        iterator: Iterator[Any],
        is_batches: bool,
        frames: list[FrameType],
        statement: ast.For | None,
        parent: "Loop | None",
    ) -> None:
        self.is_batches, self.frames = is_batches, frames
        self.statement, self.parent = statement, parent
        self.site = Site.of(frames[-1])
        self.route = route_of(
            frames[len(parent.frames) - 1 :] if parent else frames[-1:], statement
        )
        self.ordinal = len(parent.finished) if parent else 0
        """How many loops have ended before it in its parent's epoch."""
        self.index: int = 0
        self.ahead: list[Any] = []
        """An item that is fetched already, since only that could tell whether there is one."""
        self.item: Any = None
        self.as_given: list[Any] = []
        """If `item` is a restored copy, the one that the iterator gave as it was read again."""
        self.restored: Container[int] = parent.restored if parent else ()
        """The ids of the objects that were built."""
        self.built: Values = {} if parent else plain_values(frames)
        """For the outermost loop, the plain variables as the build has left them."""
        self.values: Values = {}
        """The plain variables as the current epoch began."""
        self.finished: list[tuple[Route, Values]] = []
        """Each loop that has ended within the current epoch, with the variables as it ended."""
        self.digest: str | None = ""
        """For a loop that `is_read_again`, a hash of its items so far."""
        self.is_empty = False
        self.sees_models: bool | None = None
        self.follow(iterator)
        self.is_read_again = not is_batches and self._counters is None
        """A resume reads its items again, since an epoch's iterable may be any generator."""

    def follow(self, iterator: Iterator[Any]) -> None:
        self.iterator, self._counters = iterator, iterators.counters_of(iterator)

    def seed_by(self, seeds: Seeds) -> None:
        parent = self.parent
        self.path: str = f"{parent.path}/{parent.index}.{self.ordinal}" if parent else ""
        self._seed_fetch = seeds.stream(f"{self.path}/fetch")
        self.seed_body = seeds.stream(f"{self.path}/body")
        self.seed_after = seeds.stream(f"{self.path}/after")

    def number_batches(self, next_batch: int) -> None:
        """Tell the passes that this loop reads which of the trial's batches they give."""
        for each in iterators.passes_in(self.iterator):
            each.first_batch = next_batch + len(self.ahead) - each.count

    @property
    def is_counted(self) -> bool:
        """Whether its iterator is only of ranges, lists and passes."""
        return self._counters is not None

    def length(self) -> int:
        """How many items it has in all, or 0 if that is not known."""
        counts = [each() for each in self._counters or ()]
        known = [each for each in counts if each is not None]
        return self.taken + min(known) if known else 0

    def has_item(self) -> bool:
        """Whether another item comes. This loads it only if nothing else can tell."""
        if self.ahead or self.is_empty:
            return not self.is_empty
        if self.as_given:
            self._require_item_unchanged()
        if not self.index:
            self._seed_fetch(0)  # A pass draws its order when it is first asked for its length.
        if self._counters is not None:
            for left in self._counters:
                if not left():
                    break
            else:
                return True
        if self.index:
            self._seed_fetch(self.index)
        for item in self.iterator:
            self.ahead.append(item)
            if self.is_read_again:
                self.digest = rereading.with_item(self.digest, item, self.restored)
            return True
        self.is_empty = True
        return False

    def _require_item_unchanged(self) -> None:
        """A generator may read what the epoch has put into its item, but it has only the copy."""
        hashes = {rereading.hash_of(it, self.restored) for it in (self.item, self.as_given.pop())}
        if len(hashes) > 1:
            Loading.current.host.reject_checkpoint(
                f"the loop of {self.site} changes an item that its generator may read"
            )

    def take(self) -> Any:
        """The next item. Call this only if `has_item`."""
        self.index += 1
        if self.ahead:
            return self.ahead.pop()
        loading = Loading.current
        loading.is_in_marked_fetch = True
        try:
            return next(self.iterator)
        finally:
            loading.is_in_marked_fetch = False

    @property
    def taken(self) -> int:
        return self.index + len(self.ahead)

    def outline(self, own: OwnCode) -> dict[str, Any]:
        """What a resume must know of the loop's place before it restores anything."""
        keys = "is_batches", "is_read_again", "index", "taken", "digest", "route"
        inner = (
            rereading.inner_state(self.iterator, self.restored, own) if self.is_read_again else []
        )
        finished = [route for route, _ in self.finished]
        return {key: getattr(self, key) for key in keys} | {"inner": inner, "finished": finished}

    def saved(self) -> dict[str, Any]:
        """The loop's place, to be pickled with the script's variables."""
        outermost = self
        while outermost.parent:
            outermost = outermost.parent
        built, values, *finished = (
            _without_built_text(each, outermost.built)
            for each in (self.built, self.values, *(it for _, it in self.finished))
        )
        place = {"built": built, "values": values, "finished": finished}
        if self.is_read_again:
            return place | {"item": self.item}
        return place | {"item": self.item, "iterator": self.iterator, "ahead": self.ahead}


def plain_values(frames: Sequence[FrameType], light_from: int | None = None) -> Values:
    """The variables that are numbers or text.

    Frames from `light_from` on are about to return, so their other small values are kept too.
    """
    values = {"": _some(frames[0].f_globals, lambda it: type(it) in _PLAIN)}
    leaving = () if light_from is None else frames[light_from:]
    for name, frame in framing.by_name(frames).items():
        wanted = _is_light if frame in leaving else lambda it: type(it) in _PLAIN
        values[name] = _some(framing.read(frame), wanted)
    return values


def set_values(frames: Sequence[FrameType], values: Values) -> None:
    frames[0].f_globals.update(values[""])
    for name, frame in framing.by_name(frames).items():
        framing.write(frame, values.get(name, {}))


def as_rebuilt(values: Values, then: Values, now: Values) -> Values:
    """These values, with each that was as `then` built as it is `now` built."""

    def rebuilt(scope: str, name: str, value: Any) -> Any:
        is_as_built = kinds.same(then.get(scope, {}).get(name, kinds.ABSENT), value)
        return now.get(scope, {}).get(name, value) if is_as_built else value

    filled = {at: {k: rebuilt(at, k, it) for k, it in each.items()} for at, each in values.items()}
    return {at: {k: it for k, it in each.items() if it is not ...} for at, each in filled.items()}


def _without_built_text(values: Values, built: Values) -> Values:
    """Put `...` for text that is as it was built. It may be a secret, and each build has it."""

    def saved(scope: str, name: str, value: Any) -> Any:
        is_text = type(value) in (str, bytes)
        return ... if is_text and kinds.same(built.get(scope, {}).get(name), value) else value

    return {at: {k: saved(at, k, it) for k, it in each.items()} for at, each in values.items()}


def is_plain(item: Any) -> bool:
    """Whether an item is made of numbers, text and arrays, and so refers to no other object."""
    if type(item) in (tuple, list):
        return all(map(is_plain, item))
    return type(item) in _PLAIN or (type(item) is np.ndarray and not item.dtype.hasobject)


def _some(scope: dict[str, Any], wanted: Callable[[Any], bool]) -> dict[str, Any]:
    return {name: each for name, each in scope.items() if wanted(each) and name[:2] != "__"}


def _is_light(value: Any, depth: int = 3) -> bool:
    """Whether a value is a running total or the like, which is cheap to keep in memory."""
    kind = type(value)
    if kind in _PLAIN or kind is torch.Tensor or kind is np.ndarray:
        return (
            kind in _PLAIN
            or (value.numel() if kind is torch.Tensor else value.size) <= _FEW_ELEMENTS
        )
    if kind in (list, tuple, collections.deque):
        members: Any = [value[0], value[-1]] if value else []
    elif kind is dict or (
        kind.__bases__ == (object,) and kind.__module__ != "builtins" and kind.__dictoffset__
    ):
        members = (value if kind is dict else object.__getattribute__(value, "__dict__")).values()
    else:
        return False
    return bool(depth) and all(_is_light(each, depth - 1) for each in members)
