"""Virtual time, which passes only when no task can run."""

import heapq
import itertools
import math
from collections.abc import Callable
from typing import Any

import trio

from trialog._coordinator.notifier import Notifier


class VirtualClock(trio.abc.Clock):
    """A clock that jumps ahead when all tasks wait, like trio's `MockClock` with autojump.

    It also has alarms, which cost less than a cancel scope.
    """

    def __init__(self, now: float = 0.0) -> None:
        self._now = now
        self._alarms: list[tuple[float, int, Callable[[], None]]] = []
        self._numbers = itertools.count()

    def start_clock(self) -> None:
        self._runner: Any = trio._core._run.GLOBAL_RUN_CONTEXT.runner

    def current_time(self) -> float:
        return self._now

    def deadline_to_sleep_time(self, deadline: float) -> float:
        """Jump to the next deadline or alarm. trio calls this once every task is blocked."""
        if self._runner.entry_queue.size():  # Work is queued, such as an async generator to close.
            return 0.0
        due = max(self._now, min(deadline, self._alarms[0][0] if self._alarms else math.inf))
        if due == math.inf or (due > self._now and self._runner.waiting_for_idle):
            return math.inf  # `wait_all_tasks_blocked` comes before time passes.
        self._now = due
        while self._alarms and self._alarms[0][0] <= due:
            heapq.heappop(self._alarms)[2]()
        return 0.0

    def at(self, time: float, alarm: Callable[[], None]) -> None:
        """Call `alarm` at `time`. Alarms for one time go off in the order they were set."""
        heapq.heappush(self._alarms, (time, next(self._numbers), alarm))

    async def sleep(self, seconds: float) -> None:
        if seconds <= 0:
            await trio.lowlevel.checkpoint()
        else:
            self.at(self._now + seconds, (notifier := Notifier()).notify)
            await notifier.wait()
