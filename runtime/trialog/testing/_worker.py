"""A simulated worker. Its one weight is a number that shows any batch skipped or done twice."""

import functools
import math
import random
import zlib
from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn, assert_never

import trio
import xxhash
from attrs import Factory, astuple, define, frozen

from trialog._coordinator.notifier import Notifier
from trialog._core.config.parsing import recorded
from trialog._core.config.settings import Settings
from trialog._core.fold import searcher_metric
from trialog._errors import InvalidTrial, StorageError
from trialog._failures import describe
from trialog._store import checkpoints
from trialog._store.bucket import transfer
from trialog._store.bucket.requests import Bucket, Cloud
from trialog._store.bucket.transfer import Transfer
from trialog._store.disk import Disk
from trialog._store.urls import Url
from trialog._worker.protocol import WorkerProtocol
from trialog.testing._clock import VirtualClock
from trialog_wire import messages
from trialog_wire.codec import pack, unpack
from trialog_wire.values import plain
from trialog_wire.workloads import Saved, Shape, Suspended, Trained, Validated, Workload

Curve = Callable[[dict[str, Any], int], float]

_START_SECONDS = 0.1
_LOADER_LENGTH = 100


@frozen
class SimulatedModel:
    """What stands in for the user's trial: its validation metric and the time of one batch."""

    curve: Curve
    batch_seconds: float


@define
class _State:
    batches: int = 0
    weight: int = 0
    losses: list[float] = Factory(list)
    """The loss of each batch so far in the current step."""


