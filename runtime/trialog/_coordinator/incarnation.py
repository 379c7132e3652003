"""A trial as it lives in one worker: restored, caught up with the log, then working."""

import itertools
import logging
import math
import uuid as uuids
from collections.abc import Callable
from typing import NoReturn

import trio
from attrs import Factory, evolve, frozen

from trialog._coordinator.checkpointer import Checkpointer
from trialog._coordinator.ledger import Ledger
from trialog._coordinator.worker import Setback, Worker, WorkerLost
from trialog._coordinator.world import World
from trialog._coordinator.writes import Write
from trialog._core import intervals
from trialog._core.bursts import logged_bursts, next_step
from trialog._core.faults import FaultPlan
from trialog._core.parsing import unparse
from trialog._core.restore import Plan, divergence, position_after, rows_between
from trialog._core.schedule import numbered
from trialog_wire import events, messages
from trialog_wire.workloads import (
    RUNTIME,
    Failure,
    Response,
    Saved,
    Suspended,
    Trained,
    Validated,
    Workload,
)

Worked = Trained | Suspended | Validated

_log = logging.getLogger("trialog")


@frozen
class Manner:
    """How a trial is being run."""

    rehearsal: bool = False
    """Nothing that it does counts, so the trial is told that it is replaying."""
    refuse_divergence: bool = False
    one_try: bool = False
    probe: messages.Probe | None = None
    faults: FaultPlan = Factory(FaultPlan)


