"""The local folders in which trials from buckets work. Nothing in them is needed to go on."""

import contextlib
import itertools
import os
import re
from collections.abc import Iterator
from pathlib import Path

import xxhash

from trialog._errors import ConfigError, StorageError, TrialLocked
from trialog._store.bucket.requests import Cloud
from trialog._store.disk import Disk, Lock
from trialog._store.urls import Url, locate

_DEFAULT_GB = 10
_NAME = re.compile(r"[\w.-]*-[0-9a-f]{16}-\d+", re.ASCII)
_NOTE = "closed"
"""Holds when a folder was last closed and its size then, so that trimming need not measure it."""


class CacheFolder:
    """A folder in the cache, which this process holds until `release`. It is a `Lock`.

    A URL always gets the same folder, so paths in a trial's state stay right. Only while another
    process holds that one does it get a second.
    """

    def __init__(self, disk: Disk, cloud: Cloud, url: Url) -> None:
        self._disk, self._cloud = disk, cloud
        self._limit = cloud.number("TRIALOG_CACHE_GB", _DEFAULT_GB, "gigabytes") * 1e9
        variables = cloud.variables
        usual = Path(variables.get("XDG_CACHE_HOME") or "~/.cache", "trialog")
        self._cache = locate(variables.get("TRIALOG_CACHE") or usual).expanduser().resolve()
        if isinstance(self._cache, Url):
            raise ConfigError("TRIALOG_CACHE is a URL. Set it to a folder on this machine.")
        label = re.sub(r"[^\w.-]", "_", url.name, flags=re.ASCII)[:40]
        stem = f"{label}-{xxhash.xxh3_64_hexdigest(os.fsencode(url))}"
        with _naming_variable(self._cache):
            disk.ensure_folder(self._cache / "locks")
            for number in itertools.count():
                with contextlib.suppress(TrialLocked):
                    self._lock = self._take(f"{stem}-{number}")
                    break
            self.path = self._cache / f"{stem}-{number}"
            try:
                disk.make_folder(self.path)
                for name in (_NOTE, "scratch"):
                    disk.remove(self.path / name)
            except OSError:
                self._lock.release()
                raise
        self._is_held = True
        self._trim()

    def reacquire(self) -> None:
        self._lock.reacquire()

    def unlock(self) -> None:
        """Do nothing, since another process would empty a folder that it found unlocked."""

    def release(self) -> None:
        if self._is_held:
            self._is_held = False
            with contextlib.suppress(OSError):
                self._write_note(self.path, self._cloud.now())
            self._lock.release()
            self._trim()

    def _take(self, name: str) -> Lock:
        # Lock files outlast their folders. If one were removed, two processes could each hold one.
        return self._disk.lock(self._cache / "locks" / name, name)

    def _trim(self) -> None:
        """Remove the folders that were used longest ago, until those not in use fit the limit."""
        with contextlib.suppress(OSError):
            names = filter(_NAME.fullmatch, self._disk.names(self._cache))
            idle = sorted((*note, name) for name in names if (note := self._note(name)))
            total = sum(size for _, size, _ in idle)
            for _, size, name in idle:
                if total <= self._limit:
                    return
                with contextlib.suppress(TrialLocked):
                    lock = self._take(name)
                    self._disk.remove(self._cache / name)
                    lock.release()
                total -= size

    def _note(self, name: str) -> tuple[float, int] | None:
        """When a folder was closed and its size, or None if it is in use."""
        with contextlib.suppress(FileNotFoundError, ValueError):
            time, size = self._disk.read(self._cache / name / _NOTE).split()
            return float(time), int(size)
        if self._disk.is_locked(self._cache / "locks" / name):
            return None
        return self._write_note(self._cache / name, self._cloud.now())  # Its process was killed.

    def _write_note(self, folder: Path, time: float) -> tuple[float, int]:
        size = sum(each.size for each in self._disk.tree(folder).values())
        self._disk.write(folder / _NOTE, f"{time} {size}".encode())
        return time, size


@contextlib.contextmanager
def _naming_variable(cache: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StorageError(
            f"Cannot use the cache {cache}: {error.strerror}. Set TRIALOG_CACHE to a folder that "
            "can be written and has room."
        ) from None
