"""Sends a trial that another process runs or has run, for `trialog metrics --track`."""

import os
import sys
import time
from collections.abc import Sequence

import trio

from trialog._errors import ConfigError, TrialogError
from trialog._inspect import following
from trialog._store.folder import Folder
from trialog._store.urls import Url
from trialog._tracking.delivery import Delivery
from trialog._tracking.job import Extent, Job, require_clients

_POLL_SECONDS = 0.1


def send_trial(folder: Folder, trackers: Sequence[str], follow: bool) -> None:
    """Send the log as it is, or with `follow` until the trial stops running.

    Raises `TrialogError` if a tracker has not got it all, once the others have.
    """
    require_clients(trackers)
    local = None if isinstance(folder.path, Url) else str(folder.path)
    if local is None and "tensorboard" in trackers:
        raise ConfigError(
            "In a bucket, only the process that runs a trial can write to its output/. "
            "Use --tensorboard OUT, or give --track to `trialog run` or `trialog resume`."
        )
    deliveries = [Delivery(Job(name, str(folder.path), local), os.environ) for name in trackers]
    try:
        trio.run(_deliver, _FollowedLog(folder), deliveries, follow)
    except BaseExceptionGroup as group:
        raise group.exceptions[0] from None
    if shortfalls := [each.shortfall() for each in deliveries if each.problem]:
        raise TrialogError("\n".join(shortfalls))


async def _deliver(log: "_FollowedLog", deliveries: list[Delivery], follow: bool) -> None:
    if not follow:
        log.read(follow)
    async with trio.open_nursery() as nursery:
        for each in deliveries:
            nursery.start_soon(each.run, lambda: log.extent)
        if follow:
            await trio.to_thread.run_sync(log.read, follow, abandon_on_cancel=True)
        for each in deliveries:
            each.end_soon()


class _FollowedLog:
    """How far a log goes, as a thread reads it."""

    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        self.extent = Extent(0, False)

    def read(self, follow: bool) -> None:
        folder = self._folder
        for each in following.follow(folder, _wait) if follow else following.transitions(folder):
            self.extent = Extent(each.event.seq + 1, False)
        # A sender may wait for another, which sends more. Stopping short of that would undo it.
        self.extent = Extent(sys.maxsize, True)


def _wait() -> None:
    trio.from_thread.check_cancelled()
    time.sleep(_POLL_SECONDS)
