"""The runtime for trio, which `trialog` exports. `aio` and `sync` are its twins."""

import contextlib
from collections.abc import AsyncIterator, Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, TypeVar

from trialog._coordinator.log import EventFollower
from trialog._coordinator.output import OutputFollower
from trialog._coordinator.runtime import Coordinator, open_coordinator
from trialog._coordinator.slots import SlotsState
from trialog._coordinator.trial.controller import TrialController, Until, checked_grace
from trialog._core.faults import Faults
from trialog._core.lifecycle import Goal
from trialog._core.progress import Progress
from trialog._core.slots import LauncherName, SlotSpec
from trialog._inspect.history import History
from trialog._replay import branches
from trialog._store.branch import At, BranchOptions
from trialog._store.config import ConfigLike, StrPath
from trialog._store.printed import OutputLine
from trialog._store.views import Outcome, SavedCheckpoint, StepResult, TrialState, ValidationResult
from trialog_wire.events import Event

_T = TypeVar("_T")
_Handle = TypeVar("_Handle")


class Trial:
    """A handle on an open trial. Get one from `Runtime.open_trial`.

    Its calls run one at a time in the order made, and each returns once its result is on disk.
    Cancelling a call ends only the wait: a workload that has been issued still completes.

    A call that needs a worker raises `TrialFailed` if the trial gives up, and `Preempted` if
    `preempt` interrupts it. `run` reports a preemption in its outcome instead.
    """

    def __init__(self, trial: TrialController) -> None:
        self._trial = trial

    @property
    def path(self) -> Path:
        """The trial's folder."""
        return self._trial.log.folder.path

    @property
    def state(self) -> TrialState:
        """What the trial's log says, as far as it is on disk."""
        return self._trial.state

    @property
    def progress(self) -> Progress:
        """What the trial is doing now, and how far it has got, even inside a step."""
        return self._trial.progress

    async def run(self, until: Until = None) -> Outcome:
        """Follow the built-in schedule to `until`, which is by default `searcher.max_length`.

        `until` is a number of batches, or a length such as `{"epochs": 2}`. If the log has the
        outcome already, no worker starts. A preemption returns the status `preempted`. Raises
        `TrialFailed` if the trial gives up.
        """
        return await self._trial.run(until)

    async def train(self, num_batches: int) -> StepResult:
        """Train one step of `num_batches` batches, and return its metrics.

        Raises `Preempted` if `preempt` interrupts it. The same call then finishes the step.
        """
        return await self._trial.train(num_batches)

    async def validate(self) -> ValidationResult:
        """Run one validation, and return its metrics. Raises `ConfigError` if there is none."""
        return await self._trial.validate()

    async def checkpoint(self, *, now: bool = False) -> SavedCheckpoint:
        """Save the trial. The checkpoint is on disk when this returns.

        With `now`, a call that is under way is saved at its next batch boundary, and goes on.
        """
        return await self._trial.checkpoint(now=now)

    async def drive(self, stream: Iterable[object], name: str = "main") -> Any:
        """Run a generator of workloads from `trialog.workload`, and return what it returns.

        The generator first gets the responses that the log holds under `name`, so it goes on where
        a kill left it. Raises `StreamDiverged` if it now asks for other workloads than those.
        """
        return await self._trial.drive(stream, name)

    async def pause(self) -> None:
        """Save the trial and free its slots. The next call goes on from there."""
        await self._trial.pursue(Goal.PAUSE)

    async def stop(self, *, now: bool = False) -> None:
        """Save the trial and end it for good. Only a fork can go on from it.

        With `now`, a call that is under way ends at its next batch boundary.
        """
        await self._trial.stop(now=now)

    def preempt(self, grace: float | None = None) -> None:
        """Have the current or next call that needs a worker save the trial and free its slots.

        This returns at once. A step stops at its next batch boundary, and a validation at its end.
        After `grace` seconds, by default `recovery.grace`, the workers are killed, saved or not.
        """
        self._trial.preempt(checked_grace(grace))

    def events(self, since: int = 0) -> AsyncIterator[Event]:
        """Yield the logged events from number `since`, then new ones, until the trial is closed.

        Each is an instance of a class in `trialog.events`, and is on disk already.
        """
        return EventFollower(self._trial.log, since)

    def output(self, *, follow: bool = False) -> AsyncIterator[OutputLine]:
        """Yield the lines that workers have printed, and with `follow` new ones until the close."""
        return OutputFollower(self._trial.log, follow)


