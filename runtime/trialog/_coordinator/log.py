"""A log as the event loop uses it: appends are immediate, and syncs are shared and off the loop."""

import contextlib
import copy
import itertools
import logging
from collections import deque
from collections.abc import Awaitable, Callable, Iterator
from typing import Self

import trio

from trialog._coordinator.notifier import Notifier
from trialog._coordinator.platform import Collector, Platform
from trialog._core.fold import apply
from trialog._core.state import State
from trialog._errors import ConfigError, StorageError, TrialogError
from trialog._store.folder import Folder
from trialog._store.log import LogWriter
from trialog_wire.events import Event, Halt, TrialHalted, TrialResumed

_READ_AT_ONCE = 256


class AsyncLog:
    """A log's writer, for tasks. Those that sync at the same time share one call to the disk."""

    def __init__(self, platform: Platform, writer: LogWriter) -> None:
        self.platform = platform
        self._writer = writer
        self._is_syncing = False
        self._sync_started = False
        self._advanced = Notifier()
        self._closed = False
        self._behind = trio.CancelScope()
        self.collectors: list[Collector] = []

    @property
    def count(self) -> int:
        return self._writer.count

    @property
    def synced(self) -> int:
        """How many events are on disk."""
        return self._writer.synced

    @property
    def is_closed(self) -> bool:
        return self._closed

    @property
    def is_writable(self) -> bool:
        return self._writer.error is None

    def check(self) -> None:
        """Raise unless the log is still this writer's. This blocks on the disk."""
        self._writer.check()

    async def confirm(self) -> None:
        """As `check`, but off the event loop, and with a request if that takes one."""
        await self.platform.offload(self._writer.confirm)

    def append(self, event: Event) -> Event:
        return self._writer.append(event, self.platform.now())

    async def sync(self, *, with_files: bool = False) -> None:
        """Return once everything appended so far is on disk.

        A bucket gets the trial's files with the events. `with_files` sends them even with none.
        """
        wanted, is_forced = self._writer.count, with_files and self._writer.lag > 0
        if self._writer.synced < wanted or is_forced:
            await self._until_no_sync()
        if self._writer.synced < wanted or is_forced:
            if self._closed:
                raise TrialogError(f"{self._writer.path} was closed before it was synced.")
            self._is_syncing = True
            try:
                await self._sync()
            finally:
                self._is_syncing = False
                self._advanced.notify()
            if self._writer.lag:
                self._start(self._keep_up)
        if self._writer.error:
            raise copy.copy(self._writer.error)

    def sync_soon(self) -> None:
        """Begin a sync in the background, unless one is under way or none is needed."""
        if self._writer.synced < self._writer.count:
            self._start(self._keep_up if self._writer.lag else self.sync)

    async def seal(self) -> None:
        """Sync, and record that in the log, so that later damage is not taken for a torn tail."""
        await self.sync()
        self._writer.seal(self.platform.now())

    async def close_descriptors(self, *, keep_lock: bool) -> None:
        await self._until_no_sync()
        self._writer.close_descriptors(keep_lock=keep_lock)

    async def close(self) -> None:
        self._behind.cancel()
        while self._is_syncing or (self._sync_started and self._writer.lag):
            await self._advanced.wait()
        self._closed = True
        try:
            if self._writer.lag:
                with contextlib.suppress(TrialogError):
                    await self.platform.offload(self._writer.finish)
                    await self.platform.offload(self._writer.close)  # This trims the cache.
        finally:
            self._writer.close()
            self._advanced.notify()

    def read(
        self, since: int = 0, end: int | None = None, *, durable: bool = False
    ) -> Iterator[Event]:
        """The events from `since` until `end`, which is by default the present end of the log.

        With `durable`, that is the end of what is on disk. No file stays open between events.
        """
        reader = self._writer.reader(since)
        if end is None:
            end = self._writer.synced if durable else self.count
        while max(reader.seq, since) < end:
            try:
                with contextlib.closing(reader.read()) as unread:
                    events = list(itertools.islice(unread, min(_READ_AT_ONCE, end - reader.seq)))
                if not events:
                    raise StorageError(
                        f"{self._writer.path} was cut while it was open. Open it again."
                    )
            except TrialogError:
                if not self._closed:
                    self.check()  # The cause may be that the log is no longer ours.
                raise
            yield from (event for event in events if event.seq >= since)

    async def next_events(self, since: int) -> list[Event]:
        """Wait for events from `since` to be on disk. There are none once the log is closed."""
        await self.until_synced(since + 1)
        return list(itertools.islice(self.read(since, durable=True), _READ_AT_ONCE))

    async def until_synced(self, count: int) -> None:
        """Wait until so many events are on disk, or the log is closed."""
        await trio.lowlevel.checkpoint()
        while self._writer.synced < count and not self._closed:
            await self._advanced.wait()

    async def _until_no_sync(self) -> None:
        """Wait for a running sync. A trio lock would cost each sync a turn of the event loop."""
        while self._is_syncing:
            await self._advanced.wait()

    async def _sync(self) -> None:
        end = self._writer.end
        try:
            for collect in list(self.collectors):
                await collect()
        except StorageError as error:  # A later sync would succeed without those files.
            self._writer.error = self._writer.error or error
        await self.platform.offload(lambda: self._writer.sync(end))

    def _start(self, work: Callable[[], Awaitable[None]]) -> None:
        if not self._sync_started:
            self._sync_started = True
            self.platform.nursery.start_soon(self._work_behind, work)

    @trio.lowlevel.enable_ki_protection
    async def _work_behind(self, work: Callable[[], Awaitable[None]]) -> None:
        try:
            # The writer keeps the error, and gives it to whoever next appends or syncs.
            with contextlib.suppress(TrialogError):
                await work()
        finally:
            self._sync_started = False
            if self._writer.lag:
                self._advanced.notify()

    async def _keep_up(self) -> None:
        """Sync and tidy at the writer's pace, for as long as anything may be written."""
        if self._behind.cancel_called:
            return
        with trio.CancelScope() as self._behind:
            while True:
                await trio.sleep(self._writer.lag)
                with trio.CancelScope(shield=True):
                    await self.sync(with_files=True)
                    await self.platform.offload(self._writer.tidy)
                if not self._is_at_work() and self._writer.synced == self._writer.count:
                    return

    def _is_at_work(self) -> bool:
        return False


