"""Gets workloads done, on however many workers that takes."""

import contextlib
import functools
import logging
from collections.abc import Awaitable, Callable, Iterator
from typing import TypeVar

import trio

from trialog._coordinator.bell import Bell
from trialog._coordinator.incarnation import Incarnation, Manner
from trialog._coordinator.ledger import Ledger
from trialog._coordinator.slots import Claim, Slots
from trialog._coordinator.worker import Setback, Worker
from trialog._coordinator.world import World
from trialog._core import restarts
from trialog._core.restore import restore_plan
from trialog._core.schedule import steps_after
from trialog._core.state import Checkpoint
from trialog._errors import CheckpointUnwritable, TrialogError
from trialog_wire import events
from trialog_wire.workloads import Response, Workload

T = TypeVar("T")

_log = logging.getLogger("trialog")


class Interrupted(Exception):
    """A preemption is pending, or nobody waits for this work any more."""


class Ended(Exception):
    """The trial has failed, or its hyperparameters are invalid. The state says which."""


class Supervisor:
    def __init__(self, world: World, slots: Slots, ledger: Ledger, manner: Manner) -> None:
        self._world = world
        self._slots = slots
        self._ledger = ledger
        self._manner = manner
        self.bell = Bell()
        self.claim: Claim | None = None
        self.live: Incarnation | None = None
        self.preempting = False
        self.abandoned = False
        self._issued = False
        self._waiting: trio.CancelScope | None = None
        self._broken_revisions: set[int] = set()

    def notice(self) -> None:
        """Call this after setting `preempting` or `abandoned`."""
        self.bell.ring()
        if self._waiting and self._is_interrupted():
            self._waiting.cancel()

    async def prepare(self) -> None:
        """Have a worker of the latest revision at the end of the log."""
        await self._persist(self._current)

    async def catch_up(self) -> None:
        """As `prepare`, but a worker of the revision that ran the last workload will do."""
        await self._persist(self._at_end)

    async def complete(self, workload: Workload, toward: int = 0) -> Response:
        """`toward` is a promise to go on with the schedule to that target, which allows a burst."""

        async def attempt() -> Response | None:
            live = await self._current()
            if live.worker.goes_on:
                self._issued = True
                return await live.follow(workload)
            self._check_interrupt()
            if self._ledger.state.status != "running":  # The worker has outlived a pause.
                self._ledger.append(events.TrialResumed())
            self._issued = True
            # Only now, since a new worker may have found another length for an epoch.
            return await live.perform(workload, steps_after(self._ledger.state, workload, toward))

        try:
            while (response := await self._persist(attempt)) is None:
                pass
        finally:
            self._issued = False
        return response

    async def settle(self) -> None:
        """Return once every checkpoint that was answered is committed."""

        async def attempt() -> None:
            if self._ledger.state.pending:
                await (await self._at_end()).settle()
            elif self.live:
                await self.live.settle()

        await self._persist(attempt)

    async def save(self) -> Checkpoint:
        """Return a committed checkpoint that nothing in the log follows."""

        async def attempt() -> None:
            live, state = await self._at_end(), self._ledger.state
            await live.save(even_if_fresh=state.saved is None and state.pending is None)

        await self.settle()
        while (saved := self._ledger.state.saved) is None:
            await self._persist(attempt)
        return saved

    async def save_in_haste(self) -> None:
        """Save wherever the worker is, if it lasts. The log holds all the same."""
        try:
            if self.live:
                with contextlib.suppress(CheckpointUnwritable):
                    await self.live.save()
        except Setback as setback:
            with contextlib.suppress(Interrupted):
                await self._recover(setback)

    async def release(self, *, gently: bool = True) -> None:
        """End the worker and free the slot."""
        try:
            if self.live and gently:
                await self.live.terminate()
        finally:
            try:
                await self._discard()
            finally:
                self._free_slots()

    def _free_slots(self) -> None:
        if self.claim:
            self._slots.release(self.claim)
            self.claim = None

    async def _persist(self, attempt: Callable[[], Awaitable[T]]) -> T:
        while True:
            try:
                return await attempt()
            except Setback as setback:
                await self._recover(setback)
                has_hung = setback.failure and setback.failure.kind == "hang"
                if has_hung and self.claim and self.claim.giving_way:
                    raise Interrupted from None  # Another trial must not wait for more hangs.

    async def _recover(self, setback: Setback) -> None:
        state, live = self._ledger.state, self.live
        assert live, "only a worker has setbacks"
        failure = setback.failure
        if failure and failure.kind == "invalid_hp":
            if state.invalid_hp == "at once" or not (live.is_current and live.worker.is_in_step):
                await live.terminate()
                await self._discard()
            raise Ended
        if failure and failure.kind not in ("exit", "hang"):
            await live.terminate()
        await self._discard()
        if failure is None:
            return
        verdict = restarts.verdict(state.streak, state.settings)
        outdated = live.plan.revision < len(state.revisions) - 1
        if self._manner.one_try:
            verdict, outdated = "failed", False
        if verdict and outdated and restarts.blames_code(state, failure):
            _log.warning("The earlier code or config fails, so its successor repeats its batches.")
            self._broken_revisions.add(live.plan.revision)
        elif verdict:
            self._ledger.append(events.TrialHalted(verdict, failure))
            raise Ended
        elif seconds := restarts.delay(state.streak):
            self._ledger.sync_soon()
            with self._interruptible():
                await trio.sleep(seconds)

    async def _current(self) -> Incarnation:
        while not (live := await self._at_end()).is_current:
            await self._hand_over(live)
        return live

    async def _at_end(self) -> Incarnation:
        """A worker at the end of the log, of whichever revision ran the last workload."""
        while True:
            live = self.live or await self._start()
            if not live.caught_up:
                await live.catch_up(self._check_interrupt)
            if live.position == self._ledger.state.position:
                return live
            await self._hand_over(live)

    async def _hand_over(self, live: Incarnation) -> None:
        await live.save()
        await live.terminate()
        await self._discard()

    async def _start(self) -> Incarnation:
        world, ledger = self._world, self._ledger
        plan = restore_plan(ledger.state, self._broken_revisions)
        count = ledger.state.revisions[plan.revision].settings.resources.slots_per_trial
        if self.claim and self.claim.count != count:
            self._free_slots()
        with self._interruptible():
            self.claim = self.claim or await self._slots.acquire(self.bell, count)
            if ledger.state.status != "running":
                ledger.append(events.TrialResumed())
            began_on_cpu = (ledger.state.environment or {}).get("device") == "cpu"
            devices = await self._slots.devices(self.claim, began_on_cpu=began_on_cpu)
        scratch = ledger.folder.prepare_launch(world.new_id())
        worker = Worker(self.bell, scratch, ledger.state.settings.recovery.hang_timeout)
        live = Incarnation(
            world, ledger, worker, plan, self._manner, lambda: self.preempting, self._is_hurried
        )
        self.live = live
        try:
            with self._interruptible():
                await worker.launch(world, devices, ledger.folder.worker_log)
                await live.start(self._slots.share_of_cores())
        except (Interrupted, TrialogError):
            await self._discard()
            raise
        return live

    async def _discard(self) -> None:
        live, self.live = self.live, None
        if live:
            await live.worker.kill()
            await self._world.offload(
                functools.partial(self._world.disk.remove, live.worker.scratch)
            )

    def _is_hurried(self) -> bool:
        return self.preempting or bool(self.claim and self.claim.giving_way)

    def _is_interrupted(self) -> bool:
        return self.preempting or (self.abandoned and not self._issued)

    def _check_interrupt(self) -> None:
        if self._is_interrupted():
            raise Interrupted

    @contextlib.contextmanager
    def _interruptible(self) -> Iterator[None]:
        """For waits in which no work is at stake."""
        self._check_interrupt()
        try:
            with trio.CancelScope() as self._waiting:
                yield
                return
        finally:
            self._waiting = None
        raise Interrupted
