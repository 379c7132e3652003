"""One launch of a trial's workers: where they are in the log, and the requests sent to them.

The modules `startup`, `catch_up`, `performing` and `saving` each do one job with a session.
"""

import logging
import math
from collections.abc import Callable
from typing import NoReturn

import trio
from attrs import evolve

from trialog._coordinator.log import TrialLog
from trialog._coordinator.platform import Platform
from trialog._coordinator.trial.committer import Committer
from trialog._coordinator.trial.mode import RunMode
from trialog._coordinator.trial.worker_group import (
    CheckpointUnusable,
    WorkerGone,
    WorkerGroup,
    WorkerUnusable,
)
from trialog._core.bursts import next_step
from trialog._core.checkpoint_timer import CheckpointTimer
from trialog._core.lifecycle import Lifecycle, WorkerStatus
from trialog._core.progress import Pace
from trialog._core.restore import RestorePlan
from trialog._core.skipping import skip_or_failure
from trialog_wire import events, messages
from trialog_wire.workloads import Failure, Response, Suspended, Workload

_OTHER_DATA = (
    "The data has changed: batch %d is not the one that would have come next before the trial was "
    "paused. The usual causes are a data set that was made anew, a stream whose state lacks its "
    "shuffle buffer, and state in a loader process. The trial goes on with the new data."
)

_log = logging.getLogger("trialog")


