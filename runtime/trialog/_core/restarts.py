"""When to replace a failed worker, and when to give up."""

import signal

from trialog._core.config.settings import Settings
from trialog._core.state import FailureStreak, State
from trialog_wire.events import Halt
from trialog_wire.workloads import Failure, Position

_FIRST_DELAY = 0.25
_LONGEST_DELAY = 30.0
_OWN_FAILURES = ("misuse", "Diverged"), ("misuse", "ProtocolError"), ("transient", "StorageError")
"""The kind and type of each failure that trialog itself raises, and that is not blamed on code."""


def extend(
    streak: FailureStreak, failure: Failure, steps_completed: int, saved: Position | None
) -> FailureStreak:
    """The streak after one more failure. Its count restarts at 1 if the trial made progress.

    `saved` is the position of the newest checkpoint.
    """
    reached = max(steps_completed, failure.batch_idx or 0)
    is_progress = reached > streak.furthest or _is_catching_up(streak, failure, saved)
    return FailureStreak(
        count=1 if is_progress else streak.count + 1,
        furthest=max(reached, streak.furthest),
        last=failure,
        repeated=streak.count > 0
        and streak.last is not None
        and same_failure(streak.last, failure),
        saved=saved,
    )


def _is_catching_up(streak: FailureStreak, failure: Failure, saved: Position | None) -> bool:
    """Whether the worker left a later checkpoint, and did not die at the furthest batch again."""
    if saved is None or saved <= (streak.saved or Position(0, 0)):
        return False
    return failure.batch_idx is None or failure.batch_idx < streak.furthest


def same_failure(a: Failure, b: Failure) -> bool:
    """Whether two failures have the same kind, type and batch.

    Their messages are not compared, since those may hold addresses or sizes of free memory.
    """
    return (a.kind, a.type, a.batch_idx) == (b.kind, b.type, b.batch_idx)


def verdict(streak: FailureStreak, settings: Settings) -> Halt | None:
    """How the trial ends after this streak, or None to try again."""
    if streak.count == 0 or streak.last is None:
        return None
    kind = streak.last.kind
    reproducible = kind == "misuse" or (streak.repeated and kind in ("exception", "out_of_memory"))
    if not reproducible and streak.count <= settings.max_restarts:
        return None
    return "out_of_memory" if kind == "out_of_memory" else "failed"


def blames_code(state: State, failure: Failure) -> bool:
    """Whether a change of code could mend the failure.

    Only then may a later revision repeat the batches that an earlier one logged.
    """
    if is_kill(failure):  # Code that takes too much memory is killed on every try.
        return state.killed_at == state.position
    return (failure.kind, failure.type) not in _OWN_FAILURES


def is_kill(failure: Failure | None) -> bool:
    return failure is not None and failure.signal == signal.SIGKILL


def delay(streak: FailureStreak) -> float:
    """Seconds to wait before the next start."""
    return backoff(streak.count)


def backoff(failures: int) -> float:
    """Seconds to wait before the next try, after this many failures in a row."""
    if failures <= 1:
        return 0.0
    return min(_FIRST_DELAY * 2.0 ** min(failures - 2, 32), _LONGEST_DELAY)
