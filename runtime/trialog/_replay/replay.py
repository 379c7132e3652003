"""Runs a trial's logged workloads again in a scratch copy, and says whether they repeat."""

import contextlib
import functools
import os
import re
import termios
from collections.abc import Awaitable, Callable, Iterator
from pathlib import Path
from typing import Any, Literal

import msgpack
import trio
from attrs import Factory, evolve, frozen

from trialog._coordinator.runtime import Coordinator, open_coordinator
from trialog._coordinator.trial.controller import TrialController
from trialog._coordinator.trial.mode import RunMode
from trialog._core import restarts
from trialog._core.additions import Additions, next_evidence
from trialog._core.lifecycle import Goal
from trialog._core.schedule import next_workload
from trialog._core.skipping import NON_FINITE, nan_to_trace
from trialog._core.slots import SingleTrialSlots
from trialog._core.state import Checkpoint, State
from trialog._errors import ConfigError, InvalidHP, StorageError, TrialFailed
from trialog._store.branch import CopyOptions, write_copy
from trialog._store.config import StrPath
from trialog._store.folder import Folder
from trialog_wire import events
from trialog_wire.codec import unpack
from trialog_wire.messages import VALIDATION_NOTES, ProbeOptions
from trialog_wire.workloads import Failure, Validated, Workload

Watching = Callable[[TrialController], contextlib.AbstractAsyncContextManager[object]]
"""Gives a context to enter while the copy runs, such as a progress display."""

QUIT = "BdbQuit"
"""The `Failure.type` when the user quits the debugger."""
_FAULTS_THAT_FAIL = ("kill-worker", "hang", "raise", "out-of-memory", "disk-full", "torn-write")
_LOADER_DIED = "DataLoader worker (pid"
_WAITS_FOR_LOADER = re.compile(r'dataloader\.py", line \d+ in _try_get_data')
_MOST_PREFETCHED = 128


@frozen
class Replay:
    """How a replay turned out, as `trialog.replay` returns it."""

    result: Literal["identical", "reproduced", "not_reproduced", "diverged"]
    """The verdict.

    `identical`: the log has no failure, and all results are the logged ones. `reproduced`: the
    logged failure came again. `not_reproduced`: no failure came, or another one. `diverged`:
    results differ from the log's, or the trial fails where the log has no failure.
    """
    batch_idx: int | None
    """The batch of the divergence or the failure. None if there is none, or outside training."""
    sample_indices: list[Any] | None
    """The data set indices of that batch's samples, if they are known."""
    rank: int
    """The rank that failed, or else 0."""
    failure: Failure | None
    """The failure in the replay, if any. It may be another than the logged one."""
    logged_failure: Failure | None
    """The failure in the log that the replay tried to reproduce, if any."""
    injected: str | None
    """The injected fault that caused the logged failure, if one did."""
    diverged_at: int | None
    """The first batch whose results differ from the log's, if any do."""
    start: int
    """The batch count at which the replay began."""
    end: int
    """The batch count up to which logged results were to be repeated."""
    added: list[dict[str, Any]] = Factory(list)
    """The metrics that the current code gives and the log lacks, as dicts in the order of batches.

    Each has `batch_idx`, `kind` and `metrics`. The kind is `batch`, `training` for what is gathered
    over a step, or `validation`. `batch_idx` is the last batch trained by then, or None.
    """


@frozen
class ReplayOptions:
    """The keyword arguments of `trialog.replay`."""

    start: int | None = None
    end: int | None = None
    debug: bool = False
    rank: int | None = None
    first_nan: bool = False
    current_code: bool = False
    root: Path | None = None


@frozen
class _LoggedFailure:
    """The failure to reproduce, if any, and the unanswered workload in which it came."""

    failure: Failure | None = None
    workload: Workload | None = None
    injected: str | None = None
    in_loader: bool = False
    """Load in the worker itself, since a loader process that crashes or hangs leaves no stack."""


async def replay(path: StrPath, options: ReplayOptions, watching: Watching) -> Replay:
    """Replay the trial in `path`, on a coordinator of its own."""
    with _console() as console:
        async with open_coordinator(SingleTrialSlots(), inherited=console) as coordinator:
            return await replay_on(coordinator, console, path, options, watching)


