"""How to bring a new worker to the end of the log, and how to tell that it got the same results."""

from collections.abc import Container, Iterator
from typing import Any

from attrs import frozen

from trialog._core.state import Checkpoint, State
from trialog_wire.codec import pack, same_bits, unpack
from trialog_wire.events import Answer, Diverged
from trialog_wire.workloads import Ended, Position, Response, Suspended, Trained


@frozen
class RestorePlan:
    """Restore `checkpoint` under `revision`, then repeat the answers from `start` to `end`.

    If a later revision begins at `end`, the worker saves there and the next plan goes on from it.
    """

    checkpoint: Checkpoint | None
    revision: int
    start: Position
    end: Position


def restore_plan(state: State, broken_revisions: Container[int] = ()) -> RestorePlan:
    """Plan how a new worker catches up from the newest usable checkpoint, or from the start.

    The workloads of a revision in `broken_revisions` are repeated by the revision after it.
    """
    usable = [each for each in state.checkpoints if each.position >= state.fresh]
    checkpoint = usable[-1] if usable else None
    start = checkpoint.position if checkpoint else state.fresh
    last = len(state.revisions) - 1
    for index, successor in enumerate(state.revisions[1:]):
        if start < successor.since and index not in broken_revisions:
            return RestorePlan(checkpoint, index, start, successor.since)
    return RestorePlan(checkpoint, last, start, state.position)


def what_is_saved(state: State) -> str:
    """A sentence that tells the user whether a preempted trial will have to repeat any work."""
    trained = max(state.steps_completed, state.streak.furthest if state.streak.count else 0)
    if (saved := restore_plan(state).start.batches) >= trained:
        return "The work is saved."
    return f"No checkpoint holds the work from batch {saved} on, so it will be done again."


def rows_between(response: Trained | Suspended, start: int, end: int) -> Suspended:
    """Cut a step's response down to a suspension after `end` batches, with rows from `start` on.

    Both count from the step's first batch.
    """
    first = first_row(response)
    rows = slice(start - first, end - first)
    columns = {name: each[rows] for name, each in unpack(response.batch_metrics).items()}
    return Suspended(end, pack(columns), start)


def first_row(response: Response | Suspended) -> int:
    """The offset in its step of the first batch that a response has metrics for."""
    return response.first_row if isinstance(response, Suspended) else 0


def position_after(answer: Answer) -> Position:
    workload, response = answer.workload, answer.response
    done = response.batches_done if isinstance(response, Suspended) else workload.num_batches
    return Position(answer.seq, workload.total_batches_processed + done)


def divergence(answer: Answer, repeated: Response | Suspended) -> Diverged | None:
    """The first value in which a repeated workload differs from the logged one."""
    skipped = first_row(answer.response)
    first_batch = answer.workload.total_batches_processed + skipped
    if skipped and isinstance(repeated, Suspended):
        repeated = rows_between(repeated, skipped, repeated.batches_done)
    for offset, name, old, new in _pairs(answer.response, repeated, answer.workload.num_batches):
        if not same_bits(old, new):
            return Diverged(first_batch + offset, name, old, new)
    return None


def _pairs(old: Any, new: Any, num_batches: int) -> Iterator[tuple[int, str, object, object]]:
    """Yield the offset, name, old value and new value of each result to compare, in batch order."""
    if isinstance(old, Trained | Suspended) and old.batch_metrics != new.batch_metrics:
        columns = unpack(old.batch_metrics), unpack(new.batch_metrics)
        names = list(columns[0] | columns[1])
        rows = old.batches_done - old.first_row if isinstance(old, Suspended) else num_batches
        for i in range(rows):
            for name in names:
                a, b = (each[name][i] if name in each else None for each in columns)
                yield i, name, a, b
    if isinstance(old, Suspended | Ended):
        return
    last = max(num_batches - 1, 0)
    field = "avg_metrics" if isinstance(old, Trained) else "validation_metrics"
    old_metrics, new_metrics = getattr(old, field), getattr(new, field)
    for name in old_metrics | new_metrics:
        if name not in old.timed and name not in new.timed:
            yield last, name, old_metrics.get(name), new_metrics.get(name)
    yield last, "num_inputs", old.num_inputs, new.num_inputs
    yield last, "stop_requested", old.stop_requested, new.stop_requested
