"""The handle by which a scheduler drives one trial."""

import functools
from collections.abc import AsyncIterator, Iterable, Mapping
from pathlib import Path
from typing import Any

from trialog._coordinator.calls import Calls
from trialog._coordinator.direct import Direct
from trialog._coordinator.ledger import Follower, Ledger
from trialog._coordinator.scheduled import Scheduled
from trialog._coordinator.supervisor import Supervisor
from trialog._coordinator.world import World
from trialog._core import schedule, streams
from trialog._core.parsing import parse_length
from trialog._errors import ConfigError
from trialog._store.views import Outcome, SavedCheckpoint, StepResult, TrialState, ValidationResult
from trialog_wire.codec import batch_rows
from trialog_wire.events import Event
from trialog_wire.workloads import CALL, Trained, Validated, Workload

Until = int | Mapping[str, int] | None


class Trial:
    """Get one from `runtime.open_trial`. Its calls run one at a time, in the order made.

    Cancelling a call abandons the wait. A workload that was already issued still completes.
    """

    def __init__(self, world: World, ledger: Ledger, supervisor: Supervisor, calls: Calls) -> None:
        self._ledger = ledger
        self._supervisor = supervisor
        self._calls = calls
        self._scheduled = Scheduled(world, ledger, supervisor, calls)
        self._direct = Direct(world, ledger, supervisor, calls)

    @property
    def path(self) -> Path:
        return self._ledger.folder.path

    @property
    def state(self) -> TrialState:
        """What the log says, as far as it is on disk."""
        return TrialState._of(self._ledger.durable_state, self._ledger.folder)

    async def run(self, until: Until = None) -> Outcome:
        """Follow the built-in schedule to a length, by default `max_length`.

        Where the log already holds the outcome, that is returned and no worker starts.
        """
        length = None if until is None else parse_length(until, "until")
        return await self._calls.call(functools.partial(self._scheduled.run, length))

    async def train(self, num_batches: int) -> StepResult:
        """Train one step. After `Preempted`, the same call finishes the suspended step."""
        count = parse_length({"batches": num_batches}, "num_batches").count
        kind = Workload.Kind.RUN_STEP
        step = await self._calls.call(lambda: self._direct.perform(kind, count, CALL))
        assert isinstance(step, Trained)
        rows = batch_rows(step.batch_metrics, count)
        return StepResult(step.avg_metrics, rows, step.num_inputs, step.stop_requested)

    async def validate(self) -> ValidationResult:
        kind = Workload.Kind.COMPUTE_VALIDATION_METRICS
        check = await self._calls.call(lambda: self._direct.perform(kind, 0, CALL))
        assert isinstance(check, Validated)
        return ValidationResult(check.validation_metrics, check.num_inputs, check.stop_requested)

    async def checkpoint(self) -> SavedCheckpoint:
        """Save the trial. The checkpoint is on disk when this returns."""

        async def save() -> SavedCheckpoint:
            await self._direct.perform(Workload.Kind.CHECKPOINT_MODEL, 0, CALL)
            return SavedCheckpoint._of(await self._supervisor.save(), self._ledger.folder)

        return await self._calls.call(save)

    async def drive(self, stream: Iterable[object], name: str = "main") -> Any:
        """Run a generator of workloads, and return what it returns.

        It is first given the responses that the log holds under `name`, so it survives a kill.
        """
        streams.check_name(name)
        if not isinstance(stream, Iterable):
            raise ConfigError(f"drive takes a generator, not {stream!r:.60}. Call the function.")
        return await self._calls.call(functools.partial(self._direct.drive, stream, name))

    async def pause(self) -> None:
        """Save the trial and free its slot. The next call goes on from there."""
        await self._calls.call(self._calls.pause)

    async def stop(self) -> None:
        """Save the trial and end it for good."""

        async def stop() -> None:
            if not self._ledger.state.has_ended:
                await self._calls.pause("stopped")

        await self._calls.call(stop)

    def preempt(self) -> None:
        """Have the present or next call save and give way, at the next batch boundary."""
        self._supervisor.preempting = True
        self._supervisor.notice()

    def events(self, since: int = 0) -> AsyncIterator[Event]:
        """Past events from number `since`, then live ones, until the trial is closed."""
        return Follower(self._ledger, since)

    def _progress(self) -> tuple[int, int | None, str]:
        """The batches done, of how many, and what holds them up if anything does."""
        state, live = self._ledger.state, self._supervisor.live
        total = schedule.resolve(state, state.settings.searcher.max_length)
        seen = live.batches_seen if live else 0
        activity = "starting"
        if self._supervisor.preempting:
            activity = "saving"
        elif live and live.caught_up:
            activity = ""
        elif live and seen > live.plan.start.batches:
            activity = f"catching up: {seen}"
        return max(state.steps_completed, seen), total, activity
