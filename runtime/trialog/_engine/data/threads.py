"""Loads data on one torch thread, as loader processes do, since thread count changes a sum."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, Self, TypeVar

import torch
from torch.utils.data import DataLoader

T = TypeVar("T")


def on_one_thread(function: Callable[..., T], *arguments: Any) -> T:
    """Call `function` with one of torch's threads, and then put the count back."""
    # The count is read each time, since a trial may have set its own.
    threads = torch.get_num_threads()
    if threads == 1:
        return function(*arguments)
    torch.set_num_threads(1)
    try:
        return function(*arguments)
    finally:
        torch.set_num_threads(threads)


def on_all_threads(function: Callable[..., T], *arguments: Any) -> T:
    """Call `function` with the thread count unchanged, as trials of scheme 1 do."""
    return function(*arguments)


@contextlib.contextmanager
def iterating_on_one_thread(loader: DataLoader[Any]) -> Iterator[None]:
    """Make a loader that the trial iterates itself load on one thread.

    The loader stays the same object, but its class is swapped for a subclass during the block.
    """
    own = type(loader)

    def iterate(self: DataLoader[Any]) -> _Batches:
        return _Batches(on_one_thread(own.__iter__, self))

    if torch.get_num_threads() > 1:
        loader.__class__ = type(own.__name__, (own,), {"__iter__": iterate, "__slots__": ()})
    try:
        yield
    finally:
        loader.__class__ = own


class _Batches:
    """Wraps a loader's iterator to fetch each batch on one thread."""

    def __init__(self, batches: Any) -> None:
        self._batches = batches

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        return on_one_thread(next, self._batches)

    def __len__(self) -> int:
        return len(self._batches)
