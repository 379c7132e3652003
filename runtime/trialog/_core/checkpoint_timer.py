"""The checkpoints of one launch of workers: which is being written, and when the next is due."""

import math
from typing import Literal

from attrs import define

from trialog._core import intervals, restarts
from trialog._core.state import State
from trialog_wire.workloads import Failure, Position

_LEAST_WAIT = 0.5


@define
class PendingWrite:
    """A snapshot that the workers hold, until it is committed or a later one takes its place."""

    uuid: str
    position: Position
    automatic: bool
    tries: int = 0
    failure: Failure | None = None
    """Why the latest try failed, or None while that try is under way."""


class CheckpointTimer:
    """Decides when to take a checkpoint, retry a failed write, or give up on a stalled one.

    Its clock is the seconds of work since the last snapshot, so it stands still for an idle trial.
    """

    def __init__(self, restored: Position, *, is_enabled: bool = True) -> None:
        self.saved = self._restored = restored
        """Where the last snapshot was taken."""
        self.write: PendingWrite | None = None
        self.failures = 0
        """How many tries have failed since the last commit."""
        self.is_enabled = is_enabled
        self._unsaved_seconds = self._tried_at = self._retry_at = 0.0

    def add_work(self, seconds: float) -> None:
        self._unsaved_seconds += seconds

    def write_began(self, write: PendingWrite) -> None:
        """Note that the workers have begun to write a new snapshot, or the same one again."""
        if write is not self.write:
            self.write, self.saved, self._unsaved_seconds = write, write.position, 0.0
        write.tries, write.failure = write.tries + 1, None
        self._tried_at = self._unsaved_seconds

    def write_failed(self, write: PendingWrite, failure: Failure) -> None:
        write.failure, self.failures = failure, self.failures + 1
        self._retry_at = self._unsaved_seconds + restarts.backoff(self.failures)

    def write_committed(self) -> None:
        self.write, self.failures = None, 0

    def cancel_write(self) -> None:
        self.write = None

    def urgent_save(self, state: State) -> int | None:
        """The batch count at which workers that keep dying must save, whatever the interval."""
        if not self.is_enabled:
            return None
        return intervals.urgent_save(state, self._restored, self.saved)

    def take_due(
        self, state: State, at: Position
    ) -> Literal["urgent save", "save", "retry"] | None:
        """What to do before the next workload, for workers at the position `at`.

        If a checkpoint is due but there is nothing new to save, this restarts the interval.
        """
        urgent, is_unsaved = self.urgent_save(state), at != self.saved
        if urgent is not None and at.batches >= urgent and is_unsaved:
            return "urgent save"
        if self.seconds_until_due(state) > 0:
            return None
        if is_unsaved and self._seconds_until(intervals.checkpoint_interval(state)) <= 0:
            return "save"
        if self.write and self.write.failure:
            return "retry"
        self._unsaved_seconds = 0.0
        return None

    def seconds_until_due(self, state: State) -> float:
        """The seconds of work until a checkpoint or a retry is due.

        While a write is under way, the next checkpoint is due only once that write has stalled.
        """
        due = intervals.checkpoint_interval(state)
        if self.write is None:
            return self._seconds_until(due) if self.is_enabled else math.inf
        if self.write.failure:
            return self._seconds_until(self._retry_at)
        hang_timeout = state.settings.recovery.hang_timeout or math.inf
        stalled_at = self._tried_at + min(intervals.stall_seconds(state), hang_timeout)
        return self._seconds_until(max(due, stalled_at))

    def seconds_until_stalled(self, state: State) -> float:
        """How long to wait for the current write before it counts as stalled.

        After a failed try this sets no limit, so only the hang timeout ends the wait.
        """
        if self.failures:
            return math.inf
        spent = self._unsaved_seconds - self._tried_at
        return max(intervals.stall_seconds(state) - spent, _LEAST_WAIT)

    def _seconds_until(self, due: float) -> float:
        # The result is rounded, since a shorter wait might not move a floating-point clock.
        return round(due - self._unsaved_seconds, 6)
