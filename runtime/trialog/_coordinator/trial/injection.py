"""Injects faults between a trial and its launcher and log, so that no other code knows of them."""

import contextlib
import errno
import functools
import logging
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import trio
from attrs import Factory, define, evolve

from trialog._coordinator.log import TrialLog
from trialog._coordinator.platform import Deliver, LaunchFolders, Platform, Process, RankSpec
from trialog._core.faults import Fault, FaultPlan
from trialog._core.state import State
from trialog._errors import CoordinatorKilled, StorageError, TrialLocked
from trialog._store.checkpoints import write_failure
from trialog._store.disk import storage_advice
from trialog._store.folder import Folder
from trialog._store.log import LogWriter
from trialog_wire import events, messages
from trialog_wire.workloads import Workload

_DELAY_SECONDS = 1.5  # This outlasts the first wait for an answer, so the request is sent again.
_WORKER_SURVIVES = ("preempt", "corrupt-checkpoint")
_NO_SPACE = OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

_log = logging.getLogger("trialog")


@define(eq=False)
class _InterceptedWorker:
    """A worker whose messages pass through the injector."""

    injector: "FaultInjector"
    deliver: Deliver
    process: Process | None = None
    rank: int = 0
    number: int = 0
    point: tuple[str, int] = ("batch", 0)
    """The fault point of the current request, for a trap that is not before a batch."""
    saving: dict[int, Path] = Factory(dict)
    reports: dict[int, messages.Written | messages.WriteFailed | None] = Factory(dict)

    @property
    def pid(self) -> int:
        return self.process.pid if self.process else 0

    def send(self, message: messages.ToWorker) -> None:
        self.injector.outgoing(self, message)

    def send_unchanged(self, message: messages.ToWorker) -> None:
        if self.process:
            self.process.send(message)

    def kill(self, *, want_stack: bool = False) -> None:
        if self.process:
            self.process.kill(want_stack=want_stack)