async def replay_on(
    coordinator: Coordinator,
    console: list[int],
    path: StrPath,
    options: ReplayOptions,
    watching: Watching,
) -> Replay:
    """Replay the trial in `path` on a given coordinator, in one attempt or two.

    The log lacks the stack of a failed loader process, and the rank of a non-finite loss. Where one
    of those is needed, a first attempt without the debugger finds it.
    """
    source = coordinator.folder(path)
    state = await coordinator.platform.offload(source.read_state)
    target = await coordinator.platform.offload(
        lambda: _find_logged_failure(source, state, options)
    )
    attempt = functools.partial(_attempt, coordinator, console, watching, source, state)
    failure, scouted = target.failure, None
    has_ranks = state.settings.resources.slots_per_trial > 1
    in_loader = bool(failure and _is_loader_failure(failure))
    if in_loader:
        scouted = await attempt(evolve(target, in_loader=True), evolve(options, debug=False))
    elif failure and failure.type == NON_FINITE and has_ranks and options.debug:
        # The log does not say which rank's loss it was, so a first run finds the rank to debug.
        scouted = await attempt(target, evolve(options, debug=False))
    if scouted is None or scouted.result != "reproduced":
        return await attempt(target, options)
    if options.debug:
        await attempt(evolve(target, failure=scouted.failure, in_loader=in_loader), options)
    return scouted


async def _attempt(
    coordinator: Coordinator,
    console: list[int],
    watching: Watching,
    source: Folder,
    state: State,
    target: _LoggedFailure,
    options: ReplayOptions,
) -> Replay:
    """Copy the trial into a scratch folder, run the copy once, and judge what it logged."""
    copying, find_nan_from = _extent(state, target, options)
    failure, wanted = target.failure, copying.end
    if options.current_code and failure is None and wanted:
        # New metrics are worth nothing unless an old one shows that the training is the same.
        end = await coordinator.platform.offload(lambda: next_evidence(source.events(), wanted))
        copying = evolve(copying, end=min(end or state.steps_completed, state.steps_completed))
    expected = None if failure or copying.end < state.steps_completed else state.saved
    rank = options.rank if options.rank is not None else failure.rank if failure else 0
    async with contextlib.AsyncExitStack() as stack:
        stack.enter_context(_terminal_kept(console))
        scratch = await stack.enter_async_context(coordinator.scratch("trialog-replay-"))
        probe = ProbeOptions(
            console, options.debug, rank, str(scratch), find_nan_from=find_nan_from
        )
        if failure:
            is_unplaced = target.in_loader and failure.batch_idx is None and not options.debug
            batch_idx = state.steps_completed if is_unplaced else failure.batch_idx
            probe = evolve(probe, batch_idx=batch_idx, stack=_stack(target, options))
        mode = RunMode(
            replaying=True,
            refuse_divergence=failure is None,
            single_attempt=True,
            probe=probe,
            additions=Additions() if copying.current_code == "from the start" else None,
        )
        copy = coordinator.folder(Path(scratch, "trial"))
        write = functools.partial(write_copy, coordinator.opener, source, copy, copying)
        async with coordinator.open_branch(copy, write, mode) as trial, watching(trial):
            first_event, began = trial.log.count, trial.state.checkpoints
            try:
                await _abortably(trial, functools.partial(_repeat, trial, target, expected))
            except StorageError:
                raise  # The scratch folder has failed, which says nothing about the trial.
            except (TrialFailed, InvalidHP):
                pass
            added = list(trial.log.read(first_event))
            if mode.additions:
                _add_script_validations(mode.additions, scratch, trial.log.read())
        start = began[-1].steps_completed if began else 0
        outcome = _judge(target, options, added, start, copying.end)
        if mode.additions and outcome.diverged_at is None:
            outcome = evolve(outcome, added=mode.additions.rows(options.start or 0, wanted))
        notes = Path(scratch, f"indices-{outcome.rank}-{outcome.batch_idx}")
        if outcome.sample_indices is None and notes.exists():
            return evolve(outcome, sample_indices=unpack(notes.read_bytes()))
    return outcome


