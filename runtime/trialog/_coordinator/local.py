"""Workers on this machine, from a fork server that starts when the first is needed."""

import contextlib
import os
import shutil
import signal
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

import trio

from trialog._coordinator.bell import Bell
from trialog._coordinator.cores import default_threads, visible_cores
from trialog._coordinator.forks import Forks
from trialog._coordinator.spawning import Spawned
from trialog._coordinator.switchboard import Switchboard
from trialog._coordinator.transport import Transport
from trialog._coordinator.world import Process, Seat
from trialog._errors import TrialogError
from trialog._store.disk import writing
from trialog_wire import messages

_LONGEST_TEMP = 60  # A socket's whole path may be little over 100 bytes.
_SERVER_TRIES = 4


class LocalLauncher:
    def __init__(
        self, nursery: trio.Nursery, inherited: Sequence[int] = (), early: Spawned | None = None
    ) -> None:
        """`inherited` are descriptors that every worker gets. `early` is a server to adopt."""
        self._nursery = nursery
        self._inherited = inherited
        self._switchboard = Switchboard()
        self._forks: Forks | None = None
        self._exits: list[int] = []
        self._changed = Bell()
        temp = tempfile.gettempdir()
        short = temp if len(os.fsencode(temp)) <= _LONGEST_TEMP else "/tmp"
        with writing(Path(short)):
            self._sockets = tempfile.mkdtemp(prefix="trialog-", dir=short)
        self._transport = Transport(self._switchboard.route)
        self._address = self._transport.listen(f"ipc://{self._sockets}/socket")
        nursery.start_soon(self._transport.receive_forever)
        if early:
            self._start_server(early)

    @property
    def cores(self) -> int:
        return visible_cores()

    def threads_for(self, slots: int) -> int:
        return default_threads(slots)

    def close(self) -> None:
        """Call this once the nursery has ended."""
        self._transport.close()
        shutil.rmtree(self._sockets, ignore_errors=True)

    async def count_gpus(self) -> int:
        return (await self._serving()).gpus or 0

    async def launch(self, seats: Sequence[Seat], scratch: Path, output: Path) -> list[Process]:
        forks = await self._serving()
        return [
            forks.fork(messages.Fork(launch, self._address, device, str(output)), deliver)
            for launch, device, deliver in seats
        ]

    async def _serving(self) -> Forks:
        known_exits = len(self._exits)
        while self._forks is None or self._forks.gpus is None:
            if len(self._exits) - known_exits >= _SERVER_TRIES:
                raise TrialogError(
                    f"The process that forks workers keeps ending, with code {self._exits[-1]}. "
                    f"Check that `{sys.executable} -c 'import torch'` works."
                )
            if self._forks is None:
                self._start_server(Spawned(self._inherited))
            await self._changed.wait()
        return self._forks

    def _start_server(self, server: Spawned) -> None:
        def write(data: bytes) -> None:
            with contextlib.suppress(OSError):
                server.control.sendall(data)

        self._forks = Forks(self._transport, self._switchboard, write)
        self._forks.tell(messages.Sweep(self._sockets))
        self._nursery.start_soon(self._supervise, server, self._forks)

    @trio.lowlevel.enable_ki_protection
    async def _supervise(self, server: Spawned, forks: Forks) -> None:
        try:
            with contextlib.suppress(ConnectionError):
                while True:
                    await trio.lowlevel.wait_readable(server.control)
                    if not (data := server.control.recv(1 << 16)):
                        break
                    forks.hear(data)
                    self._changed.ring()
        finally:
            self._forks = None
            server.process.kill()
            for orphan in forks.alive.values():
                if orphan.pid:
                    with contextlib.suppress(ProcessLookupError, PermissionError):
                        os.killpg(orphan.pid, signal.SIGKILL)
            forks.lose_all("")
            with trio.CancelScope(shield=True):
                self._exits.append(await trio.to_thread.run_sync(server.end))
            self._changed.ring()
