"""A trio loop on a thread of its own, for hosts that use asyncio or plain threads."""

import contextlib
import functools
import threading
from collections import deque
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import Future
from typing import Any, Generic, TypeVar

import trio

from trialog._errors import RUNTIME_IS_CLOSED, TrialogError

T = TypeVar("T")

Manager = contextlib.AbstractAsyncContextManager[T]


class Job(Generic[T]):
    """One call in the trio loop, as another thread sees it. If cancelled, its result is None."""

    def __init__(self, portal: "Portal") -> None:
        self.future: Future[T] = Future()
        self.future.set_running_or_notify_cancel()
        self._portal = portal
        self._scope = trio.CancelScope()

    def cancel(self) -> None:
        self._portal.soon(self._scope.cancel)

    async def run(self, work: Callable[[], Awaitable[T]]) -> None:
        result: Any = None
        try:
            with self._scope:
                result = await work()
        except trio.Cancelled:
            self.future.set_exception(TrialogError(RUNTIME_IS_CLOSED))
            raise
        except BaseException as error:
            self.future.set_exception(error)
        else:
            self.future.set_result(result)


class OpenBlock(Generic[T]):
    """An `async with` block in the loop, entered and left from outside it."""

    def __init__(self, portal: "Portal", manager: Callable[[], Manager[T]]) -> None:
        self.entered: Future[T] = Future()
        self.entered.set_running_or_notify_cancel()
        self._portal = portal
        self._leaving = trio.Event()
        self._job = portal.start(lambda: self._hold(manager))
        self._job.future.add_done_callback(self._explain_no_entry)

    def leave(self, error: BaseException | None) -> Future[None]:
        """Leave the block, and return a future for that. After an interrupt, cancel it."""
        if error is None or isinstance(error, Exception):
            self._portal.soon(self._leaving.set)
        else:
            self._job.cancel()
        return self._job.future

    async def _hold(self, manager: Callable[[], Manager[T]]) -> None:
        async with manager() as value:
            self.entered.set_result(value)
            await self._leaving.wait()

    def _explain_no_entry(self, ended: Future[None]) -> None:
        if not self.entered.done():
            self.entered.set_exception(ended.exception() or TrialogError(RUNTIME_IS_CLOSED))


class Portal:
    """Takes work for a trio loop from any thread."""

    def __init__(self, nursery: trio.Nursery | None = None) -> None:
        """Work runs in the caller's `nursery`, or else in a new loop on a thread of its own."""
        self._started: Future[tuple[trio.lowlevel.TrioToken, trio.Nursery]] = Future()
        self._guard = threading.Lock()
        self._closed = False
        self._unstarted: deque[Callable[[], Awaitable[None]]] = deque()
        # Off the main thread, trio leaves the host's signal handling alone.
        self._thread = threading.Thread(target=trio.run, args=(self._serve,), daemon=True)
        if nursery:
            self._started.set_result((trio.lowlevel.current_trio_token(), nursery))
        else:
            self._thread.start()
        self._token, self._nursery = self._started.result()

    def start(self, work: Callable[[], Awaitable[T]]) -> Job[T]:
        job: Job[T] = Job(self)
        with self._guard:
            if self._closed:
                raise TrialogError(RUNTIME_IS_CLOSED)
            self._unstarted.append(functools.partial(job.run, work))
            self._token.run_sync_soon(self._nursery.start_soon, self._run_oldest)
        return job

    def call(self, work: Callable[..., Awaitable[T]], *arguments: object) -> T:
        """Block until the work has been done in the loop. An interrupt cancels it."""
        job = self.start(functools.partial(work, *arguments))
        try:
            return job.future.result()
        finally:
            if not job.future.done():
                job.cancel()

    @contextlib.contextmanager
    def enter(self, manager: Callable[[], Manager[T]]) -> Iterator[T]:
        """An `async with` block of the loop, as a blocking one."""
        block = OpenBlock(self, manager)
        try:
            yield block.entered.result()
        except BaseException as error:
            block.leave(error).exception()
            raise
        block.leave(None).result()

    def soon(self, action: Callable[[], object]) -> None:
        with contextlib.suppress(trio.RunFinishedError):
            self._token.run_sync_soon(action)

    def close(self) -> None:
        with self._guard:
            self._closed = True
            self.soon(self._nursery.cancel_scope.cancel)
        self._thread.join()

    async def _run_oldest(self) -> None:
        """Run the oldest job. trio starts tasks in random order, and calls must begin in theirs."""
        await self._unstarted.popleft()()

    async def _serve(self) -> None:
        async with trio.open_nursery() as nursery:
            self._started.set_result((trio.lowlevel.current_trio_token(), nursery))
            await trio.sleep_forever()