def _add_script_validations(
    additions: Additions, scratch: Path, log: Iterator[events.Event]
) -> None:
    """A new call of `log_validation` answers no logged workload, so the probe notes each call."""
    if not (notes := Path(scratch, VALIDATION_NOTES)).exists():
        return
    logged = {
        (event.workload.total_batches_processed, name)
        for event in log
        if isinstance(event, events.Answer) and isinstance(event.response, Validated)
        for name in event.response.validation_metrics
    }
    with notes.open("rb") as file:
        for batches, packed in msgpack.Unpacker(file, max_buffer_size=0):
            new = {name: it for name, it in unpack(packed).items() if (batches, name) not in logged}
            additions.add("validation", batches, new)


def _stack(target: _LoggedFailure, options: ReplayOptions) -> str:
    """The logged traceback for the probe, or "" if the probe needs none.

    A debugger with no exception to open stops in a function of this stack instead. Any stack also
    makes the worker load its data with no loader processes.
    """
    assert target.failure, "only a failure has a stack"
    failure = target.failure
    raises = failure.kind not in ("exit", "hang") and options.rank in (None, failure.rank)
    is_needed = not raises if options.debug else target.in_loader
    return failure.traceback if is_needed else ""


async def _abortably(trial: TrialController, work: Callable[[], Awaitable[None]]) -> None:
    """Run `work` as a call of the trial, and cancel it at once if the caller is cancelled.

    An ordinary interrupt waits for the batch to end, which it never does in a debugger or a hang.
    """
    abort = trio.CancelScope()

    async def call() -> None:
        try:
            with abort:
                await work()
        finally:
            await trial.supervisor.release(run_hooks=False)

    try:
        await trial.calls.call(call)
    finally:
        abort.cancel()


async def _repeat(
    trial: TrialController, target: _LoggedFailure, expected: Checkpoint | None
) -> None:
    """Catch up with the log and run on to the failure, or compare the weights with `expected`."""
    supervisor, workload = trial.supervisor, target.workload
    await (supervisor.run_to_end(workload) if workload else supervisor.pursue(Goal.REACH_END))
    failed_at = target.failure.batch_idx if target.failure else None
    if workload and workload.num_batches and failed_at is not None:
        # A worker that dies in a burst loses its last answers, so the log may end before it failed.
        while (state := trial.log.state).steps_completed <= failed_at and not state.script_ended:
            step = next_workload(state, workload.kind, workload.num_batches, workload.origin)
            await supervisor.run_to_end(state.suspended or step)
    if target.in_loader and target.failure and target.failure.kind != "hang":
        # A loader child dies at a batch that it prefetches, which may be of a later step.
        kind = Workload.Kind.RUN_STEP
        await supervisor.run_to_end(next_workload(trial.log.state, kind, _MOST_PREFETCHED))
    await supervisor.pursue(Goal.COMMIT)
    # No metric shows the last update, so the weights are compared too.
    if expected and (digest := (await trial.save()).digest) != expected.digest:
        last = max(expected.position.batches - 1, 0)
        trial.log.append(events.Diverged(last, "digest", expected.digest, digest))


def _is_loader_failure(failure: Failure) -> bool:
    waited = failure.kind == "hang" and _WAITS_FOR_LOADER.search(failure.traceback)
    return bool(waited) or failure.message.startswith(_LOADER_DIED)


def _find_logged_failure(source: Folder, state: State, options: ReplayOptions) -> _LoggedFailure:
    """Check the options, and find the failure in the log that they ask to reproduce."""
    for name, value in (("from", options.start), ("to", options.end), ("rank", options.rank)):
        if value is not None and (type(value) is not int or value < 0):
            raise ConfigError(f"{name} is {value!r:.60}. Give a whole number from 0.")
    if (options.rank or 0) >= (ranks := state.settings.resources.slots_per_trial):
        raise ConfigError(f"There is no rank {options.rank}. Give one from 0 to {ranks - 1}.")
    failure = state.failure or (state.streak.last if state.streak.count else None)
    if options.first_nan and (batch_idx := nan_to_trace(state)) is not None:
        failure = Failure("exception", NON_FINITE, "", batch_idx)
        if batch_idx < state.steps_completed:
            return _LoggedFailure(failure)
    if options.first_nan and not (failure and failure.type == NON_FINITE):
        raise ConfigError(
            f"No batch in {source.path} has a loss that is not finite. Leave out --first-nan."
        )
    if failure is None:
        return _LoggedFailure()
    reached = state.steps_completed if failure.batch_idx is None else failure.batch_idx + 1
    if options.end is not None and options.end < reached:
        return _LoggedFailure()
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
            case (
                events.WorkerLost() | events.WorkloadFailed() | events.CheckpointFailed(fatal=True)
            ):
                injected, fault = fault, None
            case events.CheckpointFailed():
                fault = None
    return _LoggedFailure(failure, workload, injected)