@define(eq=False)
class SimulatedWorker:
    """Follows the worker's protocol in a trio task, with no torch.

    It sends with `send(message, from_writer)`, where `from_writer` marks a checkpoint's report.
    """

    _model: SimulatedModel
    _disk: Disk
    _cloud: Cloud
    _clock: VirtualClock
    _rng: random.Random
    _send: Callable[[messages.FromWorker, bool], None]
    _inbox: deque[messages.ToWorker] = Factory(deque)
    _wakeup: Notifier = Factory(Notifier)
    _snapshot: tuple[bytes, str] = b"", ""
    _rank: int = 0
    _state: _State = Factory(_State)
    _built: Settings | None = None
    _transfer: Transfer | None = None
    protocol: WorkerProtocol = Factory(WorkerProtocol)
    batch_idx: int | None = None
    is_alive: bool = True

    @property
    def _settings(self) -> Settings:
        assert self._built, "the first request is Start"
        return self._built

    def deliver(self, message: messages.ToWorker) -> None:
        self._inbox.append(message)
        self._wakeup.notify()

    async def serve(self) -> NoReturn:
        while True:
            while (command := self.protocol.command) is None:
                await self._receive()
            try:
                result = await self._perform(command)
            except Exception as error:
                result = describe(error)
            self.batch_idx = None
            self._send(self.protocol.answer(result, self._clock.current_time()), False)

    async def _perform(self, command: messages.Command) -> messages.Result:
        match command:
            case messages.Start():
                return await self._start(command)
            case messages.Execute(workload) if self._rank:  # Rank 0 does the work of all.
                first = workload.total_batches_processed
                for trap in self.protocol.traps:
                    if trap is None or first <= trap < first + workload.num_batches:
                        await self._wait_if_trapped(trap)
                return messages.Done()
            case messages.Execute(Workload(Workload.Kind.RUN_STEP) as step, _, suspend_at):
                return await self._train(step, suspend_at)
            case messages.Execute():
                return await self._validate()
            case messages.Save(uuid):
                if not command.again:
                    digest = xxhash.xxh3_128_hexdigest(str(self._state.weight).encode())
                    self._snapshot = pack(astuple(self._state)), digest
                seconds = self._model.batch_seconds * 3 * self._rng.random()
                write = functools.partial(self._write, command, *self._snapshot, seconds)
                self._clock.at(self._clock.current_time() + seconds, write)
                return Saved(uuid)
            case (
                messages.RunCommitHooks()
                | messages.ListState()
                | messages.Export()
                | messages.Terminate()
            ):
                return messages.Done()
            case _:
                assert_never(command)

    async def _start(self, start: messages.Start) -> messages.Ready | messages.Damaged:
        await self._clock.sleep(_START_SECONDS * self._rng.random())
        self._rank = start.rank
        if start.bucket:
            self._transfer = Transfer(self._disk, Bucket(self._cloud, Url(start.bucket.url)))
        if stored := start.checkpoint:
            if damage := transfer.damage(self._disk, stored, stored.files, self._transfer):
                return messages.Damaged(damage)
            self._state = _State(*unpack(self._disk.read(Path(stored.path, "0"))))
        await self._wait_if_trapped(None)
        self._built = recorded(start.config)
        return messages.Ready(Shape(_LOADER_LENGTH, True), {"device": "simulated"}, False)

    async def _train(self, step: Workload, suspend_at: int | None) -> Trained | Suspended:
        state, first, pace = self._state, step.total_batches_processed, self._model.batch_seconds
        assert first + len(state.losses) == state.batches, "the worker is not at this step"
        end, protocol = first + step.num_batches, self.protocol
        quiet_batches = (self._settings.recovery.hang_timeout or math.inf) / 4 / (pace or 1e-9)
        while (here := state.batches) < end:
            self.batch_idx = here
            while self._inbox:
                await self._receive()
            if here != suspend_at:
                await self._wait_if_trapped(here)
            if here == suspend_at or self.protocol.is_suspending:
                return Suspended(len(state.losses), pack({"loss": state.losses}))
            report_at = here + 1 + quiet_batches
            stops = (end, suspend_at, protocol.suspend_from, report_at, *protocol.traps)
            count = int(min(stop for stop in stops if stop is not None and stop > here)) - here
            self._learn(await self._batches_until_message(count))
            if state.batches < end:
                self._send(messages.Progress(state.batches), False)
        losses, state.losses = state.losses, []
        return Trained({"loss": sum(losses) / len(losses)}, pack({"loss": losses}), len(losses))

    async def _batches_until_message(self, most: int) -> int:
        """Spend the time of `most` batches, or fewer if a message comes. Return how many."""
        clock, pace = self._clock, self._model.batch_seconds
        began = clock.current_time()
        if (end := began + most * pace) == began:
            await clock.sleep(0)
            return most
        clock.at(end, self._wakeup.notify)
        while not self._inbox and clock.current_time() < end:
            await self._wakeup.wait()
        if clock.current_time() >= end:
            return most
        count = min(most, int((clock.current_time() - began) / pace) + 1)
        await clock.sleep(began + count * pace - clock.current_time())
        return count

    def _learn(self, count: int) -> None:
        state, hparams = self._state, zlib.crc32(pack(self._settings.hyperparameters))
        for batch_idx in range(state.batches, state.batches + count):
            state.weight = (state.weight * 31 + hparams + batch_idx) & 0xFFFFFFFF
            state.losses.append(1 / (1 + batch_idx + state.weight / 2**32))
        state.batches += count

    async def _validate(self) -> Validated:
        await self._wait_if_trapped(None)
        await self._clock.sleep(self._model.batch_seconds)
        searcher = self._settings.searcher
        name = searcher.metric or "loss"
        value = self._model.curve(dict(self._settings.hyperparameters), self._state.batches)
        metrics = {name: plain(value, "The curve's value")}
        if searcher.metric and searcher_metric(metrics, searcher) is None:
            raise InvalidTrial(f"The curve returned {value!r:.60}. Make it return a number.")
        return Validated(metrics, 1)

    def _write(self, save: messages.Save, data: bytes, digest: str, seconds: float) -> None:
        if not self.is_alive:
            return
        folder = Path(save.path)
        report: messages.Written | messages.WriteFailed
        try:
            self._disk.make_folder(folder)
            self._disk.write(folder / str(self._rank), data)
            self._disk.sync_folder(folder)
            files = {str(self._rank): xxhash.xxh3_128_hexdigest(data)}
            chunks = self._transfer.upload(save, [*files], lambda: False) if self._transfer else {}
            report = messages.Written(
                save.uuid, digest, files, save.attempt, seconds, chunks=chunks
            )
        except (OSError, StorageError) as error:
            failure = checkpoints.write_failure(folder, error)
            report = messages.WriteFailed(save.uuid, failure, save.attempt)
        self.protocol.keep_report(report)
        self._send(report, True)

    async def _wait_if_trapped(self, batch_idx: int | None) -> None:
        if trapped := self.protocol.before_batch(batch_idx):
            self._send(trapped, False)
            while self.protocol.is_trapped:
                await self._receive()

    async def _receive(self) -> None:
        while not self._inbox:
            await self._wakeup.wait()
        for again in self.protocol.receive(self._inbox.popleft(), self._clock.current_time()):
            self._send(again, False)
        if self.protocol.is_hung:
            await trio.sleep_forever()
