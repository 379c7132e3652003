"""Looks inside Python's own iterators: `range`, lists, `count`, `enumerate` and `zip`."""

import ast
import itertools
import numbers
import sys
from collections.abc import Callable, Iterator
from typing import Any, ClassVar, Self

from trialog._engine.script.iterating.passes import Pass
from trialog._engine.state.found import pickling

RANGES = {type(iter(range(0))), type(iter(range(1 << 70)))}
LISTS: set[type] = {type(iter([])), type(iter(()))}
DICTS: set[type] = {type(iter(each)) for each in ({0: 0}, {0: 0}.items(), {0: 0}.values())}
_SIZED = {*RANGES, *LISTS, *DICTS, reversed, type(reversed([]))}
_ENDLESS = itertools.count


class Counted:
    """Stands in for the generator of a tqdm bar, which a checkpoint could not hold."""

    def __init__(self, inner: Iterator[Any], bar: Any = None) -> None:
        self.inner, self.bar = inner, bar

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        try:
            item = next(self.inner)
        except StopIteration:
            if self.bar is not None:
                self.bar.close()
            raise
        if self.bar is not None:
            self.bar.update()
        return item


class Feed:
    """The epochs or batches of a library's loop. Its place is in that library's objects."""

    source: ClassVar[Any]
    """The adapter of the library that is training."""

    def __init__(self, *, is_batches: bool) -> None:
        self.is_batches = is_batches

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        return self.source.take(is_batches=self.is_batches)

    def left(self) -> int | None:
        return self.source.left(is_batches=self.is_batches)  # type: ignore[no-any-return]


def install() -> None:
    """Make counters and progress bars savable."""
    pickling.register(Counted, lambda it, _: (_counted, (it.inner,)), {"counted": _counted})
    pickling.register(Feed, lambda it, _: (_feed, (it.is_batches,)), {"feed": _feed})
    pickling.register(_ENDLESS, lambda it, _: (_ENDLESS, count_arguments(it)), {})
    if tqdm := sys.modules.get("tqdm.std"):  # torch imports it if it is installed.
        tqdm.tqdm.__iter__ = lambda bar: Counted(iter(bar.iterable), bar)


def _feed(is_batches: bool) -> Feed:
    return Feed(is_batches=is_batches)


def _counted(inner: Iterator[Any]) -> Counted:
    return Counted(inner)


def count_arguments(counter: Any) -> Any:
    """The next value and the step of a count. From Python 3.14, only its `repr` has them."""
    return (*ast.literal_eval(f"({repr(counter).removeprefix('count(')[:-1]},)"), 1)[:2]


def parts_of(iterator: Any) -> list[Any]:
    """The iterators that this one takes exactly one item from for each of its own."""
    kind = type(iterator)
    if kind is Counted:
        return [iterator.inner]
    if kind is enumerate:
        return [iterator.__reduce__()[1][0]]
    return list(iterator.__reduce__()[1]) if kind is zip else []


def walk(iterator: Any) -> Iterator[Any]:
    """Yield an iterator and all its parts."""
    yield iterator
    for each in parts_of(iterator):
        yield from walk(each)


def passes_in(iterator: Any) -> list[Pass]:
    return [each for each in walk(iterator) if isinstance(each, Pass)]


def counters_of(iterator: Any) -> list[Callable[[], int | None]] | None:
    """Functions that tell how many items are left, or None if only a fetch can tell."""
    counters: list[Callable[[], int | None]] = []
    for each in walk(iterator):
        if isinstance(each, Pass | Feed):
            counters.append(each.left)
        elif type(each) in _SIZED or _is_indexing(each):
            counters.append(each.__length_hint__)
        elif type(each) is not _ENDLESS and not parts_of(each):
            return None
    return counters


def _is_indexing(iterator: object) -> bool:
    """Whether it reads a NumPy array by index."""
    kind = type(iterator)
    if (kind.__module__, kind.__name__) != ("builtins", "iterator"):
        return False
    return type(iterator.__reduce__()[1][0]).__module__ in ("numpy", "builtins")


def rest_of(iterator: Any) -> Any:
    """What is left of the range, list or array that an iterator reads."""
    _, (items,), *place = iterator.__reduce__()
    return items[(place and place[0]) or 0 :]


def beginning(iterator: Any) -> str:
    """Where an iterator that has not been read begins, as far as plain numbers tell."""
    kind, inner = type(iterator), ", ".join(filter(None, map(beginning, parts_of(iterator))))
    if kind in RANGES:
        return f"a range from {rest_of(iterator).start} by {rest_of(iterator).step}"
    if kind is _ENDLESS:
        return "a count from {} by {}".format(*count_arguments(iterator))
    if kind is enumerate and (first := iterator.__reduce__()[1][1]):
        return ", ".join(filter(None, [f"numbers from {first}", inner]))
    if kind in LISTS or _is_indexing(iterator):
        firsts = [it for it in rest_of(iterator)[:1] if isinstance(it, numbers.Integral)]
        return f"a list from {firsts[0]}" if firsts else ""
    return inner


def extended(saved: Any, fresh: Any, taken: int) -> Any:
    """The `saved` iterator, with each range and list as long as it now is in `fresh`."""
    kind = type(fresh)
    if kind in _SIZED or _is_indexing(fresh):
        next(itertools.islice(fresh, taken, taken), None)
        return fresh
    old, new = parts_of(saved), parts_of(fresh)
    if kind is not type(saved) or not old or len(old) != len(new):
        return saved
    parts = [extended(*pair, taken) for pair in zip(old, new, strict=True)]
    if kind is enumerate:
        return enumerate(parts[0], saved.__reduce__()[1][1])
    return Counted(*parts) if kind is Counted else zip(*parts, strict=False)


def hand_over_bars(fresh: Any, saved: Any, taken: int) -> None:
    """Have a restored iterator move the bars that the script has just made."""
    bars = ([each for each in walk(it) if type(each) is Counted] for it in (fresh, saved))
    for new, restored in zip(*bars, strict=False):
        if (bar := new.bar) is not None and restored is not new:
            restored.bar = bar
            bar.n = bar.initial = bar.last_print_n = bar.initial + taken