def _extent(
    state: State, target: _LoggedFailure, options: ReplayOptions
) -> tuple[CopyOptions, int | None]:
    """Return what to copy, and the batch from which to look for the source of a NaN."""
    failure, done, find_nan_from = target.failure, state.steps_completed, None
    start = end = done
    if failure is None:
        start, end = 0, done if options.end is None else options.end
    elif failure.batch_idx is not None:
        start = min(failure.batch_idx, done)
        if failure.type == NON_FINITE:
            frequency = state.settings.optimizations.aggregation_frequency
            window = frequency if isinstance(frequency, int) else max(frequency)
            find_nan_from = max(failure.batch_idx - window, 0)
            start, end = min(find_nan_from, done), min(failure.batch_idx + 1, done)
    if max(options.start or 0, end) > done or (options.start or 0) > end:
        raise ConfigError(
            f"The log holds {done} batches, and this replay ends after {end}. "
            f"Give --from and --to in order, from 0 to {done}."
        )
    # New code takes over at the workload that failed, as it would in a resume.
    copying = CopyOptions(
        start if options.start is None else options.start, end, None, options.root
    )
    if options.current_code:
        copying = evolve(
            copying, current_code="at the end" if target.workload else "from the start"
        )
    return copying, find_nan_from


def _judge(
    target: _LoggedFailure, options: ReplayOptions, added: list[events.Event], start: int, end: int
) -> Replay:
    """Decide the result from the events that the copy logged during the replay."""
    kinds = (events.WorkerLost, events.WorkloadFailed, events.CheckpointFailed)
    failed = (each for each in added if isinstance(each, kinds) and getattr(each, "fatal", True))
    failure = next((each.failure for each in failed), None)
    diverged_at = next((e.batch_idx for e in added if isinstance(e, events.Diverged)), None)
    logged = target.failure
    if failure and logged and failure.type == logged.type == NON_FINITE:
        # The search for the NaN raises before `on_nan` would, so the kinds of failure may differ.
        failure = evolve(failure, kind=logged.kind)
    subject = failure or logged
    outcome = Replay(
        result="not_reproduced" if subject else "identical",
        batch_idx=subject.batch_idx if subject else None,
        sample_indices=subject.sample_indices if subject else None,
        rank=subject.rank if subject else 0,
        failure=failure,
        logged_failure=logged,
        injected=target.injected,
        diverged_at=diverged_at,
        start=start,
        end=end,
    )
    if failure and logged and _alike(failure, logged, target.in_loader):
        return evolve(outcome, result="reproduced")
    # A fix may well change results, and a loss that is now finite is bound to differ.
    is_expected = logged and (options.current_code or diverged_at == logged.batch_idx)
    if diverged_at is not None and not is_expected:
        return evolve(outcome, result="diverged", batch_idx=diverged_at, sample_indices=None)
    is_new = failure and not logged and failure.type != QUIT
    return evolve(outcome, result="diverged") if is_new else outcome


def _alike(now: Failure, logged: Failure, in_loader: bool) -> bool:
    if logged.message.startswith(_LOADER_DIED):
        return now.kind == "exit" if in_loader else now.message.startswith(_LOADER_DIED)
    return restarts.same_failure(now, logged)


@contextlib.contextmanager
def _terminal_kept(console: list[int]) -> Iterator[None]:
    """Restore the terminal's modes afterwards, since a killed debugger leaves its echo off."""
    keyboard = console[0]
    modes = termios.tcgetattr(keyboard) if os.isatty(keyboard) else None
    try:
        yield
    finally:
        with contextlib.suppress(termios.error):  # The terminal may be gone.
            if modes and modes != termios.tcgetattr(keyboard):
                termios.tcsetattr(keyboard, termios.TCSADRAIN, modes)


@contextlib.contextmanager
def _console() -> Iterator[list[int]]:
    """Yield copies of this program's stdin and stdout, for a debugger in a worker."""
    copies = [os.dup(0), os.dup(1)]
    try:
        yield copies
    finally:
        for each in copies:
            os.close(each)
