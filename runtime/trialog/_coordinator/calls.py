"""Runs the calls on one trial in order, in a task that no caller can cancel."""

import functools
import logging
from collections import deque
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

import trio
from attrs import Factory, define

from trialog._coordinator.ledger import Ledger
from trialog._coordinator.slots import Slots
from trialog._coordinator.supervisor import Ended, Interrupted, Supervisor
from trialog._core.restore import what_is_saved
from trialog._core.schedule import resolve
from trialog._core.state import State
from trialog._errors import (
    CheckpointUnwritable,
    InvalidHP,
    Preempted,
    StorageError,
    TrialFailed,
    TrialLocked,
    TrialogError,
)
from trialog_wire import events

T = TypeVar("T")

_IDLE_SECONDS = 1.0

_log = logging.getLogger("trialog")


@define(eq=False)
class _Call:
    action: Callable[[], Awaitable[Any]]
    done: trio.Event = Factory(trio.Event)
    result: Any = None
    error: BaseException | None = None
    gave_way: bool = False


class Calls:
    def __init__(
        self,
        supervisor: Supervisor,
        ledger: Ledger,
        slots: Slots,
        may_keep_lock: Callable[[], bool],
    ) -> None:
        self._supervisor = supervisor
        self._ledger = ledger
        self._slots = slots
        self._may_keep_lock = may_keep_lock
        self._queue: deque[_Call] = deque()
        self._active: _Call | None = None
        self._last: _Call | None = None
        self._unreported: Exception | None = None
        self._told_of_storage = False

    async def call(self, action: Callable[[], Awaitable[T]]) -> T:
        await trio.lowlevel.checkpoint_if_cancelled()
        if self._last:
            raise TrialogError(
                f"This handle of {self._ledger.folder.path} is closed. Use it inside its "
                "open_trial block, or open the trial again."
            )
        call = self._enqueue(action)
        try:
            await call.done.wait()
        except BaseException:
            if call in self._queue:
                self._queue.remove(call)
            self._supervisor.abandoned |= call is self._active
            self._supervisor.preempting |= call.gave_way  # Nobody has heard of it.
            self._supervisor.notice()
            raise
        if call.error:
            self._told_of_storage |= not self._ledger.is_writable
            raise call.error
        result: T = call.result
        return result

    async def close(self) -> None:
        """Pause, once the calls that are queued have ended."""
        self._last = self._last or self._enqueue(self._leave)
        await self._last.done.wait()
        error, self._last.error = self._last.error, None
        if error and not (isinstance(error, StorageError | TrialLocked) and self._told_of_storage):
            raise error

    @trio.lowlevel.enable_ki_protection  # Ctrl-C goes to the host's task, which closes us in order.
    async def serve(self) -> None:
        try:
            while not self._last or self._queue:
                if self._queue:
                    await self._run(self._queue.popleft())
                else:
                    await self._idle()
        finally:
            try:
                with trio.CancelScope(shield=True):
                    await self._ledger.close()
            finally:
                self._refuse_the_rest()

    def _refuse_the_rest(self) -> None:
        """Nobody may be left waiting for this task, even if the runtime has crashed around it."""
        self._last = self._last or _Call(self._leave)
        for call in (self._active, *self._queue):
            if call and call is not self._last:
                call.error = TrialogError("The runtime ended before this call did.")
                call.done.set()
        self._last.done.set()

    async def pause(self, status: events.Halt | None = None) -> None:
        state = self._ledger.state
        if not state.has_ended and not state.invalid_hp and state.position != state.fresh:
            await self._supervisor.save()
        await self.halt(status or _status_at_rest(self._ledger.state))

    async def vacate(self) -> None:
        """As `pause`, but it starts no worker just to save what an earlier writer left."""
        if self._supervisor.live:
            await self._supervisor.settle()
            await self.pause()
        elif self._ledger.state.status == "running" and self._ledger.is_writable:
            await self.halt(_status_at_rest(self._ledger.state))

    async def halt(self, status: events.Halt) -> None:
        await self._supervisor.release()
        self.declare(status)

    def declare(self, status: events.Halt) -> None:
        state = self._ledger.state
        if status != state.status:
            self._ledger.append(events.TrialHalted(status, state.invalid_hp and state.failure))

    def _enqueue(self, action: Callable[[], Awaitable[Any]]) -> _Call:
        self._queue.append(call := _Call(action))
        self._supervisor.bell.ring()
        return call

    async def _run(self, call: _Call) -> None:
        self._active, self._supervisor.abandoned = call, False
        try:
            error, self._unreported = self._unreported, None
            if error and call is not self._last:
                raise error
            action = call.action if call is self._last else functools.partial(self._vouched, call)
            call.result = await self._guarded(action)
        except trio.Cancelled:
            raise
        except BaseException as error:  # A stream may raise any.
            call.error = error
        self._active = None
        if call.gave_way and not self._supervisor.abandoned:
            self._supervisor.preempting = False
        self._supervisor.abandoned = False
        if call is not self._last:
            call.done.set()

    async def _vouched(self, call: _Call) -> Any:
        """An answer that adds nothing to the log has no sync to show that the log is still ours."""
        count, result = self._ledger.count, await call.action()
        if self._ledger.count == count:
            await self._ledger.confirm()
        return result

    async def _guarded(self, action: Callable[[], Awaitable[T]]) -> T:
        """Whatever happens, the caller hears of it only once the log has it on disk."""
        try:
            return await self._translated(action)
        except CheckpointUnwritable:
            raise  # The worker is sound, and holds work that the next call may yet save.
        except (StorageError, TrialLocked):
            await self._supervisor.release(gently=False)
            raise
        finally:
            if (live := self._supervisor.live) and live.worker.goes_on:
                await self._supervisor.release(gently=False)  # Its weights must never be saved.
            if self._supervisor.live:
                await self._sync()
            else:
                await self._supervisor.release()
                await self._ledger.seal()
                await self._ledger.rest(keep_lock=self._may_keep_lock())

    async def _sync(self) -> None:
        try:
            await self._ledger.sync()
        except TrialogError:
            await self._supervisor.release(gently=False)
            raise

    async def _translated(self, action: Callable[[], Awaitable[T]]) -> T:
        try:
            try:
                return await action()
            except Interrupted:
                if self._supervisor.preempting:
                    await self.give_way()
                saved = what_is_saved(self._ledger.state)
                raise Preempted(f"The trial was preempted. {saved} Call again to go on.") from None
        except Ended:
            state = self._ledger.state
            if state.invalid_hp:
                await self.halt("invalid_hp")
            raise ending_error(state) from None

    async def give_way(self, status: events.Halt = "preempted") -> None:
        await self._supervisor.save_in_haste()
        await self.halt(status)
        if self._active:
            self._active.gave_way = True

    async def _leave(self) -> None:
        try:
            await self.vacate()
        except Interrupted:
            await self.give_way(_status_at_rest(self._ledger.state))
        except CheckpointUnwritable:
            await self.halt(_status_at_rest(self._ledger.state))
            raise
        finally:
            await self._supervisor.release(gently=False)

    async def _idle(self) -> None:
        supervisor = self._supervisor
        settled_at = trio.current_time() + _IDLE_SECONDS
        while not self._queue and supervisor.live and trio.current_time() < settled_at:
            await supervisor.bell.wait(settled_at - trio.current_time())
        if supervisor.live and not self._queue:
            await self._in_background(self._ledger.seal)
        while not self._queue:
            if supervisor.claim and self._slots.is_wanted():
                supervisor.claim.giving_way = True
                await self._in_background(self._leave)
            else:
                await supervisor.bell.wait()

    async def _in_background(self, action: Callable[[], Awaitable[None]]) -> None:
        try:
            await self._guarded(action)
        except Exception as error:  # It must reach neither the runtime nor the trial that waits.
            _log.warning("%s failed while it was idle. %s", self._ledger.folder.path, error)
            self._unreported = self._unreported or error


def _status_at_rest(state: State) -> events.Halt:
    if state.status not in ("running", "interrupted"):
        return state.status
    if state.invalid_hp:
        return "invalid_hp"
    end = resolve(state, state.settings.searcher.max_length)
    is_done = state.reached is not None and state.reached.steps_completed == end
    return "completed" if is_done else "paused"


def ending_error(state: State) -> TrialogError:
    failure = state.failure
    assert failure, "a trial that ends badly logs why"
    if state.invalid_hp:
        return InvalidHP(failure.message)
    where = "" if failure.batch_idx is None else f" at batch {failure.batch_idx}"
    cause = failure.traceback.strip()
    if failure.message not in cause:
        cause = f"{failure.message}\n{cause}".strip()
    return TrialFailed(f"The trial failed{where}.\n{cause}", failure)
