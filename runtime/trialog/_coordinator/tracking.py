"""Keeps an open trial's trackers up with the part of its log that is on disk."""

import logging
from collections.abc import Mapping

import trio

from trialog._coordinator.log import TrialLog
from trialog._tracking.delivery import Delivery
from trialog._tracking.job import Extent, Job

_CLOSING_SECONDS = 30.0
_HURRIED_SECONDS = 5.0
_LINGER_SECONDS = 10.0


class TrialTracking:
    """A trial has senders while it runs and a little longer, so an idle one costs no process."""

    def __init__(self, log: TrialLog, env: Mapping[str, str]) -> None:
        folder, access = log.folder, log.folder.access()
        env = {**env, **(access.variables if access else {})}
        self._feeds = [
            _Feed(log, Delivery(Job(name, str(folder.path), str(folder.local)), env))
            for name in log.state.settings.track
        ]
        self._log = log
        self._seconds = _CLOSING_SECONDS
        for feed in self._feeds:
            log.platform.nursery.start_soon(feed.run)

    def hurry(self) -> None:
        """Wait less at the close, since the program has been told to end."""
        self._seconds = _HURRIED_SECONDS

    async def begin_closing(self) -> None:
        """Start the senders' last seconds. Call this while the trial has its lock."""
        if self._log.state.status == "preempted":
            self.hurry()
        for feed in self._feeds:
            feed.close_within(self._seconds)
        for feed in self._feeds:
            # A bucket gets output/ from the log's writer, which must outlast this sender.
            if self._log.folder.lag and feed.tracker == "tensorboard":
                await feed.done.wait()

    async def wait(self) -> None:
        """Return once each tracker has the whole log, or has been given up with a warning."""
        for feed in self._feeds:
            await feed.done.wait()


class _Feed:
    """The task that serves one tracker."""

    def __init__(self, log: TrialLog, delivery: Delivery) -> None:
        self._log, self._delivery = log, delivery
        self.tracker = delivery.job.tracker
        self.done = trio.Event()
        self._whole, self._idling = trio.CancelScope(), trio.CancelScope()
        self._seconds: float | None = None
        self._ran_at, self._as_opened = trio.current_time(), log.synced

    def close_within(self, seconds: float) -> None:
        self._seconds, self._whole.deadline = seconds, trio.current_time() + seconds
        self._idling.cancel()
        self._delivery.end_soon()

    @trio.lowlevel.enable_ki_protection
    async def run(self) -> None:
        is_complete = False
        try:
            with self._whole:
                is_complete = await self._keep_up()
            if not is_complete:
                late = f"It was not done {self._seconds:g} s after the trial closed."
                logging.getLogger("trialog").warning("%s", self._delivery.shortfall(late))
        finally:
            self.done.set()

    async def _keep_up(self) -> bool:
        sent, known = 0, self._as_opened
        while True:
            with trio.CancelScope() as self._idling:
                if self._seconds is None:
                    await self._log.until_synced(known + 1)
            state = self._log.durable_state
            has_begun = state.starts > 0 or state.status != "paused"
            if self._seconds is not None and (sent >= self._log.synced or not has_begun):
                return True
            self._ran_at = trio.current_time()
            if (delivered := await self._delivery.run(self._extent)) is None:
                return False
            sent = known = delivered

    def _extent(self) -> Extent:
        if self._log.durable_state.status == "running":
            self._ran_at = trio.current_time()
        is_idle = trio.current_time() - self._ran_at > _LINGER_SECONDS
        return Extent(self._log.synced, is_idle or self._seconds is not None)
