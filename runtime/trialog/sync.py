"""The runtime for plain threads. Each call blocks, and is the twin of one in `trialog`."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

from trialog._coordinator.portal import Portal
from trialog._coordinator.runtime import Coordinator, open_coordinator
from trialog._coordinator.trial.controller import TrialController, Until
from trialog._core.faults import Faults
from trialog._core.lifecycle import Goal
from trialog._core.slots import LauncherName, SlotSpec
from trialog._replay import branches
from trialog._store.branch import At, BranchOptions
from trialog._store.config import ConfigLike, StrPath
from trialog._store.views import Outcome, SavedCheckpoint, StepResult, TrialState, ValidationResult
from trialog_wire.events import Event

__all__ = ["Runtime", "Trial", "open_runtime"]

_T = TypeVar("_T")


class Trial:
    """A handle on an open trial. Get one from `Runtime.open_trial`.

    Its calls run one at a time in the order made, and each returns once its result is on disk.
    Any thread may make a call. Interrupting a call ends only the wait: a workload that has been
    issued still completes.

    A call that needs a worker raises `TrialFailed` if the trial gives up, and `Preempted` if
    `preempt` interrupts it. `run` reports a preemption in its outcome instead.
    """

    def __init__(self, portal: Portal, trial: TrialController) -> None:
        self._portal, self._trial = portal, trial

    @property
    def path(self) -> Path:
        """The trial's folder."""
        return self._trial.log.folder.path

    @property
    def state(self) -> TrialState:
        """What the trial's log says, as far as it is on disk."""
        return self._trial.state

    def run(self, until: Until = None) -> Outcome:
        """Follow the built-in schedule to `until`, which is by default `searcher.max_length`.

        `until` is a number of batches, or a length such as `{"epochs": 2}`. If the log has the
        outcome already, no worker starts. A preemption returns the status `preempted`. Raises
        `TrialFailed` if the trial gives up.
        """
        return self._portal.call(self._trial.run, until)

    def train(self, num_batches: int) -> StepResult:
        """Train one step of `num_batches` batches, and return its metrics.

        Raises `Preempted` if `preempt` interrupts it. The same call then finishes the step.
        """
        return self._portal.call(self._trial.train, num_batches)

    def validate(self) -> ValidationResult:
        """Run one validation, and return its metrics. Raises `ConfigError` if there is none."""
        return self._portal.call(self._trial.validate)

    def checkpoint(self) -> SavedCheckpoint:
        """Save the trial. The checkpoint is on disk when this returns."""
        return self._portal.call(self._trial.checkpoint)

    def drive(self, stream: Iterable[object], name: str = "main") -> Any:
        """Run a generator of workloads from `trialog.workload`, and return what it returns.

        The generator first gets the responses that the log holds under `name`, so it goes on where
        a kill left it. Raises `StreamDiverged` if it now asks for other workloads than those.
        """
        return self._portal.call(self._trial.drive, stream, name)

    def pause(self) -> None:
        """Save the trial and free its slots. The next call goes on from there."""
        self._portal.call(self._trial.pursue, Goal.PAUSE)

    def stop(self) -> None:
        """Save the trial and end it for good. Only a fork can go on from it."""
        self._portal.call(self._trial.pursue, Goal.STOP)

    def preempt(self) -> None:
        """Have the current or next call that needs a worker save the trial and free its slots.

        This returns at once. A step stops at its next batch boundary, and a validation at its end.
        It is safe from any thread, and from a signal handler.
        """
        self._portal.soon(self._trial.preempt)

    def events(self, since: int = 0) -> Iterator[Event]:
        """Yield the logged events from number `since`, then new ones, until the trial is closed.

        Each is an instance of a class in `trialog.events`, and is on disk already.
        """
        while events := self._portal.call(self._trial.log.next_events, since):
            yield from events
            since = events[-1].seq + 1


class Runtime:
    """Slots for workers, shared by the trials that are open. Get one from `open_runtime`."""

    def __init__(self, portal: Portal, coordinator: Coordinator) -> None:
        self._portal, self._coordinator = portal, coordinator

    @property
    def records(self) -> Mapping[str, Any]:
        """What `record` has kept, in the order in which it was first recorded."""
        return self._coordinator.records

    @contextlib.contextmanager
    def open_trial(
        self,
        path: StrPath,
        config: ConfigLike | None = None,
        *,
        overrides: Mapping[str, Any] | None = None,
        retry: bool = False,
        current_code: bool = False,
        faults: Faults = None,
    ) -> Iterator[Trial]:
        """Create the trial in the folder `path`, or resume it. Leaving the block pauses it.

        `config` is a file, a dict or a `Config`, and is optional for a resume. `overrides` changes
        its dotted keys, or those of the recorded config. `retry` lets a failed trial run again.
        `current_code` records the code anew. `faults` is a `testing.FaultPlan`, or its specs.
        Raises `ConfigError` for what cannot be used, and `TrialLocked` if the trial is open.
        """
        arguments = path, config, overrides, retry, current_code, faults
        with self._portal.enter(lambda: self._coordinator.open_trial(*arguments)) as trial:
            yield Trial(self._portal, trial)

    def fork(
        self,
        source: StrPath,
        target: StrPath,
        at: At = None,
        *,
        overrides: Mapping[str, Any] | None = None,
        current_code: bool = False,
    ) -> None:
        """Make a trial in `target` from the state of `source`, which may be running.

        `at` is a number of batches, "best", or by default the latest. `overrides` and
        `current_code` are as for `open_trial`. If `target` is already that fork, nothing happens.
        """
        options = BranchOptions(at, overrides or {}, current_code)
        self._portal.call(branches.fork, self._coordinator, source, target, options)

    def record(self, key: str, value: _T) -> _T:
        """Keep a scheduler's decision in the journal, and return the first value for `key`.

        So a scheduler that is started again gets the decisions that it made before. Raises
        `ConfigError` if the runtime has no journal.
        """
        return self._portal.call(lambda: self._coordinator.record(key, value))


@contextlib.contextmanager
def open_runtime(
    slots: SlotSpec = None, *, journal: StrPath | None = None, launcher: LauncherName = "local"
) -> Iterator[Runtime]:
    """Open a runtime for plain threads. Leaving the block preempts the trials that are still open.

    `slots` is how many workers run at once: a count, or devices such as `["cuda:0", "cuda:1"]`.
    By default there is one for every GPU, or else one for every core. `journal` is a file in
    which `record` keeps a scheduler's decisions. With `launcher="ray"` the slots are a cluster's.
    """
    with (
        contextlib.closing(Portal()) as portal,
        portal.enter(lambda: open_coordinator(slots, journal, launcher)) as coordinator,
    ):
        yield Runtime(portal, coordinator)
