"""The fork server: a process that imports torch, does nothing else with it, and forks workers."""

import contextlib
import faulthandler
import gc
import importlib
import math
import os
import selectors
import shutil
import signal
import socket
import sys
import tempfile
import time
import traceback
import weakref
from pathlib import Path
from typing import IO, NoReturn

import msgpack
import torch
from attrs import define

from trialog._worker import lifetime, loop, variables_read
from trialog._worker.activity import SharedActivity
from trialog._worker.printing import Pipes
from trialog._worker.warming import warm_up
from trialog_wire import messages
from trialog_wire.codec import FROM_SERVER, TO_SERVER, pack
from trialog_wire.version import VERSION

# torch would import these in each worker, when it first builds an optimizer or seeds.
_PRELOAD = (
    "torch._dynamo",
    "torch._inductor.config",
    "torch.profiler._cupti_monitor",
    "torch.utils.serialization",
    "numpy.random",
)
_STACK_SIGNAL = signal.SIGQUIT
_STACK_SECONDS = 1.0
_LONGEST_STACK = 60_000
_LOOK_SECONDS = 0.25


@define
class _Child:
    """A forked process: a worker, or the spare that waits to become one."""

    pid: int
    activity: SharedActivity
    stack: IO[bytes]
    pipes: Pipes
    inbox: socket.socket
    """Carries the `Fork` request that turns a spare into a worker."""
    kill_at: float | None = None
    batches_seen: int = 0
    lingers_at: float = math.inf
    """When to report `batches_seen`, unless the worker has moved on by then."""


