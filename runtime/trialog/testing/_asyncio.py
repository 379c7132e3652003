"""Runs an asyncio scheduler inside a simulation's trio loop, on the same virtual clock."""

import asyncio
import contextlib
import functools
import inspect
import itertools
import selectors
import types
from collections.abc import Awaitable, Callable, Iterator
from typing import Any, TypeVar

import trio

from trialog import aio
from trialog._coordinator.notifier import Notifier
from trialog._coordinator.portal import Portal
from trialog._coordinator.runtime import Coordinator

T = TypeVar("T")


def uses_asyncio(scheduler: Callable[..., Any]) -> bool:
    """Whether a function, or those of its module that it names, use asyncio and not trio."""
    packages = set(_packages_named(scheduler, set()))
    return "asyncio" in packages and "trio" not in packages


def _packages_named(thing: Any, seen: set[int], home: str | None = None) -> Iterator[str]:
    if id(thing) in seen:
        return
    seen.add(id(thing))
    if isinstance(thing, functools.partial | types.MethodType):
        inner = thing.func if isinstance(thing, functools.partial) else thing.__self__
        yield from _packages_named(inner, seen, home)
        return
    module = thing.__name__ if inspect.ismodule(thing) else getattr(thing, "__module__", None)
    yield str(module).partition(".")[0]
    if inspect.ismodule(thing) or module != (home or module):
        return
    if inspect.isfunction(thing):
        names = set(_names_in(thing.__code__))
        yield from names & {"asyncio", "trio"}
        members = [thing.__globals__[name] for name in names if name in thing.__globals__]
        for cell in thing.__closure__ or ():
            with contextlib.suppress(ValueError):
                members.append(cell.cell_contents)
    else:
        members = list(vars(thing if inspect.isclass(thing) else type(thing)).values())
    for each in members:
        yield from _packages_named(each, seen, module)


def _names_in(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for each in code.co_consts:
        if isinstance(each, types.CodeType):
            yield from _names_in(each)


class _Selector(selectors.SelectSelector):
    """Never waits. It ends the loop's turn, and notes how long the loop would have waited."""

    loop: asyncio.AbstractEventLoop
    timeout: float | None = 0

    def select(self, timeout: float | None = None) -> list[Any]:
        self.timeout = timeout
        self.loop.stop()
        return []


class _Task(asyncio.Task[Any]):
    """Hashes by number, since asyncio cancels and gathers sets of tasks in the order of a set."""

    def __init__(self, number: int, *arguments: Any, **options: Any) -> None:
        self._number = number
        super().__init__(*arguments, **options)

    def __hash__(self) -> int:
        return self._number


class _Loop(asyncio.SelectorEventLoop):
    def __init__(self) -> None:
        self._turns, self._woken = _Selector(), Notifier()
        self._turns.loop, numbers = self, itertools.count()
        super().__init__(self._turns)
        self.set_task_factory(
            lambda loop, work, **how: _Task(next(numbers), work, loop=loop, **how)
        )

    def time(self) -> float:
        return trio.current_time()

    def call_soon_threadsafe(self, *arguments: Any, **options: Any) -> Any:  # type: ignore[override]
        self._woken.notify()
        return self.call_soon(*arguments, **options)

    async def run_until(self, future: asyncio.Future[Any]) -> None:
        while not future.done():
            await trio.lowlevel.checkpoint()
            self.run_forever()
            if (seconds := self._turns.timeout) != 0:
                await self._woken.wait(*([self.time() + seconds] if seconds else []))


async def run_on_asyncio(scheduler: Callable[[Any], Awaitable[T]], coordinator: Coordinator) -> T:
    """Run the scheduler as `asyncio.run` would. Cancelling this cancels it."""

    async def main() -> T:
        return await scheduler(aio.Runtime(Portal(coordinator.platform.nursery), coordinator))

    with contextlib.closing(_Loop()) as loop:
        task = loop.create_task(main())
        try:
            await loop.run_until(task)
        finally:
            with trio.CancelScope(shield=True):
                if left := sorted(asyncio.all_tasks(loop), key=hash):
                    for each in left:
                        each.cancel()
                    await loop.run_until(asyncio.gather(*left, return_exceptions=True))
                await loop.run_until(loop.create_task(loop.shutdown_asyncgens()))
                if not task.cancelled():
                    task.exception()  # asyncio would log one that nobody has looked at.
        return task.result()
