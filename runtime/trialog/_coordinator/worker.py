"""One launch of a worker, as the coordinator sees it."""

import signal
from collections import deque
from pathlib import Path

from trialog._coordinator.bell import Bell
from trialog._coordinator.world import Process, World
from trialog_wire import messages
from trialog_wire.workloads import Failure

_FIRST_RESEND = 1.0
_LONGEST_RESEND = 30.0

News = messages.Reply | messages.Progress | messages.Written | messages.WriteFailed


class WorkerLost(Exception):
    def __init__(self, failure: Failure) -> None:
        self.failure = failure


class Worker:
    """Numbers requests, sends them again, drops doubles, and notices an exit or a hang."""

    def __init__(self, bell: Bell, scratch: Path, hang_timeout: float) -> None:
        self.scratch = scratch
        self._bell = bell
        self._hang_timeout = hang_timeout or float("inf")
        self._process: Process | None = None
        self._inbox: deque[messages.FromWorker] = deque()
        self._request: messages.Request | None = None
        self._answered = 0
        self._silence = 0.0
        self._exited: messages.Exited | None = None

    async def launch(self, world: World, device: str, output: Path) -> None:
        self._process = await world.launcher.launch(self.scratch.name, device, output, self._take)

    @property
    def pid(self) -> int:
        return self._process.pid if self._process else 0

    @property
    def has_exited(self) -> bool:
        return self._exited is not None

    def ask(self, command: messages.Command) -> None:
        self._request = messages.Request(self._request.number + 1 if self._request else 1, command)
        self._silence = 0.0
        self._send(self._request)

    def suspend(self) -> None:
        if self._request:
            self._send(messages.Suspend(self._request.number))

    async def listen(self, seconds: float) -> News | None:
        """Return the next news, or None if the bell rings for another reason or time is up."""
        if not self._inbox and not self._exited:
            await self._wait(seconds)
        while self._inbox:
            message = self._inbox.popleft()
            if isinstance(message, messages.Hello):
                self._send(self._request)
            elif isinstance(message, News) and self._is_new(message):
                return message
        if self._exited:
            raise WorkerLost(_describe_exit(self._exited))
        if self._silence >= self._hang_timeout:
            raise WorkerLost(_describe_hang(await self.kill(want_stack=True), self._hang_timeout))
        return None

    async def kill(self, *, want_stack: bool = False) -> messages.Exited:
        if self._process is None:
            return messages.Exited(self.scratch.name, 0)
        if self._exited is None:
            self._process.kill(want_stack=want_stack)
        while self._exited is None:
            await self._bell.wait()
        return self._exited

    async def _wait(self, seconds: float) -> None:
        patience = min(max(self._silence, _FIRST_RESEND), _LONGEST_RESEND)
        patience = min(patience, self._hang_timeout - self._silence)
        if not await self._bell.wait(min(patience, seconds)):
            # What we meant to wait, not what passed: the whole job may have been stopped.
            self._silence += min(patience, max(seconds, 0))
            self._send(self._request)

    def _is_new(self, message: News) -> bool:
        if isinstance(message, messages.Reply):
            if not self._request or not self._answered < message.number == self._request.number:
                return False
            self._answered = message.number
        if isinstance(message, messages.Reply | messages.Progress):
            self._silence = 0.0
        return True

    def _take(self, message: messages.FromWorker | messages.Exited) -> None:
        if isinstance(message, messages.Exited):
            self._exited = message
        else:
            self._inbox.append(message)
        self._bell.ring()

    def _send(self, message: messages.ToWorker | None) -> None:
        if self._process and message and not self._exited:
            self._process.send(message)


def _describe_exit(exited: messages.Exited) -> Failure:
    code = exited.returncode
    how = f"exited with code {code}"
    if code < 0:
        how = f"was killed by signal {-code} ({signal.strsignal(-code)})"
    return Failure(
        "exit", "WorkerExit", f"The worker {how}.", exited.batch_idx, traceback=exited.stack
    )


def _describe_hang(exited: messages.Exited, seconds: float) -> Failure:
    message = (
        f"The worker made no progress for {seconds:g} s. If it needs longer, "
        "raise recovery.hang_timeout."
    )
    return Failure("hang", "WorkerHang", message, exited.batch_idx, traceback=exited.stack)
