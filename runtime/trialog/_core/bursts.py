"""Bursts: quick steps that follow each other in the worker, with one request for them all.

A round trip to the coordinator takes longer than a small batch. So a request names how many steps
of the same size come next, and the worker goes on to them as it answers each. The log gets the
same events as it would one step at a time.
"""

from collections.abc import Iterable, Iterator

from trialog_wire.events import Answer
from trialog_wire.messages import Command, Execute, Result
from trialog_wire.workloads import Trained, Workload

_LONGEST_SECONDS = 0.1
"""What needs the worker between two steps, such as a hook or the end of a call, waits this long."""
_MOST_READ_AHEAD = 256


def next_step(step: Workload) -> Workload:
    first = step.total_batches_processed + step.num_batches
    return Workload(step.kind, step.step_id + 1, step.num_batches, first, step.origin)


def sequel(command: Command, result: Result, seconds: float) -> Execute | None:
    """What a worker goes on to by itself, so many seconds after the request came."""
    if not (isinstance(command, Execute) and command.more and seconds < _LONGEST_SECONDS):
        return None
    if not isinstance(result, Trained) or result.stop_requested:
        return None
    return Execute(next_step(command.workload), command.replaying, more=command.more - 1)


def logged_bursts(answers: Iterable[Answer]) -> Iterator[tuple[Answer, int]]:
    """Each answer, with how many steps of its burst follow it."""
    burst: list[Answer] = []
    for answer in answers:
        if burst and not (len(burst) < _MOST_READ_AHEAD and _follows(answer, burst[-1])):
            yield from zip(burst, reversed(range(len(burst))), strict=True)
            burst = []
        burst.append(answer)
    yield from zip(burst, reversed(range(len(burst))), strict=True)


def _follows(answer: Answer, earlier: Answer) -> bool:
    are_whole = isinstance(answer.response, Trained) and isinstance(earlier.response, Trained)
    return are_whole and answer.workload == next_step(earlier.workload)
