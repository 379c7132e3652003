"""The checkpoints of one worker: which is being written, and when the next is due."""

import math

from attrs import define

from trialog._core import intervals, restarts
from trialog._core.state import State
from trialog_wire.workloads import Failure, Position

_LEAST_WAIT = 0.5


@define
class Write:
    """A snapshot that the worker holds, until it is committed or a later one takes its place."""

    uuid: str
    position: Position
    automatic: bool
    tries: int = 0
    failure: Failure | None = None
    """Why the latest try failed. None while that is under way."""


class Writes:
    """Its clock is the worker's seconds of work since the last snapshot, so it stops when idle."""

    def __init__(self, restored: Position) -> None:
        self.saved = restored
        """Where the last snapshot was taken."""
        self.current: Write | None = None
        self.attempt = 0
        """The number of the latest try at any write."""
        self.failures = 0
        """The tries that have failed since the last commit."""
        self.unsaved_seconds = 0.0
        self._tried_at = self._retry_at = 0.0

    def begin(self, write: Write) -> None:
        """The worker has taken this snapshot, or holds it still, and has begun to write it."""
        if write is not self.current:
            self.current, self.saved, self.unsaved_seconds = write, write.position, 0.0
        write.tries, write.failure = write.tries + 1, None
        self._tried_at = self.unsaved_seconds

    def fail(self, write: Write, failure: Failure) -> None:
        write.failure, self.failures = failure, self.failures + 1
        self._retry_at = self.unsaved_seconds + restarts.backoff(self.failures)

    def succeed(self) -> None:
        self.current, self.failures = None, 0

    def is_overdue(self, state: State) -> bool:
        return round(intervals.checkpoint_interval(state) - self.unsaved_seconds, 6) <= 0

    def seconds_to_attention(self, state: State) -> float:
        """The work until a checkpoint is due, a write is to be tried again, or one has stalled."""
        due = intervals.checkpoint_interval(state)
        if self.current and self.current.failure:
            due = self._retry_at
        elif self.current:
            hang_timeout = state.settings.recovery.hang_timeout or math.inf
            due = max(due, self._tried_at + min(intervals.stall_seconds(state), hang_timeout))
        return round(due - self.unsaved_seconds, 6)  # A shorter wait may not move a clock.

    def seconds_to_stall(self, state: State) -> float:
        """How long to wait for the write. A second try may take until the hang timeout."""
        if self.failures:
            return math.inf
        spent = self.unsaved_seconds - self._tried_at
        return max(intervals.stall_seconds(state) - spent, _LEAST_WAIT)
