"""Launches workers on this machine, from a fork server that starts when it is first needed."""

import contextlib
import copy
import os
import signal
import sys
from collections.abc import Sequence

import trio

from trialog._coordinator.launch.cores import default_threads, visible_cores
from trialog._coordinator.launch.router import MessageRouter
from trialog._coordinator.launch.server_client import ForkServerClient
from trialog._coordinator.launch.server_process import ForkServerProcess
from trialog._coordinator.launch.socket_folder import SocketFolder
from trialog._coordinator.launch.transport import Transport
from trialog._coordinator.notifier import Notifier
from trialog._coordinator.platform import LaunchFolders, Process, RankSpec
from trialog._errors import ProtocolError, TrialogError
from trialog_wire import messages

_REPAIR_SECONDS = 1.0
_SERVER_TRIES = 4


class LocalLauncher:
    """The `Launcher` for this machine. If its fork server ends, the next launch starts another."""

    def __init__(
        self,
        nursery: trio.Nursery,
        inherited: Sequence[int] = (),
        early: ForkServerProcess | None = None,
    ) -> None:
        """Every worker inherits the descriptors `inherited`. `early` is a running fork server."""
        self._nursery = nursery
        self._inherited = inherited
        self._router = MessageRouter()
        self._forks: ForkServerClient | None = None
        self._exits: list[int] = []
        self._changed = Notifier()
        self._refusal: ProtocolError | None = None
        self._transport = Transport(self._router.route)
        try:
            self._socket = SocketFolder(self._transport)
        except BaseException:
            self._transport.close()
            raise
        nursery.start_soon(self._transport.receive_forever)
        nursery.start_soon(self._keep_reachable)
        if early:
            self._start_server(early)

    @property
    def cores(self) -> int:
        return visible_cores()

    def threads_for(self, slots: int) -> int:
        return default_threads(slots)

    def close(self) -> None:
        """Close the socket and remove its folder. Call this once the nursery has ended."""
        self._transport.close()
        self._socket.remove()

    async def count_gpus(self) -> int:
        return (await self._serving()).gpus or 0

    async def launch(self, specs: Sequence[RankSpec], folders: LaunchFolders) -> list[Process]:
        self._socket.repair()
        forks, output = await self._serving(), folders.output
        return [
            forks.fork(messages.Fork(launch, self._socket.address, device, str(output)), deliver)
            for launch, device, deliver in specs
        ]

    async def _serving(self) -> ForkServerClient:
        """Return the client of a fork server that is ready, starting one if need be."""
        known_exits = len(self._exits)
        while self._forks is None or self._forks.gpus is None:
            if len(self._exits) - known_exits >= _SERVER_TRIES:
                raise TrialogError(
                    f"The process that forks workers keeps ending, with code {self._exits[-1]}. "
                    f"Check that `{sys.executable} -c 'import torch'` works."
                )
            if self._refusal:
                raise copy.copy(self._refusal)
            if self._forks is None:
                self._start_server(self._spawn())
            await self._changed.wait()
        return self._forks

    def _spawn(self) -> ForkServerProcess:
        try:
            return ForkServerProcess(self._inherited)
        except OSError as error:
            raise TrialogError(
                f"Cannot start the process that forks workers: {error}. Check this program's "
                "limits on open files, processes and memory."
            ) from None

    @trio.lowlevel.enable_ki_protection
    async def _keep_reachable(self) -> None:
        """Keep restoring the socket, in case the temporary folder is emptied.

        Checking at each launch is not enough: a worker connects again to report its first
        checkpoint.
        """
        while True:
            await trio.sleep(_REPAIR_SECONDS)
            with contextlib.suppress(TrialogError):  # The next launch reports it.
                self._socket.repair()

    def _start_server(self, server: ForkServerProcess) -> None:
        def write(data: bytes) -> None:
            with contextlib.suppress(OSError):
                server.control.sendall(data)

        self._forks = ForkServerClient(self._transport, self._router, write)
        self._forks.send(messages.RemoveOnExit(str(self._socket.path)))
        self._nursery.start_soon(self._supervise, server, self._forks)

    @trio.lowlevel.enable_ki_protection
    async def _supervise(self, server: ForkServerProcess, forks: ForkServerClient) -> None:
        """Read the fork server's reports until it ends, then kill the workers that it leaves."""
        try:
            with contextlib.suppress(ConnectionError):
                while True:
                    await trio.lowlevel.wait_readable(server.control)
                    if not (data := server.control.recv(1 << 16)):
                        break
                    forks.feed(data)
                    self._changed.notify()
        except ProtocolError as error:
            self._refusal = error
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
            self._changed.notify()