class Incarnation:
    def __init__(
        self,
        world: World,
        ledger: Ledger,
        worker: Worker,
        plan: Plan,
        manner: Manner,
        preempting: Callable[[], bool],
        is_hurried: Callable[[], bool],
    ) -> None:
        """`is_hurried` says that the slot is wanted, so there is no time to wait for the disk."""
        self._world = world
        self._ledger = ledger
        self._manner = manner
        self._preempting = preempting
        self._is_hurried = is_hurried
        self.worker = worker
        self.plan = plan
        self.position = plan.start
        self.batches_seen = plan.start.batches
        self.caught_up = False
        self._diverged = False
        self._checkpointer = Checkpointer(
            world, ledger, worker, plan.start, self._ask, self._listen
        )
        self._writes = self._checkpointer.writes
        self._timed_until = 0.0
        self._latest: Workload | None = None
        self._has_callbacks = False

    @property
    def is_current(self) -> bool:
        """Whether it runs the latest revision, at the end of the log."""
        state = self._ledger.state
        return self.position == state.position and self.plan.revision == len(state.revisions) - 1

    async def start(self, threads: int) -> None:
        state, folder, plan = self._ledger.state, self._ledger.folder, self.plan
        revision, checkpoint = state.revisions[plan.revision], plan.checkpoint
        threads = revision.settings.resources.threads or state.threads or threads
        stored = None
        if checkpoint:
            path, files = str(folder.checkpoint(checkpoint.uuid)), dict(checkpoint.files)
            stored = messages.StoredCheckpoint(checkpoint.uuid, path, files, plan.start.batches)
        start = messages.Start(
            revision.trial_id,
            unparse(revision.settings),
            unparse(state.revisions[0].settings),
            state.opened.root if state.opened else str(folder.path),
            str(folder.code(revision.code)),
            str(folder.output),
            threads,
            stored,
            replaying=self._manner.rehearsal or not self.is_current,
            rendezvous=str(self.worker.scratch / "rendezvous"),
            probe=self._manner.probe,
            engine_scheme=state.engine_scheme,
        )
        ready = await self._ask(start)
        if checkpoint and isinstance(ready, messages.Damaged):
            await self._checkpointer.pass_over(checkpoint, ready.reason)
            raise Setback
        assert isinstance(ready, messages.Ready), ready
        _warn_if_changed(dict(state.environment or ready.environment), ready.environment)
        if state.shape and state.steps_completed and revision is state.revision:
            lengths = state.shape.loader_length, ready.shape.loader_length
            _warn_if_changed(*({"the training loader's length": str(each)} for each in lengths))
        self._has_callbacks = ready.has_callbacks
        restored, pids = stored.uuid if stored else None, self.worker.pids
        self._ledger.append(
            events.WorkerStarted(
                pids[0], plan.revision, restored, ready.shape, threads, ready.environment, pids
            )
        )

    async def catch_up(self, check_interrupt: Callable[[], None]) -> None:
        """Repeat what the log holds between here and the plan's end."""
        await self._rewrite_if_pending()
        logged = self._ledger.read(self.position.seq + 1)
        planned = itertools.takewhile(lambda event: event.seq <= self.plan.end.seq, logged)
        for answer, more in logged_bursts(e for e in planned if isinstance(e, events.Answer)):
            if isinstance(answer.response, Saved):
                continue
            while self.position < position_after(answer):
                if not self.worker.goes_on:
                    check_interrupt()
                    await self._between_workloads()
                await self._repeat(answer, more)
            await self._rewrite_if_pending()
        if self._diverged:
            if self.position != self._writes.saved:
                await self._begin_saving(automatic=False)
            await self._see_write_out()
        self.caught_up = True

    async def perform(self, workload: Workload, more: int) -> Response | None:
        """Run a new workload, and offer `more` like it. Return None if it is not yet finished."""
        if workload.kind is Workload.Kind.CHECKPOINT_MODEL:
            return await self._checkpoint(workload)
        await self._between_workloads()
        self._ledger.append(events.WorkloadIssued(workload))
        command = messages.Execute(workload, self._manner.rehearsal, more=more)
        return self._note(workload, await self._execute(command))

    async def follow(self, step: Workload) -> Response | None:
        """As `perform`, for the step that the worker has gone on to by itself."""
        self._ledger.append(events.WorkloadIssued(step))
        return self._note(step, await self._next_of_burst(step))

    async def save(self, *, even_if_fresh: bool = False) -> None:
        """Return once a checkpoint of where the worker is has been committed."""
        if self.position != self._writes.saved or even_if_fresh:
            await self._begin_saving(automatic=False)
        await self.settle()

    async def settle(self) -> None:
        """Wait for the last checkpoint to be committed, and run the hooks that follow it."""
        await self._checkpointer.insist(self._is_hurried)
        await self._announce()

    async def terminate(self) -> None:
        """Let the shutdown hooks run. Whatever becomes of them, the trial's results stand."""
        self._writes.current = None
        self.worker.suspend()  # A checkpoint may have failed in mid-step.
        self.worker.ask(messages.Terminate())
        try:
            while not isinstance(news := await self.worker.listen(math.inf), messages.Reply):
                if isinstance(news, messages.Notice):
                    self._ledger.warn_once(news.text)
        except WorkerLost as lost:
            if lost.failure.kind == "hang":
                _log.warning("The worker hung as it shut down:\n%s", lost.failure.traceback)
            return
        if isinstance(news.result, Failure):
            _log.warning("A shutdown hook failed:\n%s", news.result.traceback)

    async def _between_workloads(self) -> None:
        writes, urgent = self._writes, self._urgent_save()
        if urgent is not None and self.position.batches >= urgent and self.position != writes.saved:
            await self._begin_saving(automatic=True)
            # The worker may not live through another batch, so the write comes first.
            await self._checkpointer.finish(may_stall=False)
        elif self._seconds_to_attention() <= 0:
            write = writes.current
            if writes.is_overdue(self._ledger.state) and self.position != writes.saved:
                await self._begin_saving(automatic=True)
            elif write and write.failure:
                await self._checkpointer.write_again(write)
            else:
                writes.unsaved_seconds = 0.0
        await self._announce()

    async def _begin_saving(self, *, automatic: bool) -> None:
        if self.is_current:
            workload = numbered(self._ledger.state, Workload.Kind.CHECKPOINT_MODEL, origin=RUNTIME)
            await self._checkpoint(workload, automatic)
        else:  # Behind the end of the log there is no place for a workload.
            await self._snapshot_behind(Write(self._new_uuid(), self.position, automatic))

    async def _see_write_out(self) -> None:
        """As `settle`, for when the trial can go on without the checkpoint."""
        await self._checkpointer.finish()
        await self._announce()

    async def _repeat(self, answer: events.Answer, more: int) -> None:
        goal = position_after(answer)
        suspend_at = goal.batches if isinstance(answer.response, Suspended) else None
        if self.worker.goes_on:
            result = await self._next_of_burst(answer.workload)
        else:
            result = await self._execute(messages.Execute(answer.workload, True, suspend_at, more))
        if isinstance(result, Suspended):
            batches = answer.workload.total_batches_processed + result.batches_done
            if batches < goal.batches:
                self.position = evolve(self.position, batches=batches)
                return
        self.position = goal
        difference = divergence(answer, result)
        self._ledger.append(events.WorkloadRepeated(answer.workload, difference is None))
        if difference and not self._diverged:
            self._diverged = True
            self._report(difference)

    def _report(self, difference: events.Diverged) -> None:
        self._ledger.append(difference)
        message = (
            f"The trial does not repeat itself: at batch {difference.batch_idx}, "
            f"{difference.metric} was {difference.logged!r:.80} and is now "
            f"{difference.repeated!r:.80}. The usual causes are state that is in no state_dict, "
            "a private random generator, and changed data or hardware."
        )
        strict = self._ledger.state.settings.reproducibility.deterministic == "strict"
        if strict or self._manner.refuse_divergence:
            self._fail(None, Failure("misuse", "Diverged", message, difference.batch_idx))
        _log.warning("%s It goes on from the new weights.", message)

    async def _rewrite_if_pending(self) -> None:
        pending = self._ledger.state.pending
        if pending and pending.position == self.position:
            await self._snapshot_behind(Write(pending.uuid, self.position, pending.automatic))
            await self._see_write_out()

    async def _checkpoint(self, workload: Workload, automatic: bool = False) -> Response:
        await self._see_write_out()
        self._ledger.append(events.WorkloadIssued(workload))
        write = Write(self._new_uuid(), self.position, automatic)
        saved = await self._checkpointer.snapshot(write, self._manner.rehearsal, workload)
        return self._complete(workload, saved)

    async def _snapshot_behind(self, write: Write) -> None:
        """For a checkpoint that has no new workload in the log."""
        await self._see_write_out()
        await self._checkpointer.snapshot(write, True, None)

    def _note(self, workload: Workload, result: Worked) -> Response | None:
        if not isinstance(result, Suspended):
            return self._complete(workload, result)
        logged = self.position.batches - workload.total_batches_processed
        if result.batches_done > logged:
            news = rows_between(result, logged, result.batches_done) if logged else result
            self._ledger.append(events.WorkloadSuspended(workload, news))
            self.position = self._ledger.state.position
        return None

    def _complete(self, workload: Workload, response: Response) -> Response:
        had_nan = self._ledger.state.first_nan is not None
        self._ledger.append(events.WorkloadCompleted(workload, response))
        self.position = self._ledger.state.position
        if not had_nan and (batch_idx := self._ledger.state.first_nan) is not None:
            _log.warning("The loss of batch %d is not finite.", batch_idx)
        return response

    async def _announce(self) -> None:
        uuid, self._checkpointer.unannounced = self._checkpointer.unannounced, None
        if uuid and self._has_callbacks:
            await self._ask(messages.Announce(uuid, str(self._ledger.folder.checkpoint(uuid))))

    async def _execute(self, command: messages.Execute) -> Worked:
        self._latest = command.workload
        if (urgent := self._urgent_save()) is not None:
            pause_from = max(urgent, self.position.batches + 1)
            command = evolve(command, more=0, pause_from=pause_from)
        result = await self._ask(command, command.workload)
        assert isinstance(result, Worked), result
        return result

    async def _next_of_burst(self, step: Workload) -> Worked:
        assert self._latest and step == next_step(self._latest), "the worker is at another step"
        self._latest = step
        result = await self._answer(step, is_work=True)
        assert isinstance(result, Worked), result
        return result

    async def _ask(
        self, command: messages.Command, workload: Workload | None = None
    ) -> messages.Result:
        assert not self.worker.goes_on, "the worker is ahead of the log"
        self.worker.ask(command)
        self._timed_until = trio.current_time()
        return await self._answer(workload, is_work=isinstance(command, messages.Execute))

    async def _answer(self, workload: Workload | None, *, is_work: bool) -> messages.Result:
        reply = None
        while reply is None:
            left = self._seconds_to_attention() if is_work else math.inf
            if is_work and (left <= 0 or self._preempting()):
                self.worker.suspend()
                left = math.inf
            reply = await self._listen(left)
            began, self._timed_until = self._timed_until, trio.current_time()
            self._writes.unsaved_seconds += is_work * (self._timed_until - began)
        if isinstance(reply, Failure):
            if self.worker.is_in_step:
                await self._checkpointer.finish()
            self._fail(workload, reply)
        return reply

    async def _listen(self, seconds: float) -> messages.Result | None:
        if await self._checkpointer.act_on_report():
            return None
        try:
            news = await self.worker.listen(seconds)
        except WorkerLost as lost:
            self._ledger.append(events.WorkerLost(lost.failure))
            raise Setback(lost.failure) from None
        match news:
            case messages.Reply(_, result):
                return result
            case messages.Progress(batches):
                self.batches_seen = batches
            case messages.Notice(text):
                self._ledger.warn_once(text)
            case messages.Written() | messages.WriteFailed():
                self._checkpointer.hear(news)
        self._ledger.sync_soon()
        return None

    def _fail(self, workload: Workload | None, failure: Failure) -> NoReturn:
        self._ledger.append(events.WorkloadFailed(workload, failure))
        raise Setback(failure)

    def _seconds_to_attention(self) -> float:
        # A replay's worker is never replaced, so nothing would restore a timed checkpoint.
        if self._manner.one_try and not self._writes.current:
            return math.inf
        return self._writes.seconds_to_attention(self._ledger.state)

    def _urgent_save(self) -> int | None:
        if self._manner.one_try:
            return None
        return intervals.urgent_save(self._ledger.state, self.plan.start, self._writes.saved)

    def _new_uuid(self) -> str:
        return str(uuids.UUID(self._world.new_id(), version=4))


def _warn_if_changed(before: dict[str, str], now: dict[str, str]) -> None:
    changed = [
        f"{key} {before.get(key)} is now {now[key]}" for key in now if before.get(key) != now[key]
    ]
    if changed:
        _log.warning("Results may differ from an undisturbed run's: %s.", "; ".join(changed))
