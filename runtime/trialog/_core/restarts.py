"""When to replace a failed worker, and when to give up."""

from trialog._core.settings import Settings
from trialog._core.state import Streak
from trialog_wire.events import Halt
from trialog_wire.workloads import Failure

_FIRST_DELAY = 0.25
_LONGEST_DELAY = 30.0


def extend(streak: Streak, failure: Failure, steps_completed: int) -> Streak:
    reached = max(steps_completed, failure.batch_idx or 0)
    return Streak(
        count=1 if reached > streak.furthest else streak.count + 1,
        furthest=max(reached, streak.furthest),
        last=failure,
        repeated=streak.count > 0 and streak.last is not None and same(streak.last, failure),
    )


def same(a: Failure, b: Failure) -> bool:
    """Messages are left out, since they may hold addresses or sizes of free memory."""
    return (a.kind, a.type, a.batch_idx) == (b.kind, b.type, b.batch_idx)


def verdict(streak: Streak, settings: Settings) -> Halt | None:
    """How the trial ends after this streak, or None to try again."""
    if streak.count == 0 or streak.last is None:
        return None
    kind = streak.last.kind
    reproducible = kind == "misuse" or (streak.repeated and kind in ("exception", "out_of_memory"))
    if not reproducible and streak.count <= settings.max_restarts:
        return None
    return "out_of_memory" if kind == "out_of_memory" else "failed"


def delay(streak: Streak) -> float:
    """Seconds to wait before the next start."""
    if streak.count <= 1:
        return 0.0
    return min(_FIRST_DELAY * 2.0 ** min(streak.count - 2, 32), _LONGEST_DELAY)
