"""Running a trial's logged workloads again in a scratch copy, and saying whether they repeat."""

import contextlib
import functools
import os
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Literal

from attrs import evolve, frozen

from trialog._coordinator.incarnation import Manner
from trialog._coordinator.runtime import Runtime, real_runtime
from trialog._coordinator.trial import Trial
from trialog._core import restarts
from trialog._core.placement import Sole
from trialog._core.state import Checkpoint, State
from trialog._errors import ConfigError, InvalidHP, TrialFailed
from trialog._store.branch import Copying, write_copy
from trialog._store.config import StrPath
from trialog._store.folder import Folder
from trialog_wire import events
from trialog_wire.codec import unpack
from trialog_wire.messages import Probe
from trialog_wire.workloads import Failure, Workload

Watching = Callable[[Trial], contextlib.AbstractAsyncContextManager[object]]

_NON_FINITE = "NonFiniteLoss"
_FAULTS_THAT_FAIL = ("kill-worker", "hang", "raise", "out-of-memory", "disk-full", "torn-write")


@frozen
class Replay:
    """How a replay turned out."""

    result: Literal["identical", "reproduced", "not_reproduced", "diverged"]
    batch_idx: int | None
    sample_indices: list[Any] | None
    rank: int
    failure: Failure | None
    """What happened in the replay, which may be another failure than the logged one."""
    logged_failure: Failure | None
    injected: str | None
    """The fault that caused the logged failure, if one did."""
    diverged_at: int | None
    batches: int
    """How many the trial has behind it where the replay began."""


@frozen
class Wishes:
    start: int | None = None
    end: int | None = None
    debug: bool = False
    rank: int | None = None
    first_nan: bool = False
    current_code: bool = False


@frozen
class _Quarry:
    """What went wrong in the log, and the workload to run after those that were answered."""

    failure: Failure | None = None
    workload: Workload | None = None
    injected: str | None = None


async def replay(path: StrPath, wishes: Wishes, watching: Watching) -> Replay:
    with _console() as console:
        async with real_runtime(Sole(), inherited=console) as runtime:
            return await replay_on(runtime, console, path, wishes, watching)


async def replay_on(
    runtime: Runtime, console: list[int], path: StrPath, wishes: Wishes, watching: Watching
) -> Replay:
    source = runtime._folder(path)
    state = source.read_state()
    quarry = _quarry(source, state, wishes)
    copying, hunt_from = _extent(state, quarry, wishes)
    failure = quarry.failure
    expected = None if failure or copying.end < state.steps_completed else state.saved
    rank = wishes.rank if wishes.rank is not None else failure.rank if failure else 0
    with tempfile.TemporaryDirectory(prefix="trialog-replay-") as scratch:
        probe = Probe(console, wishes.debug, rank, scratch, hunt_from=hunt_from)
        if failure:
            stack = failure.traceback if failure.kind in ("exit", "hang") else ""
            probe = evolve(probe, batch_idx=failure.batch_idx, stack=stack)
        manner = Manner(True, refuse_divergence=failure is None, one_try=True, probe=probe)
        copy = runtime._folder(Path(scratch, "trial"))
        write = functools.partial(write_copy, runtime._opener, source, copy, copying)
        async with runtime._made_by(write, copy, manner) as trial, watching(trial):
            first_event, began = trial._ledger.count, trial.state.checkpoints
            with contextlib.suppress(TrialFailed, InvalidHP):
                await trial._calls.call(lambda: _repeat(trial, quarry.workload, expected))
            news = list(trial._ledger.read(first_event))
        outcome = _judge(quarry, news, began[-1].steps_completed if began else 0)
        notes = Path(scratch, f"indices-{outcome.rank}")
        if failure and outcome.batch_idx == failure.batch_idx and notes.exists():
            return evolve(outcome, sample_indices=unpack(notes.read_bytes()))
    return outcome


async def _repeat(trial: Trial, workload: Workload | None, expected: Checkpoint | None) -> None:
    supervisor = trial._supervisor
    try:
        await (supervisor.complete(workload) if workload else supervisor.catch_up())
        await supervisor.settle()
        # No metric shows the last update, so the weights are compared too.
        if expected and (digest := (await supervisor.save()).digest) != expected.digest:
            last = max(expected.position.batches - 1, 0)
            trial._ledger.append(events.Diverged(last, "digest", expected.digest, digest))
    finally:
        await supervisor.release(gently=False)