class WorkerSession:
    """Sends commands to workers and waits for their results.

    While it waits it commits checkpoints, and suspends a step when one is due or the trial is
    preempted. Any failure of the workers is logged, and raised as `WorkerUnusable`.
    """

    def __init__(
        self,
        platform: Platform,
        log: TrialLog,
        workers: WorkerGroup,
        plan: RestorePlan,
        mode: RunMode,
        lifecycle: Callable[[], Lifecycle],
    ) -> None:
        self.platform, self.log, self.workers = platform, log, workers
        self.plan, self.mode, self.lifecycle = plan, mode, lifecycle
        self.position = plan.start
        """Where the workers are, as of their latest answer."""
        self.batches_seen = plan.start.batches
        """The batch count that they last reported, which may lie inside a step."""
        self.caught_up = self.has_diverged = self.has_callbacks = False
        self.wants_save = False
        """Whether a script has asked for a checkpoint where it now is."""
        self.cut_at: tuple[int, str] | None = None
        """Where and why no checkpoint can hand over to a revision, which so repeats batches."""
        # A single attempt never restarts its workers, so timed checkpoints would be wasted.
        self.timer = CheckpointTimer(plan.start, is_enabled=not mode.single_attempt)
        self.committer = Committer(platform, log, workers, self.timer, self.ask, self._listen)
        self.pace = Pace()
        self._timed_until = 0.0
        self._latest: Workload | None = None

    @property
    def status(self) -> WorkerStatus:
        workers, revision = self.workers, self.plan.revision
        return WorkerStatus(
            revision, self.position, self.caught_up, workers.in_burst, workers.in_sync
        )

    async def ask(
        self, command: messages.Command, workload: Workload | None = None
    ) -> messages.Result:
        """Return the result of a command. A failure is logged against `workload`."""
        assert not self.workers.in_burst, "the worker is ahead of the log"
        self.workers.send(command)
        self._timed_until = trio.current_time()
        return await self._result(workload, is_work=isinstance(command, messages.Execute))

    async def execute(self, command: messages.Execute) -> messages.WorkResult:
        """Run a step or a validation. In a burst, this only waits for the step's result."""
        workload, previous = command.workload, self._latest
        self._latest = workload
        if self.workers.in_burst:
            assert previous and workload == next_step(previous), "the worker is at another step"
            result = await self._result(workload, is_work=True)
        else:
            if (urgent := self.timer.urgent_save(self.log.state)) is not None:
                command = evolve(
                    command, more=0, suspend_from=max(urgent, self.position.batches + 1)
                )
            witness = self.log.state.witness
            if witness and witness.position == self.position == self.log.state.position:
                command = evolve(command, witness=witness.hashes)
            result = await self.ask(command, workload)
        if isinstance(result, messages.Damaged):
            await self.drop_restored(result)
        assert isinstance(result, messages.WorkResult), result
        return result

    async def drop_restored(self, damaged: messages.Damaged) -> NoReturn:
        """Drop the checkpoint that the workers restored, and give them up."""
        assert self.plan.checkpoint, "only a restore finds damage"
        if damaged.is_intact:
            await self.committer.drop_unusable(self.plan.checkpoint, damaged.reason)
            raise CheckpointUnusable(damaged.reason)
        await self.committer.drop_damaged(self.plan.checkpoint, damaged.reason)
        raise WorkerUnusable

    def log_answer(self, workload: Workload, response: Response | Suspended) -> None:
        """Log the answer to a new workload, which brings the workers to the end of the log."""
        if isinstance(response, Suspended):
            self.log.append(events.WorkloadSuspended(workload, response))
        else:
            self.log.append(events.WorkloadCompleted(workload, response))
        self.position = self.log.state.position
        self._saw(self.position.batches)

    def fail(self, workload: Workload | None, failure: Failure) -> NoReturn:
        """Log that the trial has failed in these workers, and give them up."""
        self.log.append(events.WorkloadFailed(workload, failure))
        raise WorkerUnusable(failure)

    async def shut_down(self, *, will_resume: bool = False) -> None:
        """Let the shutdown hooks run. The trial's results stand even if those fail or hang.

        If the trial `will_resume`, the workers first hash the next batch, as a witness.
        """
        is_current = self.status.is_current(self.log.state) and self.workers.in_sync
        takes_witness = will_resume and is_current and not self.mode.replaying
        self.timer.cancel_write()
        # A checkpoint can fail during a step, and that step must stop before the hooks can run.
        self.workers.suspend()
        self.workers.send(messages.Terminate(self.position.batches if takes_witness else None))
        try:
            while not isinstance(news := await self.workers.listen(self._grace()), messages.Reply):
                if isinstance(news, messages.Notice):
                    self.log.warn_once(news.text)
                if self._grace() <= 0:
                    return
        except WorkerGone as lost:
            if lost.failure.kind == "hang":
                _log.warning("The worker hung as it shut down:\n%s", lost.failure.traceback)
            return
        if isinstance(news.result, Failure):
            _log.warning("A shutdown hook failed:\n%s", news.result.traceback)
        elif isinstance(news.result, messages.Done) and any(news.result.witness):
            self.log.append(events.WitnessTaken(self.position, news.result.witness))

    async def _result(self, workload: Workload | None, *, is_work: bool) -> messages.Result:
        """Wait for a result. `is_work` marks a step or a validation, whose time is counted.

        Work is also asked to suspend when a checkpoint is due or the lifecycle wants that. Only a
        step can do that, so a validation runs to its end.
        """
        result = None
        while result is None:
            left = self.timer.seconds_until_due(self.log.state) if is_work else math.inf
            if is_work and (left <= 0 or self.lifecycle().wants_boundary):
                self.workers.suspend()
                left = math.inf
            result = await self._listen(left)
            began, self._timed_until = self._timed_until, trio.current_time()
            self.timer.add_work(is_work * (self._timed_until - began))
        if isinstance(result, Failure):
            if self.workers.in_sync:
                await self.committer.wait_for_write()
            self._skip_or_fail(workload, result)
        return result

    def _skip_or_fail(self, workload: Workload | None, failure: Failure) -> NoReturn:
        seeks_nan = self.mode.sought_nan is not None
        outcome = failure if seeks_nan else skip_or_failure(self.log.state, failure)
        if isinstance(outcome, Failure):
            self.fail(workload, outcome)
        self.log.append(outcome)
        _log.warning("The loss of batch %d is not finite, so it is skipped.", outcome.batch_idx)
        raise WorkerUnusable

    async def _listen(self, seconds: float) -> messages.Result | None:
        """Handle one piece of news from the workers, and return it if it is a result."""
        if await self.committer.act_on_report():
            return None
        if (grace := self._grace()) <= 0:
            _log.warning(
                "%s has used up its grace, so its workers are killed.", self.log.folder.path
            )
            raise WorkerUnusable
        try:
            news = await self.workers.listen(min(seconds, grace))
        except WorkerGone as lost:
            self.log.append(events.WorkerLost(lost.failure))
            raise WorkerUnusable(lost.failure) from None
        match news:
            case messages.Reply(_, result):
                return result
            case messages.Progress(batches):
                self._saw(batches)
            case messages.Notice(text):
                self.log.warn_once(text)
            case messages.OtherData(batch_idx, expected, found) if self.log.state.witness:
                self.log.append(events.Diverged(batch_idx, "data", expected, found))
                _log.warning(_OTHER_DATA, batch_idx)
            case messages.SaveHere():
                self.wants_save = self.timer.is_enabled
            case messages.Written() | messages.WriteFailed():
                self.committer.receive(news)
        self.log.sync_soon()
        return None

    def _saw(self, batches: int) -> None:
        self.batches_seen = max(batches, self.batches_seen)
        self.pace.note(trio.current_time(), self.batches_seen)

    def _grace(self) -> float:
        # This is rounded, since a shorter wait might not move a floating-point clock.
        left = self.lifecycle().deadline - trio.current_time()
        return left if left == math.inf else round(left, 6)
