"""How the coordinator reaches processes, the disk and the time. The simulator replaces these."""

import random
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol, TypeVar

import trio
from attrs import Factory, field, frozen

from trialog._store.bucket.requests import Cloud
from trialog._store.code import CodeScanner
from trialog._store.disk import Disk, storage_errors
from trialog_wire.messages import Exited, FromWorker, ToWorker

T = TypeVar("T")

Deliver = Callable[[FromWorker | Exited], None]
"""Takes each message from one worker. The last one is `Exited`."""


class Process(Protocol):
    """A worker that a launcher has started."""

    @property
    def pid(self) -> int: ...

    def send(self, message: ToWorker) -> None:
        """Send a message without blocking. It may be lost."""

    def kill(self, *, want_stack: bool = False) -> None: ...


class RankSpec(NamedTuple):
    """One rank that is to be launched."""

    launch: str
    """A name for this process that no other has, by which its messages are routed."""
    device: str
    deliver: Deliver


Collector = Callable[[], Awaitable[None]]
"""Brings over the files that workers have written on another machine."""


class LaunchFolders(NamedTuple):
    """Where the workers of one launch write."""

    scratch: Path
    """Their own folder, for checkpoints."""
    output: Path
    """The file that takes what they print."""
    url: str | None
    """The trial's URL, if these paths are only in a cache, which other machines need not share."""
    collectors: list[Collector]
    """Each is awaited before a sync of the log. The launcher may add some."""


class Launcher(Protocol):
    """Starts workers and carries their messages: on this machine, on Ray, or in the simulator."""

    @property
    def cores(self) -> int: ...

    def threads_for(self, slots: int) -> int:
        """How many threads a worker gets by default, in a runtime with so many slots."""

    async def count_gpus(self) -> int: ...

    async def launch(
        self, specs: Sequence[RankSpec], folders: LaunchFolders, env: dict[str, str | None]
    ) -> list[Process]:
        """Start all ranks or none, with these changes to the launcher's environment."""


@frozen
class Platform:
    """All that a coordinator uses of the world outside it."""

    launcher: Launcher
    nursery: trio.Nursery
    """It outlives every caller, so that a cancelled call does not cancel its workload."""
    disk: Disk = Factory(Disk)
    cloud: Cloud = Factory(Cloud)
    scanner: CodeScanner = Factory(CodeScanner)
    crash: Callable[[bool], None] = lambda power_lost: None
    """Ends the coordinator's process for an injected fault. In a host program it does nothing."""
    in_thread: Callable[[Callable[[], Any]], Awaitable[Any]] = trio.to_thread.run_sync
    serves_other_processes: bool = True
    """Whether open trials publish their progress, and take requests from a shell."""
    tracker_env: Mapping[str, str] | None = field(default=None, repr=False)
    """The environment of the trackers' clients, before a trial's `env`. None turns tracking off."""
    rng: random.Random = Factory(random.SystemRandom)
    epoch: float = Factory(lambda: time.time() - trio.current_time())
    clock: trio.abc.Clock = Factory(trio.lowlevel.current_clock)

    def now(self) -> float:
        """Seconds since 1970, for the log. Any thread may ask."""
        return self.epoch + self.clock.current_time()

    def new_id(self) -> str:
        return self.rng.randbytes(16).hex()

    async def offload(self, blocking: Callable[[], T]) -> T:
        """Run work on the disk in a thread. What the disk refuses becomes a `StorageError`."""
        with storage_errors("use"):
            result: T = await self.in_thread(blocking)
        return result

    async def remove(self, path: Path) -> None:
        """Remove a file or a folder, off the event loop."""
        await self.offload(lambda: self.disk.remove(path))
