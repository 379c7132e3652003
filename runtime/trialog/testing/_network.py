"""A launcher whose workers are tasks, and whose messages take virtual time."""

import functools
import heapq
import itertools
import math
import random
import signal
from collections import deque
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NoReturn

import trio

from trialog._coordinator.bell import Bell
from trialog._coordinator.switchboard import Switchboard
from trialog._coordinator.world import Process, Seat
from trialog._store.disk import Disk
from trialog.testing._worker import Model, SimulatedWorker
from trialog_wire.messages import Exited, FromWorker, ToWorker

_ECHOES = 8


def latency(chance: random.Random) -> float:
    """Mostly none, so that the order of tasks decides; else up to a tenth of a second."""
    return chance.random() * chance.choice((0, 0, 0, 0, 0, 0, 0, 1e-3, 1e-3, 0.1))


class _Channel:
    """One direction of one socket, so in order."""

    def __init__(self, network: "Network") -> None:
        self._network = network
        self._clear_at = 0.0

    def carry(self, arrive: Callable[[], None]) -> None:
        due = trio.current_time() + latency(self._network.chance)
        self._clear_at = max(self._clear_at, due)
        self._network.at(self._clear_at, arrive)


class _Process:
    def __init__(self, network: "Network", launch: str, pid: int) -> None:
        self.pid = pid
        self._network = network
        self._launch = launch
        self._down, self._up, self._side = (_Channel(network) for _ in range(3))
        self._life = trio.CancelScope()
        self._said: deque[FromWorker] = deque(maxlen=_ECHOES)
        self._worker = SimulatedWorker(network.model, network.disk, network.chance, self._report)

    async def run(self) -> None:
        with self._life:
            await self._worker.serve()

    def send(self, message: ToWorker) -> None:
        if self._worker.would_heed(message):
            self._down.carry(lambda: self._worker.receive(message))

    def kill(self, *, want_stack: bool = False) -> None:
        """If it was busy, its last messages come once more, long after the news of its exit."""
        self._life.cancel()
        network = self._network
        while self._said and self._worker.is_busy:
            late = 1 + _ECHOES * network.model.batch_seconds * network.chance.random()
            echo = functools.partial(network.switchboard.route, self._launch, self._said.pop())
            network.at(trio.current_time() + late, echo)
        exited = Exited(self._launch, -signal.SIGKILL, self._worker.batch_idx)
        _Channel(self._network).carry(lambda: self._network.bury(exited))

    def _report(self, message: FromWorker, from_writer: bool) -> None:
        self._said.append(message)
        channel = self._side if from_writer else self._up
        channel.carry(lambda: self._network.switchboard.route(self._launch, message))


class Network:
    def __init__(
        self, nursery: trio.Nursery, model: Model, disk: Disk, chance: random.Random
    ) -> None:
        self.model = model
        self.disk = disk
        self.chance = chance
        self.switchboard = Switchboard()
        self._nursery = nursery
        self._processes: dict[str, _Process] = {}
        self._in_flight: list[tuple[float, int, Callable[[], None]]] = []
        self._numbers = itertools.count(1)
        self._sent = Bell()
        nursery.start_soon(self._deliver_forever)

    @property
    def cores(self) -> int:
        return 1

    def threads_for(self, slots: int) -> int:
        return 1

    async def count_gpus(self) -> int:
        return 0

    async def launch(self, seats: Sequence[Seat], scratch: Path, output: Path) -> list[Process]:
        for launch, _, deliver in seats:
            self._processes[launch] = _Process(self, launch, next(self._numbers))
            self.switchboard.connect(launch, deliver)
            self._nursery.start_soon(self._processes[launch].run)
        return [self._processes[seat.launch] for seat in seats]

    def at(self, time: float, arrive: Callable[[], None]) -> None:
        heapq.heappush(self._in_flight, (time, next(self._numbers), arrive))
        self._sent.ring()

    def bury(self, exited: Exited) -> None:
        self._processes.pop(exited.launch, None)
        self.switchboard.disconnect(exited)

    def kill_all(self) -> None:
        for process in self._processes.values():
            process.kill()

    async def _deliver_forever(self) -> NoReturn:
        while True:
            while self._in_flight and self._in_flight[0][0] <= trio.current_time():
                heapq.heappop(self._in_flight)[2]()
            await self._sent.wait_until(self._in_flight[0][0] if self._in_flight else math.inf)
