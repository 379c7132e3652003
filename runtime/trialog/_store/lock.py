"""One writer at a time.

`lockf` is used because a host's forks would inherit a `flock`. Its price is that closing any
descriptor of the file lets the lock go, so this process keeps a registry and asks that first.
"""

import contextlib
import errno
import fcntl
import os
import threading
from pathlib import Path

from trialog._errors import ConfigError, TrialLocked

_guard = threading.Lock()
_held: dict[tuple[int, int, int], "Lock"] = {}


class Lock:
    def __init__(self, path: Path, what: str) -> None:
        self._path = path
        self._what = what
        self._descriptor: int | None = None
        with _guard:
            if path.exists() and _identity(path) in _held:
                raise TrialLocked(f"{what} is already open in this program. Use that handle.")
            self.retake()
            self._key = _identity(path)
            _held[self._key] = self

    def retake(self) -> None:
        if self._descriptor is not None:
            return
        descriptor = os.open(self._path, os.O_RDWR | os.O_CREAT, 0o666)
        try:
            fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            os.close(descriptor)
            if error.errno in (errno.EACCES, errno.EAGAIN):
                raise TrialLocked(
                    f"{self._what} is in use by another process. Wait for that one or stop it; "
                    "the lock goes when it does."
                ) from None
            raise ConfigError(
                f"Cannot lock {self._path} ({error.strerror}), so nothing would keep out a second "
                "writer. Use a file system with POSIX locks, or mount this one with them."
            ) from None
        self._descriptor = descriptor

    def loosen(self) -> None:
        """Give back the descriptor. Until `retake`, only this process is kept out."""
        if self._descriptor is not None:
            os.close(self._descriptor)
            self._descriptor = None

    def release(self) -> None:
        with _guard:
            self.loosen()
            if _held.get(self._key) is self:
                del _held[self._key]


def is_locked(path: Path) -> bool:
    with _guard, contextlib.suppress(FileNotFoundError):
        if _identity(path) in _held:
            return True
        with path.open("rb") as file:
            try:
                os.lockf(file.fileno(), os.F_TEST, 0)
            except OSError as error:
                return error.errno in (errno.EACCES, errno.EAGAIN)
    return False


def _identity(path: Path) -> tuple[int, int, int]:
    status = path.stat()
    return os.getpid(), status.st_dev, status.st_ino
