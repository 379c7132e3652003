"""The handle by which a scheduler drives one trial."""

import functools
from collections.abc import AsyncIterator, Mapping
from pathlib import Path

from trialog._coordinator.calls import Calls, ending_error
from trialog._coordinator.ledger import Ledger
from trialog._coordinator.supervisor import Ended, Interrupted, Supervisor
from trialog._coordinator.world import World
from trialog._core import schedule
from trialog._core.fold import searcher_metric
from trialog._core.parsing import parse_length
from trialog._core.settings import Length
from trialog._core.state import State, Status
from trialog._errors import ConfigError, TrialogError
from trialog._store.views import Outcome, SavedCheckpoint, StepResult, TrialState, ValidationResult
from trialog_wire import events
from trialog_wire.codec import batch_rows
from trialog_wire.values import Metrics
from trialog_wire.workloads import CALL, Response, Trained, Validated, Workload

Kind = Workload.Kind


class Trial:
    """Get one from `runtime.open_trial`. Its calls run one at a time, in the order made.

    Cancelling a call abandons the wait. A workload that was already issued still completes.
    """

    def __init__(self, world: World, ledger: Ledger, supervisor: Supervisor, calls: Calls) -> None:
        self._world = world
        self._ledger = ledger
        self._supervisor = supervisor
        self._calls = calls

    @property
    def path(self) -> Path:
        return self._ledger.folder.path

    @property
    def state(self) -> TrialState:
        """What the log says, as far as it is on disk."""
        return TrialState.of(self._ledger.durable_state, self._ledger.folder)

    async def run(self, until: int | Mapping[str, int] | None = None) -> Outcome:
        """Follow the built-in schedule to a length, by default `max_length`.

        Where the log already holds the outcome, that is returned and no worker starts.
        """
        length = None if until is None else parse_length(until, "until")
        if length and length.count == 0:
            raise ConfigError("until is 0. Give a length of at least 1.")
        return await self._calls.call(functools.partial(self._run, length))

    async def train(self, num_batches: int) -> StepResult:
        """Train one step. After `Preempted`, the same call finishes the suspended step."""
        count = parse_length(num_batches, "num_batches").count
        if count == 0 or isinstance(num_batches, Mapping):
            raise ConfigError(f"num_batches is {num_batches}. Give a whole number of at least 1.")
        step = await self._calls.call(lambda: self._perform(Kind.RUN_STEP, count, CALL))
        assert isinstance(step, Trained)
        rows = batch_rows(step.batch_metrics, count)
        return StepResult(step.avg_metrics, rows, step.num_inputs, step.stop_requested)

    async def validate(self) -> ValidationResult:
        kind = Kind.COMPUTE_VALIDATION_METRICS
        check = await self._calls.call(lambda: self._perform(kind, 0, CALL))
        assert isinstance(check, Validated)
        return ValidationResult(check.validation_metrics, check.num_inputs, check.stop_requested)

    async def checkpoint(self) -> SavedCheckpoint:
        """Save the trial. The checkpoint is on disk when this returns."""

        async def save() -> SavedCheckpoint:
            await self._perform(Kind.CHECKPOINT_MODEL, 0, CALL)
            return SavedCheckpoint.of(await self._supervisor.save(), self._ledger.folder)

        return await self._calls.call(save)

    async def pause(self) -> None:
        """Save the trial and free its slot. The next call goes on from there."""
        await self._calls.call(self._calls.pause)

    def preempt(self) -> None:
        """Have the present or next call save and give way, at the next batch boundary."""
        self._supervisor.preempting = True
        self._supervisor.notice()

    def events(self, since: int = 0) -> AsyncIterator[events.Event]:
        """Past events from number `since`, then live ones, until the trial is closed."""
        return self._ledger.follow(max(since, 0))

    @property
    def _state(self) -> State:
        return self._ledger.state

    def _progress(self) -> tuple[int, int | None, str]:
        """The batches done, of how many, and what holds them up if anything does."""
        state, live = self._state, self._supervisor.live
        total = schedule.resolve(state, state.settings.searcher.max_length)
        done = max(state.steps_completed, live.batches_seen if live else 0)
        if self._supervisor.preempting:
            return done, total, "saving"
        if live and live.caught_up:
            return done, total, ""
        is_repeating = live and live.batches_seen > live.plan.start.batches
        return (
            done,
            total,
            f"catching up: {live.batches_seen}" if live and is_repeating else "starting",
        )

    async def _perform(self, kind: Workload.Kind, num_batches: int, origin: str) -> Response:
        self._require_alive()
        if kind is Kind.COMPUTE_VALIDATION_METRICS:
            await self._require_validation()
        if step := self._state.suspended:
            response = await self._supervisor.complete(step)
            if (step.kind, step.num_batches, step.origin) == (kind, num_batches, origin):
                return response
        return await self._supervisor.complete(
            schedule.numbered(self._state, kind, num_batches, origin)
        )

    def _require_alive(self) -> None:
        if self._state.invalid_hp or self._state.status in ("failed", "out_of_memory"):
            raise ending_error(self._state)
        if self._state.status == "stopped":
            raise TrialogError(f"The trial in {self.path} was stopped for good. Fork it to go on.")

    async def _require_validation(self) -> None:
        if self._state.shape is None:
            await self._supervisor.prepare()
        if not (self._state.shape and self._state.shape.validates):
            raise ConfigError(
                "This trial has no validation. Define build_validation_data_loader and "
                "evaluate_batch in it."
            )

    async def _run(self, length: Length | None) -> Outcome:
        try:
            return await self._reach(length or self._state.settings.searcher.max_length)
        except Ended:
            if self._state.invalid_hp:
                return await self._end_as_invalid()
            if self._state.status == "failed":
                raise
        except Interrupted:
            if not self._supervisor.preempting:
                raise
            await self._calls.give_way()
            self._supervisor.preempting = self._supervisor.abandoned
        return self._latest_outcome()

    async def _reach(self, length: Length) -> Outcome:
        target = await self._target(length)
        if target is not None and (known := await self._known_outcome(target)):
            return known
        if self._state.status in ("stopped", "invalid_hp", "out_of_memory"):
            return self._latest_outcome()
        if self._state.status == "failed":
            raise ending_error(self._state)
        assert target is not None, "only a trial that has ended may lack its shape"
        if self._state.shape is None:
            await self._supervisor.prepare()
        while workload := schedule.decide(self._state, target):
            await self._supervisor.complete(workload)
        return await self._arrive(target)

    async def _target(self, length: Length) -> int | None:
        limit = self._state.settings.searcher.max_length
        ended = self._state.status in ("stopped", "invalid_hp", "out_of_memory", "failed")
        unknown = any(schedule.resolve(self._state, each) is None for each in (length, limit))
        if unknown and not ended:
            await self._supervisor.prepare()
        target, end = schedule.resolve(self._state, length), schedule.resolve(self._state, limit)
        if target is not None and end is not None and target > end:
            raise ConfigError(
                f"until is {length}, which is beyond searcher.max_length ({limit}). "
                "Open the trial with a longer max_length first."
            )
        return target

    async def _known_outcome(self, target: int) -> Outcome | None:
        state = self._state
        step = state.suspended
        begun = step.total_batches_processed + step.num_batches if step else state.steps_completed
        if begun > target:
            if (metrics := await self._world.offload(lambda: self._metrics_at(target))) is not None:
                return self._outcome(schedule.status_at(state, target), target, metrics)
            raise TrialogError(
                f"The trial went past batch {target} with no validation there, and is on its way "
                f"to {begun}. Give a later target, or fork it at {target}."
            )
        at_rest = state.status in ("paused", "completed") and state.reached is not None
        if (
            at_rest
            and state.reached
            and state.reached.steps_completed == target
            and state.checkpoints
        ):
            status = schedule.status_at(state, target)
            if status == "paused" or state.saved:
                self._calls.declare(status)
                return self._outcome(status, target, state.reached.validation_metrics)
        return None

    def _metrics_at(self, target: int) -> Metrics | None:
        found = None
        for event in self._ledger.read():
            match event:
                case events.TargetReached(steps_completed, metrics) if steps_completed == target:
                    return metrics
                case events.WorkloadCompleted(workload, Validated(metrics)):
                    if workload.total_batches_processed > target:
                        break
                    if workload.total_batches_processed == target:
                        found = metrics
        return found

    async def _arrive(self, target: int) -> Outcome:
        status = schedule.outcome(self._state, target)
        if status == "invalid_hp":
            return await self._end_as_invalid()
        if status == "paused":
            await self._supervisor.settle()
        else:
            await self._supervisor.save()
            await self._supervisor.release()
        state = self._state
        if status != "stopped" and not (state.reached and state.reached.steps_completed == target):
            self._ledger.append(events.TargetReached(target, self._latest_metrics()))
        self._calls.declare(status)
        return self._latest_outcome()

    async def _end_as_invalid(self) -> Outcome:
        try:
            if workload := schedule.decide(self._state, 0):
                await self._supervisor.complete(workload)
            if self._state.invalid_hp != "at once":
                await self._supervisor.settle()
        except Ended:
            if self._state.status == "failed":
                raise
        await self._calls.halt("invalid_hp")
        return self._latest_outcome()

    def _latest_metrics(self) -> Metrics:
        return self._state.validation.metrics if self._state.validation else {}

    def _latest_outcome(self) -> Outcome:
        return self._outcome(
            self._state.status, self._state.steps_completed, self._latest_metrics()
        )

    def _outcome(self, status: Status, batches: int, metrics: Metrics) -> Outcome:
        metric = searcher_metric(metrics, self._state.settings.searcher)
        return Outcome(status, batches, metric, dict(metrics))