class _Server:
    """Forks and kills workers as the coordinator asks, and reports their exits."""

    def __init__(self, control: socket.socket, coordinator: int) -> None:
        self._control = control
        self._coordinator = coordinator
        self._pid = os.getpid()
        self.leftovers: list[str] = []
        self._children: dict[str, _Child] = {}
        self._spare: _Child | None = None
        self._gpus = _count_gpus()
        self._requests = msgpack.Unpacker()
        self._selector = selectors.PollSelector()  # `select` refuses a descriptor over 1,023.
        self._wake, self._waker = socket.socketpair()
        self._waker.setblocking(False)
        signal.set_wakeup_fd(self._waker.fileno(), warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)

    def serve(self) -> None:
        # Even if the coordinator has gone, the requests that it sent must still be read.
        with contextlib.suppress(ConnectionError):
            self._send(messages.Serving(self._gpus, VERSION, variables_read.end()))
        for each in (self._control, self._wake):
            self._selector.register(each, selectors.EVENT_READ)
        while True:
            dying = any(child.kill_at for child in self._children.values())
            keys = [key for key, _ in self._selector.select(0.05 if dying else _LOOK_SECONDS)]
            ready = [key.fileobj for key in keys]
            for key in keys:
                if key.data:
                    self._relay(key.fd, *key.data)
            if self._wake in ready:
                self._wake.recv(4096)
            if self._control in ready:
                if not self._receive():
                    return
                self._handle_requests()
                if self._children and self._spare is None:
                    self._spare = self._fork(warm=not self._gpus)  # Warming may touch CUDA.
            self._reap()
            self._report_lingering()
            # A fork of the host program may keep the socket open after the coordinator has died.
            if os.getppid() != self._coordinator:
                return

    def kill_all(self) -> None:
        everyone = [*self._children.values(), *filter(None, [self._spare])]
        for child in everyone:
            _kill_group(child.pid)
        for child in everyone:
            os.waitpid(child.pid, 0)
            child.pipes.relay_rest()

    def _relay(self, descriptor: int, pipes: Pipes, number: int) -> None:
        """A pipe outlasts its worker for as long as a daemon that the trial started has it."""
        if pipes.relay(number) == b"":
            self._selector.unregister(descriptor)
            if not any(key.data and key.data[0] is pipes for key in self._keys()):
                pipes.close()

    def _keys(self) -> list[selectors.SelectorKey]:
        return list(self._selector.get_map().values())

    def _receive(self) -> bool:
        """This returns before any fork, so that no worker's stack holds another trial's `env`."""
        self._requests.feed(data := self._control.recv(1 << 16))
        return bool(data)

    def _handle_requests(self) -> None:
        for request in map(TO_SERVER.decode, self._requests):
            match request:
                case messages.Fork():
                    self._start_worker(request)
                case messages.Kill():
                    self._kill(request)
                case messages.RemoveOnExit(folder):
                    self.leftovers.append(folder)

    def _report_lingering(self) -> None:
        """A worker reports only between batches, and not after each, so a slow one needs this."""
        now = time.monotonic()
        for launch, child in self._children.items():
            if (batches := child.activity.batches_done) != child.batches_seen:
                child.batches_seen, child.lingers_at = batches, now + _LOOK_SECONDS
            elif now >= child.lingers_at:
                child.lingers_at = math.inf
                self._send(messages.Lingering(launch, batches))

    def _start_worker(self, request: messages.Fork) -> None:
        """Hand the request to the spare, or to a new fork if no spare is alive."""
        child, self._spare = self._spare, None
        if child and os.waitpid(child.pid, os.WNOHANG)[0]:
            child.inbox.close()
            child.stack.close()
            child.pipes.close()
            child = None
        child = self._children[request.launch] = child or self._fork(warm=False)
        for descriptor, number in child.pipes.open(Path(request.output), request.rank).items():
            self._selector.register(descriptor, selectors.EVENT_READ, (child.pipes, number))
        with child.inbox, contextlib.suppress(ConnectionError):
            child.inbox.sendall(TO_SERVER.encode(request))
        self._send(messages.Forked(request.launch, child.pid))

    def _fork(self, *, warm: bool) -> _Child:
        activity = SharedActivity()
        stack = tempfile.TemporaryFile()  # noqa: SIM115
        ours, theirs = socket.socketpair()
        pipes = Pipes()
        if (pid := os.fork()) == 0:
            ours.close()
            self._become_worker(theirs, activity, stack, pipes, warm)
        theirs.close()
        pipes.after_fork()
        with contextlib.suppress(OSError):
            os.setpgid(pid, pid)  # The child does this too, but a kill could come before it has.
        return _Child(pid, activity, stack, pipes, ours)

    def _become_worker(
        self,
        inbox: socket.socket,
        activity: SharedActivity,
        stack: IO[bytes],
        pipes: Pipes,
        warm: bool,
    ) -> NoReturn:
        try:
            os.setpgid(0, 0)
            lifetime.die_with_parent(self._pid)
            signal.set_wakeup_fd(-1)
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            for inherited in (self._control, self._wake, self._waker):
                inherited.close()
            for sibling in self._children.values():
                sibling.stack.close()
            for other in {key.data[0] for key in self._keys() if key.data}:
                other.close()
            faulthandler.enable(stack)
            faulthandler.register(_STACK_SIGNAL, stack)
            lifetime.shield_from_signals()
            if warm:
                warm_up()
            with inbox, inbox.makefile("rb") as file:
                request = TO_SERVER.decode(file.read())
            assert isinstance(request, messages.Fork), request
            loop.serve(request, activity, pipes)
        except BaseException:
            stack.write(traceback.format_exc().encode(errors="replace"))
            stack.flush()
        finally:
            os._exit(1)

    def _kill(self, request: messages.Kill) -> None:
        child = self._children.get(request.launch)
        if child and request.want_stack:
            os.kill(child.pid, _STACK_SIGNAL)
            child.kill_at = time.monotonic() + _STACK_SECONDS
        elif child:
            _kill_group(child.pid)

    def _reap(self) -> None:
        """Report the workers that have exited, and kill those that had time to dump their stack."""
        for launch, child in list(self._children.items()):
            if child.kill_at:
                if time.monotonic() > child.kill_at:
                    _kill_group(child.pid)
                elif os.fstat(child.stack.fileno()).st_size:
                    child.kill_at = min(child.kill_at, time.monotonic() + 0.02)
            pid, status = os.waitpid(child.pid, os.WNOHANG)
            if pid:
                _kill_group(pid)
                del self._children[launch]
                child.pipes.relay_rest()
                with child.stack as file:
                    stack = os.pread(file.fileno(), _LONGEST_STACK, 0).decode(errors="replace")
                code, shared = os.waitstatus_to_exitcode(status), child.activity
                self._send(messages.Exited(launch, code, shared.batch_idx, stack, shared.read()))

    def _send(self, message: messages.FromServer) -> None:
        self._control.sendall(pack(FROM_SERVER.encode(message)))


def _kill_group(pid: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(pid, signal.SIGKILL)


def _count_gpus() -> int:
    """Count the GPUs in a child, since forks of a process that has called CUDA cannot use it."""
    if not torch.backends.cuda.is_built():
        return 0
    if (pid := os.fork()) == 0:
        count = 0
        try:
            count = torch.cuda.device_count() if torch.cuda.is_available() else 0
        finally:
            os._exit(count)
    return max(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]), 0)


def main(descriptor: int, coordinator: int) -> NoReturn:
    """Serve on the socket `descriptor` until it closes or the process `coordinator` ends."""
    for module in _PRELOAD:
        with contextlib.suppress(ImportError):
            importlib.import_module(module)
    # These finalizers would unregister torch's operators as each worker exits, which is slow.
    for finalizer in list(weakref.finalize._registry):  # type: ignore[attr-defined]
        finalizer.atexit = False
    gc.freeze()  # A worker's collections would otherwise copy every page of torch's objects.
    gc.enable()
    server = _Server(socket.socket(fileno=descriptor), coordinator)
    try:
        with contextlib.suppress(ConnectionError):
            server.serve()
    except Exception:
        traceback.print_exc()
    server.kill_all()
    for folder in server.leftovers if os.getppid() != coordinator else ():
        shutil.rmtree(folder, ignore_errors=True)
    sys.stderr.flush()
    os._exit(0)
