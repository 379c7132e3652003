"""Takes one worker's checkpoints from a snapshot to a commit, and prunes those that expire."""

import contextlib
import functools
import logging
import math
from collections.abc import Awaitable, Callable
from pathlib import Path

import trio
from attrs import evolve

from trialog._coordinator.ledger import Ledger
from trialog._coordinator.worker import Setback, Worker
from trialog._coordinator.world import World
from trialog._coordinator.writes import Write, Writes
from trialog._core import restarts
from trialog._core.retention import expired
from trialog._core.state import Checkpoint
from trialog._errors import CheckpointUnwritable, StorageError
from trialog._store import checkpoints
from trialog_wire import events, messages
from trialog_wire.workloads import Failure, Position, Saved, Workload

_QUICK_TRIES = 2
_STALLED = Failure("transient", checkpoints.REFUSED, "The write of a checkpoint has stalled.")

_log = logging.getLogger("trialog")


class Checkpointer:
    """A write that fails costs no worker: that still holds the snapshot, and writes it again."""

    def __init__(
        self,
        world: World,
        ledger: Ledger,
        worker: Worker,
        restored: Position,
        ask: Callable[[messages.Command, Workload | None], Awaitable[messages.Result]],
        listen: Callable[[float], Awaitable[object]],
    ) -> None:
        """`ask` gets the worker's answer to a command. `listen` waits for any news of it."""
        self._world = world
        self._ledger = ledger
        self._worker = worker
        self._ask = ask
        self._listen = listen
        self._reports: dict[int, messages.Written | messages.WriteFailed] = {}
        self.writes = Writes(restored)
        self.unannounced: str | None = None
        """The uuid of a commit whose hooks have not run yet."""

    async def snapshot(self, write: Write, replaying: bool, workload: Workload | None) -> Saved:
        self.writes.current = None  # Even a snapshot that fails overwrites the last one.
        saved = await self._ask(self._next_try(write, replaying), workload)
        assert isinstance(saved, Saved), saved
        self.writes.begin(write)
        return saved

    def hear(self, report: messages.Written | messages.WriteFailed) -> None:
        self._reports[report.attempt] = report  # It may overtake the answer to its Save.

    async def act_on_report(self) -> bool:
        """Return whether there was one for the write that is under way."""
        write, report = self.writes.current, self._reports.get(self.writes.attempt)
        if write is None or write.failure or report is None:
            return False
        await self._commit(write, report)
        return True

    async def insist(self, is_hurried: Callable[[], bool]) -> None:
        """Return once the write is committed, or raise `CheckpointUnwritable`."""
        await self.finish()
        while write := self.writes.current:
            await self.write_again(write)
            await self.finish()
            if write.failure and not await self._wait_to_try_again(is_hurried):
                raise CheckpointUnwritable(
                    f"{write.failure.message} What was logged is safe, and whatever no checkpoint "
                    "holds is done again when the trial goes on.",
                    write.failure,
                )

    async def finish(self, *, may_stall: bool = True) -> None:
        """Return once the write is committed, or has failed and been tried again."""
        while write := self.writes.current:
            if write.failure and write.tries >= _QUICK_TRIES:
                return
            if write.failure:
                await self.write_again(write)
            patience = self.writes.seconds_to_stall(self._ledger.state) if may_stall else math.inf
            deadline = trio.current_time() + patience
            while self.writes.current and not write.failure:
                if (left := round(deadline - trio.current_time(), 6)) > 0:
                    await self._listen(left)
                else:
                    self._note_refusal(write, _STALLED)

    async def write_again(self, write: Write) -> None:
        with contextlib.suppress(StorageError):  # If it cannot be made anew, the write says why.
            self._ledger.folder.prepare_launch(self._worker.scratch.name)
        await self._ask(evolve(self._next_try(write, replaying=True), again=True), None)
        self.writes.begin(write)

    async def pass_over(self, checkpoint: Checkpoint, damage: str) -> None:
        path = self._ledger.folder.checkpoint(checkpoint.uuid)
        lack = await self._world.offload(
            lambda: checkpoints.missing(self._world.disk, path, checkpoint)
        )
        drop = events.CheckpointDropped(checkpoint.uuid, lack or damage)
        checkpoints.warn_of_damage(path, drop)
        await self._drop([drop])

    async def _wait_to_try_again(self, is_hurried: Callable[[], bool]) -> bool:
        """Return False if it is time to give up."""
        if (failures := self.writes.failures) > self._ledger.state.settings.max_restarts:
            return False
        deadline = trio.current_time() + restarts.backoff(failures)
        while not is_hurried() and await self._worker.bell.wait_until(deadline):
            pass
        return not is_hurried()

    def _next_try(self, write: Write, replaying: bool) -> messages.Save:
        self.writes.attempt += 1
        return messages.Save(write.uuid, str(self._draft()), replaying, self.writes.attempt)

    def _draft(self) -> Path:
        return self._worker.scratch / str(self.writes.attempt)

    async def _commit(self, write: Write, report: messages.Written | messages.WriteFailed) -> None:
        self._reports.clear()
        outcome: dict[str, int] | Failure
        if isinstance(report, messages.WriteFailed):
            outcome = report.failure
        else:
            outcome = await self._world.offload(lambda: self._move_into_place(report)) or {}
        if isinstance(outcome, Failure):
            if outcome.type != checkpoints.REFUSED:
                self._ledger.append(events.CheckpointFailed(write.uuid, outcome))
                raise Setback(outcome)
            await self._ledger.confirm()  # The whole folder may be gone.
            with contextlib.suppress(StorageError):  # The log may need the room.
                await self._world.offload(lambda: self._world.disk.remove(self._draft()))
            self._note_refusal(write, outcome)
            return
        assert isinstance(report, messages.Written), report
        self._ledger.append(
            events.CheckpointCommitted(
                write.uuid,
                write.position,
                report.digest,
                report.files,
                outcome,
                report.seconds,
                write.automatic,
            )
        )
        self.writes.succeed()
        self.unannounced = write.uuid
        await self._drop(
            [events.CheckpointDropped(each.uuid) for each in expired(self._ledger.state)]
        )

    def _move_into_place(self, written: messages.Written) -> dict[str, int] | Failure:
        self._ledger.check()  # Another writer may have committed a checkpoint of this name.
        try:
            return self._ledger.folder.commit(self._draft(), written.uuid, written.files)
        except OSError as error:
            return checkpoints.write_failure(self._ledger.folder.checkpoint(written.uuid), error)

    def _note_refusal(self, write: Write, failure: Failure) -> None:
        self._ledger.append(events.CheckpointFailed(write.uuid, failure, fatal=False))
        self.writes.fail(write, failure)
        if self.writes.failures == 1:
            _log.warning("%s The checkpoint will be tried again.", failure.message)

    async def _drop(self, drops: list[events.CheckpointDropped]) -> None:
        for drop in drops:
            self._ledger.append(drop)
        await self._ledger.seal()
        for drop in drops:
            if not drop.may_turn_up:
                path = self._ledger.folder.checkpoint(drop.uuid)
                await self._world.offload(functools.partial(self._world.disk.remove, path))
