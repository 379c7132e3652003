"""Workers on this machine, from a fork server that starts when the first is needed."""

import contextlib
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

import msgpack
import trio
from attrs import define

from trialog._coordinator.bell import Bell
from trialog._coordinator.switchboard import Switchboard
from trialog._coordinator.transport import Transport
from trialog._coordinator.world import Deliver, Process
from trialog._core.signals import PREEMPTION_SIGNALS
from trialog._errors import TrialogError
from trialog._store.disk import writing
from trialog_wire import messages
from trialog_wire.codec import FROM_SERVER, TO_SERVER, pack

_BOOT = """
import gc, json, sys
gc.disable()
path, *arguments = json.loads(sys.argv.pop())
sys.path[:] = path
from trialog._worker.server import main
main(*arguments)
"""
_LOOPBACK = "lo" if sys.platform == "linux" else "lo0"
_DEFAULTS = {
    "CUBLAS_WORKSPACE_CONFIG": ":4096:8",
    "GLOO_SOCKET_IFNAME": _LOOPBACK,
    "NCCL_SOCKET_IFNAME": _LOOPBACK,
}
_LONGEST_TEMP = 60  # A socket's whole path may be little over 100 bytes.
_SERVER_TRIES = 4


@define
class _Process:
    launcher: "LocalLauncher"
    launch: str
    pid: int = 0

    def send(self, message: messages.ToWorker) -> None:
        self.launcher.transport.send(self.launch, message)

    def kill(self, *, want_stack: bool = False) -> None:
        self.launcher.tell_server(messages.Kill(self.launch, want_stack))


class LocalLauncher:
    def __init__(self, nursery: trio.Nursery, inherited: Sequence[int] = ()) -> None:
        """`inherited` are descriptors that every worker gets."""
        self._inherited = inherited
        self._nursery = nursery
        self._processes: dict[str, _Process] = {}
        self._switchboard = Switchboard()
        self._control: socket.socket | None = None
        self._gpus: int | None = None
        self._exits: list[int] = []
        self._changed = Bell()
        temp = tempfile.gettempdir()
        short = temp if len(os.fsencode(temp)) <= _LONGEST_TEMP else "/tmp"
        with writing(Path(short)):
            self._sockets = tempfile.mkdtemp(prefix="trialog-", dir=short)
        self.transport = Transport(f"ipc://{self._sockets}/socket", self._switchboard.route)
        nursery.start_soon(self.transport.receive_forever)

    def close(self) -> None:
        """Call this once the nursery has ended."""
        self.transport.close()
        shutil.rmtree(self._sockets, ignore_errors=True)

    async def count_gpus(self) -> int:
        known_exits = len(self._exits)
        while self._gpus is None:
            if len(self._exits) - known_exits >= _SERVER_TRIES:
                raise TrialogError(
                    f"The process that forks workers keeps ending, with code {self._exits[-1]}. "
                    f"Check that `{sys.executable} -c 'import torch'` works."
                )
            if self._control is None:
                self._control, theirs = socket.socketpair()
                with theirs:
                    server = self._spawn(theirs)
                self._nursery.start_soon(self._supervise, server, self._control)
            await self._changed.wait()
        return self._gpus

    async def launch(self, launch: str, device: str, output: Path, deliver: Deliver) -> Process:
        await self.count_gpus()
        process = self._processes[launch] = _Process(self, launch)
        self._switchboard.connect(launch, deliver)
        self.tell_server(messages.Fork(launch, self.transport.address, device, str(output)))
        return process

    def tell_server(self, request: messages.ToServer) -> None:
        # If it has died, its supervisor is about to say so.
        with contextlib.suppress(OSError):
            if self._control is not None:
                self._control.sendall(pack(TO_SERVER.encode(request)))

    def _spawn(self, control: socket.socket) -> subprocess.Popen[bytes]:
        path = [os.path.abspath(entry) for entry in sys.path]  # noqa: PTH100
        arguments = json.dumps([path, control.fileno(), os.getpid(), self._sockets])
        environment = {**_DEFAULTS, **os.environ, "PYTHONHASHSEED": "0"}
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, PREEMPTION_SIGNALS)
        try:
            return subprocess.Popen(
                [sys.executable, "-P", "-c", _BOOT, arguments],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=[control.fileno(), *self._inherited],
                env=environment,
                start_new_session=True,  # So that it survives a kill of our group, to clean up.
            )
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    @trio.lowlevel.enable_ki_protection
    async def _supervise(self, server: subprocess.Popen[bytes], control: socket.socket) -> None:
        try:
            reports = msgpack.Unpacker()
            with contextlib.suppress(ConnectionError):
                while True:
                    await trio.lowlevel.wait_readable(control)
                    if not (data := control.recv(1 << 16)):
                        break
                    reports.feed(data)
                    for report in reports:
                        self._hear(FROM_SERVER.decode(report))
        finally:
            self._control = self._gpus = None
            control.close()
            server.kill()
            orphans, self._processes = self._processes, {}
            for process in orphans.values():
                if process.pid:
                    with contextlib.suppress(ProcessLookupError, PermissionError):
                        os.killpg(process.pid, signal.SIGKILL)
                self._switchboard.disconnect(messages.Exited(process.launch, -signal.SIGKILL))
            with trio.CancelScope(shield=True):
                self._exits.append(await trio.to_thread.run_sync(server.wait))
            self._changed.ring()

    def _hear(self, report: messages.FromServer) -> None:
        match report:
            case messages.Serving(gpus):
                self._gpus = gpus
                self._changed.ring()
            case messages.Forked(launch, pid):
                self._processes[launch].pid = pid
            case messages.Exited(launch):
                self.transport.drain()
                del self._processes[launch]
                self._switchboard.disconnect(report)
