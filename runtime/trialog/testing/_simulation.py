"""Runs a scheduler on the real coordinator, with simulated workers, disk and time."""

import contextlib
import logging
import math
import os
import random
import threading
from collections.abc import Awaitable, Callable, Mapping
from pathlib import Path
from typing import Any, Generic, Literal, TypeVar, get_args

import trio
from attrs import Factory, define, evolve, frozen

from trialog import aio
from trialog._coordinator.platform import Platform
from trialog._coordinator.runtime import Coordinator
from trialog._coordinator.tasks import background_tasks
from trialog._coordinator.trial.controller import TrialController
from trialog._coordinator.trial.mode import RunMode
from trialog._core.faults import POINTS, FaultPlan, Faults, as_plan
from trialog._core.schedule import resolve
from trialog._core.state import State
from trialog._errors import ConfigError, StorageError, TrialLocked, TrialogError
from trialog._inspect.history import History
from trialog._store.code import Code, CodeScanner
from trialog._store.config import StrPath
from trialog._store.folder import Folder
from trialog._store.locating import folder_at
from trialog._store.log import LogWriter
from trialog._store.opening import OpenOptions, TrialOpener
from trialog._store.urls import Url, locate
from trialog._trio import Runtime
from trialog.testing._asyncio import run_on_asyncio, uses_asyncio
from trialog.testing._bucket import CACHE, MemoryStore
from trialog.testing._clock import VirtualClock
from trialog.testing._determinism import seeded_task_order
from trialog.testing._disk import MemoryDisk
from trialog.testing._launcher import SimulatedLauncher, latency
from trialog.testing._quiet import without_warnings
from trialog.testing._worker import Curve, SimulatedModel

T = TypeVar("T")

Scheduler = Callable[[Runtime], Awaitable[T]] | Callable[[aio.Runtime], Awaitable[T]]
Outage = Literal[
    "kill", "power loss", "preemption", "full disk", "failed stat", "lost lock", "replaced log"
]

_OUTAGES: tuple[Outage, ...] = (*get_args(Outage), "power loss")
_MOST_STATS_BEFORE_FAILURE = 12
_FATAL_ACTIONS = ("kill-coordinator", "disk-full", "torn-write", "power-loss")
# Only this many trials draw faults that end the coordinator, since each restart reopens them all.
_TRIALS_WITH_FATAL_FAULTS = 8
_MOST_ERRORS = 200  # Beyond this many storage errors, the cause is the scheduler and not a fault.
_BUCKET_FAULT_RATES = (0.0, 0.02, 0.1, 0.3)
_OUTAGES_IN_REQUESTS = (5, 30, 100)  # The longest outlasts a writer's patience.
_FOREVER = 100 * 365 * 86400.0
_FIRST_SECOND = 1e9
_JOURNAL = "/simulated/journal.log"


class _Histories(dict[str, History]):
    """Histories by folder, which can be looked up by any spelling of the folder's path."""

    def __missing__(self, folder: StrPath) -> History:
        if (key := _key(locate(folder).resolve())) not in self:
            raise KeyError(folder)
        return self[key]


@frozen
class Simulation(Generic[T]):
    """The outcome of `simulate`."""

    result: T
    """What the scheduler returned."""
    trials: Mapping[str, History]
    """Each trial's history, by folder. A key is relative if it is inside the working folder."""
    elapsed: float
    """How long the simulation took, in virtual seconds."""
    starts: int
    """How often the scheduler was started."""


def simulate(
    scheduler: Scheduler[T],
    seed: int = 0,
    slots: int = 1,
    curve: Curve | None = None,
    faults: Faults | Mapping[StrPath, Faults] = None,
    batch_seconds: float = 1.0,
    *,
    host: Literal["trio", "asyncio"] | None = None,
) -> Simulation[T]:
    """Run `await scheduler(runtime)` in virtual time, with no torch, process or disk.

    Whenever the coordinator dies, the scheduler starts again from its top. `seed` fixes the faults,
    the latencies and the order of tasks, and `slots` is how many trials run at once.
    `curve(hparams, steps_completed)` gives the searcher metric, and what it raises is the trial's
    error. `faults` is a plan for every trial, plans by folder, or "random". A batch or a validation
    takes `batch_seconds`. A trial at a URL is kept in a simulated bucket. `host` is the
    scheduler's event loop. By default that is asyncio if its code names asyncio and not trio.

    Raises `ConfigError` for a bad argument, and `TrialogError` if the scheduler waits for something
    that can never happen. The scheduler's own errors pass through, except that a `StorageError` or
    `TrialLocked` starts it again.
    """
    if type(slots) is not int:
        raise ConfigError(f"slots is {slots!r:.60}. In a simulation, give a count.")
    if type(batch_seconds) not in (int, float) or not 0 <= batch_seconds < math.inf:
        raise ConfigError(f"batch_seconds is {batch_seconds!r:.60}. Give 0 or more seconds.")
    if host not in ("trio", "asyncio", None):
        raise ConfigError(f"host is {host!r:.60}. Use trio or asyncio.")
    model = SimulatedModel(curve or (lambda _, batches: 1 / (1 + batches)), batch_seconds)
    machine = SimulatedMachine(random.Random(seed), slots, model)
    machine.is_asyncio = host == "asyncio" if host else uses_asyncio(scheduler)
    if faults == "random":
        machine.draw_faults()
    elif isinstance(faults, Mapping):
        machine.plans = {locate(key).resolve(): as_plan(each) for key, each in faults.items()}
    else:
        machine.plan = as_plan(faults)
    return machine.run(scheduler)


