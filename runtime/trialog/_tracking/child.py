"""The main function of a sender process, and its end of the socket to its parent.

The parent writes each new `Extent` as a line of JSON. The sender answers with one line as it ends:
what went wrong, or null.
"""

import contextlib
import json
import os
import select
import signal
import socket
import threading
import time
from collections.abc import Iterator
from typing import NoReturn

from trialog._errors import TrialogError
from trialog._tracking.job import Extent, Job
from trialog._tracking.sender import send

_STUCK_SECONDS = 300.0
_ADVICE = {
    "tensorboard": "Check that the trial's output/ can be written.",
    "mlflow": "Check MLFLOW_TRACKING_URI, its credentials and the experiment.",
    "wandb": "Check `wandb login` and the network, or set WANDB_MODE=offline.",
}


def main(descriptor: int, parent_pid: int, fields: list[str]) -> None:
    """Do the job, report how it went, and end this process's whole group."""
    parent, job = _Parent(descriptor, parent_pid), Job(*fields)
    threading.Thread(target=parent.watch, daemon=True).start()
    try:
        send(job, parent.extents(), parent.note_progress)
    except TrialogError as error:
        parent.end(str(error))
    except BaseException as error:
        parent.end(f"The client raised {_kinds(error)}. {_ADVICE[job.tracker]}")
    parent.end(None)


class _Parent:
    """The process that started this one."""

    def __init__(self, descriptor: int, pid: int) -> None:
        self._socket, self._pid = socket.socket(fileno=descriptor), pid
        self._socket.set_inheritable(False)
        self._extent, self._has_news = Extent(0, False), threading.Event()
        self._busy_since: float | None = time.monotonic()

    def extents(self) -> Iterator[Extent]:
        """Yield the newest extent whenever there is one, up to the last."""
        while True:
            self._busy_since = None
            self._has_news.wait()
            self._has_news.clear()
            self.note_progress()
            yield (extent := self._extent)
            if extent.is_last:
                return

    def note_progress(self) -> None:
        self._busy_since = time.monotonic()

    def watch(self) -> None:
        """Take the parent's lines. End this process if the parent has gone or the client hangs."""
        poller, unread = select.poll(), b""
        poller.register(self._socket, select.POLLIN)
        with contextlib.suppress(OSError):
            while os.getppid() == self._pid:  # A fork of the parent may keep the socket open.
                if poller.poll(1000):
                    if not (data := self._socket.recv(1 << 16)):
                        break
                    *lines, unread = (unread + data).split(b"\n")
                    if lines:
                        self._extent = Extent(*json.loads(lines[-1]))
                        self._has_news.set()
                if (since := self._busy_since) and time.monotonic() - since > _STUCK_SECONDS:
                    self.end(f"The client did not answer for {_STUCK_SECONDS:g} s.")
        self.end("The process that started its sender has gone.")

    def end(self, problem: str | None) -> NoReturn:
        with contextlib.suppress(OSError):
            self._socket.sendall(f"{json.dumps(problem)}\n".encode())
        os.killpg(os.getpid(), signal.SIGKILL)  # A client's threads could hold up a plain exit.
        raise AssertionError("SIGKILL cannot be survived")


def _kinds(error: BaseException) -> str:
    """Name an error and its first cause. Their texts are left out, as they may hold credentials."""
    chain = [error]
    while (cause := chain[-1].__cause__ or chain[-1].__context__) and cause not in chain:
        chain.append(cause)
    return ", after ".join(dict.fromkeys(map(_kind, (error, chain[-1]))))


def _kind(error: BaseException) -> str:
    if isinstance(error, ImportError) and error.name:
        return f"{type(error).__name__} for {error.name}"
    code = getattr(error, "error_code", None)  # MLflow's, such as PERMISSION_DENIED.
    is_plain = isinstance(code, str) and code.isupper() and code.replace("_", "").isalpha()
    return f"{type(error).__name__} ({code})" if is_plain else type(error).__name__
