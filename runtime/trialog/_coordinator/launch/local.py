"""Launches workers on this machine, from fork servers that start when they are first needed."""

import contextlib
import copy
import os
import signal
import sys
from collections.abc import Mapping, Sequence

import trio
from attrs import define

from trialog._coordinator.launch.cores import default_threads, visible_cores
from trialog._coordinator.launch.router import MessageRouter
from trialog._coordinator.launch.server_client import ForkServerClient
from trialog._coordinator.launch.server_process import ForkServerProcess
from trialog._coordinator.launch.socket_folder import SocketFolder
from trialog._coordinator.launch.transport import Transport
from trialog._coordinator.launch.variables import ServerKey, applied, server_for
from trialog._coordinator.notifier import Notifier
from trialog._coordinator.platform import LaunchFolders, Process, RankSpec
from trialog._errors import ProtocolError, TrialogError
from trialog_wire import messages

_REPAIR_SECONDS = 1.0
_SERVER_TRIES = 4
_MOST_UNUSED_SERVERS = 4
"""How many servers for other environments than the base are kept for their next trial."""


@define(eq=False)
class _Server:
    process: ForkServerProcess
    forks: ForkServerClient
    has_ended: bool = False
    exit_code: int | None = None

    @property
    def is_unused(self) -> bool:
        return self.forks.gpus is not None and not self.forks.alive


class LocalLauncher:
    """The `Launcher` for this machine. If a fork server ends, the next launch starts another."""

    def __init__(
        self,
        nursery: trio.Nursery,
        base: Mapping[str, str],
        inherited: Sequence[int] = (),
        early: ForkServerProcess | None = None,
    ) -> None:
        """Every worker gets the descriptors `inherited`, and starts from the environment `base`.

        `early` is a fork server that is running already, in that environment.
        """
        self._base = base
        self._nursery = nursery
        self._inherited = inherited
        self._router = MessageRouter()
        self._servers: dict[ServerKey, _Server] = {}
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
            self._servers[ServerKey()] = self._start_server(ServerKey(), early)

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
        return (await self._serving(ServerKey())).gpus or 0

    async def launch(
        self, specs: Sequence[RankSpec], folders: LaunchFolders, env: dict[str, str | None]
    ) -> list[Process]:
        self._socket.repair()
        changes = {name: value for name, value in env.items() if self._base.get(name) != value}
        forks = await server_for(changes, self._serving, lambda each: each.variables_read)
        address, output = self._socket.address, str(folders.output)
        return [
            forks.fork(messages.Fork(launch, address, device, output, None, rank, changes), deliver)
            for rank, (launch, device, deliver) in enumerate(specs)
        ]

    async def _serving(self, key: ServerKey) -> ForkServerClient:
        """Return the client of a fork server that is ready, starting one if need be."""
        exits: list[int] = []
        while True:
            if self._refusal:
                raise copy.copy(self._refusal)
            if len(exits) >= _SERVER_TRIES:
                names = ", ".join(sorted(name for name, _ in key))
                raise TrialogError(
                    f"The process that forks workers keeps ending, with code {exits[-1]}. "
                    f"Check that `{sys.executable} -c 'import torch'` works"
                    f"{f' with these variables of the trial: {names}' if key else ''}."
                )
            server = self._servers.pop(key, None) or self._start_server(key, self._spawn(key))
            self._servers[key] = server  # The dict stays in the order of last use.
            while not server.has_ended and server.forks.gpus is None:
                await self._changed.wait()
            if not server.has_ended:
                return server.forks
            while server.exit_code is None:
                await self._changed.wait()
            exits.append(server.exit_code)

    def _spawn(self, key: ServerKey) -> ForkServerProcess:
        unused = [k for k, it in self._servers.items() if k and it.is_unused]
        for each in unused[: max(len(unused) + 1 - _MOST_UNUSED_SERVERS, 0)]:
            self._servers.pop(each).process.process.kill()
        try:
            return ForkServerProcess(self._inherited, applied(self._base, dict(key)))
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

    def _start_server(self, key: ServerKey, process: ForkServerProcess) -> _Server:
        def write(data: bytes) -> None:
            with contextlib.suppress(OSError):
                process.control.sendall(data)

        server = _Server(process, ForkServerClient(self._transport, self._router, write))
        server.forks.send(messages.RemoveOnExit(str(self._socket.path)))
        self._nursery.start_soon(self._supervise, key, server)
        return server

    @trio.lowlevel.enable_ki_protection
    async def _supervise(self, key: ServerKey, server: _Server) -> None:
        """Read the fork server's reports until it ends, then kill the workers that it leaves."""
        process, forks = server.process, server.forks
        try:
            with contextlib.suppress(ConnectionError):
                while True:
                    await trio.lowlevel.wait_readable(process.control)
                    if not (data := process.control.recv(1 << 16)):
                        break
                    forks.feed(data)
                    self._changed.notify()
        except ProtocolError as error:
            self._refusal = error
        finally:
            server.has_ended = True
            if self._servers.get(key) is server:
                del self._servers[key]
            process.process.kill()
            for orphan in forks.alive.values():
                if orphan.pid:
                    with contextlib.suppress(ProcessLookupError, PermissionError):
                        os.killpg(orphan.pid, signal.SIGKILL)
            forks.lose_all("")
            with trio.CancelScope(shield=True):
                server.exit_code = await trio.to_thread.run_sync(process.end)
            self._changed.notify()