def _quarry(source: Folder, state: State, wishes: Wishes) -> _Quarry:
    for name, value in (("from", wishes.start), ("to", wishes.end), ("rank", wishes.rank)):
        if value is not None and (type(value) is not int or value < 0):
            raise ConfigError(f"{name} is {value!r:.60}. Give a whole number from 0.")
    if (wishes.rank or 0) >= (ranks := state.settings.resources.slots_per_trial):
        raise ConfigError(f"There is no rank {wishes.rank}. Give one from 0 to {ranks - 1}.")
    if wishes.first_nan and state.first_nan is not None:
        return _Quarry(Failure("exception", _NON_FINITE, "", state.first_nan))
    failure = state.failure or (state.streak.last if state.streak.count else None)
    if wishes.first_nan and not (failure and failure.type == _NON_FINITE):
        raise ConfigError(
            f"No batch in {source.path} has a loss that is not finite. Leave out --first-nan."
        )
    if failure is None:
        return _Quarry()
    reached = state.steps_completed if failure.batch_idx is None else failure.batch_idx + 1
    if wishes.end is not None and wishes.end < reached:
        return _Quarry()
    workload = fault = injected = None
    for event in source.events():
        match event:
            case events.WorkloadIssued():
                workload = event.workload
            case events.WorkloadCompleted():
                workload = None
            case events.TrialOpened():
                fault = None
            case events.FaultInjected(name) if name.startswith(_FAULTS_THAT_FAIL):
                fault = name
            case events.WorkerLost() | events.WorkloadFailed() | events.CheckpointFailed():
                injected, fault = fault, None
    return _Quarry(failure, workload, injected)


def _extent(state: State, quarry: _Quarry, wishes: Wishes) -> tuple[Copying, int | None]:
    """What to copy, and the batch from which to look for the source of a NaN."""
    failure, done, hunt_from = quarry.failure, state.steps_completed, None
    start = end = done
    if failure is None:
        start, end = 0, done if wishes.end is None else wishes.end
    elif failure.batch_idx is not None:
        start = min(failure.batch_idx, done)
        if failure.type == _NON_FINITE:
            frequency = state.settings.optimizations.aggregation_frequency
            window = frequency if isinstance(frequency, int) else max(frequency)
            hunt_from = max(failure.batch_idx - window, 0)
            start, end = min(hunt_from, done), min(failure.batch_idx + 1, done)
    if max(wishes.start or 0, end) > done or (wishes.start or 0) > end:
        raise ConfigError(
            f"The log holds {done} batches, and this replay ends after {end}. "
            f"Give --from and --to in order, from 0 to {done}."
        )
    # New code takes over at the workload that failed, as it would in a resume.
    copying = Copying(start if wishes.start is None else wishes.start, end, None)
    if wishes.current_code:
        copying = evolve(
            copying, current_code="at the end" if quarry.workload else "from the start"
        )
    return copying, hunt_from


def _judge(quarry: _Quarry, news: list[events.Event], began: int) -> Replay:
    setbacks = (events.WorkerLost, events.WorkloadFailed, events.CheckpointFailed)
    failure = next((each.failure for each in news if isinstance(each, setbacks)), None)
    diverged_at = next((e.batch_idx for e in news if isinstance(e, events.Diverged)), None)
    logged, subject = quarry.failure, failure or quarry.failure
    outcome = Replay(
        result="not_reproduced" if logged else "identical",
        batch_idx=subject.batch_idx if subject else None,
        sample_indices=subject.sample_indices if subject else None,
        rank=subject.rank if subject else 0,
        failure=failure,
        logged_failure=logged,
        injected=quarry.injected,
        diverged_at=diverged_at,
        batches=began,
    )
    if failure and logged and _alike(failure, logged):
        return evolve(outcome, result="reproduced")
    if diverged_at is not None:
        return evolve(outcome, result="diverged", batch_idx=diverged_at, sample_indices=None)
    return evolve(outcome, result="diverged") if failure and not logged else outcome


def _alike(a: Failure, b: Failure) -> bool:
    """The hunt for a NaN raises earlier than `on_nan` does, so its kind of failure differs."""
    return restarts.same(evolve(a, kind=b.kind) if b.type == _NON_FINITE else a, b)


@contextlib.contextmanager
def _console() -> Iterator[list[int]]:
    """Copies of this program's input and output, for a debugger in a worker."""
    copies = [os.dup(0), os.dup(1)]
    try:
        yield copies
    finally:
        for each in copies:
            os.close(each)
