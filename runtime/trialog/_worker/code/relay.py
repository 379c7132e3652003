"""Carries warnings from any thread or process of a trial to the worker's main thread."""

import contextlib
import json
import logging
import os
import select
import threading
from typing import Any

_log = logging.getLogger("trialog")


class WarningRelay:
    """Gives one warning for each subject, from any thread or process.

    Only the thread that created the relay can reach the user, so the others write to a pipe.
    """

    def __init__(self) -> None:
        self._owner = os.getpid(), threading.get_ident()
        self._sent: set[str] = set()
        self._delivered: set[str] = set()
        self._reader, self._writer = os.pipe()
        for descriptor in (self._reader, self._writer):
            os.set_blocking(descriptor, False)
        self._address = f"/proc/{os.getpid()}/fd/{self._writer}"

    def warn(self, subject: str, text: str) -> None:
        """Warn at once on the relay's own thread. From any other, warn at the next `deliver`."""
        if self._is_owner():
            self._log_once(subject, text)
        elif subject not in self._sent:
            self._sent.add(subject)
            if not self._send(json.dumps([subject, text]).encode() + b"\n"):
                # The pipe cannot be used, so the warning goes to the worker's output instead.
                _log.warning("%s", text)

    def deliver(self) -> None:
        """Pass on what other threads and processes have sent."""
        received = b""
        with contextlib.suppress(OSError):
            while self._is_owner() and (data := os.read(self._reader, 1 << 16)):
                received += data
        for line in received.splitlines():
            self._log_once(*json.loads(line))

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Open the pipe by its path, since a spawned process inherits none of our descriptors."""
        vars(self).update(state, _reader=-1, _writer=-1)
        with contextlib.suppress(OSError):
            self._writer = os.open(self._address, os.O_WRONLY | os.O_NONBLOCK)

    def _send(self, line: bytes) -> bool:
        try:  # A write over PIPE_BUF bytes could be interleaved with that of another process.
            return len(line) <= select.PIPE_BUF and os.write(self._writer, line) > 0
        except OSError:
            return False

    def _log_once(self, subject: str, text: str) -> None:
        if subject not in self._delivered:
            self._delivered.add(subject)
            _log.warning("%s", text)

    def _is_owner(self) -> bool:
        return (os.getpid(), threading.get_ident()) == self._owner