class Runtime:
    """Slots for workers, shared by the trials that are open. Get one from `open_runtime`."""

    def __init__(self, coordinator: Coordinator) -> None:
        self._coordinator = coordinator

    @property
    def records(self) -> Mapping[str, Any]:
        """What `record` has kept, in the order in which it was first recorded."""
        return self._coordinator.records

    @property
    def slots(self) -> SlotsState:
        """Which trials hold slots now, and which wait for them."""
        return self._coordinator.slots.state

    def read(self, path: StrPath) -> History:
        """As `trialog.read`, but in a simulation this finds the simulated trial."""
        return History(self._coordinator.folder(path))

    def open_trial(
        self,
        path: StrPath,
        config: ConfigLike | None = None,
        *,
        overrides: Mapping[str, Any] | None = None,
        retry: bool = False,
        current_code: bool = False,
        faults: Faults = None,
        env: Mapping[str, str | None] | None = None,
        priority: int = 0,
    ) -> contextlib.AbstractAsyncContextManager[Trial]:
        """Create the trial in the folder `path`, or resume it. Leaving the block pauses it.

        `config` is a file, a dict or a `Config`, and is optional for a resume. `overrides` changes
        its dotted keys, or those of the recorded config. `retry` lets a failed trial run again.
        `current_code` records the code anew. `faults` is a `testing.FaultPlan`, or its specs.
        `env` changes the workers' environment, and None in it removes a name. A trial of higher
        `priority` gets slots first, and takes them from lower ones.
        Raises `ConfigError` for what cannot be used, and `TrialLocked` if the trial is open.
        """
        block = self._coordinator.open_trial(
            path, config, overrides, retry, current_code, faults, env, priority
        )
        return _wrapped(block, Trial)

    async def fork(
        self,
        source: StrPath,
        target: StrPath,
        at: At = None,
        *,
        overrides: Mapping[str, Any] | None = None,
        current_code: bool = False,
        env: Mapping[str, str | None] | None = None,
    ) -> None:
        """Make a trial in `target` from the state of `source`, which may be running.

        `at` is a number of batches, "best", or by default the latest. The keywords are as for
        `open_trial`. If `target` is already that fork, nothing happens.
        """
        options = BranchOptions(at, overrides or {}, current_code)
        await branches.fork(self._coordinator, source, target, options, env)

    async def record(self, key: str, value: _T) -> _T:
        """Keep a scheduler's decision in the journal, and return the first value for `key`.

        So a scheduler that is started again gets the decisions that it made before. Raises
        `ConfigError` if the runtime has no journal.
        """
        return await self._coordinator.record(key, value)


def open_runtime(
    slots: SlotSpec = None,
    *,
    journal: StrPath | None = None,
    launcher: LauncherName = "local",
    env: Mapping[str, str] | None = None,
) -> contextlib.AbstractAsyncContextManager[Runtime]:
    """Open a runtime for trio. Leaving the block preempts the trials that are still open.

    `slots` is how many workers run at once: a count, or devices such as `["cuda:0", "cuda:1"]`.
    By default there is one for every GPU, or else one for every core. `journal` is a file in
    which `record` keeps a scheduler's decisions. With `launcher="ray"` the slots are a cluster's.
    `env` is the environment that all workers start from: by default, this process's as it is now.
    """
    return _wrapped(open_coordinator(slots, journal, launcher, env), Runtime)


@contextlib.asynccontextmanager
async def _wrapped(
    block: contextlib.AbstractAsyncContextManager[_T], handle: Callable[[_T], _Handle]
) -> AsyncIterator[_Handle]:
    async with block as opened:
        yield handle(opened)