class FaultInjector(TrialLog):
    """Stands in for both a trial's log and its launcher. It logs each fault before that acts."""

    def __init__(
        self,
        platform: Platform,
        folder: Folder,
        writer: LogWriter,
        state: State,
        plan: FaultPlan,
        preempt: Callable[[], None],
    ) -> None:
        super().__init__(platform, folder, writer, state)
        self._preempt = preempt
        self.intercepted = evolve(platform, launcher=self, in_thread=self._unless_killed)
        self._plan = plan
        self._workers: list[_InterceptedWorker] = []
        self._issued: Workload | None = None
        self._messages = 0

    @property
    def cores(self) -> int:
        return self.platform.launcher.cores

    def threads_for(self, slots: int) -> int:
        return self.platform.launcher.threads_for(slots)

    async def count_gpus(self) -> int:
        return await self.platform.launcher.count_gpus()

    async def launch(
        self, specs: Sequence[RankSpec], folders: LaunchFolders, env: dict[str, str | None]
    ) -> list[Process]:
        workers = [
            _InterceptedWorker(self, spec.deliver, rank=rank) for rank, spec in enumerate(specs)
        ]
        watched = [
            spec._replace(deliver=functools.partial(self._incoming, worker))
            for spec, worker in zip(specs, workers, strict=True)
        ]
        processes = await self.platform.launcher.launch(watched, folders, env)
        for worker, process in zip(workers, processes, strict=True):
            worker.process = process
        self._workers += workers
        self._issued = None
        return list(workers)

    def append(self, event: events.Event) -> events.Event:
        for fault in self._due("event", self.count + 1):
            worker = next((each for each in self._workers if each.rank == fault.rank), None)
            if worker or fault.action not in ("kill-worker", "hang"):
                self._fire(fault, worker, lambda: self._tear(event))
                break
        self._issued = event.workload if isinstance(event, events.WorkloadIssued) else None
        return super().append(event)

    async def close(self) -> None:
        if self.state.has_ended or self.state.status == "completed":
            for fault in self._plan:
                if (fired := self.state.faults.get(fault.name, 0)) < fault.times:
                    how = f"fired only {fired} times" if fired else "never fired"
                    _log.warning("The fault %s %s: the trial ended first.", fault, how)
        await super().close()

    def outgoing(self, worker: _InterceptedWorker, message: messages.ToWorker) -> None:
        if not isinstance(message, messages.Request):
            worker.send_unchanged(message)
            return
        request = _with_traps(message, self._traps(worker, message))
        self._transmit(worker, lambda: worker.send_unchanged(request))

    def _incoming(
        self, worker: _InterceptedWorker, message: messages.FromWorker | messages.Exited
    ) -> None:
        match message:
            case messages.Trapped(batch_idx):
                self._on_trapped(
                    worker, *(worker.point if batch_idx is None else ("batch", batch_idx))
                )
            case messages.Written(attempt=attempt):
                if attempt not in worker.reports:
                    worker.reports[attempt] = self._on_written(worker, message)
                if report := worker.reports[attempt]:
                    self._transmit(worker, lambda: worker.deliver(report))
            case messages.Reply():
                # A reply in a burst also counts for the request that its step did not need, so
                # that `message=N` means the same with and without bursts.
                self._transmit(worker, lambda: worker.deliver(message), 2 if message.index else 1)
            case _:
                if isinstance(message, messages.Exited) and worker in self._workers:
                    self._workers.remove(worker)
                worker.deliver(message)

    def _traps(self, worker: _InterceptedWorker, request: messages.Request) -> list[int | None]:
        """Where the worker must stop for a fault: before some batches, or with None at once."""
        state, worker.number = self.state, request.number
        match request.command:
            case messages.Start():
                cut_short = sum(n for name, n in state.faults.items() if "@restore=" in name)
                worker.point = "restore", state.starts and state.starts + cut_short
            case messages.Execute(Workload(Workload.Kind.RUN_STEP)):
                numbers = (fault.number for fault in self._armed("batch", worker))
                return [number for number in numbers if number >= state.steps_completed]
            case messages.Execute(workload) if workload == self._issued or self._is_validating(
                worker
            ):
                worker.point = "validation", state.validations + 1
            case messages.Save(path=path, attempt=attempt):
                worker.saving[attempt] = Path(path)
                return []
            case _:
                return []
        return [None] if any(self._due(*worker.point, worker)) else []

    def _is_validating(self, worker: _InterceptedWorker) -> bool:
        """Whether a request is sent again for a validation that has not been answered."""
        return worker.point == ("validation", self.state.validations + 1)

    def _on_trapped(self, worker: _InterceptedWorker, point: str, number: int) -> None:
        for fault in self._due(point, number, worker):
            self._fire(fault, worker)
            if fault.action not in _WORKER_SURVIVES:
                return
            worker.send_unchanged(messages.Suspend(worker.number))
        worker.send_unchanged(messages.Act("go-on"))

    def _on_written(
        self, worker: _InterceptedWorker, written: messages.Written
    ) -> messages.Written | messages.WriteFailed | None:
        """Return what the coordinator hears of a checkpoint that is about to be committed."""
        path = worker.saving[written.attempt] / min(written.files)
        for fault in self._due("checkpoint", self.state.commits + 1, worker):
            self._fire(fault, worker, lambda: self._cut_in_half(path))
            if fault.action == "corrupt-checkpoint" and written.chunks:
                # The file is in the bucket already. A wrong hash for it has the same effect.
                written = evolve(written, files=written.files | {path.name: "0" * 32})
            elif fault.action == "corrupt-checkpoint":
                self._flip_a_bit(path)
            elif fault.action == "disk-full":
                failure = write_failure(path, _NO_SPACE)
                return messages.WriteFailed(written.uuid, failure, written.attempt)
            elif fault.action != "preempt":
                return None
        return written

    def _transmit(
        self, worker: _InterceptedWorker, arrive: Callable[[], None], counts_as: int = 1
    ) -> None:
        """Deliver a message by calling `arrive`, unless a fault drops, delays or doubles it."""
        self._messages += counts_as
        fault = next(self._due("message", self._messages, worker), None)
        if fault:
            self._fire(fault, worker)
        action = fault and fault.action
        if action == "delay-message":
            self.platform.nursery.start_soon(_arrive_late, arrive)
        elif action != "drop-message":
            for _ in range(2 if action else 1):
                arrive()

    def _fire(
        self,
        fault: Fault,
        worker: _InterceptedWorker | None,
        tear: Callable[[], None] = lambda: None,
    ) -> None:
        """Log a fault and carry it out. `tear` leaves the current write half done."""
        try:
            if fault.action == "power-loss":
                self._lose_unsynced(events.FaultInjected(fault.name))
            else:
                super().append(events.FaultInjected(fault.name))
                self.sync_now()
            if fault.action in ("disk-full", "torn-write"):
                tear()
        except (StorageError, TrialLocked):
            self._kill_workers()  # A worker may wait in a trap. The next append raises the error.
            return
        in_log = fault.point == "event"
        if fault.action == "preempt":
            self._preempt()
        elif fault.action == "disk-full" and in_log:
            self._writer.error = StorageError(storage_advice(self.folder.log, _NO_SPACE))
        elif fault.action in ("kill-coordinator", "power-loss") or (
            fault.action == "torn-write" and in_log
        ):
            self._die(fault)
        elif worker and fault.action in ("kill-worker", "torn-write"):
            worker.kill()
        elif worker and fault.action in ("hang", "raise", "out-of-memory"):
            worker.send_unchanged(messages.Act(fault.action))  # type: ignore[arg-type]

    def _die(self, fault: Fault) -> None:
        self._writer.error = CoordinatorKilled(
            f"The fault {fault.name} ended the coordinator of {self.folder.path}. "
            "Open the trial again to go on."
        )
        self.platform.crash(fault.action == "power-loss")
        self._kill_workers()

    def _kill_workers(self) -> None:
        for worker in list(self._workers):
            worker.kill()

    def _lose_unsynced(self, record: events.FaultInjected) -> None:
        """Cut the log back to what was synced, and then log the fault, so that it fires once."""
        self.check()
        self._writer.error = StorageError("The power is off.")
        survivor = self._writer.lose_unsynced()
        try:
            survivor.append(record, self.platform.now())
            survivor.sync()
        finally:
            survivor.close_descriptors(keep_lock=True)

    def _tear(self, event: events.Event) -> None:
        start = self._writer.end.offset
        self._writer.append(event, self.platform.now())
        self.folder.disk.truncate(self._writer.path, (start + self._writer.end.offset) // 2)
        self._writer.end = self._writer.durable

    def _cut_in_half(self, path: Path) -> None:
        with contextlib.suppress(FileNotFoundError):  # After an upload, it is no longer there.
            self.folder.disk.truncate(path, self.folder.disk.size(path) // 2)

    def _flip_a_bit(self, path: Path) -> None:
        with (
            contextlib.suppress(OSError),
            contextlib.closing(self.folder.disk.open(path, write=True)) as file,
        ):
            middle = file.size() // 2
            tail = file.read_at(middle, file.size() - middle)
            file.truncate(middle)
            file.append(bytes([tail[0] ^ 1]) + tail[1:])
            file.sync()

    def _armed(self, point: str, worker: _InterceptedWorker | None) -> Iterator[Fault]:
        for fault in self._plan.faults:
            is_here = fault.point == point and (worker is None or worker.rank == fault.rank)
            if is_here and self.state.faults.get(fault.name, 0) < fault.times and self.is_writable:
                yield fault

    def _due(
        self, point: str, number: int, worker: _InterceptedWorker | None = None
    ) -> Iterator[Fault]:
        return (fault for fault in self._armed(point, worker) if fault.is_at(point, number))

    async def _unless_killed(self, blocking: Callable[[], Any]) -> Any:
        if not isinstance(self._writer.error, CoordinatorKilled):
            return await self.platform.in_thread(blocking)
        return None


def _with_traps(request: messages.Request, traps: list[int | None]) -> messages.Request:
    """Add traps to a request. A burst ends before one, so the log is complete when it is met."""
    command = request.command
    if isinstance(command, messages.Execute) and command.more:
        first, size = command.workload.total_batches_processed, command.workload.num_batches
        steps_away = [(trap - first) // size for trap in traps if trap is not None]
        command = evolve(command, more=min([command.more, *(n - 1 for n in steps_away if n > 0)]))
    return messages.Request(request.number, command, traps)


@trio.lowlevel.enable_ki_protection
async def _arrive_late(arrive: Callable[[], None]) -> None:
    await trio.sleep(_DELAY_SECONDS)
    arrive()