@define
class SimulatedMachine:
    """The disk, time and faults of a simulation, which outlast each run of the coordinator."""

    rng: random.Random
    slots: int
    model: SimulatedModel
    disk: MemoryDisk = Factory(MemoryDisk)
    elapsed: float = 0.0
    plan: FaultPlan | None = Factory(FaultPlan)
    """The plan for each trial that is not in `plans`. With None, each draws a random one."""
    plans: dict[Path, FaultPlan] = Factory(dict)
    outages: dict[int, Outage] = Factory(dict)
    """Faults of the whole job. The one with key N strikes just before the disk's Nth change."""
    is_asyncio: bool = False
    changes: int = 0
    errors: int = 0
    folders: dict[Path, None] = Factory(dict)
    store: MemoryStore = Factory(lambda self: MemoryStore(_twin(self.rng)), takes_self=True)
    """Holds the trials that are opened by a URL."""

    def draw_faults(self) -> None:
        self.plan, change = None, 0
        self.store.fault_rate = self.store.rng.choice(_BUCKET_FAULT_RATES)
        for number in range(self.rng.randint(1, 4)):
            change += int(2 ** self.rng.uniform(3, 8 + 2 * number))
            self.outages[change] = self.rng.choice(_OUTAGES)

    def run(self, scheduler: Scheduler[T]) -> Simulation[T]:
        starts, results = 0, list[T]()
        with seeded_task_order(self.rng):
            while not results:
                attempt = _CoordinatorRun(self)
                with without_warnings(attempt.is_noise):
                    results = trio.run(attempt.run, scheduler, clock=attempt.clock)
                starts += 1
        self.disk.stats_until_failure, self.store.refusals = None, 0
        folders = map(self.folder, self.folders)
        trials = {_key(each.path): History(each) for each in folders if each.holds_trial()}
        return Simulation(results[0], _Histories(trials), self.elapsed, starts)

    def folder(self, path: Path) -> Folder:
        """A trial as someone would find it afterwards, with no fault and no writer."""
        calm = MemoryStore(random.Random(0), self.store.objects)
        return folder_at(path, self.disk, calm.cloud(lambda: math.inf, lambda: True))

    def plan_for(self, folder: Path, state: State) -> FaultPlan:
        if folder not in self.plans and self.plan is None:
            excluded = ["preempt"]  # Preemption strikes the whole job, as an outage.
            excluded += _FATAL_ACTIONS * (len(self.plans) >= _TRIALS_WITH_FATAL_FAULTS)
            excluded += ["hang"] * (not state.settings.recovery.hang_timeout)
            self.plans[folder] = FaultPlan.random(
                self.rng.getrandbits(32),
                resolve(state, state.settings.searcher.max_length) or 100,
                actions=[action for action in POINTS if action not in excluded],
            )
        return self.plans.get(folder, self.plan) or FaultPlan()


