"""A launcher whose workers are tasks, and whose messages take virtual time."""

import functools
import itertools
import math
import random
import signal
from collections import deque
from collections.abc import Callable, Iterator, Sequence

import trio
from attrs import Factory, define

from trialog._coordinator.launch.router import MessageRouter
from trialog._coordinator.platform import LaunchFolders, Process, RankSpec
from trialog._store.bucket.requests import Cloud
from trialog._store.disk import Disk
from trialog.testing._clock import VirtualClock
from trialog.testing._worker import SimulatedModel, SimulatedWorker
from trialog_wire.messages import Exited, FromWorker, ToWorker

_ECHOES = 8


def latency(rng: random.Random) -> float:
    """Draw a delay of up to 0.1 s. Most are zero, so that the order of trio's tasks matters."""
    return rng.random() * rng.choice((0, 0, 0, 0, 0, 0, 0, 1e-3, 1e-3, 0.1))


class _Channel:
    """One direction of one socket. It delays messages at random, but keeps their order."""

    def __init__(self, launcher: "SimulatedLauncher") -> None:
        self._launcher = launcher
        self._clear_at = -math.inf

    def send(self, arrive: Callable[[], None]) -> None:
        clock, delay = self._launcher.clock, latency(self._launcher.rng)
        if not delay and self._clear_at < clock.current_time():
            arrive()
        else:
            self._clear_at = max(self._clear_at, clock.current_time() + delay)
            clock.at(self._clear_at, arrive)


class _Process:
    """The `Process` of a simulated worker, with the channels that carry its messages."""

    def __init__(self, launcher: "SimulatedLauncher", launch: str, pid: int) -> None:
        self.pid = pid
        self._launcher = launcher
        self._launch = launch
        self._requests, self._replies, self._reports = (_Channel(launcher) for _ in range(3))
        self._scope = trio.CancelScope()
        self._sent: deque[FromWorker] = deque(maxlen=_ECHOES)
        self._worker = SimulatedWorker(
            launcher.model,
            launcher.disk,
            launcher.cloud,
            launcher.clock,
            launcher.rng,
            self._report,
        )

    async def run(self) -> None:
        with self._scope:
            await self._worker.serve()

    def send(self, message: ToWorker) -> None:
        # The worker would ignore a repeat, so the simulation saves the time to carry it.
        if not self._worker.protocol.is_working_on(message):
            self._requests.send(lambda: self._worker.deliver(message))

    def kill(self, *, want_stack: bool = False) -> None:
        """End the worker. If it was busy, its last messages arrive again long after its exit."""
        self._scope.cancel()
        self._worker.is_alive = False
        launcher = self._launcher
        while self._sent and self._worker.protocol.command:
            late = 1 + _ECHOES * launcher.model.batch_seconds * launcher.rng.random()
            echo = functools.partial(launcher.router.route, self._launch, self._sent.pop())
            launcher.clock.at(launcher.clock.current_time() + late, echo)
        exited = Exited(self._launch, -signal.SIGKILL, self._worker.batch_idx)
        _Channel(launcher).send(lambda: launcher.report_exit(exited))

    def _report(self, message: FromWorker, from_writer: bool) -> None:
        self._sent.append(message)
        channel = self._reports if from_writer else self._replies
        channel.send(lambda: self._launcher.router.route(self._launch, message))


@define(eq=False)
class SimulatedLauncher:
    """The `Launcher` of a simulation. It runs each worker as a task in `nursery`."""

    _nursery: trio.Nursery
    model: SimulatedModel
    disk: Disk
    cloud: Cloud
    clock: VirtualClock
    rng: random.Random
    router: MessageRouter = Factory(MessageRouter)
    cores: int = 1
    _processes: dict[str, _Process] = Factory(dict)
    _pids: Iterator[int] = Factory(lambda: itertools.count(1))

    def threads_for(self, slots: int) -> int:
        return 1

    async def count_gpus(self) -> int:
        return 0

    async def launch(
        self, specs: Sequence[RankSpec], folders: LaunchFolders, env: dict[str, str | None]
    ) -> list[Process]:
        for launch, _, deliver in specs:
            self._processes[launch] = _Process(self, launch, next(self._pids))
            self.router.connect(launch, deliver)
            self._nursery.start_soon(self._processes[launch].run)
        return [self._processes[spec.launch] for spec in specs]

    def report_exit(self, exited: Exited) -> None:
        self._processes.pop(exited.launch, None)
        self.router.disconnect(exited)

    def kill_all(self) -> None:
        for process in list(self._processes.values()):
            process.kill()
