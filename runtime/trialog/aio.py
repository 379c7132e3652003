"""The runtime for asyncio. Each method is the twin of `trialog.open_runtime`'s."""

import asyncio
import contextlib
import functools
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Mapping
from concurrent.futures import Future
from pathlib import Path
from typing import Any, TypeVar

from trialog._coordinator import runtime, trial
from trialog._coordinator.portal import Manager, Portal, Stay
from trialog._core.placement import SlotSpec
from trialog._store.branch import At
from trialog._store.config import ConfigLike, StrPath
from trialog._store.views import Outcome, SavedCheckpoint, StepResult, TrialState, ValidationResult
from trialog_wire.events import Event

__all__ = ["Runtime", "Trial", "open_runtime"]

_T = TypeVar("_T")


async def _wait(
    portal: Portal, work: Callable[..., Awaitable[_T]], *args: Any, **options: Any
) -> _T:
    job = portal.start(functools.partial(work, *args, **options))
    try:
        return await asyncio.wrap_future(job.future)
    finally:
        if not job.future.done():
            job.cancel()


async def _outlast(future: Future[None]) -> None:
    """Wait even if cancelled, so that a block that has been left holds no lock or process."""
    cancelled = None
    while not future.done():
        try:
            with contextlib.suppress(Exception):
                await asyncio.wrap_future(future)
        except asyncio.CancelledError as error:
            cancelled = error
    if cancelled:
        raise cancelled


@contextlib.asynccontextmanager
async def _inside(portal: Portal, manager: Callable[[], Manager[_T]]) -> AsyncIterator[_T]:
    stay = Stay(portal, manager)
    try:
        yield await asyncio.wrap_future(stay.entered)
    except BaseException as error:
        await _outlast(stay.leave(error))
        raise
    await _outlast(left := stay.leave(None))
    left.result()


class Trial:
    def __init__(self, portal: Portal, inner: trial.Trial) -> None:
        self._portal = portal
        self._inner = inner

    @property
    def path(self) -> Path:
        return self._inner.path

    @property
    def state(self) -> TrialState:
        return self._inner.state

    async def run(self, until: trial.Until = None) -> Outcome:
        return await _wait(self._portal, self._inner.run, until)

    async def train(self, num_batches: int) -> StepResult:
        return await _wait(self._portal, self._inner.train, num_batches)

    async def validate(self) -> ValidationResult:
        return await _wait(self._portal, self._inner.validate)

    async def checkpoint(self) -> SavedCheckpoint:
        return await _wait(self._portal, self._inner.checkpoint)

    async def drive(self, stream: Iterable[object], name: str = "main") -> Any:
        return await _wait(self._portal, self._inner.drive, stream, name)

    async def pause(self) -> None:
        await _wait(self._portal, self._inner.pause)

    async def stop(self) -> None:
        await _wait(self._portal, self._inner.stop)

    def preempt(self) -> None:
        self._portal.soon(self._inner.preempt)

    async def events(self, since: int = 0) -> AsyncIterator[Event]:
        while events := await _wait(self._portal, self._inner._ledger.next_events, since):
            for event in events:
                yield event
            since = events[-1].seq + 1


class Runtime:
    def __init__(self, portal: Portal, inner: runtime.Runtime) -> None:
        self._portal = portal
        self._inner = inner

    @property
    def records(self) -> Mapping[str, Any]:
        return self._inner.records

    @contextlib.asynccontextmanager
    async def open_trial(
        self, path: StrPath, config: ConfigLike | None = None, **options: Any
    ) -> AsyncIterator[Trial]:
        opening = functools.partial(self._inner.open_trial, path, config, **options)
        async with _inside(self._portal, opening) as inner:
            yield Trial(self._portal, inner)

    async def fork(self, source: StrPath, target: StrPath, at: At = None, **options: Any) -> None:
        await _wait(self._portal, self._inner.fork, source, target, at, **options)

    async def record(self, key: str, value: _T) -> _T:
        return await _wait(self._portal, self._inner.record, key, value)


@contextlib.asynccontextmanager
async def open_runtime(slots: SlotSpec = None, **options: Any) -> AsyncIterator[Runtime]:
    with contextlib.closing(Portal()) as portal:
        async with _inside(portal, lambda: runtime.open_runtime(slots, **options)) as inner:
            yield Runtime(portal, inner)