class _CoordinatorRun(CodeScanner):
    """One coordinator process, from its start to its end or crash.

    After a crash its tasks still unwind, but on a disk that is then thrown away. It is also the
    coordinator's code scanner, and records no code.
    """

    def __init__(self, machine: SimulatedMachine) -> None:
        self._machine = machine
        self._disk = machine.disk
        self._disk.before_change = self._before_change
        self._scheduling = trio.CancelScope(deadline=_FOREVER)
        self._launcher: SimulatedLauncher | None = None
        self._preempted, self._thread = False, threading.get_ident()
        self.clock = VirtualClock(machine.elapsed)
        self.is_over = False
        self._cloud = machine.store.cloud(self._now, self._before_request)

    async def run(self, scheduler: Scheduler[T]) -> list[T]:
        """Return a list of the scheduler's result, or an empty one if it must start again."""
        machine, results = self._machine, []
        try:
            async with background_tasks() as nursery:
                self._launcher = SimulatedLauncher(
                    nursery, machine.model, self._disk, self._cloud, self.clock, machine.rng
                )
                platform = Platform(
                    self._launcher,
                    nursery,
                    disk=self._disk,
                    cloud=self._cloud,
                    scanner=self,
                    crash=self._crash,
                    in_thread=self._in_thread,
                    rng=machine.rng,
                    serves_other_processes=False,
                    epoch=_FIRST_SECOND,
                )
                with self._scheduling:
                    serving = _SimulatedCoordinator(platform, machine).serve(_JOURNAL)
                    async with serving as coordinator:
                        results.append(await self._schedule(scheduler, coordinator))
        except Exception as error:
            machine.errors += not self.is_over
            if not self.is_over and (not _is_from_storage(error) or machine.errors > _MOST_ERRORS):
                raise
            results = []
        if self.is_over:
            return []
        if self._scheduling.cancelled_caught and not self._preempted:
            raise TrialogError("The scheduler waits for something that can never happen.")
        machine.elapsed = trio.current_time()
        return results

    async def _schedule(self, scheduler: Callable[[Any], Awaitable[T]], on: Coordinator) -> T:
        if self._machine.is_asyncio:
            return await run_on_asyncio(scheduler, on)
        try:
            return await scheduler(Runtime(on))
        except RuntimeError as error:
            if "event loop" in str(error):
                error.add_note('If the scheduler uses asyncio, give simulate host="asyncio".')
            raise

    def is_noise(self, record: logging.LogRecord) -> bool:
        """Whether a warning comes from a coordinator that has died, or from random faults."""
        return record.thread == self._thread and (self.is_over or self._machine.plan is None)

    def scan(self, root: Path, *_: object, **__: object) -> Code:
        self._disk.ensure_folder(root)
        return Code({})

    async def _in_thread(self, blocking: Callable[[], Any]) -> Any:
        await self.clock.sleep(latency(self._machine.rng))
        return blocking()

    def _now(self) -> float:
        return _FIRST_SECOND + self.clock.current_time()

    def _before_request(self) -> bool:
        self._before_change()
        return not self.is_over

    def _before_change(self) -> None:
        if self.is_over:
            return
        self._machine.changes += 1
        rng = self._machine.rng
        match self._machine.outages.get(self._machine.changes):
            case "kill" | "power loss" as outage:
                self._crash(outage == "power loss")
            case "preemption":
                self._preempted = True
                self._scheduling.cancel()
            case "full disk":
                store = self._machine.store
                if store.objects and store.rng.random() < 0.5:
                    store.refusals = store.rng.choice(_OUTAGES_IN_REQUESTS)
                else:
                    self._disk.refusals = 2
            case "failed stat":
                self._disk.stats_until_failure = rng.randrange(_MOST_STATS_BEFORE_FAILURE)
            case "lost lock":
                for lock in self._disk.lose_locks():
                    if rng.random() < 0.75:
                        self._open_as_second_writer(Folder(self._disk, lock.parent))
                elsewhere = self._machine.store.cloud(self._now, lambda: True)
                for url in (each for each in self._machine.folders if isinstance(each, Url)):
                    self._open_as_second_writer(folder_at(url, MemoryDisk(), elsewhere))
            case "replaced log":
                for folder in self._machine.folders:
                    self._disk.replace_with_copy(Folder(self._disk, folder).log)
                self._disk.replace_with_copy(Path(_JOURNAL))

    def _open_as_second_writer(self, folder: Folder) -> None:
        """Open and close a trial as another process would, in the middle of this one's work."""
        opener = TrialOpener(self, self._now, str, lambda _: None)
        self._disk.before_change = lambda: None
        with contextlib.suppress(TrialogError, OSError):
            if folder.path in self._machine.folders:
                writer = opener.open(folder, OpenOptions())[0]
                writer.finish()
                writer.close()
        self._disk.before_change = self._before_change

    def _crash(self, power_lost: bool) -> None:
        if not self.is_over:
            self.is_over, machine = True, self._machine
            machine.disk = self._disk.after_crash(machine.rng if power_lost else None)
            if machine.store.objects and (power_lost or machine.store.rng.random() < 0.5):
                machine.disk.remove(
                    Path(CACHE)
                )  # The machine has vanished, and another takes over.
            machine.elapsed = trio.current_time()
            self._scheduling.cancel()
            if self._launcher:
                self._launcher.kill_all()


class _SimulatedCoordinator(Coordinator):
    """A coordinator that notes each trial's folder, and gives each trial its fault plan."""

    def __init__(self, platform: Platform, machine: SimulatedMachine) -> None:
        super().__init__(platform, machine.slots)
        self._machine = machine

    def folder(self, path: StrPath) -> Folder:
        folder = super().folder(path)
        if not folder.path.name.startswith("."):
            self._machine.folders[folder.path] = None
        return folder

    def _assemble(
        self, folder: Folder, writer: LogWriter, state: State, mode: RunMode
    ) -> TrialController:
        if not mode.faults and not mode.replaying:
            mode = evolve(mode, faults=self._machine.plan_for(folder.path, state))
        return super()._assemble(folder, writer, state, mode)


def _twin(rng: random.Random) -> random.Random:
    """Another generator that the seed decides, made with no draw that would change the first."""
    return random.Random(hash(rng.getstate()[1]))


def _is_from_storage(error: Exception) -> bool:
    if isinstance(error, ExceptionGroup):
        return error.split((StorageError, TrialLocked))[1] is None
    return isinstance(error, StorageError | TrialLocked)


def _key(folder: Path) -> str:
    return os.path.relpath(folder) if folder.is_relative_to(Path.cwd()) else str(folder)
