"""A trial's events as they are logged, across restarts of its writer."""

import contextlib
import itertools
import logging
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

from trialog._core.state import State
from trialog._errors import LogCorrupted
from trialog._store.folder import Folder
from trialog._store.log import LogReader
from trialog_wire.events import Event, TrialHalted, TrialOpened, TrialResumed
from trialog_wire.frames import Cursor

PATIENCE = 30.0
"""Seconds for which a new coordinator is awaited, once the one that was followed has died."""

_log = logging.getLogger("trialog")


class Transition(NamedTuple):
    event: Event
    before: State | None
    after: State


def transitions(folder: Folder) -> Iterator[Transition]:
    """The events that are in the log now."""
    return _Tail(folder).read()


def follow(
    folder: Folder, wait: Callable[[], None], patience: float = PATIENCE
) -> Iterator[Transition]:
    """Events until the trial stops running. `wait` is called whenever there are none to give.

    If the log loses its end, to a power loss or a repair, `seq` goes back.
    """
    tail, deadline, was_alive, halted = _Tail(folder), 0.0, False, False
    while True:
        # Asked first, so that all that a departed writer logged is read after it.
        is_alive = folder.is_locked()
        for transition in tail.read():
            if isinstance(transition.event, TrialOpened | TrialResumed):
                halted = False
            elif isinstance(transition.event, TrialHalted):
                is_retry = (
                    transition.before
                    and transition.before.has_ended
                    and not transition.after.has_ended
                )
                halted = not is_retry
            yield transition
        if halted:
            return
        if not is_alive and not folder.is_locked():
            if tail.state is None or tail.state.status != "running":
                return
            if was_alive:
                deadline = time.monotonic() + patience
                _log.warning(
                    "The trial's coordinator has died. Waiting %g s for another.", patience
                )
            if time.monotonic() >= deadline:
                return
        was_alive = is_alive
        wait()


class _Tail:
    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        self._last: Event | None = None
        self._last_at = Cursor()
        self.state: State | None = None

    def read(self) -> Iterator[Transition]:
        reader = LogReader(self._folder.disk, self._folder.log, self._last_at)
        events, lost = reader.read(), None
        if self._last and not _begins_with(events, self._last):
            reader = LogReader(self._folder.disk, self._folder.log)
            events, lost, self.state = reader.read(), self._last, None
        at = reader.offset
        for event in events:
            before, self.state = self.state, self._folder.fold(self.state, event)
            self._last, self._last_at, at = event, Cursor(at, event.seq), reader.offset
            if lost is None or event.seq > lost.seq or event.time > lost.time:
                yield Transition(event, before, self.state)
        if self.state is None:
            raise self._folder.no_events()


def _begins_with(events: Iterator[Event], known: Event) -> bool:
    with contextlib.suppress(LogCorrupted):  # Real damage shows again when read from the top.
        for event in itertools.islice(events, 1):
            return (event.seq, event.time) == (known.seq, known.time)
    return False
