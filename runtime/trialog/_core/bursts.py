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
"""A burst starts no step after this long, since a hook or the end of a call may be waiting."""
_MOST_READ_AHEAD = 256


def next_step(step: Workload) -> Workload:
    """The step of the same size that follows this one."""
    first = step.total_batches_processed + step.num_batches
    return Workload(step.kind, step.step_id + 1, step.num_batches, first, step.origin)


def next_in_burst(command: Command, result: Result, seconds: float) -> Execute | None:
    """The next step of a burst, which the worker runs unasked, or None if the burst is over.

    `seconds` is the time since the worker received the burst's request.
    """
    if not (isinstance(command, Execute) and command.more and seconds < _LONGEST_SECONDS):
        return None
    if not isinstance(result, Trained) or result.stop_requested or result.then != "batch":
        return None
    step = next_step(command.workload)
    return Execute(step, command.replaying, more=command.more - 1, logged=command.logged)


def logged_bursts(answers: Iterable[Answer]) -> Iterator[tuple[Answer, int]]:
    """Group logged answers into bursts, and yield each with how many of its burst follow it."""
    burst: list[Answer] = []
    for answer in answers:
        if burst and not (len(burst) < _MOST_READ_AHEAD and _follows(answer, burst[-1])):
            yield from zip(burst, reversed(range(len(burst))), strict=True)
            burst = []
        burst.append(answer)
    yield from zip(burst, reversed(range(len(burst))), strict=True)


def _follows(answer: Answer, earlier: Answer) -> bool:
    responses = answer.response, earlier.response
    are_whole = all(isinstance(each, Trained) and each.then == "batch" for each in responses)
    return are_whole and answer.workload == next_step(earlier.workload)