class EventFollower:
    """Iterates over past and live events. Unlike an async generator, it needs no closing."""

    def __init__(self, log: AsyncLog, since: int) -> None:
        if type(since) is not int:
            raise ConfigError(f"since is {since!r:.60}. Give the seq of an event.")
        self._log = log
        self._since = since
        self._ready: deque[Event] = deque()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Event:
        if not self._ready:
            self._ready.extend(await self._log.next_events(self._since))
        if not self._ready:
            raise StopAsyncIteration
        self._since = self._ready[0].seq + 1
        return self._ready.popleft()

    async def aclose(self) -> None:
        """Do nothing. This lets callers use `contextlib.aclosing`."""


class TrialLog(AsyncLog):
    """A trial's log, with the state that it folds to."""

    def __init__(self, platform: Platform, folder: Folder, writer: LogWriter, state: State) -> None:
        super().__init__(platform, writer)
        self.folder = folder
        self.state = state
        self.durable_state = state
        """The state as far as the log is on disk. Callers see only this."""
        self._warned: set[str] = set()

    def warn_once(self, text: str) -> None:
        """Tell the user something about this trial, unless it was told since the trial opened."""
        if text not in self._warned:
            self._warned.add(text)
            logging.getLogger("trialog").warning("%s", text)

    def append(self, event: Event) -> Event:
        logged = super().append(event)
        self.state = apply(self.state, logged)
        return logged

    def set_running(self) -> None:
        """Log that the trial has slots and work to do, unless its status says so already."""
        if self.state.status != "running":
            self.append(TrialResumed())

    def set_status(self, status: Halt) -> None:
        """Log that the trial has halted, unless it has this status already."""
        if status != self.state.status:
            self.append(TrialHalted(status, self.state.invalid_hp and self.state.failure))

    async def close(self) -> None:
        await self._until_no_sync()
        try:
            if not self.is_writable:
                with contextlib.suppress(TrialogError):  # The caller hears the first error.
                    await self.platform.offload(self._leave_usable)
        finally:
            await super().close()

    def _is_at_work(self) -> bool:
        return self.state.status == "running"

    def _leave_usable(self) -> None:
        """Mend a folder whose log or contents were deleted, so that it can be opened again."""
        if self.folder.disk.exists(self.folder.code(self.state.revision.code)):
            self._writer.restore_if_deleted()
        self.folder.mark_leftovers()

    def sync_now(self) -> None:
        """As `sync`, but it blocks the event loop."""
        self._writer.sync()
        self.durable_state = self.state
        self._advanced.notify()

    async def _sync(self) -> None:
        state, count = self.state, self.count
        await super()._sync()
        if self._writer.synced == count:  # Otherwise `sync_now` has set a later state meanwhile.
            self.durable_state = state
